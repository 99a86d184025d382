#include "compiler/compile.h"

#include "base/parallel.h"
#include "base/timeline.h"
#include "compiler/autotune/choices.h"
#include "compiler/codegen/nvrtc.h"
#include "compiler/lower/describe.h"
#include "compiler/lower/lowering.h"
#include "compiler/select/selection.h"
#include "ir/extents/regroup.h"
#include "ir/text/dump.h"
#include "passes/pipeline.h"
#include "passes/precision/assumptions.h"
#include "runtime/plan/reader.h"

#include <stdlib.h>
#include <string.h>

static const char last_simplifying_pass[] = "scatter";

struct libraries {
    const struct target *target;
    struct contraction_context context;
    struct map *answers; /* by a step's key, since a deep network repeats its layers */
};

static bool library_takes(const void *library, const struct node *node, const struct placement *placements)
{
    const struct libraries *libraries = library;
    struct plan_step step = {0};
    if (!describe_contraction(node, placements, libraries->context, &step))
        return false;
    struct arena scratch = {0};
    const char *key = selection_key(&step, libraries->target, &scratch);
    void **slot = map_slot(libraries->answers, key, strlen(key));
    if (!*slot)
        *slot = arena_copy(&libraries->answers->keys, &(bool){select_supports(libraries->target, &step)},
                           sizeof(bool));
    arena_release(&scratch);
    return *(const bool *)*slot;
}

static struct pass_context context_for(const struct compile_options *options,
                                       const struct libraries *libraries, struct diag *diag)
{
    return (struct pass_context){.precision = options->precision,
                                 .weights = options->weights,
                                 .eager = options->eager,
                                 .no_libraries = options->target.no_libraries,
                                 .architecture = options->target.architecture,
                                 .ranges = options->ranges,
                                 .disabled = options->disabled_passes,
                                 .dumped = options->dumped_passes,
                                 .dump_stream = options->dump_stream,
                                 .diag = diag,
                                 .accepts = library_takes,
                                 .library = libraries,
                                 .agreed = options->agreed,
                                 .states = options->states};
}

/* Adds the time since `clock` to a phase, and restarts the clock. */
static void lap(double *phase, double *clock, const char *finished)
{
    timeline_mark(finished);
    double now = seconds_now();
    *phase += now - *clock;
    *clock = now;
}

static void dump_launches(const struct lowering *lowering, const char *pass)
{
    if (!pass_dumped(lowering->passes, pass))
        return;
    struct text text = {0};
    graph_print(lowering->graph, &text);
    fusion_print(lowering->fusion, &text);
    for (uint32_t i = 0; i < lowering->program->n_steps; i++) {
        const struct plan_step *step = &lowering->program->steps[i];
        text_format(&text, "# step %u: stream %u", i, step->stream);
        for (uint32_t j = 0; j < step->n_waits; j++)
            text_format(&text, "%s %u", j ? "" : ", after", step->waits[j]);
        if (step->kind == STEP_KERNEL && step->kernel.dependent_launch)
            text_format(&text, ", programmatic dependent launch");
        if (step->n_epilogue_operands)
            text_format(&text, ", generated epilogue");
        for (const struct plan_operand *operand = step->operands; operand < step->operands + step->n_operands;
             operand++)
            if (operand->written && operand->space == SPACE_ARENA)
                text_format(&text, ", writes %llu bytes at %llu", (unsigned long long)operand->size,
                            (unsigned long long)operand->offset);
        text_format(&text, "\n");
    }
    fprintf(lowering->passes->dump_stream, "# after %s\n%s", pass, text_string(&text));
    text_release(&text);
}

/* NVRTC's work on the plan's modules, which goes on while the weights are converted and the GPU is timed. */
struct module_build {
    struct plan *plan;
    const struct target *target;
    struct arena *arena;
    struct diag diag;
};

static void *build_modules(void *context)
{
    struct module_build *build = context;
    if (!build->plan->host)
        nvrtc_compile(build->plan->modules, build->plan->n_modules, build->target, build->arena,
                      &build->diag);
    return NULL;
}

static struct select_options selection_options(const struct lowering *lowering)
{
    const struct compile_options *options = lowering->options;
    return (struct select_options){&options->target, options->tune, options->tuning_path,
                                   !pass_enabled(lowering->passes, "overlap")};
}

static bool complete_steps(struct lowering *lowering, double *clock, struct diag *diag)
{
    struct compile_seconds *seconds = &lowering->compilation->seconds;
    if (!write_constants(lowering, diag) || !write_states(lowering, diag))
        return false;
    lap(&seconds->weights, clock, "weights");
    struct select_options selection = selection_options(lowering);
    if (!select_choices(lowering->program->steps, lowering->program->n_steps, &selection,
                        &lowering->compilation->arena, diag) ||
        !fuse_epilogues(lowering, &selection, diag))
        return false;
    lap(&seconds->selection, clock, "selection");
    arrange_steps(lowering);
    const struct plan_program *prepare = lowering->compilation->plan.prepare;
    if (prepare) /* it works in the same arena, between runs */
        lowering->program->arena_bytes = MAX(lowering->program->arena_bytes, prepare->arena_bytes);
    dump_launches(lowering, "fuse-epilogue");
    dump_launches(lowering, "schedule");
    dump_launches(lowering, "overlap");
    dump_launches(lowering, "memory");
    lap(&seconds->passes, clock, "schedule");
    return true;
}

