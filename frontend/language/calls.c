/* Matching a call's arguments to a block's parameters, and running the block. */
#include "base/suggest.h"
#include "frontend/language/sizes.h"

#include <string.h>

struct call {
    const struct block *block;
    const char *name;
    struct value arguments[MAX_PARAMETERS];
    const struct syntax *next_parameter; /* takes the next positional argument */
    int next_index;
    bool seen_named;
    enum precision pinned;
    bool shared, inference;
};

static struct call start_call(const struct interpreter *in, const struct block *block)
{
    return (struct call){.block = block,
                         .name = block->syntax->name->text,
                         .next_parameter = block->syntax->items.first,
                         .pinned = in->context.pinned,
                         .shared = in->context.shared,
                         .inference = in->context.inference};
}

static bool pass_positional(struct interpreter *in, struct call *call, struct value value)
{
    const struct syntax *parameter = call->next_parameter;
    if (call->seen_named)
        return reject(in, "%s: an argument without a name cannot follow a named one", call->name);
    if (!parameter)
        return reject(in, "%s takes at most %d argument%s, counting one that '|>' passes", call->name,
                      call->next_index, call->next_index == 1 ? "" : "s");
    struct value *slot = &call->arguments[call->next_index];
    if (parameter->is_rest) {
        *slot = list_append(in, slot->kind ? *slot : EMPTY_LIST, value);
        return slot->kind;
    }
    *slot = value;
    call->next_parameter = parameter->next;
    call->next_index++;
    return check_argument(in, call->block, parameter, value);
}

static bool reject_name(struct interpreter *in, const struct call *call, const char *name)
{
    struct suggestion suggestion = {.word = name};
    struct text names = {0};
    FOR_EACH (parameter, call->block->syntax->items) {
        suggestion_offer(&suggestion, parameter->name->text);
        text_format(&names, "%s%s", names.length ? ", " : "", parameter->name->text);
    }
    suggestion_offer(&suggestion, "precision");
    suggestion_offer(&suggestion, "shared");
    suggestion_offer(&suggestion, "training");
    FOR_EACH (parameter, call->block->syntax->items) /* an abbreviation, such as `pad` */
        if (!suggestion.best && !strncmp(parameter->name->text, name, strlen(name)))
            suggestion.best = parameter->name->text;
    fail(in, "%s(%s) has no parameter '%s'%s", call->name, text_string(&names), name,
         suggestion_hint(&suggestion).text);
    text_release(&names);
    return false;
}

/* Every block takes these. Its own parameters come first, so a new option breaks no model. */
static bool pass_option(struct interpreter *in, struct call *call, const char *name, struct value value)
{
    if (!strcmp(name, "precision"))
        return (value.kind == VALUE_STRING && precision_parse(value.string, &call->pinned) &&
                call->pinned <= PRECISION_BF16) ||
               reject(in, "'precision' must be fp32, tf32, fp16, bf16 or auto, not %s",
                      value_describe(in, value));
    bool is_shared = !strcmp(name, "shared");
    if (!is_shared && strcmp(name, "training") != 0)
        return reject_name(in, call, name);
    if (value.kind != VALUE_BOOL)
        return reject(in, "'%s' must be true or false, not %s", name, value_describe(in, value));
    if (is_shared)
        call->shared = value.integer;
    else
        call->inference = !value.integer;
    return true;
}

static bool pass_named(struct interpreter *in, struct call *call, const struct symbol *name,
                       struct value value)
{
    struct value *slot = call->arguments;
    call->seen_named = true;
    FOR_EACH (parameter, call->block->syntax->items) {
        if (parameter->name == name) {
            if (slot->kind)
                return reject(in, "%s: '%s' is given twice", call->name, name->text);
            *slot =
                parameter->is_rest && value.kind != VALUE_LIST ? list_append(in, EMPTY_LIST, value) : value;
            return slot->kind && check_argument(in, call->block, parameter, value);
        }
        slot++;
    }
    return pass_option(in, call, name->text, value);
}

