/* What masking leaves on the nodes and in the bucket, for the unpad pass. */
#ifndef IR_EXTENTS_NOTES_H
#define IR_EXTENTS_NOTES_H

#include "ir/extents/padding.h"

typedef LIST(struct live_rows) live_rows_list;

/* Sets the node's `padding` and `sizes`, and lists its rows if they are new. */
void note_padding(struct graph *graph, const struct padded *value, live_rows_list *known);

#endif
