/* Splitting and joining, and sequences, which exist only while importing. */
#include "frontend/onnx/operators/compose.h"
#include "frontend/onnx/ranges.h"
#include "ir/counts.h"

#include <inttypes.h>

/* As many of `each` as fit, and then what is left. */
static struct integers even_parts(struct call *call, int64_t size, int64_t each, int64_t count)
{
    int64_t *sizes = call_scratch(call, count, sizeof *sizes);
    for (int64_t i = 0; i < count; i++)
        sizes[i] = MAX(MIN(each, size - i * each), 0);
    return (struct integers){sizes, count};
}

static struct node **cut(struct call *call, int axis, struct integers sizes)
{
    struct node **parts = call_scratch(call, sizes.count, sizeof(struct node *));
    int64_t start = 0;
    for (int64_t i = 0; i < sizes.count && !call_failed(call); i++)
        if ((parts[i] = build_slice(call->graph, call->x, axis, start, sizes.at[i], 1)))
            start += sizes.at[i];
    if (start != call->x->type.dims[axis])
        graph_fail(call->graph, "the parts add up to %" PRId64 ", which is not the size of axis %d of %s",
                   start, axis, type_name(&call->x->type).text);
    return parts;
}

static struct node *split_range(struct call *call, int axis)
{
    struct graph *graph = call->graph;
    struct integers listed = call->opset < 13 ? call_integers(call, "split") : (struct integers){0};
    struct extent_list sizes = input_extents(call, 1);
    int64_t n_given = listed.count + sizes.count, count = call_integer(call, "num_outputs", call->n_outputs);
    if (count != call->n_outputs || !count || (n_given && n_given != count))
        return graph_fail(graph, "the number of parts is not that of its %d outputs", call->n_outputs);
    const struct extent *whole = extent_of(graph, call->x, axis), *start = extent_number(graph, 0);
    const struct extent *even =
        extent_apply(graph, FORMULA_CEIL, extent_with(graph, FORMULA_DIVIDE, whole, (double)count), NULL);
    for (int i = 0; i < count && !call_failed(call); i++) {
        const struct extent *size =
            sizes.count    ? sizes.at[i]
            : listed.count ? extent_number(graph, (double)listed.at[i])
                           : extent_apply(graph, FORMULA_MINIMUM, even, extent_subtract(graph, whole, start));
        call_output(call, i, build_sized_slice(graph, call->x, axis, start, size, 1));
        start = extent_apply(graph, FORMULA_ADD, start, size);
    }
    extent_require(graph, start, IS_EQUAL, whole, "the parts do not add up to the axis");
    return NULL;
}

static struct node *split(struct call *call)
{
    int axis = call_axis(call, 0);
    if (axis_varies(call->x, axis) || input_varies(call, 1))
        return split_range(call, axis);
    struct integers sizes = attribute_or_input(call, "split", 13);
    int64_t size = call->x->type.dims[axis], count = call_integer(call, "num_outputs", call->n_outputs);
    if (count != call->n_outputs || !count || (sizes.count && sizes.count != count))
        return graph_fail(call->graph, "the number of parts is not that of its %d outputs", call->n_outputs);
    if (!sizes.count)
        sizes = even_parts(call, size, call->opset < 18 ? size / count : divide_up(size, count), count);
    struct node **parts = cut(call, axis, sizes);
    for (int i = 0; i < call->n_outputs; i++)
        call_output(call, i, parts[i]);
    return NULL;
}

static struct node *give_sequence(struct call *call, struct node **items, int64_t count)
{
    call->outputs[0] = (struct binding){.items = items, .n_items = (size_t)count};
    return NULL;
}

static struct node *split_to_sequence(struct call *call)
{
    int axis = call_axis(call, 0);
    if (!call_failed(call) && node_count(call->x, axis))
        return refuse_count(call->graph, call->x, axis, "split it");
    struct integers sizes = input_integers(call, 1);
    bool squeezed = !call_integer(call, "keepdims", 1) && !sizes.at;
    if (!sizes.at || !call_input(call, 1)->type.rank) {
        int64_t size = call->x->type.dims[axis], each = sizes.at ? sizes.at[0] : 1;
        if (each < 1 || each > MAX_ELEMENTS || size / each > MAX_NODES)
            return graph_fail(call->graph, "it cannot split %" PRId64 " into parts of %" PRId64, size, each);
        sizes = even_parts(call, size, each, divide_up(size, each));
    }
    struct node **parts = cut(call, axis, sizes);
    for (int64_t i = 0; squeezed && i < sizes.count; i++)
        parts[i] = compose_squeeze(call->graph, parts[i], 1 << axis);
    return give_sequence(call, parts, sizes.count);
}

