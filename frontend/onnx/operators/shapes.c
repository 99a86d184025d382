/* Operators that rearrange, cut or extend a tensor. */
#include "frontend/onnx/operators/compose.h"

#include "frontend/onnx/ranges.h"
#include "ir/counts.h"

#include <inttypes.h>
#include <math.h>

static struct node *reshape(struct call *call)
{
    bool zero_copies = !call_integer(call, "allowzero", 0);
    struct sizes shape;
    if (!input_sizes(call, 1, &shape))
        return NULL;
    for (int axis = 0; zero_copies && axis < shape.rank; axis++)
        if (shape.at[axis] == extent_number(call->graph, 0))
            shape.at[axis] = extent_of(call->graph, call->x, checked_axis(call, axis, call->x->type.rank));
    return build_sized_reshape(call->graph, call->x, &shape);
}

static struct node *expand(struct call *call)
{
    struct sizes given;
    if (!input_sizes(call, 1, &given))
        return NULL;
    int own_rank = call->x->type.rank;
    struct sizes shape = {MAX(given.rank, own_rank)};
    for (int back = 1; back <= shape.rank; back++) {
        bool is_own = back > given.rank ||
                      (back <= own_rank && given.at[given.rank - back] == extent_number(call->graph, 1));
        shape.at[shape.rank - back] =
            is_own ? extent_of(call->graph, call->x, own_rank - back) : given.at[given.rank - back];
    }
    return build_sized_broadcast(call->graph, call->x, &shape);
}

static struct node *flatten(struct call *call)
{
    const struct type *type = &call->x->type;
    int64_t given = call_integer(call, "axis", 1);
    int axis = given == type->rank ? type->rank : checked_axis(call, given, type->rank);
    return build_reshape(call->graph, call->x, 2,
                         (int64_t[]){span_of(type, 0, axis), span_of(type, axis, type->rank)});
}

static struct node *squeeze(struct call *call)
{
    struct integers listed = attribute_or_input(call, "axes", 13);
    int64_t axes = checked_axes(call, listed, call->x->type.rank);
    for (int axis = 0; !listed.count && axis < call->x->type.rank; axis++) {
        bool is_one = false;
        extent_decide(call->graph, extent_of(call->graph, call->x, axis), IS_EQUAL,
                      extent_number(call->graph, 1), &is_one);
        axes |= is_one << axis;
    }
    return compose_squeeze(call->graph, call->x, axes);
}

static struct node *unsqueeze(struct call *call)
{
    struct integers axes = attribute_or_input(call, "axes", 13);
    int64_t rank = call->x->type.rank + axes.count;
    if (!axes.at)
        return graph_fail(call->graph, "'axes' is missing");
    if (rank > MAX_RANK)
        return graph_fail(call->graph, "a tensor has at most %d axes, not %" PRId64, MAX_RANK, rank);
    int64_t added = checked_axes(call, axes, (int)rank);
    return call_failed(call) ? NULL : compose_unsqueeze(call->graph, call->x, added);
}

static bool check_length(struct call *call, const char *name, int64_t count, int64_t length)
{
    return count == length ||
           graph_fail(call->graph, "'%s' must hold %" PRId64 " values, not %" PRId64, name, length, count);
}

static struct node *transpose(struct call *call)
{
    int rank = call->x->type.rank;
    struct integers order = call_integers(call, "perm");
    if (order.at && !check_length(call, "perm", order.count, rank))
        return NULL;
    int64_t axes[MAX_RANK] = {0};
    for (int i = 0; i < rank; i++)
        axes[i] = order.at ? order.at[i] : rank - 1 - i;
    return build_transpose(call->graph, call->x, axes);
}

static struct node *repeated(struct graph *graph, struct node *x, int axis, const struct extent *times)
{
    if (!extent_varies(times) || !(x = compose_unsqueeze(graph, x, 1 << axis)))
        return compose_repeat(graph, x, axis, extent_capacity(times), true);
    struct sizes copies = sizes_of(graph, x), joined = {copies.rank - 1};
    copies.at[axis] = times;
    for (int i = 0; i < joined.rank; i++)
        joined.at[i] = i == axis ? sizes_product(graph, &copies, 3 << axis) : copies.at[i + (i > axis)];
    return build_sized_reshape(graph, build_sized_broadcast(graph, x, &copies), &joined);
}

