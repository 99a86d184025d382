/* Who reads each root, and which shared values are better computed again by each reader than stored. */
#include "passes/fusion/grouping.h"
#include "passes/layout/orders.h"

#include <stdlib.h>

/* Costs, in bytes of memory traffic that take as long. */
static const double operation_cost = 0.08, launch_cost = 3e6, sector_bytes = 32;

/* Fewer cost less than a launch, whatever they compute. */
enum { FEWEST_LOOKUPS = 1 << 17 };

/* How many elements of the node the launch fetches; 0 if it does not read it. */
static double evaluations_in(const struct grouping *grouping, const struct group *group,
                             const struct node *node)
{
    double most = 0;
    for (size_t i = 0; i < group->members.count; i++) {
        const struct expression *expression = &grouping->expressions[group->members.items[i].node->id];
        for (size_t j = 0; j < expression->sources.count; j++)
            if (expression->sources.items[j].node == node)
                most = MAX(most, expression->sources.items[j].evaluations);
    }
    return most;
}

struct readers *find_readers(const struct grouping *grouping)
{
    struct readers *readers = allocate(grouping->graph->nodes.count, sizeof *readers);
    for (size_t index = 0; index < grouping->fusion->groups.count; index++) {
        const struct group *group = &grouping->fusion->groups.items[index];
        for (size_t i = 0; i < group->members.count; i++) {
            const struct expression *expression = &grouping->expressions[group->members.items[i].node->id];
            for (size_t j = 0; j < expression->sources.count; j++) {
                int id = expression->sources.items[j].node->id;
                struct readers *list = &readers[id];
                if (grouping->fusion->group_of[id] != (int)index &&
                    (!list->groups.count || list->groups.items[list->groups.count - 1] != (int)index))
                    LIST_PUSH(list->groups, (int)index);
            }
        }
    }
    return readers;
}

void release_readers(const struct grouping *grouping, struct readers *readers)
{
    for (size_t id = 0; id < grouping->graph->nodes.count; id++)
        free(readers[id].groups.items);
    free(readers);
}

/* What storing the node costs, less what computing it again in each reader would. */
static double gain_of_recomputing(const struct grouping *grouping, const struct node *node,
                                  const struct expression *expression, const struct readers *readers)
{
    const struct fusion *fusion = grouping->fusion;
    const struct group *own = &fusion->groups.items[fusion->group_of[node->id]];
    double bytes = (double)type_bytes(&node->type), gain = bytes + launch_cost;
    for (size_t i = 0; i < own->members.count; i++) {
        const struct node *other = own->members.items[i].node;
        if (other != node && fusion->stored[other->id])
            gain = bytes;
    }
    for (size_t i = 0; gain > bytes && i < expression->sources.count;
         i++) /* the launch goes, and its reads */
        gain += (double)type_bytes(&expression->sources.items[i].node->type);
    for (size_t i = 0; i < readers->groups.count; i++) {
        const struct group *reader = &fusion->groups.items[readers->groups.items[i]];
        double evaluations = evaluations_in(grouping, reader, node);
        gain += bytes - operation_cost * expression->n_operations * evaluations;
        for (size_t j = 0; j < expression->sources.count; j++) {
            const struct node *source = expression->sources.items[j].node;
            double source_bytes = (double)type_bytes(&source->type);
            double fetched_bytes = MIN(source_bytes, sector_bytes * expression->sources.items[j].evaluations);
            gain -= (evaluations_in(grouping, reader, source) > 0 ? 0 : fetched_bytes) +
                    (fusion->stored[source->id] ? 0 : source_bytes) + operation_cost * evaluations;
        }
    }
    return gain;
}

/* By node id, how many of its elements are fetched by lookups. The caller frees. */
static int64_t *count_lookups(const struct graph *graph)
{
    int64_t *counts = allocate(graph->nodes.count, sizeof *counts);
    FOR_NODES (node, graph)
        if (node->op == OP_GATHER)
            counts[node_under_views(node->inputs[0])->id] += type_count(&node->type);
    return counts;
}

/* An upsampling fetches each element for several taps of several results, so work on its operand is done
 * before it. Two taps along its own first axis are the exception: that result is large, and quick to compute.
 */
static bool precedes_upsampling(const struct node *node, const struct expression *expression,
                                int64_t n_lookups)
{
    bool changes_layout = node->op == OP_COPY && innermost_axis(node) != innermost_axis(node->inputs[0]);
    return n_lookups >= MAX(3 * type_count(&node->type), FEWEST_LOOKUPS) &&
           (changes_layout || expression->n_operations > (expression->looks_up ? 8 : 2));
}

/* Storing it there costs no launch, and every block of a reader would repeat the work. */
static bool follows_matvec(const struct fusion *fusion, const struct node *node)
{
    return is_matvec(fusion->groups.items[fusion->group_of[node->id]].members.items[0].node);
}

bool choose_recomputed(struct grouping *grouping)
{
    struct readers *readers = find_readers(grouping);
    int64_t *n_lookups = count_lookups(grouping->graph);
    bool any = false;
    FOR_NODES (node, grouping->graph) {
        if (grouping->roots.roles[node->id] == ROLE_SHARED && readers[node->id].groups.count &&
            !follows_matvec(grouping->fusion, node)) {
            struct expression expression = read_expression(&grouping->roots, node);
            if (!expression.loops && expression.n_operations <= 24 &&
                !precedes_upsampling(node, &expression, n_lookups[node->id]) &&
                gain_of_recomputing(grouping, node, &expression, &readers[node->id]) > 0) {
                any = grouping->roots.recomputed[node->id] = true;
                grouping->roots.roles[node->id] = ROLE_INLINE;
                grouping->fusion->stored[node->id] = false;
            }
            free(expression.sources.items);
        }
    }
    release_readers(grouping, readers);
    free(n_lookups);
    return any;
}
