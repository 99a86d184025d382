#include "compiler/plan_writer.h"

#include "base/map.h"
#include "runtime/plan/entries.h"
#include "runtime/plan/format.h"
#include "runtime/plan/query.h"
#include "runtime/plan/state.h"
#include "runtime/plan/step_kind.h"

#include <string.h>

static const size_t record_bytes[SECTION_COUNT] = {
    [SECTION_PLAN] = sizeof(struct plan_record),
    [SECTION_MODULES] = sizeof(struct module_record),
    [SECTION_PROGRAMS] = sizeof(struct program_record),
    [SECTION_TENSORS] = sizeof(struct tensor_record),
    [SECTION_STEPS] = sizeof(struct step_record),
    [SECTION_OPERANDS] = sizeof(struct operand_record),
    [SECTION_WAITS] = sizeof(uint64_t),
    [SECTION_CHECKS] = sizeof(struct span),
    [SECTION_DATA] = 1,
    [SECTION_CONSTANTS] = 1,
    [SECTION_STATE] = 1,
    [SECTION_NAMED_STATES] = sizeof(struct state_record),
    [SECTION_PLACES] = sizeof(struct place_record),
    [SECTION_PREPARE] = sizeof(struct program_record),
    [SECTION_TARGETS] = sizeof(struct target_record),
};

static const char zeros[2 * PLAN_ALIGNMENT];

/* Anything that adds to a section has a statement of its own: C leaves the order of initialisers open, and
 * the file's bytes must not depend on the C compiler. */
struct writer {
    struct text sections[SECTION_COUNT];
    struct map stored; /* content to its span in SECTION_DATA */
    struct arena arena;
};

static void add_record(struct writer *writer, enum section_kind kind, const void *record)
{
    text_append(&writer->sections[kind], record, record_bytes[kind]);
}

/* The span that the section's next `count` records will have. */
static struct span next_records(const struct writer *writer, enum section_kind kind, uint64_t count)
{
    return (struct span){writer->sections[kind].length / record_bytes[kind], count};
}

/* Equal data is stored once: the layers of a deep network repeat their descriptions and library choices. */
static struct span add_bytes(struct writer *writer, struct plan_bytes bytes)
{
    if (bytes.size == 0)
        return (struct span){0};
    void **slot = map_slot(&writer->stored, bytes.data, bytes.size);
    if (!*slot) {
        struct text *data = &writer->sections[SECTION_DATA];
        struct span span = {data->length, bytes.size};
        text_append(data, bytes.data, bytes.size);
        text_append(data, zeros, -data->length % PLAN_DATA_ALIGNMENT);
        *slot = arena_copy(&writer->arena, &span, sizeof span);
    }
    return *(const struct span *)*slot;
}

static struct span add_string(struct writer *writer, const char *text)
{
    return add_bytes(writer, (struct plan_bytes){text, text && *text ? strlen(text) + 1 : 0});
}

static struct span add_tensors(struct writer *writer, const struct plan_tensor *tensors, uint32_t count)
{
    struct span span = next_records(writer, SECTION_TENSORS, count);
    for (uint32_t i = 0; i < count; i++) {
        const struct plan_tensor *tensor = &tensors[i];
        struct tensor_record record = {.dtype = (uint64_t)tensor->dtype,
                                       .rank = (uint64_t)tensor->rank,
                                       .offset = tensor->offset,
                                       .low = tensor->low,
                                       .high = tensor->high};
        record.name = add_string(writer, tensor->name);
        record.flags =
            (tensor->has_rows ? TENSOR_FLAG_ROWS : 0) | (tensor->holds_sizes ? TENSOR_FLAG_SIZES : 0);
        for (int axis = 0; axis < MIN(tensor->rank, PLAN_MAX_RANK); axis++) {
            record.dims[axis] = tensor->dims[axis];
            record.words[axis] = tensor->words[axis];
        }
        add_record(writer, SECTION_TENSORS, &record);
    }
    return span;
}

