#include "compiler/autotune/candidate_timing.h"

#include "base/parallel.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_REPEATS = 16, FAVOURITES = 3, MOST_LEADERS = 4, RETIMING_ROUNDS = 3 };

/* A replay lasts about this long, so that the gap between two is a small part of it. */
static const double replay_seconds = 400e-6;
/* What a plain launch may take beyond its kernels: for the host, and for another process's time slice.
 */
static const double launch_seconds = 100e-6, disturbance_seconds = 5e-3;
/* More than the gap between two replays. */
static const double gap_seconds = 20e-6;
/* In a quick tuning, a library stays in while its best is this near the best of all. */
static const double library_margin = 1.05;
static const double warm_up_seconds = 0.03;
/* A candidate this much slower than the best is out, whatever the noise. */
static const double leader_margin = 1.08;
/* The slowdown that is worth saving the whole workspace limit for. */
static const double workspace_price = 0.05;

struct step_timing {
    struct timing_bench *bench;
    struct candidate *running;
    bool follows_itself; /* the latest work on the stream is the running candidate */
    int turn;            /* of the next launch in a recording */
    int repeats;         /* the same for all, so that all pay the same share of a gap */
    double best_seconds;
    struct library_times {
        int n_timed;
        double best_seconds;
    } libraries[LIBRARY_GENERATED + 1];
};

bool timing_bench_open(struct timing_bench *bench, char *message)
{
    bench->libraries = libraries_create();
    if (!bench->libraries)
        snprintf(message, STEP_MESSAGE_BYTES, "out of memory");
    return bench->libraries && gpu_timer_start(&bench->timer, message);
}

void timing_bench_release(struct timing_bench *bench)
{
    test_operands_release(&bench->test);
    libraries_destroy(bench->libraries);
    gpu_timer_release(&bench->timer);
}

/* Repeats are chained as the steps of a plan are. */
static bool launch_on(struct step_timing *timing, void *const *operands, cudaStream_t stream, char *message)
{
    bool dependent = timing->follows_itself && timing->bench->dependent_launch;
    timing->follows_itself = true;
    return dispatch_launch(timing->running->loaded, operands, timing->bench->test.workspace, stream,
                           dependent, message);
}

/* A step that stops early takes the samples of its live count in turn. */
static bool launch_running(void *context, cudaStream_t stream, char *message)
{
    struct step_timing *timing = context;
    const struct test_operands *test = &timing->bench->test;
    void *operands[CONTRACTION_MAX_OPERANDS];
    memcpy((void *)operands, (const void *)test->operands, sizeof operands);
    if (*test->sample_sizes)
        operands[test->shapes.count] = test->sample_sizes[++timing->turn % LIVE_SAMPLES];
    return launch_on(timing, operands, stream, message);
}

static bool launch_plainly(void *context, cudaStream_t stream, char *message)
{
    struct step_timing *timing = context;
    timing->follows_itself = false;
    return launch_on(timing, timing->bench->test.operands, stream, message);
}

static bool warm_up(struct timing_bench *bench, const struct gpu_recording *recording, char *message)
{
    double seconds;
    for (double end = seconds_now() + warm_up_seconds; !bench->warm; bench->warm = seconds_now() > end)
        if (!gpu_time_recording(&bench->timer, recording, &seconds, message))
            return false;
    return true;
}

static bool check_candidate(struct step_timing *timing, struct candidate *candidate)
{
    struct test_operands *test = &timing->bench->test;
    cudaStream_t stream = timing->bench->timer.stream;
    timing->running = candidate;
    if (!test_operands_reset(test, candidate->option.workspace_bytes, stream, candidate->failure) ||
        !launch_plainly(timing, stream, candidate->failure))
        return false;
    candidate->option.workspace_bytes =
        MAX(candidate->option.workspace_bytes, dispatch_workspace_bytes(candidate->loaded));
    bool right = test_operands_check(test, stream, candidate->failure);
    candidate->is_wrong = test->found_wrong;
    return right;
}

static bool time_replays(struct step_timing *timing, int repeats, struct gpu_recording *recording,
                         double *seconds)
{
    struct timing_bench *bench = timing->bench;
    char *message = timing->running->failure;
    timing->follows_itself = false;
    timing->turn = 0;
    bool timed =
        gpu_record(&bench->timer, (struct gpu_work){launch_running, timing}, repeats, recording, message) &&
        warm_up(bench, recording, message) && gpu_time_recording(&bench->timer, recording, seconds, message);
    if (!timed)
        gpu_recording_release(recording);
    return timed;
}

/* A plain launch is one sample, which anything can disturb. So unless it is hopeless, a slow one is only
 * doubted, and the fastest of a few single replays decides whether the candidate is timed in full. */
static bool time_candidate(struct step_timing *timing, struct candidate *candidate, double *seconds)
{
    timing->turn = 0;
    if (!check_candidate(timing, candidate) ||
        !gpu_time_launch(&timing->bench->timer, (struct gpu_work){launch_running, timing}, seconds,
                         candidate->failure))
        return false;
    double too_slow = 2 * timing->best_seconds;
    if (*seconds > too_slow + disturbance_seconds)
        return true;
    if (!timing->repeats || *seconds > too_slow + launch_seconds) {
        struct gpu_recording single;
        if (!time_replays(timing, 1, &single, seconds))
            return false;
        gpu_recording_release(&single);
        if (*seconds > too_slow + gap_seconds)
            return true;
    }
    if (!timing->repeats)
        timing->repeats = (int)round_up((int64_t)fmin(ceil(replay_seconds / *seconds), MOST_REPEATS),
                                        *timing->bench->test.sample_sizes ? LIVE_SAMPLES : 1);
    return time_replays(timing, timing->repeats, &candidate->recording, seconds);
}

