#include "compiler/cli/values.h"

#include "base/suggest.h"
#include "passes/pipeline.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static bool refuse(const struct flag_value *value, const char *expected)
{
    return diag_error(value->diag, "%s takes %s, not '%s'", value->flag, expected, value->text);
}

bool parse_switch(const struct flag_value *value, void *field)
{
    (void)value;
    *(bool *)field = true;
    return true;
}

bool parse_path(const struct flag_value *value, void *field)
{
    *(const char **)field = value->text;
    return true;
}

/* Only the spelling: which GPUs can be compiled for is a matter of the toolkit, not of usage. */
bool parse_target(const struct flag_value *value, void *field)
{
    const char *text = value->text;
    *(const char **)field = text;
    return !strcmp(text, "host") || (!strncmp(text, "sm_", 3) && isdigit((unsigned char)text[3])) ||
           refuse(value, "host or an architecture such as sm_90");
}

bool parse_setting(const struct flag_value *value, void *field)
{
    setting_list *list = field;
    const char *equals = strchr(value->text, '=');
    if (!equals || equals == value->text || !equals[1])
        return refuse(value, "a name, '=' and a value");
    struct setting setting = {arena_copy(value->arena, value->text, (size_t)(equals - value->text)),
                              equals + 1};
    for (size_t i = 0; i < list->count; i++)
        if (!strcmp(list->items[i].name, setting.name))
            return diag_error(value->diag, "%s gives '%s' twice", value->flag, setting.name);
    LIST_PUSH(*list, setting);
    return true;
}

bool parse_count(const struct flag_value *value, void *field)
{
    char *end;
    errno = 0;
    *(struct optional_count *)field = (struct optional_count){true, strtoull(value->text, &end, 10)};
    return (isdigit((unsigned char)value->text[0]) && !*end && !errno) ||
           refuse(value, "a whole number from 0 to 2^64 - 1");
}

bool parse_real(const struct flag_value *value, void *field)
{
    char *end;
    double number = strtod(value->text, &end);
    *(struct optional_real *)field = (struct optional_real){true, number};
    return (!*end && isfinite(number) && number >= 0) || refuse(value, "a number that is not negative");
}

bool parse_precision(const struct flag_value *value, void *field)
{
    return (precision_parse(value->text, field) && *(enum precision *)field != PRECISION_INT8) ||
           refuse(value, "auto, fp32, tf32, fp16, bf16 or fp8");
}

static const struct {
    const char *name;
    struct weight_format format;
} weight_formats[] = {
    {"fp8", {true, DTYPE_E4M3}}, {"int8", {true, DTYPE_I8}}, {"int4", {true, DTYPE_U4, 32}}};

bool parse_quantize(const struct flag_value *value, void *field)
{
    for (size_t i = 0; i < COUNT_OF(weight_formats); i++)
        if (!strcmp(value->text, weight_formats[i].name)) {
            *(struct weight_format *)field = weight_formats[i].format;
            return true;
        }
    return refuse(value, "fp8, int8 or int4");
}

const char *quantize_name(enum dtype dtype)
{
    size_t i = 0;
    while (weight_formats[i].format.dtype != dtype)
        i++;
    return weight_formats[i].name;
}

bool parse_tune(const struct flag_value *value, void *field)
{
    static const char *const names[] = {[TUNE_OFF] = "off", [TUNE_FAST] = "fast", [TUNE_FULL] = "full"};
    for (size_t level = 0; level < COUNT_OF(names); level++)
        if (!strcmp(value->text, names[level])) {
            *(struct optional_tune *)field = (struct optional_tune){true, (enum tune_level)level};
            return true;
        }
    return refuse(value, "off, fast or full");
}

static bool check_swept_value(const struct flag_value *value, const char *name, const char *text)
{
    struct flag_value one = {arena_format(value->arena, "%s %s", value->flag, name), text, value->arena,
                             value->diag};
    enum precision precision;
    struct optional_tune tune;
    return !strcmp(name, "precision") ? parse_precision(&one, &precision)
           : !strcmp(name, "tune")    ? parse_tune(&one, &tune)
                                      : *text || refuse(value, "values with commas between them");
}

