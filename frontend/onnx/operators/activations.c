/* Activations that are more than one primitive. */
#include "frontend/onnx/operators/compose.h"
#include "frontend/onnx/ranges.h"

#include <math.h>

/* As in PyTorch, no gradient passes at either bound. */
static struct node *clamp_to_unit(struct call *call, double slope, double shift)
{
    struct graph *graph = call->graph;
    struct node *x =
        build_with_scalar(graph, OP_ADD, build_with_scalar(graph, OP_MUL, call->x, slope), shift);
    if (!call->importer->options->train)
        return build_with_scalar(graph, OP_MINIMUM, build_unary(graph, OP_RELU, x), 1);
    /* The bounds are tested on the operand, since the slope 1/6 is inexact. */
    struct node *rising = slope < 0 ? build_unary(graph, OP_NEG, call->x) : call->x;
    enum dtype dtype = call->x->type.dtype;
    struct node *low = build_with_scalar(graph, OP_LESS_EQUAL, rising, (float)(-shift / fabs(slope)));
    struct node *high = build_binary(graph, OP_LESS_EQUAL,
                                     build_scalar(graph, dtype, (float)((1 - shift) / fabs(slope))), rising);
    return build_where(graph, low, build_scalar(graph, dtype, 0),
                       build_where(graph, high, build_scalar(graph, dtype, 1), x));
}

static struct node *hard_sigmoid(struct call *call)
{
    return clamp_to_unit(call, call_real(call, "alpha", 0.2), call_real(call, "beta", 0.5));
}

static struct node *hard_swish(struct call *call)
{
    return build_binary(call->graph, OP_MUL, call->x, clamp_to_unit(call, 1.0 / 6, 0.5));
}

/* Zero itself is on the lower side, whose slope PyTorch gives it. */
static struct node *up_to_zero(struct call *call, struct node *value, struct node *above)
{
    return build_where(call->graph, build_with_scalar(call->graph, OP_LESS_EQUAL, call->x, 0), value, above);
}

static struct node *leaky_relu(struct call *call)
{
    return up_to_zero(call, build_with_scalar(call->graph, OP_MUL, call->x, call_real(call, "alpha", 0.01)),
                      call->x);
}

static struct node *parametric_relu(struct call *call)
{
    return up_to_zero(call, build_binary(call->graph, OP_MUL, call->x, call_input(call, 1)), call->x);
}

static struct node *exponential_unit(struct call *call, double height, double width)
{
    struct graph *graph = call->graph;
    /* An exponential that overflows on the unused side would make the gradient NaN. */
    struct node *x = call->importer->options->train
                         ? up_to_zero(call, call->x, build_scalar(graph, call->x->type.dtype, 0))
                         : call->x;
    struct node *curve = build_unary(graph, OP_EXPM1, build_with_scalar(graph, OP_DIV, x, width));
    return up_to_zero(call, build_with_scalar(graph, OP_MUL, curve, height), call->x);
}

static struct node *elu(struct call *call)
{
    return exponential_unit(call, call_real(call, "alpha", 1), 1);
}

static struct node *celu(struct call *call)
{
    double alpha = call_real(call, "alpha", 1);
    return exponential_unit(call, alpha, alpha);
}

static struct node *selu(struct call *call)
{
    struct node *unit = exponential_unit(call, call_real(call, "alpha", 1.6732632423543772), 1);
    return build_with_scalar(call->graph, OP_MUL, unit, call_real(call, "gamma", 1.0507009873554805));
}

static struct node *exceeds(struct graph *graph, struct node *x, double bound)
{
    return x ? build_binary(graph, OP_LESS, build_scalar(graph, x->type.dtype, bound), x) : NULL;
}

static struct node *thresholded_relu(struct call *call)
{
    return build_where(call->graph, exceeds(call->graph, call->x, call_real(call, "alpha", 1)), call->x,
                       build_scalar(call->graph, call->x->type.dtype, 0));
}

static struct node *shrink(struct call *call)
{
    struct graph *graph = call->graph;
    struct node *x = dtype_is_float(call->x->type.dtype) ? call->x : build_cast(graph, call->x, DTYPE_F64);
    double bias = call_real(call, "bias", 0), bound = call_real(call, "lambd", 0.5);
    struct node *above =
        build_where(graph, exceeds(graph, x, bound), build_with_scalar(graph, OP_SUB, x, bias),
                    build_scalar(graph, call->x->type.dtype, 0));
    struct node *result = build_where(graph, build_with_scalar(graph, OP_LESS, x, -bound),
                                      build_with_scalar(graph, OP_ADD, x, bias), above);
    return build_cast(graph, result, call->x->type.dtype);
}

/* max(x, 0) + log(1 + exp(−|x|)), which cannot overflow. Unlike a ReLU, the maximum has the slope ½ at 0. */
static struct node *softplus(struct call *call)
{
    struct graph *graph = call->graph;
    struct node *tail =
        build_unary(graph, OP_EXP, build_unary(graph, OP_NEG, build_unary(graph, OP_ABS, call->x)));
    return build_binary(graph, OP_ADD, build_with_scalar(graph, OP_MAXIMUM, call->x, 0),
                        build_unary(graph, OP_LOG1P, tail));
}

