/* This comes late among the passes, so that those before it, and auto's check, see plain axes. */
#include "ir/extents/regroup.h"

#include <stdlib.h>

/* A port's axes, and the same entries without gaps: one factor for all up to the last that varies. */
struct port_layout {
    struct factor padded[MAX_RANK], packed[MAX_RANK];
    int n_packed;
    bool has_gaps;
};

static struct port_layout layout_of(struct graph *graph, struct node *sizes, const struct type *type,
                                    const struct port_words *port)
{
    struct port_layout layout = {0};
    int64_t entries = 1;
    for (int axis = 0; axis < type->rank; entries *= type->dims[axis++]) {
        struct factor *factor = &layout.padded[axis];
        *factor = factor_of_word(graph, sizes, type->dims[axis], port->words[axis]);
        if (port->words[axis]) {
            layout.has_gaps |= entries > 1;
            layout.packed[0].capacity = entries * factor->capacity;
            layout.n_packed = 1;
        } else if (layout.n_packed) {
            layout.packed[layout.n_packed++] = *factor;
        }
    }
    return layout;
}

static void list_again(struct graph *graph, struct node *node)
{
    node->id = (int)graph->nodes.count;
    LIST_PUSH(graph->nodes, node);
}

/* A copy of the input's node takes its place among the inputs, so that its readers need not change. */
static void unpack_input(struct graph *graph, size_t index, struct node *sizes)
{
    struct node *node = graph->inputs.items[index];
    graph->layer = node->layer;
    struct port_layout layout = layout_of(graph, sizes, &node->type, &graph->bucket->inputs[index]);
    if (!layout.n_packed || node->live.rows || !type_count(&node->type)) {
        list_again(graph, node);
        return;
    }
    struct node *input = graph->inputs.items[index] = arena_copy(&graph->arena, node, sizeof *node);
    input->source_id = -1;
    list_again(graph, input);
    struct node *padded =
        look_up_regrouped(graph, input, layout.packed, layout.n_packed, layout.padded, node->type.rank);
    if (!padded)
        return;
    *node = *padded;
    graph->nodes.items[node->id] = node;
}

static void pack_output(struct graph *graph, size_t index, struct node *sizes)
{
    struct node *node = graph->outputs.items[index].node;
    graph->layer = node->layer;
    struct port_layout layout = layout_of(graph, sizes, &node->type, &graph->bucket->outputs[index]);
    if (!layout.has_gaps || node->live.rows || !type_count(&node->type))
        return;
    struct node *packed =
        look_up_regrouped(graph, node, layout.padded, node->type.rank, layout.packed, layout.n_packed);
    if ((packed = build_reshape(graph, packed, node->type.rank, node->type.dims)))
        graph->outputs.items[index].node = packed;
}

void graph_pack_ports(struct graph *graph)
{
    if (!graph->bucket)
        return;
    const struct layer *layer = graph->layer;
    struct node *sizes = graph_sizes_input(graph), **nodes = graph->nodes.items;
    size_t n_nodes = graph->nodes.count, n_kept = 0;
    for (size_t i = 0; i < n_nodes; i++)
        if (nodes[i]->op != OP_INPUT)
            nodes[n_kept++] = nodes[i];
    graph->nodes = (__typeof__(graph->nodes)){0};
    list_again(graph, sizes);
    for (size_t i = 0; i + 1 < graph->inputs.count; i++)
        unpack_input(graph, i, sizes);
    for (size_t i = 0; i < n_kept; i++)
        list_again(graph, nodes[i]);
    free((void *)nodes);
    for (size_t i = 0; i < graph->bucket->n_outputs; i++)
        pack_output(graph, i, sizes);
    graph->layer = layer;
    graph_remove_dead(graph);
}
