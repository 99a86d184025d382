/* An epilogue computes GELU in its tanh form. That is at most 5e-4 off, but a tenth of a value near -3, and
 * always in the same direction. A network whose units mostly lie there loses more by it than by FP16. */
#ifndef COMPILER_ANALYSIS_CALIBRATION_GELU_H
#define COMPILER_ANALYSIS_CALIBRATION_GELU_H

#include "compiler/analysis/calibration/calibration.h"
#include "compiler/analysis/calibration/trials.h"

/* Follows a trial. If its error is near the tolerance, and clearly smaller with exact GELUs, this marks them
 * in the calibration's ranges. `trials` is left with the results of the choice. */
void try_exact_gelus(struct trials *trials, struct calibration *calibration);

#endif
