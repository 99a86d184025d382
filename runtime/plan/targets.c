#include "runtime/plan/targets.h"

#include "runtime/plan/entries.h"

#include <string.h>

static bool is_tegra(uint32_t architecture)
{
    return architecture == 87 || architecture == 88;
}

/* CUDA promises this for later minor versions of one major version, except to and from Tegra. */
bool architecture_runs_on(uint32_t built_for, uint32_t gpu)
{
    return gpu == built_for ||
           (gpu > built_for && gpu / 10 == built_for / 10 && !is_tegra(gpu) && !is_tegra(built_for));
}

bool architecture_is_preferred(uint32_t newer, uint32_t older, uint32_t gpu)
{
    return newer <= gpu && (architecture_runs_on(newer, gpu) || !architecture_runs_on(older, gpu));
}

uint32_t plan_choose_target(const struct plan *plan, uint32_t gpu)
{
    uint32_t best = 0;
    for (uint32_t i = 1; i <= plan->n_targets; i++)
        if (architecture_is_preferred(plan_target(plan, i)->architecture,
                                      plan_target(plan, best)->architecture, gpu))
            best = i;
    return best;
}

static bool same_tensors(const struct plan_tensor *a, const struct plan_tensor *b, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++)
        if (strcmp(a[i].name, b[i].name) != 0 || a[i].dtype != b[i].dtype || a[i].rank != b[i].rank ||
            memcmp(a[i].dims, b[i].dims, (size_t)a[i].rank * sizeof *a[i].dims) != 0)
            return false;
    return true;
}

static bool same_signature(const struct plan_program *a, const struct plan_program *b)
{
    return a->n_inputs == b->n_inputs && a->n_outputs == b->n_outputs && a->rows == b->rows &&
           a->follows == b->follows && same_tensors(a->inputs, b->inputs, a->n_inputs) &&
           same_tensors(a->outputs, b->outputs, a->n_outputs);
}

bool plans_are_interchangeable(const struct plan *a, const struct plan *b)
{
    bool same =
        a->training == b->training && a->host == b->host && a->n_programs == b->n_programs &&
        a->n_states == b->n_states &&
        (a->prepare && b->prepare ? same_signature(a->prepare, b->prepare) : a->prepare == b->prepare);
    for (uint32_t i = 0; same && i < a->n_programs; i++)
        same = same_signature(&a->programs[i], &b->programs[i]) &&
               !strcmp(plan_entry_name(a, &a->programs[i]), plan_entry_name(b, &b->programs[i]));
    for (uint32_t i = 0; same && i < a->n_states; i++)
        same = same_tensors(&a->states[i].tensor, &b->states[i].tensor, 1);
    return same;
}
