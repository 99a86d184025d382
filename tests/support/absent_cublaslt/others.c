/* The rest of what the runtime looks up in cuBLASLt. cublaslt.c replaces two of these. */
#include "runtime/library/functions.def"

#include <stdlib.h>

#define ABORTS(prefix, name)                                                                                 \
    __attribute__((weak)) void prefix##name(void);                                                           \
    void prefix##name(void)                                                                                  \
    {                                                                                                        \
        abort();                                                                                             \
    }
CUBLASLT_FUNCTIONS(ABORTS)
