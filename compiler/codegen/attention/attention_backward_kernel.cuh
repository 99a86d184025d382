/* The gradients of attention in one launch, without atomics. With p the probabilities, recomputed from the
 * forward step's log-sum-exp, and delta a query's dot product of o and d_o:
 *
 *     dv = (p * keep)ᵀ d_o      ds = p * (d_o vᵀ * keep - delta)      dk = SCALE dsᵀ q      dq = SCALE ds k
 *
 * A block takes whole heads of keys in turn, each in CHUNKS chunks of KEYS, the last chunk first. A task is
 * one chunk with one query head of its group. During a task the queries pass in stages of STAGE, and within
 * those in steps of STEP.
 *
 * Warp roles
 *     All warps load with cp.async (attention_backward_loads.cuh), a stage ahead. Each holds the
 *     accumulators of dk and dv for 16 keys. Their ds meet in shared memory, from where the warps compute
 *     dq one stage later. The products are in attention_backward_mma.cuh, or with USES_WGMMA in
 *     attention_backward_wgmma.cuh.
 *
 * Shared memory, in the tiles of attention_tiles.cuh. A stage's parity selects one of two.
 *     K_AT, V_AT          KEY_BUFFERS x KEY_TILE bytes each
 *     Q_AT, D_O_AT        2 x QUERY_TILE bytes each
 *     O_AT                QUERY_TILE bytes
 *     DS_AT               2 x KEYS rows of STAGE queries
 *     BIAS_AT, KEEP_AT    2 x MASK_TILE bytes each, if STAGED
 *     STATISTICS_AT       2 x the log-sum-exp and delta of STAGE queries
 *
 * Also given by attention_backward.c, beside what attention_step.cuh lists
 *     BIAS_FORM, KEEP_FORM    how the bias and the dropout mask are read: ABSENT; PER_KEY, the same for all
 *                             queries; STAGED through shared memory; or DIRECT from global memory
 *     WIDTH                   the larger depth, padded
 *     DQ_COLUMNS              the columns of dq that a warp computes at a time
 *     WARPS, BLOCKS, RESIDENT_BLOCKS */
#include "compiler/codegen/device/async_copy.cuh"
#include "compiler/codegen/device/global_memory.cuh"
#include "compiler/codegen/device/math.cuh"
#include "compiler/codegen/device/shared_memory.cuh"
#include "compiler/codegen/device/types.cuh"
#include "compiler/codegen/device/warp.cuh"

#include "compiler/codegen/attention/attention_step.cuh"

enum { THREADS = 32 * WARPS, STAGES = (QUERY_COUNT + STAGE - 1) / STAGE };

typedef struct {
    int head, chunk;
} task;

/* In causal attention, earlier queries see none of the chunk's keys. */
DEVICE int first_stage(int chunk)
{
    return CAUSAL ? least(chunk * KEYS / STAGE, STAGES - 1) : 0;
}

DEVICE task task_at(unsigned turn)
{
    task found = {(BLOCK + (int)(turn / (GROUP * CHUNKS)) * BLOCKS) * GROUP + (int)(turn % GROUP),
                  CHUNKS - 1 - (int)(turn / GROUP % CHUNKS)};
    return found;
}

#include "compiler/codegen/attention/attention_tiles.cuh"

#if USES_WGMMA
#include "compiler/codegen/attention/attention_backward_wgmma.cuh"
#else
#include "compiler/codegen/attention/attention_backward_mma.cuh"
#endif

#include "compiler/codegen/attention/attention_backward_loads.cuh"

/* One step's matrices, transposed: the warp's 16 keys by STEP queries. A thread has `key` and the eighth
 * after it. */
typedef float step_accumulators[STEP / 2];
typedef unsigned step_pairs[STEP / 4];

