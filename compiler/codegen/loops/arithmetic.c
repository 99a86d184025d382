/* The C expressions of literals, elementwise operations and reductions. Floats of every width up to FP32 are
 * computed as float, and integers up to 32 bits as int. */
#include "compiler/codegen/loops/emitter.h"

#include <math.h>
#include <string.h>

const char *compute_type(enum dtype dtype)
{
    return dtype == DTYPE_F64      ? "double"
           : dtype_is_float(dtype) ? "float"
           : dtype == DTYPE_I64    ? "i64"
                                   : "int";
}

static struct value integer_literal(struct writer *writer, enum dtype dtype, int64_t value)
{
    const char *suffix = dtype == DTYPE_I64 ? "LL" : "";
    /* The least value of a type is no literal of that type. */
    bool least = value == INT64_MIN || value == INT32_MIN;
    return (struct value){FORMAT(writer,
                                 least       ? "(%lld%s - 1)"
                                 : value < 0 ? "(%lld%s)"
                                             : "%lld%s",
                                 (long long)value + least, suffix)};
}

struct value float_literal(struct writer *writer, enum dtype dtype, double value)
{
    if (!dtype_is_float(dtype))
        return integer_literal(writer, dtype,
                               dtype == DTYPE_BOOL ? value != 0
                               : isfinite(value)   ? (int64_t)value
                                                   : 0);
    bool wide = dtype == DTYPE_F64;
    value = wide ? value : (float)value;
    if (!isfinite(value))
        return (struct value){FORMAT(writer, "(%s%s%s)", wide ? "(double)" : "", value < 0 ? "-" : "",
                                     isnan(value) ? "NOT_A_NUMBER" : "INFINITE")};
    const char *digits = FORMAT(writer, "%.*g", wide ? 17 : 9, value);
    return (struct value){FORMAT(writer, signbit(value) ? "(%s%s%s)" : "%s%s%s", digits,
                                 strpbrk(digits, ".e") ? "" : ".0", wide ? "" : "f")};
}

struct value constant_literal(struct writer *writer, const struct node *constant)
{
    const struct tensor *value = &constant->attributes.constant.value;
    return dtype_is_float(constant->type.dtype)
               ? float_literal(writer, constant->type.dtype, tensor_float_at(value, 0))
               : integer_literal(writer, constant->type.dtype, tensor_integer_at(value, 0));
}

static bool is_narrow_integer(enum dtype dtype)
{
    return dtype == DTYPE_I16 || dtype == DTYPE_U16 || dtype == DTYPE_I8 || dtype == DTYPE_U8;
}

struct value wrapped(struct writer *writer, const struct node *node, struct value value)
{
    return is_narrow_integer(node->type.dtype)
               ? define(writer, "int", value, "(%s)%s", storage_type(node->type.dtype), value.text)
               : value;
}

static struct value cast_value(struct writer *writer, const struct node *node, struct value x)
{
    enum dtype from = node->inputs[0]->type.dtype, to = node->type.dtype;
    if (to == DTYPE_BOOL)
        return define(writer, "int", x, "%s != 0", x.text);
    if (dtype_is_half(to) || dtype_is_fp8(to))
        return define(writer, "float", x, "from_%s(to_%s((float)%s))", dtype_name(to), dtype_name(to),
                      x.text);
    return define(writer, compute_type(to), x,
                  dtype_is_float(from) && !dtype_is_float(to) ? "(%s)to_integer(%s)" : "(%s)%s",
                  storage_type(to), x.text);
}

static struct value quantized_value(struct writer *writer, const struct node *node,
                                    const struct value *operands)
{
    const struct dtype_info *type = &dtype_table[node->type.dtype];
    struct value needs = both(both(operands[0], operands[1]), operands[2]);
    const char *quotient = FORMAT(writer, "(float)%s / (float)%s", operands[0].text, operands[1].text);
    if (type->class == DTYPE_CLASS_FLOAT) /* subtracting keeps the sign of a zero */
        return define(writer, "float", needs, "from_%s(to_%s(%s - (0.0f - (float)%s)))", type->name,
                      type->name, quotient, operands[2].text);
    return define(writer, "int", needs, "(int)fminf(fmaxf(rintf(%s) + (float)%s, %.1ff), %.1ff)", quotient,
                  operands[2].text, type->lowest, type->highest);
}

/* Fills in a row of ir/ops.def. */
static const char *expand(struct writer *writer, const char *pattern, const struct value *operands, bool wide)
{
    struct text text = {0};
    for (; *pattern; pattern++) {
        if (*pattern == '$') {
            text_format(&text, wide ? "(double)%s" : "%s", operands[*++pattern - '0'].text);
        } else if (*pattern == '@') {
            int length = (int)strcspn(pattern + 1, "(");
            text_format(&text, "%.*s%s", length, pattern + 1, wide ? "" : "f");
            pattern += length;
        } else {
            text_append(&text, pattern, 1);
        }
    }
    const char *result = FORMAT(writer, "%s", text_string(&text));
    text_release(&text);
    return result;
}

struct value elementwise_value(struct writer *writer, const struct node *node, const struct value *operands)
{
    if (node->op == OP_CAST)
        return cast_value(writer, node, operands[0]);
    if (node->op == OP_QUANTIZE)
        return quantized_value(writer, node, operands);
    struct value needs = {0};
    bool floats = false, wide = false;
    for (int i = 0; i < node->n_inputs; i++) {
        needs = both(needs, operands[i]);
        floats |= dtype_is_float(node->inputs[i]->type.dtype);
        wide |= node->inputs[i]->type.dtype == DTYPE_F64;
    }
    if (node->op == OP_COPY && wide == (node->type.dtype == DTYPE_F64))
        return operands[0];
    const char *pattern =
        floats ? op_table[node->op].float_expression : op_table[node->op].integer_expression;
    struct value value =
        define(writer, compute_type(node->type.dtype), needs, "%s", expand(writer, pattern, operands, wide));
    return wrapped(writer, node, value);
}

static bool takes_maximum(const struct node *node)
{
    return node->op == OP_REDUCE_MAX || node->op == OP_WINDOW_MAX;
}

const char *identity_of(struct writer *writer, const struct node *node)
{
    enum dtype dtype = node->type.dtype;
    if (!takes_maximum(node) && node->op != OP_REDUCE_MIN)
        return node->op == OP_REDUCE_PRODUCT ? "1" : "0";
    if (dtype_is_float(dtype))
        return float_literal(writer, dtype, takes_maximum(node) ? -INFINITY : INFINITY).text;
    int64_t most = dtype == DTYPE_I64 ? INT64_MAX : INT32_MAX;
    return integer_literal(writer, dtype, takes_maximum(node) ? -most - 1 : most).text;
}

const char *combination(struct writer *writer, const struct node *node, const char *a, const char *b)
{
    enum op op = takes_maximum(node)             ? OP_MAXIMUM
                 : node->op == OP_REDUCE_MIN     ? OP_MINIMUM
                 : node->op == OP_REDUCE_PRODUCT ? OP_MUL
                                                 : OP_ADD;
    bool floats = dtype_is_float(node->type.dtype);
    return expand(writer, floats ? op_table[op].float_expression : op_table[op].integer_expression,
                  (struct value[]){{a}, {b}}, node->type.dtype == DTYPE_F64);
}
