#include "ir/build.h"

#include "ir/extents/shapes.h"
#include "ir/infer.h"
#include "ir/tensor/convert.h"

#include <inttypes.h>
#include <stdlib.h>

#define NAME(node) type_name(&(node)->type).text

/* Makes a negative axis count from the end. */
static bool resolve_axis(struct graph *graph, enum op op, const struct type *type, int64_t *axis)
{
    if (*axis < -type->rank || *axis >= type->rank) {
        graph_fail(graph, "%s: %s has no axis %" PRId64, op_table[op].name, type_name(type).text, *axis);
        return false;
    }
    *axis += *axis < 0 ? type->rank : 0;
    return true;
}

static bool make_type(struct graph *graph, const struct node *x, int rank, const int64_t *dims,
                      struct type *type)
{
    if (rank < 0 || rank > MAX_RANK) {
        graph_fail(graph, "a tensor has at most %d axes, not %d", MAX_RANK, rank);
        return false;
    }
    *type = (struct type){.dtype = x->type.dtype, .rank = rank};
    for (int axis = 0; axis < rank; axis++)
        type->dims[axis] = dims[axis];
    return true;
}

struct node *build_input(struct graph *graph, const char *name, const struct type *type)
{
    struct node *node = graph_add(graph, OP_INPUT, NULL, 0, NULL, type);
    if (node)
        node->name = arena_format(&graph->arena, "%s", name);
    return node;
}

static struct node *constant_stored_as(struct graph *graph, const struct tensor *value, enum dtype dtype)
{
    union attributes attributes = {0};
    attributes.constant.value = *value;
    struct type type = value->type;
    type.dtype = dtype;
    return graph_add(graph, OP_CONSTANT, NULL, 0, &attributes, &type);
}

struct node *build_constant(struct graph *graph, const struct tensor *value)
{
    return constant_stored_as(graph, value, value->type.dtype);
}

static struct node *scalar_from(struct graph *graph, enum dtype dtype, enum dtype given, const void *value)
{
    struct type kept = {.dtype = dtype_is_float(dtype) ? DTYPE_F64 : dtype};
    struct tensor tensor = tensor_wrap(&kept, arena_allocate(&graph->arena, 1, sizeof(double)));
    convert_elements(kept.dtype, tensor.data, given, value, 1);
    return constant_stored_as(graph, &tensor, dtype);
}

struct node *build_scalar(struct graph *graph, enum dtype dtype, double value)
{
    return scalar_from(graph, dtype, DTYPE_F64, &value);
}

struct node *build_integer(struct graph *graph, enum dtype dtype, int64_t value)
{
    return scalar_from(graph, dtype, DTYPE_I64, &value);
}

struct node *build_iota(struct graph *graph, const struct type *type, int64_t axis)
{
    if (!resolve_axis(graph, OP_IOTA, type, &axis))
        return NULL;
    union attributes attributes = {0};
    attributes.axis = axis;
    return graph_add(graph, OP_IOTA, NULL, 0, &attributes, type);
}

struct node *build_cast(struct graph *graph, struct node *x, enum dtype dtype)
{
    if (!x || x->type.dtype == dtype)
        return x;
    struct type type = x->type;
    type.dtype = dtype;
    return graph_add(graph, OP_CAST, &x, 1, NULL, &type);
}

/* Floats of different widths mix freely, so they need no cast. */
static struct node *as_kind(struct graph *graph, struct node *x, enum dtype dtype)
{
    return x && dtype_is_float(x->type.dtype) && dtype_is_float(dtype) ? x : build_cast(graph, x, dtype);
}

static enum dtype operand_dtype(enum op op, enum dtype dtype)
{
    return op_table[op].operands == OPERANDS_FLOAT && !dtype_is_float(dtype) ? DTYPE_F32 : dtype;
}

/* Adds leading axes of size 1. */
static struct node *with_rank(struct graph *graph, struct node *x, int rank)
{
    if (!x)
        return NULL;
    int64_t dims[MAX_RANK];
    int added = rank - x->type.rank;
    for (int axis = 0; axis < rank; axis++)
        dims[axis] = axis < added ? 1 : x->type.dims[axis - added];
    return build_reshape(graph, x, rank, dims);
}

