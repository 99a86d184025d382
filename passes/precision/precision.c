/* Chooses how each contraction multiplies and how wide each float tensor is stored. Arithmetic inside a
 * loop kernel is FP32 whatever the widths, so a width matters only for a tensor that ends up in memory.
 *
 * A tensor is narrow only where that is safe by construction: the result of a 16-bit contraction or of a
 * norm, and what keeps such values' range (ReLU, sums of two, means, pooling). Squares, exponentials,
 * quotients, long sums and whatever comes from integers stay FP32. A contraction's operand of another width
 * gets a copy, which fusion merges into its producer. In `auto`, where c is a raw input with few features:
 *
 *     matmul(relu(matmul(c, v)), w)   ->   f16 matmul(f16 copy(relu(f32 matmul(c, v))), f16 w)
 */
#include "passes/precision/precision.h"

#include "base/map.h"
#include "ir/gpu.h"
#include "passes/pass.h"
#include "passes/precision/fp8.h"
#include "passes/precision/gain.h"
#include "passes/precision/heads.h"
#include "passes/precision/masks.h"
#include "passes/precision/ranges.h"
#include "passes/precision/raw_inputs.h"
#include "passes/rewrite.h"

#include <stdlib.h>

struct decision {
    enum precision math; /* of a contraction */
    enum dtype dtype;
    bool narrow_table; /* a gather reads a 16-bit copy of its table */
};

struct assignment {
    const struct pass_context *context;
    enum precision precision;   /* for layers that pin none; never auto */
    const struct range *ranges; /* NULL where no layer is FP16 */
    struct exactness *exact;    /* NULL unless the precision is `auto` */
    const char **fp8_obstacles; /* NULL unless it is `fp8` */
    struct decision *decisions;
    struct map n_casts;        /* by node: how many operands of contractions are it, reshaped or transposed */
    bool keeps_roundings;      /* `auto` has met a quantised model */
    const char *mask_obstacle; /* why `auto` avoids BF16; may be NULL */
    bool *feeds_contraction;   /* by id, in a training step: false for the loss and the optimizer */
};

static enum dtype storage_type(enum precision precision)
{
    return precision == PRECISION_FP16 || precision == PRECISION_FP8 ? DTYPE_F16
           : precision == PRECISION_BF16                             ? DTYPE_BF16
                                                                     : DTYPE_F32;
}

static enum precision layer_precision(const struct assignment *assignment, const struct node *node)
{
    return node->layer->pinned != PRECISION_AUTO ? node->layer->pinned : assignment->precision;
}

static bool stays_exact(const struct assignment *assignment, const struct node *node)
{
    bool pinned_in_model = node->layer->pinned != PRECISION_AUTO && !node->layer->pin_reason;
    return assignment->exact && assignment->exact[node->id].reason && !pinned_in_model;
}

static bool joins_states(const struct node *node)
{
    return node->op == OP_CONCAT && node_is_live_weight(node->inputs[0]) &&
           node_is_live_weight(node->inputs[node->n_inputs - 1]);
}

static struct range range_in(const struct assignment *assignment, const struct node *node, enum dtype dtype)
{
    if (dtype != DTYPE_F16 || !assignment->ranges)
        return (struct range){RISK_NONE, 0};
    node = node_under_views(node);
    for (int i = 0; joins_states(node) && i < node->n_inputs; i++)
        if (assignment->ranges[node->inputs[i]->id].risk)
            return assignment->ranges[node->inputs[i]->id];
    return assignment->ranges[node->id];
}

static enum dtype stored(const struct assignment *assignment, const struct node *node)
{
    return assignment->decisions[node->id].dtype;
}

/* The fp8 pass narrows the factors, and explains that. */
static enum precision choose_fp8(const struct assignment *assignment, struct graph *graph, struct node *node)
{
    const char *obstacle = assignment->fp8_obstacles[node->id];
    if (obstacle || !pass_enabled(assignment->context, "fp8")) {
        node_explain(graph, node, "fp16: %s", obstacle ? obstacle : "the fp8 pass is disabled");
        return PRECISION_FP16;
    }
    node->largest_input = range_in(assignment, node->inputs[0], DTYPE_F16).magnitude;
    node->input_means = assignment->ranges[node->id].input_means;
    return PRECISION_FP8;
}

