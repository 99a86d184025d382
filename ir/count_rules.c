/* For each operation, the counts of its result, and what its operands' padding must hold. */
#include "ir/count_rules.h"

#include "ir/lookups.h"

#include <math.h>

/* A node that is about to be added. While there is one, graph_add leaves counts alone. */
struct counting {
    struct graph *graph;
    struct node model;
    struct node *counts[MAX_RANK]; /* of its result */
};

static struct node *add(struct counting *counting)
{
    const struct node *model = &counting->model;
    return graph_add(counting->graph, model->op, model->inputs, model->n_inputs, &model->attributes,
                     &model->type);
}

/* Both sizes are of one axis of the result. */
static void join_counts(struct graph *graph, struct node **count, struct node *other)
{
    if (*count && other && *count != other)
        other = build_required(graph, other, build_binary(graph, OP_EQUAL, *count, other),
                               "its operands have different numbers of entries");
    *count = other ? other : *count;
}

static void fill_operand(struct counting *counting, int index, int64_t axes, struct node *filler)
{
    struct node **operand = &counting->model.inputs[index];
    *operand = fill_padding(counting->graph, *operand, (*operand)->counts, axes, filler);
}

/* The type's largest or smallest value. */
static struct node *extreme(struct graph *graph, enum dtype dtype, bool largest)
{
    if (dtype_is_float(dtype))
        return build_scalar(graph, dtype, largest ? INFINITY : -INFINITY);
    if (dtype == DTYPE_BOOL || dtype == DTYPE_U8)
        return integer(graph, largest ? UINT8_MAX : 0);
    int64_t most = INT64_MAX >> (64 - 8 * dtype_size(dtype));
    return integer(graph, largest ? most : -most - 1);
}

/* Padding stays finite, so that it spoils no gradient and does not alarm the guard. */
static struct node *count_elementwise(struct counting *counting)
{
    struct node *model = &counting->model;
    for (int i = 0; i < model->n_inputs; i++)
        for (int axis = 0; axis < model->inputs[i]->type.rank; axis++)
            join_counts(counting->graph, &counting->counts[axis], node_count(model->inputs[i], axis));
    double safe = op_safe_operand(model->op);
    for (int i = 0; safe && i < model->n_inputs; i++)
        fill_operand(counting, i, -1, build_scalar(counting->graph, DTYPE_F32, safe));
    return add(counting);
}

static int64_t elements_before(const struct type *type, int axis)
{
    int64_t count = 1;
    for (int i = 0; i < axis; i++)
        count *= type->dims[i];
    return count;
}

/* The padding must stay at the end of an axis, so the counted one has to be the outermost of those that are
 * joined. */
static struct node *count_reshape(struct counting *counting)
{
    struct graph *graph = counting->graph;
    const struct node *x = counting->model.inputs[0];
    const struct type *type = &counting->model.type;
    for (int axis = 0; axis < x->type.rank && type_count(type); axis++) {
        if (!node_count(x, axis))
            continue;
        int own = type->rank - 1;
        while (own >= 0 &&
               (type->dims[own] == 1 || elements_before(type, own) != elements_before(&x->type, axis)))
            own--;
        int64_t from = x->type.dims[axis], to = own < 0 ? 0 : type->dims[own];
        if (!to || (to % from && from % to))
            return refuse_count(counting->graph, x, axis, "join it to an axis before it");
        struct node *count = node_count(x, axis), *ratio = integer(graph, MAX(to / from, from / to));
        if (from > to)
            count = build_required(
                graph, count,
                build_with_scalar(graph, OP_EQUAL, build_binary(graph, OP_REM, count, ratio), 0),
                "the entries do not fill the new shape");
        counting->counts[own] =
            to == from ? count : build_binary(graph, to > from ? OP_MUL : OP_DIV, count, ratio);
        for (int inner = axis + 1; inner < x->type.rank; inner++)
            if (node_count(x, inner) && elements_before(&x->type, inner) < elements_before(type, own + 1))
                return refuse_count(counting->graph, x, inner, "join it to an axis before it");
    }
    return add(counting);
}

static struct node *require_entry(struct graph *graph, struct node *x, struct node *index, struct node *count)
{
    return build_required(graph, x, build_binary(graph, OP_LESS, index, count),
                          "an index is beyond the entries that were selected");
}

/* A slice of one entry picks it. Any other part is refused, since its bounds may have been counted from the
 * capacity's end; build_between takes those that a model asks for. */
