/* A convolution or GEMM on Hopper, as a persistent, warp-specialized implicit GEMM:
 *
 *     result [pixels, channels] = activation(input [pixels, K] weights [K, channels] + bias + residual)
 *
 * K runs over the filter's taps (its positions) and the input's channels, in K steps of 64. Elements have 16
 * bits, so a row of a K step is 128 bytes. A GEMM is one row of pixels under a 1x1 filter. There is at most
 * one block for each multiprocessor, and it takes a tile of the result in each wave.
 *
 * Warp roles
 *     One or two consumer warpgroups come first. For each tile they run the main loop (wgmma_main_loop.cuh),
 *     then the epilogue (wgmma_epilogue.cuh). Two warpgroups are either one consumer, and take half of each
 *     tile, or two ping-pong consumers: these take alternate tiles, and one multiplies during the other's
 *     epilogue.
 *
 *     The last warpgroup holds the producer warps (wgmma_producers.cuh). One lane of each drives TMA.
 *         warp 0       loads the weights
 *         warp 1       loads the input
 *         warps 2, 3   load the residual and store the result, each for one consumer warpgroup
 *
 * Shared memory, whose pipelines are those of device/pipeline.cuh
 *     weight pipeline      WEIGHT_STAGES x one K step of the tile's channels
 *     input pipeline       INPUT_STAGES x one load of the tile's pixels
 *     epilogue pipelines   for each consumer warpgroup, SUBTILE_STAGES x its pixels by up to 64 channels
 *     prologue table       a scale and a shift for each input channel, as two floats
 *     sums                 of a generated epilogue: each consumer warp's, for a subtile's channels
 *     mbarriers            in the last MBARRIER_BYTES
 *
 * The epilogue takes a subtile, of up to 64 channels, at a time. Producer warp 2 or 3 hands over a stage,
 * with the residual in it if there is one. The warpgroup overwrites it with the finished 16-bit results, and
 * the same warp stores it with TMA. A generated epilogue goes on from there (wgmma_generated_epilogue.cuh),
 * unless it only narrows the result to E4M3. Then the stages hold such codes (wgmma_narrowing.cuh).
 *
 * The input is loaded in one of three ways
 *     matrix   A load is 64 channels of the tile's pixels, and serves one K step.
 *     im2col   The same for each tap, gathered by TMA. It allows strides.
 *     patch    A tile is a rectangle of one image. A load is 64 channels of that with its halo, and
 *              serves a K step for each tap, which reads it at another offset. With the halo a row is
 *              PATCH_PITCH pixels long. wgmma computes all of them, and only PATCH_WIDTH are stored.
 *
 * Given by wgmma.c, besides the geometry in wgmma_im2col.cuh
 *     HAS_BIAS, HAS_RESIDUAL, HAS_RELU, HAS_GELU    the epilogue
 *     E4M3, HAS_RESCALE     factors of 8 bits, which all else counts in pairs (pairs.h), and their scale
 *     PROMOTED_STEPS        0, or after how many K steps the accumulators are added to totals in FP32
 *     NARROWS               the result's map is of a generated epilogue's codes
 *     HAS_NARROW_RESIDUAL   and so is the residual's
 *     HAS_PROLOGUE          the input is relu(scale x + shift), applied in registers
 *     CONSTANT_WEIGHTS      no kernel writes them, so they can be loaded before the previous kernel ends
 *     PREFETCHED_BYTES      of such weights, which the blocks bring into L2 at the start
 *     WEIGHTS_TRANSPOSED    their innermost axis is the output channel
 *     WEIGHTS_PER_IMAGE     a batch of GEMMs, each an image of one row, which is loaded as patches
 *     FLIPPED               the taps are taken backwards, for a data gradient
 *     PHASES_Y, PHASES_X    a data gradient's strides. A patch then has every stride-th pixel of the result,
 *                           and meets every stride-th tap of STORED_FILTER_HEIGHT x STORED_FILTER_WIDTH
 *     MULTIPLY              the wgmma instruction, of 64 x MMA_N x 16
 *     CHANNELS_ON_M         channels take its M axis and pixels its N axis, else the reverse
 *     M_BLOCKS              a warpgroup's accumulators are so many blocks of 64 x MMA_N
 *     CONSUMERS, CONSUMER_WARPGROUPS    1 or 2, and the warpgroups of each
 *     GRID, TILES, CHANNEL_TILES        the blocks, all tiles, and those along the channels and phases
 *     STOPS_EARLY, IMAGES               only the tiles with live pixels are dealt out (template.h)
 *     CLUSTER, MULTICASTS_WEIGHTS, MULTICASTS_INPUT    2 blocks may each load half of an operand for both
 *     PATCH_HEIGHT, PATCH_WIDTH, PATCH_PITCH, PATCHES_DOWN, PATCHES_ACROSS
 *     INPUT_LOADS, K_STEPS_PER_LOAD     a tile's loads of input, and the K steps that each serves
 *     INPUT_ROW_BYTES, INPUT_BOX_BYTES, INPUT_BYTES    of a pixel, of a load, and of its stage
 *     WEIGHT_BOX_ROWS       the rows of a stage of weights that one load fills
 *     WEIGHTS_RESIDENT      each K step's weights have a stage of their own, and are loaded only once
 *     WEIGHT_STAGES, INPUT_STAGES, SUBTILE_STAGES, SHARED_BYTES
 *
 * admit_consumers and wait_for_producers are about kernels, not warps. With programmatic dependent launch,
 * this kernel starts while the one before it still runs. Each role waits for that one as late as it can. */
