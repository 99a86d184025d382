/* What the rules of the raise pass share. Each rule sees the last node of its pattern, as a rewrite_rule. */
#ifndef PASSES_RAISE_RAISE_H
#define PASSES_RAISE_RAISE_H

#include "passes/rewrite.h"

struct node *raise_attention(struct graph *graph, struct node *node);
struct node *shrink_attention_operands(struct graph *graph, struct node *node);
struct node *raise_gelu(struct graph *graph, struct node *node);
struct node *raise_norm(struct graph *graph, struct node *node);

/* For a node `x op c`, where c is a constant of one element that does not broadcast x: returns x, and c in
 * `scalar`. Also for `c op x` if the operation commutes. Else NULL. */
struct node *beside_scalar(const struct node *node, enum op op, double *scalar);
/* The operand of x * c, c * x or x / c, with the factor. */
struct node *under_factor(const struct node *node, double *factor);

enum mask_kind { MASK_EMPTY, MASK_CAUSAL, MASK_OTHER };

/* mask.c: questions about an attention's bias. A "no" may be for lack of proof. */
bool is_finite_throughout(const struct node *node);
bool is_finite_or_minus_infinity(const struct node *node);
/* The bias, cut to size 1 along each axis but the last in which it provably repeats. A padding mask [B, H, S,
 * T] becomes [B, 1, 1, T]. */
struct node *without_repeats(struct graph *graph, struct node *bias);
/* The bias, cut to the fewest batch entries after which it provably repeats, as one for each window does. */
struct node *first_period(struct graph *graph, struct node *bias);
/* Whether a bias of four axes does nothing, or nothing but hide each query's later keys. */
enum mask_kind mask_kind(const struct node *bias);
/* Whether it is -inf for each query's later keys, whatever else it does. */
bool hides_later_keys(const struct node *bias);

/* A score this low gets a weight of exactly zero beside any ordinary one. */
static const double hiding_score = -1e9;

#endif