/* Shapes are compared before they are aligned, so that an error shows them as the user wrote them. */
static struct node *elementwise(struct graph *graph, enum op op, struct node **operands, int count)
{
    int rank = 0, first_value = op == OP_WHERE;
    enum dtype dtype = DTYPE_BOOL;
    for (int i = 0; i < count; i++) {
        if (!operands[i])
            return NULL;
        for (int j = 0; j < i; j++) {
            struct type both = operands[j]->type;
            if (!infer_broadcast(&both, &operands[i]->type))
                return graph_fail(graph, "%s: the shapes of %s and %s do not broadcast", op_table[op].name,
                                  NAME(operands[j]), NAME(operands[i]));
        }
        rank = MAX(rank, operands[i]->type.rank);
        dtype = i < first_value ? dtype : dtype_promote(dtype, operands[i]->type.dtype);
    }
    for (int i = 0; i < count; i++) {
        if (i >= first_value)
            operands[i] = as_kind(graph, operands[i], operand_dtype(op, dtype));
        if (operands[i] && operands[i]->type.rank)
            operands[i] = with_rank(graph, operands[i], rank);
    }
    return graph_add(graph, op, operands, count, NULL, NULL);
}

struct node *build_unary(struct graph *graph, enum op op, struct node *x)
{
    return elementwise(graph, op, &x, 1);
}

struct node *build_binary(struct graph *graph, enum op op, struct node *a, struct node *b)
{
    return elementwise(graph, op, (struct node *[]){a, b}, 2);
}

struct node *build_with_scalar(struct graph *graph, enum op op, struct node *x, double value)
{
    return x ? build_binary(graph, op, x, build_scalar(graph, operand_dtype(op, x->type.dtype), value))
             : NULL;
}

struct node *build_where(struct graph *graph, struct node *condition, struct node *yes, struct node *no)
{
    return elementwise(graph, OP_WHERE, (struct node *[]){condition, yes, no}, 3);
}

struct node *build_reshape(struct graph *graph, struct node *x, int rank, const int64_t *dims)
{
    struct type type;
    if (!x || !make_type(graph, x, rank, dims, &type))
        return NULL;
    for (int axis = 0; axis < rank; axis++) {
        if (type.dims[axis] != -1)
            continue;
        struct type known = type;
        known.dims[axis] = 1;
        int64_t others = type_is_valid(&known) ? type_count(&known) : 0;
        if (!others || type_count(&x->type) % others)
            return graph_fail(graph, "reshape: no single size in place of -1 turns %s into %s", NAME(x),
                              type_name(&type).text);
        type.dims[axis] = type_count(&x->type) / others;
    }
    return type_same_shape(&type, &x->type) ? x : graph_add(graph, OP_RESHAPE, &x, 1, NULL, &type);
}

struct node *build_transpose(struct graph *graph, struct node *x, const int64_t *axes)
{
    if (!x)
        return NULL;
    union attributes attributes = {0};
    bool moves = false;
    for (int i = 0; i < x->type.rank; i++) {
        attributes.transpose.axes[i] = axes[i];
        if (!resolve_axis(graph, OP_TRANSPOSE, &x->type, &attributes.transpose.axes[i]))
            return NULL;
        moves |= attributes.transpose.axes[i] != i;
    }
    return moves ? graph_add(graph, OP_TRANSPOSE, &x, 1, &attributes, NULL) : x;
}

struct node *build_swap_axes(struct graph *graph, struct node *x, int64_t a, int64_t b)
{
    if (!x || !resolve_axis(graph, OP_TRANSPOSE, &x->type, &a) ||
        !resolve_axis(graph, OP_TRANSPOSE, &x->type, &b))
        return NULL;
    int64_t axes[MAX_RANK];
    for (int i = 0; i < MAX_RANK; i++)
        axes[i] = i == a ? b : i == b ? a : i;
    return build_transpose(graph, x, axes);
}

struct node *build_slice(struct graph *graph, struct node *x, int64_t axis, int64_t start, int64_t count,
                         int64_t step)
{
    if (!x || !resolve_axis(graph, OP_SLICE, &x->type, &axis))
        return NULL;
    /* Fields that cannot matter are normalised, so that equal slices compare equal as bytes. */
    start = count ? start : 0;
    step = count > 1 || !step ? step : 1;
    if (!start && step == 1 && count == x->type.dims[axis])
        return x;
    union attributes attributes = {0};
    for (int i = 0; i < x->type.rank; i++)
        attributes.slice.step[i] = 1;
    attributes.slice.start[axis] = start;
    attributes.slice.step[axis] = step;
    struct type type = x->type;
    type.dims[axis] = count;
    return graph_add(graph, OP_SLICE, &x, 1, &attributes, &type);
}

struct node *build_broadcast(struct graph *graph, struct node *x, int rank, const int64_t *dims)
{
    struct type type;
    if (!x || !make_type(graph, x, rank, dims, &type))
        return NULL;
    struct type both = type;
    if (!infer_broadcast(&both, &x->type) || !type_same_shape(&both, &type))
        return graph_fail(graph, "broadcast: %s does not broadcast to %s", NAME(x), type_name(&type).text);
    x = with_rank(graph, x, rank);
    return x && type_same_shape(&x->type, &type) ? x : graph_add(graph, OP_BROADCAST, &x, 1, NULL, &type);
}

