/* The producer warps of wgmma_kernel.cuh. One lane of each runs these. */

enum { WHOLE_CLUSTER = (1 << CLUSTER) - 1 };

/* Waits until every stage is released. With multicast, other blocks arrive on this one's mbarriers, so it
 * must not exit before that. */
DEVICE void drain(pipeline at, int stages)
{
    for (int i = 0; i < stages; i++, ADVANCE(at, stages))
        wait_until_empty(at);
}

/* Each block brings a share of the weights into L2, ahead of the pipelines. */
DEVICE void prefetch_weights(const void *weights)
{
    const int share = (PREFETCHED_BYTES / GRID + 127) / 128 * 128, first = BLOCK * share;
    const int left = PREFETCHED_BYTES - first;
    if (share > 0 && left > 0)
        tma_prefetch_to_l2((const char *)weights + first, left < share ? left : share);
}

/* Along one axis: the first input pixel of a patch that starts at this pixel of the result. */
DEVICE int patch_start(int pixel, int padding, int taps, int phases)
{
    return phases == 1 ? pixel - padding
                       : (int)((unsigned)(pixel + (taps - 1) * phases - padding) / phases) - (taps - 1);
}

/* The stored tap for a tap of a tile's phase. One that the filter lacks lies past the weights, and is zero.
 */
DEVICE int stored_tap(tile at, unsigned tap)
{
    if (PHASES_X * PHASES_Y == 1)
        return tap;
    const int row = (unsigned)(at.y + (FILTER_HEIGHT - 1) * DILATION_Y * PHASES_Y - PAD_TOP) % PHASES_Y +
                    tap / FILTER_WIDTH * PHASES_Y;
    const int column = (unsigned)(at.x + (FILTER_WIDTH - 1) * DILATION_X * PHASES_X - PAD_LEFT) % PHASES_X +
                       tap % FILTER_WIDTH * PHASES_X;
    return column < STORED_FILTER_WIDTH ? row * STORED_FILTER_WIDTH + column
                                        : STORED_FILTER_HEIGHT * STORED_FILTER_WIDTH;
}

/* K steps take all taps of 64 input channels, then those of the next 64. With groups, a stage is filled in
 * boxes whose rows belong to one group. Each is placed so that the other groups' channels lie outside the
 * tensor, where TMA gives zeros: the stage is a block-diagonal matrix that is never stored. */
DEVICE void load_weights(map_handle map, pipeline to, tile at, unsigned step)
{
    const int channel = at.channel;
    const short multicast = MULTICASTS_WEIGHTS ? WHOLE_CLUSTER : 0;
    const int share = TILE_CHANNELS / (multicast ? CLUSTER : 1);
    const int first = multicast ? (unsigned)BLOCK % CLUSTER * share : 0;
    int k = window_start(channel) + (THIN_INPUT ? step : step / TAPS) * 64;
    int tap = WEIGHTS_PER_IMAGE ? at.image
              : THIN_INPUT      ? 0
              : FLIPPED         ? stored_tap(at, TAPS - 1 - step % TAPS)
                                : step % TAPS;
    mbarrier_arrive_expecting(stage_full(to), WEIGHT_BYTES);
    if (!WEIGHTS_TRANSPOSED) {
        FOR_UNROLLED (box, share / WEIGHT_BOX_ROWS) {
            const int row = first + box * WEIGHT_BOX_ROWS;
            tma_load_3d(stage_data(to) + row * 128, map, stage_full(to), multicast,
                        k - group_start(channel + row), tap, channel + row);
        }
        return;
    }
#pragma unroll
    for (int row = 0; row < share; row += WEIGHT_BOX_ROWS) {
        const unsigned input = k + row % 64, group = GROUPS == 1 ? 0 : input / GROUP_INPUTS;
        tma_load_3d(stage_data(to) + (first + row) * 128, map, stage_full(to), multicast,
                    channel + first + row / 64 * 64 - (int)group * GROUP_OUTPUTS, tap, input);
    }
}

DEVICE void produce_weights(map_handle map, int waves)
{
    /* While the pipeline first fills, only so many loads are in flight, or the first input would queue behind
     * all. */
    const int ahead = WEIGHT_BYTES >= 16384 ? 3 : 40960 / WEIGHT_BYTES;
    if (!CONSTANT_WEIGHTS)
        wait_for_producers();
    pipeline weights = weight_pipeline(0, 0);
    for (int wave = 0; wave < (WEIGHTS_RESIDENT ? 1 : waves); wave++) {
        tile at = tile_at(wave);
#pragma unroll 1
        for (int step = 0; step < K_STEPS; step++, ADVANCE(weights, WEIGHT_STAGES)) {
            if (wave == 0 && step >= ahead && step < WEIGHT_STAGES)
                mbarrier_wait(mbarrier_at(WEIGHT_BARRIERS + 2 * (step - ahead)), 0);
            wait_until_empty(weights);
            load_weights(map, weights, at, step);
        }
    }
    if (MULTICASTS_WEIGHTS && !WEIGHTS_RESIDENT)
        drain(weights, WEIGHT_STAGES);
}

