/* A 16-bit matmul whose result is an FP32 output writes it as FP32, which saves a launch and a rounding. */
#include "passes/pass.h"
#include "passes/rewrite.h"

static bool can_widen(const struct graph_output *output)
{
    const struct node *node = output->node;
    return node->op == OP_MATMUL && !node->in_loop_kernel && !node_has_8_bits(node) &&
           dtype_is_half(node->type.dtype) && output->dtype == DTYPE_F32 && node->n_users == 1 &&
           !node->attributes.matmul.epilogue.has_residual &&
           (node->n_inputs == 2 || node->inputs[2]->op == OP_CONSTANT);
}

bool widen_results(struct graph *graph, const struct pass_context *context)
{
    bool changed = false;
    graph_count_users(graph);
    for (size_t i = 0, count = graph_count_results(graph); i < count; i++) {
        struct graph_output *output = &graph->outputs.items[i];
        if (!can_widen(output))
            continue;
        const struct node *node = output->node;
        struct node *bias = node->n_inputs > 2 ? build_copy(graph, node->inputs[2], DTYPE_F32) : NULL;
        struct node *wide =
            widen(rebuild(graph, node, (struct node *[]){node->inputs[0], node->inputs[1], bias},
                          node->n_inputs, NULL, NULL));
        if (!library_accepts(wide, context))
            continue;
        wide->source_id = node->source_id;
        /* A weight's gradient keeps its place, or its operands would live until the backward pass ends. */
        output->node = output->is_gradient && !bias ? widen(output->node) : wide;
        changed = true;
    }
    graph_remove_dead(graph);
    return changed;
}
