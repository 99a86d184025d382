/* Compiling a kernel takes a core a good part of a second, so only each family's best estimates are tried. */
#include "compiler/autotune/candidates.h"
#include "compiler/select/generated.h"
#include "compiler/select/heuristics.h"
#include "runtime/plan/step_kind.h"

#include <stdlib.h>

/* A kernel whose estimate is this many times another way's is not worth its compilation. */
static const double hopeless[] = {[TUNE_FAST] = 1.6, [TUNE_FULL] = 3};
/* In a quick tuning, a family whose best estimate is this far behind gets one kernel. */
static const double outsider = 1.15;
/* Within this factor of the tensor cores' peak, kernels differ by a few percent. */
static const double near_peak = 1.5;

struct generated_details {
    struct tensor_kernel kernel;
    const struct plan_step *step;
    const struct select_options *options;

    /* What compiling it gives. */
    struct step_choice choice;
    struct arena arena;
    struct diag diag;
};

static void release_details(void *object)
{
    struct generated_details *details = object;
    diag_clear(&details->diag);
    arena_release(&details->arena);
}

static int rank_in_family(const struct tensor_kernels *kernels, size_t index)
{
    int rank = 0;
    for (size_t i = 0; i < index; i++)
        rank += tensor_kernels_are_related(&kernels->list.items[i], &kernels->list.items[index]);
    return rank;
}

/* The leading family gets the whole allowance, and half as much again unless it is a GEMM or convolution on
 * wgmma, which takes twice as long to compile. */
static int quick_allowance(const struct tensor_kernel *leader, const struct tensor_kernel *kernel,
                           const struct plan_step *step, const struct candidates *candidates)
{
    int allowance = leader->seconds < near_peak * peak_estimate(step) ? candidates->kernels_near_peak
                                                                      : candidates->kernels_per_family;
    if (tensor_kernels_are_related(leader, kernel))
        return kernel->uses_wgmma && !step_is_attention(step) ? allowance : allowance + allowance / 2;
    return kernel->seconds > outsider * leader->seconds ? 1 : MAX(allowance / 2, 2);
}

/* The libraries' heuristics are slow, so they are asked last. */
static bool is_hopeless(const struct tensor_kernel *kernel, const struct tensor_kernel *leader,
                        const struct plan_step *step, const struct select_options *options)
{
    double factor = hopeless[options->tune];
    return kernel->seconds > factor * leader->seconds ||
           (kernel->seconds > factor * library_estimate(step) && heuristics_select(options->target, step));
}

static void add_candidate(const struct generated_details *details, int rank, struct candidates *candidates)
{
    const struct tensor_kernel *kernel = &details->kernel;
    void *copy = arena_copy(&candidates->arena, details, sizeof *details);
    arena_adopt(&candidates->arena, copy, release_details);
    struct candidate candidate = {
        .source = &generated_candidates,
        .step = details->step,
        .option = {.library = LIBRARY_GENERATED,
                   .workspace_bytes = (uint64_t)kernel->launch.workspace_bytes,
                   .rank = rank,
                   .tensor_cores = !contraction_is_strict(step_math(details->step))},
        .details = copy};
    snprintf(candidate.option.recipe, sizeof candidate.option.recipe, "%s", kernel->name);
    LIST_PUSH(candidates->list, candidate);
    if (!candidates->best_estimate)
        candidates->best_estimate = kernel->seconds;
}

static void list(struct libraries *libraries, const struct plan_step *step,
                 const struct select_options *options, struct candidates *candidates)
{
    (void)libraries;
    struct tensor_kernels kernels = tensor_kernels_for(step, options->target, &candidates->arena);
    for (size_t i = 0; i < kernels.list.count; i++) {
        const struct tensor_kernel *kernel = &kernels.list.items[i];
        int rank = rank_in_family(&kernels, i), allowance = candidates->kernels_per_family;
        if (options->tune == TUNE_FAST)
            allowance = quick_allowance(kernels.list.items, kernel, step, candidates);
        /* With 8 bits each family's best is tried, so that a step has a way to run where the others are
         * wrong. */
        bool is_reserve = rank == 0 && step_has_8_bits(step);
        if (rank < allowance && (uint64_t)kernel->launch.workspace_bytes <= step->workspace.size &&
            (is_reserve || !is_hopeless(kernel, kernels.list.items, step, options)))
            add_candidate(&(struct generated_details){*kernel, step, options}, rank, candidates);
    }
    free(kernels.list.items);
}

void generated_candidate_compile(void *object)
{
    struct generated_details *details = object;
    generated_choice(details->step, &details->kernel, details->options, &details->arena, &details->choice,
                     &details->diag);
}

struct step_choice generated_candidate_choice(const struct candidate *candidate, struct arena *arena)
{
    struct step_choice choice = ((const struct generated_details *)candidate->details)->choice;
    choice.data.data = arena_copy(arena, choice.data.data, choice.data.size);
    return choice;
}

static bool load(struct libraries *libraries, struct candidate *candidate)
{
    const struct generated_details *details = candidate->details;
    struct plan_step step = *candidate->step;
    step.choice = details->choice;
    if (diag_failed(&details->diag))
        snprintf(candidate->failure, sizeof candidate->failure, "%s", text_string(&details->diag.error));
    else
        candidate->loaded = dispatch_load(libraries, &step, candidate->failure);
    return candidate->loaded;
}

static const char *choice_data(const struct candidate *candidate, struct arena *arena)
{
    return arena_format(arena, "%s", candidate->option.recipe);
}

const struct candidate_source generated_candidates = {list, load, choice_data};
