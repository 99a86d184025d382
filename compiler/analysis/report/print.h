/* Figures for people, and JSON for programs. */
#ifndef COMPILER_ANALYSIS_REPORT_PRINT_H
#define COMPILER_ANALYSIS_REPORT_PRINT_H

#include "ir/graph.h"
#include "runtime/plan/plan.h"

#include <jansson.h>

/* Returned by value, so that it can be an argument of printf: figure_bytes(n).text. NaN gives "-". */
struct figure {
    char text[32];
};

struct figure figure_bytes(double bytes);     /* "22.3 MiB" */
struct figure figure_seconds(double seconds); /* "168 us" */
struct figure figure_flops(double flops);     /* "3.64 GFLOP" */
struct figure figure_count(double count);     /* "316" */
struct figure figure_runs(double runs);       /* the same, and "never" for infinity */
struct figure figure_ratio(double ratio);     /* "1.25x" */
struct figure figure_error(double error);     /* "0.0036" */

/* "sm_90" or "host". */
struct figure plan_target_name(const struct plan *plan);

/* What a machine must have to run it on its target, as in "the driver and cuBLASLt". */
const char *plan_needs(const struct plan *plan);

/* "layer1.0.conv1 (conv2d) at resnet.net:12:9", with `kind` in the brackets. */
const char *layer_description(const struct layer *layer, const char *kind, struct arena *arena);

/* null for a figure that cannot be had, which is given as NaN. */
json_t *json_figure(double value);
json_t *json_count(double value);
/* null for NULL. Text that is not UTF-8 has its other bytes replaced. */
json_t *json_text(const char *text);
/* NULL after an error. The caller releases it. */
json_t *json_read(const char *path, struct diag *diag);
/* Appends the value as print_json prints it. */
void write_json(const json_t *value, struct text *out);
/* Prints the value to stdout and releases it. */
void print_json(json_t *value);

#endif
