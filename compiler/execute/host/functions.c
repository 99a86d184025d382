/* Nothing is asynchronous here: a run has ended when the call that queues it returns. */
#include "compiler/execute/host/functions.h"

#include "base/memory.h"
#include "compiler/execute/host/device.h"
#include "runtime/plan/prepare.h"
#include "runtime/plan/query.h"

#include <stdlib.h>
#include <string.h>

struct device_plan {
    const struct plan *plan;
};

/* Each program has a host device with memory of its own. A context for one program uses that memory. A
 * context for every program keeps the inputs, outputs and state that they share, and each run copies them. */
struct device_context {
    const struct plan *plan;
    uint32_t selected;
    struct host_device **devices; /* by program; NULL until it is needed */
    unsigned char *io, *state;    /* NULL in a context for one program */
    const void **followed;        /* by weight; NULL unless it follows them */
    bool is_refreshed;            /* since it began to follow those */
    struct loans loans;
};

/* Moves the diagnostic to `failure`, without the program's name that it starts with. */
static bool pass_on(struct diag *diag, mpc_status status, struct failure *failure)
{
    static const char prefix[] = "mpc: error: ";
    const char *message = text_string(&diag->error);
    failure_set(failure, status, "%s", message + (strstr(message, prefix) == message ? strlen(prefix) : 0));
    diag_clear(diag);
    return false;
}

static bool host_resolve(int *ordinal, struct failure *failure)
{
    (void)failure;
    *ordinal = 0;
    return true;
}

static bool host_architecture(int ordinal, uint32_t *architecture, struct failure *failure)
{
    (void)ordinal;
    (void)failure;
    *architecture = 0;
    return true;
}

static struct device_plan *host_plan_create(const struct plan *plan, int ordinal, struct failure *failure)
{
    (void)ordinal;
    (void)failure;
    struct device_plan *shared = allocate(1, sizeof *shared);
    shared->plan = plan;
    return shared;
}

static void host_plan_destroy(struct device_plan *shared)
{
    free(shared);
}

static bool host_plan_holds_constants(const struct device_plan *shared)
{
    (void)shared;
    return false;
}

static bool host_plan_read_constants(const struct device_plan *shared, void *to, struct failure *failure)
{
    (void)failure;
    plan_copy_constants(shared->plan, to);
    return true;
}

static void host_context_destroy(struct device_context *context)
{
    if (!context)
        return;
    for (uint32_t i = 0; i < context->plan->n_programs; i++)
        host_device_destroy(context->devices[i]);
    free(context->devices);
    free(context->loans.items);
    free(context->followed);
    free(context->io);
    free(context->state);
    free(context);
}

static bool load_selected(struct device_context *context, struct failure *failure)
{
    struct diag diag = {0};
    struct host_device **device = &context->devices[context->selected];
    if (!*device)
        *device = host_device_create(context->plan, context->selected, &diag);
    return *device || pass_on(&diag, MPC_ERROR_DEVICE, failure);
}

static bool allocate_shared_spaces(struct device_context *context, struct failure *failure)
{
    const struct plan *plan = context->plan;
    uint64_t io_bytes = 0;
    for (uint32_t i = 0; i < plan->n_programs; i++)
        io_bytes = MAX(io_bytes, plan->programs[i].io_bytes);
    context->io = calloc(MAX(io_bytes, 1), 1);
    context->state = calloc(MAX(plan_state_bytes(plan), 1), 1);
    if (!context->io || !context->state)
        return failure_out_of_memory(failure);
    if (plan->state.size)
        memcpy(context->state, plan->state.data, plan->state.size);
    return true;
}

static struct device_context *host_context_create(const struct device_plan *shared,
                                                  const struct device_options *options,
                                                  struct failure *failure)
{
    struct device_context *context = allocate(1, sizeof *context);
    *context = (struct device_context){shared->plan, options->program,
                                       allocate(shared->plan->n_programs, sizeof(struct host_device *))};
    if (options->every_program ? allocate_shared_spaces(context, failure) : load_selected(context, failure))
        return context;
    host_context_destroy(context);
    return NULL;
}

static const char *host_notes(const struct device_context *context)
{
    (void)context;
    return "";
}

static uint64_t host_fallback_runs(const struct device_context *context)
{
    uint64_t count = 0;
    for (uint32_t i = 0; i < context->plan->n_programs; i++)
        count += context->devices[i] ? host_device_fallback_runs(context->devices[i]) : 0;
    return count;
}

static uint64_t host_bytes(const struct device_context *context)
{
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < context->plan->n_programs; i++)
        bytes += context->devices[i] ? host_device_bytes(context->devices[i]) : 0;
    return bytes;
}

static void host_select(struct device_context *context, uint32_t program)
{
    context->selected = program;
}

