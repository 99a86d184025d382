/* What the rules of the fold-batch-norm pass share. */
#ifndef PASSES_SIMPLIFY_BATCH_NORM_H
#define PASSES_SIMPLIFY_BATCH_NORM_H

#include "ir/graph.h"

/* A finite constant that varies along that axis alone. */
bool is_channel_constant(const struct node *node, int axis);
/* A conv or matmul with constant weights and one reader. */
bool has_foldable_weights(const struct node *node);
/* Whether weights stay far inside FP32's range when `op` multiplies or divides them by the scale. */
bool is_moderate(const struct node *scale, enum op op);

/* branches.c: for a sum or a difference of two branches, as a rewrite_rule. */
struct node *fold_branch(struct graph *graph, const struct node *sum);

#endif
