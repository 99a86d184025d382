/* What a tiling needs of a multiprocessor, and how long it should take. */
#include "compiler/codegen/multistage/multistage.h"

#include "compiler/codegen/live_count.h"
#include "runtime/plan/step_kind.h"

#include <math.h>

enum {
    MOST_REGISTERS = 255,
    SPARE_REGISTERS = 48, /* for addresses and indices */
    SCALAR_LOAD_REGISTERS = 24,
    MOST_RESIDENT = 4,
    MOST_WORKSPACE_BYTES = 32 << 20
};

static int element_bytes(const struct multistage_problem *problem)
{
    return (int)contraction_element_bytes(&problem->math);
}

static int64_t count_tiles(const struct multistage_problem *problem, const struct multistage_tiling *tiling)
{
    return divide_up(problem->rows, tiling->rows) * divide_up(problem->columns, tiling->columns) *
           problem->batch * problem->phases[0] * problem->phases[1];
}

/* Beside the accumulators, the main loop holds two K steps' fragments, and the epilogue a pass's operands. */
static int count_registers(const struct multistage_problem *problem, const struct multistage_tiling *tiling)
{
    int rows = tiling->rows / tiling->warps_m, columns = tiling->columns / tiling->warps_n;
    int fragments = contraction_is_strict(&problem->math) ? rows + 2 * columns : (rows + columns) / 2;
    if (element_bytes(problem) == 4) /* the addresses of floats that are loaded one by one */
        fragments += SCALAR_LOAD_REGISTERS * (!problem->a.k_major + !problem->b.k_major);
    int words = problem->f32_result ? 8 : 4, for_row = problem->epilogue.has_residual ? words : 0,
        for_column = words;
    if (problem->generated) {
        for_row += problem->generated->row_registers;
        for_column += problem->generated->column_registers;
    }
    return rows * columns / 32 + MAX(fragments, for_column + for_row * columns / 16) + SPARE_REGISTERS;
}

bool multistage_complete(const struct multistage_problem *problem, const struct target *target,
                         struct multistage_tiling *tiling)
{
    int64_t k_tiles = divide_up(problem->k * element_bytes(problem), tiling->k_bytes);
    int threads = 32 * tiling->warps_m * tiling->warps_n, registers = count_registers(problem, tiling);
    tiling->split_tiles = divide_up(k_tiles, tiling->splits);
    tiling->blocks = count_tiles(problem, tiling) * tiling->splits;
    tiling->shared_bytes = MAX((int64_t)tiling->stages * (tiling->rows + tiling->columns) * tiling->k_bytes,
                               (int64_t)sizeof(float) * 16 * tiling->warps_m * (tiling->columns + 8));
    tiling->workspace_bytes = tiling->splits > 1 ? (int64_t)sizeof(float) * tiling->splits * problem->batch *
                                                       problem->rows * problem->columns
                                                 : 0;
    tiling->resident = (int)MIN(MIN(GPU_REGISTER_FILE / (threads * round_up(registers, 8)), MOST_RESIDENT),
                                (target_shared_bytes(target) + GPU_RESERVED_SHARED_BYTES) /
                                    (tiling->shared_bytes + GPU_RESERVED_SHARED_BYTES));
    return tiling->resident > 0 && registers <= MOST_REGISTERS && tiling->blocks <= INT32_MAX &&
           tiling->split_tiles * (tiling->splits - 1) < k_tiles &&
           tiling->workspace_bytes <= MOST_WORKSPACE_BYTES &&
           (tiling->splits == 1 || problem->phases[0] * problem->phases[1] == 1);
}

/* For one stage: the longest of multiplying it, moving it through shared memory, and fetching it from L2. */
static double stage_cycles(const struct multistage_problem *problem, const struct multistage_tiling *tiling,
                           const struct kernel_costs *costs)
{
    double products = (double)tiling->rows * tiling->columns * tiling->k_bytes / element_bytes(problem);
    double rate = contraction_is_strict(&problem->math)
                      ? costs->multistage_fp32_products_per_cycle
                      : costs->multistage_products_per_cycle * 2 / element_bytes(problem);
    double copied = (double)(tiling->rows + tiling->columns) * tiling->k_bytes;
    double loaded =
        (double)(tiling->rows * tiling->warps_n + tiling->columns * tiling->warps_m) * tiling->k_bytes;
    return costs->multistage_barrier_cycles +
           fmax(fmax(products / rate, (copied + loaded) / costs->multistage_shared_bytes_per_cycle),
                copied / costs->multistage_load_bytes_per_cycle);
}

static double result_bytes(const struct multistage_problem *problem)
{
    const struct generated_epilogue *generated = problem->generated;
    int tensors = (!generated || generated->keeps_result) + (problem->epilogue.has_residual != 0);
    return tensors * (problem->f32_result ? 4 : 2) +
           (generated ? generated->loaded_bytes + generated->stored_bytes : 0);
}

/* Blocks that share a multiprocessor hide each other's latencies, but not each other's work. */
static double estimate_blocks(const struct multistage_problem *problem, const struct target *target,
                              const struct multistage_tiling *tiling, const struct kernel_costs *costs)
{
    double blocks = (double)divide_up(tiling->blocks, target->multiprocessors);
    double together = fmin(blocks, tiling->resident), results = (double)tiling->rows * tiling->columns;
    double stage = fmax(together * stage_cycles(problem, tiling, costs),
                        costs->multistage_load_latency_cycles / (tiling->stages - 1));
    double stored = results * (tiling->splits > 1 ? sizeof(float) : result_bytes(problem));
    double cycles = blocks / together * (double)tiling->split_tiles * stage +
                    ceil(blocks / together) * costs->multistage_block_cycles +
                    blocks * stored / costs->multistage_store_bytes_per_cycle;
    double seconds = costs->multistage_launch_seconds + cycles / GEMM_HERTZ;
    if (tiling->splits == 1)
        return seconds;
    double finished =
        (double)tiling->workspace_bytes * (1 + result_bytes(problem) / sizeof(float) / tiling->splits);
    return seconds + costs->multistage_launch_seconds +
           finished / target->multiprocessors / costs->multistage_store_bytes_per_cycle / GEMM_HERTZ;
}

double multistage_estimate(const struct multistage_problem *problem, const struct target *target,
                           const struct multistage_tiling *tiling, const struct kernel_costs *costs)
{
    struct multistage_problem part = *problem;
    struct multistage_tiling live = *tiling;
    int samples = count_live_samples(&problem->live);
    double seconds = 0;
    for (int i = 0; i < samples; i++) {
        part.rows = live_sample(&problem->live, problem->rows, i);
        live.blocks = count_tiles(&part, tiling) * tiling->splits;
        live.workspace_bytes = tiling->workspace_bytes / problem->rows * part.rows;
        seconds += estimate_blocks(&part, target, &live, costs) / samples;
    }
    return seconds;
}
