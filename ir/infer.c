#include "ir/infer.h"

#include "ir/infer_rule.h"

#include <inttypes.h>

#define NAME(type) type_name(type).text

bool rule_refuse(const struct rule *rule, const char *format, ...)
{
    struct text detail = {0};
    va_list arguments;
    va_start(arguments, format);
    text_vformat(&detail, format, arguments);
    va_end(arguments);
    snprintf(rule->reason, rule->reason_size, "%s: %s", op_table[rule->node->op].name, text_string(&detail));
    text_release(&detail);
    return false;
}

static bool within_limits(const struct rule *rule, const struct type *type)
{
    if (type->rank < 0 || type->rank > MAX_RANK)
        return rule_refuse(rule, "a tensor has at most %d axes, not %d", MAX_RANK, type->rank);
    for (int axis = 0; axis < type->rank; axis++)
        if (type->dims[axis] < 0)
            return rule_refuse(rule, "%s has a negative dimension", NAME(type));
    return type_is_valid(type) ||
           rule_refuse(rule, "%s has more than %d elements, which is the limit", NAME(type), MAX_ELEMENTS);
}

static void take_shape(const struct rule *rule, const struct type *shape)
{
    enum dtype dtype = rule->result->dtype;
    *rule->result = *shape;
    rule->result->dtype = dtype;
}

bool rule_given_shape(const struct rule *rule)
{
    take_shape(rule, &rule->node->type);
    return within_limits(rule, rule->result);
}

static bool is_amount(int64_t value, int64_t least)
{
    return value >= least && value <= MAX_ELEMENTS;
}

bool rule_sweep(const struct rule *rule, const struct type *input, int axis, struct sweep sweep,
                int64_t *places)
{
    const struct {
        const char *name;
        int64_t value, least;
    } amounts[] = {{"window size", sweep.size, 1},
                   {"stride", sweep.stride, 1},
                   {"dilation", sweep.dilation, 1},
                   {"padding", sweep.before, 0},
                   {"padding", sweep.after, 0}};
    for (size_t i = 0; i < COUNT_OF(amounts); i++)
        if (!is_amount(amounts[i].value, amounts[i].least))
            return rule_refuse(rule, "the %s along axis %d must be from %" PRId64 " to %d, not %" PRId64,
                               amounts[i].name, axis, amounts[i].least, MAX_ELEMENTS, amounts[i].value);
    int64_t reach = (sweep.size - 1) * sweep.dilation + 1,
            padded = sweep.before + input->dims[axis] + sweep.after;
    if (reach > padded && (padded || reach > 1))
        return rule_refuse(rule,
                           "the window spans %" PRId64 " elements, but axis %d of %s has only %" PRId64
                           " with its padding",
                           reach, axis, NAME(input), padded);
    *places = padded ? (padded - reach) / sweep.stride + 1 : 0;
    return true;
}

bool infer_broadcast(struct type *shape, const struct type *other)
{
    struct type both = {.dtype = shape->dtype, .rank = MAX(shape->rank, other->rank)};
    for (int back = 1; back <= both.rank; back++) {
        int64_t a = back <= shape->rank ? shape->dims[shape->rank - back] : 1;
        int64_t b = back <= other->rank ? other->dims[other->rank - back] : 1;
        if (a != b && a != 1 && b != 1)
            return false;
        both.dims[both.rank - back] = a == 1 ? b : a;
    }
    *shape = both;
    return true;
}

static bool check_arity(const struct rule *rule)
{
    const struct op_info *info = &op_table[rule->node->op];
    int given = rule->node->n_inputs;
    if (given >= info->min_inputs && given <= info->max_inputs)
        return true;
    if (info->min_inputs == info->max_inputs)
        return rule_refuse(rule, "takes %d operand%s, not %d", info->min_inputs,
                           info->min_inputs == 1 ? "" : "s", given);
    return rule_refuse(rule, "takes %d to %d operands, not %d", info->min_inputs, info->max_inputs, given);
}

static bool check_kind(const struct rule *rule, const struct type *type)
{
    switch (op_table[rule->node->op].operands) {
    case OPERANDS_NUMBER:
        return type->dtype != DTYPE_BOOL || rule_refuse(rule, "takes numbers, not %s", NAME(type));
    case OPERANDS_FLOAT:
        return dtype_is_float(type->dtype) || rule_refuse(rule, "takes floats, not %s", NAME(type));
    case OPERANDS_BITS:
        return !dtype_is_float(type->dtype) ||
               rule_refuse(rule, "takes integers or booleans, not %s", NAME(type));
    case OPERANDS_BOOL:
        return type->dtype == DTYPE_BOOL || rule_refuse(rule, "takes booleans, not %s", NAME(type));
    default: return true;
    }
}

