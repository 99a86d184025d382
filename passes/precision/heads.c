#include "passes/precision/heads.h"

#include "passes/rewrite.h"

#include <stdlib.h>

enum origin { FROM_CONSTANTS, FROM_DATA, FROM_MODEL };

static enum origin *find_origins(const struct graph *graph)
{
    enum origin *origins = allocate(graph->nodes.count, sizeof *origins);
    FOR_NODES (node, graph) {
        origins[node->id] = node_multiplies(node)  ? FROM_MODEL
                            : node->op == OP_INPUT ? FROM_DATA
                                                   : FROM_CONSTANTS;
        for (int i = 0; i < node->n_inputs; i++)
            origins[node->id] = MAX(origins[node->id], origins[node->inputs[i]->id]);
    }
    return origins;
}

/* Behind a norm, a softmax or a squashing function, values have no offset to speak of. */
static bool keeps_offset(const struct node *node)
{
    return dtype_is_float(node->type.dtype) && !node_multiplies(node) && node->op != OP_NORMALIZE &&
           node->op != OP_SOFTMAX && node->op != OP_LOG_SOFTMAX && node->op != OP_SIGMOID &&
           node->op != OP_TANH;
}

static bool compares(const struct node *node)
{
    return node->op == OP_SUB || (node->op == OP_DIV && type_count(&node->inputs[1]->type) > 1 &&
                                  type_same_shape(&node->inputs[0]->type, &node->inputs[1]->type));
}

/* By id, what the loss compares the value with, if no contraction or norm comes between. */
static const struct node **find_targets(const struct graph *graph)
{
    const struct node **targets = allocate(graph->nodes.count, sizeof *targets);
    bool *is_in_loss = allocate(graph->nodes.count, sizeof *is_in_loss);
    enum origin *origins = find_origins(graph);
    for (size_t i = 0; graph->mode != GRAPH_INFERENCE && i < graph_count_results(graph); i++) {
        const struct node *node = graph->outputs.items[i].node;
        if (graph->mode == GRAPH_TRAINING)
            is_in_loss[node->id] |= i == 0;
        else if (!graph->outputs.items[i].is_gradient)
            targets[node->id] = node;
    }
    for (size_t id = graph->nodes.count; id-- > 0;) {
        const struct node *node = graph->nodes.items[id], *target = targets[id];
        for (int i = 0; i < node->n_inputs && keeps_offset(node); i++) {
            const struct node *operand = node->inputs[i];
            is_in_loss[operand->id] |= is_in_loss[id];
            /* Data says more than a second estimate, such as a teacher's or the next state's. */
            if (is_in_loss[id] && compares(node) && origins[node->inputs[!i]->id] != FROM_CONSTANTS &&
                (!target || origins[node->inputs[!i]->id] == FROM_DATA))
                targets[operand->id] = node->inputs[!i];
            else if (!targets[operand->id])
                targets[operand->id] = target;
        }
    }
    free(origins);
    free(is_in_loss);
    return targets;
}

const struct node **find_regression_heads(const struct graph *graph)
{
    const struct node **targets = find_targets(graph);
    FOR_NODES (node, graph)
        if (node_class(node) != CLASS_CONTRACTION || op_table[node->op].attributes == ATTRIBUTES_ATTENTION)
            targets[node->id] = NULL;
    return targets;
}

bool *find_estimates(const struct graph *graph)
{
    const struct node **targets = find_targets(graph);
    bool *is_estimate = allocate(graph->nodes.count, sizeof *is_estimate);
    FOR_NODES (node, graph) {
        bool follows = node->op == OP_MATMUL;
        for (int i = 0; i < node->n_inputs && keeps_offset(node); i++)
            follows |= is_estimate[node->inputs[i]->id];
        is_estimate[node->id] = follows && targets[node->id] && graph->mode == GRAPH_TRAINING;
    }
    free((void *)targets);
    return is_estimate;
}
