/* A gradient of zeros does not silence an output, since zero times an infinite derivative is NaN. So where a
 * value that several outputs share enters the work for fewer of them, it passes a gate:
 *
 *     a = exp(h), b = sqrt(h)    ->    b = sqrt(where("b.unused", detach(h), h)), and likewise for a
 *
 * Autodiff makes that a selection in the backward pass, and leaves nothing of it in the forward one. */
#include "frontend/gradient_gates.h"

#include "base/map.h"
#include "ir/build.h"

#include <stdlib.h>
#include <string.h>

struct gating {
    struct graph *graph;
    size_t n_outputs;
    bool *reaches;           /* by id, then by output: whether that output's gradient comes to the node */
    struct map flags, gates; /* by a row of `reaches`; by the ids of a value and of a flag */
    struct arena arena;
};

static bool *outputs_of(const struct gating *gating, const struct node *node)
{
    return gating->reaches + (size_t)node->id * gating->n_outputs;
}

static void find_outputs(struct gating *gating, const bool *active)
{
    const struct graph *graph = gating->graph;
    for (size_t i = 0; i < gating->n_outputs; i++)
        outputs_of(gating, graph->outputs.items[i].node)[i] = active[graph->outputs.items[i].node->id];
    for (size_t id = graph->nodes.count; id-- > 0;) {
        const struct node *node = graph->nodes.items[id];
        for (int i = 0; i < node->n_inputs; i++)
            for (size_t k = 0; active[node->inputs[i]->id] && k < gating->n_outputs; k++)
                outputs_of(gating, node->inputs[i])[k] |= outputs_of(gating, node)[k];
    }
}

static struct node *flag_for(struct gating *gating, const bool *outputs)
{
    struct graph *graph = gating->graph;
    struct node **flag = (struct node **)map_slot(&gating->flags, outputs, gating->n_outputs);
    if (*flag)
        return *flag;
    struct text names = {0};
    for (size_t i = 0; i < gating->n_outputs; i++)
        if (outputs[i])
            text_format(&names, "%s%s", names.length ? "," : "", graph->outputs.items[i].name);
    *flag = build_input(graph, arena_format(&graph->arena, "%s.unused", text_string(&names)),
                        &(struct type){.dtype = DTYPE_BOOL});
    text_release(&names);
    if (*flag)
        (*flag)->role = INPUT_GRADIENT;
    return *flag;
}

static struct node *gated(struct gating *gating, struct node *value, const struct node *user)
{
    struct graph *graph = gating->graph;
    graph->layer = user->layer;
    struct node *flag = flag_for(gating, outputs_of(gating, user));
    if (!flag)
        return value;
    int key[] = {value->id, flag->id};
    struct node **gate = (struct node **)map_slot(&gating->gates, key, sizeof key);
    if (!*gate)
        *gate = build_where(graph, flag, graph_add(graph, OP_DETACH, &value, 1, NULL, NULL), value);
    return *gate ? *gate : value;
}

/* Nothing may come between a node and its results. */
static bool needs_gate(const struct gating *gating, const struct node *value, const struct node *user)
{
    const bool *fewer = outputs_of(gating, user);
    return user->op != OP_RESULT && memchr(fewer, true, gating->n_outputs) &&
           memcmp(fewer, outputs_of(gating, value), gating->n_outputs) != 0;
}

void add_gradient_gates(struct graph *graph, const bool *active)
{
    size_t n_nodes = graph->nodes.count;
    struct gating gating = {graph, graph->outputs.count};
    gating.reaches = arena_allocate(&gating.arena, n_nodes * gating.n_outputs + 1, sizeof(bool));
    find_outputs(&gating, active);
    LIST(struct node *) order = {0};
    for (size_t id = 0; id < n_nodes; id++) {
        struct node *user = graph->nodes.items[id];
        size_t first_new = graph->nodes.count;
        for (int i = 0; i < user->n_inputs; i++)
            if (active[user->inputs[i]->id] && needs_gate(&gating, user->inputs[i], user))
                user->inputs[i] = gated(&gating, user->inputs[i], user);
        for (size_t added = first_new; added < graph->nodes.count; added++)
            LIST_PUSH(order, graph->nodes.items[added]);
        LIST_PUSH(order, user);
    }
    for (size_t id = 0; id < order.count; id++) {
        graph->nodes.items[id] = order.items[id];
        order.items[id]->id = (int)id;
    }
    free((void *)order.items);
    map_release(&gating.flags);
    map_release(&gating.gates);
    arena_release(&gating.arena);
}
