#include "compiler/autotune/loop_timing.h"

#include "base/deferred.h"
#include "runtime/generated/kernel.h"

#include <stdlib.h>

/* Repeated, this byte is a moderate positive number in every float type. Integers are zero, a valid index. */
enum { FLOAT_BYTE = 0x3C, ALIGNMENT = 256, MOST_REPEATS = 16 };

static const double seconds_per_replay = 150e-6;

struct loop_launch {
    cudaKernel_t function;
    struct kernel_grid grid;
    void **arguments;
    bool dependent;
};

static bool start_loop(void *context, cudaStream_t stream, char *message)
{
    const struct loop_launch *launch = context;
    return gpu_check(
        kernel_start(launch->function, launch->grid, launch->arguments, stream, launch->dependent),
        "start a loop kernel", message);
}

/* Where a tensor starts in its room, which aligns it as its place in the plan does. */
static size_t first_byte(const struct fusion *fusion, const struct kernel_operand *operand)
{
    return operand->role != OPERAND_TENSOR ? 0
                                           : (size_t)fusion->homes[operand->node->id].offset *
                                                 dtype_size(operand->node->type.dtype) % ALIGNMENT;
}

static size_t room_for(const struct fusion *fusion, const struct kernel_operand *operand)
{
    const struct node *node = operand->node;
    size_t bytes =
        operand->role != OPERAND_TENSOR
            ? operand->bytes
            : (size_t)placement_span(&node->type, &fusion->homes[node->id]) * dtype_size(node->type.dtype);
    return (bytes / ALIGNMENT + 2) * ALIGNMENT;
}

static size_t room_for_all(const struct fusion *fusion, const struct kernel *kernel)
{
    size_t bytes = 0;
    for (size_t i = 0; i < kernel->n_operands; i++)
        bytes += room_for(fusion, &kernel->operands[i]);
    return bytes;
}

/* A table of indices, as of a resize, decides which loads are neighbours, so it gets its real values. */
static cudaError_t fill_operand(const struct kernel_operand *operand, char *room, size_t bytes, size_t first,
                                cudaStream_t stream)
{
    const struct node *node = operand->role == OPERAND_TENSOR ? operand->node : NULL;
    bool is_float = node && dtype_is_float(node->type.dtype);
    cudaError_t error = cudaMemsetAsync(room, is_float ? FLOAT_BYTE : 0, bytes, stream);
    if (error || !node || is_float || node->op != OP_CONSTANT)
        return error;
    const struct tensor *value = &node->attributes.constant.value;
    return value->type.dtype == node->type.dtype && tensor_is_packed(value) && !is_deferred(value->data)
               ? cudaMemcpyAsync(room + first, value->data, type_bytes(&node->type), cudaMemcpyHostToDevice,
                                 stream)
               : cudaSuccess;
}

static bool place_operands(const struct fusion *fusion, const struct kernel *kernel, char *memory,
                           cudaStream_t stream, char **addresses, char *message)
{
    cudaError_t error = cudaSuccess;
    for (size_t i = 0; !error && i < kernel->n_operands; i++) {
        const struct kernel_operand *operand = &kernel->operands[i];
        size_t bytes = room_for(fusion, operand), first = first_byte(fusion, operand);
        error = fill_operand(operand, memory, bytes, first, stream);
        addresses[i] = memory + first;
        memory += bytes;
    }
    return gpu_check(error, "fill a loop kernel's operands", message);
}

static bool time_launch(struct gpu_timer *timer, struct loop_launch *launch, double *seconds, char *message)
{
    struct gpu_work work = {start_loop, launch};
    struct gpu_recording recording = {0};
    double once = 0;
    bool timed =
        start_loop(launch, timer->stream, message) && gpu_time_launch(timer, work, &once, message) &&
        gpu_record(timer, work, (int)MIN(1 + seconds_per_replay / once, MOST_REPEATS), &recording, message) &&
        gpu_time_recording(timer, &recording, seconds, message);
    gpu_recording_release(&recording);
    return timed;
}

static bool time_kernel(struct gpu_timer *timer, const struct fusion *fusion, struct timed_kernel *timed,
                        char *memory, bool dependent_launch, char *message)
{
    const struct kernel *kernel = &timed->kernel;
    char **addresses = allocate(kernel->n_operands, sizeof *addresses);
    struct loop_launch launch = {
        .grid = {kernel->blocks, kernel->threads, (uint32_t)kernel->dynamic_bytes, kernel->cluster},
        .arguments = allocate(kernel->n_operands, sizeof(void *)),
        .dependent = dependent_launch};
    for (size_t i = 0; i < kernel->n_operands; i++)
        launch.arguments[i] = (void *)&addresses[i];
    cudaLibrary_t library = NULL;
    int device = 0;
    cudaError_t error = cudaGetDevice(&device);
    if (!error)
        error = cudaLibraryLoadData(&library, timed->cubin.data, NULL, NULL, 0, NULL, NULL, 0);
    if (!error)
        error = cudaLibraryGetKernel(&launch.function, library, TIMED_KERNEL_NAME);
    if (!error)
        error = kernel_allow(launch.function, launch.grid, device);
    bool done = gpu_check(error, "load a loop kernel", message) &&
                place_operands(fusion, kernel, memory, timer->stream, addresses, message) &&
                time_launch(timer, &launch, &timed->seconds, message);
    if (library)
        cudaLibraryUnload(library);
    free((void *)launch.arguments);
    free((void *)addresses);
    return done;
}

bool time_loop_kernels(struct gpu_timer *timer, const struct fusion *fusion, struct timed_kernel *kernels,
                       size_t count, bool dependent_launch, char *message)
{
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes = MAX(bytes, room_for_all(fusion, &kernels[i].kernel));
    void *memory = NULL;
    cudaError_t error = cudaMalloc(&memory, bytes);
    if (!gpu_check(error, "allocate a loop kernel's operands", message))
        return error == cudaErrorMemoryAllocation;
    bool done = true;
    for (size_t i = 0; done && i < count; i++)
        done = time_kernel(timer, fusion, &kernels[i], memory, dependent_launch, message);
    cudaFree(memory);
    return done;
}

bool gpu_bandwidth(double *bandwidth, char *message)
{
    int device = 0, kilohertz = 0, bits = 0;
    cudaError_t error = cudaGetDevice(&device);
    if (!error)
        error = cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, device);
    if (!error)
        error = cudaDeviceGetAttribute(&bits, cudaDevAttrGlobalMemoryBusWidth, device);
    *bandwidth = 2e3 * kilohertz * bits / 8; /* two transfers in each cycle */
    return gpu_check(error, "tell its bandwidth", message);
}
