#include "passes/precision/gain.h"

#include "ir/gpu.h"
#include "passes/rewrite.h"

#include <math.h>
#include <stdlib.h>

/* What large GEMMs sustain on the reference GPU. */
static const struct gpu_rates sustained = {
    .bytes = 3e12, .fp32_flops = 40e12, .tf32_flops = 300e12, .half_flops = 600e12};

/* A GEMM that does not fill the GPU has small tiles, which fetch their operands many times. Halving those
 * saves a second on far fewer operations, up to a limit. */
static const double small_flops = 70e12, most_small_seconds = 2e-6;

/* The shares of the FP32 GEMM's rate that cuDNN's convolutions and a loop kernel reach. */
static const double conv_efficiency = 0.35, loop_efficiency = 0.2;
/* The shortest call of a library, and one step along K in a loop kernel. */
static const double library_seconds = 3e-6, loop_step_seconds = 15e-9;
/* One step of a recurrence, which is mostly latency. */
static const double recurrent_step_seconds = 1e-6;

static struct gpu_rates rates_of(const struct pass_context *context)
{
    return gpu_scale_rates(context->architecture, sustained);
}

static double launch_seconds(const struct pass_context *context)
{
    return gpu_launch_seconds(context->architecture, pass_enabled(context, "overlap"));
}

static double cast_seconds(const struct node *node, const struct pass_context *context)
{
    return launch_seconds(context) + 6 * (double)type_count(&node->type) / rates_of(context).bytes;
}

static double elements_moved(const struct node *contraction)
{
    double elements = (double)type_count(&contraction->type);
    for (int i = 0; i < factor_count(contraction); i++)
        elements += (double)type_count(&contraction->inputs[i]->type);
    return elements;
}

static double saved_by_half(const struct node *contraction, struct gpu_rates rates)
{
    double flops = node_flops(contraction);
    return fmax(flops / rates.tf32_flops - flops / rates.half_flops,
                2 * elements_moved(contraction) / rates.bytes) +
           fmin(flops / small_flops, most_small_seconds);
}

/* A last matmul, possibly behind its bias and activation, writes FP32 itself unless its rows are padded. */
static bool needs_cast(const struct graph_output *output)
{
    const struct node *node = node_under_views(output->node);
    for (int depth = 0; depth < 3 && node_class(node) == CLASS_ELEMENTWISE; depth++)
        node = node->op == OP_ADD || node->op == OP_RELU ? node_under_views(node->inputs[0]) : node;
    return !dtype_is_half(output->dtype) && node->op == OP_MATMUL && node->type.dims[node->type.rank - 1] % 8;
}

/* Only a matmul's operands count: a convolution's are rearranged in any case. */
bool half_pays(const struct graph *graph, const struct pass_context *context)
{
    bool *is_cast = allocate(graph->nodes.count, sizeof *is_cast);
    double gain = 0;
    FOR_NODES (node, graph) {
        if (node_class(node) == CLASS_CONTRACTION)
            gain += saved_by_half(node, rates_of(context));
        if (node->op == OP_RECURRENT)
            gain += node_flops(node) / (loop_efficiency * rates_of(context).fp32_flops);
        for (int i = 0; node->op == OP_MATMUL && i < node->n_inputs; i++) {
            const struct node *base = node_under_views(node->inputs[i]);
            if (base->op == OP_INPUT && !is_weight(base) && !dtype_is_half(base->type.dtype) &&
                !is_cast[base->id])
                gain -= cast_seconds(node->inputs[i], context);
            is_cast[base->id] = true;
        }
    }
    free(is_cast);
    for (size_t i = 0; i < graph->outputs.count; i++)
        if (needs_cast(&graph->outputs.items[i]))
            gain -= cast_seconds(graph->outputs.items[i].node, context);
    return gain > 0;
}

static double half_seconds(const struct node *contraction, const struct pass_context *context)
{
    struct gpu_rates rates = rates_of(context);
    return 1.5 * launch_seconds(context) +
           fmax(node_flops(contraction) / rates.half_flops, 2 * elements_moved(contraction) / rates.bytes);
}

double graph_seconds(const struct graph *graph, const struct pass_context *context)
{
    double seconds = 0;
    FOR_NODES (node, graph)
        if (node_class(node) == CLASS_CONTRACTION)
            seconds += half_seconds(node, context);
        else if (node->op == OP_RECURRENT)
            seconds += (double)node->type.dims[1] * recurrent_step_seconds;
    return seconds;
}

struct fp32_cost fp32_cost(const struct node *contraction, enum precision narrow,
                           const struct pass_context *context)
{
    struct gpu_rates rates = rates_of(context);
    double flops = node_flops(contraction), memory = 4 * elements_moved(contraction) / rates.bytes;
    double k = flops / 2 / (double)MAX(type_count(&contraction->type), 1);
    bool is_attention = op_table[contraction->op].attributes == ATTRIBUTES_ATTENTION;
    double efficiency = contraction->op == OP_MATMUL ? 1 : conv_efficiency;
    double library =
        (is_attention ? 3 : 1) * library_seconds + fmax(flops / (efficiency * rates.fp32_flops), memory);
    double loop = is_attention ? INFINITY
                               : launch_seconds(context) + k * loop_step_seconds +
                                     fmax(flops / (loop_efficiency * rates.fp32_flops), memory);
    /* 16 bits need a launch for the cast, and TF32 is a library call. */
    double narrowed = narrow == PRECISION_TF32 ? library_seconds + fmax(flops / rates.tf32_flops, memory)
                                               : launch_seconds(context) + half_seconds(contraction, context);
    return (struct fp32_cost){fmin(library, loop) - narrowed, loop < library};
}

/* The guard is one launch, and the scan of an input that a library reads is another. */
bool tf32_pays(const struct graph *graph, const struct pass_context *context)
{
    double gain = graph->mode != GRAPH_INFERENCE ? INFINITY : -2 * launch_seconds(context);
    FOR_NODES (node, graph)
        if (node_class(node) == CLASS_CONTRACTION)
            gain += fmax(fp32_cost(node, PRECISION_TF32, context).extra_seconds, 0);
    return gain > 0;
}
