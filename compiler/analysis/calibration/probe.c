#include "compiler/analysis/calibration/probe.h"

#include "compiler/analysis/calibration/means.h"
#include "ir/reference/evaluate.h"
#include "ir/tensor/convert.h"
#include "passes/pipeline.h"
#include "passes/rewrite.h"
#include "passes/simplify/trim.h"
#include "passes/state/state.h"

#include <math.h>
#include <stdlib.h>

/* Relative to one operation of a GEMM: one score of an attention, and one element of any result. */
static const double score_work = 1000, element_work = 30;

/* A few tokens still need the keys and values of all, so their own work gets this share of the limit. */
static const double token_share = 0.05;

double node_work(const struct node *node)
{
    if (node_class(node) == CLASS_LEAF || node_class(node) == CLASS_VIEW || !type_count(&node->type))
        return 0;
    double elements = (double)type_count(&node->type);
    double scores = node->op == OP_ATTENTION
                        ? elements / (double)node->type.dims[3] * (double)node->inputs[1]->type.dims[2]
                        : 0;
    return node_flops(node) + score_work * scores + element_work * elements;
}

double graph_work(const struct graph *graph)
{
    double work = 0;
    FOR_NODES (node, graph)
        work += node_work(node);
    return work;
}

static void cut(struct graph *graph, struct excerpt excerpt)
{
    if (excerpt_is_whole(excerpt))
        return;
    graph->outputs.count = graph_count_results(graph);
    graph_remove_dead(graph);
    trim_outputs(graph, excerpt.shares);
}

struct graph *cut_excerpt(const struct graph *graph, struct excerpt excerpt)
{
    struct graph *clone = graph_clone(graph);
    FOR_NODES (node, clone)
        node->source_id = node->id;
    cut(clone, excerpt);
    return clone;
}

static struct excerpt measure(const struct graph *graph, double rows, double tokens)
{
    struct excerpt excerpt = {{rows, tokens}};
    struct graph *clone = cut_excerpt(graph, excerpt);
    excerpt.work = graph_work(clone);
    graph_destroy(clone);
    return excerpt;
}

struct excerpt choose_excerpt(const struct graph *graph, double budget, double limit)
{
    struct excerpt excerpt = measure(graph, fmin(budget / fmax(graph_work(graph), 1), 1), 1);
    return excerpt.work <= limit ? excerpt
                                 : measure(graph, 0, fmin(budget, limit * token_share) / excerpt.work);
}

struct probing {
    const struct graph *cut;
    bool wants_means;
    struct range *ranges;
    double *smallest_rms;
    double *factor_rms; /* by id, of queries and keys; NaN for other nodes */
};

static void observe(void *context, const struct node *node, const struct tensor *value)
{
    const struct probing *probing = context;
    if (probing->wants_means)
        means_observe(probing->cut, node, value, probing->ranges);
    if (!isnan(probing->factor_rms[node->id]))
        probing->factor_rms[node->id] = tensor_range(value).rms;
    if (node->source_id < 0 || !dtype_is_float(node->type.dtype) || node_class(node) == CLASS_VIEW ||
        node->op == OP_CONSTANT)
        return;
    struct tensor_range range = tensor_range(value);
    range_observe(&probing->ranges[node->source_id], node, range);
    if (node->op == OP_ATTENTION)
        range_observe_scores(&probing->ranges[node->source_id], node,
                             probing->factor_rms[node->inputs[0]->id] *
                                 probing->factor_rms[node->inputs[1]->id]);
    bool counts = (node_class(node) == CLASS_CONTRACTION || node->op == OP_INPUT) && range.rms > 0 &&
                  probing->ranges[node->source_id].risk != RISK_SMALL;
    if (counts && (*probing->smallest_rms == 0 || range.rms < *probing->smallest_rms))
        *probing->smallest_rms = range.rms;
}

bool probe(const struct graph *cut, const struct tensor *inputs, const struct tensor *states,
           struct tensor *outputs, struct range *ranges, double *smallest_rms, struct diag *diag)
{
    struct probing probing = {cut, false, ranges};
    probing.smallest_rms = smallest_rms;
    probing.factor_rms = allocate(cut->nodes.count, sizeof(double));
    bool has_cache = changes_model_state(cut); /* which only 16-bit kernels read fast */
    FOR_NODES (node, cut) {
        probing.wants_means |= node->source_id >= 0 && ranges[node->source_id].input_means;
        probing.factor_rms[node->id] = NAN;
        for (int i = 0; node->op == OP_ATTENTION && !has_cache && i < 2; i++)
            probing.factor_rms[node->inputs[i]->id] = 0;
    }
    bool evaluated = evaluate_step(cut, inputs, states, outputs, observe, &probing, diag);
    free(probing.factor_rms);
    return evaluated;
}

