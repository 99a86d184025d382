#include "compiler/analysis/calibration/calibrate.h"

#include "base/parallel.h"
#include "base/timeline.h"
#include "compiler/analysis/calibration/contrast.h"
#include "compiler/analysis/calibration/first_step.h"
#include "compiler/analysis/calibration/gelu.h"
#include "compiler/analysis/calibration/means.h"
#include "compiler/analysis/calibration/offsets.h"
#include "compiler/analysis/calibration/outcome.h"
#include "compiler/analysis/calibration/quantized.h"
#include "compiler/analysis/calibration/search.h"
#include "compiler/analysis/calibration/underflow.h"
#include "ir/gpu.h"
#include "passes/precision/fp8.h"
#include "passes/rewrite.h"
#include "passes/state/state.h"

#include <math.h>
#include <stdlib.h>

/* Budgets of work (see node_work). The CPU evaluates this much of a seeded sample and of the user's, but at
 * least one row unless that is over the limit. A GPU takes over from the CPU at the fourth figure, and goes
 * on up to the fifth. */
static const double seeded_work = 4e9, given_work = 2e11, cpu_limit = 4e11, gpu_threshold = 2e10,
                    gpu_work = 1e13;
enum { MOST_BATCHES = 1024, MOST_SEEDED_BATCHES = 64 };

struct check {
    struct graph *graph; /* the caller's, with the compared values as further outputs */
    const struct compile_options *options;
    const struct calibration_request *request;
    struct calibration *result;
    struct samples samples;
    struct trials trials;
    struct diag *diag;
};

static bool insists(const struct check *check)
{
    return check->request->tolerance > 0;
}

static bool wants_fp8(const struct check *check)
{
    return check->options->precision == PRECISION_FP8;
}

static bool has_sample(const struct check *check)
{
    for (size_t i = 0; check->request->samples && i < check->graph->inputs.count; i++)
        if (check->request->samples[i].data)
            return true;
    return false;
}

/* The same with and without a GPU. */
static size_t most_batches(const struct check *check)
{
    double work = fmax(graph_work(check->graph), 1);
    return insists(check)      ? SIZE_MAX
           : has_sample(check) ? (size_t)fmin(fmax(gpu_work / work, 1), MOST_BATCHES)
                               : (size_t)fmin(fmax(seeded_work / work, 1), MOST_SEEDED_BATCHES);
}

/* An integer output such as an argmax hides a wrong score, so the floats that it is decided by are compared,
 * unless they follow from an output. So is what replaces a state, which only another entry may read. */
static void expose_deciding_values(struct graph *graph)
{
    enum { COMPUTED = 1, DECIDES = 2, EXPOSED = 4 };
    unsigned char *marks = allocate(graph->nodes.count, 1);
    size_t n_results = graph_count_results(graph), n_outputs = graph->outputs.count;
    for (size_t i = 0; i < n_outputs; i++) {
        const struct graph_output *output = &graph->outputs.items[i];
        if (!output->state)
            marks[output->node->id] |= dtype_is_float(output->dtype) ? EXPOSED : DECIDES;
        else if (output->node->op != OP_PUT && output->state->attributes.constant.role == ROLE_BUFFER)
            marks[output->node->id] |= DECIDES;
    }
    bool is_stateful = changes_model_state(graph);
    FOR_NODES (node, graph) {
        marks[node->id] |= node_multiplies(node);
        for (int i = 0; i < node->n_inputs; i++)
            if (!(is_stateful && marks[node->inputs[i]->id] & EXPOSED))
                marks[node->id] |= marks[node->inputs[i]->id] & COMPUTED;
    }
    for (size_t id = graph->nodes.count; id-- > 0;) {
        struct node *node = graph->nodes.items[id];
        if (dtype_is_float(node->type.dtype) && marks[id] == (COMPUTED | DECIDES))
            graph_add_output(graph, arena_format(&graph->arena, "deciding value %zu", id), node);
        for (int i = 0; !dtype_is_float(node->type.dtype) && i < node->n_inputs; i++)
            marks[node->inputs[i]->id] |= marks[id] & DECIDES;
    }
    free(marks);
    graph_rotate_outputs(graph, n_results, n_outputs);
}

