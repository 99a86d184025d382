/* A generated epilogue: the work of the loop kernel that follows a GEMM or convolution, as functions that a
 * tensor-core kernel calls on the pieces of its result. loops/epilogue.h makes it.
 *
 * The result is a matrix, with a row for each pixel and a column for each channel. A thread takes a vector of
 * adjacent columns through several rows. Loading is apart from computing, so that a kernel can keep the loads
 * of several rows in flight. `vector` counts vectors along a row, and a negative `row` does nothing.
 *
 *     epilogue_load_column(&column, operands, vector)       what does not depend on the row
 *     epilogue_prefetch_row(operands, row, vector)          brings the rest into L2
 *     epilogue_load_row(&loaded, operands, row, vector)     loads it
 *     epilogue_finish_row(&column, &loaded, operands, row, vector, results, sums)
 *
 * `results` holds the contraction's results as they would be stored, so the epilogue computes just what the
 * loop kernel would. It adds to `sums`, which the kernel reduces over rows as device/column_sums.cuh says.
 *
 * The source also defines the three types, EPILOGUE_PARAMETERS and EPILOGUE_VALUES for the operands, and the
 * fields below in capitals, such as EPILOGUE_SUMS. */
#ifndef COMPILER_CODEGEN_EPILOGUE_H
#define COMPILER_CODEGEN_EPILOGUE_H

#include <stdbool.h>
#include <stdint.h>

enum { EPILOGUE_WIDEST = 8 };

/* An epilogue that computes no more than
 *
 *     codes = e4m3(scale * relu(result + residual_scale * residual) - centres)
 *
 * with or without the ReLU, the residual, which is of E4M3 too, and the centres, which are a constant float
 * for each column. The two tensors have the result's strides. A kernel may compute this in its own way, from
 * the accumulators. */
struct epilogue_narrowing {
    double scale, residual_scale; /* the first is 0 for any other epilogue */
    int codes, residual, centres,
        flags; /* among the epilogue's operands, or -1. The flags are the guard's. */
    bool has_relu;
};

struct generated_epilogue {
    const char *sources[EPILOGUE_WIDEST + 1]; /* by a vector's width: 2, 4 or 8; NULL where it has none */
    bool keeps_result;                        /* something else reads it, so the kernel stores it too */
    /* The adjacent vectors of the result that give one of the epilogue's: 2 for a gated MLP, else 1. */
    int fan_in;
    /* The height and width of the pixels that give one of the epilogue's rows: a pool's window, else 1 by 1.
     * `results` then holds a vector for each of them. */
    int window[2];

    /* Sums over rows. With moments, the first two are of the result and of its square, and the kernel
     * computes them itself. Each runs over `segment_rows` rows and `group_columns` columns. */
    int sums;
    bool has_moments;
    int64_t segment_rows, group_columns;

    struct epilogue_narrowing narrowing;

    /* For the estimates. The registers are for a vector of 8, and the others for one element. */
    int row_registers, column_registers;
    double instructions, loaded_bytes, stored_bytes;
};

/* The elements of the result behind one of the epilogue's. */
static inline int epilogue_reads(const struct generated_epilogue *epilogue)
{
    return epilogue->fan_in * epilogue->window[0] * epilogue->window[1];
}

#endif
