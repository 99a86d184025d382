/* The family for attention's backward step over long sequences on sm_90. attention_two_pass_kernel.cuh has
 * its two kernels. */
#include "compiler/codegen/attention/attention_backward.h"
#include "compiler/codegen/wgmma/wgmma_source.h"

#include <math.h>

enum {
    HELD_ROWS = 64,
    SLICE_PANELS = 2, /* of dk and dv, that fit the registers */
    MOST_STAGES = 6,
    SPARE_REGISTERS = 32
};

struct tiling {
    int64_t warpgroups, registers, producer_registers, step;

    /* What follows from those. */
    int64_t panels, slices, slice_columns, query_parts, key_parts, blocks;
    int64_t stages, held_ahead, shared_bytes;
};

static int64_t statistics_bytes(const struct attention_description *attention, int64_t queries)
{
    return queries * (attention->has_offset ? 4 : 2) * (int64_t)sizeof(float);
}

static bool fit_shared_memory(const struct attention_description *attention, const struct target *target,
                              struct tiling *tiling)
{
    int64_t row_bytes = 2 * tiling->panels * WGMMA_ROW_BYTES;
    int64_t stage = tiling->step * row_bytes + statistics_bytes(attention, tiling->step);
    for (tiling->held_ahead = 2; tiling->held_ahead; tiling->held_ahead--) {
        int64_t rest = MBARRIER_BYTES + tiling->held_ahead * tiling->warpgroups * HELD_ROWS * row_bytes;
        tiling->stages = MIN((target_shared_bytes(target) - rest) / stage, MOST_STAGES);
        tiling->shared_bytes = rest + tiling->stages * stage;
        if (tiling->stages > tiling->held_ahead)
            return true;
    }
    return false;
}

static bool complete(const struct attention_description *attention, const struct target *target,
                     struct tiling *tiling)
{
    const int64_t *q = attention->q.dims, *k = attention->k.dims;
    int64_t panels = MAX(panels_of(&attention->k), panels_of(&attention->v));
    tiling->slices = divide_up(panels, SLICE_PANELS);
    tiling->panels = round_up(panels, tiling->slices);
    tiling->slice_columns = tiling->slices > 1 ? SLICE_PANELS * ATTENTION_PANEL_COLUMNS
                                               : round_up(MAX(q[3], attention->v.dims[3]), 32);
    tiling->query_parts = divide_up(round_up(q[2], tiling->step), tiling->warpgroups * HELD_ROWS);
    tiling->key_parts = divide_up(k[2], tiling->warpgroups * HELD_ROWS);
    tiling->blocks = MIN(k[0] * MAX(q[1] * tiling->query_parts, k[1] * tiling->key_parts * tiling->slices),
                         target->multiprocessors);
    int64_t masks = (attention->has_bias && attention->bias.dims[2] > 1) + (attention->has_keep != 0);
    return tiling->slice_columns + tiling->step + masks * tiling->step / 4 + SPARE_REGISTERS <=
               tiling->registers &&
           fit_shared_memory(attention, target, tiling);
}

/* An item's held rows meet `streamed` rows of each of its heads, in products of so many columns in all. */
struct pass {
    int64_t items, heads, streamed, columns;
};

static double pass_cycles(const struct attention_description *attention, const struct tiling *tiling,
                          struct pass pass, const struct kernel_costs *costs)
{
    double groups = (double)tiling->warpgroups, step = (double)tiling->step;
    double masks = (attention->has_bias && attention->bias.dims[2] > 1) + (attention->has_keep != 0);
    double products = wgmma_product_cycles((double)pass.columns / 16, tiling->step);
    double scores = step * (costs->two_pass_score_cycles + masks * costs->two_pass_mask_cycles);
    double step_cycles =
        groups * (costs->two_pass_product_share * products + scores) + costs->two_pass_step_cycles;
    double longest = (double)divide_up(pass.streamed, tiling->step);
    double usual = attention->causal ? fmin(longest, (longest + groups * HELD_ROWS / step) / 2) : longest;
    double waves = (double)divide_up(pass.items, tiling->blocks);
    double steps = attention->causal ? fmax(longest, usual * (double)pass.items / (double)tiling->blocks)
                                     : waves * longest;
    return steps * (double)pass.heads * step_cycles + waves * costs->two_pass_item_cycles;
}

