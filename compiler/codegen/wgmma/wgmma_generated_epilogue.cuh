/* How wgmma_kernel.cuh runs a generated epilogue (codegen/epilogue.h). Once a warpgroup has written a subtile
 * of results, it reads them back along the rows, 8 channels to a thread. So the epilogue's loads and stores
 * are 16 bytes wide and coalesced, whatever their types and whichever axis wgmma gave the channels.
 *
 * Given by wgmma.c
 *     IMAGES        of the result
 *     ROWS_AHEAD    a thread's rows whose loads are in flight */

enum {
    ROW_VECTORS = OUT_CHANNELS / 8 / EPILOGUE_FAN_IN,
    ROW_THREADS = SUBTILE_CHANNELS / 8 / EPILOGUE_FAN_IN,
    PASS_ROWS = 128 / ROW_THREADS,
    WINDOW_PIXELS = EPILOGUE_WINDOW_HEIGHT * EPILOGUE_WINDOW_WIDTH,
    RESULT_WORDS = 4 * EPILOGUE_FAN_IN * WINDOW_PIXELS,
    /* The epilogue's rows are pixels, or a pool's windows. These count them in an image and in a patch. */
    IMAGE_DOWN = OUT_HEIGHT / EPILOGUE_WINDOW_HEIGHT,
    IMAGE_ACROSS = OUT_WIDTH / EPILOGUE_WINDOW_WIDTH,
    PATCH_DOWN = PATCH_HEIGHT / EPILOGUE_WINDOW_HEIGHT,
    PATCH_ACROSS = PATCH_WIDTH / EPILOGUE_WINDOW_WIDTH,
    SUBTILE_ROWS = USES_PATCH ? PATCH_DOWN * PATCH_ACROSS : WARPGROUP_PIXELS,
    PASSES = (SUBTILE_ROWS + PASS_ROWS - 1) / PASS_ROWS,
    RING = PASSES < ROWS_AHEAD ? PASSES : ROWS_AHEAD,
    ALL_PIXELS = IMAGES * OUT_HEIGHT * OUT_WIDTH,
    HELD_SUMS = EPILOGUE_SUMS ? EPILOGUE_SUMS : 1,
    /* TMA stores the subtile while the epilogue reads it, unless a residual would then overwrite it. */
    STORES_EARLY = EPILOGUE_KEEPS_RESULT && !HAS_RESIDUAL
};

/* In the subtile. */
DEVICE unsigned row_in_pass(int pass)
{
    return pass * PASS_ROWS + (unsigned)THREAD % 128 / ROW_THREADS;
}

DEVICE int vector_of(tile at)
{
    return (unsigned)at.channel / (8 * EPILOGUE_FAN_IN) + (unsigned)THREAD % ROW_THREADS;
}

/* The subtile's rows that lie in the result. */
DEVICE int count_rows(tile at)
{
    if (!USES_PATCH)
        return min(ALL_PIXELS - at.pixel, WARPGROUP_PIXELS);
    return at.image < IMAGES ? min(IMAGE_DOWN - at.y, PATCH_DOWN) * min(IMAGE_ACROSS - at.x, PATCH_ACROSS)
                             : 0;
}

/* In the epilogue's space, or -1 where the thread has nothing to do. A patch as wide as the image is a run of
 * rows. */
DEVICE int result_row(tile at, int pass)
{
    const int has_columns = OUT_CHANNELS % TILE_CHANNELS == 0 || vector_of(at) < ROW_VECTORS;
    const int first = USES_PATCH ? (at.image * IMAGE_DOWN + at.y) * IMAGE_ACROSS + at.x : at.pixel;
    const int row = row_in_pass(pass);
    if (!USES_PATCH || (PATCH_WIDTH == OUT_WIDTH && PHASES_X * PHASES_Y == 1))
        return row < (has_columns ? count_rows(at) : 0) ? first + row : -1;
    const int y = (unsigned)row / PATCH_ACROSS * PHASES_Y, x = (unsigned)row % PATCH_ACROSS * PHASES_X;
    const int height = has_columns && at.image < IMAGES ? min(IMAGE_DOWN - at.y, PATCH_DOWN * PHASES_Y) : 0;
    return y < height && (OUT_WIDTH % (PATCH_WIDTH * PHASES_X) == 0 || at.x + x < IMAGE_ACROSS)
               ? first + y * IMAGE_ACROSS + x
               : -1;
}

/* As subtile_at, with a patch's corner counted in the epilogue's rows. */
DEVICE tile corner_of(int warpgroup, int subtile)
{
    tile at = subtile_at(warpgroup, subtile);
    at.y = (unsigned)at.y / EPILOGUE_WINDOW_HEIGHT, at.x = (unsigned)at.x / EPILOGUE_WINDOW_WIDTH;
    return at;
}

