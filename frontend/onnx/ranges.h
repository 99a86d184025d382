/* Sizes that follow from a range, as a model passes them from Shape through arithmetic to another operator.
 */
#ifndef FRONTEND_ONNX_RANGES_H
#define FRONTEND_ONNX_RANGES_H

#include "frontend/onnx/call.h"
#include "ir/extents/shapes.h"

struct extent_list {
    const struct extent *const *at; /* NULL where there are none */
    int64_t count;
};

/* The elements of a small tensor that depends on ranges and on nothing else that is unknown. */
struct extent_list extents_in(struct importer *importer, const struct node *node);
/* The values of an input in the row's `sized`, whether or not they vary. */
struct extent_list input_extents(struct call *call, int index);
bool input_varies(struct call *call, int index);
bool input_sizes(struct call *call, int index, struct sizes *sizes);
/* A constant in place of a tensor that is the same at every size, such as one entry of a shape. */
struct node *settled_by_ranges(struct importer *importer, struct node *node);
/* A condition that follows from ranges becomes a constant, or else the range is cut where it changes. */
struct node *decided_by_ranges(struct importer *importer, struct node *condition);

#endif