static bool host_lend(struct device_context *context, struct loan loan, struct failure *failure)
{
    return loans_set(&context->loans, loan, failure);
}

static const struct loans *host_loans(const struct device_context *context)
{
    return &context->loans;
}

static void *host_address(const struct device_context *context, enum plan_space space, uint64_t offset)
{
    unsigned char *shared = space == SPACE_IO ? context->io : space == SPACE_STATE ? context->state : NULL;
    return shared ? shared + offset : host_device_address(context->devices[context->selected], space, offset);
}

static bool host_write(struct device_context *context, enum plan_space space, uint64_t offset,
                       const void *bytes, uint64_t size, struct failure *failure)
{
    (void)failure;
    memcpy(host_address(context, space, offset), bytes, size);
    return true;
}

static bool host_read(struct device_context *context, enum plan_space space, uint64_t offset, void *bytes,
                      uint64_t size, struct failure *failure)
{
    (void)failure;
    memcpy(bytes, host_address(context, space, offset), size);
    return true;
}

static bool read_state(void *context, uint64_t offset, void *bytes, uint64_t size, struct failure *failure)
{
    return host_read(context, SPACE_STATE, offset, bytes, size, failure);
}

static bool write_state(void *context, uint64_t offset, const void *bytes, uint64_t size,
                        struct failure *failure)
{
    return host_write(context, SPACE_STATE, offset, bytes, size, failure);
}

static struct state_memory host_state_memory(struct device_context *context)
{
    return (struct state_memory){context, read_state, write_state};
}

static void copy_shared_space(struct device_context *context, enum plan_space space, uint64_t size, bool in)
{
    void *own = host_device_address(context->devices[context->selected], space, 0);
    void *shared = host_address(context, space, 0);
    if (own != shared)
        memcpy(in ? own : shared, in ? shared : own, size);
}

static void copy_shared_spaces(struct device_context *context, bool in)
{
    copy_shared_space(context, SPACE_IO, context->plan->programs[context->selected].io_bytes, in);
    copy_shared_space(context, SPACE_STATE, plan_state_bytes(context->plan), in);
}

static void inherit_arena(struct device_context *context)
{
    uint32_t follows = context->plan->programs[context->selected].follows;
    if (follows && context->devices[follows - 1])
        memcpy(host_address(context, SPACE_ARENA, 0),
               host_device_address(context->devices[follows - 1], SPACE_ARENA, 0),
               context->plan->programs[follows - 1].arena_bytes);
}

/* These two enclose any work of the selected program. The first gives its device, or NULL. */
static struct host_device *begin_work(struct device_context *context, struct failure *failure)
{
    if (!load_selected(context, failure))
        return NULL;
    copy_shared_spaces(context, true);
    inherit_arena(context);
    return context->devices[context->selected];
}

static bool end_work(struct device_context *context, bool succeeded, struct diag *diag,
                     struct failure *failure)
{
    copy_shared_spaces(context, false);
    return succeeded || pass_on(diag, MPC_ERROR_CHECK, failure);
}

static bool host_run(struct device_context *context, int count, struct failure *failure)
{
    struct diag diag = {0};
    struct host_device *device = begin_work(context, failure);
    return device && end_work(context, host_device_run(device, count, &diag), &diag, failure);
}

static bool host_run_step(struct device_context *context, uint32_t step, struct failure *failure)
{
    struct diag diag = {0};
    struct host_device *device = begin_work(context, failure);
    return device && end_work(context, host_device_run_step(device, step, &diag), &diag, failure);
}

static bool host_time_steps(struct device_context *context, double *seconds, struct failure *failure)
{
    struct diag diag = {0};
    struct host_device *device = begin_work(context, failure);
    return device && end_work(context, host_device_time_steps(device, seconds, &diag), &diag, failure);
}

static mpc_stream host_stream(const struct device_context *context)
{
    (void)context;
    return NULL;
}

static uint32_t host_refused_weights(const struct device_context *context)
{
    const struct host_device *device = context->devices[context->selected];
    return device ? ((const uint32_t *)host_device_address(device, SPACE_STATUS, 0))[STATUS_REFUSED_WEIGHTS]
                  : 0;
}

static bool run_prepare(struct device_context *context, const void *const *weights, bool if_changed,
                        struct failure *failure)
{
    struct diag diag = {0};
    struct host_device *device = begin_work(context, failure);
    return device &&
           end_work(context, host_device_prepare(device, weights, if_changed, &diag), &diag, failure);
}

