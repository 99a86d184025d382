/* Turns a tiling into a kernel's definitions, tensor maps and launch. */
#include "compiler/codegen/wgmma/wgmma.h"

#include "compiler/codegen/pairs.h"
#include "compiler/codegen/wgmma/wgmma_generated.h"
#include "compiler/codegen/wgmma/wgmma_source.h"
#include "compiler/codegen/wgmma/wgmma_tiling.h"

#include <stdlib.h>

enum { MOST_KERNELS = 10, MOST_PREFETCHED_BYTES = 8 << 20 };

static int64_t count_warpgroups(const struct wgmma_tiling *tiling)
{
    return tiling->consumers.warpgroups * tiling->consumers.count;
}

/* One more warpgroup holds the producer warps. */
static int64_t count_threads(const struct wgmma_tiling *tiling)
{
    return (count_warpgroups(tiling) + 1) * WARPGROUP_THREADS;
}

static int64_t count_stored_taps(const struct wgmma_problem *problem)
{
    return problem->stored_filter[0] * problem->stored_filter[1];
}

static struct tensor_map input_map(const struct wgmma_problem *problem, const struct wgmma_tiling *tiling)
{
    if (tiling->input == INPUT_PATCH)
        return wgmma_with_box(wgmma_image_map(problem, &problem->in), tiling->input_row_bytes / 2,
                              tiling->patch.pitch, tiling->patch.rows);
    return wgmma_run_map(problem,
                         tiling->tile_pixels / (tiling->multicast == MULTICAST_INPUT ? tiling->cluster : 1));
}

/* A box's rows, which are channels of the weights' outer axis, all belong to one group. */
static int64_t weight_box_rows(const struct wgmma_problem *problem, const struct wgmma_tiling *tiling)
{
    bool transposed = problem->weights_transposed;
    int64_t share = tiling->tile_channels / (tiling->multicast == MULTICAST_WEIGHTS ? tiling->cluster : 1);
    int64_t rows = transposed ? WGMMA_STEP_K : share;
    int64_t group = (transposed ? problem->in.channels : problem->out.channels) / problem->groups;
    while (problem->groups > 1 && group % rows)
        rows /= 2;
    return rows;
}

/* Its axes are a channel, the tap or the image, and the other channel. Thin filters have their taps in the
 * first. */
static struct tensor_map weight_map(const struct wgmma_problem *problem, const struct wgmma_tiling *tiling)
{
    int64_t taps = problem->weights_per_image ? problem->images : count_stored_taps(problem),
            inputs = problem->in.channels, outputs = problem->out.channels;
    bool transposed = problem->weights_transposed;
    struct tensor_map map = {
        .operand = 1,
        .rank = 3,
        .dims = {(transposed ? outputs : inputs) / problem->groups, taps, transposed ? inputs : outputs},
        .stride_bytes = {0, 2 * problem->tap_stride, 2 * problem->outer_stride}};
    if (tiling->input_row_bytes < WGMMA_ROW_BYTES) {
        map.dims[0] *= taps;
        map.dims[1] = 1;
        map.stride_bytes[1] = map.stride_bytes[2];
    }
    return wgmma_with_box(map, WGMMA_STEP_K, 1, weight_box_rows(problem, tiling));
}

static struct tensor_map result_map(const struct wgmma_problem *problem, const struct wgmma_tiling *tiling,
                                    int64_t operand)
{
    struct tensor_map map =
        tiling->input == INPUT_PATCH
            ? wgmma_with_box(wgmma_image_map(problem, &problem->out), tiling->subtile_channels,
                             tiling->patch.size[1], tiling->patch.size[0])
            : wgmma_with_box(wgmma_matrix_map(problem, &problem->out), tiling->subtile_channels,
                             tiling->warpgroup_pixels, 0);
    map.operand = operand;
    for (int axis = 0; wgmma_phases(problem) > 1 && axis < 2; axis++) {
        map.steps[2 - axis] = problem->phases[axis];
        map.box[2 - axis] *= problem->phases[axis];
    }
    return map;
}

/* The same for a tensor of E4M3. */
static struct tensor_map codes_map(const struct wgmma_problem *problem, const struct wgmma_tiling *tiling,
                                   int64_t operand)
{
    struct tensor_map map = result_map(problem, tiling, operand);
    map.element_bytes /= 2;
    map.swizzle_bytes /= 2;
    for (int axis = 0; axis < map.rank; axis++)
        map.stride_bytes[axis] /= 2;
    return map;
}

