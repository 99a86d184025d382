/* Lowers scatter_add and scatter_reduce. Every way combines equal indices in a fixed order, and takes time
 * in proportion to the updates and the table.
 *
 * Constant indices that name each row only a few times, as in a resize, are inverted, and each row gathers
 * its own updates. A few thousand wide rows of a gradient are summed by matmuls with matrices of zeros and
 * ones. Other scatters compare every index with every row if there are few of either, and else sort the
 * indices.
 *
 * For a table with many more rows than there are indices, as in an embedding's gradient, the matmul forms the
 * sums once for each index, and the table is a lookup into them. That lookup fuses into the optimizer, so the
 * dense gradient is never in memory, and the result is the same as with it.
 *
 * Those zeros would carry a NaN to every row. That does no further harm in the gradient of a step's own
 * weight, but any other is read by the caller, or by a ReLU or a mask that may drop the NaN. */
#include "passes/legalize/segments.h"
#include "passes/pass.h"
#include "passes/rewrite.h"

#include <math.h>
#include <stdlib.h>

enum { ROW_BLOCK = 512, MOST_LOOKUPS = 16 };
/* The matmuls' work grows with the square of the indices, and tensor cores need some width. */
enum { MOST_MULTIPLIED = 8192, LEAST_MULTIPLIED_WIDTH = 32, SMALL_MATRIX = 1 << 16 };
/* Comparing takes one launch, and wins while it has no more pairs than this, or than this for each element.
 */
enum { FEW_PAIRS = 1 << 20, PAIRS_PER_ELEMENT = 16 };

static struct node *count_along(struct graph *graph, int64_t rows, int64_t columns, int axis)
{
    return build_iota(graph, &(struct type){DTYPE_I32, 2, {rows, columns}}, axis);
}

static struct node *ones_where(struct graph *graph, struct node *condition, enum dtype dtype)
{
    return build_where(graph, condition, build_scalar(graph, dtype, 1), build_scalar(graph, dtype, 0));
}

/* For each row of the table, one more than the position of the first index that names it, or 0. That is a
 * scatter too, and is done as a GEMM of two small one-hot matrices: [row / ROW_BLOCK, position] times
 * [position, row % ROW_BLOCK], the second scaled by position + 1. Each result has one term at most, so FP32
 * is exact. */
static struct node *first_mentions(struct graph *graph, struct node *across, struct node *down, int64_t count,
                                   int64_t rows)
{
    struct node *positions = count_along(graph, count, 1, 0);
    struct node *same = build_where(graph, build_binary(graph, OP_EQUAL, down, across),
                                    count_along(graph, 1, count, 1), build_integer(graph, DTYPE_I32, count));
    struct node *is_first =
        build_binary(graph, OP_EQUAL, build_reduce(graph, OP_REDUCE_MIN, same, 1 << 1), positions);
    struct node *in_block = build_binary(graph, OP_EQUAL, build_with_scalar(graph, OP_DIV, across, ROW_BLOCK),
                                         count_along(graph, divide_up(rows, ROW_BLOCK), 1, 0));
    struct node *at_offset = build_binary(graph, OP_EQUAL, build_with_scalar(graph, OP_REM, down, ROW_BLOCK),
                                          count_along(graph, 1, ROW_BLOCK, 1));
    struct node *numbers =
        build_where(graph, build_binary(graph, OP_AND, is_first, at_offset),
                    build_with_scalar(graph, OP_ADD, positions, 1), build_integer(graph, DTYPE_I32, 0));
    struct node *blocks = ones_where(graph, in_block, DTYPE_F32);
    numbers = build_cast(graph, numbers, DTYPE_F32);
    const struct layer *layer = graph->layer;
    struct layer *exact = arena_copy(&graph->arena, layer, sizeof *layer);
    exact->pinned = PRECISION_FP32;
    graph->layer = exact;
    struct node *mentions = build_cast(graph, build_matmul(graph, blocks, numbers), DTYPE_I32);
    graph->layer = layer;
    return build_slice(graph, build_reshape(graph, mentions, 1, (int64_t[]){-1}), 0, 0, rows, 1);
}

/* Sums the updates that each row of `chosen` marks. Unless it may spread, an update that is not finite makes
 * only its own sums NaN: further columns count those. */
