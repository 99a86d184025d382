/* The rules that a plan keeps, whether it comes from a file or from the compiler. */
#include "runtime/plan/entries.h"
#include "runtime/plan/order.h"
#include "runtime/plan/prepare.h"
#include "runtime/plan/query.h"
#include "runtime/plan/reader.h"
#include "runtime/plan/sizes.h"
#include "runtime/plan/state.h"
#include "runtime/plan/step_kind.h"

#include <inttypes.h>
#include <string.h>

enum {
    IO_ALIGNMENT = 16,
    MAX_BLOCK_THREADS = 1024,
    MAX_KERNEL_OPERANDS = 4095, /* CUDA takes 32,764 bytes of arguments */
};

#define REQUIRE(condition, ...) ((condition) || failure_set(failure, MPC_ERROR_PLAN, __VA_ARGS__))

static bool overlap(uint64_t a, uint64_t a_size, uint64_t b, uint64_t b_size)
{
    return a_size != 0 && b_size != 0 && a < b + b_size && b < a + a_size;
}

static bool check_operand(const struct plan *plan, const struct plan_program *program,
                          const struct plan_operand *operand, struct failure *failure)
{
    if (!REQUIRE(operand->space < SPACE_COUNT, "an operand is in no known space"))
        return false;
    uint64_t limit = plan_space_bytes(plan, program, operand->space);
    if (!REQUIRE(plan_range_fits(operand->offset, operand->size, limit),
                 "%" PRIu64 " bytes at %" PRIu64 " lie outside %s, of %" PRIu64 " bytes", operand->size,
                 operand->offset, plan_space_name(operand->space), limit))
        return false;
    if (operand->written && operand->space == SPACE_IO)
        for (uint32_t i = 0; i < program->n_inputs; i++) {
            const struct plan_tensor *input = &program->inputs[i];
            if (overlap(operand->offset, operand->size, input->offset, plan_tensor_size(input)))
                return failure_set(failure, MPC_ERROR_PLAN, "the input '%s' is written", input->name);
        }
    return REQUIRE(!operand->written || operand->space != SPACE_CONSTANTS, "a constant is written");
}

static bool check_workspace(const struct plan_step *step, struct failure *failure)
{
    const struct plan_operand *workspace = &step->workspace;
    if (workspace->size == 0)
        return true;
    for (uint32_t i = 0; i < step->n_operands; i++) {
        const struct plan_operand *operand = &step->operands[i];
        if (operand->space == SPACE_ARENA &&
            overlap(operand->offset, operand->size, workspace->offset, workspace->size))
            return failure_set(failure, MPC_ERROR_PLAN, "the workspace overlaps operand %u", i);
    }
    return REQUIRE(workspace->space == SPACE_ARENA && workspace->offset % PLAN_ALIGNMENT == 0,
                   "the workspace is not at a multiple of %d in the arena", PLAN_ALIGNMENT);
}

static bool check_kernel(const struct plan *plan, const struct plan_step *step, struct failure *failure)
{
    const struct kernel_launch *kernel = &step->kernel;
    return REQUIRE(kernel->name && *kernel->name, "the kernel has no name") &&
           REQUIRE(kernel->module < plan->n_modules, "there is no module %u", kernel->module) &&
           REQUIRE(kernel->blocks >= 1 && kernel->blocks <= INT32_MAX && kernel->threads >= 1 &&
                       kernel->threads <= MAX_BLOCK_THREADS,
                   "%u blocks of %u threads cannot be launched", kernel->blocks, kernel->threads) &&
           REQUIRE(!kernel->guards || step->n_operands > 0, "the guard has no operands") &&
           REQUIRE(kernel->guards || step->n_operands <= MAX_KERNEL_OPERANDS,
                   "a kernel takes at most %d operands", MAX_KERNEL_OPERANDS) &&
           REQUIRE(kernel->cluster <= 1 || (plan->architecture >= 90 && kernel->cluster <= PLAN_MAX_CLUSTER &&
                                            kernel->blocks % kernel->cluster == 0),
                   "%u blocks cannot form clusters of %u on sm_%u", kernel->blocks, kernel->cluster,
                   plan->architecture);
}

