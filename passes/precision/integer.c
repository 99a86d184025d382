/* The integer pass: a conv or matmul of two dequantised tensors multiplies their 8-bit codes instead.
 * Requires folded constants.
 *
 *     matmul(dequantize(x, sx, zx), dequantize(w, sw, zw))
 *         ->   cast(i32 matmul(x, w) − zx Σw − zw Σx + K zx zw) * (sx sw)
 *
 * The sums run along K, so no scale or zero point may vary along it. All of this is exact. Codes of E4M3 have
 * no zero points, and their products are added in FP32. */
#include "ir/gpu.h"
#include "ir/reference/evaluate.h"
#include "passes/pass.h"
#include "passes/rewrite.h"

/* With a longer K, sums of products of 255 could pass the end of i32. */
enum { LONGEST_K = 1 << 15, SIGN = 128 };

struct factor {
    struct node *codes, *scale, *zero;
};

/* The views between the operand and its dequantize, applied to `x` instead. */
static struct node *view_like(struct graph *graph, const struct node *operand, struct node *x)
{
    if (node_class(operand) != CLASS_VIEW)
        return build_broadcast(graph, x, operand->type.rank, operand->type.dims);
    x = view_like(graph, operand->inputs[0], x);
    return graph_add(graph, operand->op, &x, 1, &operand->attributes, &operand->type);
}

/* The same for strides alone. False where the views would need a copy. */
static bool strides_like(const struct node *operand, const struct node *x, struct tensor *view)
{
    static const double nothing;
    if (node_class(operand) != CLASS_VIEW) {
        struct tensor values = tensor_wrap(&x->type, &nothing);
        *view = tensor_broadcast(&values, &operand->type);
        return true;
    }
    struct tensor inner;
    return strides_like(operand->inputs[0], x, &inner) && evaluate_view(operand, &inner, view);
}

/* Bit i is set if the dequantize's scale or zero point varies along axis i of the operand. */
static int64_t varying_axes(const struct node *operand, int index)
{
    struct tensor view;
    if (!strides_like(operand, node_under_views(operand)->inputs[index], &view))
        return -1;
    int64_t axes = 0;
    for (int axis = 0; axis < view.type.rank; axis++)
        axes |= (int64_t)(view.type.dims[axis] > 1 && view.strides[axis]) << axis;
    return axes;
}

static int64_t summed_axes(const struct node *contraction, int side)
{
    return contraction->op == OP_CONV ? 2 | 4 | 8 : 1 << (contraction->inputs[side]->type.rank - 1 - side);
}

static bool is_everywhere(const struct node *node, double value)
{
    node = node_under_views(node);
    bool same = is_fixed_constant(node);
    for (int64_t i = 0, count = type_count(&node->type); same && i < count; i++)
        same = tensor_float_at(&node->attributes.constant.value, i) == value;
    return same;
}

static bool has_codes(const struct node *contraction, int side, bool fp8)
{
    const struct node *operand = contraction->inputs[side], *source = node_under_views(operand);
    if (source->op != OP_DEQUANTIZE || !type_count(&operand->type) ||
        (varying_axes(operand, 1) | varying_axes(operand, 2)) & summed_axes(contraction, side))
        return false;
    enum dtype dtype = source->inputs[0]->type.dtype;
    const struct node *zero = source->inputs[2];
    return fp8 ? dtype == DTYPE_E4M3 && is_everywhere(zero, 0)
               : (dtype == DTYPE_I8 || dtype == DTYPE_U8) &&
                     (zero->type.dtype == dtype || is_everywhere(zero, 0));
}

/* One of a dequantize's operands, with an extent of 1 wherever it does not vary. */
static struct node *take_parameter(struct graph *graph, const struct node *operand, int index)
{
    struct node *values = node_under_views(operand)->inputs[index];
    if (type_count(&values->type) == 1)
        return build_reshape(graph, values, 0, NULL);
    int64_t axes = varying_axes(operand, index);
    values = view_like(graph, operand, values);
    for (int axis = 0; axis < operand->type.rank; axis++)
        values = axes >> axis & 1 ? values : build_slice(graph, values, axis, 0, 1, 1);
    return values;
}

static struct factor take_factor(struct graph *graph, const struct node *operand)
{
    return (struct factor){view_like(graph, operand, node_under_views(operand)->inputs[0]),
                           take_parameter(graph, operand, 1), take_parameter(graph, operand, 2)};
}

/* Gives the codes this type, and moves the zero point with them. It becomes i32, or NULL if it is 0. */
static void recode(struct graph *graph, const struct node *operand, enum dtype dtype, struct factor *factor)
{
    const struct node *source = node_under_views(operand);
    int shift = source->inputs[0]->type.dtype == dtype ? 0 : dtype == DTYPE_I8 ? SIGN : -SIGN;
    if (shift) {
        struct node *flipped = build_with_scalar(graph, OP_XOR, source->inputs[0], shift);
        factor->codes = view_like(graph, operand, build_cast(graph, flipped, dtype));
    }
    factor->zero = is_everywhere(source->inputs[2], shift)
                       ? NULL
                       : build_with_scalar(graph, OP_SUB, build_cast(graph, factor->zero, DTYPE_I32), shift);
}

static bool is_padded(const struct node *node)
{
    const struct conv_attributes *conv = &node->attributes.conv;
    return node->op == OP_CONV && (conv->before[0] || conv->before[1] || conv->after[0] || conv->after[1]);
}

/* cuBLASLt takes only i8. But a convolution pads with zeros, which is right only where the zero point is 0.
 */