static struct node *count_slice(struct counting *counting)
{
    struct graph *graph = counting->graph;
    const struct node *model = &counting->model, *x = model->inputs[0];
    struct node *result = add(counting);
    for (int axis = 0; axis < x->type.rank; axis++) {
        int64_t start = model->attributes.slice.start[axis], step = model->attributes.slice.step[axis];
        int64_t size = model->type.dims[axis];
        struct node *count = node_count(x, axis);
        if (!count || !size)
            continue;
        if (size == 1)
            result = require_entry(graph, result, integer(graph, start), count);
        else if (size < x->type.dims[axis] || step != 1)
            return refuse_count(counting->graph, x, axis, "reverse, split, crop or shift it");
        else
            counting->counts[axis] = count;
    }
    return result;
}

static struct node *count_pad(struct counting *counting)
{
    const struct node *model = &counting->model;
    int64_t axes = 0;
    copy_counts(model->inputs[0], counting->counts);
    for (int axis = 0; axis < model->type.rank; axis++) {
        int64_t added = model->attributes.pad.before[axis] + model->attributes.pad.after[axis];
        if (!counting->counts[axis] || !added)
            continue;
        counting->counts[axis] =
            build_binary(counting->graph, OP_ADD, counting->counts[axis], integer(counting->graph, added));
        axes |= 1 << axis;
    }
    fill_operand(counting, 0, axes, build_scalar(counting->graph, DTYPE_F64, model->attributes.pad.value));
    return add(counting);
}

/* The state of which a concatenation's first part is the counted front, if the second just fills its room. */
static struct node *find_extended_state(const struct node *concat)
{
    const struct node *front = concat->inputs[0], *slice = front->op == OP_RESHAPE ? front->inputs[0] : front;
    if (concat->n_inputs != 2 || concat->inputs[1]->counts || !node_count(front, concat->attributes.axis) ||
        slice->op != OP_SLICE || slice->counts)
        return NULL;
    struct node *state = slice->inputs[0];
    return state->op == OP_STATE && type_same_shape(&state->type, &concat->type) &&
                   state->type.dtype == concat->type.dtype
               ? state
               : NULL;
}

static struct node *count_extension(struct counting *counting, struct node *state)
{
    struct graph *graph = counting->graph;
    int axis = (int)counting->model.attributes.axis;
    struct node *start = node_count(counting->model.inputs[0], axis), *values = counting->model.inputs[1];
    struct node *places = build_binary(graph, OP_ADD, count_positions(graph, &values->type, axis), start);
    struct node *put = build_put(graph, state, values, places, axis);
    counting->counts[axis] = build_binary(graph, OP_ADD, start, integer(graph, values->type.dims[axis]));
    return graph_add(graph, OP_RESHAPE, &put, 1, NULL, &state->type);
}

/* Along a counted axis, a lookup skips the padding between the parts. */
static struct node *count_concat(struct counting *counting)
{
    struct graph *graph = counting->graph;
    const struct node *model = &counting->model;
    int along = (int)model->attributes.axis;
    struct node *state = find_extended_state(model);
    if (state)
        return count_extension(counting, state);
    bool has_gaps = false;
    for (int i = 0; i < model->n_inputs; i++) {
        has_gaps |= node_count(model->inputs[i], along) != NULL;
        for (int axis = 0; axis < model->type.rank; axis++)
            if (axis != along)
                join_counts(graph, &counting->counts[axis], node_count(model->inputs[i], axis));
    }
    if (!has_gaps)
        return add(counting);
    struct node *own = count_positions(graph, &(struct type){DTYPE_I64, 1, {model->type.dims[along]}}, 0);
    struct node *total = integer(graph, 0), *places = own;
    int64_t start = 0;
    for (int i = 0; i < model->n_inputs; start += model->inputs[i++]->type.dims[along]) {
        struct node *within = build_binary(graph, OP_SUB, own, total);
        places = build_where(graph, build_with_scalar(graph, OP_LESS, within, 0), places,
                             build_binary(graph, OP_ADD, within, integer(graph, start)));
        total = build_binary(graph, OP_ADD, total, build_count(graph, model->inputs[i], along));
    }
    counting->counts[along] = total;
    return build_gather(graph, add(counting),
                        build_binary(graph, OP_MINIMUM, places, integer(graph, start - 1)), along);
}