static struct node **all_inputs(struct call *call)
{
    struct node **items = call_scratch(call, call->n_inputs, sizeof(struct node *));
    for (int i = 0; i < call->n_inputs; i++)
        items[i] = call_input(call, i);
    return items;
}

static struct node *concat(struct call *call)
{
    const Onnx__Attribute *axis = call_required(call, "axis", FORM_INTEGER);
    return axis ? build_concat(call->graph, all_inputs(call), call->n_inputs, axis->integer) : NULL;
}

static struct node *sequence_construct(struct call *call)
{
    call_ignore(call, "dtype"); /* of an empty one */
    return give_sequence(call, all_inputs(call), call->n_inputs);
}

static int64_t sequence_length(struct call *call)
{
    if (!call->inputs[0].items)
        graph_fail(call->graph, "'%s' is a tensor, where a sequence is needed", call->source->inputs[0]);
    return (int64_t)call->inputs[0].n_items;
}

/* Counts a negative one from the end. */
static int64_t sequence_position(struct call *call, int input, int64_t last)
{
    int64_t length = sequence_length(call), position = input_integer(call, input, length);
    if (position < -length || position > last)
        graph_fail(call->graph, "a sequence of %" PRId64 " has no position %" PRId64, length, position);
    return position < 0 ? position + length : position;
}

static struct node *length_of(struct call *call)
{
    return build_integer(call->graph, DTYPE_I64, sequence_length(call));
}

static struct node *sequence_at(struct call *call)
{
    int64_t position = sequence_position(call, 1, sequence_length(call) - 1);
    return call_failed(call) ? NULL : call->inputs[0].items[position];
}

static struct node *sequence_insert(struct call *call)
{
    int64_t length = sequence_length(call), position = sequence_position(call, 2, length);
    call->importer->n_visited += (size_t)length / 64; /* the copy counts toward the limit on work */
    if (call_failed(call))
        return NULL;
    struct node **items = call_scratch(call, length + 1, sizeof(struct node *));
    for (int64_t i = 0; i <= length; i++)
        items[i] = i == position ? call_input(call, 1) : call->inputs[0].items[i - (i > position)];
    return give_sequence(call, items, length + 1);
}

static struct node *concat_from_sequence(struct call *call)
{
    const Onnx__Attribute *axis = call_required(call, "axis", FORM_INTEGER);
    int64_t length = sequence_length(call);
    bool stacks = call_integer(call, "new_axis", 0);
    struct node **parts = call_scratch(call, length, sizeof(struct node *));
    for (int64_t i = 0; axis && i < length; i++) {
        struct node *item = call->inputs[0].items[i];
        int64_t added = stacks ? 1 << checked_axis(call, axis->integer, item->type.rank + 1) : 0;
        parts[i] = compose_unsqueeze(call->graph, item, added);
    }
    return axis ? build_concat(call->graph, parts, (int)length, axis->integer) : NULL;
}

const struct onnx_operator onnx_sequences[] = {
    {"Concat", 4, 1, MANY, concat},
    {"ConcatFromSequence", 11, 1, 1, concat_from_sequence, .sequences = INPUT(0)},
    {"SequenceAt", 11, 2, 2, sequence_at, .known = INPUT(1), .sequences = INPUT(0)},
    {"SequenceConstruct", 11, 1, MANY, sequence_construct},
    {"SequenceEmpty", 11, 0, 0, sequence_construct},
    {"SequenceInsert", 11, 2, 3, sequence_insert, .known = INPUT(2), .sequences = INPUT(0)},
    {"SequenceLength", 11, 1, 1, length_of, .sequences = INPUT(0)},
    {"Split", 2, 1, 2, split, .known = INPUT(1), .sized = INPUT(1)},
    {"SplitToSequence", 11, 1, 2, split_to_sequence, .known = INPUT(1)},
    {0},
};
