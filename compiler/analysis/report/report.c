/* The page has no script and loads nothing, and its policy forbids both. */
#include "compiler/analysis/report/escape.h"
#include "compiler/analysis/report/output.h"
#include "compiler/analysis/report/plots.h"
#include "report.css.h"
#include "runtime/plan/query.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static const char page_opening[] =
    "<!DOCTYPE html>\n<html lang='en'>\n<meta charset='utf-8'>\n"
    "<meta name='viewport' content='width=device-width, initial-scale=1'>\n"
    "<meta http-equiv='Content-Security-Policy' content=\"default-src 'none'; style-src 'unsafe-inline'\">\n";

/* Of a longer file, only the lines that cost something are shown. */
enum { MOST_PLAIN_LINES = 400 };

struct page {
    const struct study *study;
    const struct profile *profile;
    struct arena arena;
    struct text *out;
};

static void write_element(struct page *page, const char *tag, const char *class, const char *content)
{
    text_format(page->out, "<%s%s%s>", tag, class ? " class=" : "", class ? class : "");
    escape_html(page->out, content);
    text_format(page->out, "</%s>", tag);
}

static void write_cells(struct page *page, const struct figure *figures, size_t count)
{
    for (size_t i = 0; i < count; i++)
        write_element(page, "td", NULL, figures[i].text);
}

static void write_head(struct page *page, const struct findings *findings)
{
    const struct study *study = page->study;
    const char *title =
        arena_format(&page->arena, "%s%s in %s on %s", study->model, study->training ? ", training" : "",
                     page->profile->plan->precision, study->device);
    text_format(page->out, "%s<style>\n%s</style>\n", page_opening, report_css);
    write_element(page, "title", NULL, title);
    write_element(page, "h1", NULL, title);
    write_element(page, "p", "faint",
                  arena_format(&page->arena, "%s. Floors are at %s.", study_versions(study, &page->arena),
                               describe_rates(&page->profile->rates, &page->arena)));
    if (!page->profile->device)
        write_element(page, "p", "warning",
                      "Launches were not timed, for lack of the target's GPU: the time split, the roofline "
                      "and the costs of lines are estimates from floors.");
    if (!study->on_gpu && study->variants.count)
        write_element(
            page, "p", "warning",
            "The curves and the table of variants show the CPU's times, which say nothing of a GPU's.");
    text_format(page->out, "\n<h2>Findings</h2>\n<ul>\n");
    for (size_t i = 0; i < findings->list.count; i++)
        write_element(page, "li", NULL, findings->list.items[i].text);
    text_format(page->out, "</ul>\n");
}

static void write_sides(struct page *page)
{
    const struct sides *sides = &page->study->sides;
    if (!sides->count)
        return;
    write_element(page, "h2", NULL, arena_format(&page->arena, "Beside %s", sides->framework));
    text_format(page->out, "\n<div class='scroll'><table class='ruled'>\n<tr><th>");
    for (int column = 0; column < SIDE_COLUMNS; column++)
        write_element(page, "th", NULL, side_headings[column]);
    for (const struct side *side = sides->items; side < sides->items + sides->count; side++) {
        struct figure figures[SIDE_COLUMNS];
        side_figures(sides, side, figures);
        text_format(page->out, "</tr>\n<tr>");
        write_element(page, "td", "words", side->name);
        write_cells(page, figures, SIDE_COLUMNS);
        if (side->error)
            write_element(page, "td", "words", side->error);
    }
    text_format(page->out, "</tr>\n</table></div>\n");
    write_element(page, "p", "faint", sides_legend);
}

static void write_split(struct page *page)
{
    const struct profile *profile = page->profile;
    if (!profile->program->n_steps)
        return;
    text_format(page->out, "<h2>Time split</h2>\n<div class='split'>");
    for (int part = 0; part < PART_COUNT; part++)
        text_format(page->out, "<div class='c%d' style='width:%.2f%%'></div>", part,
                    100 * profile->parts[part] / profile->cost);
    text_format(page->out, "</div>\n<p class='legend'>");
    for (int part = 0; part < PART_COUNT; part++)
        text_format(page->out, "<span><i class='c%d'></i>%s %s (%.0f%%)</span> ", part,
                    part_name((enum part)part), figure_seconds(profile->parts[part]).text,
                    100 * profile->parts[part] / profile->cost);
    text_format(page->out,
                "</p>\n<p class='faint'>Launch is the first microsecond of each contraction and other "
                "kernel; maths is the rest of the contractions.</p>\n");
}

static void write_variants(struct page *page)
{
    const struct study *study = page->study;
    if (!study->variants.count)
        return;
    text_format(
        page->out,
        "<h2>Variants</h2>\n<div class='scroll'><table class='ruled'>\n<tr><th><th>eager<th>eager, graph"
        "<th>compiled<th>fastest batch<th>slowest batch<th>launches<th>peak memory<th>compile<th>runs to "
        "break even</tr>\n");
    for (size_t i = 0; i < study->variants.count; i++) {
        const struct variant *variant = &study->variants.items[i];
        const struct measurement *compiled = &variant->modes[MODE_COMPILED];
        struct figure figures[] = {figure_seconds(variant_seconds(variant, MODE_EAGER)),
                                   figure_seconds(variant_seconds(variant, MODE_EAGER_GRAPH)),
                                   figure_seconds(compiled->timing.steady.median),
                                   figure_seconds(compiled->timing.steady.fastest),
                                   figure_seconds(compiled->timing.steady.slowest),
                                   figure_count(compiled->launches),
                                   figure_bytes(compiled->device_bytes),
                                   figure_seconds(variant->compile.total),
                                   figure_runs(break_even_runs(variant, MODE_EAGER, variant->compile.total))};
        text_format(page->out, "<tr>");
        write_element(page, "td", "words", variant_name(variant, study_axes(study), &page->arena));
        write_cells(page, figures, COUNT_OF(figures));
        if (variant->error)
            write_element(page, "td", "words", variant->error);
        text_format(page->out, "</tr>\n");
    }
    text_format(page->out, "</table></div>\n");
}

