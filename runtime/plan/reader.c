/* Turns the records of a plan file into the structures of plan.h. Strings and bulk data are not copied. */
#include "runtime/plan/reader.h"

#include "runtime/plan/format.h"
#include "runtime/plan/step_kind.h"
#include "runtime/plan/targets.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Each section of records becomes one array, which the spans of other records point into. */
struct owned_plan {
    struct plan plan;
    struct plan_tensor *tensors;
    struct plan_step *steps;
    struct plan_operand *operands;
    uint32_t *waits;
    const char **checks;
    struct plan_place *places;
    struct plan_program prepare;
};

/* The first failure is kept, and a field that fails reads as empty, so decoding needs no early exits. */
struct reader {
    struct section sections[SECTION_COUNT];
    struct owned_plan *owned;
    struct failure *failure;
    bool ok;
};

static void damaged(struct reader *reader, const char *problem)
{
    reader->ok = reader->ok && plan_damaged(reader->failure, problem);
}

/* Enumerations and flags grow upwards, so a value past the known ones comes from a later release. */
static uint32_t known(struct reader *reader, uint64_t value, uint64_t last, const char *feature)
{
    if (value <= last)
        return (uint32_t)value;
    reader->ok = reader->ok && plan_too_new(reader->failure, feature, value);
    return 0;
}

static uint32_t narrow(struct reader *reader, uint64_t value)
{
    if (value <= INT32_MAX)
        return (uint32_t)value;
    damaged(reader, "a number is out of range");
    return 0;
}

/* Fields that an older writer left out are zero; those that a newer one added are dropped. */
static void copy_fields(struct plan_bytes stored, void *record, size_t size)
{
    memset(record, 0, size);
    if (stored.size)
        memcpy(record, stored.data, stored.size < size ? stored.size : size);
}

static void read_record(const struct reader *reader, enum section_kind kind, uint64_t index, void *record,
                        size_t size)
{
    const struct section *section = &reader->sections[kind];
    copy_fields((struct plan_bytes){section->data + index * section->record_bytes, section->record_bytes},
                record, size);
}

static struct span inside(struct reader *reader, enum section_kind kind, struct span span)
{
    uint64_t count = reader->sections[kind].count;
    if (span.first <= count && span.count <= count - span.first)
        return span;
    damaged(reader, "a record points outside its section");
    return (struct span){0};
}

static struct plan_bytes read_bytes(struct reader *reader, struct span span)
{
    span = inside(reader, SECTION_DATA, span);
    return (struct plan_bytes){span.count ? reader->sections[SECTION_DATA].data + span.first : NULL,
                               span.count};
}

static const char *read_string(struct reader *reader, struct span span)
{
    struct plan_bytes bytes = read_bytes(reader, span);
    const char *text = bytes.data;
    if (bytes.size && text[bytes.size - 1] == '\0')
        return text;
    if (bytes.size)
        damaged(reader, "a string has no end");
    return "";
}

static void read_module(struct reader *reader, uint64_t index)
{
    struct module_record record;
    read_record(reader, SECTION_MODULES, index, &record, sizeof record);
    reader->owned->plan.modules[index] = (struct plan_module){
        .source = read_string(reader, record.source),
        .cubin = read_bytes(reader, record.cubin),
        .ptx = read_bytes(reader, record.ptx),
    };
}

/* An array of words, which is used where it lies. */
static const void *read_array(struct reader *reader, struct span span, size_t item_bytes, uint32_t *count)
{
    struct plan_bytes bytes = read_bytes(reader, span);
    bool is_whole = bytes.size % item_bytes == 0 && (uintptr_t)bytes.data % sizeof(uint64_t) == 0;
    if (!is_whole)
        damaged(reader, "an array does not hold whole records");
    *count = is_whole ? narrow(reader, bytes.size / item_bytes) : 0;
    return bytes.data;
}

static struct bucket read_bucket(struct reader *reader, const struct program_record *record)
{
    struct bucket bucket;
    bucket.ranges = read_array(reader, record->ranges, sizeof *bucket.ranges, &bucket.n_ranges);
    bucket.formulas = read_array(reader, record->formulas, sizeof *bucket.formulas, &bucket.n_formulas);
    for (uint32_t i = 0; i < bucket.n_formulas; i++)
        known(reader, bucket.formulas[i].op, FORMULA_OP_COUNT - 1, "formula");
    return bucket;
}

