/* How mma_kernel.cuh loads x and w. No load is under a branch: what lies outside an operand is read from
 * `zeros`, or from the operand's last row where the result is dropped. */

static DEVICE_DATA ALIGNED element zeros[LANE_K];

/* A lane's 16 bytes of each group in one K step. */
typedef unsigned x_step[X_GROUPS][4], w_step[W_GROUPS][4];

/* Where a lane's rows of x start. `inside` has a bit for each row (low half) and each column (high half) of a
 * window that is not padding. */
typedef struct {
    int offsets[X_GROUPS];
    unsigned inside[X_GROUPS];
} x_rows;

/* Where a lane is along K in one K step. */
typedef struct {
    int k, channel, offset;
    unsigned tap; /* its two bits in x_rows.inside */
} k_position;

DEVICE int first_k(place at, int step)
{
    return at.slice * SLICE_K + STEP_K * step + LANE_K * at.quad;
}

#define IS_IN_K(k) (SLICE_K * WARPS_K * CLUSTER == K || (k) < K)

DEVICE unsigned rounded(unsigned word)
{
    return F32_OPERANDS ? round_to_tf32(word) : word;
}

/* For an operand that is not K-major: loads adjacent rows, one for each group, at each of the lane's elements
 * of K, and transposes them in registers. */
DEVICE void load_transposed(unsigned (*to)[4], int groups, int vectors, const element *from, int row,
                            int n_rows, int row_stride, int k, int k_stride)
{
    unsigned words[8][8];
    FOR_UNROLLED (e, LANE_K) {
        FOR_UNROLLED (i, vectors ? (groups + LANE_K - 1) / LANE_K : 0) {
            const element *source = IS_IN_K(k + e) ? from + (at_most(row, n_rows - groups) + k * k_stride) +
                                                         (e * k_stride + i * LANE_K)
                                                   : zeros;
            load_early(sizeof(element) * at_most(groups, LANE_K), words[e] + 4 * i, source);
        }
        FOR_UNROLLED (g, vectors ? 0 : groups) {
            const element *source =
                IS_IN_K(k + e)
                    ? from + (at_most(row + g, n_rows - 1) * row_stride + k * k_stride) + e * k_stride
                    : zeros;
            load_early(sizeof(element), &words[e][g], source);
        }
    }
    FOR_UNROLLED (g, groups)
        FOR_UNROLLED (e, 4)
            to[g][e] = F32_OPERANDS ? words[e][g]
                       : vectors    ? join_halves(words[2 * e][g / 2], words[2 * e + 1][g / 2], g % 2)
                                    : join_halves(words[2 * e][g], words[2 * e + 1][g], 0);
}

/* Constants are added to the pointer last, so that they become the loads' immediate offsets. */
DEVICE void load_w(w_step to, const element *w, place at, int step)
{
    enum { RAGGED = COLUMNS % TILE_COLUMNS != 0 };
    int column = at.first_column + (8 * at.warp_n + at.group_row) * W_GROUPS, k = first_k(at, step);
    if (W_K_MAJOR)
        FOR_UNROLLED (g, W_GROUPS) {
            const element *source =
                IS_IN_K(k)
                    ? w + ((RAGGED ? at_most(column + g, COLUMNS - 1) : column) * W_ROW + first_k(at, 0)) +
                          (RAGGED ? 0 : g * W_ROW) + STEP_K * step
                    : zeros;
            load_early(16, to[g], source);
        }
    else
        load_transposed(to, W_GROUPS, W_ROW_VECTORS, w, column, COLUMNS, W_ROW, k, W_K);
}

/* The instruction's first operand, for a pair of groups and half of a K step. */
DEVICE void interleave(unsigned to[4], w_step from, int pair, int half)
{
    FOR_UNROLLED (i, 4)
        to[i] = rounded(from[2 * pair + i % 2][2 * half + i / 2]);
}

/* Where that operand is kept, with index = 2 pair + half. */
DEVICE unsigned *kept_weights(place at, int step, int index)
{
    return (unsigned *)shared_memory +
           4 * ((((at.warp_k * WARPS_N + at.warp_n) * K_STEPS + step) * W_GROUPS + index) * 32 + at.lane);
}

/* Copies the block's weights to shared memory. The WARPS_M warps that use the same ones take alternate K
 * steps. */
DEVICE void keep_weights(const element *w, place at)
{
    enum {
        OWN_STEPS = (K_STEPS + WARPS_M - 1) / WARPS_M,
        IN_FLIGHT = OWN_STEPS < 16 / W_GROUPS ? OWN_STEPS : 16 / W_GROUPS
    };
#pragma unroll 1
    for (int first = at.warp_m; first < K_STEPS; first += IN_FLIGHT * WARPS_M) {
        w_step loaded[IN_FLIGHT];
        FOR_UNROLLED (i, IN_FLIGHT)
            load_w(loaded[i], w, at, at_most(first + i * WARPS_M, K_STEPS - 1));
        FOR_UNROLLED (i, IN_FLIGHT)
            FOR_UNROLLED (index, W_GROUPS) {
                ALIGNED unsigned operand[4];
                interleave(operand, loaded[i], index / 2, index % 2);
                if (K_STEPS % (IN_FLIGHT * WARPS_M) == 0 || first + i * WARPS_M < K_STEPS)
                    MOVE(16, kept_weights(at, first + i * WARPS_M, index), operand);
            }
    }
}

