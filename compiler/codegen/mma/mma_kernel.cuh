/* A GEMM or convolution on mma.sync, for steps whose time is mostly latency:
 *
 *     y [ROWS, COLUMNS] = activation(x [ROWS, K] wᵀ [K, COLUMNS] + bias + residual)
 *
 * A row of x may be a convolution's window. Operands go from global memory straight into the registers that
 * mma.sync reads (mma_loads.cuh). The order within K does not matter, so in each K step a lane loads 16
 * adjacent bytes of a row of x and of w, and feeds two instructions with them. A group is the 8 rows that one
 * such load covers. The weights take the instruction's 16-row side, so a tile may have as few as 8 rows, and
 * a lane ends with adjacent columns.
 *
 * Warp roles
 *     All warps load, multiply and store. WARPS_M x WARPS_N of them cover a tile, each with
 *     X_GROUPS x W_GROUPS groups. Split-K runs over WARPS_K such sets of warps, and then over the CLUSTER
 *     blocks of a cluster, whose first block writes the result (mma_epilogue.cuh).
 *
 * Shared memory, of which each part may be absent
 *     0             with KEEPS_WEIGHTS, the block's weights as fragments
 *     PROLOGUE_AT   the prologue's scales, then its shifts
 *     PARTIAL_AT    the warps' partial sums
 *     INBOX_AT      the partial sums of the cluster's other blocks, then the mbarrier that counts them
 *
 * Given by mma.c. Strides count elements.
 *     BF16, F32_OPERANDS, F32_RESULT    the types; FP32 operands are multiplied as TF32
 *     E4M3, INT8, X_UNSIGNED       factors of 8 bits, which all else counts in pairs (pairs.h). With INT8,
 *                                  accumulators and results are floats that hold the bits of ints.
 *     HAS_RESCALE                  an operand multiplies the accumulators
 *     BATCH, ROWS, COLUMNS, K
 *     X_BATCH, X_ROW, X_K, W_BATCH, W_ROW, W_K, Y_BATCH, Y_ROW    strides
 *     X_K_MAJOR, W_K_MAJOR         a lane's 16 bytes along K are one access
 *     X_ROW_VECTORS, W_ROW_VECTORS otherwise, whether its adjacent rows are one access
 *     Y_VECTORS                    a piece of the result is one access
 *     WINDOWED, PADDED, CHANNELS   x is an image, windows meet its padding, and the part of K for each tap
 *     IN_H, IN_W, OUT_H, OUT_W, WINDOW_H, WINDOW_W, STRIDE_H, STRIDE_W, DILATION_H, DILATION_W, PAD_H, PAD_W,
 *     X_IMAGE, X_LINE              only if WINDOWED
 *     HAS_BIAS, HAS_RESIDUAL, HAS_RELU, HAS_GELU    the epilogue
 *     HAS_GENERATED_EPILOGUE       and what follows it
 *     HAS_PROLOGUE                 x is read as relu(scale x + shift)
 *     CONSTANT_WEIGHTS             no kernel writes them, so their loads can overlap the previous one
 *     K_STEPS, RING                a warp's K steps, and how many of them it has in flight
 *     PIECE_COLUMNS                the adjacent results that a thread finishes at a time
 *     ROW_BLOCKS                   a block takes every ROW_BLOCKS-th tile of rows
 *     STOPS_EARLY                  tiles without live rows are left out (template.h); BATCH is then 1
 *     RESIDENT_BLOCKS              on a multiprocessor */
#include "compiler/codegen/device/cluster.cuh"
#include "compiler/codegen/device/gemm_types.cuh"
#include "compiler/codegen/device/global_memory.cuh"
#include "compiler/codegen/device/mma.cuh"
#include "compiler/codegen/device/shared_memory.cuh"
#include "compiler/codegen/device/warp.cuh"

enum {
    THREADS = 32 * WARPS_M * WARPS_N * WARPS_K,
    TILE_ROWS = 8 * X_GROUPS * WARPS_M,
    TILE_COLUMNS = 8 * W_GROUPS * WARPS_N,
    TILE_SIZE = TILE_ROWS * TILE_COLUMNS,
    ROW_TILES = (ROWS + TILE_ROWS - 1) / TILE_ROWS,
    COLUMN_TILES = (COLUMNS + TILE_COLUMNS - 1) / TILE_COLUMNS,
    LANE_K = F32_OPERANDS ? 4 : 8, /* the elements of K that a lane takes in a K step */
    STEP_K = 4 * LANE_K,           /* that a warp takes in one */
    SLICE_K = STEP_K * K_STEPS,    /* that it takes in all */
    SPLITS_K = WARPS_K * CLUSTER > 1,
    PERSISTENT = ROW_BLOCKS < ROW_TILES,
    /* In a small tile each instruction would wait for the one before it, so two sets of accumulators
       alternate. */
    TWO_CHAINS = X_GROUPS * W_GROUPS <= 4
};

