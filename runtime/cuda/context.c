/* Makes everything that a run needs, so that a run only launches. */
#include "runtime/cuda/internal.h"
#include "runtime/plan/entries.h"
#include "runtime/plan/query.h"

#include <stdlib.h>
#include <string.h>

static bool is_wanted(const struct device_context *context, uint32_t program)
{
    return context->options.every_program || program == context->options.program;
}

static bool allocate_spaces(struct device_context *context, struct failure *failure)
{
    const struct plan *plan = context->shared->plan;
    uint64_t arena_bytes = 0;
    context->has_own_buffers = own_buffers_wanted(context);
    for (uint32_t i = 0; i < plan->n_programs; i++) {
        const struct plan_program *program = &plan->programs[i];
        if (is_wanted(context, i) && program->arena_bytes > arena_bytes)
            arena_bytes = program->arena_bytes;
        if (is_wanted(context, i) && !context->has_own_buffers && program->io_bytes > context->io_bytes)
            context->io_bytes = program->io_bytes;
    }
    char *given = context->options.arena;
    if (given && !is_on_gpu(given, context->shared->ordinal))
        return failure_set(failure, MPC_ERROR_ARGUMENT, "the arena is not memory of GPU %d",
                           context->shared->ordinal);
    arena_bytes = given ? 0 : arena_bytes;
    context->memory_bytes =
        plan_aligned(arena_bytes) + plan_aligned(context->io_bytes) + plan_state_bytes(plan);
    if (!cuda_allocate(&context->memory, context->memory_bytes, "activations, inputs, outputs and state",
                       failure))
        return false;
    context->spaces[SPACE_CONSTANTS] = context->shared->constants;
    context->spaces[SPACE_ARENA] = given ? given : context->memory;
    context->spaces[SPACE_IO] = (char *)context->memory + plan_aligned(arena_bytes);
    context->spaces[SPACE_STATE] = context->spaces[SPACE_IO] + plan_aligned(context->io_bytes);
    return !context->has_own_buffers || own_buffers_create(context, failure);
}

static bool upload_own_constants(struct device_context *context, struct failure *failure)
{
    bool ok = cuda_upload_constants(context->shared->plan, &context->own_constants, failure);
    context->spaces[SPACE_CONSTANTS] = context->own_constants;
    return ok;
}

static bool map_status_words(struct device_context *context, struct failure *failure)
{
    uint32_t n_programs = context->shared->plan->n_programs;
    size_t size = (size_t)n_programs * PLAN_ALIGNMENT;
    void *device = NULL;
    if (!cuda_allocate_mapped(&context->status_memory, &device, size, failure))
        return false;
    void *host = context->status_memory;
    for (size_t i = 0; i < n_programs; i++) {
        context->programs[i].status = (uint32_t *)host + i * (PLAN_ALIGNMENT / sizeof(uint32_t));
        context->programs[i].device_status = (char *)device + i * PLAN_ALIGNMENT;
    }
    return true;
}

/* These two do nothing the second time. */
static bool need_stream(cudaStream_t *stream, struct failure *failure)
{
    cudaStream_t created = *stream;
    if (!created && !CUDA(failure, cudaStreamCreateWithFlags, &created, cudaStreamNonBlocking))
        return false;
    *stream = created;
    return true;
}

static bool need_event(cudaEvent_t *event, struct failure *failure)
{
    cudaEvent_t created = *event;
    if (!created && !CUDA(failure, cudaEventCreateWithFlags, &created, cudaEventDisableTiming))
        return false;
    *event = created;
    return true;
}

static char *address(const struct device_context *context, const struct ready_program *ready,
                     enum plan_space space, uint64_t offset)
{
    char *lent = space == SPACE_IO ? loans_find(&context->loans, offset) : NULL;
    char *own = space == SPACE_IO ? loans_find(&context->own_buffers, offset) : NULL;
    if (lent || own)
        return lent ? lent : own;
    return (space == SPACE_STATUS ? ready->device_status : context->spaces[space]) + offset;
}

