/* Comparisons of extents, which go by the bounds of their difference, or else try every size. */
#include "ir/extents/table.h"

#include <inttypes.h>
#include <string.h>

enum { MOST_TRIED = 1 << 22, MOST_CHANGES = 4 };

struct comparison {
    struct graph *graph;
    const struct extent *difference;
    enum relation relation;
};

static bool relates(double difference, enum relation relation)
{
    return relation == IS_EQUAL ? difference == 0 : relation == IS_AT_MOST ? difference <= 0 : difference < 0;
}

static bool holds_at(const struct comparison *comparison, const struct point *point)
{
    return relates(extent_at(comparison->graph->extents, comparison->difference, point),
                   comparison->relation);
}

bool extent_always(struct graph *graph, const struct extent *a, enum relation relation,
                   const struct extent *b)
{
    if (!a || !b || a == b)
        return a && b && relation != IS_BELOW;
    if (a->most < b->least || a->least > b->most)
        return a->most < b->least && relation != IS_EQUAL;
    if (relation == IS_EQUAL && extent_varies(a) != extent_varies(b))
        return false;
    const struct extent *difference = extent_subtract(graph, a, b);
    return relates(difference->least, relation) && relates(difference->most, relation);
}

enum search { FOUND, NOWHERE, TOO_MANY };

static enum search find_point(const struct comparison *comparison, bool wanted, struct point *point)
{
    const struct extent_table *table = comparison->graph->extents;
    *point = corner_point(table, false);
    for (int tried = 0; tried < MOST_TRIED; tried++) {
        if (holds_at(comparison, point) == wanted)
            return FOUND;
        if (!next_point(table, comparison->difference->ranges, point))
            return NOWHERE;
    }
    *point = corner_point(table, true);
    return holds_at(comparison, point) == wanted ? FOUND : TOO_MANY;
}

static const char *point_name(struct graph *graph, unsigned ranges, const struct point *point)
{
    const char *name = "";
    for (uint32_t i = 0; i < graph->extents->n_ranges; i++)
        if (ranges >> i & 1)
            name = arena_format(&graph->arena, "%s%s%s=%" PRId64, name, *name ? " " : "",
                                graph->extents->ranges[i].name, point->sizes[i]);
    return name;
}

/* Goes from one point to the other a range at a time, and cuts the range along which the answer changes. */
static void ask_for_cut(const struct comparison *comparison, struct point point, const struct point *other)
{
    const struct extent_table *table = comparison->graph->extents;
    bool answer = holds_at(comparison, &point);
    uint32_t along = 0;
    for (point.sizes[0] = other->sizes[0]; holds_at(comparison, &point) == answer;
         point.sizes[along] = other->sizes[along])
        along++;
    const struct size_range *range = &table->ranges[along];
    int n_changes = 0;
    point.sizes[along] = range->least;
    for (answer = holds_at(comparison, &point);
         n_changes <= MOST_CHANGES && next_point(table, 1U << along, &point);)
        if (holds_at(comparison, &point) != answer) {
            answer = !answer;
            n_changes++;
            table->cut->last = point.sizes[along] - range->step;
        }
    if (n_changes <= MOST_CHANGES)
        memcpy(table->cut->name, range->name, sizeof range->name);
}

bool extent_decide(struct graph *graph, const struct extent *a, enum relation relation,
                   const struct extent *b, bool *holds)
{
    *holds = extent_always(graph, a, relation, b);
    if (!a || !b || *holds || extent_always(graph, b, relation == IS_BELOW ? IS_AT_MOST : IS_BELOW, a) ||
        (relation == IS_EQUAL && extent_always(graph, a, IS_BELOW, b)))
        return a && b;
    struct comparison comparison = {graph, extent_subtract(graph, a, b), relation};
    struct point yes, no;
    enum search for_yes = find_point(&comparison, true, &yes), for_no = find_point(&comparison, false, &no);
    *holds = for_no == NOWHERE;
    if (for_yes == NOWHERE || for_no == NOWHERE)
        return true;
    if (for_yes == TOO_MANY || for_no == TOO_MANY)
        return graph_fail(graph, "a comparison depends on more sizes than can be tried; narrow the ranges");
    if (graph->extents->cut)
        ask_for_cut(&comparison, yes, &no);
    unsigned ranges = comparison.difference->ranges;
    return graph_fail(
        graph,
        "a comparison holds at %s but not at %s, and changes too often for a range; list the sizes, "
        "or give the range a step, as in 32..512:32",
        point_name(graph, ranges, &yes), point_name(graph, ranges, &no));
}

bool extent_require(struct graph *graph, const struct extent *a, enum relation relation,
                    const struct extent *b, const char *problem)
{
    if (!a || !b || extent_always(graph, a, relation, b))
        return a && b;
    struct comparison comparison = {graph, extent_subtract(graph, a, b), relation};
    struct point point;
    enum search search = find_point(&comparison, false, &point);
    if (search != FOUND)
        return search == NOWHERE ||
               graph_fail(graph, "%s, perhaps: that depends on more sizes than can be tried", problem);
    unsigned ranges = a->ranges | b->ranges;
    return graph_fail(graph, "%s%s%s", problem, ranges ? " at " : "", point_name(graph, ranges, &point));
}

const char *extent_name(struct graph *graph, const struct extent *extent)
{
    return extent_varies(extent) ? arena_format(&graph->arena, "%.15g..%.15g", extent->least, extent->most)
                                 : arena_format(&graph->arena, "%.15g", extent->number);
}
