/* With this file, the mpc command fuses every epilogue that it can, and the host target runs the fused
 * kernels by emulation. MPC_VARIANT picks the kernel: it counts from the best estimate, and wraps around. */
#include "compiler/execute/host/fused.h"
#include "compiler/select/fused.h"
#include "runtime/generated/generated.h"
#include "tests/support/emulation.h"

static void emulate_source(const char *name, const char *source, const struct generated_launch *shape,
                           void *const *given, int count, struct arena *arena)
{
    struct plan_step launches[2] = {
        {.kernel = {GENERATED_ENTRY, 0, shape->blocks, shape->threads, shape->shared_bytes,
                    MAX(shape->cluster, 1), true},
         .n_operands = count + 1 + shape->n_maps,
         .label = name},
        {.kernel = {GENERATED_FINISH, 0, shape->finish_blocks, shape->finish_threads, 0, 1, true},
         .n_operands = count + 1 + shape->n_maps,
         .label = name},
    };
    struct plan_program program = {.steps = launches, .n_steps = shape->finish_blocks ? 2 : 1};
    struct plan_module module = {source};
    struct diag diag = {0};
    struct host_kernel *loaded =
        host_load_kernels(&(struct plan){.modules = &module, .n_modules = 1}, &program, arena, &diag);
    if (!loaded)
        fail_msg("%s", text_string(&diag.error));

    void *operands[GENERATED_MAX_OPERANDS + 1 + GENERATED_MAX_MAPS] = {0};
    for (int i = 0; i < count; i++)
        operands[i] = given[i];
    size_t workspace_bytes = (size_t)shape->workspace_bytes;
    operands[count] = memset(allocate(MAX(workspace_bytes, 1), 1), 0xFF, workspace_bytes);
    struct tensor_map maps[GENERATED_MAX_MAPS];
    for (int i = 0; i < shape->n_maps; i++) {
        maps[i] = shape->maps[i];
        maps[i].offset_bytes += (intptr_t)operands[maps[i].operand];
        operands[count + 1 + i] = &maps[i];
    }
    for (uint32_t i = 0; loaded && i < program.n_steps; i++)
        run_grid(&launches[i], &loaded[i], operands);
    free(operands[count]);
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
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
/* NOLINTEND(bugprone-reserved-identifier) */
