/* A context's buffers and shapes, and its runs. */
#include "runtime/api/api.h"
#include "runtime/plan/entries.h"
#include "runtime/plan/query.h"
#include "runtime/plan/sizes.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum side { INPUT, OUTPUT, SIDE_COUNT };

static const char *const side_names[SIDE_COUNT] = {"input", "output"};

struct binding {
    void *data; /* an input's is only read */
    size_t size;
    struct plan_tensor tensor; /* the program's, without its padding */
};

/* What the caller has said about one entry. */
struct call {
    const mpc_entry *entry;
    struct binding *bindings[SIDE_COUNT];
    struct device_copy *copies[SIDE_COUNT];
    struct plan_shape *shapes;
    const struct plan_program *program; /* the one that fits the shapes; NULL after they change */
    int64_t sizes[MOST_RANGES];         /* of its bucket */
    int32_t *words;                     /* the value of SIZES_INPUT */
    bool has_sent_words;                /* in the latest run of this entry */
};

enum { SENT_SLOTS = 128 };

/* The words that queued runs may still have to copy. CUDA does not promise to have read them on return. */
struct sent_words {
    int32_t *slots; /* SENT_SLOTS of `stride` words */
    size_t stride, n_used;
};

struct mpc_context {
    mpc_plan *owner;
    const struct plan *plan;
    struct device_context *device;
    struct call *calls, *call; /* one for each entry, and the selected one */
    uint32_t latest;           /* the program that ran last, plus one; 0 if none has, or it failed */
    int64_t latest_sizes[MOST_RANGES];
    struct sent_words sent;
    char *notes; /* the plan's, then the device's */
};

static uint32_t count_of(const struct plan_program *program, enum side side)
{
    return side == INPUT ? plan_count_inputs(program) : program->n_outputs;
}

static const struct plan_tensor *tensors_of(const struct plan_program *program, enum side side)
{
    return side == INPUT ? program->inputs : program->outputs;
}

static bool gather_notes(mpc_context *context, struct failure *failure)
{
    if (asprintf(&context->notes, "%s%s", context->plan->notes, api_device->notes(context->device)) >= 0)
        return true;
    context->notes = NULL;
    return failure_out_of_memory(failure);
}

static bool prepare_call(struct call *call, const mpc_entry *entry, struct failure *failure)
{
    call->entry = entry;
    for (enum side side = INPUT; side < SIDE_COUNT; side++) {
        size_t count = (size_t)count_of(entry->view.programs, side) + 1;
        call->bindings[side] = calloc(count, sizeof(struct binding));
        call->copies[side] = calloc(count, sizeof(struct device_copy));
        if (!call->bindings[side] || !call->copies[side])
            return failure_out_of_memory(failure);
    }
    call->shapes = calloc((size_t)entry->view.programs->n_inputs + 1, sizeof *call->shapes);
    call->words = calloc(entry->view.programs->bucket.n_ranges ? MOST_FORMULAS : 1, sizeof *call->words);
    return (call->shapes && call->words) || failure_out_of_memory(failure);
}

static void release_call(struct call *call)
{
    for (enum side side = INPUT; side < SIDE_COUNT; side++) {
        free(call->bindings[side]);
        free(call->copies[side]);
    }
    free(call->shapes);
    free(call->words);
}

static bool prepare_sent(struct sent_words *sent, const struct plan *plan, struct failure *failure)
{
    for (uint32_t i = 0; i < plan->n_programs; i++)
        if (plan->programs[i].bucket.n_formulas > sent->stride)
            sent->stride = plan->programs[i].bucket.n_formulas;
    sent->slots = calloc(SENT_SLOTS * sent->stride + 1, sizeof *sent->slots);
    return sent->slots || failure_out_of_memory(failure);
}

static bool prepare(mpc_context *context, int device, void *arena, struct failure *failure)
{
    if (!prepare_sent(&context->sent, context->plan, failure))
        return false;
    context->call = context->calls = calloc(context->owner->n_entries, sizeof *context->calls);
    if (!context->calls)
        return failure_out_of_memory(failure);
    for (uint32_t i = 0; i < context->owner->n_entries; i++)
        if (!prepare_call(&context->calls[i], &context->owner->entries[i], failure))
            return false;
    const struct device_plan *shared = api_upload(context->owner, device, failure);
    if (shared)
        context->device = api_device->context_create(
            shared, &(struct device_options){.every_program = true, .transfers = true, .arena = arena},
            failure);
    return context->device && gather_notes(context, failure);
}

