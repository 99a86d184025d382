#include "compiler/analysis/report/plots.h"

#include "compiler/analysis/report/chart.h"
#include "runtime/plan/query.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

enum { CURVE_POINTS = 64, GREY = CHART_COLOURS - 1 };

static const char needs_eager[] =
    "Not measured: this needs a MODEL that was timed both ways, as `mpc bench` does.";

/* "10k". */
static struct figure label_number(double value)
{
    static const char *const prefixes[] = {"", "k", "M", "G", "T", "P"};
    size_t prefix = 0;
    for (; value > 999.5 && prefix + 1 < COUNT_OF(prefixes); prefix++)
        value /= 1000;
    struct figure figure;
    snprintf(figure.text, sizeof figure.text, "%.3g%s", value, prefixes[prefix]);
    return figure;
}

static void add_total_time(struct chart *chart, struct series *series, double fixed, double each,
                           double most_runs)
{
    for (int i = 0; i <= CURVE_POINTS; i++) {
        double runs = pow(most_runs, (double)i / CURVE_POINTS);
        chart_point(chart, series, (struct point){runs, fixed + runs * each});
    }
}

/* A power of ten that shows a crossing at `runs` too. */
static double widen_to(double most_runs, double runs)
{
    return isfinite(runs) ? fmax(most_runs, pow(10, ceil(log10(runs)) + 1)) : most_runs;
}

void plot_sides(const struct sides *sides, struct arena *arena, struct text *out)
{
    struct chart chart = {arena_format(arena, "Break-even against %s", sides->framework),
                          "Compiling, if any, and then the runs. The lowest line is the quickest way.",
                          {"runs", 10, label_number},
                          {"time in all", 10, figure_seconds}};
    const struct side *own = sides_own(sides);
    double most_runs = 1e4;
    for (const struct side *side = sides->items; side < own; side++)
        most_runs = widen_to(most_runs, side_break_even(own, side));
    for (const struct side *side = sides->items; side <= own; side++)
        if (!side->error)
            add_total_time(&chart,
                           chart_series(&chart, side->name, (int)((own - side) % CHART_COLOURS),
                                        side == own ? STROKE_SOLID : STROKE_DASHED),
                           fmax(side->compile_seconds, 0), side->seconds, most_runs);
    chart_finish(&chart, "Not measured: every side failed.", out);
}

/* The variants that differ from the first in precision or tuning alone. */
static bool is_rival(const struct study *study, const struct variant *variant)
{
    return !(variant_differences(study->variants.items, variant) & ~(unsigned)(AXIS_PRECISION | AXIS_TUNE));
}

void plot_break_even(const struct study *study, struct arena *arena, struct text *out)
{
    struct chart chart = {
        "Break-even",
        "Solid: compiling, then the compiled runs. Dashed: eager. A dot marks where they cross.",
        {"runs", 10, label_number},
        {"time in all", 10, figure_seconds}};
    const struct variant *variants = study->variants.items;
    double most_runs = 1e4;
    for (size_t i = 0; i < study->variants.count; i++) {
        double runs = break_even_runs(&variants[i], MODE_EAGER, variants[i].compile.total);
        if (is_rival(study, &variants[i]))
            most_runs = widen_to(most_runs, runs);
    }
    for (size_t i = 0; i < study->variants.count; i++) {
        const struct variant *variant = &variants[i];
        double eager = variant_seconds(variant, MODE_EAGER),
               runs = break_even_runs(variant, MODE_EAGER, variant->compile.total);
        if (!is_rival(study, variant) || isnan(runs))
            continue;
        const char *name = variant_name(variant, study_axes(study) & (AXIS_PRECISION | AXIS_TUNE), arena);
        const char *verdict =
            arena_format(arena, "%s: %s%s", name, figure_runs(runs).text, isinf(runs) ? "" : " runs");
        int colour = (int)variant->precision;
        add_total_time(&chart, chart_series(&chart, verdict, colour, STROKE_SOLID), variant->compile.total,
                       variant_seconds(variant, MODE_COMPILED), most_runs);
        add_total_time(&chart, chart_series(&chart, NULL, colour, STROKE_DASHED), 0, eager, most_runs);
        chart_point(&chart, chart_series(&chart, NULL, colour, STROKE_NONE),
                    (struct point){runs, runs * eager, verdict});
    }
    chart_finish(&chart, needs_eager, out);
}

static int compare_x(const void *left, const void *right)
{
    const struct point *a = left, *b = right;
    return (a->x > b->x) - (a->x < b->x);
}

/* One line for each set of variants that differ in their batch alone. */
static void add_batch_lines(struct chart *chart, const struct study *study,
                            double (*value)(const struct variant *), struct arena *arena)
{
    const struct variant *variants = study->variants.items;
    unsigned axes = study_axes(study);
    bool *drawn = arena_allocate(arena, study->variants.count, sizeof *drawn);
    for (size_t first = 0; first < study->variants.count; first++) {
        if (drawn[first] || *variants[first].without)
            continue;
        int colour =
            axes & (AXIS_TUNE | AXIS_SETTINGS) ? (int)chart->series.count : (int)variants[first].precision;
        const char *name = variant_name(&variants[first], axes & ~(unsigned)AXIS_BATCH, arena);
        struct series *series = chart_series(chart, name, colour, STROKE_SOLID);
        for (size_t i = first; i < study->variants.count; i++) {
            if (variant_differences(&variants[first], &variants[i]) & ~(unsigned)AXIS_BATCH)
                continue;
            drawn[i] = true;
            double y = value(&variants[i]);
            chart_point(chart, series,
                        (struct point){(double)variants[i].batch, y,
                                       arena_format(arena, "%s: %s", variant_name(&variants[i], axes, arena),
                                                    chart->y.label(y).text)});
        }
        if (series->points.count)
            qsort(series->points.items, series->points.count, sizeof(struct point), compare_x);
    }
}