static struct node *softsign(struct call *call)
{
    struct node *size = build_unary(call->graph, OP_ABS, call->x);
    return build_binary(call->graph, OP_DIV, call->x, build_with_scalar(call->graph, OP_ADD, size, 1));
}

static struct node *mish(struct call *call)
{
    return build_binary(call->graph, OP_MUL, call->x, build_unary(call->graph, OP_TANH, softplus(call)));
}

/* The gated forms have a second input. */
static struct node *gated(struct call *call, struct node *gate)
{
    return call->n_inputs > 1 ? build_binary(call->graph, OP_MUL, gate, call_input(call, 1)) : gate;
}

static struct node *gelu(struct call *call)
{
    enum op op = CHOICE(call, "approximate", "none", "tanh") ? OP_GELU_TANH : OP_GELU;
    return gated(call, build_unary(call->graph, op, call->x));
}

static struct node *swish(struct call *call)
{
    struct graph *graph = call->graph;
    struct node *scaled = build_with_scalar(graph, OP_MUL, call->x, call_real(call, "alpha", 1));
    return gated(call, build_binary(graph, OP_MUL, call->x, build_unary(graph, OP_SIGMOID, scaled)));
}

/* ONNX asks for the digits of a result close to 0, so the 1 that the largest value adds stays out of the sum.
 */
static struct node *log_softmax(struct graph *graph, struct node *x, int axis)
{
    struct node *wide = build_cast(graph, x, dtype_promote(x->type.dtype, DTYPE_F32));
    struct node *shifted =
        build_binary(graph, OP_SUB, wide, build_reduce(graph, OP_REDUCE_MAX, wide, 1 << axis));
    struct node *on_top = build_with_scalar(graph, OP_EQUAL, shifted, 0);
    struct node *lesser =
        build_where(graph, on_top, build_scalar(graph, DTYPE_F32, 0), build_unary(graph, OP_EXP, shifted));
    struct node *ties = build_reduce(graph, OP_REDUCE_SUM, build_cast(graph, on_top, DTYPE_F32), 1 << axis);
    struct node *excess = build_binary(graph, OP_ADD, build_reduce(graph, OP_REDUCE_SUM, lesser, 1 << axis),
                                       build_with_scalar(graph, OP_SUB, ties, 1));
    return build_cast(graph, build_binary(graph, OP_SUB, shifted, build_unary(graph, OP_LOG1P, excess)),
                      x->type.dtype);
}

/* Before opset 13, a row is all the axes from `axis` on. */
static struct node *over_rows(struct call *call)
{
    struct graph *graph = call->graph;
    const struct type *type = &call->x->type;
    struct node *x = call->x;
    int axis = call_axis(call, call->opset < 13 ? 1 : -1);
    if (call->opset < 13 && axis + 1 < type->rank) {
        struct type rows = *type;
        rows.dims[axis] = span_of(type, axis, type->rank);
        x = build_reshape(graph, x, axis + 1, rows.dims);
    }
    if (call_failed(call) || !type_count(type))
        return call->x;
    if (call->variant == OP_LOG_SOFTMAX)
        return compose_reshape_as(graph, log_softmax(graph, x, axis), call->x);
    if (call->variant == OP_SOFTMAX)
        return compose_reshape_as(graph, build_along_axis(graph, OP_SOFTMAX, x, axis), call->x);
    struct node *hit =
        build_binary(graph, OP_EQUAL, compose_arg_extreme(graph, OP_REDUCE_MAX, x, axis, false),
                     compose_places(graph, x, axis));
    return compose_reshape_as(graph, build_cast(graph, hit, type->dtype), call->x);
}

const struct onnx_operator onnx_activations[] = {
    {"Celu", 12, 1, 1, celu},
    {"Elu", 6, 1, 1, elu},
    {"GeGLU", 29, 2, 2, gelu},
    {"Gelu", 20, 1, 1, gelu},
    {"HardSigmoid", 6, 1, 1, hard_sigmoid},
    {"HardSwish", 14, 1, 1, hard_swish},
    {"Hardmax", 1, 1, 1, over_rows, OP_REDUCE_MAX},
    {"LeakyRelu", 6, 1, 1, leaky_relu},
    {"LogSoftmax", 1, 1, 1, over_rows, OP_LOG_SOFTMAX},
    {"Mish", 18, 1, 1, mish},
    {"PRelu", 7, 2, 2, parametric_relu, .weights = INPUT(1)},
    {"Selu", 6, 1, 1, selu},
    {"Shrink", 9, 1, 1, shrink},
    {"Softmax", 1, 1, 1, over_rows, OP_SOFTMAX},
    {"Softplus", 1, 1, 1, softplus},
    {"Softsign", 1, 1, 1, softsign},
    {"SwiGLU", 28, 2, 2, swish},
    {"Swish", 24, 1, 1, swish},
    {"ThresholdedRelu", 10, 1, 1, thresholded_relu},
    {0},
};
