#include "compiler/cli/measure.h"

#include "base/file.h"
#include "base/parallel.h"
#include "compiler/analysis/report/output.h"
#include "compiler/cache.h"
#include "compiler/cli/outputs.h"
#include "compiler/cli/sizes.h"

#include <math.h>
#include <string.h>

/* Once 16 bits are this much faster, what their casts cost is of no interest. */
static const double clear_win = 1.1;

static void list_sources(const struct graph *graph, struct study *study)
{
    FOR_NODES (node, graph) {
        const struct source_file *file = node->layer->location.file;
        bool is_new = file && file->text;
        for (size_t i = 0; is_new && i < study->sources.count; i++)
            is_new = strcmp(study->sources.items[i]->path, file->path) != 0;
        if (is_new)
            LIST_PUSH(study->sources, file);
    }
}

bool inquiry_prepare(struct session *session)
{
    const struct options *options = session->options;
    return session_open_noting_files(session) &&
           (!options->report || output_check(session, options->report, OUTPUT_REPORT)) &&
           (!options->save_json || output_check(session, options->save_json, OUTPUT_RESULT)) &&
           (!options->trace || output_check(session, options->trace, OUTPUT_TRACE));
}

struct inquiry inquiry_open(struct session *session)
{
    struct inquiry inquiry = {
        session,
        {.model = session->graph ? basename(session->options->path) : session->plan->model,
         .device = session_device(session),
         .on_gpu = !session->target.host && target_gpu_available(),
         .training = session_is_training(session),
         .has_source = session->graph != NULL}};
    inquiry.is_first = session->shapes->n_inquiries++ == 0;
    machine_versions(inquiry.study.versions);
    if (session->graph)
        list_sources(session->graph, &inquiry.study);
    return inquiry;
}

void inquiry_release(struct inquiry *inquiry)
{
    session_release(&inquiry->strict);
    session_release(&inquiry->reloaded);
    study_release(&inquiry->study);
}

static void name_target(struct inquiry *inquiry)
{
    struct session *session = inquiry->session;
    inquiry->study.target = arena_format(&session->arena, "%s", plan_target_name(session->plan).text);
}

bool measure_launches(struct inquiry *inquiry)
{
    struct session *session = inquiry->session;
    const struct plan_program *program = session_program(session);
    double *seconds = NULL;
    name_target(inquiry);
    if (session->target.present) {
        seconds = arena_allocate(&session->arena, program->n_steps, sizeof *seconds);
        if ((!session->executor && !session_start(session)) || !session_set_inputs(session) ||
            !executor_time_steps(session->executor, seconds, session->diag))
            return false;
    } else {
        diag_note(session->diag, "launches are not timed, which needs the GPU that the plan is compiled for: "
                                 "shares of the time are estimates from floors");
    }
    inquiry->study.profile =
        profile_create(session->plan, program, machine_peak_rates(&session->target),
                       seconds ? session_device(session) : NULL, seconds, &session->arena);
    return true;
}

static bool time_session(struct session *session, struct measurement *measured)
{
    const struct plan_program *program = session_program(session);
    measured->launches = program->n_steps;
    measured->cast_launches = program_count(program, STEP_CASTS);
    measured->device_bytes = (double)executor_device_bytes(session->executor);
    measured->arena_bytes = (double)program->arena_bytes;
    measured->live_bytes = (double)program->live_bytes;
    if (!session_set_inputs(session) ||
        !time_executor(session->executor, session->options->seconds.value, &measured->timing, session->diag))
        return false;
    session_report_fallbacks(session);
    return true;
}

static bool load_and_time(struct session *session, struct measurement *measured)
{
    double start = seconds_now();
    if (!session_start(session))
        return false;
    measured->load_seconds = seconds_now() - start + (session->graph ? 0 : session->open_seconds);
    return time_session(session, measured);
}

static bool has_clearly_won(const struct study *study, const struct variant *narrow, enum mode mode)
{
    double rival = NAN;
    for (size_t i = 0; i < study->variants.count; i++) {
        const struct variant *other = &study->variants.items[i];
        if (!variant_is_narrow(other) && variant_differences(narrow, other) == AXIS_PRECISION)
            rival = fmin(rival, variant_seconds(other, mode));
    }
    return clear_win * variant_seconds(narrow, mode) < rival;
}

/* A plan without its casts computes on stale bytes, so its checks may fail. That loses only this figure. */
static void weigh_casts(const struct study *study, const struct session *session, struct variant *variant,
                        enum mode mode)
{
    struct measurement *measured = &variant->modes[mode], bare = *measured;
    if (!study->on_gpu || !variant_is_narrow(variant) || !measured->cast_launches ||
        has_clearly_won(study, variant, mode))
        return;
    struct diag ignored = {0};
    struct session other = session_borrow(session, session->options, &ignored);
    struct plan_program program = program_without_casts(session_program(session), &other.arena);
    struct plan plan = *session->plan;
    plan.programs = &program;
    plan.n_programs = 1;
    other.plan = &plan;
    if (program.n_steps && program.n_steps < measured->launches && load_and_time(&other, &bare))
        measured->without_casts = bare.timing.steady.median;
    session_release(&other);
    diag_clear(&ignored);
}

