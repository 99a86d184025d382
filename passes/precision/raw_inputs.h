/* The contractions that `auto` leaves in strict FP32, because nothing is known about the scale and offset of
 * what they read. A latitude of 40.75 ± 0.05 keeps two of its digits in FP16 or TF32, and none in BF16. */
#ifndef PASSES_PRECISION_RAW_INPUTS_H
#define PASSES_PRECISION_RAW_INPUTS_H

#include "passes/context.h"
#include "passes/precision/centering.h"

struct exactness {
    const char *reason;  /* why a contraction stays in FP32; NULL if it may be narrowed */
    bool in_loop_kernel; /* and that is the faster way to run it */
    bool feeds_exact; /* such a contraction reads this value, so storing it in 16 bits would undo the point */
};

/* One for each node; the caller frees. `narrow` is what the other contractions get. */
struct exactness *find_exact_contractions(const struct graph *graph, enum precision narrow,
                                          const struct pass_context *context);

/* Of the inputs' offsets, by node id, for the guard. The caller frees. */
struct cancellation *find_cancellations(const struct graph *graph);

/* Whether a float constant has whole numbers beyond what `half` counts exactly: positions or indices. */
bool holds_large_integers(const struct node *weight, enum dtype half);

#endif
