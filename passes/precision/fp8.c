/* The fp8 pass: gives E4M3 factors to the contractions that the precision pass has marked. Until here they
 * are FP16 ones, so they have their epilogues and are merged.
 *
 *     matmul(x, w, bias)   ->   matmul(e4m3 copy(x / sx), quantize(w, sw), bias, sx sw) with the flag rescale
 *
 * A convolution without padding takes x / sx less each channel's mean on the sample, its *centre*. The
 * smaller values round more finely, and the bias makes up for the rest.
 *
 * Each tensor has one scale, since a float's relative error does not depend on it. Like a 16-bit copy, that
 * of the input fuses into its producer, is watched by the guard, and is wide in the guard's fallback. */
#include "passes/precision/fp8.h"

#include "ir/quantize.h"
#include "ir/reference/evaluate.h"
#include "passes/pass.h"
#include "passes/precision/guard.h"
#include "passes/rewrite.h"

#include <math.h>
#include <stdlib.h>

enum { WORD = 16 };
/* A convolution of fewer channels is bound by memory more than by arithmetic. It is also early in its
 * network, where the channels vary little around their means and roundings do the most harm. */
enum { FEWEST_CONV_CHANNELS = 128 };
/* Other inputs may be this many times the sample's before the guard steps in. */
static const double headroom = 4;
/* A first or last layer with less of the work is not worth its error, which no other layer averages out. */
static const double minor_share = 0.02;
/* Nor is any layer with under this part of the average one's work. */
static const double negligible_part = 1.0 / 32;
/* On faint inputs a layer gives its bias alone, so a correction beyond this share of it would spoil them. */
static const double largest_correction = 0.2;

bool graph_quantizes(const struct graph *graph)
{
    FOR_NODES (node, graph)
        if (node->op == OP_QUANTIZE || node_has_8_bits(node))
            return true;
    return false;
}

int summed_axis(const struct node *contraction, int side)
{
    return contraction->op == OP_CONV ? 1 : contraction->inputs[side]->type.rank - 1 - side;
}

struct node *pad_8_bit_factor(struct graph *graph, const struct node *contraction, int side,
                              struct node *factor)
{
    int axis = summed_axis(contraction, side);
    int64_t size = contraction->inputs[side]->type.dims[axis];
    return build_pad(graph, factor, axis, 0, round_up(size, WORD) - size, 0);
}

/* A constant, or a weight that a file has in FP8. */
static bool is_fixed_weight(const struct node *weight)
{
    while (weight->op == OP_COPY || node_class(weight) == CLASS_VIEW)
        weight = weight->inputs[0];
    return is_quantized_weight(weight) ? dtype_is_fp8(weight->inputs[0]->type.dtype)
                                       : is_fixed_constant(weight);
}

static const char *find_obstacle(const struct node *node, const struct range *ranges)
{
    if (node->op != OP_MATMUL && node->op != OP_CONV)
        return "only GEMMs and forward convolutions take FP8";
    if (node->op == OP_CONV && node->attributes.conv.groups > 1)
        return "no FP8 kernel takes groups";
    if (!is_fixed_weight(node->inputs[1]))
        return "FP8 is for a product with a constant weight";
    if (node->inputs[0]->type.dims[summed_axis(node, 0)] < WORD)
        return "it has fewer than 16 input channels";
    if (node->op == OP_CONV && node->inputs[0]->type.dims[1] < FEWEST_CONV_CHANNELS)
        return "with fewer than 128 input channels, a convolution gains too little for FP8's error";
    if (!ranges || !(ranges[node_under_views(node->inputs[0])->id].magnitude > 0))
        return "the sample gives no scale for its input";
    return NULL;
}

