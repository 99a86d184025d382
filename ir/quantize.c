#include "ir/quantize.h"

#include <inttypes.h>

#define NAME(node) type_name(&(node)->type).text

/* Cuts the axis into `groups` of `size` elements, as two axes. */
static struct node *split_axis(struct graph *graph, struct node *x, int axis, int64_t groups, int64_t size)
{
    int64_t dims[MAX_RANK + 1];
    int rank = x->type.rank + 1;
    for (int i = 0; i < rank; i++)
        dims[i] = i == axis ? groups : i == axis + 1 ? size : x->type.dims[i - (i > axis)];
    return build_reshape(graph, build_pad(graph, x, axis, 0, groups * size - x->type.dims[axis], 0), rank,
                         dims);
}

/* A scale or a zero point, in the form that broadcasts to x or to its groups. */
static struct node *align(struct graph *graph, struct node *values, const struct node *x,
                          struct quantization by)
{
    if (type_count(&values->type) == 1 && (!by.group || !values->type.rank))
        return build_reshape(graph, values, 0, NULL);
    struct type expected = by.group ? x->type : (struct type){.rank = 1, .dims = {x->type.dims[by.axis]}};
    if (by.group)
        expected.dims[by.axis] = divide_up(x->type.dims[by.axis], by.group);
    expected.dtype = values->type.dtype;
    if (!type_same_shape(&values->type, &expected))
        return graph_fail(graph, "the scales and zero points of %s along axis %" PRId64 " must be %s, not %s",
                          NAME(x), by.axis, type_name(&expected).text, NAME(values));
    if (by.group)
        return split_axis(graph, values, (int)by.axis, expected.dims[by.axis], 1);
    int64_t dims[MAX_RANK] = {1, 1, 1, 1, 1, 1, 1, 1};
    dims[by.axis] = x->type.dims[by.axis];
    return build_reshape(graph, values, x->type.rank, dims);
}

static struct node *build_scaled(struct graph *graph, enum op op, struct node *x, struct quantization by,
                                 enum dtype narrow)
{
    if (!x || !by.scale)
        return NULL;
    if (by.group < 0)
        return graph_fail(graph, "a group cannot have %" PRId64 " elements", by.group);
    bool has_axis =
        by.group || type_count(&by.scale->type) != 1 || (by.zero && type_count(&by.zero->type) != 1);
    if (has_axis && (by.axis < -x->type.rank || by.axis >= x->type.rank))
        return graph_fail(graph, "%s has no axis %" PRId64, NAME(x), by.axis);
    by.axis = !has_axis ? 0 : by.axis < 0 ? by.axis + x->type.rank : by.axis;
    int64_t size = x->type.dims[by.axis];
    by.group = MIN(by.group, MAX(size, 1));
    int64_t groups = by.group ? divide_up(size, by.group) : 0;
    struct node *operands[] = {by.group ? split_axis(graph, x, (int)by.axis, groups, by.group) : x,
                               align(graph, by.scale, x, by),
                               by.zero ? align(graph, by.zero, x, by) : build_integer(graph, narrow, 0)};
    struct node *result = graph_add(graph, op, operands, 3, NULL, &(struct type){narrow});
    if (!by.group)
        return result;
    struct type whole = x->type;
    whole.dims[by.axis] = groups * by.group;
    return build_slice(graph, build_reshape(graph, result, whole.rank, whole.dims), by.axis, 0, size, 1);
}

struct node *build_quantize(struct graph *graph, struct node *x, struct quantization by, enum dtype dtype)
{
    return build_scaled(graph, OP_QUANTIZE, x, by, dtype);
}

struct node *build_dequantize(struct graph *graph, struct node *q, struct quantization by)
{
    return q ? build_scaled(graph, OP_DEQUANTIZE, q, by, q->type.dtype) : NULL;
}

bool is_quantized_weight(const struct node *node)
{
    node = node_under_views(node);
    for (int i = 0; node->op == OP_DEQUANTIZE && i < node->n_inputs; i++)
        if (node_under_views(node->inputs[i])->op != OP_CONSTANT)
            return false;
    return node->op == OP_DEQUANTIZE;
}