/* A strict FP32 plan, which compiles beside the plan that it is to judge. */
struct reference_build {
    const struct graph *graph;
    struct compile_options options;
    struct compilation *compilation;
    struct diag diag;
};

static void *build_reference(void *context)
{
    struct reference_build *build = context;
    build->compilation = compile_simplified(build->graph, &build->options, &build->diag);
    return NULL;
}

/* A sample may hold an index that the model refuses. A run will report that; here it only ends the check.
 * FP8 has no scales without a probe, so it takes the smallest excerpt however large that is. */
static bool probe_on_cpu(struct check *check, double budget)
{
    struct trials *trials = &check->trials;
    trials->excerpt = choose_excerpt(check->graph, budget, fmax(budget, cpu_limit));
    if (trials->excerpt.work > fmax(budget, cpu_limit) && !wants_fp8(check)) {
        trials->excerpt.work = INFINITY;
        return true;
    }
    size_t n_batches = (size_t)fmin(fmax(budget / trials->excerpt.work, 1), (double)check->samples.n_batches);
    if (changes_model_state(check->graph) && !excerpt_is_whole(trials->excerpt))
        n_batches = 1;
    /* A tolerance asks for the fewest wide layers, so there the search decides what later batches need. */
    size_t n_probed = insists(check) && !wants_fp8(check) ? 1 : n_batches;
    bool probed =
        trials_refer_to_cpu(trials, n_batches, n_probed, check->result->ranges, &check->result->smallest_rms);
    check->result->share = fmin(trials->excerpt.shares[0], trials->excerpt.shares[1]);
    timeline_mark("probe");
    if (!insists(check))
        diag_clear(trials->diag);
    return probed || !insists(check);
}

static void settle_ranges(struct check *check, size_t n_batches)
{
    struct calibration *result = check->result;
    result->input_ranges =
        samples_ranges(&check->samples, MIN(MAX(n_batches, 1), check->samples.n_batches),
                       result->smallest_rms, highest_degree(check->graph), wants_fp8(check), &result->arena);
    check->trials.options.ranges = result->ranges;
    check->trials.options.input_ranges = result->input_ranges;
}

/* Where the FP32 plan cannot be had, as for want of memory, the rows that the CPU has evaluated must do. */
static bool refer_to_gpu(struct check *check, double cpu_budget)
{
    struct trials *trials = &check->trials;
    struct reference_build build = {check->graph, {check->options->target, PRECISION_FP32, TUNE_OFF}};
    struct background builder = background_start(build_reference, &build);
    probe_on_cpu(check, cpu_budget);
    settle_ranges(check, check->samples.n_batches);
    trials->compilation = compile_simplified(check->graph, &trials->options, check->diag);
    background_wait(&builder);
    if (trials->compilation && build.compilation &&
        trials_refer_to_plan(trials, &build.compilation->plan, &build.diag)) {
        check->result->share = 1;
    } else if (trials->compilation && trials->n_batches < check->samples.n_batches) {
        settle_ranges(check, trials->n_batches);
        compilation_destroy(trials->compilation);
        trials->compilation = NULL;
    }
    timeline_mark("reference");
    compilation_destroy(build.compilation);
    diag_clear(&build.diag);
    return !diag_failed(check->diag);
}

static bool find_references(struct check *check)
{
    double work = graph_work(check->graph) * (double)check->samples.n_batches;
    bool wants_gpu = check->samples.given ? work > gpu_threshold
                                          : choose_excerpt(check->graph, 0, INFINITY).work > cpu_limit;
    if (check->options->target.present && wants_gpu && !insists(check))
        return refer_to_gpu(check, wants_fp8(check) ? given_work : seeded_work); /* for its scales */
    bool probed = probe_on_cpu(check, insists(check)         ? INFINITY
                                      : check->samples.given ? given_work
                                                             : seeded_work);
    settle_ranges(check, check->trials.n_batches);
    return probed;
}

