#include "compiler/autotune/epilogues.h"

#include "base/map.h"
#include "base/parallel.h"
#include "compiler/autotune/epilogue_timing.h"
#include "compiler/autotune/tuning_file.h"
#include "compiler/select/fused.h"
#include "compiler/select/generated.h"
#include "runtime/choice.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

/* What a tuning result names where the two launches won. */
static const char separate_name[] = "separate";

/* The kernels that are timed, and how many times the two launches' estimate is too much for one. */
static const struct {
    size_t kernels;
    double hopeless;
} budgets[] = {[TUNE_FAST] = {2, 1.5}, [TUNE_FULL] = {12, 3}};

/* Without timing, a library gives way to a kernel that is estimated under this fraction of the two launches.
 */
static const double trusted_lead = 0.8;
/* But not in a step that keeps the tensor cores busy for longer. There a library can beat its estimate by
 * more than the epilogue saves. */
static const double longest_trusted_seconds = 20e-6;
/* In a plan, the loop kernel's launch overlaps a library's call by about this much. It is timed without. */
static const double overlap_seconds = 1e-6;

/* The pairs with one key. */
struct group {
    const struct epilogue_pair *pair;
    const char *key;
    struct tensor_kernels kernels;
    char alone[CHOICE_RECIPE_BYTES]; /* the tensor-core kernel that runs the contraction, or empty */
    double separate_estimate;
    struct selection selection;
    const struct tensor_kernel *chosen;
    struct plan_step fused;
    struct arena arena;
    struct diag diag;
};

struct attempt {
    struct group *group;
    const struct tensor_kernel *kernel;
    struct plan_step fused;
    struct arena arena;
    struct diag diag;
};

struct choosing {
    const struct select_options *options;
    LIST(struct group *) groups;
    LIST(struct attempt) attempts; /* a group's are consecutive */
    struct arena arena;
};

static const char *key_of(const struct epilogue_pair *pair, const struct target *target, struct arena *arena)
{
    const char *source = pair->epilogue.sources[EPILOGUE_WIDEST];
    uint64_t hash = XXH3_64bits(pair->loop_source, strlen(pair->loop_source));
    hash = XXH3_64bits_withSeed(source, strlen(source), hash);
    return arena_format(arena, "%s epilogue %016llx", selection_key(pair->contraction, target, arena),
                        (unsigned long long)hash);
}

static const struct tensor_kernel *find_kernel(const struct group *group, const char *name)
{
    for (size_t i = 0; i < group->kernels.list.count; i++)
        if (!strcmp(group->kernels.list.items[i].name, name))
            return &group->kernels.list.items[i];
    return NULL;
}

static void list_kernels(void *context, int64_t begin, int64_t end)
{
    const struct choosing *choosing = context;
    const struct target *target = choosing->options->target;
    for (int64_t i = begin; i < end; i++) {
        struct group *group = choosing->groups.items[i];
        const struct epilogue_pair *pair = group->pair;
        const struct plan_step *step = pair->contraction;
        group->kernels = fused_kernels_for(step, &pair->epilogue, target, &group->arena);
        struct tensor_kernel alone = {.seconds = library_estimate(step)};
        struct plan_bytes rest;
        if (step->choice.library == LIBRARY_GENERATED && choice_split(step->choice.data, group->alone, &rest))
            generated_find(step, target, group->alone, &group->arena, &alone);
        uint64_t bytes = 0;
        for (uint32_t j = 0; j < pair->n_operands; j++)
            bytes += pair->operands[j].size;
        group->separate_estimate = alone.seconds + pointwise_estimate(bytes / 2);
    }
}

static void find_results(struct choosing *choosing, struct tuning_file *file)
{
    for (size_t i = 0; i < choosing->groups.count; i++) {
        struct group *group = choosing->groups.items[i];
        struct selection *selection = &group->selection;
        if (!tuning_file_find(file, group->key, choosing->options->target, &choosing->arena, selection) ||
            (strcmp(selection->data, separate_name) != 0 && !find_kernel(group, selection->data)))
            *selection = (struct selection){0};
    }
}

