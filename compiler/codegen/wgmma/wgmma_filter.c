/* Chooses the tiles and splits of a filter's gradient. wgmma_filter.cuh explains them. */
#include "compiler/codegen/wgmma/wgmma.h"
#include "compiler/codegen/wgmma/wgmma_source.h"

#include <math.h>

enum {
    SHARED_BYTES = 200 * 1024, /* leaves room for the small blocks of other streams */
    MOST_STAGES = 12,
    PATCH_WIDTH = 8,
    MOST_PATCH_HEIGHT = 16,
    MOST_BOX = 256,
    FINISH_THREADS = 128,
    SPLITS_PER_THREAD = 12
};

struct layout {
    enum wgmma_input input;
    int64_t warpgroups, chunk, chunks_per_tap, mma_n, step_pixels;
    int64_t pitch, patch_rows;
    int64_t tiles_across, tiles, k_steps, splits;
    int64_t loaded_bytes, stage_bytes, stages;
};

static struct layout run_layout(const struct wgmma_problem *problem, int64_t warpgroups, int64_t chunks)
{
    int64_t chunks_per_tap = divide_up(wgmma_window(problem, 64 * warpgroups), 64);
    struct layout layout = {.input = problem->plain ? INPUT_MATRIX : INPUT_IM2COL,
                            .warpgroups = warpgroups,
                            .chunk = 64,
                            .chunks_per_tap = chunks_per_tap,
                            .mma_n = 64 * chunks,
                            .step_pixels = warpgroups + chunks <= 3 ? 128 : 64,
                            .tiles_across = divide_up(wgmma_taps(problem) * chunks_per_tap, chunks)};
    layout.tiles = layout.tiles_across * divide_up(problem->out.channels, 64 * warpgroups);
    layout.k_steps = divide_up(wgmma_pixels(problem), layout.step_pixels);
    layout.loaded_bytes = (warpgroups + chunks) * layout.step_pixels * WGMMA_ROW_BYTES;
    return layout;
}

/* The even height that computes the fewest rows, where each patch counts as two rows more. */
static int64_t patch_height(int64_t all)
{
    int64_t best = 2;
    for (int64_t height = 4; height <= MOST_PATCH_HEIGHT; height += 2)
        if (divide_up(all, height) * (height + 2) <= divide_up(all, best) * (best + 2))
            best = height;
    return best;
}

static struct layout patch_layout(const struct wgmma_problem *problem, int64_t warpgroups, int64_t chunk)
{
    int64_t height = patch_height(problem->out.size[0]);
    int64_t chunks_per_tap = divide_up(wgmma_window(problem, 64), chunk);
    struct layout layout = {.input = INPUT_PATCH,
                            .warpgroups = warpgroups,
                            .chunk = chunk,
                            .chunks_per_tap = chunks_per_tap,
                            .mma_n = chunk * problem->filter[1],
                            .step_pixels = PATCH_WIDTH * height,
                            .pitch = PATCH_WIDTH + wgmma_reach(problem, 1),
                            .patch_rows = height + (warpgroups - 1) * problem->dilation[0],
                            .tiles_across = problem->filter[0] / warpgroups * chunks_per_tap};
    layout.tiles = layout.tiles_across * divide_up(problem->out.channels, 64);
    layout.k_steps = problem->images * divide_up(problem->out.size[0], height) *
                     divide_up(problem->out.size[1], PATCH_WIDTH);
    layout.loaded_bytes = layout.step_pixels * WGMMA_ROW_BYTES + layout.patch_rows * layout.pitch * 2 * chunk;
    return layout;
}

static int64_t tile_bytes(const struct layout *layout)
{
    return layout->warpgroups * 64 * layout->mma_n * (int64_t)sizeof(float);
}

