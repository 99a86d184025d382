/* The shape rules of convolutions, matmul and attention. */
#include "ir/infer.h"
#include "ir/infer_rule.h"

#include <inttypes.h>

#define NAME(type) type_name(type).text

static bool check_rank_four(const struct rule *rule, const struct type *type, const char *role,
                            const char *axes)
{
    return type->rank == 4 || rule_refuse(rule, "the %s must be [%s], not %s", role, axes, NAME(type));
}

static bool check_epilogue(const struct rule *rule, const struct contraction_epilogue *epilogue,
                           int channel_axis)
{
    if ((uint64_t)epilogue->has_bias > 1 || (uint64_t)epilogue->has_residual > 1 ||
        (uint64_t)epilogue->activation > CONTRACTION_GELU_TANH)
        return rule_refuse(rule, "the epilogue is not valid");
    struct fused_operands at = node_operands(rule->node);
    if (rule->node->n_inputs != at.n_inputs)
        return rule_refuse(rule, "takes %d operands with this epilogue, not %d", at.n_inputs,
                           rule->node->n_inputs);
    if (at.rescale && rule_operand(rule, at.rescale)->rank)
        return rule_refuse(rule, "rescales by a scalar, not by %s", NAME(rule_operand(rule, at.rescale)));
    for (int i = at.scale; at.scale && i <= at.shift; i++)
        if (rule_operand(rule, i)->rank != 1 ||
            rule_operand(rule, i)->dims[0] != rule_operand(rule, 0)->dims[1])
            return rule_refuse(rule, "the prologue's %s must run along the channels of %s",
                               NAME(rule_operand(rule, i)), NAME(rule_operand(rule, 0)));
    int64_t channels = rule->result->dims[channel_axis];
    if (epilogue->has_bias &&
        (rule_operand(rule, at.bias)->rank != 1 || rule_operand(rule, at.bias)->dims[0] != channels))
        return rule_refuse(rule, "the bias %s must be [%" PRId64 "] for a result of %s",
                           NAME(rule_operand(rule, at.bias)), channels, NAME(rule->result));
    if (epilogue->has_residual && !type_same_shape(rule_operand(rule, at.residual), rule->result))
        return rule_refuse(rule, "the residual %s must have the shape of the result %s",
                           NAME(rule_operand(rule, at.residual)), NAME(rule->result));
    return true;
}

/* The shape of x convolved with w. */
static bool convolve(const struct rule *rule, const struct type *x, const struct type *w, struct type *y)
{
    const struct conv_attributes *conv = &rule->node->attributes.conv;
    if (!check_rank_four(rule, x, "input", "batch, channels, height, width") ||
        !check_rank_four(rule, w, "weight", "filters, channels, height, width"))
        return false;
    if (conv->groups < 1 || conv->groups > MAX_ELEMENTS)
        return rule_refuse(rule, "groups must be from 1 to %d, not %" PRId64, MAX_ELEMENTS, conv->groups);
    if (x->dims[1] % conv->groups || w->dims[0] % conv->groups)
        return rule_refuse(
            rule,
            "%" PRId64 " groups must divide the channels of the input %s and the filters of the weight %s",
            conv->groups, NAME(x), NAME(w));
    if (x->dims[1] != w->dims[1] * conv->groups)
        return rule_refuse(rule, "the input %s has %" PRId64 " channels, but the weight %s takes %" PRId64,
                           NAME(x), x->dims[1], NAME(w), w->dims[1] * conv->groups);
    *y = (struct type){rule->result->dtype, 4, {x->dims[0], w->dims[0]}};
    for (int i = 0; i < 2; i++) {
        struct sweep sweep = {w->dims[2 + i], conv->stride[i], conv->dilation[i], conv->before[i],
                              conv->after[i]};
        if (!rule_sweep(rule, x, 2 + i, sweep, &y->dims[2 + i]))
            return false;
    }
    return true;
}

static bool conv_gradient_shape(const struct rule *rule, const struct type *x, const struct type *w,
                                const struct type *dy)
{
    const struct contraction_epilogue *epilogue = &rule->node->attributes.conv.epilogue;
    struct type y = {0};
    if (epilogue->has_bias || epilogue->has_residual || epilogue->activation ||
        rule->node->attributes.conv.has_prologue || rule->node->attributes.conv.has_rescale)
        return rule_refuse(rule, "takes no epilogue");
    if (!rule_given_shape(rule) || !convolve(rule, x, w, &y))
        return false;
    return type_same_shape(&y, dy) ||
           rule_refuse(rule, "%s convolved with %s gives %s, not %s", NAME(x), NAME(w), NAME(&y), NAME(dy));
}

static bool matmul_shape(const struct rule *rule)
{
    const struct type *a = rule_operand(rule, 0), *b = rule_operand(rule, 1);
    if (a->rank < 2 || b->rank < 2)
        return rule_refuse(rule, "%s and %s must both have two axes or more", NAME(a), NAME(b));
    if (a->dims[a->rank - 1] != b->dims[b->rank - 2])
        return rule_refuse(rule, "%s has %" PRId64 " columns, but %s has %" PRId64 " rows", NAME(a),
                           a->dims[a->rank - 1], NAME(b), b->dims[b->rank - 2]);
    struct type a_batch = *a, b_batch = *b;
    a_batch.rank -= 2;
    b_batch.rank -= 2;
    if (b_batch.rank && !type_same_shape(&a_batch, &b_batch))
        return rule_refuse(rule, "the batch dimensions of %s and %s differ", NAME(a), NAME(b));
    rule->result->dims[a->rank - 1] = b->dims[b->rank - 1];
    return check_epilogue(rule, &rule->node->attributes.matmul.epilogue, a->rank - 1);
}

