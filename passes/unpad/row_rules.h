/* Which operations compute each row of their result from the same row of their operands. */
#ifndef PASSES_UNPAD_ROW_RULES_H
#define PASSES_UNPAD_ROW_RULES_H

#include "ir/graph.h"

enum { MIXES_ROWS = -1 };

/* Whether padding lies between the live rows, and not only after them. */
static inline bool rows_have_gaps(const struct live_rows *rows)
{
    return rows->capacities[0] > 1 && rows->capacities[1] > 1;
}

/* Whether the axes have the right sizes for the rows. */
bool holds_rows(const struct type *type, struct live_axes live);
/* Given where the node's rows lie: the operand's axes that hold them, along which it may still broadcast. 0
 * if the operand is read as it is, with its padding. Otherwise MIXES_ROWS. */
int operand_row_axes(const struct node *node, struct live_axes live, int operand);

#endif
