/* Allocation for the compiler: checked heap calls, an arena and growable lists.
 * These are for bookkeeping and end the process when memory runs out. Buffers whose size a user controls
 * (tensors, files) come from plain malloc, and their failure is reported. */
#ifndef BASE_MEMORY_H
#define BASE_MEMORY_H

#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

static inline int64_t divide_up(int64_t value, int64_t divisor)
{
    return (value + divisor - 1) / divisor;
}

static inline int64_t round_up(int64_t value, int64_t multiple)
{
    return divide_up(value, multiple) * multiple;
}

/* Says so, and ends the process. */
_Noreturn void out_of_memory(void);

/* Zero-filled and never NULL. The caller frees. */
void *allocate(size_t count, size_t size) __attribute__((returns_nonnull));
void *reallocate(void *memory, size_t count, size_t size) __attribute__((returns_nonnull));
char *format_on_heap(size_t *length, const char *format, va_list arguments)
    __attribute__((format(printf, 2, 0), returns_nonnull));

/* Many allocations with one lifetime. A zeroed arena is empty; what it returns is zero-filled. */
struct arena {
    struct arena_block *blocks;
    struct arena_cleanup *cleanups;
};

void *arena_allocate(struct arena *arena, size_t count, size_t size) __attribute__((returns_nonnull));
void *arena_copy(struct arena *arena, const void *data, size_t size) __attribute__((returns_nonnull));
char *arena_format(struct arena *arena, const char *format, ...)
    __attribute__((format(printf, 2, 3), returns_nonnull));
/* Calls release(object) when the arena is released, newest first. */
void arena_adopt(struct arena *arena, void *object, void (*release)(void *));
void arena_release(struct arena *arena);

/* A growable array on the heap. A zeroed list is empty; free(list.items) releases it. */
#define LIST(type)                                                                                           \
    struct {                                                                                                 \
        type *items; /* NOLINT(bugprone-macro-parentheses) */                                                \
        size_t count, capacity;                                                                              \
    }

#define LIST_PUSH(list, ...)                                                                                 \
    do {                                                                                                     \
        if ((list).count == (list).capacity) {                                                               \
            (list).capacity = (list).capacity ? 2 * (list).capacity : 8;                                     \
            (list).items = reallocate((list).items, (list).capacity, sizeof(__typeof__(*(list).items)));     \
        }                                                                                                    \
        (list).items[(list).count] = (__VA_ARGS__);                                                          \
        (list).count++;                                                                                      \
    } while (0)

#endif
