/* A plan as a file. runtime/ reads it. */
#ifndef COMPILER_PLAN_WRITER_H
#define COMPILER_PLAN_WRITER_H

#include "base/spool.h"
#include "runtime/plan/plan.h"

/* An empty spool for the constants of the plan that is to be written to `path`. */
struct spool plan_spool(const char *path);
/* Moves the constants from the plan's source, if it has one, to such a spool. */
bool plan_gather_constants(struct plan *plan, struct spool *spool, struct diag *diag);
/* Writes the plan, which has no source, to the spool's path. Its constants may be the spool's bytes, and are
 * then not copied. Whole or not at all. Equal plans give equal bytes. */
bool plan_write(const struct plan *plan, const struct spool *spool, struct diag *diag);

/* Appends the file of one of a plan's further targets: without its constants, and without its state if that
 * is the very memory that `outer` has. */
void plan_encode_target(const struct plan *target, const struct plan *outer, struct text *file);

#endif
