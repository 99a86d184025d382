#include "compiler/execute/host/device.h"

#include "base/parallel.h"
#include "base/random.h"
#include "compiler/execute/host/contraction.h"
#include "compiler/execute/host/fused.h"
#include "compiler/execute/host/launch.h"
#include "compiler/execute/host/spaces.h"
#include "ir/tensor/tensor.h"
#include "runtime/plan/prepare.h"
#include "runtime/plan/query.h"

#include <stdlib.h>
#include <string.h>

/* A shuffled run stays on a stream for this many steps on average, so that one can get far ahead. */
enum { STEPS_PER_STREAM = 8 };

struct host_device {
    const struct plan *plan;
    const struct plan_program *program;
    struct arena arena;
    struct host_space spaces[SPACE_COUNT];
    struct host_kernel *kernels;         /* one for each step */
    struct host_kernel *prepare_kernels; /* NULL until they are needed */
    struct host_launcher *launcher;
    uint64_t check_seed; /* 0 without the testing aids */
    uint64_t n_draws;
};

/* A guard holds the whole model again, so it is compiled only when a run first needs it. */
static struct host_kernel *load_kernels(struct host_device *device, struct diag *diag)
{
    struct plan_program unguarded = *device->program;
    unguarded.n_steps -= unguarded.n_steps && step_is_guard(&unguarded.steps[unguarded.n_steps - 1]);
    const struct host_kernel *loaded = host_load_kernels(device->plan, &unguarded, &device->arena, diag);
    struct host_kernel *kernels = arena_allocate(&device->arena, device->program->n_steps, sizeof *kernels);
    return loaded ? memcpy(kernels, loaded, unguarded.n_steps * sizeof *kernels) : NULL;
}

struct host_device *host_device_create(const struct plan *plan, uint32_t program, struct diag *diag)
{
    const char *check = getenv("MPC_HOST_CHECK");
    struct host_device *device = allocate(1, sizeof *device);
    device->program = &plan->programs[program];
    device->check_seed = check ? strtoull(check, NULL, 10) : 0;
    device->plan = plan;
    device->kernels = load_kernels(device, diag);
    device->launcher = host_launcher_create(&device->arena);
    if (device->kernels &&
        host_spaces_create(device->spaces, plan, device->program, device->check_seed, &device->arena, diag))
        return device;
    host_device_destroy(device);
    return NULL;
}

void host_device_destroy(struct host_device *device)
{
    if (device)
        arena_release(&device->arena);
    free(device);
}

void *host_device_address(const struct host_device *device, enum plan_space space, uint64_t offset)
{
    return device->spaces[space].bytes + offset;
}

uint64_t host_device_bytes(const struct host_device *device)
{
    uint64_t total = 0;
    for (enum plan_space space = 0; space < SPACE_COUNT; space++)
        total += space == SPACE_STATUS ? 0 : device->spaces[space].size;
    return total;
}

uint64_t host_device_fallback_runs(const struct host_device *device)
{
    return ((const uint32_t *)host_device_address(device, SPACE_STATUS, 0))[STATUS_FALLBACK_RUNS];
}

static bool guard_has_work(const struct host_device *device, const struct plan_step *guard)
{
    const unsigned char *flags = host_device_address(device, guard->operands->space, guard->operands->offset);
    for (uint64_t i = 0; i < guard->operands->size; i++)
        if (flags[i])
            return true;
    for (uint32_t i = 0; i < device->program->n_outputs; i++) {
        const struct plan_tensor *output = &device->program->outputs[i];
        struct type type = {(enum dtype)output->dtype,
                            1,
                            {(int64_t)(plan_tensor_size(output) / dtype_size((enum dtype)output->dtype))}};
        struct tensor values = tensor_wrap(&type, host_device_address(device, SPACE_IO, output->offset));
        struct tensor_range range = tensor_range(&values);
        if (range.has_nan || range.has_infinity)
            return true;
    }
    return false;
}

static bool load_guard(struct host_device *device, uint32_t index, struct diag *diag)
{
    struct plan_program alone = {.steps = &device->program->steps[index], .n_steps = 1};
    const struct host_kernel *loaded = host_load_kernels(device->plan, &alone, &device->arena, diag);
    if (loaded)
        device->kernels[index] = *loaded;
    return loaded != NULL;
}

static bool execute(struct host_device *device, uint32_t index, struct diag *diag)
{
    const struct plan_step *step = &device->program->steps[index];
    if (step_is_guard(step) && !guard_has_work(device, step))
        return true;
    if (step_is_guard(step) && !device->kernels[index].entry && !load_guard(device, index, diag))
        return false;
    void **operands = allocate(step->n_operands, sizeof *operands);
    for (uint32_t i = 0; i < step->n_operands; i++)
        operands[i] = host_device_address(device, step->operands[i].space, step->operands[i].offset);
    host_spaces_guard(device->spaces, step);
    bool finished =
        step->kind == STEP_KERNEL
            ? host_launch(device->launcher, step, &device->kernels[index], operands, diag)
        : step->n_epilogue_operands
            ? host_run_fused(device->launcher, step, &device->kernels[index], operands, &device->arena, diag)
            : host_run_contraction(step, operands, diag);
    finished = host_spaces_inspect(device->spaces, step, diag) && finished;
    if (device->check_seed && step->workspace.size)
        host_spaces_spoil(device->spaces, SPACE_ARENA, step->workspace.offset, step->workspace.size);
    free(operands);
    return finished;
}

