#include "passes/legalize/attention.h"

#include "passes/bias_size.h"
#include "passes/pass.h"
#include "passes/repeat.h"
#include "passes/rewrite.h"

#include <math.h>
#include <string.h>

static const double least_offset = 0x1p10; /* a kernel skips the rows whose offset is 0 */
static const double beyond_fp16 = 0x1p17;

enum { HEAD_MULTIPLE = 8, MOST_WINDOW_KEYS = 256, WIDEST_WINDOW_HEAD = 64 };
enum { QUERY, KEY, VALUE, OUTPUT, OUTPUT_GRADIENT, LOG_SUM };

static struct node *as_type(struct graph *graph, struct node *x, enum dtype dtype)
{
    return x && x->type.dtype != dtype ? build_copy(graph, x, dtype) : x;
}

/* The node's bias with four axes and a value for each key, and -inf where a causal mask hides one. NULL if it
 * has neither. */
static struct node *whole_bias(struct graph *graph, const struct node *node, bool may_be_periodic)
{
    int64_t queries = node->inputs[QUERY]->type.dims[2], keys = node->inputs[KEY]->type.dims[2],
            dims[4] = {1, 1, 1, keys};
    struct node *bias =
        may_be_periodic ? node->inputs[attention_bias_index(node)] : build_bias_for_every_entry(graph, node);
    for (int axis = 0; bias && axis < bias->type.rank - 1; axis++)
        dims[axis + 4 - bias->type.rank] = bias->type.dims[axis];
    bias = bias ? build_broadcast(graph, bias, 4, dims) : NULL;
    if (!node->attributes.attention.causal)
        return bias;
    struct type square = {DTYPE_I32, 4, {1, 1, queries, keys}};
    struct node *visible =
        build_binary(graph, OP_LESS_EQUAL, build_iota(graph, &square, 3), build_iota(graph, &square, 2));
    return widen(build_where(graph, visible, bias ? bias : build_scalar(graph, DTYPE_F32, 0),
                             build_scalar(graph, DTYPE_F32, -INFINITY)));
}

static struct node *row_maximum(struct graph *graph, struct node *x)
{
    return widen(build_reduce(graph, OP_REDUCE_MAX, x, 1 << 3));
}

struct node *build_mask_maxima(struct graph *graph, const struct node *attention)
{
    return as_type(graph, row_maximum(graph, whole_bias(graph, attention, true)), DTYPE_F32);
}

static struct node *is_at_least(struct graph *graph, struct node *x, double size)
{
    return build_binary(graph, OP_LESS_EQUAL, build_scalar(graph, DTYPE_F32, size),
                        build_unary(graph, OP_ABS, x));
}

/* What to subtract from each row of a bias whose maxima are `highest`. Under the guard, a row that magnifies
 * errors is left beyond FP16's range, so that its run is repeated in FP32. */
static struct node *row_shift(struct graph *graph, struct node *highest, bool is_guarded)
{
    struct node *zero = build_scalar(graph, DTYPE_F32, 0), *shift = highest;
    if (is_guarded) {
        struct node *lowered = build_with_scalar(graph, OP_SUB, highest, beyond_fp16);
        shift =
            build_where(graph, is_at_least(graph, highest, erasing_bias), highest,
                        build_where(graph, is_at_least(graph, highest, magnifying_bias), lowered, highest));
    }
    return build_where(graph, build_with_scalar(graph, OP_EQUAL, highest, -INFINITY), zero, shift);
}

/* Aligned rows are read 16 bytes at a time. cuDNN does not take the padding, so only sizes at which it would
 * lose anyway get it. */
static struct node *with_aligned_rows(struct graph *graph, const struct node *node, struct node *bias)
{
    const int64_t *k = node->inputs[KEY]->type.dims;
    bool pays = bias && bias->type.dims[2] > 1 && dtype_is_half(node->type.dtype) && k[2] % 8 &&
                k[2] <= MOST_WINDOW_KEYS &&
                MAX(k[3], node->inputs[VALUE]->type.dims[3]) <= WIDEST_WINDOW_HEAD;
    return pays ? build_pad(graph, bias, 3, 0, round_up(k[2], 8) - k[2], 0) : bias;
}

/* Gives the attention a bias of its own type. Softmax ignores a shift along its row, so subtracting the row's
 * largest bias brings any mask into FP16's range. Where that may be huge, it becomes the attention's offset.
 * A row of -inf stays, and gives zeros. */