static enum precision choose_math(const struct assignment *assignment, struct graph *graph, struct node *node)
{
    enum precision math = layer_precision(assignment, node);
    if (stays_exact(assignment, node)) {
        node->in_loop_kernel = assignment->exact[node->id].in_loop_kernel;
        node_explain(graph, node, "fp32: %s", assignment->exact[node->id].reason);
        if (node->in_loop_kernel)
            node_explain(graph, node, "loop kernel: at this size that is faster than a library call");
        return PRECISION_FP32;
    }
    for (int i = 0; i <= factor_count(node); i++) {
        const struct node *tensor = i < factor_count(node) ? node->inputs[i] : node;
        struct range range = range_in(assignment, tensor, storage_type(math));
        if (!range.risk || range.risk == RISK_OFFSET || range.risk == RISK_TANH_FORM ||
            range.risk == RISK_SHARP || (range.risk == RISK_AMPLIFIED && tensor != node))
            continue;
        const char *what = tensor == node                                ? "result"
                           : node_under_views(tensor)->op == OP_CONSTANT ? "weight"
                                                                         : "input";
        if (range.risk == RISK_AMPLIFIED)
            node_explain(graph, node,
                         "tf32: a later factor beyond FP16's range would magnify what FP16 loses");
        else
            node_explain(graph, node, "tf32: its %s %s %.3g, too %s for FP16", what,
                         range.risk == RISK_LARGE ? "reaches" : "is typically", range.magnitude,
                         range.risk == RISK_LARGE ? "large" : "small");
        return PRECISION_TF32;
    }
    if (assignment->fp8_obstacles && node->layer->pinned == PRECISION_AUTO)
        return choose_fp8(assignment, graph, node);
    const char *why =
        node->layer->pinned != PRECISION_AUTO
            ? (node->layer->pin_reason ? node->layer->pin_reason : "pinned in the model")
        : assignment->context->precision != PRECISION_AUTO ? "as asked for"
        : assignment->keeps_roundings
            ? "the model is quantised, and a further rounding would move its values to other codes"
        : assignment->mask_obstacle                            ? assignment->mask_obstacle
        : math == PRECISION_FP16 && graph_has_gradients(graph) ? "this GPU has no BF16, so the loss is scaled"
        : math == PRECISION_FP16                               ? "its weights and probed activations fit"
        : math == PRECISION_BF16 ? "it has FP32's range, so training needs no loss scaling"
        : graph->mode != GRAPH_INFERENCE && !gpu_has(assignment->context->architecture, GPU_BF16)
            ? "this GPU has no BF16, and the weights may outgrow FP16"
        : math == PRECISION_FP32 ? "the model is so small that narrowing would save less than its guard costs"
                                 : "casts would cost more than 16 bits save in this model";
    node_explain(graph, node, "%s: %s", precision_name(math), why);
    return math;
}

static bool weight_fits(const struct assignment *assignment, const struct node *node, enum dtype half)
{
    return is_weight(node) && range_in(assignment, node, half).risk != RISK_LARGE &&
           !holds_large_integers(node_under_views(node), half);
}

/* Every float operand is narrow or a constant that fits, and one of them is narrow. */
static bool operands_are_narrow(const struct assignment *assignment, const struct node *node, enum dtype half)
{
    bool any = false;
    for (int i = 0; i < node->n_inputs; i++) {
        const struct node *operand = node->inputs[i];
        if (stored(assignment, operand) == half)
            any = true;
        else if (dtype_is_float(operand->type.dtype) && !weight_fits(assignment, operand, half))
            return false;
    }
    return any;
}

/* A narrow value or a sum of such, times a moderate constant or a gate. */
static bool is_scaled_narrow(const struct assignment *assignment, const struct node *value,
                             const struct node *factor, enum dtype half)
{
    value = node_under_views(value);
    factor = node_under_views(factor);
    if (factor->op == OP_SIGMOID || factor->op == OP_TANH)
        return stored(assignment, value) == half;
    if (!is_weight(factor) || range_in(assignment, factor, half).risk)
        return false;
    bool sum = value->op == OP_REDUCE_SUM || value->op == OP_WINDOW_SUM;
    return stored(assignment, sum ? value->inputs[0] : value) == half;
}

