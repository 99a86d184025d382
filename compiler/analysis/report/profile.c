#include "compiler/analysis/report/profile.h"

#include <math.h>
#include <string.h>

/* Of the kernels, only a recurrence uses tensor cores, and only its notes say in which type. */
static enum precision step_precision(const struct plan_step *step)
{
    if (step->kind == STEP_KERNEL)
        return step->cores != CORES_TENSOR                      ? PRECISION_FP32
               : step->notes && strstr(step->notes, "\nbf16: ") ? PRECISION_BF16
                                                                : PRECISION_FP16;
    const struct contraction_math *math = step_math(step);
    if (step_has_8_bits(step))
        return math->dtype == DTYPE_I32 ? PRECISION_INT8 : PRECISION_FP8;
    return math->dtype == DTYPE_F16    ? PRECISION_FP16
           : math->dtype == DTYPE_BF16 ? PRECISION_BF16
           : math->allow_tf32          ? PRECISION_TF32
                                       : PRECISION_FP32;
}

/* Tensor cores load 16 bytes at a time. */
static bool has_odd_width(const struct plan_step *step, enum precision math)
{
    int64_t multiple = math == PRECISION_TF32 ? 4 : 8;
    if (step->kind == STEP_CONV)
        return step->conv.w.dims[0] % multiple || step->conv.w.dims[1] % multiple;
    return step->kind == STEP_MATMUL && (step->matmul.n % multiple || step->matmul.k % multiple);
}

/* NULL for a step that uses tensor cores, or may. */
static const char *reason_for_plain_cores(const struct plan_step *step, enum precision math,
                                          uint32_t architecture)
{
    if (step->kind == STEP_KERNEL && step->cores != CORES_TENSOR)
        return step->purpose == STEP_MULTIPLIES ? "a loop kernel computes this contraction"
                                                : "it holds no matrix product";
    if (math == PRECISION_FP32)
        return "strict fp32 rules them out";
    if (math != PRECISION_FP16 && !gpu_has(architecture, math == PRECISION_BF16 ? GPU_BF16 : GPU_TF32))
        return "before sm_80 they take only fp16";
    if (step->cores != CORES_PLAIN)
        return NULL;
    if (step->kind == STEP_CONV && step->conv.groups > 1)
        return "its groups are too narrow for them";
    return has_odd_width(step, math) ? "its rows are no multiple of 16 bytes"
                                     : "the tuner or the library preferred a kernel without them";
}

static struct launch_cost weigh(const struct profile *profile, const struct plan_step *step, double seconds)
{
    struct launch_cost launch = {.step = step, .math = step_precision(step), .seconds = seconds};
    launch.why_plain = reason_for_plain_cores(step, launch.math, profile->plan->architecture);
    launch.cores = launch.why_plain ? CORES_PLAIN : step->cores;
    double maths = (double)step->flops / peak_flops(&profile->rates, launch.math);
    double memory = (double)step->traffic_bytes / profile->rates.bytes;
    launch.floor = fmax(maths, memory);
    launch.bound = launch.floor < launch_seconds ? BOUND_LAUNCH : maths > memory ? BOUND_MATHS : BOUND_MEMORY;
    launch.cost = isnan(seconds) ? launch.floor + launch_seconds : seconds;
    return launch;
}

/* All the time of a launch that only converts counts as conversion. */
static void add_parts(const struct launch_cost *launch, double parts[PART_COUNT])
{
    enum step_purpose purpose = launch->step->purpose;
    if (purpose == STEP_CASTS || purpose == STEP_REARRANGES) {
        parts[purpose == STEP_CASTS ? PART_CAST : PART_LAYOUT] += launch->cost;
        return;
    }
    double overhead = fmin(launch->cost, launch_seconds);
    parts[PART_LAUNCH] += overhead;
    parts[purpose == STEP_MULTIPLIES ? PART_MATHS : PART_OTHER] += launch->cost - overhead;
}

struct profile *profile_create(const struct plan *plan, const struct plan_program *program,
                               struct peak_rates rates, const char *device, const double *seconds,
                               struct arena *arena)
{
    struct profile *profile = arena_allocate(arena, 1, sizeof *profile);
    *profile = (struct profile){plan,
                                program,
                                rates,
                                device,
                                arena_allocate(arena, program->n_steps, sizeof(struct launch_cost)),
                                .seconds = seconds ? 0 : NAN};
    for (uint32_t i = 0; i < program->n_steps; i++) {
        struct launch_cost *launch = &profile->launches[i];
        *launch = weigh(profile, &program->steps[i], seconds ? seconds[i] : NAN);
        profile->seconds += launch->seconds;
        profile->cost += launch->cost;
        profile->floor += launch->floor;
        profile->flops += (double)launch->step->flops;
        profile->bytes += (double)launch->step->traffic_bytes;
        add_parts(launch, profile->parts);
    }
    return profile;
}

enum precision program_math(const struct plan_program *program)
{
    double flops[PRECISION_COUNT] = {0};
    enum precision most = PRECISION_AUTO;
    for (const struct plan_step *step = program->steps; step < program->steps + program->n_steps; step++) {
        if (step->kind == STEP_KERNEL)
            continue;
        enum precision math = step_precision(step);
        flops[math] += (double)step->flops;
        most = flops[math] > flops[most] ? math : most;
    }
    return most;
}

uint32_t program_count(const struct plan_program *program, enum step_purpose purpose)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < program->n_steps; i++)
        count += program->steps[i].purpose == purpose;
    return count;
}

const char *step_purpose_name(const struct plan_step *step)
{
    static const char *const names[] = {[STEP_COMPUTES] = "other",
                                        [STEP_MULTIPLIES] = "maths",
                                        [STEP_CASTS] = "cast",
                                        [STEP_REARRANGES] = "layout"};
    return names[step->purpose];
}

const char *bound_name(enum bound bound)
{
    static const char *const names[] = {
        [BOUND_LAUNCH] = "launch", [BOUND_MEMORY] = "memory", [BOUND_MATHS] = "maths"};
    return names[bound];
}

const char *part_name(enum part part)
{
    static const char *const names[] = {[PART_LAUNCH] = "launch",
                                        [PART_CAST] = "cast",
                                        [PART_LAYOUT] = "layout",
                                        [PART_MATHS] = "maths",
                                        [PART_OTHER] = "other"};
    return names[part];
}

const char **step_notes(const struct plan_step *step, struct arena *arena)
{
    char *rest = arena_format(arena, "%s", step->notes ? step->notes : "");
    size_t room = 2, count = 0;
    for (const char *c = rest; *c; c++)
        room += *c == '\n';
    const char **lines = (const char **)arena_allocate(arena, room, sizeof *lines);
    while (rest && *rest)
        lines[count++] = strsep(&rest, "\n");
    return lines;
}
