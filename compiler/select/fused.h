/* The choice of a step that has a generated epilogue, laid out as runtime/generated/generated.h says. */
#ifndef COMPILER_SELECT_FUSED_H
#define COMPILER_SELECT_FUSED_H

#include "compiler/codegen/family.h"
#include "compiler/select/select.h"

/* Replaces the step's choice, which is that of the contraction alone, and compiles both kernels unless the
 * target is the host. The loop kernel is named GENERATED_ENTRY. Threads may call this at once. */
bool fused_choice(struct plan_step *step, const struct tensor_kernel *kernel, const char *loop_source,
                  const struct kernel_launch *loop_launch, const struct select_options *options,
                  struct arena *arena, struct diag *diag);

#endif
