/* The fold pass: constant folding. Requires nothing, and runs again after most passes that change the graph.
 *
 *     x * sqrt(constant 4)   ->   x * constant 2
 *
 * A view of a constant becomes other strides over the same data, so it costs nothing. A result much larger
 * than its operands, as of a broadcast or an iota, is left to the kernel that uses it. So is the widening
 * of a quantised weight. */
#include "ir/reference/evaluate.h"
#include "passes/pass.h"
#include "passes/rewrite.h"

#include <stdlib.h>

enum { SMALL = 1 << 16 };

static bool is_worth_folding(const struct node *node)
{
    int64_t operands = 0;
    for (int i = 0; i < node->n_inputs; i++) {
        const struct node *operand = node->inputs[i];
        if (operand->op != OP_CONSTANT && node_under_views(operand)->op != OP_CONSTANT)
            return false;
        operands += type_count(&node_under_views(operand)->type);
    }
    bool widens_weight =
        node->op == OP_DEQUANTIZE && node->type.rank > 1 && dtype_bits(node->inputs[0]->type.dtype) <= 8;
    if (node->op == OP_BROADCAST || node_class(node) == CLASS_LEAF || widens_weight)
        return false;
    int64_t count = type_count(&node->type);
    return count <= SMALL || count <= 8 * operands;
}

/* False where a reshape of a broadcast would need a copy. */
static bool constant_value(const struct node *node, struct tensor *value)
{
    if (node->op == OP_CONSTANT) {
        *value = node->attributes.constant.value;
        return true;
    }
    struct tensor operand;
    return constant_value(node->inputs[0], &operand) && evaluate_view(node, &operand, value);
}

/* Weights are kept in f32, except that moving those of a 16-bit checkpoint needs no more digits. */
static enum dtype stored_dtype(const struct node *node, const struct tensor *operands)
{
    if (!dtype_is_float(node->type.dtype) || node->type.dtype == DTYPE_F64 || dtype_is_fp8(node->type.dtype))
        return node->type.dtype;
    bool stays_narrow =
        dtype_is_half(operands[0].type.dtype) && (node->op == OP_CONCAT || node->op == OP_RESHAPE ||
                                                  (node->op == OP_PAD && node->attributes.pad.value == 0));
    for (int i = 1; i < node->n_inputs; i++)
        stays_narrow &= operands[i].type.dtype == operands[0].type.dtype;
    return stays_narrow ? operands[0].type.dtype : DTYPE_F32;
}

/* Small results keep all of their digits for the next fold. */
static bool compute(struct graph *graph, const struct node *node, const struct tensor *operands,
                    struct tensor *value, struct diag *diag)
{
    if (node_class(node) == CLASS_VIEW && evaluate_view(node, operands, value))
        return true;
    if (node->op == OP_COPY) {
        *value = operands[0];
        return true;
    }
    if (type_count(&node->type) > 4096)
        return evaluate_weight(node, operands, stored_dtype(node, operands), &graph->arena, value, diag);
    bool evaluated = evaluate_node(node, operands, value, diag);
    arena_adopt(&graph->arena, value->data, free);
    return evaluated;
}

static struct node *fold_node(struct graph *graph, struct node *node, void *diag)
{
    if (diag_failed(diag) || !is_worth_folding(node))
        return NULL;
    struct tensor *operands = allocate((size_t)node->n_inputs, sizeof *operands);
    bool known = true;
    for (int i = 0; i < node->n_inputs; i++)
        known = known && constant_value(node->inputs[i], &operands[i]);
    union attributes attributes = {0};
    known = known && compute(graph, node, operands, &attributes.constant.value, diag);
    free(operands);
    struct node *constant = known ? graph_add(graph, OP_CONSTANT, NULL, 0, &attributes, &node->type) : NULL;
    recipe_record(graph, constant, node);
    return constant;
}

bool fold_constants(struct graph *graph, const struct pass_context *context)
{
    return graph_rewrite(graph, fold_node, context->diag);
}
