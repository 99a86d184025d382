#include "passes/precision/raw_inputs.h"

#include "ir/quantize.h"
#include "passes/precision/gain.h"
#include "passes/precision/heads.h"
#include "passes/precision/separate_groups.h"
#include "passes/rewrite.h"

#include <math.h>
#include <stdlib.h>

/* FP32 may cost this share of the plan's time before a contraction on raw inputs is narrowed. */
static const double affordable_share = 0.02;
/* With this few features a GEMM is bound by memory, whatever its arithmetic. */
enum { FEW_FEATURES = 32 };

/* Where a value comes from. A node has the latest stage of its operands, unless it starts one itself. */
enum stage {
    STAGE_NEUTRAL, /* weights and masks */
    STAGE_RAW,     /* inputs, and floats made from integers */
    STAGE_LINEAR,  /* contractions of those, before any activation or norm: angles, spectra, distances */
    STAGE_HIDDEN   /* a network's own activations, whose scale training has chosen */
};

bool holds_large_integers(const struct node *weight, enum dtype half)
{
    if (weight->op == OP_INPUT) /* nothing is known of the caller's weights */
        return false;
    const struct tensor *value = &weight->attributes.constant.value;
    int64_t count = type_count(&weight->type);
    for (int64_t i = 0; i < count; i += 1 + count / 64)
        if (tensor_float_at(value, i) != floor(tensor_float_at(value, i)))
            return false;
    return tensor_range(value).largest > (half == DTYPE_F16 ? 2048 : 256);
}

static bool is_magnifier(const struct node *node)
{
    return node->op == OP_SIN || node->op == OP_COS || node->op == OP_LOG;
}

static bool is_activation(const struct node *node)
{
    switch (node->op) {
    case OP_RELU:
    case OP_GELU:
    case OP_GELU_TANH:
    case OP_SIGMOID:
    case OP_TANH:
    case OP_ERF:
    case OP_EXP:
    case OP_EXPM1:
    case OP_SOFTMAX:
    case OP_LOG_SOFTMAX:
    case OP_RECURRENT:
    case OP_ATTENTION: return true;
    default: return is_magnifier(node);
    }
}

static enum stage stage_of(const struct node *node, const enum stage *stages)
{
    if (!dtype_is_float(node->type.dtype) || is_quantized_weight(node))
        return STAGE_NEUTRAL;
    /* An input that is declared with 16 bits has been rounded already. */
    if (node->op == OP_INPUT && node->role != INPUT_PARAMETER)
        return dtype_is_half(node->type.dtype) || node->role == INPUT_GRADIENT ? STAGE_HIDDEN : STAGE_RAW;
    if (node->op == OP_IOTA || (node->op == OP_CAST && dtype_is_integer(node->inputs[0]->type.dtype)) ||
        (node->op == OP_CONSTANT && node->type.rank && holds_large_integers(node, DTYPE_BF16)))
        return STAGE_RAW;
    if (node->op == OP_NORMALIZE ||
        (node->op == OP_GATHER && (is_weight(node->inputs[0]) || is_quantized_weight(node->inputs[0]))))
        return STAGE_HIDDEN;
    enum stage latest = STAGE_NEUTRAL;
    for (int i = 0; i < node->n_inputs; i++)
        latest = MAX(latest, stages[node->inputs[i]->id]);
    if (latest == STAGE_RAW && node_class(node) == CLASS_CONTRACTION)
        latest = STAGE_LINEAR;
    return latest == STAGE_LINEAR && is_activation(node) ? STAGE_HIDDEN : latest;
}

/* Marks what reaches a sine, cosine or logarithm before any activation. Those turn a small relative error of
 * a large angle, or of a spectrum's strongest line, into a large one. */
