/* What a compile is asked for, and what it gives. */
#ifndef COMPILER_LOWER_COMPILATION_H
#define COMPILER_LOWER_COMPILATION_H

#include "compiler/select/select.h"
#include "passes/context.h"
#include "passes/precision/guard.h"
#include "passes/precision/ranges.h"
#include "passes/state_table.h"

/* For a graph that has recipes. A plan that follows its weights notices by itself when they change, and its
 * FP32 fallback is right for those that it was not made for. */
enum refit { REFIT_NEVER, REFIT_ON_REQUEST, REFIT_FOLLOWING };

struct compile_options {
    struct target target;
    enum precision precision;
    enum tune_level tune;
    const char *tuning_path; /* see select_options */
    bool eager;
    bool deterministic; /* equal inputs and state give equal bits */
    enum refit refit;
    struct weight_format weights;
    const char *model_name;
    uint64_t seed;            /* of the samples that are not given */
    uint64_t disabled_passes; /* bit i is pass_info(i) */
    uint64_t dumped_passes;   /* the graph is printed to dump_stream after each of these */
    FILE *dump_stream;
    struct map *agreed;               /* see pass_agree */
    const struct state_table *states; /* of the plan's earlier graphs; may be NULL */

    /* What calibration found in the simplified graph; either may be NULL. */
    const struct range *ranges;             /* by node id */
    const struct input_range *input_ranges; /* by input; without them the plan has no guard */
};

/* Where a value of the source graph can be read, right after a step has run. */
struct observable {
    int source_id;
    uint32_t step;
    struct plan_operand operand;
    struct tensor
        layout; /* the stored type and strides; data is NULL, and would be the operand's first byte */
};

/* Wall-clock time. Work that went on beside another phase counts only for as long as it was waited for. */
struct compile_seconds {
    double passes, selection, kernels, weights, total;
};

struct compilation {
    struct plan plan;
    struct arena arena, code; /* own everything that the plan points to; the second, the modules' code */
    struct observable *observables; /* in step order */
    size_t n_observables;
    struct stored_state *stored_states; /* for the table of later graphs */
    size_t n_stored_states;
    struct compile_seconds seconds;
    uint32_t n_kernels;                             /* distinct loop kernels */
    uint32_t contraction_steps_in[PRECISION_COUNT]; /* counted by how they multiply */
    const struct calibration *calibration;          /* set by the driver */
};

/* Destroys a graph that the plan was made from: at once, unless the source of its constants still reads it.
 */
void compilation_take_graph(struct compilation *compilation, struct graph *graph);

#endif