static struct plan_program decode_program(struct reader *reader, enum section_kind kind, uint64_t index)
{
    struct program_record record;
    read_record(reader, kind, index, &record, sizeof record);
    struct span inputs = inside(reader, SECTION_TENSORS, record.inputs);
    struct span outputs = inside(reader, SECTION_TENSORS, record.outputs);
    struct span steps = inside(reader, SECTION_STEPS, record.steps);
    struct span checks = inside(reader, SECTION_CHECKS, record.checks);
    struct owned_plan *owned = reader->owned;
    return (struct plan_program){
        .inputs = owned->tensors + inputs.first,
        .n_inputs = (uint32_t)inputs.count,
        .outputs = owned->tensors + outputs.first,
        .n_outputs = (uint32_t)outputs.count,
        .steps = owned->steps + steps.first,
        .n_steps = (uint32_t)steps.count,
        .checks = owned->checks + checks.first,
        .n_checks = (uint32_t)checks.count,
        .arena_bytes = record.arena_bytes,
        .io_bytes = record.io_bytes,
        .live_bytes = record.live_bytes,
        .rows = narrow(reader, record.rows),
        .entry = read_string(reader, record.entry),
        .follows = narrow(reader, record.follows),
        .bucket = read_bucket(reader, &record),
    };
}

static void read_program(struct reader *reader, uint64_t index)
{
    reader->owned->plan.programs[index] = decode_program(reader, SECTION_PROGRAMS, index);
}

static void read_prepare(struct reader *reader, uint64_t index)
{
    if (index)
        damaged(reader, "it has several programs that prepare its weights");
    reader->owned->prepare = decode_program(reader, SECTION_PREPARE, index);
    reader->owned->plan.prepare = &reader->owned->prepare;
}

static void read_tensor(struct reader *reader, uint64_t index)
{
    struct tensor_record record;
    read_record(reader, SECTION_TENSORS, index, &record, sizeof record);
    struct plan_tensor *tensor = &reader->owned->tensors[index];
    tensor->name = read_string(reader, record.name);
    tensor->dtype = (int)known(reader, record.dtype, MPC_BOOL, "element type");
    tensor->rank = (int)narrow(reader, record.rank);
    memcpy(tensor->dims, record.dims, sizeof tensor->dims);
    tensor->offset = record.offset;
    tensor->low = record.low;
    tensor->high = record.high;
    uint32_t flags = known(reader, record.flags, TENSOR_FLAG_ROWS | TENSOR_FLAG_SIZES, "tensor flags");
    tensor->has_rows = flags & TENSOR_FLAG_ROWS;
    tensor->holds_sizes = flags & TENSOR_FLAG_SIZES;
    for (int axis = 0; axis < PLAN_MAX_RANK; axis++)
        tensor->words[axis] = narrow(reader, record.words[axis]);
}

/* A description says what to compute, so a field from a later release can be dropped only when it is zero. */
static void read_description(struct reader *reader, struct span span, void *description, size_t size)
{
    struct plan_bytes stored = read_bytes(reader, span);
    copy_fields(stored, description, size);
    for (size_t i = size; i < stored.size && reader->ok; i++)
        if (((const unsigned char *)stored.data)[i] != 0)
            reader->ok = plan_too_new(reader->failure, "description field", i / sizeof(uint64_t));
}

static struct kernel_launch read_kernel(struct reader *reader, struct span span)
{
    struct kernel_record record;
    read_description(reader, span, &record, sizeof record);
    uint32_t flags =
        known(reader, record.flags,
              KERNEL_FLAG_COOPERATES | KERNEL_FLAG_DEPENDENT_LAUNCH | KERNEL_FLAG_GUARDS, "kernel flags");
    return (struct kernel_launch){
        .name = read_string(reader, record.name),
        .module = narrow(reader, record.module),
        .blocks = narrow(reader, record.blocks),
        .threads = narrow(reader, record.threads),
        .shared_bytes = narrow(reader, record.shared_bytes),
        .cluster = narrow(reader, record.cluster),
        .cooperates = flags & KERNEL_FLAG_COOPERATES,
        .dependent_launch = flags & KERNEL_FLAG_DEPENDENT_LAUNCH,
        .guards = flags & KERNEL_FLAG_GUARDS,
    };
}

