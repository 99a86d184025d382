/* The reference evaluator: any graph, on the CPU, with floats in float64 and everything else in int64.
 * Only an explicit cast rounds a float. Integer results wrap to their node's type. */
#ifndef IR_REFERENCE_EVALUATE_H
#define IR_REFERENCE_EVALUATE_H

#include "ir/graph.h"

/* One node that is not a leaf. Operands may have any strides and element types. The result is a fresh packed
 * f64 or i64 tensor, whose data the caller frees. An OP_RESULT takes the operands of its contraction. */
bool evaluate_node(const struct node *node, const struct tensor *operands, struct tensor *result,
                   struct diag *diag);

/* The same for a weight, which the arena owns, in this element type and with any strides. It may be deferred
 * (see tensor_derive), so the operands' data must last as long as the arena. */
bool evaluate_weight(const struct node *node, const struct tensor *operands, enum dtype dtype,
                     struct arena *arena, struct tensor *result, struct diag *diag);

/* The result of a view node as other strides over its operand's data. False for a reshape that needs a copy.
 */
bool evaluate_view(const struct node *node, const struct tensor *operand, struct tensor *result);

/* Sees each node's value once, in order; the value (of any strides and element type) lasts for the call.
 * Later nodes see what it writes there, which it may unless the value is a leaf or a view of one. */
typedef void evaluate_observer(void *context, const struct node *node, const struct tensor *value);

/* `inputs` and `outputs` follow graph->inputs and graph->outputs. Outputs are as evaluate_node's results.
 * `outputs` and `observer` may be NULL. Values are freed after their last use. */
bool evaluate_graph(const struct graph *graph, const struct tensor *inputs, struct tensor *outputs,
                    evaluate_observer *observer, void *context, struct diag *diag);

/* A training step. As evaluate_graph, which reads every state's initial value, but `states` follows
 * graph->states, and an entry that has data is read in its place. Of tied entries, the first counts. */
bool evaluate_step(const struct graph *graph, const struct tensor *inputs, const struct tensor *states,
                   struct tensor *outputs, evaluate_observer *observer, void *context, struct diag *diag);
/* Moves the next values among a step's `outputs` to `states`, and frees the data that they replace. */
void evaluate_advance(const struct graph *graph, struct tensor *outputs, struct tensor *states);

#endif
