/* Convolutions and pooling. */
#include "frontend/onnx/operators/compose.h"
#include "frontend/onnx/ranges.h"
#include "frontend/volume.h"
#include "ir/counts.h"

#include <assert.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

enum auto_pad { EXPLICIT, VALID, SAME_UPPER, SAME_LOWER };

/* A window over all of the input's axes, of size 1 along the batch and the channels. */
struct geometry {
    struct window_attributes window;
    enum auto_pad auto_pad;
};

/* An attribute with a value for each spatial axis; with `second`, two. Absent, it leaves the arrays alone. */
static void read_spatial(struct call *call, const char *name, int64_t least, int64_t *values, int64_t *second)
{
    struct integers list = call_integers(call, name);
    int64_t n_axes = call->x->type.rank - 2, expected = second ? 2 * n_axes : n_axes;
    if (list.at && list.count != expected)
        graph_fail(call->graph, "'%s' must hold %" PRId64 " values, not %" PRId64, name, expected,
                   list.count);
    for (int64_t i = 0; list.at && i < list.count && !call_failed(call); i++) {
        if (list.at[i] < least || list.at[i] > MAX_ELEMENTS)
            graph_fail(call->graph, "'%s' cannot hold %" PRId64, name, list.at[i]);
        else if (i < n_axes)
            values[2 + i] = list.at[i];
        else if (second)
            second[2 + i - n_axes] = list.at[i];
    }
}

static int64_t reach_of(const struct window_attributes *window, int axis)
{
    return (window->size[axis] - 1) * window->dilation[axis] + 1;
}

/* `filters` is NULL for pooling. */
static bool read_geometry(struct call *call, const struct node *filters, struct geometry *geometry)
{
    struct window_attributes *window = &geometry->window;
    int rank = call->x->type.rank;
    *geometry = (struct geometry){
        .auto_pad = CHOICE(call, "auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")};
    if (filters ? !check_rank(call, 1, rank, rank) : !call_required(call, "kernel_shape", FORM_INTEGERS))
        return false;
    for (int axis = 0; axis < rank; axis++) {
        window->stride[axis] = window->dilation[axis] = 1;
        window->size[axis] = filters && axis >= 2 ? filters->type.dims[axis] : 1;
    }
    read_spatial(call, "kernel_shape", 1, window->size, NULL);
    read_spatial(call, "strides", 1, window->stride, NULL);
    read_spatial(call, "dilations", 1, window->dilation, NULL);
    read_spatial(call, "pads", 0, window->before, window->after);
    for (int axis = 2; axis < rank; axis++) {
        if (filters && window->size[axis] != filters->type.dims[axis])
            graph_fail(call->graph, "'kernel_shape' is not that of the weight %s",
                       type_name(&filters->type).text);
        if (geometry->auto_pad != EXPLICIT && (window->before[axis] || window->after[axis]))
            graph_fail(call->graph, "'pads' and 'auto_pad' exclude each other");
        if (!window->size[axis] || reach_of(window, axis) > MAX_ELEMENTS)
            graph_fail(call->graph, "the window along axis %d is empty or too large", axis);
    }
    return !call_failed(call);
}

static void share_padding(struct geometry *geometry, int axis, int64_t total)
{
    int64_t half = total < 0 ? -divide_up(-total, 2) : total / 2;
    geometry->window.before[axis] = geometry->auto_pad == SAME_UPPER ? half : total - half;
    geometry->window.after[axis] = total - geometry->window.before[axis];
}

