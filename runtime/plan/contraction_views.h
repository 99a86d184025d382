/* The operands that a contraction's description stands for, as strided arrays. */
#ifndef RUNTIME_PLAN_CONTRACTION_VIEWS_H
#define RUNTIME_PLAN_CONTRACTION_VIEWS_H

#include "runtime/plan/plan.h"

enum { CONTRACTION_MAX_VIEWS = 13 };

enum view_role {
    VIEW_FACTOR, /* the two of a convolution or matmul; attention's q, k and v */
    VIEW_BIAS,
    VIEW_RESIDUAL,
    VIEW_SCALE,
    VIEW_SHIFT,
    VIEW_RESCALE,
    VIEW_OFFSET,
    VIEW_KEEP,
    VIEW_OUTPUT, /* this and the next two are inputs of attention's backward step */
    VIEW_OUTPUT_GRADIENT,
    VIEW_LOG_SUM,
    VIEW_RESULT
};

/* In the step's order. A matrix is [1, batch, rows, columns]; an epilogue's bias has the result's axes, with
 * an extent of 1 where it repeats. */
struct contraction_views {
    struct contraction_math math;
    struct contraction_tensor items[CONTRACTION_MAX_VIEWS];
    int dtypes[CONTRACTION_MAX_VIEWS]; /* each an mpc_dtype */
    enum view_role roles[CONTRACTION_MAX_VIEWS];
    int count, n_inputs; /* the rest are results */
};

/* Reads only the kind and the description, which need not make sense. */
struct contraction_views contraction_views(const struct plan_step *step);

/* The index of the first operand with the role; -1 for none. */
int contraction_find(const struct contraction_views *views, enum view_role role);

/* The shape of attention's lse. */
struct contraction_tensor contraction_statistics(const struct attention_description *attention);

#endif
