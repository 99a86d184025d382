/* The layout pass: chooses each node's axis order in memory. Convolutions are channels-last, and every other
 * node follows its largest operand, so conversions sit at the graph's edges. Switched off, all is row-major.
 * Requires legal contractions.
 *
 *     output relu(conv(x, w))   ->   output copy(relu(conv(copy(x), w))), channels-last between the copies
 *
 * Afterwards every operand of a library call is a stored node or a view that the library takes, and every
 * output covers a row-major buffer of its own, of the declared type. Where that was not so, a copy was added.
 */
#include "base/map.h"
#include "passes/fusion/fusion.h"
#include "passes/layout/orders.h"
#include "passes/pass.h"
#include "passes/rewrite.h"
#include "passes/state/state.h"

#include <stdlib.h>
#include <string.h>

struct layout {
    const struct pass_context *context;
    bool *is_reordered; /* by id, as before the pass: a contraction or a transpose depends on it */
    struct map copies;
    struct map settled; /* the states whose order a library or an earlier graph relies on */
};

static const int8_t row_major[MAX_RANK] = {0, 1, 2, 3, 4, 5, 6, 7};

static struct node *copy_in_order(struct graph *graph, struct layout *layout, struct node *x,
                                  const int8_t *order)
{
    /* Copy the reshape's operand, so that the kernel sees which axes change places and can tile them. */
    struct placement placement;
    if (x->op == OP_RESHAPE && !memcmp(order, row_major, MAX_RANK) && !view_placement(x, &placement)) {
        struct node *copy = copy_in_order(graph, layout, x->inputs[0], order);
        struct node *view = build_reshape(graph, copy, x->type.rank, x->type.dims);
        if (view && view != copy)
            view->live = x->live;
        return view ? view : x;
    }
    char key[sizeof(struct node *) + MAX_RANK];
    memcpy(key, &x, sizeof(struct node *));
    memcpy(key + sizeof(struct node *), order, MAX_RANK);
    void **slot = map_slot(&layout->copies, key, sizeof key);
    if (!*slot) {
        struct node *copy = build_copy(graph, x, x->type.dtype);
        if (!copy)
            return x;
        memcpy(copy->order, order, MAX_RANK);
        *slot = copy;
    }
    return *slot;
}

/* Rows that are not evenly spaced make a linear layer a batch of matmuls, each of which reads all weights.
 * Those must at least fill a tile. */
static bool has_short_runs_of_rows(const struct type *type, const int64_t *strides)
{
    int64_t run = 1, next_stride = 0;
    for (int axis = type->rank - 2; axis >= 0; axis--) {
        if (type->dims[axis] == 1)
            continue;
        if (run > 1 && strides[axis] != next_stride)
            return run < 128;
        run *= type->dims[axis];
        next_stride = strides[axis] * type->dims[axis];
    }
    return false;
}

/* Convolutions and constants are only taken in the preferred order; other strides may work, but slowly. */
static bool can_stay(const struct node *contraction, int index, const struct placement *actual,
                     const struct placement *preferred)
{
    const struct node *operand = contraction->inputs[index];
    int64_t word = 16 / (int64_t)dtype_size(operand->type.dtype);
    if (actual->offset % word)
        return false;
    if (same_strides(&operand->type, actual->strides, preferred->strides))
        return true;
    if (actual->base->op == OP_CONSTANT || op_table[contraction->op].attributes == ATTRIBUTES_CONV)
        return false;
    bool is_small = node_flops(contraction) < 1e8;
    if (contraction->op == OP_MATMUL && index == 0 && contraction->inputs[1]->type.rank == 2 && !is_small &&
        has_short_runs_of_rows(&operand->type, actual->strides))
        return false;
    for (int axis = 0; axis < operand->type.rank; axis++) {
        int64_t stride = operand->type.dims[axis] > 1 ? actual->strides[axis] : 0;
        if (stride < 0 || (stride > 1 && stride % word && !is_small))
            return false;
    }
    return true;
}

static void adopt_stored_orders(struct graph *graph, struct layout *layout)
{
    FOR_NODES (node, graph) {
        const struct stored_state *stored =
            node->op == OP_STATE ? state_table_find(layout->context->states, node->name, node->type.dtype)
                                 : NULL;
        if (!stored)
            continue;
        memcpy(node->order, stored->order, MAX_RANK);
        *map_slot(&layout->settled, &node, sizeof(struct node *)) = node;
    }
}

