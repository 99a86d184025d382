#include "frontend/language/interpreter.h"

static bool execute_body(struct interpreter *in, const struct syntax *body)
{
    for (const struct syntax *each = body->items.first; each && !in->returned.kind; each = each->next)
        if (!execute(in, each))
            return false;
    return true;
}

static bool execute_for(struct interpreter *in, const struct syntax *loop)
{
    struct value source = evaluate_source(in, loop->source);
    for (int i = 0; i < source.count && !in->returned.kind; i++)
        if (!unpack(in, loop->items, list_item(source, i), assign) || !execute_body(in, loop->body))
            return false;
    return source.kind;
}

static bool execute_if(struct interpreter *in, const struct syntax *choice)
{
    struct value chosen = evaluate_condition(in, choice->condition);
    if (!chosen.kind)
        return false;
    if (chosen.integer)
        return execute_body(in, choice->body);
    return !choice->otherwise || execute(in, choice->otherwise);
}

static bool execute_scope(struct interpreter *in, const struct syntax *scope)
{
    const char *path = in->context.path;
    bool done = enter_label(in, scope->label) && execute_body(in, scope->body);
    in->context.path = path;
    return done;
}

static bool execute_return(struct interpreter *in, const struct syntax *statement)
{
    if (!in->context.block)
        return reject(in, "'return' is outside a block; a model's results are declared with 'output'");
    in->returned = evaluate(in, statement->value);
    return in->returned.kind;
}

/* Nothing works in place, so a dropped result is always a mistake. */
static bool execute_expression(struct interpreter *in, const struct syntax *expression)
{
    struct value value = evaluate(in, expression);
    if (value.kind <= VALUE_NONE)
        return value.kind;
    locate(in, expression);
    return reject(in, "the result, %s, is not used; assign it%s", value_describe(in, value),
                  in->context.block ? " or return it" : " or make it an output");
}

static bool execute_by_kind(struct interpreter *in, const struct syntax *statement)
{
    switch (statement->kind) {
    case SYNTAX_BODY: return execute_body(in, statement);
    case SYNTAX_ASSIGN: return unpack(in, statement->items, evaluate(in, statement->value), assign);
    case SYNTAX_RETURN: return execute_return(in, statement);
    case SYNTAX_FOR: return execute_for(in, statement);
    case SYNTAX_IF: return execute_if(in, statement);
    case SYNTAX_SCOPE: return execute_scope(in, statement);
    case SYNTAX_PARAM: return declare_params(in, statement);
    case SYNTAX_INPUT: return declare_input(in, statement);
    case SYNTAX_OUTPUT: return declare_outputs(in, statement);
    case SYNTAX_INCLUDE: return include_file(in, statement);
    case SYNTAX_ENTRY: return declare_entry(in, statement);
    case SYNTAX_TRAIN: return declare_train_block(in, statement);
    case SYNTAX_BLOCK: return true; /* defined before its file began to run */
    default: return execute_expression(in, statement);
    }
}

bool execute(struct interpreter *in, const struct syntax *statement)
{
    if (!descend(in, statement))
        return false;
    bool done = execute_by_kind(in, statement);
    in->depth--;
    return done;
}
