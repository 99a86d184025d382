/* The fp8-residuals pass: a convolution adds the E4M3 copy of its residual, where the 16-bit one is needed
 * for nothing else. Requires the fp8 pass. A residual network is bound by the traffic of those tensors.
 *
 *     q = e4m3 copy(r / s), relu(conv(x, w, bias, r))   ->   relu(conv(x, w, bias) + q s)
 *
 * The addition and the ReLU then join the convolution again, with the next copy, as a generated epilogue. */
#include "passes/pass.h"
#include "passes/precision/fp8.h"
#include "passes/rewrite.h"

#include <stdlib.h>

struct narrowing {
    const struct pass_context *context;
    struct node **copies; /* by old id: that of a convolution's residual, or NULL if it stays wide */
};

/* Only a copy that is made before the convolution serves it. */
static struct node **find_copies(struct graph *graph)
{
    struct node **copies = allocate(2 * graph->nodes.count, sizeof(struct node *));
    struct node **of_tensor = copies + graph->nodes.count;
    graph_count_users(graph);
    FOR_NODES (node, graph) {
        const struct node *source = read_fp8_copy(node).source;
        if (source && source->n_users == 2)
            of_tensor[source->id] = node;
        if (node->op == OP_CONV && node_operands(node).bias && node_operands(node).residual &&
            node->layer->pinned == PRECISION_AUTO && node_epilogue(node)->activation != CONTRACTION_GELU_TANH)
            copies[node->id] = of_tensor[node->inputs[node_operands(node).residual]->id];
    }
    return copies;
}

/* The bias takes the copy's centres. */
static struct node *without_residual(struct graph *graph, const struct node *conv, struct fp8_copy copy)
{
    struct node *operands[MOST_FUSED_INPUTS];
    int count = 0;
    for (int i = 0; i < conv->n_inputs; i++)
        if (i != node_operands(conv).residual)
            operands[count++] = conv->inputs[i];
    if (copy.centres) {
        struct node **bias = &operands[node_operands(conv).bias];
        struct node *centres = build_reshape(graph, copy.centres, 1, (int64_t[]){-1});
        centres = build_with_scalar(graph, OP_DIV, centres, copy.factor);
        *bias = build_copy(graph, build_binary(graph, OP_ADD, *bias, centres), (*bias)->type.dtype);
    }
    union attributes attributes = conv->attributes;
    attributes.conv.epilogue = (struct contraction_epilogue){.has_bias = true};
    return rebuild(graph, conv, operands, count, &attributes, NULL);
}

static struct node *narrow_residual(struct graph *graph, struct node *node, void *context)
{
    const struct narrowing *narrowing = context;
    struct node *codes = narrowing->copies[node->id],
                *bare = codes ? without_residual(graph, node, read_fp8_copy(codes)) : NULL;
    if (!library_accepts(bare, narrowing->context))
        return NULL;
    node_explain(graph, bare, "adds its residual from the E4M3 copy that another layer reads");
    double scale = 1 / read_fp8_copy(codes).factor;
    struct node *sum = build_binary(
        graph, OP_ADD, bare, build_binary(graph, OP_MUL, codes, build_scalar(graph, DTYPE_F32, scale)));
    sum = node_epilogue(node)->activation ? build_unary(graph, OP_RELU, sum) : sum;
    if (sum)
        sum->type.dtype = node->type.dtype;
    return sum;
}

bool narrow_residuals(struct graph *graph, const struct pass_context *context)
{
    struct narrowing narrowing = {context, find_copies(graph)};
    bool changed = graph_rewrite(graph, narrow_residual, &narrowing);
    free((void *)narrowing.copies);
    return changed;
}
