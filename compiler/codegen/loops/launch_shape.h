/* Ways to launch a loop kernel other than the one that tiling.c estimates to be best. The tuner times them,
 * and tuning files store their names, so a name must keep its meaning. */
#ifndef COMPILER_CODEGEN_LOOPS_LAUNCH_SHAPE_H
#define COMPILER_CODEGEN_LOOPS_LAUNCH_SHAPE_H

#include <stddef.h>

enum schedule_kind { SCHEDULE_POINTWISE, SCHEDULE_ROWS, SCHEDULE_COLUMNS, SCHEDULE_DEPTHWISE };

/* A zero leaves the estimate alone, and so does a shape for another kind of schedule. */
struct launch_shape {
    const char *name;
    enum schedule_kind kind;
    int unroll;        /* the most vectors that a thread loads before it stores any */
    int thread_halves; /* how often the threads of a block, or of a row, are halved; negative doubles them */
    int width;         /* vectors across a block's columns */
    int blocks;        /* for each SM, over which the columns' rows are split */
    int channels, pixels; /* a depthwise tile's vector of channels, and the most pixels that it has */
};

/* Those of one kind come in the order of their promise. NULL past the last. */
const struct launch_shape *launch_shape_at(size_t index);
/* NULL for any other name. */
const struct launch_shape *launch_shape_named(const char *name);

#endif
