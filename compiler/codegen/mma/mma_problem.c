#include "compiler/codegen/mma/mma.h"

#include "compiler/codegen/pairs.h"
#include "compiler/codegen/strides.h"
#include "runtime/include/mpc.h"
#include "runtime/plan/step_kind.h"

/* The kernel has a bit for each row and each column of a window. */
enum { MAX_WINDOW = 16 };

int mma_lane_k(const struct mma_problem *problem)
{
    return problem->math.dtype == MPC_F32 ? 4 : 8;
}

static bool is_aligned(const struct mma_problem *problem, int64_t elements, int count)
{
    return elements % count == 0 && problem->math.alignment % MIN(16 * count / mma_lane_k(problem), 16) == 0;
}

bool mma_is_k_major(const struct mma_problem *problem, const struct mma_operand *operand)
{
    return operand->k_stride == 1 &&
           is_aligned(problem, problem->channels | operand->row_stride | operand->batch_stride,
                      mma_lane_k(problem));
}

bool mma_has_row_vectors(const struct mma_problem *problem, const struct mma_operand *operand, int64_t rows,
                         int count)
{
    return operand->row_stride == 1 && !(count & (count - 1)) &&
           is_aligned(problem, rows | operand->k_stride | operand->batch_stride, count);
}

static bool conv_problem(const struct conv_description *conv, struct mma_problem *problem)
{
    const int64_t *x = conv->x.strides, *w = conv->w.strides, *y = conv->y.strides, *window = conv->w.dims;
    const int64_t pixels[3] = {conv->y.dims[3], conv->y.dims[2], conv->y.dims[0]};
    int64_t x_pixel =
        joined_stride(pixels, (int64_t[]){x[3] * conv->stride[1], x[2] * conv->stride[0], x[0]});
    *problem = (struct mma_problem){.math = conv->math,
                                    .epilogue = conv->epilogue,
                                    .batch = 1,
                                    .rows = pixels[0] * pixels[1] * pixels[2],
                                    .columns = window[0],
                                    .k = window[1] * window[2] * window[3],
                                    .x = {0, x_pixel, x[1]},
                                    .w = {0, stride_of(window[0], w[0]), filter_stride(&conv->w)},
                                    .y = {0, pixel_stride(&conv->y)},
                                    .channels = window[1],
                                    .padded = meets_padding(conv, 0) || meets_padding(conv, 1),
                                    .has_prologue = conv->has_prologue,
                                    .constant_weights = conv->constant_weights};
    if (conv->direction != CONV_FORWARD || conv->groups != 1 || problem->w.k_stride < 0 ||
        problem->y.row_stride < 0 || (problem->columns > 1 && y[1] != 1))
        return false;
    if (problem->k == problem->channels && !problem->padded && x_pixel >= 0)
        return !conv->has_prologue || mma_is_k_major(problem, &problem->x);
    problem->windows = *conv;
    problem->x.row_stride = stride_of(conv->x.dims[3], x[3]);
    return window[2] <= MAX_WINDOW && window[3] <= MAX_WINDOW && mma_is_k_major(problem, &problem->x) &&
           (stride_of(conv->x.dims[0], x[0]) | stride_of(conv->x.dims[2], x[2])) % mma_lane_k(problem) == 0;
}

static struct mma_problem matmul_problem(const struct matmul_description *matmul)
{
    const int64_t *a = matmul->a_strides, *b = matmul->b_strides, *d = matmul->d_strides;
    return (struct mma_problem){.math = matmul->math,
                                .epilogue = matmul->epilogue,
                                .batch = matmul->batch,
                                .rows = matmul->m,
                                .columns = matmul->n,
                                .k = matmul->k,
                                .x = {stride_of(matmul->batch, a[0]), stride_of(matmul->m, a[1]), a[2]},
                                .w = {stride_of(matmul->batch, b[0]), stride_of(matmul->n, b[2]), b[1]},
                                .y = {stride_of(matmul->batch, d[0]), stride_of(matmul->m, d[1])},
                                .channels = matmul->k,
                                .constant_weights = matmul->constant_weights,
                                .f32_result = matmul->f32_result};
}

bool mma_problem_of(const struct plan_step *step, struct mma_problem *problem)
{
    struct plan_step paired;
    if ((step->kind != STEP_MATMUL && step->kind != STEP_CONV) || !has_small_offsets(step) ||
        !step_in_pairs(step, &paired))
        return false;
    if (step->kind == STEP_MATMUL)
        *problem = matmul_problem(&paired.matmul);
    else if (!conv_problem(&paired.conv, problem))
        return false;
    problem->live = step_live(step);
    if (step_has_8_bits(step)) {
        problem->factors = step_factors(step);
        problem->f32_result = mpc_dtype_size((mpc_dtype)step_math(step)->dtype) == 4;
        return mma_is_k_major(problem, &problem->x) && mma_is_k_major(problem, &problem->w);
    }
    if (problem->math.dtype != MPC_F32)
        return true;
    problem->f32_result = true;
    return problem->math.allow_tf32 && !problem->has_prologue;
}
