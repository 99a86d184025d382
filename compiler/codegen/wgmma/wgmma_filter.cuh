/* A filter's gradient on Hopper, as a split-K implicit GEMM whose K runs over the pixels:
 *
 *     result [outputs, taps x inputs] = gradient [pixels, outputs]ᵀ input [pixels, taps x inputs]
 *
 * Pixels are the rows of both operands in shared memory, so wgmma reads both transposed. A block computes one
 * split of one tile. With several splits it writes FP32 partial sums to the workspace, and `finish` adds
 * them. With groups, a tile's columns cover the inputs of all the groups that its outputs belong to, and
 * only the products within a group are stored.
 *
 * Warp roles
 *     WARPGROUPS consumers each hold 64 output channels by MMA_N columns. The columns come in chunks, each
 *     of CHUNK input channels under one tap. One producer warp follows them, of which one lane drives TMA.
 *
 *     With runs of pixels (a matrix or im2col), the warpgroups take different output channels, and each
 *     chunk is a load of its own. With patches, which are 8 pixels wide, they take different rows of the
 *     filter, and each chunk reads the same load one tap further right.
 *
 * Shared memory
 *     one pipeline   STAGES x the gradient and then the input for one K step
 *     mbarriers
 *
 * Given by wgmma_filter.c, besides the geometry in wgmma_im2col.cuh
 *     F32_RESULT                  else the result has the operands' type
 *     TAP_STRIDE, OUTER_STRIDE    its strides, of a tap and of an output channel
 *     MULTIPLY                    the wgmma instruction, of 64 x MMA_N x 16
 *     TILES, TILES_ACROSS         all tiles, and those along the columns
 *     CHUNKS_PER_TAP              those that cover a tile's window of input channels
 *     K_STEPS, STEP_PIXELS        the K steps of all SPLITS together, and the pixels of one
 *     PATCH_PITCH                 the pixels in a row of a patch with its halo
 *     LOADED_BYTES, STAGE_BYTES   of a K step, and of its stage
 *     FINISH_THREADS, PARTS       the threads of a block of `finish`, and those that share one sum
 *     WARPGROUPS, CHUNK, STAGES, SHARED_BYTES */
#include "compiler/codegen/device/global_memory.cuh"
#include "compiler/codegen/device/pipeline.cuh"
#include "compiler/codegen/device/warp.cuh"
#include "compiler/codegen/device/wgmma.cuh"
#include "compiler/codegen/wgmma/wgmma_im2col.cuh"

enum {
    CHUNK_BYTES = 2 * CHUNK,
    CHUNKS = MMA_N / CHUNK,
    BOX_BYTES = STEP_PIXELS * 128,
    GRADIENT_BYTES = USES_PATCH ? BOX_BYTES : WARPGROUPS * BOX_BYTES,
    /* A quad is four consecutive accumulators of one thread. These are one split's. */
    QUADS = TILES * WARPGROUPS * 128 * (MMA_N / 8)
};

static_assert(STAGES * STAGE_BYTES + MBARRIER_BYTES <= SHARED_BYTES,
              "the launch has too little shared memory");

/* The first output channel, the tap and the first input channel. */
typedef struct {
    int output, tap, input;
} chunk;

DEVICE chunk chunk_at(unsigned tile, unsigned warpgroup, unsigned number)
{
    unsigned down = tile / TILES_ACROSS, across = tile % TILES_ACROSS, index = across * CHUNKS + number;
    chunk of_patch = {(int)(down * 64),
                      (int)((across / CHUNKS_PER_TAP * WARPGROUPS + warpgroup) * FILTER_WIDTH + number),
                      window_start(down * 64) + (int)(across % CHUNKS_PER_TAP * CHUNK)};
    chunk of_run = {(int)((down * WARPGROUPS + warpgroup) * 64), (int)(index / CHUNKS_PER_TAP),
                    window_start(down * WARPGROUPS * 64) + (int)(index % CHUNKS_PER_TAP * CHUNK)};
    return USES_PATCH ? of_patch : of_run;
}

DEVICE pipeline operand_pipeline(void)
{
    pipeline at = PIPELINE_AT(0, 0, STAGES, STAGE_BYTES, 0u);
    return at;
}