/* Those that the step lacks are null. */
typedef struct {
    const element *x, *w;
    const result *bias, *residual;
    const float *scale, *shift, *rescale;
    result *y;
} operands;

/* Where a thread works. */
typedef struct {
    unsigned thread;
    int lane, group_row, quad; /* lane = 4 group_row + quad */
    int warp_m, warp_n, warp_k;
    int rank, slice;  /* its block's in the cluster, and its warp's of K */
    int first_column; /* of the block */
} place;

typedef float warp_tile[X_GROUPS][W_GROUPS / 2][4]; /* a lane's accumulators */

DEVICE int at_most(int value, int limit)
{
    return value < limit ? value : limit;
}

/* 4 or 8 bytes, or a multiple of 16. */
DEVICE void move(int bytes, void *to, const void *from)
{
    if (bytes == 4)
        MOVE(4, to, from);
    else if (bytes == 8)
        MOVE(8, to, from);
    FOR_UNROLLED (i, bytes / 16)
        MOVE(16, (char *)to + 16 * i, (const char *)from + 16 * i);
}

/* Within a tile, for the row `index` of a group. */
DEVICE int tile_row(place at, int group, int index)
{
    return 8 * X_GROUPS * at.warp_m + (X_K_MAJOR ? 8 * group + index : index * X_GROUPS + group);
}

#include "compiler/codegen/mma/mma_loads.cuh"

#include "compiler/codegen/mma/mma_epilogue.cuh"

/* Loads what does not depend on x. With constant weights, that overlaps the previous kernel. */
DEVICE void load_parameters(w_step w_ring[RING], unsigned *biases, int bias_offset, const operands *given,
                            place at)
{
    const int uses_shared_memory = KEEPS_WEIGHTS || HAS_PROLOGUE;
    if (uses_shared_memory && !CONSTANT_WEIGHTS)
        wait_for_producers();
    if (HAS_BIAS && CONSTANT_WEIGHTS)
        load_piece(biases, given->bias, bias_offset, at);
    if (CONSTANT_WEIGHTS && !KEEPS_WEIGHTS)
        FOR_UNROLLED (i, RING)
            load_w(w_ring[i], given->w, at, i);
    if (HAS_PROLOGUE)
        fill_prologue_table(given->scale, given->shift);
    if (KEEPS_WEIGHTS)
        keep_weights(given->w, at);
    if (uses_shared_memory)
        barrier();
}

/* The two instructions of a K step, for each pair of groups of w and each group of x. */
DEVICE void multiply_step(warp_tile accumulators, warp_tile second_chain, x_step x, w_step w, place at,
                          int step)
{
    FOR_UNROLLED (word, 4 * X_GROUPS)
        x[word / 4][word % 4] = rounded(x[word / 4][word % 4]);
    FOR_UNROLLED (index, W_GROUPS) {
        int pair = index % (W_GROUPS / 2), half = index / (W_GROUPS / 2);
        ALIGNED unsigned weights[4];
        if (KEEPS_WEIGHTS)
            MOVE(16, weights, kept_weights(at, step, 2 * pair + half));
        else
            interleave(weights, w, pair, half);
        FOR_UNROLLED (g, X_GROUPS) {
            float *d = TWO_CHAINS && half ? second_chain[g][pair] : accumulators[g][pair];
            if (F32_OPERANDS)
                mma_tf32(d, weights, x[g] + 2 * half);
            else if (E4M3)
                mma_e4m3(d, weights, x[g] + 2 * half);
            else if (INT8)
                mma_int8(d, weights, x[g] + 2 * half, 0, X_UNSIGNED);
            else
                mma_16_bits(d, weights, x[g] + 2 * half);
        }
    }
}

/* The rings hold the first RING steps. A slot is loaded again as soon as it has been used. */
DEVICE void run_main_loop(warp_tile accumulators, warp_tile second_chain, x_step x_ring[RING],
                          w_step w_ring[RING], const operands *given, const x_rows *rows, place at)
{
#pragma unroll 1
    for (int first = 0; first < K_STEPS; first += RING)
        FOR_UNROLLED (i, RING) {
            int step = first + i;
            if (K_STEPS % RING && i >= K_STEPS % RING && step >= K_STEPS)
                break;
            if (HAS_PROLOGUE)
                apply_prologue(x_ring[i], rows, locate_k(at, step));
            multiply_step(accumulators, second_chain, x_ring[i], w_ring[i], at, step);
            if (RING < K_STEPS && step + RING < K_STEPS) {
                load_x(x_ring[i], given->x, rows, at, step + RING);
                if (!KEEPS_WEIGHTS)
                    load_w(w_ring[i], given->w, at, step + RING);
            }
        }
}

