/* Each distinct step takes its stored tuning result, else a fresh one, else what the libraries'
 * heuristics or the estimates prefer. */
#include "compiler/autotune/choices.h"

#include "base/map.h"
#include "base/parallel.h"
#include "compiler/autotune/tuner.h"
#include "compiler/autotune/tuning_file.h"
#include "compiler/select/generated.h"
#include "compiler/select/heuristics.h"
#include "runtime/dispatch/dispatch.h"
#include "runtime/plan/step_kind.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Without timing, a tensor-core kernel replaces a library when its estimate is under this fraction of the
 * library's. */
static const double trusted_lead = 0.7;

/* The steps with one description. */
struct group {
    const struct plan_step *step;
    const char *key;
    size_t n_uses;
    const struct tuning_job *job; /* NULL unless this compile timed it */
    struct selection selection;
    struct step_choice choice;
    const char *note;

    /* Of a tensor-core kernel, whose choice is built beside the others'. */
    struct tensor_kernel kernel;
    struct arena arena;
    struct diag diag;
};

struct grouping {
    const struct select_options *options;
    struct arena arena;
    LIST(struct group *) groups;
    struct group **of_step; /* NULL for a loop kernel */
};

static void group_steps(const struct plan_step *steps, size_t n_steps, const struct target *target,
                        struct grouping *grouping)
{
    struct map by_key = {0};
    grouping->of_step = arena_allocate(&grouping->arena, n_steps, sizeof(struct group *));
    for (size_t i = 0; i < n_steps; i++) {
        if (steps[i].kind == STEP_KERNEL)
            continue;
        const char *key = selection_key(&steps[i], target, &grouping->arena);
        void **slot = map_slot(&by_key, key, strlen(key));
        if (!*slot) {
            *slot = arena_copy(&grouping->arena, &(struct group){.step = &steps[i], .key = key},
                               sizeof(struct group));
            LIST_PUSH(grouping->groups, *slot);
        }
        grouping->of_step[i] = *slot;
        grouping->of_step[i]->n_uses++;
    }
    map_release(&by_key);
}

/* Returns how many groups have no result. */
static size_t find_results(struct grouping *grouping, struct tuning_file *file, const struct target *target)
{
    size_t n_missing = 0;
    for (size_t i = 0; i < grouping->groups.count; i++) {
        struct group *group = grouping->groups.items[i];
        struct selection *selection = &group->selection;
        /* Another release may have stored a kernel that this one does not generate. */
        if (!tuning_file_find(file, group->key, target, &grouping->arena, selection) ||
            (selection->library == LIBRARY_GENERATED &&
             !generated_find(group->step, target, selection->data, &group->arena, &group->kernel))) {
            *selection = (struct selection){0};
            n_missing++;
        }
    }
    return n_missing;
}

static bool tune_groups(struct grouping *grouping, struct tuning_file *file,
                        const struct select_options *options, struct diag *diag)
{
    struct tuning_job *jobs = arena_allocate(&grouping->arena, grouping->groups.count, sizeof *jobs);
    size_t n_jobs = 0;
    for (size_t i = 0; i < grouping->groups.count; i++) {
        struct group *group = grouping->groups.items[i];
        if (group->selection.level < options->tune ||
            strcmp(group->selection.device, options->target->device) != 0) {
            jobs[n_jobs] = (struct tuning_job){group->step, group->n_uses};
            group->job = &jobs[n_jobs++];
        }
    }
    bool tuned = tune_steps(jobs, n_jobs, options, &grouping->arena, diag);
    for (size_t i = 0; i < n_jobs; i++)
        if (jobs[i].result.level != TUNE_OFF)
            tuning_file_add(file, selection_key(jobs[i].step, options->target, &grouping->arena),
                            &jobs[i].result);
    return tuning_file_save(file, diag) && tuned;
}

static bool use_tuning(struct grouping *grouping, const struct select_options *options, struct diag *diag)
{
    struct tuning_file *file = tuning_file_open(options->tuning_path, diag);
    if (!file)
        return false;
    size_t n_missing = find_results(grouping, file, options->target);
    bool done = true;
    if (options->tune != TUNE_OFF && options->target->present) {
        done = tune_groups(grouping, file, options, diag);
        find_results(grouping, file, options->target);
    } else if (options->tuning_path && n_missing)
        diag_warning(diag,
                     "%s has no result for %zu of %zu library steps on sm_%" PRIu32
                     " with these library versions",
                     options->tuning_path, n_missing, grouping->groups.count, options->target->architecture);
    tuning_file_close(file);
    return done;
}

static void describe_choice(const struct group *group, struct text *note)
{
    const struct selection *selection = &group->selection;
    const char *engine = strstr(selection->data, "form "), *end = strchr(selection->data, '\n');
    text_format(note, "%s", library_name(selection->library));
    if (selection->library == LIBRARY_GENERATED)
        text_format(note, " %s", selection->data);
    if (selection->library == LIBRARY_CUBLASLT && group->step->kind == STEP_CONV)
        text_format(note, ", as a matmul");
    if (selection->library == LIBRARY_CUDNN && engine)
        text_format(note, " %.*s%s", (int)strcspn(engine, "\n"), engine, end ? ", compiled ahead" : "");
    if (*selection->data)
        text_format(note, ", %s tensor cores", selection->tensor_cores ? "on" : "without");
    if (selection->level != TUNE_OFF)
        text_format(note, ": %.1f us on %s, the best of %" PRId64 " timed",
                    1e-3 * (double)selection->nanoseconds, selection->device, selection->n_timed);
    else if (selection->library == LIBRARY_GENERATED)
        text_format(note, ": the best estimate, not timed");
    else if (*selection->data)
        text_format(note, ": the heuristics' first choice, not timed");
    else
        text_format(note, ": its heuristics choose when the plan loads");
}

