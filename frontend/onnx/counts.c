/* Sizes that depend on the data, as a model passes them from Shape to another operator.
 *
 * Such an input is evaluated twice, with every count at its capacity and at 0. Where the two agree the
 * operator gets that value, and the run checks it. Where they differ, the larger becomes the capacity of an
 * axis of the result, and the input itself its count. */
#include "frontend/onnx/counts.h"

#include "frontend/onnx/cache.h"
#include "frontend/onnx/operators/compose.h"
#include "frontend/onnx/ranges.h"
#include "ir/counts.h"

#include <string.h>

/* A size that takes a longer chain of operations is not followed. */
enum { DEEPEST_SIZE = 200 };

struct node *import_size(struct call *call, int axis)
{
    struct node *count = node_count(call->x, axis);
    if (!count)
        return build_count(call->graph, call->x, axis);
    struct node *size = graph_add(call->graph, OP_COPY, &count, 1, NULL, NULL);
    *map_slot(&call->importer->capacities, (const void *)&size, sizeof(void *)) = &call->x->type.dims[axis];
    return size;
}

struct substitution {
    struct importer *importer;
    bool is_full;
    struct map done;
};

/* How many of a mask's elements are true, which is a size too. */
static bool counts_a_mask(const struct node *node)
{
    if (node->op != OP_REDUCE_SUM || type_count(&node->type) != 1)
        return false;
    const struct node *term = node_under_views(node->inputs[0]);
    while (term->op == OP_CAST)
        term = node_under_views(term->inputs[0]);
    return term->type.dtype == DTYPE_BOOL;
}

/* The node with constants for the sizes. NULL if it also depends on other data. */
static struct node *substituted(struct substitution *substitution, struct node *node, int depth)
{
    struct importer *importer = substitution->importer;
    const int64_t *capacity = map_get(&importer->capacities, (const void *)&node, sizeof(void *));
    if (capacity)
        return compose_filled(importer->graph, &node->type, substitution->is_full ? (double)*capacity : 0);
    if (!runtime_source(importer, node))
        return node;
    if (counts_a_mask(node))
        return compose_filled(importer->graph, &node->type,
                              substitution->is_full ? (double)type_count(&node->inputs[0]->type) : 0);
    if (node->op == OP_CHECK)
        return build_integer(importer->graph, DTYPE_BOOL, true);
    struct node *copy = map_get(&substitution->done, (const void *)&node, sizeof(void *));
    if (copy || !node->n_inputs || node->counts || depth == DEEPEST_SIZE)
        return copy;
    struct node **operands =
        (struct node **)arena_allocate(&importer->scratch, (size_t)node->n_inputs, sizeof(void *));
    for (int i = 0; i < node->n_inputs; i++)
        if (!(operands[i] = substituted(substitution, node->inputs[i], depth + 1)))
            return NULL;
    copy = graph_add(importer->graph, node->op, operands, node->n_inputs, &node->attributes, &node->type);
    *map_slot(&substitution->done, (const void *)&node, sizeof(void *)) = copy;
    return copy;
}

static struct node *with_sizes(struct importer *importer, struct node *node, bool is_full)
{
    struct substitution substitution = {importer, is_full};
    struct node *result = substituted(&substitution, node, 0);
    map_release(&substitution.done);
    return result;
}

/* An input of the operator that follows from sizes. */
struct counted_sizes {
    struct node *actual; /* a vector; NULL for any other input */
    struct tensor full, empty;
};

static bool varies(const struct counted_sizes *sizes, int64_t index)
{
    return sizes->actual && index >= 0 && index < type_count(&sizes->full.type) &&
           tensor_float_at(&sizes->full, index) != tensor_float_at(&sizes->empty, index);
}

static bool any_varies(const struct counted_sizes *sizes)
{
    for (int64_t i = 0; sizes->actual && i < type_count(&sizes->full.type); i++)
        if (varies(sizes, i))
            return true;
    return false;
}

static struct node *element(struct graph *graph, struct node *vector, int64_t index)
{
    return build_reshape(graph, build_slice(graph, compose_along(graph, vector, 0, 1), 0, index, 1, 1), 0,
                         NULL);
}

