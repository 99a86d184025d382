#include "compiler/codegen/wgmma/wgmma_tiling.h"

#include "compiler/codegen/live_count.h"
#include "compiler/codegen/wgmma/wgmma_generated.h"
#include "compiler/codegen/wgmma/wgmma_source.h"

#include <math.h>
#include <stdlib.h>

enum {
    MOST_WEIGHT_STAGES = 36,
    MOST_INPUT_STAGES = 16,
    MOST_BOX = 256,
    MOST_PATCH_TAPS = 49,     /* they may be unrolled */
    MOST_PROLOGUE_LOADS = 32, /* the filling of its table is unrolled */
    MOST_MMA_N = 256,
    MOST_HELD_REGISTERS = 200 /* of a consumer's 232; the rest are for addresses and indices */
};

/* Of E4M3. The error of wgmma's sums grows with their length. Up to this many K steps it stays below that of
 * the factors' rounding, even where all products have one sign. */
enum { MOST_UNPROMOTED_STEPS = 9, PROMOTED_STEPS = 2 };

static const struct wgmma_consumers consumer_shapes[] = {
    {true, 1, 1, 1},  {true, 1, 2, 1},  {true, 2, 2, 1},  {true, 1, 1, 2},
    {true, 2, 1, 2},  {false, 1, 1, 1}, {false, 1, 2, 1}, {false, 1, 1, 2},
    {false, 2, 1, 2}, {false, 4, 1, 1}, {false, 4, 1, 2},
};

struct search {
    const struct wgmma_problem *problem;
    const struct target *target;
    struct wgmma_tilings best;
};

static int64_t count_waves(const struct wgmma_tiling *tiling)
{
    return divide_up(tiling->tiles, tiling->grid);
}

static bool is_thin(const struct wgmma_problem *problem)
{
    int64_t channels = problem->in.channels;
    return (channels == 8 || channels == 16 || channels == 32) && !problem->weights_transposed &&
           problem->tap_stride == channels && !problem->weights_per_image && problem->groups == 1;
}

static void size_tile(struct wgmma_tiling *tiling)
{
    const struct wgmma_consumers *consumers = &tiling->consumers;
    int64_t rows = 64 * consumers->m_blocks,
            warpgroup_channels = consumers->channels_on_m ? rows : tiling->mma_n;
    tiling->warpgroup_pixels = consumers->channels_on_m ? tiling->mma_n : rows;
    tiling->tile_channels = warpgroup_channels * (consumers->channels_on_m ? consumers->warpgroups : 1);
    tiling->tile_pixels = tiling->warpgroup_pixels * (consumers->channels_on_m ? 1 : consumers->warpgroups);
    tiling->subtile_channels = MIN(warpgroup_channels, 64);
    tiling->subtiles = warpgroup_channels / tiling->subtile_channels;
}

static void size_input(const struct wgmma_problem *problem, struct wgmma_tiling *tiling)
{
    int64_t taps = wgmma_taps(problem), channels = problem->in.channels;
    int64_t chunks = divide_up(wgmma_window(problem, tiling->tile_channels), WGMMA_STEP_K);
    int64_t loaded = tiling->tile_pixels, read = loaded;
    bool patch = tiling->input == INPUT_PATCH, thin = patch && is_thin(problem);
    if (patch) {
        loaded = tiling->patch.rows * tiling->patch.pitch;
        read += wgmma_reach(problem, 0) * tiling->patch.pitch + wgmma_reach(problem, 1);
    }
    tiling->input_row_bytes = thin ? 2 * channels : WGMMA_ROW_BYTES;
    tiling->input_box_bytes = loaded * tiling->input_row_bytes;
    tiling->input_bytes = round_up(MAX(loaded, read) * tiling->input_row_bytes, 1024);
    tiling->input_loads = patch ? chunks : chunks * taps;
    tiling->k_steps_per_load = thin ? divide_up(taps * channels, WGMMA_STEP_K) : patch ? taps : 1;
    bool is_long = tiling->input_loads * tiling->k_steps_per_load > MOST_UNPROMOTED_STEPS;
    tiling->promoted_steps = problem->factors.dtypes[1] && is_long ? PROMOTED_STEPS : 0;
}

