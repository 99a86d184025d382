/* Attention masks in BF16 training. FP32 rounds the scores of a row that a mask from 2²¹ to 2²⁹ covers, which
 * magnifies the errors of every layer before the attention. Training has no fallback for such a run. */
#ifndef PASSES_PRECISION_MASKS_H
#define PASSES_PRECISION_MASKS_H

#include "passes/context.h"

/* Why the step cannot take BF16, or NULL. */
const char *mask_obstacle(const struct graph *graph, const struct pass_context *context);
/* For a step that takes it on the word of its sample: fails a run whose input holds such a row after all. */
void refuse_magnifying_rows(struct graph *graph);

#endif