DEVICE void join_and_rescale(warp_tile accumulators, warp_tile second_chain, float rescale)
{
    FOR_UNROLLED (i, 2 * X_GROUPS * W_GROUPS) {
        const int g = i / 4 % X_GROUPS, pair = i / 4 / X_GROUPS;
        float *sum = &accumulators[g][pair][i % 4];
        if (TWO_CHAINS)
            *sum = ADD_SUMS(*sum, second_chain[g][pair][i % 4]);
        if (HAS_RESCALE)
            *sum *= rescale;
    }
}

KERNEL(THREADS, RESIDENT_BLOCKS) heavy(OPERAND_PARAMETERS EPILOGUE_PARAMETERS, void *workspace)
{
    operands given = {OPERAND_VALUES};
    admit_consumers();
    const int row_tiles = (LIVE_PART(ROWS) + TILE_ROWS - 1) / TILE_ROWS;
    if (STOPS_EARLY && (int)((unsigned)BLOCK / CLUSTER / COLUMN_TILES) >= row_tiles)
        return; /* with the rest of its cluster */
    if (CLUSTER > 1) {
        if (THREAD == 0 && BLOCK % CLUSTER == 0)
            expect_bytes(inbox_signal(), INBOX_BYTES);
        cluster_arrive();
    }

    const unsigned thread = THREAD % (unsigned)THREADS, warp = thread / 32;
    const unsigned tile_index = (unsigned)BLOCK / CLUSTER;
    place at = {thread, (int)(thread % 32), (int)(thread % 32 / 4), (int)(thread % 4)};
    at.warp_n = warp % WARPS_N;
    at.warp_m = warp / WARPS_N % WARPS_M;
    at.warp_k = warp / (WARPS_N * WARPS_M);
    at.rank = (unsigned)BLOCK % CLUSTER;
    at.slice = at.rank * WARPS_K + at.warp_k;
    at.first_column = tile_index % COLUMN_TILES * TILE_COLUMNS;
    int tile = tile_index / COLUMN_TILES % ROW_BLOCKS;
    const int matrix = BATCH > 1 ? tile_index / (COLUMN_TILES * ROW_BLOCKS) : 0;
    given.x += matrix * X_BATCH, given.w += matrix * W_BATCH, given.y += matrix * Y_BATCH;
    x_rows rows = locate_rows(at, tile);

    x_step x_ring[RING];
    w_step w_ring[RING];
    ALIGNED unsigned biases[PIECE_WORDS], residuals[PIECES][PIECE_WORDS];
#if HAS_GENERATED_EPILOGUE
    generated_epilogue further = {{EPILOGUE_VALUES}, matrix * ROWS};
#else
    generated_epilogue further = 0;
#endif
    const int bias_offset = bias_offset_of(at);
    load_parameters(w_ring, biases, bias_offset, &given, at);
    if (CLUSTER > 1)
        cluster_wait(); /* the first block is ready for the partial sums */

        /* The compiler puts off work until its result is needed, except across a loop. With this one,
         * addresses are ready before the previous kernel ends, and every load is under way before the first
         * is used. */
#pragma unroll 1
    do {
        wait_for_producers();
        FOR_UNROLLED (i, RING) {
            load_x(x_ring[i], given.x, &rows, at, i);
            if (!CONSTANT_WEIGHTS && !KEEPS_WEIGHTS)
                load_w(w_ring[i], given.w, at, i);
        }
        if (HAS_BIAS && !CONSTANT_WEIGHTS)
            load_piece(biases, given.bias, bias_offset, at);
        if (HAS_RESIDUAL)
            load_residuals(residuals, given.residual + matrix * Y_BATCH, at, tile);
        load_generated(&further, at, tile);
    } while (never());
    const float factor = HAS_RESCALE ? *given.rescale : 1;

    /* A persistent block holds all of its weights. It starts the next tile's loads before the epilogue. */
#pragma unroll 1
    do {
        warp_tile accumulators = {0}, second_chain = {0};
        run_main_loop(accumulators, second_chain, x_ring, w_ring, &given, &rows, at);
        if (PERSISTENT && tile + ROW_BLOCKS < row_tiles) {
            rows = locate_rows(at, tile + ROW_BLOCKS);
            FOR_UNROLLED (i, RING)
                load_x(x_ring[i], given.x, &rows, at, i);
        }
        join_and_rescale(accumulators, second_chain, factor);
        run_epilogue(given.y, accumulators, biases, residuals, &further, at, tile);
        if (HAS_RESIDUAL && PERSISTENT && tile + ROW_BLOCKS < row_tiles)
            load_residuals(residuals, given.residual + matrix * Y_BATCH, at, tile + ROW_BLOCKS);
        if (PERSISTENT && tile + ROW_BLOCKS < row_tiles)
            load_generated(&further, at, tile + ROW_BLOCKS);
    } while (PERSISTENT && (tile += ROW_BLOCKS) < row_tiles);
}
