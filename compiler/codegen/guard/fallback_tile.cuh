/* What the fallback's contractions share: a block multiplies 64 x 16 by 16 x 64 tiles in FP32, without tensor
 * cores. Shapes, strides and element types are read at run time, so one copy of the code serves every layer.
 *
 * Threads: each of the 256 holds 4 x 4 accumulators, in rows OWN_ROW and up and columns OWN_COLUMN and up.
 * Shared memory: `pool`, which every stage of the fallback uses in turn. Here it holds the two tiles.
 * Given: POOL_BYTES, and the DTYPE_ numbers. */
enum { THREADS = 256, TILE = 64, TILE_K = 16, OWN = 4, ACROSS = TILE / OWN, TILE_STRIDE = TILE + 4 };

SHARED ALIGNED unsigned char pool[POOL_BYTES];

#define TILE_A ((float *)pool)                 /* [k][row] */
#define TILE_B (TILE_A + TILE_K * TILE_STRIDE) /* [k][column] */
#define OWN_ROW (THREAD / ACROSS * OWN)
#define OWN_COLUMN (THREAD % ACROSS * OWN)
/* A thread fills one k of each tile, in OWN rows, so that neighbouring threads read along K. */
#define FILLED_K (THREAD % TILE_K)
#define FILLED_ROW(i) (THREAD / TILE_K + (i) * (THREADS / TILE_K))

/* `possible` is a constant with a bit for each type that `dtype` can be. A branch for every type at every
 * load would take most of a model's compile time. */
#define IS_DTYPE(wanted) (possible == 1 << (wanted) || (possible >> (wanted)&1 && dtype == (wanted)))

DEVICE float load_element(const void *tensor, int possible, int dtype, int at)
{
    return IS_DTYPE(DTYPE_F16)    ? from_f16(((const f16 *)tensor)[at])
           : IS_DTYPE(DTYPE_BF16) ? from_bf16(((const bf16 *)tensor)[at])
           : IS_DTYPE(DTYPE_E4M3) ? from_e4m3(((const unsigned char *)tensor)[at])
           : IS_DTYPE(DTYPE_F64)  ? (float)((const double *)tensor)[at]
                                  : ((const float *)tensor)[at];
}

DEVICE void store_element(void *tensor, int possible, int dtype, int at, float value)
{
    if (IS_DTYPE(DTYPE_F16) || IS_DTYPE(DTYPE_BF16))
        ((f16 *)tensor)[at] = IS_DTYPE(DTYPE_F16) ? to_f16(value) : to_bf16(value);
    else
        ((float *)tensor)[at] = value;
}

/* Waits until both tiles are filled, and returns when they may be filled again. */
DEVICE void multiply_tiles(float accumulators[OWN][OWN])
{
    const float *rows = TILE_A + OWN_ROW, *columns = TILE_B + OWN_COLUMN;
    barrier();
    FOR_UNROLLED (k, TILE_K) {
        ALIGNED float a[OWN];
        ALIGNED float b[OWN];
        MOVE(16, a, rows + k * TILE_STRIDE);
        MOVE(16, b, columns + k * TILE_STRIDE);
        FOR_UNROLLED (i, OWN) {
            EACH (OWN)
                accumulators[i][l] += a[i] * b[l];
        }
    }
    barrier();
}
