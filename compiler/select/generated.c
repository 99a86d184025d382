#include "compiler/select/generated.h"

#include "compiler/codegen/nvrtc.h"
#include "compiler/select/heuristics.h"
#include "compiler/select/operands.h"
#include "runtime/generated/generated.h"
#include "runtime/include/mpc.h"
#include "runtime/plan/step_kind.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Later GPUs may have less shared memory than the plan's, but none has less than this one. */
enum { LEAST_SHARED_ARCHITECTURE = 86 };

/* What the libraries reach on GPU_REFERENCE. The kernels' estimates are fitted there too, and the two are
 * only compared with each other, so neither is scaled to the target. */
static const struct gpu_rates library_rates = {.bytes = 3e12, .half_flops = 500e12},
                              peak_rates = {.bytes = INFINITY, .half_flops = 1000e12};
/* Attention: over short sequences, over long ones, and over long ones with heads over 64. */
static const double attention_flops = 270e12, long_attention_flops = 350e12, wide_attention_flops = 510e12;
enum { LONG_KEYS = 1024 };
/* What a call takes beyond its work: a 16-bit GEMM, any other GEMM or convolution, and attention. */
static const double half_gemm_seconds = 3e-6, call_seconds = 5e-6, attention_seconds = 6e-6;

/* cuDNN works on whole tiles. Its backward step has five GEMMs where the forward has two, and more launches.
 */
static double attention_estimate(const struct plan_step *step)
{
    const int64_t *q = step->attention.q.dims, *v = step->attention.v.dims;
    double scores = (double)(q[0] * q[1]) * (double)round_up(q[2], 64) * (double)round_up(v[2], 128);
    double rate = v[2] < LONG_KEYS               ? attention_flops
                  : q[3] > 64                    ? wide_attention_flops
                  : step->kind == STEP_ATTENTION ? long_attention_flops
                                                 : attention_flops;
    double seconds =
        attention_seconds + (step->attention.causal ? 1 : 2) * scores * (double)(q[3] + v[3]) / rate;
    return step->kind == STEP_ATTENTION ? seconds : 3 * seconds;
}

/* Of a convolution or matmul. TF32 has half the rate of 16 bits, and 8 bits have twice. */
static double seconds_at(const struct plan_step *step, struct gpu_rates rates)
{
    struct contraction_operands operands = contraction_operands(step);
    const int64_t *dims = operands.views[operands.result].dims;
    double flops = 2 * (double)operands.k * (double)(dims[0] * dims[1] * dims[2] * dims[3]), bytes = 0;
    for (int i = 0; i < operands.count; i++)
        bytes += (double)contraction_operand_bytes(&operands, i);
    flops *= step_has_8_bits(step) ? 0.5 : operands.math.dtype == MPC_F32 ? 2 : 1;
    return fmax(flops / rates.half_flops, bytes / rates.bytes);
}

double peak_estimate(const struct plan_step *step)
{
    return step_is_attention(step) ? 0 : seconds_at(step, peak_rates);
}

/* cuDNN's tiles are mostly padding under a window with few channels. Its quick grouped kernels take only
 * widths that are powers of two. */
static double conv_slowdown(const struct conv_description *conv)
{
    const int64_t *filter = conv->w.dims;
    if (conv->groups > 1 && filter[1] & (filter[1] - 1))
        return 10;
    return filter[2] * filter[3] > 1 && (MIN(filter[0], filter[1]) < 64 || conv->groups > 1) ? 2.5 : 1;
}

double library_estimate(const struct plan_step *step)
{
    if (step_is_attention(step))
        return attention_estimate(step);
    return (step->kind == STEP_MATMUL && step_math(step)->dtype != MPC_F32 ? half_gemm_seconds
                                                                           : call_seconds) +
           (step->kind == STEP_CONV ? conv_slowdown(&step->conv) : 1) * seconds_at(step, library_rates);
}

double pointwise_estimate(uint64_t bytes)
{
    const double bytes_a_second = 2.5e12;
    return gpu_launch_seconds(GPU_REFERENCE, false) + 2 * (double)bytes / bytes_a_second;
}