/* The result's padding is zeros, since the first row may hold anything. */
static struct node *count_gather(struct counting *counting)
{
    struct graph *graph = counting->graph;
    struct node *table = counting->model.inputs[0], *indices = counting->model.inputs[1];
    int at = (int)counting->model.attributes.axis, n_indexed = indices->type.rank;
    for (int axis = 0; axis < counting->model.type.rank; axis++)
        counting->counts[axis] = axis < at               ? node_count(table, axis)
                                 : axis < at + n_indexed ? node_count(indices, axis - at)
                                                         : node_count(table, axis - n_indexed + 1);
    fill_operand(counting, 1, -1, integer(graph, 0));
    struct node *result =
        fill_padding(graph, add(counting), counting->counts, every_axis(indices) << at, integer(graph, 0));
    if (!node_count(table, at))
        return result;
    struct node *wide = build_cast(graph, indices, DTYPE_I64);
    return require_entry(graph, result, fill_padding(graph, wide, indices->counts, -1, integer(graph, -1)),
                         node_count(table, at));
}

static struct node *count_reduction(struct counting *counting)
{
    const struct node *model = &counting->model, *x = model->inputs[0];
    int64_t axes = model->attributes.reduce.axes;
    for (int axis = 0; axis < model->type.rank; axis++)
        counting->counts[axis] = axes >> axis & 1 ? NULL : node_count(model->inputs[0], axis);
    bool is_any = model->op == OP_REDUCE_MAX && x->op == OP_CAST && x->inputs[0]->type.dtype == DTYPE_BOOL;
    fill_operand(counting, 0, axes,
                 model->op == OP_REDUCE_SUM || model->op == OP_REDUCE_PRODUCT || is_any
                     ? integer(counting->graph, model->op == OP_REDUCE_PRODUCT)
                     : extreme(counting->graph, model->type.dtype, model->op == OP_REDUCE_MIN));
    return add(counting);
}

static struct node *count_softmax(struct counting *counting)
{
    struct graph *graph = counting->graph;
    int64_t axes = (int64_t)1 << counting->model.attributes.axis;
    copy_counts(counting->model.inputs[0], counting->counts);
    fill_operand(counting, 0, axes, extreme(graph, counting->model.type.dtype, false));
    return fill_padding(graph, add(counting), counting->counts, axes, integer(graph, 0));
}

/* The sort is stable, so padding that equals the last entry still comes after it. */
static struct node *count_argsort(struct counting *counting)
{
    struct graph *graph = counting->graph;
    const struct node *model = &counting->model, *x = model->inputs[0];
    int last = x->type.rank - 1;
    bool descending = model->attributes.sort.descending;
    struct node *count = node_count(x, last), *wanted = integer(graph, model->attributes.sort.count);
    copy_counts(x, counting->counts);
    fill_operand(counting, 0, 1 << last,
                 dtype_is_float(x->type.dtype) && !descending ? build_scalar(graph, DTYPE_F32, NAN)
                                                              : extreme(graph, x->type.dtype, !descending));
    if (count && model->type.dims[last] < x->type.dims[last])
        counting->counts[last] =
            model->type.dims[last] > 1 ? build_binary(graph, OP_MINIMUM, count, wanted) : NULL;
    return add(counting);
}

static struct node *count_matmul(struct counting *counting)
{
    struct node *model = &counting->model, *a = model->inputs[0], *b = model->inputs[1];
    int last = a->type.rank - 1, b_last = b->type.rank - 1;
    copy_counts(a, counting->counts);
    counting->counts[last] = node_count(b, b_last);
    for (int axis = 0; axis < b_last - 1; axis++)
        join_counts(counting->graph, &counting->counts[axis], node_count(b, axis));
    fill_operand(counting, 0, -1, integer(counting->graph, 0));
    if (node_under_views(b)->op != OP_PUT) /* a cache's padding is finite, and meets zeros or stays padding */
        fill_operand(counting, 1, -1, integer(counting->graph, 0));
    return add(counting);
}