/* The runs of pixels, or the patches, that hold the first so many pixels. */
static int64_t count_runs(const struct wgmma_problem *problem, const struct wgmma_tiling *tiling,
                          int64_t pixels)
{
    if (tiling->input != INPUT_PATCH)
        return divide_up(pixels, tiling->tile_pixels);
    return pixels / (problem->out.size[0] * problem->out.size[1]) *
           divide_up(wgmma_phase_size(problem, 0), tiling->patch.size[0]) *
           divide_up(wgmma_phase_size(problem, 1), tiling->patch.size[1]);
}

static bool size_grid(const struct search *search, struct wgmma_tiling *tiling)
{
    const struct wgmma_problem *problem = search->problem;
    int64_t runs = count_runs(problem, tiling, wgmma_pixels(problem));
    tiling->cluster = tiling->multicast == MULTICAST_NOTHING ? 1 : 2;
    int64_t together = tiling->multicast == MULTICAST_WEIGHTS ? tiling->cluster : 1;
    tiling->channel_tiles = divide_up(problem->out.channels, tiling->tile_channels) * wgmma_phases(problem);
    tiling->tiles = round_up(runs, together) * tiling->channel_tiles;
    tiling->grid = MIN(tiling->tiles, search->target->multiprocessors / tiling->cluster * tiling->cluster);
    if (!tiling->grid || (tiling->consumers.count > 1 && count_waves(tiling) == 1))
        return false;
    /* With such a grid a block has the same channels in every wave, so its weights can stay resident. */
    int64_t aligned = tiling->grid - tiling->grid % (together * tiling->channel_tiles);
    if (aligned && divide_up(tiling->tiles, aligned) == count_waves(tiling))
        tiling->grid = aligned;
    tiling->weights_resident = tiling->grid == aligned && !problem->weights_per_image;
    /* Each block of a cluster loads half, in whole swizzle patterns. */
    if (tiling->multicast == MULTICAST_INPUT)
        return tiling->input != INPUT_PATCH && problem->groups == 1 && tiling->channel_tiles % 2 == 0 &&
               tiling->tile_pixels % 16 == 0;
    return tiling->multicast == MULTICAST_NOTHING ||
           (runs > 1 && !problem->weights_per_image &&
            (!problem->weights_transposed || tiling->tile_channels >= 128));
}

/* False unless both pipelines are deep enough to hide the latency of a load. */
static bool size_pipelines(struct wgmma_tiling *tiling, int64_t room)
{
    int64_t steps = tiling->input_loads * tiling->k_steps_per_load,
            loads = tiling->input_loads * count_waves(tiling);
    int64_t weight_bytes = tiling->tile_channels * WGMMA_ROW_BYTES;
    bool patch = tiling->input == INPUT_PATCH;
    int64_t fewest_inputs = MIN(loads, patch ? 2 : 4), most_inputs = MIN(loads, MOST_INPUT_STAGES);
    tiling->weights_resident = tiling->weights_resident && steps <= MOST_WEIGHT_STAGES &&
                               steps * weight_bytes + fewest_inputs * tiling->input_bytes <= room;
    if (tiling->weights_resident) {
        tiling->weight_stages = steps;
        tiling->input_stages = MIN(most_inputs, (room - steps * weight_bytes) / tiling->input_bytes);
        return true;
    }
    tiling->input_stages =
        patch ? fewest_inputs : MIN(most_inputs, room / (weight_bytes + tiling->input_bytes));
    int64_t fitting = (room - tiling->input_stages * tiling->input_bytes) / weight_bytes;
    tiling->weight_stages = MIN(fitting, MIN(steps * count_waves(tiling), MOST_WEIGHT_STAGES));
    return tiling->input_stages >= fewest_inputs &&
           tiling->weight_stages >= MIN(steps * count_waves(tiling), 4);
}

/* A block takes all of the multiprocessor's shared memory. Blocks that start early would otherwise crowd
 * onto the first multiprocessors that fall free. */