static struct node *tile(struct call *call)
{
    struct extent_list repeats = input_extents(call, 1);
    struct node *x = check_length(call, "repeats", repeats.count, call->x->type.rank) ? call->x : NULL;
    for (int axis = 0; x && repeats.at && axis < repeats.count; axis++)
        x = repeated(call->graph, x, axis, repeats.at[axis]);
    return x;
}

/* Bounds and steps may be the limits of int64. */
struct node *compose_slice(struct graph *graph, struct node *x, int axis, int64_t start, int64_t end,
                           int64_t step)
{
    int64_t size = x->type.dims[axis];
    if (!step)
        return graph_fail(graph, "the step along axis %d is 0", axis);
    step = MAX(MIN(step, size + 1), -size - 1);
    start = MIN(MAX(start < 0 ? start + size : start, 0), size - (step < 0));
    end = MIN(MAX(end < 0 ? end + size : end, -(step < 0)), size - (step < 0));
    int64_t count = divide_up(step > 0 ? end - start : start - end, imaxabs(step));
    return build_slice(graph, x, axis, start, MAX(count, 0), step);
}

static int64_t saturated(const struct extent *bound)
{
    return (int64_t)fmax(fmin(bound->number, 0x1p62), -0x1p62);
}

/* Unlike Python's, a backward slice that starts before the first element still takes it. */
static struct node *sliced(struct graph *graph, struct node *x, int axis, const struct extent *start,
                           const struct extent *end, int64_t step)
{
    if (!axis_varies(x, axis) && !extent_varies(start) && !extent_varies(end))
        return compose_slice(graph, x, axis, saturated(start), saturated(end), step);
    if (step < 0)
        start = extent_apply(graph, FORMULA_MAXIMUM, start,
                             extent_with(graph, FORMULA_MULTIPLY, extent_of(graph, x, axis), -1));
    return build_python_slice(graph, x, axis, start, end, step);
}

static struct node *slice(struct call *call)
{
    struct extent_list starts = input_extents(call, 1), ends = input_extents(call, 2);
    struct integers axes = input_integers(call, 3), steps = input_integers(call, 4);
    checked_axes(call, axes, call->x->type.rank);
    if (!check_length(call, "ends", ends.count, starts.count) ||
        (axes.at && !check_length(call, "axes", axes.count, starts.count)) ||
        (steps.at && !check_length(call, "steps", steps.count, starts.count)))
        return NULL;
    struct node *x = call->x;
    for (int64_t i = 0; i < starts.count && !call_failed(call); i++)
        x = sliced(call->graph, x, checked_axis(call, axes.at ? axes.at[i] : i, x->type.rank), starts.at[i],
                   ends.at[i], steps.at ? steps.at[i] : 1);
    return x;
}

enum pad_mode { PAD_CONSTANT, PAD_REFLECT, PAD_EDGE, PAD_WRAP };

/* For each position of the padded axis, the one that it copies. */
static struct node *copied_positions(struct graph *graph, enum pad_mode mode, int64_t size, int64_t before,
                                     int64_t after)
{
    struct node *places = compose_positions(graph, before + size + after, 0, 1);
    if (mode == PAD_EDGE || size == 1) {
        places = build_unary(graph, OP_RELU, build_with_scalar(graph, OP_SUB, places, (double)before));
        return build_with_scalar(graph, OP_MINIMUM, places, (double)size - 1);
    }
    int64_t period = mode == PAD_WRAP ? size : 2 * size - 2;
    places = build_with_scalar(graph, OP_ADD, places, (double)(round_up(before, period) - before));
    places = build_with_scalar(graph, OP_REM, places, (double)period);
    if (mode == PAD_WRAP)
        return places;
    return build_binary(graph, OP_MINIMUM, places,
                        build_binary(graph, OP_SUB, build_integer(graph, DTYPE_I64, period), places));
}

/* As copied_positions, for a size that only the run knows. The places before the first entry are negative. */
static struct node *copied_at_run_time(struct graph *graph, enum pad_mode mode, struct node *places,
                                       struct node *size)
{
    struct node *last = build_with_scalar(graph, OP_SUB, size, 1);
    if (mode == PAD_EDGE)
        return build_binary(graph, OP_MINIMUM, build_unary(graph, OP_RELU, places), last);
    struct node *period = build_with_scalar(
        graph, OP_MAXIMUM, mode == PAD_WRAP ? size : build_with_scalar(graph, OP_MUL, last, 2), 1);
    places = build_binary(graph, OP_REM,
                          build_binary(graph, OP_ADD, build_binary(graph, OP_REM, places, period), period),
                          period);
    return mode == PAD_WRAP
               ? places
               : build_binary(graph, OP_MINIMUM, places, build_binary(graph, OP_SUB, period, places));
}