static bool check_contraction(const struct plan_step *step, struct failure *failure)
{
    const struct step_kind_info *kind = step_kind_info(step->kind);
    if (!kind || !kind->is_consistent(step))
        return failure_set(failure, MPC_ERROR_PLAN, "the description contradicts itself");
    struct contraction_views views = contraction_views(step);
    const struct contraction_math *math = &views.math;
    if ((math->dtype < MPC_F32 || math->dtype > MPC_BF16) && step_factors(step).dtypes[1] != MPC_I8)
        return failure_set(failure, MPC_ERROR_PLAN, "the libraries take only f32, f16 and bf16");
    if (math->alignment < 1 || PLAN_ALIGNMENT % math->alignment != 0)
        return failure_set(failure, MPC_ERROR_PLAN, "%" PRId64 " is not an alignment", math->alignment);
    bool ok = REQUIRE(step->n_operands - step->n_epilogue_operands == (uint32_t)step_count_operands(step),
                      "found %u operands, expected %d", step->n_operands - step->n_epilogue_operands,
                      step_count_operands(step));
    if (ok && step_live(step).word) {
        uint64_t n_words = step->operands[views.count].size / sizeof(int32_t);
        ok = REQUIRE((uint64_t)step_live(step).word <= n_words &&
                         (step->kind != STEP_ATTENTION || (uint64_t)step->attention.length.word <= n_words),
                     "a live count lies outside the sizes");
    }
    for (int i = 0; ok && i < views.count; i++) {
        const struct plan_operand *operand = &step->operands[i];
        uint64_t extent = plan_extent(4, views.items[i].dims, views.items[i].strides);
        uint64_t held = operand->size / mpc_dtype_size((mpc_dtype)views.dtypes[i]);
        ok = REQUIRE(extent != 0, "operand %d has a dimension or stride out of range", i) &&
             REQUIRE(held >= extent,
                     "operand %d holds %" PRIu64 " elements, but its description reaches %" PRIu64, i, held,
                     extent) &&
             REQUIRE(operand->offset % (uint64_t)math->alignment == 0,
                     "operand %d, at %" PRIu64 ", is not aligned to %" PRId64, i, operand->offset,
                     math->alignment) &&
             REQUIRE(operand->written || i < views.n_inputs, "the result is not marked as written");
    }
    return ok;
}

/* A constant, or state that still holds what the run began with. */
static bool is_unchanged(const struct plan_program *program, const struct plan_step *step,
                         const struct plan_operand *operand)
{
    if (operand->space != SPACE_STATE)
        return operand->space == SPACE_CONSTANTS;
    for (const struct plan_step *earlier = program->steps; earlier <= step; earlier++)
        for (uint32_t i = 0; i < earlier->n_operands; i++) {
            const struct plan_operand *other = &earlier->operands[i];
            if (other->written && other->space == SPACE_STATE &&
                other->offset < operand->offset + operand->size &&
                operand->offset < other->offset + other->size)
                return false;
        }
    return true;
}

/* A kernel may read constant weights before the steps that it waits for have ended. */
static bool check_constant_weights(const struct plan_program *program, const struct plan_step *step,
                                   struct failure *failure)
{
    if (!step_has_constant_weights(step))
        return true;
    struct contraction_views views = contraction_views(step);
    for (int i = 1; i < views.n_inputs; i++)
        if (views.roles[i] != VIEW_RESIDUAL && !is_unchanged(program, step, &step->operands[i]))
            return failure_set(failure, MPC_ERROR_PLAN,
                               "operand %d is not the constant that it is said to be", i);
    return true;
}

static bool check_work(const struct plan *plan, const struct plan_program *program,
                       const struct plan_step *step, struct failure *failure)
{
    return step->kind == STEP_KERNEL
               ? check_kernel(plan, step, failure)
               : check_contraction(step, failure) && check_constant_weights(program, step, failure);
}

static bool check_step(const struct plan *plan, const struct plan_program *program, uint32_t index,
                       struct failure *failure)
{
    const struct plan_step *step = &program->steps[index];
    bool ok = REQUIRE(step->stream < PLAN_MAX_STREAMS, "there is no stream %u", step->stream);
    for (uint32_t i = 0; ok && i < step->n_waits; i++)
        ok = REQUIRE(step->waits[i] < index, "it waits for step %u, which is not earlier", step->waits[i]);
    for (uint32_t i = 0; ok && i < step->n_operands; i++)
        ok = check_operand(plan, program, &step->operands[i], failure);
    ok = ok && check_operand(plan, program, &step->workspace, failure) && check_workspace(step, failure) &&
         check_work(plan, program, step, failure);
    return ok || failure_append(failure, ", in step %u (%s)", index, plan_step_label(step));
}

