/* A plan file's bytes to a checked plan. */
#ifndef RUNTIME_PLAN_READER_H
#define RUNTIME_PLAN_READER_H

#include "runtime/failure.h"
#include "runtime/plan/plan.h"

enum { PLAN_MESSAGE_BYTES = 512 };

/* The plan points into `file`, which must outlive it. NULL, with a message, for anything but a whole plan
 * that passes plan_verify. A string that was written as NULL is read as "". */
struct plan *plan_read(struct plan_bytes file, char message[PLAN_MESSAGE_BYTES]);
void plan_free(struct plan *plan);

/* Proves that operands lie inside their spaces and cover their descriptions, and that any two steps which
 * touch the same bytes, one of them writing, are ordered by streams and waits. SPACE_STATUS is exempt from
 * ordering. */
bool plan_verify(const struct plan *plan, char message[PLAN_MESSAGE_BYTES]);

/* plan_read and plan_verify, for callers that want the status too. */
struct plan *plan_decode(struct plan_bytes file, struct failure *failure);
bool plan_check(const struct plan *plan, struct failure *failure);

/* One of a plan's further targets, with the constants that its file leaves out, and the state unless NULL. */
struct plan *plan_decode_target(struct plan_bytes file, struct plan_bytes constants,
                                const struct plan_bytes *state, struct failure *failure);

#endif
