#ifndef PASSES_FUSION_GATE_H
#define PASSES_FUSION_GATE_H

#include "passes/context.h"

/* The rule of gate.c, for a node whose users are counted. NULL where it does not apply. */
struct node *move_gate(struct graph *graph, struct node *conv, const struct pass_context *context);

#endif
