/* The gradients of attention for long sequences on Hopper, as two persistent, warp-specialized kernels. With
 * p the probabilities, and delta a query's dot product of o and d_o:
 *
 *     ds = p * (d_o vᵀ * keep - delta)
 *     the query pass    dq = SCALE ds k
 *     the key pass      dk = SCALE dsᵀ q      dv = (p * keep)ᵀ d_o
 *
 * Both passes compute ds. In return each result has one owner, so there are no atomics and no FP32 copy of
 * dq. The passes mirror each other: a warpgroup holds 64 rows of two matrices, and tiles of STEP rows of the
 * other two stream by.
 *
 *                       held        streamed
 *     the query pass    q, d_o      k, v
 *     the key pass      k, v        q, d_o, statistics; of each query head of the group in turn
 *
 * The query pass leaves each query's statistics in the workspace. A work item is WARPGROUPS x 64 held rows.
 * In the key pass of a head over 128 wide, it is one of two SLICES of their columns.
 *
 * Warp roles
 *     WARPGROUPS consumers come first. While one turns scores into ds (attention_two_pass_scores.cuh), the
 *     others use the tensor cores. The last warpgroup holds the producer warps. One lane of each drives TMA.
 *         warp 0   loads the streamed tiles
 *         warp 1   loads the held rows
 *
 * Shared memory, where a matrix is PANELS panels that are 64 columns wide
 *     streamed pipeline   STAGES x 2 x STEP rows
 *     held pipeline       WARPGROUPS x HELD_AHEAD x 2 x 64 rows
 *     statistics          of STAGES x STEP queries
 *     mbarriers
 *
 * Given by attention_two_pass.c, beside what attention_step.cuh lists
 *     BOX_ROWS                        the rows of one TMA load
 *     SLICE_COLUMNS                   those of one product with ds or p
 *     QUERY_PARTS, KEY_PARTS          a head's items in each pass, without the slices
 *     MULTIPLY_ROWS, MULTIPLY_FRAGMENTS    the wgmma instructions
 *     STEP, PANELS, SLICES, WARPGROUPS, CONSUMER_REGISTERS, PRODUCER_REGISTERS, GRID, STAGES, HELD_AHEAD,
 *     SHARED_BYTES */
#include "compiler/codegen/device/async_copy.cuh"
#include "compiler/codegen/device/global_memory.cuh"
#include "compiler/codegen/device/math.cuh"
#include "compiler/codegen/device/pipeline.cuh"
#include "compiler/codegen/device/tma.cuh"
#include "compiler/codegen/device/warp.cuh"
#include "compiler/codegen/device/wgmma.cuh"

#include "compiler/codegen/attention/attention_step.cuh"

enum { QUERY_PASS, KEY_PASS };

enum {
    THREADS = 128 * (WARPGROUPS + 1),
    QUERY_TILES = (QUERY_COUNT + STEP - 1) / STEP,
    KEY_TILES = (KEY_COUNT + STEP - 1) / STEP,
    HELD_STAGES = WARPGROUPS * HELD_AHEAD,
    /* Two queries' statistics lie together: their log-sum-exps in base 2, their deltas and any offsets. */
    QUERY_WORDS = HAS_OFFSET ? 4 : 2
};

/* Shared memory, in bytes. */
enum {
    STREAMED_PANEL = STEP * 128,
    HELD_PANEL = 64 * 128,
    STATISTICS_TILE = 4 * QUERY_WORDS * STEP,
    STREAMED_AT = 0,
    HELD_AT = STREAMED_AT + STAGES * 2 * PANELS * STREAMED_PANEL,
    STATISTICS_AT = HELD_AT + HELD_STAGES * 2 * PANELS * HELD_PANEL,
    USED_BYTES = STATISTICS_AT + STAGES * STATISTICS_TILE
};

enum { STREAMED_BARRIERS = 0, HELD_BARRIERS = 2 * STAGES };

static_assert(USED_BYTES + MBARRIER_BYTES <= SHARED_BYTES, "the launch has too little shared memory");

#include "compiler/codegen/attention/attention_order.cuh"
#include "compiler/codegen/attention/attention_tiles.cuh"

#include "compiler/codegen/attention/attention_two_pass_scores.cuh"

typedef struct {
    int head; /* in the key pass, the first of its group */
    int first_row, slice;
} work_item;

