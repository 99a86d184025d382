/* Chooses the launch shapes of a plan's largest loop kernels. With MPC_TUNE_LOG set, their keys and times go
 * to the diagnostic stream. */
#ifndef COMPILER_AUTOTUNE_LOOP_TUNER_H
#define COMPILER_AUTOTUNE_LOOP_TUNER_H

#include "compiler/codegen/loops/kernel.h"
#include "compiler/select/select.h"

/* Sets the shapes, by launch, that are stored or that it times. The others stay NULL. */
bool choose_launch_shapes(const struct kernel_context *context, const struct select_options *options,
                          const struct launch_shape **shapes, struct diag *diag);

#endif
