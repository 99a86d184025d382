/* What --quantize costs in accuracy. It is measured, but nothing is widened to lower it. */
#ifndef COMPILER_ANALYSIS_CALIBRATION_QUANTIZED_H
#define COMPILER_ANALYSIS_CALIBRATION_QUANTIZED_H

#include "compiler/analysis/calibration/calibration.h"
#include "compiler/compile.h"

/* False, with an error, for options and graphs that cannot have narrow weights. */
bool allows_narrow_weights(const struct graph *graph, const struct compile_options *options,
                           struct diag *diag);
/* Simulates the plan on the first batch of the sample, as far as `budget` and `limit` of choose_excerpt
 * allow. Sets result->quantized. */
bool measure_narrow_weights(const struct graph *graph, const struct compile_options *options,
                            const struct tensor *sample, double budget, double limit,
                            struct calibration *result, struct diag *diag);

#endif