DEVICE void load_input(map_handle map, pipeline to, tile at, unsigned load)
{
    const short multicast = MULTICASTS_INPUT ? WHOLE_CLUSTER : 0;
    const int first = multicast ? (unsigned)BLOCK % CLUSTER * (TILE_PIXELS / CLUSTER) : 0;
    mbarrier_arrive_expecting(stage_full(to), INPUT_BOX_BYTES);
    if (USES_PATCH)
        tma_load_4d(stage_data(to), map, stage_full(to), 0, window_start(at.channel) + load * 64,
                    patch_start(at.x, PAD_LEFT, FILTER_WIDTH, PHASES_X),
                    patch_start(at.y, PAD_TOP, FILTER_HEIGHT, PHASES_Y), at.image);
    else
        load_run(stage_data(to) + first * 128, map, stage_full(to), multicast,
                 window_start(at.channel) + load / TAPS * 64, at.pixel + first, load % TAPS);
}

DEVICE void produce_input(map_handle map, int waves)
{
    pipeline input = input_pipeline(0, 0);
    wait_for_producers();
    for (int wave = 0; wave < waves; wave++) {
        tile at = tile_at(wave);
#pragma unroll 1
        for (int load = 0; load < INPUT_LOADS; load++, ADVANCE(input, INPUT_STAGES)) {
            wait_until_empty(input);
            load_input(map, input, at, load);
        }
    }
    if (MULTICASTS_INPUT)
        drain(input, INPUT_STAGES);
}

/* The corner of a warpgroup's subtile, counted over all of its tiles. */
DEVICE tile subtile_at(int warpgroup, unsigned subtile)
{
    tile at = tile_at(subtile / SUBTILES * CONSUMERS + warpgroup / CONSUMER_WARPGROUPS);
    at.channel += subtile % SUBTILES * SUBTILE_CHANNELS +
                  (CHANNELS_ON_M ? warpgroup % CONSUMER_WARPGROUPS * WARPGROUP_CHANNELS : 0);
    at.pixel += CHANNELS_ON_M ? 0 : warpgroup % CONSUMER_WARPGROUPS * WARPGROUP_PIXELS;
    return at;
}

/* Hands a stage to its warpgroup, with the residual in it. */
DEVICE void offer_subtile(map_handle residual, pipeline to, tile at)
{
    const int pixels = USES_PATCH ? PATCH_HEIGHT * PATCH_WIDTH : WARPGROUP_PIXELS;
    if (!HAS_RESIDUAL && !HAS_NARROW_RESIDUAL) {
        mbarrier_arrive(stage_full(to));
        return;
    }
    mbarrier_arrive_expecting(stage_full(to), pixels * SUBTILE_CHANNELS * (HAS_RESIDUAL ? 2 : 1));
    if (USES_PATCH)
        tma_load_4d(stage_data(to), residual, stage_full(to), 0, at.channel, at.x, at.y, at.image);
    else
        tma_load_2d(stage_data(to), residual, stage_full(to), 0, at.channel, at.pixel);
}

DEVICE void store_results(map_handle result, map_handle residual, int warpgroup, int waves)
{
    int count = (waves - warpgroup / CONSUMER_WARPGROUPS + CONSUMERS - 1) / CONSUMERS * SUBTILES;
    pipeline subtiles = epilogue_pipeline(warpgroup), ahead = subtiles;
    wait_for_producers();
    /* The residual is needed last, so the first input goes before it. That wait is safe only if the input's
     * first stage is never filled again, since its parity would flip back. */
    if (HAS_RESIDUAL && INPUT_STAGES >= INPUT_LOADS * ((TILES + GRID - 1) / GRID))
        mbarrier_wait(mbarrier_at(INPUT_BARRIERS), 0);
    for (int subtile = 0; subtile < SUBTILE_STAGES && subtile < count;
         subtile++, ADVANCE(ahead, SUBTILE_STAGES))
        offer_subtile(residual, ahead, subtile_at(warpgroup, subtile));
#pragma unroll 1
    for (int subtile = 0; subtile < count; subtile++, ADVANCE(subtiles, SUBTILE_STAGES)) {
        tile at = subtile_at(warpgroup, subtile);
        mbarrier_wait(stage_empty(subtiles), subtiles.parity); /* the results of this pass are there */
        if ((EPILOGUE_KEEPS_RESULT || NARROWS) && USES_PATCH)
            tma_store_4d(stage_data(subtiles), result, at.channel, at.x, at.y, at.image);
        else if (EPILOGUE_KEEPS_RESULT || NARROWS)
            tma_store_2d(stage_data(subtiles), result, at.channel, at.pixel);
        if (subtile + SUBTILE_STAGES < count) {
            tma_store_wait();
            offer_subtile(residual, subtiles, subtile_at(warpgroup, subtile + SUBTILE_STAGES));
        }
    }
    tma_store_wait();
}
