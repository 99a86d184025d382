#ifndef PASSES_PRECISION_CENTERING_H
#define PASSES_PRECISION_CENTERING_H

#include "ir/graph.h"

/* By node id: whether a contraction's result reaches, before any other contraction, a norm that subtracts a
 * mean from each of its channels alone, as an instance norm does. That cancels an offset in the contraction's
 * input and leaves the offset's rounding error. The caller frees the result. */
bool *find_centered_by_channel(const struct graph *graph);

#endif
