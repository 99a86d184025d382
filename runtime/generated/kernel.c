#include "runtime/generated/kernel.h"

#include "runtime/plan/plan.h"

cudaError_t kernel_allow(cudaKernel_t kernel, struct kernel_grid grid, int device)
{
    cudaError_t error = cudaSuccess;
    if (grid.shared_bytes)
        error = cudaKernelSetAttributeForDevice(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                                (int)grid.shared_bytes, device);
    if (!error && grid.cluster > PLAN_PORTABLE_CLUSTER)
        error = cudaKernelSetAttributeForDevice(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1,
                                                device);
    return error;
}

cudaError_t kernel_start(cudaKernel_t kernel, struct kernel_grid grid, void **arguments, cudaStream_t stream,
                         bool dependent)
{
    cudaLaunchAttribute attributes[2] = {0};
    cudaLaunchConfig_t config = {.gridDim = {grid.blocks, 1, 1},
                                 .blockDim = {grid.threads, 1, 1},
                                 .dynamicSmemBytes = grid.shared_bytes,
                                 .stream = stream,
                                 .attrs = attributes};
    if (grid.cluster > 1)
        attributes[config.numAttrs++] = (cudaLaunchAttribute){.id = cudaLaunchAttributeClusterDimension,
                                                              .val.clusterDim = {grid.cluster, 1, 1}};
    if (dependent)
        attributes[config.numAttrs++] =
            (cudaLaunchAttribute){.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                  .val.programmaticStreamSerializationAllowed = 1};
    return cudaLaunchKernelExC(&config, (const void *)kernel, arguments);
}
