#include "passes/precision/centering.h"

#include <stdlib.h>

/* The contraction that a value was made from, and the value's axes that run over its channels. */
struct channels {
    const struct node *source;
    int64_t axes; /* bit i is axis i */
};

static int64_t elements_after(const struct type *type, int axis)
{
    int64_t count = 1;
    while (++axis < type->rank)
        count *= type->dims[axis];
    return count;
}

/* Two axes share elements if their ranges of row-major strides overlap. */
static int64_t reshaped_axes(const struct type *from, const struct type *to, int64_t axes)
{
    int64_t result = 0;
    for (int old = 0; old < from->rank; old++)
        for (int new = 0; new < to->rank && (axes >> old & 1); new ++) {
            int64_t a = elements_after(from, old), b = elements_after(to, new);
            result |= (int64_t)(MAX(a, b) < MIN(a * from->dims[old], b * to->dims[new])) << new;
        }
    return result;
}

static struct channels channels_of(const struct node *node, const struct channels *found)
{
    if (node_class(node) == CLASS_CONTRACTION) {
        int axis = node->op == OP_MATMUL ? node->type.rank - 1 : 1;
        return (struct channels){node, (int64_t)(node->type.dims[axis] > 1) << axis};
    }
    if (node_class(node) != CLASS_VIEW && node_class(node) != CLASS_ELEMENTWISE &&
        node_class(node) != CLASS_WINDOW && node->op != OP_PAD)
        return (struct channels){0};
    struct channels channels = {0};
    for (int i = 0; i < node->n_inputs && !channels.source; i++)
        channels = found[node->inputs[i]->id];
    int64_t before = channels.axes;
    if (node->op == OP_RESHAPE)
        channels.axes = reshaped_axes(&node->inputs[0]->type, &node->type, before);
    if (node->op == OP_TRANSPOSE) {
        channels.axes = 0;
        for (int axis = 0; axis < node->type.rank; axis++)
            channels.axes |= (before >> node->attributes.transpose.axes[axis] & 1) << axis;
    }
    return channels;
}

bool *find_centered_by_channel(const struct graph *graph)
{
    bool *centered = allocate(graph->nodes.count, sizeof *centered);
    struct channels *found = allocate(graph->nodes.count, sizeof *found);
    FOR_NODES (node, graph) {
        found[node->id] = channels_of(node, found);
        if (node->op != OP_NORMALIZE || !node->attributes.normalize.centered)
            continue;
        struct channels channels = found[node->inputs[0]->id];
        int64_t axes = node->attributes.normalize.axes;
        /* A batch norm follows the first layer of most networks. The first step's check covers it. */
        bool is_batch_norm = graph_has_gradients(graph) && (axes & 1);
        if (channels.source && !(channels.axes & axes) && !is_batch_norm)
            centered[channels.source->id] = true;
    }
    free(found);
    return centered;
}
