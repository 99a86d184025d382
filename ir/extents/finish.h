/* The end of building a graph with ranges. */
#ifndef IR_EXTENTS_FINISH_H
#define IR_EXTENTS_FINISH_H

#include "ir/graph.h"

/* Rewrites a graph with extents as a plain one on their capacities, with the masks that keep padding out of
 * the live entries, and gives it its bucket. Its inputs' padding must repeat their last live entries, and
 * that of its outputs is undefined. Does nothing without ranges. */
bool graph_mask_padding(struct graph *graph, struct diag *diag);

#endif
