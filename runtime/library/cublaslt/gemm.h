/* A contraction seen as a batched GEMM, in the form that BLAS takes. */
#ifndef RUNTIME_LIBRARY_CUBLASLT_GEMM_H
#define RUNTIME_LIBRARY_CUBLASLT_GEMM_H

#include "runtime/library/common.h"

/* Row-major, or the transpose of a row-major matrix. Strides count elements. */
struct gemm_matrix {
    int64_t rows, columns, leading, batch_stride;
    bool transposed;
};

/* d = activation(a b + bias + residual) */
struct gemm {
    struct contraction_math math;
    struct contraction_epilogue epilogue;
    struct contraction_factors factors;
    int64_t batch;
    struct gemm_matrix a, b, d;
    bool f32_result;
    bool swapped; /* the step's first operand is b, and its second a */
};

/* False unless the step is a matmul, or a 1x1 convolution over evenly spaced pixels, that cuBLASLt runs. */
bool gemm_of_step(const struct plan_step *step, struct gemm *gemm);

#endif
