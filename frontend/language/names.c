/* Variables and blocks by name. A symbol points at its newest binding, so a lookup takes constant time. */
#include "base/suggest.h"
#include "frontend/language/interpreter.h"

struct meaning *meaning_of(struct interpreter *in, struct symbol *symbol)
{
    if (!symbol->meaning)
        symbol->meaning = arena_allocate(&in->pool.arena, 1, sizeof *symbol->meaning);
    return symbol->meaning;
}

static struct value *local_variable(struct interpreter *in, const struct meaning *meaning)
{
    return meaning->binding > in->context.first_binding ? &in->bindings.items[meaning->binding - 1].value
                                                        : NULL;
}

static bool suits(struct value value, bool only_blocks)
{
    return only_blocks ? value.kind == VALUE_BLOCK : value.kind != VALUE_ABSENT;
}

static struct value look_up(struct interpreter *in, struct symbol *symbol, bool only_blocks)
{
    struct meaning *meaning = meaning_of(in, symbol);
    const struct value *local = local_variable(in, meaning);
    if (local && suits(*local, only_blocks))
        return *local;
    meaning->is_read |= in->context.realm == REALM_USER;
    /* The prelude keeps names that start with an underscore to itself. */
    enum realm last = symbol->text[0] == '_' ? in->context.realm : REALM_PRELUDE;
    for (enum realm realm = in->context.realm; realm <= last; realm++) {
        if (suits(meaning->variables[realm], only_blocks))
            return meaning->variables[realm];
        if (meaning->blocks[realm])
            return (struct value){VALUE_BLOCK, .block = meaning->blocks[realm]};
    }
    return ABSENT;
}

static void fail_unknown(struct interpreter *in, const struct symbol *symbol, bool only_blocks)
{
    struct suggestion suggestion = {.word = symbol->text};
    for (size_t i = in->pool.symbols.count; i-- > 0;) /* the model's own names come first */
        if (look_up(in, in->pool.symbols.items[i], only_blocks).kind)
            suggestion_offer(&suggestion, in->pool.symbols.items[i]->text);
    if (!only_blocks) {
        suggestion_offer(&suggestion, "true");
        suggestion_offer(&suggestion, "false");
        suggestion_offer(&suggestion, "none");
    }
    fail(in, "unknown %s '%s'%s", only_blocks ? "block" : "name", symbol->text,
         suggestion_hint(&suggestion).text);
}

struct value find_value(struct interpreter *in, struct symbol *symbol)
{
    struct value value = look_up(in, symbol, false);
    if (!value.kind)
        fail_unknown(in, symbol, false);
    return value;
}

const struct block *find_block(struct interpreter *in, struct symbol *symbol)
{
    struct value value = look_up(in, symbol, true);
    if (value.kind)
        return value.block;
    value = look_up(in, symbol, false);
    if (value.kind)
        fail(in, "'%s' is %s, not a block", symbol->text, value_describe(in, value));
    else
        fail_unknown(in, symbol, true);
    return NULL;
}

void bind_local(struct interpreter *in, struct symbol *symbol, struct value value)
{
    struct meaning *meaning = meaning_of(in, symbol);
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): a list with room has items */
    LIST_PUSH(in->bindings, (struct local){meaning, value, meaning->binding});
    meaning->binding = in->bindings.count;
}

void unbind(struct interpreter *in, size_t n_kept)
{
    while (in->bindings.count > n_kept) {
        const struct local *binding = &in->bindings.items[--in->bindings.count];
        binding->meaning->binding = binding->hidden;
    }
}

void assign(struct interpreter *in, struct symbol *symbol, struct value value)
{
    struct meaning *meaning = meaning_of(in, symbol);
    struct value *local = local_variable(in, meaning);
    if (local)
        *local = value;
    else if (in->context.block)
        bind_local(in, symbol, value);
    else
        meaning->variables[in->context.realm] = value;
}

bool unpack(struct interpreter *in, struct sequence names, struct value value,
            void (*set)(struct interpreter *in, struct symbol *symbol, struct value value))
{
    if (!value.kind)
        return false;
    locate(in, names.first);
    if (names.count > 1 && (value.kind != VALUE_LIST || value.count != names.count))
        return reject(in, "expected a list of %d values, not %s", names.count, value_describe(in, value));
    int i = 0;
    FOR_EACH (name, names)
        set(in, name->name, names.count > 1 ? list_item(value, i++) : value);
    return spend_steps(in, names.count);
}