struct node *build_pad(struct graph *graph, struct node *x, int64_t axis, int64_t before, int64_t after,
                       double value)
{
    if (!x || !resolve_axis(graph, OP_PAD, &x->type, &axis))
        return NULL;
    int64_t size = x->type.dims[axis], front = MIN(before, 0), back = MIN(after, 0);
    if (front < -size || back < -size - front)
        return graph_fail(graph,
                          "pad: %" PRId64 " and %" PRId64 " crop more than axis %" PRId64 " of %s holds",
                          before, after, axis, NAME(x));
    x = build_slice(graph, x, axis, -front, size + front + back, 1);
    if (before <= 0 && after <= 0)
        return x;
    union attributes attributes = {0};
    attributes.pad.before[axis] = MAX(before, 0);
    attributes.pad.after[axis] = MAX(after, 0);
    attributes.pad.value = value;
    return graph_add(graph, OP_PAD, &x, 1, &attributes, NULL);
}

struct node *build_concat(struct graph *graph, struct node *const *parts, int n_parts, int64_t axis)
{
    if (n_parts < 1)
        return graph_fail(graph, "concat: there is nothing to join");
    enum dtype dtype = DTYPE_BOOL;
    for (int i = 0; i < n_parts; i++) {
        if (!parts[i])
            return NULL;
        dtype = dtype_promote(dtype, parts[i]->type.dtype);
    }
    if (!resolve_axis(graph, OP_CONCAT, &parts[0]->type, &axis))
        return NULL;
    if (n_parts == 1)
        return parts[0];
    struct node **operands = allocate((size_t)n_parts, sizeof(struct node *));
    for (int i = 0; i < n_parts; i++)
        operands[i] = as_kind(graph, parts[i], dtype);
    union attributes attributes = {0};
    attributes.axis = axis;
    struct node *node = graph_add(graph, OP_CONCAT, operands, n_parts, &attributes, NULL);
    free(operands);
    return node;
}

struct node *build_gather(struct graph *graph, struct node *table, struct node *indices, int64_t axis)
{
    if (!table || !indices || !resolve_axis(graph, OP_GATHER, &table->type, &axis))
        return NULL;
    union attributes attributes = {0};
    attributes.axis = axis;
    return graph_add(graph, OP_GATHER, (struct node *[]){table, indices}, 2, &attributes, NULL);
}

struct node *build_scatter_add(struct graph *graph, struct node *updates, struct node *indices, int64_t axis,
                               const struct type *table)
{
    if (!updates || !indices || !resolve_axis(graph, OP_SCATTER_ADD, table, &axis))
        return NULL;
    union attributes attributes = {0};
    attributes.axis = axis;
    return graph_add(graph, OP_SCATTER_ADD, (struct node *[]){updates, indices}, 2, &attributes, table);
}

struct node *build_random(struct graph *graph, struct node *key, int64_t stream, const struct type *shape)
{
    union attributes attributes = {0};
    attributes.axis = stream;
    return graph_add(graph, OP_RANDOM, &key, 1, &attributes, shape);
}

struct node *build_result(struct graph *graph, struct node *contraction, int64_t number)
{
    union attributes attributes = {0};
    attributes.axis = number;
    return graph_add(graph, OP_RESULT, &contraction, 1, &attributes, NULL);
}

/* Adding up booleans counts them. */
static struct node *as_summand(struct graph *graph, enum op op, struct node *x)
{
    enum dtype dtype = operand_dtype(op, x->type.dtype);
    return build_cast(graph, x, dtype == DTYPE_BOOL ? DTYPE_I64 : dtype);
}

struct node *build_along_axis(struct graph *graph, enum op op, struct node *x, int64_t axis)
{
    if (!x || !resolve_axis(graph, op, &x->type, &axis))
        return NULL;
    union attributes attributes = {0};
    attributes.axis = axis;
    x = as_summand(graph, op, x);
    return graph_add(graph, op, &x, 1, &attributes, NULL);
}

struct node *build_argsort(struct graph *graph, struct node *x, int64_t axis, int64_t count, bool descending)
{
    if (!x || !resolve_axis(graph, OP_ARGSORT, &x->type, &axis))
        return NULL;
    union attributes attributes = {0};
    attributes.sort.count = count;
    attributes.sort.descending = descending;
    x = build_swap_axes(graph, x, axis, -1);
    struct node *order = graph_add(graph, OP_ARGSORT, &x, 1, &attributes, NULL);
    return build_cast(graph, build_swap_axes(graph, order, axis, -1), DTYPE_I64);
}

