/* Searches the tilings, and writes the definitions that multistage_kernel.cuh is compiled with. */
#include "compiler/codegen/multistage/multistage.h"

#include "compiler/codegen/pairs.h"
#include "compiler/codegen/strides.h"
#include "compiler/codegen/template.h"
#include "runtime/include/mpc.h"
#include "runtime/plan/step_kind.h"

enum { FINISH_THREADS = 256, MOST_SPLITS = 256 };

/* Without windows the kernel still names these, as those of one pixel. */
static void define_windows(struct text *text, const struct multistage_problem *problem)
{
    static const struct contraction_tensor pixel = {{1, 1, 1, 1}};
    const struct conv_description plain = {.x = pixel, .w = pixel, .y = pixel, .groups = 1};
    const struct conv_description *conv = problem->has_windows ? &problem->conv : &plain;
    bool of_data = conv->direction == CONV_DATA;
    const struct contraction_tensor *image = of_data ? &conv->y : &conv->x,
                                    *grid = of_data ? &conv->x : &conv->y;
    const struct definition definitions[] = {
        {"WINDOWS", problem->has_windows ? 1 + conv->direction : 0},
        {"IMAGE_H", image->dims[2]},
        {"IMAGE_W", image->dims[3]},
        {"IMAGE_STRIDE", stride_of(image->dims[0], image->strides[0])},
        {"LINE_STRIDE", stride_of(image->dims[2], image->strides[2])},
        {"PIXEL_STRIDE", stride_of(image->dims[3], image->strides[3])},
        {"CHANNELS", image->dims[1] / conv->groups},
        {"PHASES_H", problem->phases[0]},
        {"PHASES_W", problem->phases[1]},
        {"GRID_H", divide_up(grid->dims[2], problem->phases[0])},
        {"GRID_W", divide_up(grid->dims[3], problem->phases[1])},
        {"STEP_H", of_data ? 1 : conv->stride[0]},
        {"STEP_W", of_data ? 1 : conv->stride[1]},
        {"WINDOW_H", conv->w.dims[2]},
        {"WINDOW_W", conv->w.dims[3]},
        {"TAP_H", of_data ? -conv->dilation[0] : conv->dilation[0]},
        {"TAP_W", of_data ? -conv->dilation[1] : conv->dilation[1]},
        {"PAD_H", conv->before[0]},
        {"PAD_W", conv->before[1]},
        {"RESULT_H", grid->dims[2]},
        {"RESULT_W", grid->dims[3]},
        {"FILTER_LINE", conv->w.dims[3] * conv->w.dims[1]},
        {"FILTER_TAP", conv->w.dims[1]},
    };
    define_all(text, definitions, COUNT_OF(definitions));
}

static bool is_filter_gradient(const struct multistage_problem *problem)
{
    return problem->conv.direction == CONV_FILTER;
}

static void define_problem(struct text *text, const struct multistage_problem *problem)
{
    const struct template_operand operands[] = {
        {"const element", "first", true},
        {"const element", "second", true},
        {"const result", "bias", problem->epilogue.has_bias},
        {"const result", "residual", problem->epilogue.has_residual},
        {"const float", "rescale", problem->factors.has_rescale},
        {"result", "y", true},
    };
    const struct definition definitions[] = {
        {"BF16", problem->math.dtype == MPC_BF16},
        {"F32_OPERANDS", problem->math.dtype == MPC_F32},
        {"STRICT", contraction_is_strict(&problem->math)},
        {"F32_RESULT", problem->f32_result},
        {"BATCH", problem->batch},
        {"ROWS", problem->rows},
        {"COLUMNS", problem->columns},
        {"K", problem->k},
        {"VECTOR", problem->vector},
        {"GROUPED", problem->conv.groups > 0},
        {"A_BATCH", problem->a.batch_stride},
        {"A_ROW", problem->a.row_stride},
        {"A_K", problem->a.k_stride},
        {"A_K_MAJOR", problem->a.k_major},
        {"B_BATCH", problem->b.batch_stride},
        {"B_ROW", problem->b.row_stride},
        {"B_K", problem->b.k_stride},
        {"B_K_MAJOR", problem->b.k_major},
        {"Y_BATCH", problem->y.batch_stride},
        {"Y_ROW", problem->y.row_stride},
        {"SWAPPED", is_filter_gradient(problem)},
    };
    define_all(text, definitions, COUNT_OF(definitions));
    define_factors(text, &problem->factors);
    define_windows(text, problem);
    define_epilogue(text, &problem->epilogue);
    define_live_operands(text, operands, COUNT_OF(operands), &problem->live);
    define_generated_epilogue(text, problem->generated, problem->vector);
}

