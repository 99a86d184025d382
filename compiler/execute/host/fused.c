#include "compiler/execute/host/fused.h"

#include "compiler/execute/host/contraction.h"
#include "runtime/generated/generated.h"
#include "runtime/plan/query.h"

static bool load_kernel(struct plan_step *loop, struct plan_bytes source, struct host_kernel *kernel,
                        struct arena *arena, struct diag *diag)
{
    struct plan_module module = {arena_format(arena, "%.*s", (int)source.size, (const char *)source.data)};
    const struct host_kernel *loaded =
        host_load_kernels(&(struct plan){.modules = &module, .n_modules = 1},
                          &(struct plan_program){.steps = loop, .n_steps = 1}, arena, diag);
    if (loaded)
        *kernel = *loaded;
    return loaded != NULL;
}

bool host_run_fused(struct host_launcher *launcher, const struct plan_step *step, struct host_kernel *kernel,
                    void **operands, struct arena *arena, struct diag *diag)
{
    struct generated_record record;
    struct plan_bytes source;
    const struct generated_launch *launch = &record.launch;
    if (!generated_loop_kernel(step, &record, &source) || (uint64_t)launch->threads - 1 >= 1024 ||
        (uint64_t)launch->cluster > PLAN_MAX_CLUSTER)
        return diag_error(diag, "%s: the step's choice holds no loop kernel", plan_step_label(step));
    struct plan_step contraction = *step;
    contraction.n_operands -= step->n_epilogue_operands;
    struct plan_step loop = {.kernel = {GENERATED_ENTRY, 0, (uint32_t)launch->blocks,
                                        (uint32_t)launch->threads, 0, (uint32_t)launch->cluster,
                                        .cooperates = true},
                             .operands = step->operands + contraction.n_operands,
                             .n_operands = step->n_epilogue_operands,
                             .label = step->label};
    return host_run_contraction(&contraction, operands, diag) &&
           (kernel->entry || load_kernel(&loop, source, kernel, arena, diag)) &&
           host_launch(launcher, &loop, kernel, operands + contraction.n_operands, diag);
}