static mpc_status create_context(mpc_plan *plan, int device, void *arena, mpc_context **context)
{
    struct failure failure;
    mpc_plan *target = api_choose_target(plan, device, &failure);
    if (!target)
        return api_report(&failure);
    mpc_context *created = calloc(1, sizeof *created);
    if (!created) {
        failure_out_of_memory(&failure);
        return api_report(&failure);
    }
    atomic_fetch_add(&plan->references, 1);
    *created = (mpc_context){.owner = target, .plan = target->plan};
    if (!prepare(created, device, arena, &failure)) {
        mpc_context_free(created);
        return api_report(&failure);
    }
    *context = created;
    return MPC_OK;
}

mpc_status mpc_context_create(mpc_plan *plan, int device, mpc_context **context)
{
    if (context)
        *context = NULL;
    return plan && context ? create_context(plan, device, NULL, context) : api_null_argument(__func__);
}

static bool check_arena(const mpc_plan *loaded, const void *arena, size_t size, struct failure *failure)
{
    const struct plan *plan = loaded->plan;
    for (uint32_t i = 0; i < plan->n_programs; i++)
        if (plan->programs[i].follows)
            return failure_set(failure, MPC_ERROR_ARGUMENT,
                               "entry '%s' reads the arena of an earlier run, so that cannot be shared",
                               plan_entry_name(plan, &plan->programs[i]));
    return (size >= mpc_plan_arena_bytes(loaded) && (uintptr_t)arena % PLAN_ALIGNMENT == 0) ||
           failure_set(failure, MPC_ERROR_ARGUMENT,
                       "the arena must have %zu bytes and be aligned to %d, but has %zu at %p",
                       mpc_plan_arena_bytes(loaded), PLAN_ALIGNMENT, size, arena);
}

mpc_status mpc_context_create_in(mpc_plan *plan, int device, void *arena, size_t size, mpc_context **context)
{
    struct failure failure;
    if (context)
        *context = NULL;
    if (!plan || !context || (!arena && size))
        return api_null_argument(__func__);
    return check_arena(plan, arena, size, &failure) ? create_context(plan, device, arena, context)
                                                    : api_report(&failure);
}

void mpc_context_free(mpc_context *context)
{
    if (!context)
        return;
    api_device->context_destroy(context->device);
    for (uint32_t i = 0; context->calls && i < context->owner->n_entries; i++)
        release_call(&context->calls[i]);
    free(context->calls);
    free(context->sent.slots);
    free(context->notes);
    mpc_plan_free(context->owner->loaded);
    free(context);
}

const struct plan *api_context_plan(const mpc_context *context)
{
    return context->owner->plan;
}

struct device_context *api_context_device(const mpc_context *context)
{
    return context->device;
}

const char *mpc_context_notes(const mpc_context *context)
{
    return context ? context->notes : "";
}

uint64_t mpc_context_fallback_runs(const mpc_context *context)
{
    return context ? api_device->fallback_runs(context->device) : 0;
}

mpc_status mpc_select_entry(mpc_context *context, const char *name)
{
    if (!context || !name)
        return api_null_argument(__func__);
    struct failure failure;
    struct plan view;
    if (!plan_find_entry(context->plan, name, &view, &failure))
        return api_report(&failure);
    context->call = context->calls;
    while (context->call->entry->view.programs != view.programs)
        context->call++;
    return MPC_OK;
}

static bool find_tensor(const mpc_context *context, enum side side, const char *name, uint32_t *index,
                        struct failure *failure)
{
    const mpc_entry *entry = context->call->entry;
    const struct plan_tensor *tensors = tensors_of(entry->view.programs, side);
    uint32_t count = count_of(entry->view.programs, side);
    for (*index = 0; *index < count; ++*index)
        if (strcmp(tensors[*index].name, name) == 0)
            return true;
    if (context->owner->n_entries > 1)
        failure_set(failure, MPC_ERROR_ARGUMENT, "entry '%s'", entry->name);
    else
        failure_set(failure, MPC_ERROR_ARGUMENT, "the plan");
    failure_append(failure, " has no %s '%.200s'; it has%s", side_names[side], name, count ? "" : " none");
    for (uint32_t i = 0; i < count; i++)
        failure_append(failure, "%s '%s'", i ? "," : "", tensors[i].name);
    return false;
}

