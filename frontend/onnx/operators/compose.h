/* Small compositions that several families of operators share. They follow the rules of ir/build.h. */
#ifndef FRONTEND_ONNX_OPERATORS_COMPOSE_H
#define FRONTEND_ONNX_OPERATORS_COMPOSE_H

#include "frontend/compose.h"
#include "frontend/onnx/call.h"

/* The constant with the same value, where the node depends on no input; else the node. */
struct node *compose_folded(struct call *call, struct node *x);
/* The root that ends a norm. Its slope at 0 is infinite, and as in PyTorch no gradient passes there. */
struct node *compose_root(struct call *call, struct node *x, double order);
/* 0, 1, 2, ... along an axis of x, as far as x has entries. */
struct node *compose_places(struct graph *graph, const struct node *x, int axis);
/* shapes.c: by the rules of Slice. */
struct node *compose_slice(struct graph *graph, struct node *x, int axis, int64_t start, int64_t end,
                           int64_t step);

#endif
