/* Proves which smaller batches each program of an outline can take, by padding them to its own size. */
#ifndef COMPILER_SHAPES_SMALLER_BATCHES_H
#define COMPILER_SHAPES_SMALLER_BATCHES_H

#include "compiler/shapes/outline.h"

/* A model that is read many times, without its weights. After the first time, threads may share it. */
struct outliner {
    const char *path;
    const struct model_options *model; /* its settings hold the lists */
    struct outline *outline;
    struct plan entry;    /* the part of the outline that is being made */
    struct shape *shapes; /* of its programs */
    struct decoded_file decoded;
    struct graph *first;   /* owns what was decoded */
    struct range_cut *cut; /* for the next load; may be NULL */
};

/* The model with these settings in place of the lists. The caller destroys the graph. */
struct graph *outliner_load(struct outliner *outliner, const struct setting *settings, struct diag *diag);

/* Destroys the graph, unless it is the first. Accepts NULL. */
void outliner_release_graph(struct outliner *outliner, struct graph *graph);

/* Sets the rows of each of the entry's programs that takes smaller batches, and the obstacle of the others'
 * shapes. */
void find_smaller_batches(struct outliner *outliner);

#endif
