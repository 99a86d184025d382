/* The raise pass: turns spelled-out attention, layer norm, RMS norm and GELU into their own nodes, which have
 * faster kernels and safer rules of precision. Requires folded constants.
 *
 *     matmul(softmax(matmul(q, kᵀ) / 8 + mask), v)   ->   attention(q, k, v, mask) with the scale 1/8
 *
 * A model that quantises its activations keeps its norms and GELUs as they are spelled, unless it is to be
 * narrowed. Other roundings than the file's would move more of its values to the next code.
 */
#include "passes/raise/raise.h"

#include "passes/pass.h"
#include "passes/precision/fp8.h"

struct node *beside_scalar(const struct node *node, enum op op, double *scalar)
{
    bool commutes = op == OP_ADD || op == OP_MUL || op == OP_MAXIMUM;
    for (int i = 0; node->op == op && i <= commutes; i++)
        if (is_uniform(node->inputs[1 - i], scalar) && type_same_shape(&node->inputs[i]->type, &node->type))
            return node->inputs[i];
    return NULL;
}

struct node *under_factor(const struct node *node, double *factor)
{
    if (!dtype_is_float(node->type.dtype))
        return NULL;
    struct node *dividend = beside_scalar(node, OP_DIV, factor);
    if (dividend)
        *factor = 1 / *factor;
    return dividend ? dividend : beside_scalar(node, OP_MUL, factor);
}

/* An attention that has its gradients already must keep the operands that those have. */
static struct node *raise_attention_node(struct graph *graph, struct node *node, void *is_final)
{
    if (!dtype_is_float(node->type.dtype) || !type_count(&node->type))
        return NULL;
    return node->op == OP_MATMUL                            ? raise_attention(graph, node)
           : node->op == OP_ATTENTION && !*(bool *)is_final ? shrink_attention_operands(graph, node)
                                                            : NULL;
}

static struct node *raise_node(struct graph *graph, struct node *node, void *context)
{
    if (!dtype_is_float(node->type.dtype) || !type_count(&node->type))
        return NULL;
    if (node->op == OP_MATMUL || node->op == OP_ATTENTION)
        return raise_attention_node(graph, node, context);
    if (node->op != OP_MUL && node->op != OP_DIV)
        return NULL;
    struct node *norm = raise_norm(graph, node);
    return norm ? norm : raise_gelu(graph, node);
}

bool raise_layers(struct graph *graph, const struct pass_context *context)
{
    bool keeps_roundings = (context->precision == PRECISION_AUTO || context->precision == PRECISION_FP32) &&
                           graph_quantizes(graph);
    bool changed = graph_rewrite(graph, keeps_roundings ? raise_attention_node : raise_node,
                                 &(bool){graph_has_gradients(graph)});
    if (changed && pass_enabled(context, "simplify"))
        simplify(graph, context); /* for the views that now undo each other */
    return changed;
}

bool raise_forward_attention(struct graph *graph, const struct pass_context *context)
{
    bool may_attend = false;
    FOR_NODES (node, graph)
        may_attend |= node->op == OP_ATTENTION || (node->op == OP_MATMUL && node->inputs[1]->type.rank > 2);
    if (!may_attend)
        return false;
    bool folded = pass_enabled(context, "fold") && fold_constants(graph, context);
    return graph_rewrite(graph, raise_attention_node, &(bool){false}) || folded;
}
