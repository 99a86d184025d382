/* A forward and a backward pass have the weights and their gradients as inputs and outputs, and the caller
 * lends nearly all of them. So each gets an allocation of its own, which is freed while it is lent. */
#include "runtime/cuda/internal.h"
#include "runtime/plan/query.h"

#include <stdlib.h>

bool own_buffers_wanted(const struct device_context *context)
{
    const struct plan *plan = context->shared->plan;
    return context->options.transfers && plan->n_programs == 2 && plan->programs[1].follows;
}

bool own_buffers_need(struct device_context *context, uint64_t offset, uint64_t size, struct failure *failure)
{
    if (!size || loans_find(&context->own_buffers, offset))
        return true;
    void *data = NULL;
    if (!cuda_allocate(&data, plan_aligned(size), "an input or an output", failure))
        return false;
    if (loans_set(&context->own_buffers, (struct loan){offset, size, data}, failure))
        return true;
    cuda_lock_captures();
    (void)cudaFree(data);
    cuda_unlock_captures();
    return false;
}

static bool need_all(struct device_context *context, const struct plan_tensor *tensors, uint32_t count,
                     struct failure *failure)
{
    for (uint32_t i = 0; i < count; i++)
        if (!own_buffers_need(context, tensors[i].offset, plan_tensor_size(&tensors[i]), failure))
            return false;
    return true;
}

bool own_buffers_create(struct device_context *context, struct failure *failure)
{
    const struct plan *plan = context->shared->plan;
    for (const struct plan_program *each = plan->programs; each < plan->programs + plan->n_programs; each++)
        if (!need_all(context, each->inputs, each->n_inputs, failure) ||
            !need_all(context, each->outputs, each->n_outputs, failure))
            return false;
    return true;
}

bool own_buffers_clear(const struct device_context *context, struct failure *failure)
{
    const struct loans *buffers = &context->own_buffers;
    for (size_t i = 0; i < buffers->count; i++)
        if (!CUDA(failure, cudaMemsetAsync, buffers->items[i].data, 0, buffers->items[i].size,
                  context->streams[0]))
            return false;
    return true;
}

void own_buffers_free_lent(struct device_context *context)
{
    struct loans *buffers = &context->own_buffers;
    size_t kept = 0;
    for (size_t i = 0; i < buffers->count; i++) {
        char *lent = loans_find(&context->loans, buffers->items[i].offset);
        if (lent && lent != buffers->items[i].data)
            (void)cudaFree(buffers->items[i].data);
        else
            buffers->items[kept++] = buffers->items[i];
    }
    buffers->count = kept;
}

void own_buffers_destroy(struct loans *buffers)
{
    for (size_t i = 0; i < buffers->count; i++)
        (void)cudaFree(buffers->items[i].data);
    free(buffers->items);
    *buffers = (struct loans){0};
}
