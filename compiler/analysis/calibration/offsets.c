#include "compiler/analysis/calibration/offsets.h"

#include "compiler/analysis/calibration/calibration.h"
#include "passes/rewrite.h"

#include <stdlib.h>

/* Activations are of size 1, so a bias of this root mean square magnifies FP16's rounding to about 4e-3. */
static const double cancelling_bias = 8;

static bool is_large_bias(const struct node *node)
{
    node = node_under_views(node);
    return node->op == OP_CONSTANT && tensor_range(&node->attributes.constant.value).rms > cancelling_bias;
}

/* The contraction that gave a value, but for its shape and a bias of its own; else NULL. */
static const struct node *contraction_under(const struct node *node)
{
    node = node_under_views(node);
    while ((node->op == OP_ADD || node->op == OP_SUB) && is_weight(node->inputs[1]))
        node = node_under_views(node->inputs[0]);
    return node_class(node) == CLASS_CONTRACTION ? node : NULL;
}

void pin_offset_layers(struct graph *graph, struct arena *arena)
{
    bool *is_deep = allocate(graph->nodes.count, sizeof *is_deep); /* behind a contraction, norm or table */
    FOR_NODES (node, graph) {
        for (int i = 0; i < node->n_inputs; i++) {
            const struct node *operand = node->inputs[i];
            is_deep[node->id] |= is_deep[operand->id] || node_class(operand) == CLASS_CONTRACTION ||
                                 operand->op == OP_NORMALIZE ||
                                 (operand->op == OP_GATHER && is_weight(operand->inputs[0]));
        }
        for (int i = 0; (node->op == OP_ADD || node->op == OP_SUB) && i < 2; i++) {
            const struct node *contraction = contraction_under(node->inputs[i]);
            if (contraction && !is_deep[contraction->id] && is_weight(contraction->inputs[1]) &&
                is_large_bias(node->inputs[!i]))
                pin_contraction(graph->nodes.items[contraction->id], PRECISION_FP32,
                                "its large bias shows that its input varies little around an offset", arena);
        }
    }
    free(is_deep);
}
