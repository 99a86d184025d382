/* Graph to plan. */
#ifndef COMPILER_COMPILE_H
#define COMPILER_COMPILE_H

#include "compiler/lower/compilation.h"

/* A clone of a source graph after the passes that come before `precision`, or NULL after an error. The caller
 * destroys it, and before the source. */
struct graph *compile_simplify(const struct graph *source, const struct compile_options *options,
                               struct diag *diag);
/* Runs the further passes on such a graph, up to and including `last`. */
bool compile_through(struct graph *simplified, const char *last, const struct compile_options *options,
                     struct diag *diag);
/* Runs all of them, and makes the plan. The graph is left unchanged. It must outlive a plan that has a source
 * for its constants. */
struct compilation *compile_simplified(const struct graph *simplified, const struct compile_options *options,
                                       struct diag *diag);
void compilation_destroy(struct compilation *compilation);

/* Runs only these passes on the graph, in the table's order. Bit i is pass_info(i); each must be one that
 * rewrites the graph. */
bool compile_run_passes(struct graph *graph, uint64_t passes, const struct compile_options *options,
                        struct diag *diag);

#endif