typedef struct {
    int begin, end;
} tile_range;

DEVICE stage streamed_stage(unsigned uses)
{
    return stage_at(STREAMED_AT, STREAMED_BARRIERS, STAGES, 2 * PANELS * STREAMED_PANEL, uses);
}

DEVICE stage held_stage(unsigned uses)
{
    return stage_at(HELD_AT, HELD_BARRIERS, HELD_STAGES, 2 * PANELS * HELD_PANEL, uses);
}

DEVICE int statistics_tile(unsigned uses)
{
    return STATISTICS_AT + uses % STAGES * STATISTICS_TILE;
}

DEVICE unsigned waves_of(int pass)
{
    return count_waves(pass == QUERY_PASS ? ALL_HEADS * QUERY_PARTS : ALL_HEADS / GROUP * KEY_PARTS * SLICES);
}

DEVICE work_item item_at(int pass, unsigned wave)
{
    if (pass == QUERY_PASS) {
        head_part part = part_at(wave, ALL_HEADS, SECTION_GROUPS * GROUP, QUERY_PARTS);
        work_item item = {part.head, (QUERY_PARTS - 1 - part.rank) * WARPGROUPS * 64, 0};
        return item;
    }
    head_part part =
        part_at(wave, ALL_HEADS / GROUP, (SECTION_GROUPS + GROUP - 1) / GROUP, KEY_PARTS * SLICES);
    work_item item = {part.head * GROUP, part.rank / SLICES * WARPGROUPS * 64, part.rank % SLICES};
    return item;
}

/* The streamed tiles that so many held rows meet. */
DEVICE tile_range tiles_for(int pass, int first_row, int rows)
{
    tile_range range = {0, pass == QUERY_PASS ? KEY_TILES : QUERY_TILES};
    if (CAUSAL && pass == QUERY_PASS)
        range.end = least((first_row + rows + STEP - 1) / STEP, KEY_TILES);
    if (CAUSAL && pass == KEY_PASS)
        range.begin = first_row / STEP;
    if (first_row >= (pass == QUERY_PASS ? QUERY_COUNT : KEY_COUNT))
        range.end = 0;
    return range;
}

/* `group` is that of the matrices' heads. */
DEVICE void load_matrix_pair(stage to, map_handle first, map_handle second, int rows, int row, int head,
                             int group, int further_bytes)
{
    mbarrier_wait(to.empty, to.parity ^ 1);
    mbarrier_arrive_expecting(to.full, 2 * PANELS * rows * 128 + further_bytes);
    FOR_UNROLLED (panel, 2 * PANELS)
        FOR_UNROLLED (box, rows / BOX_ROWS)
            tma_load_4d(to.data + (panel * rows + box * BOX_ROWS) * 128, panel < PANELS ? first : second,
                        to.full, 0, panel % PANELS * 64, row + box * BOX_ROWS, (unsigned)head % HEADS / group,
                        (unsigned)head / HEADS);
}

DEVICE void produce_streamed(int pass, const context *given, map_handle first, map_handle second)
{
#pragma unroll 1
    for (unsigned wave = 0, uses = 0; wave < waves_of(pass); wave++) {
        const work_item item = item_at(pass, wave);
        const tile_range range = tiles_for(pass, item.first_row, WARPGROUPS * 64);
#pragma unroll 1
        for (int head = item.head; head < item.head + (pass == KEY_PASS ? GROUP : 1); head++)
#pragma unroll 1
            for (int tile = range.begin; tile < range.end; tile++, uses++) {
                const stage to = streamed_stage(uses);
                load_matrix_pair(to, first, second, STEP, tile * STEP, head, pass == KEY_PASS ? 1 : GROUP,
                                 pass == KEY_PASS ? STATISTICS_TILE : 0);
                if (pass == KEY_PASS)
                    tma_load_bytes(shared_at(statistics_tile(uses)), statistics_of(given, head, tile * STEP),
                                   STATISTICS_TILE, to.full);
            }
    }
}

DEVICE void produce_held(int pass, map_handle first, map_handle second)
{
#pragma unroll 1
    for (unsigned uses = 0; uses < waves_of(pass) * WARPGROUPS; uses++) {
        const work_item item = item_at(pass, uses / WARPGROUPS);
        load_matrix_pair(held_stage(uses), first, second, 64, item.first_row + uses % WARPGROUPS * 64,
                         item.head, pass == KEY_PASS ? GROUP : 1, 0);
    }
}

