/* Attention's forward step on mma.sync, in the manner of FlashAttention-2.
 *
 * A block takes BLOCK_QUERIES queries of one head, and passes the keys by them in KEY_TILES tiles of KEYS.
 *
 * Warp roles
 *     All four warps load with cp.async, a tile ahead. Each has ROW_TILES times 16 queries, whose scores it
 *     turns into probabilities in its registers (attention_softmax.cuh).
 *
 * Shared memory, in the tiles of attention_tiles.cuh
 *     the queries, then two tiles of keys, then two of values, and with STAGES_BIAS two of the bias
 *
 * Given by attention_mma.c: KEYS, KEY_TILES, ROW_TILES, STAGES_BIAS, GRID, and what attention_step.cuh lists.
 */
#include "compiler/codegen/device/async_copy.cuh"
#include "compiler/codegen/device/global_memory.cuh"
#include "compiler/codegen/device/math.cuh"
#include "compiler/codegen/device/mma.cuh"
#include "compiler/codegen/device/warp.cuh"

#include "compiler/codegen/attention/attention_step.cuh"

enum {
    THREADS = 128,
    BLOCK_QUERIES = 64 * ROW_TILES,
    PARTS = (QUERY_COUNT + BLOCK_QUERIES - 1) / BLOCK_QUERIES,
    KEY_WIDTH = ((DEPTH << TF32) + 15) / 16 * 16, /* this and the next count 16-bit words */
    VALUE_WIDTH = ((VALUE_DEPTH << TF32) + 31) / 32 * 32,
    BUFFERS = KEY_TILES > 1 ? 2 : 1,
    OUTPUTS = VALUE_WIDTH / 2 >> TF32, /* a thread's accumulators for 16 queries */
    KEY_PANELS = (KEY_WIDTH + 63) / 64,
    VALUE_PANELS = (VALUE_WIDTH + 63) / 64,
    VALUE_STEPS = KEYS / 16 << TF32
};

/* Shared memory, in bytes. */
enum {
    KEY_TILE = KEY_PANELS * KEYS * 128,
    VALUE_TILE = VALUE_PANELS * KEYS * 128,
    BIAS_TILE = (KEYS + 63) / 64 * BLOCK_QUERIES * 128,
    Q_AT = 0,
    K_AT = KEY_PANELS * BLOCK_QUERIES * 128,
    V_AT = K_AT + BUFFERS * KEY_TILE,
    BIAS_AT = V_AT + BUFFERS * VALUE_TILE
};

#include "compiler/codegen/attention/attention_order.cuh"
#include "compiler/codegen/attention/attention_softmax.cuh"
#include "compiler/codegen/attention/attention_tiles.cuh"

DEVICE void load_keys(const context *given, int head, int first_query, int tile)
{
    int first = tile * KEYS, valid = KEYS_OF(given) - first;
    load_tile(K_AT + tile % 2 * KEY_TILE, KEYS, KEY_WIDTH, 0, KEYS,
              TOKENS_OF(given, k, K, head) + first * K_ROW, K_ROW, valid, DEPTH << TF32);
    load_tile(V_AT + tile % 2 * VALUE_TILE, KEYS, VALUE_WIDTH, 0, KEYS,
              TOKENS_OF(given, v, V, head) + first * V_ROW, V_ROW, valid, VALUE_DEPTH << TF32);
    if (STAGES_BIAS)
        load_tile(BIAS_AT + tile % 2 * BIAS_TILE, BLOCK_QUERIES, KEYS, 0, BLOCK_QUERIES,
                  HEAD_OF(given->bias, BIAS, head) + (first_query * BIAS_ROW + first), BIAS_ROW,
                  QUERY_COUNT - first_query, valid);
}

DEVICE void read_staged_bias(tile_masks *masks, int row, int tile)
{
    FOR_UNROLLED (i, KEYS / 16) {
        unsigned pairs[4];
        load_square(pairs, BIAS_AT + tile % 2 * BIAS_TILE, BLOCK_QUERIES, row, 16 * i, DOWN_FIRST, 0);
        EACH (4)
            masks->bias[l % BIAS_ROWS][2 * i + l / 2] = pairs[l];
    }
}

DEVICE void load_factor(unsigned *to, int tile, int rows, int row, int column, int order)
{
    load_square(to, tile, rows, row, column, order, 0);
    EACH (4 * TF32)
        to[l] = round_to_tf32(to[l]);
}

/* scores = q kᵀ */
DEVICE void multiply_keys(float (*scores)[KEYS / 2], int warp, int keys)
{
    FOR_UNROLLED (column, KEY_WIDTH / 16) {
        unsigned a[ROW_TILES][4], b[4];
        EACH (ROW_TILES)
            load_factor(a[l], Q_AT, BLOCK_QUERIES, 16 * (ROW_TILES * warp + l), 16 * column, DOWN_FIRST);
        FOR_UNROLLED (i, KEYS / 16) {
            load_factor(b, keys, KEYS, 16 * i, 16 * column, ACROSS_FIRST);
            EACH (2 * ROW_TILES)
                if (TF32)
                    mma_tf32(scores[l / 2] + 8 * i + l % 2 * 4, a[l / 2], b + l % 2 * 2);
                else
                    mma_16_bits(scores[l / 2] + 8 * i + l % 2 * 4, a[l / 2], b + l % 2 * 2);
        }
    }
}

