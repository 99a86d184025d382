/* Operators that take indices. In ONNX a negative one counts from the end. */
#include "frontend/onnx/operators/compose.h"
#include "frontend/onnx/ranges.h"
#include "ir/counts.h"

#include <inttypes.h>

static struct node *from_start(struct graph *graph, struct node *indices, struct node *size)
{
    if (indices && !dtype_is_integer(indices->type.dtype))
        return graph_fail(graph, "indices must be integers, not %s", type_name(&indices->type).text);
    indices = build_cast(graph, indices, DTYPE_I64);
    return build_where(graph, build_with_scalar(graph, OP_LESS, indices, 0),
                       build_binary(graph, OP_ADD, indices, size), indices);
}

/* Evenly spaced indices are a slice, which needs no launch and which the passes see through. */
static struct node *gather_known(struct call *call, struct node *indices, int axis)
{
    struct tensor values;
    if (!known_value(call->importer, indices, &values))
        return NULL;
    int64_t count = type_count(&values.type), size = call->x->type.dims[axis], first = 0, step = 1;
    bool even = !node_count(call->x, axis);
    for (int64_t i = 0; i < count; i++) {
        int64_t index = tensor_integer_at(&values, i);
        if (index < 0 || index >= size)
            return graph_fail(call->graph, "the index %" PRId64 " is outside axis %d of %s",
                              index < 0 ? index - size : index, axis, type_name(&call->x->type).text);
        first = i ? first : index;
        step = i == 1 ? index - first : step;
        even &= step && index == first + i * step;
    }
    struct node *gathered = build_gather(call->graph, call->x, build_constant(call->graph, &values), axis);
    if (!gathered || !even)
        return gathered;
    return compose_reshape_like(call->graph, build_slice(call->graph, call->x, axis, first, count, step),
                                &gathered->type);
}

static struct node *gather(struct call *call)
{
    int axis = call_axis(call, 0);
    int64_t size = call->x->type.dims[axis];
    struct node *indices = guard_indices(
        call, from_start(call->graph, call_input(call, 1), build_count(call->graph, call->x, axis)), size);
    if (call_failed(call))
        return NULL;
    return runtime_source(call->importer, indices) ? build_gather(call->graph, call->x, indices, axis)
                                                   : gather_known(call, indices, axis);
}

/* Looking an index up among its axis's own positions checks it, before it is lost in a sum. */
static struct node *checked_indices(struct call *call, struct node *indices, int axis)
{
    int64_t size = call->x->type.dims[axis];
    indices =
        guard_indices(call, from_start(call->graph, indices, build_count(call->graph, call->x, axis)), size);
    return build_gather(
        call->graph, build_positions(call->graph, extent_of(call->graph, call->x, axis), 0, 1), indices, 0);
}

static struct node *add_coordinate(struct graph *graph, struct node *position, struct node *coordinate,
                                   const struct extent *size)
{
    return build_binary(graph, OP_ADD,
                        build_binary(graph, OP_MUL, position, build_extent(graph, size, DTYPE_I64)),
                        coordinate);
}

/* The data as rows, and the row that each index means. */
struct addresses {
    struct node *table, *rows;
};

/* The data with the whole capacity of its first axes, which the rows are numbered by. */
static struct node *with_padding(struct call *call, int n_axes)
{
    return call->x->counts ? build_uncounted(call->graph, call->x, (1 << n_axes) - 1,
                                             build_integer(call->graph, DTYPE_I64, 0))
                           : call->x;
}

static struct addresses element_addresses(struct call *call)
{
    struct graph *graph = call->graph;
    const struct type *type = &call->x->type;
    struct node *indices = call_input(call, 1), *rows = build_integer(graph, DTYPE_I64, 0);
    int indexed = call_axis(call, 0);
    check_rank(call, 1, type->rank, type->rank);
    for (int axis = 0; axis < type->rank && !call_failed(call); axis++) {
        if (axis != indexed && indices->type.dims[axis] > type->dims[axis])
            graph_fail(graph, "the indices %s are larger than the data %s along axis %d",
                       type_name(&indices->type).text, type_name(type).text, axis);
        if (axis != indexed)
            extent_require(graph, extent_of(graph, indices, axis), IS_AT_MOST,
                           extent_of(graph, call->x, axis), "the indices are larger than the data");
        struct node *coordinate =
            axis == indexed ? checked_indices(call, indices, axis) : build_positions_in(graph, indices, axis);
        rows = add_coordinate(graph, rows, coordinate, extent_of(graph, call->x, axis));
    }
    return (struct addresses){compose_along(graph, with_padding(call, type->rank), 0, 1),
                              call_failed(call) ? NULL : rows};
}

