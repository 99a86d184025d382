#include "passes/precision/ranges.h"

#include <stdlib.h>

/* A sample's values must leave a factor of eight, so that few runs need the fallback. */
static const double largest_activation = 8192;
/* Values whose RMS is this near their largest differ only in their last digits, which a norm brings forward.
 */
static const double offset_share = 0.8;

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
    if (seen.risk > range->risk || (seen.risk == range->risk && seen.magnitude > range->magnitude))
        *range = seen;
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
