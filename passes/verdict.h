/* Whether a run passes its tests, as a value of the graph that the updates of states can wait for.
 *
 * Each cause of failure has a number, and the tests give tensors of those numbers, with 0 for no failure.
 * Their maximum is the cause that is reported. Tests of one shape share a reduction, and so a launch. */
#ifndef PASSES_VERDICT_H
#define PASSES_VERDICT_H

#include "ir/graph.h"

struct tests {
    struct graph *graph;
    LIST(const char *) messages; /* of cause 1, 2, ... */
    LIST(struct node *) causes;  /* one i32 tensor for each shape */
    bool joins_reductions;       /* a check that all of a tensor holds is a test of that tensor */
};

int64_t cause_number(struct tests *tests, const char *message);
struct node *cause_unless(struct graph *graph, struct node *holds, int64_t number);
void add_test(struct tests *tests, struct node *holds, const char *message);
/* The checks and the gathers among the first nodes, but for those that `cannot_fail` by id. It may be NULL.
 */
void test_indices(struct tests *tests, size_t n_nodes, const bool *cannot_fail);
/* An i32[], or NULL if there are no tests. */
struct node *largest_cause(struct tests *tests);
/* A bool[] that is true where there is no cause, and else fails the run. It releases the tests. */
struct node *report_cause(struct tests *tests, struct node *cause);

#endif
