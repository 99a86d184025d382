#include "passes/precision/guard.h"

#include "passes/rewrite.h"

#include <stdlib.h>

/* With fewer output channels, other weights would too often have one sign by chance. */
enum { FEWEST_FOR_REPLACEABLE_SIGNS = 32 };

static bool is_narrow(const struct node *node)
{
    return node_multiplies(node) ? node->math != PRECISION_FP32
                                 : node_class(node) != CLASS_LEAF && node->op != OP_CAST &&
                                       node_class(node) != CLASS_VIEW && node->type.dtype == DTYPE_F16;
}

bool is_softmax_exponential(const struct node *node)
{
    const struct node *shifted = node->op == OP_EXP ? node->inputs[0] : NULL;
    return shifted && shifted->op == OP_SUB && shifted->inputs[1]->op == OP_REDUCE_MAX &&
           shifted->inputs[1]->inputs[0] == shifted->inputs[0];
}

/* Indices, masks, angles and what is added to scores reach narrow arithmetic without their magnitude. */
static bool passes_magnitude(const struct node *node, int operand)
{
    return node->type.dtype != DTYPE_BOOL && node->op != OP_SIN && node->op != OP_COS &&
           !is_softmax_exponential(node) && !(node->op == OP_GATHER && operand == 1) &&
           !(node->op == OP_ATTENTION && operand > 2) && !(node->op == OP_PUT && operand == 2);
}

static void watch_inputs(const struct graph *graph, const struct input_range *ranges,
                         struct node_watch *watches)
{
    bool *reaches = allocate(graph->nodes.count, sizeof *reaches); /* a narrow contraction */
    for (size_t id = graph->nodes.count; id-- > 0;) {
        const struct node *node = graph->nodes.items[id];
        reaches[id] |= node_multiplies(node) && is_narrow(node);
        for (int i = 0; i < node->n_inputs; i++)
            reaches[node->inputs[i]->id] |= reaches[id] && passes_magnitude(node, i);
    }
    int n_numbered = 0;
    for (size_t i = 0; i < graph->inputs.count; i++) {
        const struct node *input = graph->inputs.items[i];
        if (reaches[input->id] && input->type.dtype != DTYPE_BOOL && input != graph_sizes_input(graph))
            watches[input->id].range = ranges[i];
        if (watches[input->id].range.low > 0)
            watches[input->id].number = n_numbered++;
    }
    FOR_NODES (node, graph)
        for (int i = 0; runs_alone(node) && i < node->n_inputs; i++) {
            struct node_watch *watch = &watches[node_under_views(node->inputs[i])->id];
            watch->scans |= watch->range.high > 0;
        }
    free(reaches);
}

static void assume_mixed_signs(const struct graph *graph, const struct node *weight, int output_axis)
{
    struct graph *recipes = graph->recipes;
    struct node *values = recipe_of(graph, weight);
    if (!values)
        return;
    struct node *highest = build_reduce(recipes, OP_REDUCE_MAX, values, 1 << output_axis);
    struct node *lowest = build_reduce(recipes, OP_REDUCE_MIN, values, 1 << output_axis);
    struct node *positive = build_with_scalar(recipes, OP_LESS, build_unary(recipes, OP_NEG, highest), 0);
    struct node *one_sign =
        build_binary(recipes, OP_NOT_EQUAL, positive, build_with_scalar(recipes, OP_LESS, lowest, 0));
    struct node *any = build_reduce(recipes, OP_REDUCE_MAX, build_cast(recipes, one_sign, DTYPE_F32),
                                    (1 << weight->type.rank) - 1);
    recipe_assume(graph, build_with_scalar(recipes, OP_NOT_EQUAL, any, 0),
                  "in '%s', an input's weights all have one sign, which could hide an FP16 overflow",
                  values->layer->name);
}

/* Whether an infinity in any one input channel becomes +inf or NaN in some output channel, which a ReLU
 * keeps. That holds where each channel's weights have both signs, or are all zero. */
static bool has_mixed_signs(const struct graph *graph, const struct node *contraction)
{
    const struct node *weight = contraction->inputs[1];
    bool is_conv = contraction->op == OP_CONV;
    if (weight->op != OP_CONSTANT ||
        (is_conv ? contraction->attributes.conv.groups > 1 : weight->type.rank > 2))
        return false;
    int64_t outputs = weight->type.dims[is_conv ? 0 : 1], k = type_count(&weight->type) / outputs;
    if (is_replaceable(weight) && outputs < FEWEST_FOR_REPLACEABLE_SIGNS)
        return false;
    for (int64_t row = 0; row < k; row++) {
        bool positive = false, negative = false;
        for (int64_t out = 0; out < outputs && !(positive && negative); out++) {
            double value = tensor_float_at(&weight->attributes.constant.value,
                                           is_conv ? out * k + row : row * outputs + out);
            positive |= value > 0;
            negative |= value < 0;
        }
        if (positive != negative)
            return false;
    }
    if (is_replaceable(weight))
        assume_mixed_signs(graph, weight, is_conv ? 0 : 1);
    return true;
}

