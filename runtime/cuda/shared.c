/* The part of a plan that all its contexts on one GPU share: machine code and constants. */
#include "runtime/cuda/internal.h"
#include "runtime/generated/kernel.h"
#include "runtime/plan/query.h"
#include "runtime/plan/targets.h"

#include <stdlib.h>

bool device_resolve(int *ordinal, struct failure *failure)
{
    int count = 0;
    cudaError_t error = cudaGetDeviceCount(&count);
    if (error != cudaSuccess) {
        (void)cudaGetLastError();
        return failure_set(failure, MPC_ERROR_NO_DEVICE,
                           "no usable GPU: this needs an NVIDIA GPU and a driver for CUDA %d or later (%s)",
                           CUDART_VERSION / 1000, cudaGetErrorName(error));
    }
    if (*ordinal == MPC_CURRENT_DEVICE)
        return CUDA(failure, cudaGetDevice, ordinal);
    return (*ordinal >= 0 && *ordinal < count) ||
           failure_set(failure, MPC_ERROR_NO_DEVICE, "there is no GPU %d: found %d, numbered from 0",
                       *ordinal, count);
}

bool device_architecture(int ordinal, uint32_t *architecture, struct failure *failure)
{
    int major = 0, minor = 0;
    bool ok = CUDA(failure, cudaDeviceGetAttribute, &major, cudaDevAttrComputeCapabilityMajor, ordinal) &&
              CUDA(failure, cudaDeviceGetAttribute, &minor, cudaDevAttrComputeCapabilityMinor, ordinal);
    *architecture = (uint32_t)(10 * major + minor);
    return ok;
}

static bool has_all_ptx(const struct plan *plan)
{
    for (uint32_t i = 0; i < plan->n_modules; i++)
        if (plan->modules[i].ptx.size == 0)
            return false;
    return true;
}

/* PTX runs on its own architecture and later ones. */
static bool choose_code(struct device_plan *shared, struct failure *failure)
{
    if (!device_architecture(shared->ordinal, &shared->architecture, failure))
        return false;
    uint32_t found = shared->architecture, expected = shared->plan->architecture;
    shared->from_ptx = !architecture_runs_on(expected, found);
    bool portable = has_all_ptx(shared->plan);
    return !shared->from_ptx || (found > expected && portable) ||
           failure_set(failure, MPC_ERROR_UNSUPPORTED,
                       "the plan is for another GPU: found sm_%u, expected sm_%u%s; compile it with "
                       "--target sm_%u",
                       found, expected, portable ? " or later" : "", found);
}

static bool load_modules(struct device_plan *shared, struct failure *failure)
{
    const struct plan *plan = shared->plan;
    shared->modules = (cudaLibrary_t *)calloc((size_t)plan->n_modules + 1, sizeof(cudaLibrary_t));
    if (!shared->modules)
        return failure_out_of_memory(failure);
    for (uint32_t i = 0; i < plan->n_modules; i++) {
        const struct plan_module *module = &plan->modules[i];
        struct plan_bytes code = shared->from_ptx || module->cubin.size == 0 ? module->ptx : module->cubin;
        if (code.size == 0)
            return failure_set(failure, MPC_ERROR_PLAN, "module %u of the plan has no machine code", i);
        cudaLibrary_t library = NULL;
        if (!CUDA(failure, cudaLibraryLoadData, &library, code.data, NULL, NULL, 0, NULL, NULL, 0))
            return failure_append(failure, ", for module %u: found sm_%u, expected sm_%u", i,
                                  shared->architecture, plan->architecture);
        shared->modules[i] = library;
    }
    return true;
}

/* A kernel has one limit on dynamic shared memory, which must cover the largest of its launches. */
struct shared_limits {
    struct shared_limit {
        cudaKernel_t kernel;
        uint32_t bytes;
    } * items;
    size_t count;
};

static uint32_t raise_limit(struct shared_limits *limits, cudaKernel_t kernel, uint32_t bytes)
{
    size_t i = 0;
    while (i < limits->count && limits->items[i].kernel != kernel)
        i++;
    if (i == limits->count || limits->items[i].bytes < bytes)
        limits->items[i] = (struct shared_limit){kernel, bytes};
    limits->count += i == limits->count;
    return limits->items[i].bytes;
}

static bool find_kernel(const struct device_plan *shared, const struct kernel_launch *launch,
                        struct shared_limits *limits, cudaKernel_t *kernel, struct failure *failure)
{
    bool ok = CUDA(failure, cudaLibraryGetKernel, kernel, shared->modules[launch->module], launch->name);
    if (ok) {
        struct kernel_grid grid = {.shared_bytes = raise_limit(limits, *kernel, launch->shared_bytes),
                                   .cluster = launch->cluster};
        ok = cuda_succeeded(kernel_allow(*kernel, grid, shared->ordinal), "cudaKernelSetAttributeForDevice",
                            failure) ||
             failure_append(failure, ", asking for %u bytes of shared memory", grid.shared_bytes);
    }
    return ok || failure_append(failure, ", for kernel %s: found sm_%u, expected sm_%u", launch->name,
                                shared->architecture, shared->plan->architecture);
}

