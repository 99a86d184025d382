/* Attention and rotary position embeddings. */
#include "frontend/onnx/operators/compose.h"
#include "frontend/onnx/ranges.h"
#include "ir/counts.h"

#include <inttypes.h>
#include <math.h>

enum { QUERY, KEY, VALUE, MASK, PAST_KEY, PAST_VALUE, KEY_COUNTS };
enum stage { PRODUCT, CAPPED, BIASED, WEIGHTS, N_STAGES };

/* [batch, tokens, heads × size] as [batch, heads, tokens, size]; a tensor of rank 4 is that already. */
static struct node *split_heads(struct call *call, int index, const char *attribute)
{
    struct node *x = call_input(call, index);
    int64_t heads = call_integer(call, attribute, 0);
    if (!check_rank(call, index, 3, 4) || x->type.rank == 4)
        return x;
    const int64_t *dims = x->type.dims;
    if (heads < 1 || dims[2] % heads)
        return graph_fail(call->graph, "'%s' must be given and divide the width of %s", attribute,
                          type_name(&x->type).text);
    x = build_reshape(call->graph, x, 4, (int64_t[]){dims[0], dims[1], heads, dims[2] / heads});
    return build_swap_axes(call->graph, x, 1, 2);
}

static struct node *merge_heads(struct call *call, struct node *y)
{
    if (!y || call->x->type.rank == 4)
        return y;
    const int64_t *dims = y->type.dims;
    return build_reshape(call->graph, build_swap_axes(call->graph, y, 1, 2), 3,
                         (int64_t[]){dims[0], dims[2], dims[1] * dims[3]});
}

/* The keys or values after those of the past, which is also an output, and then once for each query head. */
static struct node *for_every_head(struct call *call, int index, int64_t heads)
{
    struct node *x = split_heads(call, index, "kv_num_heads"),
                *past = call_input(call, index - KEY + PAST_KEY);
    if (past)
        x = build_concat(call->graph, (struct node *[]){past, x}, 2, 2);
    if (!x || call_failed(call))
        return NULL;
    call_output(call, index, x);
    if (!x->type.dims[1] || heads % x->type.dims[1])
        return graph_fail(call->graph, "the heads of %s do not divide the query's %" PRId64,
                          type_name(&x->type).text, heads);
    return compose_repeat(call->graph, x, 1, heads / x->type.dims[1], false);
}

/* `bias` may be NULL. */
static struct node *hide_unless(struct call *call, struct node *visible, struct node *bias)
{
    enum dtype dtype = call->x->type.dtype;
    return build_where(call->graph, visible, bias ? bias : build_scalar(call->graph, dtype, 0),
                       build_scalar(call->graph, dtype, -INFINITY));
}

/* A mask that is shorter than the keys hides the rest. */
static struct node *mask_bias(struct call *call, const struct extent *n_keys)
{
    struct node *mask = call_input(call, MASK);
    if (!mask || !check_rank(call, MASK, 1, 4))
        return NULL;
    mask = mask->type.dtype == DTYPE_BOOL ? hide_unless(call, mask, NULL)
                                          : build_cast(call->graph, mask, call->x->type.dtype);
    struct graph *graph = call->graph;
    int last = mask ? mask->type.rank - 1 : 0;
    if (!mask || (mask->type.dims[last] == 1 && call->opset < 24))
        return mask;
    const struct extent *missing = extent_subtract(graph, n_keys, extent_of(graph, mask, last));
    return build_sized_pad(graph, mask, last, extent_number(graph, 0),
                           extent_with(graph, FORMULA_MAXIMUM, missing, 0), -INFINITY);
}

/* Hides the keys that are padding, or more than `left` before or `right` after their query; −1 is no limit.
 */
