/* A program with a bucket: which sizes some input shapes stand for, and what follows from those. */
#ifndef RUNTIME_PLAN_SIZES_H
#define RUNTIME_PLAN_SIZES_H

#include "runtime/plan/shapes.h"

/* The inputs that a caller gives, which are all but SIZES_INPUT. */
static inline uint32_t plan_count_inputs(const struct plan_program *program)
{
    return program->n_inputs - (program->n_inputs && program->inputs[program->n_inputs - 1].holds_sizes);
}

/* Fills a size for each range. One that no given shape shows is the largest. False if the shapes do not fit.
 */
bool plan_find_sizes(const struct plan_program *program, const struct plan_shape *shapes, int64_t *sizes);
/* The tensor at the sizes for which bucket_evaluate gave these words. It starts where the whole one does. */
struct plan_tensor plan_live_tensor(const struct plan_tensor *tensor, const int32_t *words);
/* Appends the shapes that the programs take, as " x[1..64, 1..512]". */
void plan_append_ranges(struct failure *failure, const struct plan *plan);
bool plan_check_bucket(const struct plan_program *program, struct failure *failure);

#endif
