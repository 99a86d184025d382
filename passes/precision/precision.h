#ifndef PASSES_PRECISION_PRECISION_H
#define PASSES_PRECISION_PRECISION_H

#include "passes/context.h"

/* For an earlier pass, by node id: whether the precision pass would leave a contraction of this graph in
 * strict FP32. The caller frees. */
bool *foresee_fp32_layers(const struct graph *graph, const struct pass_context *context);

#endif