#include "compiler/codegen/device/global_memory.cuh"
#include "compiler/codegen/device/math.cuh"
#include "compiler/codegen/device/pipeline.cuh"
#include "compiler/codegen/device/warp.cuh"
#include "compiler/codegen/device/wgmma.cuh"
#include "compiler/codegen/wgmma/wgmma_im2col.cuh"

enum {
    WARPGROUPS = CONSUMERS * CONSUMER_WARPGROUPS, /* that multiply */
    WARPGROUP_CHANNELS = CHANNELS_ON_M ? 64 * M_BLOCKS : MMA_N,
    WARPGROUP_PIXELS = CHANNELS_ON_M ? MMA_N : 64 * M_BLOCKS,
    TILE_CHANNELS = WARPGROUP_CHANNELS * (CHANNELS_ON_M ? CONSUMER_WARPGROUPS : 1),
    TILE_PIXELS = WARPGROUP_PIXELS * (CHANNELS_ON_M ? 1 : CONSUMER_WARPGROUPS),
    SUBTILE_CHANNELS = WARPGROUP_CHANNELS < 64 ? WARPGROUP_CHANNELS : 64,
    SUBTILES = WARPGROUP_CHANNELS / SUBTILE_CHANNELS,
    SUBTILE_PIXELS = NARROWS ? (WARPGROUP_PIXELS + 31) / 32 * 32 : WARPGROUP_PIXELS,
    K_STEPS = INPUT_LOADS * K_STEPS_PER_LOAD,
    /* A patch of 8, 16 or 32 channels is not padded to 64. A K step then spans several taps. */
    THIN_INPUT = INPUT_ROW_BYTES < 128
};

/* Shared memory, in bytes. */
enum {
    WEIGHT_BYTES = TILE_CHANNELS * 128,
    SUBTILE_BYTES = SUBTILE_PIXELS * SUBTILE_CHANNELS * (NARROWS && !HAS_RESIDUAL ? 1 : 2),
    WEIGHTS_AT = 0,
    INPUT_AT = WEIGHTS_AT + WEIGHT_STAGES * WEIGHT_BYTES,
    SUBTILES_AT = INPUT_AT + INPUT_STAGES * INPUT_BYTES,
    PROLOGUE_AT = SUBTILES_AT + WARPGROUPS * SUBTILE_STAGES * SUBTILE_BYTES,
    SUMS_AT = PROLOGUE_AT + (HAS_PROLOGUE ? INPUT_LOADS * 64 * 8 : 0),
    USED_BYTES = SUMS_AT + 4 * WARPGROUPS * EPILOGUE_SUMS * SUBTILE_CHANNELS * 4
};

/* The mbarriers, by number. A consumer's order barrier lets it start a main loop. */
enum {
    WEIGHT_BARRIERS = 0,
    INPUT_BARRIERS = WEIGHT_BARRIERS + 2 * WEIGHT_STAGES,
    SUBTILE_BARRIERS = INPUT_BARRIERS + 2 * INPUT_STAGES,
    ORDER_BARRIERS = SUBTILE_BARRIERS + 2 * WARPGROUPS * SUBTILE_STAGES,
    N_BARRIERS = ORDER_BARRIERS + CONSUMERS
};

