#include "compiler/execute/host/spaces.h"

#include "compiler/execute/host/sanitizer.h"
#include "runtime/plan/query.h"

#include <stdlib.h>
#include <string.h>

/* A space is checked for stray writes when its size times the number of steps is at most this: a fraction of
 * a second a run.
 */
enum { GUARD_BUDGET_BYTES = 1 << 30 };

static unsigned char *allocate_space(size_t size, enum plan_space space, struct arena *arena,
                                     struct diag *diag)
{
    void *bytes;
    if (posix_memalign(&bytes, PLAN_ALIGNMENT, MAX(size, 1))) {
        diag_error(diag, "out of memory: cannot allocate %zu bytes for %s", size, plan_space_name(space));
        return NULL;
    }
    arena_adopt(arena, bytes, free);
    return bytes;
}

bool host_spaces_create(struct host_space spaces[SPACE_COUNT], const struct plan *plan,
                        const struct plan_program *program, bool compare, struct arena *arena,
                        struct diag *diag)
{
    const struct plan_bytes initial[SPACE_COUNT] = {
        [SPACE_CONSTANTS] = plan->constants, [SPACE_STATE] = plan->state};
    for (enum plan_space i = 0; i < SPACE_COUNT; i++) {
        size_t size = plan_space_bytes(plan, program, i);
        struct host_space *space = &spaces[i];
        *space = (struct host_space){allocate_space(size, i, arena, diag), size,
                                     size <= GUARD_BUDGET_BYTES / MAX(program->n_steps, 16)};
        if (!space->bytes)
            return false;
        if (compare && space->guarded && !(space->snapshot = allocate_space(size, i, arena, diag)))
            return false;
        if (i == SPACE_CONSTANTS)
            plan_copy_constants(plan, space->bytes);
        else if (initial[i].size)
            memcpy(space->bytes, initial[i].data, initial[i].size);
        if (i == SPACE_ARENA)
            host_spaces_spoil(spaces, i, 0, size);
        else
            memset(space->bytes + initial[i].size, 0, size - initial[i].size);
    }
    return true;
}

void host_spaces_spoil(const struct host_space spaces[SPACE_COUNT], enum plan_space space, uint64_t offset,
                       uint64_t size)
{
    memset(spaces[space].bytes + offset, 0xFF, size);
}

void host_spaces_guard(const struct host_space spaces[SPACE_COUNT], const struct plan_step *step)
{
    for (const struct host_space *space = spaces; space < spaces + SPACE_COUNT; space++) {
        if (space->snapshot)
            memcpy(space->snapshot, space->bytes, space->size);
        if (space->guarded)
            ASAN_POISON_MEMORY_REGION(space->bytes, space->size);
    }
    for (const struct plan_operand *operand = step->operands; operand < step->operands + step->n_operands;
         operand++)
        ASAN_UNPOISON_MEMORY_REGION(spaces[operand->space].bytes + operand->offset, operand->size);
}

bool host_spaces_inspect(const struct host_space spaces[SPACE_COUNT], const struct plan_step *step,
                         struct diag *diag)
{
    for (const struct host_space *space = spaces; space < spaces + SPACE_COUNT; space++)
        if (space->guarded)
            ASAN_UNPOISON_MEMORY_REGION(space->bytes, space->size);
    for (uint32_t i = 0; i < step->n_operands; i++) {
        const struct plan_operand *operand = &step->operands[i];
        const struct host_space *space = &spaces[operand->space];
        if (operand->written && space->snapshot)
            memcpy(space->snapshot + operand->offset, space->bytes + operand->offset, operand->size);
    }
    for (enum plan_space i = 0; i < SPACE_COUNT; i++) {
        const struct host_space *space = &spaces[i];
        if (!space->snapshot || !memcmp(space->snapshot, space->bytes, space->size))
            continue;
        size_t offset = 0;
        while (space->snapshot[offset] == space->bytes[offset])
            offset++;
        return diag_error(diag, "%s: the step changed byte %zu of %s, outside the operands that it writes",
                          plan_step_label(step), offset, plan_space_name(i));
    }
    return true;
}
