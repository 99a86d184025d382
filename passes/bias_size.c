#include "passes/bias_size.h"

#include "ir/reference/evaluate.h"
#include "passes/rewrite.h"

#include <math.h>
#include <stdlib.h>

enum { MOST_DEPTH = 12 };

static bool reads_input(const struct node *node, int depth)
{
    bool reads = node->op == OP_INPUT && node->role != INPUT_PARAMETER;
    for (int i = 0; depth && !reads && i < node->n_inputs; i++)
        reads = reads_input(node->inputs[i], depth - 1);
    return reads;
}

static struct bias_size size_of(const struct node *node, int depth)
{
    if ((is_fixed_constant(node) || node->op == OP_STATE) && node->attributes.constant.value.data)
        return (struct bias_size){tensor_range(&node->attributes.constant.value).largest};
    if (node->type.dtype == DTYPE_BOOL || node_class(node) == CLASS_CONTRACTION || node->op == OP_IOTA ||
        node->op == OP_SIGMOID || node->op == OP_TANH)
        return (struct bias_size){1};
    if (!node->n_inputs || !depth || node->op == OP_EXP || node->op == OP_POW)
        return (struct bias_size){1, true};
    struct bias_size result = size_of(node->inputs[0], depth - 1);
    if (node->op == OP_PAD && isfinite(node->attributes.pad.value))
        result.largest = MAX(result.largest, fabs(node->attributes.pad.value));
    for (int i = 1; node->op != OP_GATHER && i < node->n_inputs; i++) {
        struct bias_size other = size_of(node->inputs[i], depth - 1);
        double divisor = 0;
        result.unbounded |= other.unbounded;
        if (node->op == OP_DIV && is_uniform(node->inputs[i], &divisor))
            result.largest /= fabs(divisor);
        else if (node->op == OP_DIV)
            result.unbounded = true;
        else
            result.largest =
                node->op == OP_MUL ? result.largest * other.largest : MAX(result.largest, other.largest);
    }
    return result;
}

/* Beside a large constant, unless it is added to that, an input only says which keys the constant hides. */
static bool is_given(const struct node *node, int depth)
{
    bool adds = node->op == OP_ADD || node->op == OP_SUB || node->n_inputs == 1;
    if (!dtype_is_float(node->type.dtype) || node_class(node) == CLASS_CONTRACTION ||
        (!adds && size_of(node, depth).largest >= masking_bias))
        return false;
    bool given = node->op == OP_INPUT && node->role != INPUT_PARAMETER;
    for (int i = 0; depth && !given && i < node->n_inputs; i++)
        given = is_given(node->inputs[i], depth - 1);
    return given;
}

struct bias_size bias_size(const struct node *bias)
{
    struct bias_size size = size_of(bias, MOST_DEPTH);
    size.reads_input = reads_input(bias, MOST_DEPTH);
    size.is_given = size.unbounded && is_given(bias, MOST_DEPTH);
    return size;
}

struct bias_size size_of_row_maxima(const struct node *bias)
{
    if (!is_fixed_constant(bias) || !bias->type.rank)
        return bias_size(bias);
    struct tensor maxima = {0};
    struct node maximum = {.op = OP_REDUCE_MAX,
                           .type = bias->type,
                           .inputs = (struct node **)&bias,
                           .n_inputs = 1,
                           .layer = bias->layer};
    maximum.type.dims[bias->type.rank - 1] = 1;
    maximum.attributes.reduce.axes = 1 << (bias->type.rank - 1);
    struct diag ignored = {0};
    bool found = evaluate_node(&maximum, &bias->attributes.constant.value, &maxima, &ignored);
    struct bias_size result = {found ? tensor_range(&maxima).largest : 0, !found};
    free(maxima.data);
    diag_clear(&ignored);
    return result;
}

struct bias_size attention_bias_size(const struct node *attention)
{
    const struct node *bias = attention->inputs[attention_bias_index(attention)];
    return attention->attributes.attention.causal ? bias_size(bias) : size_of_row_maxima(bias);
}
