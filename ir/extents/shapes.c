#include "ir/extents/shapes.h"

#include "ir/extents/table.h"

#include <math.h>

const struct node *graph_range_source(const struct graph *graph)
{
    return graph->extents ? graph->extents->sizes : NULL;
}

const struct extent *extent_of(struct graph *graph, const struct node *x, int64_t axis)
{
    return axis_varies(x, axis) ? x->extents[axis] : extent_number(graph, (double)x->type.dims[axis]);
}

struct sizes sizes_of(struct graph *graph, const struct node *x)
{
    struct sizes sizes = {x->type.rank};
    for (int axis = 0; axis < sizes.rank; axis++)
        sizes.at[axis] = extent_of(graph, x, axis);
    return sizes;
}

bool sizes_vary(const struct sizes *sizes)
{
    for (int axis = 0; axis < sizes->rank; axis++)
        if (sizes->at[axis] && extent_varies(sizes->at[axis]))
            return true;
    return false;
}

const struct extent *const *extents_of_sizes(struct graph *graph, const struct sizes *sizes)
{
    const struct extent *extents[MAX_RANK] = {0};
    for (int axis = 0; axis < sizes->rank; axis++)
        extents[axis] = extent_varies(sizes->at[axis]) ? sizes->at[axis] : NULL;
    return sizes_vary(sizes)
               ? (const struct extent **)arena_copy(&graph->arena, (const void *)extents, sizeof extents)
               : NULL;
}

const struct extent *sizes_product(struct graph *graph, const struct sizes *sizes, int64_t axes)
{
    const struct extent *product = extent_number(graph, 1);
    for (int axis = 0; axis < sizes->rank; axis++)
        if (axes >> axis & 1)
            product = extent_apply(graph, FORMULA_MULTIPLY, product, sizes->at[axis]);
    return product;
}

static const char *sizes_name(struct graph *graph, enum dtype dtype, const struct sizes *sizes)
{
    const char *name = "";
    for (int axis = 0; axis < sizes->rank; axis++)
        name = arena_format(&graph->arena, "%s%s%s", name, axis ? ", " : "",
                            extent_name(graph, sizes->at[axis]));
    return arena_format(&graph->arena, "%s[%s]", dtype_name(dtype), name);
}

const char *sized_name(struct graph *graph, const struct node *x)
{
    struct sizes sizes = sizes_of(graph, x);
    return sizes_name(graph, x->type.dtype, &sizes);
}

/* A whole number is a word of the sizes, and any other is computed from such words. */
static struct node *exact_value(struct graph *graph, const struct extent *extent)
{
    static const enum op ops[FORMULA_OP_COUNT] = {
        [FORMULA_ADD] = OP_ADD,     [FORMULA_MULTIPLY] = OP_MUL,    [FORMULA_DIVIDE] = OP_DIV,
        [FORMULA_POWER] = OP_POW,   [FORMULA_MINIMUM] = OP_MINIMUM, [FORMULA_MAXIMUM] = OP_MAXIMUM,
        [FORMULA_FLOOR] = OP_FLOOR, [FORMULA_CEIL] = OP_CEIL};
    if (extent->is_whole && fmax(-extent->least, extent->most) <= INT32_MAX)
        return build_reshape(
            graph, build_slice(graph, graph->extents->sizes, 0, extent_word(graph, extent), 1, 1), 0, NULL);
    struct node *a = build_extent(graph, extent->a, DTYPE_F64);
    if (extent->op >= FORMULA_FLOOR)
        return extent->op == FORMULA_TO_F32 ? build_cast(graph, a, DTYPE_F32)
                                            : build_unary(graph, ops[extent->op], a);
    return build_binary(graph, ops[extent->op], a, build_extent(graph, extent->b, DTYPE_F64));
}

struct node *build_extent(struct graph *graph, const struct extent *extent, enum dtype dtype)
{
    if (!extent)
        return NULL;
    return extent_varies(extent) ? build_cast(graph, exact_value(graph, extent), dtype)
                                 : build_scalar(graph, dtype, extent->number);
}

struct node *build_size_as(struct graph *graph, struct node *size, enum dtype dtype)
{
    if (!dtype_is_half(dtype))
        return build_cast(graph, size, dtype);
    struct node *wide = build_cast(graph, size, DTYPE_F32),
                *copy = graph_add(graph, OP_COPY, &wide, 1, NULL, NULL);
    if (copy) /* unlike a cast, this need not round */
        copy->type.dtype = dtype;
    return copy;
}

