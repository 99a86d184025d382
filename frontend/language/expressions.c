#include "frontend/language/sizes.h"

#include <string.h>

struct value evaluate_list(struct interpreter *in, struct sequence items)
{
    struct value list = EMPTY_LIST;
    for (const struct syntax *item = items.first; item && list.kind; item = item->next)
        list = list_append(in, list, evaluate(in, item));
    return list;
}

struct value evaluate_condition(struct interpreter *in, const struct syntax *expression)
{
    struct value value = evaluate(in, expression);
    if (!value.kind || value.kind == VALUE_BOOL)
        return value;
    locate(in, expression);
    return fail(in, "a condition must be true or false, not %s%s", value_describe(in, value),
                value.kind == VALUE_TENSOR ? "; 'where' chooses by a tensor's elements" : "");
}

struct value evaluate_source(struct interpreter *in, const struct syntax *expression)
{
    struct value value = evaluate(in, expression);
    if (!value.kind || value.kind == VALUE_LIST)
        return value;
    locate(in, expression);
    return fail(in, "'for' runs over a list, such as range(4), not %s", value_describe(in, value));
}

static struct value append_if_chosen(struct interpreter *in, const struct syntax *comprehension,
                                     struct value list)
{
    struct value chosen =
        comprehension->condition ? evaluate_condition(in, comprehension->condition) : value_bool(true);
    if (!chosen.kind)
        return ABSENT;
    return chosen.integer ? list_append(in, list, evaluate(in, comprehension->value)) : list;
}

static struct value evaluate_comprehension(struct interpreter *in, const struct syntax *comprehension)
{
    struct value source = evaluate_source(in, comprehension->source);
    struct value list = source.kind ? EMPTY_LIST : ABSENT;
    size_t n_bindings = in->bindings.count;
    for (int i = 0; list.kind && i < source.count; i++) {
        bool bound = unpack(in, comprehension->items, list_item(source, i), bind_local);
        list = bound ? append_if_chosen(in, comprehension, list) : ABSENT;
        unbind(in, n_bindings);
    }
    return list;
}

static struct value read_attribute(struct interpreter *in, struct value target, const char *name)
{
    if (target.kind != VALUE_TENSOR)
        return fail(in, "%s has no attribute '%s'", value_describe(in, target), name);
    const struct type *type = &target.node->type;
    if (!strcmp(name, "shape"))
        return shape_value(in, target.node);
    if (!strcmp(name, "ndim"))
        return value_integer(type->rank);
    if (!strcmp(name, "dtype"))
        return value_string(dtype_name(type->dtype));
    return fail(in, "a tensor has 'shape', 'ndim' and 'dtype', but no '%s'; a block is applied as x |> block",
                name);
}

static struct value evaluate_binary(struct interpreter *in, struct value left, const struct syntax *link)
{
    bool decided = left.kind == VALUE_BOOL && link->operation == (left.integer ? OPERATOR_OR : OPERATOR_AND);
    if (decided)
        return left;
    struct value right = evaluate(in, link->value);
    locate(in, link);
    return right.kind ? apply_binary(in, link->operation, left, right) : ABSENT;
}

static struct value evaluate_chain(struct interpreter *in, const struct syntax *chain)
{
    struct value value = evaluate(in, chain->value);
    for (const struct syntax *link = chain->items.first; link && value.kind; link = link->next) {
        locate(in, link);
        if (!spend_steps(in, 1))
            return ABSENT;
        switch (link->kind) {
        case SYNTAX_CALL: value = evaluate_call(in, link, value); break;
        case SYNTAX_INDEX: value = apply_index(in, value, link); break;
        case SYNTAX_ATTRIBUTE: value = read_attribute(in, value, link->name->text); break;
        default: value = evaluate_binary(in, value, link); break;
        }
    }
    return value;
}

static struct value evaluate_unary(struct interpreter *in, const struct syntax *unary)
{
    struct value operand = evaluate(in, unary->value);
    locate(in, unary);
    return operand.kind ? apply_unary(in, unary->operation, operand) : ABSENT;
}

static struct value evaluate_conditional(struct interpreter *in, const struct syntax *conditional)
{
    struct value chosen = evaluate_condition(in, conditional->condition);
    return chosen.kind ? evaluate(in, chosen.integer ? conditional->value : conditional->otherwise) : ABSENT;
}

static struct value evaluate_by_kind(struct interpreter *in, const struct syntax *expression)
{
    switch (expression->kind) {
    case SYNTAX_BOOL: return value_bool(expression->integer);
    case SYNTAX_INTEGER: return value_integer(expression->integer);
    case SYNTAX_REAL: return value_real(expression->real);
    case SYNTAX_STRING: return value_string(expression->text);
    case SYNTAX_NAME: return find_value(in, expression->name);
    case SYNTAX_LIST: return evaluate_list(in, expression->items);
    case SYNTAX_COMPREHENSION: return evaluate_comprehension(in, expression);
    case SYNTAX_UNARY: return evaluate_unary(in, expression);
    case SYNTAX_CONDITIONAL: return evaluate_conditional(in, expression);
    case SYNTAX_CALL: return evaluate_call(in, expression, ABSENT);
    case SYNTAX_CHAIN: return evaluate_chain(in, expression);
    default: return NONE;
    }
}

struct value evaluate(struct interpreter *in, const struct syntax *expression)
{
    if (!descend(in, expression))
        return ABSENT;
    struct value value = evaluate_by_kind(in, expression);
    in->depth--;
    return value;
}
