/* Repeats along an axis, as attention's grouped heads and periodic bias stand for them. */
#ifndef PASSES_REPEAT_H
#define PASSES_REPEAT_H

#include "ir/build.h"

enum repeat_kind {
    REPEAT_EACH, /* a a b b */
    REPEAT_WHOLE /* a b a b */
};

/* `size` is the result's along the axis. Both return x if it has that size already. */
struct node *build_repeat(struct graph *graph, struct node *x, int axis, int64_t size, enum repeat_kind kind);
/* The transpose of that. */
struct node *build_sum_of_repeats(struct graph *graph, struct node *x, int axis, int64_t size,
                                  enum repeat_kind kind);

/* The keys or the values of an attention or attention_backward, with a head for each of the queries'. */
struct node *build_for_every_head(struct graph *graph, const struct node *attention, int operand);
/* Whether its bias repeats after some batch entries, and so does not broadcast to the scores. */
bool has_periodic_bias(const struct node *attention);
/* Its bias in a shape that does. NULL if it has none. */
struct node *build_bias_for_every_entry(struct graph *graph, const struct node *attention);

#endif
