/* The trim pass: computes only the box of each tensor that an output needs. Demand flows backwards through
 * the axes along which an operation treats its elements independently. Requires nothing, but leaves a graph
 * with empty tensors alone.
 *
 *     slice(relu(matmul(x, w)), row 0)   ->   relu(matmul(slice(x, row 0), w))
 */
#include "passes/simplify/trim.h"

#include "ir/recurrence.h"
#include "passes/pass.h"
#include "passes/repeat.h"
#include "passes/rewrite.h"

#include <stdlib.h>
#include <string.h>

struct box {
    int64_t begin[MAX_RANK], end[MAX_RANK];
    bool wanted;
};

struct trimming {
    struct box *boxes;     /* by old id: the part of the node that is computed */
    struct node *original; /* by old id: the nodes as they were */
    int **operand_ids;
    bool keep_source_ids;
};

static struct box whole(const struct type *type)
{
    struct box box = {.wanted = true};
    memcpy(box.end, type->dims, sizeof box.end);
    return box;
}

/* The operand's axis that starts at the same element offset as this axis of the reshape, or -1. */
static int reshape_axis(const struct type *result, const struct type *operand, int axis)
{
    int64_t outer = 1, operand_outer = 1;
    for (int i = 0; i < axis; i++)
        outer *= result->dims[i];
    for (int i = 0; i < operand->rank && result->dims[axis] > 1; operand_outer *= operand->dims[i++])
        if (operand_outer == outer && operand->dims[i] > 1)
            return i;
    return -1;
}

static bool reshape_separates(const struct node *node, int axis, const struct box *box)
{
    const struct type *operand = &node->inputs[0]->type;
    int other = reshape_axis(&node->type, operand, axis);
    if (other < 0)
        return false;
    int64_t size = node->type.dims[axis], other_size = operand->dims[other];
    return (size % other_size == 0 || other_size % size == 0) && box->begin[axis] * other_size % size == 0 &&
           box->end[axis] * other_size % size == 0;
}

static bool attention_separates(const struct node *node, int axis)
{
    return axis == 0   ? !has_periodic_bias(node)
           : axis == 1 ? node->inputs[1]->type.dims[1] == node->type.dims[1]
                       : axis == 2 && !node->attributes.attention.causal;
}

/* Whether the box's range along this axis can be computed without the rest. */
static bool separates(const struct node *node, int axis, const struct box *box)
{
    const union attributes *attributes = &node->attributes;
    switch (op_table[node->op].attributes) {
    case ATTRIBUTES_AXIS:
        return node->op == OP_GATHER || (axis != attributes->axis && node->op != OP_RANDOM &&
                                         node->op != OP_SCATTER_ADD && node->op != OP_RESULT);
    case ATTRIBUTES_RECURRENT: return axis == 2;
    case ATTRIBUTES_SORT: return axis < node->type.rank - 1;
    case ATTRIBUTES_REDUCE: return true;
    case ATTRIBUTES_PAD: return !attributes->pad.before[axis] && !attributes->pad.after[axis];
    case ATTRIBUTES_NORMALIZE: return !(attributes->normalize.axes >> axis & 1);
    case ATTRIBUTES_WINDOW:
        return attributes->window.size[axis] == 1 && attributes->window.stride[axis] == 1 &&
               !attributes->window.before[axis] && !attributes->window.after[axis];
    case ATTRIBUTES_CONV: return axis == 0 && node->op != OP_CONV_FILTER && node->n_inputs == 2;
    case ATTRIBUTES_MATMUL: return node->n_inputs == 2;
    case ATTRIBUTES_ATTENTION: return node->op == OP_ATTENTION && attention_separates(node, axis);
    default:
        return node->op == OP_RESHAPE
                   ? reshape_separates(node, axis, box)
                   : node_class(node) == CLASS_ELEMENTWISE || node_class(node) == CLASS_VIEW;
    }
}

/* The operand's axis that follows a separable axis of the result, or -1. */
static int operand_axis(const struct node *node, int index, const struct type *operand, int axis)
{
    int rank = node->type.rank, at = (int)node->attributes.axis;
    switch (node->op) {
    case OP_TRANSPOSE: return (int)node->attributes.transpose.axes[axis];
    case OP_RESHAPE: return reshape_axis(&node->type, operand, axis);
    case OP_RECURRENT: return recurrence_has_rows(node, index) ? 1 : -1;
    case OP_SLICE: return axis;
    case OP_GATHER: {
        int n_indexed = index ? operand->rank : rank - operand->rank + 1;
        bool indexed = axis >= at && axis < at + n_indexed;
        return index ? (indexed ? axis - at : -1) : indexed ? -1 : axis < at ? axis : axis - n_indexed + 1;
    }
    case OP_CONV:
    case OP_CONV_DATA: return index ? -1 : 0;
    case OP_MATMUL:
        return axis == rank - 1 - (index == 1)     ? -1
               : axis - (rank - operand->rank) < 0 ? -1
                                                   : axis - (rank - operand->rank);
    case OP_ATTENTION:
        if (axis == 2 && (index == 1 || index == 2))
            return -1;
        axis -= rank - operand->rank; /* a bias may lack leading axes */
        break;
    default: break;
    }
    return operand->rank && axis >= 0 && operand->dims[axis] > 1 ? axis : -1;
}

