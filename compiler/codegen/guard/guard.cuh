/* The last kernel of a guarded plan. It reads the flags that the other kernels raise, and nearly always
 * leaves at once. Otherwise it computes the whole model again in FP32, stage by stage, into the same outputs.
 *
 * The fallback is one kernel because every way to launch more work from the GPU costs each run 3 to 5
 * microseconds, even when it is not taken.
 *
 * Threads and shared memory: as in stages.cuh.
 * Given: GUARD_BLOCKS, N_SLOTS, the FLAG_ and OPERAND_ numbers, the table `inputs` with N_INPUTS and
 * INPUT_DTYPES, and FOR_OUTPUTS(ACTION), which lists small outputs as ACTION(operand, dtype, count). */

enum { BLOCKS_DONE = TICKETS_DONE + 1, OUT_OF_RANGE }; /* further counters; all are zero between runs */

SHARED int raised[FLAGS_PER_SLOT], seen_ordinary, seen_tiny, is_last;
SHARED int is_ordinary[N_INPUTS + 1];

/* A thread sees only a few elements, so most runs raise FLAG_TINY, and one ordinary element refutes it. This
 * looks for one at 256 places of each input, and returns the flag's bytes that still count. The others may
 * stay raised, which does no harm. */
DEVICE unsigned find_suspected_inputs(void **operands)
{
    for (int i = THREAD; i < N_INPUTS; i += THREADS)
        is_ordinary[i] = 0;
    barrier();
    for (int i = 0; i < N_INPUTS; i++) {
        int at = (int)((i64)THREAD * inputs[i].count / THREADS);
        if (fabsf(load_element(operands[inputs[i].operand], INPUT_DTYPES, inputs[i].dtype, at)) >=
            inputs[i].low)
            is_ordinary[i] = 1;
    }
    barrier();
    unsigned suspected = 0;
    for (int i = 0; i < N_INPUTS; i++)
        suspected |= is_ordinary[i] ? 0 : 0xFFu << i % 4 * 8;
    return suspected;
}

DEVICE void read_flags(const unsigned *flags, unsigned suspected)
{
    for (int slot = THREAD; slot < N_SLOTS; slot += THREADS) {
        ALIGNED unsigned words[FLAGS_PER_SLOT];
        MOVE(16, words, flags + slot * FLAGS_PER_SLOT);
        words[FLAG_TINY] &= suspected;
        EACH (FLAGS_PER_SLOT)
            if (words[l])
                raised[l] = 1;
    }
}

/* NaN unless this thread's elements are all finite. */
DEVICE float scan_output(const volatile void *values, int dtype, int count)
{
    float poison = 0;
    FOR_UNROLLED (round, (count + THREADS - 1) / THREADS) {
        int at = round * THREADS + THREAD < count ? round * THREADS + THREAD : count - 1;
        poison += 0 * (dtype == DTYPE_F32 ? ((const volatile float *)values)[at]
                                          : from_f16(((const volatile f16 *)values)[at]));
    }
    return poison;
}

/* Reads the input up to its first ordinary element. */
DEVICE int is_tiny(const struct watched_input *input, const void *values)
{
    enum { ROUND = 8 * THREADS };
    barrier();
    if (THREAD == 0)
        seen_ordinary = seen_tiny = 0;
    int cleared = 0;
    for (i64 first = 0; first < input->count && !cleared; first += ROUND) {
        barrier();
        for (i64 at = first + THREAD; at < first + ROUND && at < input->count; at += THREADS) {
            float magnitude = fabsf(load_element(values, INPUT_DTYPES, input->dtype, (int)at));
            if (magnitude >= input->low)
                seen_ordinary = 1;
            else if (magnitude > 0)
                seen_tiny = 1;
        }
        barrier();
        cleared = seen_ordinary;
    }
    return !cleared && seen_tiny;
}

/* Every block reads the same flags, since only the last one to finish clears them. */
NOINLINE void answer_flags(void **operands)
{
    unsigned *flags = (unsigned *)operands[OPERAND_FLAGS], *counters = (unsigned *)operands[OPERAND_COUNTERS];
    int out_of_range = raised[FLAG_RANGE];
    for (int i = 0; i < N_INPUTS && raised[FLAG_TINY] && !out_of_range; i++)
        out_of_range = !is_ordinary[i] && is_tiny(&inputs[i], operands[inputs[i].operand]);
    if (out_of_range && THREAD == 0) {
        counters[OUT_OF_RANGE] = 1;
        fence();
    }
    /* An overflow can spoil an index, so the fallback repeats the checks, and only its own failures count. */
    if (out_of_range || raised[FLAG_CHECK])
        run_stages(operands, counters);
    if (!finishes_last(&counters[BLOCKS_DONE], GUARD_BLOCKS, &is_last))
        return;
    for (int i = THREAD; i < N_SLOTS * FLAGS_PER_SLOT; i += THREADS)
        flags[i] = 0;
    if (THREAD == 0) {
        counters[NEXT_TICKET] = counters[TICKETS_DONE] = counters[OUT_OF_RANGE] = 0;
        if (out_of_range) /* the count is in host memory */
            *(volatile unsigned *)operands[OPERAND_COUNT] += 1;
    }
}

#define FIND_OUTPUT(operand, dtype, count) const void *output_##operand = operands[operand];
#define SCAN_OUTPUT(operand, dtype, count) poison += scan_output(output_##operand, dtype, count);

/* The addresses and the inputs, which no step writes, are read while the kernel before this one still runs. A
 * block that starts so late that the fallback has already mended the outputs learns of it from OUT_OF_RANGE,
 * which it reads after them. */
KERNEL(THREADS, 2) mpc_guard(void **operands)
{
    const unsigned *flags = (const unsigned *)operands[OPERAND_FLAGS];
    const volatile unsigned *counters = (const unsigned *)operands[OPERAND_COUNTERS];
    FOR_OUTPUTS(FIND_OUTPUT)
    if (THREAD < FLAGS_PER_SLOT)
        raised[THREAD] = 0;
    unsigned suspected = find_suspected_inputs(operands);
    float poison = 0;
#ifdef FOR_CONTRASTS
    poison = (float)lacks_contrast(operands);
#endif
    await_producers();
    FOR_OUTPUTS(SCAN_OUTPUT)
    unsigned known = counters[OUT_OF_RANGE];
    read_flags(flags, suspected);
    if (poison != 0 || known)
        raised[FLAG_RANGE] = 1;
    barrier();
    if (raised[FLAG_RANGE] | raised[FLAG_TINY] | raised[FLAG_CHECK])
        answer_flags(operands);
}
