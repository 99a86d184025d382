#include "compiler/codegen/family.h"

#include "compiler/codegen/attention/attention.h"
#include "compiler/codegen/attention/attention_backward.h"
#include "compiler/codegen/mma/mma.h"
#include "compiler/codegen/multistage/multistage.h"
#include "compiler/codegen/nvrtc.h"
#include "compiler/codegen/template.h"
#include "compiler/codegen/wgmma/wgmma.h"
#include "runtime/plan/step_kind.h"

#include <stdlib.h>
#include <string.h>

const struct kernel_costs fitted_costs = {
#define COST(name, value) .name = value,
#include "compiler/codegen/costs.def"
#undef COST
};

static const struct kernel_family *const families[] = {
    &attention_family,
    &mma_family,
    &wgmma_family,
    &wgmma_filter_family,
    &attention_backward_family,
    &attention_mma_family,
    &attention_two_pass_family,
    &multistage_family, /* last, since it yields to wgmma */
};

static bool is_used(const struct kernel_family *family, const struct plan_step *step)
{
    if ((step_has_8_bits(step) && !family->takes_8_bits) || (step_live(step).word && !family->stops_early))
        return false;
    const char *names = getenv("MPC_FAMILIES");
    if (!names)
        return true;
    for (size_t length; *names; names += length + (names[length] == ',')) {
        length = strcspn(names, ",");
        if (length == strlen(family->name) && !strncmp(names, family->name, length))
            return true;
    }
    return false;
}

static int compare_estimates(const void *a, const void *b)
{
    const struct tensor_kernel *first = a, *second = b;
    return first->seconds != second->seconds ? (first->seconds > second->seconds ? 1 : -1)
                                             : strcmp(first->name, second->name);
}

static struct tensor_kernels by_estimate(struct tensor_kernels kernels)
{
    if (kernels.list.count)
        qsort(kernels.list.items, kernels.list.count, sizeof *kernels.list.items, compare_estimates);
    return kernels;
}

struct tensor_kernels tensor_kernels_with_costs(const struct plan_step *step, const struct target *target,
                                                const struct kernel_costs *costs, struct arena *arena)
{
    struct tensor_kernels kernels = {0};
    for (size_t i = 0; i < COUNT_OF(families); i++)
        if (is_used(families[i], step))
            families[i]->offer(step, target, costs, arena, &kernels);
    return by_estimate(kernels);
}

struct tensor_kernels fused_kernels_for(const struct plan_step *step,
                                        const struct generated_epilogue *epilogue,
                                        const struct target *target, struct arena *arena)
{
    struct tensor_kernels kernels = {0};
    for (size_t i = 0; i < COUNT_OF(families); i++)
        if (families[i]->offer_fused && is_used(families[i], step))
            families[i]->offer_fused(step, epilogue, target, &fitted_costs, arena, &kernels);
    return by_estimate(kernels);
}

struct tensor_kernels tensor_kernels_for(const struct plan_step *step, const struct target *target,
                                         struct arena *arena)
{
    return tensor_kernels_with_costs(step, target, &fitted_costs, arena);
}

bool tensor_kernels_are_related(const struct tensor_kernel *a, const struct tensor_kernel *b)
{
    return !strncmp(a->name, b->name, strcspn(a->name, " ") + 1);
}

const char *tensor_kernel_source(const struct tensor_kernel *kernel, struct arena *arena)
{
    struct text text = {0};
    text_format(&text, "%s\n", kernel->definitions);
    append_template(&text, kernel->template_path);
    return keep_text(&text, arena);
}

bool tensor_kernel_compile(const struct tensor_kernel *kernel, const struct target *target,
                           struct arena *arena, struct plan_module *module, struct diag *diag)
{
    *module = (struct plan_module){.source = tensor_kernel_source(kernel, arena)};
    return target->host ||
           (kernel->uses_wgmma ? nvrtc_compile_specific : nvrtc_compile)(module, 1, target, arena, diag);
}
