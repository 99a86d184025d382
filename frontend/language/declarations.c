/* A model's interface: params, inputs and outputs. */
#include "base/suggest.h"
#include "frontend/language/sizes.h"

#include <string.h>

/* ABSENT, without an error, unless `text` is one expression with a value. */
static struct value read_setting(struct interpreter *in, const char *text)
{
    struct diag quiet = {0}, *diag = in->diag;
    struct source_file *file = arena_allocate(&in->graph->arena, 1, sizeof *file);
    *file = (struct source_file){"--set", arena_copy(&in->graph->arena, text, strlen(text))};
    const struct syntax *body = syntax_parse(file, &in->pool, &quiet);
    in->diag = &quiet;
    bool is_expression = body && body->items.count == 1 && body->items.first->kind < SYNTAX_BODY;
    struct value value = is_expression ? evaluate(in, body->items.first) : ABSENT;
    in->diag = diag;
    diag_clear(&quiet);
    return value;
}

/* A setting has the type of the param's default. */
static struct value apply_setting(struct interpreter *in, const struct setting *setting, struct value usual)
{
    static const char *const wanted[] = {
        [VALUE_NONE] = "a value",  [VALUE_BOOL] = "true or false",          [VALUE_INTEGER] = "an integer",
        [VALUE_REAL] = "a number", [VALUE_LIST] = "a list, such as [1, 2]", [VALUE_BLOCK] = "a block"};
    if (usual.kind == VALUE_STRING)
        return value_string(setting->value);
    struct size_range range;
    usual.kind = usual.kind == VALUE_SIZE        ? VALUE_INTEGER
                 : usual.kind == VALUE_REAL_SIZE ? VALUE_REAL
                                                 : usual.kind;
    struct value value =
        setting_to_range(setting, &range)
            ? value_of_extent(in, extent_of_range(in->graph, &range, in->options->cut), false)
            : read_setting(in, setting->value);
    if (value_is_size(value) &&
        (usual.kind == VALUE_REAL || (usual.kind == VALUE_INTEGER && value.kind == VALUE_SIZE)))
        return value_of_extent(in, value.extent, usual.kind == VALUE_REAL);
    if (usual.kind == VALUE_REAL && value.kind == VALUE_INTEGER)
        return value_real(value_number(value));
    if (value.kind == usual.kind || (value.kind && usual.kind == VALUE_NONE))
        return value;
    diag_error(in->diag, "--set %s=%s: '%s' takes %s", setting->name, setting->value, setting->name,
               wanted[usual.kind]);
    return ABSENT;
}

static bool declare_param(struct interpreter *in, const struct syntax *param)
{
    struct value usual = evaluate(in, param->value), value = usual;
    struct meaning *meaning = meaning_of(in, param->name);
    locate(in, param);
    if (meaning->is_param)
        return reject(in, "the param '%s' is declared twice", param->name->text);
    if (usual.kind == VALUE_TENSOR)
        return reject(in, "a param cannot be a tensor; 'weight' declares one that is learned");
    for (size_t i = 0; value.kind && i < in->options->n_settings; i++)
        if (!strcmp(in->options->settings[i].name, param->name->text))
            value = apply_setting(in, &in->options->settings[i], usual);
    meaning->is_param = true;
    assign(in, param->name, value);
    return value.kind;
}

bool declare_params(struct interpreter *in, const struct syntax *statement)
{
    FOR_EACH (param, statement->items)
        if (!declare_param(in, param))
            return false;
    return true;
}

static bool reject_setting(struct interpreter *in, const char *name)
{
    struct suggestion suggestion = {.word = name};
    struct text params = {0};
    for (size_t i = 0; i < in->pool.symbols.count; i++) {
        struct symbol *symbol = in->pool.symbols.items[i];
        if (meaning_of(in, symbol)->is_param) {
            suggestion_offer(&suggestion, symbol->text);
            text_format(&params, "%s%s", params.length ? ", " : "", symbol->text);
        }
    }
    diag_error(in->diag, "--set: the model has no param '%s' (it has %s)%s", name,
               params.length ? text_string(&params) : "none", suggestion_hint(&suggestion).text);
    text_release(&params);
    return false;
}

bool check_settings(struct interpreter *in)
{
    for (size_t i = 0; i < in->options->n_settings; i++) {
        const char *name = in->options->settings[i].name;
        if (!meaning_of(in, symbol_intern(&in->pool, name, strlen(name)))->is_param)
            return reject_setting(in, name);
    }
    return true;
}

bool declare_input(struct interpreter *in, const struct syntax *input)
{
    const char *name = input->name->text;
    struct meaning *meaning = meaning_of(in, input->name);
    if (in->context.block)
        return reject(in, "'input' cannot be inside a block");
    if (meaning->is_input)
        return reject(in, "the input '%s' is declared twice", name);
    meaning->is_input = true;
    struct value dtype = evaluate(in, input->value);
    struct value shape = dtype.kind ? evaluate_list(in, input->items) : ABSENT;
    struct type type;
    struct sizes sizes;
    locate(in, input->value);
    if (!shape.kind || !value_to_sizes(in, shape, &sizes) ||
        !value_to_type(in, dtype, holds_size(shape) ? capacities_of(in, &sizes) : shape, &type))
        return false;
    if (!type_count(&type))
        return reject(in, "the input '%s' is empty: %s", name, type_name(&type).text);
    locate(in, input);
    begin_layer(in, "input");
    struct node *node = build_sized_input(in->graph, name, type.dtype, &sizes);
    struct value value = built(in, node);
    assign(in, input->name, value);
    return value.kind;
}

bool declare_outputs(struct interpreter *in, const struct syntax *statement)
{
    if (in->context.block)
        return reject(in, "'output' cannot be inside a block; a block gives its result with 'return'");
    if (in->training.has_begun)
        return reject(
            in,
            "'output' cannot be inside the train block; declare it in the model, and name it with --outputs");
    FOR_EACH (output, statement->items) {
        struct value value = evaluate(in, output->value);
        struct meaning *meaning = meaning_of(in, output->name);
        locate(in, output);
        if (value.kind != VALUE_TENSOR)
            return reject(in, "an output must be a tensor, not %s", value_describe(in, value));
        if (meaning->is_output)
            return reject(in, "the output '%s' is declared twice", output->name->text);
        meaning->is_output = true;
        assign(in, output->name, value);
        graph_add_output(in->graph, output->name->text, value.node);
    }
    return true;
}
