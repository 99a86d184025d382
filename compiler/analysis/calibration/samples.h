/* The inputs that a model is checked on while it is compiled, as whole batches. */
#ifndef COMPILER_ANALYSIS_CALIBRATION_SAMPLES_H
#define COMPILER_ANALYSIS_CALIBRATION_SAMPLES_H

#include "ir/graph.h"
#include "passes/precision/guard.h"

struct samples {
    size_t n_inputs, n_batches;
    struct tensor *values; /* n_inputs for each batch, of the declared types */
    bool *is_seeded;       /* likewise */
    bool given;            /* some of the values are the user's */
};

static inline const struct tensor *samples_batch(const struct samples *samples, size_t batch)
{
    return samples->values + batch * samples->n_inputs;
}

/* `given` is NULL, or has a tensor for each input, with NULL data where there is none. It may have any number
 * of rows; the last batch is filled up from the first ones, and other axes are repeated or cut to fit. Inputs
 * without one get seeded values, in as many batches as it takes to cover their tables. Makes at most
 * `most_batches`, and one more if the user's values are all zeros, which show nothing. */
bool samples_make(struct samples *samples, const struct graph *graph, const struct tensor *given,
                  uint64_t seed, size_t most_batches, struct arena *arena, struct diag *diag);

/* For each input, the magnitudes that the first `n_batches` vouch for. `smallest_rms` is that of any
 * contraction's operand or result on them, and limits how much smaller an input may be. `degree` is
 * highest_degree. */
struct input_range *samples_ranges(const struct samples *samples, size_t n_batches, double smallest_rms,
                                   double degree, bool fp8, struct arena *arena);

#endif
