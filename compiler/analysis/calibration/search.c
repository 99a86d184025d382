#include "compiler/analysis/calibration/search.h"

#include "compiler/analysis/calibration/suspects.h"
#include "compiler/analysis/calibration/widening.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A stage of the search has this many trials, or fewer if they would take more than this work on a CPU. A GPU
 * is far faster, but has to compile each. */
enum { MOST_TRIALS_IN_A_STAGE = 24, FEWEST_TRIALS_IN_A_STAGE = 6 };
static const double stage_work = 5e11;
/* Unless the user insists, the search runs on the worst few batches, and only its result on all. */
enum { SEARCHED_BATCHES = 4 };
static const double real_speed_up = 1.03;

static const enum precision pins[] = {[WIDTH_AUTO] = PRECISION_AUTO,
                                      [WIDTH_FP16] = PRECISION_FP16,
                                      [WIDTH_TF32] = PRECISION_TF32,
                                      [WIDTH_FP32] = PRECISION_FP32};

struct search {
    struct trials *trials;
    suspect_list suspects;
    struct widening widening;
};

static const char *give_reason(const struct search *search, size_t index)
{
    const struct widening *widening = &search->widening;
    const struct suspect *suspect = &search->suspects.items[index];
    struct arena *arena = &search->trials->arena;
    double error = widening->errors[index];
    if (isnan(error))
        return "widened by calibration: timed, that is faster than casting between its wider neighbours";
    size_t company = widening->company[index];
    return arena_format(
        arena, "widened by calibration: with it%s narrower, the %s%s",
        company ? arena_format(arena, " and %zu more", company) : "",
        isinf(error)
            ? (widening->has_fp8 ? "output is not finite, or the guard steps in" : "output is not finite")
            : arena_format(arena, "error is %.3g, over %g", error, widening->tolerance),
        suspect->largest > LARGEST_FP16
            ? arena_format(arena, "; it reaches %.3g, and FP16 ends at 65504", suspect->largest)
            : "");
}

static void apply_widths(const struct search *search)
{
    for (size_t i = 0; i < search->suspects.count; i++) {
        const struct suspect *suspect = &search->suspects.items[i];
        if (search->widening.widths[i] == WIDTH_FP16 &&
            suspect->local_error == 0) /* it has no FP8 to give up */
            search->widening.widths[i] = WIDTH_AUTO;
        enum width width = search->widening.widths[i];
        const char *reason = width == WIDTH_AUTO ? NULL : give_reason(search, i);
        for (size_t j = 0; j < suspect->layers.count; j++) {
            suspect->layers.items[j].layer->pinned = pins[width];
            suspect->layers.items[j].layer->pin_reason = reason;
        }
    }
}

static double test_widths(void *context)
{
    apply_widths(context);
    return trials_run(((struct search *)context)->trials);
}

/* The search may have run untuned, and on some of the batches. Each round widens twice as many more. */
static bool confirm(struct search *search)
{
    struct widening *widening = &search->widening;
    for (size_t n_more = 1; test_widths(search) > widening->tolerance; n_more *= 2) {
        size_t left = n_more;
        for (size_t i = 0; left && i < widening->count; i++)
            if (widening->widths[i] != WIDTH_FP32) {
                widening->widths[i] = WIDTH_FP32;
                widening->errors[i] = search->trials->error;
                widening->company[i] = n_more - 1;
                left--;
            }
        if (left == n_more)
            return false;
    }
    return true;
}

/* Each border between widths needs a cast, so a mixture can be slower than widening everything. */
static void prefer_uniform_if_faster(struct search *search)
{
    struct widening *widening = &search->widening;
    struct trials *trials = search->trials;
    size_t bytes = widening->count * sizeof(enum width);
    enum width *mixed = arena_copy(&trials->arena, widening->widths, bytes);
    double mixed_seconds = trials->seconds;
    for (size_t i = 0; i < widening->count; i++) {
        widening->widths[i] = MAX(mixed[i], widening->has_fp8 ? WIDTH_FP16 : WIDTH_TF32);
        widening->errors[i] = mixed[i] == WIDTH_AUTO ? NAN : widening->errors[i];
    }
    if (!memcmp(mixed, widening->widths, bytes) ||
        (test_widths(search) <= widening->tolerance && trials->seconds * real_speed_up < mixed_seconds))
        return;
    memcpy(widening->widths, mixed, bytes);
    test_widths(search);
}

static size_t worst_batch(const struct trials *trials, const bool *among)
{
    size_t worst = SIZE_MAX;
    for (size_t batch = 0; batch < trials->n_batches; batch++)
        if ((!among || among[batch]) && (worst == SIZE_MAX || trials->errors[batch] > trials->errors[worst]))
            worst = batch;
    return worst;
}

