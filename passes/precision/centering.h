/* The layers between a raw input and an operation that cancels the input's offset. Their rounding errors grow
 * with the offset and are not cancelled, so an input of 10 ± 0.01 would keep one digit in FP16. */
#ifndef PASSES_PRECISION_CENTERING_H
#define PASSES_PRECISION_CENTERING_H

#include "ir/graph.h"

/* Whether a value carries a raw input's offset to one of
 *
 *   - a norm, a variance or a difference that centres each channel alone, as an instance norm does;
 *   - a filter whose weights sum to zero. */
struct cancellation {
    /* Through a few contractions at most, which can stay in FP32. The filter is marked too, and so is a
     * matmul of two values that those leave, as in a covariance. */
    bool is_near;
    bool is_deep;     /* through more of them, in inference, so the guard must watch the input's contrast */
    bool across_rows; /* and the entries of the batch are compared there */
};

/* By node id, as `is_raw` is. With `narrows_all`, one contraction counts as deep. The caller frees. */
struct cancellation *find_cancelled_offsets(const struct graph *graph, const bool *is_raw, bool narrows_all);

#endif
