/* The part of the decompose pass that concerns norms. */
#ifndef PASSES_LEGALIZE_STATISTICS_H
#define PASSES_LEGALIZE_STATISTICS_H

#include "passes/context.h"

/* Leaves no normalize, mean or variance. Statistics of the same tensor share their reductions. */
bool spell_statistics(struct graph *graph, const struct pass_context *context);

#endif
