/* Fits the tiles of attention's backward step to the registers and the shared memory, and estimates their
 * time. */
#include "compiler/codegen/attention/attention_backward.h"

#include <math.h>

enum {
    ROW_BYTES = 2 * BACKWARD_PANEL,
    MOST_REGISTERS = 256,
    SPARE_REGISTERS = 32 /* for addresses and operands */
};

static enum mask_form form_of(bool present, const struct contraction_tensor *mask)
{
    return !present ? MASK_ABSENT : rows_start_at_multiples(mask, 8) ? MASK_STAGED : MASK_DIRECT;
}

static void lay_out_shared_memory(struct backward_tiling *tiling)
{
    int64_t panels = divide_up(tiling->width, BACKWARD_PANEL);
    tiling->key_tile = panels * tiling->keys * ROW_BYTES;
    tiling->query_tile = panels * tiling->stage * ROW_BYTES;
    tiling->mask_tile = divide_up(tiling->keys, BACKWARD_PANEL) * tiling->stage * ROW_BYTES;
    tiling->v_at = tiling->key_buffers * tiling->key_tile;
    tiling->q_at = 2 * tiling->v_at;
    tiling->d_o_at = tiling->q_at + 2 * tiling->query_tile;
    tiling->o_at = tiling->d_o_at + 2 * tiling->query_tile;
    tiling->ds_at = tiling->o_at + tiling->query_tile;
    tiling->bias_at = tiling->ds_at + 2 * tiling->keys * ROW_BYTES;
    tiling->keep_at = tiling->bias_at + (tiling->bias == MASK_STAGED ? 2 * tiling->mask_tile : 0);
    tiling->statistics_at = tiling->keep_at + (tiling->keep == MASK_STAGED ? 2 * tiling->mask_tile : 0);
    tiling->shared_bytes = tiling->statistics_at + 2 * tiling->stage * (int64_t)sizeof(float[2]);
}

bool backward_complete(const struct attention_description *attention, const struct target *target,
                       struct backward_tiling *tiling)
{
    const int64_t *q = attention->q.dims, *v = attention->v.dims;
    tiling->width = round_up(MAX(q[3], v[3]), tiling->uses_wgmma ? BACKWARD_PANEL : 32);
    tiling->chunks = divide_up(v[2], tiling->most_keys);
    tiling->keys = round_up(divide_up(v[2], tiling->chunks), 16);
    tiling->warps = round_up(tiling->keys / 16, 4);
    tiling->bias = attention->has_bias && !stride_of(&attention->bias, 2)
                       ? MASK_PER_KEY
                       : form_of(attention->has_bias, &attention->bias);
    tiling->keep = form_of(attention->has_keep, &attention->keep);
    tiling->stage = BACKWARD_STAGE;
    lay_out_shared_memory(tiling);
    if (tiling->shared_bytes > target_shared_bytes(target) && tiling->most_keys == 64 && tiling->width > 64 &&
        !tiling->uses_wgmma && tiling->key_buffers == 1) {
        tiling->stage /= 2;
        tiling->keep = tiling->bias == MASK_STAGED && tiling->keep ? MASK_DIRECT : tiling->keep;
        lay_out_shared_memory(tiling);
    }

    int64_t masks = (tiling->bias >= MASK_STAGED) + (tiling->keep >= MASK_STAGED);
    int64_t registers = tiling->width + tiling->step + masks * tiling->step / 4 + SPARE_REGISTERS;
    tiling->resident = MIN(GPU_REGISTER_FILE / (32 * tiling->warps * round_up(registers, 8)),
                           (target_shared_bytes(target) + GPU_RESERVED_SHARED_BYTES) /
                               (tiling->shared_bytes + GPU_RESERVED_SHARED_BYTES));
    tiling->blocks = MIN(v[0] * v[1], tiling->resident * target->multiprocessors);
    return tiling->resident && tiling->step <= tiling->stage && registers <= MOST_REGISTERS &&
           16 * tiling->warps == tiling->most_keys && (tiling->step == 16 || tiling->step < 2 * q[2]) &&
           (tiling->key_buffers == 1 || tiling->chunks > 1 || tiling->blocks < q[0] * q[1]);
}

/* The cycles that a step of a whole block takes from a multiprocessor: those of shared memory, which feeds
 * the products, and a part of the softmax's. */
static double step_cycles(const struct backward_tiling *tiling, const struct kernel_costs *costs)
{
    double step = (double)tiling->step, width = (double)tiling->width, warps = (double)tiling->warps;
    double per_score = costs->backward_score_instructions +
                       costs->backward_bias_instructions * (tiling->bias != MASK_ABSENT) +
                       costs->backward_keep_instructions * (tiling->keep != MASK_ABSENT) +
                       costs->backward_direct_mask_instructions *
                           ((tiling->bias == MASK_DIRECT) + (tiling->keep == MASK_DIRECT));
    double on_wgmma =
        warps * width * (costs->backward_wgmma_cycles + step / costs->backward_wgmma_queries_per_cycle);
    double on_mma = (double)tiling->keys * width *
                    (costs->backward_mma_cycles + step / costs->backward_mma_queries_per_cycle);
    return (tiling->uses_wgmma ? on_wgmma : on_mma) +
           costs->backward_unhidden_share * per_score * step * warps / 8;
}

/* The blocks of a multiprocessor take turns to be busy, but wait side by side. */
double backward_estimate(const struct attention_description *attention, const struct target *target,
                         const struct backward_tiling *tiling, const struct kernel_costs *costs)
{
    const int64_t *q = attention->q.dims, *v = attention->v.dims;
    int64_t heads = v[0] * v[1], group = q[1] / v[1];
    int64_t masks = (tiling->bias >= MASK_STAGED) + (tiling->keep >= MASK_STAGED);
    double visited = attention->causal ? 0.5 + 0.5 / (double)tiling->chunks : 1;
    double steps = visited * (double)divide_up(q[2], tiling->step);
    double stages = visited * (double)divide_up(q[2], tiling->stage);
    double busy = steps * step_cycles(tiling, costs) +
                  (double)(tiling->keys * tiling->width) / costs->backward_stored_elements_per_cycle +
                  (tiling->chunks > 1 ? costs->backward_carry_cycles * stages * (double)tiling->width : 0);
    double waiting = steps * costs->backward_step_latency_cycles * 4 / sqrt(4 * (double)tiling->warps) +
                     stages * costs->backward_stage_latency_cycles +
                     (tiling->key_buffers == 1 ? costs->backward_key_latency_cycles : 0);
    double cycles =
        (double)(tiling->chunks * group) * (busy * (double)divide_up(heads, target->multiprocessors) +
                                            waiting * (double)divide_up(heads, tiling->blocks));
    double bytes =
        (double)heads * (double)(4 * (group * q[2] + v[2]) * (q[3] + v[3]) + 2 * masks * group * q[2] * v[2]);
    return costs->backward_launch_seconds +
           hypot(cycles / ATTENTION_HERTZ, bytes / costs->backward_bytes_per_second);
}
