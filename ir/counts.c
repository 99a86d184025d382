#include "ir/count_rules.h"
#include "ir/extents/shapes.h"

#include <inttypes.h>
#include <string.h>

struct node *count_positions(struct graph *graph, const struct type *type, int axis)
{
    struct type line = {DTYPE_I64, type->rank};
    for (int i = 0; i < type->rank; i++)
        line.dims[i] = i == axis ? type->dims[i] : 1;
    return build_iota(graph, &line, axis);
}

struct node *fill_padding(struct graph *graph, struct node *x, struct node *const *counts, int64_t axes,
                          struct node *filler)
{
    struct node *exists = NULL;
    for (int axis = 0; x && counts && axis < x->type.rank; axis++) {
        if (!counts[axis] || !(axes >> axis & 1))
            continue;
        struct node *along =
            build_binary(graph, OP_LESS, count_positions(graph, &x->type, axis), counts[axis]);
        exists = exists ? build_binary(graph, OP_AND, exists, along) : along;
    }
    return exists ? build_where(graph, exists, x, build_cast(graph, filler, x->type.dtype)) : x;
}

struct node *with_counts(struct graph *graph, struct node *fresh, struct node *const *counts)
{
    for (int axis = 0; fresh && axis < fresh->type.rank; axis++)
        if (counts[axis])
            fresh->counts = arena_copy(&graph->arena, (const void *)counts, MAX_RANK * sizeof(struct node *));
    return graph->error[0] ? NULL : fresh;
}

void copy_counts(const struct node *x, struct node **counts)
{
    for (int axis = 0; axis < MAX_RANK; axis++)
        counts[axis] = axis < x->type.rank ? node_count(x, axis) : NULL;
}

struct node *refuse_count(struct graph *graph, const struct node *x, int axis, const char *verb)
{
    return graph_fail(graph,
                      "the size of axis %d of %s depends on the data, so mpc cannot %s; give it a fixed size "
                      "first, by padding it or by masking in place of selecting",
                      axis, type_name(&x->type).text, verb);
}

struct node *build_count(struct graph *graph, const struct node *x, int64_t axis)
{
    if (axis_varies(x, axis))
        return build_extent(graph, x->extents[axis], DTYPE_I64);
    return node_count(x, axis) ? node_count(x, axis) : integer(graph, x->type.dims[axis]);
}

static struct node *build_check(struct graph *graph, struct node *holds, const char *message)
{
    if (!holds)
        return NULL;
    holds = build_reshape(
        graph, build_reduce(graph, OP_REDUCE_MIN, build_cast(graph, holds, DTYPE_I32), every_axis(holds)), 0,
        NULL);
    holds = build_cast(graph, holds, DTYPE_BOOL);
    if (graph->taken)
        holds = build_binary(graph, OP_OR, holds, build_unary(graph, OP_NOT, graph->taken));
    struct node *check = build_unary(graph, OP_CHECK, holds);
    const struct layer *layer = graph->layer;
    if (check)
        check->name = arena_format(&graph->arena, "%s%s%s: %s", layer->kind, *layer->name ? " " : "",
                                   layer->name, message);
    return check;
}

struct node *build_required(struct graph *graph, struct node *x, struct node *holds, const char *message)
{
    if (!x || !holds || !type_count(&holds->type))
        return holds ? x : NULL;
    struct node *check = build_check(graph, holds, message);
    return build_where(graph, check, x, build_scalar(graph, x->type.dtype, 0));
}

struct node *build_counted(struct graph *graph, struct node *x, int64_t axis, struct node *count)
{
    if (!x || !(count = build_cast(graph, build_reshape(graph, count, 0, NULL), DTYPE_I64)))
        return NULL;
    int64_t capacity = x->type.dims[axis];
    struct node *counts[MAX_RANK];
    copy_counts(x, counts);
    struct node *fits = build_check(
        graph, build_binary(graph, OP_LESS_EQUAL, count, integer(graph, capacity)),
        arena_format(&graph->arena,
                     "there are more entries than the capacity of %" PRId64 "; compile with a larger one",
                     capacity));
    /* A run that has too many goes on with all that fit, so that no later check fails and hides the cause. */
    counts[axis] = build_where(graph, fits, build_unary(graph, OP_RELU, count), integer(graph, capacity));
    graph->is_counting = true;
    x = build_pad(graph, x, axis, 0, MAX(2 - capacity, 0), 0);
    x = counts[axis] ? fill_padding(graph, x, counts, 1 << axis, integer(graph, 0)) : NULL;
    graph->is_counting = false;
    return with_counts(graph, x, counts);
}

struct node *build_counted_as_it_is(struct graph *graph, struct node *x, int64_t axis, struct node *count)
{
    struct node *counts[MAX_RANK] = {0};
    counts[axis] = count;
    return x && count ? with_counts(graph, graph_add(graph, OP_RESHAPE, &x, 1, NULL, &x->type), counts)
                      : NULL;
}