static struct node *pad_with_value(struct call *call, struct node *x, int axis, int64_t before, int64_t after)
{
    struct graph *graph = call->graph;
    struct node *filler = call_input(call, 2);
    if (!filler || !type_count(&filler->type))
        return build_pad(graph, x, axis, before, after, 0);
    filler = build_reshape(graph, filler, 0, NULL);
    struct tensor value;
    if (filler && dtype_is_float(filler->type.dtype) && !runtime_source(call->importer, filler))
        return known_value(call->importer, filler, &value)
                   ? build_pad(graph, x, axis, before, after, tensor_float_at(&value, 0))
                   : NULL;
    struct node *inside = compose_filled(graph, &(struct type){DTYPE_BOOL, 1, {x->type.dims[axis]}}, 1);
    if (node_count(x, axis))
        inside = build_counted_as_it_is(graph, inside, 0, node_count(x, axis));
    inside = compose_along(graph, build_pad(graph, inside, 0, before, after, 0), axis, x->type.rank);
    return build_where(graph, inside, build_pad(graph, x, axis, before, after, 0), filler);
}

static struct node *pad_axis(struct call *call, enum pad_mode mode, struct node *x, int axis, int64_t before,
                             int64_t after)
{
    struct graph *graph = call->graph;
    if (MIN(before, after) < -MAX_ELEMENTS || MAX(before, after) > MAX_ELEMENTS)
        return graph_fail(graph, "the padding of axis %d is out of range", axis);
    int64_t size = x->type.dims[axis];
    if (mode == PAD_CONSTANT &&
        MIN(before, after) < -size) /* the crop takes some of the other side's padding */
        return build_pad(graph, pad_with_value(call, x, axis, MAX(before, 0), MAX(after, 0)), axis,
                         MIN(before, 0), MIN(after, 0), 0);
    x = build_pad(graph, x, axis, MIN(before, 0), MIN(after, 0), 0);
    before = MAX(before, 0);
    after = MAX(after, 0);
    if (!x || (!before && !after))
        return x;
    if (mode == PAD_CONSTANT)
        return pad_with_value(call, x, axis, before, after);
    if (!x->type.dims[axis])
        return graph_fail(graph, "axis %d is empty, so there is nothing to repeat", axis);
    struct node *count = node_count(x, axis);
    if (!count)
        return build_gather(graph, x, copied_positions(graph, mode, x->type.dims[axis], before, after), axis);
    struct node *places = compose_positions(graph, before + x->type.dims[axis] + after, 0, 1);
    places = copied_at_run_time(graph, mode, build_with_scalar(graph, OP_SUB, places, (double)before), count);
    count = build_with_scalar(graph, OP_ADD, count, (double)(before + after));
    return build_gather(graph, x, build_counted(graph, places, 0, count), axis);
}

static struct node *pad_range(struct call *call, enum pad_mode mode, struct node *x, int axis,
                              const struct extent *before, const struct extent *after)
{
    struct graph *graph = call->graph;
    struct node *filler = call_input(call, 2), *padded = build_sized_pad(graph, x, axis, before, after, 0);
    if (!padded || (mode == PAD_CONSTANT && (!filler || !type_count(&filler->type))))
        return padded;
    x = build_sized_pad(graph, x, axis, extent_with(graph, FORMULA_MINIMUM, before, 0),
                        extent_with(graph, FORMULA_MINIMUM, after, 0), 0);
    struct node *size = build_extent(graph, extent_of(graph, x, axis), DTYPE_I64);
    struct node *places =
        build_binary(graph, OP_SUB, build_positions(graph, extent_of(graph, padded, axis), 0, 1),
                     build_extent(graph, extent_with(graph, FORMULA_MAXIMUM, before, 0), DTYPE_I64));
    if (mode != PAD_CONSTANT)
        return build_gather(graph, x, copied_at_run_time(graph, mode, places, size), axis);
    struct node *inside =
        build_binary(graph, OP_EQUAL, places, copied_at_run_time(graph, PAD_EDGE, places, size));
    return build_where(graph, compose_along(graph, inside, axis, x->type.rank), padded,
                       build_reshape(graph, filler, 0, NULL));
}

