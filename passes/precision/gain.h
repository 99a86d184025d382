/* Estimates of the time that narrow arithmetic saves, so that `auto` narrows only where it pays. */
#ifndef PASSES_PRECISION_GAIN_H
#define PASSES_PRECISION_GAIN_H

#include "passes/context.h"

/* The operands that a contraction multiplies come first. An attention's bias has rules of its own. */
static inline int factor_count(const struct node *contraction)
{
    return contraction->op == OP_ATTENTION            ? 3
           : contraction->op == OP_ATTENTION_BACKWARD ? 5
           : contraction->op == OP_RECURRENT          ? 2
                                                      : contraction->n_inputs;
}

/* Whether 16-bit contractions save more time, against TF32, than the casts of FP32 inputs and outputs take.
 */
bool half_pays(const struct graph *graph, const struct pass_context *context);

/* Whether TF32 saves more time, against strict FP32, than the guard that inference then needs. */
bool tf32_pays(const struct graph *graph, const struct pass_context *context);

/* A low estimate of the time of the whole graph on tensor cores. */
double graph_seconds(const struct graph *graph, const struct pass_context *context);

struct fp32_cost {
    double extra_seconds; /* over the same contraction on tensor cores, in `narrow` */
    bool in_loop_kernel;  /* it is so small that a loop kernel beats the library call */
};

/* What it costs to run in strict FP32 a contraction whose operand is in FP32 anyway. */
struct fp32_cost fp32_cost(const struct node *contraction, enum precision narrow,
                           const struct pass_context *context);

#endif
