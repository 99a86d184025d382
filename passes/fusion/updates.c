/* In-place updates: a state's next value is written into the state's buffer, once every reader of the old
 * value is done. */
#include "passes/fusion/grouping.h"
#include "passes/rewrite.h"

#include <string.h>

/* A thread loads before it stores, so it is enough that no thread needs an element that another one writes.
 */
static bool reads_safely(const struct group *group, const struct member *reader, const struct source *source,
                         const struct member *update)
{
    struct type space = space_of(reader->node);
    if (source->axes != (1u << space.rank) - 1)
        return false;
    bool reads_kept = reader->kept_only && !is_parallel_reduction(reader->node);
    return reader->node == update->node || (!group->revisits && reads_kept == update->kept_only);
}

static bool member_allows(const struct grouping *grouping, const struct group *group,
                          const struct member *reader, const struct member *update)
{
    const struct expression *expression = &grouping->expressions[reader->node->id];
    for (size_t i = 0; i < expression->sources.count; i++)
        if (expression->sources.items[i].node == grouping->replaces[update->node->id] &&
            !reads_safely(group, reader, &expression->sources.items[i], update))
            return false;
    return true;
}

bool can_overwrite(const struct grouping *grouping, const struct group *group, const struct member *update)
{
    for (size_t i = 0; i < group->members.count; i++)
        if (!member_allows(grouping, group, &group->members.items[i], update))
            return false;
    return member_allows(grouping, group, update, update);
}

static bool is_safe(const struct grouping *grouping, const struct node *next)
{
    int index = grouping->fusion->group_of[next->id];
    const struct group *group = &grouping->fusion->groups.items[index];
    const struct member *member = group->members.items;
    while (member->node != next)
        member++;
    return grouping->last_reader[grouping->replaces[next->id]->id] - 1 <= index &&
           can_overwrite(grouping, group, member);
}

void update_in_place(struct grouping *grouping)
{
    struct graph *graph = grouping->graph;
    struct fusion *fusion = grouping->fusion;
    for (size_t i = graph_count_results(graph); i < graph->outputs.count; i++) {
        struct graph_output *update = &graph->outputs.items[i];
        if (!type_count(&update->state->type) || update->node->op == OP_PUT)
            continue;
        struct node *next = update->node;
        graph->layer = next->layer;
        if (!is_safe(grouping, next) && (next = build_copy(graph, next, next->type.dtype))) {
            memcpy(next->order, update->node->order, MAX_RANK);
            fusion->homes[next->id] = fusion->homes[update->state->id];
            fusion->stored[next->id] = true;
            grouping->expressions[next->id] = read_expression(&grouping->roots, next);
            open_group_for(grouping, next);
            update->node = next;
        }
        fusion->homes[update->node->id] = fusion->homes[update->state->id];
    }
}
