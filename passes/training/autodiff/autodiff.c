/* The walk from an objective back to the values whose gradients are wanted. Backward nodes are appended to
 * the graph, and then moved to where the objective's first placeholder stood. */
#include "passes/training/autodiff/autodiff.h"

#include "passes/training/autodiff/backward.h"

#include <stdlib.h>

static bool is_placeholder_for(const struct node *node, const struct node *objective)
{
    return node->op == OP_GRADIENT && node->inputs[0] == objective;
}

static void find_active(struct backward *backward, const struct node *objective)
{
    FOR_NODES (node, backward->graph)
        if (is_placeholder_for(node, objective))
            adjoint_of(backward, node->inputs[1])->active = type_count(&node->type);
    FOR_NODES (node, backward->graph)
        for (int i = 0; node_passes_gradients(node) && i < node->n_inputs; i++)
            adjoint_of(backward, node)->active |= wants_gradient(backward, node->inputs[i]);
}

/* Batch norm has computed these for its running statistics. */
static void find_statistics(struct backward *backward, const struct node *objective)
{
    FOR_NODES (node, backward->graph)
        if ((node->op == OP_MEAN || node->op == OP_VARIANCE) && node->id < objective->id)
            *reduction_slot(backward, node->op, node->inputs[0], node->attributes.reduce.axes) = node;
}

static bool any_operand_wants(const struct backward *backward, const struct node *node)
{
    for (int i = 0; i < node->n_inputs; i++)
        if (wants_gradient(backward, node->inputs[i]))
            return node_passes_gradients(node);
    return false;
}

static bool apply_rule(struct backward *backward, struct node *node, struct node *dy)
{
    if (node->op == OP_RECURRENT)
        return recurrent_backward(backward, node, dy);
    switch (node_class(node)) {
    case CLASS_ELEMENTWISE: return elementwise_backward(backward, node, dy);
    case CLASS_VIEW:
    case CLASS_INDEXING: return movement_backward(backward, node, dy);
    case CLASS_CONTRACTION: return contraction_backward(backward, node, dy);
    default: return reduction_backward(backward, node, dy);
    }
}

static const struct layer *backward_layer(struct graph *graph, const struct layer *forward)
{
    struct layer *layer = arena_copy(&graph->arena, forward, sizeof *forward);
    layer->kind = arena_format(&graph->arena, "%s%sbackward", forward->kind, forward->kind[0] ? " " : "");
    return layer;
}

static bool propagate(struct backward *backward, struct node *objective, struct diag *diag)
{
    struct graph *graph = backward->graph;
    const struct layer *forward = NULL;
    for (int id = objective->id; id >= 0; id--) {
        struct node *node = graph->nodes.items[id];
        if (!wants_gradient(backward, node))
            continue;
        if (!forward || node->layer != forward) {
            forward = node->layer;
            graph->layer = backward_layer(graph, forward);
        }
        if (node == objective)
            add_gradient(backward, node,
                         build_reshape(graph, NUMBER(node, 1), node->type.rank, node->type.dims));
        struct node *dy = total_gradient(backward, node);
        bool has_rule = !dy || !any_operand_wants(backward, node) || apply_rule(backward, node, dy);
        if (graph->error[0])
            return diag_error_at(diag, node->layer->location, "in the backward pass: %s", graph->error);
        if (!has_rule)
            return diag_error_at(diag, node->layer->location, "this %s has no gradient",
                                 op_table[node->op].name);
    }
    return true;
}

/* `replacements` is by id, with NULL for a node that stays. */
static void replace_uses(struct graph *graph, struct node *const *replacements)
{
    FOR_NODES (node, graph)
        for (int i = 0; i < node->n_inputs; i++)
            if (replacements[node->inputs[i]->id])
                node->inputs[i] = replacements[node->inputs[i]->id];
    for (size_t i = 0; i < graph->outputs.count; i++)
        if (replacements[graph->outputs.items[i].node->id])
            graph->outputs.items[i].node = replacements[graph->outputs.items[i].node->id];
}

