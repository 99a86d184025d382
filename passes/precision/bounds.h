#ifndef PASSES_PRECISION_BOUNDS_H
#define PASSES_PRECISION_BOUNDS_H

#include "ir/graph.h"

/* Clears the marks, which are by id, of the nodes that cannot be proved to stay in FP16's range. */
void keep_those_within_fp16(const struct graph *graph, bool *marks);

#endif
