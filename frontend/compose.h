/* Small compositions that the frontends share. They follow the rules of ir/build.h. */
#ifndef FRONTEND_COMPOSE_H
#define FRONTEND_COMPOSE_H

#include "ir/build.h"

/* The product of the sizes from axis `begin` up to `end`. */
int64_t span_of(const struct type *type, int begin, int end);
int64_t axes_from(int first, int rank);

struct node *compose_filled(struct graph *graph, const struct type *type, double value);
/* Copies the values. */
struct node *compose_list(struct graph *graph, const struct type *type, const void *values);
/* 0 to count − 1 along one axis of `rank`, as i64. */
struct node *compose_positions(struct graph *graph, int64_t count, int axis, int rank);
/* The elements of x in a row, along one axis of `rank`. */
struct node *compose_along(struct graph *graph, struct node *x, int axis, int rank);
struct node *compose_reshape_like(struct graph *graph, struct node *x, const struct type *shape);
/* The same, for a shape that may have extents. */
struct node *compose_reshape_as(struct graph *graph, struct node *x, const struct node *other);
/* Drops axes of size 1, or puts them in; the bits count the axes of the larger rank. */
struct node *compose_squeeze(struct graph *graph, struct node *x, int64_t axes);
struct node *compose_unsqueeze(struct graph *graph, struct node *x, int64_t axes);
/* Repeats the whole axis, or else each element of it. */
struct node *compose_repeat(struct graph *graph, struct node *x, int axis, int64_t times, bool whole);
/* As NumPy's matmul, and exact for integers. */
struct node *compose_matmul(struct graph *graph, struct node *a, struct node *b);
/* The position of the first or last maximum or minimum. The axis stays. */
struct node *compose_arg_extreme(struct graph *graph, enum op op, struct node *x, int axis, bool last);

#endif
