#include "compiler/codegen/loops/narrowing.h"

#include "passes/precision/fp8.h"
#include "passes/rewrite.h"

enum { WORD_BYTES = 16 };

/* The x of x * scale, for a positive constant. */
static const struct node *under_scale(const struct node *node, double *scale)
{
    return node->op == OP_MUL && is_uniform(node->inputs[1], scale) && *scale > 0 ? node->inputs[0] : NULL;
}

/* The operand that is this tensor of E4M3, if it is laid out as the result is, in whole words. Else -1. */
static int find_codes(const struct epilogue_shape *shape, const struct kernel *kernel,
                      const struct node *codes)
{
    if (!codes || codes->type.dtype != DTYPE_E4M3 || !type_same_shape(&codes->type, &shape->result->type))
        return -1;
    const struct placement *home = &shape->fusion->homes[codes->id];
    bool is_alike = home->offset % WORD_BYTES == 0 && shape->columns % WORD_BYTES == 0 &&
                    shape->row_stride % WORD_BYTES == 0;
    for (int axis = 0; axis < codes->type.rank; axis++)
        is_alike &= codes->type.dims[axis] == 1 ||
                    home->strides[axis] == shape->fusion->homes[shape->result->id].strides[axis];
    for (size_t i = 0; is_alike && i < kernel->n_operands; i++)
        if (kernel->operands[i].node == codes)
            return (int)i;
    return -1;
}

static bool are_by_column(const struct epilogue_shape *shape, const struct node *centres)
{
    return shape->result->op == OP_CONV &&
           node_epilogue(shape->result)->activation != CONTRACTION_GELU_TANH &&
           centres->type.dtype == DTYPE_F32 && centres->type.rank == 4 &&
           centres->type.dims[1] == shape->columns && varies_only_along(centres, 1) &&
           shape->fusion->homes[centres->id].strides[1] == 1;
}

struct epilogue_narrowing find_narrowing(const struct epilogue_shape *shape, const struct kernel *kernel)
{
    const struct epilogue_narrowing none = {0};
    const struct node *codes = shape->group->members.items[0].node;
    struct fp8_copy copy = read_fp8_copy(codes);
    struct epilogue_narrowing found = {copy.factor, .codes = find_codes(shape, kernel, codes), .residual = -1,
                                       .centres = -1, .flags = -1};
    const struct node *value = copy.source;
    if (!value || found.codes < 0 || (copy.centres && !are_by_column(shape, copy.centres)) ||
        shape->group->members.count > 1)
        return none;
    if (value != shape->result &&
        (node_epilogue(shape->result)->activation || node_epilogue(shape->result)->has_residual))
        return none;
    found.has_relu = value->op == OP_RELU;
    value = found.has_relu ? value->inputs[0] : value;
    if (value->op == OP_ADD) {
        found.residual = find_codes(shape, kernel, under_scale(value->inputs[1], &found.residual_scale));
        value = found.residual < 0 ? NULL : value->inputs[0];
    }
    for (int i = 0; i < (int)kernel->n_operands; i++)
        if (kernel->operands[i].role == OPERAND_FLAGS)
            found.flags = i;
        else if (copy.centres && kernel->operands[i].node == copy.centres)
            found.centres = i;
        else if (i != found.codes && i != found.residual && kernel->operands[i].node != shape->result)
            return none;
    return value == shape->result && !copy.centres == (found.centres < 0) ? found : none;
}