/* Padding that varies with a range is no attribute, so there it is added to x, which this returns. */
static struct node *pad_to_same(struct graph *graph, struct geometry *geometry, struct node *x, double filler)
{
    for (int axis = 2; x && geometry->auto_pad >= SAME_UPPER && axis < x->type.rank; axis++) {
        int64_t stride = geometry->window.stride[axis];
        const struct extent *rest =
            extent_remainder(graph, extent_with(graph, FORMULA_ADD, extent_of(graph, x, axis), -1),
                             extent_number(graph, (double)stride));
        const struct extent *total =
            extent_subtract(graph, extent_number(graph, (double)reach_of(&geometry->window, axis) - 1), rest);
        total = extent_with(graph, FORMULA_MAXIMUM, total, 0);
        const struct extent *half = extent_floor_divide(graph, total, extent_number(graph, 2)),
                            *other = extent_subtract(graph, total, half);
        bool is_upper = geometry->auto_pad == SAME_UPPER;
        if (node_count(x, axis) && stride > 1)
            x = graph_fail(graph,
                           "its padding changes with the size of axis %d, which depends on the data; "
                           "export the model with explicit padding",
                           axis);
        else if (!extent_varies(total))
            share_padding(geometry, axis, extent_capacity(total));
        else if (isnan(filler))
            x = graph_fail(graph,
                           "its padding changes with the size of axis %d; give the range a step of %" PRId64
                           ", or list the sizes",
                           axis, stride);
        else
            x = build_sized_pad(graph, x, axis, is_upper ? half : other, is_upper ? other : half, filler);
    }
    return x;
}

/* The graph's convolutions are over two axes: the window's last two, or its only one and one of size 1. */
static union attributes planar(const struct window_attributes *window, int rank, int64_t groups)
{
    union attributes attributes = {0};
    for (int i = 0; i < 2; i++) {
        attributes.conv.stride[i] = window->stride[rank - 2 + i];
        attributes.conv.dilation[i] = window->dilation[rank - 2 + i];
        attributes.conv.before[i] = window->before[rank - 2 + i];
        attributes.conv.after[i] = window->after[rank - 2 + i];
    }
    attributes.conv.groups = groups;
    return attributes;
}

static struct volume_conv volume_of(const struct window_attributes *window, int64_t groups)
{
    struct volume_conv conv = {.groups = groups};
    for (int i = 0; i < 3; i++) {
        conv.stride[i] = window->stride[2 + i];
        conv.dilation[i] = window->dilation[2 + i];
        conv.before[i] = window->before[2 + i];
        conv.after[i] = window->after[2 + i];
    }
    return conv;
}

static struct node *add_bias(struct call *call, struct node *y)
{
    struct node *bias = call_input(call, 2);
    if (!y || !bias)
        return y;
    bias = build_reshape(call->graph, bias, 1, &y->type.dims[1]);
    return build_binary(call->graph, OP_ADD, y, compose_along(call->graph, bias, 1, y->type.rank));
}

static struct node *convolve(struct call *call)
{
    struct graph *graph = call->graph;
    struct geometry geometry;
    int rank = call->x->type.rank;
    if (!check_rank(call, 0, 3, call->x->extents ? 4 : 5) ||
        !read_geometry(call, call_input(call, 1), &geometry))
        return NULL;
    struct node *x = pad_to_same(graph, &geometry, call->x, 0);
    if (!x)
        return NULL;
    union attributes attributes = planar(&geometry.window, rank, call_integer(call, "group", 1));
    if (rank == 5) {
        struct volume_conv conv = volume_of(&geometry.window, attributes.conv.groups);
        return add_bias(call, convolve_volume(graph, call->x, call_input(call, 1), &conv));
    }
    int64_t added = rank == 3 ? 1 << 2 : 0;
    struct node *operands[] = {compose_unsqueeze(graph, x, added),
                               compose_unsqueeze(graph, call_input(call, 1), added)};
    return compose_squeeze(graph, add_bias(call, graph_add(graph, OP_CONV, operands, 2, &attributes, NULL)),
                           added);
}

/* Settles the padding that is cut off the full result, which may be negative, and gives the result's sizes.
 */
