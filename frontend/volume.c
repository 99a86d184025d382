/* The depth joins the batch, and the taps along it become further channels, so a convolution stays one
 * contraction. With channels innermost, only that gathering of planes moves any data, and a filter that is
 * flat in depth, or in both other axes, needs none. */
#include "frontend/volume.h"

#include "ir/build.h"

#include <inttypes.h>

/* With more taps, planar depthwise convolutions would be too many launches. */
enum { MOST_SUMMED_TAPS = 16 };

static union attributes planar(const struct volume_conv *conv, int first, int second)
{
    union attributes attributes = {0};
    for (int i = 0; i < 2; i++) {
        int axis = i ? second : first;
        attributes.conv.stride[i] = conv->stride[axis];
        attributes.conv.dilation[i] = conv->dilation[axis];
        attributes.conv.before[i] = conv->before[axis];
        attributes.conv.after[i] = conv->after[axis];
    }
    attributes.conv.groups = conv->groups;
    return attributes;
}

/* [N, C, D, H, W] -> [N · D, C, H, W] */
static struct node *as_planes(struct graph *graph, struct node *x)
{
    if (!x)
        return NULL;
    const int64_t *dims = x->type.dims;
    return build_reshape(graph, build_swap_axes(graph, x, 1, 2), 4,
                         (int64_t[]){dims[0] * dims[2], dims[1], dims[3], dims[4]});
}

static struct node *as_volume(struct graph *graph, struct node *planes, int64_t batch, int64_t depth)
{
    if (!planes)
        return NULL;
    const int64_t *dims = planes->type.dims;
    return build_swap_axes(
        graph, build_reshape(graph, planes, 5, (int64_t[]){batch, depth, dims[1], dims[2], dims[3]}), 1, 2);
}

/* [K, C, T, R, S] -> [K, T · C, R, S] */
static struct node *taps_as_channels(struct graph *graph, struct node *filters)
{
    const int64_t *dims = filters->type.dims;
    return build_reshape(graph, build_swap_axes(graph, filters, 1, 2), 4,
                         (int64_t[]){dims[0], dims[2] * dims[1], dims[3], dims[4]});
}

static struct node *planar_conv(struct graph *graph, struct node *x, struct node *filters,
                                union attributes attributes)
{
    return graph_add(graph, OP_CONV, (struct node *[]){x, filters}, 2, &attributes, NULL);
}

static bool is_only_along_depth(const struct node *filters, const struct volume_conv *conv)
{
    for (int axis = 1; axis < 3; axis++)
        if (filters->type.dims[2 + axis] != 1 || conv->stride[axis] != 1 || conv->before[axis] ||
            conv->after[axis])
            return false;
    return filters->type.dims[2] > 1 || conv->stride[0] > 1;
}

/* Each plane is one row of an image as high as the volume is deep. */
static struct node *convolve_depth(struct graph *graph, struct node *x, struct node *filters,
                                   const struct volume_conv *conv)
{
    const int64_t *dims = x->type.dims;
    struct node *rows = build_reshape(graph, x, 4, (int64_t[]){dims[0], dims[1], dims[2], dims[3] * dims[4]});
    struct node *y =
        planar_conv(graph, rows, build_reshape(graph, filters, 4, filters->type.dims), planar(conv, 0, 1));
    return y ? build_reshape(graph, y, 5,
                             (int64_t[]){dims[0], y->type.dims[1], y->type.dims[2], dims[3], dims[4]})
             : NULL;
}

/* `padded` has the padding along the depth. */
static struct node *planes_at_tap(struct graph *graph, struct node *padded, const struct volume_conv *conv,
                                  int64_t tap, int64_t depth)
{
    return as_planes(graph, build_slice(graph, padded, 2, tap * conv->dilation[0], depth, conv->stride[0]));
}

static struct node *sum_over_taps(struct graph *graph, struct node *padded, struct node *filters,
                                  const struct volume_conv *conv, int64_t depth)
{
    struct node *sum = NULL;
    for (int64_t tap = 0; tap < filters->type.dims[2] && !graph->error[0]; tap++) {
        struct node *plane = build_slice(graph, filters, 2, tap, 1, 1);
        struct node *part = planar_conv(graph, planes_at_tap(graph, padded, conv, tap, depth),
                                        plane ? taps_as_channels(graph, plane) : NULL, planar(conv, 1, 2));
        sum = tap ? build_binary(graph, OP_ADD, sum, part) : part;
    }
    return sum;
}

/* Within each group, a tap's channels stay together, so that they are copied as whole vectors. */
static struct node *gather_planes(struct graph *graph, struct node *padded, int64_t taps,
                                  const struct volume_conv *conv, int64_t depth)
{
    const int64_t *dims = padded->type.dims;
    int64_t grouped[] = {dims[0] * depth, conv->groups, dims[1] / conv->groups, dims[3], dims[4]};
    struct node **parts = arena_allocate(&graph->arena, (size_t)taps, sizeof(struct node *));
    for (int64_t tap = 0; tap < taps; tap++)
        parts[tap] = build_reshape(graph, planes_at_tap(graph, padded, conv, tap, depth), 5, grouped);
    return build_reshape(graph, build_concat(graph, parts, (int)taps, 2), 4,
                         (int64_t[]){dims[0] * depth, taps * dims[1], dims[3], dims[4]});
}

