#include "compiler/execute/host/modules.h"

#include "base/map.h"
#include "base/parallel.h"
#include "common.cuh.h"
#include "compiler/execute/host/c_compiler.h"
#include "entry.h.h"
#include "host.cuh.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Kernels that move less than this take less time to run unoptimized than to optimize. */
enum { OPTIMIZED_FROM_BYTES = 8 << 20 };

/* One module's compilation. Jobs run side by side, so each has its own arena and diag. */
struct job {
    struct text text; /* empty when the program does not use the module */
    struct map entries;
    uint64_t work;
    struct bytes code;
    struct arena arena;
    struct diag diag;
    void *library;
};

struct loaded_library {
    int file;
    void *handle;
};

/* In bytes of operands. A guard holds contractions, whose work is far more, and so may a kernel whose
 * operands are not described. */
static uint64_t work_of(const struct plan_step *step)
{
    if (step->kernel.guards || !step->operands)
        return OPTIMIZED_FROM_BYTES;
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < step->n_operands; i++)
        bytes += step->operands[i].size;
    return bytes;
}

static void add_entry(struct job *job, const char *source, const struct plan_step *step)
{
    if (!job->text.length)
        text_format(&job->text, "%s%s%s#line 1 \"kernels.cu\"\n%s\n", entry_h, host_cuh, common_cuh,
                    source ? source : "");
    job->work += work_of(step);
    /* Steps that disagree on a kernel's operand count get an entry each, for the compiler to refuse. */
    const char *key = arena_format(&job->arena, "%s %u", step->kernel.name, step->n_operands);
    void **seen = map_slot(&job->entries, key, strlen(key));
    if (*seen)
        return;
    *seen = job;
    text_format(&job->text, "HOST_ENTRY(%s", step->kernel.name);
    if (step->kernel.guards)
        text_format(&job->text, ", host_operands");
    for (uint32_t i = 0; !step->kernel.guards && i < step->n_operands; i++)
        text_format(&job->text, ", host_operands[%u]", i);
    text_format(&job->text, ")\n");
}

static void compile_modules(void *jobs, int64_t begin, int64_t end)
{
    for (struct job *job = (struct job *)jobs + begin; begin < end; begin++, job++)
        if (job->text.length)
            host_compile_c(text_string(&job->text), job->work >= OPTIMIZED_FROM_BYTES, &job->arena,
                           &job->code, &job->diag);
}

static void unload(void *object)
{
    struct loaded_library *library = object;
    if (library->handle)
        dlclose(library->handle);
    close(library->file);
}

/* Loads from memory, which needs no folder that is writable and allows execution. The file stays open,
 * because dlopen knows a library by its path and the number in that must not be used again. */
static void *load(struct bytes code, struct arena *arena, struct diag *diag)
{
    struct loaded_library *library = arena_allocate(arena, 1, sizeof *library);
    library->file = memfd_create("mpc-kernels", MFD_CLOEXEC);
    if (library->file >= 0)
        arena_adopt(arena, library, unload);
    if (library->file < 0 || write(library->file, code.data, code.size) != (ssize_t)code.size)
        diag_error(diag, "cannot load the host's kernels: %s", strerror(errno));
    else if (!(library->handle = dlopen(arena_format(arena, "/proc/self/fd/%d", library->file), RTLD_NOW)))
        diag_error(diag, "cannot load the host's kernels: %s", dlerror());
    return library->handle;
}

static bool find_kernel(struct job *job, const char *name, struct host_kernel *kernel, struct arena *arena,
                        struct diag *diag)
{
    if (!diag_take_error(diag, &job->diag) ||
        (!job->library && !(job->library = load(job->code, arena, diag))))
        return false;
    kernel->library = job->library;
    kernel->entry = (host_entry *)dlsym(job->library, arena_format(&job->arena, "host_entry_%s", name));
    return kernel->entry || diag_error(diag, "cannot find the kernel %s in its module", name);
}

struct host_kernel *host_load_kernels(const struct plan *plan, const struct plan_program *program,
                                      struct arena *arena, struct diag *diag)
{
    const struct plan_step *steps = program->steps;
    struct job *jobs = allocate(plan->n_modules, sizeof *jobs);
    for (uint32_t i = 0; i < program->n_steps; i++)
        if (steps[i].kind == STEP_KERNEL)
            add_entry(&jobs[steps[i].kernel.module], plan->modules[steps[i].kernel.module].source, &steps[i]);
    parallel_for(plan->n_modules, 1, compile_modules, jobs);

    struct host_kernel *kernels = arena_allocate(arena, program->n_steps, sizeof *kernels);
    for (uint32_t i = 0; kernels && i < program->n_steps; i++)
        if (steps[i].kind == STEP_KERNEL &&
            !find_kernel(&jobs[steps[i].kernel.module], steps[i].kernel.name, &kernels[i], arena, diag))
            kernels = NULL;

    for (uint32_t i = 0; i < plan->n_modules; i++) {
        text_release(&jobs[i].text);
        map_release(&jobs[i].entries);
        arena_release(&jobs[i].arena);
        diag_clear(&jobs[i].diag);
    }
    free(jobs);
    return kernels;
}

static int spoil_if_wanted(struct dl_phdr_info *library, size_t size, void *wanted)
{
    (void)size;
    if (library->dlpi_tls_data != wanted)
        return 0;
    for (int i = 0; i < library->dlpi_phnum; i++)
        if (library->dlpi_phdr[i].p_type == PT_TLS)
            memset(wanted, 0xFF, library->dlpi_phdr[i].p_memsz);
    return 1;
}

/* Shared memory is the module's thread-local storage, which exists once an entry has run on the thread. */
void host_spoil_shared_memory(const struct host_kernel *kernel)
{
    kernel->entry(NULL, NULL, 0, 0, 0);
    void *storage = NULL;
    if (!dlinfo(kernel->library, RTLD_DI_TLS_DATA, &storage) && storage)
        dl_iterate_phdr(spoil_if_wanted, storage);
}
