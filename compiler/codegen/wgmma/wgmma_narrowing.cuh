/* How wgmma_kernel.cuh runs a generated epilogue that only narrows the result to E4M3 (codegen/epilogue.h).
 * It needs CHANNELS_ON_M. The codes are made from the accumulators, and TMA stores them and loads a residual
 * of such codes. That takes about a quarter of the instructions of wgmma_generated_epilogue.cuh.
 *
 * A subtile has a row of 64 bytes for each pixel, of which each warp owns 16. A thread has a quad of
 * accumulators for every 8 pixels: channels c and c + 8 of two pixels. ldmatrix and stmatrix transpose only
 * units of 16 bits, so the lanes first trade codes, until each has channels 2 c and 2 c + 1.
 *
 * Given by wgmma_generated.c
 *     NARROW_SCALE, NARROW_RESIDUAL_SCALE, NARROW_RELU    the arithmetic
 *     NARROW_CENTRES, NARROW_FLAGS    the parameters that have those and the guard's flags, if HAS_... is 1
 */

enum { QUADS = MMA_N / 8, SPANS = SUBTILE_PIXELS / 32 }; /* a span is the four quads of one stmatrix */

DEVICE unsigned pair_channels(unsigned quad)
{
    const int even = lane() / 4 % 4 * 8 + lane() % 4;
    return permute_bytes(shuffle_from(quad, even), shuffle_from(quad, even + 4),
                         lane() < 16 ? 0x5140 : 0x7362);
}

/* Its inverse. */
DEVICE unsigned part_channels(unsigned pairs)
{
    const int lower = lane() / 8 * 4 + lane() % 4;
    return permute_bytes(shuffle_from(pairs, lower), shuffle_from(pairs, lower + 16),
                         lane() & 4 ? 0x7531 : 0x6420);
}

DEVICE unsigned warp_channel(void)
{
    return (unsigned)THREAD / 32 % 4 * 16;
}

DEVICE unsigned span_offset(int span)
{
    return swizzled(64, dense_row(span * 32 + lane()), warp_channel());
}

/* The codes will overwrite other warps' residuals. */
DEVICE void add_wide_residual(float *values, unsigned stage, float scale, int warpgroup)
{
    FOR_UNROLLED (piece, PIECES) {
        unsigned pairs[4];
        load_matrices(pairs, stage + piece_offset(piece), count_matrices(piece), 1);
        FOR_UNROLLED (i, 2 * count_matrices(piece))
            values[piece * 8 + i] += scale * unpack(pairs[i / 2], i % 2);
    }
    sync_warpgroup(warpgroup);
}

DEVICE void add_narrow_residual(float *values, unsigned stage, float scale)
{
    FOR_UNROLLED (span, SPANS) {
        unsigned pairs[4];
        load_matrices(pairs, stage + span_offset(span), 4, 1);
        FOR_UNROLLED (quad, min(QUADS - 4 * span, 4)) {
            const unsigned codes = part_channels(pairs[quad]);
            FOR_UNROLLED (i, 4)
                values[16 * span + 4 * quad + i] += scale * from_e4m3_quad(codes, i);
        }
    }
}

static_assert(!HAS_GELU || !HAS_NARROW_CENTRES, "the centres are subtracted before the activation");

DEVICE void write_codes(unsigned stage, float *values, const f16 biases[2], const float centres[2],
                        float rescale, int warpgroup)
{
    const int has_relu = HAS_RELU || NARROW_RELU;
    const float early = HAS_GELU ? 1 : NARROW_SCALE; /* it commutes with a ReLU */
    FOR_UNROLLED (i, MMA_N / 2)
        values[i] = fmaf(values[i], early * rescale,
                         (HAS_BIAS ? early * widen(biases[i / 2 % 2]) : 0) - centres[i / 2 % 2]);
    if (HAS_RESIDUAL)
        add_wide_residual(values, stage, early, warpgroup);
    /* The guard counts on the loop kernel to see a -inf from a 16-bit factor before its ReLU. NaN passes. */
    FOR_UNROLLED (i, NARROW_RELU && !E4M3 ? MMA_N / 2 : 0)
        values[i] = fmaf(values[i], 0, values[i]);
    if (HAS_NARROW_RESIDUAL)
        add_narrow_residual(values, stage, NARROW_SCALE * NARROW_RESIDUAL_SCALE);
    FOR_UNROLLED (i, HAS_GELU ? MMA_N / 2 : 0)
        values[i] = NARROW_SCALE * quick_gelu_tanh(values[i]);
    FOR_UNROLLED (i, has_relu && HAS_NARROW_CENTRES ? MMA_N / 2 : 0)
        values[i] = maximumf(values[i], -centres[i / 2 % 2]);
    FOR_UNROLLED (span, SPANS) {
        unsigned pairs[4] = {0};
        FOR_UNROLLED (quad, min(QUADS - 4 * span, 4))
            pairs[quad] =
                pair_channels(to_e4m3_quad(values + 16 * span + 4 * quad, has_relu && !HAS_NARROW_CENTRES));
        store_matrices(stage + span_offset(span), pairs, 4, 1);
    }
}