DEVICE void load_patch(map_handle input, map_handle gradient, pipeline to, unsigned tile, unsigned step)
{
    const unsigned across = (OUT_WIDTH + 7) / 8, height = STEP_PIXELS / 8,
                   down = (OUT_HEIGHT + height - 1) / height;
    chunk at = chunk_at(tile, 0, 0);
    int x = step % across * 8, y = step / across % down * height, image = step / (across * down);
    tma_load_4d(stage_data(to), gradient, stage_full(to), 0, at.output, x, y, image);
    tma_load_4d(stage_data(to) + GRADIENT_BYTES, input, stage_full(to), 0, at.input, x - PAD_LEFT,
                y - PAD_TOP + at.tap / FILTER_WIDTH * DILATION_Y, image);
}

DEVICE void load_runs(map_handle input, map_handle gradient, pipeline to, unsigned tile, unsigned step)
{
    FOR_UNROLLED (warpgroup, WARPGROUPS)
        tma_load_2d(stage_data(to) + warpgroup * BOX_BYTES, gradient, stage_full(to), 0,
                    chunk_at(tile, warpgroup, 0).output, step * STEP_PIXELS);
    FOR_UNROLLED (number, CHUNKS) {
        chunk at = chunk_at(tile, 0, number);
        load_run(stage_data(to) + GRADIENT_BYTES + number * BOX_BYTES, input, stage_full(to), 0, at.input,
                 step * STEP_PIXELS, min(at.tap, TAPS - 1));
    }
}

DEVICE void produce(map_handle input, map_handle gradient, int first_step, int end_step)
{
    pipeline operands = operand_pipeline();
#pragma unroll 1
    for (int step = first_step; step < end_step; step++, ADVANCE(operands, STAGES)) {
        wait_until_empty(operands);
        const unsigned tile = (unsigned)BLOCK % TILES;
        mbarrier_arrive_expecting(stage_full(operands), LOADED_BYTES);
        if (USES_PATCH)
            load_patch(input, gradient, operands, tile, step);
        else
            load_runs(input, gradient, operands, tile, step);
    }
}

/* The input's descriptor has a step from chunk to chunk, and one from 8 pixels to the next 8. The two fields
 * swap their meanings when nothing is swizzled, which is so for chunks of 8. */
DEVICE void start_k_step(float accumulators[MMA_N / 2], unsigned stage, int warpgroup, int accumulates)
{
    const int next_pixels = (USES_PATCH ? PATCH_PITCH : 8) * CHUNK_BYTES;
    const int next_chunk = USES_PATCH ? DILATION_X * CHUNK_BYTES : BOX_BYTES;
    const int leading = CHUNK == 8 ? next_pixels : next_chunk, stride = CHUNK == 8 ? next_chunk : next_pixels;
    unsigned gradient = operand_at(stage + (USES_PATCH ? 0 : warpgroup * BOX_BYTES));
    unsigned input =
        operand_at(stage + GRADIENT_BYTES + (USES_PATCH ? warpgroup * DILATION_Y * next_pixels : 0));
    input += leading_offset(leading);
    wgmma_fence();
    FOR_UNROLLED (k, STEP_PIXELS / 16)
        MULTIPLY(accumulators, descriptor(gradient + k * 128, 128),
                 strided_descriptor(input + k * 2 * next_pixels / 16, CHUNK_BYTES, stride),
                 accumulates || k > 0);
    wgmma_commit();
}

/* A K step is awaited and released only after the next has started. Every split has at least one. */
DEVICE void run_main_loop(float accumulators[MMA_N / 2], int warpgroup, int steps)
{
    pipeline operands = operand_pipeline();
    unsigned used = 0;
    int step = 0;
#pragma unroll 1
    do {
        wait_until_full(operands);
        start_k_step(accumulators, stage_data(operands), warpgroup, step > 0);
        WGMMA_WAIT(1);
        if (step > 0 && lane() == 0)
            mbarrier_arrive(used);
        used = stage_empty(operands);
        ADVANCE(operands, STAGES);
    } while (++step < steps);
    WGMMA_WAIT(0);
    FOR_UNROLLED (i, MMA_N / 2)
        pin_accumulator(&accumulators[i]);
}

