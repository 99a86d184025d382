/* Reads and writes a plan's named states as dense row-major tensors, whatever their layout in memory. */
#ifndef RUNTIME_PLAN_STATE_H
#define RUNTIME_PLAN_STATE_H

#include "runtime/failure.h"
#include "runtime/plan/plan.h"

#include <string.h>

/* The bytes of SPACE_STATE on some device. */
struct state_memory {
    void *device;
    bool (*read)(void *device, uint64_t offset, void *bytes, uint64_t size, struct failure *failure);
    bool (*write)(void *device, uint64_t offset, const void *bytes, uint64_t size, struct failure *failure);
};

/* NULL when there is none of that name. */
const struct plan_state *plan_state_find(const struct plan *plan, const char *name);

/* Place 0 is the state's own, and 1 to n_copies are its copies'. */
static inline struct plan_place plan_state_place(const struct plan_state *state, uint32_t index)
{
    if (index > 0)
        return state->copies[index - 1];
    struct plan_place place = {state->tensor.dtype, state->tensor.offset};
    memcpy(place.strides, state->strides, sizeof place.strides);
    return place;
}

/* `data` is host memory, in the state's element type. Bytes between a state's elements are left alone. */
bool plan_state_read(struct state_memory memory, const struct plan_state *state, void *data,
                     struct failure *failure);
bool plan_state_write(struct state_memory memory, const struct plan_state *state, const void *data,
                      struct failure *failure);
/* Gives the state the value that a new context has. */
bool plan_state_reset(struct state_memory memory, const struct plan *plan, const struct plan_state *state,
                      struct failure *failure);

#endif
