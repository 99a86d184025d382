/* What fusion puts into a matrix-vector kernel, before its products and after them. */
#ifndef PASSES_FUSION_MATVEC_H
#define PASSES_FUSION_MATVEC_H

#include "passes/fusion/grouping.h"

/* A block takes up to so many rows, and whole tiles of columns. */
enum { MOST_BLOCK_ROWS = 8, MATVEC_TILE = 16, MOST_INLINE_REDUCTIONS = 4 };

int64_t matmul_rows(const struct node *matmul);
/* The type that x has when it meets the weights. */
enum dtype matvec_math(const struct node *matvec);
/* A tile is two runs of 8 columns, this far apart. */
int64_t matvec_partner(const struct group *group);

/* Takes the roles away from what the kernel computes by itself: the widening of its weights, and a norm of x
 * that nothing else reads. */
void inline_matvec_operands(const struct node *matvec, struct roots *roots);
/* Whether every element of the member needs only results of one tile. If so, it says which in the member. */
bool matvec_takes(const struct grouping *grouping, int group, struct member *member);

#endif
