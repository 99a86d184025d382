#include "compiler/codegen/wgmma/wgmma_problem.h"

#include "compiler/codegen/pairs.h"
#include "runtime/library/cublaslt/gemm.h"

/* TMA takes addresses and strides in units of 16 bytes. */
enum { UNIT = 8 };
/* The most pixels that it advances by. */
enum { MOST_TMA_STEP = 8 };

/* The stride of an axis of extent 1 means nothing, but must still be one that TMA takes. */
static int64_t stride_or(int64_t extent, int64_t stride, int64_t otherwise)
{
    return extent == 1 ? otherwise : stride;
}

static struct wgmma_image image_of(const struct contraction_tensor *tensor)
{
    const int64_t *dims = tensor->dims, *strides = tensor->strides;
    int64_t across = stride_or(dims[3], strides[3], dims[1]);
    int64_t down = stride_or(dims[2], strides[2], across * dims[3]);
    return (struct wgmma_image){
        dims[1], {dims[2], dims[3]}, {down, across}, stride_or(dims[0], strides[0], down * dims[2])};
}

static struct wgmma_image image_of_matrix(const struct gemm_matrix *matrix)
{
    int64_t pixels = matrix->transposed ? matrix->columns : matrix->rows, all = pixels * matrix->leading;
    return (struct wgmma_image){
        matrix->transposed ? matrix->rows : matrix->columns, {1, pixels}, {all, matrix->leading}, all};
}

static bool is_even(const struct wgmma_image *image)
{
    return image->strides[0] == image->size[1] * image->strides[1] &&
           image->image_stride == image->size[0] * image->strides[0];
}

static bool is_stride(int64_t stride)
{
    return stride > 0 && stride % UNIT == 0 && stride <= INT32_MAX;
}

static bool is_addressable(const struct wgmma_image *image)
{
    return is_stride(image->channels) && is_stride(image->strides[0]) && is_stride(image->strides[1]) &&
           is_stride(image->image_stride) && image->size[0] > 0 && image->size[1] > 0;
}

static bool take_batch(const struct gemm *gemm, struct wgmma_problem *problem)
{
    problem->plain = false;
    problem->weights_per_image = true;
    problem->images = gemm->batch;
    problem->in.image_stride = gemm->a.batch_stride;
    problem->out.image_stride = gemm->d.batch_stride;
    problem->tap_stride = gemm->b.batch_stride;
    return !problem->filter_gradient;
}

static bool take_product(const struct plan_step *step, struct wgmma_problem *problem)
{
    struct plan_step bare = *step;
    if (step->kind == STEP_CONV) {
        bare.conv.epilogue = (struct contraction_epilogue){0};
        bare.conv.has_prologue = false;
    } else
        bare.matmul.epilogue = (struct contraction_epilogue){0};
    struct gemm gemm;
    if (!gemm_of_step(&bare, &gemm) || (gemm.batch != 1 && step->kind == STEP_CONV) ||
        (gemm.swapped && !gemm.a.transposed))
        return false;
    bool backward = gemm.a.transposed;
    if (backward && (gemm.b.transposed || (step->kind == STEP_CONV && !gemm.swapped)))
        return false;
    problem->plain = true;
    problem->filter_gradient = backward;
    problem->gradient_first = backward && !gemm.swapped;
    problem->images = problem->groups = 1;
    problem->in = image_of_matrix(backward ? &gemm.b : &gemm.a);
    problem->out = image_of_matrix(backward ? &gemm.a : &gemm.d);
    problem->weights_transposed = !backward && !gemm.b.transposed;
    problem->tap_stride = problem->outer_stride = backward ? gemm.d.leading : gemm.b.leading;
    for (int i = 0; i < 2; i++)
        problem->filter[i] = problem->stride[i] = problem->dilation[i] = problem->phases[i] =
            problem->stored_filter[i] = 1;
    return gemm.batch == 1 || take_batch(&gemm, problem);
}

static bool take_filter(const struct contraction_tensor *w, struct wgmma_problem *problem)
{
    struct wgmma_image filter = image_of(w);
    problem->tap_stride = stride_or(w->dims[3], filter.strides[1], filter.strides[0]);
    problem->outer_stride = filter.image_stride;
    problem->weights_transposed = problem->flipped;
    return w->strides[1] == 1 && filter.strides[0] == w->dims[3] * problem->tap_stride;
}

