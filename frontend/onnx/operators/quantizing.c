/* To and from quantised tensors. The operators that compute on them are in quantized_operators.net. */
#include "frontend/onnx/operators/compose.h"
#include "ir/quantize.h"

static struct quantization read_quantization(struct call *call)
{
    return (struct quantization){call_input(call, 1), call_input(call, 2), call_integer(call, "axis", 1),
                                 call_integer(call, "block_size", 0)};
}

static bool read_output_dtype(struct call *call, enum dtype *dtype)
{
    int64_t element = call_integer(call, "output_dtype", 0);
    return !element || read_narrow_dtype(call->graph, element, dtype);
}

static struct node *quantize(struct call *call)
{
    struct quantization by = read_quantization(call);
    enum dtype dtype = by.zero ? by.zero->type.dtype : DTYPE_U8;
    call_ignore(call, "precision"); /* the division is FP32's */
    if (!read_output_dtype(call, &dtype))
        return NULL;
    if (!call_integer(call, "saturate", 1) && dtype_is_fp8(dtype))
        return graph_fail(call->graph, "FP8 always saturates; export the model with saturate = 1");
    if (by.scale->type.dtype == DTYPE_I32)
        by.scale = build_cast(call->graph, by.scale, DTYPE_F32);
    return build_quantize(call->graph, call->x, by, dtype);
}

static struct node *dequantize(struct call *call)
{
    struct quantization by = read_quantization(call);
    enum dtype dtype = by.scale->type.dtype;
    return read_output_dtype(call, &dtype)
               ? build_cast(call->graph, build_dequantize(call->graph, call->x, by), dtype)
               : NULL;
}

/* The range takes in zero. As in ONNX Runtime, a tensor of zeros gets a scale of 1. */
void import_dynamic_quantization(struct graph *graph, struct node *x, struct node *outputs[3])
{
    struct node *extremes[2];
    for (int i = 0; i < 2; i++) {
        struct node *extreme = type_count(&x->type) ? build_reduce(graph, i ? OP_REDUCE_MAX : OP_REDUCE_MIN,
                                                                   x, axes_from(0, x->type.rank))
                                                    : build_scalar(graph, DTYPE_F32, 0);
        extremes[i] =
            build_with_scalar(graph, i ? OP_MAXIMUM : OP_MINIMUM, build_reshape(graph, extreme, 0, NULL), 0);
    }
    struct node *width = build_binary(graph, OP_SUB, extremes[1], extremes[0]);
    struct quantization by = {build_where(graph, build_with_scalar(graph, OP_EQUAL, width, 0),
                                          build_scalar(graph, DTYPE_F32, 1),
                                          build_with_scalar(graph, OP_DIV, width, UINT8_MAX))};
    by.zero = build_quantize(graph, build_unary(graph, OP_NEG, extremes[0]), by, DTYPE_U8);
    outputs[0] = build_quantize(graph, x, by, DTYPE_U8);
    outputs[1] = by.scale;
    outputs[2] = by.zero;
}

static struct node *quantize_dynamically(struct call *call)
{
    struct node *outputs[3];
    import_dynamic_quantization(call->graph, call->x, outputs);
    call_output(call, 1, outputs[1]);
    call_output(call, 2, outputs[2]);
    return outputs[0];
}

const struct onnx_operator onnx_quantizing[] = {
    {"DequantizeLinear", 10, 2, 3, dequantize},
    {"DynamicQuantizeLinear", 11, 1, 1, quantize_dynamically},
    {"QuantizeLinear", 10, 2, 3, quantize},
    {0},
};
