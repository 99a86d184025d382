/* The main loop of wgmma_kernel.cuh: a consumer warpgroup's products over K for one tile. */

/* A warp moves pieces of 16 x 16 with ldmatrix and stmatrix. These are the M and N coordinates of the 8
 * elements whose address this lane gives. M counts from the start of the warpgroup's 64 rows. */
DEVICE int piece_m(void)
{
    return (unsigned)THREAD / 32 % 4 * 16 + (lane() & 8) + (CHANNELS_ON_M ? 0 : lane() % 8);
}

DEVICE int piece_n(void)
{
    return lane() / 16 * 8 + (CHANNELS_ON_M ? lane() % 8 : 0);
}

/* For all consumer threads. Each pair of channels gets its two scales, then its two shifts. */
DEVICE void fill_prologue_table(const float *scale, const float *shift)
{
    float *table = (float *)(shared_memory + PROLOGUE_AT);
#pragma unroll
    for (int first = 0; first < INPUT_LOADS * 64; first += 128 * WARPGROUPS) {
        int c = first + THREAD;
        float factor = c < IN_CHANNELS ? scale[c] : 0, offset = c < IN_CHANNELS ? shift[c] : 0;
        if (c < INPUT_LOADS * 64)
            table[c / 2 * 4 + c % 2] = factor, table[c / 2 * 4 + c % 2 + 2] = offset;
    }
    NAMED_BARRIER(1, 128 * WARPGROUPS);
}

/* Reads a K step of the input into the registers of wgmma's first operand, as relu(scale x + shift). */
DEVICE void apply_prologue(unsigned fragments[4][M_BLOCKS][4], unsigned input, int load)
{
    const float4 *table = (const float4 *)(shared_memory + PROLOGUE_AT) + load * 32 + lane() % 4;
    float4 affine[8];
    FOR_UNROLLED (i, 8)
        affine[i] = table[4 * i];
    FOR_UNROLLED (k, 4)
        FOR_UNROLLED (m, M_BLOCKS)
            load_matrices(fragments[k][m],
                          input + swizzled(128, m * 64 + piece_m(), (k * 16 + piece_n()) * 2), 4, 0);
    FOR_UNROLLED (k, 4)
        FOR_UNROLLED (m, M_BLOCKS)
            FOR_UNROLLED (i, 4) {
                float low = unpack(fragments[k][m][i], 0), high = unpack(fragments[k][m][i], 1);
                float4 by = affine[2 * k + i / 2];
                fragments[k][m][i] = pack_relu(fmaf(low, by.x, by.z), fmaf(high, by.y, by.w));
                pin_fragment(&fragments[k][m][i]);
            }
}

/* How many pixels into a patch a tap starts to read. */
DEVICE unsigned tap_shift(unsigned tap)
{
    return tap * DILATION_X +
           tap / FILTER_WIDTH * (unsigned)(DILATION_Y * PATCH_PITCH - FILTER_WIDTH * DILATION_X);
}

/* What to add to the descriptor of a load of input for instruction k (of 4) of one of its K steps. */
DEVICE unsigned input_shift(unsigned step, unsigned k)
{
    if (!THIN_INPUT)
        return tap_shift(step) * 8 + k * 2;
    const unsigned first = step * 64 + k * 16, tap = first / IN_CHANNELS;
    /* With 8 channels an instruction spans two taps. Past the last, the weights are zero and any input will
     * do. */
    const unsigned to_next_tap = IN_CHANNELS == 8 && tap + 1 < TAPS ? tap_shift(tap + 1) - tap_shift(tap) : 0;
    return (tap_shift(tap) * IN_CHANNELS + first % IN_CHANNELS) / 8 + (to_next_tap << 16);
}

/* Starts one K step as a wgmma group: four instructions for each block of accumulators. */
DEVICE void start_k_step(float accumulators[M_BLOCKS][MMA_N / 2], unsigned weight_stage, unsigned input_stage,
                         int load, int step, int is_first)
{
    const int weight_shift = WEIGHTS_TRANSPOSED ? 16 * 128 / 16 : 2; /* 16 rows or 16 columns */
    const unsigned w = operand_at(weight_stage), x = operand_at(input_stage);
    unsigned fragments[4][M_BLOCKS][4];
    if (HAS_PROLOGUE)
        apply_prologue(fragments, input_stage, load);
    wgmma_fence();
    FOR_UNROLLED (k, 4) {
        const int accumulates = !is_first || k > 0;
        if (THIN_INPUT && step * 64 + k * 16 >= TAPS * IN_CHANNELS)
            break;
        FOR_UNROLLED (m, M_BLOCKS) {
            u64 weights = descriptor(w + k * weight_shift + (CHANNELS_ON_M ? m * 64 * 128 / 16 : 0), 128);
            u64 input =
                descriptor(x + input_shift(step, k) + (CHANNELS_ON_M ? 0 : m * 64 * INPUT_ROW_BYTES / 16),
                           INPUT_ROW_BYTES);
#if HAS_PROLOGUE
            MULTIPLY(accumulators[m], fragments[k][m], weights, accumulates);
#else
            MULTIPLY(accumulators[m], CHANNELS_ON_M ? weights : input, CHANNELS_ON_M ? input : weights,
                     accumulates);
#endif
        }
    }
    wgmma_commit();
}

