/* wgmma, a warpgroup's asynchronous matrix product. Only sm_90a.
 *
 * d [64, N] = a [64, 16] b [16, N], plus d if `accumulates`. b is in shared memory, and a is there (SS) or in
 * registers (RS). Warp w holds 16 rows of d from 16 w on. Register i of a lane is in
 *
 *     row lane / 4 + 8 (i / 2 % 2), column 8 (i / 4) + 2 (lane % 4) + i % 2
 *
 * The order of use is
 *
 *     wgmma_fence, some instructions, wgmma_commit, other work, WGMMA_WAIT
 *
 * Where E4M3 is 1, a and b have 32 elements of that type along K, in the same bytes, and are never
 * transposed.
 *
 * An instruction must name each register of d, so the host writes a macro for each that a kernel uses, in
 * terms of WGMMA_SS or WGMMA_RS. See define_wgmma in wgmma/wgmma_source.h. */
#include "compiler/codegen/device/types.cuh"

/* The low half of a matrix descriptor: the operand's address in units of 16 bytes. The swizzle follows the
 * bits of the address, so an operand may start at any row of a tile. */
DEVICE unsigned operand_at(unsigned address)
{
    return (address & 0x3FFFF) >> 4;
}

/* Add it to that for the descriptor's leading byte offset. In a transposed operand, that is the step along M
 * or N from one swizzled row to the next. Without a swizzle, it is the step from the first 8 of K to the
 * second. */
DEVICE unsigned leading_offset(unsigned bytes)
{
    return bytes / 16 << 16;
}

/* Rows have 16 (not swizzled), 32, 64 or 128 bytes. `stride_bytes` leads from 8 rows to the next 8. */
DEVICE u64 strided_descriptor(unsigned operand, int row_bytes, int stride_bytes)
{
    const u64 swizzle = row_bytes == 128 ? 1 : row_bytes == 64 ? 2 : row_bytes == 32 ? 3 : 0;
    return swizzle << 62 | (u64)(stride_bytes / 16) << 32 | operand;
}

DEVICE u64 descriptor(unsigned operand, int row_bytes)
{
    return strided_descriptor(operand, row_bytes, 8 * row_bytes);
}

#ifdef __CUDA_ARCH__
#if E4M3
#define WGMMA_PTX(n, predicate, operands, transposes)                                                        \
    "{ .reg .pred p; setp.ne.b32 p, " predicate ", 0; "                                                      \
    "wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 " operands ", p, 1, 1; }"
#else
#define WGMMA_PTX(n, predicate, operands, transposes)                                                        \
    "{ .reg .pred p; setp.ne.b32 p, " predicate ", 0; "                                                      \
    "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." PTX_TYPE "." PTX_TYPE " " operands                     \
    ", p, 1, 1, " transposes "; }"
#endif

/* `predicate` and `operands` are PTX that refers to the asm's operands. The rest are the constraints of d. */
#define WGMMA_SS(d, a, b, accumulates, n, a_transposed, b_transposed, predicate, operands, ...)              \
    asm volatile(WGMMA_PTX(n, predicate, operands, #a_transposed ", " #b_transposed)                         \
                 : __VA_ARGS__                                                                               \
                 : "r"((int)(accumulates)), "l"(b), "l"(a))
#define WGMMA_RS(d, a, b, accumulates, n, a_transposed, b_transposed, predicate, operands, ...)              \
    asm volatile(WGMMA_PTX(n, predicate, operands, #b_transposed)                                            \
                 : __VA_ARGS__                                                                               \
                 : "r"((int)(accumulates)), "l"(b), "r"((a)[0]), "r"((a)[1]), "r"((a)[2]), "r"((a)[3]))

/* Orders earlier accesses to the registers before the instructions that follow. */
DEVICE void wgmma_fence()
{
    asm volatile("wgmma.fence.sync.aligned;" : : : "memory");
}

/* Makes a group of the instructions since the last one. */
DEVICE void wgmma_commit()
{
    asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory");
}

/* Returns when all groups but the latest `pending` are complete. */
#define WGMMA_WAIT(pending) asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(pending) : "memory")

/* The compiler does not know that wgmma is asynchronous. These keep it from moving a read of an accumulator
 * above the wait, or a write of a register of `a` below the fence. */
DEVICE void pin_accumulator(float *value)
{
    asm volatile("" : "+f"(*value) : : "memory");
}

DEVICE void pin_fragment(unsigned *pair)
{
    asm volatile("" : "+r"(*pair) : : "memory");
}
#endif
