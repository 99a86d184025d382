/* Resize, one axis at a time: each tap of the filter is a gather by known indices, times known weights. */
#include "frontend/onnx/operators/compose.h"
#include "frontend/onnx/ranges.h"
#include "ir/counts.h"

#include <inttypes.h>
#include <math.h>

enum { MOST_TAPS = 1024, LARGEST_TABLE = 1 << 24 };
enum filter { NEAREST, LINEAR, CUBIC };
enum rounding { PREFER_FLOOR, PREFER_CEIL, FLOOR, CEIL };
enum mapping { HALF_PIXEL, SYMMETRIC, PYTORCH_HALF_PIXEL, ALIGN_CORNERS, ASYMMETRIC, TF_HALF_PIXEL, CROP };
enum policy { STRETCH, NOT_LARGER, NOT_SMALLER };

struct method {
    enum filter filter;
    enum rounding rounding;
    enum mapping mapping;
    double cubic_slope, outside_value;
    bool antialias, exclude_outside;
    bool is_sized; /* the node gives sizes, and no scales */
};

struct stretch {
    int axis;
    int64_t from, to;
    double scale, start, end; /* the last two are the region of interest */
};

static double source_coordinate(enum mapping mapping, const struct stretch *line, int64_t place)
{
    double x = (double)place, from = (double)line->from, to = (double)line->to;
    double centered = (x + 0.5) / line->scale - 0.5;
    switch (mapping) {
    case SYMMETRIC: return centered + from / 2 * (1 - to / (line->scale * from));
    case PYTORCH_HALF_PIXEL: return to > 1 ? centered : 0;
    case ALIGN_CORNERS: return to > 1 ? x * (from - 1) / (to - 1) : 0;
    case ASYMMETRIC: return x / line->scale;
    case TF_HALF_PIXEL: return centered + 0.5;
    case CROP:
        return (from - 1) * line->start +
               (from - 1) * (line->end - line->start) * (to > 1 ? x / (to - 1) : 0.5);
    default: return centered;
    }
}

/* Rounded to FP32 first: a scale such as 4/3 is inexact, and must not push a whole coordinate off its pixel.
 */
static double nearest_pixel(enum rounding rounding, double exact)
{
    double x = exact < 1 << 22 ? (float)(exact + 1) - 1.0 : exact;
    switch (rounding) {
    case PREFER_FLOOR: return ceil(x - 0.5);
    case PREFER_CEIL: return floor(x + 0.5);
    case FLOOR: return floor(x);
    default: return ceil(x);
    }
}

static double filter_weight(const struct method *method, double distance)
{
    double x = fabs(distance), slope = method->cubic_slope;
    if (method->filter != CUBIC)
        return method->filter == NEAREST ? 1 : MAX(1 - x, 0);
    return x <= 1  ? ((slope + 2) * x - (slope + 3)) * x * x + 1
           : x < 2 ? (((x - 5) * x + 8) * x - 4) * slope
                   : 0;
}

struct taps {
    int64_t count;
    double narrowing; /* below 1 where antialiasing widens the filter */
    int64_t *indices; /* [count, to] */
    double *weights;
    bool *inside; /* [to] */
};

static void fill_place(const struct method *method, const struct stretch *line, int64_t place,
                       const struct taps *taps)
{
    double x = source_coordinate(method->mapping, line, place), last = (double)line->from - 1, total = 0;
    int64_t n_before = taps->count / 2;
    double first =
        method->filter == NEAREST ? nearest_pixel(method->rounding, x) : floor(x) + 1 - (double)n_before;
    taps->inside[place] = x >= 0 && x <= last;
    for (int64_t tap = 0; tap < taps->count; tap++) {
        double pixel = first + (double)tap;
        bool excluded = method->exclude_outside && (pixel < 0 || pixel > last);
        double weight = excluded ? 0 : filter_weight(method, (pixel - x) * taps->narrowing);
        taps->indices[tap * line->to + place] = (int64_t)fmin(fmax(pixel, 0), last);
        taps->weights[tap * line->to + place] = weight;
        total += weight;
    }
    for (int64_t tap = 0; tap < taps->count && total != 0; tap++)
        taps->weights[tap * line->to + place] /= total;
}

static struct node *per_place(struct graph *graph, const struct node *x, const struct stretch *line,
                              enum dtype dtype, const void *values)
{
    return compose_along(graph, compose_list(graph, &(struct type){dtype, 1, {line->to}}, values), line->axis,
                         x->type.rank);
}

static bool has_zero(const double *weights, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        if (weights[i] == 0)
            return true;
    return false;
}

