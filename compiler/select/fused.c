#include "compiler/select/fused.h"

#include "compiler/codegen/nvrtc.h"
#include "compiler/select/generated.h"
#include "compiler/select/heuristics.h"
#include "runtime/generated/generated.h"

#include <string.h>

/* Where no library takes the contraction, its own kernels serve the GPUs that the fused one does not. */
static void keep_kernels(const struct plan_step *step, const struct target *target, struct arena *arena,
                         struct step_choice *choice)
{
    char name[CHOICE_RECIPE_BYTES];
    struct plan_bytes kernels;
    if (target->host || step->choice.library != LIBRARY_GENERATED || heuristics_select(target, step) ||
        !choice_split(step->choice.data, name, &kernels))
        return;
    char *data = arena_allocate(arena, choice->data.size + kernels.size, 1);
    memcpy(data, choice->data.data, choice->data.size);
    memcpy(data + choice->data.size, kernels.data, kernels.size);
    choice->data = (struct plan_bytes){data, choice->data.size + kernels.size};
}

bool fused_choice(struct plan_step *step, const struct tensor_kernel *kernel, const char *loop_source,
                  const struct kernel_launch *loop_launch, const struct select_options *options,
                  struct arena *arena, struct diag *diag)
{
    const struct target *target = options->target;
    struct plan_module loop = {loop_source}, fused;
    if ((!target->host && !nvrtc_compile(&loop, 1, target, arena, diag)) ||
        !tensor_kernel_compile(kernel, target, arena, &fused, diag))
        return false;
    const char *line = arena_format(arena, "%s\n", kernel->name);
    struct step_choice choice = {LIBRARY_GENERATED, GENERATED_VERSION, {line, strlen(line)}};
    const struct generated_launch launch = {loop_launch->blocks, loop_launch->threads,
                                            loop_launch->shared_bytes, loop_launch->cluster};
    generated_pack(&loop, &launch, step->n_epilogue_operands, options, arena, &choice);
    generated_pack(&fused, &kernel->launch, step->n_operands, options, arena, &choice);
    keep_kernels(step, target, arena, &choice);
    step->choice = choice;
    return true;
}
