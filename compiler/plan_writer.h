/* A plan as a file. runtime/ reads it. */
#ifndef COMPILER_PLAN_WRITER_H
#define COMPILER_PLAN_WRITER_H

#include "base/diag.h"
#include "runtime/plan/plan.h"

/* Whole or not at all. Equal plans give equal bytes. */
bool plan_write(const struct plan *plan, const char *path, struct diag *diag);

/* Appends the file of one of a plan's further targets: without its constants, and without its state if that
 * is the very memory that `outer` has. */
void plan_encode_target(const struct plan *target, const struct plan *outer, struct text *file);

#endif
