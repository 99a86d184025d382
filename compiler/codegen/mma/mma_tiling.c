/* What a tiling needs of a multiprocessor, and how long it should take. */
#include "compiler/codegen/live_count.h"
#include "compiler/codegen/mma/mma.h"

#include "runtime/include/mpc.h"

#include <math.h>

enum {
    MOST_REGISTERS = 240,
    SPARE_REGISTERS = 28, /* for addresses and indices */
    MOST_THREADS = 1536,  /* on a multiprocessor of any GPU that runs the family */
    LONGEST_RING = 9,
    LONGEST_ROLLED_RING = 4, /* a warp can wait for only so many groups of loads separately */
    MOST_SHARED_BYTES = 200 << 10
};

static int64_t shared_limit(const struct target *target)
{
    return MIN(target_shared_bytes(target), MOST_SHARED_BYTES);
}

static int64_t tile_rows(const struct mma_tiling *tiling)
{
    return 8 * (int64_t)tiling->x_groups * tiling->warps_m;
}

static int64_t tile_columns(const struct mma_tiling *tiling)
{
    return 8 * (int64_t)tiling->w_groups * tiling->warps_n;
}

static bool splits_k(const struct mma_tiling *tiling)
{
    return tiling->warps_k * tiling->cluster > 1;
}

/* The results that a thread finishes. */
static int thread_results(const struct mma_tiling *tiling)
{
    return (int)round_up(divide_up(tile_rows(tiling) * tile_columns(tiling), mma_threads(tiling)),
                         tiling->piece_columns);
}

/* A generated epilogue's operands are loaded with the residual, and held through the main loop. */
static int generated_registers(const struct mma_problem *problem, const struct mma_tiling *tiling)
{
    const struct generated_epilogue *epilogue = problem->generated;
    return !epilogue ? 0
                     : (int)divide_up(epilogue->row_registers * thread_results(tiling) +
                                          epilogue->column_registers * tiling->piece_columns,
                                      EPILOGUE_WIDEST);
}

static bool choose_ring(const struct mma_problem *problem, struct mma_tiling *tiling)
{
    int limit = (int)MIN(MOST_REGISTERS, GPU_REGISTER_FILE / round_up(mma_threads(tiling), 128) / 8 * 8);
    int per_step = 4 * (tiling->x_groups + (tiling->keeps_weights ? 0 : tiling->w_groups));
    int fixed = SPARE_REGISTERS + 2 * tiling->x_groups * (tiling->w_groups + 1 + problem->padded) +
                (problem->has_prologue ? 16 : 0) + (tiling->keeps_weights ? 8 : 2 * tiling->w_groups) +
                (problem->epilogue.has_residual ? thread_results(tiling) / (problem->f32_result ? 1 : 2) : 0);
    fixed += generated_registers(problem, tiling);
    int fitting = (limit - fixed) / per_step;
    tiling->ring =
        tiling->k_steps <= MIN(fitting, LONGEST_RING) ? tiling->k_steps : MIN(fitting, LONGEST_ROLLED_RING);
    tiling->registers =
        (int)round_up(MAX(fixed + tiling->ring * per_step, tiling->keeps_weights ? 96 : 0), 8);
    return tiling->ring >= MIN(tiling->k_steps, 2);
}

static void lay_out_shared_memory(const struct mma_problem *problem, struct mma_tiling *tiling)
{
    int64_t weights = 2 * tile_columns(tiling) * 32 * tiling->k_steps * tiling->warps_k;
    int64_t partial = 4 * tile_rows(tiling) * (tile_columns(tiling) + 4) * tiling->warps_k;
    tiling->prologue_at = tiling->keeps_weights ? weights : 0;
    tiling->partial_at = tiling->prologue_at + (problem->has_prologue ? 8 * problem->channels : 0);
    tiling->inbox_at = tiling->partial_at + (splits_k(tiling) ? partial : 0);
    tiling->shared_bytes =
        tiling->inbox_at +
        (tiling->cluster > 1 ? 4 * tile_rows(tiling) * tile_columns(tiling) * (tiling->cluster - 1) + 8 : 0);
}

/* A block that holds all of its weights takes several tiles as a persistent kernel, so that fewer blocks load
 * them. */
static void spread_tiles(const struct mma_problem *problem, const struct target *target,
                         struct mma_tiling *tiling)
{
    int threads = mma_threads(tiling);
    int64_t row_tiles = divide_up(problem->rows, tile_rows(tiling));
    int64_t others = problem->batch * divide_up(problem->columns, tile_columns(tiling)) * tiling->cluster;
    int64_t fitting =
        MIN(MIN(GPU_REGISTER_FILE / MAX(tiling->registers * threads, 1), MOST_THREADS / threads),
            (shared_limit(target) + GPU_RESERVED_SHARED_BYTES) /
                (tiling->shared_bytes + GPU_RESERVED_SHARED_BYTES));
    tiling->resident =
        (int)MAX(1, MIN(MIN(fitting, 16), divide_up(row_tiles * others, target->multiprocessors)));
    tiling->row_blocks = row_tiles;
    if (tiling->cluster == 1 && (tiling->keeps_weights || tiling->ring == tiling->k_steps)) {
        int64_t room = MAX(1, (int64_t)tiling->resident * target->multiprocessors / others);
        tiling->row_blocks = divide_up(row_tiles, divide_up(row_tiles, room));
    }
    tiling->blocks = tiling->row_blocks * others;
}

