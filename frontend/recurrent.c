#include "frontend/recurrent.h"

#include "ir/counts.h"
#include "ir/extents/shapes.h"

/* [T, B]. The look-up checks the lengths at run time. */
static struct node *steps_within(struct graph *graph, struct node *lengths, const struct extent *steps)
{
    struct node *allowed = build_positions(graph, extent_with(graph, FORMULA_ADD, steps, 1), 0, 1);
    return build_binary(graph, OP_LESS, build_cast(graph, build_positions(graph, steps, 0, 2), DTYPE_I32),
                        build_gather(graph, build_cast(graph, allowed, DTYPE_I32), lengths, 0));
}

/* A row keeps its states past its length, so each direction's last step has them. */
static struct node *last_states(struct graph *graph, struct node *states)
{
    struct recurrence shape = recurrence_of(states);
    struct node *directions[2];
    for (int d = 0; d < shape.directions; d++) {
        const struct extent *step = recurrence_is_reversed(states, d)
                                        ? extent_number(graph, 0)
                                        : extent_with(graph, FORMULA_ADD, extent_of(graph, states, 1), -1);
        directions[d] = build_reshape(graph,
                                      build_sized_slice(graph, build_slice(graph, states, 3, d, 1, 1), 1,
                                                        step, extent_number(graph, 1), 1),
                                      4, (int64_t[]){shape.states, 1, shape.rows, shape.units});
    }
    return build_concat(graph, directions, (int)shape.directions, 1);
}

/* Where the data decides the number of steps, that is the length of every row that has none of its own. */
static struct recurrent_results build_counted_layer(struct graph *graph, struct recurrent_layer layer)
{
    struct node *count = node_count(layer.x, 0);
    layer.lengths = layer.lengths
                        ? build_required(graph, layer.lengths,
                                         build_binary(graph, OP_LESS_EQUAL,
                                                      build_cast(graph, layer.lengths, DTYPE_I64), count),
                                         "a length is beyond the steps that were selected")
                        : build_broadcast(graph, count, 1, &layer.x->type.dims[1]);
    layer.x = build_uncounted(graph, layer.x, 1, build_integer(graph, DTYPE_I64, 0));
    struct recurrent_results results = build_recurrent_layer(graph, &layer);
    results.y = build_counted_as_it_is(graph, results.y, 0, count);
    return results;
}

struct recurrent_results build_recurrent_layer(struct graph *graph, const struct recurrent_layer *layer)
{
    if (graph->error[0])
        return (struct recurrent_results){0};
    if (node_count(layer->x, 0))
        return build_counted_layer(graph, *layer);
    int64_t steps = layer->x->type.dims[0], rows = layer->x->type.dims[1];
    int64_t directions = layer->matrix->type.dims[0], units = layer->matrix->type.dims[2];
    if (!steps || !units)
        return (struct recurrent_results){
            graph_fail(graph, "a recurrent layer needs at least one step and one unit")};
    int64_t gates = layer->matrix->type.dims[1] / units;
    struct node *is_within =
        layer->lengths ? steps_within(graph, layer->lengths, extent_of(graph, layer->x, 0)) : NULL;
    struct node *states =
        build_recurrent(graph, &layer->attributes,
                        build_reshape(graph, layer->x, 5, (int64_t[]){steps, rows, directions, gates, units}),
                        layer->matrix, build_swap_axes(graph, layer->start, 1, 2),
                        build_reshape(graph, layer->vectors, 3, (int64_t[]){directions, -1, units}),
                        build_cast(graph, is_within, layer->x->type.dtype));
    if (!states)
        return (struct recurrent_results){0};
    struct node *y = build_reshape(graph, build_slice(graph, states, 0, 0, 1, 1), 4, states->type.dims + 1);
    if (is_within)
        y = build_where(graph, build_reshape(graph, is_within, 4, (int64_t[]){steps, rows, 1, 1}), y,
                        build_scalar(graph, states->type.dtype, 0));
    return (struct recurrent_results){y, last_states(graph, states)};
}
