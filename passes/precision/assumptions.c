/* Other weights must fit FP16 as the first ones did. The guard sees an activation overflow, but nothing sees
 * one underflow, so each layer's typical magnitude is estimated from the weights before it. */
#include "passes/precision/assumptions.h"

#include "passes/precision/amount.h"
#include "passes/precision/gain.h"
#include "passes/precision/ranges.h"
#include "passes/rewrite.h"

#include <math.h>
#include <stdlib.h>

/* An estimate is rough. One that is small already may shrink by the second figure. */
static const double smallest_estimate = 1e-4, allowed_shrinking = 16, largest_estimate = LARGEST_FP16;
/* How many times its typical magnitude the top of an input's checked range is. */
static const double input_spread = 12;

struct survey {
    const struct graph *graph;
    struct amount *typical; /* by node id: the estimated root mean square */
    bool *meets_fp16;       /* by node id: it is stored in FP16, or a node that is reads it */
    bool *is_factor;        /* by node id: a contraction or a look-up reads it */
};

static void mark_uses(struct survey *survey)
{
    FOR_NODES (node, survey->graph) {
        survey->meets_fp16[node->id] |= node->type.dtype == DTYPE_F16;
        int n_factors = node_multiplies(node) ? factor_count(node) : node->op == OP_GATHER;
        for (int i = 0; i < node->n_inputs; i++) {
            int id = node_under_views(node->inputs[i])->id;
            survey->meets_fp16[id] |= node->type.dtype == DTYPE_F16;
            survey->is_factor[id] |= i < n_factors;
        }
    }
    /* The legalize pass has made these two hold any mask. */
    FOR_NODES (node, survey->graph)
        for (int i = 0; node->op == OP_ATTENTION && attention_offset_index(node) && i < 2; i++)
            survey->meets_fp16[node_under_views(node->inputs[attention_bias_index(node) + i])->id] = false;
}

static struct node *is_tiny(const struct graph *graph, struct amount amount, double limit)
{
    struct node *is_something = amount_is_above(graph, amount, 0);
    return build_binary(graph->recipes, OP_AND, is_something, amount_is_below(graph, amount, limit));
}

static struct amount survey_constant(const struct survey *survey, const struct node *constant)
{
    const struct graph *graph = survey->graph;
    struct tensor_range range = tensor_range(&constant->attributes.constant.value);
    struct amount rms = amount_rms(graph, constant, range);
    if (!rms.recipe)
        return rms;
    const char *name = recipe_of(graph, constant)->layer->name;
    if (survey->meets_fp16[constant->id] && range.largest <= LARGEST_FP16)
        recipe_assume(graph, amount_is_above(graph, amount_largest(graph, constant, range), LARGEST_FP16 + 1),
                      "values from '%s' are too large for FP16", name);
    if (constant->type.dtype == DTYPE_F16 && survey->is_factor[constant->id] &&
        (range.rms == 0 || range.rms >= SMALLEST_FP16_RMS))
        recipe_assume(graph, is_tiny(graph, rms, 0.99 * SMALLEST_FP16_RMS),
                      "values from '%s' are too small for FP16", name);
    return rms;
}

static struct amount scaled(const struct survey *survey, struct amount amount, double factor)
{
    return amount_product(survey->graph, amount, exactly(factor));
}

static struct amount largest_operand(const struct survey *survey, const struct node *node, int first, int end,
                                     struct amount largest)
{
    for (int i = first; i < end; i++)
        if (dtype_is_float(node->inputs[i]->type.dtype))
            largest = amount_maximum(survey->graph, largest, survey->typical[node->inputs[i]->id]);
    return largest;
}

