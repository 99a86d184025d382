/* Building a graph whose shapes have extents.
 *
 * An axis that varies has its capacity as its dimension, and its extent in node->extents. graph_add works out
 * each result's extents, and refuses what it cannot follow. A builder of ir/build.h that takes dimensions may
 * only keep or join such axes; those here take extents, and come to the same where nothing varies. The graph
 * is not valid until graph_mask_padding has rewritten it. */
#ifndef IR_EXTENTS_SHAPES_H
#define IR_EXTENTS_SHAPES_H

#include "ir/build.h"
#include "ir/extents/extent.h"

#include <math.h>

struct sizes {
    int rank;
    const struct extent *at[MAX_RANK];
};

/* The input from which every extent's value will come. NULL for a graph without ranges. */
const struct node *graph_range_source(const struct graph *graph);

static inline bool graph_has_ranges(const struct graph *graph)
{
    return graph_range_source(graph);
}

static inline bool axis_varies(const struct node *x, int64_t axis)
{
    return x->extents && x->extents[axis];
}

/* A varying axis never has room for only one entry, so that it is never broadcast or squeezed. */
static inline int64_t extent_capacity(const struct extent *extent)
{
    return (int64_t)fmin(fmax(extent->most, extent_varies(extent) ? 2 : -MAX_ELEMENTS), MAX_ELEMENTS + 1.0);
}

const struct extent *extent_of(struct graph *graph, const struct node *x, int64_t axis);
struct sizes sizes_of(struct graph *graph, const struct node *x);
bool sizes_vary(const struct sizes *sizes);
/* What node->extents holds for these sizes. */
const struct extent *const *extents_of_sizes(struct graph *graph, const struct sizes *sizes);
/* The product of the sizes whose bits are set. */
const struct extent *sizes_product(struct graph *graph, const struct sizes *sizes, int64_t axes);
/* "f32[1..8, 768]". It lives as long as the graph. */
const char *sized_name(struct graph *graph, const struct node *x);

/* The extent as a scalar. */
struct node *build_extent(struct graph *graph, const struct extent *extent, enum dtype dtype);
/* A size as an operand beside floats of this type. It is not rounded to 16 bits, which may not hold it. */
struct node *build_size_as(struct graph *graph, struct node *size, enum dtype dtype);
/* The extent that a node of build_extent's is a view or a cast of. NULL for any other node. */
const struct extent *node_as_extent(const struct graph *graph, const struct node *node);
/* graph_add for an operation whose result is given. */
struct node *graph_add_sized(struct graph *graph, enum op op, struct node *const *inputs, int n_inputs,
                             const union attributes *attributes, enum dtype dtype, const struct sizes *sizes);

struct node *build_sized_input(struct graph *graph, const char *name, enum dtype dtype,
                               const struct sizes *sizes);
/* 0, 1, ..., count - 1 as i64, along one axis of a tensor whose others have size 1. */
struct node *build_positions(struct graph *graph, const struct extent *count, int axis, int rank);
/* The same for an axis of x. */
struct node *build_positions_in(struct graph *graph, const struct node *x, int axis);
/* One size may be -1, to be worked out. */
struct node *build_sized_reshape(struct graph *graph, struct node *x, const struct sizes *sizes);
struct node *build_sized_broadcast(struct graph *graph, struct node *x, const struct sizes *sizes);
/* These take an axis from 0. */
struct node *build_sized_slice(struct graph *graph, struct node *x, int axis, const struct extent *start,
                               const struct extent *count, int64_t step);
/* x[start:stop:step] by Python's rules. Either bound may be NULL. */
struct node *build_python_slice(struct graph *graph, struct node *x, int axis, const struct extent *start,
                                const struct extent *stop, int64_t step);
struct node *build_sized_pad(struct graph *graph, struct node *x, int axis, const struct extent *before,
                             const struct extent *after, double value);
struct node *build_sized_argsort(struct graph *graph, struct node *x, int axis, const struct extent *count,
                                 bool descending);

/* rules.c */

/* A transposed convolution with a result of these sizes. The channels and the filters must be fixed. */
struct node *build_sized_conv_data(struct graph *graph, struct node *x, struct node *filters,
                                   const union attributes *attributes, enum dtype dtype,
                                   const struct sizes *sizes);
/* For graph_add: adds a node like this one, of which an operand has extents. */
struct node *add_with_extents(struct graph *graph, const struct node *model);
/* Appends the node with these sizes, whatever its operands' are. */
struct node *append_sized(struct graph *graph, struct node model, const struct sizes *sizes);

#endif
