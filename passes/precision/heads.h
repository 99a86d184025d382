/* Regression heads. BF16 has steps of 2 near 290, so a head that stores its result in it can never learn
 * temperatures in kelvins. Its operands may be rounded, since those errors average out. */
#ifndef PASSES_PRECISION_HEADS_H
#define PASSES_PRECISION_HEADS_H

#include "ir/graph.h"

/* By node id, for a contraction whose result the loss compares with a target: that target. Where the loss is
 * the caller's, it is the output that the result becomes. NULL for other nodes. The caller frees the array.
 */
const struct node **find_regression_heads(const struct graph *graph);
/* By node id, in a training step: such a head if it is a matmul, and the values from there to the comparison.
 * The caller frees. */
bool *find_estimates(const struct graph *graph);

#endif
