/* The dialect's primitives for a C compiler, as cuda.cuh gives them to a GPU. Follows
 * compiler/execute/host/entry.h. No system header is included, so that a name which NVRTC lacks fails here
 * too. */
#define KERNEL(...) static inline void
#define DEVICE static inline
#define NOINLINE static __attribute__((noinline))
#define TABLE static const
#define UNROLL
#define UNROLL_1
#define UNROLL_4

/* A core runs one block at a time. AddressSanitizer guards only plain statics, so under it one core runs all.
 */
#ifdef HOST_ONE_CORE
#define SHARED static
#else
#define SHARED static _Thread_local
#endif

SHARED struct host_place {
    struct host_services *services;
    int block, thread;
} host_place;

#define THREAD (+host_place.thread)
#define BLOCK (+host_place.block)

#define HOST_ENTRY(name, ...)                                                                                \
    void host_entry_##name(struct host_services *host_services, void **host_operands, int host_block,        \
                           int host_thread, int host_end)                                                    \
    {                                                                                                        \
        host_place.services = host_services;                                                                 \
        host_place.block = host_block;                                                                       \
        for (; host_thread < host_end; host_thread++) {                                                      \
            host_place.thread = host_thread;                                                                 \
            name(__VA_ARGS__);                                                                               \
        }                                                                                                    \
    }

typedef unsigned short f16;
typedef unsigned short bf16;

typedef float host_unaryf(float), host_binaryf(float, float);
typedef double host_unary(double), host_binary(double, double);
host_unaryf fabsf, floorf, ceilf, rintf, truncf, sqrtf, expf, exp2f, expm1f, logf, log2f, log1pf, sinf, cosf,
    asinf, acosf, sinhf, coshf, asinhf, acoshf, atanhf, tanhf, erff, erfcf;
host_unary fabs, floor, ceil, rint, trunc, sqrt, exp, exp2, expm1, log, log2, log1p, sin, cos, asin, acos,
    sinh, cosh, asinh, acosh, atanh, tanh, erf, erfc;
host_binaryf fmodf, powf, atan2f, fmaxf, fminf, copysignf;
host_binary fmod, pow, atan2, fmax, fmin, copysign;
float fmaf(float, float, float);
double fma(double, double, double);

DEVICE float rsqrtf(float x)
{
    return 1.0f / sqrtf(x);
}

DEVICE double rsqrt(double x)
{
    return 1.0 / sqrt(x);
}

DEVICE unsigned host_meet(int lane_mask, unsigned value)
{
    struct host_place place = host_place;
    value = place.services->meet(place.services, lane_mask, value);
    host_place = place;
    return value;
}

DEVICE void barrier(void)
{
    host_meet(HOST_BARRIER, 0);
}

DEVICE unsigned shuffle_bits(unsigned value, int lane_mask)
{
    return host_meet(lane_mask & 31, value);
}

DEVICE void admit_consumers(void)
{
}

DEVICE void wait_for_producers(void)
{
}

DEVICE void await_producers(void)
{
}

