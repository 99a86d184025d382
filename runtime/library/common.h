/* What the files of this folder share. */
#ifndef RUNTIME_LIBRARY_COMMON_H
#define RUNTIME_LIBRARY_COMMON_H

#include "runtime/include/mpc.h"
#include "runtime/library/library.h"
#include "runtime/plan/float_bits.h"
#include "runtime/plan/step_kind.h"

enum { LIBRARY_MAX_OPERANDS = CONTRACTION_MAX_VIEWS };

/* Does nothing when the list is full, or has that recipe. */
void library_add_option(struct library_options *options, const struct library_option *option);

/* Reads `prefix` and a number in that base, and moves past them. Leaves the cursor alone when it fails. */
bool library_read_number(const char **cursor, const char *prefix, int base, int64_t *value);

#endif
