/* The type rules of the operations that have dedicated kernels. */
#include "ir/infer_rule.h"
#include "ir/recurrence.h"

#include <inttypes.h>
#include <math.h>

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

static bool is_valid_cell(const struct recurrent_attributes *cell)
{
    const struct cell_activation *activations[] = {&cell->gate, &cell->candidate, &cell->output};
    for (size_t i = 0; i < COUNT_OF(activations); i++)
        if ((uint64_t)activations[i]->function > FUNCTION_SOFTPLUS ||
            !isfinite(activations[i]->alpha + activations[i]->beta))
            return false;
    return (uint64_t)cell->cell <= CELL_GRU_RESET_FIRST && cell->clip >= 0 && isfinite(cell->clip);
}

static bool recurrent_type(const struct rule *rule)
{
    const struct recurrent_attributes *cell = &rule->node->attributes.recurrent;
    const struct type *x = rule_operand(rule, 0);
    if (!is_valid_cell(cell))
        return rule_refuse(rule, "its activations' parameters and its clip must be finite");
    if (x->rank != 5 || x->dims[2] < 1 || x->dims[2] > 2)
        return rule_refuse(rule, "%s is not [steps, rows, 1 or 2 directions, inputs, units]", NAME(x));
    struct recurrence shape = recurrence_of(rule->node);
    if (rule->node->n_inputs != 2 + cell->has_start + cell->has_vectors + cell->has_mask ||
        (cell->has_vectors && !shape.vectors) || (cell->has_start && cell->backward))
        return rule_refuse(rule, "its operands do not fit its cell and its flags");
    int64_t steps = shape.steps, rows = shape.rows, directions = shape.directions, units = shape.units;
    const int at[] = {0, 1, shape.start_at, shape.vectors_at, shape.mask_at};
    const struct type wanted[] = {{x->dtype, 5, {steps, rows, directions, shape.inputs, units}},
                                  {x->dtype, 3, {directions, shape.sums * units, shape.emitted * units}},
                                  {x->dtype, 4, {shape.states, rows, directions, units}},
                                  {x->dtype, 3, {directions, shape.vectors, units}},
                                  {x->dtype, 2, {steps, rows}}};
    for (size_t i = 0; i < COUNT_OF(at); i++)
        if ((!i || at[i]) && !type_same_shape(rule_operand(rule, at[i]), &wanted[i]))
            return rule_refuse(rule, "operand %d must have the shape of %s, not %s", at[i], NAME(&wanted[i]),
                               NAME(rule_operand(rule, at[i])));
    *rule->result = (struct type){rule->result->dtype, 5, {shape.states, steps, rows, directions, units}};
    return true;
}

bool rule_dedicated_type(const struct rule *rule)
{
    switch (rule->node->op) {
    case OP_RECURRENT: return recurrent_type(rule);
    case OP_ARGSORT: return argsort_type(rule);
    case OP_SUPPRESS: return suppress_type(rule);
    default: return rule_refuse(rule, "has no shape rule");
    }
}
