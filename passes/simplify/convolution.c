/* The reshape-conv pass: gives a convolution a shape that runs faster, with the same result. Requires
 * convolutions without epilogues.
 *
 * Filter taps that only ever meet padding are dropped, and so are pixels that no tap meets:
 *
 *     conv(x [N, C, 1, 1], w [K, C, 3, 3]) with padding 1   ->   conv(x, the centre of w)
 *
 * A filter as large as its image, or a strided one over very few channels, has its pixels moved into the
 * channels (space to depth). A patch embedding thereby becomes 1×1, which is a GEMM:
 *
 *     conv(x [N, 3, 32, 32], w [K, 3, 16, 16]) with stride 16   ->   conv([N, 768, 2, 2], [K, 768, 1, 1])
 *
 * A filter that is no multiple of its stride gets zero taps, which would spread a NaN to further outputs. The
 * guard's fallback skips them, and a training step refuses such a batch. In inference, a convolution that
 * stays in FP32 gets none. Nor does one in a graph without either defence, if its pixels stay apart up to an
 * output.
 */
#include "passes/pass.h"
#include "passes/precision/precision.h"
#include "passes/rewrite.h"

#include <stdlib.h>

struct conv {
    struct node *x, *w;
    union attributes attributes;
    bool refuses_zero_taps;
};

struct reshaping {
    const struct pass_context *context;
    bool *refuses_zero_taps; /* by old id */
};

/* The output size along the axis is `outputs`. Returns whether taps were dropped. */
static bool drop_idle_taps(struct graph *graph, struct conv *conv, int axis, int64_t outputs)
{
    struct conv_attributes *shape = &conv->attributes.conv;
    int64_t pixels = conv->x->type.dims[2 + axis], taps = conv->w->type.dims[2 + axis];
    int64_t dilation = shape->dilation[axis], before = shape->before[axis];
    int64_t travel = (outputs - 1) * shape->stride[axis];
    int64_t first = before > travel ? divide_up(before - travel, dilation) : 0;
    int64_t last = MIN(taps - 1, (pixels - 1 + before) / dilation);
    if (first > last || (first == 0 && last == taps - 1 && outputs > 1))
        return false;
    int64_t begin = first * dilation - before, end = last * dilation + travel + 1 - before;
    if (MIN(end, pixels) <= MAX(begin, 0))
        return false;
    conv->w = build_slice(graph, conv->w, 2 + axis, first, last - first + 1, 1);
    conv->x = build_slice(graph, conv->x, 2 + axis, MAX(begin, 0), MIN(end, pixels) - MAX(begin, 0), 1);
    shape->before[axis] = MAX(-begin, 0);
    shape->after[axis] = MAX(end - pixels, 0);
    if (outputs == 1)
        shape->stride[axis] = 1;
    return last - first + 1 < taps;
}

/* [N, C, H, W] -> [N, C · bh · bw, H / bh, W / bw], with the old channel outermost or innermost. */
static struct node *space_to_depth(struct graph *graph, struct node *x, const int64_t *block,
                                   bool channel_last)
{
    if (!x)
        return NULL;
    const int64_t *dims = x->type.dims;
    int64_t rows = dims[2] / block[0], columns = dims[3] / block[1];
    struct node *tiles =
        build_reshape(graph, x, 6, (int64_t[]){dims[0], dims[1], rows, block[0], columns, block[1]});
    tiles = build_transpose(graph, tiles,
                            channel_last ? (int64_t[]){0, 3, 5, 1, 2, 4} : (int64_t[]){0, 1, 3, 5, 2, 4});
    return build_reshape(graph, tiles, 4, (int64_t[]){dims[0], dims[1] * block[0] * block[1], rows, columns});
}