/* Gradients are narrow as activations are, though they are products of several tensors. */
static bool is_narrow_in_training(const struct assignment *assignment, const struct node *node,
                                  enum dtype half)
{
    bool is_product = node->op == OP_MUL && node->inputs[0] != node->inputs[1];
    if (!is_product && node->op != OP_ADD && node->op != OP_SUB && node->op != OP_WINDOW_SPREAD &&
        node->op != OP_GELU_SLOPE && node->op != OP_GELU_TANH_SLOPE)
        return false;
    for (int i = 0; i < node->n_inputs; i++)
        if (stored(assignment, node->inputs[i]) == half &&
            (node->op == OP_WINDOW_SPREAD || type_same_shape(&node->inputs[i]->type, &node->type)))
            return true;
    return false;
}

static bool can_be_narrow(const struct assignment *assignment, const struct node *node, enum dtype half)
{
    if ((assignment->feeds_contraction && !assignment->feeds_contraction[node->id]) ||
        (assignment->exact && assignment->exact[node->id].feeds_exact))
        return false;
    if (assignment->feeds_contraction && is_narrow_in_training(assignment, node, half))
        return true;
    switch (node->op) {
    case OP_NORMALIZE: return true;
    case OP_MUL:
        return is_scaled_narrow(assignment, node->inputs[0], node->inputs[1], half) ||
               is_scaled_narrow(assignment, node->inputs[1], node->inputs[0], half);
    case OP_DIV:
        return node_under_views(node->inputs[1])->op == OP_CONSTANT &&
               is_scaled_narrow(assignment, node->inputs[0], node->inputs[1], half);
    case OP_PAD: return node->attributes.pad.value == 0 && operands_are_narrow(assignment, node, half);
    case OP_COPY:
    case OP_NEG:
    case OP_ABS:
    case OP_RELU:
    case OP_GELU:
    case OP_GELU_TANH:
    case OP_SIGMOID:
    case OP_TANH:
    case OP_ADD:
    case OP_SUB:
    case OP_MAXIMUM:
    case OP_MINIMUM:
    case OP_WHERE:
    case OP_CONCAT:
    case OP_GATHER:
    case OP_REDUCE_MAX:
    case OP_REDUCE_MIN:
    case OP_WINDOW_MAX: return operands_are_narrow(assignment, node, half);
    default: return false;
    }
}

/* Rows of features, as in an embedding. Large values may be integers held in floats. */
static bool is_narrow_table(const struct node *table, enum dtype half)
{
    if (table->op != OP_CONSTANT || table->type.rank < 2 || !dtype_is_half(half))
        return false;
    struct tensor_range range = tensor_range(&table->attributes.constant.value);
    return range.largest < 256 && range.rms > 1e-4;
}

/* The states stay FP32, since they add up over the steps. */
static struct decision decide_recurrence(const struct assignment *assignment, struct graph *graph,
                                         struct node *node)
{
    enum precision math =
        node->type.dtype == DTYPE_F64 ? PRECISION_FP32 : choose_math(assignment, graph, node);
    /* The instruction that its kernels use came with BF16. */
    node->in_loop_kernel = !gpu_has(assignment->context->architecture, GPU_BF16);
    if (math == PRECISION_TF32)
        node_explain(graph, node, "fp32: a recurrence has no kernel for TF32");
    return (struct decision){math == PRECISION_TF32 ? PRECISION_FP32 : math,
                             dtype_promote(node->type.dtype, DTYPE_F32)};
}

static struct decision decide(const struct assignment *assignment, struct graph *graph, struct node *node)
{
    enum dtype dtype = node->type.dtype, half = storage_type(layer_precision(assignment, node));
    if (node_class(node) == CLASS_VIEW || node->op == OP_PUT ||
        (node->op == OP_RESULT && node->inputs[0]->op == OP_ATTENTION_BACKWARD))
        return (struct decision){.dtype = stored(assignment, node->inputs[0])};
    if (node_has_8_bits(node))
        return (struct decision){dtype_is_float(dtype) ? PRECISION_FP8 : PRECISION_INT8, dtype};
    if (node->op == OP_RECURRENT)
        return decide_recurrence(assignment, graph, node);
    if (!dtype_is_float(dtype) || dtype == DTYPE_F64 || node_class(node) == CLASS_LEAF ||
        node->op == OP_CAST || (dtype_is_fp8(dtype) && node_class(node) != CLASS_CONTRACTION))
        return (struct decision){
            .math = node_class(node) == CLASS_CONTRACTION ? PRECISION_FP32 : PRECISION_AUTO, .dtype = dtype};
    if (node_class(node) == CLASS_CONTRACTION) {
        enum precision math = choose_math(assignment, graph, node);
        return (struct decision){.math = math, .dtype = storage_type(math)};
    }
    if (node->op == OP_GATHER && is_narrow_table(node->inputs[0], half))
        return (struct decision){.dtype = half, .narrow_table = true};
    if (range_in(assignment, node, half).risk == RISK_TANH_FORM)
        node_explain(graph, node,
                     "GELU stays exact: on the sample, the tanh form would add much of the error");
    bool narrow = dtype_is_half(half) && !range_in(assignment, node, half).risk &&
                  can_be_narrow(assignment, node, half);
    return (struct decision){.dtype = narrow ? half : DTYPE_F32};
}

