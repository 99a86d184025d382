#include "compiler/target.h"

#include "base/memory.h"
#include "compiler/nvrtc_library.h"

#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_ARCHITECTURE = 90 };

static const char *dropped_family(uint32_t architecture)
{
    static const char *const names[] = {"Tesla",   "Tesla",   "Fermi",  "Kepler",
                                        "Maxwell", "Maxwell", "Pascal", "Volta"};
    return names[architecture / 10];
}

bool target_gpu_available(void)
{
    int count = 0;
    if (cudaGetDeviceCount(&count) == cudaSuccess)
        return count > 0;
    cudaGetLastError();
    return false;
}

static bool find_gpu(struct target *gpu)
{
    int ordinal;
    struct cudaDeviceProp properties;
    if (!target_gpu_available() || cudaGetDevice(&ordinal) != cudaSuccess ||
        cudaGetDeviceProperties(&properties, ordinal) != cudaSuccess)
        return false;
    *gpu = (struct target){.architecture = (uint32_t)(10 * properties.major + properties.minor),
                           .present = true,
                           .multiprocessors = properties.multiProcessorCount};
    snprintf(gpu->device, sizeof gpu->device, "%s", properties.name);
    return true;
}

static struct target absent_gpu(uint32_t architecture)
{
    struct target target = {.architecture = architecture,
                            .multiprocessors = gpu_of(architecture)->multiprocessors};
    snprintf(target.device, sizeof target.device, "sm_%u", architecture);
    return target;
}

/* 0 for anything but "sm_" and a number of two or three digits. */
static uint32_t parse_architecture(const char *name)
{
    if (strncmp(name, "sm_", 3) != 0 || name[3] == '0')
        return 0;
    size_t digits = strspn(name + 3, "0123456789");
    return digits < 2 || digits > 3 || name[3 + digits] ? 0 : (uint32_t)strtoul(name + 3, NULL, 10);
}

/* Whether NVRTC compiles for the architecture. Also lists all that it does compile for. */
static bool is_supported(uint32_t architecture, struct text *choices)
{
    int count = 0;
    nvrtc.GetNumSupportedArchs(&count);
    int *architectures = allocate((size_t)count, sizeof *architectures);
    nvrtc.GetSupportedArchs(architectures);
    bool found = false;
    for (int i = 0; i < count; i++) {
        if (architectures[i] < GPU_OLDEST)
            continue;
        found |= (uint32_t)architectures[i] == architecture;
        text_format(choices, "sm_%d, ", architectures[i]);
    }
    text_format(choices, "host");
    free(architectures);
    return found;
}

static bool check_architecture(const char *name, uint32_t architecture, struct diag *diag)
{
    if (!nvrtc_load(diag))
        return false;
    struct text choices = {0};
    bool supported = is_supported(architecture, &choices);
    if (architecture && architecture < GPU_OLDEST)
        diag_error(diag, "CUDA 13 dropped %s GPUs such as %s; the targets are %s",
                   dropped_family(architecture), name, text_string(&choices));
    else if (!supported)
        diag_error(diag, "unknown target '%s'; the targets are %s", name, text_string(&choices));
    text_release(&choices);
    return supported;
}

bool target_resolve(const char *name, struct target *target, struct diag *diag)
{
    *target = absent_gpu(DEFAULT_ARCHITECTURE);
    if (name && !strcmp(name, "host")) {
        target->host = true;
        snprintf(target->device, sizeof target->device, "host");
        return true;
    }
    if (!name) {
        if (!find_gpu(target))
            return true;
        char description[sizeof target->device + 32];
        snprintf(description, sizeof description, "%s (sm_%u)", target->device, target->architecture);
        return check_architecture(description, target->architecture, diag);
    }
    uint32_t architecture = parse_architecture(name);
    if (!check_architecture(name, architecture, diag))
        return false;
    if (!find_gpu(target) || target->architecture != architecture)
        *target = absent_gpu(architecture);
    return true;
}
