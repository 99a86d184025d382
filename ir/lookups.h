/* Scatters, and compositions of gathers that both the frontends and the passes need. They follow ir/build.h.
 */
#ifndef IR_LOOKUPS_H
#define IR_LOOKUPS_H

#include "ir/build.h"

struct node *build_scatter_reduce(struct graph *graph, struct node *updates, struct node *indices,
                                  int64_t rows, enum scatter_reduction reduction);
/* What a scatter_reduce's sum is the transpose of: [outer, rows, inner] -> [outer, count, inner], with zeros
 * for an index outside the table. */
struct node *build_scattered_elements(struct graph *graph, struct node *table, struct node *indices);
/* A binary search. For ascending rows [batch, n] and values [batch or 1, m], the i32 [batch, m] number of
 * each row's elements that are less than each value. */
struct node *build_search(struct graph *graph, struct node *sorted, struct node *values);

#endif