static bool compile_for(struct session *session, const struct recipe *recipe, bool eager)
{
    cache_disable(recipe->uncached);
    bool compiled = session_compile(session, eager);
    cache_disable(false);
    return compiled;
}

/* A second context may not fit, or a library call may not be captured. That costs only this figure. */
static void time_as_graph(struct session *session, struct measurement *measured, struct diag *notes)
{
    struct measurement graph = *measured;
    if (executor_use_graph(session->executor, true, session->diag) && time_session(session, &graph))
        *measured = graph;
    else
        diag_note(notes, "eager mode is not timed in a CUDA graph: %s", text_string(&session->diag->error));
    diag_clear(session->diag);
}

static bool measure_eager(const struct study *study, const struct session *lender,
                          const struct recipe *recipe, struct variant *variant)
{
    struct diag quiet = {0};
    struct session session = session_borrow(lender, lender->options, &quiet);
    bool ok = compile_for(&session, recipe, true) && load_and_time(&session, &variant->modes[MODE_EAGER]);
    if (ok && study->on_gpu)
        time_as_graph(&session, &variant->modes[MODE_EAGER_GRAPH], lender->diag);
    session_stop(&session);
    if (ok && recipe->weighs_casts)
        weigh_casts(study, &session, variant, MODE_EAGER);
    session_release(&session);
    return diag_take_error(lender->diag, &quiet);
}

static struct variant outline_variant(const struct recipe *recipe)
{
    struct variant variant = variant_absent();
    variant.precision = recipe->options.precision;
    variant.settings = recipe->settings;
    variant.without = recipe->without;
    return variant;
}

static void describe_session(const struct session *session, struct variant *variant)
{
    const struct ports *inputs = &session->inputs;
    variant->batch = inputs->count && inputs->values[0].type.rank ? inputs->values[0].type.dims[0] : 1;
    if (session_has_ranges(session) && inputs->values[0].type.rank)
        variant->batch =
            session_live_type(session, session->shapes->plan->programs[session->fit.program].inputs).dims[0];
    variant->tune = session_tuning(session);
}

static bool measure_compiled(struct session *session, const struct recipe *recipe, struct variant *variant)
{
    describe_session(session, variant);
    if (!session->plan && !compile_for(session, recipe, false))
        return false;
    if (session->compilation)
        variant->compile = session->compilation->seconds;
    precision_parse(session->plan->precision, &variant->precision);
    variant->math = program_math(session_program(session));
    return load_and_time(session, &variant->modes[MODE_COMPILED]);
}

static bool run_strictly(struct inquiry *inquiry, struct diag *diag)
{
    if (inquiry->strict.graph)
        return inquiry->strict.plan;
    const struct options *asked = inquiry->session->options;
    struct options *options = &inquiry->strict_options;
    *options = (struct options){.command = asked->command,
                                .path = asked->path,
                                .is_model = true,
                                .seed = asked->seed,
                                .precision = PRECISION_FP32,
                                .tune = {true, TUNE_OFF}};
    inquiry->strict = session_borrow(inquiry->session, options, diag);
    bool ran = session_run_once(&inquiry->strict);
    session_stop(&inquiry->strict);
    inquiry->strict.plan = ran ? inquiry->strict.plan : NULL;
    return ran;
}

/* Of the run that was timed last. A failure loses only this figure. */
static void measure_error(struct inquiry *inquiry, struct session *session, const struct recipe *recipe,
                          struct variant *variant)
{
    const struct graph *graph = session->graph;
    if (!recipe->weighs_casts || graph != inquiry->session->graph || !graph ||
        graph->mode != GRAPH_INFERENCE || graph->states.count)
        return;
    struct diag ignored = {0};
    struct ports outputs = ports_like(&session->outputs, &session->arena);
    bool ok = ports_allocate(&outputs, &session->arena, &ignored);
    for (uint32_t i = 0; ok && i < outputs.count; i++)
        ok = executor_get_output(session->executor, i, &outputs.values[i], &ignored);
    for (size_t i = 0; ok && i < outputs.count && run_strictly(inquiry, &ignored); i++)
        if (dtype_is_float(outputs.values[i].type.dtype))
            variant->output_error =
                fmax(variant->output_error,
                     tensor_relative_error(&outputs.values[i], &inquiry->strict.outputs.values[i]));
    diag_clear(&ignored);
}

/* The compiled plan was measured first, so that its compile time gains nothing from what eager mode caches.
 */
static bool measure_rest(const struct study *study, struct session *session, const struct recipe *recipe,
                         struct variant *variant)
{
    session_stop(session);
    if (recipe->weighs_casts)
        weigh_casts(study, session, variant, MODE_COMPILED);
    return !recipe->with_eager || measure_eager(study, session, recipe, variant);
}

