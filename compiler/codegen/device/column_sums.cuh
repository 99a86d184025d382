/* The second kernel of a step whose generated epilogue has sums (codegen/epilogue.h).
 *
 * The first kernel cuts the rows into parts, none of which crosses a segment. For each it leaves its sums in
 * the workspace, as double [part][column][sum]. A block of this kernel adds those of one segment and a few
 * columns, always in the same order, and hands each group's totals to the epilogue.
 *
 * Given
 *     SUM_COLUMNS, GROUP_COLUMNS, SEGMENT_PARTS    all columns, those that are added together, and the parts
 *     FINISH_COLUMNS, FINISH_SLICES                a block's columns, and its threads for each
 *     FINISH_MAPS                                  the parameters after the workspace */

enum {
    ROUNDS = (SEGMENT_PARTS + FINISH_SLICES - 1) / FINISH_SLICES,
    BATCH_ROUNDS = ROUNDS < 16 / EPILOGUE_SUMS ? ROUNDS : 16 / EPILOGUE_SUMS
};

KERNEL(FINISH_COLUMNS *FINISH_SLICES)
finish(OPERAND_PARAMETERS EPILOGUE_PARAMETERS, const double *partial FINISH_MAPS)
{
    const epilogue_operands operands = {EPILOGUE_VALUES};
    const unsigned across = SUM_COLUMNS / FINISH_COLUMNS, segment = (unsigned)BLOCK / across;
    const unsigned first = (unsigned)BLOCK % across * FINISH_COLUMNS, thread = THREAD;
    SHARED double slices[EPILOGUE_SUMS][FINISH_COLUMNS * FINISH_SLICES];
    double totals[EPILOGUE_SUMS] = {0};
    partial += ((u64)segment * SEGMENT_PARTS * SUM_COLUMNS + first + thread % FINISH_COLUMNS) * EPILOGUE_SUMS;
    await_producers();
    /* A batch's loads are all in flight at once. */
#pragma unroll 1
    for (unsigned batch = 0; batch < ROUNDS; batch += BATCH_ROUNDS) {
        double loaded[BATCH_ROUNDS][EPILOGUE_SUMS];
        FOR_UNROLLED (i, BATCH_ROUNDS) {
            const unsigned part = (batch + i) * FINISH_SLICES + thread / FINISH_COLUMNS;
            FOR_UNROLLED (sum, EPILOGUE_SUMS)
                loaded[i][sum] =
                    part < SEGMENT_PARTS ? partial[(u64)part * SUM_COLUMNS * EPILOGUE_SUMS + sum] : 0;
        }
        FOR_UNROLLED (i, BATCH_ROUNDS)
            FOR_UNROLLED (sum, EPILOGUE_SUMS)
                totals[sum] += loaded[i][sum];
    }
    FOR_UNROLLED (sum, EPILOGUE_SUMS)
        slices[sum][thread] = totals[sum];
    barrier();
    /* Up to 16 slices are left, and then added with the columns of their group. */
    const int left = FINISH_SLICES < 16 ? FINISH_SLICES : 16;
    if (FINISH_SLICES > left) {
        if (thread < left * FINISH_COLUMNS)
            FOR_UNROLLED (sum, EPILOGUE_SUMS) {
                FOR_UNROLLED (i, FINISH_SLICES / left - 1)
                    totals[sum] += slices[sum][thread + (i + 1) * left * FINISH_COLUMNS];
                slices[sum][thread] = totals[sum];
            }
        barrier();
    }
    if (thread >= FINISH_COLUMNS / GROUP_COLUMNS)
        return;
    FOR_UNROLLED (sum, EPILOGUE_SUMS) {
        totals[sum] = 0;
#pragma unroll 16
        for (int i = 0; i < left * GROUP_COLUMNS; i++)
            totals[sum] +=
                slices[sum][i / GROUP_COLUMNS * FINISH_COLUMNS + thread * GROUP_COLUMNS + i % GROUP_COLUMNS];
    }
    epilogue_conclude(&operands, segment, first / GROUP_COLUMNS + thread, totals);
}
