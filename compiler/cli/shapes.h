/* The shapes that a command works on: a PLAN's programs, or the combinations of a MODEL's `--set NAME=1,8,32`
 * lists. A command runs once for each that its inputs fit, in a session of its own. */
#ifndef COMPILER_CLI_SHAPES_H
#define COMPILER_CLI_SHAPES_H

#include "compiler/cli/options.h"
#include "compiler/driver.h"
#include "compiler/shapes/targets.h"
#include "runtime/plan/shapes.h"

#include <jansson.h>

struct shapes {
    const struct options *options;
    struct diag *diag;
    struct arena arena;
    double start, open_seconds;

    uint32_t count;
    struct outline outline;  /* of a MODEL with lists */
    const struct plan *plan; /* the chosen entry of the PLAN, or the outline's */
    bool evaluates;          /* that entry runs on the weights of the PLAN's training step */

    /* With several shapes, what their sessions share. */
    struct tensor *inputs; /* the files of --input, in their order */
    uint32_t n_opened, n_inquiries;
    json_t *results;
    struct joint_compilation joint;
    struct target_set *targets; /* of a compile for several GPUs; else NULL */
    struct text files;          /* see struct diag */
};

/* Runs the options' command, for one target. */
bool shapes_run_command(const struct options *options, struct target_set *targets, struct diag *diag);

#endif