struct node *build_uncounted(struct graph *graph, struct node *x, int64_t axes, struct node *filler)
{
    if (!x || !filler)
        return NULL;
    struct node *counts[MAX_RANK];
    copy_counts(x, counts);
    graph->is_counting = true;
    struct node *filled = fill_padding(graph, x, counts, axes, filler);
    graph->is_counting = false;
    for (int axis = 0; axis < MAX_RANK; axis++)
        counts[axis] = axes >> axis & 1 ? NULL : counts[axis];
    return filled == x ? x : with_counts(graph, filled, counts);
}

static struct node *slice_bound(struct graph *graph, struct node *bound, struct node *count)
{
    bound = build_cast(graph, build_reshape(graph, bound, 0, NULL), DTYPE_I64);
    bound = build_where(graph, build_with_scalar(graph, OP_LESS, bound, 0),
                        build_binary(graph, OP_ADD, bound, count), bound);
    return build_binary(graph, OP_MINIMUM, build_unary(graph, OP_RELU, bound), count);
}

struct node *build_between(struct graph *graph, struct node *x, int64_t axis, struct node *start,
                           struct node *end, int64_t step, int64_t capacity)
{
    if (!x || !x->type.dims[axis])
        return x;
    int64_t size = x->type.dims[axis];
    struct node *count = build_count(graph, x, axis), *stride = integer(graph, MIN(step, size));
    struct node *first = slice_bound(graph, start, count), *last = slice_bound(graph, end, count);
    struct node *places = count_positions(graph, &(struct type){DTYPE_I64, 1, {MAX(capacity, 2)}}, 0);
    places = build_binary(graph, OP_ADD, build_binary(graph, OP_MUL, places, stride), first);
    struct node *picked =
        build_gather(graph, build_uncounted(graph, x, 1 << axis, integer(graph, 0)),
                     build_binary(graph, OP_MINIMUM, places, integer(graph, size - 1)), axis);
    struct node *reach = build_binary(graph, OP_ADD, build_binary(graph, OP_SUB, last, first),
                                      integer(graph, MIN(step, size) - 1));
    return build_counted(graph, picked, axis, build_binary(graph, OP_DIV, reach, stride));
}

struct node *build_choice(struct graph *graph, struct node *condition, struct node *yes, struct node *no)
{
    struct node *counts[MAX_RANK] = {0};
    for (int axis = 0; axis < yes->type.rank && yes->type.rank == no->type.rank; axis++)
        if (node_count(yes, axis) || node_count(no, axis))
            counts[axis] =
                build_where(graph, condition, build_count(graph, yes, axis), build_count(graph, no, axis));
    graph->is_counting = true;
    for (int axis = 0; axis < MAX_RANK && yes && no; axis++) {
        int64_t surplus = counts[axis] ? yes->type.dims[axis] - no->type.dims[axis] : 0;
        if (surplus > 0)
            no = build_pad(graph, no, axis, 0, surplus, 0);
        else if (surplus < 0)
            yes = build_pad(graph, yes, axis, 0, -surplus, 0);
    }
    struct node *chosen =
        yes && no && type_same_shape(&yes->type, &no->type) ? build_where(graph, condition, yes, no) : NULL;
    graph->is_counting = false;
    return with_counts(graph, chosen, counts);
}

static bool publish_output(struct graph *graph, size_t index)
{
    struct graph_output output = graph->outputs.items[index];
    struct node *x = output.node, *sizes[MAX_RANK];
    const char *name = arena_format(&graph->arena, "%s.counts", output.name);
    graph->layer = x->layer;
    for (size_t i = 0; i < graph->outputs.count; i++)
        if (!strcmp(graph->outputs.items[i].name, name))
            return graph_fail(graph, "the name '%s' is needed for the true shape of '%s'", name, output.name);
    if (output.state)
        return graph_fail(graph, "the shape of the next value of '%s' depends on the data", output.name);
    for (int axis = 0; axis < x->type.rank; axis++)
        sizes[axis] = build_reshape(graph, build_count(graph, x, axis), 1, (int64_t[]){1});
    struct node *shape = build_concat(graph, sizes, x->type.rank, 0);
    struct node *padded = build_uncounted(graph, x, -1, integer(graph, 0));
    if (!shape || !padded)
        return false;
    graph->outputs.items[index].node = padded;
    size_t place = graph_count_results(graph);
    graph_add_output(graph, name, shape);
    struct graph_output *outputs = graph->outputs.items, added = outputs[graph->outputs.count - 1];
    memmove(outputs + place + 1, outputs + place, (graph->outputs.count - 1 - place) * sizeof *outputs);
    outputs[place] = added;
    outputs[place].is_counts = true;
    return true;
}

bool graph_publish_counts(struct graph *graph, struct diag *diag)
{
    const struct layer *layer = graph->layer;
    bool published = true;
    for (size_t i = 0; i < graph->outputs.count && published; i++)
        published = !graph->outputs.items[i].node->counts || publish_output(graph, i);
    graph->layer = layer;
    FOR_NODES (node, graph)
        node->counts = NULL;
    return published || diag_error_at(diag, graph->error_location, "%s", graph->error);
}