static_assert(USED_BYTES + MBARRIER_BYTES <= SHARED_BYTES && 8 * N_BARRIERS <= MBARRIER_BYTES,
              "the launch has too little shared memory");

/* Those that the step lacks are null. */
typedef struct {
    const f16 *input, *weights, *bias, *residual;
    const float *scale, *shift, *rescale;
    f16 *result;
} operands;

/* A tile's first channel, and its first pixel: as an index, or for a patch as a position in an image. A tile
 * may reach past the tensors, where TMA loads zeros and drops stores. */
typedef struct {
    int channel, pixel, x, y, image;
} tile;

/* Of this block, for so many pixels. Both blocks of a cluster have the same number. */
DEVICE int count_waves(unsigned pixels)
{
    const unsigned together = MULTICASTS_WEIGHTS ? CLUSTER : 1;
    const unsigned runs = USES_PATCH ? pixels / (OUT_HEIGHT * OUT_WIDTH) * (PATCHES_DOWN * PATCHES_ACROSS)
                                     : (pixels + TILE_PIXELS - 1) / TILE_PIXELS;
    const unsigned tiles = STOPS_EARLY ? (runs + together - 1) / together * together * CHANNEL_TILES : TILES;
    return (tiles - (unsigned)BLOCK + GRID - 1) / GRID;
}

/* Neighbouring blocks take the same pixels, except that a cluster which multicasts its weights takes the same
 * channels. `run` is the number of the tile's run of pixels, or of its patch. */
DEVICE tile tile_at(int wave)
{
    const unsigned together = MULTICASTS_WEIGHTS ? CLUSTER : 1;
    unsigned index = (unsigned)BLOCK + wave * GRID;
    unsigned run = index / together / CHANNEL_TILES * together + index % together;
    unsigned column = index / together % CHANNEL_TILES;
    tile at = {
        (int)(column / (PHASES_X * PHASES_Y) * TILE_CHANNELS), (int)(run * TILE_PIXELS),
        (int)(run % PATCHES_ACROSS * PATCH_WIDTH * PHASES_X + column % PHASES_X),
        (int)(run / PATCHES_ACROSS % PATCHES_DOWN * PATCH_HEIGHT * PHASES_Y + column / PHASES_X % PHASES_Y),
        (int)(run / (PATCHES_ACROSS * PATCHES_DOWN))};
    return at;
}

/* `offset` leads to a warpgroup's part of each stage. */
DEVICE pipeline weight_pipeline(int offset, unsigned uses)
{
    pipeline at = PIPELINE_AT(WEIGHTS_AT + offset, WEIGHT_BARRIERS, WEIGHT_STAGES, WEIGHT_BYTES, uses);
    return at;
}

DEVICE pipeline input_pipeline(int offset, unsigned uses)
{
    pipeline at = PIPELINE_AT(INPUT_AT + offset, INPUT_BARRIERS, INPUT_STAGES, INPUT_BYTES, uses);
    return at;
}

/* A stage is "full" when it holds the residual, if any, and may be written. It is "empty" when the warpgroup
 * has put its results there, for the producer warp to store. */
DEVICE pipeline epilogue_pipeline(int warpgroup)
{
    pipeline at =
        PIPELINE_AT(SUBTILES_AT + warpgroup * SUBTILE_STAGES * SUBTILE_BYTES,
                    SUBTILE_BARRIERS + 2 * warpgroup * SUBTILE_STAGES, SUBTILE_STAGES, SUBTILE_BYTES, 0u);
    return at;
}

#include "compiler/codegen/wgmma/wgmma_producers.cuh"

#include "compiler/codegen/wgmma/wgmma_main_loop.cuh"

#include "compiler/codegen/wgmma/wgmma_epilogue.cuh"

#if NARROWS
#include "compiler/codegen/wgmma/wgmma_narrowing.cuh"
#elif HAS_GENERATED_EPILOGUE
#include "compiler/codegen/wgmma/wgmma_generated_epilogue.cuh"
#endif

/* The first four warps each initialize one kind. A stage of weights or input is empty once each warp of a
 * consumer has released it, in every block that it was multicast to. A subtile counts threads instead. */