static double estimate_cycles(const struct layout *layout, int multiprocessors,
                              const struct kernel_costs *costs)
{
    double instructions = (double)(layout->warpgroups * layout->step_pixels) / 16;
    double loaded = (double)layout->loaded_bytes, stored = (double)tile_bytes(layout);
    double products = fmax(wgmma_product_cycles(instructions, layout->mma_n),
                           wgmma_shared_cycles(instructions, layout->mma_n, loaded));
    double step = fmax(products, loaded / costs->wgmma_load_bytes_per_cycle) + costs->filter_k_step_cycles;
    double block = (double)divide_up(layout->k_steps, layout->splits) * step +
                   stored / costs->filter_store_bytes_per_cycle;
    int64_t blocks = layout->tiles * layout->splits;
    double reduction = costs->filter_reduction_cycles +
                       stored * (double)blocks / multiprocessors / costs->filter_reduction_bytes_per_cycle;
    return costs->filter_launch_cycles + (double)divide_up(blocks, multiprocessors) * block +
           (layout->splits > 1 ? reduction : 0);
}

static void choose_splits(struct layout *layout, int multiprocessors)
{
    struct layout other = *layout;
    layout->splits = 1;
    for (other.splits = 2; other.splits <= MIN(layout->k_steps, multiprocessors / layout->tiles);
         other.splits++)
        if (estimate_cycles(&other, multiprocessors, &fitted_costs) <
            estimate_cycles(layout, multiprocessors, &fitted_costs))
            *layout = other;
}

/* The threads that add up the splits of one value. */
static int64_t count_parts(const struct layout *layout)
{
    int64_t parts = 1;
    while (parts * SPLITS_PER_THREAD < layout->splits)
        parts *= 2;
    return parts;
}

static struct generated_launch launch_of(const struct wgmma_problem *problem, const struct layout *layout)
{
    struct tensor_map input, gradient;
    if (layout->input == INPUT_PATCH) {
        input = wgmma_with_box(wgmma_image_map(problem, &problem->in), layout->chunk, layout->pitch,
                               layout->patch_rows);
        gradient = wgmma_with_box(wgmma_image_map(problem, &problem->out), 64, PATCH_WIDTH,
                                  layout->step_pixels / PATCH_WIDTH);
    } else {
        input = wgmma_run_map(problem, layout->step_pixels);
        gradient = wgmma_with_box(wgmma_matrix_map(problem, &problem->out), 64, layout->step_pixels, 0);
    }
    input.operand = problem->gradient_first;
    gradient.operand = !problem->gradient_first;
    struct generated_launch launch = {.blocks = layout->tiles * layout->splits,
                                      .threads = layout->warpgroups * WARPGROUP_THREADS + 32,
                                      .shared_bytes = SHARED_BYTES,
                                      .n_maps = 2,
                                      .maps = {input, gradient}};
    if (layout->splits > 1) {
        launch.workspace_bytes = launch.blocks * tile_bytes(layout);
        launch.finish_threads = FINISH_THREADS;
        launch.finish_blocks = layout->tiles * tile_bytes(layout) / 16 * count_parts(layout) / FINISH_THREADS;
    }
    return launch;
}

static const char *definitions_of(const struct wgmma_problem *problem, const struct layout *layout,
                                  struct arena *arena)
{
    const struct definition definitions[] = {
        {"F32_RESULT", problem->f32_result},
        {"TAP_STRIDE", problem->tap_stride},
        {"OUTER_STRIDE", problem->outer_stride},
        {"MMA_N", layout->mma_n},
        {"WARPGROUPS", layout->warpgroups},
        {"CHUNK", layout->chunk},
        {"CHUNKS_PER_TAP", layout->chunks_per_tap},
        {"TILES", layout->tiles},
        {"TILES_ACROSS", layout->tiles_across},
        {"K_STEPS", layout->k_steps},
        {"STEP_PIXELS", layout->step_pixels},
        {"SPLITS", layout->splits},
        {"PATCH_PITCH", layout->pitch},
        {"LOADED_BYTES", layout->loaded_bytes},
        {"STAGE_BYTES", layout->stage_bytes},
        {"STAGES", layout->stages},
        {"SHARED_BYTES", SHARED_BYTES},
        {"FINISH_THREADS", FINISH_THREADS},
        {"PARTS", count_parts(layout)},
    };
    struct text text = {0};
    define_geometry(&text, problem, layout->input);
    define_all(&text, definitions, COUNT_OF(definitions));
    define_wgmma(&text, (struct wgmma_instruction){"MULTIPLY", layout->mma_n, .a_transposed = true,
                                                   .b_transposed = true});
    return keep_text(&text, arena);
}