/* From a regression head to the loss. This comes last, so that the difference from the target stays narrow.
 */
static void widen_estimates(struct assignment *assignment, const struct graph *graph)
{
    bool *is_estimate = find_estimates(graph);
    FOR_NODES (node, graph) {
        enum dtype *dtype = &assignment->decisions[node->id].dtype;
        if (node_class(node) == CLASS_VIEW)
            *dtype = stored(assignment, node->inputs[0]);
        else if (is_estimate[node->id] && node->op != OP_MATMUL && node->op != OP_CAST)
            *dtype = dtype_promote(*dtype, DTYPE_F32);
    }
    free(is_estimate);
}

static const struct node *under_rearrangements(const struct node *x)
{
    while (x->op == OP_TRANSPOSE || x->op == OP_RESHAPE)
        x = x->inputs[0];
    return x;
}

static void count_casts(struct assignment *assignment, const struct node *node)
{
    for (int i = 0; node->op == OP_MATMUL && i < factor_count(node); i++) {
        const struct node *x = under_rearrangements(node->inputs[i]);
        if (stored(assignment, x) == stored(assignment, node) || is_weight(x))
            continue;
        void **count = map_slot(&assignment->n_casts, &x, sizeof(struct node *));
        if (!*count)
            *count = arena_allocate(&assignment->n_casts.keys, 1, sizeof(int));
        ++*(int *)*count;
    }
}

/* What is read both ways round gets one copy for both: joined weights, the caller's, and a wide gradient. */
static struct node *convert_operand(const struct assignment *assignment, struct graph *graph, struct node *x,
                                    enum dtype dtype)
{
    const struct node *base = under_rearrangements(x);
    const int *n_casts = map_get(&assignment->n_casts, &base, sizeof(struct node *));
    bool is_shared_weight =
        x->op == OP_TRANSPOSE && (joins_states(x->inputs[0]) || x->inputs[0]->role == INPUT_PARAMETER);
    if (x == base || !(is_shared_weight || (n_casts && *n_casts > 1)))
        return build_copy(graph, x, dtype);
    struct node *copy = convert_operand(assignment, graph, x->inputs[0], dtype);
    return x->op == OP_TRANSPOSE ? build_transpose(graph, copy, x->attributes.transpose.axes)
                                 : build_reshape(graph, copy, x->type.rank, x->type.dims);
}

static struct node *apply_decision(struct graph *graph, struct node *node, void *context)
{
    const struct assignment *assignment = context;
    struct decision decision = assignment->decisions[node->id];
    node->type.dtype = decision.dtype;
    node->math = decision.math;
    if (node_has_8_bits(node))
        return NULL;
    if (node->op == OP_RECURRENT && dtype_is_half(storage_type(node->math)) &&
        node->inputs[1]->type.dtype != storage_type(node->math)) {
        struct node *matrix = convert_operand(assignment, graph, node->inputs[1], storage_type(node->math));
        node->inputs[1] = matrix ? matrix : node->inputs[1];
    }
    int n_converted = node_class(node) == CLASS_CONTRACTION ? factor_count(node) : decision.narrow_table;
    int keep = op_table[node->op].attributes == ATTRIBUTES_ATTENTION ? attention_keep_index(node) : 0;
    for (int i = 0; i < node->n_inputs; i++) {
        if ((i >= n_converted && (!keep || i != keep)) || node->inputs[i]->type.dtype == decision.dtype)
            continue;
        if (assignment->context->eager) { /* a cast is a layer of its own there */
            struct layer *cast = arena_copy(&graph->arena, node->layer, sizeof *cast);
            cast->kind = "cast";
            graph->layer = cast;
        }
        struct node *copy = convert_operand(assignment, graph, node->inputs[i], decision.dtype);
        node->inputs[i] = copy ? copy : node->inputs[i];
    }
    return NULL;
}

