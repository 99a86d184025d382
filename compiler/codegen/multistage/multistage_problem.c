#include "compiler/codegen/multistage/multistage.h"

#include "compiler/codegen/pairs.h"
#include "compiler/codegen/strides.h"
#include "runtime/plan/step_kind.h"

static struct multistage_operand matrix(int64_t batch_stride, int64_t row_stride, int64_t k_stride,
                                        bool k_major)
{
    return (struct multistage_operand){batch_stride, row_stride, k_stride, k_major};
}

static void describe_matmul(const struct matmul_description *matmul, struct multistage_problem *problem)
{
    const int64_t *a = matmul->a_strides, *b = matmul->b_strides, *d = matmul->d_strides,
                  batch = matmul->batch;
    *problem = (struct multistage_problem){
        .math = matmul->math,
        .epilogue = matmul->epilogue,
        .f32_result = matmul->f32_result,
        .batch = batch,
        .rows = matmul->m,
        .columns = matmul->n,
        .k = matmul->k,
        .phases = {1, 1},
        .a = matrix(stride_of(batch, a[0]), stride_of(matmul->m, a[1]), stride_of(matmul->k, a[2]),
                    a[2] == 1 && matmul->k > 1),
        .b = matrix(stride_of(batch, b[0]), stride_of(matmul->n, b[2]), stride_of(matmul->k, b[1]),
                    b[1] == 1 && matmul->k > 1),
        .y = matrix(stride_of(batch, d[0]), stride_of(matmul->m, d[1]), 0, false)};
}

static int64_t count_pixels(const struct contraction_tensor *tensor)
{
    return tensor->dims[0] * tensor->dims[2] * tensor->dims[3];
}

static bool needs_windows(const struct conv_description *conv)
{
    return conv->w.dims[2] * conv->w.dims[3] > 1 || conv->before[0] || conv->before[1] ||
           conv->stride[0] * conv->stride[1] > 1 || count_pixels(&conv->x) != count_pixels(&conv->y) ||
           conv->x.dims[2] != conv->y.dims[2];
}

/* The phases of a strided data gradient have evenly spaced taps only without dilation. */
static bool split_phases(const struct conv_description *conv, struct multistage_problem *problem)
{
    problem->rows = conv->x.dims[0];
    problem->k = conv->w.dims[0] / conv->groups;
    for (int axis = 0; axis < 2; axis++) {
        int64_t stride = conv->stride[axis], taps = conv->w.dims[2 + axis];
        if (stride > 1 && taps > 1 && conv->dilation[axis] > 1)
            return false;
        problem->phases[axis] = stride;
        problem->rows *= divide_up(conv->x.dims[2 + axis], stride);
        problem->k *= divide_up(taps, stride);
    }
    return true;
}

static bool describe_conv(const struct conv_description *conv, struct multistage_problem *problem)
{
    int64_t inputs = conv->w.dims[1], outputs = conv->w.dims[0] / conv->groups, groups = conv->groups;
    int64_t filter = inputs * conv->w.dims[2] * conv->w.dims[3], w_row = conv->w.strides[0];
    int64_t x_pixel = pixel_stride(&conv->x), y_pixel = pixel_stride(&conv->y);
    int64_t x_group = stride_of(groups, inputs), y_group = stride_of(groups, outputs),
            w_group = y_group * w_row;
    *problem = (struct multistage_problem){.math = conv->math,
                                           .epilogue = conv->epilogue,
                                           .conv = *conv,
                                           .has_windows = needs_windows(conv),
                                           .batch = groups,
                                           .phases = {1, 1}};
    if (conv->has_prologue || x_pixel < 0 || y_pixel < 0 || conv->x.strides[1] != 1 ||
        conv->y.strides[1] != 1 || filter_stride(&conv->w) != 1 || conv->before[0] < 0 || conv->before[1] < 0)
        return false;
    if (conv->direction == CONV_DATA) {
        problem->columns = inputs;
        problem->a = matrix(y_group, y_pixel, 1, true);
        problem->b = matrix(w_group, 1, w_row, false);
        problem->y = matrix(x_group, x_pixel, 0, false);
        return split_phases(conv, problem);
    }
    bool forward = conv->direction == CONV_FORWARD;
    problem->rows = forward ? count_pixels(&conv->y) : outputs;
    problem->columns = forward ? outputs : filter;
    problem->k = forward ? filter : count_pixels(&conv->y);
    problem->a = forward ? matrix(x_group, x_pixel, 1, true) : matrix(y_group, 1, y_pixel, false);
    problem->b = forward ? matrix(w_group, w_row, 1, true) : matrix(x_group, 1, x_pixel, false);
    problem->y = forward ? matrix(y_group, y_pixel, 0, false) : matrix(w_group, w_row, 0, false);
    return true;
}

/* Whether every copy of 16 bytes is aligned, and lies wholly inside the operand or outside it. */
static bool has_whole_copies(const struct multistage_problem *problem,
                             const struct multistage_operand *operand, int64_t rows)
{
    int64_t along = operand->k_major ? problem->k : rows;
    int64_t across = operand->k_major ? operand->row_stride : operand->k_stride;
    return (operand->k_major || operand->row_stride == 1) &&
           (along | across | operand->batch_stride) % (problem->math.dtype == MPC_F32 ? 4 : 8) == 0;
}

static bool is_aligned(const struct multistage_problem *problem)
{
    const struct conv_description *conv = &problem->conv;
    int64_t channels = !conv->groups                  ? 0
                       : conv->direction == CONV_DATA ? conv->w.dims[0] / conv->groups
                                                      : conv->w.dims[1];
    return problem->math.alignment % 16 == 0 && has_whole_copies(problem, &problem->a, problem->rows) &&
           has_whole_copies(problem, &problem->b, problem->columns) &&
           problem->columns % problem->vector == 0 &&
           channels % (problem->math.dtype == MPC_F32 ? 4 : 8) == 0 &&
           (problem->y.row_stride | problem->y.batch_stride) % (problem->f32_result ? 4 : 8) == 0;
}

bool multistage_problem_of(const struct plan_step *step, struct multistage_problem *problem)
{
    struct plan_step paired;
    if ((step->kind != STEP_MATMUL && step->kind != STEP_CONV) || !has_small_offsets(step) ||
        !step_in_pairs(step, &paired))
        return false;
    if (step->kind == STEP_MATMUL)
        describe_matmul(&paired.matmul, problem);
    else if (!describe_conv(&paired.conv, problem))
        return false;
    problem->factors = step_factors(step);
    problem->live = step_live(step);
    problem->f32_result |= mpc_dtype_size((mpc_dtype)step_math(step)->dtype) == 4;
    problem->vector = problem->f32_result && problem->columns % 8 ? 4 : 8;
    return is_aligned(problem) && (!step_has_8_bits(step) || (problem->a.k_major && problem->b.k_major));
}