static void settle_transposed(struct call *call, struct geometry *geometry, int64_t *sizes)
{
    struct window_attributes *window = &geometry->window;
    const struct type *input = &call->x->type;
    int64_t extra[MAX_RANK] = {0};
    read_spatial(call, "output_padding", 0, extra, NULL);
    read_spatial(call, "output_shape", 1, sizes, NULL);
    for (int axis = 2; axis < input->rank; axis++) {
        int64_t full = (input->dims[axis] - 1) * window->stride[axis] + reach_of(window, axis) + extra[axis];
        if (sizes[axis] && axis_varies(call->x, axis))
            graph_fail(call->graph,
                       "'output_shape' cannot go with a range of sizes; list the sizes in its place");
        if (sizes[axis] && node_count(call->x, axis))
            graph_fail(call->graph, "'output_shape' cannot go with a size that depends on the data");
        if (!sizes[axis] && geometry->auto_pad >= SAME_UPPER)
            sizes[axis] = input->dims[axis] * window->stride[axis];
        if (sizes[axis] > full && geometry->auto_pad < SAME_UPPER)
            window->before[axis] = 0;
        else if (sizes[axis])
            share_padding(geometry, axis, full - sizes[axis]);
        else
            sizes[axis] = full - window->before[axis] - window->after[axis];
        window->after[axis] = full - sizes[axis] - window->before[axis];
        /* What lies a whole stride past the last window is no part of the matching convolution. */
        if (window->after[axis] < 0 || extra[axis] >= window->stride[axis])
            window->after[axis] -= extra[axis];
    }
}

/* The data gradient of the convolution that would take the result back to the input. */
static struct node *spread(struct call *call, const struct window_attributes *window, int64_t groups,
                           const int64_t *sizes)
{
    struct graph *graph = call->graph;
    struct node *filters = call_input(call, 1);
    int rank = call->x->type.rank;
    if (rank == 5) {
        struct volume_conv conv = volume_of(window, groups);
        return spread_volume(graph, call->x, filters, &conv, sizes + 2);
    }
    int64_t added = rank == 3 ? 1 << 2 : 0;
    union attributes attributes = planar(window, rank, groups);
    struct sizes shape = {4,
                          {extent_of(graph, call->x, 0),
                           extent_number(graph, (double)(filters->type.dims[1] * groups)),
                           extent_number(graph, 1)}};
    for (int axis = 2; axis < rank; axis++) { /* the sizes are those at the capacity */
        const struct extent *missing = extent_with(graph, FORMULA_ADD, extent_of(graph, call->x, axis),
                                                   (double)-call->x->type.dims[axis]);
        shape.at[axis + 4 - rank] = extent_with(
            graph, FORMULA_ADD, extent_with(graph, FORMULA_MULTIPLY, missing, (double)window->stride[axis]),
            (double)sizes[axis]);
    }
    struct node *x = compose_unsqueeze(graph, call->x, added);
    filters = compose_unsqueeze(graph, filters, added);
    return compose_squeeze(
        graph, build_sized_conv_data(graph, x, filters, &attributes, call->x->type.dtype, &shape), added);
}

/* Negative padding adds zeros around the result. */
static struct node *convolve_transposed(struct call *call)
{
    struct geometry geometry;
    struct window_attributes *window = &geometry.window;
    int rank = call->x->type.rank;
    int64_t groups = call_integer(call, "group", 1), sizes[MAX_RANK] = {0}, zeros[MAX_RANK][2] = {0};
    if (!check_rank(call, 0, 3, call->x->extents ? 4 : 5) ||
        !read_geometry(call, call_input(call, 1), &geometry))
        return NULL;
    if (groups < 1 || groups > MAX_ELEMENTS)
        return graph_fail(call->graph, "'group' cannot be %" PRId64, groups);
    settle_transposed(call, &geometry, sizes);
    for (int axis = 2; axis < rank; axis++) {
        window->before[axis] += zeros[axis][0] = MAX(-window->before[axis], 0);
        window->after[axis] += zeros[axis][1] = MAX(-window->after[axis], 0);
        sizes[axis] -= zeros[axis][0] + zeros[axis][1];
    }
    struct node *y = spread(call, window, groups, sizes);
    for (int axis = 2; axis < rank; axis++)
        y = build_pad(call->graph, y, axis, zeros[axis][0], zeros[axis][1], 0);
    return add_bias(call, y);
}