static bool check_operand_shape(const struct rule *rule, int index, const char *role,
                                const struct type *shape)
{
    return type_same_shape(rule_operand(rule, index), shape) ||
           rule_refuse(rule, "the %s %s must have the shape of %s", role, NAME(rule_operand(rule, index)),
                       NAME(shape));
}

static bool check_bias(const struct rule *rule, const struct type *scores)
{
    const struct type *bias = rule_operand(rule, attention_bias_index(rule->node));
    struct type period = *scores, rows = *bias;
    if (bias->rank == 4 && bias->dims[0] > 1 && scores->dims[0] % bias->dims[0] == 0)
        period.dims[0] = bias->dims[0];
    if (bias->rank == 4 && bias->dims[3] == round_up(scores->dims[3], 8))
        period.dims[3] = bias->dims[3];
    struct type both = period;
    if (!infer_broadcast(&both, bias) || !type_same_shape(&both, &period))
        return rule_refuse(rule, "the bias %s does not broadcast to the scores %s", NAME(bias), NAME(scores));
    int offset = attention_offset_index(rule->node);
    rows.dims[3] = 1;
    return !offset || (check_rank_four(rule, bias, "bias", "batch, heads, queries, keys") &&
                       check_operand_shape(rule, offset, "offset", &rows));
}

static bool check_lengths(const struct rule *rule, const struct type *scores)
{
    const struct node *node = rule->node;
    if (node->op != OP_ATTENTION || node->n_inputs != 5 || node->attributes.attention.has_keep ||
        node->attributes.attention.has_offset || rule_operand(rule, 3)->rank != 4 ||
        rule_operand(rule, 4)->dtype != DTYPE_I32)
        return rule_refuse(rule, "takes i32 lengths only as its last operand, after a bias of four axes");
    struct type rows = *rule_operand(rule, 3);
    rows.dims[3] = 1;
    return check_bias(rule, scores) && check_operand_shape(rule, 4, "lengths", &rows);
}

static bool check_score_operands(const struct rule *rule, const struct type *scores)
{
    const struct node *node = rule->node;
    if (node->attributes.attention.has_lengths)
        return check_lengths(rule, scores);
    int64_t has_keep = node->attributes.attention.has_keep,
            has_offset = node->attributes.attention.has_offset;
    bool are_flags = (uint64_t)(has_keep | has_offset) <= 1;
    int64_t biases = are_flags ? node->n_inputs - op_table[node->op].min_inputs - has_keep - has_offset : -1;
    if (biases < has_offset || biases > 1)
        return rule_refuse(rule, "cannot take %d operands %s the flag keep", node->n_inputs,
                           has_keep ? "with" : "without");
    if (biases && !check_bias(rule, scores))
        return false;
    return !has_keep || check_operand_shape(rule, attention_keep_index(node), "dropout mask", scores);
}

static bool attention_shape(const struct rule *rule)
{
    static const char *const roles[] = {"query", "key", "value"};
    for (int i = 0; i < 3; i++)
        if (!check_rank_four(rule, rule_operand(rule, i), roles[i], "batch, heads, length, width"))
            return false;
    const struct type *q = rule_operand(rule, 0), *k = rule_operand(rule, 1), *v = rule_operand(rule, 2);
    bool heads_fit = q->dims[1] == k->dims[1] || (k->dims[1] && q->dims[1] % k->dims[1] == 0);
    if (q->dims[0] != k->dims[0] || !heads_fit || q->dims[3] != k->dims[3])
        return rule_refuse(rule,
                           "the query %s and the key %s may differ only in length, or by groups of heads",
                           NAME(q), NAME(k));
    if (k->dims[0] != v->dims[0] || k->dims[1] != v->dims[1] || k->dims[2] != v->dims[2])
        return rule_refuse(rule, "the key %s and the value %s may differ only in width", NAME(k), NAME(v));
    struct type scores = *q, output = *q, sums = *q;
    scores.dims[3] = k->dims[2];
    output.dims[3] = v->dims[3];
    sums.dims[3] = 1;
    if (!check_score_operands(rule, &scores))
        return false;
    if (rule->node->op == OP_ATTENTION) {
        rule->result->dims[3] = v->dims[3];
        return true;
    }
    return check_operand_shape(rule, 3, "output", &output) &&
           check_operand_shape(rule, 4, "output's gradient", &output) &&
           check_operand_shape(rule, 5, "log-sum-exp", &sums);
}

bool rule_contraction_shape(const struct rule *rule)
{
    const struct type *first = rule_operand(rule, 0), *second = rule_operand(rule, 1);
    switch (rule->node->op) {
    case OP_CONV:
        return convolve(rule, first, second, rule->result) &&
               check_epilogue(rule, &rule->node->attributes.conv.epilogue, 1);
    case OP_CONV_DATA: return conv_gradient_shape(rule, rule->result, second, first);
    case OP_CONV_FILTER: return conv_gradient_shape(rule, first, rule->result, second);
    case OP_MATMUL: return matmul_shape(rule);
    default: return attention_shape(rule);
    }
}