DEVICE void store_pair(void *result, int output, chunk at, float low, float high)
{
    const unsigned input = at.input - group_start(output);
    const i64 element = (i64)output * OUTER_STRIDE + (i64)at.tap * TAP_STRIDE + (int)input,
              pair = element / 2;
    if (output >= OUT_CHANNELS || at.tap >= TAPS)
        return;
    /* In groups of an odd width, a pair is not aligned and may lie across two of them. */
    if ((GROUP_INPUTS | OUTER_STRIDE | TAP_STRIDE) & 1) {
        FOR_UNROLLED (i, 2)
            if (input + i < GROUP_INPUTS)
                ((f16 *)result)[element + i] = (f16)(pack(low, high) >> 16 * i);
        return;
    }
    if (input >= GROUP_INPUTS)
        return;
    if (F32_RESULT)
        ((float2 *)result)[pair] = make_float2(low, high);
    else
        ((unsigned *)result)[pair] = pack(low, high);
}

/* Stores quad `number` of a thread of a warpgroup in the result. */
DEVICE void store_quad(void *result, unsigned tile, unsigned warpgroup, unsigned number, unsigned thread,
                       float4 quad)
{
    chunk at = chunk_at(tile, warpgroup, number * 8 / CHUNK);
    int output = at.output + thread / 32 * 16 + thread % 32 / 4;
    at.input += number * 8 % CHUNK + thread % 4 * 2;
    store_pair(result, output, at, quad.x, quad.y);
    store_pair(result, output + 8, at, quad.z, quad.w);
}

/* The workspace is [SPLITS][TILES][WARPGROUPS][MMA_N / 8][128] quads, so that its accesses are coalesced. */
DEVICE void consume(int warpgroup, int steps, void *result, float4 *partial)
{
    float accumulators[MMA_N / 2];
    unsigned tile = (unsigned)BLOCK % TILES, thread = (unsigned)THREAD % 128;
    run_main_loop(accumulators, warpgroup, steps);
    FOR_UNROLLED (i, MMA_N / 8) {
        const float *four = accumulators + 4 * i;
        float4 quad = make_float4(four[0], four[1], four[2], four[3]);
        unsigned first = (tile * WARPGROUPS + warpgroup) * (MMA_N / 8) * 128 + thread;
        if (SPLITS == 1)
            store_quad(result, tile, warpgroup, i, thread, quad);
        else
            partial[(unsigned)BLOCK / TILES * QUADS + first + i * 128] = quad;
    }
}

KERNEL(WARPGROUPS * 128 + 32, 1)
heavy(const void *first_operand, const void *second_operand, void *result, float4 *partial,
      MAP_PARAMETER(input_map), MAP_PARAMETER(gradient_map))
{
    const int warp = warp_index(), split = (unsigned)BLOCK / TILES;
    const int first = (i64)split * K_STEPS / SPLITS, end = (i64)(split + 1) * K_STEPS / SPLITS;
    admit_consumers();
    if (warp == 4 * WARPGROUPS && elect_one()) {
        tma_prefetch_map(input_map);
        tma_prefetch_map(gradient_map);
        init_pipeline(0, STAGES, 4 * WARPGROUPS);
    }
    mbarrier_publish(1);
    wait_for_producers();
    if (warp < 4 * WARPGROUPS)
        consume(warp / 4, end - first, result, partial);
    else if (elect_one())
        produce(input_map, gradient_map, first, end);
}

DEVICE void add_quad(float4 *total, float4 more)
{
    total->x += more.x, total->y += more.y, total->z += more.z, total->w += more.w;
}

/* The split-K reduction, always in the same order. PARTS threads share a quad, and meet in shared memory. */
KERNEL(FINISH_THREADS)
finish(const void *first_operand, const void *second_operand, void *result, const float4 *partial,
       MAP_PARAMETER(input_map), MAP_PARAMETER(gradient_map))
{
#if SPLITS > 1
    const unsigned across = FINISH_THREADS / PARTS, quad = BLOCK * across + THREAD % across,
                   part = THREAD / across;
    SHARED float4 totals[FINISH_THREADS];
    float4 total = make_float4(0, 0, 0, 0);
    await_producers();
#pragma unroll 12
    for (unsigned first = 0; first < SPLITS; first += PARTS)
        add_quad(&total, first + part < SPLITS ? load_past_l1(&partial[(first + part) * QUADS + quad])
                                               : make_float4(0, 0, 0, 0));
    if (PARTS > 1) {
        totals[THREAD] = total;
        barrier();
        if (part > 0)
            return;
#pragma unroll
        for (int other = 1; other < PARTS; other++)
            add_quad(&total, totals[THREAD + other * across]);
    }
    store_quad(result, quad / (16 * MMA_N * WARPGROUPS), quad / (16 * MMA_N) % WARPGROUPS,
               quad / 128 % (MMA_N / 8), quad % 128, total);
#endif
}
