/* Generated tensor-core kernels as the choices of steps. */
#ifndef COMPILER_SELECT_GENERATED_H
#define COMPILER_SELECT_GENERATED_H

#include "compiler/codegen/family.h"
#include "compiler/select/selection.h"

/* What a library is expected to take for the step. All three are seconds on GPU_REFERENCE. */
double library_estimate(const struct plan_step *step);
/* The step at the tensor cores' peak. 0 for attention. */
double peak_estimate(const struct plan_step *step);
/* A loop kernel that reads and writes so many bytes. */
double pointwise_estimate(uint64_t bytes);

/* The kernel with this name, or for NULL the one with the best estimate. False when no family offers it. */
bool generated_find(const struct plan_step *step, const struct target *target, const char *name,
                    struct arena *arena, struct tensor_kernel *kernel);

/* Whether a family offers a kernel that later GPUs run too. */
bool generated_runs_anywhere(const struct plan_step *step, const struct target *target);

/* Compiles the kernel, except for the host target, and packs it for the runtime, in the arena. Threads may
 * call this at once. */
bool generated_choice(const struct plan_step *step, const struct tensor_kernel *kernel,
                      const struct select_options *options, struct arena *arena, struct step_choice *choice,
                      struct diag *diag);

/* Appends a compiled kernel that takes so many operands to the choice's data, in the arena. */
void generated_pack(const struct plan_module *module, const struct generated_launch *launch,
                    uint64_t n_operands, const struct select_options *options, struct arena *arena,
                    struct step_choice *choice);

/* Where neither the chosen kernel nor a library runs the step on every later GPU, finds a kernel for those.
 */
bool generated_find_fallback(const struct plan_step *step, const struct target *target,
                             const struct tensor_kernel *chosen, struct arena *arena,
                             struct tensor_kernel *fallback);
/* Compiles that, and appends it to the chosen kernel's choice. The runtime takes the first that loads. */
bool generated_append_fallback(const struct plan_step *step, const struct tensor_kernel *chosen,
                               const struct tensor_kernel *fallback, const struct select_options *options,
                               struct arena *arena, struct step_choice *choice, struct diag *diag);

#endif