static void warn_unchecked(const struct check *check)
{
    if (isinf(check->trials.excerpt.work))
        diag_warning(
            check->diag,
            "the plan's accuracy was not checked, which is too slow on a CPU for a model this large; "
            "compile it once on its GPU, with --tuning FILE to keep the outcome");
    else
        diag_warning(check->diag, "the plan's accuracy was not checked, since the model refuses %s",
                     check->samples.given ? "the sample" : "seeded inputs; give a sample with --input");
}

static bool check_inference(struct check *check)
{
    struct calibration *result = check->result;
    struct trials *trials = &check->trials;
    bool compares = false;
    for (size_t i = 0, count = graph_count_results(check->graph); i < count; i++)
        compares |= dtype_is_float(check->graph->outputs.items[i].dtype);
    if (!compares && insists(check))
        return diag_error(check->diag, "--calibrate compares float outputs, and the model has none");
    result->ranges = find_weight_ranges(check->graph);
    if (wants_fp8(check) && has_sample(check)) /* those of random inputs would mislead */
        means_request(check->graph, result->ranges, &result->arena);
    timeline_mark("weight ranges");
    if (!find_references(check))
        return false;
    if (!trials->n_batches) {
        warn_unchecked(check);
        return true;
    }
    /* The first plan is usually the last, so its tuning shows its progress and its warnings. */
    if (check->options->target.present && !trials->compilation &&
        !(trials->compilation = compile_simplified(check->graph, &trials->options, check->diag)))
        return false;
    result->first_error = trials_run(trials);
    if (!wants_fp8(check))
        try_exact_gelus(trials, result);
    if (trials->error > result->tolerance && !search_widths(trials, check->graph, insists(check), result))
        return false;
    result->error = trials->error;
    result->n_batches = trials->n_batches;
    result->n_trials = trials->count;
    result->on_gpu = check->options->target.present;
    timeline_mark("checked");
    return !diag_failed(trials->diag);
}

/* As tuning does, only a machine with the GPU adds to a named file. Without one, the outcome is always the
 * same. */
static bool check_or_recall(struct check *check)
{
    const struct compile_options *options = check->options;
    pin_offset_layers(check->graph, &check->result->arena);
    pin_underflowing_layers(check->graph, &check->result->arena);
    const char *key = outcome_key(check->graph, options, check->request->samples, most_batches(check),
                                  check->request->tolerance, &check->trials.arena);
    if (wants_fp8(check))
        key = arena_format(&check->trials.arena, "%s fp8 %g", key, check->result->tolerance);
    if (outcome_load(key, check->graph, options->tuning_path, check->result, check->diag)) {
        settle_ranges(check, check->result->n_batches);
        return true;
    }
    return !diag_failed(check->diag) && check_inference(check) &&
           (!check->result->n_batches || (options->tuning_path && !options->target.present) ||
            outcome_save(key, check->graph, options, check->result, check->diag));
}

static bool has_contraction(const struct graph *graph)
{
    FOR_NODES (node, graph)
        if (node_multiplies(node))
            return true;
    return false;
}

/* An explicit `fp16` is not checked. But behind a weight that FP16 cannot hold, its activations are probed.
 */
static void probe_for_fp16(struct check *check)
{
    check->result->ranges = find_weight_ranges(check->graph);
    FOR_NODES (node, check->graph)
        if (node->op == OP_CONSTANT && check->result->ranges[node->id].risk > RISK_AMPLIFIED) {
            probe_on_cpu(check, seeded_work);
            return;
        }
}

static bool allows_fp8(const struct check *check)
{
    uint32_t architecture = check->options->target.architecture;
    if (!gpu_has(architecture, GPU_FP8))
        return diag_error(check->diag,
                          "--precision fp8 needs sm_89 or later, and sm_%u has no FP8 tensor cores; use fp16",
                          architecture);
    if (check->graph->mode != GRAPH_INFERENCE)
        return diag_error(check->diag, "--precision fp8 is for inference; train in bf16");
    if (check->options->refit != REFIT_NEVER)
        return diag_error(
            check->diag,
            "--precision fp8 takes its scales from the weights, so it is not for a plan whose weights can be "
            "replaced, as with --refit or torch.compile; use mpc.compile without that, or fp16");
    if (graph_quantizes(check->graph))
        return diag_error(
            check->diag,
            "the model is quantised already, and keeps its own arithmetic; leave out --precision fp8");
    if (!has_sample(check))
        diag_warning(check->diag,
                     "FP8's scales come from random inputs; give a real sample with --input or --calibrate");
    return true;
}

