#include "runtime/library/cudnn/forms.h"

#include <math.h>

enum { ACCESS_BYTES = 16, MAX_GRID_AXIS = 65535 };

static const int row_major[4] = {3, 2, 1, 0};

/* Whether every row is contiguous and starts on a whole access. */
static bool has_aligned_rows(const struct contraction_tensor *tensor, int64_t element_bytes)
{
    for (int i = 0; i < 3; i++)
        if (tensor->dims[i] < 1 ||
            (tensor->dims[i] > 1 &&
             (tensor->strides[i] < 1 || tensor->strides[i] * element_bytes % ACCESS_BYTES)))
            return false;
    return tensor->dims[3] > 1 && tensor->strides[3] == 1;
}

static bool takes_bias(const struct attention_description *attention)
{
    const struct contraction_tensor *bias = &attention->bias;
    for (int i = 0; i < 3; i++)
        if (bias->dims[i] > 1 && bias->strides[i] < 1)
            return false;
    return !attention->has_offset && !attention->has_bias_gradient &&
           (bias->dims[0] == 1 || bias->dims[0] == attention->q.dims[0]) &&
           bias->dims[3] == attention->k.dims[2] && bias->strides[3] == 1;
}

static bool has_same_strides(const struct contraction_tensor *a, const struct contraction_tensor *b)
{
    for (int i = 0; i < 4; i++)
        if (a->dims[i] > 1 && a->strides[i] != b->strides[i])
            return false;
    return true;
}

static struct contraction_tensor packed_scores(const struct attention_description *attention, int64_t keys)
{
    const int64_t *dims = attention->q.dims;
    return (struct contraction_tensor){{dims[0], dims[1], dims[2], keys},
                                       {dims[1] * dims[2] * keys, dims[2] * keys, keys, 1}};
}

static bool takes_backward(const struct attention_description *attention)
{
    int64_t element = contraction_element_bytes(&attention->math);
    /* cuDNN accepts a bias that all queries share, and then gives wrong gradients. */
    if (attention->has_bias && attention->bias.dims[2] != attention->q.dims[2])
        return false;
    return element == 2 && attention->q.dims[2] > 1 && has_same_strides(&attention->d_o, &attention->o) &&
           has_aligned_rows(&attention->dq, element) && has_aligned_rows(&attention->dk, element) &&
           has_aligned_rows(&attention->dv, element);
}

bool dnn_takes_attention(const struct plan_step *step, uint32_t architecture)
{
    const struct attention_description *attention = &step->attention;
    const struct contraction_math *math = &attention->math;
    const struct contraction_tensor *tensors[] = {&attention->q, &attention->k, &attention->v, &attention->o};
    bool backward = step->kind == STEP_ATTENTION_BACKWARD;
    int64_t element = contraction_element_bytes(math);
    int64_t widest_head = architecture == 90 && element == 2 ? 256 : 128;
    if (architecture < 80 || !element || contraction_is_strict(math) || math->alignment < ACCESS_BYTES ||
        attention->length.word)
        return false;
    /* Its TF32 kernel is only for inference: with a dropout mask it gives NaN. */
    if (element != 2 && (attention->has_keep || attention->has_stats))
        return false;
    for (int i = 0; i < 4; i++)
        if (!has_aligned_rows(tensors[i], element) || tensors[i]->dims[3] % 8 ||
            tensors[i]->dims[3] > widest_head)
            return false;
    struct contraction_tensor scores = packed_scores(attention, attention->k.dims[2]);
    /* The kernels take a row's maximum before they scale it. */
    float scale = (float)attention->scale;
    return scale > 0 && isfinite(scale) && attention->k.dims[2] > 1 &&
           attention->q.dims[0] <= MAX_GRID_AXIS && attention->q.dims[1] <= MAX_GRID_AXIS &&
           (!attention->has_bias || takes_bias(attention)) &&
           (!attention->has_keep || has_same_strides(&attention->keep, &scores)) &&
           (!backward || takes_backward(attention));
}

int dnn_attention_forms(const struct plan_step *step)
{
    const struct attention_description *attention = &step->attention;
    if (step->kind == STEP_ATTENTION_BACKWARD)
        return attention->math.deterministic ? 1 : 2;
    /* cuDNN 9.19 accepts the single operation in TF32, and then accesses memory out of bounds. */
    bool is_plain = !attention->has_bias && !attention->causal && !attention->has_keep;
    return is_plain && contraction_element_bytes(&attention->math) == 2 ? 2 : 1;
}

