/* The states of a plan: their buffers, their first values, and the table that finds them by name. */
#include "compiler/lower/lowering.h"

#include <string.h>

/* Only a repeated zero is noticed, which is how moments start. */
static bool starts_as_zeros(const struct node *state)
{
    const struct tensor *value = &state->attributes.constant.value;
    for (int axis = 0; axis < value->type.rank; axis++)
        if (value->type.dims[axis] > 1 && value->strides[axis])
            return false;
    return !type_count(&value->type) || tensor_float_at(value, 0) == 0;
}

/* NULL unless an earlier graph of the plan has it. That graph also gave it its first value. */
static const struct stored_state *stored_earlier(const struct lowering *lowering, const struct node *state)
{
    return state_table_find(lowering->options->states, state->name, state->type.dtype);
}

static size_t state_buffer(struct lowering *lowering, const struct node *state)
{
    const struct stored_state *stored = stored_earlier(lowering, state);
    if (!stored)
        return add_buffer(lowering, SPACE_STATE, type_bytes(&state->type));
    LIST_PUSH(lowering->tasks.buffers,
              (struct buffer){type_bytes(&state->type), SPACE_STATE, false, stored->offset});
    return lowering->tasks.buffers.count - 1;
}

static bool has_new_states(const struct lowering *lowering)
{
    FOR_NODES (node, lowering->graph)
        if (node->op == OP_STATE && !stored_earlier(lowering, node))
            return true;
    return false;
}

void place_states(struct lowering *lowering)
{
    const struct state_table *table = lowering->options->states;
    if (table)
        lowering->state_bytes = has_new_states(lowering) ? table->bytes : table->named_bytes;
    for (int zeros = 0; zeros < 2; zeros++) {
        lowering->filled_state_bytes = lowering->state_bytes;
        FOR_NODES (node, lowering->graph)
            if (node->op == OP_STATE && starts_as_zeros(node) == zeros)
                lowering->buffer_of[node->id] = 1 + state_buffer(lowering, node);
    }
}

void borrow_states(struct lowering *lowering, const struct lowering *lender)
{
    for (size_t i = 0; i < lowering->graph->states.count; i++) {
        size_t lent = lender->buffer_of[lender->graph->states.items[i].node->id] - 1;
        LIST_PUSH(lowering->tasks.buffers, lender->tasks.buffers.items[lent]);
        lowering->buffer_of[lowering->graph->states.items[i].node->id] = lowering->tasks.buffers.count;
    }
}

static struct plan_place place_of(const struct lowering *lowering, const struct node *state)
{
    struct plan_place place = {state->type.dtype,
                               lowering->tasks.buffers.items[lowering->buffer_of[state->id] - 1].offset};
    memcpy(place.strides, lowering->fusion->homes[state->id].strides, sizeof place.strides);
    return place;
}

/* A state and its 16-bit copies, which have its name. */
struct namesakes {
    const struct node *leaves[3];
    int count;
};

static struct plan_state describe_state(const struct lowering *lowering, const struct graph_state *state,
                                        const struct namesakes *namesakes)
{
    struct arena *arena = &lowering->compilation->arena;
    const struct node *leaf = state->node;
    struct plan_place place = place_of(lowering, leaf);
    struct plan_state entry = {
        {arena_format(arena, "%s", state->name), place.dtype, leaf->type.rank, .offset = place.offset},
        state->kind == ROLE_PARAMETER ? PLAN_STATE_PARAMETER
        : state->kind == ROLE_BUFFER  ? PLAN_STATE_BUFFER
                                      : PLAN_STATE_INTERNAL,
        .copies = arena_allocate(arena, COUNT_OF(namesakes->leaves), sizeof(struct plan_place))};
    memcpy(entry.tensor.dims, leaf->type.dims, sizeof entry.tensor.dims);
    memcpy(entry.strides, place.strides, sizeof entry.strides);
    for (int i = 0; i < namesakes->count; i++)
        if (namesakes->leaves[i] != leaf)
            entry.copies[entry.n_copies++] = place_of(lowering, namesakes->leaves[i]);
    return entry;
}

static void list_stored_states(const struct lowering *lowering)
{
    struct compilation *compilation = lowering->compilation;
    size_t count = 0;
    FOR_NODES (node, lowering->graph)
        count += node->op == OP_STATE;
    compilation->stored_states =
        arena_allocate(&compilation->arena, count, sizeof *compilation->stored_states);
    FOR_NODES (node, lowering->graph) {
        if (node->op != OP_STATE)
            continue;
        struct stored_state *stored = &compilation->stored_states[compilation->n_stored_states++];
        *stored = (struct stored_state){arena_format(&compilation->arena, "%s", node->name), node->type,
                                        .offset = place_of(lowering, node).offset};
        memcpy(stored->order, node->order, MAX_RANK);
    }
}

bool write_states(struct lowering *lowering, struct diag *diag)
{
    const struct graph *graph = lowering->graph;
    struct plan *plan = &lowering->compilation->plan;
    char *bytes = zeroed_bytes(lowering, &plan->state, lowering->filled_state_bytes, diag);
    if (!bytes)
        return false;
    struct map by_name = {0};
    FOR_NODES (node, graph) {
        if (node->op != OP_STATE)
            continue;
        /* The check of `auto` runs an inference graph's plan alone. */
        if (!starts_as_zeros(node) && (graph->mode == GRAPH_INFERENCE || !stored_earlier(lowering, node)))
            write_leaf(node, bytes + place_of(lowering, node).offset);
        void **slot = map_slot(&by_name, &node->name, sizeof node->name);
        struct namesakes *namesakes = *slot =
            *slot ? *slot : arena_allocate(&by_name.keys, 1, sizeof *namesakes);
        namesakes->leaves[namesakes->count++] = node;
    }
    plan->state_bytes = lowering->state_bytes;
    plan->states = arena_allocate(&lowering->compilation->arena, graph->states.count, sizeof *plan->states);
    for (size_t i = 0; i < graph->states.count; i++) {
        const struct graph_state *state = &graph->states.items[i];
        if (state->kind != ROLE_BACKUP)
            plan->states[plan->n_states++] = describe_state(
                lowering, state, map_get(&by_name, &state->node->name, sizeof state->node->name));
    }
    map_release(&by_name);
    list_stored_states(lowering);
    return true;
}
