/* Fusion for a forward and a backward pass that run apart: which half a node belongs to, and which nodes only
 * prepare parameters. */
#include "passes/fusion/grouping.h"
#include "passes/rewrite.h"

#include <stdlib.h>

/* What no gradient is needed for stays where autodiff put it, since it may fuse with the forward pass. */
void mark_backward_pass(struct grouping *grouping)
{
    const struct graph *graph = grouping->graph;
    bool *is_needed = allocate(graph->nodes.count, sizeof *is_needed), has_begun = false;
    for (size_t i = 0; i < graph->outputs.count; i++)
        is_needed[graph->outputs.items[i].node->id] |= !graph->outputs.items[i].is_gradient;
    for (size_t id = graph->nodes.count; id-- > 0;)
        for (int i = 0; i < graph->nodes.items[id]->n_inputs; i++)
            is_needed[graph->nodes.items[id]->inputs[i]->id] |= is_needed[id];
    FOR_NODES (node, graph) {
        for (int i = 0; i < node->n_inputs; i++)
            has_begun |= node->inputs[i]->role == INPUT_GRADIENT;
        grouping->is_backward[node->id] = node->op == OP_RESULT ? grouping->is_backward[node->inputs[0]->id]
                                                                : has_begun && !is_needed[node->id];
    }
    free(is_needed);
}

/* Such as a weight's cast, or the next count of a batch norm's batches. */
void mark_preparations(struct grouping *grouping)
{
    FOR_NODES (node, grouping->graph) {
        bool fixed = node->op == OP_INPUT ? node->role == INPUT_PARAMETER
                                          : node_class(node) != CLASS_CONTRACTION && !runs_alone(node) &&
                                                !is_parallel_reduction(node) && !node->in_place &&
                                                node->op != OP_CHECK && node->op != OP_GATHER;
        for (int i = 0; i < node->n_inputs; i++)
            fixed &= grouping->prepares[node->inputs[i]->id];
        grouping->prepares[node->id] = fixed;
        grouping->feeds_work[node->id] &= !fixed;
    }
}