static struct span add_description(struct writer *writer, const struct plan_step *step)
{
    if (step->kind != STEP_KERNEL)
        return add_bytes(writer, step_description(step));
    const struct kernel_launch *kernel = &step->kernel;
    struct kernel_record record = {
        .module = kernel->module,
        .blocks = kernel->blocks,
        .threads = kernel->threads,
        .shared_bytes = kernel->shared_bytes,
        .cluster = kernel->cluster,
        .flags = (kernel->cooperates ? KERNEL_FLAG_COOPERATES : 0) |
                 (kernel->dependent_launch ? KERNEL_FLAG_DEPENDENT_LAUNCH : 0) |
                 (kernel->guards ? KERNEL_FLAG_GUARDS : 0),
    };
    record.name = add_string(writer, kernel->name);
    return add_bytes(writer, (struct plan_bytes){&record, sizeof record});
}

static void add_step(struct writer *writer, const struct plan_step *step)
{
    struct step_record record = {
        .kind = step->kind,
        .operands = next_records(writer, SECTION_OPERANDS, step->n_operands),
        .waits = next_records(writer, SECTION_WAITS, step->n_waits),
        .stream = step->stream,
        .workspace_offset = step->workspace.size ? step->workspace.offset : 0,
        .workspace_size = step->workspace.size,
        .library = step->choice.library,
        .library_version = step->choice.version,
        .flops = step->flops,
        .traffic_bytes = step->traffic_bytes,
        .purpose = step->purpose,
        .cores = step->cores,
    };
    record.description = add_description(writer, step);
    record.choice = add_bytes(writer, step->choice.data);
    record.label = add_string(writer, step->label);
    record.notes = add_string(writer, step->notes);
    add_record(writer, SECTION_STEPS, &record);

    for (uint32_t i = 0; i < step->n_operands; i++) {
        const struct plan_operand *operand = &step->operands[i];
        uint64_t flags = (operand->written ? OPERAND_FLAG_WRITTEN : 0) |
                         (i + step->n_epilogue_operands >= step->n_operands ? OPERAND_FLAG_EPILOGUE : 0);
        add_record(writer, SECTION_OPERANDS,
                   &(struct operand_record){operand->space, flags, operand->offset, operand->size});
    }
    for (uint32_t i = 0; i < step->n_waits; i++)
        add_record(writer, SECTION_WAITS, &(uint64_t){step->waits[i]});
}

static void add_program(struct writer *writer, enum section_kind kind, const struct plan_program *program)
{
    struct program_record record = {
        .steps = next_records(writer, SECTION_STEPS, program->n_steps),
        .checks = next_records(writer, SECTION_CHECKS, program->n_checks),
        .arena_bytes = program->arena_bytes,
        .io_bytes = program->io_bytes,
        .live_bytes = program->live_bytes,
        .rows = (uint64_t)program->rows,
        .follows = program->follows,
    };
    record.entry = add_string(writer, program->entry);
    const struct bucket *bucket = &program->bucket;
    record.ranges =
        add_bytes(writer, (struct plan_bytes){bucket->ranges, bucket->n_ranges * sizeof *bucket->ranges});
    record.formulas = add_bytes(
        writer, (struct plan_bytes){bucket->formulas, bucket->n_formulas * sizeof *bucket->formulas});
    record.inputs = add_tensors(writer, program->inputs, program->n_inputs);
    record.outputs = add_tensors(writer, program->outputs, program->n_outputs);
    add_record(writer, kind, &record);

    for (uint32_t i = 0; i < program->n_steps; i++)
        add_step(writer, &program->steps[i]);
    for (uint32_t i = 0; i < program->n_checks; i++) {
        struct span message = add_string(writer, program->checks[i]);
        add_record(writer, SECTION_CHECKS, &message);
    }
}

static void add_module(struct writer *writer, const struct plan_module *module)
{
    struct module_record record;
    record.source = add_string(writer, module->source);
    record.cubin = add_bytes(writer, module->cubin);
    record.ptx = add_bytes(writer, module->ptx);
    add_record(writer, SECTION_MODULES, &record);
}

