#include "compiler/cli/session.h"

#include "base/parallel.h"
#include "base/timeline.h"
#include "compiler/analysis/report/print.h"
#include "compiler/cli/calibration.h"
#include "compiler/cli/sizes.h"
#include "compiler/driver.h"
#include "frontend/files/npy.h"
#include "ir/reference/evaluate.h"
#include "runtime/plan/sizes.h"

#include <stdlib.h>
#include <string.h>

struct model_options session_model_options(const struct options *options)
{
    return (struct model_options){.settings = options->settings.items,
                                  .n_settings = options->settings.count,
                                  .buckets = MIN(options->buckets.value, MAX_SHAPES),
                                  .may_stop_early = options->precision != PRECISION_FP32 &&
                                                    options->precision != PRECISION_FP8,
                                  .entry = options->entry,
                                  .kv_cache = (int64_t)MIN(options->kv_cache.value, MAX_ELEMENTS),
                                  .weights_path = options->weights,
                                  .seed = options->seed.value,
                                  .fresh = options->fresh.items,
                                  .n_fresh = options->fresh.count,
                                  .replaceable = options->refit || options->follow_weights,
                                  .fixed = options->fixed.items,
                                  .n_fixed = options->fixed.count,
                                  .train = options->train,
                                  .loss = options->loss,
                                  .optimizer = options->optimizer,
                                  .frozen = options->frozen.items,
                                  .n_frozen = options->frozen.count,
                                  .operators_path = options->operators,
                                  .trainable = options->trainable.items,
                                  .n_trainable = options->trainable.count,

                                  .gradients = options->gradients.items,
                                  .n_gradients = options->gradients.count,
                                  .parameters = options->parameters.items,
                                  .n_parameters = options->parameters.count,
                                  .outputs = options->outputs.items,
                                  .n_outputs = options->outputs.count,
                                  .evaluate = options->evaluate};
}

static bool open_model(struct session *session)
{
    const struct options *options = session->options;
    struct model_options model = session_model_options(options);
    if (model.replaceable && (model.train || model.n_gradients || session_is_one_of_several(session)))
        return diag_error(session->diag, "%s is for an inference plan with one shape",
                          options->refit ? "--refit" : "--follow-weights");
    model.loss_scaling = options_scale_loss(options);
    FILE *stream = session->diag->stream;
    if (options->training.resume && !options->weights) /* no warning of random weights, which are replaced */
        session->diag->stream = NULL;
    struct compile_options passes = {.eager = options->eager || options->reference,
                                     .disabled_passes = options->disabled.passes,
                                     .dumped_passes = options->dumped.passes,
                                     .dump_stream = stdout};
    session->graph = driver_load(options->path, &model, &passes, session->diag);
    session->diag->stream = stream;
    if (!session->graph)
        return false;
    ports_of_graph(session->graph, &session->arena, &session->inputs, &session->outputs);
    return true;
}

/* Only the first shape and target prints its warnings, since the others would repeat them. */
static bool open_model_warning_once(struct session *session)
{
    FILE *stream = session->diag->stream;
    if ((session_is_one_of_several(session) || (session->shapes && session->shapes->targets)) &&
        session->shapes->n_opened++)
        session->diag->stream = NULL;
    bool opened = open_model(session);
    session->diag->stream = stream;
    return opened;
}

/* The --set that has made a constant of the model's input of this name, or NULL. */
static const struct setting *settling(const struct session *session, const char *name)
{
    for (size_t i = 0; i < session->inputs.count; i++)
        if (!strcmp(session->inputs.names[i], name))
            return NULL;
    const setting_list *settings = &session->options->settings;
    for (size_t i = 0; path_ends_with(session->options->path, ".onnx") && i < settings->count; i++)
        if (!strcmp(settings->items[i].name, name))
            return &settings->items[i];
    return NULL;
}

/* Such an input may still be given, with the same value. */
static bool check_settled(struct session *session, struct setting file, const struct setting *setting)
{
    struct tensor found;
    if (!npy_read(file.value, &session->arena, &found, session->diag))
        return false;
    int64_t room = 0;
    struct tensor wanted = tensor_wrap(&found.type, &room);
    return (type_count(&found.type) == 1 && setting_to_element(setting, &wanted) &&
            !memcmp(&room, found.data, dtype_size(found.type.dtype))) ||
           diag_error(session->diag, "%s: input '%s' is not %s, at which --set fixes it", file.value,
                      file.name, setting->value);
}