const struct extent *node_as_extent(const struct graph *graph, const struct node *node)
{
    if (!graph->extents || node->op != OP_SLICE || node->inputs[0] != graph->extents->sizes)
        return NULL;
    return graph->extents->words.items[node->attributes.slice.start[0]];
}

static struct type capacities(enum dtype dtype, const struct sizes *sizes)
{
    struct type type = {dtype, sizes->rank};
    for (int axis = 0; axis < sizes->rank; axis++)
        type.dims[axis] = sizes->at[axis] ? extent_capacity(sizes->at[axis]) : 0;
    return type;
}

struct node *graph_add_sized(struct graph *graph, enum op op, struct node *const *inputs, int n_inputs,
                             const union attributes *attributes, enum dtype dtype, const struct sizes *sizes)
{
    struct node model = {op, .type = capacities(dtype, sizes), (struct node **)inputs, n_inputs};
    bool varies = sizes_vary(sizes);
    for (int i = 0; i < n_inputs; i++) {
        if (!inputs[i])
            return NULL;
        varies |= inputs[i]->extents != NULL;
    }
    if (attributes)
        model.attributes = *attributes;
    if (graph->error[0])
        return NULL;
    return varies ? append_sized(graph, model, sizes)
                  : graph_add(graph, op, inputs, n_inputs, attributes, &model.type);
}

struct node *build_sized_input(struct graph *graph, const char *name, enum dtype dtype,
                               const struct sizes *sizes)
{
    for (int axis = 0; axis < sizes->rank; axis++) /* a run finds the sizes from these, so they come first */
        if (extent_varies(sizes->at[axis]))
            extent_word(graph, sizes->at[axis]);
    struct node *node = graph_add_sized(graph, OP_INPUT, NULL, 0, NULL, dtype, sizes);
    if (node)
        node->name = arena_format(&graph->arena, "%s", name);
    return node;
}

struct node *build_positions(struct graph *graph, const struct extent *count, int axis, int rank)
{
    struct sizes line = {rank};
    for (int i = 0; i < rank; i++)
        line.at[i] = i == axis ? count : extent_number(graph, 1);
    union attributes attributes = {0};
    attributes.axis = axis;
    return graph_add_sized(graph, OP_IOTA, NULL, 0, &attributes, DTYPE_I64, &line);
}

struct node *build_positions_in(struct graph *graph, const struct node *x, int axis)
{
    return x ? build_positions(graph, extent_of(graph, x, axis), axis, x->type.rank) : NULL;
}

static bool have_sizes(struct graph *graph, const struct node *x, const struct sizes *sizes)
{
    bool same = x->type.rank == sizes->rank;
    for (int axis = 0; same && axis < sizes->rank; axis++)
        same = extent_always(graph, extent_of(graph, x, axis), IS_EQUAL, sizes->at[axis]);
    return same;
}

/* Sizes that both shapes have cancel first, so that they may be sums, or zero. */
static const struct extent *missing_size(struct graph *graph, const struct sizes *own,
                                         const struct sizes *wanted, int missing)
{
    int64_t above = -1, below = ~(1 << missing);
    for (int i = 0; i < own->rank; i++)
        for (int j = 0; j < wanted->rank && above >> i & 1; j++)
            if (below >> j & 1 && own->at[i] == wanted->at[j]) {
                above &= ~(1 << i);
                below &= ~(1 << j);
            }
    const struct extent *others = sizes_product(graph, wanted, below);
    return extent_require(graph, extent_number(graph, 0), IS_BELOW, others,
                          "reshape: no single size can take the place of -1")
               ? extent_floor_divide(graph, sizes_product(graph, own, above), others)
               : NULL;
}

