#include "passes/layout/orders.h"

#include "passes/pass.h"
#include "passes/rewrite.h"

#include <string.h>

static const int8_t row_major[MAX_RANK] = {0, 1, 2, 3, 4, 5, 6, 7};

/* The order in which the node lies, and how many elements of memory it covers; 0 if it has no order. Views
 * that no strides describe, as in nearest upsampling, keep their base's if they keep its batch and channels.
 */
static int64_t order_of(const struct node *node, int8_t order[MAX_RANK])
{
    struct placement placement;
    const struct node *base = node_under_views(node);
    bool is_strided = view_placement(node, &placement);
    if (!is_strided && (base->type.rank != node->type.rank || base->type.rank < 3 ||
                        memcmp(base->type.dims, node->type.dims, 2 * sizeof *node->type.dims) != 0))
        return 0;
    if (is_strided && node != base)
        order_of_strides(&node->type, placement.strides, order);
    else /* which also says where axes of size 1 belong */
        memcpy(order, base->order, MAX_RANK);
    return MIN(type_count(&node->type), type_count(&base->type));
}

/* The indices' axes take the place of the table's axis. */
static void follow_table(struct node *gather)
{
    const struct node *table = gather->inputs[0];
    int axis = (int)gather->attributes.axis, n_indexed = gather->inputs[1]->type.rank, at = 0;
    int8_t order[MAX_RANK];
    if (is_weight(table) || !order_of(table, order) || is_row_major(&table->type, order))
        return;
    for (int i = 0; i < table->type.rank; i++) {
        for (int j = 0; order[i] == axis && j < n_indexed; j++)
            gather->order[at++] = (int8_t)(axis + j);
        if (order[i] != axis)
            gather->order[at++] = (int8_t)(order[i] < axis ? order[i] : order[i] + n_indexed - 1);
    }
}

void follow_operands(struct node *node)
{
    if (node->op == OP_GATHER) {
        follow_table(node);
        return;
    }
    int64_t most = 0;
    for (int i = 0; i < node->n_inputs; i++) {
        const struct node *operand = node->inputs[i];
        int8_t order[MAX_RANK];
        int64_t covered =
            operand->type.rank == node->type.rank && !is_weight(operand) ? order_of(operand, order) : 0;
        /* Among equals an order that some convolution chose beats an input's. */
        int64_t weight = covered ? 2 * covered + !is_row_major(&operand->type, order) : 0;
        if (weight > most) {
            most = weight;
            memcpy(node->order, order, MAX_RANK);
        }
    }
}

void foresee_layout(struct graph *graph, const struct pass_context *context)
{
    if (!pass_enabled(context, "layout"))
        return;
    FOR_NODES (node, graph) {
        if (node_class(node) == CLASS_CONTRACTION)
            preferred_order(node, node->n_inputs, wants_channels_last(node, context), node->order);
        else if (node_class(node) != CLASS_VIEW && node->op != OP_RESULT)
            follow_operands(node);
    }
}

void forget_layout(struct graph *graph)
{
    FOR_NODES (node, graph)
        if (node_class(node) != CLASS_LEAF)
            memcpy(node->order, row_major, MAX_RANK);
}

void memory_order(const struct node *node, int8_t order[MAX_RANK])
{
    if (!order_of(node, order))
        memcpy(order, row_major, MAX_RANK);
}

int innermost_axis(const struct node *node)
{
    int8_t order[MAX_RANK];
    memory_order(node, order);
    for (int i = node->type.rank - 1; i >= 0; i--)
        if (node->type.dims[order[i]] > 1)
            return order[i];
    return -1;
}
