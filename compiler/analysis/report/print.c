#include "compiler/analysis/report/print.h"

#include "base/file.h"
#include "base/memory.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Three digits, in the largest unit that keeps the value at 1 or more. */
static struct figure scale_figure(double value, double step, const char *const *units, size_t n_units)
{
    struct figure figure = {"-"};
    if (!isfinite(value))
        return figure;
    size_t unit = 0;
    for (; value >= step && unit + 1 < n_units; unit++)
        value /= step;
    int decimals = unit == 0 || value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2;
    snprintf(figure.text, sizeof figure.text, "%.*f %s", decimals, value, units[unit]);
    return figure;
}

struct figure figure_bytes(double bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    return scale_figure(bytes, 1024, units, COUNT_OF(units));
}

struct figure figure_seconds(double seconds)
{
    static const char *const units[] = {"ns", "us", "ms", "s"};
    return scale_figure(seconds * 1e9, 1000, units, COUNT_OF(units));
}

struct figure figure_flops(double flops)
{
    static const char *const units[] = {"FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"};
    return scale_figure(flops, 1000, units, COUNT_OF(units));
}

struct figure figure_count(double count)
{
    struct figure figure = {"-"};
    if (isfinite(count))
        snprintf(figure.text, sizeof figure.text, count < 1e8 && count >= 10 ? "%.0f" : "%.2g", count);
    return figure;
}

struct figure figure_runs(double runs)
{
    return isinf(runs) ? (struct figure){"never"} : figure_count(runs);
}

struct figure figure_error(double error)
{
    struct figure figure = {"-"};
    if (!isnan(error))
        snprintf(figure.text, sizeof figure.text, "%.2g", error);
    return figure;
}

struct figure figure_ratio(double ratio)
{
    struct figure figure = {"-"};
    if (isfinite(ratio))
        snprintf(figure.text, sizeof figure.text, "%.2fx", ratio);
    return figure;
}

struct figure plan_target_name(const struct plan *plan)
{
    struct figure name = {"host"};
    if (!plan->host)
        snprintf(name.text, sizeof name.text, "sm_%u", plan->architecture);
    return name;
}

const char *plan_needs(const struct plan *plan)
{
    bool uses[LIBRARY_GENERATED + 1] = {0};
    for (uint32_t i = 0; i < plan->n_programs; i++)
        for (uint32_t k = 0; k < plan->programs[i].n_steps; k++)
            uses[plan->programs[i].steps[k].choice.library] = true;
    return plan->host               ? "a C compiler"
           : uses[LIBRARY_CUDNN]    ? "the driver, cuBLASLt, cuDNN and NVRTC"
           : uses[LIBRARY_CUBLASLT] ? "the driver and cuBLASLt"
                                    : "only the driver";
}

const char *layer_description(const struct layer *layer, const char *kind, struct arena *arena)
{
    const char *name =
        layer->name && layer->name[0] ? arena_format(arena, "%s (%s)", layer->name, kind) : kind;
    struct location where = layer->location;
    if (!where.file || !where.line)
        return name;
    return arena_format(arena, "%s at %s:%d:%d", name, where.file->path, where.line, where.column);
}

json_t *json_figure(double value)
{
    return isfinite(value) ? json_real(value) : json_null();
}

json_t *json_count(double value)
{
    return fabs(value) < 0x1p63 ? json_integer((json_int_t)value) : json_null();
}

json_t *json_text(const char *text)
{
    if (!text)
        return json_null();
    json_t *string = json_string(text);
    if (string)
        return string;
    char *ascii = allocate(strlen(text) + 1, 1);
    for (size_t i = 0; text[i]; i++)
        ascii[i] = (unsigned char)text[i] < 0x80 ? text[i] : '?';
    string = json_string(ascii);
    free(ascii);
    return string;
}

json_t *json_read(const char *path, struct diag *diag)
{
    struct arena arena = {0};
    struct bytes file;
    json_error_t error;
    json_t *value = NULL;
    if (file_map(path, &arena, &file, diag) &&
        !(value = json_loadb(file.size ? file.data : "", file.size, 0, &error)))
        diag_error(diag, "%s:%d: is not JSON: %s", path, error.line, error.text);
    arena_release(&arena);
    return value;
}

enum { JSON_STYLE = JSON_INDENT(2) | JSON_REAL_PRECISION(6) };

void write_json(const json_t *value, struct text *out)
{
    char *text = json_dumps(value, JSON_STYLE);
    text_format(out, "%s\n", text);
    free(text);
}

void print_json(json_t *value)
{
    json_dumpf(value, stdout, JSON_STYLE);
    putchar('\n');
    json_decref(value);
}
