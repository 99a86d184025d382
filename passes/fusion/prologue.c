/* The prologue pass: lets a convolution apply the scale, shift and ReLU before it as it reads its input,
 * which saves writing and reading that input once more. Requires folded constants and precisions. A batch
 * norm in front of a convolution, as in DenseNet, is the usual case:
 *
 *     conv(relu(x * scale + shift), w)   ->   conv(x, w, scale, shift) with a prologue
 */
#include "passes/fusion/gate.h"
#include "passes/pass.h"
#include "passes/rewrite.h"

#include <string.h>

/* For op(x, constant along the channels) that only one node reads: x, and the constant. */
static struct node *peel(const struct node *node, enum op op, struct node **constant)
{
    for (int side = 0; node && node->op == op && node->n_users <= 1 && side < 2; side++) {
        *constant = node->inputs[side];
        if ((*constant)->op == OP_CONSTANT && varies_only_along(*constant, 1) &&
            type_same_shape(&node->inputs[!side]->type, &node->type))
            return node->inputs[!side];
    }
    return NULL;
}

static struct node *as_vector(struct graph *graph, struct node *constant, int64_t channels)
{
    struct tensor value = constant->attributes.constant.value;
    value.strides[0] = type_count(&value.type) > 1 ? value.strides[1] : 0;
    value.type = (struct type){value.type.dtype, 1, {channels}};
    struct node *vector = build_constant(graph, &value);
    if (vector)
        vector->type.dtype = DTYPE_F32;
    recipe_record(graph, vector,
                  build_broadcast(graph, build_reshape(graph, constant, 1, (int64_t[]){-1}), 1, &channels));
    return vector;
}

static struct node *absorb_node(struct graph *graph, struct node *conv, void *context)
{
    struct node *gated = move_gate(graph, conv, context);
    if (gated)
        return gated;
    if (conv->op != OP_CONV || conv->in_loop_kernel || conv->inputs[0]->op != OP_RELU ||
        conv->inputs[0]->n_users > 1)
        return NULL;
    struct node *relu = conv->inputs[0], *scale, *shift,
                *x = peel(peel(relu->inputs[0], OP_ADD, &shift), OP_MUL, &scale);
    if (!x || x->type.dtype != conv->type.dtype || (x->op != OP_CONCAT && !is_in_memory_anyway(x)))
        return NULL;
    struct fused_operands at = fused_operands(&conv->attributes.conv.epilogue, true);
    struct node *operands[MOST_FUSED_INPUTS];
    memcpy(operands, conv->inputs, (size_t)conv->n_inputs * sizeof(struct node *));
    operands[0] = x;
    operands[at.scale] = as_vector(graph, scale, x->type.dims[1]);
    operands[at.shift] = as_vector(graph, shift, x->type.dims[1]);
    union attributes attributes = conv->attributes;
    attributes.conv.has_prologue = true;
    struct node *fused = rebuild(graph, conv, operands, at.n_inputs, &attributes, NULL);
    if (!library_accepts(fused, context))
        return NULL;
    node_absorb(graph, fused, relu->inputs[0]->layer);
    node_absorb(graph, fused, relu->layer);
    node_explain(graph, fused, "applies a scale, a shift and a ReLU to its input as it reads it");
    return fused;
}

bool absorb_prologues(struct graph *graph, const struct pass_context *context)
{
    return graph_rewrite(graph, absorb_node, (void *)context);
}
