/* The encodings of the floats that contractions take. Elements are little-endian. */
#ifndef RUNTIME_PLAN_FLOAT_BITS_H
#define RUNTIME_PLAN_FLOAT_BITS_H

#include "runtime/include/mpc.h"

#include <stdbool.h>

struct float_bits {
    uint32_t bytes, sign, infinity;
    uint32_t nan; /* the one that a GPU's arithmetic gives */
};

static inline struct float_bits float_bits_of(int dtype)
{
    if (dtype == MPC_F32)
        return (struct float_bits){4, 0x80000000, 0x7F800000, 0x7FFFFFFF};
    if (dtype == MPC_E4M3) /* it has no infinity, so that is its largest value */
        return (struct float_bits){1, 0x80, 0x7E, 0x7F};
    return (struct float_bits){2, 0x8000, dtype == MPC_F16 ? 0x7C00 : 0x7F80, 0x7FFF};
}

static inline bool float_bits_are_nan(struct float_bits type, uint32_t element)
{
    return (element & ~type.sign) > type.infinity;
}

static inline bool float_bits_are_finite(struct float_bits type, uint32_t element)
{
    return (element & ~type.sign) < type.infinity;
}

#endif
