/* Evaluating a model on the CPU within a budget of work: exactly, to learn its ranges and its right answers,
 * and with the roundings of a plan, to learn that plan's error without a GPU. */
#ifndef COMPILER_ANALYSIS_CALIBRATION_PROBE_H
#define COMPILER_ANALYSIS_CALIBRATION_PROBE_H

#include "compiler/compile.h"

/* The CPU's work, in operations of a GEMM that take as long. */
double node_work(const struct node *node);
double graph_work(const struct graph *graph);

/* The part of each output that is computed: a share of its first axis, and of its second. */
struct excerpt {
    double shares[2];
    double work; /* for one batch */
};

/* The most rows that fit the budget, but at least one. If even one takes more than `limit`, fewer of its
 * tokens. The result's work may still be over the limit. */
struct excerpt choose_excerpt(const struct graph *graph, double budget, double limit);
/* A clone that computes only that part. Each node's source_id is its id in `graph`. */
struct graph *cut_excerpt(const struct graph *graph, struct excerpt excerpt);

/* Evaluates a cut graph in float64. What it sees goes into `ranges`, by source_id, and lowers `smallest_rms`
 * to that of any contraction's result. The outputs are as evaluate_graph's. */
bool probe(const struct graph *cut, const struct tensor *inputs, const struct tensor *states,
           struct tensor *outputs, struct range *ranges, double *smallest_rms, struct diag *diag);

/* The excerpt of a simplified graph as the options would compile it, for `simulate`. The caller destroys it.
 */
struct graph *prepare_simulation(const struct graph *graph, struct excerpt excerpt,
                                 const struct compile_options *options, struct diag *diag);
/* Rounds every value to its type, also those that a plan would keep in registers, so it errs on the high
 * side. */
bool simulate(const struct graph *prepared, const struct tensor *inputs, const struct tensor *states,
              struct tensor *outputs, struct diag *diag);

/* A part of a run gives no next values, so nothing goes on from it. */
static inline bool excerpt_is_whole(struct excerpt excerpt)
{
    return excerpt.shares[0] >= 1 && excerpt.shares[1] >= 1;
}

#endif
