/* Checks `auto` on a sample before the plan is made, and widens layers until it meets a tolerance there. It
 * also finds the ranges that the precision pass and the run-time guard go by. docs/guide/precision.md has the
 * promise. */
#ifndef COMPILER_ANALYSIS_CALIBRATION_CALIBRATE_H
#define COMPILER_ANALYSIS_CALIBRATION_CALIBRATE_H

#include "compiler/analysis/calibration/calibration.h"
#include "compiler/compile.h"

/* What `auto` is held to, and what the check aims for, so that other inputs have room. */
#define AUTO_BOUND 1e-2
#define AUTO_AIM (AUTO_BOUND / 2)
/* The same for `fp8`, in which one layer alone is off by about 0.04. */
#define FP8_BOUND 0.3
#define FP8_AIM 0.2

struct calibration_request {
    const struct tensor *samples; /* as samples_make takes them */
    /* 0 for the default check. Otherwise every row must meet it, against float64 and whatever the work. */
    double tolerance;
    double aim; /* of the default check; 0 for the precision's own */
};

/* Pins layers of a simplified graph. NULL after an error. `*compiled` is the plan of the last trial where
 * that is the plan that the options ask for, and else NULL. */
struct calibration *calibrate(struct graph *graph, const struct compile_options *options,
                              const struct calibration_request *request, struct compilation **compiled,
                              struct diag *diag);

#endif
