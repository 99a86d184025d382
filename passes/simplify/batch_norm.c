/* The fold-batch-norm pass: moves constant per-channel scales and shifts into the conv or matmul before them.
 * Requires folded constants. An inference batch norm is the usual case:
 *
 *     (conv(x, w) + b) * scale + shift   ->   conv(x, w * scale) + (b * scale + shift)
 *
 * In turns with that, branches.c adds parallel branches into the weights.
 */
#include "passes/simplify/batch_norm.h"

#include "passes/pass.h"
#include "passes/rewrite.h"

/* A contraction with constant weights, and the constant that is added to it, if any. */
struct affine {
    struct node *contraction, *shift;
};

bool is_channel_constant(const struct node *node, int axis)
{
    if (node->op != OP_CONSTANT || !varies_only_along(node, axis))
        return false;
    struct tensor_range range = tensor_range(&node->attributes.constant.value);
    return !range.has_nan && !range.has_infinity;
}

bool has_foldable_weights(const struct node *node)
{
    bool weighted = node->op == OP_CONV || node->op == OP_MATMUL ||
                    (node->op == OP_CONV_DATA && node->attributes.conv.groups == 1);
    return weighted && node->n_inputs == 2 && node->inputs[1]->op == OP_CONSTANT && node->n_users <= 1;
}

static bool match_affine(struct node *node, struct affine *affine)
{
    *affine = (struct affine){node, NULL};
    for (int i = 0; node->op == OP_ADD && node->n_users <= 1 && i < 2; i++)
        if (has_foldable_weights(node->inputs[i]) &&
            is_channel_constant(node->inputs[1 - i], channel_axis(node->inputs[i])))
            *affine = (struct affine){node->inputs[i], node->inputs[1 - i]};
    return has_foldable_weights(affine->contraction) &&
           type_same_shape(&affine->contraction->type, &node->type);
}

static struct node *scale_weights(struct graph *graph, struct node *contraction, enum op op,
                                  struct node *scale)
{
    struct node *weights = contraction->inputs[1];
    int64_t dims[MAX_RANK] = {1, 1, 1, 1, 1, 1, 1, 1};
    dims[contraction->op == OP_CONV        ? 0
         : contraction->op == OP_CONV_DATA ? 1
                                           : weights->type.rank - 1] = type_count(&scale->type);
    weights = build_binary(graph, op, weights, build_reshape(graph, scale, weights->type.rank, dims));
    struct node *scaled =
        rebuild(graph, contraction, (struct node *[]){contraction->inputs[0], weights}, 2, NULL, NULL);
    if (scaled)
        node_absorb(graph, scaled, graph->layer);
    return scaled;
}

bool is_moderate(const struct node *scale, enum op op)
{
    struct tensor_range range = tensor_range(&scale->attributes.constant.value);
    if (op == OP_MUL)
        return range.largest < 1e12 && range.largest > 1e-12;
    return type_count(&scale->type) == 1 && range.largest < 1e12 && range.largest > 1e-12;
}

static struct node *fold_into(struct graph *graph, struct node *node, struct affine affine,
                              struct node *constant)
{
    if (node->op == OP_ADD || node->op == OP_SUB) {
        if (!affine.shift)
            return node->op == OP_ADD ? NULL
                                      : build_binary(graph, OP_ADD, affine.contraction,
                                                     build_unary(graph, OP_NEG, constant));
        return build_binary(graph, OP_ADD, affine.contraction,
                            build_binary(graph, node->op, affine.shift, constant));
    }
    if (!is_moderate(constant, node->op))
        return NULL;
    struct node *scaled = scale_weights(graph, affine.contraction, node->op, constant);
    return affine.shift
               ? build_binary(graph, OP_ADD, scaled, build_binary(graph, node->op, affine.shift, constant))
               : scaled;
}

static struct node *fold_node(struct graph *graph, struct node *node, void *context)
{
    (void)context;
    bool commutes = node->op == OP_ADD || node->op == OP_MUL;
    if (!commutes && node->op != OP_SUB && node->op != OP_DIV)
        return NULL;
    for (int i = 0; i <= commutes; i++) {
        struct affine affine;
        struct node *constant = node->inputs[1 - i];
        if (match_affine(node->inputs[i], &affine) &&
            is_channel_constant(constant, channel_axis(affine.contraction)) &&
            type_same_shape(&node->type, &affine.contraction->type) &&
            node->type.dtype == affine.contraction->type.dtype &&
            node->layer->pinned == affine.contraction->layer->pinned)
            return fold_into(graph, node, affine, constant);
    }
    return node->op == OP_ADD || node->op == OP_SUB ? fold_branch(graph, node) : NULL;
}

bool fold_batch_norm(struct graph *graph, const struct pass_context *context)
{
    bool changed = false;
    while (pass_enabled(context, "fold") && !graph->error[0] && graph_rewrite(graph, fold_node, NULL)) {
        fold_constants(graph, context);
        changed = true;
    }
    return changed;
}
