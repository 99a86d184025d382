#include "compiler/execute/executor.h"

#include "base/deferred.h"
#include "compiler/autotune/gpu_lock.h"
#include "compiler/execute/host/functions.h"
#include "runtime/plan/entries.h"
#include "runtime/plan/query.h"
#include "runtime/plan/sizes.h"

#include <stdlib.h>
#include <string.h>

struct executor {
    const struct plan *plan;
    const struct plan_program *program;
    const struct device_functions *device;
    struct device_plan *loaded;
    struct device_context *context;
    bool uses_graph;
    struct failure failure;
    int32_t words[MOST_FORMULAS]; /* the value of SIZES_INPUT */
};

/* Passes on the result of a call to the device. */
static bool device_result(struct executor *executor, bool succeeded, struct diag *diag)
{
    return succeeded || diag_error(diag, "%s", executor->failure.message);
}

static struct device_context *create_context(struct executor *executor, bool use_graph)
{
    struct device_options options = {.program = (uint32_t)(executor->program - executor->plan->programs),
                                     .launch = use_graph ? LAUNCH_GRAPH : LAUNCH_STEPS};
    return executor->device->context_create(executor->loaded, &options, &executor->failure);
}

static bool open_device(struct executor *executor, struct diag *diag)
{
    executor->uses_graph = !executor->plan->eager;
    executor->loaded = executor->device->plan_create(executor->plan, MPC_CURRENT_DEVICE, &executor->failure);
    executor->context = executor->loaded ? create_context(executor, executor->uses_graph) : NULL;
    if (!executor->context)
        return device_result(executor, false, diag);
    for (const char *line = executor->device->notes(executor->context), *end; (end = strchr(line, '\n'));
         line = end + 1)
        diag_note(diag, "%.*s", (int)(end - line), line);
    return true;
}

struct executor *executor_create(const struct plan *plan, uint32_t program, bool on_host, struct diag *diag)
{
    if (program >= plan->n_programs) {
        diag_error(diag, "the plan has no program %u: it has %u", program, plan->n_programs);
        return NULL;
    }
    struct executor *executor = allocate(1, sizeof *executor);
    executor->plan = plan;
    executor->program = &plan->programs[program];
    executor->device = on_host ? &host_device : &cuda_device;
    if (open_device(executor, diag) &&
        executor_set_sizes(executor, plan_whole_fit(plan, program).sizes, diag))
        return executor;
    executor_destroy(executor);
    return NULL;
}

void executor_destroy(struct executor *executor)
{
    if (!executor)
        return;
    executor->device->context_destroy(executor->context);
    executor->device->plan_destroy(executor->loaded);
    free(executor);
}

struct type plan_tensor_type(const struct plan_tensor *tensor)
{
    struct type type = {(enum dtype)tensor->dtype, tensor->rank};
    memcpy(type.dims, tensor->dims, (size_t)tensor->rank * sizeof *type.dims);
    return type;
}

/* An input, an output or a state, and the way in which it is copied. */
struct port {
    const char *role;
    const struct plan_tensor *declared;
    const struct plan_state *state;
    bool is_written;
};

static bool copy_packed(struct executor *executor, struct port port, const struct tensor *value,
                        struct diag *diag)
{
    struct failure *failure = &executor->failure;
    uint64_t offset = port.declared->offset, size = type_bytes(&value->type);
    if (!port.state)
        return device_result(
            executor,
            port.is_written
                ? executor->device->write(executor->context, SPACE_IO, offset, value->data, size, failure)
                : executor->device->read(executor->context, SPACE_IO, offset, value->data, size, failure),
            diag);
    struct state_memory memory = executor->device->state_memory(executor->context);
    return device_result(executor,
                         port.is_written ? plan_state_write(memory, port.state, value->data, failure)
                                         : plan_state_read(memory, port.state, value->data, failure),
                         diag);
}

static bool transfer(struct executor *executor, struct port port, const struct tensor *value,
                     struct diag *diag)
{
    struct type type = plan_tensor_type(port.declared);
    if (!type_same_shape(&type, &value->type))
        return diag_error(diag, "%s '%s' is %s, not %s", port.role, port.declared->name,
                          type_name(&type).text, type_name(&value->type).text);
    if (!type_count(&type))
        return true;
    if (value->type.dtype == type.dtype && tensor_is_packed(value) && !is_deferred(value->data))
        return copy_packed(executor, port, value, diag);
    struct tensor staging;
    if (!tensor_allocate(&staging, &type, diag))
        return false;
    if (port.is_written)
        tensor_copy(&staging, value);
    bool copied = copy_packed(executor, port, &staging, diag);
    if (copied && !port.is_written)
        tensor_copy(value, &staging);
    free(staging.data);
    return copied;
}

/* The live entries of a tensor that may also have its padding. */
static struct tensor live_part(const struct plan_tensor *whole, const struct plan_tensor *live,
                               const struct tensor *value)
{
    struct tensor part = *value;
    struct type capacity = plan_tensor_type(whole);
    if (type_same_shape(&value->type, &capacity))
        memcpy(part.type.dims, live->dims, (size_t)live->rank * sizeof *live->dims);
    return part;
}

/* The guard may scan the whole of an input, so the rest repeats the live entries. */
static bool repeat_input(struct executor *executor, const struct plan_tensor *whole, uint64_t size,
                         struct diag *diag)
{
    const void *first = executor->device->address(executor->context, SPACE_IO, whole->offset);
    bool copied = true;
    for (uint64_t done = size, end = plan_tensor_size(whole); copied && whole->low > 0 && done && done < end;
         done *= 2)
        copied = executor->device->write(executor->context, SPACE_IO, whole->offset + done, first,
                                         MIN(done, end - done), &executor->failure);
    return device_result(executor, copied, diag);
}