const char **find_fp8_obstacles(const struct graph *graph, const struct range *ranges)
{
    const char **obstacles = allocate(graph->nodes.count, sizeof *obstacles);
    bool *feeds = find_contraction_feeders(graph), *follows = allocate(graph->nodes.count, sizeof *follows);
    double flops = 0, n_layers = 0;
    FOR_NODES (node, graph)
        flops += node_flops(node), n_layers += node_multiplies(node);
    FOR_NODES (node, graph) {
        for (int i = 0; i < node->n_inputs; i++)
            follows[node->id] |= follows[node->inputs[i]->id] || node_multiplies(node->inputs[i]) ||
                                 node->inputs[i]->op == OP_GATHER;
        obstacles[node->id] = node_multiplies(node) ? find_obstacle(node, ranges) : NULL;
        if (!obstacles[node->id] && !(feeds[node->id] && follows[node->id]) &&
            node_flops(node) < minor_share * flops)
            obstacles[node->id] = "a first or last layer with so little of the work is not worth FP8's error";
        if (!obstacles[node->id] && node_flops(node) * n_layers < negligible_part * flops)
            obstacles[node->id] = "a layer with so little of the work is not worth FP8's error";
    }
    free(follows);
    free(feeds);
    return obstacles;
}

static bool evaluate_constant(const struct node *node, struct arena *arena, struct tensor *value,
                              struct diag *diag)
{
    struct tensor operands[3];
    for (int i = 0; i < node->n_inputs; i++)
        if (!evaluate_constant(node->inputs[i], arena, &operands[i], diag))
            return false;
    if (node->op == OP_CONSTANT || node->op == OP_COPY) {
        *value = node->n_inputs ? operands[0] : node->attributes.constant.value;
        return true;
    }
    if (node_class(node) == CLASS_VIEW && evaluate_view(node, operands, value))
        return true;
    bool evaluated = evaluate_node(node, operands, value, diag);
    arena_adopt(arena, value->data, free);
    return evaluated;
}

struct narrowing {
    const struct pass_context *context;
    bool *is_centred;  /* by old id */
    bool *input_fades; /* the same */
};

/* The root of the mean square. 0 for none, and infinity for one that is not known. */
static double bias_level(const struct node *contraction)
{
    int index = node_operands(contraction).bias;
    const struct node *bias = index ? contraction->inputs[index] : NULL;
    return !bias                     ? 0
           : bias->op == OP_CONSTANT ? tensor_range(&bias->attributes.constant.value).rms
                                     : INFINITY;
}

/* The nodes whose first operand may shrink with the model's inputs, since no norm or bias lies between. */
static bool *find_fading_inputs(const struct graph *graph)
{
    bool *input_fades = allocate(2 * graph->nodes.count, sizeof(bool)),
         *fades = input_fades + graph->nodes.count;
    FOR_NODES (node, graph) {
        input_fades[node->id] = node->n_inputs && fades[node->inputs[0]->id];
        fades[node->id] = node->op == OP_INPUT && dtype_is_float(node->type.dtype);
        if (node->op == OP_NORMALIZE ||
            ((node->op == OP_MATMUL || node->op == OP_CONV) && bias_level(node) > 0))
            continue;
        for (int i = 0; i < node->n_inputs; i++)
            fades[node->id] |= fades[node->inputs[i]->id];
    }
    return input_fades;
}

/* Padding would stand for the centre, and not for zero. A result that fades would drown in the centre's
 * rounding. */
static bool can_centre(const struct node *node, bool input_fades)
{
    const struct conv_attributes *conv = &node->attributes.conv;
    return node->op == OP_CONV && node->input_means && conv->epilogue.has_bias &&
           !(input_fades && bias_level(node) == 0) && !conv->before[0] && !conv->before[1] &&
           !conv->after[0] && !conv->after[1];
}

/* All FP8 readers of a tensor agree, so that they share one copy. */
static bool *find_centred(const struct graph *graph, const bool *input_fades)
{
    bool *is_centred = allocate(2 * graph->nodes.count, sizeof(bool)),
         *refuses = is_centred + graph->nodes.count;
    FOR_NODES (node, graph)
        if (node->math == PRECISION_FP8 && !can_centre(node, input_fades[node->id]))
            refuses[node->inputs[0]->id] = true;
    FOR_NODES (node, graph)
        is_centred[node->id] = node->math == PRECISION_FP8 && !refuses[node->inputs[0]->id];
    return is_centred;
}

static double input_scale(const struct node *node)
{
    return exp2(ceil(log2(headroom * node->largest_input / dtype_table[DTYPE_E4M3].highest)));
}

