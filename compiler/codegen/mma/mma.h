/* The mma.sync family: small tiles and split-K, for steps whose time is mostly latency. mma_kernel.cuh is the
 * kernel. */
#ifndef COMPILER_CODEGEN_MMA_MMA_H
#define COMPILER_CODEGEN_MMA_MMA_H

#include "compiler/codegen/family.h"

extern const struct kernel_family mma_family;

/* In elements. */
struct mma_operand {
    int64_t batch_stride, row_stride, k_stride;
};

/* A step as y [rows, columns] = x [rows, k] wᵀ, `batch` times. */
struct mma_problem {
    struct contraction_math math;
    struct contraction_epilogue epilogue;
    struct contraction_factors factors;         /* of 8 bits, which the sizes and strides count in pairs */
    const struct generated_epilogue *generated; /* what follows that; may be NULL */
    struct live_count live;                     /* of the rows */
    int64_t batch, rows, columns, k;
    struct mma_operand x, w, y;
    struct conv_description windows; /* zero when x is a plain matrix */
    int64_t channels;                /* the part of K for each tap */
    bool padded, has_prologue, constant_weights, f32_result;
};

/* False for a step that the kernel cannot run. */
bool mma_problem_of(const struct plan_step *step, struct mma_problem *problem);
/* The elements in 16 bytes, which a lane takes of K in each K step. */
int mma_lane_k(const struct mma_problem *problem);
/* Whether those are one access. */
bool mma_is_k_major(const struct mma_problem *problem, const struct mma_operand *operand);
/* Whether `count` adjacent rows are one access at each element of K. */
bool mma_has_row_vectors(const struct mma_problem *problem, const struct mma_operand *operand, int64_t rows,
                         int count);

struct mma_tiling {
    /* What is chosen. A warp's tile has 8 rows and columns for each group. */
    int x_groups, w_groups;
    int warps_m, warps_n, warps_k, cluster; /* the last two are split-K */
    bool keeps_weights;                     /* in shared memory, where they otherwise go to registers */

    /* What follows from it. */
    int k_steps, ring;          /* of 64 bytes of a row: all of a warp's, and those that it has in flight */
    int piece_columns;          /* the adjacent columns that a thread finishes */
    int registers, resident;    /* of a thread, and the blocks on a multiprocessor */
    int64_t row_blocks, blocks; /* a block takes every row_blocks-th tile of rows */
    int64_t prologue_at, partial_at, inbox_at, shared_bytes;
    double seconds;
};

static inline int mma_threads(const struct mma_tiling *tiling)
{
    return 32 * tiling->warps_m * tiling->warps_n * tiling->warps_k;
}

/* Works out the rest from what is chosen. False when that does not fit, or wastes whole warps. */
bool mma_complete(const struct mma_problem *problem, const struct target *target, struct mma_tiling *tiling);

/* For a completed tiling. */
double mma_estimate(const struct mma_problem *problem, const struct target *target,
                    const struct mma_tiling *tiling, const struct kernel_costs *costs);
struct tensor_kernel mma_kernel(const struct mma_problem *problem, const struct mma_tiling *tiling,
                                struct arena *arena);

#endif
