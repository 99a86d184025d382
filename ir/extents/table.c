/* Keeps each extent once, and finds its bounds. */
#include "ir/extents/table.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* An extent that neither rises nor falls is evaluated at every size, up to this many. */
enum { MOST_POINTS = 1 << 18 };

static void release_table(void *table)
{
    map_release(&((struct extent_table *)table)->known);
    free((void *)((struct extent_table *)table)->words.items);
    free(table);
}

static struct extent_table *table_of(struct graph *graph)
{
    if (!graph->extents) {
        graph->extents = allocate(1, sizeof *graph->extents);
        arena_adopt(&graph->arena, graph->extents, release_table);
    }
    return graph->extents;
}

struct point corner_point(const struct extent_table *table, bool largest)
{
    struct point point = {0};
    for (uint32_t i = 0; i < table->n_ranges; i++)
        point.sizes[i] = largest ? table->ranges[i].most : table->ranges[i].least;
    return point;
}

double count_points(const struct extent_table *table, unsigned ranges)
{
    double count = 1;
    for (uint32_t i = 0; i < table->n_ranges; i++)
        if (ranges >> i & 1)
            count *=
                (double)(table->ranges[i].most - table->ranges[i].least) / (double)table->ranges[i].step + 1;
    return count;
}

bool next_point(const struct extent_table *table, unsigned ranges, struct point *point)
{
    for (uint32_t i = 0; i < table->n_ranges; i++) {
        if (!(ranges >> i & 1))
            continue;
        point->sizes[i] += table->ranges[i].step;
        if (point->sizes[i] <= table->ranges[i].most)
            return true;
        point->sizes[i] = table->ranges[i].least;
    }
    return false;
}

static double evaluate(const struct extent_table *table, const struct extent *extent,
                       const struct point *point)
{
    struct known_extent *known = (struct known_extent *)extent;
    if (!extent->a)
        return extent->op == FORMULA_SIZE ? (double)point->sizes[(int)extent->number] : extent->number;
    if (known->stamp != table->stamp) {
        known->value =
            formula_apply(extent->op, evaluate(table, extent->a, point), evaluate(table, extent->b, point));
        known->stamp = table->stamp;
    }
    return known->value;
}

double extent_at(struct extent_table *table, const struct extent *extent, const struct point *point)
{
    table->stamp++;
    return evaluate(table, extent, point);
}

static void find_trend(struct extent *extent)
{
    const struct extent *a = extent->a, *b = extent->b;
    bool scales = extent->op == FORMULA_MULTIPLY || extent->op == FORMULA_DIVIDE;
    bool follows_both = extent->op == FORMULA_MULTIPLY ? a->least >= 0 && b->least >= 0
                                                       : !scales && extent->op != FORMULA_POWER;
    if (follows_both) {
        extent->rises = a->rises && b->rises;
        extent->falls = a->falls && b->falls;
    } else if (!extent_varies(b) && (scales || a->least >= 0)) {
        extent->rises = b->number > 0 ? a->rises : a->falls;
        extent->falls = b->number > 0 ? a->falls : a->rises;
    }
}

static void take_in(struct extent *extent, double value)
{
    extent->least = isnan(value) ? -INFINITY : fmin(extent->least, value);
    extent->most = isnan(value) ? INFINITY : fmax(extent->most, value);
}

/* Interval arithmetic: each operation is monotonic in each operand, away from a pole. */
static void bound_by_operands(struct extent *extent)
{
    const struct extent *a = extent->a, *b = extent->b;
    for (int corner = 0; corner < 4; corner++)
        take_in(extent,
                formula_apply(extent->op, corner & 1 ? a->most : a->least, corner & 2 ? b->most : b->least));
    if ((extent->op == FORMULA_DIVIDE && b->least <= 0 && b->most >= 0) ||
        (extent->op == FORMULA_POWER && a->least <= 0))
        take_in(extent, NAN);
}

