/* A study as JSON, and as CSV that is made from that JSON, so that the two have the same keys. */
#include "compiler/analysis/report/escape.h"
#include "compiler/analysis/report/output.h"
#include "compiler/execute/executor.h"
#include "runtime/plan/query.h"
#include "runtime/plan/sizes.h"

#include <math.h>
#include <string.h>

static void put(json_t *object, const char *prefix, const char *name, json_t *value)
{
    char key[64];
    snprintf(key, sizeof key, "%s%s", prefix, name);
    json_object_set_new(object, key, value);
}

static json_t *milliseconds(double seconds)
{
    return json_figure(1e3 * seconds);
}

static void put_phases(json_t *object, const char *prefix, const struct compile_seconds *seconds)
{
    put(object, prefix, "s", json_figure(seconds->total));
    put(object, prefix, "passes_s", json_figure(seconds->passes));
    put(object, prefix, "tuning_s", json_figure(seconds->selection));
    put(object, prefix, "kernels_s", json_figure(seconds->kernels));
    put(object, prefix, "weights_s", json_figure(seconds->weights));
}

static void put_timing(json_t *object, const char *prefix, const struct variant *variant, enum mode mode)
{
    const struct timing *timing = &variant->modes[mode].timing;
    put(object, prefix, "first_ms", milliseconds(timing->first));
    put(object, prefix, "ms", milliseconds(timing->steady.median));
    put(object, prefix, "min_ms", milliseconds(timing->steady.fastest));
    put(object, prefix, "max_ms", milliseconds(timing->steady.slowest));
    put(object, prefix, "alone_ms", milliseconds(timing->alone));
    put(object, prefix, "unsynchronised_ms", milliseconds(timing->unsynchronised));
    put(object, prefix, "rows_per_s", json_figure((double)variant->batch / timing->steady.median));
}

static void put_plan(json_t *object, const char *prefix, const struct measurement *measured)
{
    put(object, prefix, "load_s", json_figure(measured->load_seconds));
    put(object, prefix, "launches", json_count(measured->launches));
    put(object, prefix, "cast_launches", json_count(measured->cast_launches));
    put(object, prefix, "without_casts_ms", milliseconds(measured->without_casts));
    put(object, prefix, "device_bytes", json_count(measured->device_bytes));
    put(object, prefix, "arena_bytes", json_count(measured->arena_bytes));
    put(object, prefix, "live_bytes", json_count(measured->live_bytes));
}

static void put_gains(json_t *object, const struct variant *variant)
{
    double compiled = variant_seconds(variant, MODE_COMPILED);
    put(object, "", "speedup", json_figure(variant_seconds(variant, MODE_EAGER) / compiled));
    put(object, "graph_", "speedup", json_figure(variant_seconds(variant, MODE_EAGER_GRAPH) / compiled));
    put(object, "", "break_even_runs",
        json_count(break_even_runs(variant, MODE_EAGER, variant->compile.total)));
    put(object, "cold_", "break_even_runs",
        json_count(break_even_runs(variant, MODE_EAGER, variant->cold.total)));
    put(object, "graph_", "break_even_runs",
        json_count(break_even_runs(variant, MODE_EAGER_GRAPH, variant->compile.total)));
}

