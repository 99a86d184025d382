/* Moving live entries between two ways to pad them, by one lookup. Indices here are i32. */
#ifndef IR_EXTENTS_REGROUP_H
#define IR_EXTENTS_REGROUP_H

#include "ir/build.h"

/* An axis, or one of those that were joined into an axis. */
struct factor {
    int64_t capacity;
    struct node *size; /* NULL where all of the capacity is live */
};

/* After masking: a factor whose size is formula `word` - 1 in `sizes`, or fixed if `word` is 0. */
struct factor factor_of_word(struct graph *graph, struct node *sizes, int64_t capacity, uint32_t word);

/* 0, 1, 2, ... along one axis of a tensor whose others have size 1. */
struct node *every_place(struct graph *graph, int64_t capacity, int axis, int rank);
/* The same, but the padding repeats the last live place. */
struct node *live_places(struct graph *graph, struct factor factor, int axis, int rank);
/* Where the live entry of each number lies among all the entries of these factors. */
struct node *padded_places(struct graph *graph, struct node *numbers, const struct factor *factors,
                           int count);
/* A gather whose indices are forced into the table, so that it needs no run-time check. */
struct node *look_up_within(struct graph *graph, struct node *table, struct node *indices, int axis);
/* The live entries of x, in their order, with an axis for each of `to`. The padding repeats the last entries.
 */
struct node *look_up_regrouped(struct graph *graph, struct node *x, const struct factor *from, int n_from,
                               const struct factor *to, int n_to);

/* pack.c. A run's inputs and outputs have no gaps, and start where their tensors do. This makes a graph with
 * a bucket take and give them so, in place of padded ones. Those that `unpad` has stored so stay. */
void graph_pack_ports(struct graph *graph);

#endif