static bool takes_indices(const struct node *node)
{
    return node->n_inputs >= 2 &&
           (node->op == OP_GATHER || node->op == OP_SCATTER_ADD || node->op == OP_WINDOW_SPREAD ||
            node->op == OP_SCATTER_REDUCE || node->op == OP_SEGMENT_REDUCE || node->op == OP_SUPPRESS);
}

/* The type that the operands share, leaving aside a condition or indices. */
static bool common_dtype(const struct rule *rule)
{
    const struct node *node = rule->node;
    int first = node->op == OP_WHERE, end = takes_indices(node) || node->op == OP_PUT ? 1 : node->n_inputs;
    end -= node->op == OP_ATTENTION && attention_lengths_index(node);
    const struct type *leader = rule_operand(rule, first);
    rule->result->dtype = leader->dtype;
    for (int i = first; i < end; i++) {
        const struct type *type = rule_operand(rule, i);
        if (!check_kind(rule, type))
            return false;
        if (type->dtype != leader->dtype && !(dtype_is_float(type->dtype) && dtype_is_float(leader->dtype)))
            return rule_refuse(rule, "the element types of %s and %s differ", NAME(leader), NAME(type));
        rule->result->dtype = dtype_promote(rule->result->dtype, type->dtype);
    }
    return true;
}

static bool quantization_dtype(const struct rule *rule)
{
    bool narrows = rule->node->op == OP_QUANTIZE;
    const struct type *x = rule_operand(rule, 0), *scale = rule_operand(rule, 1);
    enum dtype dtype = rule->result->dtype = narrows ? rule->node->type.dtype : scale->dtype;
    if (!check_kind(rule, x) || !check_kind(rule, rule_operand(rule, 2)))
        return false;
    if (!dtype_is_float(scale->dtype) || dtype_is_fp8(scale->dtype))
        return rule_refuse(rule, "the scale must be a float of 16 bits or more, not %s", NAME(scale));
    return !narrows || dtype_is_fp8(dtype) || (dtype_is_integer(dtype) && dtype_bits(dtype) <= 16) ||
           rule_refuse(rule, "gives FP8 or integers of up to 16 bits, not %s", dtype_name(dtype));
}

static bool infer_dtype(const struct rule *rule)
{
    const struct node *node = rule->node;
    if (node->op == OP_QUANTIZE || node->op == OP_DEQUANTIZE)
        return quantization_dtype(rule);
    if (node_has_8_bits(node) && node->n_inputs == 2 && rule_operand(rule, 1)->dtype == DTYPE_I8) {
        rule->result->dtype = DTYPE_I32;
        return true;
    }
    if (node->op == OP_WHERE && rule_operand(rule, 0)->dtype != DTYPE_BOOL)
        return rule_refuse(rule, "the condition must be boolean, not %s", NAME(rule_operand(rule, 0)));
    if (takes_indices(node) && !dtype_is_integer(rule_operand(rule, 1)->dtype))
        return rule_refuse(rule, "indices must be integers, not %s", NAME(rule_operand(rule, 1)));
    if (node->n_inputs && !common_dtype(rule))
        return false;
    if (!node->n_inputs || op_table[node->op].result == RESULT_GIVEN)
        rule->result->dtype = node->type.dtype;
    else if (op_table[node->op].result == RESULT_BOOL)
        rule->result->dtype = DTYPE_BOOL;
    else if (node_has_8_bits(node))
        rule->result->dtype = dtype_promote(rule->result->dtype, DTYPE_F32);
    return true;
}

static bool elementwise_shape(const struct rule *rule)
{
    for (int i = 1; i < rule->node->n_inputs; i++) {
        const struct type *type = rule_operand(rule, i);
        for (int j = 0; j < i; j++) {
            struct type other = *rule_operand(rule, j), both = other;
            if (type->rank && other.rank && type->rank != other.rank)
                return rule_refuse(rule, "the ranks of %s and %s differ", NAME(&other), NAME(type));
            if (!infer_broadcast(&both, type))
                return rule_refuse(rule, "the shapes of %s and %s do not broadcast", NAME(&other),
                                   NAME(type));
        }
        infer_broadcast(rule->result, type);
    }
    return true;
}

static bool constant_shape(const struct rule *rule)
{
    const struct type *value = &rule->node->attributes.constant.value.type;
    int64_t role = rule->node->attributes.constant.role;
    if (!rule_given_shape(rule))
        return false;
    if (role < ROLE_LITERAL || role > (rule->node->op == OP_STATE ? ROLE_BACKUP : ROLE_INTERNAL))
        return rule_refuse(rule, "there is no role %" PRId64, role);
    if (role == (rule->node->op == OP_STATE ? ROLE_LITERAL : ROLE_INTERNAL))
        return rule_refuse(rule, "cannot have the role %s", role == ROLE_LITERAL ? "literal" : "internal");
    if (!type_same_shape(value, rule->result) ||
        dtype_is_float(value->dtype) != dtype_is_float(rule->result->dtype))
        return rule_refuse(rule, "a value of %s cannot be stored as %s", NAME(value), NAME(rule->result));
    return true;
}