static bool read_inputs(struct session *session, enum port_reading reading)
{
    const setting_list *files = &session->options->inputs;
    for (size_t i = 0; i < files->count; i++) {
        const struct setting *setting = settling(session, files->items[i].name);
        if (setting ? !check_settled(session, files->items[i], setting)
                    : !ports_read(&session->inputs, &(setting_list){.items = &files->items[i], .count = 1},
                                  reading, &session->arena, session->diag))
            return false;
    }
    return true;
}

/* A range may start at 0, and then an input is all padding. False if there is no such input. */
static bool take_empty(struct session *session, const char *name)
{
    for (size_t i = 0; i < session->inputs.count; i++)
        if (!strcmp(session->inputs.names[i], name)) {
            session->inputs.values[i].data =
                arena_allocate(&session->arena, 1, type_bytes(&session->inputs.values[i].type));
            return true;
        }
    return false;
}

static bool is_in_another_entry(const struct session *session, const char *name)
{
    const struct plan *plan = session->shapes->plan;
    for (uint32_t i = 0; session->options->is_model && i < plan->n_programs; i++)
        for (uint32_t k = 0; k < plan->programs[i].n_inputs; k++)
            if (!strcmp(plan->programs[i].inputs[k].name, name))
                return true;
    return false;
}

/* A sample may be for another entry, as the loss's inputs are not for the evaluation. */
static bool tile_inputs(struct session *session)
{
    const setting_list *files = &session->options->inputs;
    for (size_t i = 0; i < files->count; i++) {
        bool is_taken = !session->options->evaluate && !is_in_another_entry(session, files->items[i].name);
        for (size_t k = 0; k < session->inputs.count; k++)
            is_taken |= !strcmp(session->inputs.names[k], files->items[i].name);
        is_taken &= !session_has_ranges(session) || type_count(&session->shapes->inputs[i].type) ||
                    !take_empty(session, files->items[i].name);
        const struct setting *setting = settling(session, files->items[i].name);
        if (setting ? !check_settled(session, files->items[i], setting)
                    : is_taken && !ports_tile(&session->inputs, files->items[i], &session->shapes->inputs[i],
                                              &session->arena, session->diag))
            return false;
    }
    session_pad_inputs(session);
    return true;
}

bool session_open(struct session *session)
{
    const struct options *options = session->options;
    double start = seconds_now();
    if (!options->is_model)
        ports_of_program(session_program(session), &session->arena, &session->inputs, &session->outputs);
    else if (!open_model_warning_once(session))
        return false;
    timeline_mark("read");
    session->open_seconds += seconds_now() - start;
    session_set_sizes(session);
    if ((session_is_one_of_several(session) || session_has_ranges(session)) &&
        options->command != COMMAND_TRAIN)
        return tile_inputs(session);
    session_cut_inputs(session);
    if (options->command == COMMAND_TRAIN) /* which reads its inputs a batch at a time */
        return session_is_training(session) ||
               diag_error(session->diag, "%s: is not a training step; compile its model with --train",
                          options->path);
    bool takes_sample = options->command == COMMAND_COMPILE || options->inputs_are_samples ||
                        (options->command == COMMAND_CHECK && !options->expected.count) ||
                        (session_is_training(session) && options->command != COMMAND_RUN);
    enum port_reading reading = takes_sample ? READ_SAMPLE : READ_INPUT;
    return read_inputs(session, reading);
}

struct session session_borrow(const struct session *lender, const struct options *options, struct diag *diag)
{
    struct session session = {.options = options,
                              .diag = diag,
                              .graph = lender->graph,
                              .borrows_graph = true,
                              .target = lender->target};
    session.outputs = ports_like(&lender->outputs, &session.arena);
    session.inputs = ports_like(&lender->inputs, &session.arena);
    for (size_t i = 0; i < session.inputs.count; i++) {
        session.inputs.values[i] = lender->inputs.values[i];
        session.inputs.files[i] = lender->inputs.files[i];
    }
    return session;
}