/* Turns the scores into p * keep, and d_o vᵀ into ds. */
DEVICE void differentiate_softmax(const context *given, int head, step_pairs probabilities, step_pairs ds,
                                  const step_accumulators scores, const step_accumulators dp,
                                  const step_pairs bias, const step_pairs keep, const float *key_bias,
                                  int query, int key, int parity)
{
    const int row = query & (STAGE - STEP);
    FOR_UNROLLED (group, STEP / 8) {
        ALIGNED float statistics[4];
        MOVE(16, statistics,
             shared_memory + (statistics_of(parity, 0) + 8 * (row + 8 * group + THREAD % 4 * 2)));
        FOR_UNROLLED (half, 2) {
            int pair = 2 * group + half;
            float p[2], d_score[2];
            EACH (2) {
                float score = scores[2 * pair + l], kept = KEEP_FORM ? unpack(keep[pair], l) : 1;
                if (BIAS_FORM)
                    score = rounded_at(
                        fmaf(score, SCALE, BIAS_FORM == PER_KEY ? key_bias[half] : unpack(bias[pair], l)),
                        offset_of(given, head, query + 8 * group + THREAD % 4 * 2 + l));
                p[l] = quick_exp2(fmaf(score, BIAS_FORM ? LOG2_E : SCALE * LOG2_E, -statistics[l]));
                if (CAUSAL && key - query - THREAD % 4 * 2 > 8 * (group - half) + l)
                    p[l] = 0;
                d_score[l] = p[l] * (dp[2 * pair + l] * kept - statistics[2 + l]);
                p[l] *= kept;
            }
            probabilities[pair] = pack(p[0], p[1]);
            ds[pair] = pack(d_score[0], d_score[1]);
        }
    }
}

/* Keys past the end get zeros, so that they add nothing to dq. */
DEVICE void share_ds(const step_pairs ds, int row, int key, int parity)
{
    int place = DS_AT + parity * KEYS * ROW_BYTES + place_of(THREAD / 32 * 16 + THREAD % 32 / 4, row / 8) +
                THREAD % 4 * 4;
    EACH (STEP / 4) {
        unsigned pair = KEY_COUNT % KEYS == 0 || key + l % 2 * 8 < KEY_COUNT ? ds[l] : 0;
        *(unsigned *)(shared_memory + ((place ^ l / 2 * 16) + l % 2 * 8 * ROW_BYTES)) = pair;
    }
}

DEVICE void store_bias_gradient(const context *given, const step_pairs ds, int head, int query, int key)
{
    EACH (STEP / 2) {
        int row = query + l / 4 * 8 + THREAD % 4 * 2 + l % 2, column = key + l / 2 % 2 * 8;
        if (row < QUERY_COUNT && column < KEY_COUNT)
            HEAD_OF(given->d_bias, D_BIAS, head)[row * D_BIAS_ROW + column] = (f16)(ds[l / 2] >> l % 2 * 16);
    }
}

/* STEP queries from `query` on meet the warp's keys, and add to dk and dv. */
DEVICE void take_step(const context *given, int head, int query, int key, const float *key_bias, int buffer,
                      int parity, float *dk, float *dv)
{
    int row = query & (STAGE - STEP), queries = Q_AT + parity * QUERY_TILE,
        gradients = D_O_AT + parity * QUERY_TILE;
    step_accumulators scores, dp;
    step_pairs bias, keep, probabilities, ds;
    start_products();
    multiply_rows(scores, given->warp, K_AT + buffer * KEY_TILE, queries, row);
    multiply_rows(dp, given->warp, V_AT + buffer * KEY_TILE, gradients, row);
    load_mask(bias, BIAS_FORM, BIAS_AT + parity * MASK_TILE, HEAD_OF(given->bias, BIAS, head), BIAS_ROW,
              BIAS_COLUMN, query, key);
    load_mask(keep, KEEP_FORM, KEEP_AT + parity * MASK_TILE, HEAD_OF(given->keep, KEEP, head), KEEP_ROW,
              KEEP_COLUMN, query, key);
    finish_products();
    EACH (STEP / 2)
        hold_accumulator(&scores[l]), hold_accumulator(&dp[l]);

    differentiate_softmax(given, head, probabilities, ds, scores, dp, bias, keep, key_bias, query, key,
                          parity);
    if (KEYS == 16 * WARPS || given->warp < KEYS / 16) {
        share_ds(ds, row, key, parity);
        if (HAS_BIAS_GRADIENT)
            store_bias_gradient(given, ds, head, query, key);
    }

    EACH (STEP / 4)
        hold_fragment(&probabilities[l]), hold_fragment(&ds[l]);
    start_products();
    multiply_fragments(dv, probabilities, gradients, row);
    multiply_fragments(dk, ds, queries, row);
    finish_products();
    EACH (WIDTH / 2)
        hold_accumulator(&dv[l]), hold_accumulator(&dk[l]);
}