static dnn_descriptor operand(struct dnn_graph *graph, const struct attention_description *attention,
                              int index, const struct contraction_tensor *tensor)
{
    struct contraction_tensor shape = dnn_canonical(tensor, row_major);
    return dnn_operand(graph, index, &attention->math, &shape);
}

static dnn_descriptor apply(struct dnn_graph *graph, cudnnPointwiseMode_t mode, dnn_descriptor x,
                            dnn_descriptor b, const struct contraction_tensor *shape)
{
    return dnn_pointwise(graph, (struct dnn_pointwise){mode, x, b},
                         dnn_virtual(graph, CUDNN_DATA_FLOAT, shape));
}

static dnn_descriptor hide_later_keys(struct dnn_graph *graph, dnn_descriptor scores,
                                      const struct contraction_tensor *shape)
{
    dnn_descriptor query =
        dnn_pointwise(graph, (struct dnn_pointwise){CUDNN_POINTWISE_GEN_INDEX, scores, .axis = 2},
                      dnn_virtual(graph, CUDNN_DATA_INT32, shape));
    dnn_descriptor key =
        dnn_pointwise(graph, (struct dnn_pointwise){CUDNN_POINTWISE_GEN_INDEX, scores, .axis = 3},
                      dnn_virtual(graph, CUDNN_DATA_INT32, shape));
    dnn_descriptor visible =
        dnn_pointwise(graph, (struct dnn_pointwise){CUDNN_POINTWISE_CMP_GE, query, key, .compares = true},
                      dnn_virtual(graph, CUDNN_DATA_BOOLEAN, shape));
    dnn_descriptor hidden = dnn_scalar(graph, -INFINITY);
    return dnn_pointwise(graph,
                         (struct dnn_pointwise){CUDNN_POINTWISE_BINARY_SELECT, scores, hidden, visible},
                         dnn_virtual(graph, CUDNN_DATA_FLOAT, shape));
}

static struct contraction_tensor transposed(struct contraction_tensor tensor)
{
    struct contraction_tensor t = dnn_canonical(&tensor, row_major);
    return (struct contraction_tensor){{t.dims[0], t.dims[1], t.dims[3], t.dims[2]},
                                       {t.strides[0], t.strides[1], t.strides[3], t.strides[2]}};
}

static dnn_descriptor transposed_operand(struct dnn_graph *graph,
                                         const struct attention_description *attention, int index,
                                         const struct contraction_tensor *tensor)
{
    struct contraction_tensor shape = transposed(*tensor);
    return dnn_operand(graph, index, &attention->math, &shape);
}

static dnn_descriptor statistics(struct dnn_graph *graph, const struct attention_description *attention,
                                 int index)
{
    struct contraction_tensor rows = contraction_statistics(attention);
    return dnn_operand(graph, index,
                       &(struct contraction_math){MPC_F32, .alignment = attention->math.alignment}, &rows);
}

/* The operands before the forward step's results. */
static int count_inputs(const struct attention_description *attention)
{
    return 3 + (attention->has_bias != 0) + (attention->has_keep != 0);
}

/* q kᵀ scale + bias, with the keys that a query must not see at minus infinity. */
static dnn_descriptor score(struct dnn_graph *graph, const struct attention_description *attention,
                            dnn_descriptor q, dnn_descriptor keys, int bias_index)
{
    struct contraction_tensor shape = packed_scores(attention, attention->k.dims[2]);
    dnn_descriptor scores = dnn_matmul(graph, q, keys, dnn_virtual(graph, CUDNN_DATA_FLOAT, &shape));
    scores = apply(graph, CUDNN_POINTWISE_MUL, scores, dnn_scalar(graph, (float)attention->scale), &shape);
    if (attention->has_bias)
        scores = apply(graph, CUDNN_POINTWISE_ADD, scores,
                       operand(graph, attention, bias_index, &attention->bias), &shape);
    return attention->causal ? hide_later_keys(graph, scores, &shape) : scores;
}

