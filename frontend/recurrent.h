/* One recurrent layer, in one or both directions, as the language and ONNX both have it. */
#ifndef FRONTEND_RECURRENT_H
#define FRONTEND_RECURRENT_H

#include "ir/recurrence.h"

/* The gates are in PyTorch's order. All but the first two tensors may be NULL. */
struct recurrent_layer {
    struct recurrent_attributes attributes;
    struct node *x;       /* [T, B, D * gates * H]: the input's products, with the biases */
    struct node *matrix;  /* [D, gates * H, H] */
    struct node *start;   /* [states, D, B, H] */
    struct node *vectors; /* D * vectors * H elements */
    struct node *lengths; /* integers [B], from 0 to T */
};

struct recurrent_results {
    struct node *y;    /* [T, B, D, H], with zeros from each row's length on */
    struct node *last; /* [states, D, B, H] */
};

/* Follows the rules of ir/build.h. */
struct recurrent_results build_recurrent_layer(struct graph *graph, const struct recurrent_layer *layer);

#endif
