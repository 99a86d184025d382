/* Questions about the views between batches of matrices. An einsum, or an exporter, spells a reshape or a
 * transpose of the last two axes as several views, with further axes of size 1. */
#ifndef PASSES_RAISE_MATRICES_H
#define PASSES_RAISE_MATRICES_H

#include "ir/graph.h"

bool same_matrices(const struct type *a, const struct type *b);
struct type with_last_axes_swapped(struct type type);

/* A reshape, or a transpose that only moves axes of size 1. */
bool keeps_order(const struct node *node);
/* What lies under all such views. */
struct node *in_same_order(struct node *node);
/* The nearest node under such views that has the same matrices, and which nothing else reads through them; or
 * NULL. */
struct node *with_other_batch(const struct node *node);

/* Where a transpose swapped the node's last two axes, perhaps among others: returns its operand, and in
 * `axes` the transpose without that swap. Else NULL. */
struct node *before_transposing(struct node *node, int64_t axes[MAX_RANK]);
/* What the node's views do no more to than transpose its matrices, for one reader; or NULL. */
struct node *only_transposed(struct node *node);

#endif
