/* Scatters whose indices are known only at run time, in a fixed order and without atomics. */
#ifndef PASSES_LEGALIZE_SEGMENTS_H
#define PASSES_LEGALIZE_SEGMENTS_H

#include "ir/graph.h"

/* The operands and the attributes of a scatter_reduce, of which nothing is empty. */
struct scatter {
    struct node *updates, *indices;
    int64_t rows;
    enum scatter_reduction reduction;
};

/* What a row holds that no index names. */
struct node *scatter_identity(struct graph *graph, const struct scatter *scatter);
/* In one reduction, in which each row compares itself with every index. */
struct node *scatter_by_comparing(struct graph *graph, const struct scatter *scatter);
/* Sorts the indices, so that each row's updates are one segment. The work grows with the sum of the updates
 * and the rows, times a logarithm, whatever the indices are. */
struct node *scatter_by_sorting(struct graph *graph, const struct scatter *scatter);

#endif
