/* Which of a plan's programs serves a set of input shapes. */
#ifndef RUNTIME_PLAN_SHAPES_H
#define RUNTIME_PLAN_SHAPES_H

#include "runtime/failure.h"
#include "runtime/plan/plan.h"

/* What a caller has said about one input. */
struct plan_shape {
    bool given;
    int rank;
    int64_t dims[PLAN_MAX_RANK];
};

struct plan_fit {
    uint32_t program;
    int64_t rows;               /* how many of the program's rows are real; 0 where the shapes are its own */
    int64_t sizes[MOST_RANGES]; /* for each range of its bucket */
};

/* `shapes` has an entry for each input. The programs that have these shapes fit; without any, those that take
 * them with the least padding. Returns how many fit, and stores the first `room` of them. */
uint32_t plan_find_fits(const struct plan *plan, const struct plan_shape *shapes, struct plan_fit *fits,
                        uint32_t room);
/* Says that no program fits, or more than one, and lists the plan's shapes. Returns false. */
bool plan_refuse_shapes(const struct plan *plan, const struct plan_shape *shapes, uint32_t n_fits,
                        struct failure *failure);

/* The part of an input or output that belongs to the real rows. It starts where the tensor does. */
struct plan_tensor plan_cut_rows(const struct plan_program *program, const struct plan_tensor *tensor,
                                 int64_t rows);
/* The program at its own shapes, which for a bucket are the largest. */
struct plan_fit plan_whole_fit(const struct plan *plan, uint32_t program);

/* Appends " name[2, 3]". */
void plan_append_shape(struct failure *failure, const char *name, const int64_t *dims, int rank);

#endif
