/* Arithmetic, comparisons, logic and casts. */
#include "frontend/onnx/operators/compose.h"

#include <math.h>

static struct node *unary(struct call *call)
{
    return build_cast(call->graph, build_unary(call->graph, call->variant, call->x), call->x->type.dtype);
}

/* A model that computes sizes or buckets in floats counts on its own rounding at each step, so a step from
 * floats to whole numbers is folded here and not by the passes, which keep every digit. */
static struct node *whole_number(struct call *call)
{
    return compose_folded(call, unary(call));
}

static struct node *chain(struct call *call)
{
    struct node *result = call->x;
    for (int i = 1; i < call->n_inputs; i++)
        result = build_binary(call->graph, call->variant, result, call_input(call, i));
    return result;
}

static struct node *reversed(struct call *call)
{
    return build_binary(call->graph, call->variant, call_input(call, 1), call->x);
}

static struct node *mean(struct call *call)
{
    return build_with_scalar(call->graph, OP_DIV, chain(call), call->n_inputs);
}

static struct node *reciprocal(struct call *call)
{
    return build_binary(call->graph, OP_DIV, build_scalar(call->graph, call->x->type.dtype, 1), call->x);
}

static struct node *bitwise_not(struct call *call)
{
    return build_binary(call->graph, OP_XOR, call->x, build_integer(call->graph, call->x->type.dtype, -1));
}

static struct node *modulo(struct call *call)
{
    struct graph *graph = call->graph;
    struct node *divisor = call_input(call, 1), *rest = build_binary(graph, OP_REM, call->x, divisor);
    if (call_integer(call, "fmod", 0))
        return rest;
    struct node *signs_differ = build_binary(graph, OP_NOT_EQUAL, build_with_scalar(graph, OP_LESS, rest, 0),
                                             build_with_scalar(graph, OP_LESS, divisor, 0));
    struct node *wraps =
        build_binary(graph, OP_AND, signs_differ, build_with_scalar(graph, OP_NOT_EQUAL, rest, 0));
    return build_where(graph, wraps, build_binary(graph, OP_ADD, rest, divisor), rest);
}

/* By squaring, which is exact. An exponent past 63 fits only the bases −1, 0 and 1, where its parity counts.
 */
static struct node *integer_power(struct graph *graph, struct node *base, struct node *exponent)
{
    struct node *one = build_integer(graph, base->type.dtype, 1), *result = one;
    struct node *size = build_unary(graph, OP_ABS, build_cast(graph, exponent, DTYPE_I64));
    struct node *largest = build_with_scalar(graph, OP_ADD, build_with_scalar(graph, OP_AND, size, 1), 62);
    size = build_binary(graph, OP_MINIMUM, size, largest);
    for (int bit = 1; bit < 64; bit *= 2) {
        struct node *set = build_cast(graph, build_with_scalar(graph, OP_AND, size, bit), DTYPE_BOOL);
        result = build_binary(graph, OP_MUL, result, build_where(graph, set, base, one));
        base = build_binary(graph, OP_MUL, base, base);
    }
    return build_where(graph, build_with_scalar(graph, OP_LESS, exponent, 0),
                       build_binary(graph, OP_DIV, one, result), result);
}

static struct node *power(struct call *call)
{
    struct graph *graph = call->graph;
    struct node *base = call->x, *exponent = call_input(call, 1);
    enum dtype dtype = base->type.dtype;
    if (!dtype_is_float(dtype) && !dtype_is_float(exponent->type.dtype))
        return integer_power(graph, base, exponent);
    if (!dtype_is_float(dtype))
        base = build_cast(graph, base, DTYPE_F64);
    return build_cast(graph, build_binary(graph, OP_POW, base, exponent), dtype);
}

static struct node *is_infinite(struct call *call)
{
    struct graph *graph = call->graph;
    bool positive = call_integer(call, "detect_positive", 1),
         negative = call_integer(call, "detect_negative", 1);
    if (positive && negative)
        return build_with_scalar(graph, OP_EQUAL, build_unary(graph, OP_ABS, call->x), INFINITY);
    return build_with_scalar(graph, OP_EQUAL, call->x, positive ? INFINITY : negative ? -INFINITY : NAN);
}

static struct node *is_nan(struct call *call)
{
    return build_unary(call->graph, OP_IS_NAN, call->x);
}

static struct node *where(struct call *call)
{
    return build_where(call->graph, call->x, call_input(call, 1), call_input(call, 2));
}

/* At a bound torch.clamp passes the whole gradient, and a maximum or minimum would halve it. */
static struct node *bounded(struct call *call, enum op op, struct node *x, struct node *bound)
{
    struct graph *graph = call->graph;
    if (!bound || !call->importer->options->train)
        return bound ? build_binary(graph, op, x, bound) : x;
    struct node *beyond =
        op == OP_MAXIMUM ? build_binary(graph, OP_LESS, x, bound) : build_binary(graph, OP_LESS, bound, x);
    return build_where(graph, beyond, bound, x);
}

static bool is_number(struct call *call, const struct node *node, double number)
{
    struct tensor value;
    return node && type_count(&node->type) == 1 && !runtime_source(call->importer, node) &&
           known_value(call->importer, node, &value) && tensor_float_at(&value, 0) == number;
}

