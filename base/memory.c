#include "base/memory.h"

#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCK_BYTES = 64 * 1024 };

struct arena_block {
    struct arena_block *next;
    size_t used, capacity;
    alignas(max_align_t) char bytes[];
};

struct arena_cleanup {
    struct arena_cleanup *next;
    void *object;
    void (*release)(void *);
};

_Noreturn void out_of_memory(void)
{
    fputs("mpc: error: out of memory\n", stderr);
    _Exit(1);
}

static size_t checked_product(size_t count, size_t size)
{
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > SIZE_MAX / 2)
        out_of_memory();
    return bytes ? bytes : 1;
}

void *allocate(size_t count, size_t size)
{
    void *memory = calloc(1, checked_product(count, size));
    if (!memory)
        out_of_memory();
    return memory;
}

void *reallocate(void *memory, size_t count, size_t size)
{
    memory = realloc(memory, checked_product(count, size));
    if (!memory)
        out_of_memory();
    return memory;
}

/* Asking vsnprintf for the length first would take a call for each character. */
char *format_on_heap(size_t *length, const char *format, va_list arguments)
{
    char *text;
    int count = vasprintf(&text, format, arguments);
    if (count < 0)
        out_of_memory();
    *length = (size_t)count;
    return text;
}

void *arena_allocate(struct arena *arena, size_t count, size_t size)
{
    size_t bytes = (size_t)round_up((int64_t)checked_product(count, size), alignof(max_align_t));
    struct arena_block *block = arena->blocks;
    if (!block || block->capacity - block->used < bytes) {
        size_t capacity = MAX(bytes, (size_t)BLOCK_BYTES);
        block = allocate(1, sizeof *block + capacity);
        block->capacity = capacity;
        block->next = arena->blocks;
        arena->blocks = block;
    }
    block->used += bytes;
    return block->bytes + block->used - bytes;
}

void *arena_copy(struct arena *arena, const void *data, size_t size)
{
    void *copy = arena_allocate(arena, size + 1, 1); /* the spare zero ends a copied string */
    return size ? memcpy(copy, data, size) : copy;
}

char *arena_format(struct arena *arena, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    size_t length;
    char *formatted = format_on_heap(&length, format, arguments);
    va_end(arguments);
    char *text = arena_copy(arena, formatted, length);
    free(formatted);
    return text;
}

void arena_adopt(struct arena *arena, void *object, void (*release)(void *))
{
    struct arena_cleanup *cleanup = arena_allocate(arena, 1, sizeof *cleanup);
    *cleanup = (struct arena_cleanup){arena->cleanups, object, release};
    arena->cleanups = cleanup;
}

void arena_release(struct arena *arena)
{
    for (struct arena_cleanup *cleanup = arena->cleanups; cleanup; cleanup = cleanup->next)
        cleanup->release(cleanup->object);
    while (arena->blocks) {
        struct arena_block *next = arena->blocks->next;
        free(arena->blocks);
        arena->blocks = next;
    }
    arena->cleanups = NULL;
}