/* A generated epilogue's operands follow the step's own. */
static struct generated_launch launch_of(const struct plan_step *step, const struct wgmma_problem *problem,
                                         const struct wgmma_tiling *tiling)
{
    struct fused_operands at =
        with_rescale(fused_operands(&problem->epilogue, problem->has_prologue), problem->factors.has_rescale);
    struct generated_launch launch = {
        .blocks = tiling->grid,
        .threads = count_threads(tiling),
        .shared_bytes = tiling->shared_bytes,
        .cluster = tiling->cluster,
        .n_maps = 4,
        .maps = {input_map(problem, tiling), weight_map(problem, tiling),
                 result_map(problem, tiling, at.n_inputs),
                 result_map(problem, tiling, at.residual ? at.residual : at.n_inputs)}};
    if (problem->generated && tiling->narrows)
        launch.maps[2] = codes_map(problem, tiling, step->n_operands + problem->generated->narrowing.codes);
    if (wgmma_has_narrow_residual(problem, tiling))
        launch.maps[3] =
            codes_map(problem, tiling, step->n_operands + problem->generated->narrowing.residual);
    if (problem->generated)
        wgmma_launch_generated(problem, tiling, &launch);
    return launch;
}

/* Only weights without gaps, that no kernel writes, and that L2 holds with ease. */
static int64_t prefetched_bytes(const struct wgmma_problem *problem)
{
    int64_t all = count_stored_taps(problem) * problem->in.channels * problem->out.channels / problem->groups;
    int64_t outer = problem->weights_transposed ? problem->in.channels : problem->out.channels;
    bool dense = outer * problem->outer_stride == all;
    return problem->constant_weights && dense && 2 * all <= MOST_PREFETCHED_BYTES ? 2 * all : 0;
}

static void define_problem(struct text *text, const struct wgmma_problem *problem)
{
    const struct template_operand operands[] = {
        {"const f16", "input", true},
        {"const f16", "weights", true},
        {"const f16", "bias", problem->epilogue.has_bias},
        {"const f16", "residual", problem->epilogue.has_residual},
        {"const float", "scale", problem->has_prologue},
        {"const float", "shift", problem->has_prologue},
        {"const float", "rescale", problem->factors.has_rescale},
        {"f16", "result", true},
    };
    const struct definition definitions[] = {
        {"HAS_PROLOGUE", problem->has_prologue},
        {"CONSTANT_WEIGHTS", problem->constant_weights},
        {"PREFETCHED_BYTES", prefetched_bytes(problem)},
        {"WEIGHTS_TRANSPOSED", problem->weights_transposed},
        {"WEIGHTS_PER_IMAGE", problem->weights_per_image},
        {"FLIPPED", problem->flipped},
        {"IMAGES", problem->images},
        {"PHASES_Y", problem->phases[0]},
        {"PHASES_X", problem->phases[1]},
        {"STORED_FILTER_HEIGHT", problem->stored_filter[0]},
        {"STORED_FILTER_WIDTH", problem->stored_filter[1]},
    };
    define_live_operands(text, operands, COUNT_OF(operands), &problem->live);
    define_epilogue(text, &problem->epilogue);
    define_factors(text, &problem->factors);
    define_all(text, definitions, COUNT_OF(definitions));
}

static void define_tiling(struct text *text, const struct wgmma_problem *problem,
                          const struct wgmma_tiling *tiling)
{
    struct wgmma_patch patch =
        tiling->input == INPUT_PATCH ? tiling->patch : (struct wgmma_patch){{1, 1}, 1, 1};
    const struct definition definitions[] = {
        {"CHANNELS_ON_M", tiling->consumers.channels_on_m},
        {"M_BLOCKS", tiling->consumers.m_blocks},
        {"MMA_N", tiling->mma_n},
        {"CONSUMERS", tiling->consumers.count},
        {"CONSUMER_WARPGROUPS", tiling->consumers.warpgroups},
        {"GRID", tiling->grid},
        {"TILES", tiling->tiles},
        {"CHANNEL_TILES", tiling->channel_tiles},
        {"CLUSTER", tiling->cluster},
        {"MULTICASTS_WEIGHTS", tiling->multicast == MULTICAST_WEIGHTS},
        {"MULTICASTS_INPUT", tiling->multicast == MULTICAST_INPUT},
        {"PATCH_HEIGHT", patch.size[0]},
        {"PATCH_WIDTH", patch.size[1]},
        {"PATCH_PITCH", patch.pitch},
        {"PATCHES_DOWN", divide_up(wgmma_phase_size(problem, 0), patch.size[0])},
        {"PATCHES_ACROSS", divide_up(wgmma_phase_size(problem, 1), patch.size[1])},
        {"INPUT_LOADS", tiling->input_loads},
        {"K_STEPS_PER_LOAD", tiling->k_steps_per_load},
        {"INPUT_ROW_BYTES", tiling->input_row_bytes},
        {"INPUT_BOX_BYTES", tiling->input_box_bytes},
        {"INPUT_BYTES", tiling->input_bytes},
        {"WEIGHT_BOX_ROWS", weight_box_rows(problem, tiling)},
        {"WEIGHTS_RESIDENT", tiling->weights_resident},
        {"WEIGHT_STAGES", tiling->weight_stages},
        {"INPUT_STAGES", tiling->input_stages},
        {"SUBTILE_STAGES", tiling->subtile_stages},
        {"SHARED_BYTES", tiling->shared_bytes},
        {"PROMOTED_STEPS", tiling->promoted_steps},
        {"NARROWS", tiling->narrows},
        {"HAS_NARROW_RESIDUAL", wgmma_has_narrow_residual(problem, tiling)},
    };
    define_all(text, definitions, COUNT_OF(definitions));
}