static void add_state(struct writer *writer, const struct plan_state *state)
{
    size_t rank_bytes = (size_t)MIN(state->tensor.rank, PLAN_MAX_RANK) * sizeof(int64_t);
    struct state_record record = {
        .kind = state->kind,
        .rank = (uint64_t)state->tensor.rank,
        .places = next_records(writer, SECTION_PLACES, state->n_copies + 1),
    };
    record.name = add_string(writer, state->tensor.name);
    memcpy(record.dims, state->tensor.dims, rank_bytes);
    add_record(writer, SECTION_NAMED_STATES, &record);
    for (uint32_t i = 0; i <= state->n_copies; i++) {
        struct plan_place place = plan_state_place(state, i);
        struct place_record stored = {(uint64_t)place.dtype, place.offset};
        memcpy(stored.strides, place.strides, rank_bytes);
        add_record(writer, SECTION_PLACES, &stored);
    }
}

/* Whether a reader that knows nothing of entries would misread the plan, or take it for a damaged one. */
static bool needs_entries(const struct plan *plan)
{
    return plan_count_entries(plan) > 1 || (plan->training && plan->programs->n_outputs > 1);
}

static void add_plan(struct writer *writer, const struct plan *plan)
{
    struct plan_record record = {
        .architecture = plan->architecture,
        .flags = (plan->host ? PLAN_FLAG_HOST : 0) | (plan->eager ? PLAN_FLAG_EAGER : 0) |
                 (plan->training ? PLAN_FLAG_TRAINING : 0) | (needs_entries(plan) ? PLAN_FLAG_ENTRIES : 0),
        .state_bytes = plan->state_bytes,
    };
    record.model = add_string(writer, plan->model);
    record.precision = add_string(writer, plan->precision);
    record.notes = add_string(writer, plan->notes);
    add_record(writer, SECTION_PLAN, &record);
    for (uint32_t i = 0; i < plan->n_modules; i++)
        add_module(writer, &plan->modules[i]);
    for (uint32_t i = 0; i < plan->n_programs; i++)
        add_program(writer, SECTION_PROGRAMS, &plan->programs[i]);
    if (plan->prepare)
        add_program(writer, SECTION_PREPARE, plan->prepare);
    for (uint32_t i = 0; i < plan->n_states; i++)
        add_state(writer, &plan->states[i]);
}

static bool shares_state(const struct plan *target, const struct plan *outer)
{
    return target->state.data == outer->state.data && target->state.size == outer->state.size;
}

static void add_target(struct writer *writer, const struct plan *target, const struct plan *outer)
{
    struct text file = {0};
    plan_encode_target(target, outer, &file);
    struct target_record record = {.flags = shares_state(target, outer) ? TARGET_FLAG_SHARES_STATE : 0};
    record.file = add_bytes(writer, (struct plan_bytes){file.bytes, file.length});
    add_record(writer, SECTION_TARGETS, &record);
    text_release(&file);
}

/* A file's bytes in order, which point into this structure, the writer and the plan. */
struct file_pieces {
    struct file_header header;
    struct section_entry table[SECTION_COUNT];
    struct bytes items[2 + 2 * SECTION_COUNT];
    size_t count;
};

static bool is_optional(size_t kind)
{
    return kind == SECTION_PREPARE || kind == SECTION_TARGETS;
}

/* The constants come first, at an offset that is known before the other sections are. */
static size_t constants_offset(void)
{
    return plan_aligned(sizeof(struct file_header) + SECTION_COUNT * sizeof(struct section_entry));
}

