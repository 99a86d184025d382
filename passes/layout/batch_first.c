/* The batch-first pass. PyTorch's MultiheadAttention swaps the batch and the tokens, applies its linear
 * layers, and swaps them back. A linear layer takes its rows in any order, so this moves the swaps towards
 * the attention, whose strides absorb them. Otherwise each projection would need a copy.
 *
 *     swap(x) w + b                 ->   swap(x w + b)
 *     swap(merged_heads w + b)      ->   swap(merged_heads) w + b
 *
 * The rules undo each other, so the pass sweeps a graph only once.
 */
#include "passes/pass.h"
#include "passes/rewrite.h"

static bool swaps_rows(const struct node *node)
{
    const int64_t *axes = node->attributes.transpose.axes, *dims = node->type.dims;
    return node->op == OP_TRANSPOSE && node->type.rank == 3 && axes[0] == 1 && axes[1] == 0 && dims[0] > 1 &&
           dims[1] > 1 && dims[2];
}

static bool is_linear(const struct node *node)
{
    return node->op == OP_MATMUL && node->n_inputs == 2 && node->inputs[1]->type.rank == 2;
}

/* Of rows + vector. */
static bool adds_bias(const struct node *node)
{
    return node->op == OP_ADD && type_same_shape(&node->inputs[0]->type, &node->type) &&
           type_count(&node->inputs[1]->type) == width_of(node) &&
           width_of(node->inputs[1]) == width_of(node);
}

/* The same rows in another shape, if nothing else reads them; or NULL. */
static struct node *own_rows(struct node *node)
{
    struct node *rows = node;
    while (rows->op == OP_RESHAPE && rows->n_users <= 1)
        rows = rows->inputs[0];
    return rows->n_users <= 1 && width_of(rows) == width_of(node) ? rows : NULL;
}

/* A linear layer's matmul or bias, on other rows. */
static struct node *applied_to(struct graph *graph, const struct node *node, struct node *rows)
{
    struct node *second = node->inputs[1];
    if (node->op == OP_ADD)
        second = build_reshape(graph, second, 3, (int64_t[]){1, 1, width_of(node)});
    return rebuild(graph, node, (struct node *[]){rows, second}, 2, NULL, NULL);
}

static struct node *move_before_swap(struct graph *graph, struct node *node, const struct node *swap)
{
    struct node *swapped = build_swap_axes(graph, applied_to(graph, node, swap->inputs[0]), 0, 1);
    return build_reshape(graph, swapped, node->type.rank, node->type.dims);
}

static struct node *move_after_swap(struct graph *graph, const struct node *swap)
{
    struct node *last = own_rows(swap->inputs[0]);
    struct node *matmul = last && adds_bias(last) ? own_rows(last->inputs[0]) : last;
    if (!matmul || !is_linear(matmul) || under_reshapes(matmul->inputs[0])->op != OP_TRANSPOSE)
        return NULL;
    const int64_t *dims = swap->inputs[0]->type.dims;
    struct node *rows = build_reshape(graph, under_reshapes(matmul->inputs[0]), 3,
                                      (int64_t[]){dims[0], dims[1], width_of(matmul->inputs[0])});
    struct node *product = applied_to(graph, matmul, build_swap_axes(graph, rows, 0, 1));
    return last == matmul ? product : applied_to(graph, last, product);
}

static struct node *move_swap(struct graph *graph, struct node *node, void *context)
{
    (void)context;
    if (swaps_rows(node))
        return move_after_swap(graph, node);
    if (!is_linear(node) && !adds_bias(node))
        return NULL;
    const struct node *swap = is_linear(node) ? under_reshapes(node->inputs[0]) : own_rows(node->inputs[0]);
    bool moves = swap && swaps_rows(swap) && width_of(swap) == width_of(node->inputs[0]) &&
                 (is_linear(node) || is_linear(swap->inputs[0]));
    return moves ? move_before_swap(graph, node, swap) : NULL;
}

bool keep_forward_batch_first(struct graph *graph, const struct pass_context *context)
{
    (void)context;
    return graph_has_gradients(graph) && graph_rewrite(graph, move_swap, NULL);
}

bool keep_batch_first(struct graph *graph, const struct pass_context *context)
{
    (void)context;
    return !graph_has_gradients(graph) && graph_rewrite(graph, move_swap, NULL);
}
