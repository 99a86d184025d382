/* Attention's forward step on Hopper, as a persistent, warp-specialized kernel in the manner of
 * FlashAttention:
 *
 *     o = (softmax(SCALE q kᵀ + bias) * keep) v
 *
 * A work item is QUERY_TILES tiles of 64 queries of one head, which read the same keys and values from shared
 * memory. Blocks take them as attention_order.cuh says. Where the keys take several tiles, the softmax is
 * online, and QUERY_TILES is WARPGROUPS.
 *
 * Warp roles
 *     WARPGROUPS consumers come first, and take the tiles of queries in turn. Each multiplies 64 queries
 *     by KEYS keys, turns the scores into probabilities in its registers (attention_softmax.cuh), and
 *     multiplies those by the values. While one is at its softmax, the others use the tensor cores. Each
 *     warp stores its own 16 rows.
 *
 *     The last warpgroup holds the producer warps (attention_producers.cuh). One lane of each drives TMA.
 *         warp 0   loads the keys and values
 *         warp 1   loads the queries
 *
 * Shared memory, where a tile is made of panels that are 64 columns wide
 *     key pipeline     STAGES x KEYS rows
 *     value pipeline   STAGES x KEYS rows, rounded up to 16
 *     query pipeline   WARPGROUPS x QUERIES_AHEAD x 64 rows
 *     results          16 rows for each consumer warp
 *     mbarriers
 *
 * Given by attention.c, beside what attention_step.cuh lists
 *     PREFETCHES_KEEP             a producer brings the dropout mask into L2
 *     WRAP                        the coordinate that takes an unpadded tensor's map back by as many vectors
 *     KEYS, KEY_TILES             the keys of a tile, and the tiles of a head
 *     QUERY_TILES, PARTS          the tiles of an item, and the items of a head
 *     MULTIPLY_KEYS, MULTIPLY_VALUES    the wgmma instructions
 *     WARPGROUPS, CONSUMER_REGISTERS, PRODUCER_REGISTERS, GRID, STAGES, QUERIES_AHEAD, SHARED_BYTES */
#include "compiler/codegen/device/global_memory.cuh"
#include "compiler/codegen/device/math.cuh"
#include "compiler/codegen/device/pipeline.cuh"
#include "compiler/codegen/device/tma.cuh"
#include "compiler/codegen/device/warp.cuh"
#include "compiler/codegen/device/wgmma.cuh"

#include "compiler/codegen/attention/attention_step.cuh"

enum {
    KEY_PANELS = (DEPTH + 63) / 64, /* and those of the queries */
    VALUE_PANELS = (VALUE_DEPTH + 63) / 64,
    STAGES_BIAS = 0,
    OUTPUTS = (VALUE_DEPTH + 15) / 16 * 8, /* a thread's accumulators */
    VALUE_STEPS = (KEYS + 15) / 16,        /* instructions of the second product */
    QUERY_STAGES = WARPGROUPS * QUERIES_AHEAD
};

/* Shared memory, in bytes. */
enum {
    QUERY_PANEL = 64 * 128,
    KEY_PANEL = KEYS * 128,
    VALUE_PANEL = VALUE_STEPS * 16 * 128,
    RESULT_PANEL = 16 * 128,
    KEYS_AT = 0,
    VALUES_AT = KEYS_AT + STAGES * KEY_PANELS * KEY_PANEL,
    QUERIES_AT = VALUES_AT + STAGES * VALUE_PANELS * VALUE_PANEL,
    RESULTS_AT = QUERIES_AT + QUERY_STAGES * KEY_PANELS * QUERY_PANEL,
    USED_BYTES = RESULTS_AT + 4 * WARPGROUPS * VALUE_PANELS * RESULT_PANEL
};

enum { KEY_BARRIERS = 0, VALUE_BARRIERS = 2 * STAGES, QUERY_BARRIERS = 4 * STAGES };

static_assert(USED_BYTES + MBARRIER_BYTES <= SHARED_BYTES, "the launch has too little shared memory");

