/* The order in memory that a node's axes get from its operands. */
#ifndef PASSES_LAYOUT_ORDERS_H
#define PASSES_LAYOUT_ORDERS_H

#include "passes/context.h"

/* For a node that a loop kernel computes: the order of its largest operand. */
void follow_operands(struct node *node);

/* Gives the nodes the orders that the layout pass will, for an earlier pass whose choice depends on them.
 * That pass must call forget_layout before it ends. */
void foresee_layout(struct graph *graph, const struct pass_context *context);
void forget_layout(struct graph *graph);

/* The node's axes in memory, outermost first; row-major for a view that has no order. */
void memory_order(const struct node *node, int8_t order[MAX_RANK]);
/* The node's innermost axis in memory that is longer than 1; -1 if it has none. */
int innermost_axis(const struct node *node);

#endif