static bool bind_operands(const struct device_context *context, struct ready_program *ready,
                          struct failure *failure)
{
    const struct plan_program *program = ready->program;
    size_t n_operands = 0;
    for (uint32_t i = 0; i < program->n_steps; i++)
        n_operands += program->steps[i].n_operands;
    free((void *)ready->pointers);
    void **next = ready->pointers = (void **)calloc(2 * n_operands + 1, sizeof(void *));
    if (!next)
        return failure_out_of_memory(failure);
    for (uint32_t i = 0; i < program->n_steps; i++) {
        const struct plan_step *step = &program->steps[i];
        struct ready_step *bound = &ready->steps[i];
        bound->addresses = next;
        bound->arguments = next + step->n_operands;
        next = bound->arguments + step->n_operands;
        for (uint32_t k = 0; k < step->n_operands; k++) {
            bound->addresses[k] = address(context, ready, step->operands[k].space, step->operands[k].offset);
            bound->arguments[k] = (void *)&bound->addresses[k];
        }
        if (step->workspace.size)
            bound->workspace = address(context, ready, SPACE_ARENA, step->workspace.offset);
    }
    return true;
}

/* A guard may have thousands of operands, which would slow each launch as arguments. */
static bool upload_guard_tables(struct device_context *context, struct ready_program *ready,
                                struct failure *failure)
{
    for (uint32_t i = 0; i < ready->program->n_steps; i++) {
        const struct plan_step *step = &ready->program->steps[i];
        struct ready_step *bound = &ready->steps[i];
        if (!step_is_guard(step))
            continue;
        size_t size = step->n_operands * sizeof(void *);
        if ((!bound->table && !cuda_allocate(&bound->table, size, "the guard's operands", failure)) ||
            !run_copy(context, bound->table, (const void *)bound->addresses, size, failure))
            return false;
        bound->arguments[0] = (void *)&bound->table;
    }
    return true;
}

static bool prepare_branches(struct device_context *context, struct ready_program *ready,
                             struct failure *failure)
{
    bool ok = true;
    for (uint32_t i = 0; ok && !context->options.one_stream && i < ready->program->n_steps; i++) {
        const struct plan_step *step = &ready->program->steps[i];
        ready->uses_stream[step->stream] = true;
        ok = need_stream(&context->streams[step->stream], failure);
        for (uint32_t k = 0; ok && k < step->n_waits; k++)
            ok = need_event(&ready->steps[step->waits[k]].finished, failure);
    }
    return ok;
}

/* When a library has changed, every step falls back for one reason, so they share a note. */
static bool prepare_contraction_steps(struct device_context *context, struct ready_program *ready,
                                      struct failure *failure)
{
    const struct plan_step *steps = ready->program->steps;
    uint32_t n_fallbacks = 0, first = 0;
    for (uint32_t i = 0; i < ready->program->n_steps; i++) {
        if (steps[i].kind == STEP_KERNEL)
            continue;
        char message[STEP_MESSAGE_BYTES];
        ready->steps[i].contraction = dispatch_prepare(context->dispatcher, &steps[i], message);
        if (!ready->steps[i].contraction)
            return failure_set(failure, MPC_ERROR_DEVICE, "%s, in step %u (%s)", message, i,
                               plan_step_label(&steps[i]));
        if (dispatch_fallback_reason(ready->steps[i].contraction) && n_fallbacks++ == 0)
            first = i;
    }
    return n_fallbacks == 0 ||
           notes_add(
               &context->notes, failure,
               "the library's heuristics replace the stored choice in %u of %u steps; in step %u (%s): %s",
               n_fallbacks, ready->program->n_steps, first, plan_step_label(&steps[first]),
               dispatch_fallback_reason(ready->steps[first].contraction));
}

static bool copy_first_state(struct device_context *context, struct failure *failure)
{
    const struct plan *plan = context->shared->plan;
    char *state = context->spaces[SPACE_STATE];
    uint64_t zeros = plan_state_bytes(plan) - plan->state.size;
    return (!zeros ||
            CUDA(failure, cudaMemsetAsync, state + plan->state.size, 0, zeros, context->streams[0])) &&
           run_copy(context, state, plan->state.data, plan->state.size, failure);
}