static dnn_descriptor softmax(struct dnn_graph *graph, const struct attention_description *attention,
                              dnn_descriptor scores, const struct contraction_tensor *shape)
{
    struct contraction_tensor rows = packed_scores(attention, 1);
    dnn_descriptor largest =
        dnn_reduce(graph, CUDNN_REDUCE_TENSOR_MAX, scores, dnn_virtual(graph, CUDNN_DATA_FLOAT, &rows));
    dnn_descriptor shifted = apply(graph, CUDNN_POINTWISE_SUB, scores, largest, shape);
    dnn_descriptor powers = apply(graph, CUDNN_POINTWISE_EXP, shifted, NULL, shape);
    dnn_descriptor sum =
        dnn_reduce(graph, CUDNN_REDUCE_TENSOR_ADD, powers, dnn_virtual(graph, CUDNN_DATA_FLOAT, &rows));
    /* The log of the sum is part of the pattern that cuDNN looks for, even where nothing reads it. */
    dnn_descriptor logarithm = apply(graph, CUDNN_POINTWISE_LOG, sum, NULL, &rows);
    dnn_pointwise(graph, (struct dnn_pointwise){CUDNN_POINTWISE_ADD, largest, logarithm},
                  attention->has_stats ? statistics(graph, attention, count_inputs(attention) + 1)
                                       : dnn_virtual(graph, CUDNN_DATA_FLOAT, &rows));
    cudnnDataType_t type = attention->has_keep ? CUDNN_DATA_FLOAT : dnn_data_type(&attention->math);
    return dnn_pointwise(graph, (struct dnn_pointwise){CUDNN_POINTWISE_DIV, powers, sum},
                         dnn_virtual(graph, type, shape));
}

static void add_spelled_out(struct dnn_graph *graph, const struct attention_description *attention)
{
    struct contraction_tensor shape = packed_scores(attention, attention->k.dims[2]);
    dnn_descriptor q = operand(graph, attention, 0, &attention->q);
    dnn_descriptor keys = transposed_operand(graph, attention, 1, &attention->k);
    dnn_descriptor weights = softmax(graph, attention, score(graph, attention, q, keys, 3), &shape);
    if (attention->has_keep) {
        /* The pattern has a scale beside the mask. Here the mask holds it. */
        weights = apply(graph, CUDNN_POINTWISE_MUL, weights, dnn_scalar(graph, 1), &shape);
        dnn_descriptor keep = operand(graph, attention, count_inputs(attention) - 1, &attention->keep);
        weights = dnn_pointwise(graph, (struct dnn_pointwise){CUDNN_POINTWISE_MUL, weights, keep},
                                dnn_virtual(graph, dnn_data_type(&attention->math), &shape));
    }
    dnn_descriptor v = operand(graph, attention, 2, &attention->v);
    dnn_matmul(graph, weights, v, operand(graph, attention, count_inputs(attention), &attention->o));
}

static void add_one_operation(struct dnn_graph *graph, const struct attention_description *attention)
{
    dnn_descriptor operation = dnn_create(graph, CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR);
    dnn_link(graph, operation, CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC,
             operand(graph, attention, 0, &attention->q));
    dnn_link(graph, operation, CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC,
             operand(graph, attention, 1, &attention->k));
    dnn_link(graph, operation, CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC,
             operand(graph, attention, 2, &attention->v));
    dnn_link(graph, operation, CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC,
             operand(graph, attention, 3, &attention->o));
    dnn_link(graph, operation, CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC,
             dnn_scalar(graph, (float)attention->scale));
    if (attention->has_stats)
        dnn_link(graph, operation, CUDNN_ATTR_OPERATION_SDPA_FWD_STATSDESC, statistics(graph, attention, 4));
    dnn_add_operation(graph, operation);
}

/* Each query's do · o. The product with 1 stands where the pattern has a dropout scale. */
static dnn_descriptor shared_slope(struct dnn_graph *graph, const struct attention_description *attention,
                                   dnn_descriptor d_o)
{
    struct contraction_tensor wide = packed_scores(attention, attention->o.dims[3]),
                              rows = packed_scores(attention, 1);
    dnn_descriptor products =
        apply(graph, CUDNN_POINTWISE_MUL, d_o, operand(graph, attention, 3, &attention->o), &wide);
    dnn_descriptor sum =
        dnn_reduce(graph, CUDNN_REDUCE_TENSOR_ADD, products, dnn_virtual(graph, CUDNN_DATA_FLOAT, &rows));
    dnn_descriptor one = dnn_scalar(graph, 1);
    return dnn_pointwise(graph, (struct dnn_pointwise){CUDNN_POINTWISE_MUL, sum, one},
                         dnn_scratch(graph, &rows));
}

