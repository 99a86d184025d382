#include "compiler/cli/calibration.h"

#include "compiler/analysis/report/print.h"
#include "compiler/cli/values.h"

#include <inttypes.h>
#include <math.h>

static int64_t row_count(const struct tensor *tensor)
{
    return tensor->type.rank ? tensor->type.dims[0] : 1;
}

static bool check_row_counts(const struct session *session, const struct ports *files)
{
    for (size_t i = 0; i < files->count; i++) {
        int64_t rows = row_count(&files->values[i]), batch = row_count(&session->inputs.values[i]);
        if (!files->values[i].data || !batch)
            continue;
        for (size_t j = 0; j < i; j++)
            if (files->values[j].data && row_count(&session->inputs.values[j]) == batch &&
                row_count(&files->values[j]) != rows)
                return diag_error(session->diag,
                                  "--calibrate gives %" PRId64 " rows for '%s' and %" PRId64 " for '%s'",
                                  row_count(&files->values[j]), files->names[j], rows, files->names[i]);
    }
    return true;
}

static bool read_calibration_files(struct session *session, struct tensor *samples)
{
    struct ports files = ports_like(&session->inputs, &session->arena),
                 first = ports_like(&session->inputs, &session->arena);
    if (!ports_read(&files, &session->options->calibration, READ_ROWS, &session->arena, session->diag) ||
        !check_row_counts(session, &files) || !ports_allocate(&first, &session->arena, session->diag))
        return false;
    for (size_t i = 0; i < files.count; i++) {
        if (!files.values[i].data || !type_count(&files.values[i].type))
            continue;
        samples[i] = files.values[i];
        tensor_copy_tiled(&first.values[i], &samples[i]);
        if (!session->inputs.values[i].data)
            session->inputs.values[i] = first.values[i];
    }
    return true;
}

bool session_samples(struct session *session, struct calibration_request *request)
{
    const struct options *options = session->options;
    const struct ports *inputs = &session->inputs;
    struct tensor *samples =
        arena_copy(&session->arena, options->command == COMMAND_TRAIN ? inputs->values : inputs->files,
                   inputs->count * sizeof *samples);
    *request = (struct calibration_request){samples};
    bool fp8 = options->precision == PRECISION_FP8;
    request->aim = fp8 && options->tolerance.given ? options->tolerance.value : 0;
    if (!options->calibration.count)
        return true;
    if (session_is_training(session))
        return diag_error(session->diag, "--calibrate is for inference, and this is a training step");
    request->tolerance = options->tolerance.given ? options->tolerance.value : fp8 ? FP8_AIM : AUTO_BOUND;
    return read_calibration_files(session, samples);
}

const struct calibration *session_calibration(const struct session *session)
{
    const struct calibration *calibration = session->compilation ? session->compilation->calibration : NULL;
    return calibration && calibration->n_batches ? calibration : NULL;
}

static size_t count_widened(const struct calibration *calibration)
{
    size_t count = 0;
    for (size_t i = 0; i < calibration->widened.count; i++)
        count += !calibration->widened.items[i].follows;
    return count;
}

void note_calibration(const struct session *session)
{
    const struct calibration *result = session_calibration(session);
    if (!result || session->graph->mode != GRAPH_INFERENCE)
        return;
    size_t n_widened = count_widened(result);
    if (session->options->calibration.count)
        diag_note(
            session->diag,
            "calibration widened %zu layer%s: the error on %zu batch%s is %.3g, within %g (%zu trial%s%s)",
            n_widened, n_widened == 1 ? "" : "s", result->n_batches, result->n_batches == 1 ? "" : "es",
            result->error, result->tolerance, result->n_trials, result->n_trials == 1 ? "" : "s",
            result->on_gpu ? "" : " on the CPU");
    else if (session->options->precision == PRECISION_FP8)
        diag_note(session->diag, "with fp8 the error on %s is %.3g, after widening %zu layer%s",
                  result->given ? "the sample" : "seeded inputs", result->error, n_widened,
                  n_widened == 1 ? "" : "s");
    else if (result->error > AUTO_BOUND)
        diag_warning(session->diag,
                     "the plan's error on %s is %.3g, and FP32 does little better: the model magnifies "
                     "rounding, or pins a layer to a narrow type",
                     result->given ? "the sample" : "seeded inputs", result->error);
}

void print_checked(const struct calibration *calibration, bool training, FILE *stream)
{
    if (!calibration || calibration->quantized.format.narrows)
        return;
    fprintf(stream, "  checked    %s %.2g on %s%zu %s batch%s",
            training ? "largest error of a layer" : "error", calibration->error,
            calibration->share < 1 ? "the first rows of " : "", calibration->n_batches,
            calibration->given ? "given" : "seeded", calibration->n_batches == 1 ? "" : "es");
    size_t n_widened = count_widened(calibration);
    if (n_widened)
        fprintf(stream, ", after widening %zu layer%s", n_widened, n_widened == 1 ? "" : "s");
    fputc('\n', stream);
}

void print_quantized(const struct quantized_error *quantized, FILE *stream)
{
    if (!quantized->format.narrows)
        return;
    fprintf(stream, "  quantized  %s weights, ", quantize_name(quantized->format.dtype));
    if (quantized->format.group)
        fprintf(stream, "in groups of up to %" PRId64 "; ", quantized->format.group);
    else
        fputs("by channel; ", stream);
    if (isnan(quantized->error))
        fputs("error not measured, since the model refuses the sample or is too large for a CPU\n", stream);
    else
        fprintf(stream, "error %.2g against FP32 on %s inputs\n", quantized->error,
                quantized->given ? "given" : "seeded");
}

void print_widened_layers(const struct calibration *calibration)
{
    if (!calibration)
        return;
    printf("\ncalibration to %g: the error is %.3g, and %.3g with no layer widened\n", calibration->tolerance,
           calibration->error, calibration->first_error);
    struct arena arena = {0};
    for (size_t i = 0; i < calibration->widened.count; i++) {
        const struct widened_layer *entry = &calibration->widened.items[i];
        if (entry->follows)
            continue;
        printf("  %s  %s", precision_name(entry->layer->pinned),
               layer_description(entry->layer, entry->layer->kind, &arena));
        if (entry->n_followers)
            printf(", and %zu after it", entry->n_followers);
        printf("\n        %s\n", entry->layer->pin_reason);
    }
    arena_release(&arena);
}

json_t *calibration_json(const struct calibration *calibration)
{
    if (!calibration)
        return json_null();
    json_t *layers = json_array();
    for (size_t i = 0; i < calibration->widened.count; i++) {
        const struct layer *layer = calibration->widened.items[i].layer;
        if (!calibration->widened.items[i].follows)
            json_array_append_new(
                layers, json_pack("{s:o, s:o, s:i, s:s, s:s}", "name", json_text(layer->name), "kind",
                                  json_text(layer->kind), "line", layer->location.line, "precision",
                                  precision_name(layer->pinned), "reason", layer->pin_reason));
    }
    return json_pack("{s:o, s:o, s:o, s:o, s:o, s:o}", "tolerance", json_figure(calibration->tolerance),
                     "error", json_figure(calibration->error), "first_error",
                     json_figure(calibration->first_error), "batches",
                     json_count((double)calibration->n_batches), "trials",
                     json_count((double)calibration->n_trials), "widened", layers);
}