static const char *definitions_of(const struct wgmma_problem *problem, const struct wgmma_tiling *tiling,
                                  struct arena *arena)
{
    struct text text = {0};
    define_problem(&text, problem);
    define_geometry(&text, problem, tiling->input);
    define_tiling(&text, problem, tiling);
    define_wgmma(&text, (struct wgmma_instruction){"MULTIPLY", tiling->mma_n,
                                                   .a_in_registers = problem->has_prologue,
                                                   .a_transposed = problem->weights_transposed});
    if (problem->generated)
        wgmma_define_generated(&text, problem, tiling);
    define_generated_epilogue(&text, problem->generated, EPILOGUE_WIDEST);
    return keep_text(&text, arena);
}

/* Such as "wgmma 64c x 104p, 2x1 groups, patch 7x14, shared weights": the tile along M and N, the consumers
 * and the warpgroups of each, the input's form, and what is multicast. Tuning files hold these words. */
static const char *name_of(const struct wgmma_tiling *tiling, struct arena *arena)
{
    static const char *const multicast[] = {"", ", shared weights", ", shared input"};
    const struct wgmma_consumers *consumers = &tiling->consumers;
    const char *input = tiling->input == INPUT_IM2COL ? ", gathered" : "";
    if (tiling->input == INPUT_PATCH)
        input = arena_format(arena, ", patch %dx%d", (int)tiling->patch.size[0], (int)tiling->patch.size[1]);
    return arena_format(
        arena, "wgmma %d%c x %d%c, %dx%d groups%s%s", (int)(64 * consumers->m_blocks * consumers->warpgroups),
        consumers->channels_on_m ? 'c' : 'p', (int)tiling->mma_n, consumers->channels_on_m ? 'p' : 'c',
        (int)consumers->count, (int)consumers->warpgroups, input, multicast[tiling->multicast]);
}

static void offer_fused(const struct plan_step *step, const struct generated_epilogue *epilogue,
                        const struct target *target, const struct kernel_costs *costs, struct arena *arena,
                        struct tensor_kernels *kernels)
{
    struct wgmma_problem problem;
    if (!target_has(target, GPU_WGMMA) || !wgmma_problem_of(step, &problem) || problem.filter_gradient)
        return;
    problem.generated = epilogue;
    struct wgmma_tilings tilings = wgmma_tilings_for(&problem, target);
    for (size_t i = 0; i < MIN(tilings.list.count, MOST_KERNELS); i++) {
        const struct wgmma_tiling *tiling = &tilings.list.items[i];
        LIST_PUSH(kernels->list,
                  (struct tensor_kernel){name_of(tiling, arena), definitions_of(&problem, tiling, arena),
                                         "wgmma/wgmma_kernel.cuh", launch_of(step, &problem, tiling),
                                         wgmma_estimate(&problem, tiling, costs), .uses_wgmma = true});
    }
    free(tilings.list.items);
}

static void offer(const struct plan_step *step, const struct target *target, const struct kernel_costs *costs,
                  struct arena *arena, struct tensor_kernels *kernels)
{
    offer_fused(step, NULL, target, costs, arena, kernels);
}

const struct kernel_family wgmma_family = {
    .name = "wgmma", .takes_8_bits = true, .stops_early = true, .offer = offer, .offer_fused = offer_fused};
