/* The gathers between a padded tensor and an unpadded one. */
#ifndef PASSES_UNPAD_LOOKUPS_H
#define PASSES_UNPAD_LOOKUPS_H

#include "base/map.h"
#include "ir/graph.h"

/* Both keep their results and indices in `known`, so that each is computed once. */

/* A padded tensor's live rows, without gaps. */
struct node *build_unpadded(struct graph *graph, struct map *known, struct node *x, struct live_axes live);
/* The reverse. It reads only live rows, and its padding repeats the last ones. */
struct node *build_padded(struct graph *graph, struct map *known, struct node *x);

#endif
