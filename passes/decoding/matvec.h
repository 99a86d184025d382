#ifndef PASSES_DECODING_MATVEC_H
#define PASSES_DECODING_MATVEC_H

#include "passes/context.h"

/* Whether the matvec pass will take the node for its narrow weights, which must then stay as they are. */
bool will_stream_narrow_weight(const struct graph *graph, const struct node *node,
                               const struct pass_context *context);

#endif
