/* Defining blocks, and the types that their parameters may name. */
#include "base/suggest.h"
#include "frontend/language/builtins.h"

#include <string.h>

#define KIND(name) (1U << VALUE_##name)

#define INTEGERS (KIND(INTEGER) | KIND(SIZE))

struct parameter_type {
    const char *name, *description;
    unsigned kinds, item_kinds;
};

static const struct parameter_type parameter_types[] = {
    {"tensor", "a tensor", KIND(TENSOR)},
    {"int", "an integer", INTEGERS},
    {"ints", "an integer or a list of integers", INTEGERS | KIND(LIST), INTEGERS},
    {"number", "a number", INTEGERS | KIND(REAL) | KIND(REAL_SIZE)},
    {"bool", "true or false", KIND(BOOL)},
    {"string", "a string", KIND(STRING)},
    {"list", "a list", KIND(LIST), ~0U},
    {"tensors", "a list of tensors", KIND(LIST), KIND(TENSOR)},
    {"block", "a block", KIND(BLOCK)},
};

static const struct parameter_type *find_type(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(parameter_types); i++)
        if (!strcmp(name, parameter_types[i].name))
            return &parameter_types[i];
    return NULL;
}

static bool has_type(struct value value, const struct parameter_type *type)
{
    if (!(type->kinds >> value.kind & 1))
        return false;
    for (int i = 0; type->item_kinds != ~0U && i < value.count; i++)
        if (!(type->item_kinds >> list_item(value, i).kind & 1))
            return false;
    return true;
}

bool check_argument(struct interpreter *in, const struct block *block, const struct syntax *parameter,
                    struct value value)
{
    bool optional = parameter->value && parameter->value->kind == SYNTAX_NONE;
    if (!parameter->source || (optional && value.kind == VALUE_NONE))
        return true;
    const struct parameter_type *type = find_type(parameter->source->name->text);
    if (has_type(value, type))
        return type->item_kinds == ~0U || spend_steps(in, value.count);
    bool fractional = value.kind == VALUE_REAL && type->kinds & KIND(INTEGER);
    bool is_users = in->context.realm == REALM_USER;
    return reject(in, "%s%s'%s' must be %s, not %s%s", is_users ? block->syntax->name->text : "",
                  is_users ? ": " : "", parameter->name->text, type->description, value_describe(in, value),
                  fractional ? "; '//' divides integers" : "");
}

static bool check_parameter(struct interpreter *in, const struct syntax *definition,
                            const struct syntax *parameter)
{
    locate(in, parameter);
    for (const struct syntax *other = definition->items.first; other != parameter; other = other->next) {
        if (other->name == parameter->name)
            return reject(in, "the parameter '%s' is declared twice", parameter->name->text);
        if (other->is_rest && parameter->is_rest)
            return reject(in, "only one parameter can take the remaining arguments");
    }
    if (!parameter->source || find_type(parameter->source->name->text))
        return true;
    struct suggestion suggestion = {.word = parameter->source->name->text};
    for (size_t i = 0; i < COUNT_OF(parameter_types); i++)
        suggestion_offer(&suggestion, parameter_types[i].name);
    locate(in, parameter->source);
    return reject(in, "unknown parameter type '%s'%s", suggestion.word, suggestion_hint(&suggestion).text);
}

static builtin_function *find_builtin(const struct interpreter *in, const char *name)
{
    for (const struct builtin *builtin = in->host_builtins; builtin && builtin->name; builtin++)
        if (!strcmp(name, builtin->name))
            return builtin->function;
    return builtin_find(name);
}

bool define_block(struct interpreter *in, const struct syntax *definition)
{
    enum realm realm = in->context.realm;
    const char *name = definition->name->text;
    const struct block **slot = &meaning_of(in, definition->name)->blocks[realm];
    locate(in, definition);
    if (*slot)
        return reject(in, "the block '%s' is already defined at %s:%d", name,
                      (*slot)->syntax->location.file->path, (*slot)->syntax->location.line);
    if (definition->items.count > MAX_PARAMETERS)
        return reject(in, "a block has more than %d parameters, which is the limit", MAX_PARAMETERS);
    struct block block = {definition, realm, realm == REALM_PRELUDE ? find_builtin(in, name) : NULL};
    if (!definition->body && !block.builtin)
        return reject(in, "the block '%s' has no body", name);
    FOR_EACH (parameter, definition->items)
        if (!check_parameter(in, definition, parameter))
            return false;
    *slot = arena_copy(&in->pool.arena, &block, sizeof block);
    /* Layers keep the names of standard blocks as their kinds. */
    if (realm == REALM_PRELUDE)
        definition->name->text = arena_format(&in->graph->arena, "%s", name);
    return true;
}