static double estimate(const struct attention_description *attention, const struct tiling *tiling,
                       const struct kernel_costs *costs)
{
    const int64_t *q = attention->q.dims, *k = attention->k.dims;
    int64_t depths = q[3] + attention->v.dims[3];
    struct pass queries = {q[0] * q[1] * tiling->query_parts, 1, k[2],
                           depths + tiling->slices * tiling->slice_columns};
    struct pass keys = {k[0] * k[1] * tiling->key_parts * tiling->slices, q[1] / k[1], q[2],
                        depths + 2 * tiling->slice_columns};
    double cycles =
        pass_cycles(attention, tiling, queries, costs) + pass_cycles(attention, tiling, keys, costs);
    double bytes = 6 * (double)(q[0] * (q[1] * q[2] + k[1] * k[2])) * (double)depths;
    return 2 * costs->backward_launch_seconds +
           hypot(cycles / ATTENTION_HERTZ, bytes / costs->attention_bytes_per_second);
}

static int64_t box_rows(const struct tiling *tiling)
{
    return MIN(tiling->step, HELD_ROWS);
}

static const char *definitions_of(const struct plan_step *step, const struct tiling *tiling,
                                  struct arena *arena)
{
    const struct definition definitions[] = {
        {"STEP", tiling->step},
        {"BOX_ROWS", box_rows(tiling)},
        {"PANELS", tiling->panels},
        {"SLICES", tiling->slices},
        {"SLICE_COLUMNS", tiling->slice_columns},
        {"QUERY_PARTS", tiling->query_parts},
        {"KEY_PARTS", tiling->key_parts},
        {"WARPGROUPS", tiling->warpgroups},
        {"CONSUMER_REGISTERS", tiling->registers},
        {"PRODUCER_REGISTERS", tiling->producer_registers},
        {"GRID", tiling->blocks},
        {"STAGES", tiling->stages},
        {"HELD_AHEAD", tiling->held_ahead},
        {"SHARED_BYTES", tiling->shared_bytes},
    };
    struct text text = {0};
    define_attention_step(&text, step);
    define_all(&text, definitions, COUNT_OF(definitions));
    define_wgmma(&text, (struct wgmma_instruction){"MULTIPLY_ROWS", tiling->step});
    define_wgmma(&text, (struct wgmma_instruction){"MULTIPLY_FRAGMENTS", tiling->slice_columns,
                                                   .a_in_registers = true, .b_transposed = true});
    return keep_text(&text, arena);
}

static struct generated_launch launch_of(const struct attention_description *attention,
                                         const struct tiling *tiling)
{
    enum { Q, K, V, D_O = 4 };
    const int64_t *q = attention->q.dims, rows = box_rows(tiling);
    return (struct generated_launch){
        .blocks = tiling->blocks,
        .threads = (tiling->warpgroups + 1) * WARPGROUP_THREADS,
        .shared_bytes = tiling->shared_bytes,
        .workspace_bytes = statistics_bytes(attention, q[0] * q[1] * round_up(q[2], tiling->step)),
        .finish_blocks = tiling->blocks,
        .n_maps = 4,
        .maps = {attention_map(&attention->q, Q, rows), attention_map(&attention->d_o, D_O, rows),
                 attention_map(&attention->k, K, rows), attention_map(&attention->v, V, rows)}};
}

static void offer(const struct plan_step *step, const struct target *target, const struct kernel_costs *costs,
                  struct arena *arena, struct tensor_kernels *kernels)
{
    /* The registers are those of a consumer and of a producer thread, after setmaxnreg. */
    static const struct tiling tilings[] = {
        {3, 160, 32, 64}, {2, 232, 40, 128}, {2, 232, 40, 64}, {3, 160, 32, 32}, {2, 232, 40, 32}};
    const struct attention_description *attention = &step->attention;
    if (step->kind != STEP_ATTENTION_BACKWARD || !target_has(target, GPU_WGMMA) ||
        element_words(&step->attention) > 1 || !attention_suits_kernels(step, ATTENTION_WIDEST_HEAD) ||
        !attention_has_small_heads(step))
        return;
    for (size_t i = 0; i < COUNT_OF(tilings); i++) {
        struct tiling tiling = tilings[i];
        if (!complete(attention, target, &tiling))
            continue;
        const char *name = arena_format(arena, "%s %d x %d", attention_two_pass_family.name,
                                        (int)tiling.warpgroups * HELD_ROWS, (int)tiling.step);
        LIST_PUSH(kernels->list, (struct tensor_kernel){
                                     name, definitions_of(step, &tiling, arena),
                                     "attention/attention_two_pass_kernel.cuh", launch_of(attention, &tiling),
                                     estimate(attention, &tiling, costs), .uses_wgmma = true});
    }
}

const struct kernel_family attention_two_pass_family = {.name = "attention_two_pass", .offer = offer};
