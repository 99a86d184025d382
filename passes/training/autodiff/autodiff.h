/* Reverse-mode differentiation. */
#ifndef PASSES_TRAINING_AUTODIFF_AUTODIFF_H
#define PASSES_TRAINING_AUTODIFF_AUTODIFF_H

#include "ir/graph.h"

/* Replaces every OP_GRADIENT with the nodes that compute it, and removes what only steers gradients. A
 * graph that has neither stays as it is. The backward nodes come where the first placeholder was, in reverse
 * order of the forward nodes, and their layers are the forward ones with " backward" after the kind. After a
 * failure the graph can only be destroyed. */
bool differentiate(struct graph *graph, struct diag *diag);

#endif