static struct node *clip(struct call *call)
{
    struct graph *graph = call->graph;
    struct node *x = call->x, *low = call_input(call, 1), *high = call_input(call, 2);
    if (!call->importer->options->train || !is_number(call, low, 0) || !is_number(call, high, 6))
        return bounded(call, OP_MINIMUM, bounded(call, OP_MAXIMUM, x, low), high);
    /* Exporters write ReLU6 so, and it passes no gradient at a bound. */
    x = build_where(graph, build_binary(graph, OP_LESS_EQUAL, x, low), low, x);
    return build_where(graph, build_binary(graph, OP_LESS_EQUAL, high, x), high, x);
}

static struct node *cast(struct call *call)
{
    call_ignore(call, "saturate"); /* both concern 8-bit floats */
    call_ignore(call, "round_mode");
    enum dtype dtype = DTYPE_F32;
    if (call_input(call, 1)) {
        dtype = call_input(call, 1)->type.dtype;
    } else {
        const Onnx__Attribute *to = call_required(call, "to", FORM_INTEGER);
        if (!to || !read_dtype(call->graph, to->integer, &dtype))
            return NULL;
    }
    struct node *result = build_cast(call->graph, call->x, dtype);
    bool to_whole = dtype_is_float(call->x->type.dtype) && dtype_is_integer(dtype);
    return to_whole ? compose_folded(call, result) : result;
}

static struct node *arc_tangent(struct call *call)
{
    return build_with_scalar(call->graph, OP_ATAN2, call->x, 1);
}

static struct node *tangent(struct call *call)
{
    return build_binary(call->graph, OP_DIV, build_unary(call->graph, OP_SIN, call->x),
                        build_unary(call->graph, OP_COS, call->x));
}

const struct onnx_operator onnx_arithmetic[] = {
    {"Abs", 6, 1, 1, unary, OP_ABS},
    {"Acos", 7, 1, 1, unary, OP_ACOS},
    {"Acosh", 9, 1, 1, unary, OP_ACOSH},
    {"Add", 7, 2, 2, chain, OP_ADD},
    {"And", 7, 2, 2, chain, OP_AND},
    {"Asin", 7, 1, 1, unary, OP_ASIN},
    {"Asinh", 9, 1, 1, unary, OP_ASINH},
    {"Atan", 7, 1, 1, arc_tangent},
    {"Atanh", 9, 1, 1, unary, OP_ATANH},
    {"BitwiseAnd", 18, 2, 2, chain, OP_AND},
    {"BitwiseNot", 18, 1, 1, bitwise_not},
    {"BitwiseOr", 18, 2, 2, chain, OP_OR},
    {"BitwiseXor", 18, 2, 2, chain, OP_XOR},
    {"Cast", 6, 1, 1, cast},
    {"CastLike", 15, 2, 2, cast},
    {"Ceil", 6, 1, 1, whole_number, OP_CEIL},
    {"Clip", 11, 1, 3, clip},
    {"Cos", 7, 1, 1, unary, OP_COS},
    {"Cosh", 9, 1, 1, unary, OP_COSH},
    {"Div", 7, 2, 2, chain, OP_DIV},
    {"Equal", 7, 2, 2, chain, OP_EQUAL},
    {"Erf", 9, 1, 1, unary, OP_ERF},
    {"Exp", 6, 1, 1, unary, OP_EXP},
    {"Expm1", 29, 1, 1, unary, OP_EXPM1},
    {"Floor", 6, 1, 1, whole_number, OP_FLOOR},
    {"Greater", 7, 2, 2, reversed, OP_LESS},
    {"GreaterOrEqual", 12, 2, 2, reversed, OP_LESS_EQUAL},
    {"IsInf", 10, 1, 1, is_infinite},
    {"IsNaN", 9, 1, 1, is_nan},
    {"Less", 7, 2, 2, chain, OP_LESS},
    {"LessOrEqual", 12, 2, 2, chain, OP_LESS_EQUAL},
    {"Log", 6, 1, 1, unary, OP_LOG},
    {"Log1p", 29, 1, 1, unary, OP_LOG1P},
    {"Max", 6, 1, MANY, chain, OP_MAXIMUM},
    {"Mean", 6, 1, MANY, mean, OP_ADD},
    {"Min", 6, 1, MANY, chain, OP_MINIMUM},
    {"Mod", 10, 2, 2, modulo},
    {"Mul", 7, 2, 2, chain, OP_MUL},
    {"Neg", 6, 1, 1, unary, OP_NEG},
    {"Not", 1, 1, 1, unary, OP_NOT},
    {"Or", 7, 2, 2, chain, OP_OR},
    {"Pow", 7, 2, 2, power},
    {"Reciprocal", 6, 1, 1, reciprocal},
    {"Relu", 6, 1, 1, unary, OP_RELU},
    {"Round", 11, 1, 1, whole_number, OP_ROUND},
    {"Sigmoid", 6, 1, 1, unary, OP_SIGMOID},
    {"Sign", 9, 1, 1, unary, OP_SIGN},
    {"Sin", 7, 1, 1, unary, OP_SIN},
    {"Sinh", 9, 1, 1, unary, OP_SINH},
    {"Sqrt", 6, 1, 1, unary, OP_SQRT},
    {"Sub", 7, 2, 2, chain, OP_SUB},
    {"Sum", 6, 1, MANY, chain, OP_ADD},
    {"Tan", 7, 1, 1, tangent},
    {"Tanh", 6, 1, 1, unary, OP_TANH},
    {"Where", 9, 3, 3, where},
    {"Xor", 7, 2, 2, chain, OP_XOR},
    {0},
};