/* With ceil_mode the last window may overhang, unless it would start in the padding. */
static void overhang(struct window_attributes *window, const struct node *x)
{
    const struct type *input = &x->type;
    for (int axis = 2; axis < input->rank; axis++) {
        int64_t end = window->before[axis] + input->dims[axis], reach = reach_of(window, axis);
        int64_t room = end + window->after[axis] - reach, stride = window->stride[axis];
        assert(stride > 0);
        if (axis_varies(x, axis)) /* which gives the same windows at every size */
            window->after[axis] = MIN(window->after[axis] + stride, reach) - 1;
        if (axis_varies(x, axis) || room <= -stride)
            continue;
        int64_t last = round_up(room, stride);
        last -= last >= end ? stride : 0;
        if (last + reach - end > window->after[axis] || last + stride <= room)
            window->after[axis] = MAX(last + reach - end, 0);
    }
}

/* `written` gets the padding as the node has it, without the overhang. */
static struct node *pool(struct call *call, enum op op, struct node *x, struct window_attributes *written)
{
    struct geometry geometry;
    if (!check_rank(call, 0, 3, MAX_RANK) || !read_geometry(call, NULL, &geometry))
        return NULL;
    bool is_plain_maximum = op == OP_WINDOW_MAX && call->n_outputs < 2 && x && dtype_is_float(x->type.dtype);
    x = pad_to_same(call->graph, &geometry, x, is_plain_maximum ? -INFINITY : NAN);
    if (written)
        *written = geometry.window;
    if (call_integer(call, "ceil_mode", 0) && geometry.auto_pad == EXPLICIT)
        overhang(&geometry.window, call->x);
    return graph_add(call->graph, op, &x, 1, &(union attributes){geometry.window}, NULL);
}

/* Where along the axis each window has its maximum, from the number of that tap among all of the window's. */
static struct node *coordinate_of(struct graph *graph, struct node *taps, const struct node *maxima, int axis)
{
    const struct window_attributes *window = &maxima->attributes.window;
    for (int inner = axis + 1; inner < maxima->type.rank; inner++)
        taps = build_with_scalar(graph, OP_DIV, taps, (double)window->size[inner]);
    taps = build_with_scalar(graph, OP_REM, taps, (double)window->size[axis]);
    struct node *starts = build_with_scalar(graph, OP_MUL, build_positions_in(graph, maxima, axis),
                                            (double)window->stride[axis]);
    return build_binary(graph, OP_ADD, build_with_scalar(graph, OP_SUB, starts, (double)window->before[axis]),
                        build_with_scalar(graph, OP_MUL, taps, (double)window->dilation[axis]));
}

/* The second output counts through the whole input. In column-major order its spatial axes are reversed. */
static struct node *max_pool(struct call *call)
{
    struct graph *graph = call->graph;
    bool column_major = call_integer(call, "storage_order", 0);
    struct node *maxima = pool(call, OP_WINDOW_MAX, call->x, NULL);
    if (!maxima || call->n_outputs < 2)
        return maxima;
    struct node *taps = build_cast(
        graph, graph_add(graph, OP_WINDOW_ARGMAX, &call->x, 1, &maxima->attributes, NULL), DTYPE_I64);
    struct node *places = build_integer(graph, DTYPE_I64, 0);
    for (int i = 0, rank = call->x->type.rank; i < rank; i++) {
        int axis = column_major && i >= 2 ? rank + 1 - i : i;
        places = build_binary(graph, OP_ADD,
                              build_binary(graph, OP_MUL, places, build_count(graph, call->x, axis)),
                              coordinate_of(graph, taps, maxima, axis));
    }
    call_output(call, 1, places);
    return maxima;
}

/* How many taps of each window along the axis count, as a sum over ones. */
static struct node *counted_taps(struct call *call, const struct node *sums, int axis, int64_t before,
                                 int64_t after)
{
    const struct window_attributes *window = &sums->attributes.window;
    struct graph *graph = call->graph;
    const struct extent *size =
        extent_with(graph, FORMULA_ADD, extent_of(graph, call->x, axis), (double)(before + after));
    const struct extent *count = extent_of(graph, sums, axis),
                        *end = extent_with(graph, FORMULA_MULTIPLY, count, (double)window->stride[axis]);
    end = extent_with(graph, FORMULA_ADD, end, (double)(reach_of(window, axis) - window->stride[axis]));
    if (before == window->before[axis] && extent_always(graph, end, IS_AT_MOST, size))
        return build_scalar(call->graph, DTYPE_F32, (double)window->size[axis]);
    union attributes line = {{{window->size[axis]},
                              {window->stride[axis]},
                              {window->dilation[axis]},
                              {window->before[axis] - before},
                              {MAX(window->after[axis] - after, 0)}}};
    struct node *ones =
        build_sized_broadcast(graph, build_scalar(graph, DTYPE_F32, 1), &(struct sizes){1, {size}});
    struct node *counts = graph_add(call->graph, OP_WINDOW_SUM, &ones, 1, &line, NULL);
    counts = build_sized_slice(graph, counts, 0, extent_number(graph, 0), count, 1);
    return compose_along(call->graph, counts, axis, sums->type.rank);
}