static bool check_volumes(struct graph *graph, const struct node *x, const struct node *filters,
                          const struct volume_conv *conv, bool transposed)
{
    enum { MOST_TAPS = 4096 };
    const int64_t *w = filters->type.dims;
    if (conv->groups < 1 || conv->groups > MAX_ELEMENTS || w[0] % conv->groups)
        return graph_fail(graph, "%" PRId64 " groups do not divide the weight %s", conv->groups,
                          type_name(&filters->type).text);
    int64_t channels = transposed ? w[0] : w[1] * conv->groups;
    if (x->type.dims[1] != channels)
        return graph_fail(graph, "the input %s has %" PRId64 " channels, but the weight %s takes %" PRId64,
                          type_name(&x->type).text, x->type.dims[1], type_name(&filters->type).text,
                          channels);
    return (w[2] >= 1 && w[2] <= MOST_TAPS) || graph_fail(graph, "the weight %s must be from 1 to %d deep",
                                                          type_name(&filters->type).text, MOST_TAPS);
}

struct node *convolve_volume(struct graph *graph, struct node *x, struct node *filters,
                             const struct volume_conv *conv)
{
    if (!x || !filters || !check_volumes(graph, x, filters, conv, false))
        return NULL;
    int64_t taps = filters->type.dims[2], reach = (taps - 1) * conv->dilation[0] + 1;
    int64_t room = conv->before[0] + x->type.dims[2] + conv->after[0] - reach;
    if (room < 0)
        return graph_fail(graph, "the window is deeper than the padded input %s", type_name(&x->type).text);
    if (is_only_along_depth(filters, conv))
        return convolve_depth(graph, x, filters, conv);
    struct node *padded = build_pad(graph, x, 2, conv->before[0], conv->after[0], 0);
    if (!padded)
        return NULL;
    int64_t depth = room / conv->stride[0] + 1;
    bool is_depthwise = conv->groups > 1 && filters->type.dims[1] == 1 && taps <= MOST_SUMMED_TAPS;
    bool is_huge = type_count(&padded->type) / padded->type.dims[2] * depth > MAX_ELEMENTS / taps;
    struct node *planes = taps == 1 || is_depthwise || is_huge
                              ? sum_over_taps(graph, padded, filters, conv, depth)
                              : planar_conv(graph, gather_planes(graph, padded, taps, conv, depth),
                                            taps_as_channels(graph, filters), planar(conv, 1, 2));
    return as_volume(graph, planes, x->type.dims[0], depth);
}

/* Puts plane i of the volume at i · stride + first, in one of this depth that is zero elsewhere. */
static struct node *place_planes(struct graph *graph, struct node *volume, int64_t stride, int64_t first,
                                 int64_t depth)
{
    if (!volume)
        return NULL;
    const int64_t *dims = volume->type.dims;
    int64_t spread = dims[2] * stride, before = MAX(first, 0), skipped = MAX(-first, 0);
    struct node *apart =
        build_reshape(graph, volume, 6, (int64_t[]){dims[0], dims[1], dims[2], 1, dims[3], dims[4]});
    apart = build_reshape(graph, build_pad(graph, apart, 3, 0, stride - 1, 0), 5,
                          (int64_t[]){dims[0], dims[1], spread, dims[3], dims[4]});
    apart = build_pad(graph, apart, 2, before, MAX(skipped + depth - before - spread, 0), 0);
    return build_slice(graph, apart, 2, skipped, depth, 1);
}

struct node *spread_volume(struct graph *graph, struct node *x, struct node *filters,
                           const struct volume_conv *conv, const int64_t *sizes)
{
    if (!x || !filters || !check_volumes(graph, x, filters, conv, true))
        return NULL;
    if (sizes[0] < 1 || sizes[0] > MAX_ELEMENTS)
        return graph_fail(graph, "the result cannot be %" PRId64 " deep", sizes[0]);
    int64_t batch = x->type.dims[0], depth = x->type.dims[2], images = batch * depth;
    int64_t width = filters->type.dims[1], taps = filters->type.dims[2];
    union attributes attributes = planar(conv, 1, 2);
    struct type shape = {dtype_promote(x->type.dtype, filters->type.dtype),
                         4,
                         {images, conv->groups * taps * width, sizes[1], sizes[2]}};
    struct node *operands[] = {as_planes(graph, x), taps_as_channels(graph, filters)}, *sum = NULL;
    struct node *all = build_reshape(graph, graph_add(graph, OP_CONV_DATA, operands, 2, &attributes, &shape),
                                     6, (int64_t[]){images, conv->groups, taps, width, sizes[1], sizes[2]});
    for (int64_t tap = 0; tap < taps && !graph->error[0]; tap++) {
        struct node *planes = build_reshape(graph, build_slice(graph, all, 2, tap, 1, 1), 4,
                                            (int64_t[]){images, conv->groups * width, sizes[1], sizes[2]});
        struct node *part = place_planes(graph, as_volume(graph, planes, batch, depth), conv->stride[0],
                                         tap * conv->dilation[0] - conv->before[0], sizes[0]);
        sum = tap ? build_binary(graph, OP_ADD, sum, part) : part;
    }
    return graph->error[0] ? NULL : sum;
}
