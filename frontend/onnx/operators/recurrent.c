/* RNN, LSTM and GRU. */
#include "frontend/recurrent.h"
#include "frontend/onnx/operators/compose.h"
#include "frontend/onnx/ranges.h"

#include <math.h>
#include <string.h>
#include <strings.h>

enum { X, W, R, B, LENGTHS, INITIAL_H, INITIAL_C, PEEPHOLES };
enum { FORWARD, REVERSE, BIDIRECTIONAL };

/* The defaults are those of the operators of the same names. NaN marks a parameter that it does not take. */
static const struct {
    const char *name;
    double alpha, beta;
} functions[] = {[FUNCTION_SIGMOID] = {"Sigmoid", NAN, NAN},
                 [FUNCTION_TANH] = {"Tanh", NAN, NAN},
                 [FUNCTION_RELU] = {"Relu", NAN, NAN},
                 [FUNCTION_AFFINE] = {"Affine", 1, 0},
                 [FUNCTION_LEAKY_RELU] = {"LeakyRelu", 0.01, NAN},
                 [FUNCTION_THRESHOLDED_RELU] = {"ThresholdedRelu", 1, NAN},
                 [FUNCTION_SCALED_TANH] = {"ScaledTanh", 1, 1},
                 [FUNCTION_HARD_SIGMOID] = {"HardSigmoid", 0.2, 0.5},
                 [FUNCTION_ELU] = {"Elu", 1, NAN},
                 [FUNCTION_SOFTSIGN] = {"Softsign", NAN, NAN},
                 [FUNCTION_SOFTPLUS] = {"Softplus", NAN, NAN}};

/* Where each of mpc's gates is among ONNX's. */
static const struct {
    int gates, activations, order[MOST_GATES];
} cells[] = {[CELL_RNN] = {1, 1, {0}}, [CELL_LSTM] = {4, 3, {0, 2, 3, 1}}, [CELL_GRU] = {3, 2, {1, 0, 2}}};

struct parameters {
    const Onnx__Attribute *values;
    size_t used;
};

/* Only the activations that take a parameter use one up. */
static double next_parameter(struct parameters *parameters, double otherwise)
{
    if (isnan(otherwise))
        return 0;
    const Onnx__Attribute *values = parameters->values;
    return values && parameters->used < values->n_reals ? values->reals[parameters->used++] : otherwise;
}

static int activation_named(struct call *call, const char *name)
{
    for (size_t i = 0; i < COUNT_OF(functions); i++)
        if (!strcasecmp(functions[i].name, name))
            return (int)i;
    graph_fail(call->graph, "'activations' names '%s', which ONNX does not define for this operator", name);
    return 0;
}

static void read_activations(struct call *call, int directions, struct recurrent_attributes *attributes)
{
    const Onnx__Attribute *names = call_attribute(call, "activations", FORM_TEXTS);
    struct parameters alphas = {call_attribute(call, "activation_alpha", FORM_REALS)};
    struct parameters betas = {call_attribute(call, "activation_beta", FORM_REALS)};
    int each = cells[call->variant].activations;
    if (!names || !names->n_texts)
        return;
    /* An RNN's default list has two entries even for one direction, and some exporters write it out. */
    if (names->n_texts != (size_t)each * directions && (call->variant != CELL_RNN || names->n_texts != 2)) {
        graph_fail(call->graph, "'activations' must name %d functions, not %zu", each * directions,
                   names->n_texts);
        return;
    }
    for (int i = 0; i < each * directions; i++) {
        struct recurrent_attributes *own = &attributes[i / each];
        struct cell_activation *roles[] = {each == 1 ? &own->candidate : &own->gate, &own->candidate,
                                           &own->output};
        int function = activation_named(call, names->texts[i]);
        *roles[i % each] =
            (struct cell_activation){function, next_parameter(&alphas, functions[function].alpha),
                                     next_parameter(&betas, functions[function].beta)};
    }
}

static void read_attributes(struct call *call, int direction, struct recurrent_attributes attributes[2])
{
    bool resets_first = call->variant == CELL_GRU && !call_integer(call, "linear_before_reset", 0);
    attributes[0] =
        usual_recurrent_attributes(resets_first ? CELL_GRU_RESET_FIRST : (enum cell)call->variant);
    attributes[0].coupled = call->variant == CELL_LSTM && call_integer(call, "input_forget", 0);
    attributes[0].reverse = direction == REVERSE;
    double clip = call_real(call, "clip", INFINITY);
    if (!(clip > 0))
        graph_fail(call->graph, "'clip' must be positive, not %g", clip);
    attributes[0].clip = isinf(clip) ? 0 : clip;
    attributes[1] = attributes[0];
    read_activations(call, direction == BIDIRECTIONAL ? 2 : 1, attributes);
}