static struct node *hide_by_position(struct call *call, struct node *bias, const struct sizes *scores,
                                     int64_t left, int64_t right)
{
    struct graph *graph = call->graph;
    struct node *keys = build_positions(graph, scores->at[3], 3, 4), *past = call_input(call, PAST_KEY);
    struct node *offset =
        build_extent(graph, past ? extent_of(graph, past, 2) : extent_number(graph, 0), DTYPE_I64);
    if (call_input(call, KEY_COUNTS)) {
        struct node *n_queries = build_count(graph, call->x, call->x->type.rank - 2);
        struct node *counts = compose_along(graph, call_input(call, KEY_COUNTS), 0, 4);
        bias = hide_unless(call, build_binary(graph, OP_LESS, keys, counts), bias);
        offset = past ? offset : build_binary(graph, OP_SUB, counts, n_queries);
    }
    struct node *queries = build_binary(graph, OP_ADD, build_positions(graph, scores->at[2], 2, 4), offset);
    if (left >= 0) {
        struct node *behind = build_binary(graph, OP_SUB, queries, keys);
        bias = hide_unless(call, build_with_scalar(graph, OP_LESS_EQUAL, behind, (double)left), bias);
    }
    if (right >= 0) {
        struct node *ahead = build_binary(graph, OP_SUB, keys, queries);
        bias = hide_unless(call, build_with_scalar(graph, OP_LESS_EQUAL, ahead, (double)right), bias);
    }
    return bias;
}

/* The form for a cap on the scores, or for a node that also gives them as an output. */
static struct node *spell_out(struct call *call, struct node *const *operands, double scale, double cap,
                              enum stage shown)
{
    struct graph *graph = call->graph;
    struct node *stages[N_STAGES], *bias = operands[MASK];
    struct node *query = build_with_scalar(graph, OP_MUL, operands[QUERY], scale);
    stages[CAPPED] = stages[PRODUCT] =
        build_matmul(graph, query, build_swap_axes(graph, operands[KEY], 2, 3));
    if (cap > 0) {
        struct node *curve =
            build_unary(graph, OP_TANH, build_with_scalar(graph, OP_DIV, stages[PRODUCT], cap));
        stages[CAPPED] = build_with_scalar(graph, OP_MUL, curve, cap);
    }
    stages[BIASED] = bias ? build_binary(graph, OP_ADD, stages[CAPPED], bias) : stages[CAPPED];
    stages[WEIGHTS] = build_along_axis(graph, OP_SOFTMAX, stages[BIASED], 3);
    if (bias) {
        struct node *highest = build_reduce(graph, OP_REDUCE_MAX, bias, 1 << (bias->type.rank - 1));
        stages[WEIGHTS] = build_where(graph, build_with_scalar(graph, OP_EQUAL, highest, -INFINITY),
                                      build_scalar(graph, call->x->type.dtype, 0), stages[WEIGHTS]);
    }
    call_output(call, 3, stages[shown]);
    return build_matmul(graph, stages[WEIGHTS], operands[VALUE]);
}

