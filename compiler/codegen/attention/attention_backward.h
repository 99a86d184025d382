/* The families for attention's gradients, and the tilings of the one that takes a single launch. */
#ifndef COMPILER_CODEGEN_ATTENTION_ATTENTION_BACKWARD_H
#define COMPILER_CODEGEN_ATTENTION_ATTENTION_BACKWARD_H

#include "compiler/codegen/attention/attention_source.h"
#include "compiler/codegen/family.h"

extern const struct kernel_family attention_backward_family, attention_two_pass_family;

enum {
    BACKWARD_STAGE = 64, /* queries; half as many where shared memory is short */
    BACKWARD_PANEL = 64  /* elements of a tile's row that lie together */
};

/* How a bias or a dropout mask is read. The kernel explains them. */
enum mask_form { MASK_ABSENT, MASK_PER_KEY, MASK_STAGED, MASK_DIRECT };

struct backward_tiling {
    /* What is chosen. */
    bool uses_wgmma;
    int64_t most_keys, step; /* a block's keys, and the queries of one product */
    int64_t key_buffers;     /* with two, the next keys arrive during the work on these */

    /* What follows from it. */
    int64_t stage, width, keys, chunks, warps, resident, blocks;
    enum mask_form bias, keep;
    int64_t key_tile, query_tile, mask_tile;
    int64_t v_at, q_at, d_o_at, o_at, ds_at, bias_at, keep_at, statistics_at, shared_bytes;
    double seconds;
};

/* Works out the rest from what is chosen. False when it does not fit a multiprocessor, or a smaller choice
 * gives the same. */
bool backward_complete(const struct attention_description *attention, const struct target *target,
                       struct backward_tiling *tiling);
double backward_estimate(const struct attention_description *attention, const struct target *target,
                         const struct backward_tiling *tiling, const struct kernel_costs *costs);

#endif
