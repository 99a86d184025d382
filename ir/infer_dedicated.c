/* The type rules of the operations that have dedicated kernels. */
#include "ir/infer_rule.h"

#include <inttypes.h>

#define NAME(type) type_name(type).text

static bool argsort_type(const struct rule *rule)
{
    const struct type *x = rule_operand(rule, 0);
    int64_t count = rule->node->attributes.sort.count;
    if (!x->rank || count < 0 || count > x->dims[x->rank - 1])
        return rule_refuse(rule, "the rows of %s do not have %" PRId64 " elements", NAME(x), count);
    rule->result->dtype = DTYPE_I32;
    rule->result->dims[x->rank - 1] = count;
    return true;
}

static bool suppress_type(const struct rule *rule)
{
    const struct type *boxes = rule_operand(rule, 0), *groups = rule_operand(rule, 1);
    const struct type *threshold = rule_operand(rule, 2);
    *rule->result = (struct type){DTYPE_I32, 2, {boxes->dims[0], boxes->dims[1]}};
    if (boxes->rank != 3 || boxes->dims[2] != 4 || groups->dtype != DTYPE_I32 ||
        !type_same_shape(groups, rule->result) || threshold->rank || !dtype_is_float(threshold->dtype))
        return rule_refuse(rule, "takes [rows, n, 4], i32[rows, n] and one float, not %s, %s and %s",
                           NAME(boxes), NAME(groups), NAME(threshold));
    rule->result->dims[1] = rule->node->attributes.suppress.most;
    return rule->result->dims[1] <= boxes->dims[1] ||
           rule_refuse(rule, "cannot keep %" PRId64 " boxes of %s", rule->result->dims[1], NAME(boxes));
}

bool rule_dedicated_type(const struct rule *rule)
{
    switch (rule->node->op) {
    case OP_ARGSORT: return argsort_type(rule);
    case OP_SUPPRESS: return suppress_type(rule);
    default: return rule_refuse(rule, "has no shape rule");
    }
}