/* K products of random signs add up to the root of K times one. */
static struct amount estimate_contraction(const struct survey *survey, const struct node *node)
{
    const struct graph *graph = survey->graph;
    struct amount x = survey->typical[node->inputs[0]->id];
    int end = node->n_inputs;
    if (node->op == OP_CONV && node->attributes.conv.has_prologue) {
        end -= 2;
        x = amount_product(graph, x, survey->typical[node->inputs[end]->id]);
        x = largest_operand(survey, node, end + 1, end + 2, x);
    }
    double k = node_flops(node) / 2 / (double)MAX(type_count(&node->type), 1);
    struct amount sum =
        amount_product(graph, x, scaled(survey, survey->typical[node->inputs[1]->id], sqrt(k)));
    sum = amount_minimum(graph, largest_operand(survey, node, 2, end, sum), exactly(largest_estimate));
    return node_epilogue(node) && node_epilogue(node)->activation ? scaled(survey, sum, M_SQRT1_2) : sum;
}

static struct amount estimate(const struct survey *survey, const struct node *node)
{
    struct amount first = node->n_inputs ? survey->typical[node->inputs[0]->id] : exactly(1);
    double divisor;
    switch (node->op) {
    case OP_CONSTANT: return survey_constant(survey, node);
    case OP_CONV:
    case OP_CONV_DATA:
    case OP_MATMUL: return estimate_contraction(survey, node);
    case OP_ATTENTION: return survey->typical[node->inputs[2]->id];
    case OP_MUL: return amount_product(survey->graph, first, survey->typical[node->inputs[1]->id]);
    case OP_DIV:
        return is_uniform(node->inputs[1], &divisor) && divisor != 0
                   ? scaled(survey, first, 1 / fabs(divisor))
                   : exactly(1);
    case OP_RELU:
    case OP_GELU:
    case OP_GELU_TANH: return scaled(survey, first, M_SQRT1_2);
    case OP_ADD:
    case OP_SUB:
    case OP_MAXIMUM:
    case OP_WHERE:
    case OP_CONCAT: return largest_operand(survey, node, 0, node->n_inputs, exactly(0));
    case OP_RECURRENT:
    case OP_TANH:
    case OP_SIN: return amount_minimum(survey->graph, first, exactly(1));
    case OP_COPY:
    case OP_CAST:
    case OP_NEG:
    case OP_ABS:
    case OP_MINIMUM:
    case OP_PAD:
    case OP_GATHER:
    case OP_MEAN: return first;
    default:
        return node_class(node) == CLASS_VIEW || node_class(node) == CLASS_REDUCE ||
                       node_class(node) == CLASS_WINDOW
                   ? first
                   : exactly(1);
    }
}

/* The limit is a power of two, so that layers of one kind share the code that tests it. */
static void assume_no_underflow(const struct graph *graph, const struct node *node, struct amount typical)
{
    bool can_shrink = node_class(node) == CLASS_CONTRACTION || node->op == OP_MUL || node->op == OP_COPY;
    if (node->type.dtype != DTYPE_F16 || !can_shrink || !typical.recipe || isnan(typical.value))
        return;
    double limit = typical.value > 0
                       ? fmin(smallest_estimate, exp2(floor(log2(typical.value / allowed_shrinking))))
                       : smallest_estimate;
    recipe_assume(graph, is_tiny(graph, typical, limit), "the results of '%s' would be too small for FP16",
                  *node->layer->name ? node->layer->name : node->layer->kind);
}

void assume_fp16_ranges(const struct graph *graph, const struct input_range *input_ranges)
{
    size_t count = graph->nodes.count;
    struct survey survey = {graph, allocate(count, sizeof(struct amount)), allocate(count, sizeof(bool)),
                            allocate(count, sizeof(bool))};
    mark_uses(&survey);
    for (size_t i = 0; i < graph->inputs.count; i++)
        survey.typical[graph->inputs.items[i]->id] =
            exactly(input_ranges && input_ranges[i].high > 0 && isfinite(input_ranges[i].high)
                        ? input_ranges[i].high / input_spread
                        : 1);
    FOR_NODES (node, graph) {
        if (node->op == OP_INPUT)
            continue;
        survey.typical[node->id] = dtype_is_float(node->type.dtype) ? estimate(&survey, node) : exactly(1);
        assume_no_underflow(graph, node, survey.typical[node->id]);
    }
    free(survey.typical);
    free(survey.meets_fp16);
    free(survey.is_factor);
}