/* Four warps share a stage's queries. The last four take the first columns, since they may have no keys. */
DEVICE void compute_dq(const context *given, task now, int stage, int buffer, int parity)
{
#pragma unroll 1
    for (int panel = (WARPS - 1 - given->warp) >> 2; panel < WIDTH / DQ_COLUMNS; panel += WARPS / 4) {
        int row = (given->warp & 3) * 16, column = panel * DQ_COLUMNS;
        if (!USES_WGMMA && (row >= STAGE || stage * STAGE + row >= QUERY_COUNT))
            continue;
        ALIGNED float dq[DQ_COLUMNS / 2];
        start_products();
        multiply_columns(dq, DS_AT + parity * KEYS * ROW_BYTES, row, K_AT + buffer * KEY_TILE, column);
        finish_products();
        EACH (DQ_COLUMNS / 2)
            hold_accumulator(&dq[l]);
        /* Between chunks, dq waits in the workspace, where a thread reads only what it wrote. */
        FOR_UNROLLED (i, CHUNKS > 1 ? DQ_COLUMNS / 8 : 0) {
            ALIGNED float earlier[4] = {0};
            float *partial = given->workspace +
                             (((i64)BLOCK * GROUP + now.head % GROUP) * STAGES + stage) * (STAGE * WIDTH) +
                             (column * STAGE + row * DQ_COLUMNS + 128 * i + THREAD % 32 * 4);
            if (now.chunk < CHUNKS - 1 && stage >= first_stage(now.chunk + 1))
                MOVE(16, earlier, partial);
            EACH (4)
                dq[4 * i + l] += earlier[l];
            if (now.chunk)
                MOVE(16, partial, dq + 4 * i);
        }
        if (!now.chunk)
            store_rows(HEAD_OF(given->dq, DQ, now.head), DQ_ROW, stage * STAGE + row + THREAD % 32 / 4,
                       QUERY_COUNT, column, DEPTH, dq, DQ_COLUMNS, SCALE);
    }
}

/* Passes all stages of queries by a task's keys, with one more round for the last stage's dq. Returns the
 * next stage's parity. */
DEVICE int run_stages(const context *given, unsigned turn, int key, int buffer, int parity, float *dk,
                      float *dv)
{
    const task now = task_at(turn);
    float key_bias[2];
    load_key_bias(key_bias, given->bias, now.head, key);
#pragma unroll 1
    for (int stage = first_stage(now.chunk);; stage++, parity ^= 1) {
        if (stage < STAGES) {
            async_copy_wait();
            prepare_statistics(given->warp, stage, parity);
        }
        publish_tiles();
        if (stage < STAGES)
            load_ahead(given, turn, stage, parity);
        if (stage > first_stage(now.chunk))
            compute_dq(given, now, stage - 1, buffer, !parity);
        if (stage == STAGES)
            return parity;
        if (USES_WGMMA || given->warp < KEYS / 16) {
#pragma unroll 1
            for (int query = stage * STAGE; query < least((stage + 1) * STAGE, QUERY_COUNT); query += STEP)
                take_step(given, now.head, query, key, key_bias, buffer, parity, dk, dv);
        }
    }
}

KERNEL(THREADS, RESIDENT_BLOCKS) heavy(OPERAND_PARAMETERS, float *workspace)
{
    const context given = {OPERAND_VALUES, workspace, warp_index()};
    await_producers();
    int parity = 0;
    load_queries(&given, task_at(0), first_stage(CHUNKS - 1), parity);
    float dk_accumulators[WIDTH / 2], dv_accumulators[WIDTH / 2];
#pragma unroll 1
    for (unsigned turn = 0; task_at(turn).head < ALL_HEADS; turn++) {
        task now = task_at(turn);
        int buffer = turn % KEY_BUFFERS, key = now.chunk * KEYS + THREAD / 32 * 16 + THREAD % 32 / 4;
        if (KEY_BUFFERS == 1)
            barrier(); /* the last task's keys have been read */
        if (KEY_BUFFERS == 1 || !turn)
            load_keys(&given, now, buffer, 0, KEYS);
        if (turn % GROUP == 0)
            EACH (WIDTH / 2)
                dk_accumulators[l] = dv_accumulators[l] = 0;
        parity = run_stages(&given, turn, key, buffer, parity, dk_accumulators, dv_accumulators);
        if (turn % GROUP == GROUP - 1 && given.warp < KEYS / 16) {
            store_rows(HEAD_OF(dk, DK, now.head), DK_ROW, key, KEY_COUNT, 0, DEPTH, dk_accumulators, WIDTH,
                       SCALE);
            store_rows(HEAD_OF(dv, DV, now.head), DV_ROW, key, KEY_COUNT, 0, VALUE_DEPTH, dv_accumulators,
                       WIDTH, 1);
        }
    }
}
