/* Runs and copies. Nothing here allocates. */
#include "runtime/cuda/internal.h"
#include "runtime/plan/query.h"

#include <inttypes.h>

static bool enter(const struct device_context *context, struct cuda_scope *scope, struct failure *failure)
{
    return cuda_enter(context->shared->ordinal, scope, failure);
}

bool run_take_back(struct device_context *context, struct failure *failure)
{
    if (context->ran_elsewhere && !CUDA(failure, cudaStreamWaitEvent, context->streams[0], context->done, 0))
        return false;
    context->ran_elsewhere = false;
    return true;
}

/* A caller's stream is never remembered: it may be destroyed, and its handle used again, at any time. */
static bool hand_over(struct device_context *context, cudaStream_t stream, struct failure *failure)
{
    enum cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    if (!CUDA(failure, cudaStreamIsCapturing, stream, &capture))
        return false;
    if (capture != cudaStreamCaptureStatusNone)
        return failure_set(failure, MPC_ERROR_ARGUMENT, "a run cannot be queued on a stream under capture");
    return (context->ran_elsewhere || CUDA(failure, cudaEventRecord, context->done, context->streams[0])) &&
           CUDA(failure, cudaStreamWaitEvent, stream, context->done, 0);
}

static bool queue_copy(struct device_copy copy, cudaStream_t stream, struct failure *failure)
{
    return copy.size == 0 || copy.to == copy.from ||
           CUDA(failure, cudaMemcpyAsync, copy.to, copy.from, copy.size, cudaMemcpyDefault, stream);
}

/* Repeats the real rows into the padding. Each copy doubles the filled part. */
static bool queue_padding(struct device_copy copy, cudaStream_t stream, struct failure *failure)
{
    size_t end = copy.size + copy.padding;
    for (size_t done = copy.size; done && done < end; done *= 2) {
        struct device_copy more = {(char *)copy.to + done, copy.to, done < end - done ? done : end - done};
        if (!queue_copy(more, stream, failure))
            return false;
    }
    return true;
}

static bool queue_copies(struct device_copies copies, cudaStream_t stream, struct failure *failure)
{
    for (size_t i = 0; i < copies.count; i++)
        if (!queue_copy(copies.items[i], stream, failure) || !queue_padding(copies.items[i], stream, failure))
            return false;
    return true;
}

static bool queue_run(struct device_context *context, cudaStream_t stream, struct failure *failure)
{
    const struct ready_program *ready = context->selected;
    return ready->graph ? CUDA(failure, cudaGraphLaunch, ready->graph, stream)
                        : launch_steps(context, ready, stream, dependent_launch_allowed(context), failure);
}

bool run_copy(struct device_context *context, void *to, const void *from, uint64_t size,
              struct failure *failure)
{
    return run_take_back(context, failure) &&
           queue_copy((struct device_copy){to, from, size}, context->streams[0], failure) &&
           CUDA(failure, cudaStreamSynchronize, context->streams[0]);
}

bool run_check_failed(const struct plan_program *program, uint32_t status, struct failure *failure)
{
    return status <= program->n_checks
               ? failure_set(failure, MPC_ERROR_CHECK, "%s", program->checks[status - 1])
               : failure_set(failure, MPC_ERROR_CHECK, "run-time check %u failed", status - 1);
}

/* Clears every status word, so the next run starts clean. */
static bool report_checks(struct device_context *context, struct failure *failure)
{
    bool ok = true;
    for (uint32_t i = 0; i < context->shared->plan->n_programs; i++) {
        const struct plan_program *program = &context->shared->plan->programs[i];
        uint32_t status = *context->programs[i].status;
        if (status == 0)
            continue;
        *context->programs[i].status = 0;
        ok = run_check_failed(program, status, failure);
    }
    return ok;
}

static bool finish(struct device_context *context, struct failure *failure)
{
    bool ok = context->ran_elsewhere ? CUDA(failure, cudaEventSynchronize, context->done)
                                     : CUDA(failure, cudaStreamSynchronize, context->streams[0]);
    return ok && report_checks(context, failure);
}

bool device_wait(struct device_context *context, struct failure *failure)
{
    struct cuda_scope scope;
    bool ok = enter(context, &scope, failure) && finish(context, failure);
    cuda_leave(&scope);
    return ok;
}

bool device_lend(struct device_context *context, struct loan loan, struct failure *failure)
{
    if (loans_find(&context->loans, loan.offset) == loan.data)
        return true;
    struct cuda_scope scope;
    bool ok =
        enter(context, &scope, failure) &&
        (!loan.data ||
         ((uintptr_t)loan.data % PLAN_ALIGNMENT == 0 && is_on_gpu(loan.data, context->shared->ordinal)) ||
         failure_set(failure, MPC_ERROR_ARGUMENT,
                     "lent memory must be on the context's GPU and aligned to %d", PLAN_ALIGNMENT)) &&
        (loan.data || !context->has_own_buffers ||
         own_buffers_need(context, loan.offset, loan.size, failure)) &&
        loans_set(&context->loans, loan, failure);
    cuda_leave(&scope);
    context->loans_changed |= ok;
    return ok;
}

