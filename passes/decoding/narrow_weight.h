/* A matmul's quantised weights [depth, columns], in whatever views a model spells them. */
#ifndef PASSES_DECODING_NARROW_WEIGHT_H
#define PASSES_DECODING_NARROW_WEIGHT_H

#include "ir/build.h"

struct narrow_weight {
    struct node *values, *scales; /* constants */
    struct node *zeros;           /* one for each scale, of the values' type; NULL if all are `zero` */
    int zero;
    int64_t all_columns, depth;
    int64_t columns, group; /* that one scale serves */
    bool is_depth_major;    /* in the constants' row-major order, the columns are innermost */
};

/* False, with `weight` cleared, for any other operand, and for groups that do not divide the depth. */
bool find_narrow_weight(const struct node *operand, struct narrow_weight *weight);
/* The operand in the form that kernels read, with the depth innermost in every constant. It must be folded.
 */
struct node *build_narrow_weight(struct graph *graph, const struct narrow_weight *weight, enum dtype dtype);
/* The columns of several weights that have the same types, group and `zero`, side by side. Their constants
 * need not be in the graph yet. */
struct node *join_narrow_weights(struct graph *graph, const struct narrow_weight *parts, int count,
                                 enum dtype dtype);

#endif