static bool size_memory(const struct search *search, struct wgmma_tiling *tiling)
{
    const struct wgmma_problem *problem = search->problem;
    tiling->shared_bytes = target_shared_bytes(search->target);
    int64_t table = problem->has_prologue ? tiling->input_loads * WGMMA_STEP_K * 8 : 0;
    table += problem->generated ? wgmma_generated_shared_bytes(problem, tiling) : 0;
    int64_t subtile_bytes = tiling->consumers.count * tiling->consumers.warpgroups *
                            tiling->warpgroup_pixels * tiling->subtile_channels * 2;
    int64_t most_stages = tiling->subtiles;
    if (tiling->narrows) {
        subtile_bytes = subtile_bytes / tiling->warpgroup_pixels * round_up(tiling->warpgroup_pixels, 32) /
                        (problem->epilogue.has_residual ? 1 : 2);
        most_stages *= wgmma_has_narrow_residual(problem, tiling) ? 2 : 1; /* for as many bytes in flight */
    }
    bool could_be_resident = tiling->weights_resident;
    for (tiling->subtile_stages = most_stages; tiling->subtile_stages > 0; tiling->subtile_stages--) {
        tiling->weights_resident = could_be_resident;
        if (size_pipelines(tiling, tiling->shared_bytes - MBARRIER_BYTES - table -
                                       tiling->subtile_stages * subtile_bytes))
            return true;
    }
    return false;
}

/* The slowest of the tensor cores, the prologue, shared memory and the path from L2. */
static double main_loop_cycles(const struct wgmma_problem *problem, const struct wgmma_tiling *tiling,
                               const struct kernel_costs *costs)
{
    double steps = (double)(tiling->input_loads * tiling->k_steps_per_load);
    double instructions = 4 * steps * (double)(tiling->consumers.m_blocks * tiling->consumers.warpgroups);
    double weights = steps * (double)(tiling->tile_channels * WGMMA_ROW_BYTES);
    double input = (double)(tiling->input_loads * tiling->input_box_bytes);
    if (tiling->weights_resident)
        weights /= (double)count_waves(tiling);
    double shared = wgmma_shared_cycles(instructions, tiling->mma_n, weights + input);
    weights *= tiling->multicast == MULTICAST_WEIGHTS ? costs->wgmma_multicast_load_share : 1;
    input *= tiling->multicast == MULTICAST_INPUT ? costs->wgmma_multicast_load_share : 1;
    double loads = (weights + input) / costs->wgmma_load_bytes_per_cycle;
    double prologue = problem->has_prologue ? instructions * costs->wgmma_prologue_cycles : 0;
    double products = wgmma_product_cycles(instructions, tiling->mma_n) *
                      (tiling->input == INPUT_PATCH ? costs->wgmma_patch_slowdown : 1);
    if (tiling->promoted_steps && tiling->consumers.warpgroups == 1) /* the tensor cores then wait */
        products += steps / (double)tiling->promoted_steps *
                    (costs->wgmma_promotion_cycles + (double)wgmma_accumulators(tiling));
    double slowest = fmax(fmax(products, prologue), fmax(shared, loads));
    return slowest + costs->wgmma_unhidden_share * (loads + shared) + costs->wgmma_k_step_cycles * steps;
}

static double epilogue_cycles(const struct wgmma_problem *problem, const struct wgmma_tiling *tiling,
                              const struct kernel_costs *costs)
{
    const struct contraction_epilogue *epilogue = &problem->epilogue;
    double each = costs->wgmma_accumulator_cycles +
                  (epilogue->has_residual ? costs->wgmma_residual_cycles : 0) +
                  (epilogue->activation == CONTRACTION_GELU_TANH ? costs->wgmma_gelu_cycles : 0);
    if (problem->generated)
        each += wgmma_generated_cycles(problem, tiling, costs);
    return costs->wgmma_epilogue_cycles +
           each * (double)(wgmma_accumulators(tiling) * tiling->consumers.warpgroups);
}

/* Each wave but the last takes a period, in which ping-pong hides the epilogue. The stores overlap the next
 * wave. */