/* xᵀ y, for an x with the scores' shape, summed over each group of heads. */
static void mix_queries(struct dnn_graph *graph, const struct attention_description *attention,
                        dnn_descriptor x, dnn_descriptor y, int index,
                        const struct contraction_tensor *result)
{
    struct contraction_tensor by_key = transposed(packed_scores(attention, attention->k.dims[2]));
    cudnnDataType_t type = dnn_data_type(&attention->math);
    x = dnn_reshape(graph, x, dnn_virtual(graph, type, &by_key));
    const int64_t heads = attention->q.dims[1], *dims = result->dims;
    if (dims[1] == heads) {
        dnn_matmul(graph, x, y, operand(graph, attention, index, result));
        return;
    }
    struct contraction_tensor by_head = {{dims[0], heads, dims[2], dims[3]},
                                         {heads * dims[2] * dims[3], dims[2] * dims[3], dims[3], 1}};
    dnn_reduce(graph, CUDNN_REDUCE_TENSOR_ADD, dnn_matmul(graph, x, y, dnn_virtual(graph, type, &by_head)),
               operand(graph, attention, index, result));
}

static void add_query_gradient(struct dnn_graph *graph, const struct attention_description *attention,
                               dnn_descriptor slopes, dnn_descriptor keys, dnn_descriptor dq, int form)
{
    struct contraction_tensor shape = dnn_canonical(&attention->k, row_major);
    dnn_descriptor k = dnn_reshape(graph, keys, dnn_virtual(graph, CUDNN_DATA_FLOAT, &shape));
    if (form == BACKWARD_ORDERED) {
        dnn_matmul(graph, slopes, k, dq);
        return;
    }
    struct contraction_tensor wide = packed_scores(attention, attention->q.dims[3]);
    dnn_descriptor sums = dnn_matmul(graph, slopes, k, dnn_scratch(graph, &wide));
    dnn_pointwise(graph, (struct dnn_pointwise){CUDNN_POINTWISE_IDENTITY, sums}, dq);
}

/* With p = exp(scores − lse) and ds = scale p (keep (do vᵀ) − do · o): dv = (p keep)ᵀ do, dk = dsᵀ q, dq = ds
 * k. */
static void add_backward(struct dnn_graph *graph, const struct attention_description *attention, int form)
{
    enum { D_O = 4, STATISTICS, BIAS };
    int results = count_inputs(attention) + 3;
    struct contraction_tensor shape = packed_scores(attention, attention->k.dims[2]);
    dnn_descriptor q = operand(graph, attention, 0, &attention->q);
    dnn_descriptor keys = transposed_operand(graph, attention, 1, &attention->k);
    dnn_descriptor values = transposed_operand(graph, attention, 2, &attention->v);
    dnn_descriptor d_o = operand(graph, attention, D_O, &attention->d_o);
    dnn_descriptor keep =
        attention->has_keep ? operand(graph, attention, results - 1, &attention->keep) : NULL;
    dnn_descriptor one = attention->has_keep ? dnn_scalar(graph, 1) : NULL;
    dnn_descriptor shared = shared_slope(graph, attention, d_o);

    dnn_descriptor p = score(graph, attention, q, keys, BIAS);
    p = apply(graph, CUDNN_POINTWISE_SUB, p, statistics(graph, attention, STATISTICS), &shape);
    dnn_descriptor kept = p = apply(graph, CUDNN_POINTWISE_EXP, p, NULL, &shape);
    if (attention->has_keep)
        kept = apply(graph, CUDNN_POINTWISE_MUL, apply(graph, CUDNN_POINTWISE_MUL, p, keep, &shape), one,
                     &shape);
    mix_queries(graph, attention, kept, d_o, results + 2, &attention->dv);

    dnn_descriptor slopes = dnn_matmul(graph, d_o, values, dnn_virtual(graph, CUDNN_DATA_FLOAT, &shape));
    if (attention->has_keep)
        slopes = apply(graph, CUDNN_POINTWISE_MUL, slopes, keep, &shape);
    slopes = apply(graph, CUDNN_POINTWISE_MUL, apply(graph, CUDNN_POINTWISE_SUB, slopes, shared, &shape), p,
                   &shape);
    if (attention->has_keep)
        slopes = apply(graph, CUDNN_POINTWISE_MUL, slopes, one, &shape);
    slopes = apply(graph, CUDNN_POINTWISE_MUL, slopes, dnn_scalar(graph, (float)attention->scale), &shape);
    mix_queries(graph, attention, slopes, q, results + 1, &attention->dk);
    add_query_gradient(graph, attention, slopes, keys, operand(graph, attention, results, &attention->dq),
                       form);
}

void dnn_add_attention(struct dnn_graph *graph, const struct plan_step *step, int form)
{
    if (step->kind == STEP_ATTENTION_BACKWARD)
        add_backward(graph, &step->attention, form);
    else if (form == ATTENTION_ONE_OPERATION)
        add_one_operation(graph, &step->attention);
    else
        add_spelled_out(graph, &step->attention);
}