static bool pass_arguments(struct interpreter *in, struct call *call, struct sequence arguments)
{
    FOR_EACH (argument, arguments) {
        struct value value = evaluate(in, argument->value);
        locate(in, argument);
        if (!value.kind || !(argument->name ? pass_named(in, call, argument->name, value)
                                            : pass_positional(in, call, value)))
            return false;
    }
    return true;
}

static bool check_complete(struct interpreter *in, const struct call *call)
{
    const struct value *argument = call->arguments;
    FOR_EACH (parameter, call->block->syntax->items)
        if (!argument++->kind && !parameter->value && !parameter->is_rest)
            return reject(in, "%s needs the argument '%s'", call->name, parameter->name->text);
    return true;
}

/* In the block's own context, where a default sees the parameters before it. */
static bool bind_parameters(struct interpreter *in, struct call *call)
{
    struct value *argument = call->arguments;
    FOR_EACH (parameter, call->block->syntax->items) {
        if (!argument->kind)
            *argument = parameter->is_rest ? EMPTY_LIST : evaluate(in, parameter->value);
        if (!argument->kind)
            return false;
        bind_local(in, parameter->name, *argument++);
    }
    return true;
}

static struct value run_body(struct interpreter *in, const struct syntax *body)
{
    if (!execute(in, body))
        return ABSENT;
    struct value result = in->returned.kind ? in->returned : NONE;
    in->returned = ABSENT;
    return result;
}

/* Leaves the context changed; the caller restores it. */
static struct value run_call(struct interpreter *in, struct call *call)
{
    const struct block *block = call->block;
    if (block->realm == REALM_USER && ++in->context.n_calls > MAX_NESTING) {
        in->context.path = "";
        return fail(in, "calls of '%s' are nested deeper than %d, which is the limit", call->name,
                    MAX_NESTING);
    }
    in->context.pinned = call->pinned;
    in->context.shared = call->shared;
    in->context.inference = call->inference;
    if (block->realm == REALM_PRELUDE)
        begin_layer(in, call->name);
    in->context.realm = block->realm;
    in->context.block = block;
    in->context.first_binding = in->bindings.count;
    struct value result = ABSENT;
    if (bind_parameters(in, call))
        result = block->syntax->body           ? run_body(in, block->syntax->body)
                 : graph_has_ranges(in->graph) ? run_sized_builtin(in, block, call->arguments)
                                               : block->builtin(in, call->arguments);
    unbind(in, in->context.first_binding);
    return result;
}

struct value evaluate_call(struct interpreter *in, const struct syntax *syntax, struct value piped)
{
    const struct block *block = find_block(in, syntax->name);
    if (!block)
        return ABSENT;
    struct call call = start_call(in, block);
    if ((piped.kind && !pass_positional(in, &call, piped)) || !pass_arguments(in, &call, syntax->items))
        return ABSENT;
    struct context caller = in->context;
    struct value result = ABSENT;
    if (!syntax->label || enter_label(in, syntax->label)) {
        locate(in, syntax);
        result = check_complete(in, &call) ? run_call(in, &call) : ABSENT;
    }
    in->context = caller;
    return result;
}

struct value call_block(struct interpreter *in, const struct block *block, const struct value *arguments)
{
    struct call call = start_call(in, block);
    struct value *slot = call.arguments;
    FOR_EACH (parameter, block->syntax->items) {
        *slot = *arguments++;
        if (slot->kind && !parameter->is_rest && !check_argument(in, block, parameter, *slot))
            return ABSENT;
        slot++;
    }
    struct context caller = in->context;
    struct value result = check_complete(in, &call) ? run_call(in, &call) : ABSENT;
    in->context = caller;
    return result;
}

struct value call_prelude(struct interpreter *in, const char *name, struct value a, struct value b)
{
    struct symbol *symbol = symbol_intern(&in->pool, name, strlen(name));
    struct call call = start_call(in, meaning_of(in, symbol)->blocks[REALM_PRELUDE]);
    call.arguments[0] = a;
    call.arguments[1] = b;
    struct context caller = in->context;
    struct value result = run_call(in, &call);
    in->context = caller;
    return result;
}