static enum precision automatic_precision(const struct graph *graph, const struct pass_context *context)
{
    if (!pass_agree(context, "half pays", 0, 0, half_pays(graph, context)))
        return pass_agree(context, "tf32 pays", 0, 0, tf32_pays(graph, context)) ? PRECISION_TF32
                                                                                 : PRECISION_FP32;
    if (graph->mode != GRAPH_INFERENCE && gpu_has(context->architecture, GPU_BF16))
        return PRECISION_BF16;
    /* Inference has its guard, and a training step its checks, but nothing would catch another graph's
     * overflow. */
    return graph->mode == GRAPH_INFERENCE || graph->mode == GRAPH_TRAINING ? PRECISION_FP16 : PRECISION_FP32;
}

static struct assignment open_assignment(const struct graph *graph, const struct pass_context *context)
{
    struct assignment assignment = {context,
                                    pass_enabled(context, "precision") ? context->precision : PRECISION_FP32};
    if (assignment.precision == PRECISION_FP8) {
        assignment.precision = PRECISION_FP16;
    } else if (assignment.precision == PRECISION_AUTO && graph_quantizes(graph)) {
        assignment.precision = PRECISION_FP32;
        assignment.keeps_roundings = true;
    } else if (assignment.precision == PRECISION_AUTO) {
        assignment.precision = automatic_precision(graph, context);
        assignment.mask_obstacle =
            assignment.precision == PRECISION_BF16 ? mask_obstacle(graph, context) : NULL;
        if (assignment.mask_obstacle)
            assignment.precision = PRECISION_TF32;
        assignment.exact = find_exact_contractions(graph, assignment.precision, context);
    }
    return assignment;
}

bool *foresee_fp32_layers(const struct graph *graph, const struct pass_context *context)
{
    struct pass_context alone = *context; /* a forecast binds no other shape of the plan */
    alone.agreed = NULL;
    alone.ranges = NULL; /* they are by the ids of a later graph */
    struct assignment assignment = open_assignment(graph, &alone);
    bool *is_fp32 = allocate(graph->nodes.count, sizeof *is_fp32);
    FOR_NODES (node, graph)
        is_fp32[node->id] =
            stays_exact(&assignment, node) || layer_precision(&assignment, node) == PRECISION_FP32;
    free(assignment.exact);
    return is_fp32;
}

bool assign_precision(struct graph *graph, const struct pass_context *context)
{
    struct assignment assignment = open_assignment(graph, context);
    if (pass_enabled(context, "precision") && context->precision == PRECISION_FP8)
        assignment.fp8_obstacles = find_fp8_obstacles(graph, context->ranges);
    bool any_fp16 = false;
    FOR_NODES (node, graph)
        any_fp16 |= layer_precision(&assignment, node) == PRECISION_FP16;
    struct range *weight_ranges = any_fp16 && !context->ranges ? find_weight_ranges(graph) : NULL;
    assignment.ranges = context->ranges ? context->ranges : weight_ranges;
    assignment.feeds_contraction = graph_has_gradients(graph) ? find_contraction_feeders(graph) : NULL;
    assignment.decisions = allocate(graph->nodes.count, sizeof *assignment.decisions);
    FOR_NODES (node, graph)
        assignment.decisions[node->id] = decide(&assignment, graph, node);
    if (assignment.exact)
        widen_estimates(&assignment, graph);
    FOR_NODES (node, graph)
        count_casts(&assignment, node);
    graph_rewrite(graph, apply_decision, &assignment);
    if (context->precision == PRECISION_AUTO && assignment.precision == PRECISION_BF16 &&
        graph_has_gradients(graph))
        refuse_magnifying_rows(graph);
    map_release(&assignment.n_casts);
    free(assignment.decisions);
    free(weight_ranges);
    free(assignment.exact);
    free((void *)assignment.fp8_obstacles);
    free(assignment.feeds_contraction);
    eliminate_common_subexpressions(graph, context);
    return true;
}
