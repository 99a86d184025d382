/* A large GEMM or convolution, or a convolution's gradient, as an implicit GEMM on cp.async and mma.sync:
 *
 *     y [ROWS, COLUMNS] = activation(a [ROWS, K] bᵀ [K, COLUMNS] + bias + residual)
 *
 * Tiles of a and b pass through a ring of STAGES stages in shared memory, so the copies of the next
 * STAGES - 1 are in flight while one is multiplied. multistage_axes.cuh says what the three axes stand for.
 *
 * Warp roles
 *     All warps copy, multiply and store. WARPS_M x WARPS_N of them cover a tile. With split-K, each of
 * SPLITS blocks leaves its sums in the workspace, and the second kernel adds them in order.
 *
 * Shared memory
 *     The stages, each a tile of a and then one of b (multistage_copies.cuh). The epilogue reuses them.
 *
 * Given by multistage.c. Strides count elements.
 *     BF16, F32_OPERANDS, STRICT, F32_RESULT    the types; STRICT is FP32 without tensor cores
 *     E4M3, INT8, X_UNSIGNED, HAS_RESCALE       factors of 8 bits, which all else counts in pairs (pairs.h)
 *     BATCH, ROWS, COLUMNS, K                   K is the longest of a data gradient's phases
 *     GROUPED                      the batch is a convolution's groups, which lie side by side in y
 *     A_BATCH, A_ROW, A_K, B_BATCH, B_ROW, B_K, Y_BATCH, Y_ROW    strides
 *     A_K_MAJOR, B_K_MAJOR         adjacent elements run along K, and otherwise along the rows
 *     SWAPPED                      b is the step's first operand
 *     HAS_BIAS, HAS_RESIDUAL, HAS_RELU, HAS_GELU, HAS_GENERATED_EPILOGUE
 *     TILE_ROWS, TILE_COLUMNS, K_BYTES, SPLIT_TILES    a stage has K_BYTES of K, and a split that many stages
 *     STOPS_EARLY                  tiles without live rows are left out (template.h)
 *     VECTOR, FINISH_THREADS, RESIDENT_BLOCKS */
#include "compiler/codegen/device/async_copy.cuh"
#include "compiler/codegen/device/gemm_types.cuh"
#include "compiler/codegen/device/global_memory.cuh"
#include "compiler/codegen/device/mma.cuh"

enum {
    THREADS = 32 * WARPS_M * WARPS_N,
    ELEMENT_BYTES = F32_OPERANDS ? 4 : 2,
    TILE_K = K_BYTES / ELEMENT_BYTES,
    WARP_ROWS = TILE_ROWS / WARPS_M,
    WARP_COLUMNS = TILE_COLUMNS / WARPS_N,
    ROW_TILES = (ROWS + TILE_ROWS - 1) / TILE_ROWS,
    COLUMN_TILES = (COLUMNS + TILE_COLUMNS - 1) / TILE_COLUMNS,
    STAGE_BYTES = (TILE_ROWS + TILE_COLUMNS) * K_BYTES,
    BAND_TILES = ROW_TILES < 8 ? ROW_TILES : 8
};

enum { A, B };

/* Those that the step lacks are null. */
typedef struct {
    const element *first, *second;
    const result *bias, *residual;
    const float *rescale;
    result *y;
} operands;

/* Where a thread works. */
typedef struct {
    unsigned thread, lane, warp_m, warp_n;
    unsigned first_row, first_column, matrix, phase, split; /* of its block */
} place;

/* A lane's accumulators, for each 16 rows and 8 columns as device/mma.cuh places them. */
typedef float warp_tile[WARP_ROWS / 16][WARP_COLUMNS / 8][4];

#include "compiler/codegen/multistage/multistage_axes.cuh"

#include "compiler/codegen/multistage/multistage_copies.cuh"

#include "compiler/codegen/multistage/multistage_products.cuh"

#include "compiler/codegen/multistage/multistage_epilogue.cuh"

/* Blocks go down a band of row tiles before they move to the next column, so that those which run together
 * share their operands in L2. A tile's phases read the same rows of a, so they are neighbours. */
