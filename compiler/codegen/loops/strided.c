#include "compiler/codegen/loops/strided.h"

static const struct index *open_loop(struct writer *writer, const char *unrolling, int64_t count)
{
    const char *name = fresh_name(writer, 'j');
    open_block(writer, FORMAT(writer, "%s for (int %s = 0; %s < %lld; %s++)", unrolling, name, name,
                              (long long)count, name));
    return index_variable(writer, (struct value){name, writer->scope}, count);
}

const struct index *open_unrolled_loop(struct writer *writer, int64_t count)
{
    return open_loop(writer, "UNROLL", count);
}

const struct index *open_strided_loop(struct writer *writer, const struct index *first, int64_t stride,
                                      int64_t count)
{
    return index_add(writer, first, open_loop(writer, "UNROLL_4", divide_up(count, stride)), stride);
}

const struct index *open_range(struct writer *writer, const char *expression, int64_t count)
{
    open_block(writer, FORMAT(writer, "if ((unsigned)(%s) < %lldu)", expression, (long long)count));
    return index_variable(writer, define(writer, "int", here(writer, false), "%s", expression), count);
}

const struct index *index_at_most(struct writer *writer, const struct index *index, int64_t count)
{
    if (index->high < count)
        return index;
    struct value value = index_value(writer, index);
    return index_variable(
        writer, define(writer, "int", value, "lesser(%s, %lld)", value.text, (long long)count - 1), count);
}

struct position position_of_number(struct writer *writer, const struct type *type, const struct index *number)
{
    struct position position = {0};
    int64_t strides[MAX_RANK];
    type_strides(type, strides);
    for (int axis = 0; axis < type->rank; axis++)
        position.at[axis] =
            index_remainder(writer, index_divide(writer, number, strides[axis]), type->dims[axis]);
    return position;
}

const struct index *number_of_position(struct writer *writer, const struct type *type,
                                       const struct position *position)
{
    const struct index *number = index_constant(writer, 0);
    for (int axis = 0; axis < type->rank; axis++)
        number = index_add(writer, position->at[axis], number, type->dims[axis]);
    return number;
}