/* output += probabilities v */
DEVICE void multiply_values(query_rows *rows, unsigned (*probabilities)[VALUE_STEPS][4], int values)
{
    FOR_UNROLLED (i, VALUE_STEPS)
        FOR_UNROLLED (column, (VALUE_DEPTH + 15) / 16) {
            unsigned b[4];
            load_square(b, values, KEYS, 16 * i, 16 * column, DOWN_FIRST, 1);
            EACH (2 * ROW_TILES)
                mma_16_bits(rows[l / 2].output + 8 * column + l % 2 * 4, probabilities[l / 2][i],
                            b + l % 2 * 2);
        }
}

/* ldmatrix cannot transpose 32-bit elements. */
DEVICE void multiply_tf32_values(query_rows *rows, unsigned (*probabilities)[VALUE_STEPS][4], int values)
{
    FOR_UNROLLED (i, VALUE_STEPS)
        FOR_UNROLLED (column, VALUE_DEPTH / 8) {
            unsigned b[2];
            int corner = values + (column / 4 * KEYS + 8 * i) * ROW_BYTES + lane() / 4 % 4 * 4;
            EACH (2) {
                int place = corner + place_of(lane() % 4 * 2 + l, column % 4 * 2 + lane() / 16);
                b[l] = round_to_tf32(*(const unsigned *)(shared_memory + place));
            }
            EACH (ROW_TILES)
                mma_tf32(rows[l].output + 4 * column, probabilities[l][i], b);
        }
}

DEVICE void attend_keys(const context *given, query_rows *rows, int head, int tile)
{
    float scores[ROW_TILES][KEYS / 2] = {{0}};
    unsigned probabilities[ROW_TILES][VALUE_STEPS][4];
    tile_masks masks[ROW_TILES];
    EACH (ROW_TILES)
        load_masks(&masks[l], given, &rows[l], head, tile);
    multiply_keys(scores, given->warp, K_AT + tile % 2 * KEY_TILE);
    EACH (ROW_TILES) {
        if (STAGES_BIAS)
            read_staged_bias(&masks[l], 16 * (ROW_TILES * given->warp + l), tile);
        run_softmax(probabilities[l], scores[l], &rows[l], &masks[l], tile);
    }
    if (TF32)
        multiply_tf32_values(rows, probabilities, V_AT + tile % 2 * VALUE_TILE);
    else
        multiply_values(rows, probabilities, V_AT + tile % 2 * VALUE_TILE);
}

DEVICE void store_results(const context *given, query_rows *rows, int head)
{
    float factor[2];
    finish_rows(factor, given, rows, head);
    EACH (OUTPUTS)
        rows->output[l] *= factor[l / 2 % 2];
    f16 *to = TOKENS_OF(given, o, O, head);
    if (!TF32)
        store_rows(to, O_ROW, rows->row, QUERIES_OF(given), 0, VALUE_DEPTH, rows->output, VALUE_WIDTH, 1);
    EACH (TF32 *VALUE_DEPTH / 4) {
        ALIGNED float pair[2] = {rows->output[2 * l], rows->output[2 * l + 1]};
        int row = rows->row + l % 2 * 8;
        if (row < QUERIES_OF(given))
            MOVE(8, to + (row * O_ROW + l / 2 * 16 + lane() % 4 * 4), pair);
    }
}

KERNEL(THREADS) heavy(OPERAND_PARAMETERS, float *workspace)
{
    context given = {OPERAND_VALUES, workspace, warp_index()};
    TAKE_SIZES(given);
    const head_part part = part_at(0, ALL_HEADS, SECTION_GROUPS * GROUP, PARTS);
    const int first = (PARTS - 1 - part.rank) * BLOCK_QUERIES, own = first + 16 * ROW_TILES * given.warp;
    const int tiles = tiles_seen(&given, first + BLOCK_QUERIES);
    if (STOPS_EARLY && (part.head >= HEADS_OF(&given) || first >= QUERIES_OF(&given)))
        return;
    await_producers();
    load_tile(Q_AT, BLOCK_QUERIES, KEY_WIDTH, 0, BLOCK_QUERIES,
              TOKENS_OF(&given, q, Q, part.head) + first * Q_ROW, Q_ROW, QUERIES_OF(&given) - first,
              DEPTH << TF32);
    load_keys(&given, part.head, first, 0);
    query_rows rows[ROW_TILES];
    EACH (ROW_TILES)
        start_rows(&rows[l], &given, part.head, own + 16 * l, 1, 1);
#pragma unroll 1
    for (int tile = 0; tile < tiles; tile++) {
        async_copy_wait();
        barrier();
        if (tile + 1 < tiles)
            load_keys(&given, part.head, first, tile + 1);
        if (own < QUERIES_OF(&given) && tile < tiles_seen(&given, own + 16 * ROW_TILES))
            attend_keys(&given, rows, part.head, tile);
    }
    EACH (ROW_TILES)
        store_results(&given, &rows[l], part.head);
}