static bool leads_its_family(const struct tensor_kernels *kernels, size_t index)
{
    for (size_t i = 0; i < index; i++)
        if (tensor_kernels_are_related(&kernels->list.items[i], &kernels->list.items[index]))
            return false;
    return true;
}

/* Multicast changes the time far less than a tile's shape does. */
static bool has_new_shape(const struct tensor_kernels *kernels, size_t index)
{
    const char *name = kernels->list.items[index].name;
    for (size_t i = 0; i < index; i++) {
        const struct generated_launch *a = &kernels->list.items[i].launch,
                                      *b = &kernels->list.items[index].launch;
        const char *other = kernels->list.items[i].name;
        if (a->threads == b->threads && a->cluster != b->cluster &&
            !strncmp(name, other, strcspn(name, ",") + 1))
            return false;
    }
    return true;
}

/* The best estimates, each family's best, and the tiling that won without the epilogue. */
static void add_attempts(struct choosing *choosing, struct group *group)
{
    enum tune_level level = choosing->options->tune;
    for (size_t i = 0, n_taken = 0; i < group->kernels.list.count; i++) {
        const struct tensor_kernel *kernel = &group->kernels.list.items[i];
        bool is_wanted =
            leads_its_family(&group->kernels, i) ||
            (n_taken < budgets[level].kernels && (level == TUNE_FULL || has_new_shape(&group->kernels, i)));
        n_taken += is_wanted;
        if (!strcmp(kernel->name, group->alone) ||
            (is_wanted && kernel->seconds < budgets[level].hopeless * group->separate_estimate))
            LIST_PUSH(choosing->attempts, (struct attempt){group, kernel});
    }
}

static bool build_step(const struct epilogue_pair *pair, const struct tensor_kernel *kernel,
                       const struct select_options *options, struct arena *arena, struct plan_step *fused,
                       struct diag *diag)
{
    *fused = *pair->contraction;
    fused->n_epilogue_operands = pair->n_operands;
    fused->n_operands += pair->n_operands;
    fused->workspace.size =
        MAX(fused->workspace.size, selection_workspace((uint64_t)kernel->launch.workspace_bytes));
    return fused_choice(fused, kernel, pair->loop_source, &pair->loop_launch, options, arena, diag);
}

static void compile_attempts(void *context, int64_t begin, int64_t end)
{
    const struct choosing *choosing = context;
    for (struct attempt *attempt = choosing->attempts.items + begin; begin < end; begin++, attempt++)
        build_step(attempt->group->pair, attempt->kernel, choosing->options, &attempt->arena, &attempt->fused,
                   &attempt->diag);
}

static void log_timings(FILE *stream, const struct attempt *attempts, const struct fused_way *ways,
                        size_t count, double separate_seconds)
{
    const struct group *group = attempts->group;
    fprintf(stream, "tuning the epilogue of %s\n  %s\n    %8.2f us (estimated %.2f)  two launches\n",
            group->pair->contraction->label, group->key, 1e6 * separate_seconds,
            1e6 * group->separate_estimate);
    for (size_t i = 0; i < count; i++)
        fprintf(stream, "    %8.2f us (estimated %.2f)  %s%s%s\n", 1e6 * ways[i].seconds,
                1e6 * attempts[i].kernel->seconds, attempts[i].kernel->name, *ways[i].failure ? ": " : "",
                ways[i].failure);
}

static struct selection fastest_way(const struct attempt *attempts, const struct fused_way *ways,
                                    size_t count, double separate_seconds,
                                    const struct select_options *options)
{
    struct selection best = {LIBRARY_GENERATED, separate_name,           .tensor_cores = true,
                             options->tune,     options->target->device, .n_timed = 1};
    double seconds = separate_seconds - (*attempts->group->alone ? 0 : overlap_seconds);
    for (size_t i = 0; i < count; i++) {
        best.n_timed += ways[i].seconds > 0;
        if (ways[i].seconds > 0 && ways[i].seconds < seconds)
            seconds = ways[i].seconds, best.data = attempts[i].kernel->name;
    }
    best.nanoseconds = (int64_t)(1e9 * MAX(seconds, 0));
    return best;
}

