/* The Tensor Memory Accelerator of sm_90, which one thread tells to copy a box of a tensor. A tensor map (see
 * runtime/generated/launch.h) holds the tensor's layout, the box's size and the swizzle. Coordinates start
 * with the innermost axis. Outside the tensor, loads give zeros and stores are dropped.
 *
 * A load counts its bytes on an mbarrier. `multicast` is 0, or has a bit for each block of the cluster that
 * gets the box, at the same address and on its own mbarrier. */
#ifdef __CUDA_ARCH__
struct __align__(64) tensor_map
{
    u64 words[16];
};

#define MAP_PARAMETER(name) const __grid_constant__ tensor_map name
typedef const tensor_map &map_handle;

DEVICE void tma_prefetch_map(map_handle map)
{
    asm volatile("prefetch.tensormap [%0];" : : "l"(&map) : "memory");
}

/* The address and the size are multiples of 16. */
DEVICE void tma_prefetch_to_l2(const void *from, int bytes)
{
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"(from), "r"(bytes) : "memory");
}

/* Copies adjacent bytes, with no tensor map. The addresses and the size are multiples of 16. */
DEVICE void tma_load_bytes(unsigned to, const void *from, int bytes, unsigned mbarrier)
{
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :
                 : "r"(to), "l"(from), "r"(bytes), "r"(mbarrier)
                 : "memory");
}

#define TMA_LOAD_WITH(shape, suffix, operands, ...)                                                          \
    asm volatile("cp.async.bulk.tensor." shape ".mbarrier::complete_tx::bytes" suffix " [%0], " operands ";" \
                 :                                                                                           \
                 : "r"(to), "l"(&map), "r"(mbarrier), __VA_ARGS__                                            \
                 : "memory")
#define TMA_LOAD(shape, operands, ...)                                                                       \
    if (multicast)                                                                                           \
        TMA_LOAD_WITH(shape, ".multicast::cluster", operands ", %3", "h"(multicast), __VA_ARGS__);           \
    else                                                                                                     \
        TMA_LOAD_WITH(shape, "", operands, "n"(0), __VA_ARGS__)

DEVICE void tma_load_2d(unsigned to, map_handle map, unsigned mbarrier, short multicast, int a, int b)
{
    TMA_LOAD("2d.shared::cluster.global", "[%1, {%4, %5}], [%2]", "r"(a), "r"(b));
}

DEVICE void tma_load_3d(unsigned to, map_handle map, unsigned mbarrier, short multicast, int a, int b, int c)
{
    TMA_LOAD("3d.shared::cluster.global", "[%1, {%4, %5, %6}], [%2]", "r"(a), "r"(b), "r"(c));
}

DEVICE void tma_load_4d(unsigned to, map_handle map, unsigned mbarrier, short multicast, int a, int b, int c,
                        int d)
{
    TMA_LOAD("4d.shared::cluster.global", "[%1, {%4, %5, %6, %7}], [%2]", "r"(a), "r"(b), "r"(c), "r"(d));
}

/* Walks over a convolution's windows, from the one whose corner is (x, y) on through rows and images. Of each
 * it loads the pixel that lies `right` and `down` from the corner. */
DEVICE void tma_load_im2col(unsigned to, map_handle map, unsigned mbarrier, short multicast, int channel,
                            int x, int y, int image, short right, short down)
{
    TMA_LOAD("4d.shared::cluster.global.im2col", "[%1, {%4, %5, %6, %7}], [%2], {%8, %9}", "r"(channel),
             "r"(x), "r"(y), "r"(image), "h"(right), "h"(down));
}

DEVICE void tma_store_2d(unsigned from, map_handle map, int a, int b)
{
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
                 :
                 : "l"(&map), "r"(from), "r"(a), "r"(b)
                 : "memory");
}

DEVICE void tma_store_4d(unsigned from, map_handle map, int a, int b, int c, int d)
{
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];"
                 :
                 : "l"(&map), "r"(from), "r"(a), "r"(b), "r"(c), "r"(d)
                 : "memory");
}

/* Returns when this thread's stores have read their shared memory. */
DEVICE void tma_store_wait()
{
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" : : : "memory");
}
#endif