static uint32_t count_epilogue_operands(struct reader *reader, struct span operands)
{
    uint32_t count = 0;
    for (uint64_t i = 0; i < operands.count; i++) {
        struct operand_record record;
        read_record(reader, SECTION_OPERANDS, operands.first + i, &record, sizeof record);
        count += (record.flags & OPERAND_FLAG_EPILOGUE) != 0;
    }
    return count;
}

static void read_step(struct reader *reader, uint64_t index)
{
    struct step_record record;
    read_record(reader, SECTION_STEPS, index, &record, sizeof record);
    const struct step_kind_info *kind = step_kind_info(record.kind);
    if (!kind) {
        reader->ok = plan_too_new(reader->failure, "step kind", record.kind);
        return;
    }
    struct plan_step *step = &reader->owned->steps[index];
    step->kind = (enum step_kind)record.kind;
    if (step->kind == STEP_KERNEL)
        step->kernel = read_kernel(reader, record.description);
    else /* the descriptions share one address */
        read_description(reader, record.description, (char *)step + offsetof(struct plan_step, conv),
                         kind->description_bytes);

    struct span operands = inside(reader, SECTION_OPERANDS, record.operands);
    struct span waits = inside(reader, SECTION_WAITS, record.waits);
    step->operands = reader->owned->operands + operands.first;
    step->n_operands = (uint32_t)operands.count;
    step->n_epilogue_operands = count_epilogue_operands(reader, operands);
    step->waits = reader->owned->waits + waits.first;
    step->n_waits = (uint32_t)waits.count;
    step->stream = known(reader, record.stream, PLAN_MAX_STREAMS - 1, "stream");
    step->workspace = (struct plan_operand){SPACE_ARENA, record.workspace_size != 0, record.workspace_offset,
                                            record.workspace_size};
    step->choice.library = (enum step_library)known(reader, record.library, LIBRARY_GENERATED, "library");
    step->choice.version = record.library_version;
    step->choice.data = read_bytes(reader, record.choice);
    step->label = read_string(reader, record.label);
    step->notes = read_string(reader, record.notes);
    step->flops = record.flops;
    step->traffic_bytes = record.traffic_bytes;
    /* These change nothing in a run, so a later release's values are no reason to refuse. */
    step->purpose = record.purpose <= STEP_REARRANGES ? (enum step_purpose)record.purpose : STEP_COMPUTES;
    step->cores = record.cores <= CORES_PLAIN ? (enum step_cores)record.cores : CORES_UNKNOWN;
}

static void read_operand(struct reader *reader, uint64_t index)
{
    struct operand_record record;
    read_record(reader, SECTION_OPERANDS, index, &record, sizeof record);
    reader->owned->operands[index] = (struct plan_operand){
        .space = (enum plan_space)known(reader, record.space, SPACE_COUNT - 1, "memory space"),
        .written =
            known(reader, record.flags, OPERAND_FLAG_WRITTEN | OPERAND_FLAG_EPILOGUE, "operand flags") &
            OPERAND_FLAG_WRITTEN,
        .offset = record.offset,
        .size = record.size,
    };
}

static void read_wait(struct reader *reader, uint64_t index)
{
    uint64_t step;
    read_record(reader, SECTION_WAITS, index, &step, sizeof step);
    reader->owned->waits[index] = narrow(reader, step);
}

static void read_check(struct reader *reader, uint64_t index)
{
    struct span message;
    read_record(reader, SECTION_CHECKS, index, &message, sizeof message);
    reader->owned->checks[index] = read_string(reader, message);
}

static struct plan_place decode_place(struct reader *reader, uint64_t index)
{
    struct place_record record;
    read_record(reader, SECTION_PLACES, index, &record, sizeof record);
    struct plan_place place = {(int)known(reader, record.dtype, MPC_BOOL, "element type"), record.offset};
    memcpy(place.strides, record.strides, sizeof place.strides);
    return place;
}

static void read_place(struct reader *reader, uint64_t index)
{
    reader->owned->places[index] = decode_place(reader, index);
}

