/* The dialect's primitives on a GPU. host.cuh gives the same names to a C compiler. */

/* Takes those of __launch_bounds__: a block's threads and, optionally, the blocks per multiprocessor. */
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define DEVICE static __device__ __forceinline__
#define NOINLINE static __device__ __noinline__
#define TABLE static __device__ const
#define SHARED __shared__
#define UNROLL _Pragma("unroll")
#define UNROLL_1 _Pragma("unroll 1")
#define UNROLL_4 _Pragma("unroll 4")
#define THREAD ((int)threadIdx.x)
#define BLOCK ((int)blockIdx.x)

typedef unsigned short f16;
typedef unsigned short bf16;

DEVICE void barrier()
{
    __syncthreads();
}

DEVICE void fence()
{
    __threadfence();
}

/* Atomically adds one, going from `most` back to zero. Returns the old value. */
DEVICE unsigned count_up_to(unsigned *counter, unsigned most)
{
    return atomicInc(counter, most);
}

/* Every thread of the warp must take part. */
DEVICE unsigned shuffle_bits(unsigned value, int lane_mask)
{
    return __shfl_xor_sync(~0u, value, lane_mask);
}

DEVICE float float_from_bits(unsigned bits)
{
    return __uint_as_float(bits);
}

DEVICE unsigned bits_from_float(float value)
{
    return __float_as_uint(value);
}

DEVICE double double_from_bits(unsigned long long bits)
{
    return __longlong_as_double((long long)bits);
}

DEVICE unsigned long long bits_from_double(double value)
{
    return (unsigned long long)__double_as_longlong(value);
}

/* Programmatic dependent launch. admit_consumers lets the next kernel start before this one ends.
 * wait_for_producers returns once the kernels before this one have ended and their writes are visible. */
#if __CUDA_ARCH__ >= 900
DEVICE void admit_consumers()
{
    asm volatile("griddepcontrol.launch_dependents;");
}

DEVICE void wait_for_producers()
{
    asm volatile("griddepcontrol.wait;" ::: "memory");
}
#else
DEVICE void admit_consumers()
{
}

DEVICE void wait_for_producers()
{
}
#endif

DEVICE void await_producers()
{
    admit_consumers();
    wait_for_producers();
}

DEVICE float from_f16(f16 value)
{
    float result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value));
    return result;
}

/* One of the two values in a word. Reading it in place saves the shift that would take it out. */
DEVICE float from_f16_pair(unsigned pair, int second)
{
    f16 low, high;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
    return from_f16(second ? high : low);
}

DEVICE f16 to_f16(float value)
{
    f16 result;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result) : "f"(value));
    return result;
}

DEVICE bf16 to_bf16(float value)
{
#if __CUDA_ARCH__ >= 800
    bf16 result;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result) : "f"(value));
    return result;
#else
    unsigned bits = __float_as_uint(value);
    return value != value ? 0x7FFF : (bf16)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
#endif
}

/* One access of `bytes` bytes (1, 2, 4, 8 or 16), to or from an address aligned to that. */
typedef unsigned char word_1;
typedef unsigned short word_2;
typedef unsigned word_4;
typedef uint2 word_8;
typedef uint4 word_16;
#define ALIGNED __align__(16)
#define MOVE(bytes, to, from) (*(word_##bytes *)(to) = *(const word_##bytes *)(from))

/* If the condition holds, loads `bytes` bytes (2, 4, 8 or 16) into words, from a constant number of bytes
 * past a global address. NVRTC often makes a branch of an `if`, and the load then cannot overlap the next
 * one. */
#define LOAD_IF(bytes, words, from, offset, holds) LOAD_IF_##bytes(words, "r"(holds), "l"(from), "n"(offset))
#define PREDICATED(holds, load) "{ .reg .pred p; setp.ne.b32 p, " holds ", 0; @p ld.global." load "; }"
#define LOAD_IF_2(words, ...)                                                                                \
    asm volatile(PREDICATED("%1", "u16 %0, [%2+%3]") : "+r"((words)[0]) : __VA_ARGS__)
