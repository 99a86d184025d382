/* On tensor cores, a grouped convolution multiplies other groups' channels by zeros, so a NaN crosses between
 * groups. Inference has its fallback for that. In most networks a dense layer mixes the groups anyway. */
#ifndef PASSES_PRECISION_SEPARATE_GROUPS_H
#define PASSES_PRECISION_SEPARATE_GROUPS_H

#include "ir/graph.h"

/* By node id: the grouped convolutions of a graph without a guard whose groups reach an output, a test for
 * NaN or a choice of channels unmixed, as in an ensemble; and their data gradients. The caller frees. */
bool *find_separate_groups(const struct graph *graph);

#endif
