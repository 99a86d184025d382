#include "compiler/select/select.h"

#include "compiler/select/generated.h"
#include "compiler/select/heuristics.h"
#include "compiler/select/operands.h"
#include "runtime/plan/step_kind.h"

/* The alternative is a library call and another launch that passes over the result. */
static bool generated_kernel_pays(const struct target *target, const struct plan_step *step)
{
    struct contraction_operands operands = contraction_operands(step);
    uint64_t bytes =
        MAX(contraction_operand_bytes(&operands, 0), contraction_operand_bytes(&operands, operands.result));
    struct arena arena = {0};
    struct tensor_kernel kernel;
    bool pays = generated_find(step, target, NULL, &arena, &kernel) &&
                kernel.seconds < library_estimate(step) + pointwise_estimate(bytes);
    arena_release(&arena);
    return pays;
}

static bool generated_kernel_exists(const struct target *target, const struct plan_step *step)
{
    struct arena arena = {0};
    bool exists = generated_find(step, target, NULL, &arena, &(struct tensor_kernel){0});
    arena_release(&arena);
    return exists;
}

bool select_supports(const struct target *target, const struct plan_step *step)
{
    if (target->no_libraries)
        return generated_kernel_exists(target, step);
    if (step_has_8_bits(step))
        return generated_kernel_exists(target, step) || heuristics_select(target, step);
    /* cuDNN has its fast depthwise kernel only without an epilogue. */
    const struct conv_description *conv = &step->conv;
    if (step->kind == STEP_CONV && conv->groups > 1 && conv->w.dims[1] == 1 && conv->epilogue.has_bias)
        return false;
    /* At such addresses cuDNN plans a convolution with an epilogue, and then refuses to launch it. */
    if (step->kind == STEP_CONV && conv->math.alignment < 16)
        return false;
    /* Any kernel beats storing attention's scores. */
    if (step_is_attention(step))
        return heuristics_select(target, step) || generated_runs_anywhere(step, target);
    return generated_kernel_pays(target, step) ||
           heuristics_select(target, step); /* the quicker question first */
}
