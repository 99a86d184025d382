#include "passes/precision/ranges.h"

#include <math.h>
#include <stdlib.h>

/* A sample's values must leave a factor of eight, so that few runs need the fallback. */
static const double largest_activation = 8192;
/* Values whose RMS is this near their largest differ only in their last digits, which a norm brings forward.
 */
static const double offset_share = 0.8;
/* FP16 moves scores of this typical size by 0.025. The few rows that this changes much are easily missed by a
 * sample. */
static const double sharp_scores = 64;

static struct range classify(struct tensor_range range, double limit, bool is_sum)
{
    if (range.largest > limit)
        return (struct range){RISK_LARGE, range.largest};
    if (range.rms > 0 && range.rms < SMALLEST_FP16_RMS)
        return (struct range){RISK_SMALL, range.rms};
    if (is_sum && range.rms > offset_share * range.largest)
        return (struct range){RISK_OFFSET, range.largest};
    return (struct range){RISK_NONE, range.largest};
}

void range_observe(struct range *range, const struct node *node, struct tensor_range value)
{
    struct range seen = classify(value, largest_activation, node->op == OP_ADD || node->op == OP_SUB);
    seen.input_means = range->input_means;
    if (range->risk == RISK_SHARP) /* its magnitude still counts */
        seen.risk = MAX(seen.risk, RISK_SHARP);
    if (seen.risk > range->risk || (seen.risk == range->risk && seen.magnitude > range->magnitude))
        *range = seen;
}

void range_observe_scores(struct range *range, const struct node *attention, double product)
{
    double head_size = (double)attention->inputs[0]->type.dims[3];
    if (product * sqrt(head_size) * fabs(attention->attributes.attention.scale) > sharp_scores)
        range->risk = MAX(range->risk, RISK_SHARP);
}

/* What a huge factor multiplies may consist of values that FP16 would flush to zero, back to the last
 * contraction. */
static void mark_amplified(const struct graph *graph, struct range *ranges)
{
    for (size_t id = graph->nodes.count; id-- > 0;) {
        const struct node *node = graph->nodes.items[id];
        bool contraction = node_class(node) == CLASS_CONTRACTION;
        bool amplifies =
            ranges[id].risk == RISK_AMPLIFIED && !contraction && node_class(node) != CLASS_COMPOSITE;
        for (int i = 0; (node->op == OP_MUL || contraction) && i < 2; i++) {
            const struct node *factor = node_under_views(node->inputs[i]);
            amplifies |= factor->op == OP_CONSTANT && ranges[factor->id].risk == RISK_LARGE;
        }
        for (int i = 0; amplifies && i < node->n_inputs; i++)
            if (!ranges[node->inputs[i]->id].risk)
                ranges[node->inputs[i]->id].risk = RISK_AMPLIFIED;
    }
}

struct range *find_weight_ranges(const struct graph *graph)
{
    struct range *ranges = allocate(graph->nodes.count, sizeof *ranges);
    FOR_NODES (node, graph)
        if (node->op == OP_CONSTANT && dtype_is_float(node->type.dtype))
            ranges[node->id] = classify(tensor_range(&node->attributes.constant.value), LARGEST_FP16, false);
    mark_amplified(graph, ranges);
    return ranges;
}