bool parse_sweep(const struct flag_value *value, void *field)
{
    static const char *const usual[] = {"precision=fp32,tf32,fp16,bf16", "tune=off,fast", "batch=1,4,16,64"};
    struct flag_value whole = *value;
    size_t length = strlen(value->text);
    for (size_t i = 0; i < COUNT_OF(usual); i++)
        if (!strncmp(usual[i], value->text, length) && usual[i][length] == '=')
            whole.text = usual[i];
    setting_list *list = field;
    if (!parse_setting(&whole, list))
        return false;
    struct setting sweep = list->items[list->count - 1];
    for (char *rest = arena_format(value->arena, "%s", sweep.value); rest;)
        if (!check_swept_value(value, sweep.name, strsep(&rest, ",")))
            return false;
    return true;
}

bool parse_schedule(const struct flag_value *value, void *field)
{
    bool cosine = !strcmp(value->text, "cosine");
    *(struct optional_schedule *)field =
        (struct optional_schedule){true, cosine ? SCHEDULE_COSINE : SCHEDULE_CONSTANT};
    return cosine || !strcmp(value->text, "constant") || refuse(value, "constant or cosine");
}

bool parse_names(const struct flag_value *value, void *field)
{
    name_list *list = field;
    for (char *rest = arena_copy(value->arena, value->text, strlen(value->text)); rest;) {
        const char *name = strsep(&rest, ",");
        if (!*name)
            return refuse(value, "names with commas between them");
        LIST_PUSH(*list, name);
    }
    return true;
}

/* What a list of passes is for. */
enum pass_use { TO_DISABLE, TO_DUMP, TO_RUN };

static bool refuse_pass(const struct flag_value *value, const char *name, enum pass_use use)
{
    struct suggestion suggestion = {.word = name};
    struct text names = {0};
    if (use == TO_DUMP) {
        text_format(&names, " source all");
        suggestion_offer(&suggestion, "source");
        suggestion_offer(&suggestion, "all");
    }
    for (size_t i = 0; pass_info(i); i++)
        if (use != TO_DISABLE || pass_info(i)->optional) {
            text_format(&names, " %s", pass_info(i)->name);
            suggestion_offer(&suggestion, pass_info(i)->name);
        }
    diag_error(value->diag, "unknown pass '%s'%s\n  %s takes:%s", name, suggestion_hint(&suggestion).text,
               value->flag, text_string(&names));
    text_release(&names);
    return false;
}

/* A pass may run more than once, so its name may stand for several bits. */
static bool add_pass(const struct flag_value *value, const char *name, enum pass_use use,
                     struct pass_set *set)
{
    bool all = use == TO_DUMP && !strcmp(name, "all"), source = use == TO_DUMP && !strcmp(name, "source"),
         known = false;
    uint64_t passes = 0;
    for (size_t i = 0; pass_info(i); i++)
        if (all || !strcmp(name, pass_info(i)->name)) {
            known = true;
            passes |= (uint64_t)(use != TO_DISABLE || pass_info(i)->optional) << i;
        }
    if (known && !passes)
        return diag_error(value->diag, "every plan needs the pass '%s', so it cannot be disabled", name);
    set->passes |= passes;
    set->source |= all || source;
    return known || source || refuse_pass(value, name, use);
}

static bool parse_passes(const struct flag_value *value, enum pass_use use, struct pass_set *set)
{
    char *rest = arena_copy(value->arena, value->text, strlen(value->text));
    while (rest)
        if (!add_pass(value, strsep(&rest, ","), use, set))
            return false;
    return true;
}

bool parse_disabled_passes(const struct flag_value *value, void *field)
{
    return parse_passes(value, TO_DISABLE, field);
}

bool parse_dumped_passes(const struct flag_value *value, void *field)
{
    return parse_passes(value, TO_DUMP, field);
}

bool parse_chosen_passes(const struct flag_value *value, void *field)
{
    return parse_passes(value, TO_RUN, field);
}
