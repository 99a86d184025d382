#include "runtime/library/cublaslt/gemm.h"

/* cuBLASLt gives each matrix of a batch one place on a grid axis that ends here. */
enum { MAX_BATCH = 65535 };

/* The stride of an axis of extent 1 means nothing, and is not looked at. */
static bool describe_matrix(int64_t rows, int64_t columns, const int64_t strides[3],
                            struct gemm_matrix *matrix)
{
    *matrix = (struct gemm_matrix){.rows = rows, .columns = columns, .batch_stride = strides[0]};
    if ((columns == 1 || strides[2] == 1) && (rows == 1 || strides[1] >= columns))
        matrix->leading = rows == 1 ? columns : strides[1];
    else if ((rows == 1 || strides[1] == 1) && (columns == 1 || strides[2] >= rows)) {
        matrix->leading = columns == 1 ? rows : strides[2];
        matrix->transposed = true;
    }
    return rows > 0 && columns > 0 && strides[0] >= 0 && matrix->leading > 0 && matrix->leading <= INT32_MAX;
}

/* Matrices that lie end to end and share b are one tall matrix, which fills tiles better. */
static void fold_batch(struct matmul_description *matmul)
{
    if (matmul->batch > 1 && matmul->b_strides[0] != 0)
        return;
    if (matmul->batch > 1 && matmul->m == 1) {
        if (matmul->a_strides[2] != 1 || matmul->a_strides[0] < matmul->k)
            return;
        matmul->a_strides[1] = matmul->a_strides[0];
        matmul->d_strides[1] = matmul->d_strides[0];
    } else if (matmul->batch > 1 && (matmul->a_strides[0] != matmul->m * matmul->a_strides[1] ||
                                     matmul->d_strides[0] != matmul->m * matmul->d_strides[1] ||
                                     matmul->a_strides[2] != 1 || matmul->a_strides[1] < matmul->k))
        return;
    matmul->m *= matmul->batch;
    matmul->batch = 1;
    matmul->a_strides[0] = matmul->b_strides[0] = matmul->d_strides[0] = 0;
}

/* With 8 bits, cuBLASLt wants K innermost in both factors (its "TN"), and for FP8 every row and address in
 * whole words of 16 bytes. It has no u8, and beside an FP32 result the bias would have to be BF16. Batches,
 * and few rows of integers, are left to mpc's kernels, since not every release has algorithms for them. */
static bool takes_8_bits(const struct gemm *gemm)
{
    enum { WORD = 16 };
    const struct contraction_epilogue *epilogue = &gemm->epilogue;
    bool is_aligned =
        gemm->math.alignment >= WORD &&
        (gemm->a.columns | gemm->a.leading | gemm->b.leading | gemm->d.columns | gemm->d.leading) % WORD == 0;
    if (gemm->batch > 1 || gemm->a.transposed || !gemm->b.transposed || !is_aligned)
        return false;
    if (gemm->factors.dtypes[1] == MPC_I8)
        return gemm->factors.dtypes[0] == MPC_I8 && gemm->a.rows > WORD;
    return gemm->math.dtype != MPC_F32 || !(epilogue->has_bias || epilogue->activation);
}

static bool gemm_of_matmul(struct matmul_description matmul, struct gemm *gemm)
{
    const struct contraction_epilogue *epilogue = &matmul.epilogue;
    /* The kernels for vectors have no epilogues. */
    if ((epilogue->has_bias || epilogue->activation) && (matmul.n == 1 || matmul.k == 1))
        return false;
    if (!(contraction_element_bytes(&matmul.math) || matmul.factors.dtypes[1]) || matmul.batch < 1 ||
        epilogue->activation < 0 || epilogue->activation > CONTRACTION_GELU_TANH)
        return false;
    fold_batch(&matmul);
    *gemm = (struct gemm){.math = matmul.math,
                          .epilogue = *epilogue,
                          .factors = matmul.factors,
                          .batch = matmul.batch,
                          .f32_result = matmul.f32_result};
    return matmul.batch <= MAX_BATCH && describe_matrix(matmul.m, matmul.k, matmul.a_strides, &gemm->a) &&
           describe_matrix(matmul.k, matmul.n, matmul.b_strides, &gemm->b) &&
           describe_matrix(matmul.m, matmul.n, matmul.d_strides, &gemm->d) && !gemm->d.transposed &&
           (!matmul.factors.dtypes[1] || takes_8_bits(gemm));
}

