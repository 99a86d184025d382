#include "compiler/analysis/calibration/gelu.h"

#include <string.h>

/* A second trial is made from this share of the tolerance on, and must leave at most this much of the error.
 * The tanh form's part varies more between inputs than rounding's does, so it needs more room. */
static const double notable_share = 0.4, most_remaining = 0.75;

static bool change_risks(const struct graph *graph, struct range *ranges, enum risk from, enum risk to)
{
    bool any = false;
    FOR_NODES (node, graph)
        if (node->op == OP_GELU && ranges[node->id].risk == from) {
            ranges[node->id].risk = to;
            any = true;
        }
    return any;
}

void try_exact_gelus(struct trials *trials, struct calibration *calibration)
{
    double error = trials->error;
    if (!(error > notable_share * calibration->tolerance) ||
        !change_risks(trials->graph, calibration->ranges, RISK_NONE, RISK_TANH_FORM))
        return;
    double *errors = arena_copy(&trials->arena, trials->errors, trials->n_batches * sizeof *errors);
    struct compilation *compilation = trials->compilation;
    trials->compilation = NULL;
    if (trials_run(trials) < most_remaining * error) {
        compilation_destroy(compilation);
        return;
    }
    change_risks(trials->graph, calibration->ranges, RISK_TANH_FORM, RISK_NONE);
    compilation_destroy(trials->compilation);
    trials->compilation = compilation;
    trials->error = error;
    memcpy(trials->errors, errors, trials->n_batches * sizeof *errors);
}