struct line_cost {
    double cost;
    uint32_t n_launches, last_launch; /* the latter plus one */
};

/* The line that a note such as "resnet.net:4: conv2d" names in this file, or 0. */
static size_t line_of_note(const char *note, const char *file_name, size_t n_lines)
{
    size_t length = strlen(file_name);
    char *end = NULL;
    size_t line =
        !strncmp(note, file_name, length) && note[length] == ':' ? strtoul(note + length + 1, &end, 10) : 0;
    return line && line <= n_lines && *end == ':' ? line : 0;
}

static struct line_cost *cost_lines(struct page *page, const char *file_name, size_t n_lines)
{
    struct line_cost *lines = arena_allocate(&page->arena, n_lines + 1, sizeof *lines);
    for (uint32_t i = 0; i < page->profile->program->n_steps; i++) {
        const struct launch_cost *launch = &page->profile->launches[i];
        for (const char **note = step_notes(launch->step, &page->arena); *note; note++) {
            struct line_cost *line = &lines[line_of_note(*note, file_name, n_lines)];
            if (line->last_launch != i + 1)
                *line = (struct line_cost){line->cost + launch->cost, line->n_launches + 1, i + 1};
        }
    }
    return lines;
}

static void write_source(struct page *page, const struct source_file *file)
{
    size_t n_lines = 1;
    for (const char *c = file->text; *c; c++)
        n_lines += *c == '\n';
    const struct line_cost *lines = cost_lines(page, basename(file->path), n_lines);
    write_element(page, "h3", NULL, basename(file->path));
    text_format(page->out, "\n<table class='source'>\n<tr><th>time<th>launches<th>line<th></tr>\n");
    char *rest = arena_format(&page->arena, "%s", file->text);
    for (size_t number = 1; rest && *rest; number++) {
        const char *text = strsep(&rest, "\n");
        const struct line_cost *line = &lines[number];
        if (line->n_launches)
            text_format(page->out, "<tr style='--share:%.1f%%'><td>%s<td>%u",
                        100 * line->cost / page->profile->cost, figure_seconds(line->cost).text,
                        line->n_launches);
        else if (n_lines <= MOST_PLAIN_LINES)
            text_format(page->out, "<tr><td><td>");
        else
            continue;
        text_format(page->out, "<td class='faint'>%zu", number);
        write_element(page, "td", "code", text);
        text_format(page->out, "</tr>\n");
    }
    text_format(page->out, "</table>\n");
}

static void write_launches(struct page *page)
{
    const struct profile *profile = page->profile;
    text_format(
        page->out,
        "<h2>Launches</h2>\n<div class='scroll'><table class='ruled'>\n<tr><th>#<th>time<th>floor"
        "<th>work<th>bytes<th>bound by<th>tensor cores<th class='words'>layers; open for the reasons</tr>\n");
    for (uint32_t i = 0; i < profile->program->n_steps; i++) {
        const struct launch_cost *launch = &profile->launches[i];
        struct figure figures[] = {figure_count(i), figure_seconds(launch->seconds),
                                   figure_seconds(launch->floor), figure_flops((double)launch->step->flops),
                                   figure_bytes((double)launch->step->traffic_bytes)};
        text_format(page->out, "<tr>");
        write_cells(page, figures, COUNT_OF(figures));
        text_format(page->out, "<td>%s<td>%s<td class='words'><details>", bound_name(launch->bound),
                    launch->cores == CORES_PLAIN    ? "no"
                    : launch->cores == CORES_TENSOR ? precision_name(launch->math)
                                                    : "allowed");
        write_element(page, "summary", NULL, plan_step_label(launch->step));
        for (const char **note = step_notes(launch->step, &page->arena); *note; note++)
            write_element(page, "p", NULL, *note);
        if (launch->why_plain)
            text_format(page->out, "<p>no tensor cores: %s</p>", launch->why_plain);
        text_format(page->out, "</details></tr>\n");
    }
    text_format(page->out, "</table></div>\n");
}

void write_report(const struct study *study, const struct findings *findings, struct text *out)
{
    struct page page = {study, study->profile, .out = out};
    write_head(&page, findings);
    write_sides(&page);
    write_split(&page);
    text_format(out, "<div class='charts'>\n");
    if (study->sides.count)
        plot_sides(&study->sides, &page.arena, out);
    plot_break_even(study, &page.arena, out);
    plot_speed_up(study, &page.arena, out);
    plot_throughput(study, &page.arena, out);
    plot_error(study, &page.arena, out);
    plot_roofline(study->profile, &page.arena, out);
    text_format(out, "</div>\n");
    write_variants(&page);
    text_format(out, "<h2>Source</h2>\n<p class='faint'>%s</p>\n",
                study->sources.count
                    ? "A launch counts in full for each line that is fused into it."
                    : "Only a .net file has lines to annotate. Each launch below names its own.");
    for (size_t i = 0; i < study->sources.count; i++)
        write_source(&page, study->sources.items[i]);
    write_launches(&page);
    text_format(out, "</html>\n");
    arena_release(&page.arena);
}

bool is_report(struct bytes content)
{
    return bytes_start_with(content, page_opening);
}