typedef struct {
    int head, first_tile, key_tiles;
} work_item;

DEVICE stage key_stage(unsigned uses)
{
    return stage_at(KEYS_AT, KEY_BARRIERS, STAGES, KEY_PANELS * KEY_PANEL, uses);
}

DEVICE stage value_stage(unsigned uses)
{
    return stage_at(VALUES_AT, VALUE_BARRIERS, STAGES, VALUE_PANELS * VALUE_PANEL, uses);
}

DEVICE stage query_stage(unsigned uses)
{
    return stage_at(QUERIES_AT, QUERY_BARRIERS, QUERY_STAGES, KEY_PANELS * QUERY_PANEL, uses);
}

#include "compiler/codegen/attention/attention_order.cuh"
#include "compiler/codegen/attention/attention_softmax.cuh"

DEVICE int count_parts(const context *given)
{
    return UNPADDED && PARTS > 1 ? (unsigned)(given->length + 64 * QUERY_TILES - 1) / (64 * QUERY_TILES)
                                 : PARTS;
}

/* Of this block. Only live items are dealt out. */
DEVICE unsigned count_items(const context *given)
{
    return count_waves(HEADS_OF(given) * count_parts(given));
}

typedef struct {
    int row, head, entry;
} map_place;

/* Where TMA finds a row of a head. `group` is that of the tensor's heads. An unpadded entry is placed so that
 * the rows past its length load as zeros and are not stored (attention.c). */
DEVICE map_place place_in_map(const context *given, int row, unsigned head, int group, i64 head_stride,
                              i64 row_stride)
{
    const int own = head % HEADS / group, entry = head / HEADS;
    const int first_row = (entry + 1) * given->length - QUERY_COUNT;
    const int vector = WRAP + own * (int)(head_stride / 8) + first_row * (int)(row_stride / 8);
    const map_place padded = {row, own, entry}, unpadded = {row + QUERY_COUNT - given->length, vector, WRAP};
    return UNPADDED ? unpadded : padded;
}

