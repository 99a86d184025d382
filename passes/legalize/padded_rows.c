/* The pad pass leaves a matmul's odd rows as slices of whole words, which a loop kernel
 * reads an element at a time, and copies again for the next matmul. Over a vocabulary such as 50,257 that is
 * much of a training step. So the work on long rows moves to the padded width, and masks the padding where it
 * would count.
 *
 *     sum(exp(slice(w)))   ->   sum(where(column < V, exp(w), 0))
 *     pad(exp(slice(w)))   ->   where(column < V, exp(w), 0)
 */
#include "passes/legalize/padded_rows.h"

#include "base/map.h"
#include "passes/pass.h"
#include "passes/rewrite.h"

#include <math.h>

enum { SHORTEST_ROW = 4097, WORD_ELEMENTS = 8, DEEPEST_OPERAND = 6 };

struct padded_rows {
    const struct pass_context *context;
    struct map wholes; /* from a slice that drops padding to its operand */
};

static bool is_weight_gradient(const struct node *matmul)
{
    return matmul->inputs[0]->op == OP_TRANSPOSE && !is_weight(matmul->inputs[1]);
}

static int64_t row_length(const struct node *node)
{
    return node->type.rank ? node->type.dims[node->type.rank - 1] : 1;
}

/* A tensor with such rows that leaves the model must be stored without padding, which would take a copy. */
static bool is_output_length(const struct graph *graph, int64_t length)
{
    for (size_t i = 0; i < graph->outputs.count; i++)
        if (row_length(graph->outputs.items[i].node) == length)
            return true;
    return false;
}

static bool drops_padding(const struct graph *graph, const struct node *slice)
{
    if (slice->op != OP_SLICE || slice->inputs[0]->op != OP_MATMUL || is_weight_gradient(slice->inputs[0]))
        return false;
    const struct node *whole = slice->inputs[0];
    for (int axis = 0; axis < slice->type.rank; axis++)
        if (slice->attributes.slice.start[axis] || slice->attributes.slice.step[axis] != 1 ||
            (axis < slice->type.rank - 1 && slice->type.dims[axis] != whole->type.dims[axis]))
            return false;
    int64_t length = row_length(slice), padding = row_length(whole) - length;
    return length >= SHORTEST_ROW && length % WORD_ELEMENTS && padding && padding < WORD_ELEMENTS &&
           (graph_has_gradients(graph) || !is_output_length(graph, length));
}

static struct node *padded_elementwise(struct graph *graph, const struct map *wholes, const struct node *node,
                                       int64_t width, int depth);

/* The operand at the padded width, or NULL if it would need a copy. One that does not depend on the rows, as
 * a one-hot mask does not, is computed again. */
static struct node *padded_operand(struct graph *graph, const struct map *wholes, struct node *x,
                                   int64_t width, int depth)
{
    struct node *whole = map_get(wholes, &x, sizeof(struct node *));
    if (whole || row_length(x) == 1)
        return !whole ? x : row_length(whole) == width ? whole : NULL;
    struct type type = x->type;
    type.dims[type.rank - 1] = width;
    if (type_count(&x->type) == row_length(x))
        return build_pad(graph, x, type.rank - 1, 0, width - row_length(x), 0);
    if (x->op == OP_IOTA)
        return rebuild(graph, x, NULL, 0, NULL, &type);
    if (x->op == OP_BROADCAST)
        return build_broadcast(graph, padded_operand(graph, wholes, x->inputs[0], width, depth), type.rank,
                               type.dims);
    return depth ? padded_elementwise(graph, wholes, x, width, depth - 1) : NULL;
}

/* The guard would take a large value in the padding of an FP16 tensor for an overflow. */
static struct node *padded_elementwise(struct graph *graph, const struct map *wholes, const struct node *node,
                                       int64_t width, int depth)
{
    if (node_class(node) != CLASS_ELEMENTWISE || node->op == OP_CHECK ||
        (node->type.dtype == DTYPE_F16 && !graph_has_gradients(graph)) ||
        type_count(&node->type) / row_length(node) * width > MAX_ELEMENTS)
        return NULL;
    struct node *operands[3];
    for (int i = 0; i < node->n_inputs; i++)
        if (!(operands[i] = padded_operand(graph, wholes, node->inputs[i], width, depth)))
            return NULL;
    struct type type = node->type;
    type.dims[type.rank - 1] = width;
    return rebuild(graph, node, operands, node->n_inputs, NULL, &type);
}

