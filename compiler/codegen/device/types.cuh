/* Conversions of 16-bit elements. Given BF16: whether `f16` holds bfloat16 instead of FP16.
 *
 * A pair is two elements in one register, the first in the low half. */

DEVICE float widen(f16 value)
{
    return BF16 ? from_bf16(value) : from_f16(value);
}

DEVICE float unpack(unsigned pair, int high)
{
    return BF16 ? float_from_bits(high ? pair & 0xFFFF0000u : pair << 16)
                : from_f16((f16)(high ? pair >> 16 : pair));
}

#ifdef __CUDA_ARCH__
#if BF16
#define PTX_TYPE "bf16"
#else
#define PTX_TYPE "f16"
#endif

DEVICE unsigned pack(float low, float high)
{
    unsigned pair;
    asm("cvt.rn." PTX_TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

/* Applies a ReLU while packing, at no cost. NaN stays NaN. */
DEVICE unsigned pack_relu(float low, float high)
{
    unsigned pair;
    asm("cvt.rn.relu." PTX_TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

/* The pair of the low halves of a and b, or of their high halves. */
DEVICE unsigned join_halves(unsigned a, unsigned b, int high)
{
    return __byte_perm(a, b, high ? 0x7632 : 0x5410);
}

/* Byte i is byte number `selector >> 4 i & 7` of a and then b. */
DEVICE unsigned permute_bytes(unsigned a, unsigned b, unsigned selector)
{
    return __byte_perm(a, b, selector);
}

/* Rounds to nearest. The tensor cores would truncate. */
DEVICE unsigned round_to_tf32(unsigned word)
{
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(float_from_bits(word)));
    return word;
}
#endif
