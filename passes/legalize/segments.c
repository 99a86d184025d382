#include "passes/legalize/segments.h"

#include "ir/lookups.h"

#include <math.h>

/* One thread reduces a segment, so a long one takes the totals of the whole blocks inside it. */
enum { BLOCK = 32, LONGEST_SEGMENT = 2 * BLOCK };

struct node *scatter_identity(struct graph *graph, const struct scatter *scatter)
{
    enum dtype dtype = scatter->updates->type.dtype;
    int64_t most = dtype == DTYPE_I64 ? INT64_MAX : INT32_MAX;
    return dtype_is_float(dtype)
               ? build_scalar(graph, dtype, (const double[]){0, 1, -INFINITY, INFINITY}[scatter->reduction])
               : build_integer(graph, dtype, (const int64_t[]){0, 1, -most - 1, most}[scatter->reduction]);
}

struct node *scatter_by_comparing(struct graph *graph, const struct scatter *scatter)
{
    const int64_t *dims = scatter->updates->type.dims, *own = scatter->indices->type.dims;
    struct node *hits = build_binary(
        graph, OP_EQUAL, build_reshape(graph, scatter->indices, 4, (int64_t[]){own[0], 1, own[1], own[2]}),
        build_iota(graph, &(struct type){DTYPE_I32, 4, {1, scatter->rows, 1, 1}}, 1));
    struct node *terms = build_where(
        graph, hits, build_reshape(graph, scatter->updates, 4, (int64_t[]){dims[0], 1, dims[1], dims[2]}),
        scatter_identity(graph, scatter));
    return build_reshape(graph, build_reduce(graph, reduction_op(scatter->reduction), terms, 1 << 2), 3,
                         (int64_t[]){dims[0], scatter->rows, dims[2]});
}

static struct node *segments(struct graph *graph, enum scatter_reduction reduction, struct node *x,
                             struct node *begin, struct node *end)
{
    union attributes attributes = {0};
    attributes.scatter.rows = begin ? begin->type.dims[0] : 0;
    attributes.scatter.reduction = reduction;
    return graph_add(graph, OP_SEGMENT_REDUCE, (struct node *[]){x, begin, end}, 3, &attributes, NULL);
}

static struct node *in_blocks(struct graph *graph, struct node *place)
{
    return build_with_scalar(graph, OP_DIV, place, BLOCK);
}

static struct node *block_start(struct graph *graph, struct node *place)
{
    return build_with_scalar(graph, OP_MUL, in_blocks(graph, place), BLOCK);
}

/* `longest` bounds the segments' lengths. */
static struct node *reduce_segments(struct graph *graph, enum scatter_reduction reduction, struct node *x,
                                    struct node *begin, struct node *end, int64_t longest)
{
    if (!x || longest <= LONGEST_SEGMENT)
        return segments(graph, reduction, x, begin, end);
    int64_t n_blocks = x->type.dims[0] / BLOCK, width = x->type.dims[1];
    struct node *blocks = build_reshape(graph, build_slice(graph, x, 0, 0, n_blocks * BLOCK, 1), 3,
                                        (int64_t[]){n_blocks, BLOCK, width});
    struct node *totals = build_reshape(graph, build_reduce(graph, reduction_op(reduction), blocks, 1 << 1),
                                        2, (int64_t[]){n_blocks, width});
    struct node *first = build_binary(
        graph, OP_MINIMUM, block_start(graph, build_with_scalar(graph, OP_ADD, begin, BLOCK - 1)), end);
    struct node *last = build_binary(graph, OP_MAXIMUM, block_start(graph, end), first);
    struct node *head = segments(graph, reduction, x, begin, first);
    struct node *middle = reduce_segments(graph, reduction, totals, in_blocks(graph, first),
                                          in_blocks(graph, last), longest / BLOCK);
    struct node *tail = segments(graph, reduction, x, last, end);
    enum op op = reduction_step(reduction);
    return build_binary(graph, op, build_binary(graph, op, head, middle), tail);
}

/* indices [batch, count] and updates [batch * count, width] -> [batch * rows, width] */
static struct node *scatter_batches(struct graph *graph, const struct scatter *scatter, struct node *indices,
                                    struct node *updates)
{
    if (!indices)
        return NULL;
    int64_t batch = indices->type.dims[0], count = indices->type.dims[1], rows = scatter->rows, flat = -1;
    struct node *starts = build_with_scalar(
        graph, OP_MUL, build_iota(graph, &(struct type){DTYPE_I32, 2, {batch, 1}}, 0), (double)count);
    struct node *order = build_cast(graph, build_argsort(graph, indices, 1, count, false), DTYPE_I32);
    order = build_binary(graph, OP_ADD, order, starts);
    struct node *sorted = build_gather(graph, build_reshape(graph, indices, 1, &flat), order, 0);
    struct node *bounds =
        build_search(graph, sorted, build_iota(graph, &(struct type){DTYPE_I32, 2, {1, rows + 1}}, 1));
    bounds = build_binary(graph, OP_ADD, bounds, starts);
    return reduce_segments(graph, scatter->reduction,
                           build_gather(graph, updates, build_reshape(graph, order, 1, &flat), 0),
                           build_reshape(graph, build_slice(graph, bounds, 1, 0, rows, 1), 1, &flat),
                           build_reshape(graph, build_slice(graph, bounds, 1, 1, rows, 1), 1, &flat), count);
}

/* The axes along which the indices vary go before the scattered one, and the others behind it. */
struct node *scatter_by_sorting(struct graph *graph, const struct scatter *scatter)
{
    const int64_t *dims = scatter->updates->type.dims, *own = scatter->indices->type.dims;
    static const int64_t orders[2][2][3] = {{{1, 0, 2}, {2, 1, 0}}, {{0, 1, 2}, {0, 2, 1}}};
    const int64_t *axes = orders[own[0] > 1][own[2] > 1]; /* each is its own inverse */
    int64_t batch = own[0] * own[2], shape[3];
    for (int i = 0; i < 3; i++)
        shape[i] = axes[i] == 1 ? scatter->rows : dims[axes[i]];
    struct node *indices = build_cast(graph, scatter->indices, DTYPE_I64);
    indices = build_with_scalar(graph, OP_MINIMUM, build_with_scalar(graph, OP_MAXIMUM, indices, -1),
                                (double)scatter->rows);
    indices = build_transpose(graph, build_cast(graph, indices, DTYPE_I32), axes);
    struct node *table =
        scatter_batches(graph, scatter, build_reshape(graph, indices, 2, (int64_t[]){batch, dims[1]}),
                        build_reshape(graph, build_transpose(graph, scatter->updates, axes), 2,
                                      (int64_t[]){batch * dims[1], -1}));
    return build_transpose(graph, build_reshape(graph, table, 3, shape), axes);
}