/* Along the height and the width, the padding becomes the zeros that the convolution has there. */
static struct node *count_conv(struct counting *counting)
{
    struct graph *graph = counting->graph;
    const struct node *model = &counting->model, *x = model->inputs[0];
    const struct conv_attributes *conv = &model->attributes.conv;
    for (int i = 0; i < model->n_inputs; i++)
        for (int axis = 0; axis < model->inputs[i]->type.rank; axis++)
            if (node_count(model->inputs[i], axis) && (i || axis == 1))
                return refuse_count(counting->graph, model->inputs[i], axis, "compute this along it");
    copy_counts(x, counting->counts);
    for (int i = 0; i < 2; i++) {
        struct node *count = node_count(x, 2 + i), *stride = integer(graph, conv->stride[i]);
        if (!count)
            continue;
        if (model->type.dims[2 + i] < 2)
            return refuse_count(counting->graph, x, 2 + i, "convolve it with so small a capacity");
        int64_t reach = (model->inputs[1]->type.dims[2 + i] - 1) * conv->dilation[i] + 1;
        int64_t surplus = model->op == OP_CONV
                              ? conv->before[i] + conv->after[i] - reach + conv->stride[i]
                              : model->type.dims[2 + i] - x->type.dims[2 + i] * conv->stride[i];
        if (model->op == OP_CONV_DATA)
            count = build_binary(graph, OP_MUL, count, stride);
        if (surplus) /* else later operations see the very same count, and need no check */
            count = build_unary(graph, OP_RELU, build_binary(graph, OP_ADD, count, integer(graph, surplus)));
        counting->counts[2 + i] =
            model->op == OP_CONV && conv->stride[i] > 1 ? build_binary(graph, OP_DIV, count, stride) : count;
    }
    fill_operand(counting, 0, 3 << 2, integer(graph, 0));
    return add(counting);
}

/* Whether the operation treats the entries of an operand's axis apart, and gives them on the same axis. */
static bool keeps_apart(const struct node *node, int index, int axis)
{
    const struct window_attributes *window = &node->attributes.window;
    switch (op_table[node->op].attributes) {
    case ATTRIBUTES_NORMALIZE: return !(node->attributes.normalize.axes >> axis & 1);
    case ATTRIBUTES_REDUCE: return !(node->attributes.reduce.axes >> axis & 1);
    case ATTRIBUTES_WINDOW:
        return window->size[axis] == 1 && window->stride[axis] == 1 && !window->before[axis] &&
               !window->after[axis];
    case ATTRIBUTES_ATTENTION:
        return node->inputs[index]->type.rank == node->type.rank && (axis < 2 || (axis == 2 && !index));
    default: return node->op == OP_BROADCAST || node->op == OP_CUMSUM;
    }
}

static struct node *count_other(struct counting *counting)
{
    const struct node *model = &counting->model;
    for (int i = 0; i < model->n_inputs; i++)
        for (int axis = 0; axis < model->inputs[i]->type.rank; axis++) {
            if (node_count(model->inputs[i], axis) && !keeps_apart(model, i, axis))
                return refuse_count(counting->graph, model->inputs[i], axis, "compute this along it");
            join_counts(counting->graph, &counting->counts[axis], node_count(model->inputs[i], axis));
        }
    return add(counting);
}

static struct node *count_node(struct counting *counting)
{
    const struct node *model = &counting->model;
    switch (model->op) {
    case OP_TRANSPOSE:
        for (int axis = 0; axis < model->type.rank; axis++)
            counting->counts[axis] = node_count(model->inputs[0], model->attributes.transpose.axes[axis]);
        return add(counting);
    case OP_RESHAPE: return count_reshape(counting);
    case OP_SLICE: return count_slice(counting);
    case OP_PAD: return count_pad(counting);
    case OP_CONCAT: return count_concat(counting);
    case OP_GATHER: return count_gather(counting);
    case OP_SOFTMAX:
    case OP_LOG_SOFTMAX: return count_softmax(counting);
    case OP_ARGSORT: return count_argsort(counting);
    case OP_MATMUL: return count_matmul(counting);
    case OP_CONV:
    case OP_CONV_DATA: return count_conv(counting);
    default:
        return node_class(model) == CLASS_ELEMENTWISE ? count_elementwise(counting)
               : node_class(model) == CLASS_REDUCE    ? count_reduction(counting)
                                                      : count_other(counting);
    }
}

struct node *add_with_counts(struct graph *graph, const struct node *model)
{
    struct counting counting = {graph, *model};
    counting.model.inputs = arena_copy(&graph->arena, (const void *)model->inputs,
                                       (size_t)model->n_inputs * sizeof(struct node *));
    graph->is_counting = true;
    struct node *node = count_node(&counting);
    graph->is_counting = false;
    return with_counts(graph, node, counting.counts);
}
