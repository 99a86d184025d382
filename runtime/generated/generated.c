#include "runtime/generated/generated.h"

#include "runtime/generated/kernel.h"
#include "runtime/generated/tensor_map.h"
#include "runtime/plan/targets.h"

#include <stdlib.h>
#include <string.h>

struct stored_kernel {
    struct generated_record record;
    struct plan_bytes source, cubin, ptx;
};

static bool take(struct plan_bytes *rest, uint64_t size, struct plan_bytes *taken)
{
    if (size > rest->size)
        return false;
    *taken = (struct plan_bytes){rest->data, size};
    *rest = (struct plan_bytes){(const char *)rest->data + size, rest->size - size};
    return true;
}

static bool is_sound(const struct generated_record *record)
{
    const struct generated_launch *launch = &record->launch;
    bool sound =
        record->n_operands <= GENERATED_MAX_OPERANDS && (uint64_t)launch->n_maps <= GENERATED_MAX_MAPS;
    for (int64_t i = 0; sound && i < launch->n_maps; i++)
        sound = (uint64_t)launch->maps[i].operand < record->n_operands &&
                (uint64_t)launch->maps[i].rank <= TENSOR_MAP_RANK;
    return sound;
}

static bool take_kernel(struct plan_bytes *rest, struct stored_kernel *kernel)
{
    struct plan_bytes record;
    if (!take(rest, sizeof kernel->record, &record))
        return false;
    memcpy(&kernel->record, record.data, record.size);
    return is_sound(&kernel->record) && take(rest, kernel->record.source_bytes, &kernel->source) &&
           take(rest, kernel->record.cubin_bytes, &kernel->cubin) &&
           take(rest, kernel->record.ptx_bytes, &kernel->ptx);
}

static struct plan_bytes stored_kernels(const struct step_choice *choice)
{
    char name[CHOICE_RECIPE_BYTES];
    struct plan_bytes rest = {0};
    if (choice->library == LIBRARY_GENERATED && choice->version == GENERATED_VERSION)
        choice_split(choice->data, name, &rest);
    return rest;
}

static struct plan_bytes tensor_core_kernels(const struct plan_step *step)
{
    struct plan_bytes rest = stored_kernels(&step->choice);
    struct stored_kernel loop;
    return !step->n_epilogue_operands || take_kernel(&rest, &loop) ? rest : (struct plan_bytes){0};
}

struct plan_bytes generated_source(const struct plan_step *step)
{
    struct plan_bytes rest = tensor_core_kernels(step);
    struct stored_kernel kernel;
    return take_kernel(&rest, &kernel) ? kernel.source : (struct plan_bytes){0};
}

/* Just the one, or nothing unless it takes the epilogue's operands. */
static struct plan_bytes stored_loop_kernel(const struct plan_step *step)
{
    struct plan_bytes all = stored_kernels(&step->choice), rest = all;
    struct stored_kernel kernel;
    bool found = take_kernel(&rest, &kernel) && kernel.record.n_operands == step->n_epilogue_operands;
    return (struct plan_bytes){all.data, found ? all.size - rest.size : 0};
}

bool generated_loop_kernel(const struct plan_step *step, struct generated_record *record,
                           struct plan_bytes *source)
{
    struct plan_bytes rest = stored_loop_kernel(step);
    struct stored_kernel kernel;
    if (!take_kernel(&rest, &kernel))
        return false;
    *record = kernel.record;
    *source = kernel.source;
    return true;
}

static struct kernel_grid main_grid(const struct generated_launch *launch)
{
    return (struct kernel_grid){(uint32_t)launch->blocks, (uint32_t)launch->threads,
                                (uint32_t)launch->shared_bytes, (uint32_t)launch->cluster};
}

static struct kernel_grid finish_grid(const struct generated_launch *launch)
{
    struct kernel_grid grid = launch->finish_threads
                                  ? (struct kernel_grid){0, (uint32_t)launch->finish_threads}
                                  : main_grid(launch);
    grid.blocks = (uint32_t)launch->finish_blocks;
    return grid;
}

/* From a copy, which is aligned and ends in a NUL. */
static bool load_code(struct plan_bytes code, int device, struct generated_plan *plan, char *message)
{
    char *copy = calloc(code.size + 1, 1);
    if (!copy)
        return message_set(message, "out of memory");
    memcpy(copy, code.data, code.size);
    const struct generated_launch *launch = &plan->record.launch;
    cudaError_t error = cudaLibraryLoadData(&plan->module, copy, NULL, NULL, 0, NULL, NULL, 0);
    if (!error)
        error = cudaLibraryGetKernel(&plan->kernel, plan->module, GENERATED_ENTRY);
    if (!error && launch->finish_blocks)
        error = cudaLibraryGetKernel(&plan->finish, plan->module, GENERATED_FINISH);
    if (!error)
        error = kernel_allow(plan->kernel, main_grid(launch), device);
    if (!error && launch->finish_blocks)
        error = kernel_allow(plan->finish, finish_grid(launch), device);
    free(copy);
    return message_check_cuda(error, "load a tensor-core kernel", message);
}

static bool load_first(struct plan_bytes rest, struct generated_plan *plan, char *message)
{
    int device = 0;
    uint32_t architecture = 0;
    if (!message_check_cuda(choice_current_gpu(&device, &architecture),
                            "find the GPU for a tensor-core kernel", message))
        return false;
    message_set(message, "the choice has no tensor-core kernel for sm_%u", architecture);
    for (struct stored_kernel kernel; take_kernel(&rest, &kernel);) {
        struct plan_bytes code = architecture_runs_on((uint32_t)kernel.record.architecture, architecture)
                                     ? kernel.cubin
                                     : kernel.ptx;
        if (kernel.record.architecture > architecture || !code.size)
            continue;
        plan->record = kernel.record;
        if (load_code(code, device, plan, message)) {
            *message = '\0';
            return true;
        }
        generated_release(plan);
    }
    return false;
}

bool generated_load(const struct plan_step *step, struct generated_plan *plan, char *message)
{
    return load_first(tensor_core_kernels(step), plan, message);
}

bool generated_load_loop_kernel(const struct plan_step *step, struct generated_plan *plan, char *message)
{
    return load_first(stored_loop_kernel(step), plan, message);
}

bool generated_launch(const struct generated_plan *plan, void *const *operands, void *workspace,
                      cudaStream_t stream, bool dependent, char *message)
{
    const struct generated_launch *launch = &plan->record.launch;
    CUtensorMap maps[GENERATED_MAX_MAPS];
    void *arguments[GENERATED_MAX_OPERANDS + 1 + GENERATED_MAX_MAPS], **next = arguments;
    for (uint64_t i = 0; i < plan->record.n_operands; i++)
        *next++ = (void *)&operands[i];
    *next++ = (void *)&workspace;
    for (int64_t i = 0; i < launch->n_maps; i++) {
        if (!tensor_map_encode(&launch->maps[i], operands[launch->maps[i].operand], &maps[i], message))
            return false;
        *next++ = &maps[i];
    }
    struct kernel_grid finish = finish_grid(launch);
    bool dependent_launch = plan->record.dependent_launch;
    cudaError_t error =
        kernel_start(plan->kernel, main_grid(launch), arguments, stream, dependent && dependent_launch);
    if (!error && finish.blocks)
        error = kernel_start(plan->finish, finish, arguments, stream, dependent_launch);
    return message_check_cuda(error, "launch a tensor-core kernel", message);
}

void generated_release(struct generated_plan *plan)
{
    if (plan->module)
        cudaLibraryUnload(plan->module);
    *plan = (struct generated_plan){0};
}
