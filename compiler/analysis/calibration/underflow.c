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

struct value {
    enum shrinkage shrinks;
    bool is_deep; /* behind a contraction or a norm */
};

static bool is_negligible(const struct node *node)
{
    double value;
    return is_uniform(node_under_views(node), &value) && fabs(value) < tiny_divisor;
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

static enum shrinkage shrinkage_of(const struct node *node, const struct value *values)
{
    if (!dtype_is_float(node->type.dtype) || !node->n_inputs)
        return dtype_is_float(node->type.dtype) && node->op == OP_INPUT && node->role != INPUT_PARAMETER
                   ? SHRINKS_ROWS
                   : SHRINKS_NOT;
    const struct value *first = &values[node->inputs[0]->id];
    switch (node->op) {
    case OP_EXP: return is_softmax_exponential(node) ? SHRINKS_NOT : SHRINKS_WHOLE;
    /* Of many learnt channels, as in a gated MLP, some stay open. */
    case OP_SIGMOID: return first->shrinks && !first->is_deep ? SHRINKS_WHOLE : SHRINKS_NOT;
    case OP_MUL:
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
    case OP_WHERE: return least_of(node, 1, values);
    case OP_ABS:
    case OP_CAST:
    case OP_GATHER:
    case OP_GELU:
    case OP_GELU_TANH:
    case OP_MEAN:
    case OP_NEG:
    case OP_PAD:
    case OP_POW:
    case OP_REDUCE_MAX:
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

static bool scales_up(const struct node *node, int operand)
{
    return node->op == OP_NORMALIZE ? node->attributes.normalize.epsilon < tiny_variance
                                    : node->op == OP_RSQRT || (node->op == OP_DIV && operand == 1);
}

void pin_underflowing_layers(struct graph *graph, struct arena *arena)
{
    struct value *values = allocate(graph->nodes.count, sizeof *values);
    bool *is_shown = allocate(graph->nodes.count, sizeof *is_shown);
    FOR_NODES (node, graph) {
        values[node->id].shrinks = shrinkage_of(node, values);
        values[node->id].is_deep = node_multiplies(node) || node->op == OP_NORMALIZE;
        for (int i = 0; i < node->n_inputs; i++)
            values[node->id].is_deep |= values[node->inputs[i]->id].is_deep;
    }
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