static json_t *variant_json(const struct study *study, const struct variant *variant)
{
    json_t *object = json_object();
    struct steady_state steady = variant->modes[MODE_COMPILED].timing.steady;
    put(object, "", "model", json_text(study->model));
    put(object, "", "training", json_boolean(study->training));
    put(object, "", "precision", json_text(precision_name(variant->precision)));
    put(object, "", "math", json_text(variant->math ? precision_name(variant->math) : NULL));
    put(object, "", "batch", json_integer(variant->batch));
    put(object, "", "settings", json_text(variant->settings));
    put(object, "", "tune", json_text(study->has_source ? tune_name(variant->tune) : NULL));
    put(object, "", "without", json_text(variant->without));
    put(object, "", "error", json_text(variant->error ? variant->error : ""));
    put(object, "", "output_error", json_figure(variant->output_error));
    put(object, "", "target", json_text(study->target));
    put(object, "", "device", json_text(study->device));
    for (const struct version *version = study->versions; version < study->versions + VERSION_COUNT;
         version++)
        put(object, version->key, "_version", json_text(*version->text ? version->text : NULL));
    put_phases(object, "compile_", &variant->compile);
    put_phases(object, "cold_compile_", &variant->cold);
    put_phases(object, "cached_compile_", &variant->cached);
    put_timing(object, "compiled_", variant, MODE_COMPILED);
    put(object, "", "batches", json_integer(steady.batches));
    put(object, "", "runs_per_batch", json_integer(steady.runs_in_batch));
    put_plan(object, "", &variant->modes[MODE_COMPILED]);
    put_timing(object, "eager_", variant, MODE_EAGER);
    put_plan(object, "eager_", &variant->modes[MODE_EAGER]);
    put_timing(object, "eager_graph_", variant, MODE_EAGER_GRAPH);
    put_gains(object, variant);
    return object;
}

static json_t *variants_json(const struct study *study)
{
    json_t *array = json_array();
    for (size_t i = 0; i < study->variants.count; i++)
        json_array_append_new(array, variant_json(study, &study->variants.items[i]));
    return array;
}

static json_t *launch_json(const struct profile *profile, uint32_t index, struct arena *arena)
{
    const struct launch_cost *launch = &profile->launches[index];
    const struct plan_step *step = launch->step;
    json_t *object = json_object(), *notes = json_array();
    for (const char **line = step_notes(step, arena); *line; line++)
        json_array_append_new(notes, json_text(*line));
    put(object, "", "index", json_integer(index));
    put(object, "", "kind", json_text(step_kind_name(step)));
    put(object, "", "purpose", json_text(step_purpose_name(step)));
    put(object, "", "label", json_text(plan_step_label(step)));
    put(object, "", "math", json_text(precision_name(launch->math)));
    put(object, "", "tensor_cores",
        launch->cores == CORES_UNKNOWN ? json_null() : json_boolean(launch->cores == CORES_TENSOR));
    put(object, "", "why_no_tensor_cores", json_text(launch->why_plain));
    put(object, "", "stream", json_integer(step->stream));
    put(object, "", "flops", json_count((double)step->flops));
    put(object, "", "bytes", json_count((double)step->traffic_bytes));
    put(object, "", "bound", json_text(bound_name(launch->bound)));
    put(object, "", "floor_ms", milliseconds(launch->floor));
    put(object, "", "time_ms", milliseconds(launch->seconds));
    put(object, "", "notes", notes);
    return object;
}

static json_t *launches_json(const struct profile *profile)
{
    struct arena arena = {0};
    json_t *array = json_array();
    for (uint32_t i = 0; i < profile->program->n_steps; i++)
        json_array_append_new(array, launch_json(profile, i, &arena));
    arena_release(&arena);
    return array;
}

static void put_profile(json_t *object, const struct profile *profile)
{
    const struct peak_rates *rates = &profile->rates;
    json_t *split = json_object();
    for (int part = 0; part < PART_COUNT; part++)
        put(split, "", part_name((enum part)part), json_figure(profile->parts[part] / profile->cost));
    put(object, "", "flops", json_count(profile->flops));
    put(object, "", "bytes", json_count(profile->bytes));
    put(object, "", "floor_ms", milliseconds(profile->floor));
    put(object, "", "time_ms", milliseconds(profile->seconds));
    put(object, "", "peak",
        json_pack("{s:f, s:f, s:f, s:f, s:o}", "bytes_per_s", rates->bytes, "fp32_flops_per_s",
                  rates->fp32_flops, "tf32_flops_per_s", rates->tf32_flops, "half_flops_per_s",
                  rates->half_flops, "assumed_as", json_text(rates->typical_of)));
    put(object, "", "split", split);
    put(object, "", "steps", launches_json(profile));
}

static json_t *findings_json(const struct findings *findings)
{
    json_t *array = json_array();
    for (size_t i = 0; i < findings->list.count; i++)
        json_array_append_new(array, json_pack("{s:s, s:o}", "id", findings->list.items[i].id, "text",
                                               json_text(findings->list.items[i].text)));
    return array;
}

