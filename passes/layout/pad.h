#ifndef PASSES_LAYOUT_PAD_H
#define PASSES_LAYOUT_PAD_H

#include "passes/context.h"

/* What the pad pass makes of one node, or NULL if it leaves the node as it is. */
struct node *pad_contraction(struct graph *graph, struct node *node, const struct pass_context *context);

#endif
