/* The shortcuts pass: two 1x1 convolutions that are added become one, over both inputs side by side, where
 * those are much smaller than the result. The first result is then not written and read back. Requires folded
 * constants and epilogues. A bottleneck block with a projection shortcut is the usual case:
 *
 *     conv(a, v, bias, conv(b, w))   ->   conv(concat(a, b), concat(v, w), bias)
 */
#include "passes/pass.h"
#include "passes/rewrite.h"

/* A smaller shortcut is better left to run beside its block, on another stream. */
enum { FEWEST_SAVED_BYTES = 32 << 20 };

static bool is_plain_projection(const struct node *node)
{
    if (node->op != OP_CONV || node->in_loop_kernel || node->math == PRECISION_FP8 || node_has_8_bits(node))
        return false;
    const struct conv_attributes *conv = &node->attributes.conv;
    const struct node *w = node->inputs[1];
    int bias = node_operands(node).bias;
    for (int axis = 0; axis < 2; axis++)
        if (conv->before[axis] || conv->after[axis] || conv->block[axis] || w->type.dims[2 + axis] != 1)
            return false;
    return conv->groups == 1 && !conv->has_prologue && !conv->zero_channels && w->op == OP_CONSTANT &&
           (!bias || node->inputs[bias]->op == OP_CONSTANT);
}

/* The elements of each pixel that joining the inputs may have to read and write once more. */
static int64_t copied_channels(const struct node *conv)
{
    const struct node *x = conv->inputs[0];
    const int64_t *stride = conv->attributes.conv.stride;
    bool is_written_in_place =
        stride[0] * stride[1] == 1 && x->n_users == 1 && node_class(node_under_views(x)) != CLASS_LEAF;
    return is_written_in_place ? 0 : x->type.dims[1];
}

/* All the shapes of a plan decide alike, so that they can share the weights. */
static bool joining_pays(const struct node *conv, const struct node *shortcut,
                         const struct pass_context *context)
{
    int64_t channels = conv->type.dims[1], pixel_bytes = (int64_t)type_bytes(&conv->type) / MAX(channels, 1);
    int64_t joined = conv->inputs[0]->type.dims[1] + shortcut->inputs[0]->type.dims[1];
    int64_t saved = 2 * pixel_bytes * (channels - copied_channels(conv) - copied_channels(shortcut));
    return joined <= channels &&
           pass_agree(context, "a shortcut is joined", joined, channels, saved >= FEWEST_SAVED_BYTES);
}

static struct node *pixels_read(struct graph *graph, const struct node *conv)
{
    struct node *x = conv->inputs[0];
    for (int axis = 2; axis < 4; axis++)
        x = build_slice(graph, x, axis, 0, conv->type.dims[axis], conv->attributes.conv.stride[axis - 2]);
    return x;
}

static struct node *join_shortcut(struct graph *graph, struct node *conv, void *context)
{
    if (!is_plain_projection(conv) || !node_operands(conv).residual || !node_operands(conv).bias)
        return NULL;
    struct node *shortcut = conv->inputs[node_operands(conv).residual],
                *bias = conv->inputs[node_operands(conv).bias];
    if (!is_plain_projection(shortcut) || shortcut->n_users > 1 || node_operands(shortcut).residual ||
        node_epilogue(shortcut)->activation || shortcut->math != conv->math ||
        shortcut->inputs[0]->type.dtype != conv->inputs[0]->type.dtype ||
        shortcut->layer->falls_back_exactly != conv->layer->falls_back_exactly ||
        !joining_pays(conv, shortcut, context))
        return NULL;
    if (node_operands(shortcut).bias)
        bias = build_copy(graph,
                          build_binary(graph, OP_ADD, bias, shortcut->inputs[node_operands(shortcut).bias]),
                          bias->type.dtype);
    struct node *operands[] = {
        build_concat(graph, (struct node *[]){pixels_read(graph, conv), pixels_read(graph, shortcut)}, 2, 1),
        build_concat(graph, (struct node *[]){conv->inputs[1], shortcut->inputs[1]}, 2, 1), bias};
    union attributes attributes = conv->attributes;
    attributes.conv.stride[0] = attributes.conv.stride[1] = 1;
    attributes.conv.epilogue.has_residual = false;
    struct node *joined = rebuild(graph, conv, operands, COUNT_OF(operands), &attributes, NULL);
    if (!library_accepts(joined, context))
        return NULL;
    node_absorb_all(graph, joined, shortcut);
    node_explain(graph, joined, "its shortcut's convolution was joined to it, as further input channels");
    return joined;
}

bool join_shortcuts(struct graph *graph, const struct pass_context *context)
{
    return graph->mode == GRAPH_INFERENCE && pass_enabled(context, "fold") &&
           pass_enabled(context, "concat") && graph_rewrite(graph, join_shortcut, (void *)context);
}
