/* x[...] on lists and tensors, by Python's rules. */
#include "frontend/language/sizes.h"
#include "ir/counts.h"

#include <inttypes.h>
#include <string.h>

enum { MAX_SUBSCRIPTS = 2 * MAX_RANK + 1 };

struct subscript {
    const struct syntax *syntax;
    struct value value; /* of a slice: the list of its start, stop and step */
};

struct span {
    int64_t start, count, step;
};

static int64_t clamp_bound(struct value bound, int64_t size, bool backwards, int64_t usual)
{
    if (bound.kind == VALUE_NONE)
        return usual;
    int64_t position = bound.integer < 0 ? bound.integer + size : bound.integer;
    return MAX(-(int64_t)backwards, MIN(position, size - backwards));
}

static bool resolve_slice(struct interpreter *in, struct value bounds, int64_t size, struct span *span)
{
    for (int i = 0; i < 3; i++)
        if (list_item(bounds, i).kind != VALUE_NONE && list_item(bounds, i).kind != VALUE_INTEGER)
            return reject(in, "a slice takes integers, not %s", value_describe(in, list_item(bounds, i)));
    int64_t step = list_item(bounds, 2).kind == VALUE_NONE ? 1 : list_item(bounds, 2).integer;
    if (!step)
        return reject(in, "the step of a slice cannot be 0");
    step = MAX(-size - 1, MIN(step, size + 1));
    bool backwards = step < 0;
    int64_t start = clamp_bound(list_item(bounds, 0), size, backwards, backwards ? size - 1 : 0);
    int64_t stop = clamp_bound(list_item(bounds, 1), size, backwards, backwards ? -1 : size);
    int64_t count =
        backwards ? divide_up(MAX(start - stop, 0), -step) : divide_up(MAX(stop - start, 0), step);
    *span = (struct span){count ? start : 0, count, count > 1 ? step : 1};
    return true;
}

static bool resolve_position(struct interpreter *in, struct value target, struct value index, int64_t size,
                             int64_t *position)
{
    if (index.kind != VALUE_INTEGER)
        return reject(in, "%s cannot be indexed by %s", value_describe(in, target),
                      value_describe(in, index));
    if (index.integer < -size || index.integer >= size)
        return reject(in, "index %" PRId64 " is out of range for %s", index.integer,
                      value_describe(in, target));
    *position = index.integer < 0 ? index.integer + size : index.integer;
    return true;
}

static struct value index_list(struct interpreter *in, struct value list, const struct subscript *subscript)
{
    struct span span;
    if (subscript->syntax->kind != SYNTAX_SLICE)
        return resolve_position(in, list, subscript->value, list.count, &span.start)
                   ? list_item(list, span.start)
                   : ABSENT;
    if (!resolve_slice(in, subscript->value, list.count, &span))
        return ABSENT;
    struct value result = EMPTY_LIST;
    for (int64_t i = 0; i < span.count; i++)
        result = list_append(in, result, list_item(list, span.start + i * span.step));
    return result;
}

static bool takes_axis(const struct subscript *subscript)
{
    return subscript->value.kind != VALUE_NONE; /* an ellipsis evaluates to none too */
}

/* The subscripts are applied as slices and at most one gather; one reshape then drops and adds axes. */
struct selection {
    struct value target;
    struct node *node;
    int axis, target_axis;
    const struct extent *dims[MAX_SUBSCRIPTS + 2 * MAX_RANK];
    int rank;
    bool gathered;
};

static void keep_axes(struct interpreter *in, struct selection *selection, int count)
{
    for (int i = 0; i < count; i++)
        selection->dims[selection->rank++] = extent_of(in->graph, selection->node, selection->axis++);
}

struct node *gathered(struct interpreter *in, struct node *table, struct node *indices, int64_t axis)
{
    if (in->graph->taken && dtype_is_integer(indices->type.dtype))
        indices = build_where(in->graph, in->graph->taken, indices,
                              build_integer(in->graph, indices->type.dtype, 0));
    return build_gather(in->graph, table, indices, axis);
}

static bool select_by_tensor(struct interpreter *in, struct selection *selection, struct node *indices)
{
    if (selection->gathered)
        return reject(in, "only one subscript can be a tensor");
    selection->gathered = true;
    selection->node = gathered(in, selection->node, indices, selection->axis);
    if (selection->node)
        keep_axes(in, selection, indices->type.rank);
    return built(in, selection->node).kind;
}

static bool is_negative(struct value bound)
{
    return bound.kind == VALUE_INTEGER && bound.integer < 0;
}

/* Along a counted axis the end is known only at run time. */
static bool slice_counted(struct interpreter *in, struct selection *selection, struct value bounds,
                          int64_t step)
{
    struct value start = list_item(bounds, 0), stop = list_item(bounds, 1);
    int64_t size = selection->node->type.dims[selection->axis];
    int64_t most = is_negative(start) ? -MAX(start.integer, -size) : size;
    if (stop.kind != VALUE_NONE && !is_negative(stop))
        most = MIN(most, stop.integer);
    selection->node =
        build_between(in->graph, selection->node, selection->axis,
                      build_integer(in->graph, DTYPE_I64, start.kind == VALUE_NONE ? 0 : start.integer),
                      build_integer(in->graph, DTYPE_I64, stop.kind == VALUE_NONE ? size : stop.integer),
                      step, divide_up(most, MIN(step, size)));
    if (selection->node)
        keep_axes(in, selection, 1);
    return built(in, selection->node).kind;
}

