#include "compiler/analysis/calibration/trials.h"

#include "compiler/analysis/report/timing.h"
#include "ir/reference/evaluate.h"
#include "passes/state/state.h"

#include <math.h>
#include <stdlib.h>

static const double timing_seconds = 0.05;

static size_t count_compared(const struct trials *trials)
{
    return graph_count_results(trials->graph);
}

static struct tensor *allocate_references(struct trials *trials, size_t n_batches)
{
    trials->errors = arena_allocate(&trials->arena, trials->samples->n_batches, sizeof *trials->errors);
    return arena_allocate(&trials->arena, n_batches * count_compared(trials), sizeof(struct tensor));
}

/* Runs the batches in turn, each from the states that the one before it left: a plan, or else a graph. */
struct runner {
    const struct trials *trials;
    struct executor *executor;
    const struct graph *graph;
    bool simulates;
    struct range *ranges; /* to be probed; may be NULL */
    double *smallest_rms;
    struct tensor *states; /* of the graph; NULL at first */
    struct diag *diag;
};

static void forget_states(struct runner *runner)
{
    for (size_t i = 0; runner->states && i < runner->graph->states.count; i++)
        free(runner->states[i].data);
    free(runner->states);
    runner->states = NULL;
}

static bool run_on_cpu(struct runner *runner, const struct tensor *inputs, struct tensor *outputs)
{
    const struct graph *graph = runner->graph;
    if (!runner->states)
        runner->states = allocate(graph->states.count, sizeof *runner->states);
    struct tensor *all = allocate(graph->outputs.count, sizeof *all), *states = runner->states;
    bool ok = runner->simulates ? simulate(graph, inputs, states, all, runner->diag)
              : runner->ranges
                  ? probe(graph, inputs, states, all, runner->ranges, runner->smallest_rms, runner->diag)
                  : evaluate_step(graph, inputs, states, all, NULL, NULL, runner->diag);
    if (ok)
        evaluate_advance(graph, all, states);
    for (size_t i = 0; ok && i < count_compared(runner->trials); i++)
        outputs[i] = all[i];
    free(all);
    return ok;
}

static bool run_on_gpu(const struct runner *runner, const struct tensor *inputs, struct tensor *outputs)
{
    const struct graph *graph = runner->trials->graph;
    for (uint32_t i = 0; i < graph->inputs.count; i++)
        if (!executor_set_input(runner->executor, i, &inputs[i], runner->diag))
            return false;
    bool ok = executor_run(runner->executor, 1, runner->diag);
    for (uint32_t i = 0; ok && i < count_compared(runner->trials); i++) {
        struct type type = graph->outputs.items[i].node->type;
        type.dtype = graph->outputs.items[i].dtype;
        free(outputs[i].data);
        ok = tensor_allocate(&outputs[i], &type, runner->diag) &&
             executor_get_output(runner->executor, i, &outputs[i], runner->diag);
    }
    return ok;
}

/* `outputs` start zeroed, and the arena gets their data. A batch that fails may have found a cache full, so
 * it is tried again from the first states. */
static bool run_batch(struct runner *runner, size_t batch, struct tensor *outputs, struct arena *arena)
{
    const struct tensor *inputs = samples_batch(runner->trials->samples, batch);
    bool ok = runner->executor ? run_on_gpu(runner, inputs, outputs) : run_on_cpu(runner, inputs, outputs);
    if (!ok && batch && changes_model_state(runner->trials->graph)) {
        diag_clear(runner->diag);
        forget_states(runner);
        ok = runner->executor ? executor_reset_states(runner->executor, runner->diag) &&
                                    run_on_gpu(runner, inputs, outputs)
                              : run_on_cpu(runner, inputs, outputs);
    }
    for (size_t i = 0; i < count_compared(runner->trials); i++)
        arena_adopt(arena, outputs[i].data, free);
    return ok;
}

