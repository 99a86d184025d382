/* Where FP16 could underflow on other inputs than the sample, which the guard does not see. */
#ifndef COMPILER_ANALYSIS_CALIBRATION_UNDERFLOW_H
#define COMPILER_ANALYSIS_CALIBRATION_UNDERFLOW_H

#include "ir/graph.h"

/* Pins to TF32 the contractions whose values can become as small as you like, where no bias or residual then
 * hides what they lose. The guard bounds an input's largest magnitude, but not that of each row, which a norm
 * with a tiny epsilon scales up again. And a gate such as exp(-t) can shrink a whole output. The new layers
 * live in `arena`. */
void pin_underflowing_layers(struct graph *graph, struct arena *arena);

/* At least 1. With inputs times a small s, no contraction's result shrinks faster than s to this power. It is
 * 2 in a gated MLP without biases. */
double highest_degree(const struct graph *graph);

#endif
