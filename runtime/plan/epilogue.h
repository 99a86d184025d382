/* What a convolution or matmul may have fused into it. Graphs and plans both describe it so. */
#ifndef RUNTIME_PLAN_EPILOGUE_H
#define RUNTIME_PLAN_EPILOGUE_H

#include <stdbool.h>
#include <stdint.h>

/* Plans store these numbers. */
enum contraction_activation { CONTRACTION_NO_ACTIVATION, CONTRACTION_RELU, CONTRACTION_GELU_TANH };

/* activation(accumulator + bias + residual). The bias runs along the output channels. The residual has the
 * result's shape; in a plan it has its strides too, and never overlaps it. */
struct contraction_epilogue {
    int64_t has_bias, has_residual, activation;
};

enum { MOST_FUSED_INPUTS = 6 };

/* Where each input stands after the two factors; 0 for one that is absent. The scale and the shift are a
 * convolution's prologue, and `rescale` is the scalar of 8-bit factors. A step's result follows its inputs.
 */
struct fused_operands {
    int bias, residual, scale, shift, rescale;
    int n_inputs;
};

static inline struct fused_operands fused_operands(const struct contraction_epilogue *epilogue,
                                                   bool has_prologue)
{
    struct fused_operands at = {.n_inputs = 2};
    at.bias = epilogue->has_bias ? at.n_inputs++ : 0;
    at.residual = epilogue->has_residual ? at.n_inputs++ : 0;
    at.scale = has_prologue ? at.n_inputs++ : 0;
    at.shift = has_prologue ? at.n_inputs++ : 0;
    return at;
}

static inline struct fused_operands with_rescale(struct fused_operands at, bool has_rescale)
{
    at.rescale = has_rescale ? at.n_inputs++ : 0;
    return at;
}

#endif
