/* The schedule of a group that starts with a depthwise convolution, or one of its gradients. */
#ifndef COMPILER_CODEGEN_LOOPS_DEPTHWISE_H
#define COMPILER_CODEGEN_LOOPS_DEPTHWISE_H

#include "compiler/codegen/loops/emitter.h"

/* Writes the kernel's statements to `body`, and fills in its launch and schedule. */
void write_depthwise(const struct group *group, const struct kernel_context *context,
                     struct operands *operands, struct kernel *kernel, struct text *body);

#endif