/* Gives the operator the largest values, and makes the run check those that seem fixed. */
static bool settle_input(struct call *call, int index, struct counted_sizes *sizes, struct node **holds)
{
    struct graph *graph = call->graph;
    struct node *given = call_input(call, index);
    struct node *full =
        given && runtime_source(call->importer, given) ? with_sizes(call->importer, given, true) : NULL;
    struct node *empty = full ? with_sizes(call->importer, given, false) : NULL;
    if (!empty || !known_value(call->importer, full, &sizes->full) ||
        !known_value(call->importer, empty, &sizes->empty))
        return false;
    sizes->actual = compose_along(graph, given, 0, 1);
    struct node *fixed = build_binary(graph, OP_EQUAL, full, empty);
    struct node *agrees = build_binary(graph, OP_OR, build_binary(graph, OP_EQUAL, given, full),
                                       build_unary(graph, OP_NOT, fixed));
    agrees = compose_along(graph, agrees, 0, 1);
    *holds = *holds ? build_concat(graph, (struct node *[]){*holds, agrees}, 2, 0) : agrees;
    call->inputs[index].tensor =
        build_where(graph, fixed, full,
                    build_with_scalar(graph, OP_MAXIMUM, build_binary(graph, OP_MAXIMUM, full, empty), 2));
    call->x = call_input(call, 0);
    return !call_failed(call);
}

/* A slice's bound that the model computes from its data may be anything, and the axis is the capacity. */
static bool free_bound(struct call *call, int index, struct counted_sizes *sizes)
{
    struct graph *graph = call->graph;
    struct node *given = call_input(call, index);
    if (!given || input_varies(call, index) || !runtime_source(call->importer, given))
        return false;
    sizes->actual = compose_along(graph, given, 0, 1);
    call->inputs[index].tensor = compose_filled(graph, &given->type, MAX_ELEMENTS);
    struct node *least = compose_filled(graph, &given->type, -1);
    return !call_failed(call) && known_value(call->importer, call->inputs[index].tensor, &sizes->full) &&
           known_value(call->importer, least, &sizes->empty);
}

static bool is_kind(const struct call *call, const char *kind)
{
    return !strcmp(call->source->kind, kind);
}

static void *refuse(struct call *call, int index)
{
    return graph_fail(
        call->graph,
        "'%s' depends on how many entries the data selects, which this operator cannot follow; give "
        "the selection a fixed size first, by padding it or by masking in place of selecting",
        call->source->inputs[index]);
}

/* The entries of a shape are the last axes of the result. */
static struct node *count_shape(struct call *call, struct node *result, const struct counted_sizes *shape)
{
    int64_t rank = shape->actual ? type_count(&shape->full.type) : 0;
    for (int64_t i = 0; result && i < rank; i++) {
        int64_t axis = result->type.rank - rank + i;
        if (varies(shape, i) && !node_count(result, axis))
            result = build_counted(call->graph, result, axis, element(call->graph, shape->actual, i));
    }
    return result;
}

/* [4 n] -> [4, n] would put padding between the rows. */
static struct node *check_reshape(struct call *call, struct node *result, const struct counted_sizes *shape)
{
    struct integers dims = input_integers(call, 1);
    for (int axis = 0; result && axis < dims.count; axis++)
        if (node_count(result, axis) && dims.at[axis] > 0 && !varies(shape, axis))
            return refuse(call, 0);
    return result;
}

/* A trace may have written the count of its example into a shape. Then the run needs that count. */
static void fix_size(struct call *call, const struct counted_sizes *shape)
{
    struct graph *graph = call->graph;
    struct integers dims = input_integers(call, 1);
    int64_t size = 1;
    for (int64_t i = 0; i < dims.count; i++)
        if (dims.at[i] <= 0 || varies(shape, i) || __builtin_mul_overflow(size, dims.at[i], &size))
            return;
    struct node *flat = compose_along(graph, call->x, 0, 1);
    if (!flat || !flat->counts || size > flat->type.dims[0])
        return;
    struct node *front = build_slice(
        graph, build_uncounted(graph, flat, 1, build_integer(graph, DTYPE_I64, 0)), 0, 0, size, 1);
    front =
        build_required(graph, front, build_with_scalar(graph, OP_EQUAL, node_count(flat, 0), (double)size),
                       "the entries that were selected do not fill the shape that the file gives");
    call->x = front ? front : call->x;
}

