/* Sizes and names of a plan's parts. */
#ifndef RUNTIME_PLAN_QUERY_H
#define RUNTIME_PLAN_QUERY_H

#include "runtime/include/mpc.h"
#include "runtime/plan/plan.h"

/* False for an unknown element type, a rank or dimension out of range, or a size that overflows. */
bool plan_tensor_is_valid(const struct plan_tensor *tensor);
/* In bytes, for a valid tensor. */
uint64_t plan_tensor_size(const struct plan_tensor *tensor);
/* The sizes of the program's inputs, added up. */
uint64_t plan_input_bytes(const struct plan_program *program);

/* The elements from a strided array's first to its last; 0 for a dimension or stride out of range. */
uint64_t plan_extent(int rank, const int64_t *dims, const int64_t *strides);

static inline uint64_t plan_state_bytes(const struct plan *plan)
{
    return plan->state_bytes > plan->state.size ? plan->state_bytes : plan->state.size;
}

/* Covers them all, wherever they are. */
static inline bool plan_visit_constants(const struct plan *plan, plan_visitor *visit, void *context)
{
    return plan->constant_source ? plan->constant_source->visit(plan->constant_source, visit, context)
                                 : !plan->constants.size || visit(context, 0, plan->constants);
}
void plan_copy_constants(const struct plan *plan, void *to);

/* What the largest of its programs needs. */
uint64_t plan_arena_bytes(const struct plan *plan);
uint64_t plan_space_bytes(const struct plan *plan, const struct plan_program *program, enum plan_space space);

static inline uint64_t plan_aligned(uint64_t size)
{
    return (size + PLAN_ALIGNMENT - 1) / PLAN_ALIGNMENT * PLAN_ALIGNMENT;
}

static inline bool plan_range_fits(uint64_t offset, uint64_t size, uint64_t limit)
{
    return offset <= limit && size <= limit - offset;
}

/* For messages: never NULL. */
const char *plan_step_label(const struct plan_step *step);
const char *plan_space_name(enum plan_space space);

#endif
