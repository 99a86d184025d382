/* Loading a plan, and asking about it. */
#include "runtime/api/api.h"
#include "runtime/plan/format.h"
#include "runtime/plan/query.h"
#include "runtime/plan/reader.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST_READERS = 8, BYTES_FOR_A_READER = 64 << 20 };

struct upload {
    int ordinal;
    struct device_plan *shared;
    struct upload *next;
};

static bool system_failure(struct failure *failure)
{
    char text[128];
    return errno == ENOMEM ? failure_out_of_memory(failure)
                           : failure_set(failure, MPC_ERROR_FILE, "%s", strerror_r(errno, text, sizeof text));
}

struct file_part {
    char *file; /* where its first byte goes */
    size_t next, end;
    int descriptor, error;
    pthread_t thread;
    bool has_thread;
};

static void *read_part(void *context)
{
    struct file_part *part = context;
    for (ssize_t count = 1; count && !part->error && part->next < part->end;) {
        count = pread(part->descriptor, part->file + part->next, part->end - part->next, (off_t)part->next);
        part->error = count < 0 && errno != EINTR ? errno : 0;
        part->next += count < 0 ? 0 : (size_t)count;
    }
    return NULL;
}

/* Threads share a large file, since one is slower than a cache or a good disk. A file that ends early is left
 * for the reader to refuse. */
static bool read_bytes(mpc_plan *plan, int descriptor, struct failure *failure)
{
    struct file_part parts[MOST_READERS];
    size_t size = plan->mapping_bytes, count = size / BYTES_FOR_A_READER;
    count = count < 1 ? 1 : count > MOST_READERS ? MOST_READERS : count;
    for (size_t i = 0; i < count; i++) {
        parts[i] = (struct file_part){plan->mapping, size * i / count, size * (i + 1) / count, descriptor};
        parts[i].has_thread = i && pthread_create(&parts[i].thread, NULL, read_part, &parts[i]) == 0;
    }
    int error = 0;
    plan->file = (struct plan_bytes){plan->mapping, size};
    for (struct file_part *part = parts; part < parts + count; part++) {
        if (part->has_thread)
            (void)pthread_join(part->thread, NULL);
        else
            read_part(part);
        error = error ? error : part->error;
        if (part->next < part->end && part->next < plan->file.size)
            plan->file.size = part->next;
    }
    errno = error;
    return !error || system_failure(failure);
}

/* The plan gets pages of its own: those of a mapped file would change or vanish when the file is written. */
static bool read_descriptor(mpc_plan *plan, int descriptor, struct failure *failure)
{
    struct stat facts;
    if (fstat(descriptor, &facts) != 0)
        return system_failure(failure);
    if (!S_ISREG(facts.st_mode))
        return failure_set(failure, MPC_ERROR_FILE, "expected a regular file, found a %s",
                           S_ISDIR(facts.st_mode) ? "directory" : "pipe or device");
    if (facts.st_size == 0)
        return true;
    void *mapping =
        mmap(NULL, (size_t)facts.st_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) /* NOLINT(performance-no-int-to-ptr) */
        return system_failure(failure);
    plan->mapping = mapping;
    plan->mapping_bytes = (size_t)facts.st_size;
    (void)madvise(mapping, plan->mapping_bytes, MADV_HUGEPAGE); /* page faults cost more than the copy */
    return read_bytes(plan, descriptor, failure);
}

static bool read_file(mpc_plan *plan, const char *path, struct failure *failure)
{
    /* Without O_NONBLOCK, opening a pipe would wait for its writer. */
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0)
        return system_failure(failure);
    bool ok = read_descriptor(plan, descriptor, failure);
    (void)close(descriptor);
    return ok;
}

/* The driver reads machine code in place, so it gets it aligned as the file has it. */
static bool borrow_bytes(mpc_plan *plan, struct plan_bytes bytes, struct failure *failure)
{
    plan->file = bytes;
    if ((uintptr_t)bytes.data % PLAN_DATA_ALIGNMENT == 0 || bytes.size == 0)
        return true;
    plan->copy = malloc(bytes.size);
    if (!plan->copy)
        return failure_out_of_memory(failure);
    plan->file.data = memcpy(plan->copy, bytes.data, bytes.size);
    return true;
}

/* From the path, or else from the bytes. */
static mpc_plan *load(const char *path, struct plan_bytes bytes, struct failure *failure)
{
    mpc_plan *plan = calloc(1, sizeof *plan);
    if (!plan || pthread_mutex_init(&plan->lock, NULL) != 0) {
        free(plan);
        failure_out_of_memory(failure);
        return NULL;
    }
    atomic_init(&plan->references, 1);
    plan->loaded = plan;
    if (path ? read_file(plan, path, failure) : borrow_bytes(plan, bytes, failure))
        plan->plan = plan_decode(plan->file, failure);
    if (plan->plan && api_list_entries(plan, failure) && api_list_targets(plan, failure))
        return plan;
    mpc_plan_free(plan);
    return NULL;
}

mpc_status mpc_plan_load(const char *path, mpc_plan **plan)
{
    if (plan)
        *plan = NULL;
    if (!path || !plan)
        return api_null_argument(__func__);
    struct failure cause, failure;
    *plan = load(path, (struct plan_bytes){0}, &cause);
    if (*plan)
        return MPC_OK;
    failure_set(&failure, cause.status, "%.500s: %s", path, cause.message);
    return api_report(&failure);
}