/* A warp arrives on a stage's "empty" mbarrier. With multicast, it does so in both blocks. */
DEVICE void release(unsigned empty, int multicast)
{
    if (!multicast && lane() == 0)
        mbarrier_arrive(empty);
    if (multicast && lane() < CLUSTER)
        mbarrier_arrive_in_block(empty, lane());
}

DEVICE void pin_accumulators(float accumulators[M_BLOCKS][MMA_N / 2])
{
    FOR_UNROLLED (m, M_BLOCKS)
        FOR_UNROLLED (i, MMA_N / 2)
            pin_accumulator(&accumulators[m][i]);
}

/* wgmma cuts each product of E4M3 off 13 bits below the accumulator's leading one. So a long sum is taken in
 * short runs, which are added here. Meanwhile another warpgroup has the tensor cores. */
DEVICE void promote(float totals[M_BLOCKS][MMA_N / 2], float accumulators[M_BLOCKS][MMA_N / 2])
{
    WGMMA_WAIT(0);
    pin_accumulators(accumulators);
    FOR_UNROLLED (m, M_BLOCKS)
        FOR_UNROLLED (i, MMA_N / 2)
            totals[m][i] += accumulators[m][i];
}

/* The prologue needs two sets of fragments, since wgmma still reads one while the next is made. Short K steps
 * leave no time to compute their descriptors. */
enum {
    LOADS_UNROLLED = HAS_PROLOGUE ? 2 : 1,
    STEPS_UNROLLED = THIN_INPUT || MMA_N * M_BLOCKS <= 64 ? K_STEPS_PER_LOAD : 1
};

/* A K step is awaited and released only after the next has started, so the tensor cores always have work. */
DEVICE void run_main_loop(float accumulators[M_BLOCKS][MMA_N / 2], int wave, int part, float rescale)
{
    pipeline weights = weight_pipeline(CHANNELS_ON_M ? part * WARPGROUP_CHANNELS * 128 : 0,
                                       WEIGHTS_RESIDENT ? 0 : wave * K_STEPS);
    pipeline input = input_pipeline(CHANNELS_ON_M ? 0 : part * WARPGROUP_PIXELS * 128, wave * INPUT_LOADS);
    unsigned used_weights = 0, used_input = 0;
    float totals[M_BLOCKS][MMA_N / 2] = {0};
    if (CONSUMERS > 1 && wave > 0)
        mbarrier_wait(mbarrier_at(ORDER_BARRIERS + wave % CONSUMERS), (wave - 1) / CONSUMERS & 1);
#pragma unroll LOADS_UNROLLED
    for (int load = 0; load < INPUT_LOADS; load++, ADVANCE(input, INPUT_STAGES)) {
#pragma unroll STEPS_UNROLLED
        for (int step = 0; step < K_STEPS_PER_LOAD; step++, ADVANCE(weights, WEIGHT_STAGES)) {
            const unsigned done = load * K_STEPS_PER_LOAD + step;
            const int starts_run =
                PROMOTED_STEPS ? done % (PROMOTED_STEPS + !PROMOTED_STEPS) == 0 : load == 0 && step == 0;
            if (!WEIGHTS_RESIDENT || wave < CONSUMERS)
                wait_until_full(weights);
            if (step == 0)
                wait_until_full(input);
            if (PROMOTED_STEPS && starts_run && done > 0)
                promote(totals, accumulators);
            start_k_step(accumulators, stage_data(weights), stage_data(input), load, step, starts_run);
            WGMMA_WAIT(1);
            if (!WEIGHTS_RESIDENT && (load > 0 || step > 0))
                release(used_weights, MULTICASTS_WEIGHTS);
            if (step == 0 && load > 0)
                release(used_input, MULTICASTS_INPUT);
            used_weights = stage_empty(weights), used_input = stage_empty(input);
        }
    }
    if (CONSUMERS > 1 && lane() == 0)
        mbarrier_arrive(mbarrier_at(ORDER_BARRIERS + (wave + 1) % CONSUMERS));
    WGMMA_WAIT(0);
    if (!WEIGHTS_RESIDENT)
        release(used_weights, MULTICASTS_WEIGHTS);
    release(used_input, MULTICASTS_INPUT);
    pin_accumulators(accumulators);
    FOR_UNROLLED (m, PROMOTED_STEPS ? M_BLOCKS : 0)
        FOR_UNROLLED (i, MMA_N / 2)
            accumulators[m][i] += totals[m][i];
    FOR_UNROLLED (m, HAS_RESCALE ? M_BLOCKS : 0)
        FOR_UNROLLED (i, MMA_N / 2)
            accumulators[m][i] *= rescale;
}