DEVICE void fence(void)
{
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

/* A cluster's blocks take turns on one core, so they have one copy of shared memory between them. */
DEVICE void open_cluster(unsigned long long *signals, int count)
{
}

DEVICE void await_cluster(void)
{
}

DEVICE void send_to_block(int rank, float *place, float value, unsigned long long *signal)
{
    *place = value;
}

DEVICE void await_bytes(unsigned long long *signal, int bytes)
{
    host_meet(HOST_CLUSTER_BARRIER, 0);
}

DEVICE unsigned count_up_to(unsigned *counter, unsigned most)
{
    unsigned old = __atomic_fetch_add(counter, 1, __ATOMIC_SEQ_CST);
    if (old == most)
        __atomic_store_n(counter, 0, __ATOMIC_SEQ_CST);
    return old;
}

#define HOST_REINTERPRET(to, from, value) (*(to *)&(from){value}) /* compiled without strict aliasing */

DEVICE float float_from_bits(unsigned bits)
{
    return HOST_REINTERPRET(float, unsigned, bits);
}

DEVICE unsigned bits_from_float(float value)
{
    return HOST_REINTERPRET(unsigned, float, value);
}

DEVICE double double_from_bits(unsigned long long bits)
{
    return HOST_REINTERPRET(double, unsigned long long, bits);
}

DEVICE unsigned long long bits_from_double(double value)
{
    return HOST_REINTERPRET(unsigned long long, double, value);
}

#if defined(__F16C__)
DEVICE float from_f16(f16 value)
{
    float result = float_from_bits(value);
    __asm__("vcvtph2ps %0, %0" : "+x"(result));
    return result;
}

DEVICE f16 to_f16(float value)
{
    __asm__("vcvtps2ph $0, %0, %0" : "+x"(value));
    return (f16)bits_from_float(value);
}
#elif defined(__aarch64__)
DEVICE float from_f16(f16 value)
{
    return HOST_REINTERPRET(__fp16, f16, value);
}

DEVICE f16 to_f16(float value)
{
    return HOST_REINTERPRET(f16, __fp16, value);
}
#else
DEVICE float from_f16(f16 value)
{
    unsigned magnitude = value & 0x7FFFu;
    unsigned bits = magnitude < 0x400 ? bits_from_float((float)magnitude * 0x1p-24f)
                                      : (magnitude << 13) + ((magnitude < 0x7C00 ? 112u : 224u) << 23);
    return float_from_bits(bits | (value & 0x8000u) << 16);
}

DEVICE f16 to_f16(float value)
{
    unsigned sign = bits_from_float(value) >> 16 & 0x8000, bits = bits_from_float(value) & 0x7FFFFFFF;
    if (value != value)
        return 0x7FFF;
    if (fabsf(value) >= 65520.0f)
        return (f16)(sign | 0x7C00);
    if (fabsf(value) < 0x1p-14f)
        return (f16)(sign | (unsigned)rintf(fabsf(value) * 0x1p24f));
    return (f16)(sign | (bits - (112u << 23) + 0xFFF + (bits >> 13 & 1)) >> 13);
}
#endif

DEVICE bf16 to_bf16(float value)
{
    unsigned bits = bits_from_float(value);
    return value != value ? 0x7FFF : (bf16)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

static __attribute__((noinline, cold, unused)) void host_misaligned(int bytes)
{
    host_place.services->misaligned(host_place.services, host_place.block, host_place.thread, bytes);
}

/* As in cuda.cuh, `bytes` must be one of these numbers, spelled out. */
enum { HOST_WORD_1 = 1, HOST_WORD_2 = 2, HOST_WORD_4 = 4, HOST_WORD_8 = 8, HOST_WORD_16 = 16 };

DEVICE __attribute__((always_inline)) void host_move(int bytes, void *to, const void *from)
{
    if (((__UINTPTR_TYPE__)to | (__UINTPTR_TYPE__)from) & (bytes - 1))
        host_misaligned(bytes);
    __builtin_memcpy(to, from, bytes);
}

#define ALIGNED __attribute__((aligned(16)))
#define MOVE(bytes, to, from) host_move(HOST_WORD_##bytes, to, from)
#define LOAD_IF(bytes, words, from, offset, holds)                                                           \
    ((holds) ? MOVE(bytes, words, (const char *)(from) + (offset)) : (void)0)

DEVICE float quick_divide(float a, float b)
{
    return a / b;
}

DEVICE float flushed_reciprocal(float x)
{
    return 1.0f / x;
}

DEVICE float quick_sigmoid(float x)
{
    return 1.0f / (1.0f + expf(-x));
}

DEVICE float from_f16_pair(unsigned pair, int second)
{
    return from_f16((f16)(second ? pair >> 16 : pair));
}

DEVICE float quick_exp(float x)
{
    return expf(x);
}

DEVICE float flushed_exp(float x)
{
    return x < -87.3365448f ? 0 : expf(x);
}

DEVICE float maximumf(float a, float b)
{
    return a > b || a != a ? a : b;
}

DEVICE float minimumf(float a, float b)
{
    return a < b || a != a ? a : b;
}