/* `models` are the same tensors in the entry's first program. */
static bool check_tensors(const struct plan_program *program, const struct plan_tensor *tensors,
                          const struct plan_tensor *models, uint32_t count, struct failure *failure)
{
    bool ok = true;
    for (uint32_t i = 0; ok && i < count; i++) {
        const struct plan_tensor *tensor = &tensors[i];
        if (!tensor->name)
            return failure_set(failure, MPC_ERROR_PLAN, "an input or output has no name");
        ok = REQUIRE(plan_tensor_is_valid(tensor), "'%s' has no valid type", tensor->name) &&
             REQUIRE(plan_range_fits(tensor->offset, plan_tensor_size(tensor), program->io_bytes),
                     "'%s' lies outside %s", tensor->name, plan_space_name(SPACE_IO)) &&
             REQUIRE(tensor->offset % IO_ALIGNMENT == 0, "'%s' is not aligned to %d", tensor->name,
                     IO_ALIGNMENT) &&
             REQUIRE(strcmp(tensor->name, models[i].name) == 0 && tensor->dtype == models[i].dtype,
                     "'%s' has another name or element type in the first program", tensor->name);
    }
    return ok;
}

/* Outputs may share bytes with anything, since they are only read from outside. */
static bool check_inputs_apart(const struct plan_program *program, struct failure *failure)
{
    for (uint32_t i = 0; i < program->n_inputs; i++)
        for (uint32_t k = 0; k < i; k++) {
            const struct plan_tensor *a = &program->inputs[k], *b = &program->inputs[i];
            if (overlap(a->offset, plan_tensor_size(a), b->offset, plan_tensor_size(b)) ||
                strcmp(a->name, b->name) == 0)
                return failure_set(failure, MPC_ERROR_PLAN, "the inputs '%s' and '%s' share bytes or a name",
                                   a->name, b->name);
        }
    return true;
}

static bool check_rows(const struct plan_program *program, struct failure *failure)
{
    for (uint64_t i = 0; i < (uint64_t)program->n_inputs + program->n_outputs; i++) {
        bool is_input = i < program->n_inputs;
        const struct plan_tensor *tensor =
            is_input ? &program->inputs[i] : &program->outputs[i - program->n_inputs];
        if (tensor->has_rows &&
            (program->rows < 1 || tensor->rank < 1 ||
             (is_input ? tensor->dims[0] != program->rows : tensor->dims[0] % program->rows != 0)))
            return failure_set(failure, MPC_ERROR_PLAN, "'%s' does not have its program's rows",
                               tensor->name);
    }
    return true;
}

/* The spaces of a context are only as large as its programs ask, and the host target carries them over. */
static bool check_follows(const struct plan *plan, const struct plan_program *first,
                          const struct plan_program *program, struct failure *failure)
{
    if (!REQUIRE(!program->follows == !first->follows, "only some of the entry's programs follow another") ||
        !REQUIRE(program->follows <= first - plan->programs, "it follows no program of an earlier entry"))
        return false;
    const struct plan_program *earlier = program->follows ? &plan->programs[program->follows - 1] : NULL;
    return !earlier ||
           REQUIRE(program->arena_bytes >= earlier->arena_bytes && program->io_bytes >= earlier->io_bytes,
                   "it has less memory than the program that it follows");
}

/* `first` is the first program of its entry. */
static bool check_program(const struct plan *plan, const struct plan_program *first,
                          const struct plan_program *program, struct failure *failure)
{
    bool ok = true;
    for (enum plan_space space = 0; ok && space < SPACE_COUNT; space++)
        ok = REQUIRE(plan_space_bytes(plan, program, space) >> PLAN_OFFSET_BITS == 0, "no GPU can hold %s",
                     plan_space_name(space));
    ok = ok &&
         REQUIRE(program->n_inputs == first->n_inputs && program->n_outputs == first->n_outputs &&
                     plan_count_inputs(program) == plan_count_inputs(first),
                 "the first program has another number of inputs or outputs") &&
         check_tensors(program, program->inputs, first->inputs, program->n_inputs, failure) &&
         check_tensors(program, program->outputs, first->outputs, program->n_outputs, failure) &&
         check_inputs_apart(program, failure) && check_rows(program, failure) &&
         plan_check_bucket(program, failure) && check_follows(plan, first, program, failure);
    for (uint32_t i = 0; ok && i < program->n_steps; i++)
        ok = check_step(plan, program, i, failure);
    return ok && plan_check_order(program, failure);
}

static bool check_state(const struct plan *plan, const struct plan_state *state, struct failure *failure)
{
    const struct plan_tensor *tensor = &state->tensor;
    if (!tensor->name || !*tensor->name)
        return failure_set(failure, MPC_ERROR_PLAN, "a state has no name");
    bool ok = REQUIRE(plan_tensor_is_valid(tensor), "'%s' has no valid type", tensor->name);
    for (uint32_t i = 0; ok && i <= state->n_copies && plan_tensor_size(tensor); i++) {
        struct plan_place place = plan_state_place(state, i);
        if (i > 0 && (tensor->dtype != MPC_F32 || place.dtype < MPC_F32 || place.dtype > MPC_BF16))
            return failure_set(failure, MPC_ERROR_PLAN, "'%s' has a copy of a type that it cannot have",
                               tensor->name);
        uint64_t element = mpc_dtype_size((mpc_dtype)place.dtype), limit = plan_state_bytes(plan);
        uint64_t extent = plan_extent(tensor->rank, tensor->dims, place.strides);
        ok = REQUIRE(extent != 0 && extent <= limit / element &&
                         plan_range_fits(place.offset, extent * element, limit),
                     "'%s' lies outside %s", tensor->name, plan_space_name(SPACE_STATE)) &&
             REQUIRE(place.offset % element == 0, "'%s' is not aligned to its element type", tensor->name);
    }
    return ok;
}

