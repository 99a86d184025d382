/* mma.sync, a warp's matrix product from registers. From sm_80 on.
 *
 * d [16, 8] += a [16, K] b [K, 8]. Lane 4 r + c holds columns 2 c and 2 c + 1 of d: of row r in d[0] and
 * d[1], and of row r + 8 in d[2] and d[3]. The PTX manual draws the fragments of a and b. */
#include "compiler/codegen/device/types.cuh"

/* Of two accumulators. With INT8 they hold the bits of ints. */
#define ADD_SUMS(a, b) (INT8 ? float_from_bits(bits_from_float(a) + bits_from_float(b)) : (a) + (b))

#ifdef __CUDA_ARCH__
#define MMA(shape, type)                                                                                     \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "                                      \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                    \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                     \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

/* K is 16. */
DEVICE void mma_16_bits(float d[4], const unsigned a[4], const unsigned b[2])
{
    MMA("m16n8k16", PTX_TYPE);
}

/* K is 8. */
DEVICE void mma_tf32(float d[4], const unsigned a[4], const unsigned b[2])
{
    MMA("m16n8k8", "tf32");
}

/* K is 32, from sm_89 on. */
DEVICE void mma_e4m3(float d[4], const unsigned a[4], const unsigned b[2])
{
    MMA("m16n8k32", "e4m3");
}

#define MMA_INTEGERS(types)                                                                                  \
    asm("mma.sync.aligned.m16n8k32.row.col.s32." types ".s32 "                                               \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                    \
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])                                         \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

/* K is 32, and d holds the bits of ints. At most one factor is unsigned. */
DEVICE void mma_int8(float d[4], const unsigned a[4], const unsigned b[2], int a_unsigned, int b_unsigned)
{
    unsigned sums[4];
    FOR_UNROLLED (i, 4)
        sums[i] = bits_from_float(d[i]);
    if (a_unsigned)
        MMA_INTEGERS("u8.s8");
    else if (b_unsigned)
        MMA_INTEGERS("s8.u8");
    else
        MMA_INTEGERS("s8.s8");
    FOR_UNROLLED (i, 4)
        d[i] = float_from_bits(sums[i]);
}
#endif
