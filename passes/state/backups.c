/* A backup is found by its name: that of its state, what it holds, and its shape, since the programs of a
 * plan share states by name and put slices of different sizes. */
#include "base/map.h"
#include "ir/lookups.h"
#include "passes/rewrite.h"
#include "passes/state/state.h"

#include <stdlib.h>
#include <string.h>

const char undo_kind[] = "undo";

static const char *whole_name(struct graph *graph, const struct node *state)
{
    return arena_format(&graph->arena, "%s/before", state->name);
}

static const char *slice_name(struct graph *graph, const struct node *state, const char *part, int depth)
{
    return arena_format(&graph->arena, "%s/%s %d ", state->name, part, depth);
}

static void add_backup(struct graph *graph, const char *name, struct node *value)
{
    if (!value)
        return;
    name = arena_format(&graph->arena, "%s|%s", name, type_name(&value->type).text);
    struct node *backup = build_zero_state(graph, name, &value->type, ROLE_BACKUP);
    if (backup)
        graph_add_next(graph, backup, value);
}

void back_up_state(struct graph *graph, struct node *state)
{
    add_backup(graph, whole_name(graph, state), state);
}

void back_up_put(struct graph *graph, const struct node *put, struct node *replaced)
{
    int depth = 0;
    const struct node *state = put->inputs[0];
    for (; state->op == OP_PUT; state = state->inputs[0])
        depth++;
    add_backup(graph, slice_name(graph, state, "values", depth), replaced);
    add_backup(graph, slice_name(graph, state, "indices", depth), put->inputs[2]);
}

struct restoring {
    struct map backups;  /* by name, without the shape */
    struct map puts;     /* by state: the last put into it */
    struct map restored; /* by state */
};

static struct node *find_backup(const struct restoring *restoring, const char *name)
{
    return map_get(&restoring->backups, name, strlen(name));
}

/* The last put is undone first. */
static struct node *undo_puts(struct graph *graph, const struct restoring *restoring, struct node *state)
{
    const struct node *last = map_get(&restoring->puts, &state, sizeof(struct node *));
    struct node *table = state;
    int depth = 0;
    for (const struct node *put = last; put && put->op == OP_PUT; put = put->inputs[0])
        depth++;
    for (const struct node *put = last; table && depth-- > 0; put = put->inputs[0]) {
        struct node *values = find_backup(restoring, slice_name(graph, state, "values", depth));
        struct node *indices = find_backup(restoring, slice_name(graph, state, "indices", depth));
        if (values && (table = build_put(graph, table, values, indices, put->attributes.axis)))
            memcpy(table->order, state->order, MAX_RANK);
    }
    return table;
}

static struct node *restore(struct graph *graph, const struct restoring *restoring, struct node *state)
{
    struct node *backup = find_backup(restoring, whole_name(graph, state));
    if (!backup)
        return undo_puts(graph, restoring, state);
    struct node *copy = build_copy(graph, backup, state->type.dtype);
    if (copy)
        memcpy(copy->order, state->order, MAX_RANK);
    return copy;
}

static struct node *read_restored(struct graph *graph, struct node *node, void *context)
{
    struct restoring *restoring = context;
    for (int i = 0; i < node->n_inputs; i++) {
        if (node->inputs[i]->op != OP_STATE)
            continue;
        void **slot = map_slot(&restoring->restored, &node->inputs[i], sizeof(struct node *));
        *slot = *slot ? *slot : restore(graph, restoring, node->inputs[i]);
        node->inputs[i] = *slot ? *slot : node->inputs[i];
    }
    return NULL;
}

static int compare_backups_first(const void *a, const void *b)
{
    const struct node *nodes[] = {*(struct node *const *)a, *(struct node *const *)b};
    int difference = (nodes[1]->op == OP_STATE) - (nodes[0]->op == OP_STATE);
    return difference ? difference : nodes[0]->id - nodes[1]->id;
}

static void restore_states(struct graph *graph)
{
    struct restoring restoring = {0};
    size_t n_kept = 0;
    for (size_t i = 0; i < graph->outputs.count; i++) {
        struct graph_output output = graph->outputs.items[i];
        if (output.state && output.state->attributes.constant.role == ROLE_BACKUP) {
            const char *name = output.state->name;
            *map_slot(&restoring.backups, name, (size_t)(strrchr(name, '|') - name)) = output.state;
            continue;
        }
        if (output.state)
            *map_slot(&restoring.puts, &output.state, sizeof(struct node *)) = output.node;
        graph->outputs.items[n_kept++] = output;
    }
    graph->outputs.count = n_kept;
    qsort(graph->nodes.items, graph->nodes.count, sizeof(struct node *), compare_backups_first);
    graph_remove_dead(graph);
    graph_rewrite(graph, read_restored, &restoring);
    map_release(&restoring.backups);
    map_release(&restoring.puts);
    map_release(&restoring.restored);
}

static struct node *read_earlier_count(struct graph *graph, struct node *node, void *counter)
{
    for (int i = 0; i < node->n_inputs; i++)
        if (node->inputs[i] == counter)
            node->inputs[i] = build_with_scalar(graph, OP_SUB, counter, 1);
    return NULL;
}

/* A model that only counts its runs, for its random numbers, needs no backup. */
void repeat_last_run(struct graph *graph)
{
    size_t n_results = graph_count_results(graph);
    if (changes_model_state(graph)) {
        restore_states(graph);
    } else if (n_results < graph->outputs.count) {
        graph->outputs.count = n_results;
        graph_rewrite(graph, read_earlier_count, graph->outputs.items[n_results].state);
    }
}
