#include "ir/op.h"

#include <string.h>

enum { MANY = 1 << 16 };

const struct op_info op_table[OP_COUNT] = {
#define ELEMENTWISE(id, name, inputs, operands, result, floats, integers)                                    \
    {name,   inputs,  inputs, CLASS_ELEMENTWISE, OPERANDS_##operands, RESULT_##result, ATTRIBUTES_NONE,      \
     floats, integers},
#define OP(id, name, least, most, class, operands, attributes)                                               \
    {name, least, most, CLASS_##class, OPERANDS_##operands, RESULT_SAME, ATTRIBUTES_##attributes, NULL, NULL},
#include "ir/ops.def"
};

bool op_parse(const char *name, enum op *op)
{
    for (int i = 0; i < OP_COUNT; i++)
        if (!strcmp(name, op_table[i].name)) {
            *op = (enum op)i;
            return true;
        }
    return false;
}

double op_safe_operand(enum op op)
{
    switch (op) {
    case OP_DIV:
    case OP_REM:
    case OP_POW:
    case OP_ATAN2:
    case OP_SQRT:
    case OP_RSQRT:
    case OP_EXP:
    case OP_EXPM1:
    case OP_SINH:
    case OP_COSH:
    case OP_LOG:
    case OP_LOG1P:
    case OP_ASIN:
    case OP_ACOS:
    case OP_ATANH: return 0.5;
    case OP_ACOSH: return 2;
    default: return 0;
    }
}

enum op reduction_op(enum scatter_reduction reduction)
{
    return (const enum op[]){OP_REDUCE_SUM, OP_REDUCE_PRODUCT, OP_REDUCE_MAX, OP_REDUCE_MIN}[reduction];
}

enum op reduction_step(enum scatter_reduction reduction)
{
    return (const enum op[]){OP_ADD, OP_MUL, OP_MAXIMUM, OP_MINIMUM}[reduction];
}