struct node *build_sized_reshape(struct graph *graph, struct node *x, const struct sizes *sizes)
{
    if (!x || graph->error[0])
        return NULL;
    if (!x->extents && !sizes_vary(sizes))
        return build_reshape(graph, x, sizes->rank, capacities(x->type.dtype, sizes).dims);
    struct sizes own = sizes_of(graph, x), wanted = *sizes;
    for (int axis = 0; axis < wanted.rank; axis++)
        if (wanted.at[axis] == extent_number(graph, -1) &&
            !(wanted.at[axis] = missing_size(graph, &own, &wanted, axis)))
            return NULL;
    const struct extent *before = sizes_product(graph, &own, -1), *after = sizes_product(graph, &wanted, -1);
    if (!extent_always(graph, before, IS_EQUAL, after) &&
        !extent_require(graph, before, IS_EQUAL, after,
                        arena_format(&graph->arena, "reshape: %s and %s have different numbers of elements",
                                     sized_name(graph, x), sizes_name(graph, x->type.dtype, sizes))))
        return NULL;
    return have_sizes(graph, x, &wanted)
               ? x
               : graph_add_sized(graph, OP_RESHAPE, &x, 1, NULL, x->type.dtype, &wanted);
}

struct node *build_sized_broadcast(struct graph *graph, struct node *x, const struct sizes *sizes)
{
    if (!x || graph->error[0])
        return NULL;
    if ((!x->extents && !sizes_vary(sizes)) || x->type.rank > sizes->rank)
        return build_broadcast(graph, x, sizes->rank, capacities(x->type.dtype, sizes).dims);
    const char *problem = arena_format(&graph->arena, "broadcast: %s does not broadcast to %s",
                                       sized_name(graph, x), sizes_name(graph, x->type.dtype, sizes));
    struct sizes own = {sizes->rank};
    for (int axis = 0, added = sizes->rank - x->type.rank; axis < sizes->rank; axis++) {
        own.at[axis] = axis < added ? extent_number(graph, 1) : extent_of(graph, x, axis - added);
        if (own.at[axis] != extent_number(graph, 1) &&
            !extent_require(graph, own.at[axis], IS_EQUAL, sizes->at[axis], problem))
            return NULL;
    }
    x = build_sized_reshape(graph, x, &own);
    return !x || have_sizes(graph, x, sizes)
               ? x
               : graph_add_sized(graph, OP_BROADCAST, &x, 1, NULL, x->type.dtype, sizes);
}

static bool check_slice(struct graph *graph, const struct node *x, int axis, const struct extent *start,
                        const struct extent *count, int64_t step)
{
    const struct extent *reach =
        extent_with(graph, FORMULA_MULTIPLY, extent_with(graph, FORMULA_ADD, count, -1), (double)step);
    const struct extent *last = extent_apply(graph, FORMULA_ADD, start, reach),
                        *zero = extent_number(graph, 0);
    const struct extent *ahead = extent_subtract(graph, zero, step > 0 ? start : last);
    const struct extent *beyond = extent_subtract(
        graph, extent_with(graph, FORMULA_ADD, step > 0 ? last : start, 1), extent_of(graph, x, axis));
    const struct extent *outside = extent_apply(graph, FORMULA_MAXIMUM, ahead, beyond);
    return extent_require(
        graph, extent_apply(graph, FORMULA_MINIMUM, count, outside), IS_AT_MOST, zero,
        arena_format(&graph->arena, "slice: it does not fit in axis %d of %s", axis, sized_name(graph, x)));
}

/* A slice that is no view of the capacity has its start as a second operand, until the masks are made. */
static struct node *unchecked_slice(struct graph *graph, struct node *x, int axis, const struct extent *start,
                                    const struct extent *count, int64_t step)
{
    if (!start || !count)
        return NULL;
    if (count->most == 0)
        start = count;
    struct sizes sizes = sizes_of(graph, x);
    if (step == 1 && extent_always(graph, count, IS_EQUAL, sizes.at[axis]))
        return x;
    sizes.at[axis] = count;
    step = count->most > 1 ? step : 1;
    double last = start->number + (double)((extent_capacity(count) - 1) * step);
    bool is_view = !extent_varies(start) &&
                   (count->most == 0 || (fmin(start->number, last) >= 0 &&
                                         fmax(start->number, last) < (double)x->type.dims[axis]));
    union attributes attributes = {0};
    for (int i = 0; i < sizes.rank; i++)
        attributes.slice.step[i] = i == axis ? step : 1;
    attributes.slice.start[axis] = is_view ? (int64_t)start->number : -1;
    struct node *operands[] = {x, is_view ? NULL : build_extent(graph, start, DTYPE_I32)};
    struct node model = {OP_SLICE, .type = x->type, operands, is_view ? 1 : 2, attributes};
    return graph->error[0] ? NULL : append_sized(graph, model, &sizes);
}