bool mma_complete(const struct mma_problem *problem, const struct target *target, struct mma_tiling *tiling)
{
    int64_t all_steps = divide_up(problem->k, 4 * (int64_t)mma_lane_k(problem)),
            slices = (int64_t)tiling->warps_k * tiling->cluster;
    tiling->k_steps = (int)divide_up(all_steps, slices);
    if (tiling->k_steps * (slices - 1) >= all_steps + (slices > 4 ? tiling->k_steps : 0) ||
        (tiling->cluster > 1 && !target_has(target, GPU_CLUSTERS)))
        return false;
    tiling->piece_columns = !splits_k(tiling) ? tiling->w_groups
                            : tile_rows(tiling) * tile_columns(tiling) > 2 * (int64_t)mma_threads(tiling) ? 4
                                                                                                          : 2;
    if (!choose_ring(problem, tiling))
        return false;
    lay_out_shared_memory(problem, tiling);
    spread_tiles(problem, target, tiling);
    return tiling->shared_bytes <= shared_limit(target) && tiling->blocks <= INT32_MAX;
}

/* The work of the busiest multiprocessor. */
struct workload {
    const struct mma_problem *problem;
    const struct mma_tiling *tiling;
    double blocks, together, waves; /* all of its blocks, and those at a time */
    double warps, tiles, results;   /* of a block, of a block, and of a tile */
    double early;                   /* the share of the weights that is loaded during the previous kernel */
};

static struct workload workload_of(const struct mma_problem *problem, const struct target *target,
                                   const struct mma_tiling *tiling, const struct kernel_costs *costs)
{
    /* A cluster lies within one GPC, which leaves some multiprocessors over. */
    int usable = tiling->cluster > 1 ? target->multiprocessors * 10 / 11 : target->multiprocessors;
    double held = tiling->keeps_weights ? 1 : (double)tiling->ring / tiling->k_steps;
    struct workload work = {problem, tiling, .blocks = (double)divide_up(tiling->blocks, usable)};
    work.together = fmin(work.blocks, tiling->resident);
    work.waves = ceil(work.blocks / work.together);
    work.warps = mma_threads(tiling) / 32.0;
    work.tiles = (double)divide_up(divide_up(problem->rows, tile_rows(tiling)), tiling->row_blocks);
    work.results = (double)(tile_rows(tiling) * tile_columns(tiling));
    work.early = problem->constant_weights ? costs->mma_early_weight_share * held / work.waves : 0;
    return work;
}

static double l2_cycles(const struct workload *work, int multiprocessors, const struct kernel_costs *costs)
{
    const struct mma_problem *problem = work->problem;
    const struct mma_tiling *tiling = work->tiling;
    double row_bytes = 64.0 * tiling->k_steps * tiling->warps_k;
    double x_bytes = row_bytes * (double)MIN(tile_rows(tiling), problem->rows) *
                     (problem->k > problem->channels ? costs->mma_window_miss_share : 1);
    double w_bytes = row_bytes * (double)tile_columns(tiling) * (1 - work->early);
    double y_bytes = work->results * (problem->epilogue.has_residual ? 4 : 2) * (1 + problem->f32_result);
    if (problem->generated)
        y_bytes += work->results * (problem->generated->loaded_bytes + problem->generated->stored_bytes -
                                    (problem->generated->keeps_result ? 0 : 2));
    double share =
        costs->mma_busy_bytes_per_cycle * multiprocessors / (double)MIN(tiling->blocks, multiprocessors);
    return work->blocks * (w_bytes + work->tiles * (x_bytes + y_bytes)) /
           fmin(costs->mma_lone_bytes_per_cycle, share);
}

/* L1's cycles for a group's K step. */
static double load_cycles(const struct mma_problem *problem, const struct mma_operand *operand, int64_t rows,
                          int groups, const struct kernel_costs *costs)
{
    double lane_k = mma_lane_k(problem);
    if (mma_is_k_major(problem, operand))
        return costs->mma_k_major_load_cycles;
    if (mma_has_row_vectors(problem, operand, rows, groups))
        return costs->mma_row_vector_load_cycles * lane_k / fmin(groups, lane_k);
    return costs->mma_element_load_cycles * lane_k;
}

