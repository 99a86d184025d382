#include "passes/unpad/lookups.h"

#include "ir/extents/regroup.h"
#include "passes/unpad/row_rules.h"

static struct node **slot_of(struct map *known, const void *subject, const struct live_rows *rows,
                             int64_t number)
{
    const int64_t key[] = {(intptr_t)subject, (intptr_t)rows, number};
    return (struct node **)map_slot(known, key, sizeof key);
}

static struct factor factor_of_rows(struct graph *graph, const struct live_rows *rows, int which)
{
    return factor_of_word(graph, graph_sizes_input(graph), rows->capacities[which], rows->words[which]);
}

/* For each padded row, the number of the live one that it is or repeats. */
static struct node *live_numbers(struct graph *graph, const struct live_rows *rows)
{
    struct factor inner = factor_of_rows(graph, rows, 1);
    struct node *outer = live_places(graph, factor_of_rows(graph, rows, 0), 0, 2);
    outer = inner.size ? build_binary(graph, OP_MUL, outer, inner.size) : outer;
    return build_binary(graph, OP_ADD, outer, live_places(graph, inner, 1, 2));
}

/* A view that changes nothing is its operand, which keeps what it has. */
static struct node *with_rows(struct node *view, const struct node *operand, struct live_axes live)
{
    if (view && view != operand)
        view->live = live;
    return view;
}

static struct node *look_up(struct graph *graph, struct node *table, struct node *places, int axis)
{
    struct node *found = look_up_within(graph, table, places, axis);
    if (found)
        found->fits_fp16 = node_under_views(table)->fits_fp16;
    return found;
}

/* Looks up whole rows. `from` is x's, and `to` the result's; they have the same axes, and one has no rows. */
static struct node *move_rows(struct graph *graph, struct node *x, struct node *places, struct live_axes from,
                              struct live_axes to)
{
    int64_t order[MAX_RANK], back[MAX_RANK], capacity = places ? type_count(&places->type) : 1;
    int at = 0;
    for (unsigned wanted = 2; wanted-- > 0;)
        for (int axis = 0; axis < x->type.rank; axis++)
            if ((from.axes >> axis & 1) == wanted)
                back[axis] = at, order[at++] = axis;
    unsigned front = (1U << __builtin_popcount(from.axes)) - 1;
    struct node *turned =
        with_rows(build_transpose(graph, x, order), x, (struct live_axes){from.rows, front});
    struct node *table = with_rows(build_reshape(graph, turned, 2, (int64_t[]){capacity, -1}), turned,
                                   (struct live_axes){from.rows, 1});
    struct node *found = with_rows(look_up(graph, table, places, 0), NULL, (struct live_axes){to.rows, 1});
    if (!found)
        return NULL;
    struct node *shaped = with_rows(build_reshape(graph, found, turned->type.rank, turned->type.dims), found,
                                    (struct live_axes){to.rows, front});
    return with_rows(build_transpose(graph, shaped, back), shaped, to);
}

struct node *build_unpadded(struct graph *graph, struct map *known, struct node *x, struct live_axes live)
{
    if (!x || !rows_have_gaps(live.rows))
        return x;
    struct node *made = *slot_of(known, x, live.rows, live.axes),
                *places = *slot_of(known, NULL, live.rows, 0);
    if (made)
        return made;
    if (!places) {
        struct factor factors[] = {factor_of_rows(graph, live.rows, 0), factor_of_rows(graph, live.rows, 1)};
        places = padded_places(graph, every_place(graph, live.rows->count.capacity, 0, 1), factors, 2);
        *slot_of(known, NULL, live.rows, 0) = places;
    }
    made = move_rows(graph, x, places, (struct live_axes){NULL, live.axes}, live);
    return *slot_of(known, x, live.rows, live.axes) = made;
}

/* Without gaps the tensor keeps its axes, and so its layout. */
static struct node *repeat_last_row(struct graph *graph, struct node *x, struct node *numbers)
{
    int axis = __builtin_ctz(x->live.axes);
    int64_t each = x->type.dims[axis] / x->live.rows->count.capacity;
    numbers = build_reshape(graph, numbers, 2, (int64_t[]){-1, 1});
    if (each > 1)
        numbers = build_binary(graph, OP_ADD, build_with_scalar(graph, OP_MUL, numbers, (double)each),
                               every_place(graph, each, 1, 2));
    return look_up(graph, x, build_reshape(graph, numbers, 1, (int64_t[]){-1}), axis);
}

struct node *build_padded(struct graph *graph, struct map *known, struct node *x)
{
    const struct live_rows *rows = x->live.rows;
    if (!rows)
        return x;
    struct node *made = *slot_of(known, x, NULL, 0);
    if (made)
        return made;
    struct node *numbers = live_numbers(graph, rows);
    made = rows_have_gaps(rows)
               ? move_rows(graph, x, numbers, x->live, (struct live_axes){NULL, x->live.axes})
               : repeat_last_row(graph, x, numbers);
    return *slot_of(known, x, NULL, 0) = made;
}