static void arrange_sections(const struct plan_bytes contents[SECTION_COUNT], struct file_pieces *file)
{
    size_t n_sections = 0;
    for (size_t i = 0; i < SECTION_COUNT; i++) {
        size_t kind = !i ? SECTION_CONSTANTS : i - (i <= SECTION_CONSTANTS);
        if (contents[kind].size || !is_optional(kind))
            file->table[n_sections++] =
                (struct section_entry){.kind = kind,
                                       .flags = is_optional(kind) ? SECTION_OPTIONAL : 0,
                                       .record_bytes = record_bytes[kind],
                                       .size = contents[kind].size,
                                       .checksum = plan_checksum(contents[kind])};
    }
    struct plan_bytes table = {file->table, n_sections * sizeof *file->table};
    file->items[file->count++] = (struct bytes){&file->header, sizeof file->header};
    file->items[file->count++] = (struct bytes){table.data, table.size};
    size_t end = sizeof file->header + table.size;
    for (struct section_entry *entry = file->table; entry < file->table + n_sections; entry++) {
        size_t padding = MAX(plan_aligned(end), constants_offset()) - end;
        entry->offset = end + padding;
        file->items[file->count++] = (struct bytes){zeros, padding};
        file->items[file->count++] =
            (struct bytes){entry->size ? contents[entry->kind].data : zeros, entry->size};
        end += padding + entry->size;
    }
    file->header = (struct file_header){.version = PLAN_VERSION, .file_bytes = end, .n_sections = n_sections};
    memcpy(file->header.magic, PLAN_MAGIC, sizeof file->header.magic);
    file->header.checksum = plan_header_checksum(&file->header, table);
}

static void arrange_file(const struct writer *writer, struct plan_bytes constants, struct plan_bytes state,
                         struct file_pieces *file)
{
    struct plan_bytes contents[SECTION_COUNT];
    for (size_t kind = 0; kind < SECTION_COUNT; kind++)
        contents[kind] = (struct plan_bytes){writer->sections[kind].bytes, writer->sections[kind].length};
    contents[SECTION_CONSTANTS] = constants;
    contents[SECTION_STATE] = state;
    arrange_sections(contents, file);
}

static void release_writer(struct writer *writer)
{
    for (size_t kind = 0; kind < SECTION_COUNT; kind++)
        text_release(&writer->sections[kind]);
    map_release(&writer->stored);
    arena_release(&writer->arena);
}

void plan_encode_target(const struct plan *target, const struct plan *outer, struct text *file)
{
    struct writer writer = {0};
    struct file_pieces pieces = {0};
    struct plan_bytes none = {0};
    add_plan(&writer, target);
    arrange_file(&writer, none, shares_state(target, outer) ? none : target->state, &pieces);
    for (size_t i = 0; i < pieces.count; i++)
        text_append(file, pieces.items[i].data, pieces.items[i].size);
    release_writer(&writer);
}

struct spool plan_spool(const char *path)
{
    return (struct spool){path, constants_offset()};
}

struct gathering {
    struct spool *spool;
    struct diag *diag;
};

static bool gather_part(void *context, uint64_t offset, struct plan_bytes part)
{
    (void)offset;
    const struct gathering *job = context;
    return spool_append(job->spool, (struct bytes){part.data, part.size}, 1, job->diag);
}

bool plan_gather_constants(struct plan *plan, struct spool *spool, struct diag *diag)
{
    if (!plan->constant_source)
        return true;
    if (!spool_reserve(spool, plan->constants.size, diag) ||
        !plan_visit_constants(plan, gather_part, &(struct gathering){spool, diag}))
        return false;
    plan->constants.data = spool->data;
    plan->constant_source = NULL;
    return true;
}

bool plan_write(const struct plan *plan, const struct spool *spool, struct diag *diag)
{
    struct writer writer = {0};
    struct file_pieces pieces = {0};
    add_plan(&writer, plan);
    for (uint32_t i = 0; i < plan->n_targets; i++)
        add_target(&writer, plan->targets[i], plan);
    arrange_file(&writer, plan->constants, plan->state, &pieces);
    bool ok = spool_finish(spool, pieces.items, pieces.count, diag);
    release_writer(&writer);
    return ok;
}
