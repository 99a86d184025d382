#include "frontend/compose.h"

#include "ir/extents/shapes.h"

#include <inttypes.h>

int64_t span_of(const struct type *type, int begin, int end)
{
    int64_t span = 1;
    for (int axis = begin; axis < end; axis++)
        span *= type->dims[axis];
    return span;
}

int64_t axes_from(int first, int rank)
{
    return (1 << rank) - (1 << first);
}

struct node *compose_filled(struct graph *graph, const struct type *type, double value)
{
    return build_broadcast(graph, build_scalar(graph, type->dtype, value), type->rank, type->dims);
}

struct node *compose_list(struct graph *graph, const struct type *type, const void *values)
{
    struct tensor list = tensor_wrap(type, arena_copy(&graph->arena, values, type_bytes(type)));
    return build_constant(graph, &list);
}

struct node *compose_positions(struct graph *graph, int64_t count, int axis, int rank)
{
    struct type type = {DTYPE_I64, rank, {1, 1, 1, 1, 1, 1, 1, 1}};
    type.dims[axis] = count;
    return build_iota(graph, &type, axis);
}

struct node *compose_along(struct graph *graph, struct node *x, int axis, int rank)
{
    int64_t dims[MAX_RANK] = {1, 1, 1, 1, 1, 1, 1, 1};
    dims[axis] = x ? type_count(&x->type) : 0;
    return build_reshape(graph, x, rank, dims);
}

struct node *compose_reshape_like(struct graph *graph, struct node *x, const struct type *shape)
{
    return build_reshape(graph, x, shape->rank, shape->dims);
}

struct node *compose_reshape_as(struct graph *graph, struct node *x, const struct node *other)
{
    struct sizes sizes = sizes_of(graph, other);
    return build_sized_reshape(graph, x, &sizes);
}

struct node *compose_squeeze(struct graph *graph, struct node *x, int64_t axes)
{
    struct type shape = {0};
    for (int axis = 0; x && axis < x->type.rank; axis++) {
        if (!(axes >> axis & 1))
            shape.dims[shape.rank++] = x->type.dims[axis];
        else if (x->type.dims[axis] != 1)
            return graph_fail(graph, "axis %d of %s does not have size 1", axis, type_name(&x->type).text);
    }
    return compose_reshape_like(graph, x, &shape);
}

struct node *compose_unsqueeze(struct graph *graph, struct node *x, int64_t axes)
{
    if (!x)
        return NULL;
    int rank = x->type.rank + __builtin_popcountll((uint64_t)axes);
    int64_t dims[MAX_RANK] = {0};
    for (int axis = 0, next = 0; axis < MIN(rank, MAX_RANK); axis++)
        dims[axis] = axes >> axis & 1 ? 1 : x->type.dims[next++];
    return build_reshape(graph, x, rank, dims);
}

struct node *compose_repeat(struct graph *graph, struct node *x, int axis, int64_t times, bool whole)
{
    if (!x || times == 1)
        return x;
    if (times < 0 || times > MAX_ELEMENTS)
        return graph_fail(graph, "an axis cannot be repeated %" PRId64 " times", times);
    struct type result = x->type;
    result.dims[axis] *= times;
    if (x->type.dims[axis] == 1)
        return build_broadcast(graph, x, result.rank, result.dims);
    int place = axis + !whole;
    x = compose_unsqueeze(graph, x, 1 << place);
    return compose_reshape_like(graph, compose_repeat(graph, x, place, times, whole), &result);
}

struct node *compose_matmul(struct graph *graph, struct node *a, struct node *b)
{
    if (!a || !b || dtype_is_float(a->type.dtype) || !a->type.rank || !b->type.rank)
        return build_matmul(graph, a, b);
    if (!build_matmul(graph, a, b)) /* for its check of the shapes; nothing uses it */
        return NULL;
    bool left_vector = a->type.rank == 1, right_vector = b->type.rank == 1;
    a = right_vector ? a : compose_unsqueeze(graph, a, 1 << a->type.rank);
    b = left_vector || right_vector ? b : compose_unsqueeze(graph, b, 1 << (b->type.rank - 2));
    struct node *terms = build_binary(graph, OP_MUL, a, b);
    int64_t inner = terms ? 1 << (terms->type.rank - 2 + right_vector) : 0;
    return compose_squeeze(graph, build_reduce(graph, OP_REDUCE_SUM, terms, inner), inner);
}

struct node *compose_arg_extreme(struct graph *graph, enum op op, struct node *x, int axis, bool last)
{
    int64_t size = x->type.dims[axis];
    struct node *hit = build_binary(graph, OP_EQUAL, x, build_reduce(graph, op, x, 1 << axis));
    if (dtype_is_float(x->type.dtype))
        hit = build_binary(graph, OP_OR, hit, build_unary(graph, OP_IS_NAN, x));
    struct node *places = build_where(graph, hit, build_positions_in(graph, x, axis),
                                      build_integer(graph, DTYPE_I64, last ? 0 : size - 1));
    return build_reduce(graph, last ? OP_REDUCE_MAX : OP_REDUCE_MIN, places, 1 << axis);
}