static struct node *pad(struct call *call)
{
    enum pad_mode mode = CHOICE(call, "mode", "constant", "reflect", "edge", "wrap");
    struct extent_list amounts = input_extents(call, 1);
    struct integers axes = input_integers(call, 3);
    int rank = call->x->type.rank;
    int64_t count = axes.at ? axes.count : rank;
    checked_axes(call, axes, rank);
    check_length(call, "pads", amounts.count, 2 * count);
    struct node *x = call->x;
    for (int64_t i = 0; i < count && !call_failed(call); i++) {
        int axis = checked_axis(call, axes.at ? axes.at[i] : i, rank);
        const struct extent *before = amounts.at[i], *after = amounts.at[count + i],
                            *zero = extent_number(call->graph, 0);
        if (extent_varies(before) || extent_varies(after) ||
            (axis_varies(x, axis) && (before != zero || after != zero)))
            x = pad_range(call, mode, x, axis, before, after);
        else
            x = pad_axis(call, mode, x, axis, saturated(before), saturated(after));
    }
    return x;
}

static int64_t block_size(struct call *call)
{
    const Onnx__Attribute *block = call_required(call, "blocksize", FORM_INTEGER);
    if (block && (block->integer < 1 || block->integer > INT16_MAX))
        graph_fail(call->graph, "'blocksize' cannot be %" PRId64, block->integer);
    return block && check_rank(call, 0, 4, 4) && !call_failed(call) ? block->integer : 0;
}

static struct node *depth_to_space(struct call *call)
{
    bool channels_first = CHOICE(call, "mode", "DCR", "CRD");
    int64_t block = block_size(call);
    if (!block)
        return NULL;
    const int64_t *dims = call->x->type.dims, channels = dims[1] / (block * block);
    int64_t parts[] = {dims[0], channels_first ? channels : block,
                       block,   channels_first ? block : channels,
                       dims[2], dims[3]};
    struct node *x =
        build_transpose(call->graph, build_reshape(call->graph, call->x, 6, parts),
                        channels_first ? (int64_t[]){0, 1, 4, 2, 5, 3} : (int64_t[]){0, 3, 4, 1, 5, 2});
    return build_reshape(call->graph, x, 4, (int64_t[]){dims[0], channels, dims[2] * block, dims[3] * block});
}

static struct node *space_to_depth(struct call *call)
{
    bool channels_first = CHOICE(call, "mode", "DCR", "CRD");
    int64_t block = block_size(call);
    if (!block)
        return NULL;

    struct sizes parts = sizes_of(call->graph, call->x);
    const struct extent *side = extent_number(call->graph, (double)block);
    parts = (struct sizes){6,
                           {parts.at[0], parts.at[1], extent_floor_divide(call->graph, parts.at[2], side),
                            side, extent_floor_divide(call->graph, parts.at[3], side), side}};
    struct node *x = build_sized_reshape(call->graph, call->x, &parts);
    x = build_transpose(call->graph, x,
                        channels_first ? (int64_t[]){0, 1, 3, 5, 2, 4} : (int64_t[]){0, 3, 5, 1, 2, 4});
    return build_sized_reshape(
        call->graph, x,
        &(struct sizes){4,
                        {parts.at[0], sizes_product(call->graph, &parts, 1 << 1 | 1 << 3 | 1 << 5),
                         parts.at[2], parts.at[4]}});
}

const struct onnx_operator onnx_shapes[] = {
    {"DepthToSpace", 1, 1, 1, depth_to_space},
    {"Expand", 8, 2, 2, expand, .known = INPUT(1), .sized = INPUT(1)},
    {"Flatten", 1, 1, 1, flatten},
    {"Pad", 11, 2, 4, pad, .known = INPUT(1) | INPUT(3), .sized = INPUT(1)},
    {"Reshape", 5, 2, 2, reshape, .known = INPUT(1), .sized = INPUT(1)},
    {"Slice", 10, 3, 5, slice, .known = INPUT(1) | INPUT(2) | INPUT(3) | INPUT(4),
     .sized = INPUT(1) | INPUT(2)},
    {"SpaceToDepth", 1, 1, 1, space_to_depth},
    {"Squeeze", 1, 1, 2, squeeze, .known = INPUT(1)},
    {"Tile", 6, 2, 2, tile, .known = INPUT(1), .sized = INPUT(1)},
    {"Transpose", 1, 1, 1, transpose},
    {"Unsqueeze", 1, 1, 2, unsqueeze, .known = INPUT(1)},
    {0},
};
