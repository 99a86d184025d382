/* Equal kernels are compiled once, and several together, since each NVRTC program has a fixed cost. How they
 * are grouped depends only on their text, never on this machine's cores. */
#include "compiler/lower/lowering.h"

#include <ctype.h>
#include <string.h>

enum { MODULE_KERNELS = 8, MODULE_BYTES = 24 << 10 };

/* The layers' kinds, as an identifier: what a profiler shows. A model's names never reach the source. */
static const char *kernel_name(struct arena *arena, const char *label, size_t number)
{
    const char *kinds = strrchr(label, ':');
    char name[48] = "mpc";
    size_t length = strlen(name);
    bool apart = true;
    for (const char *c = kinds ? kinds : label; *c && length + 2 < sizeof name; c++) {
        bool is_letter = isascii(*c) && isalnum((unsigned char)*c);
        if (is_letter && apart)
            name[length++] = '_';
        if (is_letter)
            name[length++] = *c;
        apart = !is_letter;
    }
    return arena_format(arena, "%.*s_%zu", (int)length, name, number);
}

const struct kernel_source *add_kernel(struct lowering *lowering, const struct kernel *kernel,
                                       const char *label)
{
    struct arena *arena = &lowering->compilation->arena;
    struct text key = {0};
    text_format(&key, "%u %s", kernel->threads, kernel->text);
    void **slot = map_slot(&lowering->kernel_sources, key.bytes, key.length);
    text_release(&key);
    if (*slot)
        return *slot;
    struct plan *plan = &lowering->compilation->plan;
    if (!plan->n_modules || lowering->module_kernels >= MODULE_KERNELS ||
        lowering->module_bytes >= MODULE_BYTES) {
        plan->n_modules++;
        lowering->module_kernels = lowering->module_bytes = 0;
    }
    struct kernel_source *source = *slot = arena_allocate(arena, 1, sizeof *source);
    source->name = kernel_name(arena, label, lowering->kernels.count);
    source->text = kernel_definition(kernel, source->name, arena);
    memcpy((void *)source->libraries, (const void *)kernel->libraries, sizeof source->libraries);
    source->module = plan->n_modules - 1;
    lowering->module_kernels++;
    lowering->module_bytes += strlen(source->text);
    LIST_PUSH(lowering->kernels, source);
    return source;
}

uint32_t add_module(struct lowering *lowering, const char *name, const char *source)
{
    struct kernel_source kernel = {name, source, lowering->compilation->plan.n_modules++};
    LIST_PUSH(lowering->kernels, arena_copy(&lowering->compilation->arena, &kernel, sizeof kernel));
    lowering->module_kernels = MODULE_KERNELS;
    return kernel.module;
}

static void write_kernel(const struct kernel_source *kernel, struct text *module)
{
    for (int i = 0; i < MOST_LIBRARIES && kernel->libraries[i]; i++)
        if (!strstr(text_string(module), kernel->libraries[i]))
            text_format(module, "%s", kernel->libraries[i]);
    text_format(module, "%s", kernel->text);
}

void write_modules(struct lowering *lowering)
{
    struct compilation *compilation = lowering->compilation;
    struct plan *plan = &compilation->plan;
    plan->modules = arena_allocate(&compilation->arena, plan->n_modules, sizeof *plan->modules);
    compilation->n_kernels = (uint32_t)lowering->kernels.count;
    for (size_t module = 0, next = 0; module < plan->n_modules; module++) {
        struct text source = {0};
        for (; next < lowering->kernels.count && lowering->kernels.items[next]->module == module; next++)
            write_kernel(lowering->kernels.items[next], &source);
        plan->modules[module].source = arena_format(&compilation->arena, "%s", text_string(&source));
        text_release(&source);
    }
}
