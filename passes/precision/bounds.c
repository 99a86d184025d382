/* The guard pass. It proves which values stay inside FP16's range whatever the inputs, so that no kernel has
 * to watch them. A norm gives the first bound, and the layers after it carry that forward:
 *
 *     n = normalize(x)     the mean square of each row is at most 1
 *     q = matmul(n, w)     |q| <= K max|w|, so q is marked
 *
 * It needs the norms whole, so it runs before decompose. guard.h has what is done about the other values. */
#include "passes/precision/bounds.h"

#include "passes/pass.h"
#include "passes/precision/amount.h"
#include "passes/precision/gain.h"
#include "passes/rewrite.h"

#include <math.h>
#include <stdlib.h>

/* Leaves room for the rounding of the operands. */
static const double safe_magnitude = 0.9 * LARGEST_FP16;

struct bound {
    struct amount largest; /* magnitude */
    struct amount rms;     /* of any row along the last axis */
};

struct proof {
    const struct graph *graph;
    struct bound *bounds; /* by node id */
};

static const struct bound unbounded = {{INFINITY}, {INFINITY}};

static struct bound uniformly(struct amount largest)
{
    return (struct bound){largest, largest};
}

/* A weight is read only when it meets a bounded value, which spares most convolutional networks the pass. */
static struct bound bound_of(const struct proof *proof, const struct node *node)
{
    struct bound *bound = &proof->bounds[node->id];
    if (node->op == OP_CONSTANT && isnan(bound->largest.value)) {
        struct tensor_range range = tensor_range(&node->attributes.constant.value);
        *bound = range.has_infinity ? unbounded : uniformly(amount_largest(proof->graph, node, range));
    }
    return *bound;
}

static bool reads_unbounded(const struct proof *proof, const struct node *node)
{
    for (int i = 0; i < node->n_inputs; i++)
        if (dtype_is_float(node->inputs[i]->type.dtype) &&
            isinf(proof->bounds[node->inputs[i]->id].largest.value))
            return true;
    return false;
}

static struct bound bound_norm(const struct node *node)
{
    double count = 1;
    for (int axis = 0; axis < node->type.rank; axis++)
        count *= node->attributes.normalize.axes >> axis & 1 ? (double)node->type.dims[axis] : 1;
    bool along_rows = node->attributes.normalize.axes == 1 << (node->type.rank - 1);
    return (struct bound){exactly(sqrt(count)), exactly(along_rows ? 1 : sqrt(count))};
}

static struct bound bound_view(const struct node *node, struct bound operand)
{
    const struct type *from = &node->inputs[0]->type, *to = &node->type;
    bool keeps_rows = node->op != OP_TRANSPOSE && from->rank && to->rank &&
                      from->dims[from->rank - 1] == to->dims[to->rank - 1];
    return keeps_rows ? operand : uniformly(operand.largest);
}

/* By Cauchy and Schwarz, a sum of K products is at most K times the two root mean squares. */
static struct bound bound_contraction(const struct proof *proof, const struct node *node)
{
    struct bound x = bound_of(proof, node->inputs[0]);
    double k = node_flops(node) / 2 / (double)MAX(type_count(&node->type), 1);
    struct amount largest =
        amount_product(proof->graph, exactly(k), node->op == OP_MATMUL ? x.rms : x.largest);
    largest = amount_product(proof->graph, largest, bound_of(proof, node->inputs[1]).largest);
    int rescale = node_operands(node).rescale;
    if (rescale)
        largest = amount_product(proof->graph, largest, bound_of(proof, node->inputs[rescale]).largest);
    for (int i = 2; i < (rescale ? rescale : node->n_inputs); i++)
        largest = amount_sum(proof->graph, largest, bound_of(proof, node->inputs[i]).largest);
    return uniformly(largest);
}

static struct bound bound_selection(const struct proof *proof, const struct node *node)
{
    struct amount largest = exactly(node->op == OP_PAD ? fabs(node->attributes.pad.value) : 0);
    for (int i = 0; i < node->n_inputs; i++)
        if (dtype_is_float(node->inputs[i]->type.dtype))
            largest = amount_maximum(proof->graph, largest, bound_of(proof, node->inputs[i]).largest);
    return uniformly(largest);
}

static struct bound bound_product(const struct graph *graph, struct bound a, struct bound b)
{
    struct amount largest = amount_product(graph, a.largest, b.largest);
    struct amount one_way = amount_product(graph, a.rms, b.largest);
    return (struct bound){largest, amount_minimum(graph, one_way, amount_product(graph, a.largest, b.rms))};
}

static struct bound bound_sum(const struct graph *graph, struct bound a, struct bound b)
{
    struct amount largest = amount_sum(graph, a.largest, b.largest);
    return (struct bound){largest, amount_sum(graph, a.rms, b.rms)};
}

