#include "compiler/analysis/calibration/quantized.h"

#include "compiler/analysis/calibration/trials.h"

#include <math.h>

bool allows_narrow_weights(const struct graph *graph, const struct compile_options *options,
                           struct diag *diag)
{
    if (graph->mode != GRAPH_INFERENCE)
        return diag_error(diag,
                          "--quantize is for inference; train with wide weights, and quantise the result");
    if (options->refit != REFIT_NEVER)
        return diag_error(
            diag, "--quantize rounds the weights at compile time, so it is not for a plan whose weights "
                  "can be replaced, as with --refit or torch.compile; use mpc.compile without that");
    if (options->precision == PRECISION_FP8)
        return diag_error(diag, "--precision fp8 has 8-bit weights already; leave out --quantize");
    return true;
}

bool measure_narrow_weights(const struct graph *graph, const struct compile_options *options,
                            const struct tensor *sample, double budget, double limit,
                            struct calibration *result, struct diag *diag)
{
    struct samples samples;
    struct diag quiet = {0}; /* a sample that the model refuses only ends the measurement */
    struct trials trials = {graph, *options, &samples, &quiet,
                            .excerpt = choose_excerpt(graph, budget, limit)};
    trials.options.target.present = false;
    trials.options.dumped_passes = 0;
    trials.options.ranges = result->ranges;
    bool made = samples_make(&samples, graph, sample, options->seed, 1, &trials.arena, diag);
    result->quantized = (struct quantized_error){options->weights, NAN, made && samples.given};
    if (made && trials.excerpt.work <= limit && trials_refer_to_cpu(&trials, 1, 0, NULL, NULL))
        result->quantized.error = trials_run(&trials);
    diag_clear(&quiet);
    trials_release(&trials);
    return made;
}
