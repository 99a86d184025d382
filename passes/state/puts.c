#include "base/map.h"
#include "ir/lookups.h"
#include "passes/rewrite.h"
#include "passes/state/state.h"

#include <stdlib.h>
#include <string.h>

static int64_t count_between(const struct type *type, int begin, int end)
{
    int64_t count = 1;
    for (int axis = begin; axis < end; axis++)
        count *= type->dims[axis];
    return count;
}

/* As [outer, along, inner]. */
static struct node *around_axis(struct graph *graph, struct node *x, int axis)
{
    if (!x)
        return NULL;
    int64_t dims[] = {count_between(&x->type, 0, axis), x->type.dims[axis],
                      count_between(&x->type, axis + 1, x->type.rank)};
    return build_reshape(graph, x, 3, dims);
}

struct node *spell_out_put(struct graph *graph, const struct node *put)
{
    int axis = (int)put->attributes.axis, rank = put->type.rank;
    struct node *values = put->inputs[1], *indices = put->inputs[2];
    struct type spread = indices->type; /* on either side of the axis, indices repeat along all or none */
    for (int i = 0; i < rank; i++)
        if (count_between(&indices->type, i < axis ? 0 : axis + 1, i < axis ? axis : rank) > 1)
            spread.dims[i] = values->type.dims[i];
    indices = around_axis(graph, build_broadcast(graph, indices, rank, spread.dims), axis);
    if (!indices)
        return NULL;
    struct type numbers = indices->type;
    numbers.dtype = DTYPE_I32;
    struct node *last = build_scatter_reduce(graph, build_iota(graph, &numbers, 1), indices,
                                             put->type.dims[axis], REDUCTION_MAX);
    struct node *chosen = build_scattered_elements(graph, around_axis(graph, values, axis), last);
    struct node *result =
        build_where(graph, build_with_scalar(graph, OP_LESS, last, 0),
                    around_axis(graph, put->inputs[0], axis), build_cast(graph, chosen, put->type.dtype));
    return build_reshape(graph, result, rank, put->type.dims);
}

struct node *build_replaced(struct graph *graph, const struct node *put)
{
    struct node *places = build_integer(graph, DTYPE_I64, 0);
    for (int axis = 0; axis < put->type.rank; axis++) {
        double size = (double)put->type.dims[axis];
        struct type line = {DTYPE_I64, put->type.rank, {1, 1, 1, 1, 1, 1, 1, 1}};
        line.dims[axis] = put->type.dims[axis];
        struct node *place =
            axis == put->attributes.axis
                ? build_with_scalar(graph, OP_MINIMUM, build_unary(graph, OP_RELU, put->inputs[2]), size - 1)
                : build_iota(graph, &line, axis);
        places = build_binary(graph, OP_ADD, build_with_scalar(graph, OP_MUL, places, size), place);
    }
    return build_gather(graph, build_reshape(graph, put->inputs[0], 1, (int64_t[]){-1}), places, 0);
}

static struct node *over_copy(struct graph *graph, const struct map *copies, struct node *x)
{
    if (node_class(x) != CLASS_VIEW) {
        struct node *copy = map_get(copies, &x, sizeof(struct node *));
        return copy ? copy : x;
    }
    struct node *operand = over_copy(graph, copies, x->inputs[0]);
    struct node *view = operand == x->inputs[0] ? x : rebuild(graph, x, &operand, 1, NULL, NULL);
    return view ? view : x;
}

/* Every put gets a copy before it, which is dead unless something comes to read it. */
static struct node *read_copies(struct graph *graph, struct node *node, void *copies)
{
    struct node *copy = node->op == OP_PUT ? graph_add(graph, OP_COPY, node->inputs, 1, NULL, NULL) : NULL;
    if (copy) {
        memcpy(copy->order, node->order, MAX_RANK);
        node_explain(graph, copy, "copies the whole state, since its old value is read after its update");
        *map_slot(copies, &node->inputs[0], sizeof(struct node *)) = copy;
    }
    for (int i = node->op == OP_PUT; i < node->n_inputs; i++)
        node->inputs[i] = over_copy(graph, copies, node->inputs[i]);
    return NULL;
}

void copy_overwritten_tables(struct graph *graph)
{
    struct map copies = {0};
    if (changes_model_state(graph))
        graph_rewrite(graph, read_copies, &copies);
    map_release(&copies);
}
