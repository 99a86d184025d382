/* The update-state pass: settles how an inference graph changes its states. A put whose result is its table's
 * next value stays, and writes in place; any other is spelled out. A run that fails must change no state:
 *
 *     next cache = put(cache, k, at)   ->   put(cache, k, where(passed, at, -1))
 *     next length = length + 1         ->   where(passed, length + 1, length)
 *
 * Where the verdict comes too late for the puts, as when it depends on one, they go ahead, and last puts
 * bring back what they replaced if it is bad. Under `auto` the guard's fallback may repeat the run, which
 * then needs backups. A put needs none if nothing reads what it replaces, since the fallback writes the same
 * places. */
#include "ir/lookups.h"
#include "passes/pass.h"
#include "passes/rewrite.h"
#include "passes/state/state.h"
#include "passes/verdict.h"

#include <stdlib.h>

struct updating {
    struct graph *graph;
    bool may_fall_back;
    struct node *passed; /* NULL if no run can fail */
    bool is_late;
    struct map saving; /* the states whose puts save what they replace */
};

bool changes_model_state(const struct graph *graph)
{
    for (size_t i = graph_count_results(graph); graph->mode == GRAPH_INFERENCE && i < graph->outputs.count;
         i++)
        if (graph->outputs.items[i].state->attributes.constant.role == ROLE_BUFFER)
            return true;
    return false;
}

static struct node *spell_out_unless_kept(struct graph *graph, struct node *node, void *kept)
{
    return node->op == OP_PUT && !((const bool *)kept)[node->id] ? spell_out_put(graph, node) : NULL;
}

static bool spell_out_other_puts(struct graph *graph)
{
    bool *kept = allocate(graph->nodes.count, sizeof *kept), any = false;
    for (size_t i = changes_model_state(graph) ? graph_count_results(graph) : SIZE_MAX;
         i < graph->outputs.count; i++) {
        const struct graph_output *update = &graph->outputs.items[i];
        for (const struct node *put = update->node; is_put_into(put, update->state); put = put->inputs[0])
            kept[put->id] = true;
    }
    FOR_NODES (node, graph)
        any |= node->op == OP_PUT && !kept[node->id];
    bool changed = any && graph_rewrite(graph, spell_out_unless_kept, kept);
    free(kept);
    return changed;
}

/* By id, what depends on a put, or may come out differently in the fallback. The caller frees. */
static bool *find_late(const struct updating *updating)
{
    bool *late = allocate(updating->graph->nodes.count, sizeof *late);
    FOR_NODES (node, updating->graph) {
        bool looks_up = node->op == OP_GATHER && dtype_is_float(node->type.dtype);
        bool may_be_narrow = node_multiplies(node) || node->op == OP_NORMALIZE || looks_up;
        late[node->id] = node->op == OP_PUT || (updating->may_fall_back && may_be_narrow);
        for (int i = 0; i < node->n_inputs; i++)
            late[node->id] |= late[node->inputs[i]->id];
    }
    return late;
}

/* `require` gives zeros in a run that fails. An update that such a run leaves out need not wait for that. */
static struct node *without_requirements(struct node *x)
{
    while (x->op == OP_WHERE && node_under_views(x->inputs[0])->op == OP_CHECK &&
           type_same_shape(&x->type, &x->inputs[1]->type))
        x = x->inputs[1];
    return x;
}

/* The verdict reports the checks that were there before it. */
static struct node *drop_earlier_check(struct graph *graph, struct node *node, void *verdict_layer)
{
    (void)graph;
    return node->op == OP_CHECK && node->name && node->layer != verdict_layer ? node->inputs[0] : NULL;
}

static struct node *build_verdict(struct graph *graph)
{
    struct tests tests = {graph, .joins_reductions = true};
    bool *safe = find_safe_gathers(graph);
    test_indices(&tests, graph->nodes.count, safe);
    free(safe);
    return report_cause(&tests, largest_cause(&tests));
}

/* Moves a node and all that it depends on to the front of the list. */
static void move_to_front(struct graph *graph, const struct node *wanted)
{
    size_t count = graph->nodes.count, at = 0;
    bool *needed = allocate(count, sizeof *needed);
    struct node **old = reallocate(NULL, count, sizeof(struct node *));
    needed[wanted->id] = true;
    for (size_t id = count; id-- > 0;) {
        old[id] = graph->nodes.items[id];
        for (int i = 0; i < old[id]->n_inputs; i++)
            needed[old[id]->inputs[i]->id] |= needed[id];
    }
    for (int front = 1; front >= 0; front--)
        for (size_t id = 0; id < count; id++)
            if (needed[id] == front) {
                old[id]->id = (int)at;
                graph->nodes.items[at++] = old[id];
            }
    free(old);
    free(needed);
}

