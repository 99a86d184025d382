/* What the evaluator's files share. */
#ifndef IR_REFERENCE_EVALUATION_H
#define IR_REFERENCE_EVALUATION_H

#include "ir/reference/evaluate.h"

#include <float.h>
#include <math.h>

/* One node's work. The result is allocated, packed, f64 or i64, and not empty; operands may be empty. */
struct evaluation {
    const struct node *node;
    const struct tensor *operands;
    const struct tensor *result;
    struct diag *diag;
};

bool evaluate_elementwise(const struct evaluation *evaluation);
bool evaluate_indexing(const struct evaluation *evaluation);
/* Reductions, cumsum, softmax and normalize. */
bool evaluate_rows(const struct evaluation *evaluation);
bool evaluate_window(const struct evaluation *evaluation);
/* window_argmax and window_spread. */
bool evaluate_taps(const struct evaluation *evaluation);
/* scatter_reduce, segment_reduce and search. */
bool evaluate_put(const struct evaluation *evaluation);
bool evaluate_scatter(const struct evaluation *evaluation);
bool evaluate_suppress(const struct evaluation *evaluation);
bool evaluate_recurrent(const struct evaluation *evaluation);
bool evaluate_argsort(const struct evaluation *evaluation);
bool evaluate_conv(const struct evaluation *evaluation);
bool evaluate_matmul(const struct evaluation *evaluation);
/* Also attention_backward, and the further results of both. */
bool evaluate_attention(const struct evaluation *evaluation);

/* Fails unless every index of a gather or scatter_add is inside its table, even when the result is empty. */
bool evaluation_check_indices(const struct evaluation *evaluation);
/* Applies the node's epilogue, if it has one, to the accumulators in the result. */
void evaluation_finish(const struct evaluation *evaluation, int channel_axis);

static inline enum dtype wide_dtype(enum dtype dtype)
{
    return dtype_is_float(dtype) ? DTYPE_F64 : DTYPE_I64;
}

/* A packed f64 or i64 form of a tensor. The caller frees `owned`, which is NULL when no copy was needed. */
struct widened {
    struct tensor tensor;
    void *owned;
};

bool evaluation_widen(const struct tensor *tensor, struct widened *wide, struct diag *diag);
/* Other strides over the same data that give another shape, if there are any. */
bool evaluation_reshape(const struct tensor *tensor, const struct type *shape, struct tensor *view);

/* How many items, of `cost` elements each, are worth a thread's while. */
static inline int64_t grain_for(int64_t cost)
{
    return divide_up(1 << 16, MAX(cost, 1));
}

/* NaN in either operand gives NaN. */
static inline double float_maximum(double a, double b)
{
    double larger = a > b ? a : b;
    return a != a ? a : larger;
}

static inline double float_minimum(double a, double b)
{
    double smaller = a < b ? a : b;
    return a != a ? a : smaller;
}

static inline int64_t wrapping_add(int64_t a, int64_t b)
{
    return (int64_t)((uint64_t)a + (uint64_t)b);
}

static inline int64_t wrapping_multiply(int64_t a, int64_t b)
{
    return (int64_t)((uint64_t)a * (uint64_t)b);
}

/* A huge mask over a whole row of scores leaves FP32 few of their digits or none, and models give the answer
 * that follows from that. So does the reference, for a row whose largest score is this one. */
static inline double score_as_stored(const struct node *node, double score, double largest)
{
    return node->type.dtype != DTYPE_F64 && fabs(largest) >= 1e3 && fabs(score) <= FLT_MAX ? (float)score
                                                                                           : score;
}

#endif
