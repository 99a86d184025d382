/* The run-time guard of `auto`: which values a run must watch to know that narrow arithmetic served it, and
 * the FP32 graph that answers where it did not.
 *
 * A loop kernel tests each value as it narrows it. A tensor-core kernel or a library call tests nothing, but
 * an overflow there leaves an infinity, which every later contraction passes on as an infinity or a NaN. The
 * first loop kernel that loads it sees that. Where none would, an extra kernel scans the tensor. */
#ifndef PASSES_PRECISION_GUARD_H
#define PASSES_PRECISION_GUARD_H

#include "passes/placement.h"

/* What calibration vouches for: an input whose largest magnitude is zero, or lies between these two. */
struct input_range {
    double low, high;
    /* By axis, where a deep layer cancels the input's offset: the least contrast of a row, and else 0. That
     * is the mean of (a − b)² / max(a², b², mean_square) over pairs of elements that lie along the axis.
     * Other inputs have a mean_square of 0. */
    double contrasts[MAX_RANK], mean_square;
};

struct node_watch {
    bool stores; /* a finite value may be too large for FP16 or FP8 when a loop kernel stores it */
    bool loads;  /* a contraction may have left an overflow in it, or spread a NaN */
    bool scans;  /* no loop kernel can be relied on to load all of it that matters */
    struct input_range range; /* of an input that narrow arithmetic depends on; else zeros */
    int number;               /* of such an input, among those that may be too small */
};

/* How the fp8 pass narrows an input. */
static inline bool is_fp8_copy(const struct node *node)
{
    return node->op == OP_COPY && dtype_is_fp8(node->type.dtype);
}

/* Of exp(x - max(x)), whose largest value is 1. */
bool is_softmax_exponential(const struct node *node);

/* Takes a graph after its last pass, and a range for each input. Returns one entry for each node, which the
 * caller frees, or NULL if nothing needs watching. */
struct node_watch *find_watches(const struct graph *graph, const struct placement *homes,
                                const struct input_range *ranges);

/* The same graph with all arithmetic and all activations in FP32. It reads the same constants in the same
 * layouts, so the plan holds them once. Destroy it before the original. */
/* With `exact_weights`, it narrows no weight that is replaceable. */
struct graph *widen_graph(const struct graph *graph, bool exact_weights);

#endif