/* Pads or cuts the image so that the convolution needs no padding, and the filter to whole blocks. */
static void move_blocks_to_channels(struct graph *graph, struct conv *conv, const struct type *y,
                                    const int64_t *block, bool channel_last)
{
    struct conv_attributes *shape = &conv->attributes.conv;
    for (int axis = 0; axis < 2 && conv->x && conv->w; axis++) {
        int64_t taps = conv->w->type.dims[2 + axis], pixels = conv->x->type.dims[2 + axis];
        int64_t whole_taps = round_up(taps, block[axis]), before = shape->before[axis];
        int64_t needed = (y->dims[2 + axis] - 1) * block[axis] + whole_taps;
        conv->w = build_pad(graph, conv->w, 2 + axis, 0, whole_taps - taps, 0);
        int64_t met = needed - before - (whole_taps - taps);
        if (whole_taps > taps && met > 0 && met < pixels) /* only zero taps would meet the rest */
            conv->x = build_slice(graph, conv->x, 2 + axis, 0, pixels = met, 1);
        conv->x = build_pad(graph, conv->x, 2 + axis, before, MAX(needed - before - pixels, 0), 0);
        conv->x = build_slice(graph, conv->x, 2 + axis, 0, needed, 1);
        shape->before[axis] = shape->after[axis] = 0;
        shape->stride[axis] = 1;
    }
    conv->x = space_to_depth(graph, conv->x, block, channel_last);
    conv->w = space_to_depth(graph, conv->w, block, channel_last);
}

/* As an image has, or the few frames that a video's first convolution stacks. Those must then fit one K step
 * of 64, unless the result is a GEMM. */
static bool has_few_channels(int64_t channels, const int64_t *filter, const int64_t *stride)
{
    bool is_patch = filter[0] == stride[0] && filter[1] == stride[1];
    return channels <= 4 ||
           (channels < 16 && channels != 8 && (is_patch || stride[0] * stride[1] <= 64 / channels));
}

static const char *move_pixels(struct graph *graph, struct conv *conv, const struct type *y)
{
    const struct conv_attributes *shape = &conv->attributes.conv;
    if (!conv->x || !conv->w || shape->groups != 1 || shape->dilation[0] != 1 || shape->dilation[1] != 1)
        return NULL;
    const int64_t *x = conv->x->type.dims, *w = conv->w->type.dims;
    int64_t stride[2] = {shape->stride[0], shape->stride[1]}, filter[2] = {w[2], w[3]};
    if (w[2] * w[3] > 1 && y->dims[2] * y->dims[3] == 1 && x[2] == w[2] && x[3] == w[3]) {
        move_blocks_to_channels(graph, conv, y, filter, true);
        return "the filter covers its whole image, so this is a GEMM";
    }
    if (!has_few_channels(x[1], filter, stride) || stride[0] * stride[1] == 1 || w[2] < stride[0] ||
        w[3] < stride[1] || type_count(&conv->x->type) > MAX_ELEMENTS / 8)
        return NULL;
    if (w[2] % stride[0] || w[3] % stride[1]) {
        if (conv->refuses_zero_taps)
            return NULL;
        for (int axis = 0; axis < 2; axis++) {
            conv->attributes.conv.block[axis] = stride[axis];
            conv->attributes.conv.zero_taps[axis] = round_up(filter[axis], stride[axis]) - filter[axis];
        }
    }
    move_blocks_to_channels(graph, conv, y, stride, false);
    return "each stride's block of pixels became channels, since tensor cores need more than a few";
}

/* Reads the same rearranged image as the forward pass does, and rearranges its result back. */
static struct node *reshape_filter_gradient(struct graph *graph, const struct node *node)
{
    const int64_t *w = node->type.dims, *stride = node->attributes.conv.stride;
    struct node *dy = node->inputs[1],
                *shape = build_broadcast(graph, build_scalar(graph, DTYPE_F32, 0), 4, w);
    struct conv conv = {node->inputs[0], shape, node->attributes};
    if (dy->type.dims[2] * dy->type.dims[3] == 1 || !move_pixels(graph, &conv, &dy->type) || !conv.w)
        return NULL;
    int64_t rows = conv.w->type.dims[2], columns = conv.w->type.dims[3];
    struct node *dw = rebuild(graph, node, (struct node *[]){conv.x, dy}, 2, &conv.attributes, &conv.w->type);
    dw = build_reshape(graph, dw, 6, (int64_t[]){w[0], w[1], stride[0], stride[1], rows, columns});
    dw = build_transpose(graph, dw, (int64_t[]){0, 1, 4, 2, 5, 3});
    dw = build_reshape(graph, dw, 4, (int64_t[]){w[0], w[1], rows * stride[0], columns * stride[1]});
    return build_slice(graph, build_slice(graph, dw, 2, 0, w[2], 1), 3, 0, w[3], 1);
}

