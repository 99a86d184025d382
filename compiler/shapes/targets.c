#include "compiler/shapes/targets.h"

#include "base/bulk.h"
#include "compiler/plan_writer.h"
#include "runtime/plan/reader.h"
#include "runtime/plan/targets.h"

#include <stdlib.h>
#include <string.h>

static bool same_bytes(struct plan_bytes a, struct plan_bytes b)
{
    return a.size == b.size && (!a.size || !memcmp(a.data, b.data, a.size));
}

static bool keep_bytes(struct target_set *set, struct plan_bytes *bytes, struct diag *diag)
{
    if (!bytes->size)
        return true;
    void *copy = bulk_allocate(bytes->size);
    if (!copy)
        return diag_error(diag, "out of memory: the plan's weights need %zu bytes", bytes->size);
    arena_adopt(&set->weights.arena, copy, bulk_free);
    bytes->data = memcpy(copy, bytes->data, bytes->size);
    return true;
}

/* All but its constants and its state, which still belong to the original. */
static struct plan *copy_plan(struct target_set *set, const struct plan *plan, struct diag *diag)
{
    struct text file = {0};
    plan_encode_target(plan, plan, &file);
    struct failure failure;
    struct plan_bytes kept = {arena_copy(&set->weights.arena, file.bytes, file.length), file.length};
    struct plan *copy = plan_decode_target(kept, plan->constants, &plan->state, &failure);
    text_release(&file);
    if (!copy)
        diag_error(diag, "internal error: %s", failure.message);
    return copy;
}

static bool share_state(struct target_set *set, struct plan *plan, struct diag *diag)
{
    for (struct plan **other = set->plans.items; *other != plan; other++)
        if (same_bytes((*other)->state, plan->state)) {
            plan->state = (*other)->state;
            return true;
        }
    return keep_bytes(set, &plan->state, diag);
}

/* `prepare` writes each constant where it lies, even two that are equal now, so those cannot move. */
static bool share_prepared_constants(struct target_set *set, const struct plan *plan, struct diag *diag)
{
    struct plan_bytes *shared = &set->weights.plan.constants;
    if (set->plans.count > 1)
        return same_bytes(*shared, plan->constants) ||
               diag_error(
                   diag,
                   "sm_%u and sm_%u store the weights differently, so one plan cannot take new weights "
                   "for both; compile a plan for each",
                   set->plans.items[0]->architecture, plan->architecture);
    *shared = plan->constants;
    set->weights.largest_constants = shared->size;
    return keep_bytes(set, shared, diag);
}

static bool share_constants(struct target_set *set, struct plan *plan, struct diag *diag)
{
    if (plan->prepare)
        return share_prepared_constants(set, plan, diag);
    for (uint32_t i = 0; i < plan->n_programs; i++)
        if (!merge_constants(&set->weights, plan, &plan->programs[i], diag))
            return false;
    return true;
}

bool target_set_add(struct target_set *set, const struct plan *plan, struct diag *diag)
{
    struct plan *copy = copy_plan(set, plan, diag);
    if (!copy)
        return false;
    LIST_PUSH(set->plans, copy);
    if (!plans_are_interchangeable(set->plans.items[0], copy))
        return diag_error(
            diag,
            "the plans for sm_%u and sm_%u differ in their states or shapes%s, so they cannot be "
            "one; compile a plan for each%s",
            set->plans.items[0]->architecture, copy->architecture,
            copy->training ? ", as when only one trains with loss scaling" : "",
            copy->training ? ", or give --precision" : "");
    return share_state(set, copy, diag) && share_constants(set, copy, diag);
}

static int compare_architectures(const void *a, const void *b)
{
    return (int)(*(struct plan *const *)a)->architecture - (int)(*(struct plan *const *)b)->architecture;
}

const struct plan *target_set_join(struct target_set *set)
{
    struct plan **plans = set->plans.items;
    if (set->plans.count < set->count)
        return NULL;
    qsort((void *)plans, set->count, sizeof(struct plan *), compare_architectures);
    for (size_t i = 0; i < set->count; i++)
        plans[i]->constants = set->weights.plan.constants;
    struct plan *joined = arena_copy(&set->weights.arena, plans[0], sizeof *joined);
    joined->targets = plans + 1;
    joined->n_targets = (uint32_t)set->count - 1;
    return joined;
}

void target_set_release(struct target_set *set)
{
    for (size_t i = 0; i < set->plans.count; i++)
        plan_free(set->plans.items[i]);
    free((void *)set->plans.items);
    map_release(&set->agreed);
    merger_release(&set->weights);
}
