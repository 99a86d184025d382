/* Room for weights, and for what is made of them, that lives as long as a compilation does. The process keeps
 * $MPC_WEIGHTS_MEMORY_MB of it in memory. The rest lies in mapped temporary files, which the system writes
 * out when memory is short, so the memory that a compilation needs does not grow with the model. */
#ifndef BASE_BULK_H
#define BASE_BULK_H

#include <stdbool.h>
#include <stddef.h>

/* In bytes. */
double bulk_memory_limit(void);
/* Whether so many more bytes would stay in memory. What would not is better deferred (base/deferred.h). */
bool bulk_fits(size_t size);

/* Zero-filled, and aligned as malloc's. NULL when there is no room. */
void *bulk_allocate(size_t size);
/* As realloc, to a size that is no smaller. What it adds is zeros. */
void *bulk_grow(void *data, size_t size);
/* Accepts NULL. */
void bulk_free(void *data);

#endif
