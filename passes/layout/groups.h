#ifndef PASSES_LAYOUT_GROUPS_H
#define PASSES_LAYOUT_GROUPS_H

#include "passes/context.h"

/* The groups pass for one node, inside a rewrite: what takes its place, or NULL. */
struct node *regroup(struct graph *graph, struct node *node, const struct pass_context *context);

#endif
