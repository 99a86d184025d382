/* Reductions over groups of channels, as in a group norm, of a tensor that lies channels-last. */
#ifndef PASSES_LAYOUT_CHANNEL_GROUPS_H
#define PASSES_LAYOUT_CHANNEL_GROUPS_H

#include "ir/graph.h"

/* If reducing `x` over `axes` is such a reduction, and is best done channel by channel: the tensor before it
 * was reshaped into groups. Else NULL. Needs foresee_layout. */
const struct node *ungrouped_tensor(const struct graph *graph, const struct node *x, int64_t axes);

#endif
