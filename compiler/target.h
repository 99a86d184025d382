/* What a plan is compiled for. */
#ifndef COMPILER_TARGET_H
#define COMPILER_TARGET_H

#include "base/diag.h"
#include "ir/gpu.h"

#include <stdint.h>

struct target {
    uint32_t architecture; /* 90 for sm_90, and for the host target, which makes sm_90's decisions */
    bool host;
    bool present;        /* this machine has a GPU of that architecture, and the target is not the host */
    int multiprocessors; /* of the GPU present, else a typical count for the architecture */
    char device[256];    /* the GPU's name when it is present, "host" for the host target, else "sm_90" */
    bool no_libraries;   /* only mpc's own kernels may run a contraction */
};

static inline bool target_has(const struct target *target, enum gpu_feature feature)
{
    return gpu_has(target->architecture, feature);
}

static inline int64_t target_shared_bytes(const struct target *target)
{
    return gpu_shared_bytes(target->architecture);
}

/* Whether a GPU and its driver can be used. */
bool target_gpu_available(void);

/* `name` is "host", "sm_NN", or NULL for the GPU present and else sm_90. An architecture that CUDA 13 dropped
 * is refused by name. */
bool target_resolve(const char *name, struct target *target, struct diag *diag);

#endif