static struct node *with_narrow_bias(struct graph *graph, const struct node *node,
                                     const struct pass_context *context)
{
    int index = attention_bias_index(node), count = node->n_inputs;
    struct bias_size size = attention_bias_size(node);
    union attributes attributes = node->attributes;
    attributes.attention.has_offset = size.unbounded || size.largest >= rounding_bias;
    attributes.attention.causal &= !attributes.attention.has_bias_gradient;
    bool is_guarded = attributes.attention.has_offset && node->type.dtype == DTYPE_F16 &&
                      context->precision == PRECISION_AUTO && graph->mode == GRAPH_INFERENCE &&
                      pass_enabled(context, "guard") && size.reads_input;
    struct node *bias = whole_bias(graph, node, true);
    struct node *operands[MAX_CONTRACTION_TENSORS],
        *highest = as_type(graph, row_maximum(graph, bias), DTYPE_F32);
    struct node *fully_masked = build_with_scalar(graph, OP_EQUAL, highest, -INFINITY);
    struct node *shift = row_shift(graph, highest, is_guarded), *zero = build_scalar(graph, DTYPE_F32, 0);
    struct node *shifted = widen(build_binary(graph, OP_SUB, bias, shift));
    memcpy(operands, node->inputs, (size_t)count * sizeof(struct node *));
    if (attributes.attention.has_offset) {
        /* An offset could absorb any finite bias. */
        shifted = build_where(graph, build_with_scalar(graph, OP_LESS, shifted, LOWEST_BIAS),
                              build_scalar(graph, DTYPE_F32, -INFINITY), shifted);
        operands[count] = operands[count - 1];
        operands[index + 1] = build_where(graph, is_at_least(graph, shift, least_offset), shift, zero);
        count++;
    } else {
        shifted = build_where(graph, fully_masked, bias,
                              build_with_scalar(graph, OP_MAXIMUM, shifted, LOWEST_BIAS));
        /* So that cuDNN gives such a row probabilities of 0, not NaN. */
        if (node->op == OP_ATTENTION_BACKWARD && !has_periodic_bias(node))
            operands[LOG_SUM] = build_where(graph, fully_masked, zero, operands[LOG_SUM]);
    }
    operands[index] = as_type(graph, with_aligned_rows(graph, node, shifted), node->type.dtype);
    return rebuild(graph, node, operands, count, &attributes, NULL);
}

static bool has_odd_head(const struct node *node, int operand)
{
    return node->inputs[operand]->type.dims[3] % HEAD_MULTIPLE != 0;
}

/* Zeros at the end of each head change no score, and add only columns to the results. */
static struct node *with_padded_heads(struct graph *graph, struct node *node)
{
    struct node *operands[MAX_CONTRACTION_TENSORS];
    memcpy(operands, node->inputs, (size_t)node->n_inputs * sizeof(struct node *));
    for (int i = QUERY; i <= (node->op == OP_ATTENTION ? VALUE : OUTPUT_GRADIENT); i++) {
        int64_t size = operands[i]->type.dims[3], missing = round_up(size, HEAD_MULTIPLE) - size;
        operands[i] = missing ? build_pad(graph, operands[i], 3, 0, missing, 0) : operands[i];
    }
    return rebuild(graph, node, operands, node->n_inputs, NULL, NULL);
}

static struct node *first_columns(struct graph *graph, struct node *x, int64_t count)
{
    return build_slice(graph, x, 3, 0, count, 1);
}

/* NULL if no kernel takes it. Leaves `further` alone where the node's own results stay as they are. */
static struct node *fused(struct graph *graph, struct node *node, struct node **further,
                          const struct pass_context *context)
{
    struct node *call = attention_bias_index(node) ? with_narrow_bias(graph, node, context) : node;
    bool pads = has_odd_head(node, KEY) || has_odd_head(node, VALUE);
    call = call && pads ? with_padded_heads(graph, call) : call;
    if (!library_accepts(call, context))
        return NULL;
    if (!pads)
        return call;
    struct node *result = first_columns(graph, call, node->type.dims[3]);
    if (node->op == OP_ATTENTION)
        further[0] = build_result(graph, call, 1);
    for (int i = 1; node->op == OP_ATTENTION_BACKWARD && i < attention_gradient_count(node); i++)
        further[i - 1] =
            first_columns(graph, build_result(graph, call, i), attention_gradient_type(node, i).dims[3]);
    return result;
}

static struct node *attention_matmul(struct graph *graph, const struct node *attention, struct node *a,
                                     struct node *b)
{
    struct node *operands[] = {as_type(graph, a, attention->type.dtype), b};
    struct node *matmul = graph_add(graph, OP_MATMUL, operands, 2, NULL, NULL);
    if (matmul) {
        matmul->math = attention->math;
        matmul->reasons = attention->reasons;
        node_explain(graph, matmul,
                     "attention is unfused: no fused kernel takes this shape, precision and mask");
    }
    return matmul;
}

