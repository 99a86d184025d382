/* A plan does not say where one constant ends, but its operands show it: a piece is a run of aligned blocks
 * that overlapping operands cover. A piece moves as a whole, so operands keep their alignment. */
#include "base/parallel.h"
#include "compiler/shapes/merger.h"
#include "runtime/plan/query.h"

#include <stdlib.h>
#include <xxhash.h>

enum { HASHED_BYTES = 1 << 20 };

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
    struct spool *spool = &merger->constants;
    size_t end = spool->size + plan_aligned(piece.size);
    size_t usual = merger->largest_constants + merger->largest_constants / 8; /* as most are shared */
    bool appended =
        (end <= spool->capacity || spool_reserve(spool, end <= usual ? usual : end + end / 2, diag)) &&
        spool_append(spool, (struct bytes){piece.data, piece.size}, PLAN_ALIGNMENT, diag);
    merger->plan.constants = (struct plan_bytes){spool->data, spool->size};
    return appended;
}

struct hashing {
    const char *bytes;
    XXH128_hash_t *hashes;
};

static void hash_part(void *context, int64_t begin, int64_t end)
{
    const struct hashing *job = context;
    job->hashes[begin / HASHED_BYTES] = XXH3_128bits(job->bytes + begin, (size_t)(end - begin));
}

/* With 128 bits, equal hashes need no comparison, which would read the earlier piece back from the disk. */
static XXH128_hash_t hash_piece(struct plan_bytes piece)
{
    size_t count = (size_t)divide_up((int64_t)piece.size, HASHED_BYTES);
    struct hashing job = {piece.data, allocate(count, sizeof *job.hashes)};
    parallel_for((int64_t)piece.size, HASHED_BYTES, hash_part, &job);
    XXH128_hash_t hash = XXH3_128bits_withSeed(job.hashes, count * sizeof *job.hashes, piece.size);
    free(job.hashes);
    return hash;
}

static bool place_piece(struct merger *merger, struct plan_bytes piece, const char *label, uint64_t *offset,
                        struct diag *diag)
{
    XXH128_hash_t key = hash_piece(piece);
    void **slot = map_slot(&merger->pieces, &key, sizeof key);
    if (*slot) {
        *offset = *(const uint64_t *)*slot;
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

struct moving {
    struct merger *merger;
    const struct use *next, *end; /* sorted by offset */
    struct diag *diag;
};

static bool move_uses(void *context, uint64_t start, struct plan_bytes part)
{
    struct moving *job = context;
    while (job->next < job->end && job->next->operand->offset < start + part.size) {
        const struct use *first = job->next;
        uint64_t begin = first->operand->offset / PLAN_ALIGNMENT * PLAN_ALIGNMENT;
        uint64_t end = block_end(first->operand), offset = 0;
        for (; job->next < job->end && job->next->operand->offset < end; job->next++)
            end = MAX(end, block_end(job->next->operand));
        struct plan_bytes piece = {(const char *)part.data + (begin - start),
                                   MIN(end, start + part.size) - begin};
        if (!place_piece(job->merger, piece, first->label, &offset, job->diag))
            return false;
        for (; first < job->next; first++)
            first->operand->offset += offset - begin;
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
    bool moved = !uses.count ||
                 plan_visit_constants(plan, move_uses,
                                      &(struct moving){merger, uses.items, uses.items + uses.count, diag});
    free(uses.items);
    return moved;
}
