/* Convenient ways to add nodes. All follow graph_add: NULL in gives NULL out, and a failure fills
 * graph->error. Axes may be negative, counting from the end. A view that changes nothing returns its operand.
 */
#ifndef IR_BUILD_H
#define IR_BUILD_H

#include "ir/graph.h"

struct node *build_input(struct graph *graph, const char *name, const struct type *type);
/* The data must live as long as the graph: keep it in graph->arena, or adopt it there. */
struct node *build_constant(struct graph *graph, const struct tensor *value);
/* Rank 0. A float keeps all of its digits until it is stored. */
struct node *build_scalar(struct graph *graph, enum dtype dtype, double value);
struct node *build_integer(struct graph *graph, enum dtype dtype, int64_t value);
struct node *build_iota(struct graph *graph, const struct type *type, int64_t axis);

/* Elementwise, broadcasting as NumPy does. Operands of different kinds are cast to their promoted type, and
 * integers to f32 where the operation takes only floats. */
struct node *build_unary(struct graph *graph, enum op op, struct node *x);
struct node *build_binary(struct graph *graph, enum op op, struct node *a, struct node *b);
/* With a scalar of x's type as the second operand. */
struct node *build_with_scalar(struct graph *graph, enum op op, struct node *x, double value);
struct node *build_where(struct graph *graph, struct node *condition, struct node *yes, struct node *no);
struct node *build_cast(struct graph *graph, struct node *x, enum dtype dtype);

/* One dimension may be -1, to be worked out. */
struct node *build_reshape(struct graph *graph, struct node *x, int rank, const int64_t *dims);
struct node *build_transpose(struct graph *graph, struct node *x, const int64_t *axes);
struct node *build_swap_axes(struct graph *graph, struct node *x, int64_t a, int64_t b);
/* Elements start, start + step, ... (`count` of them) along one axis. */
struct node *build_slice(struct graph *graph, struct node *x, int64_t axis, int64_t start, int64_t count,
                         int64_t step);
/* Adds leading axes as needed. */
struct node *build_broadcast(struct graph *graph, struct node *x, int rank, const int64_t *dims);
/* A negative amount crops. */
struct node *build_pad(struct graph *graph, struct node *x, int64_t axis, int64_t before, int64_t after,
                       double value);
struct node *build_concat(struct graph *graph, struct node *const *parts, int n_parts, int64_t axis);
struct node *build_gather(struct graph *graph, struct node *table, struct node *indices, int64_t axis);

/* The transpose of gathering along `axis` from a table of this shape. */
struct node *build_scatter_add(struct graph *graph, struct node *updates, struct node *indices, int64_t axis,
                               const struct type *table);
struct node *build_random(struct graph *graph, struct node *key, int64_t stream, const struct type *shape);
/* A contraction's further result. */
struct node *build_result(struct graph *graph, struct node *contraction, int64_t number);

/* cumsum, softmax or log_softmax. */
struct node *build_along_axis(struct graph *graph, enum op op, struct node *x, int64_t axis);
/* The i64 places of the first `count` elements along an axis, in the order of a stable sort. */
struct node *build_argsort(struct graph *graph, struct node *x, int64_t axis, int64_t count, bool descending);
/* Also mean and variance. Bit i of `axes` is axis i. Reduced axes stay, with size 1. Sums and products of
 * booleans are i64. */
struct node *build_reduce(struct graph *graph, enum op op, struct node *x, int64_t axes);
struct node *build_mean(struct graph *graph, struct node *x, int64_t axes);
/* As NumPy's matmul: vectors and broadcast batch dimensions are allowed. */
struct node *build_matmul(struct graph *graph, struct node *a, struct node *b);

#endif
