/* Moves a training step's reductions to one number, such as the loss, down the list of nodes to just before
 * the next contraction. Fusion follows that order, and a kernel reduces over one set of axes only. For
 * mse(linear(x)):
 *
 *   before   d = y - target, loss = sum(d * d), dy = 2 d / n | dbias = sum(dy, rows)
 *   after    d = y - target, dy = 2 d / n, dbias = sum(dy, rows) | loss = sum(d * d)
 *
 * So the launch that the backward pass waits for also sums the bias's gradient, and the loss is summed on
 * another stream. Where there is no such gradient, the loss still joins the first launch. */
#include "passes/pass.h"
#include "passes/rewrite.h"

#include <stdlib.h>

static bool reads_any(const struct node *node, const bool *marked)
{
    for (int i = 0; i < node->n_inputs; i++)
        if (marked[node->inputs[i]->id])
            return true;
    return false;
}

static bool is_total(const struct node *node)
{
    return (node_class(node) == CLASS_REDUCE || node->op == OP_MEAN) && type_count(&node->type) == 1;
}

struct listing {
    LIST(struct node *) listed, held;
    bool *is_held; /* by old id */
};

static void release_held(struct listing *listing)
{
    for (size_t i = 0; i < listing->held.count; i++) {
        listing->is_held[listing->held.items[i]->id] = false;
        LIST_PUSH(listing->listed, listing->held.items[i]);
    }
    listing->held.count = 0;
}

bool postpone_totals(struct graph *graph, const struct pass_context *context)
{
    (void)context;
    if (!graph_has_gradients(graph))
        return false;
    struct listing listing = {.is_held = allocate(graph->nodes.count, sizeof(bool))};
    FOR_NODES (node, graph) {
        if (node_multiplies(node) || (reads_any(node, listing.is_held) && type_count(&node->type) != 1))
            release_held(&listing);
        listing.is_held[node->id] = is_total(node) || reads_any(node, listing.is_held);
        if (listing.is_held[node->id])
            LIST_PUSH(listing.held, node);
        else
            LIST_PUSH(listing.listed, node);
    }
    release_held(&listing);
    bool changed = false;
    for (size_t id = 0; id < listing.listed.count; id++) {
        struct node *node = graph->nodes.items[id] = listing.listed.items[id];
        changed |= node->id != (int)id;
        node->id = (int)id;
    }
    free(listing.listed.items);
    free(listing.held.items);
    free(listing.is_held);
    return changed;
}
