/* The epilogue pass: fuses a bias, a residual and an activation into the conv or matmul before them. Requires
 * precisions and legal contractions.
 *
 *     relu(conv(x, w) + bias + skip)   ->   conv(x, w, bias, skip) with a ReLU
 *
 * A residual addition that only a norm reads is left to the norm's kernel, which then adds, normalises and
 * scales in one pass and never stores the sum. */
#include "passes/pass.h"
#include "passes/rewrite.h"

#include <stdlib.h>

struct absorption {
    const struct pass_context *context;
    bool *feeds_norm; /* by old id */
};

struct call {
    struct node *contraction, *bias, *residual;
    enum contraction_activation activation;
};

/* The library call that `operand` is, if `user` can become part of it. */
static bool open_call(const struct node *user, struct node *operand, bool eager, struct call *call)
{
    const struct contraction_epilogue *epilogue = node_epilogue(operand);
    if (!epilogue || operand->in_loop_kernel || node_has_8_bits(operand) || epilogue->activation ||
        operand->n_users > 1 || operand->type.dtype != user->type.dtype ||
        !type_same_shape(&operand->type, &user->type) || (eager && operand->layer != user->layer))
        return false;
    struct fused_operands at = fused_operands(epilogue, false);
    *call = (struct call){operand, at.bias ? operand->inputs[at.bias] : NULL,
                          at.residual ? operand->inputs[at.residual] : NULL};
    return true;
}

static struct node *as_bias(struct graph *graph, struct node *x, const struct node *contraction)
{
    int64_t channels = contraction->type.dims[channel_axis(contraction)];
    x = build_broadcast(graph, build_reshape(graph, x, 1, (int64_t[]){-1}), 1, &channels);
    return x && x->type.dtype == contraction->type.dtype ? x : build_copy(graph, x, contraction->type.dtype);
}

static struct node *close_call(struct graph *graph, struct call call, const struct pass_context *context)
{
    /* cuDNN's precompiled fusions all have a bias. */
    if (!call.bias && call.contraction->op == OP_CONV)
        call.bias = as_bias(graph, build_scalar(graph, DTYPE_F32, 0), call.contraction);
    struct node model = *call.contraction;
    *node_epilogue(&model) =
        (struct contraction_epilogue){call.bias != NULL, call.residual != NULL, call.activation};
    struct fused_operands at = fused_operands(node_epilogue(&model), false);
    struct node *operands[MOST_FUSED_INPUTS] = {model.inputs[0], model.inputs[1]};
    if (at.bias)
        operands[at.bias] = call.bias;
    if (at.residual)
        operands[at.residual] = call.residual;
    struct node *fused = rebuild(graph, &model, operands, at.n_inputs, NULL, NULL);
    if (!library_accepts(fused, context))
        return NULL;
    node_absorb(graph, fused, graph->layer);
    return fused;
}

static struct node *absorb_addend(struct graph *graph, struct node *sum, const struct absorption *absorption,
                                  int side)
{
    struct call call;
    struct node *addend = sum->inputs[1 - side];
    if (!open_call(sum, sum->inputs[side], absorption->context->eager, &call) || addend == call.contraction)
        return NULL;
    if (!call.bias && varies_only_along(addend, channel_axis(call.contraction)))
        call.bias = as_bias(graph, addend, call.contraction);
    else if (!call.residual && type_same_shape(&addend->type, &sum->type) &&
             addend->type.dtype == sum->type.dtype && is_in_memory_anyway(addend) &&
             !absorption->feeds_norm[sum->id])
        call.residual = addend;
    else
        return NULL;
    return close_call(graph, call, absorption->context);
}

static struct node *absorb_activation(struct graph *graph, struct node *node,
                                      const struct pass_context *context)
{
    struct call call;
    if (!open_call(node, node->inputs[0], context->eager, &call) ||
        (node->op != OP_RELU && call.contraction->op != OP_MATMUL) ||
        (node->op == OP_GELU && !dtype_is_half(node->type.dtype)))
        return NULL;
    call.activation = node->op == OP_RELU ? CONTRACTION_RELU : CONTRACTION_GELU_TANH;
    struct node *fused = close_call(graph, call, context);
    if (fused && node->op == OP_GELU)
        node_explain(graph, fused, "exact GELU became the tanh form, which differs by at most 5e-4");
    return fused;
}

static struct node *absorb_node(struct graph *graph, struct node *node, void *context)
{
    const struct absorption *absorption = context;
    if (node->op == OP_RELU || node->op == OP_GELU || node->op == OP_GELU_TANH)
        return absorb_activation(graph, node, absorption->context);
    struct node *fused = NULL;
    for (int side = 0; node->op == OP_ADD && !fused && side < 2; side++)
        fused = absorb_addend(graph, node, absorption, side);
    return fused;
}

bool absorb_epilogues(struct graph *graph, const struct pass_context *context)
{
    struct absorption absorption = {context, allocate(graph->nodes.count, sizeof(bool))};
    graph_count_users(graph);
    FOR_NODES (node, graph)
        if (node->op == OP_NORMALIZE && node->inputs[0]->n_users == 1)
            absorption.feeds_norm[node->inputs[0]->id] = true;
    bool changed = graph_rewrite(graph, absorb_node, &absorption);
    free(absorption.feeds_norm);
    return changed;
}
