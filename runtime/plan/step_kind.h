/* What differs between the kinds of step, as one table. A new kind is a row of it, a description in
 * contraction.h, and a way to run it. */
#ifndef RUNTIME_PLAN_STEP_KIND_H
#define RUNTIME_PLAN_STEP_KIND_H

#include "runtime/include/mpc.h"
#include "runtime/plan/contraction_views.h"

struct step_kind_info {
    const char *name;         /* reports show it, and the keys of tuning files hold it */
    size_t description_bytes; /* in a plan's file */

    /* The rest is for contractions alone. */
    /* Offsets in the step; 0 for a kind without them. */
    size_t epilogue_at, constant_weights_at, factors_at, live_at;
    /* Its operands in order, with their roles. The description need not make sense. */
    void (*add_views)(struct contraction_views *views, const struct plan_step *step);
    /* Whether the description's shapes agree with each other. */
    bool (*is_consistent)(const struct plan_step *step);
    /* The GEMM's K: how many multiplications go into one element of the first result. */
    int64_t (*depth)(const struct plan_step *step);
};

/* NULL for a number that is no kind, as a file may hold. */
const struct step_kind_info *step_kind_info(uint64_t kind);

const char *step_kind_name(const struct plan_step *step);

/* These take a contraction. */
/* The bytes that say what it computes. */
struct plan_bytes step_description(const struct plan_step *step);
const struct contraction_math *step_math(const struct plan_step *step);
/* Empty for a kind that has none. */
struct contraction_epilogue step_epilogue(const struct plan_step *step);
void step_drop_activation(struct plan_step *step);
bool step_has_constant_weights(const struct plan_step *step);
/* Zero for a kind that has none. */
struct contraction_factors step_factors(const struct plan_step *step);
struct live_count step_live(const struct plan_step *step);
/* Its views, and the sizes if it has a live count. A generated epilogue's operands follow. */
int step_count_operands(const struct plan_step *step);

static inline bool step_has_8_bits(const struct plan_step *step)
{
    return step_factors(step).dtypes[1];
}

/* 0 for a type other than f32, f16 and bf16. */
static inline int64_t contraction_element_bytes(const struct contraction_math *math)
{
    return math->dtype == MPC_F32 ? 4 : math->dtype == MPC_F16 || math->dtype == MPC_BF16 ? 2 : 0;
}

static inline bool contraction_is_strict(const struct contraction_math *math)
{
    return math->dtype == MPC_F32 && !math->allow_tf32;
}

#endif
