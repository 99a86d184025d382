/* The quantize pass: with --quantize, stores the constant weights of matmuls in 8 or 4 bits. It rounds to
 * nearest, with a scale for each output channel or for each group along its depth. Requires the weights in
 * their final shape.
 *
 *     matmul(x, w)   ->   matmul(x, transpose(dequantize(q, scales, zeros)))
 *
 * 8 bits are symmetric. 4 bits have so few levels that each group also gets a zero point. A table that is
 * tied to such a weight reads the same bytes. */
#include "ir/quantize.h"
#include "base/map.h"
#include "ir/tensor/rounding.h"
#include "passes/pass.h"
#include "passes/rewrite.h"

#include <float.h>

/* A smaller weight is read in one go whatever its width. */
enum { FEWEST_WEIGHTS = 4096 };

struct quantizing {
    const struct pass_context *context;
    struct map roundings; /* by the source's data and layout */
};

/* The largest group up to the one asked for that divides the depth into what a kernel loads, if there is one.
 */
static int64_t choose_group(struct weight_format format, int64_t depth)
{
    int64_t load = 128 / dtype_bits(format.dtype);
    if (!format.group || format.group >= depth)
        return depth;
    for (int64_t group = format.group; format.group % load == 0 && group; group -= load)
        if (depth % group == 0)
            return group;
    return format.group;
}

/* Groups have many scales, so theirs take 16 bits where those hold them well. */
static enum dtype scale_type(enum dtype dtype, struct tensor_range range, bool has_groups)
{
    bool fits = range.largest < LARGEST_FP16 && range.rms / dtype_table[dtype].highest >= 0x1p-14;
    return has_groups && fits ? DTYPE_F16 : DTYPE_F32;
}

/* The source has the depth last. NULL if it stays wide. */
static struct rounding *round_weight(struct graph *graph, struct quantizing *quantizing,
                                     const struct tensor *source)
{
    struct weight_format format = quantizing->context->weights;
    struct diag *diag = quantizing->context->diag;
    struct tensor_range range = tensor_range(source);
    if (range.has_infinity || range.has_nan || range.largest > FLT_MAX / 2)
        return NULL;
    int64_t columns = source->type.dims[0], depth = source->type.dims[1];
    struct rounding job = {*source, .group = choose_group(format, depth)};
    struct type values = {format.dtype, 2, {columns, depth}},
                zeros = {format.dtype, 2, {columns, divide_up(depth, job.group)}};
    struct type scales = zeros;
    scales.dtype = scale_type(format.dtype, range, job.group < depth);
    job.values = tensor_wrap(&values, NULL);
    if (!tensor_allocate_weight(&job.scales, &scales, &graph->arena, diag) ||
        (dtype_bits(format.dtype) < 8 && !tensor_allocate_weight(&job.zeros, &zeros, &graph->arena, diag)))
        return NULL;
    rounding_find_scales(&job);
    struct rounding *kept = arena_copy(&graph->arena, &job, sizeof job);
    return tensor_derive(&kept->values, rounding_write_values, kept, &graph->arena, diag) ? kept : NULL;
}

static struct rounding **rounding_of(struct quantizing *quantizing, const struct tensor *source)
{
    int64_t key[] = {(int64_t)(intptr_t)source->data,
                     source->type.dtype,
                     source->type.dims[0],
                     source->type.dims[1],
                     source->strides[0],
                     source->strides[1]};
    return (struct rounding **)map_slot(&quantizing->roundings, key, sizeof key);
}

static struct tensor by_columns(const struct node *weight)
{
    const struct tensor *value = &weight->attributes.constant.value;
    return (struct tensor){{value->type.dtype, 2, {value->type.dims[1], value->type.dims[0]}},
                           {value->strides[1], value->strides[0]},
                           value->data};
}

static bool takes_narrow_weight(const struct node *node)
{
    const struct node *weight = node->op == OP_MATMUL && !node->in_loop_kernel ? node->inputs[1] : NULL;
    return weight && is_fixed_constant(weight) && weight->type.rank == 2 &&
           type_count(&weight->type) >= FEWEST_WEIGHTS &&
           (weight->type.dtype == DTYPE_F32 || dtype_is_half(weight->type.dtype)) &&
           (node->layer->pinned == PRECISION_AUTO || node->layer->pin_reason);
}

/* [columns, depth] */
static struct node *build_rounded(struct graph *graph, const struct rounding *rounding, enum dtype dtype)
{
    struct quantization by = {build_constant(graph, &rounding->scales),
                              rounding->zeros.data ? build_constant(graph, &rounding->zeros) : NULL, 1,
                              rounding->group};
    struct node *wide = build_dequantize(graph, build_constant(graph, &rounding->values), by);
    for (struct node *node = wide; node; node = node_class(node) == CLASS_VIEW ? node->inputs[0] : NULL)
        node->type.dtype = dtype;
    return wide;
}

static struct node *quantize_node(struct graph *graph, struct node *node, void *context)
{
    struct quantizing *quantizing = context;
    bool is_table =
        node->op == OP_GATHER && is_fixed_constant(node->inputs[0]) && node->inputs[0]->type.rank == 2;
    if (!is_table && !takes_narrow_weight(node))
        return NULL;
    struct node **weight = &node->inputs[!is_table];
    struct tensor source = is_table ? (*weight)->attributes.constant.value : by_columns(*weight);
    const struct rounding *rounding = *rounding_of(quantizing, &source);
    if (!rounding)
        return NULL;
    struct node *wide = build_rounded(graph, rounding, (*weight)->type.dtype);
    wide = is_table ? wide : build_swap_axes(graph, wide, 0, 1);
    if (wide) {
        *weight = wide;
        node_explain(graph, node, "%s weights, with a scale for every %lld: as asked for",
                     dtype_name(rounding->values.type.dtype), (long long)rounding->group);
    }
    return NULL;
}

bool quantize_weights(struct graph *graph, const struct pass_context *context)
{
    if (!context->weights.narrows)
        return false;
    struct quantizing quantizing = {context};
    FOR_NODES (node, graph) {
        if (!takes_narrow_weight(node) || diag_failed(context->diag))
            continue;
        struct tensor source = by_columns(node->inputs[1]);
        if (!*rounding_of(&quantizing, &source)) {
            struct rounding *rounding = round_weight(graph, &quantizing, &source);
            *rounding_of(&quantizing, &source) = rounding;
        }
    }
    bool changed = graph_rewrite(graph, quantize_node, &quantizing);
    if (!changed)
        diag_warning(context->diag,
                     "--quantize found no constant float weights of a matmul that are large enough");
    map_release(&quantizing.roundings);
    return changed;
}