bool executor_set_input(struct executor *executor, uint32_t index, const struct tensor *value,
                        struct diag *diag)
{
    const struct plan_tensor *whole = &executor->program->inputs[index];
    struct plan_tensor live = plan_live_tensor(whole, executor->words);
    struct tensor part = live_part(whole, &live, value);
    if (!transfer(executor, (struct port){"input", &live, NULL, true}, &part, diag))
        return false;
    if (whole->holds_sizes) {
        struct type type = plan_tensor_type(whole);
        struct tensor words = tensor_wrap(&type, executor->words);
        tensor_copy(&words, value);
    }
    return repeat_input(executor, whole, plan_tensor_size(&live), diag);
}

bool executor_set_sizes(struct executor *executor, const int64_t *sizes, struct diag *diag)
{
    const struct plan_program *program = executor->program;
    int32_t words[MOST_FORMULAS] = {0};
    struct tensor value = tensor_wrap(&(struct type){DTYPE_I32, 1, {program->bucket.n_formulas}}, words);
    bucket_evaluate(&program->bucket, sizes, program->bucket.n_formulas, words);
    return plan_count_inputs(program) == program->n_inputs ||
           executor_set_input(executor, program->n_inputs - 1, &value, diag);
}

bool executor_get_output(struct executor *executor, uint32_t index, const struct tensor *value,
                         struct diag *diag)
{
    const struct plan_tensor *whole = &executor->program->outputs[index];
    struct plan_tensor live = plan_live_tensor(whole, executor->words);
    struct tensor part = live_part(whole, &live, value);
    if (type_count(&part.type) < type_count(&value->type))
        tensor_fill(value, 0);
    return transfer(executor, (struct port){"output", &live, NULL, false}, &part, diag);
}

bool executor_set_state(struct executor *executor, const struct plan_state *state, const struct tensor *value,
                        struct diag *diag)
{
    return transfer(executor, (struct port){"state", &state->tensor, state, true}, value, diag);
}

bool executor_get_state(struct executor *executor, const struct plan_state *state, const struct tensor *value,
                        struct diag *diag)
{
    return transfer(executor, (struct port){"state", &state->tensor, state, false}, value, diag);
}

bool executor_keeps_state(const struct executor *executor)
{
    for (uint32_t i = 0; !executor->plan->training && i < executor->plan->n_states; i++)
        if (executor->plan->states[i].kind == PLAN_STATE_BUFFER &&
            strcmp(plan_entry_name(executor->plan, executor->program), "evaluate") != 0)
            return true;
    return false;
}

bool executor_reset_states(struct executor *executor, struct diag *diag)
{
    const struct plan *plan = executor->plan;
    struct state_memory memory = executor->device->state_memory(executor->context);
    bool ok = true;
    for (uint32_t i = 0; ok && i < plan->n_states; i++)
        ok = plan_state_reset(memory, plan, &plan->states[i], &executor->failure);
    return device_result(executor, ok, diag);
}

struct device_context *executor_gpu(const struct executor *executor)
{
    return executor->device == &cuda_device ? executor->context : NULL;
}

bool executor_run(struct executor *executor, int count, struct diag *diag)
{
    return device_result(executor, executor->device->run(executor->context, count, &executor->failure), diag);
}

const char *executor_take_failed_step(const struct executor *executor, struct diag *diag)
{
    for (uint32_t i = 0; executor->plan->training && i < executor->program->n_checks; i++)
        if (strstr(text_string(&diag->error), executor->program->checks[i])) {
            diag_clear(diag);
            return executor->program->checks[i];
        }
    return NULL;
}

static bool carry_over(struct executor *executor, struct device_context *to, enum plan_space space,
                       uint64_t size)
{
    return !size ||
           executor->device->write(to, space, 0, executor->device->address(executor->context, space, 0), size,
                                   &executor->failure);
}

/* A context launches one way for life, so a new one takes over the inputs, outputs and state. */
bool executor_use_graph(struct executor *executor, bool use_graph, struct diag *diag)
{
    if (!executor_gpu(executor) || use_graph == executor->uses_graph)
        return true;
    struct device_context *context = create_context(executor, use_graph);
    if (!context || !carry_over(executor, context, SPACE_IO, executor->program->io_bytes) ||
        !carry_over(executor, context, SPACE_STATE, plan_state_bytes(executor->plan))) {
        executor->device->context_destroy(context);
        return device_result(executor, false, diag);
    }
    executor->device->context_destroy(executor->context);
    executor->context = context;
    executor->uses_graph = use_graph;
    return true;
}

bool executor_time_steps(struct executor *executor, double *seconds, struct diag *diag)
{
    struct gpu_lock lock = executor_gpu(executor) ? gpu_lock_acquire() : (struct gpu_lock){.file = -1};
    bool timed = executor->device->time_steps(executor->context, seconds, &executor->failure);
    gpu_lock_release(lock);
    return device_result(executor, timed, diag) || executor_take_failed_step(executor, diag);
}

bool executor_run_step(struct executor *executor, uint32_t step, struct diag *diag)
{
    return device_result(executor, executor->device->run_step(executor->context, step, &executor->failure),
                         diag);
}

bool executor_read(struct executor *executor, const struct plan_operand *operand, void *bytes,
                   struct diag *diag)
{
    if (!operand->size)
        return true;
    bool copied = executor->device->read(executor->context, operand->space, operand->offset, bytes,
                                         operand->size, &executor->failure);
    return device_result(executor, copied, diag);
}

uint64_t executor_fallback_runs(const struct executor *executor)
{
    return executor->device->fallback_runs(executor->context);
}

uint64_t executor_device_bytes(const struct executor *executor)
{
    return executor->device->bytes(executor->context);
}
