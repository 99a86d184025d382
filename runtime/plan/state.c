#include "runtime/plan/state.h"

#include "runtime/plan/query.h"

#include <stdlib.h>

const struct plan_state *plan_state_find(const struct plan *plan, const char *name)
{
    for (uint32_t i = 0; i < plan->n_states; i++)
        if (strcmp(plan->states[i].tensor.name, name) == 0)
            return &plan->states[i];
    return NULL;
}

/* Drops the low bits, rounding to nearest even as the kernels do. */
static uint32_t round_off(uint32_t bits, uint32_t n_dropped)
{
    return (bits + (1u << (n_dropped - 1)) - 1 + (bits >> n_dropped & 1)) >> n_dropped;
}

static uint16_t narrow(uint32_t bits, int dtype)
{
    uint32_t sign = bits >> 16 & 0x8000, magnitude = bits & 0x7FFFFFFF, exponent = magnitude >> 23;
    if (magnitude > 0x7F800000)
        return 0x7FFF;
    if (dtype == MPC_BF16)
        return (uint16_t)(sign | round_off(magnitude, 16));
    if (exponent > 127 + 15)
        return (uint16_t)(sign | 0x7C00);
    if (exponent >= 127 - 14)
        return (uint16_t)(sign | round_off(magnitude - ((127 - 15) << 23), 13));
    if (exponent < 127 - 25)
        return (uint16_t)sign;
    return (uint16_t)(sign | round_off((magnitude & 0x7FFFFF) | 0x800000, 126 - exponent));
}

/* One place of a state, with its bytes from the first element to the last on the host. */
struct staging {
    const struct plan_tensor *tensor;
    struct plan_place place;
    size_t element, size;
    char *bytes;
};

static struct staging describe(const struct plan_state *state, uint32_t index)
{
    struct staging staging = {&state->tensor, plan_state_place(state, index)};
    staging.element = mpc_dtype_size((mpc_dtype)staging.place.dtype);
    staging.size =
        staging.element * plan_extent(state->tensor.rank, state->tensor.dims, staging.place.strides);
    return staging;
}

static bool is_as_declared(const struct staging *staging)
{
    int64_t stride = 1;
    for (int axis = staging->tensor->rank - 1; axis >= 0; axis--) {
        if (staging->tensor->dims[axis] > 1 && staging->place.strides[axis] != stride)
            return false;
        stride *= staging->tensor->dims[axis];
    }
    return staging->place.dtype == staging->tensor->dtype;
}

static void move_element(const struct staging *staging, char *stored, char *dense, bool to_stored)
{
    if (staging->place.dtype != staging->tensor->dtype) {
        uint32_t bits;
        memcpy(&bits, dense, sizeof bits);
        uint16_t half = narrow(bits, staging->place.dtype);
        memcpy(stored, &half, sizeof half);
    } else if (staging->element == sizeof(float)) { /* a size that the compiler knows needs no call */
        memcpy(to_stored ? stored : dense, to_stored ? dense : stored, sizeof(float));
    } else {
        memcpy(to_stored ? stored : dense, to_stored ? dense : stored, staging->element);
    }
}

static void move_elements(const struct staging *staging, char *dense, bool to_stored)
{
    const struct plan_tensor *tensor = staging->tensor;
    size_t dense_element = mpc_dtype_size((mpc_dtype)tensor->dtype);
    int64_t index[PLAN_MAX_RANK] = {0}, offset = 0;
    for (char *end = dense + plan_tensor_size(tensor); dense < end; dense += dense_element) {
        move_element(staging, staging->bytes + (size_t)offset * staging->element, dense, to_stored);
        for (int axis = tensor->rank - 1; axis >= 0; axis--) {
            if (++index[axis] < tensor->dims[axis]) {
                offset += staging->place.strides[axis];
                break;
            }
            offset -= (tensor->dims[axis] - 1) * staging->place.strides[axis];
            index[axis] = 0;
        }
    }
}

static bool fetch(struct state_memory memory, struct staging *staging, struct failure *failure)
{
    staging->bytes = malloc(staging->size);
    if (!staging->bytes)
        return failure_out_of_memory(failure);
    return memory.read(memory.device, staging->place.offset, staging->bytes, staging->size, failure);
}

bool plan_state_read(struct state_memory memory, const struct plan_state *state, void *data,
                     struct failure *failure)
{
    if (plan_tensor_size(&state->tensor) == 0)
        return true;
    struct staging staging = describe(state, 0);
    if (is_as_declared(&staging))
        return memory.read(memory.device, staging.place.offset, data, staging.size, failure);
    bool ok = fetch(memory, &staging, failure);
    if (ok)
        move_elements(&staging, data, false);
    free(staging.bytes);
    return ok;
}

static bool write_place(struct state_memory memory, struct staging staging, const void *data,
                        struct failure *failure)
{
    if (is_as_declared(&staging))
        return memory.write(memory.device, staging.place.offset, data, staging.size, failure);
    bool ok = fetch(memory, &staging, failure);
    if (ok)
        move_elements(&staging, (char *)data, true);
    ok = ok && memory.write(memory.device, staging.place.offset, staging.bytes, staging.size, failure);
    free(staging.bytes);
    return ok;
}

bool plan_state_write(struct state_memory memory, const struct plan_state *state, const void *data,
                      struct failure *failure)
{
    for (uint32_t i = 0; i <= state->n_copies && plan_tensor_size(&state->tensor); i++)
        if (!write_place(memory, describe(state, i), data, failure))
            return false;
    return true;
}

/* The plan holds the first bytes of the space, and zeros follow them. */
static bool reset_place(struct state_memory memory, struct plan_bytes first, struct staging staging,
                        struct failure *failure)
{
    enum { CHUNK = 1 << 24 };
    uint64_t at = staging.place.offset, end = at + staging.size, held = first.size < end ? first.size : end;
    if (at < held && !memory.write(memory.device, at, (const char *)first.data + at, held - at, failure))
        return false;
    void *zeros = calloc(staging.size < CHUNK ? staging.size : CHUNK, 1);
    bool ok = zeros || failure_out_of_memory(failure);
    for (at = at < held ? held : at; ok && at < end; at += CHUNK)
        ok = memory.write(memory.device, at, zeros, end - at < CHUNK ? end - at : CHUNK, failure);
    free(zeros);
    return ok;
}

bool plan_state_reset(struct state_memory memory, const struct plan *plan, const struct plan_state *state,
                      struct failure *failure)
{
    for (uint32_t i = 0; i <= state->n_copies && plan_tensor_size(&state->tensor); i++)
        if (!reset_place(memory, plan->state, describe(state, i), failure))
            return false;
    return true;
}
