/* Sizes that depend on the data. ir/counts.h has the axes that they belong to. */
#ifndef FRONTEND_ONNX_COUNTS_H
#define FRONTEND_ONNX_COUNTS_H

#include "frontend/onnx/call.h"

/* The size of an axis of the first input, as an i64[] that later operators can take for a shape. */
struct node *import_size(struct call *call, int axis);
/* Checks the inputs and runs the row's function. The outputs are left in call->outputs. */
void import_with_counts(struct call *call, const struct onnx_operator *row);

#endif