static bool *find_magnified(const struct graph *graph, const enum stage *stages)
{
    bool *magnified = allocate(graph->nodes.count, sizeof *magnified);
    for (size_t id = graph->nodes.count; id-- > 0;) {
        const struct node *node = graph->nodes.items[id];
        for (int i = 0; i < node->n_inputs; i++)
            if ((magnified[id] || is_magnifier(node)) && stages[node->inputs[i]->id] == STAGE_LINEAR)
                magnified[node->inputs[i]->id] = true;
    }
    return magnified;
}

/* Marks what decides which boxes survive, or an output's shape. There a rounding near a threshold or a tie
 * adds, drops or moves a whole row, and a sample that is not near one shows nothing of that. */
static bool *find_deciding(const struct graph *graph)
{
    bool *decides = allocate(graph->nodes.count, sizeof *decides);
    for (size_t i = 0; i < graph->outputs.count; i++)
        decides[graph->outputs.items[i].node->id] |= graph->outputs.items[i].is_counts;
    for (size_t id = graph->nodes.count; graph->mode == GRAPH_INFERENCE && id-- > 0;) {
        const struct node *node = graph->nodes.items[id];
        for (int i = 0; i < node->n_inputs; i++)
            decides[node->inputs[i]->id] |= decides[id] || node->op == OP_SUPPRESS;
    }
    return decides;
}

/* Marks the attentions with huge scores, and their queries and keys back to the contractions that make them.
 */
static bool *find_sharp(const struct graph *graph, const struct range *ranges)
{
    bool *sharp = allocate(graph->nodes.count, sizeof *sharp);
    for (size_t id = graph->nodes.count; ranges && id-- > 0;) {
        const struct node *node = graph->nodes.items[id];
        int count = ranges[id].risk == RISK_SHARP         ? 2
                    : sharp[id] && !node_multiplies(node) ? node->n_inputs
                                                          : 0;
        sharp[id] |= count > 0;
        for (int i = 0; i < count; i++)
            sharp[node->inputs[i]->id] = true;
    }
    return sharp;
}

/* The size of the last axis of a raw factor as it is stored, or -1 if no factor is raw. */
static int64_t raw_features(const struct node *contraction, const enum stage *stages)
{
    for (int i = 0; i < factor_count(contraction); i++) {
        const struct node *factor = contraction->inputs[i];
        if (stages[factor->id] != STAGE_RAW)
            continue;
        while (factor->op == OP_TRANSPOSE) /* as in a weight's gradient */
            factor = factor->inputs[0];
        return factor->type.dims[factor->type.rank - 1];
    }
    return -1;
}

/* All the shapes of a plan decide alike, so that they can share the weight. */
static bool agree(const struct pass_context *context, const char *topic, const struct node *contraction,
                  bool choice)
{
    const struct node *weight = contraction->inputs[1];
    return is_weight(weight)
               ? pass_agree(context, topic, weight->type.dims[0], type_count(&weight->type), choice)
               : choice;
}

/* A residual network may end in the sum of many heads, which then share what is affordable. Where the loss is
 * the caller's, an output with many channels is taken for features or scores. */
static bool *find_exact_heads(const struct graph *graph, enum precision narrow, double affordable,
                              const struct pass_context *context)
{
    const struct node **targets = find_regression_heads(graph);
    bool *exact = allocate(graph->nodes.count, sizeof *exact);
    double seconds = 0;
    FOR_NODES (node, graph)
        seconds += targets[node->id] ? fp32_cost(node, narrow, context).extra_seconds : 0;
    FOR_NODES (node, graph) {
        if (!targets[node->id])
            continue;
        bool is_few = node->type.dims[channel_axis(node)] <= FEW_FEATURES;
        bool is_cheap = seconds <= affordable && (is_few || graph->mode == GRAPH_TRAINING);
        exact[node->id] =
            agree(context, "a head stays exact", node, is_cheap || (is_few && node->op == OP_MATMUL));
    }
    free((void *)targets);
    return exact;
}

