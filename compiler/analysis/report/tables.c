/* Variants, sides and findings, for a terminal. */
#include "compiler/analysis/report/output.h"

#include <math.h>
#include <string.h>

enum { LINE_WIDTH = 100 };

static struct figure figure_batches(struct steady_state steady)
{
    struct figure figure;
    snprintf(figure.text, sizeof figure.text, "%d x %d", steady.batches, steady.runs_in_batch);
    return figure;
}

static bool was_timed(const struct variant *variant, int mode)
{
    return !isnan(variant_seconds(variant, (enum mode)mode));
}

static void print_modes(const struct variant *variant)
{
#define ROW(title, figure)                                                                                   \
    printf("  %-18s", title);                                                                                \
    for (int mode = 0; mode < MODE_COUNT; mode++) {                                                          \
        const struct measurement *measured = &variant->modes[mode];                                          \
        if (was_timed(variant, mode))                                                                        \
            printf("%14s", (figure).text);                                                                   \
    }                                                                                                        \
    putchar('\n')

    static const struct figure titles[] = {{"eager"}, {"eager, graph"}, {"compiled"}};
    const struct timing *compiled = &variant->modes[MODE_COMPILED].timing;
    ROW("", titles[measured - variant->modes]);
    ROW("plan load", figure_seconds(measured->load_seconds));
    ROW("first run", figure_seconds(measured->timing.first));
    ROW("steady state", figure_seconds(measured->timing.steady.median));
    ROW("  fastest batch", figure_seconds(measured->timing.steady.fastest));
    ROW("  slowest batch", figure_seconds(measured->timing.steady.slowest));
    ROW("  batches x runs", figure_batches(measured->timing.steady));
    if (!isnan(compiled->alone)) {
        ROW("each waited for", figure_seconds(measured->timing.alone));
        ROW("not waited for", figure_seconds(measured->timing.unsynchronised));
    }
    ROW("rows a second", figure_count((double)variant->batch / measured->timing.steady.median));
    ROW("launches", figure_count(measured->launches));
    ROW("  casts", figure_count(measured->cast_launches));
    ROW("peak memory", figure_bytes(measured->device_bytes));
    ROW("  arena", figure_bytes(measured->arena_bytes));
#undef ROW
}

static void print_phases(const char *title, const struct compile_seconds *seconds)
{
    if (!isnan(seconds->total))
        printf("  %-18s%10s%10s%10s%10s%10s\n", title, figure_seconds(seconds->total).text,
               figure_seconds(seconds->passes).text, figure_seconds(seconds->selection).text,
               figure_seconds(seconds->kernels).text, figure_seconds(seconds->weights).text);
}

static void print_compiles(const struct variant *variant)
{
    if (isnan(variant->compile.total))
        return;
    printf("  %-18s%10s%10s%10s%10s%10s\n", "compile", "in all", "passes", "tuning", "kernels", "weights");
    print_phases("  cold", &variant->cold);
    print_phases("  cached", &variant->cached);
    if (variant->compile.total != variant->cold.total)
        print_phases("  as caches were", &variant->compile);
}

static void print_verdict(const struct variant *variant, enum mode against)
{
    if (!was_timed(variant, against))
        return;
    double runs = break_even_runs(variant, against, variant->compile.total);
    printf("against %s: speed-up %s; break-even ", mode_name(against),
           figure_ratio(variant_seconds(variant, against) / variant_seconds(variant, MODE_COMPILED)).text);
    if (!isfinite(runs)) {
        puts("never");
        return;
    }
    printf("after %.0f runs", runs);
    if (!isnan(variant->cold.total) && !isnan(variant->cached.total))
        printf(" (cold %.0f, cached %.0f)", break_even_runs(variant, against, variant->cold.total),
               break_even_runs(variant, against, variant->cached.total));
    putchar('\n');
}

static void print_row(const struct variant *variant, bool has_eager)
{
    const struct measurement *compiled = &variant->modes[MODE_COMPILED];
    struct steady_state steady = compiled->timing.steady;
    if (has_eager)
        printf("%9s%9s", figure_seconds(variant_seconds(variant, MODE_EAGER)).text,
               figure_seconds(variant_seconds(variant, MODE_EAGER_GRAPH)).text);
    printf("%9s%6.1f%%%9s%9s%9s%10s%9s", figure_seconds(steady.median).text,
           100 * (steady.slowest - steady.fastest) / steady.median,
           figure_seconds(compiled->timing.unsynchronised).text,
           figure_count((double)variant->batch / steady.median).text, figure_count(compiled->launches).text,
           figure_bytes(compiled->device_bytes).text, figure_seconds(variant->compile.total).text);
    if (has_eager)
        printf("%11s", figure_runs(break_even_runs(variant, MODE_EAGER, variant->compile.total)).text);
}