static bool find_kernel(const struct plan_step *step, const struct target *target, const char *name,
                        bool portable, struct arena *arena, struct tensor_kernel *kernel)
{
    struct tensor_kernels kernels = tensor_kernels_for(step, target, arena);
    bool found = false;
    for (size_t i = 0; !found && i < kernels.list.count; i++) {
        *kernel = kernels.list.items[i];
        found = (!name || !strcmp(kernel->name, name)) && (!portable || !kernel->uses_wgmma);
    }
    free(kernels.list.items);
    return found;
}

bool generated_find(const struct plan_step *step, const struct target *target, const char *name,
                    struct arena *arena, struct tensor_kernel *kernel)
{
    return find_kernel(step, target, name, false, arena, kernel);
}

bool generated_runs_anywhere(const struct plan_step *step, const struct target *target)
{
    struct arena arena = {0};
    struct tensor_kernel kernel;
    bool found = find_kernel(step, target, NULL, true, &arena, &kernel);
    arena_release(&arena);
    return found;
}

void generated_pack(const struct plan_module *module, const struct generated_launch *launch,
                    uint64_t n_operands, const struct select_options *options, struct arena *arena,
                    struct step_choice *choice)
{
    struct generated_record record = {.architecture = options->target->architecture,
                                      .n_operands = n_operands,
                                      .dependent_launch = !options->no_dependent_launch,
                                      .source_bytes = strlen(module->source),
                                      .cubin_bytes = module->cubin.size,
                                      .ptx_bytes = module->ptx.size,
                                      .launch = *launch};
    const struct plan_bytes pieces[] = {choice->data,
                                        {&record, sizeof record},
                                        {module->source, record.source_bytes},
                                        module->cubin,
                                        module->ptx};
    struct text data = {0};
    for (size_t i = 0; i < COUNT_OF(pieces); i++)
        if (pieces[i].size)
            text_append(&data, pieces[i].data, pieces[i].size);
    choice->data = (struct plan_bytes){arena_copy(arena, data.bytes, data.length), data.length};
    text_release(&data);
}

bool generated_choice(const struct plan_step *step, const struct tensor_kernel *kernel,
                      const struct select_options *options, struct arena *arena, struct step_choice *choice,
                      struct diag *diag)
{
    const char *line = arena_format(arena, "%s\n", kernel->name);
    *choice = (struct step_choice){LIBRARY_GENERATED, GENERATED_VERSION, {line, strlen(line)}};
    struct plan_module module;
    if (!tensor_kernel_compile(kernel, options->target, arena, &module, diag))
        return false;
    generated_pack(&module, &kernel->launch, (uint64_t)step_count_operands(step), options, arena, choice);
    return true;
}

bool generated_find_fallback(const struct plan_step *step, const struct target *target,
                             const struct tensor_kernel *chosen, struct arena *arena,
                             struct tensor_kernel *fallback)
{
    struct target smallest = *target;
    smallest.architecture = LEAST_SHARED_ARCHITECTURE;
    bool fits = chosen->launch.shared_bytes <= target_shared_bytes(&smallest);
    if (target->host || (fits && !chosen->uses_wgmma) || heuristics_select(target, step))
        return false;
    return find_kernel(step, &smallest, NULL, true, arena, fallback) ||
           (chosen->uses_wgmma && find_kernel(step, target, NULL, true, arena, fallback));
}

/* Every GPU that takes a cubin for Hopper also runs wgmma, so there the fallback needs none. */
bool generated_append_fallback(const struct plan_step *step, const struct tensor_kernel *chosen,
                               const struct tensor_kernel *fallback, const struct select_options *options,
                               struct arena *arena, struct step_choice *choice, struct diag *diag)
{
    struct plan_module module = {.source = tensor_kernel_source(fallback, arena)};
    if (!(chosen->uses_wgmma ? nvrtc_compile_ptx : nvrtc_compile)(&module, 1, options->target, arena, diag))
        return false;
    generated_pack(&module, &fallback->launch, (uint64_t)step_count_operands(step), options, arena, choice);
    return true;
}
