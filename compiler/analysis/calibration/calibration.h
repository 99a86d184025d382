/* What checking a model on its samples has found, and decided. */
#ifndef COMPILER_ANALYSIS_CALIBRATION_CALIBRATION_H
#define COMPILER_ANALYSIS_CALIBRATION_CALIBRATION_H

#include "passes/context.h"
#include "passes/precision/guard.h"
#include "passes/precision/ranges.h"

struct widened_layer {
    int node;                  /* the id of its first node in the simplified graph */
    const struct layer *layer; /* with its pin and the reason */
    size_t n_followers;        /* the next entries: activations, sums and the like that are pinned with it */
    bool follows;
};

/* Of a plan with --quantize. The other errors are those that it would have without. */
struct quantized_error {
    struct weight_format format;
    double error; /* NaN if it could not be measured */
    bool given;
};

struct calibration {
    struct arena arena;
    /* The largest errors, with nothing widened and in the end; NaN where the plan was not checked. */
    double tolerance, first_error, error;
    size_t n_batches, n_trials;
    double share; /* of the rows of each batch that were checked */
    bool given;   /* on the user's sample, not a seeded one */
    bool on_gpu;
    LIST(struct widened_layer) widened; /* in source order */
    struct quantized_error quantized;

    struct range *ranges; /* by node id */
    double smallest_rms;  /* of an input or a contraction's result; 0 if none was seen */
    struct input_range *input_ranges;
};

/* Pins the layer of a node, by giving all of its nodes a copy. The layer joins the calibration's list. */
void calibration_pin(struct calibration *calibration, struct graph *graph, struct widened_layer entry,
                     enum precision precision, const char *reason);
/* Pins one node, unless its layer is pinned. For what the graph alone shows, so no outcome records it. */
void pin_contraction(struct node *contraction, enum precision precision, const char *reason,
                     struct arena *arena);
/* Takes a struct calibration, or NULL. */
void calibration_destroy(void *calibration);

#endif
