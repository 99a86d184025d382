/* Operators on values that are known at compile time. Numbers follow Python, but integers have 64 bits. */
#include "frontend/language/sizes.h"

#include <math.h>
#include <string.h>

static const char *const spellings[] = {"+", "-",  "*", "/",  "//", "%",   "**", "@", "==", "!=",
                                        "<", "<=", ">", ">=", "in", "and", "or", "-", "not"};

static struct value fail_operands(struct interpreter *in, enum operator_kind operation, struct value a,
                                  struct value b)
{
    return fail(in, "'%s' cannot be applied to %s and %s", spellings[operation], value_describe(in, a),
                value_describe(in, b));
}

static bool power_overflows(int64_t base, int64_t exponent, int64_t *result)
{
    for (*result = 1; exponent; exponent /= 2)
        if ((exponent % 2 && __builtin_mul_overflow(*result, base, result)) ||
            (exponent > 1 && __builtin_mul_overflow(base, base, &base)))
            return true;
    return false;
}

static bool integers_overflow(enum operator_kind operation, int64_t a, int64_t b, int64_t *result)
{
    switch (operation) {
    case OPERATOR_ADD: return __builtin_add_overflow(a, b, result);
    case OPERATOR_SUBTRACT: return __builtin_sub_overflow(a, b, result);
    case OPERATOR_MULTIPLY: return __builtin_mul_overflow(a, b, result);
    case OPERATOR_POWER: return power_overflows(a, b, result);
    default: break;
    }
    if (b == -1)
        return __builtin_mul_overflow(a, operation == OPERATOR_REMAINDER ? 0 : -1, result);
    bool rounded_up = a % b && (a < 0) != (b < 0);
    *result = operation == OPERATOR_REMAINDER ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
    return false;
}

static double apply_to_reals(enum operator_kind operation, double a, double b)
{
    switch (operation) {
    case OPERATOR_ADD: return a + b;
    case OPERATOR_SUBTRACT: return a - b;
    case OPERATOR_MULTIPLY: return a * b;
    case OPERATOR_DIVIDE: return a / b;
    case OPERATOR_FLOOR_DIVIDE: return floor(a / b);
    case OPERATOR_REMAINDER: return a - b * floor(a / b);
    default: return pow(a, b);
    }
}

static struct value apply_arithmetic(struct interpreter *in, enum operator_kind operation, struct value a,
                                     struct value b)
{
    if (operation >= OPERATOR_DIVIDE && operation <= OPERATOR_REMAINDER && value_number(b) == 0)
        return fail(in, "division by zero");
    if (a.kind == VALUE_REAL || b.kind == VALUE_REAL || operation == OPERATOR_DIVIDE ||
        (operation == OPERATOR_POWER && b.integer < 0))
        return value_real(apply_to_reals(operation, value_number(a), value_number(b)));
    int64_t result;
    if (integers_overflow(operation, a.integer, b.integer, &result))
        return fail(in, "the result of '%s' does not fit in a 64-bit integer", spellings[operation]);
    return value_integer(result);
}

static bool is_less(struct value a, struct value b, bool or_equal)
{
    if (a.kind == VALUE_INTEGER && b.kind == VALUE_INTEGER)
        return or_equal ? a.integer <= b.integer : a.integer < b.integer;
    return or_equal ? value_number(a) <= value_number(b) : value_number(a) < value_number(b);
}

static struct value apply_to_numbers(struct interpreter *in, enum operator_kind operation, struct value a,
                                     struct value b)
{
    if (operation <= OPERATOR_POWER)
        return apply_arithmetic(in, operation, a, b);
    if (operation == OPERATOR_LESS || operation == OPERATOR_LESS_EQUAL)
        return value_bool(is_less(a, b, operation == OPERATOR_LESS_EQUAL));
    if (operation == OPERATOR_GREATER || operation == OPERATOR_GREATER_EQUAL)
        return value_bool(is_less(b, a, operation == OPERATOR_GREATER_EQUAL));
    return fail_operands(in, operation, a, b);
}

