/* The layers whose results grow with the inputs, and then meet a function that they saturate: a tanh, a
 * sigmoid, a sine, a recurrence or an attention's scores. Requires a graph whose norms are spelled out. */
#ifndef PASSES_PRECISION_SATURATION_H
#define PASSES_PRECISION_SATURATION_H

#include "ir/graph.h"

enum saturation {
    SATURATES_NOT,
    SATURATES_IN_CHAIN,
    SATURATES_ALONE /* no other contraction lies between the input and that function */
};

/* By node id, for the contractions. The caller frees. */
enum saturation *find_saturating_layers(const struct graph *graph);

#endif