/* Loads and shared memory use the same pipe. */
static double l1_cycles(const struct workload *work, const struct kernel_costs *costs)
{
    const struct mma_problem *problem = work->problem;
    const struct mma_tiling *tiling = work->tiling;
    double x = tiling->x_groups, w = tiling->w_groups, steps = tiling->k_steps;
    double w_loads = steps * w *
                     load_cycles(problem, &problem->w, problem->columns, tiling->w_groups, costs) *
                     (1 - work->early);
    double step = x * load_cycles(problem, &problem->x, problem->rows, tiling->x_groups, costs) +
                  (tiling->keeps_weights ? costs->mma_kept_weight_load_cycles * w : 0) +
                  (problem->has_prologue ? costs->mma_prologue_load_cycles : 0);
    double reduction =
        splits_k(tiling) ? work->results * tiling->warps_k / costs->mma_partial_sums_per_cycle : 0;
    return work->blocks * (work->warps * w_loads / (tiling->keeps_weights ? tiling->warps_m : 1) +
                           work->tiles * (work->warps * steps * step + reduction));
}

/* Of the busiest of the four warp schedulers. */
static double issue_cycles(const struct workload *work, const struct kernel_costs *costs)
{
    const struct mma_problem *problem = work->problem;
    const struct mma_tiling *tiling = work->tiling;
    double x = tiling->x_groups, w = tiling->w_groups;
    double rounded_groups = problem->math.dtype == MPC_F32 ? x + (tiling->keeps_weights ? 0 : w) : 0;
    double step = x * w * costs->mma_product_issue_cycles +
                  x * (problem->has_prologue ? costs->mma_prologue_issue_cycles : 0) +
                  x * (problem->padded ? costs->mma_padded_x_issue_cycles : costs->mma_x_issue_cycles) +
                  costs->mma_w_issue_cycles * w + costs->mma_tf32_issue_cycles * rounded_groups;
    double tile = tiling->k_steps * step + costs->mma_result_issue_cycles * thread_results(tiling);
    if (problem->generated)
        tile += (2 + problem->generated->instructions) * thread_results(tiling);
    return work->tiles * tile * ceil(work->warps * work->together / 4) * work->waves;
}

/* What a warp waits for: a load for each pass around its ring, the reductions, and its own instructions. */
static double latency_cycles(const struct workload *work, const struct kernel_costs *costs)
{
    const struct mma_tiling *tiling = work->tiling;
    double steps = tiling->k_steps;
    bool awaits_weights = tiling->keeps_weights && work->early < 0.5;
    double loads =
        ceil(steps / tiling->ring) * work->tiles + (awaits_weights ? costs->mma_kept_weight_latencies : 0);
    double in_block =
        splits_k(tiling) ? costs->mma_split_cycles + costs->mma_split_warp_cycles * tiling->warps_k : 0;
    double in_cluster = tiling->cluster > 1
                            ? costs->mma_cluster_cycles +
                                  work->results * (tiling->cluster - 1) / costs->mma_cluster_sums_per_cycle
                            : 0;
    double chains = costs->mma_chain_cycles * steps * work->tiles / (tiling->x_groups * tiling->w_groups);
    return work->waves *
           (costs->mma_load_latency_cycles * loads + work->tiles * in_block + in_cluster + chains);
}

/* Four limits, which overlap in part. */
static double estimate_rows(const struct mma_problem *problem, const struct target *target,
                            const struct mma_tiling *tiling, const struct kernel_costs *costs)
{
    struct workload work = workload_of(problem, target, tiling, costs);
    double l2 = l2_cycles(&work, target->multiprocessors, costs), l1 = l1_cycles(&work, costs);
    double issue = issue_cycles(&work, costs), latency = latency_cycles(&work, costs);
    double most = fmax(fmax(l2, l1), fmax(issue, latency));
    double cycles = most + costs->mma_unhidden_share * (l2 + l1 + issue + latency - most);
    double crowding = work.together * fmax(tiling->registers * work.warps * 32 / GPU_REGISTER_FILE,
                                           (double)tiling->shared_bytes / (double)shared_limit(target));
    return costs->mma_launch_seconds + (cycles + costs->mma_crowding_cycles * crowding) / GEMM_HERTZ;
}

double mma_estimate(const struct mma_problem *problem, const struct target *target,
                    const struct mma_tiling *tiling, const struct kernel_costs *costs)
{
    if (!problem->live.word)
        return estimate_rows(problem, target, tiling, costs);
    struct mma_problem part = *problem;
    struct mma_tiling live = *tiling;
    double seconds = 0;
    for (int i = 0; i < LIVE_SAMPLES; i++) {
        part.rows = live_sample(&problem->live, problem->rows, i);
        live.row_blocks = MIN(tiling->row_blocks, divide_up(part.rows, tile_rows(tiling)));
        live.blocks = tiling->blocks / tiling->row_blocks * live.row_blocks;
        seconds += estimate_rows(&part, target, &live, costs) / LIVE_SAMPLES;
    }
    return seconds;
}