static bool lower(struct lowering *lowering, double *clock, struct diag *diag)
{
    struct compilation *compilation = lowering->compilation;
    dump_launches(lowering, "fuse");
    dump_launches(lowering, "batch");
    place_inputs_and_outputs(lowering);
    place_states(lowering);
    open_guard(lowering, lowering->options->input_ranges);
    struct select_options selection = selection_options(lowering);
    if (!shape_launches(lowering, &selection, diag))
        return false;
    lap(&compilation->seconds.selection, clock, "launch shapes");
    if (!make_steps(lowering, diag) || !make_guard(lowering, diag) || !make_prepare(lowering, diag))
        return false;
    write_modules(lowering);
    lap(&compilation->seconds.kernels, clock, "sources");
    struct module_build build = {&compilation->plan, &lowering->options->target, &compilation->code};
    struct background builder = background_start(build_modules, &build);
    bool complete = complete_steps(lowering, clock, diag);
    background_wait(&builder);
    lap(&compilation->seconds.kernels, clock, "modules");
    if (!diag_take_error(diag, &build.diag) || !complete)
        return false;
    if (lowering->graph->mode == GRAPH_GRADIENTS)
        cut_into_halves(lowering);
    char message[PLAN_MESSAGE_BYTES];
    return plan_verify(&compilation->plan, message) || diag_error(diag, "internal error: %s", message);
}

static bool compile_into(struct compilation *compilation, struct graph *graph,
                         const struct compile_options *options, struct map *answers, double *clock,
                         struct diag *diag)
{
    struct libraries libraries = {
        &options->target, {graph_has_gradients(graph), options->deterministic}, answers};
    struct pass_context passes = context_for(options, &libraries, diag);
    if (!pipeline_run(graph, last_simplifying_pass, "guard", &passes))
        return false;
    if (graph->recipes && options->refit != REFIT_NEVER)
        assume_fp16_ranges(graph, options->input_ranges);
    if (!pipeline_run(graph, "guard", "unpad", &passes))
        return false;
    graph_pack_ports(graph);
    if (!pipeline_run(graph, "unpad", NULL, &passes))
        return false;
    struct fusion fusion;
    fuse(graph, &passes, &fusion);
    lap(&compilation->seconds.passes, clock, "passes");
    struct shared_lowering shared = {0};
    struct lowering lowering = lowering_open(graph, &fusion, &passes, options, compilation, &shared);
    bool ok = lower(&lowering, clock, diag);
    lowering_release(&lowering);
    map_release(&shared.constant_offsets);
    free(shared.checks.messages.items);
    free(shared.constants.items);
    fusion_release(&fusion);
    return ok;
}

static bool run_passes(struct graph *graph, const char *after, const char *last,
                       const struct compile_options *options, struct diag *diag)
{
    struct map answers = {0};
    struct libraries libraries = {
        &options->target, {graph_has_gradients(graph), options->deterministic}, &answers};
    struct pass_context context = context_for(options, &libraries, diag);
    bool ok = pipeline_run(graph, after, last, &context);
    map_release(&answers);
    return ok;
}

struct graph *compile_simplify(const struct graph *source, const struct compile_options *options,
                               struct diag *diag)
{
    struct graph *graph = graph_clone(source);
    FOR_NODES (node, graph)
        node->source_id = node->id;
    if (run_passes(graph, "autodiff", last_simplifying_pass, options, diag)) {
        graph_remove_dead(graph); /* so that the ids stay as they are up to the precision pass */
        return graph;
    }
    graph_destroy(graph);
    return NULL;
}

bool compile_through(struct graph *simplified, const char *last, const struct compile_options *options,
                     struct diag *diag)
{
    return run_passes(simplified, last_simplifying_pass, last, options, diag);
}

struct compilation *compile_simplified(const struct graph *simplified, const struct compile_options *options,
                                       struct diag *diag)
{
    double start = seconds_now(), clock = start;
    struct compilation *compilation = allocate(1, sizeof *compilation);
    compilation->plan = (struct plan){
        .architecture = options->target.architecture,
        .host = options->target.host,
        .eager = options->eager,
        .training = simplified->mode == GRAPH_TRAINING,
        .model = arena_format(&compilation->arena, "%s", options->model_name ? options->model_name : ""),
        .precision = precision_name(options->precision),
        .notes = simplified->has_random_weights
                     ? "the plan was compiled without --weights, so its weights are random\n"
                     : "",
        .programs = arena_allocate(&compilation->arena, 1, sizeof(struct plan_program)),
        .n_programs = 1,
    };
    if (simplified->entry)
        compilation->plan.programs->entry = arena_format(&compilation->arena, "%s", simplified->entry);
    struct graph *graph = graph_clone(simplified);
    struct map answers = {0};
    bool ok = compile_into(compilation, graph, options, &answers, &clock, diag);
    map_release(&answers);
    compilation_take_graph(compilation, graph);
    compilation->seconds.total = seconds_now() - start;
    if (ok)
        return compilation;
    compilation_destroy(compilation);
    return NULL;
}

void compilation_destroy(struct compilation *compilation)
{
    if (!compilation)
        return;
    arena_release(&compilation->arena);
    arena_release(&compilation->code);
    free(compilation);
}

bool compile_run_passes(struct graph *graph, uint64_t passes, const struct compile_options *options,
                        struct diag *diag)
{
    bool ok = true;
    for (size_t i = 0; ok && pass_info(i); i++)
        ok = !(passes >> i & 1) ||
             run_passes(graph, i ? pass_info(i - 1)->name : NULL, pass_info(i)->name, options, diag);
    return ok;
}
