#ifndef PASSES_LEGALIZE_PADDED_ROWS_H
#define PASSES_LEGALIZE_PADDED_ROWS_H

#include "passes/context.h"

/* The last part of the decompose pass. Returns whether the graph changed. */
bool keep_rows_padded(struct graph *graph, const struct pass_context *context);

#endif