static struct node *reshape_node(struct graph *graph, struct node *node, void *context)
{
    const struct reshaping *reshaping = context;
    if (node->op == OP_CONV_FILTER && type_count(&node->type) && type_count(&node->inputs[0]->type) &&
        type_count(&node->inputs[1]->type))
        return reshape_filter_gradient(graph, node);
    if (node->op != OP_CONV || node->n_inputs != 2 || !type_count(&node->type) ||
        !type_count(&node->inputs[0]->type))
        return NULL;
    struct conv conv = {node->inputs[0], node->inputs[1], node->attributes};
    conv.refuses_zero_taps =
        graph->mode == GRAPH_INFERENCE
            ? pass_agree(reshaping->context, "no zero taps", conv.w->type.dims[0], type_count(&conv.w->type),
                         reshaping->refuses_zero_taps[node->id])
            : reshaping->refuses_zero_taps[node->id];
    bool dropped = false;
    for (int axis = 0; axis < 2 && conv.x && conv.w; axis++)
        dropped |= drop_idle_taps(graph, &conv, axis, node->type.dims[2 + axis]);
    const char *moved = move_pixels(graph, &conv, &node->type);
    if (conv.x == node->inputs[0] && conv.w == node->inputs[1])
        return NULL;
    struct node *result = rebuild(graph, node, (struct node *[]){conv.x, conv.w}, 2, &conv.attributes, NULL);
    if (result && dropped)
        node_explain(graph, result, "filter taps that only meet padding were dropped");
    if (result && moved)
        node_explain(graph, result, "%s", moved);
    return result;
}

/* Whether each of its results reads the whole of an image. */
static bool mixes_pixels(const struct node *node, int64_t images)
{
    int64_t axes = node->op == OP_NORMALIZE                             ? node->attributes.normalize.axes
                   : op_table[node->op].attributes == ATTRIBUTES_REDUCE ? node->attributes.reduce.axes
                                                                        : 0;
    bool is_dense = node->op == OP_MATMUL && type_count(&node->type) == images * width_of(node);
    return is_dense || node->op == OP_ATTENTION || (axes & 12) == 12 || (axes & 6) == 6;
}

/* In most networks a pool or a batch norm gives a NaN to all of an image's outputs anyway. */
static bool pixels_stay_apart(const struct graph *graph, const struct node *conv)
{
    enum { APART = 1, MIXED };
    unsigned char *reach = allocate(graph->nodes.count, 1);
    reach[conv->id] = APART;
    FOR_NODES (node, graph) {
        for (int i = 0; i < node->n_inputs; i++)
            reach[node->id] = MAX(reach[node->id], reach[node->inputs[i]->id]);
        if (reach[node->id] && mixes_pixels(node, conv->type.dims[0]))
            reach[node->id] = MIXED;
    }
    bool apart = false;
    for (size_t i = 0; i < graph_count_results(graph); i++)
        apart |= !graph->outputs.items[i].is_gradient && reach[graph->outputs.items[i].node->id] == APART;
    free(reach);
    return apart;
}

bool reshape_convolutions(struct graph *graph, const struct pass_context *context)
{
    struct reshaping reshaping = {context, graph_has_gradients(graph)
                                               ? allocate(graph->nodes.count, sizeof(bool))
                                               : foresee_fp32_layers(graph, context)};
    FOR_NODES (node, graph)
        if ((graph->mode == GRAPH_EVALUATION || graph->mode == GRAPH_GRADIENTS) && node->op == OP_CONV &&
            has_few_channels(node->inputs[0]->type.dims[1], node->inputs[1]->type.dims + 2,
                             node->attributes.conv.stride))
            reshaping.refuses_zero_taps[node->id] |= pixels_stay_apart(graph, node);
    bool changed = graph_rewrite(graph, reshape_node, &reshaping);
    free(reshaping.refuses_zero_taps);
    return changed;
}