/* Along a counted axis, the taps stop at the last entry that exists. */
static struct node *counted_indices(struct graph *graph, struct node *indices, struct node *count,
                                    double scale)
{
    struct node *size = build_with_scalar(graph, OP_MUL, build_cast(graph, count, DTYPE_F64), scale);
    indices = build_binary(graph, OP_MINIMUM, indices, build_with_scalar(graph, OP_SUB, count, 1));
    return build_counted(graph, indices, 0, build_cast(graph, size, DTYPE_F32));
}

/* A tap with a weight of 0 reads nothing, since its pixel may be NaN or infinite. */
static struct node *apply_taps(struct graph *graph, struct node *x, const struct stretch *line,
                               const struct taps *taps)
{
    struct node *sum = NULL;
    for (int64_t tap = 0; tap < taps->count; tap++) {
        struct node *indices =
            compose_list(graph, &(struct type){DTYPE_I64, 1, {line->to}}, taps->indices + tap * line->to);
        if (node_count(x, line->axis))
            indices = counted_indices(graph, indices, node_count(x, line->axis), line->scale);
        struct node *part = build_gather(graph, x, indices, line->axis);
        if (taps->count == 1)
            return part;
        struct node *weights = per_place(graph, x, line, DTYPE_F64, taps->weights + tap * line->to);
        if (has_zero(taps->weights + tap * line->to, line->to))
            part = build_where(graph, build_with_scalar(graph, OP_EQUAL, weights, 0),
                               build_scalar(graph, x->type.dtype, 0), part);
        part = build_binary(graph, OP_MUL, part, build_cast(graph, weights, x->type.dtype));
        sum = tap ? build_binary(graph, OP_ADD, sum, part) : part;
    }
    return sum;
}

/* Also narrows `inside`, the places that have a source. */
static struct node *resample(struct call *call, const struct method *method, struct node *x,
                             const struct stretch *line, struct node **inside)
{
    struct graph *graph = call->graph;
    if (!x || (line->from == line->to && line->scale == 1 && method->mapping < TF_HALF_PIXEL))
        return x;
    if (node_count(x, line->axis) && (method->is_sized || method->exclude_outside ||
                                      (method->mapping != HALF_PIXEL && method->mapping != ASYMMETRIC)))
        return graph_fail(graph,
                          "the size of axis %d depends on the data, so mpc resizes it only by a scale, with "
                          "half_pixel or asymmetric coordinates; give it a fixed size first",
                          line->axis);
    if (!line->to)
        return build_slice(graph, x, line->axis, 0, 0, 1);
    struct taps taps = {.narrowing = method->antialias ? MIN(line->scale, 1) : 1};
    double count =
        method->filter == NEAREST ? 1 : 2 * ceil((method->filter == CUBIC ? 2 : 1) / taps.narrowing);
    if (!line->from || count > MOST_TAPS || count * (double)line->to > LARGEST_TABLE)
        return graph_fail(graph, "resizing axis %d from %" PRId64 " to %" PRId64 " is not supported",
                          line->axis, line->from, line->to);
    taps.count = (int64_t)count;
    taps.indices = call_scratch(call, taps.count * line->to, sizeof *taps.indices);
    taps.weights = call_scratch(call, taps.count * line->to, sizeof *taps.weights);
    taps.inside = call_scratch(call, line->to, sizeof *taps.inside);
    for (int64_t place = 0; place < line->to; place++)
        fill_place(method, line, place, &taps);
    *inside = build_binary(graph, OP_AND, *inside, per_place(graph, x, line, DTYPE_BOOL, taps.inside));
    return apply_taps(graph, x, line, &taps);
}

/* False for an input that is absent or empty. */
static bool read_list(struct call *call, int index, int64_t length, struct tensor *values)
{
    if (!input_values(call, index, values) || !type_count(&values->type))
        return false;
    return type_count(&values->type) == length ||
           graph_fail(call->graph, "'%s' must hold %" PRId64 " values", call->source->inputs[index], length);
}

static void set_size(struct call *call, struct stretch *line, double scale, double size)
{
    if (size >= 0 && size <= MAX_ELEMENTS && (scale > 0 || size == 0))
        line->to = (int64_t)size;
    else
        graph_fail(call->graph, "axis %d cannot be resized to %g", line->axis, size);
    line->scale = scale;
}

static void keep_aspect(struct call *call, enum policy policy, struct stretch *lines, int count)
{
    double scale = lines[0].scale;
    for (int i = 1; i < count; i++)
        scale = policy == NOT_LARGER ? MIN(scale, lines[i].scale) : MAX(scale, lines[i].scale);
    for (int i = 0; i < count; i++)
        set_size(call, &lines[i], scale, floor(scale * (double)lines[i].from + 0.5));
}