static bool find_program_kernels(struct device_plan *shared, uint32_t index, struct shared_limits *limits,
                                 struct failure *failure)
{
    const struct plan_program *program = &shared->plan->programs[index];
    cudaKernel_t *kernels = (cudaKernel_t *)calloc((size_t)program->n_steps + 1, sizeof(cudaKernel_t));
    if (!kernels)
        return failure_out_of_memory(failure);
    shared->kernels[index] = kernels;
    for (uint32_t i = 0; i < program->n_steps; i++)
        if (program->steps[i].kind == STEP_KERNEL &&
            !find_kernel(shared, &program->steps[i].kernel, limits, &kernels[i], failure))
            return false;
    return true;
}

static bool find_kernels(struct device_plan *shared, struct failure *failure)
{
    const struct plan *plan = shared->plan;
    size_t n_steps = 0;
    for (uint32_t i = 0; i < plan->n_programs; i++)
        n_steps += plan->programs[i].n_steps;
    struct shared_limits limits = {calloc(n_steps + 1, sizeof *limits.items)};
    shared->kernels = (cudaKernel_t **)calloc((size_t)plan->n_programs + 1, sizeof *shared->kernels);
    bool ok = limits.items && shared->kernels;
    if (!ok)
        failure_out_of_memory(failure);
    for (uint32_t i = 0; ok && i < plan->n_programs; i++)
        ok = find_program_kernels(shared, i, &limits, failure);
    free(limits.items);
    return ok;
}

/* On a stream of its own, because the default stream would wait for the application's work. */
static bool copy_constants(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                           struct failure *failure)
{
    cudaStream_t stream = NULL;
    if (!CUDA(failure, cudaStreamCreateWithFlags, &stream, cudaStreamNonBlocking))
        return false;
    bool ok = CUDA(failure, cudaMemcpyAsync, to, from, size, kind, stream) &&
              CUDA(failure, cudaStreamSynchronize, stream);
    (void)cudaStreamDestroy(stream);
    return ok;
}

struct upload {
    char *to;
    struct failure *failure;
};

static bool upload_part(void *context, uint64_t offset, struct plan_bytes bytes)
{
    const struct upload *upload = context;
    return copy_constants(upload->to + offset, bytes.data, bytes.size, cudaMemcpyHostToDevice,
                          upload->failure);
}

bool cuda_upload_constants(const struct plan *plan, void **constants, struct failure *failure)
{
    return cuda_allocate(constants, plan->constants.size, "the weights", failure) &&
           plan_visit_constants(plan, upload_part, &(struct upload){*constants, failure});
}

bool device_plan_holds_constants(const struct device_plan *shared)
{
    return shared->constants != NULL;
}

bool device_plan_read_constants(const struct device_plan *shared, void *to, struct failure *failure)
{
    struct cuda_scope scope;
    bool ok =
        cuda_enter(shared->ordinal, &scope, failure) &&
        copy_constants(to, shared->constants, shared->plan->constants.size, cudaMemcpyDeviceToHost, failure);
    cuda_leave(&scope);
    return ok;
}

struct device_plan *device_plan_create(const struct plan *plan, int ordinal, struct failure *failure)
{
    if (plan->host) {
        failure_set(
            failure, MPC_ERROR_UNSUPPORTED,
            "the plan has no code for a GPU: found target host, which only `mpc run` can run, expected "
            "one such as sm_90; compile it with another --target");
        return NULL;
    }
    if (!device_resolve(&ordinal, failure))
        return NULL;
    struct device_plan *shared = calloc(1, sizeof *shared);
    if (!shared) {
        failure_out_of_memory(failure);
        return NULL;
    }
    *shared = (struct device_plan){.plan = plan, .ordinal = ordinal};
    struct cuda_scope scope;
    bool ok = cuda_enter(ordinal, &scope, failure) && choose_code(shared, failure) &&
              load_modules(shared, failure) && find_kernels(shared, failure) &&
              (plan->prepare || cuda_upload_constants(plan, &shared->constants, failure));
    cuda_leave(&scope);
    if (ok)
        return shared;
    device_plan_destroy(shared);
    return NULL;
}

void device_plan_destroy(struct device_plan *shared)
{
    if (!shared)
        return;
    struct cuda_scope scope;
    struct failure ignored;
    (void)cuda_enter(shared->ordinal, &scope, &ignored);
    cuda_lock_captures();
    if (shared->constants)
        (void)cudaFree(shared->constants);
    for (uint32_t i = 0; shared->modules && i < shared->plan->n_modules; i++)
        if (shared->modules[i])
            (void)cudaLibraryUnload(shared->modules[i]);
    cuda_unlock_captures();
    cuda_leave(&scope);
    for (uint32_t i = 0; shared->kernels && i < shared->plan->n_programs; i++)
        free((void *)shared->kernels[i]);
    free((void *)shared->kernels);
    free((void *)shared->modules);
    free(shared);
}
