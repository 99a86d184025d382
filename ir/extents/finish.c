#include "ir/extents/finish.h"

#include "ir/extents/notes.h"
#include "ir/extents/table.h"

#include <stdlib.h>

/* The nodes as the frontend left them, and what each has become. */
struct rewriting {
    struct graph *graph;
    struct node **nodes;
    struct padded *values; /* by source_id */
    live_rows_list rows;
};

/* The capacity that follows from the operands' may be more than the extent needs, or only 1. */
static void fit_capacity(struct graph *graph, const struct node *node, struct padded *x)
{
    for (int axis = 0; x->node && axis < node->type.rank; axis++) {
        int64_t missing = node->type.dims[axis] - x->node->type.dims[axis];
        x->node = build_pad(graph, x->node, axis, 0, missing, 0);
        x->axes[axis].is_loose |= missing > 0;
    }
}

/* A leaf, or a node that has nothing to do with extents, stays itself. */
static struct padded keep(struct graph *graph, struct node *node, const struct padded *operands)
{
    struct padded kept = {node};
    for (int i = 0; i < node->n_inputs; i++)
        node->inputs[i] = operands[i].node;
    node->id = (int)graph->nodes.count;
    LIST_PUSH(graph->nodes, node);
    int64_t may_be_empty = 0;
    for (int axis = 0; axis < node->type.rank; axis++) {
        kept.axes[axis] = plain_axis(node->extents ? node->extents[axis] : NULL, false);
        may_be_empty |= kept.axes[axis].is_loose << axis;
    }
    fill_axes(graph, &kept, may_be_empty, 0);
    return kept;
}

static struct padded without_elements(struct graph *graph, const struct node *node)
{
    struct padded empty = {
        build_broadcast(graph, build_scalar(graph, node->type.dtype, 0), node->type.rank, node->type.dims)};
    for (int axis = 0; axis < node->type.rank; axis++)
        empty.axes[axis] = plain_axis(extent_of(graph, node, axis), false);
    return empty;
}

static bool rewrite_node(struct rewriting *rewriting, struct node *node)
{
    struct graph *graph = rewriting->graph;
    struct padded *operands =
        allocate((size_t)node->n_inputs + 2, sizeof *operands); /* a mask may join them */
    struct padded *value = &rewriting->values[node->source_id];
    bool varies = node->extents || (node->op == OP_SLICE && node->n_inputs > 1);
    bool is_data = node->op == OP_INPUT && node != graph->extents->sizes && node->role != INPUT_PARAMETER;
    for (int i = 0; i < node->n_inputs; i++) {
        operands[i] = rewriting->values[node->inputs[i]->source_id];
        varies |= node->inputs[i]->extents != NULL;
        is_data |= operands[i].is_data;
    }
    graph->layer = node->layer;
    size_t n_earlier = graph->nodes.count;
    *value = !varies || node->op == OP_INPUT ? keep(graph, node, operands)
             : !type_count(&node->type)      ? without_elements(graph, node)
                                             : mask_node(graph, node, operands);
    free(operands);
    value->is_data = is_data;
    fit_capacity(graph, node, value);
    if (value->node && !value->node->name && (size_t)value->node->id >= n_earlier &&
        node_class(node) != CLASS_LEAF)
        value->node->name = node->name;
    if (value->node)
        note_padding(graph, value, &rewriting->rows);
    return value->node && !graph->error[0];
}

static struct port_words words_of(struct graph *graph, const struct node *node)
{
    struct port_words port = {0};
    for (int axis = 0; axis < node->type.rank; axis++)
        port.words[axis] = axis_varies(node, axis) ? 1 + extent_word(graph, node->extents[axis]) : 0;
    return port;
}

/* Checks compare a step's whole outputs, and auto's compares those of the largest sizes. */
static bool finish_output(struct rewriting *rewriting, struct graph_output *output)
{
    struct graph *graph = rewriting->graph;
    const struct node *node = output->node;
    struct padded value = rewriting->values[node->source_id];
    struct point largest = corner_point(graph->extents, true);
    graph->layer = node->layer;
    if (output->state && node->extents)
        return graph_fail(graph, "the next value of '%s' has a range of shapes", output->name);
    for (int axis = 0; axis < node->type.rank; axis++) {
        compact(graph, &value, axis);
        if (graph->mode != GRAPH_INFERENCE ||
            extent_at(graph->extents, extent_of(graph, node, axis), &largest) < (double)node->type.dims[axis])
            fill_axes(graph, &value, 1 << axis, 0);
    }
    output->node = value.node;
    return value.node;
}

