/* Searches the tilings, and writes the definitions that mma_kernel.cuh is compiled with. */
#include "compiler/codegen/mma/mma.h"

#include "compiler/codegen/pairs.h"
#include "compiler/codegen/template.h"
#include "runtime/include/mpc.h"

#include <stdlib.h>
#include <string.h>

enum { OFFERED = 48, FEWEST_WARPS = 2, MOST_WARPS = 18 };

static void define_windows(struct text *text, const struct conv_description *conv)
{
    const int64_t *x = conv->x.dims, *w = conv->w.dims, *y = conv->y.dims;
    const struct definition definitions[] = {
        {"IN_H", x[2]},
        {"IN_W", x[3]},
        {"OUT_H", y[2]},
        {"OUT_W", y[3]},
        {"WINDOW_H", w[2]},
        {"WINDOW_W", w[3]},
        {"STRIDE_H", conv->stride[0]},
        {"STRIDE_W", conv->stride[1]},
        {"DILATION_H", conv->dilation[0]},
        {"DILATION_W", conv->dilation[1]},
        {"PAD_H", conv->before[0]},
        {"PAD_W", conv->before[1]},
        {"X_IMAGE", x[0] > 1 ? conv->x.strides[0] : 0},
        {"X_LINE", x[2] > 1 ? conv->x.strides[2] : 0},
    };
    define_all(text, definitions, COUNT_OF(definitions));
}

static void define_problem(struct text *text, const struct mma_problem *problem)
{
    const struct template_operand operands[] = {
        {"const element", "x", true},
        {"const element", "w", true},
        {"const result", "bias", problem->epilogue.has_bias},
        {"const result", "residual", problem->epilogue.has_residual},
        {"const float", "scale", problem->has_prologue},
        {"const float", "shift", problem->has_prologue},
        {"const float", "rescale", problem->factors.has_rescale},
        {"result", "y", true},
    };
    const struct definition definitions[] = {
        {"BF16", problem->math.dtype == MPC_BF16},
        {"F32_OPERANDS", problem->math.dtype == MPC_F32},
        {"F32_RESULT", problem->f32_result},
        {"BATCH", problem->batch},
        {"ROWS", problem->rows},
        {"COLUMNS", problem->columns},
        {"K", problem->k},
        {"CHANNELS", problem->channels},
        {"X_BATCH", problem->x.batch_stride},
        {"X_ROW", problem->x.row_stride},
        {"X_K", problem->x.k_stride},
        {"W_BATCH", problem->w.batch_stride},
        {"W_ROW", problem->w.row_stride},
        {"W_K", problem->w.k_stride},
        {"Y_BATCH", problem->y.batch_stride},
        {"Y_ROW", problem->y.row_stride},
        {"WINDOWED", problem->windows.groups != 0},
        {"PADDED", problem->padded},
        {"HAS_PROLOGUE", problem->has_prologue},
        {"CONSTANT_WEIGHTS", problem->constant_weights},
    };
    define_all(text, definitions, COUNT_OF(definitions));
    define_epilogue(text, &problem->epilogue);
    define_live_operands(text, operands, COUNT_OF(operands), &problem->live);
    define_factors(text, &problem->factors);
    if (problem->windows.groups)
        define_windows(text, &problem->windows);
}

static void define_tiling(struct text *text, const struct mma_problem *problem,
                          const struct mma_tiling *tiling)
{
    int64_t piece_bytes = (int64_t)tiling->piece_columns * (problem->f32_result ? 4 : 2);
    bool y_vectors =
        (problem->columns | problem->y.row_stride | problem->y.batch_stride) % tiling->piece_columns == 0 &&
        problem->math.alignment % MIN(piece_bytes, 16) == 0;
    define_generated_epilogue(text, problem->generated, tiling->piece_columns);
    const struct definition definitions[] = {
        {"X_GROUPS", tiling->x_groups},
        {"W_GROUPS", tiling->w_groups},
        {"WARPS_M", tiling->warps_m},
        {"WARPS_N", tiling->warps_n},
        {"WARPS_K", tiling->warps_k},
        {"CLUSTER", tiling->cluster},
        {"KEEPS_WEIGHTS", tiling->keeps_weights},
        {"K_STEPS", tiling->k_steps},
        {"RING", tiling->ring},
        {"PIECE_COLUMNS", tiling->piece_columns},
        {"RESIDENT_BLOCKS", tiling->resident},
        {"ROW_BLOCKS", tiling->row_blocks},
        {"PROLOGUE_AT", tiling->prologue_at},
        {"PARTIAL_AT", tiling->partial_at},
        {"INBOX_AT", tiling->inbox_at},
        {"X_K_MAJOR", mma_is_k_major(problem, &problem->x)},
        {"W_K_MAJOR", mma_is_k_major(problem, &problem->w)},
        {"X_ROW_VECTORS", mma_has_row_vectors(problem, &problem->x, problem->rows, tiling->x_groups)},
        {"W_ROW_VECTORS", mma_has_row_vectors(problem, &problem->w, problem->columns, tiling->w_groups)},
        {"Y_VECTORS", y_vectors},
    };
    define_all(text, definitions, COUNT_OF(definitions));
}

