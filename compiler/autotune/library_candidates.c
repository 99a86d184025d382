#include "compiler/autotune/candidates.h"

#include <stdlib.h>
#include <string.h>

/* A quick tuning compiles only what the heuristics like best. */
enum { QUICK_COMPILED_RANKS = 2 };

static bool has_sound_option(const struct library_options *options)
{
    for (size_t i = 0; i < options->count; i++)
        if (!options->items[i].last_resort)
            return true;
    return false;
}

static void find_options(struct libraries *libraries, const struct plan_step *step,
                         const struct select_options *settings, struct library_options *options,
                         char *refusal)
{
    uint32_t architecture = settings->target->architecture;
    bool full = settings->tune == TUNE_FULL;
    if (library_takes(LIBRARY_CUBLASLT, step, architecture))
        library_list(libraries, step, LIBRARY_CUBLASLT, full ? SEARCH_THOROUGH : SEARCH_QUICK, options,
                     refusal);
    if (!library_takes(LIBRARY_CUDNN, step, architecture))
        return;
    library_list(libraries, step, LIBRARY_CUDNN, SEARCH_QUICK, options, refusal);
    if (full)
        library_list(libraries, step, LIBRARY_CUDNN, SEARCH_THOROUGH, options, refusal);
    if (full || !has_sound_option(options))
        library_list(libraries, step, LIBRARY_CUDNN, SEARCH_FALLBACK, options, refusal);
}

static void list(struct libraries *libraries, const struct plan_step *step,
                 const struct select_options *settings, struct candidates *candidates)
{
    if (settings->target->no_libraries)
        return;
    struct library_options *options = allocate(1, sizeof *options);
    find_options(libraries, step, settings, options, candidates->refusal);
    bool last_resort = !has_sound_option(options);
    for (size_t i = 0; i < options->count; i++) {
        const struct library_option *option = &options->items[i];
        bool too_slow =
            option->compiles && settings->tune != TUNE_FULL && option->rank >= QUICK_COMPILED_RANKS;
        bool repeats_cublaslt = option->calls_cublaslt && settings->tune != TUNE_FULL &&
                                options->items[0].library == LIBRARY_CUBLASLT;
        if (option->last_resort == last_resort && !too_slow && !repeats_cublaslt)
            LIST_PUSH(candidates->list,
                      (struct candidate){.source = &library_candidates, .step = step, .option = *option});
    }
    free(options);
}

static bool load(struct libraries *libraries, struct candidate *candidate)
{
    struct plan_step step = *candidate->step;
    step.choice = library_option_choice(&candidate->option);
    candidate->loaded = dispatch_load(libraries, &step, candidate->failure);
    if (!candidate->loaded)
        return false;
    uint64_t needed = dispatch_workspace_bytes(candidate->loaded);
    candidate->option.workspace_bytes = MAX(candidate->option.workspace_bytes, needed);
    return true;
}

static const char *choice_data(const struct candidate *candidate, struct arena *arena)
{
    char *plan = candidate->option.compiles ? dispatch_compiled_plan(candidate->loaded) : NULL;
    const char *data =
        arena_format(arena, "%s%s%s", candidate->option.recipe, plan ? "\n" : "", plan ? plan : "");
    free(plan);
    return data;
}

const struct candidate_source library_candidates = {list, load, choice_data};