/* The distance between the pixels of `image` that the output's pixels fall on. False unless it is constant.
 */
static bool pixel_stride(const struct conv_description *conv, const struct contraction_tensor *image,
                         const int64_t step[2], int64_t *stride)
{
    const int64_t extents[3] = {conv->y.dims[3], conv->y.dims[2], conv->y.dims[0]};
    const int64_t strides[3] = {image->strides[3] * step[1], image->strides[2] * step[0], image->strides[0]};
    int64_t pixels = 1;
    *stride = 0;
    for (int i = 0; i < 3; i++) {
        if (pixels == 1)
            *stride = strides[i];
        else if (extents[i] > 1 && strides[i] != pixels * *stride)
            return false;
        pixels *= extents[i];
    }
    return true;
}

static bool is_pointwise(const struct conv_description *conv)
{
    for (int i = 0; i < 2; i++) {
        bool skips = conv->x.dims[2 + i] != conv->y.dims[2 + i];
        if (conv->w.dims[2 + i] != 1 || conv->before[i] || conv->after[i] ||
            (skips && conv->direction == CONV_DATA))
            return false;
    }
    return conv->groups == 1 && !conv->has_prologue;
}

static bool gemm_of_conv(const struct conv_description *conv, struct gemm *gemm)
{
    int64_t x_pixel, y_pixel;
    if (!is_pointwise(conv) || !pixel_stride(conv, &conv->x, conv->stride, &x_pixel) ||
        !pixel_stride(conv, &conv->y, (const int64_t[]){1, 1}, &y_pixel))
        return false;
    int64_t pixels = conv->y.dims[0] * conv->y.dims[2] * conv->y.dims[3];
    int64_t inputs = conv->x.dims[1], outputs = conv->y.dims[1];
    int64_t x_channel = conv->x.strides[1], y_channel = conv->y.strides[1];
    int64_t w_output = conv->w.strides[0], w_input = conv->w.strides[1];
    struct matmul_description matmul;
    if (conv->direction == CONV_FORWARD)
        matmul = (struct matmul_description){.m = pixels,
                                             .n = outputs,
                                             .k = inputs,
                                             .a_strides = {0, x_pixel, x_channel},
                                             .b_strides = {0, w_input, w_output},
                                             .d_strides = {0, y_pixel, y_channel}};
    else if (conv->direction == CONV_DATA)
        matmul = (struct matmul_description){.m = pixels,
                                             .n = inputs,
                                             .k = outputs,
                                             .a_strides = {0, y_pixel, y_channel},
                                             .b_strides = {0, w_output, w_input},
                                             .d_strides = {0, x_pixel, x_channel}};
    else
        matmul = (struct matmul_description){.m = outputs,
                                             .n = inputs,
                                             .k = pixels,
                                             .a_strides = {0, y_channel, y_pixel},
                                             .b_strides = {0, x_pixel, x_channel},
                                             .d_strides = {0, w_output, w_input}};
    matmul.math = conv->math;
    matmul.batch = 1;
    matmul.epilogue = conv->epilogue;
    matmul.factors = conv->factors;
    if (!gemm_of_matmul(matmul, gemm))
        return false;
    gemm->swapped = conv->direction == CONV_FILTER;
    return true;
}

bool gemm_of_step(const struct plan_step *step, struct gemm *gemm)
{
    if (step->kind == STEP_MATMUL)
        return gemm_of_matmul(step->matmul, gemm);
    return step->kind == STEP_CONV && gemm_of_conv(&step->conv, gemm);
}