/* Returns how many batches are left. */
static size_t skip_mild_batches(struct trials *trials, double tolerance)
{
    trials->skips =
        memset(arena_allocate(&trials->arena, trials->n_batches, sizeof(bool)), true, trials->n_batches);
    size_t count = 0;
    for (size_t worst; count < SEARCHED_BATCHES && (worst = worst_batch(trials, trials->skips)) != SIZE_MAX &&
                       trials->errors[worst] > tolerance;
         count++)
        trials->skips[worst] = false;
    return count;
}

/* A model that is too large for the CPU is searched in source order. */
static bool rank(struct search *search, const struct graph *graph)
{
    const struct trials *trials = search->trials;
    if (search->widening.has_fp8)
        rank_suspects_by_gain(graph, trials->options.ranges, &search->suspects);
    if (search->widening.has_fp8 || isinf(trials->excerpt.work))
        return true;
    struct graph *cut = cut_excerpt(graph, trials->excerpt);
    bool ranked = rank_suspects(cut, samples_batch(trials->samples, worst_batch(trials, NULL)), DTYPE_F16,
                                &search->suspects, trials->diag);
    graph_destroy(cut);
    return ranked;
}

/* False where FP32 misses the tolerance and the user insists, or after an error. */
static bool find_widths(struct search *search, bool insists)
{
    struct trials *trials = search->trials;
    struct widening *widening = &search->widening;
    double first_error = trials->error;
    if (!insists) {
        double work = (double)skip_mild_batches(trials, widening->tolerance) * trials->excerpt.work;
        widening->budget =
            (int)fmax(fmin(stage_work / work, MOST_TRIALS_IN_A_STAGE), FEWEST_TRIALS_IN_A_STAGE);
    }
    enum tune_level asked = trials->options.tune;
    trials->options.tune = TUNE_OFF;
    enum refit refit = trials->options.refit;
    trials->options.refit = REFIT_NEVER; /* `prepare` is slow to compile, and changes no result */
    bool found = widening_search(widening, first_error);
    if (!found && !insists && !isnan(trials->error)) {
        widening->tolerance = 2 * trials->error;
        memset(widening->widths, 0, widening->count * sizeof(enum width));
        found = first_error <= widening->tolerance || widening_search(widening, first_error);
    }
    trials->options.tune = asked;
    trials->options.refit = refit;
    trials->skips = NULL;
    trials->timed = (insists || widening->has_fp8) && trials->options.target.present;
    found = found && (confirm(search) || !insists);
    if (found && trials->timed)
        prefer_uniform_if_faster(search);
    return found && !diag_failed(trials->diag);
}

/* Leaves the graph exactly as a stored outcome would: with its own layers, but for those that are pinned. */
static void record_widened(const struct search *search, const struct layer **layers, struct graph *graph,
                           struct calibration *calibration)
{
    FOR_NODES (node, graph)
        node->layer = layers[node->id];
    const struct suspect **by_position = allocate(graph->nodes.count, sizeof(struct suspect *));
    for (size_t i = 0; i < search->suspects.count; i++)
        if (search->widening.widths[i] != WIDTH_AUTO)
            by_position[search->suspects.items[i].position] = &search->suspects.items[i];
    for (size_t id = 0; id < graph->nodes.count; id++)
        if (by_position[id]) {
            const struct layer *layer = by_position[id]->layers.items[0].layer;
            pin_suspect(by_position[id], layer->pinned, layer->pin_reason, graph, calibration);
        }
    free((void *)by_position);
}

bool search_widths(struct trials *trials, struct graph *graph, bool insists, struct calibration *calibration)
{
    const struct layer **layers = arena_allocate(&trials->arena, graph->nodes.count, sizeof(struct layer *));
    FOR_NODES (node, graph)
        layers[node->id] = node->layer;
    struct search search = {trials, group_suspects(graph)};
    size_t count = search.suspects.count;
    search.widening = (struct widening){count,
                                        arena_allocate(&trials->arena, count, sizeof(enum width)),
                                        arena_allocate(&trials->arena, count, sizeof(double)),
                                        arena_allocate(&trials->arena, count, sizeof(size_t)),
                                        calibration->tolerance,
                                        MOST_TRIALS_IN_A_STAGE,
                                        test_widths,
                                        &search,
                                        trials->options.precision == PRECISION_FP8};
    bool found = rank(&search, graph) && find_widths(&search, insists);
    if (found)
        record_widened(&search, layers, graph, calibration);
    else
        diag_error(trials->diag,
                   "--tolerance %g cannot be met: the error is %.3g with every layer that the model does not "
                   "pin in fp32",
                   calibration->tolerance, trials->error);
    compilation_destroy(trials->compilation);
    trials->compilation = NULL;
    suspects_release(&search.suspects);
    return found;
}
