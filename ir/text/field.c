#include "ir/text/field.h"

#include <string.h>

static const char *const roles[] = {"literal", "parameter", "buffer", "internal", "backup", NULL};
static const char *const reductions[] = {"sum", "product", "max", "min", NULL};
static const char *const activations[] = {"none", "relu", "gelu_tanh", NULL};
static const char *const cells[] = {"rnn", "lstm", "gru", "gru_reset_first", NULL};
static const char *const functions[] = {
    "sigmoid",     "tanh",         "relu", "affine",   "leaky_relu", "thresholded_relu",
    "scaled_tanh", "hard_sigmoid", "elu",  "softsign", "softplus",   NULL};

#define FIELD(kind, name, member, ...)                                                                       \
    {                                                                                                        \
        name, offsetof(union attributes, member), ATTRIBUTES_##kind, __VA_ARGS__                             \
    }

static const struct field fields[] = {
    FIELD(CONSTANT, "role", constant.role, FIELD_CHOICE, .choices = roles),
    FIELD(AXIS, "axis", axis, FIELD_INTEGER, .required = true),
    FIELD(TRANSPOSE, "axes", transpose.axes, FIELD_PER_AXIS, .required = true),
    FIELD(SLICE, "start", slice.start, FIELD_PER_AXIS),
    FIELD(SLICE, "step", slice.step, FIELD_PER_AXIS, .usual = 1),
    FIELD(PAD, "before", pad.before, FIELD_PER_AXIS),
    FIELD(PAD, "after", pad.after, FIELD_PER_AXIS),
    FIELD(PAD, "value", pad.value, FIELD_FLOAT),
    FIELD(REDUCE, "axes", reduce.axes, FIELD_AXIS_SET, .required = true),
    FIELD(WINDOW, "size", window.size, FIELD_PER_AXIS, .usual = 1),
    FIELD(WINDOW, "stride", window.stride, FIELD_PER_AXIS, .usual = 1),
    FIELD(WINDOW, "dilation", window.dilation, FIELD_PER_AXIS, .usual = 1),
    FIELD(WINDOW, "before", window.before, FIELD_PER_AXIS),
    FIELD(WINDOW, "after", window.after, FIELD_PER_AXIS),
    FIELD(NORMALIZE, "axes", normalize.axes, FIELD_AXIS_SET, .required = true),
    FIELD(NORMALIZE, "centered", normalize.centered, FIELD_FLAG),
    FIELD(NORMALIZE, "epsilon", normalize.epsilon, FIELD_FLOAT),
    FIELD(CONV, "stride", conv.stride, FIELD_PAIR, .usual = 1),
    FIELD(CONV, "dilation", conv.dilation, FIELD_PAIR, .usual = 1),
    FIELD(CONV, "before", conv.before, FIELD_PAIR),
    FIELD(CONV, "after", conv.after, FIELD_PAIR),
    FIELD(CONV, "groups", conv.groups, FIELD_INTEGER, .usual = 1),
    FIELD(CONV, "joined", conv.joined, FIELD_INTEGER),
    FIELD(CONV, "block", conv.block, FIELD_PAIR),
    FIELD(CONV, "zero_taps", conv.zero_taps, FIELD_PAIR),
    FIELD(CONV, "zero_channels", conv.zero_channels, FIELD_INTEGER),
    FIELD(CONV, "prologue", conv.has_prologue, FIELD_FLAG),
    FIELD(CONV, "rescale", conv.has_rescale, FIELD_FLAG),
    FIELD(CONV, "bias", conv.epilogue.has_bias, FIELD_FLAG),
    FIELD(CONV, "residual", conv.epilogue.has_residual, FIELD_FLAG),
    FIELD(CONV, "activation", conv.epilogue.activation, FIELD_CHOICE, .choices = activations),
    FIELD(MATMUL, "rescale", matmul.has_rescale, FIELD_FLAG),
    FIELD(MATMUL, "bias", matmul.epilogue.has_bias, FIELD_FLAG),
    FIELD(MATMUL, "residual", matmul.epilogue.has_residual, FIELD_FLAG),
    FIELD(MATMUL, "activation", matmul.epilogue.activation, FIELD_CHOICE, .choices = activations),
    FIELD(MATMUL, "zero_channels", matmul.zero_channels, FIELD_INTEGER),
    FIELD(MATMUL, "matvec", matmul.is_matvec, FIELD_FLAG),
    FIELD(ATTENTION, "scale", attention.scale, FIELD_FLOAT, .usual = 1),
    FIELD(ATTENTION, "causal", attention.causal, FIELD_FLAG),
    FIELD(ATTENTION, "keep", attention.has_keep, FIELD_FLAG),
    FIELD(ATTENTION, "offset", attention.has_offset, FIELD_FLAG),
    FIELD(ATTENTION, "bias_gradient", attention.has_bias_gradient, FIELD_FLAG),
    FIELD(ATTENTION, "lengths", attention.has_lengths, FIELD_FLAG),
    FIELD(SCATTER, "rows", scatter.rows, FIELD_INTEGER, .required = true),
    FIELD(SCATTER, "reduction", scatter.reduction, FIELD_CHOICE, .choices = reductions),
    FIELD(SUPPRESS, "most", suppress.most, FIELD_INTEGER, .required = true),
    FIELD(RECURRENT, "cell", recurrent.cell, FIELD_CHOICE, .choices = cells, .required = true),
    FIELD(RECURRENT, "backward", recurrent.backward, FIELD_FLAG),
    FIELD(RECURRENT, "reverse", recurrent.reverse, FIELD_FLAG),
    FIELD(RECURRENT, "coupled", recurrent.coupled, FIELD_FLAG),
    FIELD(RECURRENT, "start", recurrent.has_start, FIELD_FLAG),
    FIELD(RECURRENT, "vectors", recurrent.has_vectors, FIELD_FLAG),
    FIELD(RECURRENT, "mask", recurrent.has_mask, FIELD_FLAG),
    FIELD(RECURRENT, "clip", recurrent.clip, FIELD_FLOAT),
    FIELD(RECURRENT, "gate", recurrent.gate.function, FIELD_CHOICE, FUNCTION_SIGMOID, functions),
    FIELD(RECURRENT, "gate_alpha", recurrent.gate.alpha, FIELD_FLOAT),
    FIELD(RECURRENT, "gate_beta", recurrent.gate.beta, FIELD_FLOAT),
    FIELD(RECURRENT, "candidate", recurrent.candidate.function, FIELD_CHOICE, FUNCTION_TANH, functions),
    FIELD(RECURRENT, "candidate_alpha", recurrent.candidate.alpha, FIELD_FLOAT),
    FIELD(RECURRENT, "candidate_beta", recurrent.candidate.beta, FIELD_FLOAT),
    FIELD(RECURRENT, "output", recurrent.output.function, FIELD_CHOICE, FUNCTION_TANH, functions),
    FIELD(RECURRENT, "output_alpha", recurrent.output.alpha, FIELD_FLOAT),
    FIELD(RECURRENT, "output_beta", recurrent.output.beta, FIELD_FLOAT),
    FIELD(SORT, "count", sort.count, FIELD_INTEGER, .required = true),
    FIELD(SORT, "descending", sort.descending, FIELD_FLAG),
};

const struct field *field_next(enum op op, const struct field *previous)
{
    for (const struct field *field = previous ? previous + 1 : fields; field < fields + COUNT_OF(fields);
         field++)
        if (field->kind == op_table[op].attributes)
            return field;
    return NULL;
}

int field_length(const struct field *field, int rank)
{
    switch (field->form) {
    case FIELD_FLOAT: return 0;
    case FIELD_PAIR: return 2;
    case FIELD_PER_AXIS: return rank;
    default: return 1;
    }
}

bool is_word_character(char character)
{
    return (character >= 'a' && character <= 'z') || (character >= 'A' && character <= 'Z') ||
           (character >= '0' && character <= '9') || (character && strchr("_./+-", character));
}
