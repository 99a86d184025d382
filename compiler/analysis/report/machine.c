#include "compiler/analysis/report/machine.h"

#include "compiler/nvrtc_library.h"
#include "runtime/library/library.h"

#include <cuda_runtime_api.h>

static void write_version(struct version *version, uint64_t number, uint64_t major_unit, uint64_t minor_unit)
{
    unsigned major = (unsigned)(number / major_unit), minor = (unsigned)(number % major_unit / minor_unit);
    if (number && minor_unit == 100)
        snprintf(version->text, sizeof version->text, "%u.%u.%u", major, minor, (unsigned)(number % 100));
    else if (number)
        snprintf(version->text, sizeof version->text, "%u.%u", major, minor);
}

void machine_versions(struct version versions[VERSION_COUNT])
{
    int driver = 0, runtime = 0, major = 0, minor = 0;
    if (cudaDriverGetVersion(&driver) != cudaSuccess || cudaRuntimeGetVersion(&runtime) != cudaSuccess)
        (void)cudaGetLastError();
    if (nvrtc_load(NULL))
        nvrtc.Version(&major, &minor);
    versions[0] = (struct version){"mpc", "mpc", MPC_VERSION};
    versions[1] = (struct version){"driver", "driver API"};
    versions[2] = (struct version){"cuda", "CUDA"};
    versions[3] = (struct version){"nvrtc", "NVRTC"};
    versions[4] = (struct version){"cudnn", "cuDNN"};
    versions[5] = (struct version){"cublaslt", "cuBLASLt"};
    write_version(&versions[1], (uint64_t)driver, 1000, 10);
    write_version(&versions[2], (uint64_t)runtime, 1000, 10);
    write_version(&versions[3], 1000 * (uint64_t)major + 10 * (uint64_t)minor, 1000, 10);
    write_version(&versions[4], library_version(LIBRARY_CUDNN), 10000, 100);
    write_version(&versions[5], library_version(LIBRARY_CUBLASLT), 10000, 100);
}

/* 0 when the driver does not say. */
static double device_property(enum cudaDeviceAttr attribute)
{
    int device = 0, value = 0;
    if (cudaGetDevice(&device) != cudaSuccess ||
        cudaDeviceGetAttribute(&value, attribute, device) != cudaSuccess)
        (void)cudaGetLastError();
    return value;
}

/* No property of a device gives the operations in a cycle, so those always come from the table. */
struct peak_rates machine_peak_rates(const struct target *target)
{
    const struct gpu *gpu = gpu_of(target->architecture);
    double cycles = 0, bytes = 0;
    if (target->present) {
        cycles = target->multiprocessors * 1e3 * device_property(cudaDevAttrClockRate);
        /* Memory moves data on both edges of its clock. */
        bytes = 2e3 * device_property(cudaDevAttrMemoryClockRate) *
                device_property(cudaDevAttrGlobalMemoryBusWidth) / 8;
    }
    if (cycles > 0 && bytes > 0)
        return (struct peak_rates){bytes, cycles * gpu->fp32_per_cycle, cycles * gpu->tf32_per_cycle,
                                   cycles * gpu->half_per_cycle};
    struct gpu_rates typical = gpu_peak_rates(target->architecture);
    return (struct peak_rates){typical.bytes, typical.fp32_flops, typical.tf32_flops, typical.half_flops,
                               gpu->card};
}

double peak_flops(const struct peak_rates *rates, enum precision math)
{
    if (math == PRECISION_FP8 || math == PRECISION_INT8)
        return 2 * rates->half_flops;
    return math == PRECISION_FP16 || math == PRECISION_BF16 ? rates->half_flops
           : math == PRECISION_TF32                         ? rates->tf32_flops
                                                            : rates->fp32_flops;
}
