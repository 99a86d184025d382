/* A step with a generated epilogue, run as a GPU without its kernel runs it: the contraction, and then the
 * loop kernel. */
#ifndef COMPILER_EXECUTE_HOST_FUSED_H
#define COMPILER_EXECUTE_HOST_FUSED_H

#include "compiler/execute/host/launch.h"

/* A zeroed `kernel` is compiled first, and stays loaded until the arena is released. */
bool host_run_fused(struct host_launcher *launcher, const struct plan_step *step, struct host_kernel *kernel,
                    void **operands, struct arena *arena, struct diag *diag);

#endif
