/* The part of the dialect that is the same on every target. Follows cuda.cuh or host.cuh.
 *
 * Stored plans hold their loop kernels' source without these three files, and the host target compiles it. So
 * a name in them may be added, but never removed or given another meaning. */
typedef long long i64;
typedef unsigned long long u64;

/* Repeats a statement for each element `l` of a vector. */
#define EACH(elements) UNROLL for (int l = 0; l < elements; l++)
#define FOR_UNROLLED(index, count) UNROLL for (int index = 0; index < (count); index++)
#define INFINITE float_from_bits(0x7F800000u)
#define NOT_A_NUMBER float_from_bits(0x7FC00000u)

DEVICE float from_bf16(bf16 value)
{
    return float_from_bits((unsigned)value << 16);
}

DEVICE float from_bf16_pair(unsigned pair, int second)
{
    return float_from_bits(second ? pair & 0xFFFF0000u : pair << 16);
}

/* FP8 rounds to nearest even and saturates. From sm_89 on, one instruction does what this does. */
DEVICE unsigned char to_fp8(float value, int fraction, float largest)
{
    const int dropped = 23 - fraction;
    const unsigned least_normal = (129u - (1u << (6 - fraction))) << 23,
                   carrier = least_normal + (dropped << 23);
    float magnitude = fminf(fabsf(value), largest);
    unsigned bits = bits_from_float(magnitude), half = (1u << (dropped - 1)) - 1 + (bits >> dropped & 1);
    unsigned code = bits < least_normal ? bits_from_float(magnitude + float_from_bits(carrier)) - carrier
                                        : (bits - least_normal + (1u << 23) + half) >> dropped;
    return (unsigned char)(value != value ? 0x7F : (bits_from_float(value) >> 24 & 0x80) | code);
}

DEVICE unsigned char to_e4m3(float value)
{
#if __CUDA_ARCH__ >= 890
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0f), "f"(value));
    return (unsigned char)pair;
#else
    return to_fp8(value, 3, 448);
#endif
}

DEVICE float from_e4m3(unsigned char code)
{
#if __CUDA_ARCH__ >= 890
    unsigned pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)code));
    return from_f16_pair(pair, 0);
#else
    return (code & 0x7F) == 0x7F ? NOT_A_NUMBER
                                 : 256 * from_f16((f16)((code & 0x80) << 8 | (code & 0x7F) << 7));
#endif
}

/* Four codes in a word, the first in its lowest byte. The ReLU costs nothing, and keeps a NaN. */
DEVICE unsigned to_e4m3_quad(const float *values, int relu)
{
    unsigned quad = 0;
#if __CUDA_ARCH__ >= 890
#define TO_E4M3_QUAD(form)                                                                                   \
    asm("{ .reg .b16 low, high; cvt.rn.satfinite" form ".e4m3x2.f32 low, %2, %1; "                           \
        "cvt.rn.satfinite" form ".e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"                       \
        : "=r"(quad)                                                                                         \
        : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]))
    if (relu)
        TO_E4M3_QUAD(".relu");
    else
        TO_E4M3_QUAD("");
#else
    FOR_UNROLLED (i, 4)
        quad |= (unsigned)to_e4m3(relu && values[i] < 0 ? 0 : values[i]) << 8 * i;
#endif
    return quad;
}

DEVICE float from_e4m3_quad(unsigned quad, int which)
{
#if __CUDA_ARCH__ >= 890
    unsigned pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)(quad >> which / 2 * 16)));
    return from_f16_pair(pair, which % 2);
#else
    return from_e4m3((unsigned char)(quad >> 8 * which));
#endif
}

DEVICE unsigned char to_e5m2(float value)
{
    return to_fp8(value, 2, 57344);
}

DEVICE float from_e5m2(unsigned char code)
{
    return from_f16((f16)(code << 8));
}

/* One of the two values in a byte. */
DEVICE int from_u4_pair(int pair, int second)
{
    return pair >> 4 * second & 15;
}

DEVICE int from_i4_pair(int pair, int second)
{
    return (from_u4_pair(pair, second) ^ 8) - 8;
}

DEVICE double maximum(double a, double b)
{
    return a > b || a != a ? a : b;
}

DEVICE double minimum(double a, double b)
{
    return a < b || a != a ? a : b;
}