static bool check_training(const struct plan *plan, struct failure *failure)
{
    struct plan entry = plan_entry_at(plan, 0);
    bool ok = true;
    for (const struct plan_program *step = entry.programs; ok && step < entry.programs + entry.n_programs;
         step++)
        ok = REQUIRE(step->n_outputs >= 1 && step->outputs->dtype == MPC_F32 && step->outputs->rank == 0,
                     "a training step's first output is an f32 scalar");
    return ok;
}

static bool check_entry(const struct plan *plan, const struct plan *entry, struct failure *failure)
{
    const struct plan_program *first = entry->programs;
    const char *name = plan_entry_name(plan, first);
    for (const struct plan_program *earlier = plan->programs; earlier < first; earlier++)
        if (strcmp(plan_entry_name(plan, earlier), name) == 0)
            return failure_set(failure, MPC_ERROR_PLAN, "the programs of entry '%s' are not consecutive",
                               name);
    for (const struct plan_program *program = first; program < first + entry->n_programs; program++)
        if (!check_program(plan, first, program, failure))
            return plan->n_programs > 1 &&
                   failure_append(failure, ", in program %td", program - plan->programs);
    return true;
}

static bool check_prepare_step(const struct plan *plan, const struct plan_step *step, struct failure *failure)
{
    bool ok = REQUIRE(step_is_guard(step), "a step takes no table") && check_kernel(plan, step, failure) &&
              REQUIRE(step->operands->space == SPACE_STATE && step->operands->size >= sizeof(uint32_t),
                      "a step does not start with a word of state");
    for (uint32_t i = 0; ok && i < step->n_operands; i++) {
        struct plan_operand operand = step->operands[i];
        operand.written &= operand.space != SPACE_CONSTANTS;
        ok = operand.space == SPACE_IO
                 ? REQUIRE(!operand.written &&
                               prepare_find_weight(plan->prepare, &operand) < plan->prepare->n_inputs,
                           "operand %u does not read a weight", i)
                 : check_operand(plan, plan->programs, &operand, failure);
    }
    return ok;
}

static bool check_prepare(const struct plan *plan, struct failure *failure)
{
    const struct plan_program *prepare = plan->prepare;
    bool ok = REQUIRE(plan->n_programs == 1, "the plan has several programs") &&
              REQUIRE(prepare->n_steps > PREPARE_STEP && prepare->n_steps <= WATCH_STEP + 1, "found %u steps",
                      prepare->n_steps) &&
              REQUIRE(prepare->io_bytes >> PLAN_OFFSET_BITS == 0, "no GPU can hold the weights") &&
              check_tensors(prepare, prepare->inputs, prepare->inputs, prepare->n_inputs, failure);
    for (uint32_t i = 0; ok && i < prepare->n_steps; i++)
        ok = check_prepare_step(plan, &prepare->steps[i], failure);
    return ok || failure_append(failure, ", in the program that prepares the weights");
}

static bool check_plan(const struct plan *plan, struct failure *failure)
{
    for (uint32_t i = 0; i < plan->n_modules; i++) {
        struct plan_bytes ptx = plan->modules[i].ptx;
        if (ptx.size && ((const char *)ptx.data)[ptx.size - 1] != '\0')
            return failure_set(failure, MPC_ERROR_PLAN, "the PTX of module %u has no final NUL", i);
    }
    for (uint32_t first = 0; first < plan->n_programs;) {
        struct plan entry = plan_entry_at(plan, first);
        if (!check_entry(plan, &entry, failure))
            return false;
        first += entry.n_programs;
    }
    for (uint32_t i = 0; i < plan->n_states; i++)
        if (!check_state(plan, &plan->states[i], failure))
            return false;
    return REQUIRE(plan->n_programs > 0, "it has no program") &&
           (!plan->prepare || check_prepare(plan, failure)) &&
           (!plan->training || check_training(plan, failure));
}

bool plan_check(const struct plan *plan, struct failure *failure)
{
    struct failure cause = {0};
    return check_plan(plan, &cause) ||
           failure_set(failure, cause.status, "%s%s",
                       cause.status == MPC_ERROR_PLAN ? "the plan is not valid: " : "", cause.message);
}