static mpc_status set_buffer(mpc_context *context, enum side side, const char *name, void *data, size_t size)
{
    struct failure failure;
    uint32_t index = 0;
    if (!find_tensor(context, side, name, &index, &failure))
        return api_report(&failure);
    context->call->bindings[side][index].data = data;
    context->call->bindings[side][index].size = data ? size : 0;
    return MPC_OK;
}

mpc_status mpc_set_input(mpc_context *context, const char *name, const void *data, size_t size)
{
    return context && name ? set_buffer(context, INPUT, name, (void *)data, size)
                           : api_null_argument(__func__);
}

mpc_status mpc_set_output(mpc_context *context, const char *name, void *data, size_t size)
{
    return context && name ? set_buffer(context, OUTPUT, name, data, size) : api_null_argument(__func__);
}

mpc_status mpc_set_input_shape(mpc_context *context, const char *name, const int64_t *dims, size_t rank)
{
    if (!context || !name || (!dims && rank > 0))
        return api_null_argument(__func__);
    struct failure failure;
    uint32_t index = 0;
    if (!find_tensor(context, INPUT, name, &index, &failure))
        return api_report(&failure);
    if (rank > PLAN_MAX_RANK) {
        failure_set(&failure, MPC_ERROR_SHAPE, "input '%s': found rank %zu, expected at most %d", name, rank,
                    PLAN_MAX_RANK);
        return api_report(&failure);
    }
    struct plan_shape *shape = &context->call->shapes[index];
    bool same = shape->given && shape->rank == (int)rank;
    for (size_t axis = 0; axis < rank; axis++) {
        same &= shape->dims[axis] == dims[axis];
        shape->dims[axis] = dims[axis];
    }
    shape->given = true;
    shape->rank = (int)rank;
    if (!same)
        context->call->program = NULL;
    return MPC_OK;
}

/* A program keeps what it inherits, so it may also follow itself. */
static bool may_follow(const mpc_context *context, const struct plan_program *program)
{
    return program->follows == context->latest || program - context->plan->programs + 1 == context->latest;
}

/* The shapes of an entry that goes on from another are decided by that one's run. */
static bool find_follower(const mpc_context *context, struct plan_fit *fit, struct failure *failure)
{
    const mpc_entry *entry = context->call->entry;
    memcpy(fit->sizes, context->latest_sizes, sizeof fit->sizes);
    for (fit->program = 0; fit->program < entry->view.n_programs; fit->program++)
        if (may_follow(context, &entry->view.programs[fit->program]))
            return true;
    const struct plan_program *earlier = &context->plan->programs[entry->view.programs->follows - 1];
    return failure_set(failure, MPC_ERROR_ARGUMENT,
                       "entry '%s' must come straight after a run of '%s' in the same context", entry->name,
                       plan_entry_name(context->plan, earlier));
}

static bool find_fit(const struct call *call, struct plan_fit *fit, struct failure *failure)
{
    uint32_t n_fits = plan_find_fits(&call->entry->view, call->shapes, fit, 1);
    return n_fits == 1 || plan_refuse_shapes(&call->entry->view, call->shapes, n_fits, failure);
}

static bool choose_program(mpc_context *context, struct failure *failure)
{
    struct call *call = context->call;
    const struct plan_program *programs = call->entry->view.programs;
    struct plan_fit fit = {0};
    if (!(programs->follows ? find_follower(context, &fit, failure) : find_fit(call, &fit, failure)))
        return false;
    const struct plan_program *program = call->program = &programs[fit.program];
    memcpy(call->sizes, fit.sizes, sizeof call->sizes);
    bucket_evaluate(&program->bucket, call->sizes, program->bucket.n_formulas, call->words);
    call->has_sent_words = false;
    for (enum side side = INPUT; side < SIDE_COUNT; side++)
        for (uint32_t i = 0; i < count_of(program, side); i++) {
            struct plan_tensor rows = plan_cut_rows(program, &tensors_of(program, side)[i], fit.rows);
            call->bindings[side][i].tensor = plan_live_tensor(&rows, call->words);
        }
    return true;
}

static bool select_program(mpc_context *context, struct failure *failure)
{
    const struct plan_program *chosen = context->call->program;
    bool holds = chosen && (!chosen->follows || (may_follow(context, chosen) && !chosen->bucket.n_ranges));
    if (!holds && !choose_program(context, failure))
        return false;
    api_device->select(context->device, (uint32_t)(context->call->program - context->plan->programs));
    return true;
}

