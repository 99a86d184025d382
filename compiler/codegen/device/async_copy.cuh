/* cp.async: copies from global to shared memory that do not pass through registers. From sm_80 on. `to` is an
 * offset in shared memory. */
#include "compiler/codegen/device/shared_memory.cuh"

#ifdef __CUDA_ARCH__
/* Unless `inside`, it writes zeros and reads nothing. */
DEVICE void async_copy_16(int to, const void *from, int inside)
{
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_at(to)), "l"(from), "r"(inside ? 16 : 0)
                 : "memory");
}

DEVICE void async_copy_4(int to, const void *from)
{
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" : : "r"(shared_at(to)), "l"(from) : "memory");
}

/* Ends a group: the copies that this thread has started since the last one, which may be none. */
DEVICE void async_copy_commit()
{
    asm volatile("cp.async.commit_group;" : : : "memory");
}

/* Waits for all but this thread's `pending` latest groups. */
#define ASYNC_COPY_WAIT_FOR_GROUPS(pending)                                                                  \
    asm volatile("cp.async.wait_group %0;" : : "n"(pending) : "memory")

/* Waits for this thread's copies. */
DEVICE void async_copy_wait()
{
    asm volatile("cp.async.wait_all;" : : : "memory");
}
#endif
