/* The part of the legalize pass that concerns attention. */
#ifndef PASSES_LEGALIZE_ATTENTION_H
#define PASSES_LEGALIZE_ATTENTION_H

#include "base/map.h"
#include "passes/context.h"

/* After its row's maximum is taken off, a bias this low gives a weight of exactly zero, and fits FP16. */
enum { LOWEST_BIAS = -30000 };

/* For an attention, its backward pass or a result of either: a node that the library takes, or matmuls and a
 * softmax. `spelled` starts empty, and carries the further results from one call to the next. */
struct node *legalize_attention(struct graph *graph, struct node *node, struct map *spelled,
                                const struct pass_context *context);

/* Of an attention with a bias: its largest value in each row, among the keys that a causal mask leaves. */
struct node *build_mask_maxima(struct graph *graph, const struct node *attention);

#endif