struct node *build_sized_slice(struct graph *graph, struct node *x, int axis, const struct extent *start,
                               const struct extent *count, int64_t step)
{
    if (!x || !start || !count)
        return NULL;
    if (!step || (!axis_varies(x, axis) && !extent_varies(start) && !extent_varies(count)))
        return build_slice(graph, x, axis, extent_capacity(start), extent_capacity(count), step);
    return check_slice(graph, x, axis, start, count, step)
               ? unchecked_slice(graph, x, axis, start, count, step)
               : NULL;
}

/* From -1 for a slice that goes backwards, and else from 0, up to `size` more than that. */
static const struct extent *slice_bound(struct graph *graph, const struct extent *bound,
                                        const struct extent *size, double lowest)
{
    bool from_end = false;
    if (!extent_decide(graph, bound, IS_BELOW, extent_number(graph, 0), &from_end))
        return NULL;
    return from_end
               ? extent_with(graph, FORMULA_MAXIMUM, extent_apply(graph, FORMULA_ADD, bound, size), lowest)
               : extent_apply(graph, FORMULA_MINIMUM, bound, extent_with(graph, FORMULA_ADD, size, lowest));
}

struct node *build_python_slice(struct graph *graph, struct node *x, int axis, const struct extent *start,
                                const struct extent *stop, int64_t step)
{
    if (!x || !step)
        return x ? graph_fail(graph, "slice: the step along axis %d is 0", axis) : NULL;
    step = MAX(MIN(step, MAX_ELEMENTS), -MAX_ELEMENTS);
    const struct extent *size = extent_of(graph, x, axis), *far = extent_number(graph, MAX_ELEMENTS + 1.0),
                        *far_back = extent_number(graph, -MAX_ELEMENTS - 1.0);
    double lowest = step < 0 ? -1 : 0, stride = fabs((double)step);
    start = slice_bound(graph, start ? start : step < 0 ? far : far_back, size, lowest);
    stop = slice_bound(graph, stop ? stop : step < 0 ? far_back : far, size, lowest);
    const struct extent *span = extent_subtract(graph, step < 0 ? start : stop, step < 0 ? stop : start);
    const struct extent *count = extent_floor_divide(graph, extent_with(graph, FORMULA_ADD, span, stride - 1),
                                                     extent_number(graph, stride));
    return unchecked_slice(graph, x, axis, start, extent_with(graph, FORMULA_MAXIMUM, count, 0), step);
}

static struct node *padded_side(struct graph *graph, struct node *x, int axis, const struct extent *amount,
                                double value, bool in_front)
{
    if (!x || !(amount = extent_with(graph, FORMULA_MAXIMUM, amount, 0)))
        return NULL;
    if (!extent_varies(amount))
        return build_pad(graph, x, axis, in_front ? extent_capacity(amount) : 0,
                         in_front ? 0 : extent_capacity(amount), value);
    struct sizes sizes = sizes_of(graph, x);
    sizes.at[axis] = amount;
    struct node *filler = build_sized_broadcast(graph, build_scalar(graph, x->type.dtype, value), &sizes);
    return build_concat(graph, (struct node *[]){in_front ? filler : x, in_front ? x : filler}, 2, axis);
}

struct node *build_sized_pad(struct graph *graph, struct node *x, int axis, const struct extent *before,
                             const struct extent *after, double value)
{
    if (!x)
        return NULL;
    const struct extent *front = extent_with(graph, FORMULA_MINIMUM, before, 0),
                        *back = extent_with(graph, FORMULA_MINIMUM, after, 0);
    const struct extent *kept = extent_apply(graph, FORMULA_ADD, extent_of(graph, x, axis),
                                             extent_apply(graph, FORMULA_ADD, front, back));
    x = build_sized_slice(graph, x, axis, extent_with(graph, FORMULA_MULTIPLY, front, -1), kept, 1);
    return padded_side(graph, padded_side(graph, x, axis, before, value, true), axis, after, value, false);
}

/* Where the count is not the same at every size, it is a slice of the whole order. */
struct node *build_sized_argsort(struct graph *graph, struct node *x, int axis, const struct extent *count,
                                 bool descending)
{
    if (!x || !count)
        return NULL;
    if (!extent_varies(count) && count->number <= extent_of(graph, x, axis)->least)
        return build_argsort(graph, x, axis, extent_capacity(count), descending);
    return build_sized_slice(graph, build_argsort(graph, x, axis, x->type.dims[axis], descending), axis,
                             extent_number(graph, 0), count, 1);
}
