/* A 16-bit matmul whose result is an FP32 output writes it as FP32, which saves a launch and a rounding. So
 * does a regression head in `auto` training, since that rounding would hide an estimate behind its offset. */
#include "passes/pass.h"
#include "passes/precision/heads.h"
#include "passes/rewrite.h"

#include <stdlib.h>

static bool can_widen(const struct graph_output *output)
{
    const struct node *node = output->node;
    return node->op == OP_MATMUL && !node->in_loop_kernel && !node_has_8_bits(node) &&
           dtype_is_half(node->type.dtype) && output->dtype == DTYPE_F32 && node->n_users == 1 &&
           !node->attributes.matmul.epilogue.has_residual &&
           (node->n_inputs == 2 || node->inputs[2]->op == OP_CONSTANT);
}

struct widening {
    const struct pass_context *context;
    const struct node **heads; /* by old id */
};

static bool is_widened(const struct node *node)
{
    return node->op == OP_MATMUL && node->type.dtype == DTYPE_F32 &&
           dtype_is_half(node->inputs[0]->type.dtype);
}

/* The precision pass has kept a head's bias and activation wide, and so out of its epilogue. */
static struct node *widen_head(struct graph *graph, struct node *node, void *context)
{
    const struct widening *widening = context;
    if (node_class(node) == CLASS_VIEW)
        node->type.dtype = node->inputs[0]->type.dtype;
    for (int i = 0;
         node_class(node) == CLASS_CONTRACTION && dtype_is_half(node->type.dtype) && i < node->n_inputs; i++)
        if (is_widened(node_under_views(node->inputs[i])))
            node->inputs[i] = build_copy(graph, node->inputs[i], node->type.dtype);
    if (!widening->heads[node->id] || node->op != OP_MATMUL || node->n_inputs > 2 ||
        !dtype_is_half(node->type.dtype))
        return NULL;
    struct node *wide = widen(rebuild(graph, node, node->inputs, 2, NULL, NULL));
    return node->in_loop_kernel || library_accepts(wide, widening->context) ? wide : NULL;
}

static bool widen_heads(struct graph *graph, const struct pass_context *context)
{
    if (graph->mode != GRAPH_TRAINING || context->precision != PRECISION_AUTO)
        return false;
    struct widening widening = {context, find_regression_heads(graph)};
    bool changed = graph_rewrite(graph, widen_head, &widening);
    free((void *)widening.heads);
    return changed;
}

bool widen_results(struct graph *graph, const struct pass_context *context)
{
    bool changed = widen_heads(graph, context);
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
