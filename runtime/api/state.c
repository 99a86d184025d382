/* Reading, writing and resetting a context's states. */
#include "runtime/api/api.h"
#include "runtime/plan/query.h"
#include "runtime/plan/shapes.h"

#include <inttypes.h>

static struct state_memory memory_of(const mpc_context *context)
{
    return api_device->state_memory(api_context_device(context));
}

static const struct plan_state *find_named_state(const mpc_context *context, const char *name,
                                                 struct failure *failure)
{
    const struct plan_state *state = plan_state_find(api_context_plan(context), name);
    if (!state)
        failure_set(failure, MPC_ERROR_ARGUMENT, "the plan has no state '%.200s'", name);
    return state;
}

static const struct plan_state *find_state(const mpc_context *context, const char *name, size_t size,
                                           struct failure *failure)
{
    const struct plan_state *state = find_named_state(context, name, failure);
    if (!state)
        return NULL;
    const struct plan_tensor *tensor = &state->tensor;
    if (size == plan_tensor_size(tensor))
        return state;
    failure_set(failure, MPC_ERROR_ARGUMENT, "state '%s': found %zu bytes, expected %" PRIu64 " for", name,
                size, plan_tensor_size(tensor));
    plan_append_shape(failure, mpc_dtype_name((mpc_dtype)tensor->dtype), tensor->dims, tensor->rank);
    return NULL;
}

mpc_status mpc_read_state(mpc_context *context, const char *name, void *data, size_t size)
{
    if (!context || !name || (!data && size))
        return api_null_argument(__func__);
    struct failure failure;
    const struct plan_state *state = find_state(context, name, size, &failure);
    bool ok = state && plan_state_read(memory_of(context), state, data, &failure);
    return ok ? MPC_OK : api_report(&failure);
}

mpc_status mpc_write_state(mpc_context *context, const char *name, const void *data, size_t size)
{
    if (!context || !name || (!data && size))
        return api_null_argument(__func__);
    struct failure failure;
    const struct plan_state *state = find_state(context, name, size, &failure);
    bool ok = state && plan_state_write(memory_of(context), state, data, &failure);
    return ok ? MPC_OK : api_report(&failure);
}

mpc_status mpc_reset_state(mpc_context *context, const char *name)
{
    if (!context)
        return api_null_argument(__func__);
    struct failure failure;
    const struct plan *plan = api_context_plan(context);
    const struct plan_state *only = name ? find_named_state(context, name, &failure) : NULL;
    bool ok = only || !name;
    for (uint32_t i = 0; ok && i < plan->n_states; i++)
        ok = (only && only != &plan->states[i]) ||
             plan_state_reset(memory_of(context), plan, &plan->states[i], &failure);
    return ok ? MPC_OK : api_report(&failure);
}
