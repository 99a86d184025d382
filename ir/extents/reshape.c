/* A reshape of a padded tensor. It is a view where the result's axes can be made of the operand's parts, as
 * when [batch, seq] is joined and later split again, and a lookup otherwise. */
#include "ir/extents/padding.h"

struct part {
    const struct extent *extent;
    bool is_loose, is_zero;
};

struct parts {
    struct part items[MAX_RANK * MAX_RANK];
    int count, next;
};

static struct parts list_parts(struct graph *graph, const struct padded *x)
{
    struct parts parts = {0};
    for (int axis = 0; axis < x->node->type.rank; axis++) {
        const struct padded_axis *layout = &x->axes[axis];
        for (int i = 0; i < layout->n_parts; i++)
            parts.items[parts.count++] = (struct part){layout->parts[i], layout->is_loose, layout->is_zero};
        if (!layout->n_parts && x->node->type.dims[axis] != 1)
            parts.items[parts.count++] = (struct part){axis_extent(graph, x, axis)};
    }
    return parts;
}

/* The next part, or its outer piece if it has more than this capacity. NULL as its extent if that fails. */
static struct part take_part(struct graph *graph, struct parts *parts, int64_t room)
{
    struct part *next = &parts->items[parts->next], outer = *next;
    int64_t capacity = parts->next < parts->count ? extent_capacity(next->extent) : 0;
    if (!capacity || (room % capacity && capacity % room))
        return (struct part){0};
    if (capacity <= room)
        return parts->items[parts->next++];
    const struct extent *whole = next->extent, *inner = extent_number(graph, (double)capacity / (double)room);
    outer.extent = extent_floor_divide(graph, whole, inner);
    outer.is_loose = true;
    next->extent = inner;
    return extent_capacity(outer.extent) == room &&
                   extent_always(graph, extent_apply(graph, FORMULA_MULTIPLY, outer.extent, inner), IS_EQUAL,
                                 whole)
               ? outer
               : (struct part){0};
}

static bool take_axis(struct graph *graph, struct parts *parts, const struct extent *extent,
                      struct padded_axis *layout)
{
    const struct extent *taken = extent_number(graph, 1);
    *layout = (struct padded_axis){.is_zero = true};
    for (int64_t room = extent_capacity(extent); room > 1;) {
        struct part part = take_part(graph, parts, room);
        if (!part.extent || layout->n_parts == MAX_RANK)
            return false;
        layout->parts[layout->n_parts++] = part.extent;
        layout->is_loose |= extent_varies(part.extent) && part.is_loose;
        layout->is_zero &= !extent_varies(part.extent) || part.is_zero;
        taken = extent_apply(graph, FORMULA_MULTIPLY, taken, part.extent);
        room /= extent_capacity(part.extent);
    }
    if (!extent_varies(extent))
        *layout = (struct padded_axis){0};
    return extent_always(graph, taken, IS_EQUAL, extent);
}

static struct padded look_up_reshaped(struct graph *graph, const struct node *node, const struct padded *x)
{
    struct parts parts = list_parts(graph, x);
    struct factor from[COUNT_OF(parts.items)], to[MAX_RANK];
    struct padded result = {0};
    for (int i = 0; i < parts.count; i++)
        from[i] = factor_of(graph, parts.items[i].extent);
    for (int axis = 0; axis < node->type.rank; axis++) {
        to[axis] = factor_of(graph, extent_of(graph, node, axis));
        result.axes[axis] = plain_axis(extent_of(graph, node, axis), false);
    }
    result.node = look_up_regrouped(graph, x->node, from, parts.count, to, node->type.rank);
    return result;
}

struct padded reshape_padded(struct graph *graph, const struct node *node, const struct padded *x)
{
    struct parts parts = list_parts(graph, x);
    struct padded result = {0};
    bool is_view = type_count(&x->node->type) == type_count(&node->type);
    for (int axis = 0; is_view && axis < node->type.rank; axis++)
        is_view = take_axis(graph, &parts, extent_of(graph, node, axis), &result.axes[axis]);
    if (!is_view)
        return look_up_reshaped(graph, node, x);
    result.node = build_reshape(graph, x->node, node->type.rank, node->type.dims);
    return result;
}