static void print_rows(const struct study *study, struct arena *arena)
{
    const struct variant *variants = study->variants.items;
    unsigned axes = study_axes(study);
    bool has_eager = was_timed(variants, MODE_EAGER);
    int width = 0;
    for (size_t i = 0; i < study->variants.count; i++)
        width = MAX(width, (int)strlen(variant_name(&variants[i], axes, arena)));
    printf("  %*s%s%9s%7s%9s%9s%9s%10s%9s%s%s%9s\n", width, "", has_eager ? "    eager  + graph" : "",
           "compiled", "spread", "no wait", "rows/s", "launches", "memory", "compile",
           has_eager ? " pays after" : "", axes & AXIS_PRECISION ? "    error" : "", "rel.time");
    for (const struct variant *variant = variants; variant < variants + study->variants.count; variant++) {
        printf("  %-*s", width, variant_name(variant, axes, arena));
        if (variant->error) {
            printf("  failed: %.*s\n", (int)strcspn(variant->error, "\n"), variant->error);
            continue;
        }
        print_row(variant, has_eager);
        if (axes & AXIS_PRECISION)
            printf("%9s", figure_error(variant->output_error).text);
        printf("%9s\n", figure_ratio(variant_seconds(variant, MODE_COMPILED) /
                                     variant_seconds(variants, MODE_COMPILED))
                            .text);
    }
}

void print_variants(const struct study *study)
{
    const struct variant *first = &study->variants.items[0];
    struct arena arena = {0};
    bool one_precision = !(study_axes(study) & AXIS_PRECISION);
    printf("%s%s%s%s on %s (%s)\n", study->model, study->training ? ", training" : "",
           one_precision ? " in " : "", one_precision ? precision_name(first->precision) : "", study->device,
           study_versions(study, &arena));
    if (study->variants.count > 1) {
        print_rows(study, &arena);
    } else {
        print_modes(first);
        print_compiles(first);
        print_verdict(first, MODE_EAGER);
        print_verdict(first, MODE_EAGER_GRAPH);
    }
    arena_release(&arena);
}

void print_sides(const struct study *study)
{
    const struct sides *sides = &study->sides;
    int width = 0;
    for (size_t i = 0; i < sides->count; i++)
        width = MAX(width, (int)strlen(sides->items[i].name));
    printf("%s%s on %s: %s, and mpc in %s\n  %*s", study->model, study->training ? ", training" : "",
           study->device, sides->framework, precision_name(study->variants.items[0].precision), width, "");
    for (int column = 0; column < SIDE_COLUMNS; column++)
        printf("%*s", column + 1 < SIDE_COLUMNS ? 10 : 12, side_headings[column]);
    for (const struct side *side = sides->items; side < sides->items + sides->count; side++) {
        struct figure figures[SIDE_COLUMNS];
        side_figures(sides, side, figures);
        printf("\n  %-*s", width, side->name);
        if (side->error)
            printf("  failed: %s", side->error);
        for (int column = 0; !side->error && column < SIDE_COLUMNS; column++)
            printf("%*s", column + 1 < SIDE_COLUMNS ? 10 : 12, figures[column].text);
    }
    printf("\n%s\n", sides_legend);
    if (!study->on_gpu)
        puts("These are the CPU's times, which mean little: they say nothing of a GPU's.");
}

static void print_wrapped(const char *text)
{
    fputs("  -", stdout);
    for (size_t column = 3; *text; text += strspn(text, " ")) {
        size_t length = strcspn(text, " ");
        if (column > 3 && column + 1 + length > LINE_WIDTH) {
            fputs("\n   ", stdout);
            column = 3;
        }
        printf(" %.*s", (int)length, text);
        column += 1 + length;
        text += length;
    }
    putchar('\n');
}

void print_findings(const struct findings *findings)
{
    if (findings->list.count)
        puts("\nfindings");
    for (size_t i = 0; i < findings->list.count; i++)
        print_wrapped(findings->list.items[i].text);
}
