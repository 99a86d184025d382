#include "passes/precision/centering.h"

#include "passes/precision/gain.h"
#include "passes/rewrite.h"

#include <math.h>
#include <stdlib.h>

/* More contractions than this are the body of a network, which FP32 would make many times slower. */
enum { MOST_CONTRACTIONS = 4 };
enum { NO_OFFSET, RAW, TOO_DEEP = RAW + MOST_CONTRACTIONS + 1 };
/* Random weights sum to about their norm. A sum this many times smaller magnifies rounding to about 5e-3. */
static const double cancelling_ratio = 16;

struct value {
    int depth;    /* NO_OFFSET, or RAW plus the contractions that the offset has passed */
    int64_t axes; /* those that run over the latest contraction's channels; bit i is axis i */
    /* The value of which this is a part, a mean or a moment. Two with one origin have the same offset. */
    const struct node *origin;
    bool is_remainder; /* what is left once the offset is gone, with no norm to scale it up again */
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

static int64_t channel_axes(const struct node *node, int64_t before)
{
    if (node_multiplies(node)) {
        int axis = op_table[node->op].attributes == ATTRIBUTES_CONV ? 1 : node->type.rank - 1;
        return (int64_t)(node->type.dims[axis] > 1) << axis;
    }
    if (node->op == OP_RESHAPE)
        return reshaped_axes(&node->inputs[0]->type, &node->type, before);
    if (node->op != OP_TRANSPOSE)
        return before;
    int64_t axes = 0;
    for (int axis = 0; axis < node->type.rank; axis++)
        axes |= (before >> node->attributes.transpose.axes[axis] & 1) << axis;
    return axes;
}

static bool keeps_channels(const struct node *node, int64_t axes)
{
    for (int axis = 0; axis < node->type.rank; axis++)
        if (axes >> axis & 1 && node->type.dims[axis] != node->inputs[0]->type.dims[axis])
            return false;
    return true;
}

static bool keeps_origin(const struct node *node, int64_t axes)
{
    switch (node->op) {
    case OP_SLICE:
    case OP_MEAN:
    case OP_REDUCE_SUM:
    case OP_WINDOW_SUM: return keeps_channels(node, axes);
    case OP_MATMUL: return !is_weight(node->inputs[0]) && !is_weight(node->inputs[1]);
    case OP_PAD:
    case OP_COPY:
    case OP_CAST:
    case OP_ADD:
    case OP_MUL:
    case OP_DIV:
    case OP_POW:
    case OP_WHERE: return true;
    default: return node_class(node) == CLASS_VIEW;
    }
}

/* Masks and other operands that are less deep have no part in the origin. */
static struct value value_of(const struct node *node, const struct value *values, bool is_raw)
{
    struct value value = {0};
    int count = node_multiplies(node) ? factor_count(node) : node->n_inputs;
    for (int i = 0; i < count && dtype_is_float(node->type.dtype); i++) {
        struct value operand = values[node->inputs[i]->id];
        if (operand.depth == value.depth)
            operand = (struct value){value.depth, value.axes | operand.axes,
                                     operand.origin == value.origin ? value.origin : node};
        value = operand.depth >= value.depth ? operand : value;
    }
    if (!value.depth)
        return (struct value){is_raw ? RAW : NO_OFFSET, 0, node};
    bool loses_axes = node_class(node) == CLASS_DEDICATED ||
                      (node_class(node) == CLASS_INDEXING && node->type.rank != node->inputs[0]->type.rank);
    return (struct value){
        loses_axes && !is_raw ? TOO_DEEP : MIN(value.depth + node_multiplies(node), TOO_DEEP),
        channel_axes(node, value.axes), keeps_origin(node, value.axes) ? value.origin : node};
}

/* Whether the weight's runs of `length` elements, `step` apart, sum to about zero. */
static bool sums_to_zero(const struct node *weight, int64_t length, int64_t step)
{
    enum { MOST_RUNS = 256 };
    if (weight->op != OP_CONSTANT || length < 2)
        return false;
    struct tensor values = tensor_hold(&weight->attributes.constant.value);
    int64_t runs = type_count(&weight->type) / length;
    double sums = 0, squares = 0;
    for (int64_t run = 0; run < runs; run += 1 + runs / MOST_RUNS) {
        double sum = 0;
        for (int64_t i = 0; i < length; i++) {
            double element = tensor_float_at(&values, (run / step * length + i) * step + run % step);
            sum += element;
            squares += element * element;
        }
        sums += sum * sum;
    }
    tensor_release(&weight->attributes.constant.value);
    return cancelling_ratio * sqrt(sums) < sqrt(squares);
}

/* A raw input's channels may share an offset. Behind a contraction each has its own, which only a sum over
 * pixels or rows cancels. */
static bool is_zero_sum_filter(const struct node *node, const struct value *values)
{
    if ((node->op != OP_CONV && node->op != OP_MATMUL) || !type_count(&node->inputs[1]->type))
        return false;
    const struct node *w = node->inputs[1];
    const int64_t *dims = w->type.dims;
    struct value x = values[node->inputs[0]->id];
    if (node->op == OP_CONV)
        return sums_to_zero(w, dims[2] * dims[3] * (x.depth == RAW ? dims[1] : 1), 1);
    int rank = w->type.rank;
    if (x.depth)
        return !(x.axes >> (node->type.rank - 1) & 1) && sums_to_zero(w, dims[rank - 2], dims[rank - 1]);
    const struct node *left =
        node->inputs[0]->op == OP_BROADCAST ? node->inputs[0]->inputs[0] : node->inputs[0];
    return !(values[w->id].axes >> (rank - 2) & 1) &&
           sums_to_zero(left, left->type.dims[left->type.rank - 1], 1);
}

static bool centers_channels(const struct node *node, const struct value *values)
{
    if (node->op == OP_SUB)
        return values[node->inputs[0]->id].origin == values[node->inputs[1]->id].origin;
    if (node->op == OP_VARIANCE)
        return !(values[node->inputs[0]->id].axes & node->attributes.reduce.axes);
    return node->op == OP_NORMALIZE && node->attributes.normalize.centered &&
           !(values[node->inputs[0]->id].axes & node->attributes.normalize.axes);
}

/* A batch norm follows the first layer of most networks, and its statistics and gradient are spelled out. The
 * first step's check covers them. */
static bool is_left_to_first_step(const struct graph *graph, const struct node *node)
{
    return graph_has_gradients(graph) && (node->op != OP_NORMALIZE || node->attributes.normalize.axes & 1);
}

static bool keeps_remainder(const struct node *node, const struct value *values)
{
    bool any = false;
    for (int i = 0; i < node->n_inputs; i++)
        any |= values[node->inputs[i]->id].is_remainder;
    return any && keeps_origin(node, 0);
}

/* A covariance of small remainders would underflow, which the guard does not see. */
static bool multiplies_remainders(const struct node *node, const struct value *values)
{
    return node->op == OP_MATMUL && values[node->inputs[0]->id].is_remainder &&
           values[node->inputs[1]->id].is_remainder;
}

/* Whether it compares the entries of a batch with one another. */
static bool cancels_across_rows(const struct node *node, const struct value *values)
{
    if (node->op == OP_NORMALIZE || node->op == OP_VARIANCE)
        return (node->op == OP_NORMALIZE ? node->attributes.normalize.axes : node->attributes.reduce.axes) &
               1;
    if (node->op != OP_SUB)
        return node->type.rank == 2 && !values[node->inputs[0]->id].depth;
    int64_t rows = values[node->inputs[0]->id].origin->type.dims[0];
    return node->inputs[0]->type.dims[0] != rows || node->inputs[1]->type.dims[0] != rows;
}

/* Masks and gates are broadcast, and their contrast is not the result's. */
static bool gives_contrast(const struct node *node, int operand)
{
    if (node_multiplies(node))
        return operand < factor_count(node);
    if (node_class(node) == CLASS_ELEMENTWISE || node->op == OP_BROADCAST)
        return type_count(&node->inputs[operand]->type) == type_count(&node->type);
    return node->op != OP_GATHER || operand == 0;
}

/* A difference that is only added to a value with the offset, as a residual is, hides its errors there. */
static void trace_back(const struct graph *graph, const struct value *values, struct cancellation *marks)
{
    bool *shows = allocate(graph->nodes.count, sizeof *shows);
    for (size_t i = 0; i < graph->outputs.count; i++)
        shows[graph->outputs.items[i].node->id] = true;
    for (size_t id = graph->nodes.count; id-- > 0;) {
        const struct node *node = graph->nodes.items[id];
        struct cancellation mark = marks[id];
        mark.is_deep &= shows[id] || node->op != OP_SUB || values[id].depth;
        for (int i = 0; i < node->n_inputs; i++) {
            const struct node *operand = node->inputs[i];
            bool has_offset = values[operand->id].depth > NO_OFFSET;
            bool is_residual = node->op == OP_ADD && values[node->inputs[!i]->id].depth > NO_OFFSET;
            shows[operand->id] |= !is_residual && (shows[id] || !keeps_origin(node, 0));
            marks[operand->id].is_near |= mark.is_near && has_offset;
            if (mark.is_deep && gives_contrast(node, i) &&
                (has_offset || dtype_is_integer(operand->type.dtype))) {
                marks[operand->id].is_deep = true;
                marks[operand->id].across_rows |= mark.across_rows;
            }
        }
    }
    free(shows);
}

struct cancellation *find_cancelled_offsets(const struct graph *graph, const bool *is_raw, bool narrows_all)
{
    int deep = narrows_all ? RAW + 1 : TOO_DEEP;
    struct cancellation *marks = allocate(graph->nodes.count, sizeof *marks);
    struct value *values = allocate(graph->nodes.count, sizeof *values);
    FOR_NODES (node, graph) {
        struct value *value = &values[node->id];
        struct cancellation *mark = &marks[node->id];
        *value = value_of(node, values, is_raw[node->id]);
        value->is_remainder = keeps_remainder(node, values);
        mark->is_near = multiplies_remainders(node, values);
        if (!centers_channels(node, values) && !(value->depth && is_zero_sum_filter(node, values)))
            continue;
        bool counts = value->depth > NO_OFFSET && value->depth < deep && !is_left_to_first_step(graph, node);
        if (counts) {
            mark->is_near = node_multiplies(node);
            for (int i = 0; i < node->n_inputs; i++)
                marks[node->inputs[i]->id].is_near |= values[node->inputs[i]->id].depth > NO_OFFSET;
        } else if (value->depth >= deep && graph->mode == GRAPH_INFERENCE) {
            *mark = (struct cancellation){false, true, cancels_across_rows(node, values)};
        }
        *value =
            (struct value){is_raw[node->id] ? RAW : NO_OFFSET, 0, node, counts && node->op != OP_NORMALIZE};
    }
    trace_back(graph, values, marks);
    free(values);
    return marks;
}
