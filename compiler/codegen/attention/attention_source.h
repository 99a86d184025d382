/* What all families for attention ask of a step, and the definitions that all their kernels are given. */
#ifndef COMPILER_CODEGEN_ATTENTION_ATTENTION_SOURCE_H
#define COMPILER_CODEGEN_ATTENTION_ATTENTION_SOURCE_H

#include "compiler/codegen/template.h"
#include "runtime/generated/launch.h"
#include "runtime/include/mpc.h"
#include "runtime/plan/plan.h"

/* A tile in shared memory is a row of panels. */
enum { ATTENTION_PANEL_COLUMNS = 64, ATTENTION_WIDEST_HEAD = 256 };

/* Nothing is known of the stride of an axis with one element. */
static inline int64_t stride_of(const struct contraction_tensor *tensor, int axis)
{
    return tensor->dims[axis] > 1 ? tensor->strides[axis] : 0;
}

static inline bool rows_start_at_multiples(const struct contraction_tensor *tensor, int64_t elements)
{
    return (stride_of(tensor, 0) | stride_of(tensor, 1) | stride_of(tensor, 2) | tensor->dims[3]) %
                   elements ==
               0 &&
           tensor->strides[3] == 1;
}

static inline int64_t panels_of(const struct contraction_tensor *tensor)
{
    return divide_up(tensor->dims[3], ATTENTION_PANEL_COLUMNS);
}

/* Whether the step has aligned rows, heads of at most that size, and sizes that kernels can count.
 */
bool attention_suits_kernels(const struct plan_step *step, int64_t widest_head);
/* The 16-bit words of an element. */
static inline int64_t element_words(const struct attention_description *attention)
{
    return attention->math.dtype == MPC_F32 ? 2 : 1;
}

/* Whether offsets within a head fit 32 bits, which kernels need for what they reach without TMA. */
bool attention_has_small_heads(const struct plan_step *step);

/* A box is one panel of so many rows. */
struct tensor_map attention_map(const struct contraction_tensor *tensor, int64_t operand, int64_t rows);

/* What attention_step.cuh and attention_order.cuh list. */
void define_attention_step(struct text *text, const struct plan_step *step);

#endif
