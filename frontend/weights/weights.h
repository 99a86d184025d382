/* A model's state_dict: the names that it declares, and how their constant nodes get data. */
#ifndef FRONTEND_WEIGHTS_WEIGHTS_H
#define FRONTEND_WEIGHTS_WEIGHTS_H

#include "base/map.h"
#include "ir/graph.h"

struct initialiser {
    double mean, deviation;
    bool adjustable; /* a standard layer's own choice, which may be scaled down at the end of a residual
                        branch */
};

/* One name. Tied names have one owner, and only the owner's fields from `node` on are used. */
struct weight {
    const char *name;
    struct location location;
    bool declared; /* false while only a tie has named it */
    bool tied;
    struct weight *owner;

    struct node *node;
    struct node *next;    /* what an imported model itself makes of it in a training step, or NULL */
    struct tensor scales; /* of a weight that the checkpoint has in FP8; without data if it has none */
    struct initialiser initialiser;
    bool operand;  /* an imported model reads it other than as a batch norm's statistic */
    bool optional; /* a checkpoint may lack it */
    bool expected; /* optional, unless the checkpoint may hold it under another name */
    bool fresh;    /* initialised even when there is a checkpoint */
    bool frozen;   /* training leaves it as it is */
};

/* A zeroed one is empty. */
struct weights {
    LIST(struct weight *) all;
    struct map by_name;
    struct arena arena;
};

/* Adds the name if it is new, and borrows it. */
struct weight *weights_entry(struct weights *weights, const char *name);
/* False when both already have a node or other ties. */
bool weights_tie(struct weight *a, struct weight *b);
/* Every name in a tie must have been declared in the end. */
bool weights_check_ties(const struct weights *weights, struct diag *diag);
/* Whether a pattern, in which * is any text, is the weight's name or that of a layer above it. */
bool weight_name_matches(const char *name, const char *pattern);
/* Fails unless some weight matches. `source` starts the message, and the location may have no file. */
bool weights_check_pattern(const struct weights *weights, const char *pattern, const char *source,
                           struct location location, struct diag *diag);
void weights_release(struct weights *weights);

/* Points the nodes at the tensors of a checkpoint, which stays mapped in the graph's arena. Without
 * `keeps_fp8`, FP8 weights become FP32. */
bool weights_load(const struct weights *weights, const char *path, bool keeps_fp8, struct graph *graph,
                  struct diag *diag);
void weights_warn_of_non_finite(const struct graph *graph, struct diag *diag);
/* Fills the nodes that have no data yet. A value depends on the seed and the weight's name, not on the cores.
 */
bool weights_initialise(const struct weights *weights, uint64_t seed, struct graph *graph, struct diag *diag);

/* scales.c */

/* Whether they are for the whole weight, for each of its rows, or for blocks of a matrix. */
bool scales_fit(const struct type *scales, const struct type *weight);
/* Replaces the FP8 values of its node by the floats that they stand for. */
bool weight_widen(const struct weight *weight, struct arena *arena, struct diag *diag);
/* Has the readers of each weight that is still FP8 read its dequantize. */
void weights_dequantize(const struct weights *weights, struct graph *graph);

#endif
