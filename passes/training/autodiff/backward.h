/* What the driver and the rules of differentiation share. */
#ifndef PASSES_TRAINING_AUTODIFF_BACKWARD_H
#define PASSES_TRAINING_AUTODIFF_BACKWARD_H

#include "base/map.h"
#include "ir/build.h"

/* The gradient of elements [start, start + its length) along one axis. */
struct piece {
    struct node *gradient;
    int axis;
    int64_t start;
    struct piece *next;
};

struct follower {
    struct node *node;
    struct follower *next;
};

/* What is known of one forward node. */
struct adjoint {
    bool active;                /* it depends on something whose gradient is wanted */
    struct node *gradient;      /* the sum so far, with the node's shape; NULL is zero */
    struct piece *pieces;       /* yet to be added to it */
    struct node *normalized;    /* of a normalize: its value, recomputed */
    struct node *scale;         /* of a normalize: the reciprocal deviation */
    struct follower *followers; /* new nodes that belong right after it in the forward pass */
};

struct backward {
    struct graph *graph;
    struct adjoint *adjoints; /* by the id of a forward node */
    struct map reductions;    /* by operation, operand and axes */
    struct arena arena;
};

static inline struct adjoint *adjoint_of(const struct backward *backward, const struct node *node)
{
    return &backward->adjoints[node->id];
}

static inline bool wants_gradient(const struct backward *backward, const struct node *node)
{
    return adjoint_of(backward, node)->active;
}

/* accumulate.c. As with the builders, NULL in gives NULL out, and graph->error says why. */

/* Adds to the gradient of a forward node, summing over the axes along which the node was broadcast. */
void add_gradient(struct backward *backward, const struct node *node, struct node *gradient);
/* Adds to the gradient of a slice's operand. */
void add_slice_gradient(struct backward *backward, const struct node *slice, struct node *gradient);
/* The sum of all that was added, or NULL for zero. */
struct node *total_gradient(struct backward *backward, const struct node *node);
/* Where a reduction is kept, so that it is built once. Valid until the next call. */
struct node **reduction_slot(struct backward *backward, enum op op, const struct node *x, int64_t axes);
struct node *sum_over(struct backward *backward, struct node *x, int64_t axes);
/* Makes a new node part of the forward pass, after `leader` and in its layer. */
struct node *follow(struct backward *backward, const struct node *leader, struct node *node);
struct node *build_zeros(struct graph *graph, const struct type *type);
struct node *build_reversed(struct graph *graph, struct node *x, int axis);
/* A transpose that cancels or merges with one below it. */
struct node *build_permuted(struct graph *graph, struct node *x, const int64_t *axes);
/* How many elements each result of a reduction takes in. */
double reduced_count(const struct type *type, int64_t axes);

/* The rules. Each adds to the gradients of those operands of `node` that want one, and returns false if the
 * operation has no rule. */
bool elementwise_backward(struct backward *backward, struct node *node, struct node *dy);
bool movement_backward(struct backward *backward, struct node *node, struct node *dy);
bool reduction_backward(struct backward *backward, struct node *node, struct node *dy);
bool contraction_backward(struct backward *backward, struct node *node, struct node *dy);
bool recurrent_backward(struct backward *backward, struct node *node, struct node *dy);

/* normalize.c */

/* The backward pass of normalize(x) * gain, where the gain is NULL or constant along the normalised axes. */
void normalize_backward(struct backward *backward, struct node *node, struct node *gain, struct node *dy);
/* Does that if the multiplication has this form, and returns whether it has. */
bool scaled_normalize_backward(struct backward *backward, struct node *product, struct node *dy);
/* A forward node's value. That of a normalize is recomputed from its operand, so that it need not be kept. */
struct node *forward_value(struct backward *backward, struct node *node);
/* The mean or variance of a forward node, computed in the forward pass beside `user`. */
struct node *statistic_of(struct backward *backward, const struct node *user, enum op op, struct node *x,
                          int64_t axes);

/* Short forms for the rules, which have `graph` in scope. */
#define UNARY(op, x) build_unary(graph, OP_##op, x)
#define BINARY(op, a, b) build_binary(graph, OP_##op, a, b)
#define BY_SCALAR(op, x, value) build_with_scalar(graph, OP_##op, x, value)
#define MUL(a, b) BINARY(MUL, a, b)
#define SUB(a, b) BINARY(SUB, a, b)
#define NUMBER(like, value) build_scalar(graph, (like)->type.dtype, value)

#endif
