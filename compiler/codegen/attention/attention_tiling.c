/* Fits attention's tiles to the registers and the shared memory, and estimates their time. */
#include "compiler/codegen/attention/attention.h"

#include "compiler/codegen/live_count.h"
#include "compiler/codegen/wgmma/wgmma_source.h"

#include <math.h>

enum {
    MOST_WARPGROUPS = 4,
    MOST_KEYS = 256,
    CAUSAL_KEYS = 128, /* smaller tiles waste less on the diagonal, and past a live length */
    MOST_STAGES = 4,
    SPARE_REGISTERS = 32 /* for addresses, counters and temporaries */
};

/* With one tile of keys, the output's accumulators take the registers of the scores. */
static bool fits_registers(const struct attention_description *attention,
                           const struct attention_tiling *tiling)
{
    int64_t keys = tiling->keys;
    int64_t output = panels_of(&attention->v) * ATTENTION_PANEL_COLUMNS / 2;
    int64_t rows = (attention->has_keep ? 2 : 0) + (!attention->has_bias          ? 0
                                                    : attention->bias.dims[2] > 1 ? 2
                                                                                  : 1);
    int64_t scores = keys / 2 + rows * keys / 8;
    return SPARE_REGISTERS +
               (keys < attention->k.dims[2] ? scores + output + 8 : MAX(scores, keys / 4 + output)) <=
           tiling->registers;
}

static bool fit_shared_memory(const struct attention_description *attention, const struct target *target,
                              struct attention_tiling *tiling)
{
    int64_t key_row = panels_of(&attention->k) * WGMMA_ROW_BYTES,
            value_row = panels_of(&attention->v) * WGMMA_ROW_BYTES;
    int64_t stage = tiling->keys * key_row + round_up(tiling->keys, 16) * value_row;
    int64_t rows = tiling->warpgroups * ATTENTION_TILE_QUERIES;
    for (tiling->queries_ahead = 2; tiling->queries_ahead; tiling->queries_ahead--) {
        int64_t rest = MBARRIER_BYTES + rows * (tiling->queries_ahead * key_row + value_row);
        tiling->stages = MIN((target_shared_bytes(target) - rest) / stage, MOST_STAGES);
        tiling->shared_bytes = rest + tiling->stages * stage;
        if (tiling->stages > tiling->queries_ahead)
            return true;
    }
    return false;
}

/* The fewest tiles that fit, all of one size. */
static bool choose_keys(const struct attention_description *attention, const struct target *target,
                        int64_t most_keys, struct attention_tiling *tiling)
{
    int64_t count = attention->k.dims[2];
    for (int64_t most = most_keys; most >= 32; most -= 16) {
        tiling->key_tiles = divide_up(count, most);
        tiling->keys = round_up(divide_up(count, tiling->key_tiles), tiling->key_tiles > 1 ? 16 : 8);
        if (fits_registers(attention, tiling) && fit_shared_memory(attention, target, tiling))
            return true;
    }
    return false;
}

static double memory_seconds(const struct attention_description *attention,
                             const struct attention_tiling *tiling, const struct kernel_costs *costs)
{
    const int64_t *q = attention->q.dims, *v = attention->v.dims;
    /* A head's further parts find its keys in L2. */
    double first_loads = (double)v[1] / (double)q[1];
    double rows = (double)q[2] + (double)v[2] * (first_loads + costs->attention_reload_share *
                                                                   ((double)tiling->parts - first_loads));
    /* TMA takes as long for a part of a panel as for all of it. */
    int64_t width = (panels_of(&attention->k) + panels_of(&attention->v)) * ATTENTION_PANEL_COLUMNS;
    double elements = rows * (double)width + (attention->has_keep ? (double)(q[2] * v[2]) : 0);
    return 2 * elements * (double)(q[0] * q[1]) / costs->attention_bytes_per_second;
}

static double compute_seconds(const struct attention_description *attention,
                              const struct attention_tiling *tiling, const struct kernel_costs *costs)
{
    const int64_t *q = attention->q.dims;
    double keys = (double)tiling->keys, key_tiles = (double)tiling->key_tiles;
    if (attention->causal)
        key_tiles =
            fmin(key_tiles, 0.5 + 0.5 * (double)(q[2] + tiling->query_tiles * ATTENTION_TILE_QUERIES) / keys);
    double products = keys * (double)(round_up(q[3], 16) + round_up(attention->v.dims[3], 16)) / 32;
    double softmax =
        keys * (costs->attention_softmax_cycles + (attention->has_bias ? costs->attention_bias_cycles : 0) +
                (attention->has_keep ? costs->attention_keep_cycles : 0));
    int64_t items = q[0] * q[1] * tiling->parts;
    int64_t tiles = divide_up(items, tiling->blocks) * tiling->query_tiles;
    if (attention->causal) /* no block is quicker than the longest item */
        key_tiles = fmax(key_tiles, fmin((double)tiling->key_tiles, (double)q[2] / keys) /
                                        (double)divide_up(items, tiling->blocks));
    double waits =
        costs->attention_key_tile_cycles + (tiling->key_tiles > 1 ? costs->attention_online_cycles : 0);
    double alone = key_tiles * (products + softmax + waits) + costs->attention_epilogue_cycles;
    double together = key_tiles * costs->attention_contention * fmax(products, softmax) * (double)tiles;
    return fmax(together, alone * (double)divide_up(tiles, tiling->warpgroups)) / ATTENTION_HERTZ;
}