static double estimate_tiles(const struct wgmma_problem *problem, const struct wgmma_tiling *tiling,
                             const struct kernel_costs *costs)
{
    double bytes = 2 * (double)(tiling->tile_channels * tiling->tile_pixels);
    double store = bytes / costs->wgmma_store_bytes_per_cycle;
    if (problem->generated)
        store *= wgmma_generated_traffic(problem, tiling);
    double residual = costs->wgmma_residual_load_factor * bytes / costs->wgmma_load_bytes_per_cycle;
    double main_loop = costs->wgmma_tile_cycles + main_loop_cycles(problem, tiling, costs) +
                       (problem->epilogue.has_residual ? residual : 0) +
                       (wgmma_has_narrow_residual(problem, tiling) ? residual / 2 : 0);
    double epilogue = epilogue_cycles(problem, tiling, costs);
    if (tiling->subtile_stages < tiling->subtiles && !problem->generated)
        epilogue += store / 2;
    double period =
        tiling->consumers.count > 1 ? fmax(main_loop, (main_loop + epilogue) / 2) : main_loop + epilogue;
    double cycles = costs->wgmma_launch_cycles + (double)(count_waves(tiling) - 1) * fmax(period, store) +
                    main_loop + epilogue + store / 2;
    if (problem->generated && problem->generated->sums)
        cycles += costs->wgmma_generated_finish_cycles;
    return (cycles + (tiling->cluster > 1 ? costs->wgmma_cluster_cycles : 0)) / GEMM_HERTZ;
}

double wgmma_estimate(const struct wgmma_problem *problem, const struct wgmma_tiling *tiling,
                      const struct kernel_costs *costs)
{
    if (!problem->live.word)
        return estimate_tiles(problem, tiling, costs);
    struct wgmma_tiling live = *tiling;
    double seconds = 0;
    for (int i = 0; i < LIVE_SAMPLES; i++) {
        int64_t runs = count_runs(problem, tiling, live_sample(&problem->live, wgmma_pixels(problem), i));
        live.tiles = round_up(runs, tiling->multicast == MULTICAST_WEIGHTS ? tiling->cluster : 1) *
                     tiling->channel_tiles;
        seconds += estimate_tiles(problem, &live, costs) / LIVE_SAMPLES;
    }
    return seconds;
}

/* Besides the accumulators: their totals, the prologue's table and two sets of fragments, and biases along N.
 */
static bool fits_registers(const struct wgmma_problem *problem, const struct wgmma_tiling *tiling)
{
    const struct wgmma_consumers *consumers = &tiling->consumers;
    int64_t needed = wgmma_accumulators(tiling) * (tiling->promoted_steps ? 2 : 1) +
                     (problem->has_prologue ? 32 + 32 * consumers->m_blocks : 0) +
                     (!consumers->channels_on_m && problem->epilogue.has_bias ? tiling->mma_n / 4 : 0);
    return needed <= MOST_HELD_REGISTERS && (!problem->generated || wgmma_generated_fits(problem, tiling));
}

static bool are_alike(const struct wgmma_tiling *a, const struct wgmma_tiling *b)
{
    return a->consumers.channels_on_m == b->consumers.channels_on_m &&
           a->consumers.m_blocks == b->consumers.m_blocks &&
           a->consumers.warpgroups == b->consumers.warpgroups && a->consumers.count == b->consumers.count &&
           a->input == b->input && a->multicast == b->multicast &&
           (a->consumers.channels_on_m ? (a->mma_n > 128) == (b->mma_n > 128) : a->mma_n == b->mma_n);
}

static void consider(struct search *search, struct wgmma_tiling tiling)
{
    const struct wgmma_problem *problem = search->problem;
    size_tile(&tiling);
    size_input(problem, &tiling);
    tiling.narrows = problem->generated && problem->generated->narrowing.scale > 0 &&
                     tiling.consumers.channels_on_m && wgmma_phases(problem) == 1;
    if (tiling.tile_pixels > MOST_BOX ||
        tiling.tile_channels >= 2 * round_up(problem->out.channels, 32) + 32 ||
        !fits_registers(problem, &tiling) || !size_grid(search, &tiling) || !size_memory(search, &tiling))
        return;
    if (tiling.multicast == MULTICAST_WEIGHTS && tiling.weights_resident)
        return;
    tiling.seconds = wgmma_estimate(problem, &tiling, &fitted_costs);
    for (size_t i = 0; i < search->best.list.count; i++) {
        struct wgmma_tiling *rival = &search->best.list.items[i];
        if (are_alike(rival, &tiling)) {
            if (tiling.seconds < rival->seconds)
                *rival = tiling;
            return;
        }
    }
    LIST_PUSH(search->best.list, tiling);
}

static void try_clusters(struct search *search, struct wgmma_tiling tiling)
{
    for (tiling.multicast = MULTICAST_NOTHING; tiling.multicast <= MULTICAST_INPUT; tiling.multicast++)
        consider(search, tiling);
}