static struct node *average_pool(struct call *call)
{
    struct graph *graph = call->graph;
    struct window_attributes written = {0};
    struct node *sums = pool(call, OP_WINDOW_SUM, call->x, &written),
                *count = build_scalar(graph, DTYPE_F32, 1);
    if (!call_integer(call, "count_include_pad", 0))
        memset(&written, 0, sizeof written);
    for (int axis = 2; sums && axis < sums->type.rank; axis++)
        count = build_binary(graph, OP_MUL, count,
                             counted_taps(call, sums, axis, written.before[axis], written.after[axis]));
    return build_cast(graph, build_binary(graph, OP_DIV, sums, compose_folded(call, count)),
                      call->x->type.dtype);
}

static struct node *global_pool(struct call *call, enum op op, struct node *x)
{
    if (!check_rank(call, 0, 2, MAX_RANK))
        return NULL;
    int64_t axes = axes_from(2, call->x->type.rank);
    return op == OP_MEAN ? build_mean(call->graph, x, axes) : build_reduce(call->graph, op, x, axes);
}

static struct node *global(struct call *call)
{
    const struct type *type = &call->x->type;
    if (call->variant != OP_REDUCE_MAX || !call->importer->options->train || type->rank < 3 ||
        !type_count(type))
        return global_pool(call, call->variant, call->x);
    /* Of equal maxima a window sends the gradient to the first, as PyTorch's pools do, and a reduction to
     * all. */
    struct graph *graph = call->graph;
    struct node *x = call->x;
    union attributes attributes = {0};
    for (int axis = 0; axis < type->rank; axis++) {
        if (axis >= 2 && axis_varies(call->x, axis)) {
            const struct extent *missing = extent_subtract(
                graph, extent_number(graph, (double)type->dims[axis]), extent_of(graph, call->x, axis));
            x = build_sized_pad(graph, x, axis, extent_number(graph, 0), missing, -INFINITY);
        }
        attributes.window.size[axis] = axis < 2 ? 1 : type->dims[axis];
        attributes.window.stride[axis] = attributes.window.size[axis];
        attributes.window.dilation[axis] = 1;
    }
    return graph_add(graph, OP_WINDOW_MAX, &x, 1, &attributes, NULL);
}

static struct node *norm_pool(struct call *call)
{
    struct graph *graph = call->graph;
    double order = (double)call_integer(call, "p", 2);
    struct node *powers = build_with_scalar(graph, OP_POW, build_unary(graph, OP_ABS, call->x), order);
    struct node *sums = call->variant == OP_WINDOW_SUM ? pool(call, OP_WINDOW_SUM, powers, NULL)
                                                       : global_pool(call, OP_REDUCE_SUM, powers);
    return compose_root(call, sums, order);
}

const struct onnx_operator onnx_windows[] = {
    {"AveragePool", 7, 1, 1, average_pool},
    {"Conv", 1, 2, 3, convolve, .weights = INPUT(1) | INPUT(2)},
    {"ConvTranspose", 1, 2, 3, convolve_transposed, .weights = INPUT(1) | INPUT(2)},
    {"GlobalAveragePool", 1, 1, 1, global, OP_MEAN},
    {"GlobalLpPool", 2, 1, 1, norm_pool, OP_REDUCE_SUM},
    {"GlobalMaxPool", 1, 1, 1, global, OP_REDUCE_MAX},
    {"LpPool", 2, 1, 1, norm_pool, OP_WINDOW_SUM},
    {"MaxPool", 1, 1, 1, max_pool},
    {0},
};