static void replace_placeholders(struct backward *backward, const struct node *objective, size_t n_forward)
{
    struct graph *graph = backward->graph;
    struct node **replacements = allocate(n_forward, sizeof(struct node *));
    for (size_t id = 0; id < n_forward; id++) {
        const struct node *node = graph->nodes.items[id];
        if (!is_placeholder_for(node, objective))
            continue;
        const struct adjoint *adjoint = adjoint_of(backward, node->inputs[1]);
        graph->layer = node->layer;
        replacements[id] =
            adjoint->active && adjoint->gradient ? adjoint->gradient : build_zeros(graph, &node->type);
    }
    replacements = reallocate(replacements, graph->nodes.count, sizeof(struct node *));
    for (size_t id = n_forward; id < graph->nodes.count; id++)
        replacements[id] = NULL;
    replace_uses(graph, replacements);
    free(replacements);
}

/* Forward nodes with their followers, the backward nodes, and then what comes after the first placeholder. */
static void put_in_order(struct backward *backward, size_t first, size_t n_forward)
{
    struct graph *graph = backward->graph;
    size_t n_nodes = graph->nodes.count, count = 0;
    struct node **old = arena_copy(&backward->arena, graph->nodes.items, n_nodes * sizeof(struct node *));
    struct node **order = graph->nodes.items;
    for (size_t id = 0; id < first; id++) {
        order[count++] = old[id];
        for (const struct follower *each = backward->adjoints[id].followers; each; each = each->next) {
            order[count++] = each->node;
            old[each->node->id] = NULL;
        }
    }
    for (size_t id = n_forward; id < n_nodes; id++)
        if (old[id])
            order[count++] = old[id];
    for (size_t id = first; id < n_forward; id++)
        order[count++] = old[id];
    for (size_t id = 0; id < n_nodes; id++)
        order[id]->id = (int)id;
}

static bool differentiate_objective(struct graph *graph, const struct node *placeholder, struct diag *diag)
{
    struct node *objective = placeholder->inputs[0];
    size_t n_forward = graph->nodes.count;
    struct backward backward = {graph, allocate(n_forward, sizeof(struct adjoint))};
    const struct layer *outside = graph->layer;
    find_active(&backward, objective);
    find_statistics(&backward, objective);
    bool done = propagate(&backward, objective, diag);
    if (done)
        replace_placeholders(&backward, objective, n_forward);
    if (done && graph->error[0])
        done = diag_error(diag, "in the backward pass: %s", graph->error);
    if (done) {
        put_in_order(&backward, (size_t)placeholder->id, n_forward);
        graph_remove_dead(graph);
    }
    graph->layer = outside;
    free(backward.adjoints);
    map_release(&backward.reductions);
    arena_release(&backward.arena);
    return done;
}

static const struct node *find_first(const struct graph *graph, enum op op)
{
    FOR_NODES (node, graph)
        if (node->op == op)
            return node;
    return NULL;
}

static struct node *replaced(struct node *const *replacements, struct node *node)
{
    return replacements[node->id] ? replacements[node->id] : node;
}

/* where(c, detach(x), x) stops the gradient of some elements, and is just x once that is done. */
static void remove_detaches(struct graph *graph)
{
    struct node **replacements = allocate(graph->nodes.count, sizeof(struct node *));
    FOR_NODES (node, graph) {
        if (op_only_steers_gradients(node->op))
            replacements[node->id] = replaced(replacements, node->inputs[0]);
        if (node->op == OP_WHERE && type_same_shape(&node->type, &node->inputs[1]->type) &&
            replaced(replacements, node->inputs[1]) == replaced(replacements, node->inputs[2]))
            replacements[node->id] = replaced(replacements, node->inputs[1]);
    }
    replace_uses(graph, replacements);
    free(replacements);
    graph_remove_dead(graph);
}

bool differentiate(struct graph *graph, struct diag *diag)
{
    for (const struct node *placeholder; (placeholder = find_first(graph, OP_GRADIENT));)
        if (!differentiate_objective(graph, placeholder, diag))
            return false;
    bool steers = false;
    FOR_NODES (node, graph)
        steers |= op_only_steers_gradients(node->op);
    if (steers)
        remove_detaches(graph);
    return true;
}
