#include "compiler/analysis/calibration/underflow.h"

#include "compiler/analysis/calibration/calibration.h"
#include "passes/precision/guard.h"
#include "passes/rewrite.h"

#include <math.h>
#include <stdlib.h>

/* FP16's smallest step is 6e-8, which these floors magnify to over 0.5%. */
static const double tiny_variance = 1e-10, tiny_divisor = 1e-7;

/* How much of a tensor can vanish while the inputs stay in the guard's range. */
enum shrinkage { SHRINKS_NOT, SHRINKS_ROWS, SHRINKS_WHOLE };

/* Of more learnt channels than this, as in a gated MLP, some stay open. */
enum { FEW_CHANNELS = 4 };

struct value {
    enum shrinkage shrinks;
    double degree;    /* with inputs times s, it is times s to this power */
    bool is_deep;     /* behind a norm, a table or a contraction with many channels */
    bool reads_float; /* a float input is among its sources */
};

static bool is_negligible(const struct node *node)
{
    double value;
    return is_uniform(node_under_views(node), &value) && fabs(value) < tiny_divisor;
}

static double exponent_of(const struct node *power)
{
    double exponent;
    return is_uniform(node_under_views(power->inputs[1]), &exponent) ? exponent : 1;
}

/* A sum, or a choice, is only as small as its largest part. */
static enum shrinkage least_of(const struct node *node, int first, const struct value *values)
{
    enum shrinkage least = SHRINKS_WHOLE;
    for (int i = first; i < node->n_inputs; i++)
        if (!is_negligible(node->inputs[i]))
            least = MIN(least, values[node->inputs[i]->id].shrinks);
    return least;
}

/* A factor for whole rows, such as 1 - t or cos(t), which may come near 0 while its input is of any size. */
static bool is_gate(const struct node *product, int side, const struct value *values)
{
    const struct node *factor = node_under_views(product->inputs[side]);
    return values[factor->id].reads_float && !values[factor->id].is_deep && factor->op != OP_INPUT &&
           values[product->inputs[!side]->id].is_deep &&
           type_count(&factor->type) < type_count(&product->type);
}

static enum shrinkage shrinkage_of(const struct node *node, const struct value *values)
{
    if (!dtype_is_float(node->type.dtype) || !node->n_inputs)
        return dtype_is_float(node->type.dtype) && node->op == OP_INPUT && node->role != INPUT_PARAMETER
                   ? SHRINKS_ROWS
                   : SHRINKS_NOT;
    const struct value *first = &values[node->inputs[0]->id];
    switch (node->op) {
    case OP_EXP: return is_softmax_exponential(node) ? SHRINKS_NOT : SHRINKS_WHOLE;
    case OP_SIGMOID: return first->is_deep ? SHRINKS_NOT : SHRINKS_WHOLE;
    case OP_ATTENTION: return values[node->inputs[2]->id].shrinks;
    case OP_MUL:
        return is_gate(node, 0, values) || is_gate(node, 1, values)
                   ? SHRINKS_WHOLE
                   : MAX(first->shrinks, values[node->inputs[1]->id].shrinks);
    case OP_CONV:
    case OP_CONV_DATA:
    case OP_MATMUL:
        return node->n_inputs == 2 ? MAX(first->shrinks, values[node->inputs[1]->id].shrinks) : SHRINKS_NOT;
    case OP_ADD:
    case OP_SUB:
    case OP_MAXIMUM:
    case OP_MINIMUM:
    case OP_CONCAT: return least_of(node, 0, values);
    case OP_DIV: return values[node->inputs[1]->id].shrinks ? SHRINKS_NOT : first->shrinks;
    case OP_POW: return exponent_of(node) > 0 ? first->shrinks : SHRINKS_NOT;
    case OP_WHERE: return least_of(node, 1, values);
    case OP_ABS:
    case OP_CAST:
    case OP_COPY:
    case OP_CUMSUM:
    case OP_EXPM1:
    case OP_GATHER:
    case OP_GELU:
    case OP_GELU_TANH:
    case OP_LOG1P:
    case OP_MEAN:
    case OP_NEG:
    case OP_PAD:
    case OP_REDUCE_MAX:
    case OP_REDUCE_MIN:
    case OP_REDUCE_SUM:
    case OP_RELU:
    case OP_SQRT:
    case OP_TANH:
    case OP_VARIANCE:
    case OP_WINDOW_MAX:
    case OP_WINDOW_SUM: return first->shrinks;
    default: return node_class(node) == CLASS_VIEW ? first->shrinks : SHRINKS_NOT;
    }
}

