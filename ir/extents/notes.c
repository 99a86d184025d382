#include "ir/extents/notes.h"

#include "ir/extents/table.h"

#include <string.h>

/* The mean is exact for a product of sizes. */
static struct live_count count_of(struct graph *graph, const struct extent *extent, int64_t capacity)
{
    struct extent_table *table = graph->extents;
    struct point middle = {0};
    for (uint32_t i = 0; i < table->n_ranges; i++) {
        const struct size_range *range = &table->ranges[i];
        middle.sizes[i] = range->least + (range->most - range->least) / range->step / 2 * range->step;
    }
    const struct extent *missing = extent_subtract(graph, extent_number(graph, (double)capacity), extent);
    return missing ? (struct live_count){1 + extent_word(graph, missing), capacity,
                                         (int64_t)extent_at(table, extent, &middle)}
                   : (struct live_count){0};
}

static void list_rows(struct graph *graph, const struct padded *value, live_rows_list *known)
{
    const uint32_t *words = value->node->sizes.words;
    const int64_t *dims = value->node->type.dims;
    struct live_rows rows = {{dims[0], words[1] ? dims[1] : 1}, {words[0], words[1]}};
    for (size_t i = 0; i < known->count; i++)
        if (!memcmp(&known->items[i], &rows, offsetof(struct live_rows, count)))
            return;
    const struct extent *count = axis_extent(graph, value, 0);
    if (words[1]) {
        rows.length = count_of(graph, axis_extent(graph, value, 1), dims[1]);
        count = extent_apply(graph, FORMULA_MULTIPLY, count, axis_extent(graph, value, 1));
    }
    rows.count = count_of(graph, count, rows.capacities[0] * rows.capacities[1]);
    LIST_PUSH(*known, rows);
}

void note_padding(struct graph *graph, const struct padded *value, live_rows_list *known)
{
    struct node *node = value->node;
    int64_t varying = varying_axes(value);
    bool is_plain = value->is_data && varying && graph->mode == GRAPH_INFERENCE;
    for (const struct padded_axis *axis = value->axes; axis < value->axes + node->type.rank; axis++) {
        if (axis->n_parts && axis->is_zero)
            node->padding = MAX(node->padding, PADDING_NEEDED);
        is_plain &= !axis->n_parts || (axis->n_parts == 1 && axis->parts[0]->least > 0);
    }
    if (!is_plain || node->padding != PADDING_UNKNOWN)
        return;
    node->padding = PADDING_FREE;
    for (int axis = 0; axis < node->type.rank; axis++)
        node->sizes.words[axis] =
            varying >> axis & 1 ? 1 + extent_word(graph, value->axes[axis].parts[0]) : 0;
    if (!(varying >> 2))
        list_rows(graph, value, known);
}
