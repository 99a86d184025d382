/* The cache-attention pass: gives the attention of a decoder's step, a few queries over keys that earlier
 * runs left, to a kernel of its own. Requires each contraction's precision.
 *
 *     attention(q, keys, values, bias)   ->   the same in a loop kernel, with each row's length
 *
 * The length is found from the bias at run time, so it does not matter how a model spells its mask. All
 * layers that share a mask share that reduction. */
#include "passes/pass.h"
#include "passes/raise/raise.h"
#include "passes/repeat.h"
#include "passes/rewrite.h"

#include <math.h>
#include <stdlib.h>

enum { QUERY, KEY, VALUE };
enum { MOST_TOKENS = 8, WIDEST_HEAD = 256 };

/* What a node is made of. The first two hold through nodes that only move elements. */
enum { KEPT_CACHE = 1, KEPT_INPUT = 2, VARIES = 4, COMPARES_POSITIONS = 8, MULTIPLIED = 16 };

static bool moves_elements(const struct node *node)
{
    return node_class(node) == CLASS_VIEW || node_class(node) == CLASS_INDEXING || node->op == OP_COPY ||
           node->op == OP_CAST || node->op == OP_WHERE;
}

static int origin_of(const struct node *node, const int *origins)
{
    if (node_class(node) == CLASS_LEAF)
        return node->op == OP_CONSTANT || node->role == INPUT_PARAMETER ? 0
               : !dtype_is_float(node->type.dtype)
                   ? VARIES
                   : VARIES | (node->op == OP_STATE ? KEPT_CACHE : KEPT_INPUT);
    int origin = 0;
    for (int i = 0; i < node->n_inputs; i++)
        origin |= origins[node->inputs[i]->id];
    if ((node->op == OP_LESS || node->op == OP_LESS_EQUAL) && origin & VARIES &&
        !dtype_is_float(node->inputs[0]->type.dtype))
        origin |= COMPARES_POSITIONS;
    if (node->op == OP_WHERE && origin & KEPT_INPUT && origin & MULTIPLIED) /* as a scatter is spelled */
        origin |= KEPT_CACHE;
    if (node_multiplies(node))
        return (origin & VARIES) | MULTIPLIED;
    return moves_elements(node) ? origin : origin & ~(KEPT_CACHE | KEPT_INPUT);
}

/* Keys that the caller hands in count as a cache if this run writes into them, or under a mask that moves. */
static bool reads_cache(const struct node *node, const int *origins)
{
    int keys = origins[node->inputs[KEY]->id], bias = attention_bias_index(node);
    return keys & KEPT_CACHE ||
           (keys & KEPT_INPUT && bias && origins[node->inputs[bias]->id] & COMPARES_POSITIONS);
}

static bool fits_kernel(const struct node *node)
{
    for (int i = 0; i < node->n_inputs; i++)
        if (!type_count(&node->inputs[i]->type) || node->inputs[i]->type.dtype == DTYPE_F64)
            return false;
    return !node->attributes.attention.causal && !node->attributes.attention.has_keep &&
           !node->attributes.attention.has_offset && !node->in_loop_kernel &&
           node->type.dims[2] <= MOST_TOKENS &&
           MAX(node->type.dims[3], node->inputs[KEY]->type.dims[3]) <= WIDEST_HEAD;
}

/* One past the last key that the bias does not hide. */
static struct node *build_lengths(struct graph *graph, struct node *bias)
{
    struct node *highest = widen(build_reduce(graph, OP_REDUCE_MAX, bias, 1 << 3));
    struct node *below = widen(build_binary(graph, OP_SUB, bias, highest));
    struct node *hidden = build_binary(graph, OP_OR, build_with_scalar(graph, OP_EQUAL, bias, -INFINITY),
                                       build_with_scalar(graph, OP_LESS_EQUAL, below, hiding_score));
    struct node *keys = build_iota(graph, &(struct type){DTYPE_I32, 4, {1, 1, 1, bias->type.dims[3]}}, 3);
    struct node *ends = build_where(graph, hidden, build_integer(graph, DTYPE_I32, 0),
                                    build_with_scalar(graph, OP_ADD, keys, 1));
    return build_reduce(graph, OP_REDUCE_MAX, ends, 1 << 3);
}

static struct node *with_lengths(struct graph *graph, const struct node *node)
{
    struct node *bias = build_bias_for_every_entry(graph, node);
    int64_t dims[4] = {1, 1, 1, node->inputs[KEY]->type.dims[2]};
    for (int axis = 0; bias && axis < bias->type.rank - 1; axis++)
        dims[axis + 4 - bias->type.rank] = bias->type.dims[axis];
    bias = build_broadcast(graph, bias, 4, dims);
    struct node *operands[] = {node->inputs[QUERY], node->inputs[KEY], node->inputs[VALUE], bias,
                               bias ? build_lengths(graph, bias) : NULL};
    union attributes attributes = node->attributes;
    attributes.attention.has_lengths = true;
    return rebuild(graph, node, operands, COUNT_OF(operands), &attributes, NULL);
}

static struct node *take_attention(struct graph *graph, struct node *node, void *is_taken)
{
    if (!((const bool *)is_taken)[node->id])
        return NULL;
    node->in_loop_kernel = true;
    node_explain(graph, node,
                 "cache attention: its few queries share one read of the keys, which ends at the mask");
    return attention_bias_index(node) ? with_lengths(graph, node) : NULL;
}

bool attend_to_caches(struct graph *graph, const struct pass_context *context)
{
    if (graph->mode != GRAPH_INFERENCE || !pass_enabled(context, "fuse"))
        return false;
    int *origins = allocate(graph->nodes.count, sizeof *origins);
    bool *is_taken = allocate(graph->nodes.count, sizeof *is_taken), any = false;
    FOR_NODES (node, graph) {
        origins[node->id] = origin_of(node, origins);
        any |= is_taken[node->id] =
            node->op == OP_ATTENTION && fits_kernel(node) && reads_cache(node, origins);
    }
    if (any)
        graph_rewrite(graph, take_attention, is_taken);
    free(origins);
    free(is_taken);
    return any;
}
