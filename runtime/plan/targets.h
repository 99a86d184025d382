/* A plan for several GPUs: which of its targets a GPU runs. */
#ifndef RUNTIME_PLAN_TARGETS_H
#define RUNTIME_PLAN_TARGETS_H

#include "runtime/plan/plan.h"

/* Whether machine code for one architecture runs on a GPU of another. It is preferred to PTX, which takes
 * time to compile and needs a driver as new as the NVRTC that wrote it. */
bool architecture_runs_on(uint32_t built_for, uint32_t gpu);

/* Whether a GPU takes a newer target over an older one: machine code before PTX, and then the newest. */
bool architecture_is_preferred(uint32_t newer, uint32_t older, uint32_t gpu);

/* Target 0 is the plan itself, and the others follow up to n_targets. */
static inline const struct plan *plan_target(const struct plan *plan, uint32_t index)
{
    return index ? plan->targets[index - 1] : plan;
}

/* 0 for a GPU that is older than all of them. */
uint32_t plan_choose_target(const struct plan *plan, uint32_t gpu);

/* Whether a caller cannot tell the two apart: they have the same entries, tensors, states and weights. */
bool plans_are_interchangeable(const struct plan *a, const struct plan *b);

#endif
