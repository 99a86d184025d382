#include "compiler/analysis/report/timing.h"

#include "base/parallel.h"
#include "compiler/autotune/gpu_lock.h"
#include "runtime/device.h"

#include <math.h>
#include <stdlib.h>

enum { BATCHES = 7, SLOW_BATCHES = 3, MOST_RUNS_IN_BATCH = 1 << 20, MOST_SINGLE_RUNS = 2001 };

/* On a GPU, long enough for the clocks to settle and for a batch's one wait not to count. The host target is
 * for testing, so its timings are kept short. */
static const double gpu_seconds = 0.7, host_seconds = 0.035, slow_host_run_seconds = 0.1;

struct timing timing_absent(void)
{
    return (struct timing){NAN, {NAN, NAN, NAN}, NAN, NAN};
}

/* Thousands of training steps on one batch may diverge, but a step that fails takes as long as any other.
 * Inference starts each batch from its first state, since a cache fills up. */
static bool time_runs(struct executor *executor, int count, double *seconds, struct diag *diag)
{
    if (executor_keeps_state(executor) && !executor_reset_states(executor, diag))
        return false;
    double start = seconds_now();
    bool ran = executor_run(executor, count, diag);
    *seconds = seconds_now() - start;
    return ran || executor_take_failed_step(executor, diag);
}

/* How many runs in a row succeed from the first state, down to a power of two. They are tried one at a time,
 * since a run that fails may be slow. */
static int find_room(struct executor *executor, double batch_seconds, struct diag *diag)
{
    int room = 1, done = 0;
    double start = seconds_now();
    bool ok = executor_reset_states(executor, diag);
    while (ok && room < MOST_RUNS_IN_BATCH && seconds_now() - start < 4 * batch_seconds) {
        ok = executor_run(executor, 1, diag);
        room = ok && ++done == 2 * room ? done : room;
    }
    diag_clear(diag);
    return room;
}

/* Doubles the batch until it is at least half as long as wanted, which also warms the device up. */
static bool warm_up(struct executor *executor, double batch_seconds, struct steady_state *steady,
                    struct diag *diag)
{
    int room = executor_keeps_state(executor) ? find_room(executor, batch_seconds, diag) : 0;
    for (int count = 1;; count *= 2) {
        double seconds;
        if (!time_runs(executor, count, &seconds, diag))
            return false;
        if (seconds >= batch_seconds / 2 || count == MOST_RUNS_IN_BATCH || count == room) {
            steady->runs_in_batch =
                (int)fmin(ceil(count * batch_seconds / seconds), room ? count : MOST_RUNS_IN_BATCH);
            steady->batches = count == 1 && seconds > 2 * batch_seconds ? SLOW_BATCHES : BATCHES;
            return true;
        }
    }
}

static int compare_seconds(const void *a, const void *b)
{
    double first = *(const double *)a, second = *(const double *)b;
    return (first > second) - (first < second);
}

static double sort_for_median(double *seconds, int count)
{
    qsort(seconds, (size_t)count, sizeof *seconds, compare_seconds);
    return seconds[count / 2];
}

static bool time_batches(struct executor *executor, struct steady_state *steady, struct diag *diag)
{
    double seconds[BATCHES] = {0};
    for (int batch = 0; batch < steady->batches; batch++)
        if (!time_runs(executor, steady->runs_in_batch, &seconds[batch], diag))
            return false;
    steady->median = sort_for_median(seconds, steady->batches) / steady->runs_in_batch;
    steady->fastest = seconds[0] / steady->runs_in_batch;
    steady->slowest = seconds[steady->batches - 1] / steady->runs_in_batch;
    return true;
}

/* Times single runs for as long as the batches took, since a GPU that meets its power limit slows down for a
 * tenth of a second at a time. */
static bool time_single_runs(struct executor *executor, struct timing *timing, struct diag *diag)
{
    struct device_context *gpu = executor_gpu(executor);
    double queued[MOST_SINGLE_RUNS], finished[MOST_SINGLE_RUNS];
    int count = MIN((timing->steady.runs_in_batch * timing->steady.batches) | 1, MOST_SINGLE_RUNS);
    struct device_copies none = {0};
    struct failure failure;
    for (int i = 0; i < count; i++) {
        if (executor_keeps_state(executor) && i % timing->steady.runs_in_batch == 0 &&
            !executor_reset_states(executor, diag))
            return false;
        double start = seconds_now();
        bool ok = device_enqueue(gpu, device_stream(gpu), none, none, &failure);
        queued[i] = seconds_now() - start;
        if (!ok || (!device_wait(gpu, &failure) && failure.status != MPC_ERROR_CHECK))
            return diag_error(diag, "%s", failure.message);
        finished[i] = seconds_now() - start;
    }
    timing->unsynchronised = sort_for_median(queued, count);
    timing->alone = sort_for_median(finished, count);
    return true;
}

static bool time_while_locked(struct executor *executor, double seconds, struct timing *timing,
                              struct diag *diag)
{
    struct device_context *gpu = executor_gpu(executor);
    *timing = timing_absent();
    if (seconds <= 0)
        seconds = gpu ? gpu_seconds : host_seconds;
    if (!time_runs(executor, 1, &timing->first, diag))
        return false;
    if (!gpu && timing->first > slow_host_run_seconds)
        timing->steady = (struct steady_state){.batches = SLOW_BATCHES, .runs_in_batch = 1};
    else if (!warm_up(executor, seconds / BATCHES, &timing->steady, diag))
        return false;
    return time_batches(executor, &timing->steady, diag) &&
           (!gpu || time_single_runs(executor, timing, diag));
}

bool time_executor(struct executor *executor, double seconds, struct timing *timing, struct diag *diag)
{
    struct gpu_lock lock = executor_gpu(executor) ? gpu_lock_acquire() : (struct gpu_lock){.file = -1};
    bool timed = time_while_locked(executor, seconds, timing, diag);
    gpu_lock_release(lock);
    return timed && (!executor_keeps_state(executor) || executor_reset_states(executor, diag));
}

struct plan_program program_without_casts(const struct plan_program *program, struct arena *arena)
{
    struct plan_program copy = *program;
    bool *awaited = arena_allocate(arena, program->n_steps, sizeof *awaited);
    uint32_t *places = arena_allocate(arena, program->n_steps, sizeof *places);
    for (const struct plan_step *step = program->steps; step < program->steps + program->n_steps; step++)
        for (uint32_t i = 0; i < step->n_waits; i++)
            awaited[step->waits[i]] = true;
    copy.steps = arena_allocate(arena, program->n_steps, sizeof *copy.steps);
    copy.n_steps = 0;
    for (uint32_t index = 0; index < program->n_steps; index++) {
        struct plan_step step = program->steps[index];
        if ((step.purpose == STEP_CASTS && !step.n_waits && !awaited[index]) || step_is_guard(&step))
            continue;
        step.waits = arena_allocate(arena, step.n_waits, sizeof *step.waits);
        for (uint32_t i = 0; i < step.n_waits; i++)
            step.waits[i] = places[program->steps[index].waits[i]];
        places[index] = copy.n_steps;
        copy.steps[copy.n_steps++] = step;
    }
    return copy;
}
