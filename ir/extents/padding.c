#include "ir/extents/padding.h"

#include "ir/extents/table.h"

#include <math.h>

struct padded_axis plain_axis(const struct extent *extent, bool is_loose)
{
    return extent && extent_varies(extent) ? (struct padded_axis){{extent}, 1, is_loose || extent->least == 0}
                                           : (struct padded_axis){0};
}

struct factor factor_of(struct graph *graph, const struct extent *extent)
{
    return (struct factor){extent_capacity(extent),
                           extent_varies(extent) ? build_extent(graph, extent, DTYPE_I32) : NULL};
}

const struct extent *axis_extent(struct graph *graph, const struct padded *x, int axis)
{
    const struct padded_axis *layout = &x->axes[axis];
    const struct extent *extent =
        extent_number(graph, layout->n_parts || !x->node ? 1 : (double)x->node->type.dims[axis]);
    for (int i = 0; i < layout->n_parts; i++)
        extent = extent_apply(graph, FORMULA_MULTIPLY, extent, layout->parts[i]);
    return extent;
}

int64_t varying_axes(const struct padded *x)
{
    int64_t axes = 0;
    for (int axis = 0; axis < MAX_RANK; axis++)
        axes |= (x->axes[axis].n_parts > 0) << axis;
    return axes;
}

struct node *axis_mask(struct graph *graph, const struct padded_axis *layout, int axis, int rank)
{
    int64_t capacity = 1;
    for (int i = 0; i < layout->n_parts; i++)
        capacity *= extent_capacity(layout->parts[i]);
    struct node *places = every_place(graph, capacity, axis, rank), *mask = NULL;
    for (int i = layout->n_parts; i-- > 0;) {
        struct factor part = factor_of(graph, layout->parts[i]);
        if (part.size) {
            struct node *own = i ? build_with_scalar(graph, OP_REM, places, (double)part.capacity) : places;
            struct node *is_live = build_binary(graph, OP_LESS, own, part.size);
            mask = mask ? build_binary(graph, OP_AND, mask, is_live) : is_live;
        }
        places = i ? build_with_scalar(graph, OP_DIV, places, (double)part.capacity) : NULL;
    }
    if (mask && layout->n_parts == 1 && graph->mode == GRAPH_INFERENCE) {
        mask->padding = PADDING_MASK;
        mask->sizes.words[0] = 1 + extent_word(graph, layout->parts[0]);
    }
    return mask;
}

static struct node *filler_of(struct graph *graph, enum dtype dtype, double value)
{
    if (dtype_is_float(dtype) || !isinf(value))
        return build_scalar(graph, dtype, value);
    if (dtype == DTYPE_BOOL || dtype == DTYPE_U8)
        return build_integer(graph, dtype, value > 0 ? UINT8_MAX : 0);
    int64_t most = INT64_MAX >> (64 - 8 * dtype_size(dtype));
    return build_integer(graph, dtype, value > 0 ? most : -most - 1);
}

void fill_axes(struct graph *graph, struct padded *x, int64_t axes, double filler)
{
    struct node *mask = NULL;
    for (int axis = 0; x->node && axis < x->node->type.rank; axis++) {
        struct padded_axis *layout = &x->axes[axis];
        if (!(axes >> axis & 1) || !layout->n_parts || (layout->is_zero && filler == 0))
            continue;
        struct node *own = axis_mask(graph, layout, axis, x->node->type.rank);
        mask = mask ? build_binary(graph, OP_AND, mask, own) : own;
        layout->is_loose = true;
        layout->is_zero = filler == 0;
    }
    for (int axis = 0; mask && filler != 0 && axis < MAX_RANK; axis++)
        x->axes[axis].is_zero = false;
    if (mask)
        x->node = build_where(graph, mask, x->node, filler_of(graph, x->node->type.dtype, filler));
    if (mask && x->node)
        x->node->padding = PADDING_NEEDED;
}

/* Lookups along an axis that may be empty would find nothing to repeat. */
static void look_up_live(struct graph *graph, struct padded *x, int axis)
{
    const struct extent *extent = axis_extent(graph, x, axis);
    struct factor parts[MAX_RANK];
    for (int i = 0; i < x->axes[axis].n_parts; i++)
        parts[i] = factor_of(graph, x->axes[axis].parts[i]);
    struct node *numbers = live_places(graph, factor_of(graph, extent), 0, 1);
    x->node =
        look_up_within(graph, x->node, padded_places(graph, numbers, parts, x->axes[axis].n_parts), axis);
    x->axes[axis] = plain_axis(extent, false);
}

void repeat_last(struct graph *graph, struct padded *x, int64_t axes)
{
    for (int axis = 0; axis < MAX_RANK; axis++) {
        const struct padded_axis *layout = &x->axes[axis];
        if (axes >> axis & 1 && layout->is_loose && layout->n_parts == 1 && layout->parts[0]->least > 0)
            look_up_live(graph, x, axis);
    }
}

void tame(struct graph *graph, struct padded *x, double filler)
{
    if (!x->is_data)
        repeat_last(graph, x, -1);
    int64_t loose = 0;
    for (int axis = 0; axis < MAX_RANK; axis++)
        loose |= x->axes[axis].is_loose << axis;
    fill_axes(graph, x, loose, filler);
}

void compact(struct graph *graph, struct padded *x, int axis)
{
    struct padded_axis *layout = &x->axes[axis];
    if (layout->n_parts < 2 || !x->node)
        return;
    const struct extent *extent = axis_extent(graph, x, axis);
    bool has_gaps = extent_capacity(extent) != x->node->type.dims[axis], is_zero = layout->is_zero;
    for (int i = 1; i < layout->n_parts; i++)
        has_gaps |= extent_varies(layout->parts[i]);
    if (has_gaps) {
        look_up_live(graph, x, axis);
    } else {
        *layout = plain_axis(extent, true);
        layout->is_zero = is_zero;
    }
}

void match_parts(struct graph *graph, struct padded *a, int a_axis, struct padded *b, int b_axis)
{
    const struct padded_axis *one = &a->axes[a_axis], *other = &b->axes[b_axis];
    bool same = one->n_parts == other->n_parts;
    for (int i = 0; same && i < one->n_parts; i++)
        same = extent_always(graph, one->parts[i], IS_EQUAL, other->parts[i]);
    if (!same && one->n_parts && other->n_parts) {
        compact(graph, a, a_axis);
        compact(graph, b, b_axis);
    }
}
