/* The graph of the FP32 fallback. */
#include "passes/precision/guard.h"

#include "passes/precision/saturation.h"
#include "passes/rewrite.h"

#include <math.h>
#include <stdlib.h>

/* The fallback may keep FP32 copies of this share of the weights, or of this many bytes if that is more. */
static const double exact_share = 1.0 / 64, least_exact_bytes = 16 << 10;
/* The same for all the layers before a function that large inputs saturate. */
static const double most_saturating_bytes = 8 << 20;
/* A bias this many times its layer's response to inputs of size 1 is there to cancel an offset in them. */
static const double cancelling_bias = 16;

static double narrow_weight_bytes(const struct graph *graph)
{
    double bytes = 0;
    FOR_NODES (node, graph)
        bytes += node->op == OP_CONSTANT ? (double)type_bytes(&node->type) : 0;
    return bytes;
}

static bool cancels_offset(const struct node *contraction)
{
    const struct contraction_epilogue *epilogue = node_epilogue(contraction);
    if (!epilogue || !epilogue->has_bias || contraction->inputs[2]->op != OP_CONSTANT)
        return false;
    double k = node_flops(contraction) / 2 / (double)type_count(&contraction->type);
    return tensor_range(&contraction->inputs[2]->attributes.constant.value).rms >
           cancelling_bias * sqrt(k) * tensor_range(&contraction->inputs[1]->attributes.constant.value).rms;
}

static bool has_narrow_weight(const struct node *node)
{
    return node_class(node) == CLASS_CONTRACTION && node->inputs[1]->op == OP_CONSTANT &&
           node->inputs[1]->type.dtype == DTYPE_F16;
}

/* Values that came in FP16 are exact as they are. */
static void restore_weights(const struct node *contraction)
{
    for (int i = 1; i < contraction->n_inputs; i++) {
        struct node *weight = contraction->inputs[i];
        if (weight->op == OP_CONSTANT && weight->attributes.constant.value.type.dtype != DTYPE_F16)
            widen(weight);
    }
}

/* Inputs far from zero magnify the rounding of the first weights that they meet, so those are kept exact
 * where they are small, or where the model shows that it expects such inputs. */
static void restore_first_weights(struct graph *graph)
{
    double budget = fmax(exact_share * narrow_weight_bytes(graph), least_exact_bytes);
    bool *is_deep = allocate(graph->nodes.count, sizeof *is_deep); /* behind a contraction or a table */
    FOR_NODES (node, graph) {
        bool is_contraction = node_class(node) == CLASS_CONTRACTION;
        for (int i = 0; i < node->n_inputs; i++)
            is_deep[node->id] |= is_deep[node->inputs[i]->id];
        bool is_first = !is_deep[node->id] && has_narrow_weight(node);
        is_deep[node->id] |= is_contraction || node->op == OP_GATHER;
        if (!is_first)
            continue;
        double bytes = 2 * (double)type_bytes(&node->inputs[1]->type);
        if (bytes > budget && !cancels_offset(node))
            continue;
        budget -= bytes <= budget ? bytes : 0;
        restore_weights(node);
    }
    free(is_deep);
}

/* Sums of size 1e5 saturate a tanh, and the weights' rounding then flips those that nearly cancel. Every
 * layer on the way has its part in that, so they are kept exact together or not at all. */
static void restore_saturating_weights(struct graph *graph)
{
    enum saturation *layers = find_saturating_layers(graph);
    double bytes = 0;
    FOR_NODES (node, graph)
        if (layers[node->id] && has_narrow_weight(node))
            bytes += 2 * (double)type_bytes(&node->inputs[1]->type);
    FOR_NODES (node, graph)
        if (layers[node->id] && has_narrow_weight(node) &&
            (bytes <= most_saturating_bytes || layers[node->id] == SATURATES_ALONE))
            restore_weights(node);
    free(layers);
}

/* A weight that is declared with 16 bits is exact as it is. */
static void restore_replaceable_weights(struct graph *graph)
{
    FOR_NODES (node, graph) {
        const struct node *recipe = is_replaceable(node) ? recipe_of(graph, node) : NULL;
        const struct node *base = recipe ? node_under_views(recipe) : NULL;
        if (base && (base->op != OP_CAST || base->inputs[0]->type.dtype != node->type.dtype))
            widen(node);
    }
}

struct graph *widen_graph(const struct graph *graph, bool exact_weights)
{
    struct graph *wide = graph_clone(graph);
    restore_saturating_weights(wide);
    restore_first_weights(wide);
    FOR_NODES (node, wide)
        if (node->layer->falls_back_exactly && has_narrow_weight(node))
            restore_weights(node);
    if (exact_weights)
        restore_replaceable_weights(wide);
    bool *is_output = allocate(wide->nodes.count, sizeof *is_output);
    for (size_t i = 0; i < wide->outputs.count; i++)
        is_output[node_under_views(wide->outputs.items[i].node)->id] = true;
    FOR_NODES (node, wide) {
        if (node_class(node) == CLASS_VIEW || node->op == OP_PUT)
            node->type.dtype = node->inputs[0]->type.dtype;
        else if (is_fp8_copy(node))
            node->type.dtype = DTYPE_F32;
        else if (node_class(node) != CLASS_LEAF && node->op != OP_CAST && !is_output[node->id])
            widen(node);
        if (node_multiplies(node))
            node->math = PRECISION_FP32;
        node->in_loop_kernel |= node->op == OP_CONV_FILTER;
        for (int i = 0; i < node->n_inputs; i++)
            node->in_place &= node->inputs[i]->type.dtype == node->type.dtype;
    }
    free(is_output);
    return wide;
}
