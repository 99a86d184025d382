#include "compiler/select/operands.h"

#include "runtime/plan/step_kind.h"

#include <math.h>
#include <string.h>

struct contraction_operands contraction_operands(const struct plan_step *step)
{
    struct contraction_views views = contraction_views(step);
    struct contraction_operands operands = {views.math, .count = views.count, .result = views.n_inputs,
                                            .k = step_kind_info(step->kind)->depth(step)};
    memcpy(operands.views, views.items, sizeof operands.views);
    memcpy(operands.dtypes, views.dtypes, sizeof operands.dtypes);
    return operands;
}

enum dtype contraction_operand_dtype(const struct contraction_operands *operands, int index)
{
    return (enum dtype)operands->dtypes[index];
}

uint64_t contraction_operand_bytes(const struct contraction_operands *operands, int index)
{
    const struct contraction_tensor *view = &operands->views[index];
    int64_t span = 1;
    for (int i = 0; i < 4; i++)
        span += (view->dims[i] - 1) * view->strides[i];
    return (uint64_t)span * dtype_size(contraction_operand_dtype(operands, index));
}

bool contraction_index_at(const struct contraction_tensor *view, int64_t offset, int64_t index[4])
{
    bool done[4];
    for (int i = 0; i < 4; i++) {
        index[i] = 0;
        done[i] = view->dims[i] == 1 || !view->strides[i];
    }
    for (;;) {
        int outermost = -1;
        for (int i = 0; i < 4; i++)
            if (!done[i] && (outermost < 0 || view->strides[i] > view->strides[outermost]))
                outermost = i;
        if (outermost < 0)
            return offset == 0;
        done[outermost] = true;
        index[outermost] = offset / view->strides[outermost];
        offset %= view->strides[outermost];
        if (index[outermost] >= view->dims[outermost])
            return false;
    }
}

struct inputs {
    struct contraction_views views;
    contraction_reader *read;
    const void *context;
};

/* Axes of extent 1 repeat. */
static double at(const struct inputs *inputs, int operand, int64_t a, int64_t b, int64_t c, int64_t d)
{
    const struct contraction_tensor *view = &inputs->views.items[operand];
    int64_t index[4] = {a, b, c, d}, offset = 0;
    for (int i = 0; i < 4; i++)
        offset += view->dims[i] > 1 ? index[i] * view->strides[i] : 0;
    return inputs->read(inputs->context, operand, offset);
}

static double finish(const struct inputs *inputs, const struct contraction_epilogue *epilogue,
                     const int64_t index[4], double sum)
{
    int rescale = contraction_find(&inputs->views, VIEW_RESCALE);
    sum *= rescale < 0 ? 1 : at(inputs, rescale, 0, 0, 0, 0);
    for (int operand = 0; operand < inputs->views.n_inputs; operand++)
        if (inputs->views.roles[operand] == VIEW_BIAS || inputs->views.roles[operand] == VIEW_RESIDUAL)
            sum += at(inputs, operand, index[0], index[1], index[2], index[3]);
    if (epilogue->activation == CONTRACTION_GELU_TANH)
        return 0.5 * sum * (1 + tanh(sqrt(M_2_PI) * (sum + 0.044715 * sum * sum * sum)));
    return epilogue->activation == CONTRACTION_RELU && sum < 0 ? 0 : sum;
}

/* Where a tap of the window at an output position falls in the input; -1 in the padding. */
static int64_t input_position(const struct conv_description *conv, int axis, int64_t output, int64_t tap)
{
    int64_t position = output * conv->stride[axis] + tap * conv->dilation[axis] - conv->before[axis];
    return position >= 0 && position < conv->x.dims[2 + axis] ? position : -1;
}

/* The output position whose tap falls on an input position; -1 for none. */
static int64_t output_position(const struct conv_description *conv, int axis, int64_t input, int64_t tap)
{
    int64_t start = input + conv->before[axis] - tap * conv->dilation[axis],
            position = start / conv->stride[axis];
    return start >= 0 && start % conv->stride[axis] == 0 && position < conv->y.dims[2 + axis] ? position : -1;
}

/* Its rounding is left out, being within the tolerance of any check. */
static double after_prologue(const struct inputs *inputs, const struct conv_description *conv,
                             int64_t channel, double x)
{
    if (!conv->has_prologue)
        return x;
    struct fused_operands fused = fused_operands(&conv->epilogue, true);
    x = x * at(inputs, fused.scale, 0, channel, 0, 0) + at(inputs, fused.shift, 0, channel, 0, 0);
    return x < 0 ? 0 : x;
}

static double forward_element(const struct inputs *inputs, const struct conv_description *conv,
                              const int64_t y[4])
{
    const int64_t *w = conv->w.dims;
    int64_t first = y[1] / (w[0] / conv->groups) * w[1];
    double sum = 0;
    for (int64_t r = 0; r < w[2]; r++)
        for (int64_t s = 0; s < w[3]; s++) {
            int64_t row = input_position(conv, 0, y[2], r), column = input_position(conv, 1, y[3], s);
            for (int64_t c = 0; row >= 0 && column >= 0 && c < w[1]; c++)
                sum += after_prologue(inputs, conv, first + c, at(inputs, 0, y[0], first + c, row, column)) *
                       at(inputs, 1, y[1], c, r, s);
        }
    return finish(inputs, &conv->epilogue, y, sum);
}