/* The subtile's row that holds a pixel of a window. */
DEVICE unsigned window_row(unsigned window, int pixel)
{
    return (window / PATCH_ACROSS * EPILOGUE_WINDOW_HEIGHT + pixel / EPILOGUE_WINDOW_WIDTH) * PATCH_WIDTH +
           window % PATCH_ACROSS * EPILOGUE_WINDOW_WIDTH + pixel % EPILOGUE_WINDOW_WIDTH;
}

/* For the row `offset` below `row`. The swizzle repeats after 8 rows, so without windows a whole pass only
 * adds to the address. */
DEVICE void read_results(unsigned *to, const unsigned char *stage, unsigned row, int offset)
{
    const int row_bytes = SUBTILE_CHANNELS * 2, byte = (unsigned)THREAD % ROW_THREADS * EPILOGUE_FAN_IN * 16;
    FOR_UNROLLED (i, RESULT_WORDS / 4)
        if (row + offset < SUBTILE_ROWS)
            MOVE(16, to + 4 * i,
                 stage + (WINDOW_PIXELS > 1 ? swizzled(row_bytes, window_row(row + offset, i), byte)
                                            : offset * row_bytes + swizzled(row_bytes, row, byte + 16 * i)));
}

#if EPILOGUE_SUMS
/* Adds the threads' sums, and leaves them for column_sums.cuh. Moments are summed around the subtile's first
 * row, so that they do not cancel, and are moved to zero in FP64. */
DEVICE void leave_sums(double *partial, float sums[HELD_SUMS][8], const unsigned char *stage, tile at,
                       int warpgroup)
{
    const unsigned thread = (unsigned)THREAD % 128;
    float *warps = (float *)(shared_memory + SUMS_AT) + warpgroup * EPILOGUE_SUMS * 4 * SUBTILE_CHANNELS;
    FOR_UNROLLED (sum, EPILOGUE_SUMS)
        FOR_UNROLLED (i, 8) {
#pragma unroll
            for (int distance = ROW_THREADS; distance < 32; distance *= 2)
                sums[sum][i] += shuffle_float(sums[sum][i], distance);
            if (lane() < ROW_THREADS)
                warps[(sum * 4 + thread / 32) * SUBTILE_CHANNELS + lane() * 8 + i] = sums[sum][i];
        }
    const double origin = widen(((const f16 *)stage)[thread % SUBTILE_CHANNELS]);
    sync_warpgroup(warpgroup);
    const int count = count_rows(at);
    if (thread >= SUBTILE_CHANNELS || at.channel + thread >= OUT_CHANNELS || count <= 0)
        return;
    double totals[EPILOGUE_SUMS + 1];
    FOR_UNROLLED (sum, EPILOGUE_SUMS) {
        const float *own = warps + sum * 4 * SUBTILE_CHANNELS + thread;
        totals[sum] =
            own[0] + own[SUBTILE_CHANNELS] + (own[2 * SUBTILE_CHANNELS] + own[3 * SUBTILE_CHANNELS]);
    }
    if (EPILOGUE_HAS_MOMENTS) {
        totals[1] += origin * (2 * totals[0] + count * origin);
        totals[0] += count * origin;
    }
    const int part =
        USES_PATCH ? (at.image * PATCHES_DOWN + at.y / PATCH_HEIGHT) * PATCHES_ACROSS + at.x / PATCH_WIDTH
                   : at.pixel / WARPGROUP_PIXELS;
    FOR_UNROLLED (sum, EPILOGUE_SUMS)
        partial[((u64)part * OUT_CHANNELS + at.channel + thread) * EPILOGUE_SUMS + sum] = totals[sum];
}
#endif

DEVICE void add_moments(float sums[][8], const unsigned *results, const unsigned *origins)
{
    FOR_UNROLLED (i, 8) {
        float distance = unpack(results[i / 2], i % 2) - unpack(origins[i / 2], i % 2);
        sums[0][i] += distance;
        sums[EPILOGUE_HAS_MOMENTS][i] += distance * distance;
    }
}

/* The first loads start before the warpgroup meets, and a slot of the ring is loaded again once it is used.
 */
