/* Which tensors FP16 cannot hold. */
#ifndef PASSES_PRECISION_RANGES_H
#define PASSES_PRECISION_RANGES_H

#include "ir/graph.h"

enum { LARGEST_FP16 = 65504 };
/* Below this, FP16's subnormal steps of 6e-8 cost more than its usual rounding does. */
#define SMALLEST_FP16_RMS 3e-5

/* Of two that a value runs, on different samples, the later in this list counts. */
enum risk {
    RISK_NONE,
    RISK_AMPLIFIED, /* a later factor beyond FP16's range multiplies it */
    RISK_TANH_FORM, /* an exact GELU, whose approximation in an epilogue shows in the outputs */
    RISK_SHARP,     /* an attention whose scores are so large that rounding its queries and keys moves them */
    RISK_OFFSET,    /* a sum that varies little around a large value */
    RISK_SMALL,
    RISK_LARGE,
    RISK_COUNT
};

struct range {
    enum risk risk;
    double magnitude;                  /* the largest one, or the root mean square for RISK_SMALL */
    struct channel_means *input_means; /* of a contraction, for FP8; may be NULL */
};

/* One for each node, in which only the constants are examined; the caller frees. */
struct range *find_weight_ranges(const struct graph *graph);
/* Adds what one sample shows of a node that is no constant. */
void range_observe(struct range *range, const struct node *node, struct tensor_range value);
/* And then of an attention, whose queries' and keys' root mean squares have this product. */
void range_observe_scores(struct range *range, const struct node *attention, double product);

#endif