bool measure_first(struct inquiry *inquiry, const struct recipe *recipe, bool with_profile)
{
    struct session *session = inquiry->session;
    struct variant variant = outline_variant(recipe);
    if (!measure_compiled(session, recipe, &variant))
        return false;
    if (inquiry->is_first && !cache_inherited_hits())
        variant.cold = variant.compile;
    name_target(inquiry);
    measure_error(inquiry, session, recipe, &variant);
    if ((with_profile && !measure_launches(inquiry)) ||
        !measure_rest(&inquiry->study, session, recipe, &variant))
        return false;
    LIST_PUSH(inquiry->study.variants, variant);
    return true;
}

static bool time_compile(const struct session *lender, bool uncached, struct compile_seconds *seconds)
{
    struct diag quiet = {0};
    struct session session = session_borrow(lender, lender->options, &quiet);
    if (compile_for(&session, &(struct recipe){.uncached = uncached}, false))
        *seconds = session.compilation->seconds;
    session_release(&session);
    return diag_take_error(lender->diag, &quiet);
}

bool measure_compiles(struct inquiry *inquiry)
{
    struct variant *variant = &inquiry->study.variants.items[0];
    return time_compile(inquiry->session, false, &variant->cached) &&
           (!isnan(variant->cold.total) || time_compile(inquiry->session, true, &variant->cold));
}

static bool builds_same_graph(const struct options *a, const struct options *b)
{
    if (options_scale_loss(a) != options_scale_loss(b) || a->settings.count != b->settings.count)
        return false;
    for (size_t i = 0; i < a->settings.count; i++)
        if (strcmp(a->settings.items[i].name, b->settings.items[i].name) != 0 ||
            strcmp(a->settings.items[i].value, b->settings.items[i].value) != 0)
            return false;
    return true;
}

/* An open session with the graph that these options build. NULL after an error. */
static const struct session *find_lender(struct inquiry *inquiry, const struct options *options,
                                         struct diag *diag)
{
    const struct session *first = inquiry->session;
    struct session *reloaded = &inquiry->reloaded;
    if (builds_same_graph(first->options, options))
        return first;
    if (reloaded->graph && builds_same_graph(reloaded->options, options))
        return reloaded;
    session_release(reloaded);
    inquiry->reloaded_options = *options;
    *reloaded =
        (struct session){.options = &inquiry->reloaded_options, .diag = diag, .target = first->target};
    if (session_open(reloaded))
        return reloaded;
    session_release(reloaded);
    *reloaded = (struct session){0};
    return NULL;
}

const struct variant *measure_variant(struct inquiry *inquiry, const struct recipe *recipe)
{
    struct study *study = &inquiry->study;
    struct diag quiet = {0}; /* the first variant has given the notes */
    struct variant variant = outline_variant(recipe);
    const struct session *lender = find_lender(inquiry, &recipe->options, &quiet);
    if (lender) {
        struct session session = session_borrow(lender, &recipe->options, &quiet);
        if (measure_compiled(&session, recipe, &variant)) {
            measure_error(inquiry, &session, recipe, &variant);
            measure_rest(study, &session, recipe, &variant);
        }
        session_release(&session);
    }
    if (diag_failed(&quiet))
        variant.error = arena_format(&inquiry->session->arena, "%s", text_string(&quiet.error));
    diag_clear(&quiet);
    if (variant.error && recipe->optional)
        return NULL;
    LIST_PUSH(study->variants, variant);
    return &study->variants.items[study->variants.count - 1];
}

void inquiry_print_csv(const struct inquiry *inquiry, struct text *rows)
{
    const char *all = text_string(rows), *body = strchr(all, '\n');
    fputs(inquiry->is_first || !body ? all : body + 1, stdout);
    text_release(rows);
}

static bool write_file(const char *path, struct text *text, struct diag *diag)
{
    bool written = file_write(path, &(struct bytes){text->bytes, text->length}, 1, false, diag);
    text_release(text);
    return written;
}

bool inquiry_write_files(struct inquiry *inquiry, json_t *result)
{
    const struct options *options = inquiry->session->options;
    struct text text = {0};
    if (options->save_json && inquiry->is_first)
        write_json(result, &text);
    json_decref(result);
    if (text.length && !write_file(options->save_json, &text, inquiry->session->diag))
        return false;
    if (!inquiry->is_first) {
        if (options->save_json)
            diag_note(inquiry->session->diag, "--save-json covers the first shape, and --json all");
        if (options->report || options->trace)
            diag_note(inquiry->session->diag,
                      "--report and --trace cover the first shape; --input chooses another");
        return true;
    }
    if (options->trace) {
        write_trace(inquiry->study.profile, &text);
        if (!write_file(options->trace, &text, inquiry->session->diag))
            return false;
    }
    if (!options->report)
        return true;
    struct findings findings = findings_of(&inquiry->study);
    write_report(&inquiry->study, &findings, &text);
    findings_release(&findings);
    return write_file(options->report, &text, inquiry->session->diag);
}