mpc_status mpc_plan_load_memory(const void *data, size_t size, mpc_plan **plan)
{
    if (plan)
        *plan = NULL;
    if (!data || !plan)
        return api_null_argument(__func__);
    struct failure failure;
    *plan = load(NULL, (struct plan_bytes){data, size}, &failure);
    return *plan ? MPC_OK : api_report(&failure);
}

void mpc_plan_free(mpc_plan *plan)
{
    if (!plan || atomic_fetch_sub(&plan->references, 1) > 1)
        return;
    while (plan->uploads) {
        struct upload *upload = plan->uploads;
        plan->uploads = upload->next;
        api_device->plan_destroy(upload->shared);
        free(upload);
    }
    api_release_targets(plan);
    free(plan->entries);
    plan_free(plan->plan);
    if (plan->mapping)
        (void)munmap(plan->mapping, plan->mapping_bytes);
    free(plan->copy);
    (void)pthread_mutex_destroy(&plan->lock);
    free(plan);
}

/* Once a GPU holds the weights, the host gives back the pages that hold nothing else. */
static void drop_constants(mpc_plan *plan)
{
    struct plan_bytes constants = plan->plan->constants;
    size_t page = (size_t)sysconf(_SC_PAGESIZE), skipped = -(uintptr_t)constants.data % page;
    if (!plan->mapping || constants.size < skipped + page || !plan->uploads ||
        !api_device->plan_holds_constants(plan->uploads->shared))
        return;
    (void)madvise((char *)constants.data + skipped, (constants.size - skipped) / page * page, MADV_DONTNEED);
    plan->dropped_constants = true;
}

static struct device_plan *upload_to(mpc_plan *plan, const struct plan *target, int ordinal,
                                     struct failure *failure)
{
    bool has_constants =
        !plan->uploads || !plan->dropped_constants ||
        api_device->plan_read_constants(plan->uploads->shared, (void *)plan->plan->constants.data, failure);
    return has_constants ? api_device->plan_create(target, ordinal, failure) : NULL;
}

static const struct device_plan *find_or_upload(mpc_plan *plan, const struct plan *target, int ordinal,
                                                struct failure *failure)
{
    for (const struct upload *upload = plan->uploads; upload; upload = upload->next)
        if (upload->ordinal == ordinal)
            return upload->shared;
    struct upload *upload = malloc(sizeof *upload);
    if (!upload) {
        failure_out_of_memory(failure);
        return NULL;
    }
    struct device_plan *shared = upload_to(plan, target, ordinal, failure);
    *upload = (struct upload){ordinal, shared, plan->uploads};
    if (shared)
        plan->uploads = upload;
    else
        free(upload);
    drop_constants(plan);
    return shared;
}

const struct device_plan *api_upload(const mpc_plan *target, int ordinal, struct failure *failure)
{
    mpc_plan *plan = target->loaded;
    /* A host plan is refused as such below, whether or not there is a GPU. */
    if (!plan->plan->host && !api_device->resolve(&ordinal, failure))
        return NULL;
    (void)pthread_mutex_lock(&plan->lock);
    const struct device_plan *shared = find_or_upload(plan, target->plan, ordinal, failure);
    (void)pthread_mutex_unlock(&plan->lock);
    return shared;
}

int mpc_plan_is_host(const mpc_plan *plan)
{
    return plan && plan->plan->host;
}

int mpc_plan_is_training(const mpc_plan *plan)
{
    return plan && plan->plan->training;
}

size_t mpc_plan_state_count(const mpc_plan *plan)
{
    return plan ? plan->plan->n_states : 0;
}

_Static_assert((int)MPC_STATE_BUFFER == PLAN_STATE_BUFFER && (int)MPC_STATE_INTERNAL == PLAN_STATE_INTERNAL,
               "kinds of state have the same numbers inside and outside");

const mpc_tensor *mpc_plan_state(const mpc_plan *plan, size_t index, mpc_state_kind *kind)
{
    if (index >= mpc_plan_state_count(plan))
        return NULL;
    const struct plan_state *state = &plan->plan->states[index];
    if (kind)
        *kind = (mpc_state_kind)state->kind;
    return (const mpc_tensor *)&state->tensor;
}

/* NULL reads as an empty tensor without a name, so that calls can be nested. */
static const struct plan_tensor *reveal(const mpc_tensor *tensor)
{
    static const struct plan_tensor none = {.name = "", .rank = 1};
    return tensor ? (const struct plan_tensor *)tensor : &none;
}

const char *mpc_tensor_name(const mpc_tensor *tensor)
{
    return reveal(tensor)->name;
}

mpc_dtype mpc_tensor_dtype(const mpc_tensor *tensor)
{
    return (mpc_dtype)reveal(tensor)->dtype;
}

size_t mpc_tensor_rank(const mpc_tensor *tensor)
{
    return (size_t)reveal(tensor)->rank;
}

const int64_t *mpc_tensor_dims(const mpc_tensor *tensor)
{
    return reveal(tensor)->dims;
}

size_t mpc_tensor_bytes(const mpc_tensor *tensor)
{
    return plan_tensor_size(reveal(tensor));
}
