/* The contrast that the guard asks of an input whose offset a deep layer cancels. Rounding errors grow with
 * the offset and are not cancelled, so a plan's error grows as the contrast falls. */
#ifndef COMPILER_ANALYSIS_CALIBRATION_CONTRAST_H
#define COMPILER_ANALYSIS_CALIBRATION_CONTRAST_H

#include "compiler/analysis/calibration/calibration.h"
#include "compiler/analysis/calibration/samples.h"

/* Completes the calibration's input ranges, once its error is known, and gives the fallback exact weights
 * for the layers on the way. Returns whether any input is such. */
bool limit_contrasts(struct graph *graph, const struct samples *samples, struct calibration *calibration);

#endif
