/* The buckets of a plan widen the same layers. So they share those weights, and only the first has to search:
 * the others start from its outcome, and are then checked like any plan. `agreed` may be NULL. */
#ifndef COMPILER_ANALYSIS_CALIBRATION_INHERITED_H
#define COMPILER_ANALYSIS_CALIBRATION_INHERITED_H

#include "base/map.h"
#include "compiler/analysis/calibration/calibration.h"

/* Before the check: pins the layers that earlier buckets have widened.  */
void inherit_widths(struct graph *graph, const struct map *agreed);
/* After it: notes those that this one has. */
void bequeath_widths(const struct graph *graph, const struct calibration *calibration, struct map *agreed);

#endif