static bool time_group(struct epilogue_bench *bench, struct attempt *attempts, size_t count,
                       const struct select_options *options, struct tuning_file *file, struct diag *diag)
{
    struct fused_way *ways = allocate(count, sizeof *ways);
    bool alive = true;
    for (size_t i = 0; i < count; i++) {
        alive = diag_take_error(diag, &attempts[i].diag) && alive;
        ways[i].step = attempts[i].fused;
    }
    double separate_seconds = 0;
    alive = alive && time_epilogue(bench, attempts->group->pair, ways, count, &separate_seconds, diag);
    if (diag->stream && getenv("MPC_TUNE_LOG"))
        log_timings(diag->stream, attempts, ways, count, separate_seconds);
    if (alive && separate_seconds > 0) {
        struct selection best = fastest_way(attempts, ways, count, separate_seconds, options);
        tuning_file_add(file, attempts->group->key, &best);
    } else if (alive) {
        diag_warning(diag, "the epilogue of %s is not tuned: %s", attempts->group->pair->contraction->label,
                     ways[0].failure);
    }
    free(ways);
    return alive;
}

static bool tune_groups(struct choosing *choosing, struct tuning_file *file, struct diag *diag)
{
    const struct select_options *options = choosing->options;
    for (size_t i = 0; i < choosing->groups.count; i++) {
        const struct selection *selection = &choosing->groups.items[i]->selection;
        if (selection->level < options->tune || strcmp(selection->device, options->target->device) != 0)
            add_attempts(choosing, choosing->groups.items[i]);
    }
    if (!choosing->attempts.count)
        return true;
    parallel_for((int64_t)choosing->attempts.count, 1, compile_attempts, choosing);
    struct epilogue_bench *bench = epilogue_bench_create(options->target, diag);
    struct attempt *first = choosing->attempts.items, *end = first + choosing->attempts.count;
    bool alive = bench;
    for (struct attempt *next = first; alive && first < end; first = next) {
        while (next < end && next->group == first->group)
            next++;
        alive = time_group(bench, first, (size_t)(next - first), options, file, diag);
    }
    epilogue_bench_destroy(bench);
    return tuning_file_save(file, diag) && alive;
}

static bool use_tuning(struct choosing *choosing, struct diag *diag)
{
    const struct select_options *options = choosing->options;
    struct tuning_file *file = tuning_file_open(options->tuning_path, diag);
    if (!file)
        return false;
    find_results(choosing, file);
    bool done = true;
    if (options->tune != TUNE_OFF && options->target->present) {
        done = tune_groups(choosing, file, diag);
        find_results(choosing, file);
    }
    tuning_file_close(file);
    return done;
}

static const struct tensor_kernel *choose_kernel(const struct group *group)
{
    const struct tensor_kernel *best = group->kernels.list.items;
    if (group->selection.level != TUNE_OFF)
        return find_kernel(group, group->selection.data);
    if (getenv("MPC_ALWAYS_FUSE"))
        return best;
    if (!best || (!*group->alone && peak_estimate(group->pair->contraction) > longest_trusted_seconds))
        return NULL;
    return best->seconds < (*group->alone ? 1 : trusted_lead) * group->separate_estimate ? best : NULL;
}

static const struct attempt *find_attempt(const struct choosing *choosing, const struct tensor_kernel *kernel)
{
    for (size_t i = 0; i < choosing->attempts.count; i++)
        if (choosing->attempts.items[i].kernel == kernel)
            return &choosing->attempts.items[i];
    return NULL;
}

