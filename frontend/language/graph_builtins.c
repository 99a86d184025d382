/* The builtins that expose the other ops of ir/ops.def. The prelude gives them PyTorch's signatures. */
#include "frontend/einsum.h"
#include "frontend/language/builtins.h"
#include "frontend/volume.h"
#include "ir/build.h"

#include <inttypes.h>
#include <stdlib.h>

static enum op op_named(struct value name)
{
    enum op op = OP_COUNT;
    op_parse(name.string, &op);
    return op;
}

static bool read_axis(struct interpreter *in, const struct node *x, int64_t dim, int64_t *axis)
{
    if (dim < -x->type.rank || dim >= x->type.rank)
        return reject(in, "%s has no dimension %" PRId64, type_name(&x->type).text, dim);
    *axis = dim < 0 ? dim + x->type.rank : dim;
    return true;
}

static bool read_axis_set(struct interpreter *in, const struct node *x, struct value list, int64_t *set)
{
    int64_t dims[MAX_RANK], axis;
    int count;
    *set = 0;
    if (!value_to_integers(in, list, "'dim'", dims, &count))
        return false;
    for (int i = 0; i < count; i++) {
        if (!read_axis(in, x, dims[i], &axis))
            return false;
        if (*set >> axis & 1)
            return reject(in, "dimension %" PRId64 " is named twice", axis);
        *set |= 1 << axis;
    }
    return true;
}

/* Reads one list of the prelude's, with `count` entries, for each field. */
static bool read_fields(struct interpreter *in, const struct value *lists, int64_t *const *fields,
                        int n_fields, int count)
{
    for (int i = 0; i < n_fields; i++)
        for (int j = 0; j < count; j++) {
            fields[i][j] = list_item(lists[i], j).integer;
            if (fields[i][j] > MAX_ELEMENTS)
                return reject(in, "%" PRId64 " is too large for a window", fields[i][j]);
        }
    return true;
}

static struct value builtin_axis(struct interpreter *in, const struct value *arguments)
{
    int64_t axis;
    return read_axis(in, arguments[0].node, arguments[1].integer, &axis) ? value_integer(axis) : ABSENT;
}

static struct value builtin_cast(struct interpreter *in, const struct value *arguments)
{
    enum dtype dtype;
    if (!value_to_dtype(in, arguments[1], &dtype))
        return ABSENT;
    return built(in, build_cast(in->graph, arguments[0].node, dtype));
}

/* Unlike a cast, it leaves the reference all of its digits. */
static struct value builtin_stored_as(struct interpreter *in, const struct value *arguments)
{
    enum dtype dtype;
    if (!value_to_dtype(in, arguments[1], &dtype))
        return ABSENT;
    struct node *x = arguments[0].node, *copy = graph_add(in->graph, OP_COPY, &x, 1, NULL, NULL);
    if (copy)
        copy->type.dtype = dtype;
    return built(in, copy);
}

static struct value builtin_reshape(struct interpreter *in, const struct value *arguments)
{
    int64_t dims[MAX_RANK];
    int rank;
    if (!value_to_integers(in, arguments[1], "a shape", dims, &rank))
        return ABSENT;
    return built(in, build_reshape(in->graph, arguments[0].node, rank, dims));
}

static struct value builtin_expand(struct interpreter *in, const struct value *arguments)
{
    struct node *x = arguments[0].node;
    int64_t dims[MAX_RANK];
    int rank;
    if (!value_to_integers(in, arguments[1], "a shape", dims, &rank))
        return ABSENT;
    for (int back = 1; back <= MIN(rank, x->type.rank); back++)
        if (dims[rank - back] == -1)
            dims[rank - back] = x->type.dims[x->type.rank - back];
    return built(in, build_broadcast(in->graph, x, rank, dims));
}

static struct value builtin_permute(struct interpreter *in, const struct value *arguments)
{
    struct node *x = arguments[0].node;
    int64_t axes[MAX_RANK] = {0}, set;
    int rank;
    if (!read_axis_set(in, x, arguments[1], &set) ||
        !value_to_integers(in, arguments[1], "'dims'", axes, &rank))
        return ABSENT;
    if (rank != x->type.rank)
        return fail(in, "%s has %d dimensions, but %d are given", type_name(&x->type).text, x->type.rank,
                    rank);
    return built(in, build_transpose(in->graph, x, axes));
}

