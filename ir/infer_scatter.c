/* The type rules of put, of scatter_reduce, and of search and segment_reduce, which it is lowered to. */
#include "ir/infer_rule.h"

#include <inttypes.h>

#define NAME(type) type_name(type).text

static bool scatter_shape(const struct rule *rule)
{
    const struct type *updates = rule_operand(rule, 0), *indices = rule_operand(rule, 1);
    bool fits = updates->rank == 3 && indices->rank == 3 && indices->dims[1] == updates->dims[1];
    for (int axis = 0; fits && axis < 3; axis++)
        fits = indices->dims[axis] == 1 || indices->dims[axis] == updates->dims[axis];
    rule->result->dims[1] = rule->node->attributes.scatter.rows;
    return fits ||
           rule_refuse(rule, "the indices %s do not fit the updates %s", NAME(indices), NAME(updates));
}

static bool segment_shape(const struct rule *rule)
{
    const struct type *x = rule_operand(rule, 0), *begin = rule_operand(rule, 1),
                      *end = rule_operand(rule, 2);
    struct type bounds = {DTYPE_I32, 1, {rule->node->attributes.scatter.rows}};
    if (x->rank != 2 || begin->dtype != DTYPE_I32 || end->dtype != DTYPE_I32 ||
        !type_same_shape(begin, &bounds) || !type_same_shape(end, &bounds))
        return rule_refuse(rule, "takes a matrix and two %s, not %s, %s and %s", NAME(&bounds), NAME(x),
                           NAME(begin), NAME(end));
    rule->result->dims[0] = bounds.dims[0];
    return true;
}

bool rule_search_type(const struct rule *rule)
{
    const struct type *sorted = rule_operand(rule, 0), *values = rule_operand(rule, 1);
    *rule->result = (struct type){DTYPE_I32, 2, {sorted->dims[0], values->dims[1]}};
    return (sorted->rank == 2 && values->rank == 2 && dtype_is_integer(sorted->dtype) &&
            (values->dims[0] == 1 || values->dims[0] == sorted->dims[0])) ||
           rule_refuse(rule, "takes two matrices of integers, row by row, not %s and %s", NAME(sorted),
                       NAME(values));
}

bool rule_scatter_shape(const struct rule *rule)
{
    int64_t reduction = rule->node->attributes.scatter.reduction;
    if (reduction < REDUCTION_SUM || reduction > REDUCTION_MIN)
        return rule_refuse(rule, "there is no reduction %" PRId64, reduction);
    if (!dtype_is_float(rule->result->dtype) && dtype_size(rule->result->dtype) < 4)
        return rule_refuse(rule, "takes integers of at least 32 bits, not %s", NAME(rule_operand(rule, 0)));
    return rule->node->op == OP_SCATTER_REDUCE ? scatter_shape(rule) : segment_shape(rule);
}

bool rule_put_shape(const struct rule *rule)
{
    const struct type *table = rule_operand(rule, 0), *values = rule_operand(rule, 1),
                      *indices = rule_operand(rule, 2);
    struct type whole = *values;
    whole.dims[rule->node->attributes.axis] = table->dims[rule->node->attributes.axis];
    if (!type_can_store(table, &whole) || !type_count(table) || !type_count(values))
        return rule_refuse(rule, "%s cannot be a slice of %s", NAME(values), NAME(table));
    bool fits = indices->dtype == DTYPE_I64 && indices->rank == values->rank;
    for (int axis = 0; fits && axis < values->rank; axis++)
        fits = indices->dims[axis] == values->dims[axis] ||
               (indices->dims[axis] == 1 && axis != rule->node->attributes.axis);
    return fits || rule_refuse(rule, "the indices %s do not fit the values %s", NAME(indices), NAME(values));
}
