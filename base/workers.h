/* Other processes, for work that threads cannot share because a library holds one lock for all of them. */
#ifndef BASE_WORKERS_H
#define BASE_WORKERS_H

#include "base/file.h"
#include "base/text.h"

/* Appends its answer to `reply`. It must depend on the request alone and have no other effect: it may run in
 * a copy of the program as that was at workers_start, and may run twice. */
typedef void worker_function(struct bytes request, struct text *reply);

/* Call it on the main thread, before the program starts another. */
void workers_start(void);
/* Returns when all the processes have ended. No call may be in progress. */
void workers_stop(void);

/* Each of the calls in progress has a process to itself. Where none can be had, or it dies, the function runs
 * on this thread. `reply` must be empty. */
void workers_call(worker_function *function, struct bytes request, struct text *reply);

#endif