static struct addresses tuple_addresses(struct call *call, int64_t n_batch)
{
    struct graph *graph = call->graph;
    const struct type *type = &call->x->type;
    struct node *indices = call_input(call, 1);
    int last = indices->type.rank - 1;
    bool fits = n_batch >= 0 && n_batch <= last && n_batch + indices->type.dims[last] <= type->rank;
    for (int axis = 0; fits && axis < n_batch; axis++)
        fits = indices->type.dims[axis] == type->dims[axis];
    if (!fits)
        return (struct addresses){graph_fail(graph, "the indices %s do not fit the data %s",
                                             type_name(&indices->type).text, type_name(type).text)};
    int n_addressed = (int)(n_batch + indices->type.dims[last]);
    struct type table = {.rank = 1, .dims = {span_of(type, 0, n_addressed)}};
    struct sizes places = sizes_of(graph, indices);
    places.rank = last;
    struct node *rows = build_sized_broadcast(graph, build_scalar(graph, DTYPE_I64, 0), &places);
    for (int axis = 0; axis < n_addressed; axis++) {
        struct node *part = axis < n_batch ? NULL : build_slice(graph, indices, last, axis - n_batch, 1, 1);
        struct node *coordinate = axis < n_batch
                                      ? build_positions(graph, extent_of(graph, call->x, axis), axis, last)
                                      : checked_indices(call, compose_squeeze(graph, part, 1 << last), axis);
        rows = add_coordinate(graph, rows, coordinate, extent_of(graph, call->x, axis));
    }
    for (int axis = n_addressed; axis < type->rank && table.rank < MAX_RANK; axis++)
        table.dims[table.rank++] = type->dims[axis];
    return (struct addresses){compose_reshape_like(graph, with_padding(call, n_addressed), &table), rows};
}

static struct node *gather_rows(struct call *call, struct addresses addresses)
{
    return build_gather(call->graph, addresses.table, compose_folded(call, addresses.rows), 0);
}

static struct node *gather_elements(struct call *call)
{
    return gather_rows(call, element_addresses(call));
}

static struct node *gather_tuples(struct call *call)
{
    return gather_rows(call, tuple_addresses(call, call_integer(call, "batch_dims", 0)));
}

static struct node *one_hot(struct call *call)
{
    struct graph *graph = call->graph;
    int rank = call->x->type.rank + 1, axis = checked_axis(call, call_integer(call, "axis", -1), rank);
    int64_t depth = input_integer(call, 1, 0);
    struct node *values = build_reshape(graph, call_input(call, 2), 1, (int64_t[]){2});
    struct node *indices =
        from_start(graph, build_cast(graph, call->x, DTYPE_I64), build_integer(graph, DTYPE_I64, depth));
    if (!(indices = compose_unsqueeze(graph, indices, 1 << axis)))
        return NULL;
    struct node *hit = build_binary(graph, OP_EQUAL, indices, compose_positions(graph, depth, axis, rank));
    return build_where(graph, hit, build_slice(graph, values, 0, 1, 1, 1),
                       build_slice(graph, values, 0, 0, 1, 1));
}

static struct node *triangle(struct call *call)
{
    struct graph *graph = call->graph;
    if (!check_rank(call, 0, 2, MAX_RANK))
        return NULL;
    int last = call->x->type.rank - 1;
    struct node *diagonal = call_input(call, 1) ? build_reshape(graph, call_input(call, 1), 0, NULL)
                                                : build_integer(graph, DTYPE_I64, 0);
    struct node *offsets =
        build_binary(graph, OP_SUB, build_positions(graph, extent_of(graph, call->x, last), 1, 2),
                     build_positions(graph, extent_of(graph, call->x, last - 1), 0, 2));
    struct node *kept = call_integer(call, "upper", 1)
                            ? build_binary(graph, OP_LESS_EQUAL, diagonal, offsets)
                            : build_binary(graph, OP_LESS_EQUAL, offsets, diagonal);
    return build_where(graph, kept, call->x, build_scalar(graph, call->x->type.dtype, 0));
}

const struct onnx_operator onnx_indexing[] = {
    {"Gather", 1, 2, 2, gather, .weights = INPUT(0)},
    {"GatherElements", 11, 2, 2, gather_elements},
    {"GatherND", 11, 2, 2, gather_tuples},
    {"OneHot", 9, 3, 3, one_hot, .known = INPUT(1)},
    {"Trilu", 14, 1, 2, triangle},
    {0},
};