static double cost(const struct candidate *candidate)
{
    double share = (double)candidate->option.workspace_bytes / (double)candidate->step->workspace.size;
    return candidate->seconds * (1 + workspace_price * share);
}

static int compare_costs(const void *a, const void *b)
{
    double first = cost(*(struct candidate *const *)a), second = cost(*(struct candidate *const *)b);
    return (first > second) - (first < second);
}

/* Times the leaders again, alternating, because the clock drifts with the GPU's heat. Each keeps its best
 * round, since a disturbance only ever adds time. */
static void retime_leaders(struct timing_bench *bench, struct candidate **leaders, size_t count)
{
    double fastest[MOST_LEADERS] = {0};
    for (int round = 0; round < RETIMING_ROUNDS; round++)
        for (size_t i = 0; i < count; i++) {
            double seconds;
            if (!gpu_time_recording(&bench->timer, &leaders[i]->recording, &seconds, leaders[i]->failure))
                return;
            fastest[i] = round ? fmin(fastest[i], seconds) : seconds;
        }
    for (size_t i = 0; i < count; i++)
        leaders[i]->seconds = fastest[i];
    qsort(leaders, count, sizeof(struct candidate *), compare_costs);
}

static bool passes_non_finite_on(struct step_timing *timing, struct candidate *candidate)
{
    timing->running = candidate;
    return test_operands_check_non_finite(&timing->bench->test, (struct gpu_work){launch_plainly, timing},
                                          timing->bench->timer.stream, candidate->failure);
}

/* A lost NaN or infinity would hide an overflow of FP16. Only the fastest are tried, until one passes. If
 * none does, the fastest wins all the same, since the heuristics would choose among the same candidates. */
static const struct candidate *first_sound(struct step_timing *timing, struct candidate **order, size_t count,
                                           struct diag *diag)
{
    for (size_t i = 0; i < count; i++)
        if (passes_non_finite_on(timing, order[i])) {
            for (size_t j = 0; j < i; j++)
                order[j]->seconds = 0;
            return order[i];
        }
    diag_warning(diag, "every way to run %s may hide an overflow (%s %s: %s)", order[0]->step->label,
                 library_name(order[0]->option.library), order[0]->option.recipe, order[0]->failure);
    return order[0];
}

static const struct candidate *pick_winner(struct step_timing *timing, struct candidates *candidates,
                                           struct diag *diag)
{
    struct candidate **order = allocate(candidates->list.count, sizeof(struct candidate *));
    size_t count = 0, n_leaders = 0;
    for (size_t i = 0; i < candidates->list.count; i++)
        if (candidates->list.items[i].seconds > 0 && candidates->list.items[i].recording.graph)
            order[count++] = &candidates->list.items[i];
    qsort(order, count, sizeof(struct candidate *), compare_costs);
    while (n_leaders < MIN(count, MOST_LEADERS) && cost(order[n_leaders]) <= leader_margin * cost(order[0]))
        n_leaders++;
    if (n_leaders > 1)
        retime_leaders(timing->bench, order, n_leaders);
    const struct candidate *winner = count ? first_sound(timing, order, count, diag) : NULL;
    free(order);
    return winner;
}

/* A kernel that faults takes the whole context with it. */
static bool gpu_survived(struct timing_bench *bench, const struct candidate *candidate, struct diag *diag)
{
    cudaError_t error = cudaStreamSynchronize(bench->timer.stream);
    cudaGetLastError();
    return error == cudaSuccess ||
           diag_error(diag, "the GPU failed while timing %s (%s %s): %s; --tune off compiles without timing",
                      candidate->step->label, library_name(candidate->option.library),
                      candidate->option.recipe, cudaGetErrorString(error));
}

static bool is_left_out(const struct step_timing *timing, const struct candidate *candidate, double deadline)
{
    const struct library_times *times = &timing->libraries[candidate->option.library];
    if (times->n_timed < FAVOURITES)
        return false;
    return seconds_now() > deadline ||
           (timing->bench->is_quick && candidate->option.library != LIBRARY_GENERATED &&
            times->best_seconds > library_margin * timing->best_seconds);
}

static void record_time(struct step_timing *timing, struct candidate *candidate, double seconds)
{
    struct library_times *times = &timing->libraries[candidate->option.library];
    candidate->seconds = seconds;
    times->best_seconds = times->n_timed++ ? fmin(times->best_seconds, seconds) : seconds;
    timing->best_seconds = fmin(timing->best_seconds, seconds);
}

bool time_candidates(struct timing_bench *bench, struct candidates *candidates, double budget,
                     const struct candidate **winner, struct diag *diag)
{
    struct step_timing timing = {.bench = bench, .best_seconds = INFINITY};
    double deadline = seconds_now() + budget, seconds;
    bool alive = true;
    for (size_t i = 0; alive && i < candidates->list.count; i++) {
        struct candidate *candidate = &candidates->list.items[i];
        if (is_left_out(&timing, candidate, deadline) ||
            !(candidate->loads_late ? candidate->source->load(bench->libraries, candidate)
                                    : candidate->loaded != NULL))
            continue;
        if (time_candidate(&timing, candidate, &seconds))
            record_time(&timing, candidate, seconds);
        else
            alive = gpu_survived(bench, candidate, diag);
    }
    *winner = alive ? pick_winner(&timing, candidates, diag) : NULL;
    for (size_t i = 0; i < candidates->list.count; i++)
        gpu_recording_release(&candidates->list.items[i].recording);
    return alive;
}
