/* The gradients of convolutions, matmul and attention. */
#include "passes/training/autodiff/backward.h"

#include "passes/repeat.h"

/* conv_data, conv_filter and conv each compute one of these three tensors from the other two. */
enum conv_role { IMAGE, FILTERS, FEATURES };

static const struct {
    enum op op;
    enum conv_role operands[2];
} conv_giving[] = {
    [IMAGE] = {OP_CONV_DATA, {FEATURES, FILTERS}},
    [FILTERS] = {OP_CONV_FILTER, {IMAGE, FEATURES}},
    [FEATURES] = {OP_CONV, {IMAGE, FILTERS}},
};

/* With dy in the result's role, an operand's gradient is the convolution that gives that operand's role. */
static void conv_backward(struct backward *backward, const struct node *node, struct node *dy)
{
    enum conv_role result = node->op == OP_CONV ? FEATURES : node->op == OP_CONV_DATA ? IMAGE : FILTERS;
    const enum conv_role *roles = conv_giving[result].operands;
    struct node *by_role[3];
    by_role[result] = dy;
    by_role[roles[0]] = node->inputs[0];
    by_role[roles[1]] = node->inputs[1];
    for (int i = 0; i < 2; i++) {
        if (!wants_gradient(backward, node->inputs[i]))
            continue;
        const enum conv_role *needs = conv_giving[roles[i]].operands;
        struct node *operands[] = {by_role[needs[0]], by_role[needs[1]]};
        add_gradient(backward, node->inputs[i],
                     graph_add(backward->graph, conv_giving[roles[i]].op, operands, 2, &node->attributes,
                               &node->inputs[i]->type));
    }
}

static struct node *transposed(struct graph *graph, struct node *x)
{
    if (!x)
        return NULL;
    int64_t axes[MAX_RANK] = {0, 1, 2, 3, 4, 5, 6, 7}, last = x->type.rank - 1;
    axes[last] = last - 1;
    axes[last - 1] = last;
    return build_permuted(graph, x, axes);
}

static struct node *matmul(struct graph *graph, struct node *a, struct node *b)
{
    return graph_add(graph, OP_MATMUL, (struct node *[]){a, b}, 2, NULL, NULL);
}

static struct node *as_matrix(struct graph *graph, struct node *x)
{
    return build_reshape(graph, x, 2, (int64_t[]){-1, x->type.dims[x->type.rank - 1]});
}

static void matmul_backward(struct backward *backward, const struct node *node, struct node *dy)
{
    struct graph *graph = backward->graph;
    struct node *a = node->inputs[0], *b = node->inputs[1];
    if (wants_gradient(backward, a))
        add_gradient(backward, a, matmul(graph, dy, transposed(graph, b)));
    if (!wants_gradient(backward, b))
        return;
    if (b->type.rank == 2) {
        a = as_matrix(graph, a);
        dy = as_matrix(graph, dy);
    }
    /* A transposed weight gets its gradient in the layout that it is stored in. */
    add_gradient(backward, b,
                 b->op == OP_TRANSPOSE ? transposed(graph, matmul(graph, transposed(graph, dy), a))
                                       : matmul(graph, transposed(graph, a), dy));
}

/* A dropout mask is made of random numbers, so it has no gradient. */
static void attention_backward(struct backward *backward, struct node *node, struct node *dy)
{
    struct graph *graph = backward->graph;
    struct node *operands[9] = {node->inputs[0], node->inputs[1], node->inputs[2], node, dy};
    for (int i = 3; i < node->n_inputs; i++)
        operands[3 + i] = node->inputs[i];
    operands[5] = follow(backward, node, build_result(graph, node, 1));
    struct node *bias = attention_bias_index(node) ? node->inputs[attention_bias_index(node)] : NULL;
    union attributes attributes = node->attributes;
    attributes.attention.has_bias_gradient = bias && wants_gradient(backward, bias);
    struct node *dq =
        graph_add(graph, OP_ATTENTION_BACKWARD, operands, node->n_inputs + 3, &attributes, NULL);
    if (dq) /* a bias may be wider */
        dq->type.dtype = node->type.dtype;
    struct node *dk = build_result(graph, dq, 1), *dv = build_result(graph, dq, 2);
    struct node *d_bias = attributes.attention.has_bias_gradient ? build_result(graph, dq, 3) : NULL;
    add_gradient(backward, node->inputs[0], dq);
    add_gradient(backward, node->inputs[1], dk);
    add_gradient(backward, node->inputs[2], dv);
    if (d_bias && has_periodic_bias(node))
        d_bias = build_sum_of_repeats(graph, d_bias, 0, bias->type.dims[0], REPEAT_WHOLE);
    if (d_bias)
        add_gradient(backward, bias, d_bias);
}

bool contraction_backward(struct backward *backward, struct node *node, struct node *dy)
{
    const struct contraction_epilogue *epilogue = node_epilogue(node);
    if (node->op == OP_ATTENTION_BACKWARD || (epilogue && (node->n_inputs > 2 || epilogue->activation)))
        return false;
    if (node->op == OP_ATTENTION && attention_keep_index(node) &&
        wants_gradient(backward, node->inputs[attention_keep_index(node)]))
        return false;
    if (node->op == OP_ATTENTION)
        attention_backward(backward, node, dy);
    else if (node->op == OP_MATMUL)
        matmul_backward(backward, node, dy);
    else
        conv_backward(backward, node, dy);
    return true;
}
