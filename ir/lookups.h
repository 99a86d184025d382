/* Builders of scatters, states and searches, for the frontends and the passes. They follow ir/build.h.
 */
#ifndef IR_LOOKUPS_H
#define IR_LOOKUPS_H

#include "ir/build.h"

struct node *build_scatter_reduce(struct graph *graph, struct node *updates, struct node *indices,
                                  int64_t rows, enum scatter_reduction reduction);
/* What a scatter_reduce's sum is the transpose of: [outer, rows, inner] -> [outer, count, inner], with zeros
 * for an index outside the table. */
struct node *build_scattered_elements(struct graph *graph, struct node *table, struct node *indices);
/* Lists it among the graph's states too. */
struct node *build_zero_state(struct graph *graph, const char *name, const struct type *type,
                              enum constant_role role);
struct node *build_put(struct graph *graph, struct node *table, struct node *values, struct node *indices,
                       int64_t axis);
struct node *build_search(struct graph *graph, struct node *sorted, struct node *values);

#endif