/* With pixels on M, N counts channels. */
static void try_channel_widths(struct search *search, struct wgmma_tiling tiling)
{
    for (tiling.mma_n = 32; tiling.mma_n <= 128; tiling.mma_n *= 2)
        if (search->problem->has_prologue || tiling.mma_n == 32)
            try_clusters(search, tiling);
}

static void try_runs(struct search *search, struct wgmma_tiling tiling)
{
    if (!tiling.consumers.channels_on_m) {
        try_channel_widths(search, tiling);
        return;
    }
    for (tiling.mma_n = 16; tiling.mma_n <= MOST_MMA_N; tiling.mma_n += 8)
        try_clusters(search, tiling);
}

/* Where a patch spans the image, the zeros before a row also serve as those after the row above. */
static struct wgmma_patch patch_of(const struct wgmma_problem *problem, int64_t height, int64_t width)
{
    struct wgmma_patch patch = {
        {height, width}, height + wgmma_reach(problem, 0), width + wgmma_reach(problem, 1)};
    int64_t after = wgmma_phases(problem) > 1 ? 0 : problem->after[1];
    if (width == problem->out.size[1] && width <= 16 && after > 0 && after <= problem->before[1] &&
        patch.pitch - after >= width) {
        patch.pitch -= after;
        patch.rows++;
    }
    return patch;
}

static void try_patch_heights(struct search *search, struct wgmma_tiling tiling, int64_t width)
{
    int64_t all = wgmma_phase_size(search->problem, 0);
    for (int64_t height = 1; height <= all; height++) {
        tiling.patch = patch_of(search->problem, height, width);
        int64_t positions = (height - 1) * tiling.patch.pitch + width;
        if (positions > (tiling.consumers.channels_on_m ? MOST_MMA_N : 64 * tiling.consumers.m_blocks) ||
            tiling.patch.pitch > MOST_BOX || tiling.patch.rows > MOST_BOX ||
            height * search->problem->phases[0] > MOST_BOX || width * search->problem->phases[1] > MOST_BOX)
            return;
        tiling.mma_n = round_up(positions, 8);
        if (divide_up(all, divide_up(all, height)) != height)
            continue;
        if (tiling.consumers.channels_on_m)
            try_clusters(search, tiling);
        else
            try_channel_widths(search, tiling);
    }
}

/* Only sizes that cut the image evenly are worth trying. */
static void try_patches(struct search *search, struct wgmma_tiling tiling)
{
    int64_t all = wgmma_phase_size(search->problem, 1);
    tiling.input = INPUT_PATCH;
    int64_t widest = search->problem->weights_per_image ? MOST_BOX : 128;
    for (int64_t width = MIN(all, 14); width <= MIN(all, widest); width++)
        if (divide_up(all, divide_up(all, width)) == width)
            try_patch_heights(search, tiling, width);
}

static bool can_patch(const struct wgmma_problem *problem)
{
    return !problem->plain && !problem->has_prologue && problem->stride[0] == 1 && problem->stride[1] == 1 &&
           wgmma_taps(problem) <= MOST_PATCH_TAPS;
}

static int compare_estimates(const void *a, const void *b)
{
    const struct wgmma_tiling *first = a, *second = b;
    return (first->seconds > second->seconds) - (first->seconds < second->seconds);
}

struct wgmma_tilings wgmma_tilings_for(const struct wgmma_problem *problem, const struct target *target)
{
    struct search search = {problem, target};
    if (problem->has_prologue && problem->in.channels > (int64_t)MOST_PROLOGUE_LOADS * WGMMA_STEP_K)
        return search.best;
    for (size_t i = 0; i < COUNT_OF(consumer_shapes); i++) {
        struct wgmma_tiling tiling = {consumer_shapes[i],
                                      .input = problem->plain ? INPUT_MATRIX : INPUT_IM2COL};
        /* Only the operand on M can come from registers, and only that one is read transposed here. */
        if (tiling.consumers.channels_on_m ? problem->has_prologue : problem->weights_transposed)
            continue;
        if (wgmma_has_runs(problem))
            try_runs(&search, tiling);
        if (can_patch(problem) && (tiling.consumers.channels_on_m || tiling.consumers.warpgroups == 1))
            try_patches(&search, tiling);
    }
    if (search.best.list.count)
        qsort(search.best.list.items, search.best.list.count, sizeof *search.best.list.items,
              compare_estimates);
    return search.best;
}
