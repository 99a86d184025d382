/* Recognises the generated epilogues that only narrow a result to E4M3. */
#ifndef COMPILER_CODEGEN_LOOPS_NARROWING_H
#define COMPILER_CODEGEN_LOOPS_NARROWING_H

#include "compiler/codegen/loops/epilogue_shape.h"
#include "compiler/codegen/loops/kernel.h"

/* `kernel` is the loop kernel of the shape's group. The result has a scale of 0 for any other epilogue. */
struct epilogue_narrowing find_narrowing(const struct epilogue_shape *shape, const struct kernel *kernel);

#endif