static void find_bounds(struct extent_table *table, struct extent *extent)
{
    struct point point = corner_point(table, false), largest = corner_point(table, true);
    extent->least = INFINITY;
    extent->most = -INFINITY;
    if (extent->rises || extent->falls) {
        take_in(extent, extent_at(table, extent, &point));
        take_in(extent, extent_at(table, extent, &largest));
    } else if (count_points(table, extent->ranges) > MOST_POINTS) {
        bound_by_operands(extent);
    } else {
        do
            take_in(extent, extent_at(table, extent, &point));
        while (next_point(table, extent->ranges, &point));
    }
}

static void describe(struct extent *extent)
{
    const struct extent *a = extent->a, *b = extent->b;
    if (!a) {
        extent->ranges = extent->op == FORMULA_SIZE ? 1U << (int)extent->number : 0;
        extent->is_whole = isfinite(extent->number) && extent->number == floor(extent->number);
        extent->rises = true;
        extent->falls = !extent->ranges;
        return;
    }
    extent->ranges = a->ranges | b->ranges;
    extent->is_whole = extent->op == FORMULA_FLOOR || extent->op == FORMULA_CEIL ||
                       (a->is_whole && b->is_whole && extent->op != FORMULA_DIVIDE &&
                        (extent->op != FORMULA_POWER || b->least >= 0));
    find_trend(extent);
}

const struct extent *intern_extent(struct graph *graph, struct extent model)
{
    struct extent_table *table = table_of(graph);
    double key[] = {model.op, model.a ? model.a->id : 0, model.b ? model.b->id : 0, model.number + 0.0};
    struct known_extent *known = map_get(&table->known, key, sizeof key);
    if (!known) {
        model.id = (int)table->known.count;
        known = arena_copy(&graph->arena, &(struct known_extent){model}, sizeof *known);
        *map_slot(&table->known, key, sizeof key) = known;
        describe(&known->extent);
        find_bounds(table, &known->extent);
    }
    const struct extent *extent = &known->extent;
    return extent_varies(extent) && extent->least == extent->most ? extent_number(graph, extent->least)
                                                                  : extent;
}

const struct extent *extent_number(struct graph *graph, double number)
{
    return intern_extent(graph, (struct extent){FORMULA_NUMBER, .number = number + 0.0});
}

static void add_sizes_input(struct graph *graph)
{
    struct node *sizes =
        graph_add(graph, OP_INPUT, NULL, 0, NULL, &(struct type){DTYPE_I32, 1, {MOST_FORMULAS}});
    if (!sizes)
        return;
    sizes->name = SIZES_INPUT;
    graph->inputs.count--;
    graph->extents->sizes = sizes;
}

/* With a step the size is step * k + rest, so that dividing it by a factor of the step is exact algebra. */
const struct extent *extent_of_range(struct graph *graph, const struct size_range *range,
                                     struct range_cut *cut)
{
    struct extent_table *table = table_of(graph);
    if (table->n_ranges == MOST_RANGES) {
        graph_fail(graph, "there are more than %d ranges, which is the limit", MOST_RANGES);
        return NULL;
    }
    if (!table->sizes)
        add_sizes_input(graph);
    table->cut = cut;
    table->ranges[table->n_ranges] = *range;
    const struct extent *size =
        intern_extent(graph, (struct extent){FORMULA_SIZE, .number = table->n_ranges++});
    const struct extent *steps = extent_floor_divide(graph, size, extent_number(graph, (double)range->step));
    return extent_with(graph, FORMULA_ADD, extent_with(graph, FORMULA_MULTIPLY, steps, (double)range->step),
                       (double)(range->least % range->step));
}

uint32_t extent_word(struct graph *graph, const struct extent *extent)
{
    struct known_extent *known = (struct known_extent *)extent;
    if (!known->word && extent->a) {
        extent_word(graph, extent->a);
        extent_word(graph, extent->b);
    }
    if (!known->word) {
        LIST_PUSH(graph->extents->words, extent);
        known->word = (uint32_t)graph->extents->words.count;
    }
    if (known->word > MOST_FORMULAS)
        graph_fail(graph, "the model computes more than %d numbers from its ranges, which is the limit",
                   MOST_FORMULAS);
    return MIN(known->word, MOST_FORMULAS) - 1;
}
