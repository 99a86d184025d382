/* The check of a training step. A deep network that is still untrained magnifies any rounding, and learns all
 * the same, so its error from end to end says little. What stops learning is one layer that loses its signal,
 * such as a norm whose operand varies little around a large value. So each layer is judged on its own. */
#include "compiler/analysis/calibration/first_step.h"

#include "compiler/analysis/calibration/probe.h"
#include "compiler/analysis/calibration/suspects.h"
#include "ir/build.h"
#include "ir/gpu.h"
#include "ir/reference/evaluate.h"
#include "passes/bias_size.h"
#include "passes/precision/heads.h"
#include "passes/rewrite.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* BF16's bound. TF32 has three more bits, so beyond the second error only FP32 helps. */
static const double tolerance = 5e-2, beyond_tf32 = 0.1;
/* A target that is this many times its spread is rounded by about 2% of that. */
static const double offset_ratio = 16;
/* Raw inputs do their harm early, so a large model is checked from its start, for this much work. */
static const double budget = 5e10;

static struct graph *first_layers(const struct graph *graph)
{
    struct graph *part = graph_clone(graph);
    part->outputs.count = graph_count_results(part);
    while (part->outputs.count && part->outputs.items[part->outputs.count - 1].is_gradient)
        part->outputs.count--;
    graph_remove_dead(part);
    part->outputs.count = 0;
    double work = 0;
    FOR_NODES (node, part)
        if ((work += node_work(node)) <= budget)
            graph_add_output(part, "", node);
    graph_remove_dead(part);
    return part;
}

static void note_magnitude(void *ranges, const struct node *node, const struct tensor *value)
{
    if (node->source_id < 0)
        return;
    struct tensor_range range = tensor_range(value);
    ((struct range *)ranges)[node->source_id].magnitude =
        range.has_infinity && range.largest < masking_bias ? INFINITY : range.largest;
}

/* The size of a mask that the caller makes decides the step's precision, whether or not it covers a row of
 * this sample. */
static void measure_masks(const struct graph *graph, const struct tensor *inputs,
                          struct calibration *calibration)
{
    struct graph *part = graph_clone(graph);
    part->outputs.count = 0;
    FOR_NODES (node, part) {
        node->source_id = -1;
        if (op_table[node->op].attributes != ATTRIBUTES_ATTENTION || !attention_bias_index(node))
            continue;
        struct node *bias = node->inputs[attention_bias_index(node)];
        struct bias_size size = bias_size(bias);
        if (size.unbounded && size.reads_input) {
            bias->source_id = bias->id;
            graph_add_output(part, "", bias);
        }
    }
    graph_remove_dead(part);
    struct diag ignored = {0}; /* the step that takes this batch reports it */
    if (part->outputs.count && graph_work(part) <= budget) {
        calibration->ranges = find_weight_ranges(graph);
        evaluate_graph(part, inputs, NULL, note_magnitude, calibration->ranges, &ignored);
    }
    diag_clear(&ignored);
    graph_destroy(part);
}

/* Whether the target varies so little from row to row that rounding would hide much of that. */
static bool has_offset(const struct graph *graph, const struct node *target, const struct tensor *inputs)
{
    struct graph *part = graph_clone(graph);
    struct node *x = part->nodes.items[target->id];
    part->layer = x->layer;
    int64_t all = ((int64_t)1 << x->type.rank) - 1;
    struct node *spread = build_reduce(part, OP_VARIANCE, x, x->type.rank && x->type.dims[0] > 1 ? 1 : all);
    struct node *holds = build_binary(
        part, OP_LESS,
        build_with_scalar(part, OP_MUL, build_mean(part, spread, all), offset_ratio * offset_ratio),
        build_mean(part, build_binary(part, OP_MUL, x, x), all));
    part->outputs.count = 0;
    graph_add_output(part, "", holds ? holds : x);
    graph_remove_dead(part);
    struct tensor result = {0};
    struct diag ignored = {0}; /* the step that takes this batch reports it */
    bool is_data = holds;      /* and not another estimate of the model's */
    FOR_NODES (node, part)
        is_data &= !node_multiplies(node);
    bool found = is_data && evaluate_graph(part, inputs, &result, NULL, NULL, &ignored) &&
                 tensor_integer_at(&result, 0);
    free(result.data);
    diag_clear(&ignored);
    graph_destroy(part);
    return found;
}