static int read_stretches(struct call *call, enum mapping mapping, struct stretch *lines)
{
    const struct type *type = &call->x->type;
    struct integers axes = call_integers(call, "axes");
    enum policy policy = CHOICE(call, "keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller");
    checked_axes(call, axes, type->rank);
    int count = call_failed(call) ? 0 : axes.count ? (int)axes.count : type->rank;
    struct tensor region, scales, sizes;
    bool cropped = mapping == CROP && read_list(call, 1, 2 * count, &region);
    bool scaled = read_list(call, 2, count, &scales), sized = read_list(call, 3, count, &sizes);
    if (scaled == sized)
        graph_fail(call->graph, "it needs either scales or sizes");
    for (int i = 0; i < count && !call_failed(call); i++) {
        int axis = axes.count ? checked_axis(call, axes.at[i], type->rank) : i;
        lines[i] =
            (struct stretch){axis, type->dims[axis], .start = cropped ? tensor_float_at(&region, i) : 0,
                             .end = cropped ? tensor_float_at(&region, count + i) : 1};
        double given = tensor_float_at(scaled ? &scales : &sizes, i), from = (double)type->dims[axis];
        set_size(call, &lines[i],
                 scaled ? given
                 : from ? given / from
                        : 1,
                 scaled ? (float)(given * from) : given);
    }
    if (sized && policy != STRETCH && !call_failed(call))
        keep_aspect(call, policy, lines, count);
    return call_failed(call) ? 0 : count;
}

/* An axis that varies, or whose new size does. Kernels find its taps. */
struct varying_stretch {
    int axis;
    const struct extent *from, *to, *scale;
};

/* As source_coordinate, in f64. NULL without a failure for a mapping that it lacks. */
static struct node *varying_coordinates(struct graph *graph, enum mapping mapping,
                                        const struct varying_stretch *line)
{
    struct node *places = build_cast(graph, build_positions(graph, line->to, 0, 1), DTYPE_F64);
    struct node *scale = build_extent(graph, line->scale, DTYPE_F64);
    const struct extent *gaps = extent_with(graph, FORMULA_ADD, line->to, -1);
    struct node *centered = build_with_scalar(
        graph, OP_SUB, build_binary(graph, OP_DIV, build_with_scalar(graph, OP_ADD, places, 0.5), scale),
        0.5);
    switch (mapping) {
    case HALF_PIXEL: return centered;
    case PYTORCH_HALF_PIXEL:
        return build_binary(graph, OP_MUL, centered,
                            build_extent(graph, extent_with(graph, FORMULA_MINIMUM, gaps, 1), DTYPE_F64));
    case ALIGN_CORNERS:
        places =
            build_binary(graph, OP_MUL, places,
                         build_extent(graph, extent_with(graph, FORMULA_ADD, line->from, -1), DTYPE_F64));
        return build_binary(graph, OP_DIV, places,
                            build_extent(graph, extent_with(graph, FORMULA_MAXIMUM, gaps, 1), DTYPE_F64));
    case ASYMMETRIC: return build_binary(graph, OP_DIV, places, scale);
    default: return NULL;
    }
}

static struct node *pixels_at(struct graph *graph, struct node *x, const struct varying_stretch *line,
                              enum op rounding, struct node *coordinates)
{
    struct node *places =
        build_unary(graph, OP_RELU, build_cast(graph, build_unary(graph, rounding, coordinates), DTYPE_I64));
    places = build_binary(graph, OP_MINIMUM, places,
                          build_extent(graph, extent_with(graph, FORMULA_ADD, line->from, -1), DTYPE_I64));
    return build_gather(graph, x, places, line->axis);
}