/* Whether a contraction may turn an infinity in this operand into finite results. A residual of -inf is not
 * counted: it stands for a value below -65504, which the ReLU clears too. */
static bool may_hide_overflow(const struct graph *graph, const struct node *node, int operand,
                              bool is_read_whole)
{
    if (node_class(node) == CLASS_DEDICATED) /* a recurrence turns an infinite input into NaN */
        return node->op != OP_RECURRENT || operand > 0 || node->inputs[0]->type.dtype != DTYPE_F16;
    if (node->op == OP_ATTENTION) /* a score of -inf gives a weight of zero */
        return operand != 2;
    if (node->op == OP_CONV && node->attributes.conv.has_prologue)
        return operand == 0;
    const struct contraction_epilogue *epilogue = node_epilogue(node);
    return epilogue && epilogue->activation && operand < 2 &&
           !(is_read_whole && has_mixed_signs(graph, node));
}

/* Dropping whole pixels or rows of a contraction's result drops the overflows there too. */
static bool may_drop_channels(const struct node *slice)
{
    const struct node *x = slice->inputs[0];
    return !node_epilogue(x) || slice->type.dims[channel_axis(x)] != x->type.dims[channel_axis(x)];
}

/* The values of which some reader takes every channel. */
static bool *find_read_whole(const struct graph *graph)
{
    bool *whole = allocate(graph->nodes.count, sizeof *whole);
    for (size_t i = 0; i < graph->outputs.count; i++)
        whole[graph->outputs.items[i].node->id] = true;
    for (size_t id = graph->nodes.count; id-- > 0;) {
        const struct node *node = graph->nodes.items[id];
        bool reads_all = node_class(node) == CLASS_VIEW
                             ? whole[id] && !(node->op == OP_SLICE && may_drop_channels(node))
                             : node->op != OP_GATHER;
        for (int i = 0; i < node->n_inputs; i++)
            whole[node->inputs[i]->id] |= reads_all;
    }
    return whole;
}

/* The parts of a concatenation are scanned together, once all of them are written. */
static void scan(const struct node *node, const struct placement *homes, struct node_watch *watches)
{
    node = node_under_views(node);
    if (watches[node->id].loads)
        watches[homes[node->id].base->id].scans = true;
}

/* Passes have added weights of zero, which carry a NaN or an infinity to further results in any precision. */
static bool has_added_zeros(const struct node *node)
{
    if (node->op == OP_MATMUL)
        return node->attributes.matmul.zero_channels;
    const struct conv_attributes *conv = &node->attributes.conv;
    return op_table[node->op].attributes == ATTRIBUTES_CONV &&
           (conv->zero_taps[0] || conv->zero_taps[1] || conv->zero_channels || conv->joined);
}

static void watch_overflows(const struct graph *graph, const struct placement *homes,
                            struct node_watch *watches)
{
    bool *is_read_whole = find_read_whole(graph);
    FOR_NODES (node, graph) {
        struct node_watch *watch = &watches[node->id];
        bool may_overflow = is_narrow(node) && node->type.dtype == DTYPE_F16 && !node->fits_fp16;
        if (!runs_alone(node) && !node->in_place) {
            watch->stores = may_overflow || is_fp8_copy(node);
            continue;
        }
        may_overflow |= node->op == OP_RECURRENT && node->math == PRECISION_FP16; /* in its vector */
        watch->loads = (may_overflow || has_added_zeros(node)) && !node->in_place;
        for (int i = 0; i < node->n_inputs; i++) {
            if (!watches[node_under_views(node->inputs[i])->id].loads)
                continue;
            if (!node->in_place && may_hide_overflow(graph, node, i, is_read_whole[node->id]))
                scan(node->inputs[i], homes, watches);
            else
                watch->loads = true;
        }
    }
    for (size_t i = 0; i < graph->outputs.count; i++)
        scan(graph->outputs.items[i].node, homes, watches);
    free(is_read_whole);
}

struct node_watch *find_watches(const struct graph *graph, const struct placement *homes,
                                const struct input_range *ranges)
{
    struct node_watch *watches = allocate(graph->nodes.count, sizeof *watches);
    watch_inputs(graph, ranges, watches);
    watch_overflows(graph, homes, watches);
    FOR_NODES (node, graph)
        if (watches[node->id].stores || watches[node->id].loads || watches[node->id].range.high > 0)
            return watches;
    free(watches);
    return NULL;
}
