/* A plan's states already lie where the state table put them, so only its new ones and their first values are
 * copied. The new ones lie past all that the earlier plans use. */
#include "base/bulk.h"
#include "compiler/shapes/merger.h"
#include "runtime/plan/query.h"

#include <string.h>

static bool merge_first_values(struct merger *merger, struct plan_bytes values, struct diag *diag)
{
    size_t start = merger->plan.state_bytes;
    if (values.size <= start)
        return true;
    char *larger = bulk_grow(merger->first_values, values.size);
    if (!larger)
        return diag_error(diag, "out of memory: the plan's weights need %zu bytes", values.size);
    memcpy(larger + start, (const char *)values.data + start, values.size - start);
    merger->first_values = larger;
    merger->plan.state = (struct plan_bytes){larger, values.size};
    return true;
}

static bool merge_state(struct merger *merger, const struct plan_state *state, struct diag *diag)
{
    const char *name = state->tensor.name;
    void **slot = map_slot(&merger->state_offsets, name, strlen(name));
    if (*slot)
        return *(const uint64_t *)*slot == state->tensor.offset ||
               diag_error(diag, "'%s' changes its element type or its ties from one program to the next",
                          name);
    *slot = arena_copy(&merger->arena, &state->tensor.offset, sizeof state->tensor.offset);
    struct plan_state copy = *state;
    copy.tensor.name = arena_format(&merger->arena, "%s", name);
    copy.copies = arena_copy(&merger->arena, state->copies, state->n_copies * sizeof *state->copies);
    LIST_PUSH(merger->states, copy);
    return true;
}

bool merge_states(struct merger *merger, const struct plan *plan, struct diag *diag)
{
    bool ok = merge_first_values(merger, plan->state, diag);
    for (uint32_t i = 0; ok && i < plan->n_states; i++)
        ok = merge_state(merger, &plan->states[i], diag);
    merger->plan.states = merger->states.items;
    merger->plan.n_states = (uint32_t)merger->states.count;
    merger->plan.state_bytes = MAX(merger->plan.state_bytes, plan_state_bytes(plan));
    return ok;
}
