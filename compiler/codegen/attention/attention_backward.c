/* Lists the tilings of attention's backward step, and writes the definitions that its kernel is compiled
 * with. */
#include "compiler/codegen/attention/attention_backward.h"

#include "compiler/codegen/wgmma/wgmma_source.h"

#include <stdlib.h>

enum { OFFERED = 6 /* with each kind of instruction */, WIDEST_HEAD = 128 };

static void define_sizes(struct text *text, const struct backward_tiling *tiling)
{
    const struct definition definitions[] = {
        {"ABSENT", MASK_ABSENT},
        {"PER_KEY", MASK_PER_KEY},
        {"STAGED", MASK_STAGED},
        {"DIRECT", MASK_DIRECT},
        {"BIAS_FORM", tiling->bias},
        {"KEEP_FORM", tiling->keep},
        {"USES_WGMMA", tiling->uses_wgmma},
        {"WIDTH", tiling->width},
        {"KEYS", tiling->keys},
        {"CHUNKS", tiling->chunks},
        {"STAGE", tiling->stage},
        {"STEP", tiling->step},
        {"DQ_COLUMNS", tiling->uses_wgmma ? BACKWARD_PANEL : 32},
        {"WARPS", tiling->warps},
        {"RESIDENT_BLOCKS", tiling->resident},
        {"BLOCKS", tiling->blocks},
        {"KEY_BUFFERS", tiling->key_buffers},
        {"KEY_TILE", tiling->key_tile},
        {"QUERY_TILE", tiling->query_tile},
        {"MASK_TILE", tiling->mask_tile},
        {"SHARED_BYTES", tiling->shared_bytes},
        {"K_AT", 0},
        {"V_AT", tiling->v_at},
        {"Q_AT", tiling->q_at},
        {"D_O_AT", tiling->d_o_at},
        {"O_AT", tiling->o_at},
        {"DS_AT", tiling->ds_at},
        {"BIAS_AT", tiling->bias_at},
        {"KEEP_AT", tiling->keep_at},
        {"STATISTICS_AT", tiling->statistics_at},
    };
    define_all(text, definitions, COUNT_OF(definitions));
}

static const char *definitions_of(const struct plan_step *step, const struct backward_tiling *tiling,
                                  struct arena *arena)
{
    const struct wgmma_instruction products[] = {
        {"ROWS_BY_ROWS", tiling->step},
        {"REGISTERS_BY_COLUMNS", BACKWARD_PANEL, .a_in_registers = true, .b_transposed = true},
        {"COLUMNS_BY_COLUMNS", BACKWARD_PANEL, .a_transposed = true, .b_transposed = true},
    };
    struct text text = {0};
    define_attention_step(&text, step);
    define_sizes(&text, tiling);
    for (size_t i = 0; tiling->uses_wgmma && i < COUNT_OF(products); i++)
        define_wgmma(&text, products[i]);
    return keep_text(&text, arena);
}

static struct tensor_kernel kernel_of(const struct plan_step *step, const struct backward_tiling *tiling,
                                      double seconds, struct arena *arena)
{
    const int64_t *q = step->attention.q.dims, group = q[1] / step->attention.k.dims[1];
    int64_t partial_sums = tiling->blocks * group * round_up(q[2], BACKWARD_STAGE) * tiling->width;
    return (struct tensor_kernel){
        arena_format(arena, "%s %s, %d keys x %d queries%s", attention_backward_family.name,
                     tiling->uses_wgmma ? "wgmma" : "mma", (int)tiling->keys, (int)tiling->step,
                     tiling->key_buffers > 1 ? ", keys ahead" : ""),
        definitions_of(step, tiling, arena),
        "attention/attention_backward_kernel.cuh",
        {.blocks = tiling->blocks,
         .threads = 32 * tiling->warps,
         .shared_bytes = tiling->shared_bytes,
         .cluster = 1,
         .workspace_bytes = tiling->chunks > 1 ? partial_sums * (int64_t)sizeof(float) : 0},
        seconds,
        tiling->uses_wgmma};
}

static int compare_estimates(const void *a, const void *b)
{
    double first = ((const struct backward_tiling *)a)->seconds,
           second = ((const struct backward_tiling *)b)->seconds;
    return (first > second) - (first < second);
}

static void offer_best(const struct plan_step *step, const struct target *target, bool uses_wgmma,
                       const struct kernel_costs *costs, struct arena *arena, struct tensor_kernels *kernels)
{
    LIST(struct backward_tiling) tilings = {0};
    for (int64_t keys = 64; keys <= 256; keys += 64)
        for (int64_t queries = 16; queries <= BACKWARD_STAGE; queries *= 2)
            for (int64_t buffers = 1; buffers <= 2; buffers++) {
                struct backward_tiling tiling = {uses_wgmma, keys, queries, buffers};
                if (!backward_complete(&step->attention, target, &tiling))
                    continue;
                tiling.seconds = backward_estimate(&step->attention, target, &tiling, &fitted_costs);
                LIST_PUSH(tilings, tiling);
            }
    if (!tilings.count)
        return;
    qsort(tilings.items, tilings.count, sizeof *tilings.items, compare_estimates);
    for (size_t i = 0; i < MIN(tilings.count, OFFERED); i++) {
        double seconds = backward_estimate(&step->attention, target, &tilings.items[i], costs);
        LIST_PUSH(kernels->list, kernel_of(step, &tilings.items[i], seconds, arena));
    }
    free(tilings.items);
}

static void offer(const struct plan_step *step, const struct target *target, const struct kernel_costs *costs,
                  struct arena *arena, struct tensor_kernels *kernels)
{
    if (step->kind != STEP_ATTENTION_BACKWARD || !target_has(target, GPU_ASYNC_COPY) ||
        element_words(&step->attention) > 1 || !attention_suits_kernels(step, WIDEST_HEAD) ||
        !attention_has_small_heads(step))
        return;
    offer_best(step, target, false, costs, arena, kernels);
    if (target_has(target, GPU_WGMMA))
        offer_best(step, target, true, costs, arena, kernels);
}

const struct kernel_family attention_backward_family = {.name = "attention_backward", .offer = offer};