struct tensor_kernel multistage_kernel(const struct multistage_problem *problem,
                                       const struct multistage_tiling *tiling, struct arena *arena)
{
    const struct definition definitions[] = {
        {"TILE_ROWS", tiling->rows},        {"TILE_COLUMNS", tiling->columns},
        {"WARPS_M", tiling->warps_m},       {"WARPS_N", tiling->warps_n},
        {"K_BYTES", tiling->k_bytes},       {"STAGES", tiling->stages},
        {"SPLITS", tiling->splits},         {"SPLIT_TILES", tiling->split_tiles},
        {"FINISH_THREADS", FINISH_THREADS}, {"RESIDENT_BLOCKS", tiling->resident},
    };
    struct text text = {0};
    define_problem(&text, problem);
    define_all(&text, definitions, COUNT_OF(definitions));
    int64_t vectors =
        tiling->splits > 1 ? problem->batch * problem->rows * problem->columns / problem->vector : 0;
    return (struct tensor_kernel){
        arena_format(arena, "%s %dx%d, warps %dx%d, %d stages of %d bytes, %d split%s",
                     multistage_family.name, tiling->rows, tiling->columns, tiling->warps_m, tiling->warps_n,
                     tiling->stages, tiling->k_bytes, tiling->splits, tiling->splits == 1 ? "" : "s"),
        keep_text(&text, arena),
        "multistage/multistage_kernel.cuh",
        {.blocks = tiling->blocks,
         .threads = (int64_t)32 * tiling->warps_m * tiling->warps_n,
         .shared_bytes = tiling->shared_bytes,
         .workspace_bytes = tiling->workspace_bytes,
         .finish_blocks = divide_up(vectors, FINISH_THREADS),
         .finish_threads = vectors ? FINISH_THREADS : 0},
        tiling->seconds};
}

/* Of one tile and pipeline, the split with the best estimate. False if none fits. */
static bool choose_splits(const struct multistage_problem *problem, const struct target *target,
                          struct multistage_tiling *best)
{
    struct multistage_tiling tiling = *best;
    bool found = false;
    for (tiling.splits = 1; tiling.splits <= MOST_SPLITS; tiling.splits += 1 + tiling.splits / 8) {
        if (!multistage_complete(problem, target, &tiling))
            continue;
        tiling.seconds = multistage_estimate(problem, target, &tiling, &fitted_costs);
        if (!found || tiling.seconds < best->seconds)
            *best = tiling;
        found = true;
    }
    return found;
}

/* Where wgmma and the libraries are at hand, one of them is faster, unless the library must run
 * padded. The epilogue has no sums, gates or pools,
 * and a filter gradient's rows are not a generated epilogue's. */
static bool is_wanted(const struct multistage_problem *problem, const struct target *target)
{
    const struct generated_epilogue *epilogue = problem->generated;
    return target_has(target, GPU_ASYNC_COPY) &&
           (target->no_libraries || !((target_has(target, GPU_WGMMA) && !problem->live.word) ||
                                      contraction_is_strict(&problem->math))) &&
           (!epilogue || (epilogue->sources[problem->vector] && !epilogue->sums &&
                          epilogue_reads(epilogue) == 1 && !is_filter_gradient(problem)));
}

static bool has_wgmma(const struct tensor_kernels *kernels)
{
    for (size_t i = 0; i < kernels->list.count; i++)
        if (kernels->list.items[i].uses_wgmma)
            return true;
    return false;
}

static void offer_fused(const struct plan_step *step, const struct generated_epilogue *epilogue,
                        const struct target *target, const struct kernel_costs *costs, struct arena *arena,
                        struct tensor_kernels *kernels)
{
    /* rows, columns, and warps along each */
    static const struct multistage_tiling tiles[] = {
        {128, 256, 2, 4}, {256, 128, 4, 2}, {128, 128, 2, 2}, {128, 128, 2, 4}, {256, 64, 4, 1},
        {128, 64, 2, 2},  {64, 128, 1, 4},  {64, 64, 2, 2},   {128, 32, 4, 1},  {32, 128, 1, 4}};
    struct multistage_problem problem;
    if (has_wgmma(kernels) || !multistage_problem_of(step, &problem))
        return;
    problem.generated = epilogue;
    for (size_t i = 0; i < 2 * COUNT_OF(tiles) && is_wanted(&problem, target); i++) {
        struct multistage_tiling tiling = tiles[i / 2];
        tiling.k_bytes = i % 2 ? 128 : 64;
        tiling.stages = i % 2 ? 3 : 4;
        if (!choose_splits(&problem, target, &tiling))
            continue;
        tiling.seconds = multistage_estimate(&problem, target, &tiling, costs);
        LIST_PUSH(kernels->list, multistage_kernel(&problem, &tiling, arena));
    }
}

static void offer(const struct plan_step *step, const struct target *target, const struct kernel_costs *costs,
                  struct arena *arena, struct tensor_kernels *kernels)
{
    offer_fused(step, NULL, target, costs, arena, kernels);
}

const struct kernel_family multistage_family = {.name = "multistage",
                                                .takes_8_bits = true,
                                                .stops_early = true,
                                                .offer = offer,
                                                .offer_fused = offer_fused};