DEVICE void init_barriers(int warp)
{
    const int consumer_warps = 4 * CONSUMER_WARPGROUPS;
    if (warp == 0)
        init_pipeline(WEIGHT_BARRIERS, WEIGHT_STAGES, consumer_warps * (MULTICASTS_WEIGHTS ? CLUSTER : 1));
    if (warp == 1)
        init_pipeline(INPUT_BARRIERS, INPUT_STAGES, consumer_warps * (MULTICASTS_INPUT ? CLUSTER : 1));
    if (warp == 2)
        init_pipeline(SUBTILE_BARRIERS, WARPGROUPS * SUBTILE_STAGES, 128);
    if (warp == 3)
        FOR_UNROLLED (consumer, CONSUMERS)
            mbarrier_init(mbarrier_at(ORDER_BARRIERS + consumer), consumer_warps);
}

DEVICE void consume_tiles(int warpgroup, int waves, const f16 *bias, float rescale)
{
    const int part = warpgroup % CONSUMER_WARPGROUPS; /* of the tile */
    pipeline subtiles = epilogue_pipeline(warpgroup);
#pragma unroll 1
    for (int wave = warpgroup / CONSUMER_WARPGROUPS; wave < waves; wave += CONSUMERS) {
        float accumulators[M_BLOCKS][MMA_N / 2];
        f16 biases[BIAS_PAIRS][2];
        if (HAS_BIAS)
            load_biases(biases, bias,
                        tile_at(wave).channel + (CHANNELS_ON_M ? part * WARPGROUP_CHANNELS : 0));
        run_main_loop(accumulators, wave, part, rescale);
        FOR_UNROLLED (subtile, SUBTILES) {
            wait_until_full(subtiles);
            write_subtile(stage_data(subtiles), subtile, accumulators, biases);
            fence_async_proxy();
            mbarrier_arrive(stage_empty(subtiles));
            ADVANCE(subtiles, SUBTILE_STAGES);
        }
    }
}

/* The name and the order of the parameters are fixed by runtime/generated/launch.h. Only a generated
 * epilogue's sums need the workspace. */
KERNEL(128 * (WARPGROUPS + 1), 1)
heavy(OPERAND_PARAMETERS EPILOGUE_PARAMETERS, void *workspace, MAP_PARAMETER(input_map),
      MAP_PARAMETER(weight_map), MAP_PARAMETER(result_map), MAP_PARAMETER(residual_map))
{
    const operands given = {OPERAND_VALUES};
    const int warp = warp_index(), producer = warp - 4 * WARPGROUPS;
    const unsigned pixels = LIVE_PART((unsigned)IMAGES * OUT_HEIGHT * OUT_WIDTH);
    admit_consumers(); /* the next kernel may start */
    if (elect_one()) {
        init_barriers(warp);
        if (producer >= 0)
            tma_prefetch_map(producer == 0   ? weight_map
                             : producer == 1 ? input_map
                             : producer == 2 ? result_map
                                             : residual_map);
        if (producer == 3)
            prefetch_weights(given.weights);
    }
    mbarrier_publish(CLUSTER);
    const int waves = count_waves(pixels);
    if (STOPS_EARLY && waves == 0)
        return;
    if (producer >= 0) {
        if (WARPGROUPS > 1)
            GIVE_UP_REGISTERS(40);
        if (!elect_one())
            return;
        if (producer == 0)
            produce_weights(weight_map, waves);
        else if (producer == 1)
            produce_input(input_map, waves);
        else if (producer - 2 < WARPGROUPS)
            store_results(result_map, residual_map, producer - 2, waves);
    } else {
        if (WARPGROUPS > 1)
            TAKE_REGISTERS(232);
        if (!CONSTANT_WEIGHTS) /* then the bias, the scale and the shift are not constant either */
            wait_for_producers();
        if (HAS_PROLOGUE)
            fill_prologue_table(given.scale, given.shift);
        const float factor = HAS_RESCALE ? *given.rescale : 1;
#if NARROWS
        consume_tiles_narrowing(warp / 4, waves, given.bias, factor, NARROW_CENTRES, NARROW_FLAGS);
#elif HAS_GENERATED_EPILOGUE
        const epilogue_operands further = {EPILOGUE_VALUES};
        consume_tiles_with_epilogue(warp / 4, waves, given.bias, factor, &further, (double *)workspace);
#else
        consume_tiles(warp / 4, waves, given.bias, factor);
#endif
    }
}
