/* Accesses to global memory that the compiler would otherwise move or split. */
#ifdef __CUDA_ARCH__
/* Marks a variable that lives in global memory. */
#define DEVICE_DATA __device__

/* Loads 2, 4, 8 or 16 bytes through L1. The load is issued here, however much later its value is used. Two
 * bytes fill the word's low half and clear the other. */
DEVICE void load_early(int bytes, unsigned *to, const void *from)
{
    if (bytes == 2)
        asm volatile("ld.relaxed.cta.global.u16 %0, [%1];" : "=r"(to[0]) : "l"(from));
    else if (bytes == 4)
        asm volatile("ld.relaxed.cta.global.b32 %0, [%1];" : "=r"(to[0]) : "l"(from));
    else if (bytes == 8)
        asm volatile("ld.relaxed.cta.global.v2.b32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from));
    else
        asm volatile("ld.relaxed.cta.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "l"(from));
}

/* Keeps its order with other volatile instructions, such as a wait for the kernel that writes the element. */
DEVICE f16 load_element(const f16 *from)
{
    f16 value;
    asm volatile("ld.global.u16 %0, [%1];" : "=h"(value) : "l"(from));
    return value;
}

DEVICE void prefetch_to_l2(const void *address)
{
    asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

DEVICE float4 load_past_l1(const float4 *from)
{
    return __ldcg(from);
}

DEVICE void store_16_bytes(void *to, const unsigned *words)
{
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
}
#endif