static enum dtype input_dtype(const struct node *node)
{
    const struct node *source = node_under_views(node->inputs[0]);
    bool starts_at_zero = is_everywhere(source->inputs[2], dtype_table[source->inputs[0]->type.dtype].lowest);
    return is_padded(node) && starts_at_zero ? DTYPE_U8 : DTYPE_I8;
}

static void pad_with_zero_point(struct graph *graph, struct factor *x, struct conv_attributes *conv)
{
    struct node *centred = build_binary(graph, OP_SUB, build_cast(graph, x->codes, DTYPE_I32), x->zero);
    for (int i = 0; i < 2; i++) {
        centred = build_pad(graph, centred, 2 + i, conv->before[i], conv->after[i], 0);
        conv->before[i] = conv->after[i] = 0;
    }
    x->codes = build_cast(graph, build_binary(graph, OP_ADD, centred, x->zero), DTYPE_I8);
}

/* What goes with the weights' output channels, along those of the result. */
static struct node *along_outputs(struct graph *graph, const struct node *node, struct node *values)
{
    return values && values->type.rank && node->op == OP_CONV ? build_swap_axes(graph, values, 0, 1) : values;
}

/* Σx, for each element of the product. */
static struct node *sum_inputs(struct graph *graph, const struct node *product)
{
    struct node *x = build_cast(graph, product->inputs[0], DTYPE_I32);
    if (product->op == OP_MATMUL)
        return build_reduce(graph, OP_REDUCE_SUM, x, summed_axes(product, 0));
    const struct conv_attributes *conv = &product->attributes.conv;
    const int64_t *filter = product->inputs[1]->type.dims;
    union attributes attributes = {.window = {{1, 1, filter[2], filter[3]},
                                              {1, 1, conv->stride[0], conv->stride[1]},
                                              {1, 1, conv->dilation[0], conv->dilation[1]},
                                              {0, 0, conv->before[0], conv->before[1]},
                                              {0, 0, conv->after[0], conv->after[1]}}};
    x = build_reduce(graph, OP_REDUCE_SUM, x, 1 << 1);
    return graph_add(graph, OP_WINDOW_SUM, &x, 1, &attributes, NULL);
}

/* zx Σw − K zx zw is zx Σ(w − zw). */
static struct node *subtract_zero_points(struct graph *graph, struct node *product, struct factor x,
                                         struct factor w)
{
    struct node *sums = product;
    if (x.zero) {
        struct node *weights = build_cast(graph, w.codes, DTYPE_I32);
        weights = w.zero ? build_binary(graph, OP_SUB, weights, w.zero) : weights;
        weights = along_outputs(graph, product,
                                build_reduce(graph, OP_REDUCE_SUM, weights, summed_axes(product, 1)));
        sums = build_binary(graph, OP_SUB, sums, build_binary(graph, OP_MUL, x.zero, weights));
    }
    if (w.zero)
        sums = build_binary(
            graph, OP_SUB, sums,
            build_binary(graph, OP_MUL, along_outputs(graph, product, w.zero), sum_inputs(graph, product)));
    return sums;
}

static struct node *multiply_codes(struct graph *graph, const struct node *node, bool fp8)
{
    struct factor x = take_factor(graph, node->inputs[0]), w = take_factor(graph, node->inputs[1]);
    union attributes attributes = node->attributes;
    if (!fp8) {
        recode(graph, node->inputs[0], input_dtype(node), &x);
        recode(graph, node->inputs[1], DTYPE_I8, &w);
        if (x.zero && is_padded(node))
            pad_with_zero_point(graph, &x, &attributes.conv);
    }
    struct node *product =
        graph_add(graph, node->op, (struct node *[]){x.codes, w.codes}, 2, &attributes, NULL);
    if (!product)
        return NULL;
    product->math = fp8 ? PRECISION_FP8 : PRECISION_INT8;
    product->absorbed = node->absorbed;
    node_explain(graph, product, "%s: the model quantises both factors", precision_name(product->math));
    struct node *sums = fp8 ? product : subtract_zero_points(graph, product, x, w);
    sums = build_cast(graph, sums, dtype_promote(node->type.dtype, DTYPE_F32));
    if (node->type.dtype == DTYPE_F64 && is_everywhere(x.scale, 1) && is_everywhere(w.scale, 1))
        return sums;
    struct node *scale = widen(build_binary(graph, OP_MUL, x.scale, along_outputs(graph, node, w.scale)));
    return build_binary(graph, OP_MUL, sums, scale);
}

static struct node *convert_node(struct graph *graph, struct node *node, void *context)
{
    const struct node *below = node->op == OP_CAST ? node->inputs[0] : node;
    if (node->op == OP_CAST && below->op == OP_CAST && below->type.dtype == DTYPE_F64 &&
        node->type.dtype == DTYPE_I32 && below->inputs[0]->type.dtype == DTYPE_I32)
        return below->inputs[0]; /* the way back from an operator whose result is the sums themselves */
    if (!(node->op == OP_MATMUL || (node->op == OP_CONV && node->attributes.conv.groups == 1)) ||
        node->n_inputs != 2 || !type_count(&node->type))
        return NULL;
    if (has_codes(node, 0, false) && has_codes(node, 1, false) &&
        node_flops(node) / 2 <= LONGEST_K * (double)type_count(&node->type))
        return multiply_codes(graph, node, false);
    bool has_fp8 = gpu_has(((const struct pass_context *)context)->architecture, GPU_FP8);
    return has_fp8 && has_codes(node, 0, true) && has_codes(node, 1, true) ? multiply_codes(graph, node, true)
                                                                           : NULL;
}

bool multiply_quantized(struct graph *graph, const struct pass_context *context)
{
    return graph->mode == GRAPH_INFERENCE && graph_rewrite(graph, convert_node, (void *)context);
}
