/* What the operands and attributes of a `recurrent` node mean.
 *
 * It has T steps, B rows, D directions and H units. At each step a vector of each row is multiplied by its
 * direction's matrix, and the cell turns those sums s and the step's inputs x into the next vector. The
 * second direction takes the steps from the last to the first, and `reverse` swaps the two.
 *
 *     x        [T, B, D, inputs, H]
 *     matrix   [D, sums * H, emitted * H]
 *     start    [states, B, D, H]       optional: zeros
 *     vectors  [D, vectors, H]         optional: zeros
 *     mask     [T, B]                  optional: ones. Where it is 0, a row's states stay as they are.
 *     result   [states, T, B, D, H]    the states after each step
 *
 * With F, G and O for the three activations, of which F and G clip their arguments, and p for the vectors:
 *
 *     rnn               h = G(x + s)
 *     lstm              i = F(x0 + s0 + p0 c), f = F(x1 + s1 + p1 c), or 1 - i if it is coupled,
 *                       c = f c + i G(x2 + s2), h = F(x3 + s3 + p2 c) O(c)
 *     gru               r = F(x0 + s0), z = F(x1 + s1), h = z h + (1 - z) G(x2 + r (s2 + p0))
 *     gru_reset_first   the same with G(x2 + s2), where s2 comes from a second round, whose vector is r h
 *
 * A backward node carries gradients through the steps. That is linear, so x holds the gradients of the
 * forward result and then coefficients. Its vector is the gradient of the forward sums, and starts as zeros.
 * With dh = x0 + s + what is carried:
 *
 *     rnn               emits x1 dh
 *     lstm              dc = x1 + x2 dh + what is carried; carries x3 dc; emits x4 dc, x5 dc, x6 dc, x7 dh
 *     gru               carries x1 dh; emits x2 dh, x3 dh, x4 dh
 *     gru_reset_first   emits 0, 0, x4 dh. The second round's sum e is the second state; it carries
 *                       x1 dh + x5 e, and emits x2 e, x3 dh, 0.
 */
#ifndef IR_RECURRENCE_H
#define IR_RECURRENCE_H

#include "ir/graph.h"

enum { MOST_CELL_INPUTS = 8, MOST_GATES = 4 };

struct recurrence {
    int64_t steps, rows, directions, units;
    int inputs, sums, emitted, states, vectors; /* for each unit */
    int rounds;                                 /* of each step */
    int start_at, vectors_at, mask_at;          /* the optional operands' positions, or 0 */
};

/* Needs only a valid cell, and x of rank 5. */
struct recurrence recurrence_of(const struct node *node);

static inline bool recurrence_is_reversed(const struct node *node, int64_t direction)
{
    return (direction != 0) != (node->attributes.recurrent.reverse != 0);
}

/* Whether an operand's axis 1 is the rows. */
bool recurrence_has_rows(const struct node *node, int operand);
/* False for any other node too. */
bool recurrence_uses_tensor_cores(const struct node *node);

/* The optional operands may be NULL. They set the attributes' flags. */
struct node *build_recurrent(struct graph *graph, const struct recurrent_attributes *attributes,
                             struct node *x, struct node *matrix, struct node *start, struct node *vectors,
                             struct node *mask);
/* The sigmoid and tanh of the usual cells. */
struct recurrent_attributes usual_recurrent_attributes(enum cell cell);

#endif
