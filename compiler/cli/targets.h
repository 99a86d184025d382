/* --target with a list. A compile runs once for each GPU and writes one plan. Another command takes the one
 * target that this machine's GPU would run. */
#ifndef COMPILER_CLI_TARGETS_H
#define COMPILER_CLI_TARGETS_H

#include "compiler/cli/options.h"
#include "runtime/plan/plan.h"

/* Runs the options' command. */
bool targets_run_command(const struct options *options, struct diag *diag);

/* The PLAN's target that `name` asks for, or else the one for this machine's GPU. `name` may be NULL. */
const struct plan *targets_choose(const struct plan *plan, const char *name);

#endif
