#include "compiler/analysis/report/study.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

const char without_loss_scaling[] = "loss scaling";

void study_release(struct study *study)
{
    free(study->variants.items);
    free((void *)study->sources.items);
}

struct variant variant_absent(void)
{
    struct compile_seconds untimed = {NAN, NAN, NAN, NAN, NAN};
    struct variant variant = {.settings = "",
                              .without = "",
                              .output_error = NAN,
                              .compile = untimed,
                              .cold = untimed,
                              .cached = untimed};
    for (int mode = 0; mode < MODE_COUNT; mode++)
        variant.modes[mode] = (struct measurement){timing_absent(), NAN, NAN, NAN, NAN, NAN, NAN, NAN};
    return variant;
}

double break_even_runs(const struct variant *variant, enum mode against, double compile_seconds)
{
    double saved = variant_seconds(variant, against) - variant_seconds(variant, MODE_COMPILED);
    return saved <= 0 && !isnan(compile_seconds) ? INFINITY : ceil(compile_seconds / saved);
}

unsigned variant_differences(const struct variant *a, const struct variant *b)
{
    return (a->precision != b->precision ? AXIS_PRECISION : 0) | (a->batch != b->batch ? AXIS_BATCH : 0) |
           (a->tune != b->tune ? AXIS_TUNE : 0) | (strcmp(a->settings, b->settings) ? AXIS_SETTINGS : 0) |
           (strcmp(a->without, b->without) ? AXIS_WITHOUT : 0);
}

unsigned study_axes(const struct study *study)
{
    unsigned axes = 0;
    for (size_t i = 1; i < study->variants.count; i++)
        axes |= variant_differences(&study->variants.items[0], &study->variants.items[i]);
    return axes;
}

static void add_part(struct text *name, const char *prefix, const char *part)
{
    if (*part)
        text_format(name, "%s%s%s", name->length ? ", " : "", prefix, part);
}

const char *variant_name(const struct variant *variant, unsigned axes, struct arena *arena)
{
    struct text name = {0};
    add_part(&name, "", axes & AXIS_PRECISION ? precision_name(variant->precision) : "");
    add_part(&name, "batch ",
             axes & AXIS_BATCH && variant->batch ? arena_format(arena, "%lld", (long long)variant->batch)
                                                 : "");
    add_part(&name, "", axes & AXIS_SETTINGS ? variant->settings : "");
    add_part(&name, "tune ", axes & AXIS_TUNE ? tune_name(variant->tune) : "");
    add_part(&name, "no ", axes & AXIS_WITHOUT ? variant->without : "");
    const char *kept =
        arena_format(arena, "%s", name.length ? text_string(&name) : precision_name(variant->precision));
    text_release(&name);
    return kept;
}

const char *mode_name(enum mode mode)
{
    static const char *const names[] = {
        [MODE_EAGER] = "eager", [MODE_EAGER_GRAPH] = "eager in a CUDA graph", [MODE_COMPILED] = "compiled"};
    return names[mode];
}

const char *tune_name(enum tune_level level)
{
    static const char *const names[] = {[TUNE_OFF] = "off", [TUNE_FAST] = "fast", [TUNE_FULL] = "full"};
    return names[level];
}

const char *study_versions(const struct study *study, struct arena *arena)
{
    const char *line = "";
    for (const struct version *version = study->versions; version < study->versions + VERSION_COUNT;
         version++)
        if (*version->text)
            line = arena_format(arena, "%s%s%s %s", line, *line ? ", " : "", version->title, version->text);
    return line;
}