/* By id, whether that value depends on the node. The caller frees. */
static bool *find_sources(const struct graph *graph, const struct node *value)
{
    bool *is_source = allocate(graph->nodes.count, sizeof *is_source);
    is_source[value->id] = true;
    for (int id = value->id; id >= 0; id--)
        for (int i = 0; is_source[id] && i < graph->nodes.items[id]->n_inputs; i++)
            is_source[graph->nodes.items[id]->inputs[i]->id] = true;
    return is_source;
}

/* Whether the target reads an input that no sample shows. One that the head is computed from does not count,
 * since the first layer has rounded its offset already. */
static bool is_unseen(const struct graph *graph, const struct node *head, const struct node *target,
                      const struct samples *samples)
{
    bool *of_head = find_sources(graph, head), *of_target = find_sources(graph, target), unseen = false;
    for (size_t i = 0; i < graph->inputs.count; i++) {
        int id = graph->inputs.items[i]->id;
        unseen |= of_target[id] && !of_head[id] && (!samples->given || samples->is_seeded[i]);
    }
    free(of_target);
    free(of_head);
    return unseen;
}

void pin_regression_heads(struct graph *graph, const struct samples *samples, struct arena *arena)
{
    const struct node **targets = find_regression_heads(graph), *last = NULL;
    bool widens = false;
    FOR_NODES (node, graph) {
        if (!targets[node->id] || graph->mode != GRAPH_TRAINING)
            continue;
        if (targets[node->id] != last)
            widens = samples->given && has_offset(graph, last = targets[node->id], samples_batch(samples, 0));
        if (widens)
            pin_contraction(node, PRECISION_TF32,
                            "its target varies little around an offset, which 16 bits would blur", arena);
        else if (node->op != OP_MATMUL && is_unseen(graph, node, targets[node->id], samples))
            pin_contraction(node, PRECISION_TF32,
                            "no sample shows whether its target has an offset, which 16 bits would blur",
                            arena);
    }
    free((void *)targets);
}

/* Autodiff gives the gradients layers of their own, with the name and the place of the forward one. */
static void pin_gradients(const struct layer *forward, struct graph *graph, struct calibration *calibration)
{
    FOR_NODES (node, graph) {
        const struct layer *layer = node->layer;
        if (layer->pinned == PRECISION_AUTO && !strcmp(layer->name, forward->name) &&
            !memcmp(&layer->location, &forward->location, sizeof layer->location) &&
            !strncmp(layer->kind, forward->kind, strlen(forward->kind)))
            calibration_pin(calibration, graph, (struct widened_layer){node->id, .follows = true},
                            forward->pinned, forward->pin_reason);
    }
}

static void widen_suspect(const struct suspect *suspect, struct graph *graph, struct calibration *calibration)
{
    const char *reason = arena_format(
        &calibration->arena,
        "widened by calibration: on the sample, 16 bits put it or its reader off by %.3g, over %g",
        suspect->local_error, tolerance);
    size_t first = calibration->widened.count;
    pin_suspect(suspect, suspect->local_error > beyond_tf32 ? PRECISION_FP32 : PRECISION_TF32, reason, graph,
                calibration);
    for (size_t i = first, end = calibration->widened.count; i < end; i++)
        pin_gradients(calibration->widened.items[i].layer, graph, calibration);
}

bool check_first_step(struct graph *graph, const struct tensor *inputs, uint32_t architecture,
                      struct calibration *calibration, struct diag *diag)
{
    if (gpu_has(architecture, GPU_BF16))
        measure_masks(graph, inputs, calibration);
    suspect_list suspects = group_suspects(graph);
    struct graph *part = first_layers(graph);
    bool ranked = rank_suspects(part, inputs, gpu_has(architecture, GPU_BF16) ? DTYPE_BF16 : DTYPE_F16,
                                &suspects, diag);
    graph_destroy(part);
    size_t kept = 0;
    for (; ranked && kept < suspects.count && suspects.items[kept].local_error > tolerance; kept++)
        widen_suspect(&suspects.items[kept], graph, calibration);
    if (ranked) {
        calibration->tolerance = tolerance;
        calibration->first_error = suspects.count ? suspects.items[0].local_error : 0;
        calibration->error = kept < suspects.count ? suspects.items[kept].local_error : 0;
        calibration->n_batches = 1;
    }
    suspects_release(&suspects);
    return ranked;
}
