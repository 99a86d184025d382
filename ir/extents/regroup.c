#include "ir/extents/regroup.h"

struct factor factor_of_word(struct graph *graph, struct node *sizes, int64_t capacity, uint32_t word)
{
    return (struct factor){
        capacity, word ? build_reshape(graph, build_slice(graph, sizes, 0, word - 1, 1, 1), 0, NULL) : NULL};
}

struct node *every_place(struct graph *graph, int64_t capacity, int axis, int rank)
{
    struct type line = {DTYPE_I32, rank, {1, 1, 1, 1, 1, 1, 1, 1}};
    line.dims[axis] = capacity;
    return build_iota(graph, &line, axis);
}

/* No step is on scalars alone, which could take a launch of its own. */
struct node *live_places(struct graph *graph, struct factor factor, int axis, int rank)
{
    struct node *places = every_place(graph, factor.capacity, axis, rank);
    if (!factor.size)
        return places;
    places = build_binary(graph, OP_MINIMUM, build_with_scalar(graph, OP_ADD, places, 1), factor.size);
    return build_with_scalar(graph, OP_SUB, places, 1);
}

static struct node *size_of(struct graph *graph, struct factor factor)
{
    return factor.size ? factor.size : build_integer(graph, DTYPE_I32, factor.capacity);
}

/* Once only the outermost factor is left to vary, its padding comes after every live entry. */
struct node *padded_places(struct graph *graph, struct node *numbers, const struct factor *factors, int count)
{
    int first = 1;
    while (first < count && !factors[first].size)
        first++;
    struct node *places = NULL;
    double stride = 1;
    for (int i = count - 1; i >= first; i--) {
        struct node *size = size_of(graph, factors[i]);
        struct node *part =
            build_with_scalar(graph, OP_MUL, build_binary(graph, OP_REM, numbers, size), stride);
        places = places ? build_binary(graph, OP_ADD, places, part) : part;
        numbers = build_binary(graph, OP_DIV, numbers, size);
        stride *= (double)factors[i].capacity;
    }
    return places ? build_binary(graph, OP_ADD, places, build_with_scalar(graph, OP_MUL, numbers, stride))
                  : numbers;
}

/* has_valid_indices knows this form. */
struct node *look_up_within(struct graph *graph, struct node *table, struct node *indices, int axis)
{
    if (!table)
        return NULL;
    indices = build_unary(graph, OP_RELU, build_cast(graph, indices, DTYPE_I32));
    return build_gather(graph, table,
                        build_with_scalar(graph, OP_MINIMUM, indices, (double)table->type.dims[axis] - 1),
                        axis);
}

struct node *look_up_regrouped(struct graph *graph, struct node *x, const struct factor *from, int n_from,
                               const struct factor *to, int n_to)
{
    int64_t dims[MAX_RANK], table[] = {-1, 1};
    int rank = n_to;
    for (int axis = 0; axis < rank; axis++)
        dims[axis] = to[axis].capacity;
    for (; n_from > 1 && n_to > 1 && !from[n_from - 1].size && !to[n_to - 1].size &&
           from[n_from - 1].capacity == to[n_to - 1].capacity;
         n_from--)
        table[1] *= to[--n_to].capacity;
    struct node *numbers = n_to ? live_places(graph, to[0], 0, n_to) : build_integer(graph, DTYPE_I32, 0);
    for (int axis = 1; axis < n_to; axis++)
        numbers = build_binary(graph, OP_ADD, build_binary(graph, OP_MUL, numbers, size_of(graph, to[axis])),
                               live_places(graph, to[axis], axis, n_to));
    x = build_reshape(graph, x, n_to < rank ? 2 : 1, table);
    return build_reshape(graph, look_up_within(graph, x, padded_places(graph, numbers, from, n_from), 0),
                         rank, dims);
}
