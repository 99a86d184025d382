/* Counter-based random numbers: the value depends only on the key and the index, on every machine. */
#ifndef BASE_RANDOM_H
#define BASE_RANDOM_H

#include <stdint.h>

/* The SplitMix64 output function. */
static inline uint64_t random_bits(uint64_t key, uint64_t index)
{
    uint64_t z = key + (index + 1) * 0x9E3779B97F4A7C15u;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9u;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBu;
    return z ^ (z >> 31);
}

/* In [0, 1). */
static inline double random_uniform(uint64_t key, uint64_t index)
{
    return (double)(int64_t)(random_bits(key, index) >> 11) * 0x1p-53;
}

/* Mean 0, variance 1 and bell-shaped: the sum of four uniform values, which needs no library call. */
static inline double random_bell(uint64_t key, uint64_t index)
{
    uint64_t bits = random_bits(key, index);
    int sum = (int)((bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48));
    return (sum - 2 * 65535) * (1.7320508075688772 / 65536);
}

/* The cheap generator of dropout masks, in [0, 1). `key` is random_bits(step's key, stream), worked out once
 * for a whole tensor. Its upper half enters between the two rounds, so that streams are not shifted copies
 * of each other. Loop kernels repeat this arithmetic. */
static inline float random_element(uint64_t key, uint32_t position)
{
    uint32_t x = position + (uint32_t)key;
    x = (x ^ x >> 16) * 0x21F0AAADu;
    x = (x ^ x >> 15 ^ (uint32_t)(key >> 32)) * 0x735A2D97u;
    return (float)(x >> 8) * 0x1p-24f;
}

#endif
