/* Whether a group can be a contraction's epilogue, and how its iteration space lies on the result. */
#ifndef COMPILER_CODEGEN_LOOPS_EPILOGUE_SHAPE_H
#define COMPILER_CODEGEN_LOOPS_EPILOGUE_SHAPE_H

#include "compiler/codegen/epilogue.h"
#include "passes/fusion/fusion.h"

/* The group's space, in its order in memory, is a matrix with the result's rows, or one for each window. */
struct epilogue_shape {
    const struct fusion *fusion;
    const struct group *group;
    const struct node *result;
    int64_t rows, columns, row_stride; /* the stride is the result's */
};

/* Fills in the shape's sizes, and the epilogue's fan-in, sums and instructions. Returns NULL, or why the
 * group is no epilogue, in words that follow "it". */
const char *shape_epilogue(struct epilogue_shape *shape, struct generated_epilogue *epilogue);

/* A norm sums the result's distances from an origin, and their squares. Where the reduction is one of those,
 * gives the subtraction and returns the power, 1 or 2. Otherwise returns 0. */
int moment_power(const struct epilogue_shape *shape, const struct node *reduction,
                 const struct node **distance);

#endif