static bool check_shape(struct call *call, int index, const char *name, struct type wanted)
{
    const struct node *input = call_input(call, index);
    if (!input)
        return true;
    bool has_kind =
        index == LENGTHS ? dtype_is_integer(input->type.dtype) : dtype_is_float(input->type.dtype);
    wanted.dtype = has_kind ? input->type.dtype : index == LENGTHS ? DTYPE_I32 : DTYPE_F32;
    return (has_kind && type_same_shape(&input->type, &wanted)) ||
           graph_fail(call->graph, "its input %s must be %s, not %s", name, type_name(&wanted).text,
                      type_name(&input->type).text);
}

static bool check_shapes(struct call *call, int64_t directions, bool batch_first)
{
    if (!check_rank(call, X, 3, 3) || !check_rank(call, R, 3, 3))
        return false;
    const int64_t *x = call->x->type.dims, rows = x[!batch_first];
    int64_t units = call_input(call, R)->type.dims[2], width = cells[call->variant].gates * units;
    struct type state = {.rank = 3,
                         .dims = {batch_first ? rows : directions, batch_first ? directions : rows, units}};
    if (call_integer(call, "hidden_size", units) != units)
        return graph_fail(call->graph, "'hidden_size' must be %lld, as its input R has it", (long long)units);
    return check_shape(call, X, "X", call->x->type) &&
           check_shape(call, W, "W", (struct type){.rank = 3, .dims = {directions, width, x[2]}}) &&
           check_shape(call, R, "R", (struct type){.rank = 3, .dims = {directions, width, units}}) &&
           check_shape(call, B, "B", (struct type){.rank = 2, .dims = {directions, 2 * width}}) &&
           check_shape(call, LENGTHS, "sequence_lens", (struct type){.rank = 1, .dims = {rows}}) &&
           check_shape(call, INITIAL_H, "initial_h", state) &&
           check_shape(call, INITIAL_C, "initial_c", state) &&
           check_shape(call, PEEPHOLES, "P", (struct type){.rank = 2, .dims = {directions, 3 * units}});
}

/* The directions that one node computes. */
struct part {
    struct call *call;
    int first, count;
    int64_t units;
    bool batch_first;
};

static struct node *own_input(const struct part *part, int index)
{
    struct graph *graph = part->call->graph;
    struct node *input = call_input(part->call, index);
    if (part->batch_first && (index == INITIAL_H || index == INITIAL_C))
        input = build_swap_axes(graph, input, 0, 1);
    return build_slice(graph, input, 0, part->first, part->count, 1);
}

static struct node *block_of(const struct part *part, struct node *x, int number)
{
    return build_slice(part->call->graph, x, 1, number * part->units, part->units, 1);
}

static struct node *in_own_order(const struct part *part, struct node *x)
{
    struct node *gates[MOST_GATES];
    for (int i = 0; i < cells[part->call->variant].gates; i++)
        gates[i] = block_of(part, x, cells[part->call->variant].order[i]);
    return build_concat(part->call->graph, gates, cells[part->call->variant].gates, 1);
}

/* A GRU's last bias may lie inside its reset gate. */
static void add_biases(const struct part *part, struct recurrent_layer *layer)
{
    struct graph *graph = part->call->graph;
    struct node *both = own_input(part, B);
    int64_t width = cells[part->call->variant].gates * part->units;
    int64_t inner = layer->attributes.cell == CELL_GRU ? part->units : 0;
    struct node *second =
        build_pad(graph, build_slice(graph, both, 1, width, width - inner, 1), 1, 0, inner, 0);
    struct node *bias =
        in_own_order(part, build_binary(graph, OP_ADD, build_slice(graph, both, 1, 0, width, 1), second));
    layer->x = build_binary(graph, OP_ADD, layer->x,
                            build_reshape(graph, bias, 1, (int64_t[]){part->count * width}));
    if (inner)
        layer->vectors = block_of(part, both, 5);
}

static struct node *joined_start(const struct part *part)
{
    struct graph *graph = part->call->graph;
    struct node *states[] = {own_input(part, INITIAL_H), own_input(part, INITIAL_C)};
    const struct node *given = states[0] ? states[0] : states[1];
    struct sizes sizes = given ? sizes_of(graph, given) : (struct sizes){0};
    int count = part->call->variant == CELL_LSTM ? 2 : 1;
    for (int i = 0; given && i < count; i++)
        states[i] = compose_unsqueeze(
            graph,
            states[i] ? states[i]
                      : build_sized_broadcast(graph, build_scalar(graph, given->type.dtype, 0), &sizes),
            1);
    return given ? build_concat(graph, states, count, 0) : NULL;
}