static struct node *sum_chosen(struct graph *graph, struct node *chosen, struct node *updates,
                               bool may_spread)
{
    enum dtype dtype = updates->type.dtype;
    struct node *ones = ones_where(graph, chosen, dtype);
    if (may_spread)
        return build_matmul(graph, ones, updates);
    int64_t width = updates->type.dims[1];
    struct node *is_finite = build_with_scalar(graph, OP_LESS, build_unary(graph, OP_ABS, updates), INFINITY);
    struct node *parts[] = {build_where(graph, is_finite, updates, build_scalar(graph, dtype, 0)),
                            ones_where(graph, build_unary(graph, OP_NOT, is_finite), dtype)};
    struct node *both = build_matmul(graph, ones, build_concat(graph, parts, 2, 1));
    struct node *is_clean =
        build_with_scalar(graph, OP_EQUAL, build_slice(graph, both, 1, width, width, 1), 0);
    return build_where(graph, is_clean, build_slice(graph, both, 1, 0, width, 1),
                       build_scalar(graph, dtype, NAN));
}

/* updates [count, width] and indices [count] -> [rows, width] */
static struct node *scatter_rows(struct graph *graph, struct node *updates, struct node *indices,
                                 int64_t rows, bool may_spread)
{
    if (!updates || !indices)
        return NULL;
    int64_t count = indices->type.dims[0];
    enum dtype dtype = updates->type.dtype;
    struct node *across = build_reshape(graph, indices, 2, (int64_t[]){1, count});
    struct node *down = build_reshape(graph, indices, 2, (int64_t[]){count, 1});
    if (rows <= 2 * count)
        return sum_chosen(graph, build_binary(graph, OP_EQUAL, count_along(graph, rows, 1, 0), across),
                          updates, may_spread);
    struct node *sums = sum_chosen(graph, build_binary(graph, OP_EQUAL, down, across), updates, may_spread);
    struct node *mentions = first_mentions(graph, across, down, count, rows);
    struct node *position =
        build_with_scalar(graph, OP_MAXIMUM, build_with_scalar(graph, OP_SUB, mentions, 1), 0);
    struct node *named =
        build_with_scalar(graph, OP_NOT_EQUAL, build_reshape(graph, mentions, 2, (int64_t[]){rows, 1}), 0);
    return build_where(graph, named, build_gather(graph, sums, position, 0), build_scalar(graph, dtype, 0));
}

/* [depth, rows]: the positions that name each row, then -1. NULL if that would be too deep or too empty. */
static int32_t *invert(struct graph *graph, const struct tensor *indices, int64_t rows, int *depth)
{
    int64_t count = type_count(&indices->type);
    uint8_t *mentions = allocate((size_t)rows, 1);
    *depth = 0;
    for (int64_t i = 0; i < count && *depth <= MOST_LOOKUPS; i++) {
        int64_t row = tensor_integer_at(indices, i);
        if (row >= 0 && row < rows && ++mentions[row] > *depth)
            ++*depth;
    }
    bool pays = *depth && *depth <= MOST_LOOKUPS &&
                *depth * rows <= MAX(MOST_LOOKUPS * MOST_LOOKUPS * count, FEW_PAIRS);
    int32_t *positions =
        pays ? arena_allocate(&graph->arena, (size_t)(*depth * rows), sizeof *positions) : NULL;
    for (int64_t i = 0; pays && i < *depth * rows; i++)
        positions[i] = -1;
    for (int64_t i = count; pays && i-- > 0;) {
        int64_t row = tensor_integer_at(indices, i);
        if (row >= 0 && row < rows)
            positions[--mentions[row] * rows + row] = (int32_t)i;
    }
    free(mentions);
    return positions;
}

/* A linear resize weighs one gradient for each of its taps. The weights are looked up apart, so that only
 * that gradient is stored. */
static struct node *look_up(struct graph *graph, struct node *updates, struct node *positions, int64_t axis)
{
    for (int side = 0; updates && updates->op == OP_MUL && side < 2; side++) {
        struct node *values = updates->inputs[side], *weights = updates->inputs[!side];
        if (is_fixed_constant(weights) && weights->type.rank && varies_only_along(weights, (int)axis) &&
            type_count(&weights->type) == updates->type.dims[axis] &&
            type_same_shape(&values->type, &updates->type))
            return build_binary(graph, OP_MUL, build_gather(graph, values, positions, axis),
                                build_gather(graph, weights, positions, axis));
    }
    return build_gather(graph, updates, positions, axis);
}

