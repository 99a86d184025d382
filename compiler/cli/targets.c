#include "compiler/cli/targets.h"

#include "compiler/analysis/report/print.h"
#include "compiler/cli/commands.h"
#include "compiler/plan_writer.h"
#include "runtime/plan/targets.h"

#include <stdlib.h>
#include <string.h>

/* 0 without a GPU. */
static uint32_t present_architecture(void)
{
    struct target target;
    struct diag ignored = {0};
    bool found = target_resolve(NULL, &target, &ignored) && target.present;
    diag_clear(&ignored);
    return found ? target.architecture : 0;
}

const struct plan *targets_choose(const struct plan *plan, const char *name)
{
    for (uint32_t i = 0; name && i <= plan->n_targets; i++)
        if (!strcmp(name, plan_target_name(plan_target(plan, i)).text))
            return plan_target(plan, i);
    return plan_target(plan, plan->n_targets ? plan_choose_target(plan, present_architecture()) : 0);
}

typedef struct {
    uint32_t *items;
    size_t count;
} architecture_list;

static bool read_list(const char *text, struct arena *arena, architecture_list *list, struct diag *diag)
{
    list->items = arena_allocate(arena, strlen(text), sizeof *list->items);
    for (char *rest = arena_format(arena, "%s", text); rest;) {
        const char *name = strsep(&rest, ",");
        struct target target;
        if (!target_resolve(name, &target, diag))
            return false;
        if (target.host)
            return diag_error(diag, "--target %s: a list takes only GPUs; --target host runs any plan", text);
        for (size_t i = 0; i < list->count; i++)
            if (list->items[i] == target.architecture)
                return diag_error(diag, "--target %s: names %s twice", text, name);
        list->items[list->count++] = target.architecture;
    }
    return true;
}

static int oldest_first(const void *a, const void *b)
{
    return (int)*(const uint32_t *)a - (int)*(const uint32_t *)b;
}

/* The first to compile chooses how the weights are stored, which matters most to the fastest. */
static int fastest_first(const void *a, const void *b)
{
    double first = gpu_peak_rates(*(const uint32_t *)a).half_flops,
           second = gpu_peak_rates(*(const uint32_t *)b).half_flops;
    return first != second ? (first < second) - (first > second) : oldest_first(a, b);
}

static bool run_for(uint32_t architecture, const struct options *options, struct target_set *set,
                    struct arena *arena, struct diag *diag)
{
    struct options own = *options;
    own.target = arena_format(arena, "sm_%u", architecture);
    return shapes_run_command(&own, set, diag);
}

static bool compile_each(architecture_list list, const struct options *options, struct arena *arena,
                         struct diag *diag)
{
    qsort(list.items, list.count, sizeof *list.items, fastest_first);
    struct target_set set = {.count = list.count, .weights.constants = plan_spool(options->output)};
    bool done = true;
    for (size_t i = 0; done && i < list.count; i++)
        done = run_for(list.items[i], options, &set, arena, diag);
    target_set_release(&set);
    return done;
}

static bool run_fitting(architecture_list list, const struct options *options, struct arena *arena,
                        struct diag *diag)
{
    qsort(list.items, list.count, sizeof *list.items, oldest_first);
    uint32_t gpu = present_architecture(), best = list.items[0];
    for (size_t i = 1; i < list.count; i++)
        if (architecture_is_preferred(list.items[i], best, gpu))
            best = list.items[i];
    return run_for(best, options, NULL, arena, diag);
}

bool targets_run_command(const struct options *options, struct diag *diag)
{
    if (!options->target || !strchr(options->target, ','))
        return shapes_run_command(options, NULL, diag);
    struct arena arena = {0};
    architecture_list list = {0};
    bool writes = options->command == COMMAND_COMPILE && options->output;
    bool done = read_list(options->target, &arena, &list, diag) &&
                (writes ? compile_each : run_fitting)(list, options, &arena, diag);
    arena_release(&arena);
    return done;
}