struct tensor_kernel mma_kernel(const struct mma_problem *problem, const struct mma_tiling *tiling,
                                struct arena *arena)
{
    struct text text = {0};
    define_problem(&text, problem);
    define_tiling(&text, problem, tiling);
    return (struct tensor_kernel){
        arena_format(arena, "%s %dx%d, warps %dx%dx%d, cluster %d%s", mma_family.name, 8 * tiling->x_groups,
                     8 * tiling->w_groups, tiling->warps_m, tiling->warps_n, tiling->warps_k, tiling->cluster,
                     tiling->keeps_weights ? ", weights kept" : ""),
        keep_text(&text, arena),
        "mma/mma_kernel.cuh",
        {.blocks = tiling->blocks,
         .threads = mma_threads(tiling),
         .shared_bytes = tiling->shared_bytes,
         .cluster = tiling->cluster},
        tiling->seconds};
}

struct search {
    const struct mma_problem *problem;
    const struct target *target;
    struct mma_tiling best[OFFERED]; /* by rising estimate */
    size_t count;
};

static void consider(struct search *search, struct mma_tiling tiling)
{
    int warps = mma_threads(&tiling) / 32;
    if (warps > MOST_WARPS ||
        (warps < FEWEST_WARPS && search->problem->k > 4 * (int64_t)mma_lane_k(search->problem)) ||
        !mma_complete(search->problem, search->target, &tiling))
        return;
    tiling.seconds = mma_estimate(search->problem, search->target, &tiling, &fitted_costs);
    size_t place = search->count;
    while (place && search->best[place - 1].seconds > tiling.seconds)
        place--;
    if (place == OFFERED)
        return;
    search->count = MIN(search->count + 1, OFFERED);
    memmove(&search->best[place + 1], &search->best[place], (search->count - place - 1) * sizeof tiling);
    search->best[place] = tiling;
}

static void consider_splits(struct search *search, struct mma_tiling tiling)
{
    static const int warps[] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16, 18};
    for (size_t i = 0; i < COUNT_OF(warps) && warps[i] * tiling.warps_m * tiling.warps_n <= MOST_WARPS; i++) {
        tiling.warps_k = warps[i];
        tiling.cluster = 1;
        tiling.keeps_weights = true;
        consider(search, tiling);
        for (tiling.keeps_weights = false; tiling.cluster <= 8; tiling.cluster *= 2)
            consider(search, tiling);
    }
}

/* A tile is never so large that half of it would do. */
static void consider_tiles(struct search *search)
{
    static const int x_groups[] = {1, 2, 3, 4, 6, 7, 8};
    int64_t row_groups = divide_up(search->problem->rows, 8),
            column_groups = divide_up(search->problem->columns, 8);
    for (size_t i = 0; i < COUNT_OF(x_groups); i++)
        for (int x = x_groups[i], m = 1; m <= 8 && x * m < 2 * row_groups; m *= 2)
            for (int w = 2; w <= 8; w *= 2)
                for (int n = 1; n <= 4 && (w * n == 2 || w * n < 2 * column_groups); n *= 2)
                    consider_splits(search, (struct mma_tiling){x, w, m, n});
}

/* A thread's pieces are too narrow for a gate, and too scattered for sums and pools. */
static void offer_fused(const struct plan_step *step, const struct generated_epilogue *epilogue,
                        const struct target *target, const struct kernel_costs *costs, struct arena *arena,
                        struct tensor_kernels *kernels)
{
    struct mma_problem problem;
    if (!target_has(target, GPU_ASYNC_COPY) || !mma_problem_of(step, &problem) ||
        (epilogue && (epilogue->sums || epilogue_reads(epilogue) > 1)))
        return;
    problem.generated = epilogue;
    struct search search = {&problem, target};
    consider_tiles(&search);
    for (size_t i = 0; i < search.count; i++) {
        search.best[i].seconds = mma_estimate(&problem, target, &search.best[i], costs);
        LIST_PUSH(kernels->list, mma_kernel(&problem, &search.best[i], arena));
    }
}

static void offer(const struct plan_step *step, const struct target *target, const struct kernel_costs *costs,
                  struct arena *arena, struct tensor_kernels *kernels)
{
    offer_fused(step, NULL, target, costs, arena, kernels);
}

const struct kernel_family mma_family = {
    .name = "mma", .takes_8_bits = true, .stops_early = true, .offer = offer, .offer_fused = offer_fused};
