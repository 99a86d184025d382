/* The multistage family: large GEMMs and convolutions with their gradients, on cp.async and mma.sync, and in
 * strict FP32 on plain cores. multistage_kernel.cuh is the kernel. */
#ifndef COMPILER_CODEGEN_MULTISTAGE_MULTISTAGE_H
#define COMPILER_CODEGEN_MULTISTAGE_MULTISTAGE_H

#include "compiler/codegen/family.h"

extern const struct kernel_family multistage_family;

/* In elements. A stride that windows replace is 0. */
struct multistage_operand {
    int64_t batch_stride, row_stride, k_stride;
    bool k_major;
};

/* A step as y [rows, columns] = a [rows, k] bᵀ, for each of `batch` matrices and each phase. */
struct multistage_problem {
    struct contraction_math math;
    struct contraction_epilogue epilogue;
    const struct generated_epilogue *generated; /* what follows that; may be NULL */
    struct contraction_factors factors;         /* of 8 bits, which the sizes and strides count in pairs */
    struct conv_description conv;               /* zero for a matmul */
    bool has_windows;                           /* else both operands are plain matrices */
    bool f32_result;
    struct live_count live; /* of the rows */
    int64_t batch, rows, columns, k;
    int vector;        /* the adjacent results that a thread finishes: 8, or 4 floats */
    int64_t phases[2]; /* see multistage_axes.cuh */
    struct multistage_operand a, b, y;
};

/* False for a step that the kernel cannot run. */
bool multistage_problem_of(const struct plan_step *step, struct multistage_problem *problem);

struct multistage_tiling {
    /* What is chosen. */
    int rows, columns, warps_m, warps_n;
    int k_bytes, stages, splits;

    /* What follows from it. */
    int resident; /* blocks on a multiprocessor */
    int64_t split_tiles, blocks, shared_bytes, workspace_bytes;
    double seconds;
};

/* Works out the rest from what is chosen. False when that does not fit, or leaves a split without work. */
bool multistage_complete(const struct multistage_problem *problem, const struct target *target,
                         struct multistage_tiling *tiling);
/* For a completed tiling. */
double multistage_estimate(const struct multistage_problem *problem, const struct target *target,
                           const struct multistage_tiling *tiling, const struct kernel_costs *costs);
struct tensor_kernel multistage_kernel(const struct multistage_problem *problem,
                                       const struct multistage_tiling *tiling, struct arena *arena);

#endif