mpc_status mpc_context_output(mpc_context *context, const char *name, const mpc_tensor **tensor)
{
    if (tensor)
        *tensor = NULL;
    if (!context || !name || !tensor)
        return api_null_argument(__func__);
    struct failure failure;
    uint32_t index = 0;
    if (!find_tensor(context, OUTPUT, name, &index, &failure) || !select_program(context, &failure))
        return api_report(&failure);
    *tensor = (const mpc_tensor *)&context->call->bindings[OUTPUT][index].tensor;
    return MPC_OK;
}

mpc_status mpc_context_program(mpc_context *context, size_t *program)
{
    if (!context || !program)
        return api_null_argument(__func__);
    struct failure failure;
    if (!select_program(context, &failure))
        return api_report(&failure);
    *program = (size_t)(context->call->program - context->call->entry->view.programs);
    return MPC_OK;
}

static mpc_status own_buffer(mpc_context *context, enum side side, const char *name, void **data)
{
    *data = NULL;
    struct failure failure;
    uint32_t index = 0;
    if (!find_tensor(context, side, name, &index, &failure) || !select_program(context, &failure))
        return api_report(&failure);
    uint64_t offset = tensors_of(context->call->program, side)[index].offset;
    *data = loans_find(api_device->loans(context->device), offset);
    if (!*data)
        *data = api_device->address(context->device, SPACE_IO, offset);
    return MPC_OK;
}

mpc_status mpc_input_buffer(mpc_context *context, const char *name, void **data)
{
    return context && name && data ? own_buffer(context, INPUT, name, data) : api_null_argument(__func__);
}

mpc_status mpc_output_buffer(mpc_context *context, const char *name, void **data)
{
    return context && name && data ? own_buffer(context, OUTPUT, name, data) : api_null_argument(__func__);
}

static bool check_buffer(const struct binding *binding, enum side side, struct failure *failure)
{
    const struct plan_tensor *tensor = &binding->tensor;
    uint64_t size = plan_tensor_size(tensor);
    if (side == INPUT ? binding->size == size : !binding->data || binding->size >= size)
        return true;
    if (!binding->data)
        return failure_set(failure, MPC_ERROR_ARGUMENT, "input '%s' has no buffer: call mpc_set_input",
                           tensor->name);
    failure_set(failure, MPC_ERROR_ARGUMENT, "%s '%s': found %zu bytes, expected %" PRIu64 " for",
                side_names[side], tensor->name, binding->size, size);
    plan_append_shape(failure, mpc_dtype_name((mpc_dtype)tensor->dtype), tensor->dims, tensor->rank);
    return false;
}

/* A loan is known by its offset, which must mean one tensor in all programs. */
static bool check_lending(const struct plan *plan, struct failure *failure)
{
    for (uint32_t i = 1; i < plan->n_programs; i++)
        if (!plan->programs[i].follows)
            return failure_set(failure, MPC_ERROR_ARGUMENT,
                               "buffers cannot be lent to a plan with several independent programs");
    return true;
}

static bool check_fixed(const struct plan_tensor *tensor, struct failure *failure)
{
    for (int axis = 0; axis < tensor->rank; axis++)
        if (tensor->words[axis])
            return failure_set(failure, MPC_ERROR_ARGUMENT, "'%s' has a range of shapes, so it takes no loan",
                               tensor->name);
    return true;
}

mpc_status mpc_lend_buffer(mpc_context *context, const char *name, void *data, size_t size)
{
    if (!context || !name)
        return api_null_argument(__func__);
    struct failure failure;
    uint32_t index = 0;
    enum side side = find_tensor(context, INPUT, name, &index, &failure) ? INPUT : OUTPUT;
    if (!find_tensor(context, side, name, &index, &failure) || !check_lending(context->plan, &failure))
        return api_report(&failure);
    struct binding lent = {data, size, tensors_of(context->call->entry->view.programs, side)[index]};
    struct loan loan = {lent.tensor.offset, plan_tensor_size(&lent.tensor), data};
    bool ok = check_fixed(&lent.tensor, &failure) && (!data || check_buffer(&lent, side, &failure)) &&
              (!loan.size || api_device->lend(context->device, loan, &failure));
    return ok ? MPC_OK : api_report(&failure);
}

/* Padding repeats the real rows, so it passes every check that they pass. A program with a bucket pads its
 * inputs itself, but its guard may scan the whole of one. */
