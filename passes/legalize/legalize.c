/* The legalize pass: leaves only what can be run. Requires each contraction's precision.
 *
 *     an empty tensor                         ->   a constant
 *     a conv or matmul that no library takes  ->   the same node, marked for a loop kernel
 *     attention                               ->   the form that fused kernels take, or matmuls and a softmax
 *
 * A depthwise convolution goes to a loop kernel too: it is bound by memory, and fuses with its neighbours
 * there. */
#include "ir/gpu.h"
#include "passes/fusion/fusion.h"
#include "passes/layout/groups.h"
#include "passes/layout/pad.h"
#include "passes/legalize/attention.h"
#include "passes/pass.h"
#include "passes/precision/fp8.h"
#include "passes/rewrite.h"

#include <math.h>

bool wants_whole_words(const struct node *contraction, const struct pass_context *context)
{
    return contraction->math != PRECISION_FP32 ||
           (context->no_libraries && gpu_has(context->architecture, GPU_ASYNC_COPY) &&
            !contraction->in_loop_kernel);
}

bool wants_channels_last(const struct node *contraction, const struct pass_context *context)
{
    return pass_enabled(context, "layout") &&
           (wants_whole_words(contraction, context) ||
            (contraction->in_loop_kernel && context->precision == PRECISION_AUTO));
}

bool library_accepts(const struct node *node, const struct pass_context *context)
{
    struct placement placements[MAX_CONTRACTION_TENSORS];
    if (!node || node->type.dtype == DTYPE_F64)
        return false;
    preferred_placements(node, wants_channels_last(node, context), placements);
    return context->accepts(context->library, node, placements);
}

static struct node *build_filled(struct graph *graph, const struct type *type, double value)
{
    return build_broadcast(graph, build_scalar(graph, type->dtype, value), type->rank, type->dims);
}

static struct node *drop_empty_parts(struct graph *graph, struct node *concat)
{
    struct node **parts = arena_allocate(&graph->arena, (size_t)concat->n_inputs, sizeof(struct node *));
    int n_parts = 0;
    for (int i = 0; i < concat->n_inputs; i++)
        if (type_count(&concat->inputs[i]->type))
            parts[n_parts++] = concat->inputs[i];
    return rebuild(graph, concat, parts, n_parts, NULL, NULL);
}

/* For a node that is not empty, though an operand is. */
static struct node *replace_empty_operand(struct graph *graph, struct node *node)
{
    switch (node->op) {
    case OP_CONCAT: return drop_empty_parts(graph, node);
    case OP_GATHER: return graph_fail(graph, "%s looks up an index in an empty table", node->layer->kind);
    case OP_PAD: return build_filled(graph, &node->type, node->attributes.pad.value);
    case OP_REDUCE_PRODUCT: return build_filled(graph, &node->type, 1);
    case OP_REDUCE_MIN: return build_filled(graph, &node->type, INFINITY);
    case OP_REDUCE_MAX:
    case OP_WINDOW_MAX: return build_filled(graph, &node->type, -INFINITY);
    default: return build_filled(graph, &node->type, 0);
    }
}

static void choose_library_or_loop(struct graph *graph, struct node *node, const struct pass_context *context)
{
    struct node looped = *node;
    looped.in_loop_kernel = true;
    /* The gradients' tiles need their lanes along the channels to beat cuDNN. */
    if (is_tiled_depthwise(&looped) &&
        (node->op == OP_CONV ? pass_enabled(context, "layout") : wants_channels_last(&looped, context))) {
        node->in_loop_kernel = true;
        node_explain(graph, node, "loop kernel: a depthwise convolution has no use for tensor cores");
    } else if (!library_accepts(node, context)) {
        node->in_loop_kernel = true;
        node_explain(graph, node, "loop kernel, without tensor cores: no library takes this shape and type");
    }
}

struct legalizing {
    const struct pass_context *context;
    struct map spelled;
};

static bool is_attention(const struct node *node)
{
    return op_table[node->op].attributes == ATTRIBUTES_ATTENTION;
}

static struct node *legalize_node(struct graph *graph, struct node *node, void *context)
{
    struct legalizing *legalizing = context;
    if (node_class(node) == CLASS_LEAF)
        return NULL;
    if (!type_count(&node->type)) {
        static const int64_t nothing;
        struct tensor empty = tensor_wrap(&node->type, &nothing);
        return build_constant(graph, &empty);
    }
    for (int i = 0; i < node->n_inputs; i++)
        if (!type_count(&node->inputs[i]->type))
            return replace_empty_operand(graph, node);
    if ((is_attention(node) && !is_cache_attention(node)) || node->op == OP_RESULT)
        return legalize_attention(graph, node, &legalizing->spelled, legalizing->context);
    for (int side = 0; side < 2 && node_has_8_bits(node); side++) {
        struct node *padded = pad_8_bit_factor(graph, node, side, node->inputs[side]);
        node->inputs[side] = padded ? padded : node->inputs[side];
    }
    if (op_table[node->op].attributes != ATTRIBUTES_CONV || node_has_8_bits(node) || node->in_loop_kernel ||
        (node->attributes.conv.groups > 1 &&
         (node->op == OP_CONV_FILTER ? node : node->inputs[1])->type.dims[1] == 1))
        return NULL;
    /* mpc's own kernels take only whole 16-byte words of channels, and these passes would come too late. */
    bool is_grouped = node->attributes.conv.groups > 1;
    if (!pass_enabled(legalizing->context, is_grouped ? "groups" : "pad") ||
        library_accepts(node, legalizing->context))
        return NULL;
    return (is_grouped ? regroup : pad_contraction)(graph, node, legalizing->context);
}

bool legalize_contractions(struct graph *graph, const struct pass_context *context)
{
    struct legalizing legalizing = {context};
    bool changed = graph_rewrite(graph, legalize_node, &legalizing);
    map_release(&legalizing.spelled);
    FOR_NODES (node, graph)
        if (node_class(node) == CLASS_CONTRACTION && !is_attention(node) && !node->in_loop_kernel)
            choose_library_or_loop(graph, node, context);
    return eliminate_common_subexpressions(graph, context) || changed;
}