/* On Hopper, cuBLASLt's first choice is hardly faster in FP8 than in FP16. */
static bool is_trusted(const struct tensor_kernel *kernel, const struct plan_step *step)
{
    return (step_has_8_bits(step) && kernel->uses_wgmma) ||
           kernel->seconds < trusted_lead * library_estimate(step);
}

static bool choose_untimed(struct group *group, const struct target *target, struct diag *diag)
{
    const struct plan_step *step = group->step;
    const struct selection *of_library = heuristics_select(target, step);
    const struct tensor_kernel *kernel = &group->kernel;
    if (generated_find(step, target, NULL, &group->arena, &group->kernel) &&
        (!of_library || is_trusted(kernel, step)))
        group->selection = (struct selection){LIBRARY_GENERATED, kernel->name,
                                              selection_workspace((uint64_t)kernel->launch.workspace_bytes),
                                              !contraction_is_strict(step_math(step))};
    else if (of_library)
        group->selection = *of_library;
    else
        return heuristics_check(target, diag) &&
               diag_error(diag, "neither cuDNN nor cuBLASLt can run %s on sm_%" PRIu32,
                          step->label ? step->label : "a step", target->architecture);
    return true;
}

static bool settle_group(struct group *group, const struct target *target, struct arena *arena,
                         struct diag *diag)
{
    if (group->selection.level == TUNE_OFF && !choose_untimed(group, target, diag))
        return false;
    struct selection *selection = &group->selection;
    /* On a later GPU cuDNN's heuristics replace the choice, and their engine may need more than it does. */
    if (step_is_attention(group->step))
        selection->workspace_bytes =
            MAX(selection->workspace_bytes, selection_attention_workspace(group->step));
    size_t size = strlen(selection->data);
    group->choice = (struct step_choice){selection->library,
                                         dispatch_version(selection->library),
                                         {size ? arena_copy(arena, selection->data, size) : NULL, size}};
    struct text note = {0};
    describe_choice(group, &note);
    group->note = arena_format(arena, "%s", text_string(&note));
    text_release(&note);
    return true;
}

/* The tuner's winner is compiled already, unless another process's result was stored first. */
static bool build_kernel(struct group *group, const struct select_options *options)
{
    const struct tuning_job *job = group->job;
    if (!job || !job->compiled.data.size || strcmp(job->result.data, group->selection.data) != 0)
        return generated_choice(group->step, &group->kernel, options, &group->arena, &group->choice,
                                &group->diag);
    group->choice = job->compiled;
    return true;
}

static void add_fallback(struct group *group, const struct select_options *options)
{
    struct tensor_kernel fallback;
    if (!generated_find_fallback(group->step, options->target, &group->kernel, &group->arena, &fallback))
        return;
    generated_append_fallback(group->step, &group->kernel, &fallback, options, &group->arena, &group->choice,
                              &group->diag);
    uint64_t workspace_bytes = (uint64_t)fallback.launch.workspace_bytes;
    if (workspace_bytes > group->selection.workspace_bytes)
        group->selection.workspace_bytes = selection_workspace(workspace_bytes);
}

static void build_kernels(void *context, int64_t begin, int64_t end)
{
    const struct grouping *grouping = context;
    for (int64_t i = begin; i < end; i++) {
        struct group *group = grouping->groups.items[i];
        if (group->selection.library == LIBRARY_GENERATED && build_kernel(group, grouping->options))
            add_fallback(group, grouping->options);
    }
}

static bool build_generated_choices(struct grouping *grouping, struct arena *arena, struct diag *diag)
{
    parallel_for((int64_t)grouping->groups.count, 1, build_kernels, grouping);
    bool built = true;
    for (size_t i = 0; i < grouping->groups.count; i++) {
        struct group *group = grouping->groups.items[i];
        built = diag_take_error(diag, &group->diag) && built;
        if (group->selection.library == LIBRARY_GENERATED)
            group->choice.data.data = arena_copy(arena, group->choice.data.data, group->choice.data.size);
    }
    return built;
}

/* Keeps to the notes' own habit of ending or not ending with a line break. */
static void apply_group(struct plan_step *step, const struct group *group, struct arena *arena)
{
    size_t length = step->notes ? strlen(step->notes) : 0;
    step->choice = group->choice;
    if (*group->selection.data)
        step->cores = group->selection.tensor_cores ? CORES_TENSOR : CORES_PLAIN;
    step->workspace.size = group->selection.workspace_bytes;
    if (!length)
        step->notes = group->note;
    else if (step->notes[length - 1] == '\n')
        step->notes = arena_format(arena, "%s%s\n", step->notes, group->note);
    else
        step->notes = arena_format(arena, "%s\n%s", step->notes, group->note);
}

bool select_choices(struct plan_step *steps, size_t n_steps, const struct select_options *options,
                    struct arena *arena, struct diag *diag)
{
    struct grouping grouping = {options};
    group_steps(steps, n_steps, options->target, &grouping);
    bool done = heuristics_check(options->target, diag) && use_tuning(&grouping, options, diag);
    for (size_t i = 0; done && i < grouping.groups.count; i++)
        done = settle_group(grouping.groups.items[i], options->target, arena, diag);
    done = done && build_generated_choices(&grouping, arena, diag);
    for (size_t i = 0; done && i < n_steps; i++)
        if (grouping.of_step[i])
            apply_group(&steps[i], grouping.of_step[i], arena);
    for (size_t i = 0; i < grouping.groups.count; i++)
        arena_release(&grouping.groups.items[i]->arena);
    free(grouping.groups.items);
    arena_release(&grouping.arena);
    return done;
}