static void read_state(struct reader *reader, uint64_t index)
{
    struct state_record record;
    read_record(reader, SECTION_NAMED_STATES, index, &record, sizeof record);
    struct span places = inside(reader, SECTION_PLACES, record.places);
    if (places.count == 0) {
        damaged(reader, "a state has no place");
        return;
    }
    struct plan_place own = decode_place(reader, places.first);
    struct plan_state *state = &reader->owned->plan.states[index];
    *state = (struct plan_state){
        .tensor = {read_string(reader, record.name), own.dtype, (int)narrow(reader, record.rank),
                   .offset = own.offset},
        .kind = (enum plan_state_kind)known(reader, record.kind, PLAN_STATE_INTERNAL, "kind of state"),
        .copies = reader->owned->places + places.first + 1,
        .n_copies = (uint32_t)places.count - 1,
    };
    memcpy(state->tensor.dims, record.dims, sizeof record.dims);
    memcpy(state->strides, own.strides, sizeof own.strides);
}

static void read_summary(struct reader *reader, uint64_t index)
{
    struct plan_record record;
    read_record(reader, SECTION_PLAN, index, &record, sizeof record);
    const struct section *sections = reader->sections;
    struct plan *plan = &reader->owned->plan;
    uint32_t flags =
        known(reader, record.flags, PLAN_FLAG_HOST | PLAN_FLAG_EAGER | PLAN_FLAG_TRAINING | PLAN_FLAG_ENTRIES,
              "plan flags");
    plan->architecture = narrow(reader, record.architecture);
    plan->host = flags & PLAN_FLAG_HOST;
    plan->eager = flags & PLAN_FLAG_EAGER;
    plan->training = flags & PLAN_FLAG_TRAINING;
    plan->model = read_string(reader, record.model);
    plan->precision = read_string(reader, record.precision);
    plan->notes = read_string(reader, record.notes);
    plan->constants =
        (struct plan_bytes){sections[SECTION_CONSTANTS].data, sections[SECTION_CONSTANTS].count};
    plan->state = (struct plan_bytes){sections[SECTION_STATE].data, sections[SECTION_STATE].count};
    plan->state_bytes = record.state_bytes;
    plan->n_states = (uint32_t)sections[SECTION_NAMED_STATES].count;
    plan->n_modules = (uint32_t)sections[SECTION_MODULES].count;
    plan->n_programs = (uint32_t)sections[SECTION_PROGRAMS].count;
}

static void *allocate_array(struct reader *reader, enum section_kind kind, size_t size)
{
    void *array = calloc((size_t)narrow(reader, reader->sections[kind].count) + 1, size);
    reader->ok = reader->ok && (array || failure_out_of_memory(reader->failure));
    return array;
}

static bool read_sections(struct reader *reader)
{
    static void (*const read_one[])(struct reader *, uint64_t) = {
        [SECTION_PLAN] = read_summary,       [SECTION_MODULES] = read_module,
        [SECTION_PROGRAMS] = read_program,   [SECTION_TENSORS] = read_tensor,
        [SECTION_STEPS] = read_step,         [SECTION_OPERANDS] = read_operand,
        [SECTION_WAITS] = read_wait,         [SECTION_CHECKS] = read_check,
        [SECTION_NAMED_STATES] = read_state, [SECTION_PLACES] = read_place,
        [SECTION_PREPARE] = read_prepare,
    };
    if (reader->sections[SECTION_PLAN].count != 1)
        return plan_damaged(reader->failure, "it does not have exactly one summary");
    struct owned_plan *owned = reader->owned;
    owned->plan.modules = allocate_array(reader, SECTION_MODULES, sizeof *owned->plan.modules);
    owned->plan.programs = allocate_array(reader, SECTION_PROGRAMS, sizeof *owned->plan.programs);
    owned->tensors = allocate_array(reader, SECTION_TENSORS, sizeof *owned->tensors);
    owned->steps = allocate_array(reader, SECTION_STEPS, sizeof *owned->steps);
    owned->operands = allocate_array(reader, SECTION_OPERANDS, sizeof *owned->operands);
    owned->waits = allocate_array(reader, SECTION_WAITS, sizeof *owned->waits);
    owned->checks = (const char **)allocate_array(reader, SECTION_CHECKS, sizeof *owned->checks);
    owned->plan.states = allocate_array(reader, SECTION_NAMED_STATES, sizeof *owned->plan.states);
    owned->places = allocate_array(reader, SECTION_PLACES, sizeof *owned->places);
    for (size_t kind = 0; kind < sizeof read_one / sizeof read_one[0]; kind++)
        for (uint64_t i = 0; read_one[kind] && i < reader->sections[kind].count && reader->ok; i++)
            read_one[kind](reader, i);
    return reader->ok;
}