static bool shows_range(struct extent_table *table, const struct extent *extent, uint32_t range)
{
    struct point point = corner_point(table, false);
    bool shows = extent->ranges == 1U << range && extent->rises;
    for (double before = -1; shows && extent->op != FORMULA_SIZE;) {
        double value = extent_at(table, extent, &point);
        shows = value > before;
        before = value;
        if (!next_point(table, extent->ranges, &point))
            break;
    }
    return shows;
}

/* A run knows only its inputs' shapes. */
static bool check_inputs(struct graph *graph)
{
    struct extent_table *table = graph->extents;
    unsigned shown = 0;
    for (size_t i = 0; i < graph->inputs.count; i++) {
        const struct node *input = graph->inputs.items[i];
        graph->layer = input->layer;
        for (int axis = 0; axis < input->type.rank; axis++) {
            const struct extent *extent = extent_of(graph, input, axis);
            if (!extent->rises)
                return graph_fail(graph, "axis %d of the input '%s' does not grow with its range", axis,
                                  input->name);
            for (uint32_t range = 0; range < table->n_ranges; range++)
                shown |= (unsigned)shows_range(table, extent, range) << range;
        }
    }
    for (uint32_t range = 0; range < table->n_ranges; range++)
        if (!(shown >> range & 1) && table->ranges[range].least < table->ranges[range].most)
            return graph_fail(graph, "no axis of an input shows the size of '%s', so a run could not tell it",
                              table->ranges[range].name);
    return true;
}

static struct graph_bucket *list_ports(struct graph *graph)
{
    size_t n_inputs = graph->inputs.count + 1, n_outputs = graph_count_results(graph);
    struct port_words *ports = arena_allocate(&graph->arena, n_inputs + n_outputs, sizeof *ports);
    for (size_t i = 0; i < graph->inputs.count; i++)
        ports[i] = words_of(graph, graph->inputs.items[i]);
    for (size_t i = 0; i < n_outputs; i++)
        ports[n_inputs + i] = words_of(graph, graph->outputs.items[i].node);
    struct graph_bucket bucket = {.inputs = ports, .outputs = ports + n_inputs, .n_outputs = n_outputs};
    return arena_copy(&graph->arena, &bucket, sizeof bucket);
}

static struct bucket list_formulas(struct graph *graph)
{
    struct extent_table *table = graph->extents;
    if (!table->words.count)
        extent_word(graph, extent_number(graph, 0));
    struct formula *formulas = arena_allocate(&graph->arena, table->words.count, sizeof *formulas);
    for (size_t i = 0; i < table->words.count; i++) {
        const struct extent *extent = table->words.items[i];
        formulas[i] = (struct formula){extent->op, extent->a ? extent_word(graph, extent->a) : 0,
                                       extent->b ? extent_word(graph, extent->b) : 0, extent->number};
    }
    return (struct bucket){table->ranges, formulas, table->n_ranges, (uint32_t)table->words.count};
}

static bool rewrite(struct graph *graph, struct graph_bucket *bucket)
{
    size_t count = graph->nodes.count;
    struct rewriting rewriting = {graph, graph->nodes.items, allocate(count, sizeof(struct padded))};
    FOR_NODES (node, graph)
        node->source_id = node->id;
    graph->nodes = (__typeof__(graph->nodes)){0};
    graph->is_masking = true;
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++)
        ok = rewrite_node(&rewriting, rewriting.nodes[i]);
    for (size_t i = 0; ok && i < graph->outputs.count; i++)
        ok = finish_output(&rewriting, &graph->outputs.items[i]);
    for (size_t i = 0; i < count; i++) {
        rewriting.nodes[i]->source_id = -1;
        rewriting.nodes[i]->extents = NULL;
    }
    free((void *)rewriting.nodes);
    free(rewriting.values);
    arena_adopt(&graph->arena, rewriting.rows.items, free);
    bucket->rows = rewriting.rows.items;
    bucket->n_rows = rewriting.rows.count;
    return ok;
}

bool graph_mask_padding(struct graph *graph, struct diag *diag)
{
    if (!graph_has_ranges(graph))
        return true;
    const struct layer *layer = graph->layer;
    graph_remove_dead(graph);
    struct graph_bucket *bucket = list_ports(graph);
    if (!check_inputs(graph) || !rewrite(graph, bucket))
        return diag_error_at(diag, graph->error_location, "%s", graph->error);
    bucket->bucket = list_formulas(graph);
    graph->bucket = bucket;
    graph->extents->sizes->type.dims[0] = bucket->bucket.n_formulas;
    LIST_PUSH(graph->inputs, graph->extents->sizes);
    graph->layer = layer;
    graph_remove_dead(graph);
    return true;
}