#define PLACE_IN_MAP(given, NAME, row, head)                                                                 \
    place_in_map(given, row, head, NAME##_GROUP, NAME##_HEAD, NAME##_ROW)

DEVICE work_item item_at(const context *given, unsigned wave)
{
    head_part found = part_at(wave, HEADS_OF(given), SECTION_GROUPS * GROUP, count_parts(given));
    int first_tile = (CAUSAL ? count_parts(given) - 1 - found.rank : found.rank) * QUERY_TILES;
    work_item item = {found.head, first_tile, tiles_seen(given, 64 * (first_tile + QUERY_TILES))};
    return item;
}

/* A head's last tile may leave some warps idle. It starts 0, 16, 32 or 48 queries early from wave to wave, so
 * that its work does not always fall to the same warp scheduler. */
DEVICE int first_query(int tile, unsigned wave)
{
    const int last_tile = (QUERY_COUNT - 1) / 64, idle_warps = 3 - (QUERY_COUNT - 1) % 64 / 16;
    return 64 * tile - (!UNPADDED && tile == last_tile ? 16 * (int)(wave % (idle_warps + 1)) : 0);
}

#include "compiler/codegen/attention/attention_producers.cuh"

DEVICE void release(stage used)
{
    sync_warp();
    if (lane() == 0)
        mbarrier_arrive(used.empty);
}

/* Starts scores = q kᵀ. */
DEVICE void multiply_keys(float *scores, stage queries, stage keys)
{
    mbarrier_wait(keys.full, keys.parity);
    wgmma_fence();
    const unsigned q = operand_at(queries.data), k = operand_at(keys.data);
    FOR_UNROLLED (i, (DEPTH + 15) / 16)
        MULTIPLY_KEYS(scores, descriptor(q + i / 4 * (QUERY_PANEL / 16) + i % 4 * 2, 128),
                      descriptor(k + i / 4 * (KEY_PANEL / 16) + i % 4 * 2, 128), i > 0);
    wgmma_commit();
}

/* Follows the wait for that product. */
DEVICE void take_scores(float *scores, stage queries, int is_last, unsigned uses)
{
    FOR_UNROLLED (i, KEYS / 2)
        pin_accumulator(&scores[i]);
    if (is_last)
        release(queries);
    if (KEY_TILES > 1)
        release(key_stage(uses));
}

DEVICE void pin_values_product(float *output, unsigned (*probabilities)[4])
{
    FOR_UNROLLED (i, 4 * VALUE_STEPS)
        pin_fragment(&probabilities[i / 4][i % 4]);
    if (KEY_TILES > 1)
        FOR_UNROLLED (i, OUTPUTS)
            pin_accumulator(&output[i]);
}

/* Starts output += probabilities v. K runs over the values' rows, so they are read transposed. */
DEVICE void multiply_values(float *output, unsigned (*probabilities)[4], stage values)
{
    mbarrier_wait(values.full, values.parity);
    wgmma_fence();
    const unsigned v = operand_at(values.data) + leading_offset(VALUE_PANEL);
    FOR_UNROLLED (i, VALUE_STEPS)
        MULTIPLY_VALUES(output, probabilities[i], descriptor(v + i * 128, 128), KEY_TILES > 1 || i > 0);
    wgmma_commit();
}

/* Follows the wait for that product. */
DEVICE void take_output(float *output, unsigned uses)
{
    FOR_UNROLLED (i, OUTPUTS)
        pin_accumulator(&output[i]);
    if (KEY_TILES > 1)
        release(value_stage(uses));
}

/* One tile of queries meets one of its `key_tiles` tiles of keys. `uses` counts the block's tiles of keys. */
DEVICE void weigh_keys(unsigned (*probabilities)[4], query_rows *rows, const context *given, int head,
                       int key_tile, int key_tiles, stage queries, unsigned uses)
{
    float scores[KEYS / 2];
    tile_masks masks;
    load_masks(&masks, given, rows, head, key_tile);
    if (key_tile == 0)
        mbarrier_wait(queries.full, queries.parity);
    multiply_keys(scores, queries, key_stage(uses));
    WGMMA_WAIT(0);
    take_scores(scores, queries, key_tile == key_tiles - 1, uses);
    run_softmax(probabilities, scores, rows, &masks, key_tile);
}

DEVICE void add_values(unsigned (*probabilities)[4], query_rows *rows, unsigned uses)
{
    pin_values_product(rows->output, probabilities);
    multiply_values(rows->output, probabilities, value_stage(uses));
    WGMMA_WAIT(0);
    take_output(rows->output, uses);
}

DEVICE void attend_keys(query_rows *rows, const context *given, int head, int key_tiles, stage queries,
                        unsigned uses)
{
    unsigned probabilities[VALUE_STEPS][4];
    int tile = 0;
#pragma unroll 1
    do {
        weigh_keys(probabilities, rows, given, head, tile, key_tiles, queries, uses + tile);
        add_values(probabilities, rows, uses + tile);
    } while (KEY_TILES > 1 && ++tile < key_tiles);
}

DEVICE void store_results(const query_rows *rows, const context *given, map_handle results, int head)
{
    const unsigned buffer = shared_at(RESULTS_AT) + given->warp * (VALUE_PANELS * RESULT_PANEL);
    float factor[2];
    finish_rows(factor, given, rows, head);
    if (elect_one())
        tma_store_wait(); /* the buffer is free again */
    sync_warp();
    FOR_UNROLLED (piece, (VALUE_DEPTH + 15) / 16) {
        const float *output = rows->output + 8 * piece;
        unsigned pairs[4];
        FOR_UNROLLED (i, 4)
            pairs[i] = pack(output[2 * i] * factor[i % 2], output[2 * i + 1] * factor[i % 2]);
        unsigned offset = swizzled(128, lane() % 16, piece % 4 * 32 + lane() / 16 * 16);
        store_matrices(buffer + piece / 4 * RESULT_PANEL + offset, pairs, 4, 0);
    }
    fence_async_proxy();
    sync_warp();
    if (elect_one()) {
        const map_place at = PLACE_IN_MAP(given, O, rows->first, head);
        FOR_UNROLLED (panel, VALUE_PANELS)
            tma_store_4d(buffer + panel * RESULT_PANEL, results, 64 * panel, at.row, at.head, at.entry);
    }
}

/* A single tile of keys is released after the whole item, and by every warp, even one that had no queries in
 * it. So are the tiles that only an item's later queries see. The warp must still wait for them, or it could
 * mistake one phase of an mbarrier for another. */
DEVICE void release_keys_and_values(unsigned uses)
{
    FOR_UNROLLED (i, 2) {
        stage used = i ? value_stage(uses) : key_stage(uses);
        mbarrier_wait(used.full, used.parity);
        release(used);
    }
}

DEVICE void consume_queries(const context *given, map_handle results, work_item item, unsigned wave,
                            unsigned dealt, unsigned uses)
{
    const int tile = item.first_tile + dealt - wave * QUERY_TILES,
              key_tiles = tiles_seen(given, 64 * (tile + 1));
    const int first = first_query(tile, wave) + given->warp % 4 * 16;
    const int is_live = (!UNPADDED && QUERY_COUNT % (64 * QUERY_TILES) == 0) |
                        ((first >= 64 * tile) & (first < QUERIES_OF(given)));
    query_rows rows;
    start_rows(&rows, given, item.head, is_live ? first : 0, is_live, KEY_TILES > 1);
    attend_keys(&rows, given, item.head, key_tiles, query_stage(dealt), uses);
#pragma unroll 1
    for (int key_tile = key_tiles; CAUSAL && key_tile < item.key_tiles; key_tile++)
        release_keys_and_values(uses + key_tile);
    if (is_live)
        store_results(&rows, given, results, item.head);
}

/* `dealt` counts the block's tiles of queries. */
DEVICE void consume_items(const context *given, map_handle results)
{
#pragma unroll 1
    for (unsigned wave = 0, uses = 0, dealt = given->warp / 4; wave < count_items(given); wave++) {
        work_item item = item_at(given, wave);
#pragma unroll 1
        for (; dealt < (wave + 1) * QUERY_TILES; dealt += WARPGROUPS)
            consume_queries(given, results, item, wave, dealt, uses);
        if (KEY_TILES == 1)
            release_keys_and_values(uses);
        uses += item.key_tiles;
    }
    if (elect_one())
        tma_store_wait();
}

KERNEL(128 * (WARPGROUPS + 1), 1)
heavy(OPERAND_PARAMETERS, float *workspace, MAP_PARAMETER(queries), MAP_PARAMETER(keys),
      MAP_PARAMETER(values), MAP_PARAMETER(results))
{
    context given = {OPERAND_VALUES, workspace, warp_index()};
    TAKE_SIZES(given);
    const int producer = given.warp - 4 * WARPGROUPS;
    admit_consumers();
    if (producer == 0 && elect_one()) {
        tma_prefetch_map(keys);
        tma_prefetch_map(values);
        init_pipeline(KEY_BARRIERS, 2 * STAGES, 4 * WARPGROUPS); /* and the values', which follow */
    }
    if (producer == 1 && elect_one()) {
        tma_prefetch_map(queries);
        tma_prefetch_map(results);
        init_pipeline(QUERY_BARRIERS, QUERY_STAGES, 4);
    }
    mbarrier_publish(1);
    if (producer >= 0) {
        if (WARPGROUPS > 1)
            GIVE_UP_REGISTERS(PRODUCER_REGISTERS);
        if (producer > 1 || !elect_one())
            return;
        wait_for_producers();
        if (producer == 0)
            produce_keys_and_values(&given, keys, values);
        else
            produce_queries(&given, queries);
    } else {
        if (WARPGROUPS > 1)
            TAKE_REGISTERS(CONSUMER_REGISTERS);
        wait_for_producers();
        consume_items(&given, results);
    }
}
