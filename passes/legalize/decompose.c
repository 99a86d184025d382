/* The decompose pass: spells out the layers that loop kernels have no code for, which are norms, softmax,
 * long scans and long concatenations. Their intermediate values are at least FP32. Requires a graph that has
 * been differentiated and has its precisions.
 *
 *     softmax(x)   ->   e * (1 / sum(e)), where e = exp(x - max(x))
 */
#include "passes/fusion/fusion.h"
#include "passes/index_error.h"
#include "passes/legalize/one_hot.h"
#include "passes/legalize/padded_rows.h"
#include "passes/legalize/statistics.h"
#include "passes/pass.h"
#include "passes/rewrite.h"

/* A loop kernel sums afresh for each element of a scan, so a long scan is done in blocks. */
enum { LONGEST_SCAN = 256, SCAN_BLOCK = 64, SHORTEST_SHARED_SCAN = 48, MOST_SCAN_ADDITIONS = 1 << 20 };

static struct node *decompose_softmax(struct graph *graph, const struct node *node)
{
    struct node *x = node->inputs[0];
    int64_t axes = (int64_t)1 << node->attributes.axis;
    struct node *shifted = build_binary(graph, OP_SUB, x, widen(build_reduce(graph, OP_REDUCE_MAX, x, axes)));
    struct node *powers = build_unary(graph, OP_EXP, shifted),
                *sum = build_reduce(graph, OP_REDUCE_SUM, powers, axes);
    if (node->op == OP_LOG_SOFTMAX || !sum)
        return build_binary(graph, OP_SUB, shifted, build_unary(graph, OP_LOG, sum));
    return build_binary(graph, OP_MUL, powers,
                        build_binary(graph, OP_DIV, build_scalar(graph, sum->type.dtype, 1), sum));
}

/* Along axis 1 of [outer, length, inner]: a scan within each block, plus the scan of the blocks before it. */
static struct node *scan_in_blocks(struct graph *graph, struct node *x)
{
    if (!x || x->type.dims[1] <= LONGEST_SCAN)
        return widen(build_along_axis(graph, OP_CUMSUM, x, 1));
    int64_t outer = x->type.dims[0], length = x->type.dims[1], inner = x->type.dims[2];
    int64_t blocks = divide_up(length, SCAN_BLOCK);
    x = build_pad(graph, x, 1, 0, blocks * SCAN_BLOCK - length, 0);
    x = build_reshape(graph, x, 4, (int64_t[]){outer, blocks, SCAN_BLOCK, inner});
    struct node *within = widen(build_along_axis(graph, OP_CUMSUM, x, 2));
    struct node *totals =
        build_slice(graph, build_slice(graph, within, 2, SCAN_BLOCK - 1, 1, 1), 1, 0, blocks - 1, 1);
    totals = scan_in_blocks(graph, build_reshape(graph, totals, 3, (int64_t[]){outer, blocks - 1, inner}));
    totals =
        build_reshape(graph, build_pad(graph, totals, 1, 1, 0, 0), 4, (int64_t[]){outer, blocks, 1, inner});
    x = build_reshape(graph, build_binary(graph, OP_ADD, within, totals), 3, (int64_t[]){outer, -1, inner});
    return build_slice(graph, x, 1, 0, length, 1);
}

/* A small scan along rows has too few elements to hide the latency of a loop in each. */
static bool is_small_scan(const struct node *node)
{
    int64_t length = node->type.dims[node->type.rank - 1];
    return node->attributes.axis == node->type.rank - 1 && length >= SHORTEST_SHARED_SCAN &&
           length <= LONGEST_SCAN && type_count(&node->type) * length <= MOST_SCAN_ADDITIONS;
}

/* Each element is a reduction of its row, with zeros for what follows it. */
static struct node *scan_as_sums(struct graph *graph, const struct node *node)
{
    int64_t length = node->type.dims[node->type.rank - 1];
    struct type square = {DTYPE_I32, 3, {1, length, length}};
    struct node *x = build_reshape(graph, node->inputs[0], 3, (int64_t[]){-1, 1, length});
    struct node *follows =
        build_binary(graph, OP_LESS, build_iota(graph, &square, 1), build_iota(graph, &square, 2));
    struct node *addends = x ? build_where(graph, follows, build_integer(graph, x->type.dtype, 0), x) : NULL;
    struct node *sums = widen(build_reduce(graph, OP_REDUCE_SUM, addends, 1 << 2));
    return build_copy(graph, build_reshape(graph, sums, node->type.rank, node->type.dims), node->type.dtype);
}

static struct node *decompose_scan(struct graph *graph, const struct node *node)
{
    int64_t dims[3] = {1, node->type.dims[node->attributes.axis], -1};
    for (int axis = 0; axis < node->attributes.axis; axis++)
        dims[0] *= node->type.dims[axis];
    struct node *scan = scan_in_blocks(graph, build_reshape(graph, node->inputs[0], 3, dims));
    return build_copy(graph, build_reshape(graph, scan, node->type.rank, node->type.dims), node->type.dtype);
}

/* A kernel tests every part of a concatenation for every element, so a long one becomes a tree of short ones.
 */
static struct node *decompose_concat(struct graph *graph, struct node *node)
{
    int64_t axis = node->attributes.axis;
    while (node && node->n_inputs > 2 * CONCAT_PARTS) {
        int n_runs = (int)divide_up(node->n_inputs, CONCAT_PARTS);
        struct node **runs = arena_allocate(&graph->arena, (size_t)n_runs, sizeof(struct node *));
        for (int run = 0, first = 0; run < n_runs; run++, first += CONCAT_PARTS) {
            runs[run] =
                build_concat(graph, node->inputs + first, MIN(CONCAT_PARTS, node->n_inputs - first), axis);
            if (runs[run] && runs[run] != node->inputs[first])
                runs[run]->type.dtype = node->type.dtype;
        }
        node = rebuild(graph, node, runs, n_runs, NULL, NULL);
    }
    return node;
}

static struct node *decompose_node(struct graph *graph, struct node *node, void *context)
{
    (void)context;
    if (node->op == OP_CUMSUM && node->type.dims[node->attributes.axis] > LONGEST_SCAN)
        return decompose_scan(graph, node);
    if (node->op == OP_CUMSUM && is_small_scan(node))
        return scan_as_sums(graph, node);
    if (node->op == OP_CONCAT)
        return decompose_concat(graph, node);
    if (node->op == OP_GATHER && node->inputs[1]->type.dtype == DTYPE_I64 &&
        has_valid_indices(node)) /* to load less */
        node->inputs[1] = build_cast(graph, node->inputs[1], DTYPE_I32);
    if (node->op == OP_GRADIENT)
        return graph_fail(graph, "the graph has not been differentiated");
    if (node_class(node) != CLASS_COMPOSITE)
        return NULL;
    struct node *result = decompose_softmax(graph, node);
    if (result)
        result->type.dtype = node->type.dtype;
    return result;
}

bool decompose(struct graph *graph, const struct pass_context *context)
{
    bool changed = spell_statistics(graph, context);
    changed |= graph_rewrite(graph, decompose_node, NULL);
    changed |= look_up_labels(graph);
    changed |= keep_rows_padded(graph, context);
    return eliminate_common_subexpressions(graph, context) || changed;
}