/* Of the scaled input. They are E4M3 numbers, so that a ReLU's zeros stay exact. */
static struct tensor find_centres(struct graph *graph, const struct node *conv)
{
    struct type type = {DTYPE_F32, 4, {1, conv->inputs[0]->type.dims[1], 1, 1}};
    float *values = arena_allocate(&graph->arena, (size_t)type.dims[1], sizeof *values);
    for (int64_t i = 0; i < MIN(type.dims[1], conv->input_means->count); i++) {
        struct tensor code = tensor_wrap(&(struct type){DTYPE_E4M3}, &(uint8_t){0});
        tensor_fill(&code, conv->input_means->values[i] / input_scale(conv));
        values[i] = (float)tensor_float_at(&code, 0);
    }
    return tensor_wrap(&type, values);
}

/* The weights' roundings shift each output channel by their product with the mean input. Unlike noise, no
 * later pooling averages that out, so the bias takes it back. `centres` may be NULL. */
static struct node *correct_bias(struct graph *graph, const struct node *node, const struct tensor *weight,
                                 const struct tensor *codes, float scale, const float *centres,
                                 bool input_fades)
{
    float unit = (float)input_scale(node);
    const struct channel_means *means = node->input_means;
    bool is_conv = node->op == OP_CONV;
    struct type type = {DTYPE_F32, 1, {node->type.dims[channel_axis(node)]}}, wide = weight->type;
    wide.dtype = DTYPE_F32;
    int64_t count = type_count(&wide), channels = wide.dims[is_conv], taps = count / channels / type.dims[0];
    float *shifts = arena_allocate(&graph->arena, (size_t)type.dims[0], sizeof *shifts);
    float *exact = allocate(2 * (size_t)count, sizeof *exact), *rounded = exact + count;
    struct tensor copies[] = {tensor_wrap(&wide, exact), tensor_wrap(&wide, rounded)};
    tensor_copy(&copies[0], weight);
    tensor_copy(&copies[1], codes);
    float *errors = allocate((size_t)type.dims[0], sizeof *errors);
    for (int64_t i = 0; i < count; i++) {
        int64_t channel = is_conv ? i / taps % channels : i / type.dims[0];
        int64_t output = is_conv ? i / taps / channels : i % type.dims[0];
        if (channel >= means->count) /* padding */
            continue;
        errors[output] += (exact[i] - scale * rounded[i]) * means->values[channel];
        shifts[output] += centres ? scale * rounded[i] * unit * centres[channel] : 0;
    }
    struct tensor value = tensor_wrap(&type, errors);
    if (!input_fades || tensor_range(&value).rms <= largest_correction * bias_level(node))
        for (int64_t i = 0; i < type.dims[0]; i++)
            shifts[i] += errors[i];
    free(errors);
    free(exact);
    value = tensor_wrap(&type, shifts);
    struct node *bias = node->inputs[node_operands(node).bias];
    return build_copy(graph, build_binary(graph, OP_ADD, bias, build_constant(graph, &value)),
                      bias->type.dtype);
}

/* Replaces the weight among the operands with codes, whose largest magnitude is E4M3's, and corrects the
 * bias. False if it has no such codes, or after an error. */
static bool quantize_weight(struct graph *graph, const struct node *node, const float *centres,
                            bool input_fades, struct node **operands, float *scale, struct diag *diag)
{
    const struct node *weight = node->inputs[1];
    struct arena scratch = {0};
    struct tensor values[3], exact = {0}, codes;
    struct tensor_range range = {0};
    if (evaluate_constant(weight, &scratch, &values[0], diag))
        range = tensor_range(&values[0]);
    *scale = (float)(range.largest / dtype_table[DTYPE_E4M3].highest);
    values[1] = tensor_wrap(&(struct type){DTYPE_F32}, scale);
    values[2] = tensor_wrap(&(struct type){DTYPE_F32}, &(float){0});
    struct node model = {OP_QUANTIZE, .type = weight->type, .n_inputs = 3};
    model.type.dtype = DTYPE_E4M3;
    bool made = isnormal(*scale) && !range.has_infinity && evaluate_node(&model, values, &exact, diag) &&
                tensor_allocate_weight(&codes, &model.type, &graph->arena, diag);
    if (made)
        tensor_copy(&codes, &exact);
    int bias = node_operands(node).bias;
    if (made && bias && node->input_means && (node->op == OP_CONV || weight->type.rank == 2))
        operands[bias] = correct_bias(graph, node, &values[0], &codes, *scale, centres, input_fades);
    operands[1] = made ? build_constant(graph, &codes) : NULL;
    free(exact.data);
    arena_release(&scratch);
    return operands[1];
}

