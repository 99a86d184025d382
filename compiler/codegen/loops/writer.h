/* A kernel's statements. Each value is defined in the outermost block where its operands exist, which hoists
 * loop-invariant code.
 *
 * A thread handles a vector of `vector_width` neighbouring elements. A value that differs between them is an
 * array, and its text mentions `l`, the element's number. */
#ifndef COMPILER_CODEGEN_LOOPS_WRITER_H
#define COMPILER_CODEGEN_LOOPS_WRITER_H

#include "base/map.h"
#include "base/text.h"

#include <stdbool.h>

struct scope {
    struct text text;
    struct scope *outer;
    int depth;
    bool closed;
};

struct value {
    const char *text;    /* needs no parentheses around it */
    struct scope *scope; /* NULL for a literal */
    bool per_element;
};

struct writer {
    struct arena arena;
    struct scope *outermost, *scope;
    struct map interned; /* index expressions and their atoms */
    int vector_width, n_names;
    bool has_pool; /* shared arrays are parts of `pool` */
    int pool_bytes;
    bool only_loads; /* values are not computed */
};

void writer_open(struct writer *writer, int vector_width);
void writer_release(struct writer *writer);

#define FORMAT(writer, ...) arena_format(&(writer)->arena, __VA_ARGS__)
/* A new name, such as "v12" for 'v'. Not for b, f, i or u, which could spell a type such as i64. */
const char *fresh_name(struct writer *writer, char letter);

/* `a`, with the dependencies of both values: the deeper of their scopes, and per element if either is. */
struct value both(struct value a, struct value b);
/* A value without text, to pass as `needs` for a statement that must stay in the current block. */
struct value here(const struct writer *writer, bool per_element);

/* Writes a statement in the scope of `needs`, once for each vector element if `needs` is per element. */
void statement(struct writer *writer, struct value needs, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* Names an expression of a C type. `define_variable` leaves it open to assignment. */
struct value define(struct writer *writer, const char *type, struct value needs, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
struct value define_variable(struct writer *writer, const char *type, bool per_element, const char *start);

/* An array in shared memory, aligned to 16 bytes. */
void define_shared(struct writer *writer, const char *type, const char *name, int length,
                   size_t element_bytes);

/* `header` is a for or an if, without its brace. */
void open_block(struct writer *writer, const char *header);
void close_block(struct writer *writer);
/* Closes every block that was opened inside `outer`. */
void close_blocks_in(struct writer *writer, const struct scope *outer);

#endif
