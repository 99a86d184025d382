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

struct node *build_search(struct graph *graph, struct node *sorted, struct node *values)
{
    return graph_add(graph, OP_SEARCH, (struct node *[]){sorted, values}, 2, NULL, NULL);
}