bool trials_refer_to_cpu(struct trials *trials, size_t n_batches, size_t n_probed, struct range *ranges,
                         double *smallest_rms)
{
    struct graph *cut = cut_excerpt(trials->graph, trials->excerpt);
    struct runner runner = {trials, .graph = cut, .diag = trials->diag};
    runner.smallest_rms = smallest_rms;
    trials->references = allocate_references(trials, n_batches);
    for (; trials->n_batches < n_batches; trials->n_batches++) {
        runner.ranges = trials->n_batches < n_probed ? ranges : NULL;
        if (!run_batch(&runner, trials->n_batches,
                       trials->references + trials->n_batches * count_compared(trials), &trials->arena))
            break;
    }
    forget_states(&runner);
    graph_destroy(cut);
    return trials->n_batches == n_batches;
}

bool trials_refer_to_plan(struct trials *trials, const struct plan *plan, struct diag *diag)
{
    size_t n_batches = trials->samples->n_batches;
    struct tensor *references = allocate_references(trials, n_batches);
    struct runner runner = {trials, executor_create(plan, 0, false, diag), .diag = diag};
    bool ok = runner.executor != NULL;
    for (size_t batch = 0; ok && batch < n_batches; batch++)
        ok = run_batch(&runner, batch, references + batch * count_compared(trials), &trials->arena);
    executor_destroy(runner.executor);
    if (ok) {
        trials->references = references;
        trials->n_batches = n_batches;
    }
    return ok;
}

static double batch_error(const struct trials *trials, size_t batch, const struct tensor *outputs)
{
    double error = 0;
    for (size_t i = 0; i < count_compared(trials); i++) {
        const struct tensor *reference = &trials->references[batch * count_compared(trials) + i];
        struct tensor part = outputs[i];
        for (int axis = 0; axis < part.type.rank; axis++)
            part.type.dims[axis] = MIN(part.type.dims[axis], reference->type.dims[axis]);
        if (dtype_is_float(trials->graph->outputs.items[i].dtype))
            error = fmax(error, tensor_relative_error(&part, reference));
    }
    return error;
}

/* With an executor, or else with a graph that is prepared for simulation. */
static bool run_batches(struct trials *trials, struct executor *executor, const struct graph *simulated)
{
    struct runner runner = {trials, executor, simulated, true, .diag = trials->diag};
    bool ok = true;
    for (size_t batch = 0; ok && batch < trials->n_batches; batch++) {
        if (trials->skips && trials->skips[batch] && !changes_model_state(trials->graph))
            continue;
        struct arena arena = {0};
        struct tensor *outputs = arena_allocate(&arena, trials->graph->outputs.count, sizeof *outputs);
        uint64_t fallbacks = executor ? executor_fallback_runs(executor) : 0;
        ok = run_batch(&runner, batch, outputs, &arena);
        if (ok) {
            bool fell_back = executor && executor_fallback_runs(executor) > fallbacks;
            trials->errors[batch] = fell_back ? INFINITY : batch_error(trials, batch, outputs);
            trials->error = fmax(trials->error, trials->errors[batch]);
        }
        arena_release(&arena);
    }
    forget_states(&runner);
    return ok && !diag_failed(trials->diag);
}

static bool run_plan(struct trials *trials)
{
    struct timing timing = timing_absent();
    if (!trials->compilation)
        trials->compilation = compile_simplified(trials->graph, &trials->options, trials->diag);
    struct executor *executor =
        trials->compilation ? executor_create(&trials->compilation->plan, 0, false, trials->diag) : NULL;
    bool ok = executor && run_batches(trials, executor, NULL) &&
              (!trials->timed || time_executor(executor, timing_seconds, &timing, trials->diag));
    trials->seconds = timing.steady.median;
    executor_destroy(executor);
    return ok;
}

static bool run_simulation(struct trials *trials)
{
    struct graph *simulated =
        prepare_simulation(trials->graph, trials->excerpt, &trials->options, trials->diag);
    bool ok = simulated && run_batches(trials, NULL, simulated);
    if (simulated)
        graph_destroy(simulated);
    return ok;
}

double trials_run(struct trials *trials)
{
    if (trials->count++) { /* the first may find its plan compiled already */
        compilation_destroy(trials->compilation);
        trials->compilation = NULL;
    }
    trials->error = 0;
    if (!(trials->options.target.present ? run_plan(trials) : run_simulation(trials)))
        trials->error = NAN;
    return trials->error;
}

void trials_release(struct trials *trials)
{
    compilation_destroy(trials->compilation);
    arena_release(&trials->arena);
}
