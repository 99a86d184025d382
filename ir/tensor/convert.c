/* Every conversion goes through f32, f64 or i64, whichever holds the source exactly. */
#include "ir/tensor/convert.h"

#include "base/memory.h"

#include <math.h>
#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

enum { RUN = 512 };

#define CONVERT(To, From, expression)                                                                        \
    for (int64_t i = 0; i < count; i++) {                                                                    \
        From x = ((const From *)from)[i];                                                                    \
        ((To *)to)[i] = (To)(expression);                                                                    \
    }

static inline uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

uint16_t f16_from_float(float value)
{
    uint32_t sign = bits_of(value) >> 16 & 0x8000, magnitude = bits_of(value) & 0x7FFFFFFF, half;
    if (magnitude > 0x7F800000)
        half = 0x7E00 | (magnitude >> 13 & 0x3FF);
    else if (magnitude >= bits_of(0x1p16f))
        half = 0x7C00;
    else if (magnitude < bits_of(0x1p-14f)) /* floats near one half are spaced as f16's subnormals are */
        half = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f);
    else
        half = (magnitude - ((127u - 15) << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    return (uint16_t)(sign | half);
}

float float_from_f16(uint16_t half)
{
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = half & 0x7FFF;
    if (magnitude < 0x400)
        return float_of(sign | bits_of((float)magnitude * 0x1p-24f));
    uint32_t rebias = magnitude >= 0x7C00 ? 255 - 31 : 127 - 15;
    return float_of(sign | ((magnitude << 13) + (rebias << 23)));
}

static inline uint16_t bf16_from_float(float value)
{
    uint32_t bits = bits_of(value);
    return (uint16_t)(value != value ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

/* With so many bits of fraction. It rounds to nearest even, and saturates, as cvt.rn.satfinite does. */
static inline uint8_t fp8_from_float(float value, int fraction, float largest)
{
    int bias = (1 << (6 - fraction)) - 1, dropped = 23 - fraction;
    float magnitude = fabsf(value) < largest ? fabsf(value) : largest;
    uint32_t bits = bits_of(magnitude), least_normal = (uint32_t)(128 - bias) << 23;
    uint32_t carrier =
        least_normal + ((uint32_t)dropped << 23); /* floats there are spaced as subnormals are */
    uint32_t code =
        bits < least_normal
            ? bits_of(magnitude + float_of(carrier)) - carrier
            : (bits - (least_normal - (1u << 23)) + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >>
                  dropped;
    return (uint8_t)(value != value ? 0x7F : (bits_of(value) >> 24 & 0x80) | code);
}

static inline float float_from_e4m3(uint8_t code)
{
    int32_t magnitude = code & 0x7F;
    uint32_t bits =
        magnitude < 8 ? bits_of((float)magnitude * 0x1p-9f) : (uint32_t)(magnitude + ((127 - 7) << 3)) << 20;
    return magnitude == 0x7F ? NAN : float_of(bits | (uint32_t)(code & 0x80) << 24);
}

/* Rounding to odd keeps a trace of the lost digits, so that a second, coarser rounding is still correct. */
static inline float odd_float(double value)
{
    float nearest = (float)value;
    uint32_t overshot = fabs((double)nearest) > fabs(value), inexact = (double)nearest != value;
    return float_of((bits_of(nearest) - overshot) | inexact);
}

static inline double odd_double(int64_t value)
{
    const int64_t exact = INT64_C(1) << 53, lost = 0x7FF;
    if ((value > exact || value < -exact) && (value & lost))
        value = (value & ~lost) | (lost + 1);
    return (double)value;
}

static inline int64_t saturated(double value)
{
    return value != value ? 0 : value >= 0x1p63 ? INT64_MAX : value <= -0x1p63 ? INT64_MIN : (int64_t)value;
}

#ifdef __x86_64__
/* Both do whole groups of eight, and return how many elements that was. */
__attribute__((target("avx,f16c"))) static int64_t narrow_f16c(uint16_t *to, const float *from, int64_t count)
{
    int64_t i = 0;
    for (; i + 8 <= count; i += 8)
        _mm_storeu_si128((void *)(to + i),
                         _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT));
    return i;
}

__attribute__((target("avx,f16c"))) static int64_t widen_f16c(float *to, const uint16_t *from, int64_t count)
{
    int64_t i = 0;
    for (; i + 8 <= count; i += 8)
        _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128((const void *)(from + i))));
    return i;
}

/* Every CPU with AVX2 has F16C, which not every compiler can ask about. */
#define WITH_F16C(call) (__builtin_cpu_supports("avx2") ? (call) : 0)
#else
#define WITH_F16C(call) 0
#endif

static void narrow_f16(uint16_t *to, const float *from, int64_t count)
{
    for (int64_t i = WITH_F16C(narrow_f16c(to, from, count)); i < count; i++)
        to[i] = f16_from_float(from[i]);
}

static void widen_f16(float *to, const uint16_t *from, int64_t count)
{
    for (int64_t i = WITH_F16C(widen_f16c(to, from, count)); i < count; i++)
        to[i] = float_from_f16(from[i]);
}

static enum dtype exact_dtype(enum dtype dtype)
{
    return !dtype_is_float(dtype) ? DTYPE_I64 : dtype == DTYPE_F64 ? dtype : DTYPE_F32;
}

/* From a narrow type to its exact_dtype. */
WIDE_VECTORS static void widen(void *restrict to, enum dtype dtype, const void *restrict from, int64_t count)
{
    switch (dtype) {
    case DTYPE_F16: widen_f16(to, from, count); break;
    case DTYPE_BF16: CONVERT(float, uint16_t, float_of((uint32_t)x << 16)) break;
    case DTYPE_E4M3: CONVERT(float, uint8_t, float_from_e4m3(x)) break;
    case DTYPE_E5M2: CONVERT(float, uint8_t, float_from_f16((uint16_t)(x << 8))) break;
    case DTYPE_I32: CONVERT(int64_t, int32_t, x) break;
    case DTYPE_I16: CONVERT(int64_t, int16_t, x) break;
    case DTYPE_U16: CONVERT(int64_t, uint16_t, x) break;
    case DTYPE_I4:
    case DTYPE_I8: CONVERT(int64_t, int8_t, x) break;
    case DTYPE_U4:
    case DTYPE_U8: CONVERT(int64_t, uint8_t, x) break;
    default: CONVERT(int64_t, uint8_t, x != 0) break;
    }
}

/* From exact_dtype(dtype) to a narrow type. */
WIDE_VECTORS static void narrow(enum dtype dtype, void *restrict to, const void *restrict from, int64_t count)
{
    switch (dtype) {
    case DTYPE_F16: narrow_f16(to, from, count); break;
    case DTYPE_BF16: CONVERT(uint16_t, float, bf16_from_float(x)) break;
    case DTYPE_E4M3: CONVERT(uint8_t, float, fp8_from_float(x, 3, 448)) break;
    case DTYPE_E5M2: CONVERT(uint8_t, float, fp8_from_float(x, 2, 57344)) break;
    case DTYPE_I32: CONVERT(uint32_t, int64_t, x) break;
    case DTYPE_U16:
    case DTYPE_I16: CONVERT(uint16_t, int64_t, x) break;
    case DTYPE_BOOL: CONVERT(uint8_t, int64_t, x != 0) break;
    default: CONVERT(uint8_t, int64_t, x) break;
    }
}

/* These three give exact_dtype(goal), in such a way that narrowing it to the goal is correct. */
WIDE_VECTORS static void cross_f32(enum dtype goal, void *restrict to, const void *restrict from,
                                   int64_t count)
{
    switch (goal) {
    case DTYPE_F64: CONVERT(double, float, x) break;
    case DTYPE_BOOL: CONVERT(int64_t, float, x != 0) break;
    default: CONVERT(int64_t, float, saturated(x)) break;
    }
}

WIDE_VECTORS static void cross_f64(enum dtype goal, void *restrict to, const void *restrict from,
                                   int64_t count)
{
    switch (goal) {
    case DTYPE_F32: CONVERT(float, double, x) break;
    case DTYPE_E4M3:
    case DTYPE_E5M2:
    case DTYPE_F16:
    case DTYPE_BF16: CONVERT(float, double, odd_float(x)) break;
    case DTYPE_BOOL: CONVERT(int64_t, double, x != 0) break;
    default: CONVERT(int64_t, double, saturated(x)) break;
    }
}

static void cross_i64(enum dtype goal, void *restrict to, const void *restrict from, int64_t count)
{
    switch (goal) {
    case DTYPE_F64: CONVERT(double, int64_t, x) break;
    case DTYPE_F32: CONVERT(float, int64_t, x) break;
    default: CONVERT(float, int64_t, odd_float(odd_double(x))) break;
    }
}

static void convert_run(enum dtype to_dtype, void *to, enum dtype from_dtype, const void *from, int64_t count)
{
    union {
        float floats[RUN];
        double doubles[RUN];
        int64_t integers[RUN];
    } widened, crossed;
    enum dtype source = exact_dtype(from_dtype), target = exact_dtype(to_dtype);
    if (from_dtype != source) {
        void *next = to_dtype == source ? to : &widened;
        widen(next, from_dtype, from, count);
        from = next;
    }
    if (source != target) {
        void *next = to_dtype == target ? to : &crossed;
        (source == DTYPE_F32   ? cross_f32
         : source == DTYPE_F64 ? cross_f64
                               : cross_i64)(to_dtype, next, from, count);
        from = next;
    }
    if (to_dtype != target)
        narrow(to_dtype, to, from, count);
}

void convert_elements(enum dtype to_dtype, void *to, enum dtype from_dtype, const void *from, int64_t count)
{
    size_t to_size = dtype_size(to_dtype), from_size = dtype_size(from_dtype);
    if (to_dtype == from_dtype && to_dtype != DTYPE_BOOL && count) {
        memcpy(to, from, (size_t)count * to_size);
        return;
    }
    for (int64_t done = 0; done < count; done += RUN)
        convert_run(to_dtype, (char *)to + (size_t)done * to_size, from_dtype,
                    (const char *)from + (size_t)done * from_size, MIN(count - done, RUN));
}

void round_to_tf32(float *values, int64_t count)
{
    for (int64_t i = 0; i < count; i++) {
        union {
            float value;
            uint32_t bits;
        } element = {values[i]};
        element.bits = (element.bits + 0x1000) & ~0x1FFFu;
        values[i] = values[i] != values[i] ? values[i] : element.value;
    }
}