static struct value builtin_transpose(struct interpreter *in, const struct value *arguments)
{
    return built(in,
                 build_swap_axes(in->graph, arguments[0].node, arguments[1].integer, arguments[2].integer));
}

static struct value builtin_slice(struct interpreter *in, const struct value *arguments)
{
    return built(in, build_slice(in->graph, arguments[0].node, arguments[1].integer, arguments[2].integer,
                                 arguments[3].integer, arguments[4].integer));
}

static struct value builtin_pad(struct interpreter *in, const struct value *arguments)
{
    return built(in, build_pad(in->graph, arguments[0].node, arguments[1].integer, arguments[2].integer,
                               arguments[3].integer, value_number(arguments[4])));
}

/* The caller frees. */
static struct node **nodes_of(struct value tensors)
{
    struct node **nodes = (struct node **)allocate((size_t)tensors.count, sizeof(struct node *));
    for (int i = 0; i < tensors.count; i++)
        nodes[i] = list_item(tensors, i).node;
    return nodes;
}

static struct value builtin_einsum(struct interpreter *in, const struct value *arguments)
{
    struct node **operands = nodes_of(arguments[1]);
    struct node *node = compose_einsum(in->graph, arguments[0].string, operands, arguments[1].count);
    free((void *)operands);
    return built(in, node);
}

static struct value builtin_concat(struct interpreter *in, const struct value *arguments)
{
    int count = arguments[0].count;
    if (!count)
        return fail(in, "the list of tensors is empty");
    struct node **parts = nodes_of(arguments[0]);
    struct node *node = build_concat(in->graph, parts, count, arguments[1].integer);
    free((void *)parts);
    return built(in, node);
}

static struct value builtin_gather(struct interpreter *in, const struct value *arguments)
{
    return built(in, gathered(in, arguments[0].node, arguments[2].node, arguments[1].integer));
}

static struct value builtin_along(struct interpreter *in, const struct value *arguments)
{
    return built(
        in, build_along_axis(in->graph, op_named(arguments[1]), arguments[0].node, arguments[2].integer));
}

/* (x, dim, count, descending) */
static struct value builtin_argsort(struct interpreter *in, const struct value *arguments)
{
    return built(in, build_argsort(in->graph, arguments[0].node, arguments[1].integer, arguments[2].integer,
                                   arguments[3].integer));
}

/* (x, the op's name or "average" for a sum divided by its count, dim, keepdim) */
static struct value builtin_reduce(struct interpreter *in, const struct value *arguments)
{
    struct node *x = arguments[0].node;
    int64_t axes = (1 << x->type.rank) - 1, kept[MAX_RANK];
    if (arguments[2].kind != VALUE_NONE && !read_axis_set(in, x, arguments[2], &axes))
        return ABSENT;
    if (!axes)
        return arguments[0];
    enum op op = op_named(arguments[1]);
    struct node *result =
        op == OP_COUNT ? build_mean(in->graph, x, axes) : build_reduce(in->graph, op, x, axes);
    int rank = 0;
    for (int axis = 0; axis < x->type.rank; axis++)
        if (!(axes >> axis & 1))
            kept[rank++] = x->type.dims[axis];
    return built(in, arguments[3].integer ? result : build_reshape(in->graph, result, rank, kept));
}

static struct value builtin_normalize(struct interpreter *in, const struct value *arguments)
{
    union attributes attributes = {0};
    if (!read_axis_set(in, arguments[0].node, arguments[1], &attributes.normalize.axes))
        return ABSENT;
    attributes.normalize.epsilon = value_number(arguments[2]);
    attributes.normalize.centered = arguments[3].integer;
    return built(in, graph_add(in->graph, OP_NORMALIZE, &arguments[0].node, 1, &attributes, NULL));
}

/* (x, op, size, stride, dilation, before, after), with lists for the last axes */
static struct value builtin_window(struct interpreter *in, const struct value *arguments)
{
    union attributes attributes = {0};
    struct window_attributes *window = &attributes.window;
    int count = arguments[2].count, first = arguments[0].node->type.rank - count;
    for (int axis = 0; axis < first; axis++)
        window->size[axis] = window->stride[axis] = window->dilation[axis] = 1;
    int64_t *fields[] = {window->size + first, window->stride + first, window->dilation + first,
                         window->before + first, window->after + first};
    if (!read_fields(in, arguments + 2, fields, COUNT_OF(fields), count))
        return ABSENT;
    return built(in, graph_add(in->graph, op_named(arguments[1]), &arguments[0].node, 1, &attributes, NULL));
}