static double data_element(const struct inputs *inputs, const struct conv_description *conv,
                           const int64_t x[4])
{
    const int64_t *w = conv->w.dims;
    int64_t count = w[0] / conv->groups, first = x[1] / w[1] * count;
    double sum = 0;
    for (int64_t r = 0; r < w[2]; r++)
        for (int64_t s = 0; s < w[3]; s++) {
            int64_t row = output_position(conv, 0, x[2], r), column = output_position(conv, 1, x[3], s);
            for (int64_t k = first; row >= 0 && column >= 0 && k < first + count; k++)
                sum += at(inputs, 0, x[0], k, row, column) * at(inputs, 1, k, x[1] % w[1], r, s);
        }
    return sum;
}

static double filter_element(const struct inputs *inputs, const struct conv_description *conv,
                             const int64_t w[4])
{
    const int64_t *y = conv->y.dims;
    int64_t channel = w[0] / (y[1] / conv->groups) * conv->w.dims[1] + w[1];
    double sum = 0;
    for (int64_t p = 0; p < y[2]; p++)
        for (int64_t q = 0; q < y[3]; q++) {
            int64_t row = input_position(conv, 0, p, w[2]), column = input_position(conv, 1, q, w[3]);
            for (int64_t n = 0; row >= 0 && column >= 0 && n < y[0]; n++)
                sum += at(inputs, 0, n, channel, row, column) * at(inputs, 1, n, w[0], p, q);
        }
    return sum;
}

static double matmul_element(const struct inputs *inputs, const struct matmul_description *matmul,
                             const int64_t d[4])
{
    double sum = 0;
    for (int64_t k = 0; k < matmul->k; k++)
        sum += at(inputs, 0, 0, d[1], d[2], k) * at(inputs, 1, 0, d[1], k, d[3]);
    return finish(inputs, &matmul->epilogue, d, sum);
}

static int64_t key_head(const struct attention_description *attention, int64_t head)
{
    return head / (attention->q.dims[1] / attention->k.dims[1]);
}

/* `query` holds its batch, head and position. */
static double score_of(const struct inputs *inputs, const struct attention_description *attention,
                       const int64_t query[3], int64_t key)
{
    double score = 0;
    for (int64_t d = 0; d < attention->k.dims[3]; d++)
        score += at(inputs, 0, query[0], query[1], query[2], d) *
                 at(inputs, 1, query[0], key_head(attention, query[1]), key, d);
    int bias = contraction_find(&inputs->views, VIEW_BIAS);
    int64_t entry = bias < 0 ? 0 : query[0] % attention->bias.dims[0];
    score = score * attention->scale + (bias < 0 ? 0 : at(inputs, bias, entry, query[1], query[2], key));
    double offset = attention->has_offset ? at(inputs, bias + 1, entry, query[1], query[2], 0) : 0;
    return offset == 0 ? score : (float)(score + offset) - offset;
}

static double keep_of(const struct inputs *inputs, const struct attention_description *attention,
                      const int64_t query[3], int64_t key)
{
    return attention->has_keep
               ? at(inputs, contraction_find(&inputs->views, VIEW_KEEP), query[0], query[1], query[2], key)
               : 1;
}

static double attention_element(const struct inputs *inputs, const struct attention_description *attention,
                                const int64_t o[4])
{
    double largest = -INFINITY, total = 0, sum = 0;
    for (int64_t key = 0; key < attention->k.dims[2] && !(attention->causal && key > o[2]); key++) {
        double score = score_of(inputs, attention, o, key);
        if (score == -INFINITY)
            continue;
        double shift = fmax(largest, score), earlier = exp(largest - shift), weight = exp(score - shift);
        total = total * earlier + weight;
        sum = sum * earlier + weight * keep_of(inputs, attention, o, key) *
                                  at(inputs, 2, o[0], key_head(attention, o[1]), key, o[3]);
        largest = shift;
    }
    return total == 0 ? 0 : sum / total;
}

static double query_gradient_element(const struct inputs *inputs,
                                     const struct attention_description *attention, const int64_t dq[4])
{
    enum { K = 1, V, O, D_O, LSE };
    double sum = 0;
    for (int64_t key = 0; key < attention->k.dims[2] && !(attention->causal && key > dq[2]); key++) {
        double keep = keep_of(inputs, attention, dq, key), slope = 0;
        for (int64_t e = 0; e < attention->v.dims[3]; e++)
            slope += at(inputs, D_O, dq[0], dq[1], dq[2], e) *
                     (keep * at(inputs, V, dq[0], key_head(attention, dq[1]), key, e) -
                      at(inputs, O, dq[0], dq[1], dq[2], e));
        double weight = exp(score_of(inputs, attention, dq, key) - at(inputs, LSE, dq[0], dq[1], dq[2], 0));
        sum +=
            attention->scale * weight * slope * at(inputs, K, dq[0], key_head(attention, dq[1]), key, dq[3]);
    }
    return sum;
}

double contraction_element(const struct plan_step *step, const int64_t index[4], contraction_reader *read,
                           const void *context)
{
    struct inputs inputs = {contraction_views(step), read, context};
    if (step->kind == STEP_MATMUL)
        return matmul_element(&inputs, &step->matmul, index);
    if (step->kind == STEP_ATTENTION)
        return attention_element(&inputs, &step->attention, index);
    if (step->kind == STEP_ATTENTION_BACKWARD)
        return query_gradient_element(&inputs, &step->attention, index);
    if (step->conv.direction == CONV_FORWARD)
        return forward_element(&inputs, &step->conv, index);
    return step->conv.direction == CONV_DATA ? data_element(&inputs, &step->conv, index)
                                             : filter_element(&inputs, &step->conv, index);
}
