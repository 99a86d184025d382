#include "passes/raise/matrices.h"

#include "passes/placement.h"

#include <string.h>

bool same_matrices(const struct type *a, const struct type *b)
{
    return a->rank >= 2 && b->rank >= 2 && a->dims[a->rank - 1] == b->dims[b->rank - 1] &&
           a->dims[a->rank - 2] == b->dims[b->rank - 2];
}

struct type with_last_axes_swapped(struct type type)
{
    int64_t last = type.dims[type.rank - 1];
    type.dims[type.rank - 1] = type.dims[type.rank - 2];
    type.dims[type.rank - 2] = last;
    return type;
}

static bool moves_only_unit_axes(const struct type *operand, const int64_t *axes)
{
    int8_t order[MAX_RANK];
    for (int i = 0; i < MAX_RANK; i++)
        order[i] = (int8_t)axes[i];
    return is_row_major(operand, order);
}

bool keeps_order(const struct node *node)
{
    return node->op == OP_RESHAPE ||
           (node->op == OP_TRANSPOSE &&
            moves_only_unit_axes(&node->inputs[0]->type, node->attributes.transpose.axes));
}

struct node *in_same_order(struct node *node)
{
    while (keeps_order(node))
        node = node->inputs[0];
    return node;
}

struct node *with_other_batch(const struct node *node)
{
    for (const struct node *view = node; keeps_order(view) && (view == node || view->n_users <= 1);
         view = view->inputs[0])
        if (same_matrices(&node->type, &view->inputs[0]->type))
            return view->inputs[0];
    return NULL;
}

/* Negative if no earlier axis is longer than 1. */
static int long_axis_before(const struct type *type, int axis)
{
    do
        axis--;
    while (axis >= 0 && type->dims[axis] == 1);
    return axis;
}

struct node *before_transposing(struct node *node, int64_t axes[MAX_RANK])
{
    const struct node *view = in_same_order(node);
    int columns = long_axis_before(&view->type, view->type.rank),
        rows = long_axis_before(&view->type, columns);
    if (view->op != OP_TRANSPOSE || rows < 0 ||
        !same_matrices(&node->type,
                       &(struct type){.rank = 2, {view->type.dims[rows], view->type.dims[columns]}}))
        return NULL;
    memcpy(axes, view->attributes.transpose.axes, MAX_RANK * sizeof *axes);
    axes[rows] = view->attributes.transpose.axes[columns];
    axes[columns] = view->attributes.transpose.axes[rows];
    return view->inputs[0];
}

struct node *only_transposed(struct node *node)
{
    int64_t axes[MAX_RANK];
    struct node *operand = before_transposing(node, axes);
    if (!operand || !moves_only_unit_axes(&operand->type, axes))
        return NULL;
    struct node *source = in_same_order(operand);
    for (const struct node *view = node; view != source; view = view->inputs[0])
        if (view->n_users > 1)
            return NULL;
    struct type wanted = with_last_axes_swapped(node->type);
    return same_matrices(&source->type, &wanted) ? source : NULL;
}
