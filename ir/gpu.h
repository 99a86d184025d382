/* What each GPU architecture has, holds and can do in a second: the rows of ir/gpus.def. An architecture is
 * 90 for sm_90. */
#ifndef IR_GPU_H
#define IR_GPU_H

#include <stdbool.h>
#include <stdint.h>

enum {
    GPU_OLDEST = 75,   /* CUDA 13 dropped the earlier ones */
    GPU_REFERENCE = 90 /* the estimates of time are fitted on it */
};

/* The same on every architecture. */
enum {
    GPU_REGISTER_FILE = 65536,       /* registers of a multiprocessor */
    GPU_RESERVED_SHARED_BYTES = 1024 /* the most that the driver keeps for each block */
};

enum gpu_feature {
    GPU_TF32 = 1 << 0,
    GPU_BF16 = 1 << 1,
    GPU_ASYNC_COPY = 1 << 2, /* cp.async, and with it mma.sync of shape m16n8k16 */
    GPU_CLUSTERS = 1 << 3,   /* thread block clusters */
    GPU_TMA = 1 << 4,
    GPU_DEPENDENT_LAUNCH = 1 << 5, /* programmatic dependent launch */
    GPU_WGMMA = 1 << 6,            /* code that uses it runs on that architecture alone */
    GPU_FP8 = 1 << 7,              /* tensor cores that take E4M3 */
};

struct gpu {
    uint32_t last_architecture;
    unsigned features;
    int shared_kib, threads, blocks;
    int fp32_per_cycle, tf32_per_cycle, half_per_cycle;
    const char *card;
    int multiprocessors;
    double gigahertz, gigabytes_per_second;
};

const struct gpu *gpu_of(uint32_t architecture);
bool gpu_has(uint32_t architecture, enum gpu_feature feature);
/* The most shared memory that a block can have. */
int64_t gpu_shared_bytes(uint32_t architecture);

/* Bytes and operations in a second. fp32_flops is without tensor cores, and so is tf32_flops without TF32. */
struct gpu_rates {
    double bytes, fp32_flops, tf32_flops, half_flops;
};

/* Of the architecture's card at its highest clocks, which it does not hold under load. */
struct gpu_rates gpu_peak_rates(uint32_t architecture);
/* Rates that were measured on GPU_REFERENCE, at the same shares of this architecture's peaks. */
struct gpu_rates gpu_scale_rates(uint32_t architecture, struct gpu_rates measured);
/* What one more small kernel adds to a CUDA graph. `dependent` allows programmatic dependent launch. */
double gpu_launch_seconds(uint32_t architecture, bool dependent);

#endif
