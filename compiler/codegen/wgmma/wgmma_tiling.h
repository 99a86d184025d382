/* The ways to cut a problem into tiles and to lay out shared memory, and what each should cost. */
#ifndef COMPILER_CODEGEN_WGMMA_WGMMA_TILING_H
#define COMPILER_CODEGEN_WGMMA_WGMMA_TILING_H

#include "base/memory.h"
#include "compiler/codegen/costs.h"
#include "compiler/codegen/wgmma/wgmma_problem.h"
#include "compiler/target.h"

enum wgmma_multicast { MULTICAST_NOTHING, MULTICAST_WEIGHTS, MULTICAST_INPUT };

/* A consumer computes a tile with `warpgroups` warpgroups, each of which holds `m_blocks` blocks of 64 x
 * mma_n accumulators. Two consumers play ping-pong: one multiplies during the other's epilogue. */
struct wgmma_consumers {
    bool channels_on_m; /* else pixels take wgmma's M axis, and channels its N axis */
    int64_t m_blocks, warpgroups, count;
};

struct wgmma_tiling {
    struct wgmma_consumers consumers;
    int64_t mma_n;
    enum wgmma_input input;
    enum wgmma_multicast multicast; /* between the two blocks of a cluster */
    struct wgmma_patch {
        int64_t size[2];     /* of the result */
        int64_t rows, pitch; /* of the input that is loaded */
    } patch;

    /* All that follows is derived. A K step is 64 of K, and a load of input serves one or more. */
    int64_t tile_channels, tile_pixels, warpgroup_pixels, subtile_channels, subtiles;
    int64_t channel_tiles, tiles, grid, cluster;
    int64_t input_row_bytes, input_box_bytes, input_bytes, input_loads, k_steps_per_load;
    int64_t weight_stages, input_stages, subtile_stages, shared_bytes;
    int64_t promoted_steps; /* after so many K steps the accumulators are added to totals; 0 for never */
    bool narrows;           /* the generated epilogue is that of wgmma_narrowing.cuh */
    bool weights_resident;  /* a block loads them once */
    double seconds;
};

struct wgmma_tilings {
    LIST(struct wgmma_tiling) list;
};

/* The best tiling of each kind, by rising estimate. The caller frees list.items. */
struct wgmma_tilings wgmma_tilings_for(const struct wgmma_problem *problem, const struct target *target);
double wgmma_estimate(const struct wgmma_problem *problem, const struct wgmma_tiling *tiling,
                      const struct kernel_costs *costs);

/* Of one thread. */
static inline int64_t wgmma_accumulators(const struct wgmma_tiling *tiling)
{
    return tiling->consumers.m_blocks * tiling->mma_n / 2;
}

#endif