static struct value contains(struct interpreter *in, struct value list, struct value item)
{
    struct value found = value_bool(false);
    for (int i = 0; value_is_size(item) && i < list.count; i++) /* before any item that could cut a range */
        found.integer |= value_is_size(list_item(list, i)) &&
                         extent_always(in->graph, list_item(list, i).extent, IS_EQUAL, item.extent);
    for (int i = 0; found.kind && !found.integer && i < list.count; i++)
        found = value_equal(in, list_item(list, i), item);
    return found;
}

static struct value repeat(struct interpreter *in, struct value list, int64_t times)
{
    struct value result = EMPTY_LIST;
    for (int64_t i = 0; result.kind && list.count && i < times; i++)
        result = list_extend(in, result, list);
    return result;
}

static bool is_tensor_operand(struct value value)
{
    return value.kind == VALUE_TENSOR || value.kind == VALUE_BOOL || value_is_number(value) ||
           value_is_size(value);
}

struct value apply_binary(struct interpreter *in, enum operator_kind operation, struct value a,
                          struct value b)
{
    if (operation == OPERATOR_IN && a.kind == VALUE_STRING && b.kind == VALUE_STRING)
        return spend_steps(in, (int64_t)strlen(b.string) / 8) ? value_bool(strstr(b.string, a.string))
                                                              : ABSENT;
    if (operation == OPERATOR_IN)
        return b.kind == VALUE_LIST ? contains(in, b, a) : fail_operands(in, operation, a, b);
    if ((a.kind == VALUE_TENSOR || b.kind == VALUE_TENSOR) && is_tensor_operand(a) && is_tensor_operand(b))
        return apply_to_tensors(in, operation, a, b);
    if (operation == OPERATOR_EQUAL || operation == OPERATOR_NOT_EQUAL) {
        struct value same = value_equal(in, a, b);
        return same.kind ? value_bool(same.integer == (operation == OPERATOR_EQUAL)) : ABSENT;
    }
    if ((value_is_size(a) && (value_is_size(b) || value_is_number(b))) ||
        (value_is_number(a) && value_is_size(b)))
        return apply_to_sizes(in, operation, a, b);
    if (value_is_number(a) && value_is_number(b))
        return apply_to_numbers(in, operation, a, b);
    if (a.kind == VALUE_BOOL && b.kind == VALUE_BOOL && operation >= OPERATOR_AND)
        return value_bool(operation == OPERATOR_AND ? a.integer && b.integer : a.integer || b.integer);
    if (operation == OPERATOR_ADD && a.kind == VALUE_LIST && b.kind == VALUE_LIST)
        return list_extend(in, a, b);
    if (operation == OPERATOR_ADD && a.kind == VALUE_STRING && b.kind == VALUE_STRING)
        return value_join(in, (struct value[]){a, b}, 2);
    if (operation == OPERATOR_MULTIPLY && a.kind == VALUE_LIST && b.kind == VALUE_INTEGER)
        return repeat(in, a, b.integer);
    return fail_operands(in, operation, a, b);
}

struct value apply_unary(struct interpreter *in, enum operator_kind operation, struct value x)
{
    bool negate = operation == OPERATOR_NEGATE;
    if (x.kind == VALUE_TENSOR) {
        begin_layer(in, negate ? "neg" : "not");
        return built(in, build_unary(in->graph, negate ? OP_NEG : OP_NOT, x.node));
    }
    if (negate && value_is_size(x))
        return apply_to_sizes(in, OPERATOR_MULTIPLY, x, value_integer(-1));
    if (negate && x.kind == VALUE_REAL)
        return value_real(-x.real);
    if (negate && x.kind == VALUE_INTEGER)
        return apply_arithmetic(in, OPERATOR_SUBTRACT, value_integer(0), x);
    if (!negate && x.kind == VALUE_BOOL)
        return value_bool(!x.integer);
    return fail(in, "'%s' cannot be applied to %s", spellings[operation], value_describe(in, x));
}
