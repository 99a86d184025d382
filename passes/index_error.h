/* What a run says when a gather meets an index that is out of range. */
#ifndef PASSES_INDEX_ERROR_H
#define PASSES_INDEX_ERROR_H

#include "ir/graph.h"

/* "input 'ids' gives an index outside [0, 100) to embedding tokens" */
const char *index_error_message(const struct node *gather, struct arena *arena);
/* Whether the indices are a constant that is all in range, so that the gather cannot fail. */
bool has_valid_indices(const struct node *gather);

#endif