static struct node *transposed(struct graph *graph, struct node *x)
{
    return build_swap_axes(graph, x, 2, 3);
}

static struct node *probabilities(struct graph *graph, const struct node *node)
{
    struct node *q = node->inputs[QUERY], *bias = whole_bias(graph, node, false);
    double scale = node->attributes.attention.scale;
    /* Unscaled scores could pass FP16's range. */
    bool scale_first = node->type.dtype == DTYPE_F16;
    struct node *scores =
        attention_matmul(graph, node, scale_first ? build_with_scalar(graph, OP_MUL, q, scale) : q,
                         transposed(graph, build_for_every_head(graph, node, KEY)));
    if (!scale_first)
        scores = widen(build_with_scalar(graph, OP_MUL, scores, scale));
    if (bias)
        scores = as_type(graph, widen(build_binary(graph, OP_ADD, scores, bias)),
                         dtype_promote(node->type.dtype, DTYPE_F32));
    struct node *weights = widen(build_along_axis(graph, OP_SOFTMAX, scores, 3));
    if (!weights || !attention_bias_index(node))
        return weights;
    struct node *fully_masked = build_with_scalar(graph, OP_EQUAL, row_maximum(graph, scores), -INFINITY);
    return build_where(graph, fully_masked, build_scalar(graph, weights->type.dtype, 0), weights);
}

static struct node *kept(struct graph *graph, const struct node *node, struct node *x)
{
    return attention_keep_index(node)
               ? widen(build_binary(graph, OP_MUL, x, node->inputs[attention_keep_index(node)]))
               : x;
}

static struct node *unfused_backward(struct graph *graph, const struct node *node, struct node **further)
{
    struct node *const *in = node->inputs, *weights = probabilities(graph, node);
    struct node *d_weights =
        kept(graph, node,
             attention_matmul(graph, node, in[OUTPUT_GRADIENT],
                              transposed(graph, build_for_every_head(graph, node, VALUE))));
    struct node *mean =
        build_reduce(graph, OP_REDUCE_SUM, build_binary(graph, OP_MUL, d_weights, weights), 1 << 3);
    struct node *d_scores =
        build_binary(graph, OP_MUL, weights, build_binary(graph, OP_SUB, d_weights, mean));
    further[2] = as_type(graph, d_scores, node->type.dtype);
    d_scores = as_type(graph, build_with_scalar(graph, OP_MUL, d_scores, node->attributes.attention.scale),
                       node->type.dtype);
    further[0] = attention_matmul(graph, node, transposed(graph, d_scores), in[QUERY]);
    further[1] = attention_matmul(
        graph, node, transposed(graph, as_type(graph, kept(graph, node, weights), node->type.dtype)),
        in[OUTPUT_GRADIENT]);
    for (int i = 0; i < 2; i++)
        further[i] = build_sum_of_repeats(graph, further[i], 1, in[KEY]->type.dims[1], REPEAT_EACH);
    return attention_matmul(graph, node, d_scores, build_for_every_head(graph, node, KEY));
}

static struct node *unfused_forward(struct graph *graph, const struct node *node, struct node **further)
{
    const int64_t *dims = node->type.dims;
    /* Only a fused backward pass reads the log-sums, and it needs a fused forward one. */
    further[0] = build_broadcast(graph, build_scalar(graph, DTYPE_F32, 0), 4,
                                 (int64_t[]){dims[0], dims[1], dims[2], 1});
    return attention_matmul(graph, node, kept(graph, node, probabilities(graph, node)),
                            build_for_every_head(graph, node, VALUE));
}

struct node *legalize_attention(struct graph *graph, struct node *node, struct map *spelled,
                                const struct pass_context *context)
{
    if (node->op == OP_RESULT) {
        /* Shifting the bias shifts the log-sums, so a check cannot compare them with the model's. */
        const struct node *call = node_under_views(node->inputs[0]);
        if (call->op == OP_ATTENTION && attention_bias_index(call))
            node->source_id = -1;
        struct node **further = map_get(spelled, node->inputs, sizeof(struct node *));
        return further ? further[node->attributes.axis - 1] : NULL;
    }
    bool backward = node->op == OP_ATTENTION_BACKWARD;
    bool may_fuse = node->type.dtype != DTYPE_F64 && (!backward || node->inputs[LOG_SUM]->op == OP_RESULT);
    struct node **further = arena_allocate(&graph->arena, 3, sizeof(struct node *));
    struct node *result = may_fuse ? fused(graph, node, further, context) : NULL;
    if (!result)
        result = (backward ? unfused_backward : unfused_forward)(graph, node, further);
    *map_slot(spelled, &result, sizeof(struct node *)) = further;
    return result;
}