/* The first library call that reads a state chooses its order. */
static void settle_state(struct layout *layout, const struct node *contraction, int index)
{
    struct node *state = node_under_views(contraction->inputs[index]);
    void **settled = state->op == OP_STATE ? map_slot(&layout->settled, &state, sizeof(struct node *)) : NULL;
    if (settled && !*settled && state == contraction->inputs[index])
        preferred_order(contraction, index, wants_channels_last(contraction, layout->context), state->order);
    if (settled)
        *settled = state;
}

static void place_operands(struct graph *graph, struct layout *layout, struct node *node)
{
    const struct pass_context *context = layout->context;
    struct placement placements[MAX_CONTRACTION_TENSORS];
    preferred_placements(node, wants_channels_last(node, context), placements);
    for (int i = 0; i < node->n_inputs; i++) {
        struct placement preferred = placements[i];
        settle_state(layout, node, i);
        if (view_placement(node->inputs[i], &placements[i]) &&
            can_stay(node, i, &placements[i], &preferred) &&
            (same_strides(&node->inputs[i]->type, placements[i].strides, preferred.strides) ||
             context->accepts(context->library, node, placements)))
            continue;
        int8_t order[MAX_RANK];
        preferred_order(node, i, wants_channels_last(node, context), order);
        node->inputs[i] = copy_in_order(graph, layout, node->inputs[i], order);
        placements[i] = preferred;
    }
}

/* A loop kernel's threads run along the result's channels, so its filter should too. A state takes that order
 * itself if it is the first to ask. */
static void place_filter(struct graph *graph, struct layout *layout, struct node *conv)
{
    static const int8_t filters_last[MAX_RANK] = {1, 2, 3, 0, 4, 5, 6, 7};
    struct node *filter = conv->inputs[1];
    bool is_tiled = is_tiled_depthwise(conv) && conv->op != OP_CONV_FILTER;
    if (!(is_tiled || (conv->op == OP_CONV && filter->op == OP_CONSTANT)) ||
        !wants_channels_last(conv, layout->context))
        return;
    if (filter->op == OP_STATE && !map_get(&layout->settled, &filter, sizeof(struct node *))) {
        *map_slot(&layout->settled, &filter, sizeof(struct node *)) = filter;
        memcpy(filter->order, filters_last, MAX_RANK);
    }
    if (filter->op != OP_STATE || memcmp(filter->order, filters_last, MAX_RANK) != 0)
        conv->inputs[1] = copy_in_order(graph, layout, filter, filters_last);
}

static void place_dedicated(struct graph *graph, struct layout *layout, struct node *node)
{
    for (int i = 0; i < node->n_inputs; i++) {
        struct node *operand = node->inputs[i], *base = node_under_views(operand);
        struct placement placement;
        if (base->op == OP_STATE)
            *map_slot(&layout->settled, &base, sizeof(struct node *)) = base;
        if (operand->op == OP_CONCAT && operand->n_users == 1) /* its parts can then be written in place */
            memcpy(operand->order, row_major, MAX_RANK);
        if (!view_placement(operand, &placement) ||
            placement.offset * (int64_t)dtype_size(operand->type.dtype) % 16 ||
            !same_strides(&operand->type, placement.strides, packed_placement(operand, row_major).strides))
            node->inputs[i] = copy_in_order(graph, layout, operand, row_major);
    }
}

/* A depthwise convolution reads each pixel several times, so it pays to have the channels innermost first. */
static void place_loop_operands(struct graph *graph, struct layout *layout, struct node *node)
{
    bool is_tiled = is_tiled_depthwise(node) && wants_channels_last(node, layout->context);
    for (int i = 0; is_tiled && i <= (node->op == OP_CONV_FILTER); i++) {
        struct placement placement;
        if (view_placement(node->inputs[i], &placement) && placement.strides[1] > 1)
            node->inputs[i] = copy_in_order(graph, layout, node->inputs[i], node->order);
    }
    place_filter(graph, layout, node);
    if (is_matvec(node) && node->inputs[1]->op == OP_CONSTANT)
        node->inputs[1] = copy_in_order(graph, layout, node->inputs[1], (int8_t[]){1, 0, 2, 3, 4, 5, 6, 7});
}

