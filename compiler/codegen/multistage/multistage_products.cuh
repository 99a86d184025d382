/* A K step of multistage_kernel.cuh: a warp loads its fragments from a stage, and multiplies them. */

DEVICE unsigned warp_start(int operand, place at)
{
    return operand == A ? at.warp_m * WARP_ROWS : at.warp_n * WARP_COLUMNS;
}

#if STRICT
/* Without tensor cores a lane keeps the same accumulators, and loads whole rows of a and b for them. */
enum { STEP_K = 4, K_STEPS = TILE_K / STEP_K };

typedef struct {
    ALIGNED float a[WARP_ROWS / 8][STEP_K], b[WARP_COLUMNS / 4][STEP_K];
} fragments;

DEVICE void load_row(float to[STEP_K], int stage, int operand, unsigned row, unsigned aligned_row, int step)
{
    const unsigned char *data = shared_memory + stage;
    if (is_k_major(operand))
        MOVE(16, to, data + stage_offset(operand, row, step * STEP_K, aligned_row, 0));
    else
        FOR_UNROLLED (k, STEP_K)
            to[k] = *(const float *)(data + stage_offset(operand, row, step * STEP_K + k, aligned_row, 0));
}

DEVICE void load_fragments(fragments *to, int stage, int step, place at)
{
    FOR_UNROLLED (i, WARP_ROWS / 8)
        load_row(to->a[i], stage, A, warp_start(A, at) + at.lane / 4, 8 * i, step);
    FOR_UNROLLED (j, WARP_COLUMNS / 4)
        load_row(to->b[j], stage, B, warp_start(B, at) + at.lane % 4 * 2 + j % 2, j / 2 * 8, step);
}

DEVICE void multiply(warp_tile accumulators, fragments *held)
{
    FOR_UNROLLED (k, STEP_K)
        FOR_UNROLLED (i, WARP_ROWS / 8)
            FOR_UNROLLED (j, WARP_COLUMNS / 4) {
                float *sum = &accumulators[i / 2][j / 2][i % 2 * 2 + j % 2];
                *sum = fmaf(held->a[i][k], held->b[j][k], *sum);
            }
}
#else
enum { STEP_K = 32 / ELEMENT_BYTES, K_STEPS = TILE_K / STEP_K };

/* Four registers hold 16 rows: one instruction's operand for a, and two instructions' for b. */
typedef struct {
    unsigned a[WARP_ROWS / 16][4], b[WARP_COLUMNS / 16][4];
} fragments;

/* Which 8 of the 16 rows a register holds, and which half of the K step. */
DEVICE unsigned first_row_in(int operand, unsigned index)
{
    return (operand == A ? index % 2 : index / 2) * 8;
}

DEVICE unsigned first_k_in(int operand, unsigned index)
{
    return (operand == A ? index / 2 : index % 2) * (STEP_K / 2);
}

/* ldmatrix transposes only 16-bit elements, so floats that are not K-major are loaded one by one. */
DEVICE void load_rows(unsigned to[4], int stage, int operand, unsigned later_rows, int step, place at)
{
    const unsigned start = warp_start(operand, at);
    if (F32_OPERANDS && !is_k_major(operand)) {
        FOR_UNROLLED (i, 4)
            to[i] = bits_from_float(
                *(const float *)(shared_memory + stage +
                                 stage_offset(operand, start + at.lane / 4,
                                              first_k_in(operand, i) + at.lane % 4,
                                              later_rows + first_row_in(operand, i), step * STEP_K)));
        return;
    }
    const unsigned row = start + first_row_in(operand, at.lane / 8) + (is_k_major(operand) ? at.lane % 8 : 0);
    const unsigned k = first_k_in(operand, at.lane / 8) + (is_k_major(operand) ? 0 : at.lane % 8);
    load_matrices(to, shared_at(stage + stage_offset(operand, row, k, later_rows, step * STEP_K)), 4,
                  !is_k_major(operand));
}

DEVICE void load_fragments(fragments *to, int stage, int step, place at)
{
    FOR_UNROLLED (i, WARP_ROWS / 16)
        load_rows(to->a[i], stage, A, 16 * i, step, at);
    FOR_UNROLLED (j, WARP_COLUMNS / 16)
        load_rows(to->b[j], stage, B, 16 * j, step, at);
}

DEVICE void multiply(warp_tile accumulators, fragments *held)
{
    if (F32_OPERANDS) {
        FOR_UNROLLED (i, WARP_ROWS / 4)
            held->a[i / 4][i % 4] = round_to_tf32(held->a[i / 4][i % 4]);
        FOR_UNROLLED (j, WARP_COLUMNS / 4)
            held->b[j / 4][j % 4] = round_to_tf32(held->b[j / 4][j % 4]);
    }
    FOR_UNROLLED (j, WARP_COLUMNS / 8)
        FOR_UNROLLED (i, WARP_ROWS / 16) {
            const unsigned *b = held->b[j / 2] + j % 2 * 2;
            if (F32_OPERANDS)
                mma_tf32(accumulators[i][j], held->a[i], b);
            else if (E4M3)
                mma_e4m3(accumulators[i][j], held->a[i], b);
            else if (INT8)
                mma_int8(accumulators[i][j], held->a[i], b, X_UNSIGNED, 0);
            else
                mma_16_bits(accumulators[i][j], held->a[i], b);
        }
}
#endif
