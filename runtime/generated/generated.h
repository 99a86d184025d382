/* Contractions through mpc's own tensor-core kernels, which plans and tuning files call "generated".
 *
 * A choice's data is a line with a name, then one or more kernels, of which the first that suits the GPU
 * runs. Each is a generated_record followed by its source, CUBIN and PTX, with nothing between them.
 *
 * A step with a generated epilogue has one more kernel before those: the loop kernel that the epilogue stands
 * for, which takes the step's last operands. It must follow any kernel or library call that takes only the
 * contraction's. */
#ifndef RUNTIME_GENERATED_GENERATED_H
#define RUNTIME_GENERATED_GENERATED_H

#include "runtime/choice.h"
#include "runtime/generated/launch.h"

enum { GENERATED_VERSION = 1 };

struct generated_record {
    uint64_t architecture;
    uint64_t n_operands;
    uint64_t dependent_launch; /* it allows programmatic dependent launch */
    uint64_t source_bytes, cubin_bytes, ptx_bytes;
    struct generated_launch launch;
};

/* A zeroed one may be released. */
struct generated_plan {
    struct generated_record record;
    cudaLibrary_t module;
    cudaKernel_t kernel, finish;
};

/* The first tensor-core kernel's source, without a final NUL. Empty when the step's choice holds none. */
struct plan_bytes generated_source(const struct plan_step *step);
/* The loop kernel of a step with a generated epilogue. False if its choice is damaged. */
bool generated_loop_kernel(const struct plan_step *step, struct generated_record *record,
                           struct plan_bytes *source);

/* Release the plan even when these fail. */
bool generated_load(const struct plan_step *step, struct generated_plan *plan, char *message);
bool generated_load_loop_kernel(const struct plan_step *step, struct generated_plan *plan, char *message);
bool generated_launch(const struct generated_plan *plan, void *const *operands, void *workspace,
                      cudaStream_t stream, bool dependent, char *message);
void generated_release(struct generated_plan *plan);

#endif