static bool slice_sized(struct interpreter *in, struct selection *selection, struct value bounds)
{
    const struct extent *ends[3] = {0};
    for (int i = 0; i < 3; i++) {
        struct value bound = list_item(bounds, i);
        if (bound.kind == VALUE_INTEGER || (bound.kind == VALUE_SIZE && i < 2))
            ends[i] = extent_of_value(in, bound);
        else if (bound.kind != VALUE_NONE)
            return reject(in, "a slice takes integers and a fixed step, not %s", value_describe(in, bound));
    }
    selection->node = build_python_slice(in->graph, selection->node, selection->axis, ends[0], ends[1],
                                         ends[2] ? list_item(bounds, 2).integer : 1);
    if (selection->node)
        keep_axes(in, selection, 1);
    return built(in, selection->node).kind;
}

static bool pick_sized(struct interpreter *in, struct selection *selection, struct value index)
{
    if (index.kind != VALUE_INTEGER && index.kind != VALUE_SIZE)
        return reject(in, "%s cannot be indexed by %s", value_describe(in, selection->target),
                      value_describe(in, index));
    struct value from_end = apply_binary(in, OPERATOR_LESS, index, value_integer(0));
    if (!from_end.kind)
        return false;
    const struct extent *place = extent_of_value(in, index);
    if (from_end.integer)
        place = extent_apply(in->graph, FORMULA_ADD, place,
                             extent_of(in->graph, selection->node, selection->axis));
    selection->node = build_sized_slice(in->graph, selection->node, selection->axis++, place,
                                        extent_number(in->graph, 1), 1);
    return built(in, selection->node).kind;
}

static bool select_axis(struct interpreter *in, struct selection *selection,
                        const struct subscript *subscript)
{
    if (subscript->value.kind == VALUE_TENSOR)
        return select_by_tensor(in, selection, subscript->value.node);
    bool is_slice = subscript->syntax->kind == SYNTAX_SLICE;
    if (axis_varies(selection->node, selection->axis) || holds_size(subscript->value))
        return (is_slice ? slice_sized : pick_sized)(in, selection, subscript->value);
    int64_t size = selection->node->type.dims[selection->axis];
    struct span span = {0, 1, 1};
    if (is_slice ? !resolve_slice(in, subscript->value, size, &span)
                 : !resolve_position(in, selection->target, subscript->value, size, &span.start))
        return false;
    struct node *count = node_count(selection->node, selection->axis);
    if (count && is_negative(subscript->value)) {
        struct node *place = build_binary(in->graph, OP_ADD, count,
                                          build_integer(in->graph, DTYPE_I64, subscript->value.integer));
        selection->node = place ? gathered(in, selection->node, place, selection->axis) : NULL;
        return built(in, selection->node).kind;
    }
    struct value step = is_slice ? list_item(subscript->value, 2) : NONE;
    bool is_whole =
        span.count == size && span.step == 1 && !(is_slice && is_negative(list_item(subscript->value, 0)));
    if (count && is_slice && !is_whole && !is_negative(step))
        return slice_counted(in, selection, subscript->value, step.kind == VALUE_NONE ? 1 : step.integer);
    selection->node =
        build_slice(in->graph, selection->node, selection->axis++, span.start, span.count, span.step);
    if (is_slice)
        selection->dims[selection->rank++] = extent_number(in->graph, (double)span.count);
    return built(in, selection->node).kind;
}

static struct value index_tensor(struct interpreter *in, struct value x, const struct subscript *subscripts,
                                 int count)
{
    int n_unnamed = x.node->type.rank;
    for (int i = 0; i < count; i++)
        n_unnamed -= takes_axis(&subscripts[i]);
    if (n_unnamed < 0)
        return fail(in, "too many subscripts for %s", value_describe(in, x));
    begin_layer(in, "index");
    struct selection selection = {.target = x, .node = x.node};
    bool seen_ellipsis = false;
    for (int i = 0; i < count; i++) {
        if (subscripts[i].syntax->kind == SYNTAX_ELLIPSIS) {
            if (seen_ellipsis)
                return fail(in, "only one subscript can be '...'");
            seen_ellipsis = true;
            keep_axes(in, &selection, n_unnamed);
        } else if (!takes_axis(&subscripts[i])) {
            selection.dims[selection.rank++] = extent_number(in->graph, 1);
        } else if (!select_axis(in, &selection, &subscripts[i])) {
            return ABSENT;
        }
    }
    keep_axes(in, &selection, seen_ellipsis ? 0 : n_unnamed);
    if (selection.rank > MAX_RANK)
        return fail(in, "the result has more than %d dimensions, which is the limit on rank", MAX_RANK);
    struct sizes sizes = {selection.rank};
    memcpy((void *)sizes.at, (const void *)selection.dims, sizeof sizes.at);
    return built(in, build_sized_reshape(in->graph, selection.node, &sizes));
}

struct value apply_index(struct interpreter *in, struct value target, const struct syntax *index)
{
    if (target.kind != VALUE_LIST && target.kind != VALUE_TENSOR)
        return fail(in, "%s cannot be indexed", value_describe(in, target));
    if (index->items.count > (target.kind == VALUE_LIST ? 1 : MAX_SUBSCRIPTS))
        return fail(in, "too many subscripts for %s", value_describe(in, target));
    struct subscript subscripts[MAX_SUBSCRIPTS] = {{index->items.first}};
    int count = 0;
    FOR_EACH (item, index->items) {
        struct value value = item->kind == SYNTAX_SLICE ? evaluate_list(in, item->items) : evaluate(in, item);
        if (!value.kind)
            return ABSENT;
        subscripts[count++] = (struct subscript){item, value};
    }
    locate(in, index);
    return target.kind == VALUE_LIST ? index_list(in, target, subscripts)
                                     : index_tensor(in, target, subscripts, count);
}
