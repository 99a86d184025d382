/* The pad pass: tensor cores want rows of whole 16-byte words, so this pads a contraction's channels with
 * zeros and slices its result. Requires precisions and epilogues.
 *
 *     conv(x [N, 3, H, W], w [5, 3, R, S])   ->   slice(conv(pad(x) [N, 8, H, W], pad(w) [8, 8, R, S]))
 *
 * The padded channels of a result are zero too, so the next padded contraction reads it as it is. Only an
 * infinite input leaves NaN there, which is why the guard's fallback skips those channels. */
#include "passes/layout/pad.h"

#include "base/map.h"
#include "passes/decoding/matvec.h"
#include "passes/pass.h"
#include "passes/rewrite.h"

/* Below this many FLOPs a matmul is bound by its launch, and a padded copy would add another launch. */
static const double copy_worth_flops = 1e8;

struct padding {
    const struct pass_context *context;
    struct map wholes; /* from the slice of a padded result to that result */
};

static struct node *padded_whole(const struct padding *padding, const struct node *x, int axis, int64_t size)
{
    struct node *whole = map_get(&padding->wholes, &x, sizeof(struct node *));
    return whole && channel_axis(whole) == axis && whole->type.dims[axis] == size ? whole : NULL;
}

static struct node *pad_to(struct graph *graph, const struct padding *padding, struct node *x, int axis,
                           int64_t size)
{
    if (!x)
        return NULL;
    struct node *whole = padded_whole(padding, x, axis, size);
    return whole ? whole : build_pad(graph, x, axis, 0, size - x->type.dims[axis], 0);
}

/* Whether the tensor stays within the limit once the axis has this size. */
static bool can_grow(const struct node *x, int axis, int64_t size)
{
    return type_count(&x->type) / x->type.dims[axis] * size <= MAX_ELEMENTS;
}

/* The channels of both operands become axes of the result. */
static struct node *pad_filter_gradient(struct graph *graph, const struct padding *padding, struct node *node)
{
    struct type type = node->type;
    for (int axis = 0; axis < 2; axis++)
        type.dims[axis] = round_up(type.dims[axis], 16 / (int64_t)dtype_size(type.dtype));
    if (type_same_shape(&type, &node->type) || type_count(&node->type) > MAX_ELEMENTS / 64 ||
        !can_grow(node->inputs[0], 1, type.dims[1]) || !can_grow(node->inputs[1], 1, type.dims[0]))
        return NULL;
    struct node *operands[] = {pad_to(graph, padding, node->inputs[0], 1, type.dims[1]),
                               pad_to(graph, padding, node->inputs[1], 1, type.dims[0])};
    struct node *whole = rebuild(graph, node, operands, 2, NULL, &type);
    if (!library_accepts(whole, padding->context))
        return NULL;
    node_explain(graph, whole, "channels padded for the tensor cores");
    return build_slice(graph, build_slice(graph, whole, 0, 0, node->type.dims[0], 1), 1, 0,
                       node->type.dims[1], 1);
}

static bool is_transposed(const struct node *x)
{
    return x->op == OP_TRANSPOSE && x->attributes.transpose.axes[x->type.rank - 1] != x->type.rank - 1;
}

static struct node *pad_node(struct graph *graph, struct node *node, void *context)
{
    struct padding *padding = context;
    bool matmul = node->op == OP_MATMUL, conv = op_table[node->op].attributes == ATTRIBUTES_CONV;
    if (!(matmul || (conv && node->attributes.conv.groups == 1)) || node->in_loop_kernel ||
        !wants_whole_words(node, padding->context) ||
        will_stream_narrow_weight(graph, node, padding->context))
        return NULL;
    if (node->op == OP_CONV_FILTER)
        return pad_filter_gradient(graph, padding, node);
    struct node *x = node->inputs[0], *w = node->inputs[1];
    int axis = channel_axis(node), w_in = matmul ? w->type.rank - 2 : node->op == OP_CONV;
    int w_out = matmul ? w->type.rank - 1 : 1 - w_in;
    int64_t word = 16 / (int64_t)dtype_size(node->type.dtype), inputs = x->type.dims[axis],
            outputs = node->type.dims[axis];
    int64_t padded_inputs = round_up(inputs, word), padded_outputs = round_up(outputs, word);
    /* In a weight's gradient xᵀ dy, K counts the rows of both operands, so it needs no alignment. */
    if (matmul && is_transposed(x) && !is_transposed(w) && w->op != OP_CONSTANT)
        padded_inputs = inputs;
    bool is_small = matmul && node_flops(node) < copy_worth_flops;
    if (matmul && w->op == OP_CONSTANT)
        is_small = pass_agree(padding->context, "small matmul", inputs, outputs, is_small);
    if (is_small) {
        bool constant = w->op == OP_CONSTANT;
        padded_inputs = constant && padded_whole(padding, x, axis, padded_inputs) ? padded_inputs : inputs;
        padded_outputs = constant && dtype_is_half(node->type.dtype) ? padded_outputs : outputs;
    }
    if ((padded_inputs == inputs && padded_outputs == outputs) || !can_grow(x, axis, padded_inputs) ||
        !can_grow(node, axis, padded_outputs) ||
        type_count(&w->type) / inputs / outputs * padded_inputs * padded_outputs > MAX_ELEMENTS)
        return NULL;

    w = pad_to(graph, padding, pad_to(graph, padding, w, w_in, padded_inputs), w_out, padded_outputs);
    struct node *operands[4] = {pad_to(graph, padding, x, axis, padded_inputs), w};
    for (int i = 2; i < node->n_inputs; i++)
        operands[i] = pad_to(graph, padding, node->inputs[i], node->inputs[i]->type.rank == 1 ? 0 : axis,
                             padded_outputs);
    struct type type = node->type;
    type.dims[axis] = padded_outputs;
    union attributes attributes = node->attributes;
    if (padded_whole(padding, x, axis, padded_inputs))
        *(matmul ? &attributes.matmul.zero_channels : &attributes.conv.zero_channels) =
            padded_inputs - inputs;
    struct node *whole = rebuild(graph, node, operands, node->n_inputs, &attributes, &type);
    if (!library_accepts(whole, padding->context))
        return NULL;
    node_explain(graph, whole, "channels padded from %lld -> %lld to %lld -> %lld for the tensor cores",
                 (long long)inputs, (long long)outputs, (long long)padded_inputs, (long long)padded_outputs);
    struct node *result = build_slice(graph, whole, axis, 0, outputs, 1);
    if (result != whole)
        *map_slot(&padding->wholes, &result, sizeof(struct node *)) = whole;
    return result;
}

struct node *pad_contraction(struct graph *graph, struct node *node, const struct pass_context *context)
{
    struct padding padding = {context};
    struct node *padded = pad_node(graph, node, &padding);
    map_release(&padding.wholes);
    return padded;
}

bool pad_channels(struct graph *graph, const struct pass_context *context)
{
    struct padding padding = {context};
    bool changed = graph_rewrite(graph, pad_node, &padding);
    map_release(&padding.wholes);
    return eliminate_common_subexpressions(graph, context) || changed;
}
