/* Keeps an output that the caller's loss does not use out of the gradients. */
#ifndef FRONTEND_GRADIENT_GATES_H
#define FRONTEND_GRADIENT_GATES_H

#include "ir/graph.h"

/* `active` says by id which nodes depend on a wanted input. The ids change. */
void add_gradient_gates(struct graph *graph, const bool *active);

#endif
