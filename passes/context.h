/* What a pass is told: the options of the compile, the switches of all passes, and what the libraries take.
 */
#ifndef PASSES_CONTEXT_H
#define PASSES_CONTEXT_H

#include "base/map.h"
#include "passes/placement.h"
#include "passes/precision/ranges.h"
#include "passes/state_table.h"

/* What --quantize asks for. */
struct weight_format {
    bool narrows;
    enum dtype dtype;
    int64_t group; /* the most weights that share a scale; 0 for a whole channel */
};

struct pass_context {
    enum precision precision;
    struct weight_format weights;
    bool eager, no_libraries;
    uint32_t architecture;
    /* For the precision pass: what calibration found, by node id. With NULL it examines the weights alone. */
    const struct range *ranges;
    uint64_t disabled, dumped; /* bit i is pass_info(i) */
    FILE *dump_stream;
    struct diag *diag;
    /* Whether a library can run a contraction whose operands, and then its result, are placed like this. */
    bool (*accepts)(const void *library, const struct node *node, const struct placement *placements);
    const void *library;
    struct map *agreed;               /* for pass_agree; NULL for a plan of one graph */
    const struct state_table *states; /* of the plan's earlier graphs; may be NULL */
};

/* False for a pass that the user or eager mode has switched off. The name must be in the pass table. */
bool pass_enabled(const struct pass_context *context, const char *name);
bool pass_dumped(const struct pass_context *context, const char *name);
/* For a choice that depends on sizes or on the GPU and changes how a weight is stored. All the shapes and
 * targets of a plan get the answer of the first that asks about this topic and these two numbers, so that
 * they can share the weight. */
bool pass_agree(const struct pass_context *context, const char *topic, int64_t a, int64_t b, bool choice);

#endif
