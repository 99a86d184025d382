/* What the precision pass asks about 8 bits. */
#ifndef PASSES_PRECISION_FP8_H
#define PASSES_PRECISION_FP8_H

#include "passes/context.h"

/* Whether the model rounds to 8 bits or fewer as it runs. One rounding of ours before that would move a value
 * to the next code. */
bool graph_quantizes(const struct graph *graph);

/* For `--precision fp8`: by id, why a node that multiplies stays in FP16, or NULL where it need not. The
 * caller frees the array. */
const char **find_fp8_obstacles(const struct graph *graph, const struct range *ranges);

/* The axis of a conv's or matmul's factor that holds the input channels. */
int summed_axis(const struct node *contraction, int side);

/* The fp8 pass's copy of an input: e4m3(source * factor - centres). */
struct fp8_copy {
    const struct node *source; /* NULL for any other node, and for a copy with padding */
    struct node *centres;      /* a constant; may be NULL */
    double factor;
};

struct fp8_copy read_fp8_copy(const struct node *node);

/* Pads a factor of a conv or matmul with zeros along K, to whole words of 16 bytes. */
struct node *pad_8_bit_factor(struct graph *graph, const struct node *contraction, int side,
                              struct node *factor);

#endif