/* NULL unless the indices can be inverted. The rows are along the result's `axis`. */
static struct node *gather_updates(struct graph *graph, const struct node *node,
                                   const struct scatter *scatter, int64_t axis)
{
    const struct node *indices = node->inputs[1];
    int64_t rows = scatter->rows, count = scatter->updates->type.dims[1];
    int depth = 0;
    int32_t *positions = is_fixed_constant(indices) && type_count(&indices->type) == count
                             ? invert(graph, &indices->attributes.constant.value, rows, &depth)
                             : NULL;
    struct type listed = node->type, along = node->type;
    listed.dims[axis] = count;
    for (int i = 0; i < along.rank; i++)
        along.dims[i] = i == axis ? rows : 1;
    struct node *total = NULL;
    for (int level = 0; positions && level < depth; level++) {
        struct tensor value = tensor_wrap(&(struct type){DTYPE_I32, 1, {rows}}, positions + level * rows);
        struct node *position = build_constant(graph, &value);
        struct node *term = look_up(graph, build_reshape(graph, node->inputs[0], listed.rank, listed.dims),
                                    build_with_scalar(graph, OP_MAXIMUM, position, 0), axis);
        struct node *absent =
            build_with_scalar(graph, OP_LESS, build_reshape(graph, position, along.rank, along.dims), 0);
        term = build_where(graph, absent, scatter_identity(graph, scatter), term);
        total = level ? build_binary(graph, reduction_step(scatter->reduction), total, term) : term;
    }
    return total;
}

static struct node *multiply_out(struct graph *graph, const struct scatter *scatter, struct node *indices,
                                 bool may_spread)
{
    int64_t outer = scatter->updates->type.dims[0], count = scatter->updates->type.dims[1];
    struct node *updates = outer > 1 ? build_swap_axes(graph, scatter->updates, 0, 1) : scatter->updates;
    struct node *table = scatter_rows(graph, build_reshape(graph, updates, 2, (int64_t[]){count, -1}),
                                      build_reshape(graph, build_cast(graph, indices, DTYPE_I32), 1, &count),
                                      scatter->rows, may_spread);
    return outer > 1 ? build_swap_axes(
                           graph, build_reshape(graph, table, 3, (int64_t[]){scatter->rows, outer, -1}), 0, 1)
                     : table;
}

static struct node *scatter_at_run_time(struct graph *graph, const struct node *node,
                                        const struct scatter *scatter, bool may_spread)
{
    int64_t n_updates = type_count(&scatter->updates->type), count = scatter->updates->type.dims[1];
    int64_t pairs = n_updates * scatter->rows;
    if (node->op == OP_SCATTER_ADD && count <= MOST_MULTIPLIED &&
        (n_updates / count >= LEAST_MULTIPLIED_WIDTH || count * MIN(count, scatter->rows) <= SMALL_MATRIX))
        return multiply_out(graph, scatter, node->inputs[1], may_spread);
    bool compares =
        pairs <= MIN(MAX(FEW_PAIRS, PAIRS_PER_ELEMENT * (n_updates + type_count(&node->type))), MAX_ELEMENTS);
    return compares ? scatter_by_comparing(graph, scatter) : scatter_by_sorting(graph, scatter);
}

/* In the form of a scatter_reduce. */
static struct scatter describe_sum(struct graph *graph, const struct node *node)
{
    int64_t axis = node->attributes.axis, count = type_count(&node->inputs[1]->type), outer = 1;
    for (int i = 0; i < axis; i++)
        outer *= node->type.dims[i];
    return (struct scatter){build_reshape(graph, node->inputs[0], 3, (int64_t[]){outer, count, -1}),
                            build_reshape(graph, node->inputs[1], 3, (int64_t[]){1, count, 1}),
                            node->type.dims[axis], REDUCTION_SUM};
}

static struct node *scatter_node(struct graph *graph, struct node *node, void *context)
{
    const bool *feeds_contraction = context;
    bool is_sum = node->op == OP_SCATTER_ADD;
    if ((!is_sum && node->op != OP_SCATTER_REDUCE) || !type_count(&node->type) ||
        (is_sum && !type_count(&node->inputs[1]->type)))
        return NULL;
    struct scatter scatter =
        is_sum ? describe_sum(graph, node)
               : (struct scatter){node->inputs[0], node->inputs[1], node->attributes.scatter.rows,
                                  (enum scatter_reduction)node->attributes.scatter.reduction};
    if (!scatter.updates || !scatter.indices)
        return NULL;
    if (!type_count(&scatter.updates->type))
        return build_broadcast(graph, scatter_identity(graph, &scatter), node->type.rank, node->type.dims);
    struct node *table = gather_updates(graph, node, &scatter, is_sum ? node->attributes.axis : 1);
    bool may_spread = graph->mode == GRAPH_TRAINING && !feeds_contraction[node->id];
    return table ? table
                 : build_reshape(graph, scatter_at_run_time(graph, node, &scatter, may_spread),
                                 node->type.rank, node->type.dims);
}

bool multiply_out_scatters(struct graph *graph, const struct pass_context *context)
{
    (void)context;
    bool *feeds_contraction = find_contraction_feeders(graph);
    bool changed = graph_rewrite(graph, scatter_node, feeds_contraction);
    free(feeds_contraction);
    return changed;
}
