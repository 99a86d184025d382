/* Times loop kernels on the GPU, on operands of their own. */
#ifndef COMPILER_AUTOTUNE_LOOP_TIMING_H
#define COMPILER_AUTOTUNE_LOOP_TIMING_H

#include "compiler/autotune/gpu_timer.h"
#include "compiler/codegen/loops/kernel.h"
#include "runtime/plan/plan.h"

#define TIMED_KERNEL_NAME "mpc_timed"

struct timed_kernel {
    struct kernel kernel;
    struct plan_bytes cubin;
    double seconds; /* 0 until it is timed */
};

/* Times kernels that compute one launch, so that they have the same tensors. Where the GPU has no room for
 * those, it times none, and that is no failure. */
bool time_loop_kernels(struct gpu_timer *timer, const struct fusion *fusion, struct timed_kernel *kernels,
                       size_t count, bool dependent_launch, char *message);

/* Bytes in a second, of the current GPU's memory at its peak. */
bool gpu_bandwidth(double *bandwidth, char *message);

#endif