struct node *build_reduce(struct graph *graph, enum op op, struct node *x, int64_t axes)
{
    if (!x)
        return NULL;
    union attributes attributes = {0};
    attributes.reduce.axes = axes;
    struct node *summand = as_summand(graph, op, x);
    struct node *reduced = graph_add(graph, op, &summand, 1, &attributes, NULL);
    return op == OP_REDUCE_MAX || op == OP_REDUCE_MIN ? build_cast(graph, reduced, x->type.dtype) : reduced;
}

struct node *build_mean(struct graph *graph, struct node *x, int64_t axes)
{
    struct node *sum = build_reduce(graph, OP_REDUCE_SUM, as_kind(graph, x, DTYPE_F32), axes);
    if (!x || !sum)
        return NULL;
    enum dtype dtype = sum->type.dtype;
    int64_t count = 1;
    for (int axis = 0; axis < x->type.rank; axis++) {
        if (!(axes >> axis & 1))
            continue;
        struct node *size = x->counts && x->counts[axis] ? x->counts[axis]
                            : axis_varies(x, axis)       ? build_extent(graph, x->extents[axis], DTYPE_I32)
                                                         : NULL;
        if (size)
            sum = build_binary(graph, OP_DIV, sum, build_size_as(graph, size, dtype));
        else
            count *= x->type.dims[axis];
    }
    return build_with_scalar(graph, OP_DIV, sum, (double)count);
}

/* A vector counts as one row on the left, and as one column on the right. */
static struct type matrix_type(const struct type *type, bool on_left)
{
    if (type->rank != 1)
        return *type;
    return (struct type){type->dtype, 2, {on_left ? 1 : type->dims[0], on_left ? type->dims[0] : 1}};
}

static struct type batch_of(const struct type *matrices)
{
    struct type batch = *matrices;
    batch.rank -= 2;
    return batch;
}

/* `other` has the extents of the axes along which x is broadcast. */
static struct node *as_batch(struct graph *graph, struct node *x, const struct type *matrices,
                             struct type batch, const struct node *other)
{
    batch.dims[batch.rank] = matrices->dims[matrices->rank - 2];
    batch.dims[batch.rank + 1] = matrices->dims[matrices->rank - 1];
    x = build_reshape(graph, x, matrices->rank, matrices->dims);
    if (!x || !other->extents)
        return build_broadcast(graph, x, batch.rank + 2, batch.dims);
    struct sizes sizes = {batch.rank + 2};
    for (int back = 1; back <= sizes.rank; back++) {
        bool is_own = back <= x->type.rank && (back <= 2 || x->type.dims[x->type.rank - back] != 1);
        const struct node *source = is_own || back > other->type.rank ? x : other;
        sizes.at[sizes.rank - back] = extent_of(graph, source, source->type.rank - back);
    }
    return build_sized_broadcast(graph, x, &sizes);
}

struct node *build_matmul(struct graph *graph, struct node *a, struct node *b)
{
    if (!a || !b)
        return NULL;
    if (!a->type.rank || !b->type.rank)
        return graph_fail(graph, "matmul: %s and %s must both have an axis", NAME(a), NAME(b));
    struct type left = matrix_type(&a->type, true), right = matrix_type(&b->type, false);
    struct type batch = batch_of(&left), right_batch = batch_of(&right);
    int64_t m = left.dims[left.rank - 2], k = right.dims[right.rank - 2], n = right.dims[right.rank - 1];
    if (left.dims[left.rank - 1] != k)
        return graph_fail(graph, "matmul: %s has %" PRId64 " columns, but %s has %" PRId64 " rows", NAME(a),
                          left.dims[left.rank - 1], NAME(b), k);
    if (!infer_broadcast(&batch, &right_batch))
        return graph_fail(graph, "matmul: the batch dimensions of %s and %s do not broadcast", NAME(a),
                          NAME(b));
    struct type result = batch;
    if (a->type.rank > 1)
        result.dims[result.rank++] = m;
    if (b->type.rank > 1)
        result.dims[result.rank++] = n;
    enum dtype dtype = operand_dtype(OP_MATMUL, dtype_promote(left.dtype, right.dtype));
    a = as_batch(graph, as_kind(graph, a, dtype), &left, batch, b);
    b = as_kind(graph, b, dtype);
    if (!a)
        return NULL;
    b = type_count(&right_batch) == 1 ? build_reshape(graph, b, 2, (int64_t[]){k, n})
                                      : as_batch(graph, b, &right, batch, a);
    struct node *matmul = graph_add(graph, OP_MATMUL, (struct node *[]){a, b}, 2, NULL, NULL);
    return build_reshape(graph, matmul, result.rank, result.dims);
}