/* Also clears the status, so that the next run starts clean. */
static bool report_checks(struct host_device *device, struct diag *diag)
{
    uint32_t *status = host_device_address(device, SPACE_STATUS, 0), failed = *status;
    *status = 0;
    if (failed > device->program->n_checks)
        return diag_error(diag, "run-time check %u failed", failed - 1);
    return !failed || diag_error(diag, "%s", device->program->checks[failed - 1]);
}

/* The first step of the stream at or after `from`, or n_steps. */
static uint32_t next_on_stream(const struct plan_program *program, uint32_t stream, uint32_t from)
{
    while (from < program->n_steps && program->steps[from].stream != stream)
        from++;
    return from;
}

/* `heads` has each stream's first step that has not run. */
static bool can_start(const struct plan_program *program, const uint32_t *heads, uint32_t stream)
{
    if (heads[stream] == program->n_steps)
        return false;
    const struct plan_step *step = &program->steps[heads[stream]];
    for (uint32_t i = 0; i < step->n_waits; i++)
        if (step->waits[i] >= heads[program->steps[step->waits[i]].stream])
            return false;
    return true;
}

static uint32_t draw(struct host_device *device, uint32_t limit)
{
    return (uint32_t)(random_bits(device->check_seed, device->n_draws++) % limit);
}

static bool run_shuffled(struct host_device *device, struct diag *diag)
{
    const struct plan_program *program = device->program;
    uint32_t heads[PLAN_MAX_STREAMS], stream = draw(device, PLAN_MAX_STREAMS);
    for (uint32_t i = 0; i < PLAN_MAX_STREAMS; i++)
        heads[i] = next_on_stream(program, i, 0);
    for (uint32_t done = 0; done < program->n_steps; done++) {
        /* Waits lead to earlier steps, so the earliest head can always start. */
        if (!draw(device, STEPS_PER_STREAM))
            stream = draw(device, PLAN_MAX_STREAMS);
        while (!can_start(program, heads, stream))
            stream = draw(device, PLAN_MAX_STREAMS);
        if (!execute(device, heads[stream], diag))
            return false;
        heads[stream] = next_on_stream(program, stream, heads[stream] + 1);
    }
    return true;
}

static void spoil_results(struct host_device *device)
{
    const struct plan_program *program = device->program;
    if (program->follows)
        return;
    host_spaces_spoil(device->spaces, SPACE_ARENA, 0, program->arena_bytes);
    for (uint32_t i = 0; i < program->n_outputs; i++) {
        const struct plan_tensor *output = &program->outputs[i];
        host_spaces_spoil(device->spaces, SPACE_IO, output->offset, plan_tensor_size(output));
    }
}

/* `seconds` may be NULL. */
static bool run_in_order(struct host_device *device, double *seconds, struct diag *diag)
{
    for (uint32_t i = 0; i < device->program->n_steps; i++) {
        double start = seconds_now();
        if (!execute(device, i, diag))
            return false;
        if (seconds)
            seconds[i] = seconds_now() - start;
    }
    return true;
}

bool host_device_run(struct host_device *device, int count, struct diag *diag)
{
    bool finished = true;
    for (int i = 0; finished && i < count; i++) {
        if (device->check_seed)
            spoil_results(device);
        finished = device->check_seed ? run_shuffled(device, diag) : run_in_order(device, NULL, diag);
    }
    return report_checks(device, diag) && finished;
}

bool host_device_run_step(struct host_device *device, uint32_t step, struct diag *diag)
{
    bool finished = execute(device, step, diag);
    return report_checks(device, diag) && finished;
}

static bool run_prepare_step(struct host_device *device, uint32_t index, const void *const *weights,
                             struct diag *diag)
{
    const struct plan_step *step = &device->plan->prepare->steps[index];
    char *spaces[SPACE_COUNT];
    for (enum plan_space space = 0; space < SPACE_COUNT; space++)
        spaces[space] = host_device_address(device, space, 0);
    void **operands = allocate(step->n_operands, sizeof *operands);
    prepare_find_addresses(device->plan->prepare, index, spaces, weights, operands);
    bool finished = host_launch(device->launcher, step, &device->prepare_kernels[index], operands, diag);
    free(operands);
    return finished;
}

bool host_device_prepare(struct host_device *device, const void *const *weights, bool if_changed,
                         struct diag *diag)
{
    const struct plan_program *prepare = device->plan->prepare;
    if (!device->prepare_kernels)
        device->prepare_kernels = host_load_kernels(device->plan, prepare, &device->arena, diag);
    if (!device->prepare_kernels)
        return false;
    const struct plan_operand *pending = prepare->steps[PREPARE_STEP].operands;
    if (!if_changed)
        memset(host_device_address(device, pending->space, pending->offset), 1, sizeof(uint32_t));
    return (!if_changed || run_prepare_step(device, WATCH_STEP, weights, diag)) &&
           run_prepare_step(device, PREPARE_STEP, weights, diag);
}

bool host_device_time_steps(struct host_device *device, double *seconds, struct diag *diag)
{
    const struct host_space *state = &device->spaces[SPACE_STATE];
    void *saved = malloc(MAX(state->size, 1));
    if (!saved)
        return diag_error(diag, "out of memory: cannot save %zu bytes of state", state->size);
    memcpy(saved, state->bytes, state->size);
    bool finished = run_in_order(device, seconds, diag);
    memcpy(state->bytes, saved, state->size);
    free(saved);
    return report_checks(device, diag) && finished;
}
