/* Joins one model's plans for several GPUs. Each keeps its own programs and kernels, and all read one section
 * of weights, in which equal pieces are stored once. */
#ifndef COMPILER_SHAPES_TARGETS_H
#define COMPILER_SHAPES_TARGETS_H

#include "compiler/shapes/merger.h"

/* It starts as zeros, but for `count`. */
struct target_set {
    size_t count;      /* of the plans that it will have */
    struct map agreed; /* the choices that the first target makes for the others; see pass_agree */
    struct merger weights;
    LIST(struct plan *) plans;
};

/* Copies the plan. */
bool target_set_add(struct target_set *set, const struct plan *plan, struct diag *diag);
/* The plan for the oldest GPU, with the others as its targets. NULL while some are missing. */
const struct plan *target_set_join(struct target_set *set);
void target_set_release(struct target_set *set);

#endif