static struct box operand_box(const struct node *node, int index, const struct type *operand,
                              const struct box *box)
{
    struct box needed = whole(operand);
    for (int axis = 0; axis < node->type.rank; axis++) {
        int64_t begin = box->begin[axis], end = box->end[axis], size = node->type.dims[axis];
        if (node->op == OP_SLICE) {
            int64_t start = node->attributes.slice.start[axis], step = node->attributes.slice.step[axis];
            int64_t first = start + begin * step, last = start + (end - 1) * step;
            needed.begin[axis] = MIN(first, last);
            needed.end[axis] = MAX(first, last) + 1;
            continue;
        }
        int other = end - begin < size ? operand_axis(node, index, operand, axis) : -1;
        if (other >= 0) {
            needed.begin[other] = begin * operand->dims[other] / size;
            needed.end[other] = end * operand->dims[other] / size;
        }
    }
    return needed;
}

static void demand(struct box *box, const struct box *needed)
{
    for (int axis = 0; axis < MAX_RANK; axis++) {
        box->begin[axis] = box->wanted ? MIN(box->begin[axis], needed->begin[axis]) : needed->begin[axis];
        box->end[axis] = MAX(box->end[axis], needed->end[axis]);
    }
    box->wanted = true;
}

static bool has_empty_tensor(const struct graph *graph)
{
    FOR_NODES (node, graph)
        if (!type_count(&node->type))
            return true;
    return false;
}

static void spread_demand(const struct graph *graph, struct box *boxes)
{
    for (size_t id = graph->nodes.count; id-- > 0;) {
        const struct node *node = graph->nodes.items[id];
        struct box *box = &boxes[id];
        for (int axis = 0; axis < node->type.rank; axis++)
            if (!box->wanted || !separates(node, axis, box)) {
                box->begin[axis] = 0;
                box->end[axis] = node->type.dims[axis];
            }
        for (int i = 0; i < node->n_inputs; i++) {
            struct box needed = operand_box(node, i, &node->inputs[i]->type, box);
            demand(&boxes[node->inputs[i]->id], &needed);
        }
    }
}

/* Slices the box `needed` out of `x`, which holds the box `held` of its original tensor. */
static struct node *cut(struct graph *graph, struct node *x, const struct box *held, const struct box *needed)
{
    for (int axis = 0; x && axis < x->type.rank; axis++)
        x = build_slice(graph, x, axis, needed->begin[axis] - held->begin[axis],
                        needed->end[axis] - needed->begin[axis], 1);
    return x;
}

static struct node *trim_node(struct graph *graph, struct node *node, void *context)
{
    const struct trimming *trimming = context;
    const struct node *original = &trimming->original[node->id];
    const struct box *box = &trimming->boxes[node->id];
    for (int i = 0; i < node->n_inputs; i++) {
        int id = trimming->operand_ids[node->id][i];
        struct box needed = operand_box(original, i, &trimming->original[id].type, box);
        if (node->op == OP_SLICE) {
            for (int axis = 0; axis < node->type.rank; axis++)
                node->attributes.slice.start[axis] +=
                    box->begin[axis] * node->attributes.slice.step[axis] - trimming->boxes[id].begin[axis];
            continue;
        }
        struct node *part = cut(graph, node->inputs[i], &trimming->boxes[id], &needed);
        node->inputs[i] = part ? part : node->inputs[i];
    }
    for (int axis = 0; axis < node->type.rank; axis++)
        node->type.dims[axis] = box->end[axis] - box->begin[axis];
    if (!type_same_shape(&node->type, &original->type) && !trimming->keep_source_ids) {
        node->source_id = -1;
        if (node_class(node) == CLASS_CONTRACTION)
            node_explain(graph, node, "computes only the part of %s that the outputs need",
                         type_name(&original->type).text);
    }
    return NULL;
}

/* With `shares`, of each output only that much is needed. */
static bool trim(struct graph *graph, const double *shares)
{
    if (has_empty_tensor(graph))
        return false;
    struct arena arena = {0};
    size_t count = graph->nodes.count;
    struct trimming trimming = {arena_allocate(&arena, count, sizeof(struct box)),
                                arena_allocate(&arena, count, sizeof(struct node)),
                                arena_allocate(&arena, count, sizeof(int *)), shares != NULL};
    FOR_NODES (node, graph) {
        trimming.original[node->id] = *node;
        int *ids = trimming.operand_ids[node->id] =
            arena_allocate(&arena, (size_t)node->n_inputs, sizeof(int));
        for (int i = 0; i < node->n_inputs; i++)
            ids[i] = node->inputs[i]->id;
    }
    for (size_t i = 0; i < graph->outputs.count; i++) {
        const struct node *node = graph->outputs.items[i].node;
        struct box needed = whole(&node->type);
        for (int axis = 0; shares && axis < MIN(node->type.rank, node->type.rank > 2 ? 2 : 1); axis++)
            needed.end[axis] = MAX((int64_t)(shares[axis] * (double)needed.end[axis]), 1);
        demand(&trimming.boxes[node->id], &needed);
    }
    spread_demand(graph, trimming.boxes);
    bool changed = graph_rewrite(graph, trim_node, &trimming);
    arena_release(&arena);
    return changed;
}

void trim_outputs(struct graph *graph, const double shares[2])
{
    trim(graph, shares);
}

/* Before autodiff, so that the backward pass is spared the same work. */
bool trim_forward_pass(struct graph *graph, const struct pass_context *context)
{
    (void)context;
    graph_remove_dead(graph);
    return trim(graph, NULL);
}

bool trim_unneeded(struct graph *graph, const struct pass_context *context)
{
    bool changed = trim(graph, NULL);
    if (changed && pass_enabled(context, "simplify"))
        simplify(graph, context);
    return changed;
}