void session_stop(struct session *session)
{
    executor_destroy(session->executor);
    session->executor = NULL;
}

static void release_compilation(struct session *session)
{
    session_stop(session);
    if (session->compilation)
        compilation_destroy(session->compilation);
    session->compilation = NULL;
    session->plan = NULL;
}

void session_release(struct session *session)
{
    release_compilation(session);
    if (session->graph && !session->borrows_graph)
        graph_destroy(session->graph);
    arena_release(&session->arena);
}

static bool choose_plan_target(struct session *session)
{
    const struct plan *plan = session->plan;
    const char *path = session->options->path, *asked = session->options->target;
    const char *own = plan->host ? "host" : arena_format(&session->arena, "sm_%u", plan->architecture);
    if (asked && strcmp(asked, "host") != 0 && strcmp(asked, own) != 0)
        return diag_error(session->diag,
                          "%s: is compiled for %s, not %s; compile its model again with --target %s", path,
                          own, asked, asked);
    return target_resolve(asked ? asked : own, &session->target, session->diag);
}

static bool choose_model_target(struct session *session, bool must_run)
{
    const char *name = session->options->target;
    if (!name && must_run && !target_gpu_available()) {
        diag_note(session->diag, "no GPU was found, so this runs on the CPU (--target host)");
        name = "host";
    }
    return target_resolve(name, &session->target, session->diag);
}

bool session_choose_target(struct session *session, bool must_run)
{
    if (!(session->options->is_model ? choose_model_target(session, must_run) : choose_plan_target(session)))
        return false;
    session->target.no_libraries = session->options->no_libraries;
    timeline_mark("target");
    if (must_run && !session->target.host && !target_gpu_available())
        return diag_error(
            session->diag,
            "%s: needs a GPU (%s), and no GPU or driver was found; --target host runs it on the CPU",
            session->options->path, session->target.device);
    return true;
}

const char *session_device(struct session *session)
{
    if (session->target.host || session->target.present)
        return session->target.device;
    struct target *other_gpu = arena_allocate(&session->arena, 1, sizeof *other_gpu);
    struct diag ignored = {0};
    target_resolve(NULL, other_gpu, &ignored);
    diag_clear(&ignored);
    return other_gpu->device;
}

enum tune_level session_tuning(const struct session *session)
{
    const struct options *options = session->options;
    if (!options->tune.given && options->deterministic && !options->output && !options->tuning)
        return TUNE_OFF; /* timings vary, and with them the kernels and their order of accumulation */
    if (!options->tune.given)
        return session->target.present || options->tuning ? TUNE_FAST : TUNE_OFF;
    return options->tune.value;
}

bool session_compile(struct session *session, bool eager)
{
    const struct options *options = session->options;
    if (!session->graph)
        return true;
    struct compile_options compile = {.target = session->target,
                                      .precision = options->precision,
                                      .weights = options_weight_format(options),
                                      .tune = session_tuning(session),
                                      .tuning_path = options->tuning,
                                      .eager = eager,
                                      .deterministic = options->deterministic,
                                      .refit = options->follow_weights ? REFIT_FOLLOWING
                                               : options->refit        ? REFIT_ON_REQUEST
                                                                       : REFIT_NEVER,
                                      .model_name = basename(options->path),
                                      .seed = options->seed.value,
                                      .disabled_passes = options->disabled.passes,
                                      .dumped_passes = options->dumped.passes,
                                      .dump_stream = stdout};
    if (options->tune.given && compile.tune != TUNE_OFF && !session->target.present && !session->compilation)
        diag_note(session->diag, "--tune needs a GPU of the target's kind, so no candidates are timed");
    if (session->shapes && session->shapes->targets)
        compile.agreed = &session->shapes->targets->agreed;
    struct calibration_request request;
    if (!session_samples(session, &request))
        return false;
    release_compilation(session);
    if (options->command == COMMAND_COMPILE && session_is_one_of_several(session))
        session->compilation =
            driver_compile_part(&session->shapes->joint, session->graph, &compile, &request, session->diag);
    else
        session->compilation = driver_compile(session->graph, &compile, &request, session->diag);
    if (!session->compilation)
        return false;
    session->plan = &session->compilation->plan;
    note_calibration(session);
    return true;
}

