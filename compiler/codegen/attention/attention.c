/* Turns an attention step's tilings into definitions, tensor maps and launches. */
#include "compiler/codegen/attention/attention.h"

#include "compiler/codegen/wgmma/wgmma_source.h"
#include "runtime/plan/query.h"

enum { WARP_QUERIES = 16, MOST_PREFETCHED_KEYS = 256, VECTOR_BYTES = 16, WRAP = 1 << 30 };

/* Tensor maps are fixed, and the length is not. So an unpadded entry is placed to end where the map's rows
 * do, and TMA's own bounds end it. For the first entries, row 0 of the map then lies before the tensor, but a
 * load that fills with zeros faults unless the map's own address is valid. So the last axis goes back by WRAP
 * vectors, by wrapping around 2^64, and the one before it goes forward to any vector. */
static struct tensor_map tokens_map(const struct attention_description *attention,
                                    const struct contraction_tensor *tensor, int64_t operand, int64_t rows)
{
    struct tensor_map map = attention_map(tensor, operand, rows);
    if (attention->length.word) {
        map.dims[2] = INT32_MAX;
        map.stride_bytes[2] = VECTOR_BYTES;
        map.dims[3] = WRAP + 1;
        map.stride_bytes[3] = (int64_t)(UINT64_MAX / WRAP) + 1 - VECTOR_BYTES;
    }
    return map;
}

static bool maps_reach_tokens(const struct attention_description *attention)
{
    const struct contraction_tensor *tensors[] = {&attention->q, &attention->k, &attention->v, &attention->o};
    for (size_t i = 0; attention->length.word && i < COUNT_OF(tensors); i++)
        if (plan_extent(4, tensors[i]->dims, tensors[i]->strides) / (VECTOR_BYTES / 2) >= WRAP)
            return false;
    return true;
}

static struct generated_launch launch_of(const struct attention_description *attention,
                                         const struct attention_tiling *tiling)
{
    int64_t result = 3 + !!attention->has_bias + !!attention->has_offset + !!attention->has_keep;
    return (struct generated_launch){
        .blocks = tiling->blocks,
        .threads = (tiling->warpgroups + 1) * WARPGROUP_THREADS,
        .shared_bytes = tiling->shared_bytes,
        .n_maps = 4,
        .maps = {tokens_map(attention, &attention->q, 0, ATTENTION_TILE_QUERIES),
                 tokens_map(attention, &attention->k, 1, tiling->keys),
                 tokens_map(attention, &attention->v, 2, round_up(tiling->keys, 16)),
                 tokens_map(attention, &attention->o, result, WARP_QUERIES)}};
}

static const char *definitions_of(const struct plan_step *step, const struct attention_tiling *tiling,
                                  struct arena *arena)
{
    const struct attention_description *attention = &step->attention;
    const struct contraction_tensor *keep = &attention->keep;
    const struct definition definitions[] = {
        {"PREFETCHES_KEEP", attention->has_keep && keep->dims[3] <= MOST_PREFETCHED_KEYS &&
                                rows_start_at_multiples(keep, 8) && keep->strides[2] == keep->dims[3]},
        {"KEYS", tiling->keys},
        {"KEY_TILES", tiling->key_tiles},
        {"QUERY_TILES", tiling->query_tiles},
        {"PARTS", tiling->parts},
        {"WARPGROUPS", tiling->warpgroups},
        {"CONSUMER_REGISTERS", tiling->registers},
        {"PRODUCER_REGISTERS", tiling->producer_registers},
        {"GRID", tiling->blocks},
        {"STAGES", tiling->stages},
        {"QUERIES_AHEAD", tiling->queries_ahead},
        {"WRAP", WRAP},
        {"SHARED_BYTES", tiling->shared_bytes},
    };
    int64_t columns = round_up(attention->v.dims[3], 16);
    struct text text = {0};
    define_attention_step(&text, step);
    define_all(&text, definitions, COUNT_OF(definitions));
    define_wgmma(&text, (struct wgmma_instruction){"MULTIPLY_KEYS", tiling->keys});
    define_wgmma(&text, (struct wgmma_instruction){"MULTIPLY_VALUES", columns, .a_in_registers = true,
                                                   .b_transposed = true});
    return keep_text(&text, arena);
}

static void offer(const struct plan_step *step, const struct target *target, const struct kernel_costs *costs,
                  struct arena *arena, struct tensor_kernels *kernels)
{
    const struct attention_description *attention = &step->attention;
    if (!target_has(target, GPU_WGMMA) || step->kind != STEP_ATTENTION || !maps_reach_tokens(attention) ||
        element_words(&step->attention) > 1 || !attention_suits_kernels(step, ATTENTION_WIDEST_HEAD))
        return;
    struct attention_tiling tilings[ATTENTION_MOST_TILINGS];
    for (int i = 0, count = attention_tilings(attention, target, tilings); i < count; i++) {
        const struct attention_tiling *tiling = &tilings[i];
        const char *name = arena_format(arena, "%s %dq x %dk, %d groups", attention_family.name,
                                        (int)tiling->query_tiles * ATTENTION_TILE_QUERIES, (int)tiling->keys,
                                        (int)tiling->warpgroups);
        double seconds = attention_estimate_tiling(attention, tiling, costs);
        LIST_PUSH(kernels->list,
                  (struct tensor_kernel){name, definitions_of(step, tiling, arena),
                                         "attention/attention_kernel.cuh", launch_of(attention, tiling),
                                         seconds, .uses_wgmma = true});
    }
}

const struct kernel_family attention_family = {.name = "attention", .stops_early = true, .offer = offer};
