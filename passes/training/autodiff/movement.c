/* The gradients of operations that only move elements: each moves them back. */
#include "ir/lookups.h"
#include "passes/training/autodiff/backward.h"

static struct node *transpose_gradient(struct graph *graph, const struct node *node, struct node *dy)
{
    int64_t inverse[MAX_RANK] = {0};
    for (int i = 0; i < node->type.rank; i++)
        inverse[node->attributes.transpose.axes[i]] = i;
    return build_permuted(graph, dy, inverse);
}

static struct node *pad_gradient(struct graph *graph, const struct node *node, struct node *dy)
{
    for (int axis = 0; axis < node->type.rank; axis++)
        dy = build_slice(graph, dy, axis, node->attributes.pad.before[axis], node->inputs[0]->type.dims[axis],
                         1);
    return dy;
}

static void concat_backward(struct backward *backward, const struct node *node, struct node *dy)
{
    int64_t axis = node->attributes.axis, start = 0;
    for (int i = 0; i < node->n_inputs; i++) {
        int64_t length = node->inputs[i]->type.dims[axis];
        if (wants_gradient(backward, node->inputs[i]))
            add_gradient(backward, node->inputs[i], build_slice(backward->graph, dy, axis, start, length, 1));
        start += length;
    }
}

bool movement_backward(struct backward *backward, struct node *node, struct node *dy)
{
    struct graph *graph = backward->graph;
    const struct node *x = node->inputs[0];
    struct node *dx = dy;
    switch (node->op) {
    case OP_CONCAT: concat_backward(backward, node, dy); return true;
    case OP_SLICE: add_slice_gradient(backward, node, dy); return true;
    case OP_BROADCAST: break;
    case OP_RESHAPE:
        dx = build_reshape(graph, dy->op == OP_RESHAPE ? dy->inputs[0] : dy, x->type.rank, x->type.dims);
        break;
    case OP_TRANSPOSE: dx = transpose_gradient(graph, node, dy); break;
    case OP_PAD: dx = pad_gradient(graph, node, dy); break;
    case OP_GATHER:
        dx = build_scatter_add(graph, dy, node->inputs[1], node->attributes.axis, &x->type);
        break;
    case OP_SCATTER_ADD: dx = build_gather(graph, dy, node->inputs[1], node->attributes.axis); break;
    case OP_SCATTER_REDUCE:
        if (node->attributes.scatter.reduction != REDUCTION_SUM)
            return false;
        dx = build_scattered_elements(graph, dy, node->inputs[1]);
        break;
    default: return false;
    }
    add_gradient(backward, x, dx);
    return true;
}
