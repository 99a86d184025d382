/* The family for attention's forward step on any GPU from sm_80 on. attention_mma_kernel.cuh is the kernel.
 */
#include "compiler/codegen/attention/attention.h"

#include "compiler/codegen/live_count.h"

#include <math.h>

enum { THREADS = 128, ROW_BYTES = 2 * ATTENTION_PANEL_COLUMNS, MOST_ACCUMULATORS = 192 };

struct tiling {
    int64_t row_tiles, keys;
    int64_t key_tiles, blocks, shared_bytes; /* what follows from those */
};

static bool stages_bias(const struct attention_description *attention)
{
    return attention->has_bias && stride_of(&attention->bias, 2) &&
           rows_start_at_multiples(&attention->bias, 8) && element_words(attention) == 1 &&
           MAX(attention->k.dims[3], attention->v.dims[3]) <= 128;
}

/* False if it does not fit, or a smaller one gives the same. */
static bool complete(const struct attention_description *attention, const struct target *target,
                     int64_t row_tiles, int64_t most_keys, struct tiling *tiling)
{
    const int64_t *q = attention->q.dims, *v = attention->v.dims;
    int64_t queries = row_tiles * ATTENTION_TILE_QUERIES, key_tiles = divide_up(v[2], most_keys);
    int64_t keys = round_up(divide_up(v[2], key_tiles), 16);
    int64_t words = element_words(attention), key_row = round_up(2 * words * q[3], ROW_BYTES),
            value_row = round_up(2 * words * v[3], ROW_BYTES);
    int64_t bias_bytes = stages_bias(attention) ? queries * round_up(2 * keys, ROW_BYTES) : 0;
    *tiling =
        (struct tiling){row_tiles, keys, divide_up(v[2], keys), q[0] * q[1] * divide_up(q[2], queries),
                        queries * key_row + MIN(key_tiles, 2) * (keys * (key_row + value_row) + bias_bytes)};
    int64_t masks = (attention->has_bias ? 1 + (attention->bias.dims[2] > 1) : 0) + 2 * !!attention->has_keep;
    return tiling->shared_bytes <= target_shared_bytes(target) && (most_keys == 32 || 2 * keys > most_keys) &&
           row_tiles * (round_up(v[3], 32) / 2 + keys / 2 + words * masks * keys / 8) <= MOST_ACCUMULATORS &&
           (row_tiles == 1 || q[2] > ATTENTION_TILE_QUERIES);
}

static double estimate_blocks(const struct attention_description *attention, const struct target *target,
                              const struct tiling *tiling, const struct kernel_costs *costs)
{
    const int64_t *q = attention->q.dims, *v = attention->v.dims;
    double rows = (double)tiling->row_tiles, keys = (double)tiling->keys, width = (double)(q[3] + v[3]);
    double words = (double)element_words(attention);
    double tiles = attention->causal ? 0.5 + 0.5 * (double)tiling->key_tiles : (double)tiling->key_tiles;
    /* Shared memory gives a warp each fragment once for all its rows. */
    double tile_cycles = keys * (width * (rows + 1) * words * costs->attention_mma_cycles +
                                 rows * costs->attention_softmax_cycles) +
                         costs->attention_mma_tile_cycles;
    double compute = (double)divide_up(tiling->blocks, target->multiprocessors) * tiles * tile_cycles;
    double bytes = 2 * words * width * (double)(q[0] * (q[1] * q[2] + v[1] * v[2]));
    return costs->attention_launch_seconds +
           (tiles * costs->attention_key_tile_cycles + costs->attention_epilogue_cycles) / ATTENTION_HERTZ +
           hypot(compute / ATTENTION_HERTZ, bytes / costs->attention_bytes_per_second);
}

static double estimate(const struct attention_description *attention, const struct target *target,
                       const struct tiling *tiling, const struct kernel_costs *costs)
{
    struct tiling live = *tiling;
    int samples = count_live_samples(&attention->live);
    double seconds = 0;
    for (int i = 0; i < samples; i++) {
        struct attention_description part = live_attention_sample(attention, i);
        const int64_t *q = part.q.dims;
        if (attention->live.word) {
            live.key_tiles = divide_up(part.k.dims[2], tiling->keys);
            live.blocks = q[0] * q[1] * divide_up(q[2], tiling->row_tiles * ATTENTION_TILE_QUERIES);
        }
        seconds += estimate_blocks(&part, target, &live, costs) / samples;
    }
    return seconds;
}

static const char *definitions_of(const struct plan_step *step, const struct tiling *tiling,
                                  struct arena *arena)
{
    const struct definition definitions[] = {{"KEYS", tiling->keys},
                                             {"KEY_TILES", tiling->key_tiles},
                                             {"ROW_TILES", tiling->row_tiles},
                                             {"STAGES_BIAS", stages_bias(&step->attention)},
                                             {"GRID", tiling->blocks}};
    struct text text = {0};
    define_attention_step(&text, step);
    define_all(&text, definitions, COUNT_OF(definitions));
    return keep_text(&text, arena);
}

static void offer(const struct plan_step *step, const struct target *target, const struct kernel_costs *costs,
                  struct arena *arena, struct tensor_kernels *kernels)
{
    if (step->kind != STEP_ATTENTION || !target_has(target, GPU_ASYNC_COPY) ||
        !attention_suits_kernels(step, ATTENTION_WIDEST_HEAD) || !attention_has_small_heads(step))
        return;
    /* No backward step takes TF32. */
    if (element_words(&step->attention) > 1 && (step->attention.has_keep || step->attention.has_stats))
        return;
    for (int64_t row_tiles = 1; row_tiles <= 2; row_tiles++)
        for (int64_t most_keys = 32; most_keys <= 128; most_keys *= 2) {
            struct tiling tiling;
            if (!complete(&step->attention, target, row_tiles, most_keys, &tiling))
                continue;
            const char *name = arena_format(arena, "%s %dq x %dk", attention_mma_family.name,
                                            (int)row_tiles * ATTENTION_TILE_QUERIES, (int)tiling.keys);
            LIST_PUSH(kernels->list,
                      (struct tensor_kernel){name,
                                             definitions_of(step, &tiling, arena),
                                             "attention/attention_mma_kernel.cuh",
                                             {tiling.blocks, THREADS, tiling.shared_bytes},
                                             estimate(&step->attention, target, &tiling, costs)});
        }
}

const struct kernel_family attention_mma_family = {
    .name = "attention_mma", .stops_early = true, .offer = offer};
