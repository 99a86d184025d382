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

bool rule_dedicated_type(const struct rule *rule)
{
    switch (rule->node->op) {
    case OP_ARGSORT: return argsort_type(rule);
    default: return rule_refuse(rule, "has no shape rule");
    }
}
