/* Tensor-core kernels for contractions. A family is a kernel template with the code that lists its tilings
 * for a step and estimates their times. */
#ifndef COMPILER_CODEGEN_FAMILY_H
#define COMPILER_CODEGEN_FAMILY_H

#include "base/memory.h"
#include "compiler/codegen/costs.h"
#include "compiler/codegen/epilogue.h"
#include "compiler/target.h"
#include "runtime/generated/launch.h"
#include "runtime/plan/plan.h"

/* Raise it with a release that names its kernels differently, or has faster ones: steps are then tuned again.
 */
enum { TENSOR_KERNELS_REVISION = 1 };

/* One way to run a step. */
struct tensor_kernel {
    /* The family's name, a space, and what tells this kernel from the others for the step, in under 100
     * bytes. Tuning results store it, so the same name must be offered again on a machine without a GPU. */
    const char *name;
    const char *definitions;   /* what depends on the step and the variant */
    const char *template_path; /* see append_template */
    struct generated_launch launch;
    /* An estimate, as one of a chain of launches. It decides which kernels are worth compiling, and which one
     * runs a step that is not timed. */
    double seconds;
    bool uses_wgmma; /* so it runs only on the architecture that it was compiled for */
};

struct tensor_kernels {
    LIST(struct tensor_kernel) list;
};

struct kernel_family {
    const char *name;
    bool takes_8_bits; /* otherwise it is not asked about such a step */
    bool stops_early;  /* likewise, for a step with a live count */
    /* Appends every kernel that can run the step, in any order; none for a step that is not for this family.
     * Reads only the step's kind and description, and the target's architecture, multiprocessors and
     * no_libraries. It runs on many threads at once, and often, so it should take well under a millisecond.
     * Text lives in the arena or for ever. The kernels are chosen by fitted_costs, and then given their
     * seconds by `costs`, so that other constants can be tried on the same kernels. */
    void (*offer)(const struct plan_step *step, const struct target *target, const struct kernel_costs *costs,
                  struct arena *arena, struct tensor_kernels *kernels);
    /* The same for kernels that also run a generated epilogue. NULL in a family that has none. */
    void (*offer_fused)(const struct plan_step *step, const struct generated_epilogue *epilogue,
                        const struct target *target, const struct kernel_costs *costs, struct arena *arena,
                        struct tensor_kernels *kernels);
};

/* What the families offer, by rising estimate. MPC_FAMILIES, a list of names with commas between them,
 * replaces the usual set. The caller frees list.items. */
struct tensor_kernels tensor_kernels_for(const struct plan_step *step, const struct target *target,
                                         struct arena *arena);
/* The same kernels, estimated with other constants. */
struct tensor_kernels tensor_kernels_with_costs(const struct plan_step *step, const struct target *target,
                                                const struct kernel_costs *costs, struct arena *arena);
/* Those that run the step with a generated epilogue. */
struct tensor_kernels fused_kernels_for(const struct plan_step *step,
                                        const struct generated_epilogue *epilogue,
                                        const struct target *target, struct arena *arena);
/* Whether both are of one family. */
bool tensor_kernels_are_related(const struct tensor_kernel *a, const struct tensor_kernel *b);

/* What follows the dialect (device/cuda.cuh and common.cuh). */
const char *tensor_kernel_source(const struct tensor_kernel *kernel, struct arena *arena);
/* Fills the module with the source and, except for the host target, its machine code. */
bool tensor_kernel_compile(const struct tensor_kernel *kernel, const struct target *target,
                           struct arena *arena, struct plan_module *module, struct diag *diag);

#endif