static void choose_saving(struct updating *updating, const bool *late)
{
    graph_count_users(updating->graph);
    FOR_NODES (put, updating->graph) {
        if (put->op != OP_PUT)
            continue;
        bool can_repeat = put->inputs[0]->n_users == 1 && !late[put->inputs[2]->id];
        const struct node *state = node_under_puts(put);
        if (updating->is_late || (updating->may_fall_back && !can_repeat))
            *map_slot(&updating->saving, &state, sizeof(struct node *)) = put;
    }
}

static void begin_undo_layer(struct graph *graph, const struct node *state)
{
    struct layer layer = {state->name, undo_kind, state->layer->location};
    graph->layer = arena_copy(&graph->arena, &layer, sizeof layer);
}

static struct node *prepare_put(struct graph *graph, struct node *node, void *context)
{
    struct updating *updating = context;
    if (node->op != OP_PUT)
        return NULL;
    node->inputs[2] = without_requirements(node->inputs[2]);
    if (updating->passed && !updating->is_late) {
        struct node *indices =
            build_where(graph, updating->passed, node->inputs[2], build_integer(graph, DTYPE_I64, -1));
        node->inputs[2] = indices ? indices : node->inputs[2];
    }
    const struct node *state = node_under_puts(node);
    if (map_get(&updating->saving, &state, sizeof(struct node *))) {
        begin_undo_layer(graph, state);
        struct node *replaced = build_replaced(graph, node);
        if (replaced) /* as a further operand, it survives the sweep */
            node->inputs = arena_copy(
                &graph->arena, (struct node *[]){node->inputs[0], node->inputs[1], node->inputs[2], replaced},
                (size_t)++node->n_inputs * sizeof(struct node *));
    }
    return NULL;
}

/* Returns the state's next value. */
static struct node *finish_puts(const struct updating *updating, struct node *last)
{
    struct graph *graph = updating->graph;
    struct node *next = last;
    for (struct node *put = last; put->op == OP_PUT && put->n_inputs > 3; put = put->inputs[0]) {
        struct node *replaced = put->inputs[--put->n_inputs];
        graph->layer = replaced->layer;
        if (updating->may_fall_back)
            back_up_put(graph, put, replaced);
        if (!updating->is_late)
            continue;
        struct node *indices =
            build_where(graph, updating->passed, build_integer(graph, DTYPE_I64, -1), put->inputs[2]);
        next = build_put(graph, next, replaced, indices, put->attributes.axis);
    }
    return next;
}

static struct node *finish_whole(const struct updating *updating, struct node *state, struct node *value)
{
    struct graph *graph = updating->graph;
    if (updating->may_fall_back && (state->n_users || updating->is_late)) {
        begin_undo_layer(graph, state);
        back_up_state(graph, state);
    }
    graph->layer = value->layer;
    return updating->passed ? build_where(graph, updating->passed, without_requirements(value), state)
                            : value;
}

static void finish_updates(const struct updating *updating, size_t first, size_t end)
{
    struct graph *graph = updating->graph;
    for (size_t i = first; i < end; i++) {
        struct graph_output update = graph->outputs.items[i];
        struct node *next = is_put_into(update.node, update.state)
                                ? finish_puts(updating, update.node)
                                : finish_whole(updating, update.state, update.node);
        graph->outputs.items[i].node = next ? next : update.node;
    }
}

static bool has_products(const struct graph *graph)
{
    FOR_NODES (node, graph)
        if (node_multiplies(node))
            return true;
    return false;
}

bool settle_updates(struct graph *graph, const struct pass_context *context)
{
    bool changed = spell_out_other_puts(graph);
    if (!changes_model_state(graph))
        return changed;
    const struct layer *outside = graph->layer;
    size_t first = graph_count_results(graph), end = graph->outputs.count;
    struct updating updating = {graph, context->precision == PRECISION_AUTO && has_products(graph) &&
                                           pass_enabled(context, "guard")};
    struct layer layer = {"", "check", graph->outputs.items[first].state->layer->location};
    struct layer *verdict_layer = arena_copy(&graph->arena, &layer, sizeof layer);
    graph->layer = verdict_layer;
    updating.passed = build_verdict(graph);
    bool *late = find_late(&updating);
    updating.is_late = updating.passed && late[updating.passed->id];
    choose_saving(&updating, late);
    free(late);
    if (updating.passed && !updating.is_late)
        move_to_front(graph, updating.passed);
    if (updating.passed) /* so that it survives the sweep */
        graph_add_next(graph, graph->outputs.items[first].state, updating.passed);
    graph_rewrite(graph, prepare_put, &updating);
    graph->outputs.count = end;
    finish_updates(&updating, first, end);
    graph_rotate_outputs(graph, first, end); /* a backup is written before its state */
    map_release(&updating.saving);
    graph->layer = outside;
    graph_rewrite(graph, drop_earlier_check, verdict_layer);
    eliminate_common_subexpressions(graph, context);
    return true;
}