static struct node *attention(struct call *call)
{
    struct graph *graph = call->graph;
    struct node *operands[4] = {split_heads(call, QUERY, "q_num_heads")};
    for (int i = KEY; i <= VALUE && !call_failed(call); i++)
        operands[i] = for_every_head(call, i, operands[QUERY]->type.dims[1]);
    if (!operands[VALUE] || call_failed(call))
        return NULL;
    if (node_count(operands[QUERY], 1))
        return refuse_count(graph, operands[QUERY], 1, "take it as the heads");
    call_ignore(call, "softmax_precision"); /* it is at least FP32 */
    struct sizes scores = sizes_of(graph, operands[QUERY]);
    union attributes attributes = {0};
    attributes.attention.scale =
        call_real(call, "scale", 1 / sqrt((double)MAX(operands[QUERY]->type.dims[3], 1)));
    if (axis_varies(operands[QUERY], 3) && isnan(call_real(call, "scale", NAN)))
        return graph_fail(graph, "the heads' size has a range, so it needs 'scale'; or list the sizes");
    scores.at[3] = extent_of(graph, operands[KEY], 2);
    double cap = call_real(call, "softcap", 0);
    int64_t shown = call_integer(call, "qk_matmul_output_mode", 0);
    int64_t left = call_integer(call, "left_window_size", -1),
            right = call_integer(call, "right_window_size", -1);
    if (shown < 0 || shown >= N_STAGES || left < -1 || right < -1 || cap < 0)
        return graph_fail(graph, "its output mode, window size or cap is out of range");
    bool spelled = cap > 0 || (call->n_outputs > 3 && *call->source->outputs[3]);
    if (call_integer(call, "is_causal", 0)) {
        attributes.attention.causal =
            !spelled && !call_input(call, PAST_KEY) && !call_input(call, KEY_COUNTS);
        right = attributes.attention.causal ? -1 : 0;
    }
    operands[MASK] = hide_by_position(call, mask_bias(call, scores.at[3]), &scores, left, right);
    struct node *y = graph_add(graph, OP_ATTENTION, operands, operands[MASK] ? 4 : 3, &attributes, NULL);
    if (y && spelled)
        y = spell_out(call, operands, attributes.attention.scale, cap, (enum stage)shown);
    return merge_heads(call, build_cast(graph, y, call->x->type.dtype));
}

/* The cosines or sines for each token, as [batch, 1, tokens, half]. */
static struct node *angles(struct call *call, int index, int64_t half)
{
    struct node *table = call_input(call, index), *positions = call_input(call, 3);
    if (!check_rank(call, index, positions ? 2 : 3, positions ? 2 : 3) ||
        (positions && !check_rank(call, 3, 2, 2)))
        return NULL;
    positions = guard_indices(call, positions, table->type.dims[0]);
    table = build_slice(call->graph, table, -1, 0, half, 1);
    return compose_unsqueeze(call->graph, positions ? build_gather(call->graph, table, positions, 0) : table,
                             1 << 1);
}

static struct node *rotary_embedding(struct call *call)
{
    struct graph *graph = call->graph;
    struct node *x = split_heads(call, 0, "num_heads");
    int64_t width = call_integer(call, "rotary_embedding_dim", 0),
            paired = call_integer(call, "interleaved", 0) != 0;
    if (!x || call_failed(call))
        return NULL;
    struct type rotated = x->type;
    rotated.dims[3] = width ? width : x->type.dims[3];
    if (rotated.dims[3] < 0 || rotated.dims[3] % 2)
        return graph_fail(graph, "it cannot rotate %" PRId64 " values in pairs", rotated.dims[3]);
    int64_t half = rotated.dims[3] / 2;
    struct node *cosines = angles(call, 1, half), *sines = angles(call, 2, half);
    struct node *a = build_slice(graph, x, 3, 0, half, 1 + paired);
    struct node *b = build_slice(graph, x, 3, paired ? 1 : half, half, 1 + paired);
    struct node *parts[] = {build_binary(graph, OP_SUB, build_binary(graph, OP_MUL, a, cosines),
                                         build_binary(graph, OP_MUL, b, sines)),
                            build_binary(graph, OP_ADD, build_binary(graph, OP_MUL, a, sines),
                                         build_binary(graph, OP_MUL, b, cosines))};
    for (int i = 0; paired && i < 2; i++)
        parts[i] = compose_unsqueeze(graph, parts[i], 1 << 4);
    parts[0] = compose_reshape_like(graph, build_concat(graph, parts, 2, -1), &rotated);
    parts[1] = build_slice(graph, x, 3, 2 * half, x->type.dims[3] - 2 * half, 1);
    return merge_heads(call, build_concat(graph, parts, 2 * half < x->type.dims[3] ? 2 : 1, 3));
}

const struct onnx_operator onnx_attention[] = {
    {"Attention", 23, 3, 7, attention},
    {"RotaryEmbedding", 23, 3, 4, rotary_embedding},
    {0},
};
