/* What the schedules of a decoder's step share: loops that a block's threads divide, and flat positions. */
#ifndef COMPILER_CODEGEN_LOOPS_STRIDED_H
#define COMPILER_CODEGEN_LOOPS_STRIDED_H

#include "compiler/codegen/loops/emitter.h"

enum { DECODING_THREADS = 256, DECODING_WARPS = 8, DECODING_VECTOR = 8 };

/* A statement in the current block. */
#define STATE(writer, ...) statement(writer, here(writer, false), __VA_ARGS__)

/* Opens an unrolled loop, even for a count of 1, and returns its counter. */
const struct index *open_unrolled_loop(struct writer *writer, int64_t count);
/* Opens a loop over first, first + stride and so on, where first < stride. The last pass may go beyond
 * `count`. */
const struct index *open_strided_loop(struct writer *writer, const struct index *first, int64_t stride,
                                      int64_t count);
/* Opens a block for where an int expression is in [0, count), and returns that as an index. */
const struct index *open_range(struct writer *writer, const char *expression, int64_t count);
/* min(index, count - 1) */
const struct index *index_at_most(struct writer *writer, const struct index *index, int64_t count);

/* Between a position and its number in row-major order. */
struct position position_of_number(struct writer *writer, const struct type *type,
                                   const struct index *number);
const struct index *number_of_position(struct writer *writer, const struct type *type,
                                       const struct position *position);

#endif
