/* Checks the forward pass of a training step on a sample, and widens the layers that 16 bits would spoil. */
#ifndef COMPILER_ANALYSIS_CALIBRATION_FIRST_STEP_H
#define COMPILER_ANALYSIS_CALIBRATION_FIRST_STEP_H

#include "compiler/analysis/calibration/calibration.h"
#include "compiler/analysis/calibration/samples.h"

/* The calibration's errors are those of single layers. False if the model refuses the inputs. */
bool check_first_step(struct graph *graph, const struct tensor *inputs, uint32_t architecture,
                      struct calibration *calibration, struct diag *diag);
/* An untrained head is so far from its target that the first step shows nothing of its rounding. So this pins
 * it to TF32 if its target has an offset, or if nothing is known of that and it cannot write FP32 as a matmul
 * does. `samples` may be empty. */
void pin_regression_heads(struct graph *graph, const struct samples *samples, struct arena *arena);

#endif