static struct plan *decode(struct reader *reader, struct plan_bytes file)
{
    if (!plan_find_sections(file, reader->sections, reader->failure))
        return NULL;
    reader->owned = calloc(1, sizeof *reader->owned);
    if (!reader->owned) {
        failure_out_of_memory(reader->failure);
        return NULL;
    }
    if (read_sections(reader))
        return &reader->owned->plan;
    plan_free(&reader->owned->plan);
    return NULL;
}

struct plan *plan_decode_target(struct plan_bytes file, struct plan_bytes constants,
                                const struct plan_bytes *state, struct failure *failure)
{
    struct plan *plan = decode(&(struct reader){.failure = failure, .ok = true}, file);
    if (!plan)
        return NULL;
    plan->constants = constants;
    plan->state = state ? *state : plan->state;
    if (plan_check(plan, failure))
        return plan;
    plan_free(plan);
    return NULL;
}

static bool read_target(struct reader *reader, struct plan *plan)
{
    struct target_record record;
    read_record(reader, SECTION_TARGETS, plan->n_targets, &record, sizeof record);
    struct plan_bytes file = read_bytes(reader, record.file);
    bool shares_state = known(reader, record.flags, TARGET_FLAG_SHARES_STATE, "target flags");
    struct plan *target = reader->ok ? plan_decode_target(file, plan->constants,
                                                          shares_state ? &plan->state : NULL, reader->failure)
                                     : NULL;
    if (!target)
        return false;
    uint32_t before = plan_target(plan, plan->n_targets)->architecture;
    plan->targets[plan->n_targets++] = target;
    return (target->architecture > before && plans_are_interchangeable(plan, target)) ||
           plan_damaged(reader->failure, "its targets are out of order, or are not one model's");
}

static bool read_targets(struct reader *reader, struct plan *plan)
{
    plan->targets = (struct plan **)allocate_array(reader, SECTION_TARGETS, sizeof(struct plan *));
    while (reader->ok && plan->n_targets < reader->sections[SECTION_TARGETS].count)
        reader->ok = read_target(reader, plan);
    return reader->ok;
}

struct plan *plan_decode(struct plan_bytes file, struct failure *failure)
{
    struct reader reader = {.failure = failure, .ok = true};
    struct plan *plan = decode(&reader, file);
    if (!plan || (plan_check(plan, failure) && read_targets(&reader, plan)))
        return plan;
    plan_free(plan);
    return NULL;
}

void plan_free(struct plan *plan)
{
    if (!plan)
        return;
    struct owned_plan *owned = (struct owned_plan *)plan;
    for (uint32_t i = 0; i < plan->n_targets; i++)
        plan_free(plan->targets[i]);
    free((void *)plan->targets);
    free(plan->modules);
    free(plan->programs);
    free(plan->states);
    free(owned->places);
    free(owned->tensors);
    free(owned->steps);
    free(owned->operands);
    free(owned->waits);
    free((void *)owned->checks);
    free(owned);
}

static void copy_message(const struct failure *failure, char message[PLAN_MESSAGE_BYTES])
{
    (void)snprintf(message, PLAN_MESSAGE_BYTES, "%.*s", PLAN_MESSAGE_BYTES - 1, failure->message);
}

struct plan *plan_read(struct plan_bytes file, char message[PLAN_MESSAGE_BYTES])
{
    struct failure failure = {0};
    struct plan *plan = plan_decode(file, &failure);
    copy_message(&failure, message);
    return plan;
}

bool plan_verify(const struct plan *plan, char message[PLAN_MESSAGE_BYTES])
{
    struct failure failure = {0};
    bool ok = plan_check(plan, &failure);
    copy_message(&failure, message);
    return ok;
}