static double estimate_items(const struct attention_description *attention,
                             const struct attention_tiling *tiling, const struct kernel_costs *costs)
{
    double memory = memory_seconds(attention, tiling, costs),
           compute = compute_seconds(attention, tiling, costs);
    return costs->attention_launch_seconds + fmax(memory, compute) +
           costs->attention_unhidden_share * fmin(memory, compute);
}

double attention_estimate_tiling(const struct attention_description *attention,
                                 const struct attention_tiling *tiling, const struct kernel_costs *costs)
{
    struct attention_tiling live = *tiling;
    int samples = count_live_samples(&attention->live);
    double seconds = 0;
    for (int i = 0; i < samples; i++) {
        struct attention_description part = live_attention_sample(attention, i);
        if (attention->length.word) {
            live.key_tiles = divide_up(part.k.dims[2], tiling->keys);
            live.parts = divide_up(part.q.dims[2], tiling->query_tiles * ATTENTION_TILE_QUERIES);
        }
        seconds += estimate_items(&part, &live, costs) / samples;
    }
    return seconds;
}

static struct attention_tiling with_query_tiles(const struct attention_description *attention,
                                                int64_t multiprocessors, struct attention_tiling tiling,
                                                int64_t query_tiles)
{
    const int64_t *q = attention->q.dims;
    tiling.query_tiles = query_tiles;
    tiling.parts = divide_up(q[2], query_tiles * ATTENTION_TILE_QUERIES);
    tiling.blocks = MIN(q[0] * q[1] * tiling.parts, multiprocessors);
    tiling.seconds = attention_estimate_tiling(attention, &tiling, &fitted_costs);
    return tiling;
}

/* With one tile of keys any number of queries may share it. Gives the best one or two choices, and returns
 * how many. */
static int choose_query_tiles(const struct attention_description *attention, int64_t multiprocessors,
                              struct attention_tiling tiling, struct attention_tiling best[2])
{
    int64_t tiles = divide_up(attention->q.dims[2], ATTENTION_TILE_QUERIES);
    int64_t query_tiles = tiling.key_tiles > 1 ? tiling.warpgroups : tiles;
    int count = 1;
    best[0] = with_query_tiles(attention, multiprocessors, tiling, query_tiles);
    while (tiling.key_tiles == 1 && query_tiles > 1) {
        query_tiles = divide_up(query_tiles, 2);
        struct attention_tiling other = with_query_tiles(attention, multiprocessors, tiling, query_tiles);
        if (other.seconds < best[0].seconds) {
            best[1] = best[0];
            best[0] = other;
        } else if (count == 1 || other.seconds < best[1].seconds)
            best[1] = other;
        count = 2;
    }
    return count;
}

static int add_tilings(const struct attention_description *attention, const struct target *target,
                       struct attention_tiling tiling, struct attention_tiling *tilings)
{
    if (!choose_keys(attention, target, MOST_KEYS, &tiling))
        return 0;
    int count = choose_query_tiles(attention, target->multiprocessors, tiling, tilings);
    if ((attention->causal || attention->length.word) && tiling.keys > CAUSAL_KEYS &&
        choose_keys(attention, target, CAUSAL_KEYS, &tiling))
        count += choose_query_tiles(attention, target->multiprocessors, tiling, tilings + count);
    return count;
}

int attention_tilings(const struct attention_description *attention, const struct target *target,
                      struct attention_tiling tilings[ATTENTION_MOST_TILINGS])
{
    /* Of a consumer and of a producer thread, after setmaxnreg. They add up to no more than the block starts
     * with. */
    static const int registers[MOST_WARPGROUPS][2] = {{248, 248}, {232, 40}, {160, 32}, {112, 32}};
    int count = 0;
    for (int i = 0; i < MOST_WARPGROUPS; i++) {
        struct attention_tiling tiling = {i + 1, .registers = registers[i][0],
                                          .producer_registers = registers[i][1]};
        count += add_tilings(attention, target, tiling, tilings + count);
    }
    return count;
}