static struct node *with_fp8_factors(struct graph *graph, const struct node *node,
                                     const struct narrowing *narrowing)
{
    bool is_centred = narrowing->is_centred[node->id];
    struct tensor centres = is_centred ? find_centres(graph, node) : (struct tensor){0};
    float weight_scale;
    struct node *operands[MOST_FUSED_INPUTS] = {0};
    for (int i = 2; i < node->n_inputs; i++)
        operands[i] = node->inputs[i];
    if (!quantize_weight(graph, node, centres.data, narrowing->input_fades[node->id], operands, &weight_scale,
                         narrowing->context->diag))
        return NULL;
    double scale = input_scale(node);
    struct node *scaled =
        build_binary(graph, OP_MUL, node->inputs[0], build_scalar(graph, DTYPE_F32, 1 / scale));
    if (is_centred)
        scaled = build_binary(graph, OP_SUB, scaled, build_constant(graph, &centres));
    operands[0] = build_copy(graph, pad_8_bit_factor(graph, node, 0, scaled), DTYPE_E4M3);
    operands[1] = pad_8_bit_factor(graph, node, 1, operands[1]);
    operands[node->n_inputs] = build_scalar(graph, DTYPE_F32, scale * weight_scale);
    union attributes attributes = node->attributes;
    *(node->op == OP_CONV ? &attributes.conv.has_rescale : &attributes.matmul.has_rescale) = true;
    struct node *narrow = rebuild(graph, node, operands, node->n_inputs + 1, &attributes, NULL);
    if (narrow)
        node_explain(graph, narrow,
                     "fp8: its input reaches %.3g on the sample, and the guard steps in at about %.3g",
                     node->largest_input, scale * dtype_table[DTYPE_E4M3].highest);
    return narrow;
}

static struct node *narrow_node(struct graph *graph, struct node *node, void *state)
{
    const struct narrowing *narrowing = state;
    const struct pass_context *context = narrowing->context;
    if (node->math != PRECISION_FP8 || node_has_8_bits(node) || diag_failed(context->diag))
        return NULL;
    bool is_plain = !node->in_loop_kernel && is_fixed_weight(node->inputs[1]) &&
                    !(node->op == OP_CONV && node->attributes.conv.has_prologue);
    struct node *narrow = is_plain ? with_fp8_factors(graph, node, narrowing) : NULL;
    if (library_accepts(narrow, context))
        return narrow;
    node->math = PRECISION_FP16;
    node_explain(graph, node, "fp16: no FP8 kernel takes it in this form");
    return NULL;
}

bool narrow_to_fp8(struct graph *graph, const struct pass_context *context)
{
    bool is_marked = false;
    FOR_NODES (node, graph)
        is_marked |= node->math == PRECISION_FP8;
    if (!is_marked)
        return false;
    bool *input_fades = find_fading_inputs(graph);
    struct narrowing narrowing = {context, find_centred(graph, input_fades), input_fades};
    bool changed = graph_rewrite(graph, narrow_node, &narrowing);
    free(narrowing.is_centred);
    free(input_fades);
    if (changed)
        eliminate_common_subexpressions(graph, context);
    return changed;
}

struct fp8_copy read_fp8_copy(const struct node *node)
{
    struct fp8_copy copy = {0};
    const struct node *scaled = is_fp8_copy(node) ? node->inputs[0] : NULL;
    if (scaled && scaled->op == OP_SUB && scaled->inputs[1]->op == OP_CONSTANT)
        copy.centres = scaled->inputs[1], scaled = scaled->inputs[0];
    if (scaled && scaled->op == OP_MUL && is_uniform(scaled->inputs[1], &copy.factor) && copy.factor > 0)
        copy.source = scaled->inputs[0];
    return copy;
}
