#include "compiler/driver.h"

#include "base/parallel.h"
#include "compiler/analysis/calibration/inherited.h"
#include "passes/pipeline.h"
#include "passes/state/state.h"
#include "runtime/plan/entries.h"
#include "runtime/plan/query.h"

#include <cuda_runtime_api.h>
#include <string.h>

struct graph *driver_load(const char *path, const struct model_options *model,
                          const struct compile_options *options, struct diag *diag)
{
    struct graph *graph = model_load(path, model, diag);
    struct pass_context passes = {.eager = options->eager,
                                  .disabled = options->disabled_passes,
                                  .dumped = options->dumped_passes,
                                  .dump_stream = options->dump_stream,
                                  .diag = diag};
    if (!graph || pipeline_prepare(graph, &passes))
        return graph;
    graph_destroy(graph);
    return NULL;
}

/* Creates the CUDA context while the passes run, since it takes as long as they do. A failure is ignored
 * here: the code that needs the context meets it again, and reports it. */
static void *start_gpu(void *ordinal)
{
    cudaSetDevice(*(const int *)ordinal);
    return NULL;
}

/* A model that draws random numbers is checked without counting its runs, so that every trial draws the same.
 * Such a trial's plan is not the one to keep. */
static struct calibration *calibrate_on_first_draws(struct graph *graph,
                                                    const struct compile_options *options,
                                                    const struct calibration_request *request,
                                                    struct diag *diag)
{
    struct graph_output count = graph->outputs.items[--graph->outputs.count];
    struct compilation *trial = NULL;
    struct calibration *calibration = calibrate(graph, options, request, &trial, diag);
    compilation_destroy(trial);
    LIST_PUSH(graph->outputs, count);
    return calibration;
}

static struct compilation *calibrate_and_compile(struct graph *graph, struct compile_options options,
                                                 const struct calibration_request *request, struct diag *diag)
{
    struct compilation *compilation = NULL;
    bool draws = graph->mode == GRAPH_INFERENCE && graph_count_results(graph) < graph->outputs.count &&
                 !changes_model_state(graph);
    inherit_widths(graph, options.agreed);
    struct calibration *calibration = draws ? calibrate_on_first_draws(graph, &options, request, diag)
                                            : calibrate(graph, &options, request, &compilation, diag);
    if (calibration)
        bequeath_widths(graph, calibration, options.agreed);
    if (calibration && !compilation) {
        options.ranges = calibration->ranges;
        options.input_ranges = calibration->input_ranges;
        compilation = compile_simplified(graph, &options, diag);
    }
    if (!calibration || !compilation) {
        calibration_destroy(calibration);
        compilation_destroy(compilation);
        return NULL;
    }
    arena_adopt(&compilation->arena, calibration, calibration_destroy);
    compilation->calibration = calibration;
    return compilation;
}

struct compilation *driver_compile(const struct graph *source, const struct compile_options *options,
                                   const struct calibration_request *request, struct diag *diag)
{
    double start = seconds_now();
    struct background starter = {0};
    int gpu;
    if (options->target.present && (options->tune != TUNE_OFF || options->precision == PRECISION_AUTO) &&
        cudaGetDevice(&gpu) == cudaSuccess)
        starter = background_start(start_gpu, &gpu);
    struct graph *graph = compile_simplify(source, options, diag);
    struct compilation *compilation = graph ? calibrate_and_compile(graph, *options, request, diag) : NULL;
    if (compilation)
        compilation_take_graph(compilation, graph);
    else if (graph)
        graph_destroy(graph);
    background_wait(&starter);
    if (compilation) { /* the check counts among the passes */
        double total = seconds_now() - start;
        compilation->seconds.passes += total - compilation->seconds.total;
        compilation->seconds.total = total;
    }
    return compilation;
}

uint32_t driver_shape_order(const struct outline *outline, uint32_t position)
{
    const struct plan_program *programs = outline->plan.programs;
    uint32_t largest = 0;
    for (uint32_t i = 1, count = plan_entry_at(&outline->plan, 0).n_programs; i < count; i++)
        if (plan_input_bytes(&programs[i]) > plan_input_bytes(&programs[largest]))
            largest = i;
    return position == 0 ? largest : position <= largest ? position - 1 : position;
}

static void copy_outline(const struct plan_program *outline, struct plan_program *program)
{
    program->entry = outline->entry;
    program->rows = outline->rows;
    for (uint32_t i = 0; i < program->n_inputs; i++)
        program->inputs[i].has_rows = outline->inputs[i].has_rows;
    for (uint32_t i = 0; i < program->n_outputs; i++)
        program->outputs[i].has_rows = outline->outputs[i].has_rows;
}

/* The largest shape was merged first, and moves back to its place in the lists. */
static void restore_order(struct joint_compilation *joint)
{
    uint32_t place = driver_shape_order(joint->outline, 0);
    struct plan_program *programs = joint->merger.plan.programs, largest = programs[0];
    memmove(programs, programs + 1, place * sizeof *programs);
    programs[place] = largest;
}

static bool check_shared_states(const struct state_table *table, const struct graph *graph, const char *shape,
                                struct diag *diag)
{
    FOR_NODES (node, graph) {
        const struct stored_state *stored =
            node->op == OP_STATE ? state_table_find(table, node->name, node->type.dtype) : NULL;
        if (stored && !type_same_shape(&stored->type, &node->type))
            return diag_error(
                diag,
                "'%s' is %s%s%s, but %s elsewhere in the plan, whose programs share their weights and state",
                node->name, type_name(&node->type).text, *shape ? " with " : "", shape,
                type_name(&stored->type).text);
    }
    return true;
}

static void share_states(struct state_table *table, const struct compilation *compilation)
{
    for (size_t i = 0; i < compilation->n_stored_states; i++) {
        const struct stored_state *state = &compilation->stored_states[i];
        uint64_t end = state->offset + (uint64_t)round_up((int64_t)type_bytes(&state->type), PLAN_ALIGNMENT);
        state_table_add(table, state);
        table->named_bytes = MAX(table->named_bytes, end);
    }
    table->bytes = MAX(table->bytes, plan_state_bytes(&compilation->plan));
}

struct compilation *driver_compile_part(struct joint_compilation *joint, const struct graph *source,
                                        const struct compile_options *options,
                                        const struct calibration_request *request, struct diag *diag)
{
    uint32_t index = driver_shape_order(joint->outline, joint->merger.plan.n_programs);
    if (!check_shared_states(&joint->states, source, joint->outline->shapes[index].name, diag))
        return NULL;
    struct compile_options agreeing = *options;
    agreeing.states = &joint->states;
    agreeing.agreed = options->agreed ? options->agreed : &joint->agreed;
    struct compilation *compilation = driver_compile(source, &agreeing, request, diag);
    if (!compilation)
        return NULL;
    copy_outline(&joint->outline->plan.programs[index], compilation->plan.programs);
    if (!merger_add(&joint->merger, &compilation->plan, &options->target, diag)) {
        compilation_destroy(compilation);
        return NULL;
    }
    share_states(&joint->states, compilation);
    if (!(joint->quantized.error > compilation->calibration->quantized.error))
        joint->quantized = compilation->calibration->quantized;
    if (joint_compilation_is_complete(joint))
        restore_order(joint);
    return compilation;
}

bool joint_compilation_is_complete(const struct joint_compilation *joint)
{
    return joint->merger.plan.n_programs == joint->outline->plan.n_programs;
}

void joint_compilation_release(struct joint_compilation *joint)
{
    map_release(&joint->agreed);
    state_table_release(&joint->states);
    merger_release(&joint->merger);
}