DEVICE x_rows locate_rows(place at, int tile)
{
    x_rows rows;
    FOR_UNROLLED (g, X_GROUPS) {
        unsigned row = tile * TILE_ROWS + tile_row(at, g, at.group_row);
        row = ROWS % TILE_ROWS && X_K_MAJOR ? at_most(row, ROWS - 1) : row;
        rows.inside[g] = 0;
#if WINDOWED
        int top = (int)(row / OUT_W % OUT_H) * STRIDE_H - PAD_H, left = (int)(row % OUT_W) * STRIDE_W - PAD_W;
        rows.offsets[g] = (int)(row / (OUT_H * OUT_W)) * X_IMAGE + top * X_LINE + left * X_ROW;
        FOR_UNROLLED (r, WINDOW_H)
            rows.inside[g] |= (unsigned)(top + r * DILATION_H) < IN_H ? 1u << r : 0;
        FOR_UNROLLED (s, WINDOW_W)
            rows.inside[g] |= (unsigned)(left + s * DILATION_W) < IN_W ? 0x10000u << s : 0;
#else
        rows.offsets[g] = X_K_MAJOR ? row * X_ROW : row;
#endif
    }
    return rows;
}

#if WINDOWED
/* K runs over the channels of each tap in turn. In the two special cases, the compiler can divide once for
 * all steps. */
DEVICE k_position locate_k(place at, int step)
{
    unsigned k = first_k(at, step), first = at.slice * SLICE_K, tap = k / CHANNELS, channel = k % CHANNELS;
    if (CHANNELS % SLICE_K == 0) {
        tap = first / CHANNELS;
        channel = first % CHANNELS + STEP_K * step + LANE_K * at.quad;
    } else if (SLICE_K % CHANNELS == 0 && CHANNELS % STEP_K == 0) {
        tap = first / CHANNELS + (unsigned)STEP_K * step / CHANNELS;
        channel = (unsigned)STEP_K * step % CHANNELS + LANE_K * at.quad;
    }
    int r = tap / WINDOW_W, s = tap % WINDOW_W;
    int offset = r * (DILATION_H * X_LINE) + s * (DILATION_W * X_ROW) + (int)channel;
    k_position position = {(int)k, (int)channel, offset, 1u << (r & 15) | 0x10000u << s};
    return position;
}
#else
/* `offset` is the constant part of k. */
DEVICE k_position locate_k(place at, int step)
{
    k_position position = {first_k(at, step), first_k(at, step), STEP_K * step, 0};
    return position;
}
#endif

/* False in the padding, and past the end of K. */
DEVICE int is_in_x(const x_rows *rows, int group, k_position at)
{
    return IS_IN_K(at.k) && (!PADDED || !(at.tap & ~rows->inside[group]));
}

DEVICE const element *x_source(const element *x, const x_rows *rows, int group, k_position at)
{
    if (!is_in_x(rows, group, at))
        return zeros;
    return WINDOWED ? x + (rows->offsets[group] + at.offset)
                    : x + (rows->offsets[group] + at.k - at.offset) + at.offset;
}

DEVICE void load_x(x_step to, const element *x, const x_rows *rows, place at, int step)
{
    k_position position = locate_k(at, step);
    if (X_K_MAJOR)
        FOR_UNROLLED (g, X_GROUPS)
            load_early(16, to[g], x_source(x, rows, g, position));
    else
        load_transposed(to, X_GROUPS, X_ROW_VECTORS, x, rows->offsets[0], ROWS, X_ROW, position.k, X_K);
}

DEVICE void fill_prologue_table(const float *scale, const float *shift)
{
    float *table = (float *)(shared_memory + PROLOGUE_AT);
#pragma unroll 4
    for (int i = 4 * THREAD; i < CHANNELS; i += 4 * THREADS) {
        MOVE(16, table + i, scale + i);
        MOVE(16, table + CHANNELS + i, shift + i);
    }
}

/* Makes x relu(scale x + shift). Padding stays zero. */
DEVICE void apply_prologue(x_step x, const x_rows *rows, k_position at)
{
    const float *table = (const float *)(shared_memory + PROLOGUE_AT);
    ALIGNED float scale[8], shift[8];
    int channel = IS_IN_K(at.k) ? at.channel : 0;
    move(32, scale, table + channel);
    move(32, shift, table + CHANNELS + channel);
    FOR_UNROLLED (g, X_GROUPS)
        FOR_UNROLLED (i, 4) {
            unsigned pair = pack_relu(fmaf(unpack(x[g][i], 0), scale[2 * i], shift[2 * i]),
                                      fmaf(unpack(x[g][i], 1), scale[2 * i + 1], shift[2 * i + 1]));
            x[g][i] = is_in_x(rows, g, at) ? pair : 0;
        }
}
