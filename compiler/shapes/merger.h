/* Joins plans that were compiled one after another, one for each entry point and shape. Their states were
 * placed by one state table. Folded constants and kernels have no names, so they are found by content and
 * kept once. */
#ifndef COMPILER_SHAPES_MERGER_H
#define COMPILER_SHAPES_MERGER_H

#include "base/map.h"
#include "base/spool.h"
#include "compiler/target.h"
#include "runtime/plan/plan.h"

/* A zeroed one is empty. */
struct merger {
    struct plan plan; /* the plans so far; it points into this structure */
    struct arena arena;
    LIST(struct plan_program) programs;

    /* constants.c */
    struct spool constants; /* which the owner may aim at a file, with plan_spool */
    struct map pieces;
    uint64_t largest_constants; /* of any one plan */
    uint64_t largest_unshared;  /* the largest piece that a plan after the first has added */
    const char *unshared_label; /* of a step that reads it */

    /* states.c */
    char *first_values;
    LIST(struct plan_state) states;
    struct map state_offsets; /* by name */

    /* kernels.c */
    LIST(struct plan_module) modules;
    struct map kernels;
};

/* Copies the plan's one program. The first plan says whether the whole is a training plan. */
bool merger_add(struct merger *merger, const struct plan *plan, const struct target *target,
                struct diag *diag);
void merger_release(struct merger *merger);

/* Its parts. `program` is the merger's copy, which still refers to the plan's constants and modules. */
bool merge_constants(struct merger *merger, const struct plan *plan, struct plan_program *program,
                     struct diag *diag);
bool merge_states(struct merger *merger, const struct plan *plan, struct diag *diag);
bool merge_kernels(struct merger *merger, const struct plan *plan, struct plan_program *program,
                   const struct target *target, struct diag *diag);

#endif
