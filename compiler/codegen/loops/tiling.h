/* How a group's iteration space is divided among blocks, threads and vector elements.
 *
 * The space has two sides: the axes that the group keeps, and those that it reduces. In a sum along the rows
 * of f32[64, 1024], the kept side is the 64 rows, and the reduced side is a row's 256 vectors of 4. */
#ifndef COMPILER_CODEGEN_LOOPS_TILING_H
#define COMPILER_CODEGEN_LOOPS_TILING_H

#include "compiler/codegen/loops/kernel.h"

enum { LARGEST_UNROLL = 8 };

/* A flat position is a mixed-radix number. Each digit adds its value times `weight` to one coordinate. */
struct digit {
    int axis;
    int64_t size, weight;
};

/* The kept or the reduced axes, as one flat run of vectors. */
struct side {
    struct digit digits[MAX_RANK + 1]; /* innermost first; they count elements */
    int n_digits;
    int vector_width; /* 1 on the side that does not hold the innermost axis */
    int64_t vectors;  /* elements / vector_width */
    int threads;      /* of a block, along this side; a power of two */
};

struct tiling {
    struct side kept, reduced;
    bool along_rows; /* the innermost axis is reduced, and neighbouring threads share a reduction */
    bool transposes;
    int64_t tiles;      /* blocks along the kept side */
    int splits;         /* blocks that share each reduction */
    bool clustered;     /* they form a cluster, and all get the result */
    int resident;       /* blocks for each SM, for the launch bounds; 0 leaves that to NVRTC */
    int unroll;         /* vectors that a thread loads before it stores any */
    int64_t spacing;    /* between those of a pointwise kernel */
    int64_t iterations; /* of a thread's unrolled loop along the reduced side */
};

/* `several` says that the group is part of a multi-tensor launch, whose groups all get one block size. */
struct tiling choose_tiling(const struct group *group, bool several, const struct kernel_context *context);

#endif
