/* The two schedules of a decoder's step. Each fills in the kernel's launch, and appends its statements to
 * `body`. */
#ifndef COMPILER_CODEGEN_LOOPS_DECODING_H
#define COMPILER_CODEGEN_LOOPS_DECODING_H

#include "compiler/codegen/loops/emitter.h"

/* Its statements wait for the previous kernel themselves. */
void write_matvec(const struct group *group, const struct kernel_context *context, struct operands *operands,
                  struct kernel *kernel, struct text *body);
void write_cache_attention(const struct group *group, const struct kernel_context *context,
                           struct operands *operands, struct kernel *kernel, struct text *body);

#endif
