/* Writes a group as the generated epilogue of the contraction that it reads. */
#ifndef COMPILER_CODEGEN_LOOPS_EPILOGUE_H
#define COMPILER_CODEGEN_LOOPS_EPILOGUE_H

#include "compiler/codegen/epilogue.h"
#include "compiler/codegen/loops/kernel.h"

/* `kernel` is the group's loop kernel, whose operands the epilogue takes in the same order. Set
 * epilogue->keeps_result before, and zero the rest. Returns NULL, or why the group is no epilogue, in words
 * that follow "it". Text lives in the context's arena. */
const char *generate_epilogue(const struct group *group, const struct kernel *kernel,
                              const struct node *contraction, const struct kernel_context *context,
                              struct generated_epilogue *epilogue);

#endif
