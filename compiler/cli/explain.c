/* mpc explain MODEL|PLAN */
#include "compiler/analysis/report/output.h"
#include "compiler/cli/calibration.h"
#include "compiler/cli/commands.h"
#include "compiler/cli/recipes.h"
#include "runtime/generated/generated.h"
#include "runtime/plan/query.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

/* Findings rest on large differences, so variants are timed briefly. */
static const double variant_timing_seconds = 0.15;

static bool defines_function(const char *begin, const char *end, const char *name)
{
    size_t length = strlen(name);
    for (const char *at = begin; (at = memmem(at, (size_t)(end - at), name, length)); at++)
        if (at > begin && isspace((unsigned char)at[-1]) && at[length] == '(')
            return true;
    return false;
}

/* A module holds many kernels, each of which ends with a brace on a line of its own. */
static void print_definition(const char *source, const char *name)
{
    static const char ending[] = "\n}\n";
    for (const char *begin = source, *end; (end = strstr(begin, ending)); begin = end + strlen(ending))
        if (defines_function(begin, end, name)) {
            begin += strspn(begin, "\n");
            printf("%.*s%s", (int)(end - begin), begin, ending);
            return;
        }
    fputs(source, stdout);
}

static bool print_kernel(const struct session *session, uint64_t index)
{
    const struct plan_program *program = session_program(session);
    if (index >= program->n_steps)
        return diag_error(session->diag, "there is no launch %" PRIu64 ": the plan has %u, counted from 0",
                          index, program->n_steps);
    const struct plan_step *step = &program->steps[index];
    struct plan_bytes source = generated_source(step);
    if (source.size) {
        fwrite(source.data, 1, source.size, stdout);
        return true;
    }
    if (step->kind != STEP_KERNEL)
        return diag_error(session->diag,
                          "launch %" PRIu64 " (%s) is a library's %s, which has no source here", index,
                          plan_step_label(step), step_kind_name(step));
    print_definition(session->plan->modules[step->kernel.module].source, step->kernel.name);
    return true;
}

static bool measure_explained(struct inquiry *inquiry)
{
    struct session *session = inquiry->session;
    const struct options *options = session->options;
    bool can_time = session->target.present && !options->eager;
    bool can_vary = can_time && options->is_model && !options->calibration.count && !options->no_variants;
    if (!can_time && options->is_model && !options->eager && !options->no_variants)
        diag_note(session->diag, "other batches and precisions are not tried either");
    if (!session->target.present)
        inquiry->study.device = session->target.device;
    if (!can_vary && !(can_time && options->report))
        return measure_launches(inquiry);
    struct recipe first = {*options, "", "", .with_eager = options->report && options->is_model,
                           .weighs_casts = can_vary};
    if (!options->seconds.given)
        first.options.seconds.value = variant_timing_seconds;
    session->options = &first.options;
    bool measured = measure_first(inquiry, &first, true);
    if (measured && can_vary)
        (options->report ? grid_variants : probe_variants)(inquiry, &first);
    session->options = options;
    return measured;
}

static bool print_dot(const struct session *session)
{
    struct text text = {0};
    write_dot(session_program(session), &text);
    fputs(text_string(&text), stdout);
    text_release(&text);
    return true;
}

/* Returns the study as JSON, for the caller to release. */
static json_t *print_explanation(struct inquiry *inquiry)
{
    const struct study *study = &inquiry->study;
    const struct options *options = inquiry->session->options;
    struct findings findings = findings_of(study);
    json_t *result = explain_json(study, &findings);
    json_object_set_new(result, "calibration", calibration_json(session_calibration(inquiry->session)));
    if (options->json) {
        session_print_json(inquiry->session, json_incref(result));
    } else if (options->csv) {
        struct text rows = {0};
        write_launches_csv(study->profile, &rows);
        inquiry_print_csv(inquiry, &rows);
    } else if (options->dot) {
        print_dot(inquiry->session);
    } else {
        print_launches(study->profile, options->brief);
        if (study->variants.count > 1) {
            putchar('\n');
            print_variants(study);
        }
        print_widened_layers(session_calibration(inquiry->session));
        print_findings(&findings);
    }
    findings_release(&findings);
    return result;
}

bool command_explain(struct session *session)
{
    const struct options *options = session->options;
    if (!inquiry_prepare(session) || !session_choose_target(session, false) ||
        !session_compile(session, options->eager))
        return false;
    if (options->kernel.given)
        return print_kernel(session, options->kernel.value);
    if (options->dot && !options->report && !options->trace && !options->save_json)
        return print_dot(session);
    struct inquiry inquiry = inquiry_open(session);
    bool done = measure_explained(&inquiry) && inquiry_write_files(&inquiry, print_explanation(&inquiry));
    inquiry_release(&inquiry);
    return done;
}