DEVICE void release(stage used)
{
    sync_warp();
    if (lane() == 0)
        mbarrier_arrive(used.empty);
}

/* Starts d = one of the held matrices times its streamed partner, transposed. */
DEVICE void multiply_rows(float *d, stage held, stage streamed, int matrix, int depth)
{
    const unsigned a = operand_at(held.data) + matrix * (PANELS * HELD_PANEL / 16),
                   b = operand_at(streamed.data) + matrix * (PANELS * STREAMED_PANEL / 16);
    FOR_UNROLLED (i, (depth + 15) / 16)
        MULTIPLY_ROWS(d, descriptor(a + i / 4 * (HELD_PANEL / 16) + i % 4 * 2, 128),
                      descriptor(b + i / 4 * (STREAMED_PANEL / 16) + i % 4 * 2, 128), i > 0);
    wgmma_commit();
}

/* Starts d += fragments times a slice of one of the streamed matrices. */
DEVICE void multiply_fragments(float *d, const unsigned *fragments, stage streamed, int matrix, int slice)
{
    const unsigned b = operand_at(streamed.data) + leading_offset(STREAMED_PANEL) +
                       (matrix * PANELS + slice * (PANELS / SLICES)) * (STREAMED_PANEL / 16);
    FOR_UNROLLED (i, STEP / 16)
        MULTIPLY_FRAGMENTS(d, fragments + 4 * i, descriptor(b + i * 128, 128), 1);
}

DEVICE int count_accumulators(int pass)
{
    return (pass == QUERY_PASS ? SLICES : 2) * SLICE_COLUMNS / 2;
}

/* One streamed tile adds to the results: dq, or else dk and then dv. */
DEVICE void take_step(int pass, const context *given, const held_rows *rows, int head, int slice, int tile,
                      stage held, unsigned uses, float *results)
{
    const stage streamed = streamed_stage(uses);
    float scores[STEP / 2], dp[STEP / 2];
    unsigned bias[STEP / 4], keep[STEP / 4], probabilities[STEP / 4], ds[STEP / 4];
    wgmma_fence();
    multiply_rows(scores, held, streamed, 0, DEPTH);
    multiply_rows(dp, held, streamed, 1, VALUE_DEPTH);
    if (HAS_BIAS)
        LOAD_MASK(pass, bias, given->bias, BIAS, head, rows->row, tile);
    if (HAS_KEEP)
        LOAD_MASK(pass, keep, given->keep, KEEP, head, rows->row, tile);
    WGMMA_WAIT(1);
    EACH (STEP / 2)
        pin_accumulator(&scores[l]);
    find_probabilities(pass, scores, rows, bias, statistics_tile(uses));
    hide_scores(pass, scores, rows, tile);
    EACH (STEP / 2)
        pin_accumulator(&scores[l]);
    do /* without a loop, ptxas moves the wait above the exponentials */
        WGMMA_WAIT(0);
    while (never());
    EACH (STEP / 2)
        pin_accumulator(&dp[l]);
    find_slopes(pass, probabilities, ds, scores, dp, rows, keep, statistics_tile(uses));
    if (HAS_BIAS_GRADIENT && pass == QUERY_PASS)
        store_bias_gradient(given, ds, head, rows->row, tile);

    EACH (STEP / 4) {
        pin_fragment(&ds[l]);
        if (pass == KEY_PASS)
            pin_fragment(&probabilities[l]);
    }
    EACH (count_accumulators(pass))
        pin_accumulator(&results[l]);
    wgmma_fence();
    multiply_fragments(results, ds, streamed, 0, slice);
    if (pass == KEY_PASS)
        multiply_fragments(results + SLICE_COLUMNS / 2, probabilities, streamed, 1, slice);
    else if (SLICES > 1)
        multiply_fragments(results + SLICE_COLUMNS / 2, ds, streamed, 0, 1);
    wgmma_commit();
    WGMMA_WAIT(0);
    EACH (count_accumulators(pass))
        pin_accumulator(&results[l]);
}