static bool run_check(struct check *check)
{
    const struct compile_options *options = check->options;
    if (wants_fp8(check) && !allows_fp8(check))
        return false;
    bool trains = check->graph->mode != GRAPH_INFERENCE,
         automatic = options->precision == PRECISION_AUTO || wants_fp8(check);
    if (automatic && !insists(check) && graph_quantizes(check->graph)) /* nothing is narrowed */
        return true;
    if (trains && automatic && !has_sample(check))
        pin_regression_heads(check->graph, &check->samples, &check->result->arena);
    if (trains ? !automatic || !has_sample(check)
               : !(automatic || options->precision == PRECISION_FP16) ||
                     (!has_contraction(check->graph) && !insists(check)))
        return true;
    if (!samples_make(&check->samples, check->graph, check->request->samples, options->seed,
                      trains || !automatic ? 1 : most_batches(check), &check->trials.arena, check->diag))
        return false;
    if (trains) { /* a batch that the model refuses is reported by the step that takes it */
        check_first_step(check->graph, samples_batch(&check->samples, 0), options->target.architecture,
                         check->result, check->trials.diag);
        diag_clear(check->trials.diag);
        pin_regression_heads(check->graph, &check->samples, &check->result->arena);
    } else if (!automatic) {
        probe_for_fp16(check);
    }
    return trains || !automatic || check_or_recall(check);
}

static bool run_check_for_narrow_weights(struct check *check)
{
    return allows_narrow_weights(check->graph, check->options, check->diag) && run_check(check) &&
           measure_narrow_weights(check->graph, check->options, check->request->samples,
                                  has_sample(check) ? given_work : seeded_work, cpu_limit, check->result,
                                  check->diag);
}

struct calibration *calibrate(struct graph *graph, const struct compile_options *options,
                              const struct calibration_request *request, struct compilation **compiled,
                              struct diag *diag)
{
    struct calibration *result = allocate(1, sizeof *result);
    *result = (struct calibration){.tolerance = request->tolerance > 0                ? request->tolerance
                                                : request->aim > 0                    ? request->aim
                                                : options->precision == PRECISION_FP8 ? FP8_AIM
                                                                                      : AUTO_AIM,
                                   NAN,
                                   NAN,
                                   .share = 1};
    struct diag quiet = {0}; /* each trial would repeat the notes of the others */
    struct check check = {
        graph, options, request, result, .trials = {graph, *options, &check.samples, &quiet}, diag};
    size_t n_results = graph_count_results(graph), n_outputs = graph->outputs.count;
    if (graph->mode == GRAPH_INFERENCE)
        expose_deciding_values(graph);
    check.trials.options.dumped_passes = 0;
    check.trials.options.weights.narrows = false; /* no wider arithmetic would make up for them */
    bool checked = options->weights.narrows ? run_check_for_narrow_weights(&check) : run_check(&check);
    result->given = check.samples.given;
    bool is_stale = checked && result->input_ranges && limit_contrasts(graph, &check.samples, result);
    bool is_final = checked && !is_stale && graph->outputs.count == n_outputs && !options->dumped_passes &&
                    !options->weights.narrows;
    graph_rotate_outputs(graph, n_results, graph_count_results(graph));
    graph->outputs.count = n_outputs;
    *compiled = is_final ? check.trials.compilation : NULL;
    if (is_final)
        check.trials.compilation = NULL;
    trials_release(&check.trials);
    if (diag_take_error(diag, &quiet) && checked)
        return result;
    calibration_destroy(result);
    return NULL;
}
