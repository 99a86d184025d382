/* Where a tensor's elements lie. */
#ifndef PASSES_PLACEMENT_H
#define PASSES_PLACEMENT_H

#include "ir/graph.h"

/* The most operands and results of a contraction. */
enum { MAX_CONTRACTION_TENSORS = 13 };

struct placement {
    const struct node *base; /* the node that owns the buffer */
    int64_t offset;          /* in elements */
    int64_t strides[MAX_RANK];
};

/* The node in a buffer of its own, without gaps, with its axes in this order. */
struct placement packed_placement(const struct node *node, const int8_t *order);
/* Follows views down to their base, taken as packed in its own order. False where a reshape needs a copy. */
bool view_placement(const struct node *node, struct placement *placement);
/* The reverse: turns the placement of a chain of reshapes and transposes into that of the node beneath. */
bool placement_under_views(const struct node *node, struct placement *placement);
/* For each node that is no view: its own buffer, or its part of an in-place concat's. The caller frees. */
struct placement *node_homes(const struct graph *graph);

/* Whether the two walk a tensor of this shape alike; axes of size 1 do not count. */
bool same_strides(const struct type *type, const int64_t *a, const int64_t *b);
/* Axes of size 1 may be anywhere. */
bool is_row_major(const struct type *type, const int8_t *order);
/* The axes by falling stride. Those of size 1 or stride 0 stay right after the axis before them. */
void order_of_strides(const struct type *type, const int64_t *strides, int8_t order[MAX_RANK]);
/* The elements from the first to the last, for strides that are not negative. */
int64_t placement_span(const struct type *type, const struct placement *placement);

/* The axis order that libraries prefer for a contraction's operand, or its result at index n_inputs. */
void preferred_order(const struct node *contraction, int index, bool channels_last, int8_t order[MAX_RANK]);
/* One of an attention_backward's gradients, packed in that order. */
struct placement gradient_placement(const struct node *backward, int number, const int8_t *order);
/* All of its operands and then its results (every gradient of an attention_backward), each packed in that
 * order. */
void preferred_placements(const struct node *contraction, bool channels_last, struct placement *placements);

#endif