/* For a node whose float operands are all bounded. */
static struct bound bound_from_operands(const struct proof *proof, const struct node *node)
{
    struct bound a = bound_of(proof, node->inputs[0]), b = bound_of(proof, node->inputs[node->n_inputs > 1]);
    switch (node->op) {
    case OP_COPY:
    case OP_CAST:
    case OP_NEG:
    case OP_ABS:
    case OP_RELU:
    case OP_GELU:
    case OP_GELU_TANH: return a;
    case OP_ADD:
    case OP_SUB: return bound_sum(proof->graph, a, b);
    case OP_MUL: return bound_product(proof->graph, a, b);
    case OP_MAXIMUM:
    case OP_MINIMUM:
    case OP_WHERE:
    case OP_PAD:
    case OP_CONCAT:
    case OP_GATHER:
    case OP_MEAN:
    case OP_REDUCE_MAX:
    case OP_REDUCE_MIN:
    case OP_WINDOW_MAX: return bound_selection(proof, node);
    case OP_CONV: return node->attributes.conv.has_prologue ? unbounded : bound_contraction(proof, node);
    case OP_MATMUL: return bound_contraction(proof, node);
    default: return node_class(node) == CLASS_VIEW ? bound_view(node, a) : unbounded;
    }
}

static struct bound bound_dequantized(const struct proof *proof, const struct node *node)
{
    const struct dtype_info *codes = &dtype_table[node->inputs[0]->type.dtype];
    const struct node *zero = node->inputs[2];
    if (!is_fixed_constant(zero))
        return unbounded;
    double largest =
        fmax(codes->highest, -codes->lowest) + tensor_range(&zero->attributes.constant.value).largest;
    struct amount amount =
        amount_product(proof->graph, exactly(largest), bound_of(proof, node->inputs[1]).largest);
    return isnan(amount.value) ? unbounded : uniformly(amount);
}

static struct bound find_bound(const struct proof *proof, const struct node *node)
{
    if (!dtype_is_float(node->type.dtype))
        return node->type.dtype == DTYPE_BOOL ? uniformly(exactly(1)) : unbounded;
    switch (node->op) {
    case OP_CONSTANT: return uniformly(exactly(NAN));
    case OP_NORMALIZE: return bound_norm(node);
    case OP_DEQUANTIZE: return bound_dequantized(proof, node);
    case OP_SIGMOID:
    case OP_TANH:
    case OP_SIN:
    case OP_COS:
    case OP_ERF:
    case OP_SOFTMAX: return uniformly(exactly(1));
    case OP_ATTENTION: /* an average of the values */
        return attention_keep_index(node) ? unbounded : uniformly(bound_of(proof, node->inputs[2]).largest);
    default: break;
    }
    struct bound bound =
        node->n_inputs && !reads_unbounded(proof, node) ? bound_from_operands(proof, node) : unbounded;
    return isnan(bound.largest.value + bound.rms.value) ? unbounded : bound;
}

/* The limit is a little higher, since the test of other weights computes in FP32. */
static void assume_bound(const struct graph *graph, const struct node *node, struct amount largest)
{
    if (largest.recipe && node_class(node) != CLASS_VIEW)
        recipe_assume(graph, amount_is_above(graph, largest, 1.01 * safe_magnitude),
                      "the results of '%s' could be too large for FP16",
                      *node->layer->name ? node->layer->name : node->layer->kind);
}

bool prove_bounds(struct graph *graph, const struct pass_context *context)
{
    if ((context->precision != PRECISION_AUTO && context->precision != PRECISION_FP8) ||
        graph->mode != GRAPH_INFERENCE)
        return false;
    struct proof proof = {graph, allocate(graph->nodes.count, sizeof(struct bound))};
    FOR_NODES (node, graph) {
        struct bound bound = proof.bounds[node->id] = find_bound(&proof, node);
        if (node->op == OP_PUT) /* it stores only its values */
            bound = bound_of(&proof, node->inputs[1]);
        node->fits_fp16 = node->type.dtype == DTYPE_F16 && bound.largest.value <= safe_magnitude;
        if (node->fits_fp16)
            assume_bound(graph, node, bound.largest);
    }
    free(proof.bounds);
    return false;
}

/* A norm's bound does not depend on its operand, so the weights before it are not read. */
void keep_those_within_fp16(const struct graph *graph, bool *marks)
{
    struct proof proof = {graph, allocate(graph->nodes.count, sizeof(struct bound))};
    bool *needed = allocate(graph->nodes.count, sizeof *needed);
    for (size_t id = graph->nodes.count; id-- > 0;) {
        const struct node *node = graph->nodes.items[id];
        needed[id] |= marks[id];
        for (int i = 0; node->op != OP_NORMALIZE && i < node->n_inputs; i++)
            needed[node->inputs[i]->id] |= needed[id];
    }
    FOR_NODES (node, graph) {
        proof.bounds[node->id] = needed[node->id] ? find_bound(&proof, node) : unbounded;
        marks[node->id] = marks[node->id] && bound_of(&proof, node).largest.value <= safe_magnitude;
        if (marks[node->id])
            assume_bound(graph, node_under_views(node), proof.bounds[node->id].largest);
    }
    free(needed);
    free(proof.bounds);
}