static bool check_axis(const struct rule *rule, const struct type *type)
{
    int64_t axis = rule->node->attributes.axis;
    return (axis >= 0 && axis < type->rank) || rule_refuse(rule, "%s has no axis %" PRId64, NAME(type), axis);
}

static bool check_axes(const struct rule *rule, int64_t axes)
{
    const struct type *x = rule_operand(rule, 0);
    return !((uint64_t)axes >> x->rank) ||
           rule_refuse(rule, "%s has no axis %d", NAME(x), 63 - __builtin_clzll((uint64_t)axes));
}

static bool reshape_shape(const struct rule *rule)
{
    const struct type *x = rule_operand(rule, 0);
    if (!rule_given_shape(rule))
        return false;
    return type_count(x) == type_count(rule->result) ||
           rule_refuse(rule, "%s has %" PRId64 " elements, but %s has %" PRId64, NAME(x), type_count(x),
                       NAME(rule->result), type_count(rule->result));
}

static bool transpose_shape(const struct rule *rule)
{
    const struct type *x = rule_operand(rule, 0);
    bool seen[MAX_RANK] = {0};
    for (int i = 0; i < x->rank; i++) {
        int64_t axis = rule->node->attributes.transpose.axes[i];
        if (axis < 0 || axis >= x->rank)
            return rule_refuse(rule, "%s has no axis %" PRId64, NAME(x), axis);
        if (seen[axis])
            return rule_refuse(rule, "axis %" PRId64 " of %s is named twice", axis, NAME(x));
        seen[axis] = true;
        rule->result->dims[i] = x->dims[axis];
    }
    return true;
}

static bool given_shape_of_same_rank(const struct rule *rule)
{
    const struct type *x = rule_operand(rule, 0);
    return rule_given_shape(rule) &&
           (x->rank == rule->result->rank ||
            rule_refuse(rule, "the ranks of %s and %s differ", NAME(x), NAME(rule->result)));
}

static bool slice_shape(const struct rule *rule)
{
    const struct type *x = rule_operand(rule, 0);
    if (!given_shape_of_same_rank(rule))
        return false;
    for (int axis = 0; axis < x->rank; axis++) {
        int64_t start = rule->node->attributes.slice.start[axis],
                step = rule->node->attributes.slice.step[axis];
        int64_t count = rule->result->dims[axis], last;
        if (!step)
            return rule_refuse(rule, "the step along axis %d is 0", axis);
        bool overflows =
            __builtin_mul_overflow(count - 1, step, &last) || __builtin_add_overflow(last, start, &last);
        if (count && (overflows || MIN(start, last) < 0 || MAX(start, last) >= x->dims[axis]))
            return rule_refuse(rule,
                               "%" PRId64 " elements from %" PRId64 " in steps of %" PRId64
                               " do not fit in axis %d of %s",
                               count, start, step, axis, NAME(x));
    }
    return true;
}

static bool broadcast_shape(const struct rule *rule)
{
    const struct type *x = rule_operand(rule, 0);
    if (!given_shape_of_same_rank(rule))
        return false;
    for (int axis = 0; axis < x->rank; axis++)
        if (x->dims[axis] != 1 && x->dims[axis] != rule->result->dims[axis])
            return rule_refuse(rule, "%s does not broadcast to %s", NAME(x), NAME(rule->result));
    return true;
}

static bool pad_shape(const struct rule *rule)
{
    for (int axis = 0; axis < rule->result->rank; axis++) {
        int64_t before = rule->node->attributes.pad.before[axis],
                after = rule->node->attributes.pad.after[axis];
        if (!is_amount(before, 0) || !is_amount(after, 0))
            return rule_refuse(rule, "the padding along axis %d must be from 0 to %d, not %" PRId64, axis,
                               MAX_ELEMENTS, is_amount(before, 0) ? after : before);
        rule->result->dims[axis] += before + after;
    }
    return true;
}

static bool concat_shape(const struct rule *rule)
{
    const struct type *first = rule_operand(rule, 0);
    int64_t axis = rule->node->attributes.axis;
    if (!check_axis(rule, first))
        return false;
    for (int i = 1; i < rule->node->n_inputs; i++) {
        const struct type *part = rule_operand(rule, i);
        struct type expected = *first;
        expected.dims[axis] = part->dims[axis];
        if (!type_same_shape(part, &expected))
            return rule_refuse(rule, "%s and %s may differ only along axis %" PRId64, NAME(first), NAME(part),
                               axis);
        rule->result->dims[axis] += part->dims[axis];
    }
    return true;
}