static struct node *masked(struct graph *graph, struct node *whole, int64_t length, double filling)
{
    if (whole->op == OP_RESHAPE) /* so that all its shapes share one */
        return build_reshape(graph, masked(graph, whole->inputs[0], length, filling), whole->type.rank,
                             whole->type.dims);
    struct type all = whole->type; /* one row alone would be folded into a constant */
    all.dtype = DTYPE_I32;
    struct node *counts =
        build_with_scalar(graph, OP_LESS, build_iota(graph, &all, all.rank - 1), (double)length);
    return build_where(graph, counts, whole, build_scalar(graph, whole->type.dtype, filling));
}

static double identity_of(const struct node *reduction)
{
    return reduction->op == OP_REDUCE_MAX   ? -INFINITY
           : reduction->op == OP_REDUCE_MIN ? INFINITY
                                            : reduction->op == OP_REDUCE_PRODUCT;
}

static bool pads_only_rows(const struct node *pad, const struct node *whole)
{
    for (int axis = 0; axis < pad->type.rank; axis++)
        if (pad->attributes.pad.before[axis])
            return false;
    return type_same_shape(&pad->type, &whole->type) && pad->type.dtype == whole->type.dtype;
}

/* The node at the padded width, if it keeps the rows. */
static struct node *padded_node(struct graph *graph, const struct map *wholes, const struct node *node,
                                struct node *whole)
{
    struct type type = node->type;
    type.dims[type.rank - 1] = row_length(whole);
    if (node->op == OP_RESHAPE)
        return build_reshape(graph, whole, type.rank, type.dims);
    if (node_class(node) == CLASS_REDUCE)
        return rebuild(graph, node, &whole, 1, NULL, NULL);
    return padded_elementwise(graph, wholes, node, row_length(whole), DEEPEST_OPERAND);
}

/* In a weight's gradient the rows' elements become rows of the result, where the padding is dropped. The mask
 * only lets it share its operand with the data's gradient. */
static struct node *padded_weight_gradient(struct graph *graph, const struct padded_rows *rows,
                                           const struct node *matmul)
{
    const struct node *x = matmul->inputs[0];
    struct node *whole = is_weight_gradient(matmul) && x->type.rank == 2
                             ? map_get(&rows->wholes, x->inputs, sizeof(struct node *))
                             : NULL;
    if (!whole || matmul->in_loop_kernel || row_length(whole) * row_length(matmul) > MAX_ELEMENTS)
        return NULL;
    int64_t length = x->type.dims[0];
    struct node *operands[4] = {build_swap_axes(graph, masked(graph, whole, length, 0), 0, 1),
                                matmul->inputs[1]};
    for (int i = 2; i < matmul->n_inputs; i++)
        operands[i] = matmul->inputs[i]->type.rank == 1
                          ? matmul->inputs[i]
                          : build_pad(graph, matmul->inputs[i], 0, 0, row_length(whole) - length, 0);
    struct node *result = rebuild(graph, matmul, operands, matmul->n_inputs, NULL, NULL);
    return library_accepts(result, rows->context) ? build_slice(graph, result, 0, 0, length, 1) : NULL;
}

/* One row alone, such as a bias's gradient, is not worth following. */
static struct node *remember(struct padded_rows *rows, struct node *slice)
{
    if (slice && type_count(&slice->type) > row_length(slice))
        *map_slot(&rows->wholes, &slice, sizeof(struct node *)) = slice->inputs[0];
    return slice;
}

static struct node *pad_rows(struct graph *graph, struct node *node, void *context)
{
    struct padded_rows *rows = context;
    if (drops_padding(graph, node))
        return remember(rows, node);
    if (node->op == OP_MATMUL)
        return padded_weight_gradient(graph, rows, node);
    struct node *whole = NULL;
    int64_t length = 0;
    for (int i = 0; !whole && i < node->n_inputs; i++) {
        whole = map_get(&rows->wholes, &node->inputs[i], sizeof(struct node *));
        length = row_length(node->inputs[i]);
    }
    if (!whole)
        return NULL;
    bool is_float = dtype_is_float(whole->type.dtype);
    if (node->op == OP_PAD)
        return is_float && pads_only_rows(node, whole)
                   ? masked(graph, whole, length, node->attributes.pad.value)
                   : NULL;
    if (node_class(node) == CLASS_REDUCE && row_length(node) == 1 && is_float) {
        struct node *counted = masked(graph, whole, length, identity_of(node));
        return rebuild(graph, node, &counted, 1, NULL, NULL);
    }
    whole = row_length(node) == length ? padded_node(graph, &rows->wholes, node, whole) : NULL;
    return remember(rows, build_slice(graph, whole, -1, 0, length, 1));
}

bool keep_rows_padded(struct graph *graph, const struct pass_context *context)
{
    struct padded_rows rows = {context};
    bool changed = graph_rewrite(graph, pad_rows, &rows);
    map_release(&rows.wholes);
    return changed;
}