bool session_start(struct session *session)
{
    uint32_t program = (uint32_t)(session_program(session) - session->plan->programs);
    session->executor = executor_create(session->plan, program, session->target.host, session->diag);
    return session->executor && (!session_has_ranges(session) ||
                                 executor_set_sizes(session->executor, session->fit.sizes, session->diag));
}

bool session_set_inputs(struct session *session)
{
    struct ports *inputs = &session->inputs;
    uint64_t seed = session->options->seed.value;
    if (!(session->graph
              ? ports_seed(inputs, session->graph, seed, &session->arena, session->diag)
              : ports_seed_for_plan(inputs, session_program(session), seed, &session->arena, session->diag)))
        return false;
    session_pad_inputs(session);
    for (uint32_t i = (uint32_t)inputs->count; i-- > 0;) /* the sizes first */
        if (!executor_set_input(session->executor, i, &inputs->values[i], session->diag))
            return false;
    return true;
}

void session_report_fallbacks(const struct session *session)
{
    if (!executor_fallback_runs(session->executor))
        return;
    struct text flags = {0};
    for (size_t i = 0; i < session->options->inputs.count; i++)
        text_format(&flags, " --input %s=%s", session->options->inputs.items[i].name,
                    session->options->inputs.items[i].value);
    diag_warning(
        session->diag,
        "these inputs are outside the range that the plan was checked for, so its results were "
        "computed again in FP32, which is slow; to avoid that, compile the model with such a sample%s%s",
        flags.length ? ":" : " as --input", text_string(&flags));
    text_release(&flags);
}

bool session_run_once(struct session *session)
{
    struct ports *outputs = &session->outputs;
    if (!session_compile(session, session->options->eager) || !session_start(session) ||
        !session_set_inputs(session) || !executor_run(session->executor, 1, session->diag) ||
        !ports_allocate(outputs, &session->arena, session->diag))
        return false;
    for (uint32_t i = 0; i < outputs->count; i++)
        if (!executor_get_output(session->executor, i, &outputs->values[i], session->diag))
            return false;
    return true;
}

bool session_reference(struct session *session, struct ports *outputs)
{
    *outputs = ports_like(&session->outputs, &session->arena);
    struct tensor *results = arena_allocate(&session->arena, session->graph->outputs.count, sizeof *results);
    if (!evaluate_graph(session->graph, session->inputs.values, results, NULL, NULL, session->diag))
        return false;
    for (size_t i = 0; i < session->graph->outputs.count; i++) {
        arena_adopt(&session->arena, results[i].data, free);
        if (i < outputs->count && dtype_is_float(outputs->values[i].type.dtype))
            outputs->values[i] = results[i];
    }
    if (!ports_allocate(outputs, &session->arena, session->diag))
        return false;
    for (size_t i = 0; i < outputs->count; i++)
        if (outputs->values[i].data != results[i].data)
            tensor_copy(&outputs->values[i], &results[i]);
    return true;
}

void session_cut_rows(const struct session *session, struct ports *outputs)
{
    for (size_t i = 0; (session->fit.rows || session_has_ranges(session)) && i < outputs->count; i++) {
        const struct plan_program *program = &session->shapes->plan->programs[session->fit.program];
        memcpy(outputs->values[i].type.dims, session_live_type(session, &program->outputs[i]).dims,
               sizeof outputs->values[i].type.dims);
    }
}

void session_print_json(struct session *session, json_t *object)
{
    if (!session_is_one_of_several(session)) {
        print_json(object);
        return;
    }
    json_t *shapes = json_object();
    const struct plan_program *program = &session->shapes->plan->programs[session->fit.program];
    for (size_t i = 0; i < plan_count_inputs(program); i++) {
        struct type live = session_live_type(session, &program->inputs[i]);
        const struct type *type = session_has_ranges(session) ? &live : &session->inputs.values[i].type;
        json_t *dims = json_array();
        for (int axis = 0; axis < type->rank; axis++)
            json_array_append_new(dims, json_integer(type->dims[axis]));
        json_object_set_new(shapes, session->inputs.names[i], dims);
    }
    json_object_set_new(object, "input_shapes", shapes);
    json_array_append_new(session->shapes->results, object);
}
