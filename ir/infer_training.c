/* The type rules of the operations that only training steps have. */
#include "ir/infer_rule.h"

#include <inttypes.h>

#define NAME(type) type_name(type).text

/* A transposed operation is checked by running its forward rule on the given shape. */
static bool transposed_shape(const struct rule *rule,
                             bool (*forward_rule)(const struct rule *, const struct type *))
{
    if (!rule_given_shape(rule))
        return false;
    struct type expected = *rule->result;
    struct rule forward = *rule;
    forward.result = &expected;
    if (!forward_rule(&forward, rule->result))
        return false;
    int n_shaped = rule->node->op == OP_WINDOW_SPREAD ? rule->node->n_inputs : 1;
    for (int i = 0; i < n_shaped; i++)
        if (!type_same_shape(rule_operand(rule, i), &expected))
            return rule_refuse(rule, "a result of %s needs the shape of %s, not %s", NAME(rule->result),
                               NAME(&expected), NAME(rule_operand(rule, i)));
    return true;
}

static bool argmax_type(const struct rule *rule)
{
    if (!rule_window_shape(rule, rule_operand(rule, 0)))
        return false;
    int64_t taps = 1;
    for (int axis = 0; axis < rule->result->rank && taps <= MAX_ELEMENTS; axis++)
        taps *= rule->node->attributes.window.size[axis];
    rule->result->dtype = taps <= UINT8_MAX + 1 ? DTYPE_U8 : DTYPE_I32;
    return taps <= MAX_ELEMENTS || rule_refuse(rule, "the window has more than %d taps", MAX_ELEMENTS);
}

static bool random_type(const struct rule *rule)
{
    const struct type *key = rule_operand(rule, 0);
    if (key->dtype != DTYPE_I64 || key->rank)
        return rule_refuse(rule, "the key must be i64[], not %s", NAME(key));
    rule->result->dtype = DTYPE_F32;
    return rule_given_shape(rule);
}

static bool result_type(const struct rule *rule)
{
    const struct node *contraction = rule->node->inputs[0];
    int64_t number = rule->node->attributes.axis;
    if (contraction->op == OP_ATTENTION && number == 1) {
        rule->result->dtype = dtype_promote(contraction->type.dtype, DTYPE_F32);
        rule->result->dims[3] = 1;
        return true;
    }
    if (contraction->op != OP_ATTENTION_BACKWARD || number < 1 ||
        number >= attention_gradient_count(contraction))
        return rule_refuse(rule, "%s has no result %" PRId64, op_table[contraction->op].name, number);
    *rule->result = attention_gradient_type(contraction, (int)number);
    return true;
}

static bool gradient_type(const struct rule *rule)
{
    const struct type *objective = rule_operand(rule, 0);
    if (node_class(rule->node->inputs[1]) != CLASS_LEAF)
        return rule_refuse(rule, "is taken by an input, a constant or a state, not by a computed value");
    *rule->result = *rule_operand(rule, 1);
    return type_count(objective) == 1 ||
           rule_refuse(rule, "the objective must be one number, not %s", NAME(objective));
}

bool rule_training_type(const struct rule *rule)
{
    switch (rule->node->op) {
    case OP_RANDOM: return random_type(rule);
    case OP_SCATTER_ADD: return transposed_shape(rule, rule_gathered_shape);
    case OP_WINDOW_ARGMAX: return argmax_type(rule);
    case OP_WINDOW_SPREAD: return transposed_shape(rule, rule_window_shape);
    case OP_RESULT: return result_type(rule);
    case OP_GRADIENT: return gradient_type(rule);
    default: return rule_refuse(rule, "has no shape rule");
    }
}