static struct value conv_of_volume(struct interpreter *in, const struct value *arguments)
{
    struct volume_conv conv = {.groups = arguments[6].integer};
    int64_t *fields[] = {conv.stride, conv.dilation, conv.before, conv.after};
    struct type type;
    if (!read_fields(in, arguments + 2, fields, COUNT_OF(fields), 3))
        return ABSENT;
    if (arguments[7].kind == VALUE_NONE)
        return built(in, convolve_volume(in->graph, arguments[0].node, arguments[1].node, &conv));
    if (!value_to_type(in, value_string(dtype_name(DTYPE_F32)), arguments[7], &type))
        return ABSENT;
    return built(in, spread_volume(in->graph, arguments[0].node, arguments[1].node, &conv, type.dims + 2));
}

/* (x, filters, stride, dilation, before, after, groups, the result's shape if it is transposed) */
static struct value builtin_conv(struct interpreter *in, const struct value *arguments)
{
    if (arguments[2].count == 3)
        return conv_of_volume(in, arguments);
    union attributes attributes = {0};
    struct conv_attributes *conv = &attributes.conv;
    int64_t *fields[] = {conv->stride, conv->dilation, conv->before, conv->after};
    if (!read_fields(in, arguments + 2, fields, COUNT_OF(fields), 2))
        return ABSENT;
    conv->groups = arguments[6].integer;
    struct node *operands[] = {arguments[0].node, arguments[1].node};
    if (arguments[7].kind == VALUE_NONE)
        return built(in, graph_add(in->graph, OP_CONV, operands, 2, &attributes, NULL));
    struct type type;
    enum dtype dtype = dtype_promote(operands[0]->type.dtype, operands[1]->type.dtype);
    if (!value_to_type(in, value_string(dtype_name(dtype)), arguments[7], &type))
        return ABSENT;
    return built(in, graph_add(in->graph, OP_CONV_DATA, operands, 2, &attributes, &type));
}

/* (query, key, value, bias or none, scale, causal, keep or none) */
static struct value builtin_attention(struct interpreter *in, const struct value *arguments)
{
    union attributes attributes = {0};
    attributes.attention.scale = value_number(arguments[4]);
    attributes.attention.causal = arguments[5].integer;
    attributes.attention.has_keep = arguments[6].kind == VALUE_TENSOR;
    struct node *operands[5] = {arguments[0].node, arguments[1].node, arguments[2].node, arguments[3].node};
    int count = arguments[3].kind == VALUE_TENSOR ? 4 : 3;
    if (attributes.attention.has_keep)
        operands[count++] = arguments[6].node;
    return built(in, graph_add(in->graph, OP_ATTENTION, operands, count, &attributes, NULL));
}

/* The layer is a copy, so that the pin holds for this node alone. */
static struct value builtin_exact_matmul(struct interpreter *in, const struct value *arguments)
{
    struct graph *graph = in->graph;
    const struct layer *layer = graph->layer;
    struct layer *exact = arena_copy(&graph->arena, layer, sizeof *layer);
    if (exact->pinned == PRECISION_AUTO) {
        exact->pinned = PRECISION_FP32;
        exact->pin_reason = "a spectrum's quiet frequencies need the digits";
    }
    graph->layer = exact;
    struct node *product = build_matmul(graph, arguments[0].node, arguments[1].node);
    graph->layer = layer;
    return built(in, product);
}

const struct builtin graph_builtins[] = {
    {"_along", builtin_along},
    {"_argsort", builtin_argsort},
    {"_attention", builtin_attention},
    {"_axis", builtin_axis},
    {"_conv", builtin_conv},
    {"_einsum", builtin_einsum},
    {"_exact_matmul", builtin_exact_matmul},
    {"_normalize", builtin_normalize},
    {"_pad", builtin_pad},
    {"_reduce", builtin_reduce},
    {"_slice", builtin_slice},
    {"_window", builtin_window},
    {"_stored_as", builtin_stored_as},
    {"cast", builtin_cast},
    {"concat", builtin_concat},
    {"expand", builtin_expand},
    {"index_select", builtin_gather},
    {"permute", builtin_permute},
    {"reshape", builtin_reshape},
    {"transpose", builtin_transpose},
    {0},
};