DEVICE void store_results(int pass, const context *given, work_item item, int row, const float *results)
{
    const int width = SLICE_COLUMNS, column = item.slice * width;
    if (pass == QUERY_PASS) {
        store_rows(HEAD_OF(given->dq, DQ, item.head), DQ_ROW, row, QUERY_COUNT, 0, DEPTH, results,
                   SLICES * width, SCALE);
        return;
    }
    store_rows(HEAD_OF(given->dk, DK, item.head), DK_ROW, row, KEY_COUNT, column, DEPTH, results, width,
               SCALE);
    store_rows(HEAD_OF(given->dv, DV, item.head), DV_ROW, row, KEY_COUNT, column, VALUE_DEPTH,
               results + width / 2, width, 1);
}

/* A warpgroup also waits for the tiles that only others need, or it could mistake one phase of an mbarrier
 * for another. Returns the block's count of streamed tiles. */
DEVICE unsigned consume_item(int pass, const context *given, unsigned wave, unsigned uses)
{
    const work_item item = item_at(pass, wave);
    const int first_row = item.first_row + given->warp / 4 * 64;
    const tile_range all = tiles_for(pass, item.first_row, WARPGROUPS * 64),
                     own = tiles_for(pass, first_row, 64);
    const stage held = held_stage(wave * WARPGROUPS + given->warp / 4);
    held_rows rows = {item.first_row + 16 * given->warp, item.first_row + 16 * given->warp + lane() / 4};
    if (pass == QUERY_PASS)
        prepare_statistics(given, &rows, item.head);
    float results[SLICE_COLUMNS] = {0};
    mbarrier_wait(held.full, held.parity);
#pragma unroll 1
    for (int head = item.head; head < item.head + (pass == KEY_PASS ? GROUP : 1); head++)
#pragma unroll 1
        for (int tile = all.begin; tile < all.end; tile++, uses++) {
            const stage streamed = streamed_stage(uses);
            mbarrier_wait(streamed.full, streamed.parity);
            if (tile >= own.begin && tile < own.end)
                take_step(pass, given, &rows, head, item.slice, tile, held, uses, results);
            release(streamed);
        }
    release(held);
    store_results(pass, given, item, rows.row, results);
    return uses;
}

DEVICE void run_pass(int pass, const context *given, map_handle first_held, map_handle second_held,
                     map_handle first_streamed, map_handle second_streamed)
{
    const int producer = given->warp - 4 * WARPGROUPS;
    admit_consumers();
    if (producer == 0 && elect_one()) {
        tma_prefetch_map(first_streamed);
        tma_prefetch_map(second_streamed);
        init_pipeline(STREAMED_BARRIERS, STAGES, 4 * WARPGROUPS);
    }
    if (producer == 1 && elect_one()) {
        tma_prefetch_map(first_held);
        tma_prefetch_map(second_held);
        init_pipeline(HELD_BARRIERS, HELD_STAGES, 4);
    }
    mbarrier_publish(1);
    if (producer >= 0) {
        GIVE_UP_REGISTERS(PRODUCER_REGISTERS);
        if (producer > 1 || !elect_one())
            return;
        wait_for_producers();
        if (producer == 0)
            produce_streamed(pass, given, first_streamed, second_streamed);
        else
            produce_held(pass, first_held, second_held);
    } else {
        TAKE_REGISTERS(CONSUMER_REGISTERS);
        wait_for_producers();
#pragma unroll 1
        for (unsigned wave = 0, uses = 0; wave < waves_of(pass); wave++)
            uses = consume_item(pass, given, wave, uses);
    }
}

KERNEL(THREADS, 1)
heavy(OPERAND_PARAMETERS, float *workspace, MAP_PARAMETER(queries), MAP_PARAMETER(gradients),
      MAP_PARAMETER(keys), MAP_PARAMETER(values))
{
    const context given = {OPERAND_VALUES, workspace, warp_index()};
    run_pass(QUERY_PASS, &given, queries, gradients, keys, values);
}

KERNEL(THREADS, 1)
finish(OPERAND_PARAMETERS, float *workspace, MAP_PARAMETER(queries), MAP_PARAMETER(gradients),
       MAP_PARAMETER(keys), MAP_PARAMETER(values))
{
    const context given = {OPERAND_VALUES, workspace, warp_index()};
    run_pass(KEY_PASS, &given, keys, values, queries, gradients);
}