/* An upsampling on the way to an output has its small operand converted, and not its large result. */
static void place_table(struct graph *graph, struct layout *layout, struct node *gather)
{
    struct node *table = gather->inputs[0];
    if (!layout->is_reordered[gather->id] && !graph_has_gradients(graph) && !is_weight(table) &&
        type_count(&gather->type) > type_count(&table->type) &&
        innermost_axis(table) < table->type.rank - 1 && table->type.dims[table->type.rank - 1] > 1)
        gather->inputs[0] = copy_in_order(graph, layout, table, row_major);
}

static struct node *place_node(struct graph *graph, struct node *node, void *context)
{
    struct layout *layout = context;
    if (node_class(node) == CLASS_CONTRACTION) {
        preferred_order(node, node->n_inputs, wants_channels_last(node, layout->context), node->order);
        (node->in_loop_kernel ? place_loop_operands : place_operands)(graph, layout, node);
    } else if (node_class(node) == CLASS_DEDICATED) {
        place_dedicated(graph, layout, node);
    } else if (node->op == OP_PUT) {
        *map_slot(&layout->settled, &node->inputs[0], sizeof(struct node *)) = node->inputs[0];
        memcpy(node->order, node->inputs[0]->order, MAX_RANK);
    } else if (node->op == OP_RESULT) {
        if (node->inputs[0]->op == OP_ATTENTION_BACKWARD)
            memcpy(node->order, node->inputs[0]->order, MAX_RANK);
    } else if (pass_enabled(layout->context, "layout") && node_class(node) != CLASS_VIEW) {
        if (node->op == OP_GATHER)
            place_table(graph, layout, node);
        follow_operands(node);
    }
    return NULL;
}

/* Whether the output's base can be stored straight in the output's buffer. */
static bool covers_base(const struct graph_output *output, struct placement *placement)
{
    const struct node *node = output->node;
    return node->type.dtype == output->dtype && view_placement(node, placement) &&
           node_class(placement->base) != CLASS_LEAF && placement->offset == 0 &&
           type_count(&placement->base->type) == type_count(&node->type) &&
           same_strides(&node->type, placement->strides, packed_placement(node, row_major).strides);
}

/* A state that no library reads takes the layout of its next value, which is that of its gradient. */
static void place_update(struct graph *graph, const struct layout *layout, struct graph_output *update)
{
    if (is_put_into(update->node, update->state))
        return;
    if (!map_get(&layout->settled, &update->state, sizeof(struct node *)))
        memcpy(update->state->order, update->node->order, MAX_RANK);
    graph->layer = update->node->layer;
    struct node *copy = graph_add(graph, OP_COPY, &update->node, 1, NULL, NULL);
    if (copy) {
        copy->type.dtype = update->dtype;
        copy->source_id = update->node->source_id;
        memcpy(copy->order, update->state->order, MAX_RANK);
        update->node = copy;
    }
}

static void place_outputs(struct graph *graph)
{
    bool *taken = allocate(graph->nodes.count, sizeof *taken);
    for (size_t i = 0, count = graph_count_results(graph); i < count; i++) {
        struct graph_output *output = &graph->outputs.items[i];
        struct placement placement;
        if (covers_base(output, &placement) && !taken[placement.base->id]) {
            taken[placement.base->id] = true;
            continue;
        }
        graph->layer = output->node->layer;
        struct node *copy = graph_add(graph, OP_COPY, &output->node, 1, NULL, NULL);
        if (copy) {
            copy->type.dtype = output->dtype;
            copy->source_id = output->node->source_id;
            output->node = copy;
        }
    }
    free(taken);
}

static bool *find_reordered(const struct graph *graph)
{
    bool *is_reordered = find_contraction_feeders(graph);
    for (size_t id = graph->nodes.count; id-- > 0;) {
        const struct node *node = graph->nodes.items[id];
        for (int i = 0; i < node->n_inputs; i++)
            is_reordered[node->inputs[i]->id] |= is_reordered[id] || node->op == OP_TRANSPOSE;
    }
    return is_reordered;
}

bool assign_layout(struct graph *graph, const struct pass_context *context)
{
    struct layout layout = {context, find_reordered(graph)};
    adopt_stored_orders(graph, &layout);
    graph_rewrite(graph, place_node, &layout);
    place_outputs(graph);
    for (size_t i = graph_count_results(graph); i < graph->outputs.count; i++)
        place_update(graph, &layout, &graph->outputs.items[i]);
    copy_overwritten_tables(graph);
    free(layout.is_reordered);
    map_release(&layout.copies);
    map_release(&layout.settled);
    return true;
}
