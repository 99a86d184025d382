/* Operators with a tensor on either side. Types are promoted as PyTorch does. */
#include "frontend/language/sizes.h"

static const struct {
    const char *kind;
    enum op op;
    bool swapped;
} operators[] = {
    [OPERATOR_ADD] = {"add", OP_ADD},
    [OPERATOR_SUBTRACT] = {"sub", OP_SUB},
    [OPERATOR_MULTIPLY] = {"mul", OP_MUL},
    [OPERATOR_DIVIDE] = {"div", OP_DIV},
    [OPERATOR_POWER] = {"pow", OP_POW},
    [OPERATOR_MATMUL] = {"matmul", OP_MATMUL},
    [OPERATOR_EQUAL] = {"equal", OP_EQUAL},
    [OPERATOR_NOT_EQUAL] = {"not_equal", OP_NOT_EQUAL},
    [OPERATOR_LESS] = {"less", OP_LESS},
    [OPERATOR_LESS_EQUAL] = {"less_equal", OP_LESS_EQUAL},
    [OPERATOR_GREATER] = {"greater", OP_LESS, true},
    [OPERATOR_GREATER_EQUAL] = {"greater_equal", OP_LESS_EQUAL, true},
    [OPERATOR_AND] = {"and", OP_AND},
    [OPERATOR_OR] = {"or", OP_OR},
};

static bool holds_integer(enum dtype dtype, int64_t value)
{
    switch (dtype) {
    case DTYPE_I32: return value >= INT32_MIN && value <= INT32_MAX;
    case DTYPE_I16: return value >= INT16_MIN && value <= INT16_MAX;
    case DTYPE_I8: return value >= INT8_MIN && value <= INT8_MAX;
    case DTYPE_U8: return value >= 0 && value <= UINT8_MAX;
    default: return dtype == DTYPE_I64;
    }
}

static struct node *size_beside(struct graph *graph, struct value size, enum dtype dtype)
{
    if (size.kind == VALUE_REAL_SIZE && !dtype_is_float(dtype))
        dtype = DTYPE_F32;
    if (!dtype_is_float(dtype) && !(holds_integer(dtype, (int64_t)size.extent->least) &&
                                    holds_integer(dtype, (int64_t)size.extent->most)))
        dtype = DTYPE_I64;
    return dtype_is_half(dtype) ? build_size_as(graph, build_extent(graph, size.extent, DTYPE_F32), dtype)
                                : build_extent(graph, size.extent, dtype);
}

struct node *operand_beside(struct interpreter *in, struct value value, struct value other)
{
    if (value.kind == VALUE_TENSOR)
        return value.node;
    if (value.kind != VALUE_BOOL && !value_is_number(value) && !value_is_size(value)) {
        fail(in, "expected a tensor or a number, not %s", value_describe(in, value));
        return NULL;
    }
    enum dtype dtype = other.kind == VALUE_TENSOR                                  ? other.node->type.dtype
                       : other.kind == VALUE_REAL || other.kind == VALUE_REAL_SIZE ? DTYPE_F32
                                                                                   : DTYPE_BOOL;
    if (value_is_size(value))
        return size_beside(in->graph, value, dtype);
    if (dtype_is_float(dtype) || value.kind == VALUE_REAL)
        return build_scalar(in->graph, dtype_is_float(dtype) ? dtype : DTYPE_F32, value_number(value));
    if (value.kind == VALUE_INTEGER && !holds_integer(dtype, value.integer))
        dtype = DTYPE_I64;
    return build_integer(in->graph, dtype, value.integer);
}

static bool is_float_tensor(struct value value)
{
    return value.kind == VALUE_TENSOR && dtype_is_float(value.node->type.dtype);
}

static struct value as_float(struct interpreter *in, struct value value)
{
    return value.kind == VALUE_TENSOR ? built(in, build_cast(in->graph, value.node, DTYPE_F32)) : value;
}

/* By multiplication, which keeps integers exact. */
static struct node *build_whole_power(struct graph *graph, struct node *x, int64_t exponent)
{
    if (exponent == 1)
        return x;
    struct node *root = build_whole_power(graph, x, exponent / 2);
    struct node *square = build_binary(graph, OP_MUL, root, root);
    return exponent % 2 ? build_binary(graph, OP_MUL, square, x) : square;
}

struct value apply_to_tensors(struct interpreter *in, enum operator_kind operation, struct value a,
                              struct value b)
{
    if (operation == OPERATOR_FLOOR_DIVIDE || operation == OPERATOR_REMAINDER)
        return call_prelude(in, operation == OPERATOR_REMAINDER ? "remainder" : "floor_divide", a, b);
    begin_layer(in, operators[operation].kind);
    if (operation == OPERATOR_POWER && b.kind == VALUE_INTEGER && b.integer > 0 &&
        (b.integer <= 3 || !is_float_tensor(a)))
        return built(in, build_whole_power(in->graph, a.node, b.integer));
    if (operation == OPERATOR_DIVIDE && !is_float_tensor(a) && !is_float_tensor(b)) {
        a = as_float(in, a);
        b = as_float(in, b);
    }
    struct node *left = operand_beside(in, a, b), *right = operand_beside(in, b, a);
    if (!left || !right)
        return built(in, NULL);
    if (operation >= OPERATOR_AND && (left->type.dtype != DTYPE_BOOL || right->type.dtype != DTYPE_BOOL))
        return fail(in, "'%s' takes bool tensors, not %s and %s", operators[operation].kind,
                    type_name(&left->type).text, type_name(&right->type).text);
    if (operation == OPERATOR_MATMUL)
        return built(in, build_matmul(in->graph, left, right));
    bool swapped = operators[operation].swapped;
    return built(
        in, build_binary(in->graph, operators[operation].op, swapped ? right : left, swapped ? left : right));
}
