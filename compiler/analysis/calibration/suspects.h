/* The layers whose precision can be chosen, ranked by what 16 bits do to them locally. */
#ifndef COMPILER_ANALYSIS_CALIBRATION_SUSPECTS_H
#define COMPILER_ANALYSIS_CALIBRATION_SUSPECTS_H

#include "compiler/analysis/calibration/calibration.h"

struct suspect_layer {
    struct layer *layer;
    int node; /* the id of its first */
};

/* A layer that makes 16-bit values (a contraction, a norm or a table), and the layers that only pass them on.
 */
struct suspect {
    LIST(struct suspect_layer) layers; /* the first is the one that makes them */
    int position;                      /* in the source */
    double local_error;                /* the largest of its nodes and their readers, on rounded operands */
    double largest;                    /* magnitude of its values */
};

typedef LIST(struct suspect) suspect_list;

/* In source order. Gives the graph its own copies of their layers, which may be changed. Pinned layers are
 * left out. */
suspect_list group_suspects(struct graph *graph);
void suspects_release(suspect_list *suspects);

/* Puts the worst first. The graph is the one that was grouped, or a part of it, and `half` the type to round
 * to. */
bool rank_suspects(const struct graph *graph, const struct tensor *inputs, enum dtype half,
                   suspect_list *suspects, struct diag *diag);

/* For FP8, which costs every layer about the same error: puts first the layers that gain least from it, and
 * last those that it leaves alone, with a local error of 0. */
void rank_suspects_by_gain(const struct graph *graph, const struct range *ranges, suspect_list *suspects);

void pin_suspect(const struct suspect *suspect, enum precision precision, const char *reason,
                 struct graph *graph, struct calibration *calibration);

#endif