DEVICE place find_place(void)
{
    const unsigned thread = THREAD % (unsigned)THREADS, block = (unsigned)BLOCK / PHASES;
    const unsigned tile = block % (ROW_TILES * COLUMN_TILES), rest = block / (ROW_TILES * COLUMN_TILES);
    const unsigned band = tile / (BAND_TILES * COLUMN_TILES), in_band = tile % (BAND_TILES * COLUMN_TILES);
    const unsigned height =
        ROW_TILES % BAND_TILES && band == ROW_TILES / BAND_TILES ? ROW_TILES % BAND_TILES : BAND_TILES;
    place at = {thread, thread % 32, thread / 32 / WARPS_N, thread / 32 % WARPS_N};
    at.first_row = (band * BAND_TILES + in_band % height) * TILE_ROWS;
    at.first_column = in_band / height * TILE_COLUMNS;
    at.matrix = rest % BATCH;
    at.split = SPLITS > 1 ? rest / BATCH : 0;
    at.phase = (unsigned)BLOCK % PHASES;
    return at;
}

/* A stage's last fragments are in registers by the barrier, so the copies that follow it may overwrite that
 * stage. Fragments are loaded one K step before they are multiplied, also from one stage to the next. */
DEVICE void run_main_loop(warp_tile accumulators, const tile_sources *sources, const phase *of, place at)
{
    const int first = at.split * SPLIT_TILES, all = (of->k + TILE_K - 1) / TILE_K;
    const int end = SPLITS > 1 && first + SPLIT_TILES < all ? first + SPLIT_TILES : all;
    FOR_UNROLLED (i, STAGES - 1) {
        if (first + i < end)
            copy_stage(i * STAGE_BYTES, sources, (first + i) * TILE_K, of, at);
        async_copy_commit();
    }
    ASYNC_COPY_WAIT_FOR_GROUPS(STAGES - 2);
    barrier();
    int reading = 0, writing = (STAGES - 1) * STAGE_BYTES;
    fragments held[2];
    load_fragments(&held[0], reading, 0, at);
#pragma unroll 1
    for (int tile = first; tile < end; tile++)
        FOR_UNROLLED (step, K_STEPS) {
            if (step == K_STEPS - 1) {
                ASYNC_COPY_WAIT_FOR_GROUPS(STAGES - 2);
                barrier();
                writing = reading;
                reading = reading == (STAGES - 1) * STAGE_BYTES ? 0 : reading + STAGE_BYTES;
            }
            load_fragments(&held[(step + 1) % 2], reading, (step + 1) % K_STEPS, at);
            if (step == 0) {
                if (tile + STAGES - 1 < end)
                    copy_stage(writing, sources, (tile + STAGES - 1) * TILE_K, of, at);
                async_copy_commit();
            }
            multiply(accumulators, &held[step % 2]);
        }
}

KERNEL(THREADS, RESIDENT_BLOCKS) heavy(OPERAND_PARAMETERS EPILOGUE_PARAMETERS, float *workspace)
{
    const destination to = {{OPERAND_VALUES}, EPILOGUE_OPERANDS};
    admit_consumers();
    const place at = find_place();
    if (STOPS_EARLY && at.first_row >= (unsigned)LIVE_PART(ROWS))
        return;
    const phase of = phase_of(at.phase);
    tile_sources sources;
    locate_sources(&sources, &to.given, &of, at);
    warp_tile accumulators = {0};
    wait_for_producers();
    run_main_loop(accumulators, &sources, &of, at);
    run_epilogue(&to, workspace, accumulators, &of, at);
}

#if SPLITS > 1
/* A thread adds the splits' sums for one vector of the result. */
KERNEL(FINISH_THREADS) finish(OPERAND_PARAMETERS EPILOGUE_PARAMETERS, const float *workspace)
{
    const destination to = {{OPERAND_VALUES}, EPILOGUE_OPERANDS};
    const unsigned index = (unsigned)BLOCK * FINISH_THREADS + THREAD, line = index / ROW_VECTORS;
    const unsigned matrix = line / ROWS, column = index % ROW_VECTORS * VECTOR;
    await_producers();
    if (matrix >= BATCH || line % ROWS >= (unsigned)LIVE_PART(ROWS))
        return;
    column_operands for_column;
    row_operands for_row;
    load_for_column(&for_column, &to, matrix, column);
    load_for_row(&for_row, &to, matrix, line % ROWS, column);
    float totals[VECTOR] = {0};
#pragma unroll 4
    for (unsigned split = 0; split < SPLITS; split++) {
        ALIGNED float sums[VECTOR];
        move_vector(4, sums, workspace + partial_offset(split, matrix, line % ROWS, column));
        FOR_UNROLLED (i, VECTOR)
            totals[i] = ADD_SUMS(totals[i], sums[i]);
    }
    finish_vector(&to, totals, &for_column, &for_row, matrix, line % ROWS, column);
}
#endif