bool rule_gathered_shape(const struct rule *rule, const struct type *table)
{
    const struct type *indices = rule_operand(rule, 1);
    if (!check_axis(rule, table))
        return false;
    int axis = (int)rule->node->attributes.axis, rank = table->rank - 1 + indices->rank;
    if (rank > MAX_RANK)
        return rule_refuse(rule, "indexing %s with %s gives %d axes, and the limit is %d", NAME(table),
                           NAME(indices), rank, MAX_RANK);
    if (!table->dims[axis] && type_count(indices))
        return rule_refuse(rule, "axis %d of %s is empty, so %s cannot index it", axis, NAME(table),
                           NAME(indices));
    *rule->result = (struct type){.dtype = table->dtype, .rank = rank};
    for (int i = 0; i < rank; i++)
        rule->result->dims[i] = i < axis                   ? table->dims[i]
                                : i < axis + indices->rank ? indices->dims[i - axis]
                                                           : table->dims[i - indices->rank + 1];
    return true;
}

static bool reduce_shape(const struct rule *rule)
{
    const struct node *node = rule->node;
    if (!check_axes(rule, node->attributes.reduce.axes))
        return false;
    for (int axis = 0; axis < rule->result->rank; axis++) {
        if (!(node->attributes.reduce.axes >> axis & 1))
            continue;
        if (!rule->result->dims[axis] && (node->op == OP_REDUCE_MAX || node->op == OP_REDUCE_MIN))
            return rule_refuse(rule, "axis %d of %s is empty", axis, NAME(rule_operand(rule, 0)));
        rule->result->dims[axis] = 1;
    }
    return true;
}

bool rule_window_shape(const struct rule *rule, const struct type *input)
{
    const struct window_attributes *window = &rule->node->attributes.window;
    for (int axis = 0; axis < rule->result->rank; axis++) {
        struct sweep sweep = {window->size[axis], window->stride[axis], window->dilation[axis],
                              window->before[axis], window->after[axis]};
        if (!rule_sweep(rule, input, axis, sweep, &rule->result->dims[axis]))
            return false;
    }
    return true;
}

static bool normalize_shape(const struct rule *rule)
{
    double epsilon = rule->node->attributes.normalize.epsilon;
    return check_axes(rule, rule->node->attributes.normalize.axes) &&
           (epsilon >= 0 || rule_refuse(rule, "epsilon must be at least 0, not %g", epsilon));
}

/* The result starts with the first operand's shape. */
static bool infer_shape(const struct rule *rule)
{
    switch (rule->node->op) {
    case OP_INPUT: return rule_given_shape(rule);
    case OP_CONSTANT:
    case OP_STATE: return constant_shape(rule);
    case OP_IOTA: return rule_given_shape(rule) && check_axis(rule, rule->result);
    case OP_RESHAPE: return reshape_shape(rule);
    case OP_TRANSPOSE: return transpose_shape(rule);
    case OP_SLICE: return slice_shape(rule);
    case OP_BROADCAST: return broadcast_shape(rule);
    case OP_PAD: return pad_shape(rule);
    case OP_CONCAT: return concat_shape(rule);
    case OP_GATHER: return rule_gathered_shape(rule, rule_operand(rule, 0));
    case OP_PUT: return check_axis(rule, rule->result) && rule_put_shape(rule);
    case OP_SEARCH: return rule_search_type(rule);
    case OP_SCATTER_REDUCE:
    case OP_SEGMENT_REDUCE: return rule_scatter_shape(rule);
    case OP_WINDOW_SUM:
    case OP_WINDOW_MAX: return rule_window_shape(rule, rule_operand(rule, 0));
    case OP_MEAN:
    case OP_VARIANCE: return reduce_shape(rule);
    case OP_NORMALIZE: return normalize_shape(rule);
    case OP_CUMSUM:
    case OP_SOFTMAX:
    case OP_LOG_SOFTMAX: return check_axis(rule, rule->result);
    default: break;
    }
    switch (node_class(rule->node)) {
    case CLASS_ELEMENTWISE: return elementwise_shape(rule);
    case CLASS_REDUCE: return reduce_shape(rule);
    case CLASS_CONTRACTION: return rule_contraction_shape(rule);
    case CLASS_DEDICATED: return rule_dedicated_type(rule);
    default: return rule_training_type(rule);
    }
}

bool infer_type(const struct node *node, struct type *type, char *reason, size_t reason_size)
{
    struct type result = {0}; /* `type` may be the node's own */
    struct rule rule = {.node = node, .result = &result, .reason_size = reason_size};
    rule.reason = reason;
    if (!check_arity(&rule) || !infer_dtype(&rule))
        return false;
    if (node->n_inputs)
        take_shape(&rule, rule_operand(&rule, 0));
    if (!infer_shape(&rule) || !within_limits(&rule, &result))
        return false;
    *type = result;
    return true;
}