/* Whether TMA stores this row of the subtile. The others hold anything. */
DEVICE int is_stored(tile at, unsigned row)
{
    if (!USES_PATCH)
        return (int)row < min(IMAGES * OUT_HEIGHT * OUT_WIDTH - at.pixel, WARPGROUP_PIXELS);
    return at.image < IMAGES && (int)(row / PATCH_WIDTH) < min(OUT_HEIGHT - at.y, PATCH_HEIGHT) &&
           at.x + (int)(row % PATCH_WIDTH) < OUT_WIDTH;
}

/* Whether one of this lane's share of its warp's codes is saturated or NaN: 0x7E or 0x7F, but for the sign.
 */
DEVICE int finds_saturated(const unsigned char *stage, tile at)
{
    unsigned found = 0;
    sync_warp();
    FOR_UNROLLED (span, SPANS) {
        const unsigned row = span * 32 + lane();
        ALIGNED unsigned codes[4];
        unsigned carries = 0;
        MOVE(16, codes, stage + swizzled(64, row, warp_channel()));
        FOR_UNROLLED (i, 4)
            carries |= (codes[i] & 0x7F7F7F7Fu) + 0x02020202u;
        found |= is_stored(at, row) ? carries : 0;
    }
    return (found & 0x80808080u) && at.channel + warp_channel() < OUT_CHANNELS;
}

DEVICE void consume_tiles_narrowing(int warpgroup, int waves, const f16 *bias, float rescale,
                                    const float *all_centres, unsigned *flags)
{
    const int part = warpgroup % CONSUMER_WARPGROUPS; /* of the tile */
    pipeline subtiles = epilogue_pipeline(warpgroup);
#pragma unroll 1
    for (int wave = warpgroup / CONSUMER_WARPGROUPS; wave < waves; wave += CONSUMERS) {
        float accumulators[M_BLOCKS][MMA_N / 2];
        f16 biases[BIAS_PAIRS][2];
        if (HAS_BIAS)
            load_biases(biases, bias, tile_at(wave).channel + part * WARPGROUP_CHANNELS);
        float centres[M_BLOCKS][2] = {0};
        FOR_UNROLLED (i, HAS_NARROW_CENTRES ? 2 * M_BLOCKS : 0) {
            const int c = tile_at(wave).channel + part * WARPGROUP_CHANNELS + i / 2 * 64 + warp_channel() +
                          i % 2 * 8 + lane() / 4;
            load_early(4, (unsigned *)&centres[i / 2][i % 2], all_centres + min(c, OUT_CHANNELS - 1));
        }
        run_main_loop(accumulators, wave, part, 1);
        FOR_UNROLLED (subtile, SUBTILES) {
            wait_until_full(subtiles);
            write_codes(stage_data(subtiles), accumulators[subtile], biases[subtile], centres[subtile],
                        rescale, warpgroup);
            if (HAS_NARROW_FLAGS &&
                finds_saturated(shared_memory + (stage_data(subtiles) - shared_at(0)),
                                subtile_at(warpgroup, wave / CONSUMERS * SUBTILES + subtile)))
                *(unsigned char *)flags = 1;
            fence_async_proxy();
            mbarrier_arrive(stage_empty(subtiles));
            ADVANCE(subtiles, SUBTILE_STAGES);
        }
    }
}