DEVICE void finish_subtile(const epilogue_operands *operands, double *partial, const unsigned char *stage,
                           tile at, int warpgroup)
{
    const int vector = min(vector_of(at), ROW_VECTORS - 1);
    epilogue_column column;
    epilogue_row ring[RING];
    float sums[HELD_SUMS][8] = {0};
    ALIGNED unsigned results[RESULT_WORDS], next[RESULT_WORDS] = {0}, origins[RESULT_WORDS];
    epilogue_load_column(&column, operands, vector);
    FOR_UNROLLED (i, RING)
        epilogue_load_row(&ring[i], operands, result_row(at, i), vector);
    sync_warpgroup(warpgroup);
    if (EPILOGUE_HAS_MOMENTS)
        read_results(origins, stage, 0, 0);
    read_results(next, stage, row_in_pass(0), 0);
#pragma unroll 1
    for (int first = 0; first < PASSES; first += RING)
        FOR_UNROLLED (i, RING) {
            const int pass = first + i, row = result_row(at, pass);
            FOR_UNROLLED (word, RESULT_WORDS)
                results[word] = next[word];
            read_results(next, stage, row_in_pass(0), (pass + 1) * PASS_ROWS);
            if (EPILOGUE_HAS_MOMENTS && row >= 0)
                add_moments(sums, results, origins);
            epilogue_finish_row(&column, &ring[i], operands, row, vector, results, sums);
            if (RING < PASSES)
                epilogue_load_row(&ring[i], operands, result_row(at, pass + RING), vector);
        }
#if EPILOGUE_SUMS
    leave_sums(partial, sums, stage, at, warpgroup);
#endif
}

DEVICE void prefetch_subtiles(const epilogue_operands *operands, int warpgroup, int first)
{
    FOR_UNROLLED (subtile, SUBTILES) {
        const tile at = corner_of(warpgroup, first + subtile);
#pragma unroll 1
        for (int pass = 0; pass < PASSES; pass++)
            epilogue_prefetch_row(operands, result_row(at, pass), min(vector_of(at), ROW_VECTORS - 1));
    }
}

DEVICE void hand_over_subtile(pipeline subtiles, int subtile, float accumulators[M_BLOCKS][MMA_N / 2],
                              f16 biases[BIAS_PAIRS][2], int warpgroup)
{
    wait_until_full(subtiles);
    if (STORES_EARLY && SUBTILE_STAGES == 1)
        sync_warpgroup(warpgroup); /* every warp has read the subtile before */
    write_subtile(stage_data(subtiles), subtile, accumulators, biases);
    if (EPILOGUE_KEEPS_RESULT || HAS_RESIDUAL) /* else TMA never touches the stage */
        fence_async_proxy();
    if (STORES_EARLY)
        mbarrier_arrive(stage_empty(subtiles));
}

/* The loop over subtiles is not unrolled, so that the epilogue is compiled once. The first is written before
 * it, which frees its accumulators' registers. */
DEVICE void consume_tiles_with_epilogue(int warpgroup, int waves, const f16 *bias, float rescale,
                                        const epilogue_operands *operands, double *partial)
{
    const int part = warpgroup % CONSUMER_WARPGROUPS; /* of the tile */
    pipeline subtiles = epilogue_pipeline(warpgroup);
    wait_for_producers();
#pragma unroll 1
    for (int wave = warpgroup / CONSUMER_WARPGROUPS; wave < waves; wave += CONSUMERS) {
        const int first = wave / CONSUMERS * SUBTILES;
        /* Without a first value ptxas keeps all of them from tile to tile. The epilogue is then left so few
         * registers that it computes one element at a time. */
        float accumulators[M_BLOCKS][MMA_N / 2] = {0};
        f16 biases[BIAS_PAIRS][2];
        if (HAS_BIAS)
            load_biases(biases, bias,
                        tile_at(wave).channel + (CHANNELS_ON_M ? part * WARPGROUP_CHANNELS : 0));
        prefetch_subtiles(operands, warpgroup, first);
        run_main_loop(accumulators, wave, part, rescale);
        hand_over_subtile(subtiles, 0, accumulators, biases, warpgroup);
#pragma unroll 1
        for (int subtile = 0; subtile < SUBTILES; subtile++) {
            finish_subtile(operands, partial, shared_memory + (stage_data(subtiles) - shared_at(0)),
                           corner_of(warpgroup, first + subtile), warpgroup);
            if (!STORES_EARLY)
                mbarrier_arrive(stage_empty(subtiles));
            ADVANCE(subtiles, SUBTILE_STAGES);
            FOR_UNROLLED (later, SUBTILES - 1)
                if (later == subtile)
                    hand_over_subtile(subtiles, later + 1, accumulators, biases, warpgroup);
        }
    }
}

#if EPILOGUE_SUMS
#define FINISH_MAPS                                                                                          \
    , MAP_PARAMETER(input_map), MAP_PARAMETER(weight_map), MAP_PARAMETER(result_map),                        \
        MAP_PARAMETER(residual_map)
#include "compiler/codegen/device/column_sums.cuh"
#endif
