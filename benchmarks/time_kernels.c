/* Times tensor-core kernels beside their estimates and the libraries' best. fit_costs.py reads what it
 * prints.
 *
 *     time_kernels BEST OTHERS <steps
 *
 * takes the BEST kernels by estimate and a spread of OTHERS. Without a GPU it prints the estimates for sm_90.
 * step_lines.h says how steps are written. */
#include "base/parallel.h"
#include "benchmarks/step_lines.h"
#include "compiler/autotune/candidate_timing.h"
#include "compiler/select/generated.h"

#include <math.h>

enum { LIBRARY_RANKS = 4 };

struct timed_step {
    const char *line;
    struct plan_step step;
    struct candidates candidates;
};

static struct target target;
static struct select_options options = {&target, TUNE_FAST};
static struct timing_bench bench;
static struct arena arena;
static LIST(struct timed_step *) timed_steps;
static LIST(struct candidate *) loading;

static void add_step(const char *line, size_t best, size_t others)
{
    struct timed_step *timed = arena_copy(
        &arena, &(struct timed_step){arena_format(&arena, "%s", line), read_step(line)}, sizeof *timed);
    timed->step.workspace.size = selection_workspace_limit(&timed->step);
    struct tensor_kernels kernels = tensor_kernels_for(&timed->step, &target, &arena);
    size_t count = kernels.list.count,
           every = others && count > best ? MAX((count - best) / others, 1) : SIZE_MAX;
    for (size_t i = 0; i < count; i++)
        if (i < best || (i - best + 1) % every == 0) {
            const struct tensor_kernel *kernel = arena_copy(&arena, &kernels.list.items[i], sizeof *kernel);
            struct library_option option = {LIBRARY_GENERATED,
                                            .workspace_bytes = kernel->launch.workspace_bytes};
            LIST_PUSH(timed->candidates.list,
                      (struct candidate){.step = &timed->step, .option = option, .details = kernel});
        }
    free(kernels.list.items);
    if (target.present)
        library_candidates.list(bench.libraries, &timed->step, &options, &timed->candidates);
    for (size_t i = 0; target.present && i < timed->candidates.list.count; i++)
        LIST_PUSH(loading, &timed->candidates.list.items[i]);
    LIST_PUSH(timed_steps, timed);
}

static void load_candidate(struct candidate *candidate)
{
    struct plan_step step = *candidate->step;
    struct arena scratch = {0};
    struct diag diag = {0};
    if (!candidate->details && candidate->option.rank < LIBRARY_RANKS &&
        (!candidate->option.compiles || step_is_attention(&step)))
        candidate->source->load(bench.libraries, candidate);
    else if (candidate->details &&
             generated_choice(&step, candidate->details, &options, &scratch, &step.choice, &diag))
        candidate->loaded = dispatch_load(bench.libraries, &step, candidate->failure);
    diag_clear(&diag);
    arena_release(&scratch);
}

static void load_candidates(void *context, int64_t begin, int64_t end)
{
    (void)context;
    cudaSetDevice(0);
    for (int64_t i = begin; i < end; i++)
        load_candidate(loading.items[i]);
}

static void print_times(const struct candidates *candidates)
{
    double library = INFINITY;
    for (size_t i = 0; i < candidates->list.count; i++) {
        const struct candidate *candidate = &candidates->list.items[i];
        const struct tensor_kernel *kernel = candidate->details;
        if (kernel)
            printf("  %7.2f us, estimate %7.2f, %4d blocks: %s%s%s\n", 1e6 * candidate->seconds,
                   1e6 * kernel->seconds, (int)kernel->launch.blocks, kernel->name,
                   *candidate->failure ? ": " : "", candidate->failure);
        else if (candidate->seconds > 0)
            library = fmin(library, candidate->seconds);
    }
    if (isfinite(library))
        printf("  %7.2f us, the libraries\n", 1e6 * library);
}

static bool time_step(struct timed_step *timed, struct diag *diag)
{
    struct candidates *candidates = &timed->candidates;
    const struct candidate *winner;
    fputs(timed->line, stdout);
    bool alive = !target.present ||
                 (test_operands_prepare(&bench.test, &timed->step, bench.timer.stream, candidates->refusal)
                      ? time_candidates(&bench, candidates, INFINITY, &winner, diag)
                      : diag_error(diag, "%s", candidates->refusal));
    print_times(candidates);
    return alive;
}

static void release_step(struct timed_step *timed)
{
    for (size_t i = 0; i < timed->candidates.list.count; i++)
        dispatch_unload(timed->candidates.list.items[i].loaded);
    free(timed->candidates.list.items);
}

int main(int argc, char **argv)
{
    struct diag diag = {0};
    char line[STEP_MESSAGE_BYTES];
    setvbuf(stdout, NULL, _IOLBF, 0);
    bool alive = (argc == 3 || diag_error(&diag, "usage: time_kernels BEST OTHERS <steps")) &&
                 target_resolve(NULL, &target, &diag) &&
                 (!target.present || timing_bench_open(&bench, line) || diag_error(&diag, "%s", line));
    bench.dependent_launch = target_has(&target, GPU_DEPENDENT_LAUNCH);
    while (alive && fgets(line, sizeof line, stdin))
        add_step(line, strtoul(argv[1], NULL, 10), strtoul(argv[2], NULL, 10));
    parallel_for((int64_t)loading.count, 1, load_candidates, NULL);
    for (size_t i = 0; i < timed_steps.count; i++) {
        alive = alive && time_step(timed_steps.items[i], &diag);
        release_step(timed_steps.items[i]);
    }
    free(timed_steps.items);
    free(loading.items);
    arena_release(&arena);
    if (!alive)
        fprintf(stderr, "%s\n", text_string(&diag.error));
    timing_bench_release(&bench);
    diag_clear(&diag);
    return alive ? EXIT_SUCCESS : EXIT_FAILURE;
}
