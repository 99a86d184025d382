#include "compiler/codegen/wgmma/wgmma_generated.h"

#include "compiler/codegen/template.h"

enum {
    /* Of a consumer's 232 registers. The rest hold one row's values, addresses and indices. */
    MOST_HELD_REGISTERS = 176,
    RING_REGISTERS = 32,
    /* Rows with so many instructions for each element take long enough to hide a load behind few of them. */
    HEAVY_INSTRUCTIONS = 12,
    MOST_FINISH_BLOCKS = 64,
    MOST_FINISH_SLICES = 256,
    MOST_FINISH_THREADS = 1024,
    FINISH_PARTS = 4 /* that a thread of the second kernel adds, if there are threads enough */
};

static int rows_ahead(const struct generated_epilogue *epilogue)
{
    if (!epilogue->row_registers)
        return 2;
    int most = epilogue->instructions >= HEAVY_INSTRUCTIONS ? 4 : 8;
    return MAX(1, MIN(RING_REGISTERS / epilogue->row_registers, most));
}

/* 0 where subtiles cross segments. */
static int64_t segment_parts(const struct wgmma_problem *problem, const struct wgmma_tiling *tiling)
{
    int64_t rows = problem->generated->segment_rows, image = problem->out.size[0] * problem->out.size[1];
    if (tiling->input == INPUT_PATCH)
        return rows % image || wgmma_phases(problem) > 1
                   ? 0
                   : rows / image * divide_up(problem->out.size[0], tiling->patch.size[0]) *
                         divide_up(problem->out.size[1], tiling->patch.size[1]);
    return rows == wgmma_pixels(problem) || rows % tiling->warpgroup_pixels == 0
               ? divide_up(rows, tiling->warpgroup_pixels)
               : 0;
}

static bool holds_whole_windows(const struct wgmma_problem *problem, const struct wgmma_tiling *tiling)
{
    const int *window = problem->generated->window;
    return window[0] * window[1] == 1 ||
           (tiling->input == INPUT_PATCH && wgmma_phases(problem) == 1 &&
            tiling->patch.size[0] % window[0] == 0 && tiling->patch.size[1] % window[1] == 0);
}

bool wgmma_generated_fits(const struct wgmma_problem *problem, const struct wgmma_tiling *tiling)
{
    const struct generated_epilogue *epilogue = problem->generated;
    if (tiling->narrows)
        return true;
    int64_t waiting = wgmma_accumulators(tiling) / tiling->subtiles * (tiling->subtiles - 1);
    int held = rows_ahead(epilogue) * epilogue->row_registers + epilogue->column_registers +
               8 * (epilogue->sums + epilogue->has_moments + epilogue_reads(epilogue) - 1);
    return waiting + held <= MOST_HELD_REGISTERS && holds_whole_windows(problem, tiling) &&
           (!epilogue->sums || segment_parts(problem, tiling));
}

int64_t wgmma_generated_shared_bytes(const struct wgmma_problem *problem, const struct wgmma_tiling *tiling)
{
    int64_t warps = 4 * tiling->consumers.count * tiling->consumers.warpgroups;
    return warps * problem->generated->sums * tiling->subtile_channels * (int64_t)sizeof(float);
}

double wgmma_generated_cycles(const struct wgmma_problem *problem, const struct wgmma_tiling *tiling,
                              const struct kernel_costs *costs)
{
    const struct generated_epilogue *epilogue = problem->generated;
    if (tiling->narrows)
        return costs->wgmma_narrowing_cycles * (1 + wgmma_has_narrow_residual(problem, tiling));
    int waits = (epilogue->row_registers || epilogue->column_registers) + (epilogue->sums > 0);
    double subtile = costs->wgmma_generated_subtile_cycles + waits * costs->wgmma_generated_latency_cycles;
    double element = costs->wgmma_generated_element_cycles +
                     costs->wgmma_generated_instruction_cycles * epilogue->instructions;
    return element / epilogue_reads(epilogue) +
           subtile * (double)tiling->subtiles / (double)wgmma_accumulators(tiling);
}