static void copy_value(const void *value, const struct tensor *rounded)
{
    tensor_copy(rounded, value);
}

/* The evaluator would read a 16-bit weight from the checkpoint's wider values. */
static struct node *round_weight(struct graph *graph, struct node *node, struct diag *diag)
{
    struct tensor *value = &node->attributes.constant.value;
    struct tensor rounded = tensor_with_innermost(&node->type, tensor_densest_axis(value));
    if (dtype_is_half(node->type.dtype) && value->type.dtype != node->type.dtype &&
        tensor_derive(&rounded, copy_value, arena_copy(&graph->arena, value, sizeof *value), &graph->arena,
                      diag))
        *value = rounded;
    return NULL;
}

/* And it would widen all of a quantised weight to float64. */
static struct node *widen_weight(struct graph *graph, const struct node *node, struct diag *diag)
{
    struct tensor operands[3], wide;
    for (int i = 0; i < node->n_inputs; i++) {
        if (node->inputs[i]->op != OP_CONSTANT)
            return NULL;
        operands[i] = node->inputs[i]->attributes.constant.value;
    }
    return evaluate_weight(node, operands, node->type.dtype, &graph->arena, &wide, diag)
               ? build_constant(graph, &wide)
               : NULL;
}

/* A TF32 contraction rounds its factors as it reads them. Here copies that have its `math` do. */
static struct node *spell_out_rounding(struct graph *graph, struct node *node, void *diag)
{
    if (node->op == OP_CONSTANT)
        return round_weight(graph, node, diag);
    if (node->op == OP_DEQUANTIZE)
        return widen_weight(graph, node, diag);
    bool is_tf32 = node_class(node) == CLASS_CONTRACTION && node->math == PRECISION_TF32;
    for (int i = 0; is_tf32 && i < (node->op == OP_ATTENTION ? 3 : 2); i++) {
        struct node *copy = graph_add(graph, OP_COPY, &node->inputs[i], 1, NULL, NULL);
        if (copy) {
            copy->math = PRECISION_TF32;
            node->inputs[i] = copy;
        }
    }
    return NULL;
}

static bool accept_all(const void *library, const struct node *node, const struct placement *placements)
{
    (void)library, (void)node, (void)placements;
    return true;
}

/* Precision is chosen at the true sizes. The libraries are not asked about the excerpt's. */
struct graph *prepare_simulation(const struct graph *graph, struct excerpt excerpt,
                                 const struct compile_options *options, struct diag *diag)
{
    struct graph *clone = graph_clone(graph);
    struct pass_context context = {
        .eager = options->eager, .disabled = options->disabled_passes, .diag = diag, .accepts = accept_all};
    context.weights = options->weights;
    if (compile_through(clone, "legalize", options, diag) && pipeline_run_pass(clone, "quantize", &context)) {
        cut(clone, excerpt);
        if (pipeline_run_pass(clone, "epilogue", &context) && pipeline_run_pass(clone, "fp8", &context) &&
            pipeline_run_pass(clone, "fp8-residuals", &context))
            graph_rewrite(clone, spell_out_rounding, diag);
    }
    if (!diag_failed(diag))
        return clone;
    graph_destroy(clone);
    return NULL;
}

static void round_value(void *diag, const struct node *node, const struct tensor *value)
{
    struct tensor rounded;
    if (!dtype_is_float(node->type.dtype) || node->type.dtype == DTYPE_F64 ||
        node_class(node) == CLASS_LEAF || node_class(node) == CLASS_VIEW ||
        !tensor_allocate(&rounded, &node->type, diag))
        return;
    tensor_copy(&rounded, value);
    if (node->op == OP_COPY && node->math == PRECISION_TF32 && node->type.dtype == DTYPE_F32)
        round_to_tf32(rounded.data, type_count(&node->type));
    tensor_copy(value, &rounded);
    free(rounded.data);
}

bool simulate(const struct graph *prepared, const struct tensor *inputs, const struct tensor *states,
              struct tensor *outputs, struct diag *diag)
{
    return evaluate_step(prepared, inputs, states, outputs, round_value, diag, diag);
}