/* [T, B, features]. Padding may hold anything, and zero times a NaN there would spoil W's gradient. */
static struct node *steps_of(const struct part *part)
{
    struct graph *graph = part->call->graph;
    struct node *x = part->batch_first ? build_swap_axes(graph, part->call->x, 0, 1) : part->call->x;
    struct node *lengths = call_input(part->call, LENGTHS);
    if (!x || !lengths)
        return x;
    struct node *is_within =
        build_binary(graph, OP_LESS, build_positions_in(graph, x, 0), compose_along(graph, lengths, 1, 3));
    return build_where(graph, is_within, x, build_scalar(graph, x->type.dtype, 0));
}

static struct recurrent_results import_part(const struct part *part,
                                            const struct recurrent_attributes *attributes)
{
    struct call *call = part->call;
    struct graph *graph = call->graph;
    struct node *x = steps_of(part);
    int64_t width = part->count * cells[call->variant].gates * part->units;
    struct node *weights = build_reshape(graph, in_own_order(part, own_input(part, W)), 2,
                                         (int64_t[]){width, call->x->type.dims[2]});
    struct recurrent_layer layer = {
        *attributes, build_matmul(graph, x, build_swap_axes(graph, weights, 0, 1)),
        in_own_order(part, own_input(part, R)), joined_start(part), .lengths = call_input(call, LENGTHS)};
    if (call_input(call, B))
        add_biases(part, &layer);
    struct node *peepholes = own_input(part, PEEPHOLES);
    if (peepholes)
        layer.vectors =
            build_concat(graph,
                         (struct node *[]){block_of(part, peepholes, 0), block_of(part, peepholes, 2),
                                           block_of(part, peepholes, 1)},
                         3, 1);
    return build_recurrent_layer(graph, &layer);
}

/* Directions with different activations are a node each. */
static struct recurrent_results import_directions(struct part part, struct recurrent_attributes attributes[2])
{
    /* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison,cert-*): equal attributes are equal bytes */
    if (part.count == 1 || !memcmp(&attributes[0], &attributes[1], sizeof *attributes))
        return import_part(&part, attributes);
    struct node *ys[2], *lasts[2];
    attributes[1].reverse = true;
    for (part.count = 1; part.first < 2; part.first++) {
        struct recurrent_results results = import_part(&part, &attributes[part.first]);
        ys[part.first] = results.y;
        lasts[part.first] = results.last;
    }
    return (struct recurrent_results){build_concat(part.call->graph, ys, 2, 2),
                                      build_concat(part.call->graph, lasts, 2, 1)};
}

static struct node *recurrent(struct call *call)
{
    struct graph *graph = call->graph;
    int direction = CHOICE(call, "direction", "forward", "reverse", "bidirectional");
    struct recurrent_attributes attributes[2];
    read_attributes(call, direction, attributes);
    struct part part = {call, 0, direction == BIDIRECTIONAL ? 2 : 1,
                        .batch_first = call_integer(call, "layout", 0)};
    if (!check_shapes(call, part.count, part.batch_first))
        return NULL;
    part.units = call_input(call, R)->type.dims[2];
    struct recurrent_results results = import_directions(part, attributes);
    if (call_input(call, LENGTHS)) { /* as in ONNX Runtime, a row without steps ends with zeros */
        struct node *is_empty =
            build_with_scalar(graph, OP_EQUAL, compose_along(graph, call_input(call, LENGTHS), 2, 4), 0);
        results.last =
            build_where(graph, is_empty, build_scalar(graph, call->x->type.dtype, 0), results.last);
    }
    for (int i = 0; i < (call->variant == CELL_LSTM ? 2 : 1); i++) {
        struct node *last = compose_squeeze(graph, build_slice(graph, results.last, 0, i, 1, 1), 1);
        call_output(call, 1 + i, part.batch_first ? build_swap_axes(graph, last, 0, 1) : last);
    }
    return build_swap_axes(graph, results.y, part.batch_first ? 0 : 2, 1);
}

const struct onnx_operator onnx_recurrent[] = {
    {"GRU", 7, 3, 6, recurrent, CELL_GRU, .weights = INPUT(W) | INPUT(R) | INPUT(B)},
    {"LSTM", 7, 3, 8, recurrent, CELL_LSTM, .weights = INPUT(W) | INPUT(R) | INPUT(B) | INPUT(PEEPHOLES)},
    {"RNN", 7, 3, 6, recurrent, CELL_RNN, .weights = INPUT(W) | INPUT(R) | INPUT(B)},
    {0},
};