/* With phases, `before` counts the result's pixels, and may be negative. */
static bool take_axis(const struct conv_description *conv, int i, struct wgmma_problem *problem)
{
    bool backward = conv->direction == CONV_DATA;
    problem->phases[i] = backward ? conv->stride[i] : 1;
    problem->stored_filter[i] = conv->w.dims[2 + i];
    problem->filter[i] = divide_up(conv->w.dims[2 + i], problem->phases[i]);
    problem->stride[i] = backward ? 1 : conv->stride[i];
    problem->dilation[i] = conv->dilation[i];
    int64_t reach = wgmma_reach(problem, i);
    problem->before[i] = backward ? reach * problem->phases[i] - conv->before[i] : conv->before[i];
    if (problem->phases[i] > 1)
        return conv->dilation[i] == 1 && problem->phases[i] <= MOST_TMA_STEP;
    problem->after[i] = backward ? reach - conv->after[i] : conv->after[i];
    /* The prologue would turn padding into its shift. */
    return problem->before[i] >= 0 && problem->after[i] >= 0 &&
           !(conv->has_prologue && (problem->before[i] || problem->after[i] || reach));
}

static bool take_conv(const struct conv_description *conv, struct wgmma_problem *problem)
{
    bool backward = conv->direction == CONV_DATA;
    if ((conv->groups > 1 && (conv->has_prologue || conv->w.dims[1] == 1)) || conv->x.strides[1] != 1 ||
        conv->y.strides[1] != 1)
        return false;
    problem->flipped = backward;
    problem->filter_gradient = conv->direction == CONV_FILTER;
    problem->images = conv->x.dims[0];
    problem->groups = conv->groups;
    problem->in = image_of(backward ? &conv->y : &conv->x);
    problem->out = image_of(backward ? &conv->x : &conv->y);
    return take_axis(conv, 0, problem) && take_axis(conv, 1, problem) && take_filter(&conv->w, problem);
}

/* TMA loads each group's weights on their own. A grouped filter gradient is stored by plain writes. */
static bool are_weights_addressable(const struct wgmma_problem *problem)
{
    if (problem->groups > 1 && problem->filter_gradient)
        return true;
    return is_stride(problem->tap_stride) && is_stride(problem->outer_stride) &&
           is_stride(problem->in.channels / problem->groups) &&
           is_stride(problem->out.channels / problem->groups);
}

static bool take_step(const struct plan_step *step, struct wgmma_problem *problem)
{
    bool conv = step->kind == STEP_CONV;
    if (!conv && step->kind != STEP_MATMUL)
        return false;
    const struct contraction_math *math = conv ? &step->conv.math : &step->matmul.math;
    *problem = (struct wgmma_problem){.epilogue = conv ? step->conv.epilogue : step->matmul.epilogue,
                                      .bf16 = math->dtype == MPC_BF16,
                                      .constant_weights =
                                          conv ? step->conv.constant_weights : step->matmul.constant_weights,
                                      .f32_result = !conv && step->matmul.f32_result,
                                      .has_prologue = conv && step->conv.has_prologue};
    if (contraction_element_bytes(math) != 2 || math->alignment < 16 ||
        !(take_product(step, problem) || (conv && take_conv(&step->conv, problem))))
        return false;
    const struct contraction_epilogue *epilogue = &problem->epilogue;
    if (problem->filter_gradient ? epilogue->has_bias || epilogue->has_residual || epilogue->activation
                                 : problem->f32_result)
        return false;
    return problem->images > 0 && is_addressable(&problem->in) && is_addressable(&problem->out) &&
           are_weights_addressable(problem);
}

bool wgmma_problem_of(const struct plan_step *step, struct wgmma_problem *problem)
{
    struct plan_step paired;
    if (!step_in_pairs(step, &paired) || !take_step(&paired, problem))
        return false;
    problem->factors = step_factors(step);
    problem->live = step_live(step);
    return !step_has_8_bits(step) || (contraction_element_bytes(step_math(step)) == 2 &&
                                      !problem->weights_transposed && !problem->filter_gradient);
}

int64_t wgmma_window(const struct wgmma_problem *problem, int64_t tile_channels)
{
    int64_t inputs = problem->in.channels / problem->groups,
            outputs = problem->out.channels / problem->groups;
    int64_t widest = inputs;
    for (int64_t first = 0; problem->groups > 1 && first < problem->out.channels; first += tile_channels) {
        int64_t end = divide_up(MIN(first + tile_channels, problem->out.channels), outputs) * inputs;
        widest = MAX(widest, end - first / outputs * inputs / UNIT * UNIT);
    }
    return widest;
}

/* The limits are those of an im2col tensor map. */
bool wgmma_has_runs(const struct wgmma_problem *problem)
{
    for (int i = 0; i < 2; i++)
        if (problem->stride[i] > MOST_TMA_STEP || problem->before[i] > 127 || problem->after[i] > 127 ||
            wgmma_reach(problem, i) > 127)
            return false;
    return is_even(&problem->out) && !problem->weights_per_image && wgmma_phases(problem) == 1;
}
