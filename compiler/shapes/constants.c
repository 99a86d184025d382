/* A plan does not say where one constant ends, but its operands show it: a piece is a run of aligned blocks
 * that overlapping operands cover. A piece moves as a whole, so operands keep their alignment. */
#include "base/bulk.h"
#include "compiler/shapes/merger.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

struct use {
    struct plan_operand *operand;
    const char *label;
};

static int compare_uses(const void *a, const void *b)
{
    uint64_t first = ((const struct use *)a)->operand->offset,
             second = ((const struct use *)b)->operand->offset;
    return (first > second) - (first < second);
}

static uint64_t block_end(const struct plan_operand *operand)
{
    return (uint64_t)round_up((int64_t)(operand->offset + operand->size), PLAN_ALIGNMENT);
}

static bool append_piece(struct merger *merger, struct plan_bytes piece, struct diag *diag)
{
    size_t start = merger->plan.constants.size;
    size_t end = start + (size_t)round_up((int64_t)piece.size, PLAN_ALIGNMENT);
    if (end > merger->constants_capacity) {
        size_t usual = merger->largest_constants + merger->largest_constants / 8; /* as most are shared */
        size_t capacity = end <= usual ? usual : end + end / 2;
        char *larger = bulk_grow(merger->constants, capacity);
        if (!larger)
            return diag_error(diag, "out of memory: the plan's weights need %zu bytes", end);
        merger->constants = larger;
        merger->constants_capacity = capacity;
    }
    memcpy(merger->constants + start, piece.data, piece.size);
    merger->plan.constants = (struct plan_bytes){merger->constants, end};
    return true;
}

static bool place_piece(struct merger *merger, struct plan_bytes piece, const char *label, uint64_t *offset,
                        struct diag *diag)
{
    uint64_t key[] = {piece.size, XXH3_64bits(piece.data, piece.size)};
    void **slot = map_slot(&merger->pieces, key, sizeof key);
    const uint64_t *known = *slot;
    if (known && !memcmp(merger->constants + *known, piece.data, piece.size)) {
        *offset = *known;
        return true;
    }
    *offset = merger->plan.constants.size;
    *slot = arena_copy(&merger->arena, offset, sizeof *offset);
    if (merger->programs.count && piece.size > merger->largest_unshared) {
        merger->largest_unshared = piece.size;
        merger->unshared_label = label;
    }
    return append_piece(merger, piece, diag);
}

static bool move_uses(struct merger *merger, struct plan_bytes constants, const struct use *uses,
                      size_t count, struct diag *diag)
{
    for (size_t first = 0, next = 0; first < count; first = next) {
        uint64_t begin = uses[first].operand->offset / PLAN_ALIGNMENT * PLAN_ALIGNMENT;
        uint64_t end = block_end(uses[first].operand), offset = 0;
        for (; next < count && uses[next].operand->offset < end; next++)
            end = MAX(end, block_end(uses[next].operand));
        struct plan_bytes piece = {(const char *)constants.data + begin, MIN(end, constants.size) - begin};
        if (!place_piece(merger, piece, uses[first].label, &offset, diag))
            return false;
        for (size_t i = first; i < next; i++)
            uses[i].operand->offset += offset - begin;
    }
    return true;
}

bool merge_constants(struct merger *merger, const struct plan *plan, struct plan_program *program,
                     struct diag *diag)
{
    LIST(struct use) uses = {0};
    for (const struct plan_step *step = program->steps; step < program->steps + program->n_steps; step++)
        for (struct plan_operand *operand = step->operands; operand < step->operands + step->n_operands;
             operand++) {
            if (operand->space == SPACE_CONSTANTS && operand->size)
                LIST_PUSH(uses, (struct use){operand, step->label});
            else if (operand->space == SPACE_CONSTANTS)
                operand->offset = 0;
        }
    if (uses.count)
        qsort(uses.items, uses.count, sizeof *uses.items, compare_uses);
    merger->largest_constants = MAX(merger->largest_constants, plan->constants.size);
    bool moved = move_uses(merger, plan->constants, uses.items, uses.count, diag);
    free(uses.items);
    return moved;
}
