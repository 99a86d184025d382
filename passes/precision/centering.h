/* The layers between a raw input and an operation that cancels the input's offset. Their rounding errors grow
 * with the offset and are not cancelled, so an input of 10 ± 0.01 would keep one digit in FP16. */
#ifndef PASSES_PRECISION_CENTERING_H
#define PASSES_PRECISION_CENTERING_H

#include "ir/graph.h"

/* By node id: whether the value carries a raw input's offset, through a few contractions at most, to one of
 *
 *   - a norm, a variance or a difference that centres each channel alone, as an instance norm does;
 *   - a filter whose weights sum to zero, which is marked too.
 *
 * So is a matmul of two values that those leave, as in a covariance. `is_raw` is by node id as well. The
 * caller frees the result. */
bool *find_cancelled_offsets(const struct graph *graph, const bool *is_raw);

#endif