static double speed_up(const struct variant *variant)
{
    return variant_seconds(variant, MODE_EAGER) / variant_seconds(variant, MODE_COMPILED);
}

static double throughput(const struct variant *variant)
{
    return (double)variant->batch / variant_seconds(variant, MODE_COMPILED);
}

/* Strict FP32 is its own reference, so it is drawn at its rounding. */
void plot_error(const struct study *study, struct arena *arena, struct text *out)
{
    struct chart chart = {
        "Error against speed",
        "The outputs' relative error against strict FP32. Lower and further right is better.",
        {"rows a second", 0, label_number},
        {"error", 10, figure_error}};
    for (const struct variant *variant = study->variants.items;
         variant < study->variants.items + study->variants.count; variant++) {
        if (isnan(variant->output_error))
            continue;
        const char *name = variant_name(variant, study_axes(study) & ~(unsigned)AXIS_BATCH, arena);
        const char *hint =
            arena_format(arena, "%s: error %s in %s", name, figure_error(variant->output_error).text,
                         figure_seconds(variant_seconds(variant, MODE_COMPILED)).text);
        chart_point(&chart,
                    chart_series(&chart, name, (int)(chart.series.count % CHART_COLOURS), STROKE_NONE),
                    (struct point){throughput(variant), fmax(variant->output_error, FLT_EPSILON), hint});
    }
    chart_finish(&chart,
                 "Not measured: this needs inference in several precisions, as `--sweep precision` gives.",
                 out);
}

void plot_speed_up(const struct study *study, struct arena *arena, struct text *out)
{
    struct chart chart = {"Speed-up against batch",
                          "Compiled against eager, in the same precision.",
                          {"batch", 2, figure_count},
                          {"speed-up", 0, figure_ratio}};
    add_batch_lines(&chart, study, speed_up, arena);
    chart_finish(&chart, needs_eager, out);
}

void plot_throughput(const struct study *study, struct arena *arena, struct text *out)
{
    struct chart chart = {"Throughput against batch",
                          "Compiled. While a line rises as fast as the batch, more rows are free.",
                          {"batch", 2, figure_count},
                          {"rows a second", 10, label_number}};
    add_batch_lines(&chart, study, throughput, arena);
    chart_finish(&chart, "Not measured: no whole run was timed.", out);
}

static double intensity(const struct plan_step *step)
{
    return (double)step->flops / (double)step->traffic_bytes;
}

static void add_roof(struct chart *chart, const struct profile *profile, enum precision math, double least,
                     double most)
{
    double peak = peak_flops(&profile->rates, math), ridge = peak / profile->rates.bytes;
    struct series *roof = chart_series(chart, NULL, GREY,
                                       math == program_math(profile->program) ? STROKE_SOLID : STROKE_DASHED);
    least = pow(10, floor(log10(fmin(least, ridge))));
    chart_point(chart, roof, (struct point){least, least * profile->rates.bytes});
    chart_point(chart, roof, (struct point){ridge, peak});
    chart_point(chart, roof, (struct point){pow(10, ceil(log10(most))), peak});
}

void plot_roofline(const struct profile *profile, struct arena *arena, struct text *out)
{
    struct chart chart = {"Roofline",
                          profile->device ? "Each dot is a launch, timed alone; a warm cache can lift it "
                                            "over the slope. The roofs are fp32, tf32 and 16 bits."
                                          : "Not measured: each dot is a launch at its floor plus 1 us. The "
                                            "roofs are fp32, tf32 and 16 bits.",
                          {"FLOP a byte", 10, label_number},
                          {"FLOP a second", 10, label_number}};
    double least = 1, most = 2 * profile->rates.half_flops / profile->rates.bytes;
    for (int bound = 0; bound < BOUND_COUNT; bound++) {
        struct series *series =
            chart_series(&chart, arena_format(arena, "%s-bound", bound_name((enum bound)bound)),
                         bound == BOUND_LAUNCH  ? PART_LAUNCH
                         : bound == BOUND_MATHS ? PART_MATHS
                                                : PART_OTHER,
                         STROKE_NONE);
        for (uint32_t i = 0; i < profile->program->n_steps; i++) {
            const struct launch_cost *launch = &profile->launches[i];
            if ((int)launch->bound != bound || !launch->step->flops || !launch->step->traffic_bytes)
                continue;
            least = fmin(least, intensity(launch->step));
            most = fmax(most, intensity(launch->step));
            chart_point(&chart, series,
                        (struct point){intensity(launch->step), (double)launch->step->flops / launch->cost,
                                       arena_format(arena, "%u %s: %s", i, plan_step_label(launch->step),
                                                    figure_seconds(launch->cost).text)});
        }
    }
    for (int math = PRECISION_FP32; math <= PRECISION_BF16; math++)
        if (math != (program_math(profile->program) == PRECISION_BF16 ? PRECISION_FP16 : PRECISION_BF16))
            add_roof(&chart, profile, (enum precision)math, least, most);
    if (program_math(profile->program) > PRECISION_BF16)
        add_roof(&chart, profile, program_math(profile->program), least, most);
    chart_finish(&chart, "", out);
}