double wgmma_generated_traffic(const struct wgmma_problem *problem, const struct wgmma_tiling *tiling)
{
    const struct generated_epilogue *epilogue = problem->generated;
    if (tiling->narrows) /* TMA loads the residual */
        return epilogue->stored_bytes / 2;
    return epilogue->keeps_result +
           (epilogue->loaded_bytes + epilogue->stored_bytes) / 2 / epilogue_reads(epilogue);
}

/* Whole groups, and few enough that many multiprocessors share the loads. */
static int64_t finish_columns(const struct wgmma_problem *problem)
{
    const struct generated_epilogue *epilogue = problem->generated;
    int64_t all = wgmma_pixels(problem) / epilogue->segment_rows * problem->out.channels;
    int64_t columns = epilogue->group_columns;
    while (columns % 8 && (columns == 1 || all / columns > MOST_FINISH_BLOCKS))
        columns *= 2;
    return columns;
}

/* A power of two, which makes whole warps where it can. */
static int64_t finish_slices(const struct wgmma_problem *problem, const struct wgmma_tiling *tiling)
{
    int64_t slices = 1, columns = finish_columns(problem);
    while ((slices * columns % 32 || slices * FINISH_PARTS < segment_parts(problem, tiling)) &&
           slices < MOST_FINISH_SLICES && 2 * slices * columns <= MOST_FINISH_THREADS)
        slices *= 2;
    return slices;
}

/* The kernel's parameter for one of the epilogue's operands, or null for -1. */
static void define_parameter(struct text *text, const char *name, int operand)
{
    text_format(text, "#define HAS_%s %d\n", name, operand >= 0);
    text_format(text, operand >= 0 ? "#define %s p%d\n" : "#define %s 0\n", name, operand);
}

static void define_narrowing(struct text *text, const struct epilogue_narrowing *narrowing)
{
    text_format(text, "#define NARROW_SCALE %af\n#define NARROW_RESIDUAL_SCALE %af\n#define NARROW_RELU %d\n",
                narrowing->scale, narrowing->residual_scale, narrowing->has_relu);
    define_parameter(text, "NARROW_CENTRES", narrowing->centres);
    define_parameter(text, "NARROW_FLAGS", narrowing->flags);
}

void wgmma_define_generated(struct text *text, const struct wgmma_problem *problem,
                            const struct wgmma_tiling *tiling)
{
    const struct generated_epilogue *epilogue = problem->generated;
    const struct definition rows[] = {{"IMAGES", problem->images}, {"ROWS_AHEAD", rows_ahead(epilogue)}};
    define_all(text, rows, COUNT_OF(rows));
    if (tiling->narrows)
        define_narrowing(text, &epilogue->narrowing);
    if (epilogue->sums) {
        const struct definition sums[] = {
            {"SUM_COLUMNS", problem->out.channels},
            {"GROUP_COLUMNS", epilogue->group_columns},
            {"SEGMENT_PARTS", segment_parts(problem, tiling)},
            {"FINISH_COLUMNS", finish_columns(problem)},
            {"FINISH_SLICES", finish_slices(problem, tiling)},
        };
        define_all(text, sums, COUNT_OF(sums));
    }
}

void wgmma_launch_generated(const struct wgmma_problem *problem, const struct wgmma_tiling *tiling,
                            struct generated_launch *launch)
{
    const struct generated_epilogue *epilogue = problem->generated;
    if (!epilogue->sums)
        return;
    int64_t segments = wgmma_pixels(problem) / epilogue->segment_rows, columns = problem->out.channels;
    launch->workspace_bytes =
        segments * segment_parts(problem, tiling) * epilogue->sums * columns * (int64_t)sizeof(double);
    launch->finish_blocks = segments * columns / finish_columns(problem);
    launch->finish_threads = finish_columns(problem) * finish_slices(problem, tiling);
}
