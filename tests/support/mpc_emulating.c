/* With this file, the mpc command fuses every epilogue that it can, and the host target runs the fused
 * kernels by emulation. MPC_VARIANT picks the kernel: it counts from the best estimate, and wraps around. */
#include "compiler/execute/host/fused.h"
#include "compiler/select/fused.h"
#include "runtime/generated/generated.h"
#include "tests/support/emulation.h"

/* NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl*, readability-*): the linker's names */
__typeof__(fused_kernels_for) __real_fused_kernels_for, __wrap_fused_kernels_for;
__typeof__(fused_choice) __real_fused_choice, __wrap_fused_choice;
__typeof__(host_run_fused) __wrap_host_run_fused;

/* Few multiprocessors give a block several tiles of a small problem. */
struct tensor_kernels __wrap_fused_kernels_for(const struct plan_step *step,
                                               const struct generated_epilogue *epilogue,
                                               const struct target *target, struct arena *arena)
{
    struct target small = *target;
    small.multiprocessors = 2;
    struct tensor_kernels kernels = __real_fused_kernels_for(step, epilogue, &small, arena);
    const char *variant = getenv("MPC_VARIANT");
    if (kernels.list.count) {
        kernels.list.items[0] =
            kernels.list.items[strtoul(variant ? variant : "0", NULL, 10) % kernels.list.count];
        kernels.list.items[0].seconds = 0;
    }
    return kernels;
}

/* The emulated device goes between the definitions and the template. */
bool __wrap_fused_choice(struct plan_step *step, const struct tensor_kernel *kernel, const char *loop_source,
                         const struct kernel_launch *loop_launch, const struct select_options *options,
                         struct arena *arena, struct diag *diag)
{
    struct tensor_kernel emulated = *kernel;
    if (options->target->host)
        emulated.definitions = arena_format(arena, "%s%s%s%s", launch_h, emulated_cluster_h,
                                            kernel->definitions, emulated_device_cuh);
    return __real_fused_choice(step, &emulated, loop_source, loop_launch, options, arena, diag);
}

bool __wrap_host_run_fused(struct host_launcher *launcher, const struct plan_step *step,
                           struct host_kernel *kernel, void **operands, struct arena *arena,
                           struct diag *diag)
{
    (void)launcher, (void)kernel, (void)diag;
    struct plan_bytes source = generated_source(step);
    struct generated_record record;
    memcpy(&record, (const char *)source.data - sizeof record, sizeof record);
    assert_true((uint64_t)record.launch.workspace_bytes <= step->workspace.size);
    emulate_source(step->label, arena_format(arena, "%.*s", (int)source.size, (const char *)source.data),
                   &record.launch, operands, (int)step->n_operands, arena);
    return true;
}
/* NOLINTEND(bugprone-reserved-identifier, cert-dcl*, readability-*) */