static size_t padding_of(const struct plan_program *program, const struct plan_tensor *whole, size_t size)
{
    return size && (!program->bucket.n_ranges || whole->low > 0) ? plan_tensor_size(whole) - size : 0;
}

/* A copy of the words that lasts until the queued runs have ended. NULL on failure. */
static const int32_t *keep_words(mpc_context *context, size_t size, struct failure *failure)
{
    struct sent_words *sent = &context->sent;
    int32_t *next = sent->slots + sent->n_used * sent->stride;
    if (sent->n_used && memcmp(next - sent->stride, context->call->words, size) == 0)
        return next - sent->stride;
    if (sent->n_used == SENT_SLOTS) { /* a read waits, and leaves failed checks to mpc_wait */
        if (!api_device->read(context->device, SPACE_IO, 0, sent->slots, 0, failure))
            return NULL;
        next = sent->slots;
        sent->n_used = 0;
    }
    sent->n_used++;
    return memcpy(next, context->call->words, size);
}

/* The sizes stay on the device until they change or another program runs. */
static bool list_sizes(mpc_context *context, struct device_copies *inputs, struct failure *failure)
{
    const struct plan_program *program = context->call->program;
    bool are_there =
        context->call->has_sent_words && program - context->plan->programs + 1 == context->latest;
    if (!program->bucket.n_ranges || program->follows || are_there)
        return true;
    const struct plan_tensor *sizes = &program->inputs[program->n_inputs - 1];
    const int32_t *words = keep_words(context, plan_tensor_size(sizes), failure);
    inputs->items[inputs->count++] = (struct device_copy){
        api_device->address(context->device, SPACE_IO, sizes->offset), words, plan_tensor_size(sizes)};
    return words;
}

static bool wait_for_runs(mpc_context *context, struct failure *failure)
{
    bool ok = api_device->wait(context->device, failure);
    if (ok)
        context->sent.n_used = 0;
    return ok;
}

static bool list_copies(mpc_context *context, enum side side, struct device_copies *copies,
                        struct failure *failure)
{
    struct device_copy *next = context->call->copies[side];
    const struct loans *loans = api_device->loans(context->device);
    for (uint32_t i = 0; i < count_of(context->call->program, side); i++) {
        const struct binding *binding = &context->call->bindings[side][i];
        if (loans_find(loans, binding->tensor.offset))
            continue;
        if (!check_buffer(binding, side, failure))
            return false;
        void *own = api_device->address(context->device, SPACE_IO, binding->tensor.offset);
        size_t size = plan_tensor_size(&binding->tensor);
        size_t padding =
            padding_of(context->call->program, &tensors_of(context->call->program, side)[i], size);
        if (binding->data)
            *next++ = side == INPUT ? (struct device_copy){own, binding->data, size, padding}
                                    : (struct device_copy){binding->data, own, size};
    }
    *copies =
        (struct device_copies){context->call->copies[side], (size_t)(next - context->call->copies[side])};
    return true;
}

static mpc_status run(mpc_context *context, mpc_stream stream, bool wait)
{
    struct failure failure, later;
    struct device_copies inputs = {0}, outputs = {0};
    if (!select_program(context, &failure) || !list_copies(context, INPUT, &inputs, &failure) ||
        !list_copies(context, OUTPUT, &outputs, &failure) || !list_sizes(context, &inputs, &failure))
        return api_report(&failure);
    bool ok = api_device->enqueue(context->device, stream, inputs, outputs, &failure);
    /* Waits after a failure too, since the caller may free its buffers as soon as this returns. */
    if (wait && !wait_for_runs(context, ok ? &failure : &later))
        ok = false;
    context->latest = ok ? (uint32_t)(context->call->program - context->plan->programs) + 1 : 0;
    context->call->has_sent_words = ok;
    memcpy(context->latest_sizes, context->call->sizes, sizeof context->latest_sizes);
    return ok ? MPC_OK : api_report(&failure);
}

mpc_status mpc_run(mpc_context *context)
{
    return context ? run(context, api_device->stream(context->device), true) : api_null_argument(__func__);
}

mpc_status mpc_enqueue(mpc_context *context, mpc_stream stream)
{
    return context ? run(context, stream, false) : api_null_argument(__func__);
}

mpc_status mpc_wait(mpc_context *context)
{
    if (!context)
        return api_null_argument(__func__);
    struct failure failure;
    return wait_for_runs(context, &failure) ? MPC_OK : api_report(&failure);
}