json_t *bench_json(const struct study *study, const struct findings *findings)
{
    json_t *object = variant_json(study, &study->variants.items[0]);
    if (study->variants.count > 1)
        put(object, "", "variants", variants_json(study));
    if (study->sides.count)
        sides_put(&study->sides, object);
    if (study->profile)
        put_profile(object, study->profile);
    put(object, "", "findings", findings_json(findings));
    return object;
}

static json_t *tensors_json(const struct plan_tensor *tensors, uint32_t count)
{
    json_t *array = json_array();
    for (uint32_t i = 0; i < count; i++) {
        json_t *shape = json_array();
        for (int axis = 0; axis < tensors[i].rank; axis++)
            json_array_append_new(shape, json_integer(tensors[i].dims[axis]));
        json_array_append_new(array, json_pack("{s:o, s:s, s:o}", "name", json_text(tensors[i].name), "dtype",
                                               dtype_name((enum dtype)tensors[i].dtype), "shape", shape));
    }
    return array;
}

json_t *explain_json(const struct study *study, const struct findings *findings)
{
    const struct plan *plan = study->profile->plan;
    const struct plan_program *program = study->profile->program;
    json_t *object = json_object();
    put(object, "", "model", json_text(plan->model));
    put(object, "", "precision", json_text(plan->precision));
    put(object, "", "target", json_text(study->target));
    put(object, "", "device", json_text(study->profile->device));
    put(object, "", "inputs", tensors_json(program->inputs, plan_count_inputs(program)));
    put(object, "", "outputs", tensors_json(program->outputs, program->n_outputs));
    put(object, "", "launches", json_integer(program->n_steps));
    put(object, "", "needs", json_text(plan_needs(plan)));
    put(object, "", "weight_bytes", json_count((double)(plan->constants.size + plan_state_bytes(plan))));
    put(object, "", "arena_bytes", json_count((double)program->arena_bytes));
    put(object, "", "live_bytes", json_count((double)program->live_bytes));
    put_profile(object, study->profile);
    put(object, "", "variants", variants_json(study));
    put(object, "", "findings", findings_json(findings));
    return object;
}

bool is_result(struct bytes content)
{
    json_t *object = json_loadb(content.data, content.size, 0, NULL);
    bool is = json_object_get(object, "findings") && json_object_get(object, "launches");
    json_decref(object);
    return is;
}

static void write_field(const json_t *value, struct text *out)
{
    if (json_is_string(value)) {
        escape_csv(out, json_string_value(value));
    } else if (json_is_integer(value)) {
        text_format(out, "%" JSON_INTEGER_FORMAT, json_integer_value(value));
    } else if (json_is_real(value)) {
        text_format(out, "%.6g", json_real_value(value));
    } else if (json_is_boolean(value)) {
        text_format(out, "%s", json_is_true(value) ? "true" : "false");
    } else if (json_is_array(value)) {
        struct text joined = {0};
        for (size_t i = 0; i < json_array_size(value); i++)
            text_format(&joined, "%s%s", i ? "; " : "", json_string_value(json_array_get(value, i)));
        escape_csv(out, text_string(&joined));
        text_release(&joined);
    }
}

static void write_row(json_t *row, bool heading, struct text *out)
{
    const char *key, *separator = "";
    json_t *value;
    json_object_foreach (row, key, value) {
        text_format(out, "%s%s", separator, heading ? key : "");
        if (!heading)
            write_field(value, out);
        separator = ",";
    }
    text_format(out, "\n");
}

/* Releases the rows. */
static void write_csv(json_t *rows, struct text *out)
{
    for (size_t i = 0; i < json_array_size(rows); i++) {
        if (!i)
            write_row(json_array_get(rows, i), true, out);
        write_row(json_array_get(rows, i), false, out);
    }
    json_decref(rows);
}

void write_variants_csv(const struct study *study, struct text *out)
{
    write_csv(variants_json(study), out);
}

void write_launches_csv(const struct profile *profile, struct text *out)
{
    write_csv(launches_json(profile), out);
}