/* Kernels load at their first launch, which must not fall inside a capture. The run is on zeros, so what its
 * checks say means nothing. */
static bool warm_up(struct device_context *context, struct ready_program *ready, struct failure *failure)
{
    cudaStream_t stream = context->streams[0];
    bool ok = CUDA(failure, cudaMemsetAsync, context->memory, 0, context->memory_bytes, stream) &&
              own_buffers_clear(context, failure) && copy_first_state(context, failure) &&
              launch_steps(context, ready, stream, false, failure) &&
              CUDA(failure, cudaStreamSynchronize, stream);
    ready->status[STATUS_FAILED_CHECK] = ready->status[STATUS_FALLBACK_RUNS] = 0;
    return ok || failure_append(failure, ", during the warm-up run");
}

static bool wants_graph(const struct device_context *context, const struct ready_program *ready)
{
    enum device_launch launch = context->options.launch;
    return ready->program->n_steps > 0 &&
           (launch == LAUNCH_GRAPH || (launch == LAUNCH_AS_PLANNED && !context->shared->plan->eager));
}

/* Falls back to a graph without programmatic dependent launch, and then to no graph. */
static bool prepare_graph(struct device_context *context, struct ready_program *ready,
                          struct failure *failure)
{
    struct capture capture = {.ready = ready, .dependent_launch = dependent_launch_allowed(context)};
    if (!launch_capture(context, &capture, &ready->graph, failure) && capture.dependent_launch) {
        struct failure first = *failure;
        context->options.no_dependent_launch = true;
        capture.dependent_launch = false;
        if (launch_capture(context, &capture, &ready->graph, failure) &&
            !notes_add(&context->notes, failure, "programmatic dependent launch is off: %s", first.message))
            return false;
    }
    if (ready->graph) /* without the upload, the first run would allocate */
        return CUDA(failure, cudaGraphUpload, ready->graph, context->streams[0]);
    return context->options.launch == LAUNCH_AS_PLANNED && failure->status == MPC_ERROR_DEVICE &&
           notes_add(&context->notes, failure, "steps are launched one by one, without a CUDA graph: %s",
                     failure->message);
}

/* Those of an earlier program of the same entry, or NULL. */
static struct transfers *find_transfers(const struct device_context *context,
                                        const struct ready_program *ready)
{
    const struct plan *plan = context->shared->plan;
    const char *entry = plan_entry_name(plan, ready->program);
    for (const struct ready_program *earlier = context->programs; earlier < ready; earlier++)
        if (earlier->transfers && strcmp(plan_entry_name(plan, earlier->program), entry) == 0)
            return earlier->transfers;
    return NULL;
}

static uint32_t keep_unlent(const struct loans *loans, const struct plan_tensor *tensors, uint32_t count,
                            struct plan_tensor *kept)
{
    uint32_t n_kept = 0;
    for (uint32_t i = 0; i < count; i++)
        if (!loans_find(loans, tensors[i].offset))
            kept[n_kept++] = tensors[i];
    return n_kept;
}

static bool list_copied(const struct device_context *context, struct ready_program *ready,
                        struct failure *failure)
{
    const struct plan_program *program = ready->program;
    struct plan_program *copied = &ready->copied;
    free(copied->inputs);
    copied->inputs = calloc((size_t)program->n_inputs + program->n_outputs + 1, sizeof *copied->inputs);
    if (!copied->inputs)
        return failure_out_of_memory(failure);
    copied->n_inputs = keep_unlent(&context->loans, program->inputs, program->n_inputs, copied->inputs);
    copied->outputs = copied->inputs + copied->n_inputs;
    copied->n_outputs = keep_unlent(&context->loans, program->outputs, program->n_outputs, copied->outputs);
    return true;
}