static void build_chosen(void *context, int64_t begin, int64_t end)
{
    const struct choosing *choosing = context;
    for (int64_t i = begin; i < end; i++) {
        struct group *group = choosing->groups.items[i];
        group->chosen = choose_kernel(group);
        const struct attempt *attempt = find_attempt(choosing, group->chosen);
        if (attempt)
            group->fused = attempt->fused;
        else if (group->chosen)
            build_step(group->pair, group->chosen, choosing->options, &group->arena, &group->fused,
                       &group->diag);
    }
}

static const char *describe_outcome(const struct group *group, struct arena *arena)
{
    const struct selection *selection = &group->selection;
    bool is_timed = selection->level != TUNE_OFF;
    if (!group->kernels.list.count)
        return "no tensor-core kernel of mpc's runs the two together";
    if (!group->chosen)
        return is_timed ? arena_format(arena, "two launches were faster on %s", selection->device)
                        : "two launches have the better estimate";
    if (!is_timed)
        return arena_format(arena, "generated %s, on tensor cores: the best estimate, not timed",
                            group->chosen->name);
    return arena_format(arena, "generated %s, on tensor cores: %.1f us on %s, the best of %d timed",
                        group->chosen->name, 1e-3 * (double)selection->nanoseconds, selection->device,
                        (int)selection->n_timed);
}

static void apply_group(struct epilogue_pair *pair, const struct group *group, struct arena *arena)
{
    if (group->pair != pair) {
        const struct epilogue_pair *first = group->pair;
        pair->fuses = first->fuses, pair->choice = first->choice;
        pair->workspace_bytes = first->workspace_bytes, pair->note = first->note;
        return;
    }
    pair->note = describe_outcome(group, arena);
    pair->fuses = group->chosen;
    if (!pair->fuses)
        return;
    pair->choice = group->fused.choice;
    pair->choice.data.data = arena_copy(arena, pair->choice.data.data, pair->choice.data.size);
    pair->workspace_bytes = group->fused.workspace.size;
}

static struct group **group_pairs(const struct epilogue_pair *pairs, size_t n_pairs,
                                  struct choosing *choosing)
{
    struct group **of_pair = arena_allocate(&choosing->arena, n_pairs, sizeof(struct group *));
    struct map by_key = {0};
    for (size_t i = 0; i < n_pairs; i++) {
        const char *key = key_of(&pairs[i], choosing->options->target, &choosing->arena);
        void **slot = map_slot(&by_key, key, strlen(key));
        if (!*slot) {
            *slot = arena_copy(&choosing->arena, &(struct group){&pairs[i], key}, sizeof(struct group));
            LIST_PUSH(choosing->groups, *slot);
        }
        of_pair[i] = *slot;
    }
    map_release(&by_key);
    return of_pair;
}

static void release_choosing(struct choosing *choosing)
{
    for (size_t i = 0; i < choosing->attempts.count; i++) {
        diag_clear(&choosing->attempts.items[i].diag);
        arena_release(&choosing->attempts.items[i].arena);
    }
    for (size_t i = 0; i < choosing->groups.count; i++) {
        free(choosing->groups.items[i]->kernels.list.items);
        arena_release(&choosing->groups.items[i]->arena);
    }
    free(choosing->attempts.items);
    free(choosing->groups.items);
    arena_release(&choosing->arena);
}

bool choose_epilogues(struct epilogue_pair *pairs, size_t n_pairs, const struct select_options *options,
                      struct arena *arena, struct diag *diag)
{
    if (!n_pairs)
        return true;
    struct choosing choosing = {options};
    struct group **of_pair = group_pairs(pairs, n_pairs, &choosing);
    parallel_for((int64_t)choosing.groups.count, 1, list_kernels, &choosing);
    bool done = use_tuning(&choosing, diag);
    if (done)
        parallel_for((int64_t)choosing.groups.count, 1, build_chosen, &choosing);
    for (size_t i = 0; i < choosing.groups.count; i++)
        done = diag_take_error(diag, &choosing.groups.items[i]->diag) && done;
    for (size_t i = 0; done && i < n_pairs; i++)
        apply_group(&pairs[i], of_pair[i], arena);
    release_choosing(&choosing);
    return done;
}
