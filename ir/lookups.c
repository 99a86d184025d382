#include "ir/lookups.h"

struct node *build_scatter_reduce(struct graph *graph, struct node *updates, struct node *indices,
                                  int64_t rows, enum scatter_reduction reduction)
{
    union attributes attributes = {0};
    attributes.scatter.rows = rows;
    attributes.scatter.reduction = reduction;
    return graph_add(graph, OP_SCATTER_REDUCE, (struct node *[]){updates, indices}, 2, &attributes, NULL);
}

struct node *build_scattered_elements(struct graph *graph, struct node *table, struct node *indices)
{
    if (!table || !(indices = build_cast(graph, indices, DTYPE_I64)))
        return NULL;
    int64_t outer = table->type.dims[0], rows = table->type.dims[1], inner = table->type.dims[2];
    struct node *inside =
        build_with_scalar(graph, OP_MINIMUM, build_unary(graph, OP_RELU, indices), (double)rows - 1);
    struct node *places = build_iota(graph, &(struct type){DTYPE_I64, 3, {outer, 1, 1}}, 0);
    places = build_binary(graph, OP_ADD, build_with_scalar(graph, OP_MUL, places, (double)rows), inside);
    places = build_binary(graph, OP_ADD, build_with_scalar(graph, OP_MUL, places, (double)inner),
                          build_iota(graph, &(struct type){DTYPE_I64, 3, {1, 1, inner}}, 2));
    struct node *elements = build_gather(graph, build_reshape(graph, table, 1, (int64_t[]){-1}), places, 0);
    return build_where(graph, build_binary(graph, OP_EQUAL, inside, indices), elements,
                       build_scalar(graph, table->type.dtype, 0));
}

/* Each round halves the range that the answer is in, which starts at `low` and has `left` more places. */
struct node *build_search(struct graph *graph, struct node *sorted, struct node *values)
{
    if (!sorted || !values)
        return NULL;
    int64_t batch = sorted->type.dims[0], length = sorted->type.dims[1];
    struct node *starts = build_with_scalar(
        graph, OP_MUL, build_iota(graph, &(struct type){DTYPE_I32, 2, {batch, 1}}, 0), (double)length);
    struct node *flat = build_reshape(graph, sorted, 1, (int64_t[]){batch * length}), *low = starts;
    for (int64_t left = length; left > 0; left /= 2) {
        int64_t half = (left + 1) / 2;
        struct node *tried =
            build_gather(graph, flat, build_with_scalar(graph, OP_ADD, low, (double)half - 1), 0);
        low = build_where(graph, build_binary(graph, OP_LESS, tried, values),
                          build_with_scalar(graph, OP_ADD, low, (double)half), low);
    }
    return build_broadcast(graph, build_binary(graph, OP_SUB, low, starts), 2,
                           (int64_t[]){batch, values->type.dims[1]});
}
