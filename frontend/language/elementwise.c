/* The elementwise ops as builtins. On plain numbers they are computed at once: sqrt(2) is a number. */
#include "frontend/language/sizes.h"

#include <math.h>

static double (*const real_functions[OP_COUNT])(double) = {
    [OP_ABS] = fabs,  [OP_FLOOR] = floor, [OP_CEIL] = ceil,   [OP_ROUND] = rint,  [OP_SQRT] = sqrt,
    [OP_EXP] = exp,   [OP_EXPM1] = expm1, [OP_LOG1P] = log1p, [OP_LOG] = log,     [OP_SIN] = sin,
    [OP_COS] = cos,   [OP_TANH] = tanh,   [OP_ERF] = erf,     [OP_ASIN] = asin,   [OP_ACOS] = acos,
    [OP_SINH] = sinh, [OP_COSH] = cosh,   [OP_ASINH] = asinh, [OP_ACOSH] = acosh, [OP_ATANH] = atanh,
    [OP_ERFC] = erfc,
};

static struct value apply_to_number(struct interpreter *in, enum op op, struct value x)
{
    if (value_is_size(x) && real_functions[op])
        return apply_to_size(in, op, x);
    if (!value_is_number(x) || !real_functions[op])
        return fail(in, "expected a tensor or a number, not %s", value_describe(in, x));
    bool rounds = op == OP_FLOOR || op == OP_CEIL || op == OP_ROUND;
    if (x.kind == VALUE_INTEGER && (rounds || op == OP_ABS))
        return op == OP_ABS && x.integer < 0 ? apply_unary(in, OPERATOR_NEGATE, x) : x;
    double result = real_functions[op](value_number(x));
    return rounds && fabs(result) < 0x1p63 ? value_integer((int64_t)result) : value_real(result);
}

struct value builtin_elementwise(struct interpreter *in, const struct value *arguments)
{
    const char *name = in->context.block->syntax->name->text;
    enum op op = OP_COPY;
    op_parse(name + (name[0] == '_'), &op);
    int n_inputs = op_table[op].min_inputs;
    if (n_inputs == 1)
        return arguments[0].kind == VALUE_TENSOR ? built(in, build_unary(in->graph, op, arguments[0].node))
                                                 : apply_to_number(in, op, arguments[0]);
    struct value a = arguments[n_inputs - 2], b = arguments[n_inputs - 1];
    struct node *left = operand_beside(in, a, b), *right = operand_beside(in, b, a);
    return built(in, op == OP_WHERE ? build_where(in->graph, arguments[0].node, left, right)
                                    : build_binary(in->graph, op, left, right));
}