/* Falls back to copies around the plain graph. */
static bool prepare_transfers(struct device_context *context, struct ready_program *ready,
                              struct failure *failure)
{
    if (!list_copied(context, ready, failure))
        return false;
    if (!context->options.transfers || !ready->graph || ready->copied.n_inputs + ready->copied.n_outputs == 0)
        return true;
    ready->transfers = find_transfers(context, ready);
    ready->owns_transfers = !ready->transfers;
    if (ready->owns_transfers)
        ready->transfers = transfers_create(context, &ready->copied, failure);
    struct capture capture = {ready, dependent_launch_allowed(context), .transfers = ready->transfers};
    if (ready->transfers && launch_capture(context, &capture, &ready->transferring_graph, failure))
        return CUDA(failure, cudaGraphUpload, ready->transferring_graph, context->streams[0]);
    context->options.transfers = false;
    return (failure->status == MPC_ERROR_DEVICE || failure->status == MPC_ERROR_UNSUPPORTED) &&
           notes_add(&context->notes, failure, "device buffers are copied outside the CUDA graph: %s",
                     failure->message);
}

static bool prepare_program(struct device_context *context, uint32_t index, struct failure *failure)
{
    struct ready_program *ready = &context->programs[index];
    ready->program = &context->shared->plan->programs[index];
    ready->steps = calloc((size_t)ready->program->n_steps + 1, sizeof *ready->steps);
    if (!ready->steps)
        return failure_out_of_memory(failure);
    for (uint32_t i = 0; i < ready->program->n_steps; i++)
        ready->steps[i].kernel = context->shared->kernels[index][i];
    return bind_operands(context, ready, failure) && upload_guard_tables(context, ready, failure) &&
           prepare_branches(context, ready, failure) && prepare_contraction_steps(context, ready, failure) &&
           warm_up(context, ready, failure) &&
           (!wants_graph(context, ready) || prepare_graph(context, ready, failure)) &&
           prepare_transfers(context, ready, failure);
}

static bool prepare(struct device_context *context, struct failure *failure)
{
    const struct device_plan *shared = context->shared;
    context->dispatcher = dispatcher_create(libraries_create());
    context->programs = calloc(shared->plan->n_programs, sizeof *context->programs);
    if (!context->dispatcher || !context->programs)
        return failure_out_of_memory(failure);
    context->selected = &context->programs[context->options.program];
    bool ok = !shared->from_ptx ||
              notes_add(&context->notes, failure,
                        "the plan is for sm_%u and this GPU is sm_%u: its kernels were compiled from PTX",
                        shared->plan->architecture, shared->architecture);
    ok = ok && allocate_spaces(context, failure) && map_status_words(context, failure) &&
         need_stream(&context->streams[0], failure) && need_event(&context->junction, failure) &&
         need_event(&context->done, failure) &&
         (!shared->plan->prepare || upload_own_constants(context, failure));
    for (uint32_t i = 0; ok && i < shared->plan->n_programs; i++)
        ok = !is_wanted(context, i) || prepare_program(context, i, failure);
    /* Undo the warm-up. */
    return ok &&
           CUDA(failure, cudaMemsetAsync, context->spaces[SPACE_IO], 0, context->io_bytes,
                context->streams[0]) &&
           own_buffers_clear(context, failure) && copy_first_state(context, failure);
}

struct device_context *device_context_create(const struct device_plan *shared,
                                             const struct device_options *options, struct failure *failure)
{
    if (options->program >= shared->plan->n_programs) {
        failure_set(failure, MPC_ERROR_ARGUMENT, "the plan has no program %u", options->program);
        return NULL;
    }
    struct device_context *context = calloc(1, sizeof *context);
    if (!context) {
        failure_out_of_memory(failure);
        return NULL;
    }
    context->shared = shared;
    context->options = *options;
    struct cuda_scope scope;
    bool ok = cuda_enter(shared->ordinal, &scope, failure) && prepare(context, failure);
    cuda_leave(&scope);
    if (ok)
        return context;
    device_context_destroy(context);
    return NULL;
}

static void destroy_event(cudaEvent_t event)
{
    if (event)
        (void)cudaEventDestroy(event);
}