const struct loans *device_loans(const struct device_context *context)
{
    return &context->loans;
}

static bool enqueue(struct device_context *context, cudaStream_t stream, struct device_copies inputs,
                    struct device_copies outputs, struct failure *failure)
{
    bool own = stream == context->streams[0];
    if (context->loans_changed && !context_adopt_loans(context, failure))
        return false;
    if (!(own ? run_take_back(context, failure) : hand_over(context, stream, failure)))
        return false;
    cudaGraphExec_t graph = context->selected->transferring_graph;
    bool transfers = graph && transfers_take(context->selected->transfers, inputs, outputs);
    bool ok = weights_queue_refresh(context, stream, failure) && queue_copies(inputs, stream, failure) &&
              (transfers ? transfers_queue(context->selected->transfers, graph, stream, failure)
                         : queue_run(context, stream, failure)) &&
              queue_copies(outputs, stream, failure);
    if (own)
        return ok;
    /* After a failure too, since part of the work may be queued. */
    struct failure later;
    context->ran_elsewhere = true;
    return CUDA(ok ? failure : &later, cudaEventRecord, context->done, stream) && ok;
}

bool device_enqueue(struct device_context *context, mpc_stream stream, struct device_copies inputs,
                    struct device_copies outputs, struct failure *failure)
{
    struct cuda_scope scope;
    bool ok = enter(context, &scope, failure) && enqueue(context, stream, inputs, outputs, failure);
    cuda_leave(&scope);
    return ok;
}

bool device_run(struct device_context *context, int count, struct failure *failure)
{
    struct cuda_scope scope;
    bool ok = enter(context, &scope, failure) && run_take_back(context, failure);
    for (int i = 0; ok && i < count; i++)
        ok = queue_run(context, context->streams[0], failure);
    ok = ok && finish(context, failure);
    cuda_leave(&scope);
    return ok;
}

bool device_run_step(struct device_context *context, uint32_t step, struct failure *failure)
{
    const struct plan_program *program = context->selected->program;
    if (step >= program->n_steps)
        return failure_set(failure, MPC_ERROR_ARGUMENT, "the program has no step %u", step);
    struct cuda_scope scope;
    bool ok = enter(context, &scope, failure) && run_take_back(context, failure) &&
              launch_step(context->selected, step, context->streams[0], false, failure);
    if (ok && !finish(context, failure)) {
        ok = false;
        if (failure->status != MPC_ERROR_CHECK)
            failure_append(failure, ", in step %u (%s)", step, plan_step_label(&program->steps[step]));
    }
    cuda_leave(&scope);
    return ok;
}

static bool check_range(const struct device_context *context, enum plan_space space, uint64_t offset,
                        uint64_t size, struct failure *failure)
{
    return plan_range_fits(offset, size,
                           plan_space_bytes(context->shared->plan, context->selected->program, space)) ||
           failure_set(failure, MPC_ERROR_ARGUMENT, "%" PRIu64 " bytes at %" PRIu64 " lie outside %s", size,
                       offset, plan_space_name(space));
}

static bool copy_and_wait(struct device_context *context, void *to, const void *from, uint64_t size,
                          struct failure *failure)
{
    struct cuda_scope scope;
    bool ok = enter(context, &scope, failure) && run_copy(context, to, from, size, failure);
    cuda_leave(&scope);
    return ok;
}

bool device_write(struct device_context *context, enum plan_space space, uint64_t offset, const void *bytes,
                  uint64_t size, struct failure *failure)
{
    if (space == SPACE_CONSTANTS)
        return failure_set(failure, MPC_ERROR_ARGUMENT, "the constants cannot be written");
    return check_range(context, space, offset, size, failure) &&
           copy_and_wait(context, device_address(context, space, offset), bytes, size, failure);
}

bool device_read(struct device_context *context, enum plan_space space, uint64_t offset, void *bytes,
                 uint64_t size, struct failure *failure)
{
    return check_range(context, space, offset, size, failure) &&
           copy_and_wait(context, bytes, device_address(context, space, offset), size, failure);
}

static bool read_state(void *context, uint64_t offset, void *bytes, uint64_t size, struct failure *failure)
{
    return device_read(context, SPACE_STATE, offset, bytes, size, failure);
}

static bool write_state(void *context, uint64_t offset, const void *bytes, uint64_t size,
                        struct failure *failure)
{
    return device_write(context, SPACE_STATE, offset, bytes, size, failure);
}

struct state_memory device_state_memory(struct device_context *context)
{
    return (struct state_memory){context, read_state, write_state};
}
