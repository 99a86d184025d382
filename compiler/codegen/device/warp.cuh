/* Warps and warpgroups. A warpgroup is four consecutive warps, from a multiple of four on. */

DEVICE int lane(void)
{
    return (unsigned)THREAD % 32;
}

#ifdef __CUDA_ARCH__
/* The shuffle tells the compiler that all lanes agree, so that it can use uniform registers. */
DEVICE int warp_index()
{
    return __shfl_sync(~0u, THREAD / 32, 0);
}

/* True in one lane of the warp. From sm_90 on. */
DEVICE bool elect_one()
{
    unsigned chosen;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
    return chosen;
}

DEVICE void sync_warp()
{
    __syncwarp();
}

/* Another lane's value. Every lane must take part. */
DEVICE unsigned shuffle_from(unsigned value, int source_lane)
{
    return __shfl_sync(~0u, value, source_lane);
}

/* A barrier for some of the block's warps. Number 0 is that of barrier(). */
#define NAMED_BARRIER(number, threads)                                                                       \
    asm volatile("bar.sync %0, %1;" : : "n"(number), "n"(threads) : "memory")

/* The registers of each thread of a warpgroup: producers give up what consumers take. Only sm_90a. */
#define GIVE_UP_REGISTERS(count) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(count))
#define TAKE_REGISTERS(count) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(count))

/* False, which the compiler cannot know. `do { ... } while (never())` is a loop that it cannot remove. */
DEVICE int never()
{
    return gridDim.z > 1;
}
#endif
