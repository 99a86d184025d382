#include "runtime/plan/query.h"

#include <string.h>

static const struct {
    const char *name;
    size_t size;
} dtypes[] = {
    [MPC_F32] = {"f32", 4}, [MPC_F16] = {"f16", 2},   [MPC_BF16] = {"bf16", 2}, [MPC_F64] = {"f64", 8},
    [MPC_I64] = {"i64", 8}, [MPC_I32] = {"i32", 4},   [MPC_I16] = {"i16", 2},   [MPC_I8] = {"i8", 1},
    [MPC_U8] = {"u8", 1},   [MPC_BOOL] = {"bool", 1}, [MPC_E4M3] = {"e4m3", 1},
};

static bool is_known(mpc_dtype dtype)
{
    return (size_t)dtype < sizeof dtypes / sizeof dtypes[0];
}

const char *mpc_dtype_name(mpc_dtype dtype)
{
    return is_known(dtype) ? dtypes[dtype].name : "unknown";
}

size_t mpc_dtype_size(mpc_dtype dtype)
{
    return is_known(dtype) ? dtypes[dtype].size : 0;
}

bool plan_tensor_is_valid(const struct plan_tensor *tensor)
{
    int64_t size = (int64_t)mpc_dtype_size((mpc_dtype)tensor->dtype);
    if (size == 0 || tensor->rank < 0 || tensor->rank > PLAN_MAX_RANK)
        return false;
    for (int axis = 0; axis < tensor->rank; axis++)
        if (tensor->dims[axis] < 0 || __builtin_mul_overflow(size, tensor->dims[axis], &size))
            return false;
    return true;
}

uint64_t plan_tensor_size(const struct plan_tensor *tensor)
{
    uint64_t size = mpc_dtype_size((mpc_dtype)tensor->dtype);
    for (int axis = 0; axis < tensor->rank; axis++)
        size *= (uint64_t)tensor->dims[axis];
    return size;
}

uint64_t plan_input_bytes(const struct plan_program *program)
{
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < program->n_inputs; i++)
        bytes += plan_tensor_size(&program->inputs[i]);
    return bytes;
}

uint64_t plan_extent(int rank, const int64_t *dims, const int64_t *strides)
{
    int64_t extent = 1, reach = 0;
    for (int axis = 0; axis < rank; axis++)
        if (dims[axis] < 1 || strides[axis] < 0 ||
            __builtin_mul_overflow(dims[axis] - 1, strides[axis], &reach) ||
            __builtin_add_overflow(extent, reach, &extent))
            return 0;
    return (uint64_t)extent;
}

uint64_t plan_arena_bytes(const struct plan *plan)
{
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < plan->n_programs; i++)
        bytes = plan->programs[i].arena_bytes > bytes ? plan->programs[i].arena_bytes : bytes;
    return bytes;
}

uint64_t plan_space_bytes(const struct plan *plan, const struct plan_program *program, enum plan_space space)
{
    switch (space) {
    case SPACE_ARENA: return program->arena_bytes;
    case SPACE_CONSTANTS: return plan->constants.size;
    case SPACE_IO: return program->io_bytes;
    case SPACE_STATUS: return STATUS_WORDS * sizeof(uint32_t);
    case SPACE_STATE: return plan_state_bytes(plan);
    default: return 0;
    }
}

const char *plan_step_label(const struct plan_step *step)
{
    return step->label && *step->label ? step->label : "unlabelled";
}

const char *plan_space_name(enum plan_space space)
{
    static const char *const names[SPACE_COUNT] = {"the arena", "the constants", "the inputs and outputs",
                                                   "the status word", "the state"};
    return names[space];
}

static bool copy_part(void *to, uint64_t offset, struct plan_bytes bytes)
{
    memmove((char *)to + offset, bytes.data, bytes.size);
    return true;
}

void plan_copy_constants(const struct plan *plan, void *to)
{
    plan_visit_constants(plan, copy_part, to);
}
