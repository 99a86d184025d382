/* C text to a shared library, by $CC (else cc) and through the cache. */
#ifndef COMPILER_EXECUTE_HOST_C_COMPILER_H
#define COMPILER_EXECUTE_HOST_C_COMPILER_H

#include "base/file.h"

/* The library's bytes live in the arena. An error carries the compiler's output. Threads may call this at
 * once. */
bool host_compile_c(const char *text, bool optimize, struct arena *arena, struct bytes *library,
                    struct diag *diag);

#endif