/* How far an element of `end` lies behind that of `start`, if both move but that does not; else -1. */
static int64_t fixed_distance(const struct counted_sizes *start, const struct counted_sizes *end,
                              int64_t index)
{
    if (!varies(start, index) || !varies(end, index) || dtype_is_float(start->full.type.dtype))
        return -1;
    double full = tensor_float_at(&end->full, index) - tensor_float_at(&start->full, index);
    double empty = tensor_float_at(&end->empty, index) - tensor_float_at(&start->empty, index);
    return full == empty && full > 0 && full <= MAX_ELEMENTS ? (int64_t)full : -1;
}

/* The places from start up to end, as those of a decoder's new tokens. */
static struct node *moving_window(struct graph *graph, const struct counted_sizes *start,
                                  const struct counted_sizes *end, int64_t index)
{
    int64_t size = fixed_distance(start, end, index);
    struct node *first = element(graph, start->actual, index);
    struct node *distance = build_binary(graph, OP_SUB, element(graph, end->actual, index), first);
    first = build_required(graph, first, build_with_scalar(graph, OP_EQUAL, distance, (double)size),
                           "a size depends on the data in a way that mpc did not foresee");
    return first ? build_binary(graph, OP_ADD,
                                build_iota(graph, &(struct type){first->type.dtype, 1, {size}}, 0), first)
                 : NULL;
}

static struct node *count_range(struct call *call, struct node *result, const struct counted_sizes *inputs)
{
    struct graph *graph = call->graph;
    if (fixed_distance(&inputs[0], &inputs[1], 0) > 0 && !any_varies(&inputs[2]) &&
        input_integer(call, 2, 1) == 1)
        return moving_window(graph, &inputs[0], &inputs[1], 0);
    if (any_varies(&inputs[0]) || any_varies(&inputs[2]))
        return refuse(call, any_varies(&inputs[0]) ? 0 : 2);
    struct node *distance =
        build_binary(graph, OP_SUB, build_cast(graph, inputs[1].actual, DTYPE_F64), call->x);
    return build_counted(
        graph, result, 0,
        build_unary(graph, OP_CEIL, build_binary(graph, OP_DIV, distance, call_input(call, 2))));
}

/* x[start:end] with Python's rules. Each axis keeps the capacity that its bounds allow. */
static struct node *slice_counted(struct call *call, const struct counted_sizes *inputs)
{
    struct integers starts = input_integers(call, 1), ends = input_integers(call, 2);
    struct integers axes = input_integers(call, 3), steps = input_integers(call, 4);
    if (ends.count != starts.count || (axes.at && axes.count != starts.count) ||
        (steps.at && steps.count != starts.count))
        return graph_fail(call->graph, "'starts', 'ends', 'axes' and 'steps' must have one length");
    struct node *x = call->x;
    for (int64_t i = 0; x && i < starts.count && !call_failed(call); i++) {
        int axis = checked_axis(call, axes.at ? axes.at[i] : i, x->type.rank);
        int64_t step = steps.at ? steps.at[i] : 1;
        bool start_varies = varies(&inputs[1], i), end_varies = varies(&inputs[2], i);
        if (!node_count(x, axis) && !start_varies && !end_varies) {
            x = compose_slice(call->graph, x, axis, starts.at[i], ends.at[i], step);
            continue;
        }
        if (step <= 0)
            return refuse(call, node_count(x, axis) ? 0 : start_varies ? 1 : 2);
        int64_t most = x->type.dims[axis];
        if (call->importer->options->kv_cache && step == 1 && !node_count(x, axis) &&
            fixed_distance(&inputs[1], &inputs[2], i) > 0) {
            x = build_gather(call->graph, x, moving_window(call->graph, &inputs[1], &inputs[2], i), axis);
            continue;
        }
        if (!start_varies && starts.at[i] < 0)
            most = MIN(most, -MAX(starts.at[i], -most));
        if (ends.at[i] >= 0 && !(end_varies && tensor_integer_at(&inputs[2].empty, i) < 0))
            most = MIN(most, ends.at[i]);
        x = build_between(call->graph, x, axis,
                          element(call->graph, start_varies ? inputs[1].actual : call_input(call, 1), i),
                          element(call->graph, end_varies ? inputs[2].actual : call_input(call, 2), i), step,
                          divide_up(most, MIN(step, most + 1)));
    }
    return x;
}

