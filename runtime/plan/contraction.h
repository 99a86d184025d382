/* Portable descriptions of contractions: the steps that a library or a tensor-core kernel runs.
 * Every field is eight bytes wide and unused ones are zero, so a description can be hashed, compared and
 * stored as bytes, and can grow at its end. Strides count elements. Accumulators are FP32. */
#ifndef RUNTIME_PLAN_CONTRACTION_H
#define RUNTIME_PLAN_CONTRACTION_H

#include "runtime/plan/bucket.h"
#include "runtime/plan/epilogue.h"

struct contraction_math {
    int64_t dtype;         /* the mpc_dtype of the operands and of the result: f32, f16 or bf16 */
    int64_t allow_tf32;    /* for f32; without it no input may be rounded */
    int64_t alignment;     /* bytes that every operand's address is a multiple of, at most 256 */
    int64_t deterministic; /* equal operands must give equal bits; without it kernels may add atomically */
};

/* Factors of 8 bits, in a forward convolution or a matmul. math.dtype is then that of the other operands. */
struct contraction_factors {
    /* Both 0 for none. Else both e4m3, or i8 or u8 and then i8, which give an i32 result with no epilogue. */
    int64_t dtypes[2];
    /* The last input is one f32, the product of the factors' scales. It multiplies the accumulators. */
    int64_t has_rescale;
};

struct contraction_tensor {
    int64_t dims[4], strides[4];
};

enum conv_direction {
    CONV_FORWARD, /* (x, w, fused_operands...) -> y */
    CONV_DATA,    /* (y, w) -> x */
    CONV_FILTER   /* (x, y) -> w */
};

/* Cross-correlation of x [N, C, H, W] with w [K, C / groups, R, S], giving y [N, K, P, Q]. */
struct conv_description {
    struct contraction_math math;
    int64_t direction;
    struct contraction_tensor x, w, y;
    int64_t stride[2], dilation[2], before[2], after[2], groups;
    struct contraction_epilogue epilogue; /* forward only; a residual or activation comes with a bias */
    /* No earlier step writes w, the bias, scale or shift, so a kernel may fetch them before its producer
     * ends. */
    int64_t constant_weights;
    /* Forward only, and only by mpc's own kernels: x stands for relu(x * scale[c] + shift[c]), rounded to its
     * type. The two vectors are f32. Padding stays zero. */
    int64_t has_prologue;
    struct contraction_factors factors;
    struct live_count live; /* forward only: just the first count / capacity of the images matter */
};

/* (a [batch, m, k], b [batch, k, n], fused_operands...) -> d [batch, m, n].
 * In a and b one of the last two strides is 1 and the other at least that axis's extent; in d the last is 1.
 * The batch stride of a or b may be 0. */
struct matmul_description {
    struct contraction_math math;
    int64_t batch, m, n, k;
    int64_t a_strides[3], b_strides[3], d_strides[3];
    struct contraction_epilogue epilogue;
    int64_t constant_weights; /* no earlier step writes b or the bias */
    int64_t f32_result;       /* d, the bias and the residual are f32, though a and b have 16 bits */
    struct contraction_factors factors;
    struct live_count live; /* with a batch of 1: just the first count / capacity of the rows matter */
};

/* Forward: (q [B, H, S, D], k [B, G, T, D], v [B, G, T, E], bias?, offset?, keep?) -> o [B, H, S, E], lse?
 * Backward: (q, k, v, o, d_o, lse, bias?, offset?, keep?) -> dq, dk, dv, which may interleave in one buffer,
 * and d_bias? [B, H, S, T].
 * o = (softmax(q kᵀ scale + bias) * keep) v, and every last stride is 1. H / G adjacent query heads share a
 * head of k and v. The bias has dimensions of 1 where it broadcasts to [B, H, S, T], which is the shape of
 * keep. Its first may also be a divisor of B, after which it repeats, and its last may be T rounded up to 8.
 * lse is the log of the softmax's denominator, as a row-major f32 [B, H, S, 1] whatever math.dtype is.
 *
 * The offset is an f32 for each row of the bias, which has been subtracted from that row. It is added to each
 * score and subtracted again, in FP32, which rounds the score as the whole bias would have. */
struct attention_description {
    struct contraction_math math;
    struct contraction_tensor q, k, v, o, bias;
    int64_t has_bias, causal;
    double scale;
    int64_t has_keep, has_stats; /* has_stats: the forward step writes lse */
    struct contraction_tensor keep;
    struct contraction_tensor d_o, dq, dk, dv; /* backward only; the libraries want d_o strided like o */
    /* Only by mpc's own kernels. */
    int64_t has_offset, has_bias_gradient;
    struct contraction_tensor offset, d_bias;
    /* Forward only. Without a length, just the first count / capacity of the batch matters.
     * With one, which only mpc's own kernels take, S = T is its capacity and `live` counts tokens. Each entry
     * of q, k, v and o then has `length` rows, and starts where the one before it ends. */
    struct live_count live, length;
};

#endif