static void mark_feeders(const struct graph *graph, struct exactness *exact)
{
    for (size_t id = graph->nodes.count; id-- > 0;) {
        const struct node *node = graph->nodes.items[id];
        bool passes_on = exact[id].feeds_exact && !node_multiplies(node) && node->op != OP_NORMALIZE;
        for (int i = 0; i < node->n_inputs; i++)
            exact[node->inputs[i]->id].feeds_exact |= exact[id].reason || passes_on;
    }
}

static enum stage *find_stages(const struct graph *graph)
{
    enum stage *stages = allocate(graph->nodes.count, sizeof *stages);
    FOR_NODES (node, graph)
        stages[node->id] = stage_of(node, stages);
    return stages;
}

/* No layer stays in FP32 for an input that has 16 bits itself, so only the guard counts that as raw. */
static struct cancellation *cancellations_at(const struct graph *graph, const enum stage *stages,
                                             bool for_guard)
{
    bool *is_raw = allocate(graph->nodes.count, sizeof *is_raw), any_half = false;
    FOR_NODES (node, graph) {
        bool is_half =
            for_guard && node->op == OP_INPUT && node->role == INPUT_DATA && dtype_is_half(node->type.dtype);
        is_raw[node->id] = stages[node->id] == STAGE_RAW || is_half;
        any_half |= is_half;
    }
    struct cancellation *cancelled = find_cancelled_offsets(graph, is_raw, any_half);
    free(is_raw);
    return cancelled;
}

struct cancellation *find_cancellations(const struct graph *graph)
{
    enum stage *stages = find_stages(graph);
    struct cancellation *cancelled = cancellations_at(graph, stages, true);
    free(stages);
    return cancelled;
}

struct exactness *find_exact_contractions(const struct graph *graph, enum precision narrow,
                                          const struct pass_context *context)
{
    struct exactness *exact = allocate(graph->nodes.count, sizeof *exact);
    enum stage *stages = find_stages(graph);
    struct cancellation *cancelled = cancellations_at(graph, stages, false);
    bool *magnified = find_magnified(graph, stages);
    bool *decides = find_deciding(graph), *sharp = find_sharp(graph, context->ranges);
    double affordable = affordable_share * graph_seconds(graph, context);
    bool *heads = find_exact_heads(graph, narrow, affordable, context),
         *separate = find_separate_groups(graph);
    FOR_NODES (node, graph) {
        exact[node->id].feeds_exact = decides[node->id] || cancelled[node->id].is_near;
        if (node_class(node) != CLASS_CONTRACTION)
            continue;
        struct fp32_cost cost = fp32_cost(node, narrow, context);
        int64_t features = raw_features(node, stages);
        bool is_cheap =
            cost.extra_seconds <= affordable || (node->op == OP_MATMUL && features <= FEW_FEATURES);
        if (decides[node->id])
            exact[node->id].reason = "it decides a selection, which rounding would change";
        else if (magnified[node->id])
            exact[node->id].reason =
                "a sine, cosine or logarithm would magnify the rounding of its raw input";
        else if (cancelled[node->id].is_near)
            exact[node->id].reason = "a raw input's offset is cancelled here or later, but not its rounding";
        else if (sharp[node->id])
            exact[node->id].reason =
                "an attention's scores are so large that rounding would change its weights";
        else if (features >= 0 && agree(context, "raw input stays exact", node, is_cheap))
            exact[node->id].reason = "it reads a raw input, and narrowing it would save little";
        else if (heads[node->id] && narrow != PRECISION_TF32)
            exact[node->id].reason = "16 bits would blur a target with an offset, and would save little";
        else if (separate[node->id])
            exact[node->id].reason = "its groups stay apart, and tensor cores would carry a NaN between them";
        exact[node->id].in_loop_kernel = exact[node->id].reason && !context->eager &&
                                         agree(context, "exact in a loop kernel", node, cost.in_loop_kernel);
    }
    mark_feeders(graph, exact);
    free(separate);
    free(heads);
    free(sharp);
    free(decides);
    free(cancelled);
    free(magnified);
    free(stages);
    return exact;
}