/* Only behind the entries, which is how a selection is given a fixed size. */
static struct node *pad_counted(struct call *call, const struct counted_sizes *pads)
{
    struct graph *graph = call->graph;
    struct integers amounts = input_integers(call, 1), axes = input_integers(call, 3);
    struct node *x = call->x, *filler = call_input(call, 2);
    int64_t count = axes.at ? axes.count : x->type.rank;
    CHOICE(call, "mode", "constant");
    if (amounts.count != 2 * count)
        return refuse(call, 1);
    filler = filler && type_count(&filler->type) ? build_reshape(graph, filler, 0, NULL)
                                                 : build_scalar(graph, x->type.dtype, 0);
    for (int64_t i = 0; x && i < count; i++) {
        int axis = checked_axis(call, axes.at ? axes.at[i] : i, x->type.rank);
        if (amounts.at[i] || (amounts.at[count + i] && !varies(pads, count + i)))
            return refuse(call, 1);
        if (!amounts.at[count + i])
            continue;
        int64_t capacity = x->type.dims[axis], full = capacity + tensor_integer_at(&pads->full, count + i);
        int64_t empty = (node_count(x, axis) ? 0 : capacity) + tensor_integer_at(&pads->empty, count + i);
        struct node *own = build_count(graph, x, axis);
        struct node *total = build_binary(graph, OP_ADD, own, element(graph, pads->actual, count + i));
        x = build_pad(graph, build_uncounted(graph, x, 1 << axis, filler), axis, 0,
                      MAX(full, empty) - capacity, 0);
        if (x)
            x = build_where(graph,
                            build_binary(graph, OP_LESS,
                                         compose_positions(graph, x->type.dims[axis], axis, x->type.rank),
                                         own),
                            x, filler);
        x = full != empty
                ? build_counted(graph, x, axis, total)
                : build_required(graph, x, build_with_scalar(graph, OP_EQUAL, total, (double)full),
                                 "the padded size depends on the data in a way that mpc did not foresee");
    }
    return x;
}

/* A counted axis that is given a size is left as it is, as a batch of regions is. */
static struct node *check_resize(struct call *call, struct node *result, const struct counted_sizes *sizes)
{
    struct graph *graph = call->graph;
    struct integers axes = call_integers(call, "axes");
    struct node *given = sizes->actual ? sizes->actual : call_input(call, 3);
    for (int64_t i = 0; result && given && i < type_count(&given->type); i++) {
        struct node *count =
            node_count(result, checked_axis(call, axes.count ? axes.at[i] : i, result->type.rank));
        if (count)
            result =
                build_required(graph, result, build_binary(graph, OP_EQUAL, count, element(graph, given, i)),
                               "a size that depends on the data can only be resized by a scale");
        else if (varies(sizes, i))
            return refuse(call, 3);
    }
    return result;
}

