/* Rewriting a graph node by node, and the questions that rules often ask. */
#ifndef PASSES_REWRITE_H
#define PASSES_REWRITE_H

#include "ir/recipe.h"

/* Sees a node whose operands are already rewritten, and may add nodes, which go before it and get its layer.
 * Returns the node that takes its place, or NULL to keep it. A rule may change the node that it sees, but no
 * other. During a sweep the node still has its old id, while its operands have new ones. */
typedef struct node *rewrite_rule(struct graph *graph, struct node *node, void *context);

/* One sweep, after which dead nodes are gone. Returns whether a node was replaced or added. */
bool graph_rewrite(struct graph *graph, rewrite_rule *rule, void *context);

/* The same operation on other operands, with the same decisions. `attributes` and `given` may be NULL. */
struct node *rebuild(struct graph *graph, const struct node *node, struct node *const *inputs, int n_inputs,
                     const union attributes *attributes, const struct type *given);
/* The same value in storage of its own. A constant stays a constant. */
struct node *build_copy(struct graph *graph, struct node *x, enum dtype dtype);
/* Stores a new float node in at least 32 bits, whatever its operands' widths. */
struct node *widen(struct node *node);

/* Records that the node now does this layer's work too. */
void node_absorb(struct graph *graph, struct node *node, const struct layer *layer);
/* The same for all the layers whose work `other` did. */
void node_absorb_all(struct graph *graph, struct node *node, const struct node *other);

struct node *under_reshapes(struct node *node);
/* The size of the last axis; 1 for a scalar. */
int64_t width_of(const struct node *node);
/* A constant or a state, perhaps behind views. */
bool is_weight(const struct node *node);
/* Whether the node is a constant with one value throughout, whatever the weights. */
bool is_uniform(const struct node *node, double *value);
/* Whether it varies along `axis` alone, when broadcast against a tensor of its own rank. */
bool varies_only_along(const struct node *node, int axis);
/* Whether the tensor is stored whatever reads it. If not, a library call that reads it needs a loop kernel to
 * write it first, and that kernel can do further pointwise work for free. */
bool is_in_memory_anyway(const struct node *node);
/* The output channels of a conv or matmul. */
int channel_axis(const struct node *contraction);
/* A contraction with a step of its own: a library's, or a tensor-core kernel. */
bool is_library_call(const struct node *node);
/* That, or a dedicated operation. Nothing fuses with it, so its operands and results are in memory. */
bool runs_alone(const struct node *node);
/* By id, whether some contraction depends on the node. The caller frees. */
bool *find_contraction_feeders(const struct graph *graph);
/* A contraction or a recurrence: what has a `math`. */
bool node_multiplies(const struct node *node);
/* The FLOPs of such a node; 0 for others. */
double node_flops(const struct node *node);

#endif
