/* The builtins that add nothing to the graph. */
#include "frontend/language/builtins.h"

#include <math.h>
#include <string.h>

static struct value builtin_len(struct interpreter *in, const struct value *arguments)
{
    (void)in;
    return value_integer(arguments[0].count);
}

static struct value builtin_range(struct interpreter *in, const struct value *arguments)
{
    bool from_zero = arguments[1].kind == VALUE_NONE;
    int64_t next = from_zero ? 0 : arguments[0].integer, stop = arguments[!from_zero].integer;
    int64_t step = arguments[2].integer;
    if (!step)
        return fail(in, "the step cannot be 0");
    struct value list = EMPTY_LIST;
    while (list.kind && (step > 0 ? next < stop : next > stop)) {
        list = list_append(in, list, value_integer(next));
        if (__builtin_add_overflow(next, step, &next))
            break;
    }
    return list;
}

static struct value builtin_int(struct interpreter *in, const struct value *arguments)
{
    struct value x = arguments[0];
    if (x.kind == VALUE_INTEGER || x.kind == VALUE_BOOL)
        return value_integer(x.integer);
    if (x.kind != VALUE_REAL || !(fabs(x.real) < 0x1p63))
        return fail(in, "%s cannot become an integer", value_describe(in, x));
    return value_integer((int64_t)x.real);
}

static struct value builtin_type(struct interpreter *in, const struct value *arguments)
{
    static const char *const names[] = {"",     "none",   "bool",  "int", "float", "string",
                                        "list", "tensor", "block", "int", "float"};
    (void)in;
    return value_string(names[arguments[0].kind]);
}

static struct value builtin_str(struct interpreter *in, const struct value *arguments)
{
    return value_join(in, arguments[0].count ? arguments[0].list->items : NULL, arguments[0].count);
}

static struct value builtin_print(struct interpreter *in, const struct value *arguments)
{
    struct value message = builtin_str(in, arguments);
    if (!message.kind)
        return ABSENT;
    diag_note(in->diag, "%s:%d: %s", in->location.file->path, in->location.line, message.string);
    return spend_steps(in, 1000) ? NONE : ABSENT;
}

static struct value builtin_assert(struct interpreter *in, const struct value *arguments)
{
    if (arguments[0].integer)
        return NONE;
    struct value message = builtin_str(in, arguments + 1);
    if (!message.kind)
        return ABSENT;
    if (!strcmp(in->layer->kind, "assert")) /* the model's own message needs no prefix */
        in->context.realm = REALM_USER;
    return fail(in, "%s", message.string[0] ? message.string : "the assertion does not hold");
}

const struct builtin value_builtins[] = {
    {"assert", builtin_assert}, {"int", builtin_int}, {"len", builtin_len},   {"print", builtin_print},
    {"range", builtin_range},   {"str", builtin_str}, {"type", builtin_type}, {0},
};

builtin_function *builtin_find(const char *name)
{
    const struct builtin *tables[] = {value_builtins,     leaf_builtins, graph_builtins, selection_builtins,
                                      recurrent_builtins, size_builtins, state_builtins, config_builtins};
    for (size_t i = 0; i < COUNT_OF(tables); i++)
        for (const struct builtin *builtin = tables[i]; builtin->name; builtin++)
            if (!strcmp(name, builtin->name))
                return builtin->function;
    enum op op;
    bool is_op = op_parse(name + (name[0] == '_'), &op);
    return is_op && op_table[op].class == CLASS_ELEMENTWISE ? builtin_elementwise : NULL;
}
