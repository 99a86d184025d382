/* The epilogue of wgmma_kernel.cuh. A consumer warpgroup turns its accumulators into subtiles in shared
 * memory, each with a row for a pixel. With CHANNELS_ON_M, ldmatrix and stmatrix transpose on the way. */

enum {
    BIAS_PAIRS = CHANNELS_ON_M ? M_BLOCKS : MMA_N / 8,
    /* A warp's pieces of 16 x 16 in a subtile. */
    PIECES_ACROSS = CHANNELS_ON_M ? (MMA_N + 15) / 16 : SUBTILE_CHANNELS / 16,
    PIECES = PIECES_ACROSS * (CHANNELS_ON_M ? 1 : M_BLOCKS),
    RESIDUALS_AHEAD = 2 /* pieces that are read before their use */
};

DEVICE void sync_warpgroup(int warpgroup)
{
    if (warpgroup == 0)
        NAMED_BARRIER(2, 128);
    else
        NAMED_BARRIER(3, 128);
}

/* This thread's accumulators have their channels in pairs: rows 8 apart, or adjacent columns. */
DEVICE void load_biases(f16 biases[BIAS_PAIRS][2], const f16 *bias, int first_channel)
{
    FOR_UNROLLED (i, BIAS_PAIRS)
        FOR_UNROLLED (half, 2) {
            int c = first_channel + (CHANNELS_ON_M
                                         ? i * 64 + (unsigned)THREAD / 32 % 4 * 16 + half * 8 + lane() / 4
                                         : i * 8 + lane() % 4 * 2 + half);
            biases[i][half] = load_element(bias + min(c, OUT_CHANNELS - 1));
        }
}

DEVICE float quick_gelu_tanh(float x)
{
    float half = 0.5f * x;
    return fmaf(half, quick_tanh(x * fmaf(0.035677408f, x * x, 0.79788456f)), half);
}

DEVICE unsigned activate_and_pack(float low, float high)
{
    return HAS_RELU   ? pack_relu(low, high)
           : HAS_GELU ? pack(quick_gelu_tanh(low), quick_gelu_tanh(high))
                      : pack(low, high);
}

/* The subtile's row for a position of the accumulators. TMA stores a patch's pixels from dense rows, so the
 * positions between the patch's rows are moved behind them. */
DEVICE unsigned dense_row(unsigned position)
{
    const unsigned gap = PATCH_PITCH - PATCH_WIDTH, y = position / PATCH_PITCH, x = position % PATCH_PITCH;
    return !USES_PATCH || y >= PATCH_HEIGHT ? position
           : x < PATCH_WIDTH                ? position - y * gap
                                            : PATCH_HEIGHT * PATCH_WIDTH + y * gap + x - PATCH_WIDTH;
}

/* That for first + offset. `first` is a constant, so a piece within one row of the patch needs no division.
 */
DEVICE unsigned subtile_row(unsigned first, unsigned offset)
{
    if (USES_PATCH && CHANNELS_ON_M && first % PATCH_PITCH + 16 <= PATCH_WIDTH &&
        first / PATCH_PITCH < PATCH_HEIGHT)
        return first + offset - first / PATCH_PITCH * (PATCH_PITCH - PATCH_WIDTH);
    return dense_row(first + offset);
}

/* A piece's matrices of 8 x 8. The last has only two when MMA_N is an odd multiple of 8. */
DEVICE int count_matrices(int piece)
{
    return !CHANNELS_ON_M || piece * 16 + 16 <= MMA_N ? 4 : 2;
}

/* The offset in the subtile that this lane gives to ldmatrix and stmatrix. */
DEVICE unsigned piece_offset(int piece)
{
    if (CHANNELS_ON_M)
        return swizzled(128, subtile_row(piece * 16, count_matrices(piece) == 4 ? piece_n() : lane() % 8),
                        piece_m() * 2);
    return swizzled(SUBTILE_CHANNELS * 2, subtile_row(piece / PIECES_ACROSS * 64, piece_m()),
                    (piece % PIECES_ACROSS * 16 + piece_n()) * 2);
}

/* Replaces a piece's residuals with its results. */
DEVICE void finish_piece(unsigned pairs[4], int subtile, int piece, float accumulators[M_BLOCKS][MMA_N / 2],
                         f16 biases[BIAS_PAIRS][2])
{
    const int m = CHANNELS_ON_M ? subtile : piece / PIECES_ACROSS;
    const int first = CHANNELS_ON_M ? piece * 8 : subtile * 32 + piece % PIECES_ACROSS * 8;
    FOR_UNROLLED (i, count_matrices(piece)) {
        float low = accumulators[m][first + 2 * i], high = accumulators[m][first + 2 * i + 1];
        if (HAS_BIAS) {
            low += widen(CHANNELS_ON_M ? biases[m][i % 2] : biases[first / 4 + i / 2][0]);
            high += widen(CHANNELS_ON_M ? biases[m][i % 2] : biases[first / 4 + i / 2][1]);
        }
        if (HAS_RESIDUAL)
            low += unpack(pairs[i], 0), high += unpack(pairs[i], 1);
        pairs[i] = activate_and_pack(low, high);
    }
}

DEVICE void write_subtile(unsigned stage, int subtile, float accumulators[M_BLOCKS][MMA_N / 2],
                          f16 biases[BIAS_PAIRS][2])
{
    unsigned pairs[PIECES + RESIDUALS_AHEAD][4];
#pragma unroll
    for (int piece = -RESIDUALS_AHEAD; piece < PIECES; piece++) {
        const int later = piece + RESIDUALS_AHEAD;
        if (HAS_RESIDUAL && later < PIECES)
            load_matrices(pairs[later], stage + piece_offset(later), count_matrices(later), CHANNELS_ON_M);
        if (piece < 0)
            continue;
        finish_piece(pairs[piece], subtile, piece, accumulators, biases);
        store_matrices(stage + piece_offset(piece), pairs[piece], count_matrices(piece), CHANNELS_ON_M);
    }
}
