/* The CUDA calls that start a kernel of mpc's own, whether a loop kernel or a tensor-core kernel. */
#ifndef RUNTIME_GENERATED_KERNEL_H
#define RUNTIME_GENERATED_KERNEL_H

#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdint.h>

struct kernel_grid {
    uint32_t blocks, threads, shared_bytes, cluster;
};

/* Lifts the kernel's limits on shared memory and cluster size to what the grid needs. */
cudaError_t kernel_allow(cudaKernel_t kernel, struct kernel_grid grid, int device);

/* `dependent` asks for programmatic dependent launch: it may start before the kernel ahead of it on the
 * stream has ended. */
cudaError_t kernel_start(cudaKernel_t kernel, struct kernel_grid grid, void **arguments, cudaStream_t stream,
                         bool dependent);

#endif
