#include "ir/lookups.h"

#include "ir/extents/shapes.h"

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
    struct node *last =
        build_extent(graph, extent_with(graph, FORMULA_ADD, extent_of(graph, table, 1), -1), DTYPE_I64);
    struct node *inside = build_binary(graph, OP_MINIMUM, build_unary(graph, OP_RELU, indices), last);
    struct node *places = build_positions_in(graph, table, 0);
    for (int axis = 1; axis < 3; axis++) {
        places = build_binary(graph, OP_MUL, places,
                              build_extent(graph, extent_of(graph, table, axis), DTYPE_I64));
        places =
            build_binary(graph, OP_ADD, places, axis == 1 ? inside : build_positions_in(graph, table, 2));
    }
    struct node *elements = build_gather(graph, build_reshape(graph, table, 1, (int64_t[]){-1}), places, 0);
    return build_where(graph, build_binary(graph, OP_EQUAL, inside, indices), elements,
                       build_scalar(graph, table->type.dtype, 0));
}

struct node *build_zero_state(struct graph *graph, const char *name, const struct type *type,
                              enum constant_role role)
{
    static const int64_t zero;
    union attributes attributes = {0};
    struct tensor scalar = tensor_wrap(&(struct type){type->dtype}, &zero);
    attributes.constant.value = tensor_broadcast(&scalar, type);
    attributes.constant.role = role;
    struct node *state = graph_add(graph, OP_STATE, NULL, 0, &attributes, type);
    if (state) {
        state->name = arena_format(&graph->arena, "%s", name);
        LIST_PUSH(graph->states, (struct graph_state){state->name, state, role});
    }
    return state;
}

struct node *build_put(struct graph *graph, struct node *table, struct node *values, struct node *indices,
                       int64_t axis)
{
    union attributes attributes = {0};
    attributes.axis = axis;
    struct node *operands[] = {table, values, build_cast(graph, indices, DTYPE_I64)};
    return graph_add(graph, OP_PUT, operands, 3, &attributes, NULL);
}

struct node *build_search(struct graph *graph, struct node *sorted, struct node *values)
{
    return graph_add(graph, OP_SEARCH, (struct node *[]){sorted, values}, 2, NULL, NULL);
}
