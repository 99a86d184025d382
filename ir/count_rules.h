/* What counts.c and count_rules.c share. */
#ifndef IR_COUNT_RULES_H
#define IR_COUNT_RULES_H

#include "ir/counts.h"

static inline int64_t every_axis(const struct node *x)
{
    return ((int64_t)1 << x->type.rank) - 1;
}

static inline struct node *integer(struct graph *graph, int64_t value)
{
    return build_integer(graph, DTYPE_I64, value);
}

/* 0, 1, 2, ... along one axis of the type, to be broadcast along the others. */
struct node *count_positions(struct graph *graph, const struct type *type, int axis);
/* x itself if none of these axes has a count. */
struct node *fill_padding(struct graph *graph, struct node *x, struct node *const *counts, int64_t axes,
                          struct node *filler);
/* Gives a node that nothing reads yet its counts. NULL if the graph has failed. */
struct node *with_counts(struct graph *graph, struct node *fresh, struct node *const *counts);
/* Fills all of MAX_RANK entries. */
void copy_counts(const struct node *x, struct node **counts);

#endif
