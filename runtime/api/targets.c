/* A plan for several GPUs holds an mpc_plan for each further target. A context belongs to the one that its
 * GPU runs, while the file, the references and the uploads stay with the plan that was loaded. */
#include "runtime/plan/targets.h"

#include "runtime/api/api.h"
#include "runtime/plan/query.h"

#include <stdlib.h>

bool api_list_targets(mpc_plan *plan, struct failure *failure)
{
    uint32_t count = plan->plan->n_targets;
    if (count && !(plan->targets = calloc(count, sizeof *plan->targets)))
        return failure_out_of_memory(failure);
    for (uint32_t i = 0; i < count; i++) {
        plan->targets[i].loaded = plan;
        plan->targets[i].plan = plan->plan->targets[i];
        if (!api_list_entries(&plan->targets[i], failure))
            return false;
    }
    return true;
}

void api_release_targets(mpc_plan *plan)
{
    for (uint32_t i = 0; plan->targets && i < plan->plan->n_targets; i++)
        free(plan->targets[i].entries);
    free(plan->targets);
}

mpc_plan *api_choose_target(mpc_plan *plan, int ordinal, struct failure *failure)
{
    uint32_t gpu = 0;
    if (plan->targets &&
        !(api_device->resolve(&ordinal, failure) && api_device->architecture(ordinal, &gpu, failure)))
        return NULL;
    uint32_t index = plan_choose_target(plan->plan, gpu);
    return index ? &plan->targets[index - 1] : plan;
}

size_t mpc_plan_arena_bytes(const mpc_plan *plan)
{
    size_t largest = 0;
    for (uint32_t i = 0; plan && i <= plan->plan->n_targets; i++) {
        size_t bytes = plan_arena_bytes(plan_target(plan->plan, i));
        largest = bytes > largest ? bytes : largest;
    }
    return largest;
}
