/* What a loop kernel does about the rows of unpadded tensors that are not live, and so may hold anything. */
#ifndef COMPILER_CODEGEN_LOOPS_LIVE_H
#define COMPILER_CODEGEN_LOOPS_LIVE_H

#include "compiler/codegen/loops/emitter.h"
#include "compiler/codegen/loops/tiling.h"

/* The rows that all of its members have, as axes of its space. Without such, it has none. */
struct live_axes group_live_axes(const struct group *group);

/* `condition`, and that the position is in a live row. Either may have no text where it always holds. */
struct value in_live_row(struct emitter *emitter, const struct node *node, const struct position *position,
                         struct value condition);
/* Ends a block whose lowest vector on the kept side is `first`, if it has no live row. */
void skip_dead_block(struct emitter *emitter, const struct tiling *tiling, const struct index *first);

#endif