static struct node *resample_range(struct graph *graph, const struct method *method, struct node *x,
                                   const struct varying_stretch *line)
{
    if (!x || line->scale == extent_number(graph, 1))
        return x;
    struct node *at = varying_coordinates(graph, method->mapping, line);
    if (!at || method->filter == CUBIC || method->antialias)
        return graph_fail(
            graph,
            "a range of sizes takes only plain nearest and linear resizing; list the sizes in its place");
    if (method->filter == NEAREST) { /* as nearest_pixel */
        static const double shifts[] = {
            [PREFER_FLOOR] = -1.5, [PREFER_CEIL] = -0.5, [FLOOR] = -1, [CEIL] = -1};
        at = build_cast(graph, build_cast(graph, build_with_scalar(graph, OP_ADD, at, 1), DTYPE_F32),
                        DTYPE_F64);
        return pixels_at(graph, x, line,
                         method->rounding == PREFER_FLOOR || method->rounding == CEIL ? OP_CEIL : OP_FLOOR,
                         build_with_scalar(graph, OP_ADD, at, shifts[method->rounding]));
    }
    struct node *share = build_binary(graph, OP_SUB, at, build_unary(graph, OP_FLOOR, at));
    /* On a pixel both taps are that pixel, and a weight of 0 would make NaN of an infinite one. */
    share = build_where(graph, build_with_scalar(graph, OP_EQUAL, share, 0),
                        build_scalar(graph, DTYPE_F64, 0.5), share);
    share = compose_along(graph, build_cast(graph, share, x->type.dtype), line->axis, x->type.rank);
    struct node *low = pixels_at(graph, x, line, OP_FLOOR, at),
                *high = pixels_at(graph, x, line, OP_CEIL, at);
    struct node *rest = build_binary(graph, OP_SUB, build_scalar(graph, x->type.dtype, 1), share);
    return build_binary(graph, OP_ADD, build_binary(graph, OP_MUL, low, rest),
                        build_binary(graph, OP_MUL, high, share));
}

static struct node *resize_range(struct call *call, const struct method *method)
{
    struct graph *graph = call->graph;
    struct integers axes = call_integers(call, "axes");
    struct extent_list scales = input_extents(call, 2), sizes = input_extents(call, 3);
    struct node *x = call->x, *inside = build_integer(graph, DTYPE_BOOL, 1);
    int64_t count = axes.count ? axes.count : x->type.rank;
    CHOICE(call, "keep_aspect_ratio_policy", "stretch");
    checked_axes(call, axes, x->type.rank);
    if ((scales.count && sizes.count) || scales.count + sizes.count != count || method->mapping == CROP)
        return graph_fail(graph,
                          "it needs either scales or sizes, for each axis, and cannot crop a range of sizes");
    for (int i = 0; x && i < count && !call_failed(call); i++) {
        struct varying_stretch line = {checked_axis(call, axes.count ? axes.at[i] : i, x->type.rank)};
        line.from = extent_of(graph, x, line.axis);
        line.scale =
            scales.count ? scales.at[i] : extent_apply(graph, FORMULA_DIVIDE, sizes.at[i], line.from);
        line.to = extent_apply(graph, FORMULA_TO_F32,
                               extent_apply(graph, FORMULA_MULTIPLY, line.scale, line.from), NULL);
        line.to = scales.count ? extent_apply(graph, FORMULA_FLOOR, line.to, NULL) : sizes.at[i];
        struct stretch fixed = {line.axis, x->type.dims[line.axis], .end = 1};
        if (extent_varies(line.from) || extent_varies(line.scale)) {
            x = resample_range(graph, method, x, &line);
        } else {
            set_size(call, &fixed, line.scale->number, line.to->number);
            x = call_failed(call) ? NULL : resample(call, method, x, &fixed, &inside);
        }
    }
    return x;
}

static struct node *resize(struct call *call)
{
    struct graph *graph = call->graph;
    struct method method = {
        .filter = CHOICE(call, "mode", "nearest", "linear", "cubic"),
        .rounding = CHOICE(call, "nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        .mapping = CHOICE(call, "coordinate_transformation_mode", "half_pixel", "half_pixel_symmetric",
                          "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn",
                          "tf_crop_and_resize"),
        .cubic_slope = call_real(call, "cubic_coeff_a", -0.75),
        .outside_value = call_real(call, "extrapolation_value", 0),
        .antialias = call_integer(call, "antialias", 0),
        .exclude_outside = call_integer(call, "exclude_outside", 0),
        .is_sized = call_input(call, 3) && type_count(&call_input(call, 3)->type)};
    if (method.filter != NEAREST && !dtype_is_float(call->x->type.dtype))
        return graph_fail(graph, "interpolating integers is not supported");
    if (call->x->extents || input_varies(call, 2) || input_varies(call, 3))
        return resize_range(call, &method);
    struct stretch lines[MAX_RANK] = {0};
    int count = read_stretches(call, method.mapping, lines);
    struct node *x = call->x, *inside = build_integer(graph, DTYPE_BOOL, 1);
    for (int i = 0; i < count; i++)
        x = resample(call, &method, x, &lines[i], &inside);
    if (method.mapping != CROP)
        return x;
    return build_where(graph, inside, x, build_scalar(graph, call->x->type.dtype, method.outside_value));
}

const struct onnx_operator onnx_resampling[] = {
    {"Resize", 11, 1, 4, resize, .known = INPUT(1) | INPUT(2) | INPUT(3), .sized = INPUT(2) | INPUT(3)},
    {0},
};