static bool host_load_weights(struct device_context *context, const void *const *weights,
                              struct failure *failure)
{
    static const enum plan_space changed[] = {SPACE_CONSTANTS, SPACE_STATE, SPACE_STATUS};
    const struct plan *plan = context->plan;
    if (!load_selected(context, failure))
        return false;
    struct arena arena = {0};
    struct plan_bytes kept[COUNT_OF(changed)];
    for (size_t i = 0; i < COUNT_OF(changed); i++) {
        size_t size = plan_space_bytes(plan, plan->programs, changed[i]);
        kept[i] = (struct plan_bytes){arena_copy(&arena, host_address(context, changed[i], 0), size), size};
    }
    const void **aligned = arena_allocate(&arena, plan->prepare->n_inputs, sizeof *aligned);
    for (uint32_t i = 0; i < plan->prepare->n_inputs; i++)
        aligned[i] = (uintptr_t)weights[i] % WEIGHT_ALIGNMENT
                         ? arena_copy(&arena, weights[i], plan_tensor_size(&plan->prepare->inputs[i]))
                         : weights[i];
    bool loaded = run_prepare(context, aligned, false, failure) &&
                  prepare_accepted(plan->prepare, host_refused_weights(context), failure);
    for (size_t i = 0; !loaded && i < COUNT_OF(changed); i++)
        memcpy(host_address(context, changed[i], 0), kept[i].data, kept[i].size);
    arena_release(&arena);
    if (loaded) {
        free(context->followed);
        context->followed = NULL;
    }
    return loaded;
}

static bool host_follow_weights(struct device_context *context, const void *const *weights,
                                struct failure *failure)
{
    const struct plan_program *prepare = context->plan->prepare;
    for (uint32_t i = 0; i < prepare->n_inputs; i++)
        if ((uintptr_t)weights[i] % WEIGHT_ALIGNMENT)
            return failure_set(failure, MPC_ERROR_ARGUMENT,
                               "to be followed, weight '%s' must be aligned to %d bytes",
                               prepare->inputs[i].name, WEIGHT_ALIGNMENT);
    free(context->followed);
    context->followed = allocate(prepare->n_inputs + 1, sizeof *weights);
    memcpy(context->followed, weights, prepare->n_inputs * sizeof *weights);
    context->is_refreshed = false;
    return true;
}

/* The hashes may be those of weights that a load has since replaced, so the first refresh does not trust
 * them. */
static bool refresh_weights(struct device_context *context, struct failure *failure)
{
    if (!context->followed)
        return true;
    context->is_refreshed =
        run_prepare(context, context->followed, true, failure) &&
        (context->is_refreshed || run_prepare(context, context->followed, false, failure));
    return context->is_refreshed;
}

static void copy_all(struct device_copies copies)
{
    for (const struct device_copy *copy = copies.items; copy < copies.items + copies.count; copy++) {
        char *to = copy->to;
        if (copy->size)
            memmove(to, copy->from, copy->size);
        for (size_t i = 0; copy->size && i < copy->padding; i++)
            to[copy->size + i] = to[i];
    }
}

/* The host's kernels keep to their spaces, so here a loan is a copy after all. */
static void copy_loans(struct device_context *context, const struct plan_tensor *tensors, uint32_t count,
                       bool in)
{
    for (const struct plan_tensor *tensor = tensors; tensor < tensors + count; tensor++) {
        void *lent = loans_find(&context->loans, tensor->offset);
        void *own = host_address(context, SPACE_IO, tensor->offset);
        if (lent)
            memcpy(in ? own : lent, in ? lent : own, plan_tensor_size(tensor));
    }
}

static bool host_enqueue(struct device_context *context, mpc_stream stream, struct device_copies inputs,
                         struct device_copies outputs, struct failure *failure)
{
    (void)stream;
    const struct plan_program *program = &context->plan->programs[context->selected];
    copy_all(inputs);
    copy_loans(context, program->inputs, program->n_inputs, true);
    if (!refresh_weights(context, failure) || !host_run(context, 1, failure))
        return false;
    copy_loans(context, program->outputs, program->n_outputs, false);
    copy_all(outputs);
    return true;
}

static bool host_wait(struct device_context *context, struct failure *failure)
{
    (void)context;
    (void)failure;
    return true;
}

const struct device_functions host_device = {
    .resolve = host_resolve,
    .architecture = host_architecture,
    .plan_create = host_plan_create,
    .plan_destroy = host_plan_destroy,
    .plan_holds_constants = host_plan_holds_constants,
    .plan_read_constants = host_plan_read_constants,
    .context_create = host_context_create,
    .context_destroy = host_context_destroy,
    .notes = host_notes,
    .fallback_runs = host_fallback_runs,
    .bytes = host_bytes,
    .select = host_select,
    .lend = host_lend,
    .loans = host_loans,
    .write = host_write,
    .read = host_read,
    .state_memory = host_state_memory,
    .address = host_address,
    .run = host_run,
    .run_step = host_run_step,
    .time_steps = host_time_steps,
    .stream = host_stream,
    .enqueue = host_enqueue,
    .wait = host_wait,
    .load_weights = host_load_weights,
    .follow_weights = host_follow_weights,
    .refused_weights = host_refused_weights,
};