/* Of a node that shrinks. */
static double degree_of(const struct node *node, const struct value *values)
{
    if (!node->n_inputs)
        return 1;
    double first = values[node->inputs[0]->id].degree, least = INFINITY;
    switch (node->op) {
    case OP_EXP:
    case OP_SIGMOID: return 0;
    case OP_ATTENTION: return values[node->inputs[2]->id].degree;
    case OP_MUL:
    case OP_CONV:
    case OP_CONV_DATA:
    case OP_MATMUL: return first + values[node->inputs[1]->id].degree;
    case OP_POW: return first * exponent_of(node);
    case OP_SQRT: return first / 2;
    case OP_VARIANCE: return first * 2;
    default:
        for (int i = 0; i < node->n_inputs; i++)
            if (values[node->inputs[i]->id].shrinks)
                least = fmin(least, values[node->inputs[i]->id].degree);
        return isinf(least) ? 0 : least;
    }
}

/* The caller frees. */
static struct value *find_values(const struct graph *graph)
{
    struct value *values = allocate(graph->nodes.count, sizeof *values);
    FOR_NODES (node, graph) {
        struct value *value = &values[node->id];
        value->shrinks = shrinkage_of(node, values);
        value->degree = value->shrinks ? degree_of(node, values) : 0;
        value->reads_float = node->op == OP_INPUT && value->shrinks;
        value->is_deep = node_multiplies(node) || node->op == OP_NORMALIZE ||
                         (node->op == OP_GATHER && is_weight(node->inputs[0]));
        for (int i = 0; i < node->n_inputs; i++) {
            value->is_deep |= values[node->inputs[i]->id].is_deep;
            value->reads_float |= values[node->inputs[i]->id].reads_float && dtype_is_float(node->type.dtype);
        }
        if ((node->op == OP_MATMUL || node->op == OP_CONV) &&
            node->type.dims[channel_axis(node)] <= FEW_CHANNELS)
            value->is_deep = false;
    }
    return values;
}

double highest_degree(const struct graph *graph)
{
    struct value *values = find_values(graph);
    double highest = 1;
    FOR_NODES (node, graph)
        if (node_class(node) == CLASS_CONTRACTION)
            highest = fmax(highest, values[node->id].degree);
    free(values);
    return highest;
}

static bool scales_up(const struct node *node, int operand)
{
    if (node->op == OP_NORMALIZE)
        return node->attributes.normalize.epsilon < tiny_variance;
    return node->op == OP_RSQRT || node->op == OP_LOG || (node->op == OP_DIV && operand == 1) ||
           (node->op == OP_POW && exponent_of(node) < 0);
}

void pin_underflowing_layers(struct graph *graph, struct arena *arena)
{
    struct value *values = find_values(graph);
    bool *is_shown = allocate(graph->nodes.count, sizeof *is_shown);
    for (size_t i = 0; i < graph->outputs.count; i++) {
        int id = graph->outputs.items[i].node->id;
        is_shown[id] = values[id].shrinks == SHRINKS_WHOLE;
    }
    for (size_t id = graph->nodes.count; id-- > 0;) {
        struct node *node = graph->nodes.items[id];
        if (is_shown[id] && node_class(node) == CLASS_CONTRACTION)
            pin_contraction(node, PRECISION_TF32, "its values can underflow FP16, with no bias to hide that",
                            arena);
        for (int i = 0; i < node->n_inputs; i++) {
            enum shrinkage shrinks = values[node->inputs[i]->id].shrinks;
            bool is_cause = is_shown[id] && shrinks >= values[id].shrinks;
            is_shown[node->inputs[i]->id] |= shrinks && (is_cause || scales_up(node, i));
        }
    }
    free(is_shown);
    free(values);
}