#define LOAD_IF_4(words, ...)                                                                                \
    asm volatile(PREDICATED("%1", "u32 %0, [%2+%3]") : "+r"((words)[0]) : __VA_ARGS__)
#define LOAD_IF_8(words, ...)                                                                                \
    asm volatile(PREDICATED("%2", "v2.u32 {%0, %1}, [%3+%4]")                                                \
                 : "+r"((words)[0]), "+r"((words)[1])                                                        \
                 : __VA_ARGS__)
#define LOAD_IF_16(words, ...)                                                                               \
    asm volatile(PREDICATED("%4", "v4.u32 {%0, %1, %2, %3}, [%5+%6]")                                        \
                 : "+r"((words)[0]), "+r"((words)[1]), "+r"((words)[2]), "+r"((words)[3])                    \
                 : __VA_ARGS__)

/* Within 2 units in the last place. */
DEVICE float quick_divide(float a, float b)
{
    return __fdividef(a, b);
}

/* Within 2 + |x| units. */
DEVICE float quick_exp(float x)
{
    return __expf(x);
}

/* The same, but a result below the least normal float is zero. */
DEVICE float flushed_exp(float x)
{
    x *= 1.44269504f;
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/* In one instruction, to within a unit in the last place. Subnormal operands and results are zero. */
DEVICE float flushed_reciprocal(float x)
{
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/* 1 / (1 + exp(-x)) in four instructions, as accurate as quick_exp. Subnormal results are zero. */
DEVICE float quick_sigmoid(float x)
{
    x *= -1.44269504f;
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return flushed_reciprocal(x + 1.0f);
}

#if __CUDA_ARCH__ >= 800
DEVICE float maximumf(float a, float b)
{
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

DEVICE float minimumf(float a, float b)
{
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
#else
DEVICE float maximumf(float a, float b)
{
    return a > b || a != a ? a : b;
}

DEVICE float minimumf(float a, float b)
{
    return a < b || a != a ? a : b;
}
#endif

/* Distributed shared memory, from sm_90 on: the blocks of a cluster write to each other's with st.async. A
 * signal is an mbarrier that counts the bytes that have arrived. That is far quicker than a cluster barrier,
 * which flushes all stores. */
DEVICE unsigned shared_address(const void *place)
{
    return (unsigned)__cvta_generic_to_shared(place);
}

DEVICE void cluster_arrive()
{
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

DEVICE void cluster_wait()
{
    asm volatile("barrier.cluster.wait;" ::: "memory");
}

DEVICE void wait_for_bytes(unsigned long long *signal)
{
    asm volatile("{ .reg .pred done;"
                 "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], 0; @!done bra AGAIN; }"
                 :
                 : "r"(shared_address(signal))
                 : "memory");
}

DEVICE void open_cluster(unsigned long long *signals, int count)
{
    for (int i = 0; THREAD == 0 && i < count; i++)
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;"
                     :
                     : "r"(shared_address(signals + i))
                     : "memory");
    cluster_arrive();
}

/* Call it once, before the first send_to_block: all blocks have then initialized their signals. */
DEVICE void await_cluster()
{
    cluster_wait();
}

/* All blocks must be sent the same, which lets the host keep one copy. */
DEVICE void send_to_block(int rank, float *place, float value, unsigned long long *signal)
{
    asm volatile("{ .reg .b32 to, counter;"
                 "mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 counter, %1, %2;"
                 "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %3, [counter]; }"
                 :
                 : "r"(shared_address(place)), "r"(shared_address(signal)), "r"(rank),
                   "r"(__float_as_uint(value))
                 : "memory");
}

/* For every thread of the block, once for each signal. */
DEVICE void await_bytes(unsigned long long *signal, int bytes)
{
    if (THREAD == 0)
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     :
                     : "r"(shared_address(signal)), "r"(bytes)
                     : "memory");
    wait_for_bytes(signal);
}