struct request {
    struct wgmma_problem problem;
    int multiprocessors;
    const struct kernel_costs *costs;
    struct arena *arena;
    struct tensor_kernels *kernels;
};

static void offer_layout(const struct request *request, struct layout layout)
{
    /* More warpgroups leave each thread fewer registers. */
    int64_t widest = layout.warpgroups <= 2 ? 256 : layout.warpgroups == 3 ? 192 : 128;
    layout.stage_bytes = round_up(layout.loaded_bytes, 1024);
    layout.stages = MIN(MOST_STAGES, (SHARED_BYTES - MBARRIER_BYTES) / layout.stage_bytes);
    if (layout.mma_n > widest || layout.stages < 3 || layout.pitch > MOST_BOX || layout.patch_rows > MOST_BOX)
        return;
    choose_splits(&layout, request->multiprocessors);
    const char *name = arena_format(request->arena, "wgmma_filter %s, %d x %d, %d splits",
                                    layout.input == INPUT_PATCH ? "patches" : "runs",
                                    (int)layout.warpgroups * 64, (int)layout.mma_n, (int)layout.splits);
    double cycles = estimate_cycles(&layout, request->multiprocessors, request->costs);
    LIST_PUSH(request->kernels->list,
              (struct tensor_kernel){name, definitions_of(&request->problem, &layout, request->arena),
                                     "wgmma/wgmma_filter.cuh", launch_of(&request->problem, &layout),
                                     cycles / GEMM_HERTZ, .uses_wgmma = true});
}

static void offer_runs(const struct request *request)
{
    const struct wgmma_problem *problem = &request->problem;
    int64_t all_chunks = wgmma_taps(problem) * divide_up(wgmma_window(problem, 128), 64);
    for (int64_t warpgroups = 1; warpgroups <= MIN(2, divide_up(problem->out.channels, 64)); warpgroups++)
        for (int64_t chunks = 1; chunks <= MIN(2 * warpgroups, all_chunks); chunks++)
            offer_layout(request, run_layout(problem, warpgroups, chunks));
}

static void offer_patches(const struct request *request)
{
    const struct wgmma_problem *problem = &request->problem;
    int64_t widest = 8, rows = problem->filter[0];
    while (widest < MIN(wgmma_window(problem, 64), 64))
        widest *= 2;
    for (int64_t chunk = widest; chunk >= MIN(widest, 32); chunk /= 2) {
        offer_layout(request, patch_layout(problem, 1, chunk));
        if (rows > 1 && rows <= 4)
            offer_layout(request, patch_layout(problem, rows, chunk));
    }
}

static void offer(const struct plan_step *step, const struct target *target, const struct kernel_costs *costs,
                  struct arena *arena, struct tensor_kernels *kernels)
{
    struct request request = {
        .multiprocessors = target->multiprocessors, .costs = costs, .arena = arena, .kernels = kernels};
    const struct wgmma_problem *problem = &request.problem;
    if (!target_has(target, GPU_WGMMA) || !wgmma_problem_of(step, &request.problem) ||
        !problem->filter_gradient)
        return;
    if (wgmma_has_runs(problem))
        offer_runs(&request);
    if (!problem->plain && problem->stride[0] == 1 && problem->stride[1] == 1)
        offer_patches(&request);
}

const struct kernel_family wgmma_filter_family = {.name = "wgmma_filter", .offer = offer};
