#ifndef PASSES_LEGALIZE_ONE_HOT_H
#define PASSES_LEGALIZE_ONE_HOT_H

#include "ir/graph.h"

/* Part of the decompose pass, after softmax is spelled out. Returns whether the graph changed. */
bool look_up_labels(struct graph *graph);

#endif
