/* Loops whose places depend on the data: the reduction of a segment, and a binary search. */
#include "compiler/codegen/loops/emitter.h"

/* The elements of a vector may have different segments, and then go on together until the longest ends. */
struct value segment_value(struct emitter *emitter, const struct node *node, const struct position *position,
                           bool per_element)
{
    struct writer *writer = &emitter->writer;
    struct node reduction = {.op = reduction_op((enum scatter_reduction)node->attributes.scatter.reduction),
                             .type = node->type};
    long long count = node->inputs[0]->type.dims[0];
    struct position row = {position->at[0]}, term = *position;
    struct value begin = node_value(emitter, node->inputs[1], &row),
                 end = node_value(emitter, node->inputs[2], &row);
    begin = define(writer, "int", begin, "%s < 0 ? 0 : %s", begin.text, begin.text);
    end = define(writer, "int", end, "%s > %lld ? %lld : %s", end.text, count, count, end.text);
    struct value length = define(writer, "int", both(begin, end), "%s > %s ? %s - %s : 0", end.text,
                                 begin.text, end.text, begin.text);
    const char *steps = define_variable(writer, "int", false, "0").text, *step = fresh_name(writer, 'j');
    statement(writer, here(writer, length.per_element), "%s = %s > %s ? %s : %s;", steps, length.text, steps,
              length.text, steps);
    struct value total =
        define_variable(writer, compute_type(node->type.dtype), per_element, identity_of(writer, &reduction));
    open_block(writer, FORMAT(writer, "UNROLL_4 for (int %s = 0; %s < %s; %s++)", step, step, steps, step));
    struct value counts =
        define(writer, "int", both(length, here(writer, false)), "%s < %s", step, length.text);
    term.at[0] = index_variable(
        writer, define(writer, "int", counts, "%s ? %s + %s : 0", counts.text, begin.text, step), count);
    struct value value = node_value(emitter, node->inputs[0], &term);
    statement(writer, here(writer, per_element), "%s = %s ? %s : %s;", total.text, counts.text,
              FORMAT(writer, "(%s)", combination(writer, &reduction, total.text, value.text)), total.text);
    close_block(writer);
    return total;
}

/* Each round halves the places that are left after `low`, so all threads take the same number of rounds. */
struct value search_value(struct emitter *emitter, const struct node *node, const struct position *position,
                          bool per_element)
{
    struct writer *writer = &emitter->writer;
    int64_t length = node->inputs[0]->type.dims[1];
    struct value wanted = node_value(emitter, node->inputs[1], position);
    struct value low = define_variable(writer, "int", per_element, "0");
    const char *left = fresh_name(writer, 'j');
    open_block(writer,
               FORMAT(writer, "for (int %s = %lld; %s > 0; %s /= 2)", left, (long long)length, left, left));
    struct value tried =
        define(writer, "int", here(writer, per_element), "%s + (%s - 1) / 2", low.text, left);
    struct value found = node_value(
        emitter, node->inputs[0], &(struct position){position->at[0], index_variable(writer, tried, length)});
    statement(writer, here(writer, per_element), "%s = %s < %s ? %s + 1 : %s;", low.text, found.text,
              wanted.text, tried.text, low.text);
    close_block(writer);
    return low;
}