static struct node *import_with_sizes(struct call *call, const struct onnx_operator *row,
                                      const struct counted_sizes *inputs)
{
    int varying = 0;
    while (varying < MAX_RANK && !any_varies(&inputs[varying]))
        varying++;
    bool is_fixed = varying == MAX_RANK;
    if (is_kind(call, "Slice") && call->n_inputs > 2 && (!is_fixed || call->x->counts))
        return any_varies(&inputs[3]) || any_varies(&inputs[4]) ? refuse(call, varying)
                                                                : slice_counted(call, inputs);
    struct node *flat =
        call->importer->options->kv_cache && call->x && call->x->counts ? flatten_mask(call) : NULL;
    if (flat)
        return flat;
    if (is_kind(call, "Pad") && varying == 1)
        return pad_counted(call, &inputs[1]);
    if (is_kind(call, "Reshape") && call->x->counts)
        fix_size(call, &inputs[1]);
    struct node *result = row->import(call);
    if (is_kind(call, "Reshape"))
        return count_shape(call, check_reshape(call, result, &inputs[1]), &inputs[1]);
    if (is_kind(call, "Resize") && !row->block && varying >= 3)
        return check_resize(call, result, &inputs[3]);
    if (is_fixed || call_failed(call))
        return result;
    if (is_kind(call, "Expand") || is_kind(call, "ConstantOfShape"))
        return count_shape(call, result, &inputs[varying]);
    if (is_kind(call, "Range"))
        return count_range(call, result, inputs);
    if (!is_kind(call, "TopK"))
        return refuse(call, varying);
    int axis = call_axis(call, -1);
    call_output(call, 0, result ? result : call->outputs[0].tensor);
    for (int i = 0; i < call->n_outputs; i++)
        call_output(call, i, build_counted(call->graph, call->outputs[i].tensor, axis, inputs[1].actual));
    return NULL;
}

/* Nothing bounds a limit that the model computes from its data, such as the frames of a spoken sentence, so
 * the user's capacity does. From here on it is a size like any other. */
static void bound_limit(struct call *call)
{
    struct importer *importer = call->importer;
    struct node *limit = call_input(call, 1);
    const struct node *source = limit && !input_varies(call, 1) ? runtime_source(importer, limit) : NULL;
    if (!source || with_sizes(importer, limit, true))
        return;
    if (importer->capacity)
        *map_slot(&importer->capacities, (const void *)&limit, sizeof(void *)) = &importer->capacity;
    else if (!*settling_advice(importer, source))
        graph_fail(call->graph,
                   "its limit '%s' depends on the values of %s; give the largest with --set capacity=N",
                   call->source->inputs[1], describe_source(importer, source));
}

/* A selection from constants has a fixed size. */
static struct node *settled(struct call *call, struct node *x)
{
    for (int axis = 0; x && axis < x->type.rank; axis++) {
        struct node *count = node_count(x, axis);
        struct tensor value;
        if (count && !runtime_source(call->importer, count) && known_value(call->importer, count, &value))
            x = build_slice(
                call->graph,
                build_uncounted(call->graph, x, 1 << axis, build_integer(call->graph, DTYPE_I64, 0)), axis, 0,
                tensor_integer_at(&value, 0), 1);
    }
    return x;
}

void import_with_counts(struct call *call, const struct onnx_operator *row)
{
    struct counted_sizes inputs[MAX_RANK] = {0};
    struct node *holds = NULL;
    bool counts = call->x && call->x->counts;
    if (is_kind(call, "Range") && !row->block)
        bound_limit(call);
    for (int i = 0; i < MIN(call->n_inputs, MAX_RANK); i++)
        counts |=
            row->known & INPUT(i) && !input_varies(call, i) && settle_input(call, i, &inputs[i], &holds);
    for (int i = 1; i <= 2 && is_kind(call, "Slice") && !row->block && call->x && !call->x->extents; i++)
        counts |= !inputs[i].actual && free_bound(call, i, &inputs[i]);
    if (call_failed(call) || !check_inputs(call, row))
        return;
    call->variant = row->variant;
    struct node *first = counts ? import_with_sizes(call, row, inputs) : row->import(call);
    if (first)
        call_output(call, 0, first);
    for (int i = 0; i < call->n_outputs; i++) {
        struct node *result = settled(call, call->outputs[i].tensor);
        call_output(call, i,
                    holds ? build_required(call->graph, result, holds,
                                           "a size depends on the data in a way that mpc did not foresee")
                          : result);
    }
}
