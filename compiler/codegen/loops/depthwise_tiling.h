/* How a depthwise convolution, or one of its gradients, is divided among threads.
 *
 * A thread takes a vector of channels, and multiplies a tile of pixels by a tile of filter taps in registers.
 * The pixels are the result's, or for a filter gradient those of dy. */
#ifndef COMPILER_CODEGEN_LOOPS_DEPTHWISE_TILING_H
#define COMPILER_CODEGEN_LOOPS_DEPTHWISE_TILING_H

#include "compiler/codegen/loops/kernel.h"

enum { MOST_TILE_PIXELS = 32, MOST_TILE_TAPS = 32 };

/* Pixels or taps along one axis. */
struct tile_axis {
    int64_t extent, tiles;
    int size;        /* of a tile */
    int64_t spacing; /* between a tile's pixels, such that they meet the same source pixels */
};

struct depthwise_tiling {
    int vector_width;
    int64_t batch, vectors; /* of channels */
    bool channels_last;
    struct tile_axis pixels[2], taps[2];
    int lanes; /* neighbouring threads, which take neighbouring vectors */
    int threads;
    int64_t blocks;

    /* For a kernel that sums over pixels: a filter gradient, or a pool of the result. */
    bool sums, sums_batch;
    int columns;        /* a block's threads that have sums of their own; the others share those */
    int tap_columns;    /* tap tiles among the columns */
    int splits;         /* blocks that share each sum */
    int64_t iterations; /* pixel tiles for each thread */
};

struct depthwise_tiling choose_depthwise_tiling(const struct group *group,
                                                const struct kernel_context *context);

#endif
