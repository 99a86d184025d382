/* Counted axes, which is how a frontend builds shapes that depend on the data.
 *
 * Such an axis has a fixed size, its capacity, of which only the first entries exist. An i64[] node says how
 * many, and the rest is padding. graph_add gives each new node its counts, and first replaces its operands'
 * padding wherever that would reach the result, so a sum adds zeros and a sort leaves it last. It refuses
 * what it cannot do so. The nodes are ordinary ones, and no pass sees a count.
 *
 * A capacity is never 1, so that no counted axis is broadcast or squeezed. These follow ir/build.h. */
#ifndef IR_COUNTS_H
#define IR_COUNTS_H

#include "ir/build.h"

/* NULL for an axis of fixed size. */
static inline struct node *node_count(const struct node *node, int64_t axis)
{
    return node->counts ? node->counts[axis] : NULL;
}

/* Fails, saying that mpc cannot `verb` because the axis is counted. */
struct node *refuse_count(struct graph *graph, const struct node *x, int axis, const char *verb);
/* The count, or else the size, as an i64[]. */
struct node *build_count(struct graph *graph, const struct node *x, int64_t axis);
/* The first `count` entries along the axis. The run fails where there is no room for them. */
struct node *build_counted(struct graph *graph, struct node *x, int64_t axis, struct node *count);
/* The same for a count that is known to fit, and padding that is finite, so that nothing is computed. */
struct node *build_counted_as_it_is(struct graph *graph, struct node *x, int64_t axis, struct node *count);
/* All of the capacity along the axes of this set, with `filler` as the padding. */
struct node *build_uncounted(struct graph *graph, struct node *x, int64_t axes, struct node *filler);
/* x[start:end:step] along an axis, by Python's rules, for bounds that are nodes and a positive step. */
struct node *build_between(struct graph *graph, struct node *x, int64_t axis, struct node *start,
                           struct node *end, int64_t step, int64_t capacity);
/* As build_where for a bool[], where the two may have different counts and capacities. */
struct node *build_choice(struct graph *graph, struct node *condition, struct node *yes, struct node *no);
/* x, in a run that fails with this message unless all of `holds` is true or graph->taken is false. */
struct node *build_required(struct graph *graph, struct node *x, struct node *holds, const char *message);

/* For graph_add: adds a node like this one, of which an operand has counts. */
struct node *add_with_counts(struct graph *graph, const struct node *model);
/* Ends the building. An output with a counted axis gets zeros as its padding, and the output `NAME.counts`
 * after the others, with its true shape. */
bool graph_publish_counts(struct graph *graph, struct diag *diag);

#endif