DEVICE float sigmoidf(float x)
{
    return quick_sigmoid(x);
}

DEVICE double sigmoid(double x)
{
    return 1.0 / (1.0 + exp(-x));
}

/* The normal distribution's density, and its integral to within 1e-7 (Abramowitz and Stegun, 26.2.17). With
 * erff a GELU kernel is bound by arithmetic instead of by memory. */
DEVICE float normal_densityf(float x)
{
    return 0.39894228f * flushed_exp(-0.5f * x * x);
}

DEVICE float normal_belowf(float x)
{
    float t = flushed_reciprocal(1.0f + 0.2316419f * fabsf(x));
    float tail =
        normal_densityf(x) * t *
        (0.31938153f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
    return x < 0 ? tail : 1.0f - tail;
}

DEVICE float geluf(float x)
{
    return x * normal_belowf(x);
}

DEVICE double gelu(double x)
{
    return 0.5 * x * (1.0 + erf(0.7071067811865476 * x));
}

/* (1 + tanh u) / 2 is sigmoid(2 u). */
DEVICE float gelu_tanhf(float x)
{
    return x * sigmoidf(x * (1.5957691f + 0.071354816f * x * x));
}

DEVICE double gelu_tanh(double x)
{
    return x * sigmoid(1.5957691216057308 * x * (1.0 + 0.044715 * x * x));
}

DEVICE float gelu_slopef(float x)
{
    return normal_belowf(x) + x * normal_densityf(x);
}

DEVICE double gelu_slope(double x)
{
    return 0.5 + 0.5 * erf(0.7071067811865476 * x) + 0.3989422804014327 * x * exp(-0.5 * x * x);
}

DEVICE float gelu_tanh_slopef(float x)
{
    float gate = sigmoidf(x * (1.5957691f + 0.071354816f * x * x));
    return gate + gate * (1.0f - gate) * x * (1.5957691f + 0.21406445f * x * x);
}

DEVICE double gelu_tanh_slope(double x)
{
    double gate = sigmoid(1.5957691216057308 * x * (1.0 + 0.044715 * x * x));
    return gate + gate * (1.0 - gate) * x * 1.5957691216057308 * (1.0 + 0.134145 * x * x);
}

/* As in base/random.h. */
DEVICE u64 random_bits(u64 key, u64 index)
{
    u64 z = key + (index + 1) * 0x9E3779B97F4A7C15ull;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ull;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBull;
    return z ^ (z >> 31);
}

DEVICE float random_element(u64 key, unsigned position)
{
    unsigned x = position + (unsigned)key;
    x = (x ^ x >> 16) * 0x21F0AAADu;
    x = (x ^ x >> 15 ^ (unsigned)(key >> 32)) * 0x735A2D97u;
    return (float)(x >> 8) * (1.0f / 16777216);
}

/* Truncates and saturates; NaN gives 0. */
DEVICE i64 to_integer(double x)
{
    return x != x                        ? 0
           : x >= 9223372036854775807.0  ? 0x7FFFFFFFFFFFFFFFLL
           : x <= -9223372036854775807.0 ? -0x7FFFFFFFFFFFFFFFLL - 1
                                         : (i64)x;
}

DEVICE int shuffle_int(int value, int lane_mask)
{
    return (int)shuffle_bits((unsigned)value, lane_mask);
}

DEVICE float shuffle_float(float value, int lane_mask)
{
    return float_from_bits(shuffle_bits(bits_from_float(value), lane_mask));
}

DEVICE i64 shuffle_i64(i64 value, int lane_mask)
{
    u64 high = shuffle_bits((unsigned)((u64)value >> 32), lane_mask);
    return (i64)(high << 32 | shuffle_bits((unsigned)value, lane_mask));
}

DEVICE double shuffle_double(double value, int lane_mask)
{
    return double_from_bits((u64)shuffle_i64((i64)bits_from_double(value), lane_mask));
}

/* True in the last of `blocks` blocks to get here, which then sees what the others wrote. Leaves the counter
 * zero. */
DEVICE int finishes_last(unsigned *counter, unsigned blocks, int *shared_answer)
{
    barrier();
    if (THREAD == 0) {
        fence();
        *shared_answer = count_up_to(counter, blocks - 1) == blocks - 1;
        fence();
    }
    barrier();
    return *shared_answer;
}
