/* How large an attention's bias can be. PyTorch adds it to the scores in FP32, which rounds them where a huge
 * bias covers their whole row. */
#ifndef PASSES_BIAS_SIZE_H
#define PASSES_BIAS_SIZE_H

#include "ir/graph.h"

/* From the first of these on, that rounding changes the weights by over 0.2%. Between the other two it also
 * magnifies the error of 16-bit queries and keys, which can round a score the other way. */
static const double rounding_bias = 0x1p16, magnifying_bias = 0x1p18, erasing_bias = 0x1p29;
/* From here on, that error is beyond BF16's bound. */
static const double bf16_magnifying_bias = 0x1p21;
/* A bias of this size is there to hide a key. */
static const double masking_bias = 0x1p9;

struct bias_size {
    double largest;   /* of the finite values that its constants give, taking whatever else it reads for 1 */
    bool unbounded;   /* it reads numbers that may be anything */
    bool reads_input; /* it is known to change from run to run */
    bool is_given;    /* a float input holds it, so the caller chooses the number that hides a key */
};

struct bias_size bias_size(const struct node *bias);
/* The same, but of a constant only the largest value of each row counts. */
struct bias_size size_of_row_maxima(const struct node *bias);
/* Of an attention's own bias. A causal mask leaves a row only a part of it, so then any value counts. */
struct bias_size attention_bias_size(const struct node *attention);

#endif