/* The caller has locked captures. */
static void release_graphs(struct ready_program *ready)
{
    if (ready->graph)
        (void)cudaGraphExecDestroy(ready->graph);
    if (ready->transferring_graph)
        (void)cudaGraphExecDestroy(ready->transferring_graph);
    if (ready->owns_transfers)
        transfers_destroy(ready->transfers);
    ready->graph = ready->transferring_graph = NULL;
    ready->transfers = NULL;
}

static bool bind_again(struct device_context *context, struct ready_program *ready, struct failure *failure)
{
    return bind_operands(context, ready, failure) && upload_guard_tables(context, ready, failure) &&
           (!wants_graph(context, ready) || prepare_graph(context, ready, failure)) &&
           prepare_transfers(context, ready, failure);
}

/* Nothing runs here, so the arena keeps what a backward pass needs. */
bool context_adopt_loans(struct device_context *context, struct failure *failure)
{
    struct ready_program *programs = context->programs, *end = programs + context->shared->plan->n_programs;
    bool ok = run_take_back(context, failure) && CUDA(failure, cudaStreamSynchronize, context->streams[0]);
    cuda_lock_captures();
    for (struct ready_program *ready = programs; ok && ready < end; ready++)
        release_graphs(ready);
    if (ok)
        own_buffers_free_lent(context);
    cuda_unlock_captures();
    for (struct ready_program *ready = programs; ok && ready < end; ready++)
        ok = !ready->steps || bind_again(context, ready, failure);
    context->loans_changed = !ok;
    return ok;
}

static void release_program(struct ready_program *ready)
{
    release_graphs(ready);
    free(ready->copied.inputs);
    for (uint32_t i = 0; ready->steps && i < ready->program->n_steps; i++) {
        destroy_event(ready->steps[i].finished);
        if (ready->steps[i].table)
            (void)cudaFree(ready->steps[i].table);
    }
    free(ready->steps);
    free((void *)ready->pointers);
}

static void release_on_device(struct device_context *context)
{
    for (uint32_t i = 0; context->programs && i < context->shared->plan->n_programs; i++)
        release_program(&context->programs[i]);
    dispatcher_destroy(context->dispatcher);
    for (int stream_index = 0; stream_index < PLAN_MAX_STREAMS; stream_index++)
        if (context->streams[stream_index])
            (void)cudaStreamDestroy(context->streams[stream_index]);
    destroy_event(context->junction);
    destroy_event(context->done);
    weight_tables_destroy(context->followed);
    own_buffers_destroy(&context->own_buffers);
    if (context->own_constants)
        (void)cudaFree(context->own_constants);
    if (context->memory)
        (void)cudaFree(context->memory);
    if (context->status_memory)
        (void)cudaFreeHost(context->status_memory);
}

void device_context_destroy(struct device_context *context)
{
    if (!context)
        return;
    struct cuda_scope scope;
    struct failure ignored;
    (void)cuda_enter(context->shared->ordinal, &scope, &ignored);
    if (context->ran_elsewhere)
        (void)cudaEventSynchronize(context->done);
    for (int stream_index = 0; stream_index < PLAN_MAX_STREAMS; stream_index++)
        if (context->streams[stream_index])
            (void)cudaStreamSynchronize(context->streams[stream_index]);
    cuda_lock_captures();
    release_on_device(context);
    cuda_unlock_captures();
    cuda_leave(&scope);
    free(context->programs);
    free(context->loans.items);
    free(context->notes);
    free(context);
}

const char *device_notes(const struct device_context *context)
{
    return context->notes ? context->notes : "";
}

uint64_t device_bytes(const struct device_context *context)
{
    return context->shared->plan->constants.size + context->memory_bytes;
}

uint64_t device_fallback_runs(const struct device_context *context)
{
    uint64_t count = 0;
    for (uint32_t i = 0; i < context->shared->plan->n_programs; i++)
        count += context->programs[i].status[STATUS_FALLBACK_RUNS];
    return count;
}

void device_select(struct device_context *context, uint32_t program)
{
    context->selected = &context->programs[program];
}

void *device_address(const struct device_context *context, enum plan_space space, uint64_t offset)
{
    return address(context, context->selected, space, offset);
}

mpc_stream device_stream(const struct device_context *context)
{
    return context->streams[0];
}
