/* mpc MODEL -o PLAN */
#include "base/mapping.h"
#include "base/parallel.h"
#include "base/timeline.h"
#include "compiler/analysis/report/print.h"
#include "compiler/cli/calibration.h"
#include "compiler/cli/commands.h"
#include "compiler/cli/depfile.h"
#include "compiler/cli/outputs.h"
#include "compiler/plan_writer.h"
#include "ir/text/dump.h"
#include "runtime/plan/query.h"

#include <unistd.h>

static void dump_source(const struct graph *graph)
{
    struct text text = {0};
    graph_print(graph, &text);
    fputs(text_string(&text), stdout);
    text_release(&text);
}

static void print_kernels(const struct session *session, FILE *stream)
{
    const struct plan *plan = &session->compilation->plan; /* one program, or a forward and a backward one */
    uint32_t all = 0, loops = 0, own = 0;
    for (const struct plan_program *program = plan->programs; program < plan->programs + plan->n_programs;
         program++)
        for (const struct plan_step *step = program->steps; step < program->steps + program->n_steps;
             step++) {
            all++;
            loops += step->kind == STEP_KERNEL;
            own += step->kind != STEP_KERNEL && step->choice.library == LIBRARY_GENERATED;
        }
    fprintf(stream, "  kernels    %u launch%s: %u library, %u tensor-core, %u loop (%u distinct)\n", all,
            all == 1 ? "" : "es", all - own - loops, own, loops, session->compilation->n_kernels);
}

static void print_precision(const struct compilation *compilation, FILE *stream)
{
    fprintf(stream, "  precision  %s", compilation->plan.precision);
    const char *separator = "; contractions: ";
    for (size_t precision = 0; precision < COUNT_OF(compilation->contraction_steps_in); precision++)
        if (compilation->contraction_steps_in[precision]) {
            fprintf(stream, "%s%u in %s", separator, compilation->contraction_steps_in[precision],
                    precision_name((enum precision)precision));
            separator = ", ";
        }
    fputc('\n', stream);
}

static void print_summary(const struct session *session, double seconds, FILE *stream)
{
    const struct plan *plan = session->plan;
    const struct plan_program *program = session_program(session);
    const struct compile_seconds *phases = &session->compilation->seconds;
    fprintf(stream, "%s: %s for %s\n", session->options->output, plan->model, plan_target_name(plan).text);
    print_kernels(session, stream);
    print_precision(session->compilation, stream);
    print_checked(session_calibration(session), plan->training, stream);
    print_quantized(&session->compilation->calibration->quantized, stream);
    fprintf(stream, "  memory     %s %s, arena %s, inputs and outputs %s\n",
            plan->training ? "weights and optimizer" : "weights",
            figure_bytes((double)(plan->constants.size + plan_state_bytes(plan))).text,
            figure_bytes((double)program->arena_bytes).text, figure_bytes((double)program->io_bytes).text);
    fprintf(stream, "  needs      %s\n", plan_needs(plan));
    fprintf(
        stream, "  seconds    %.2f (reading %.2f, passes %.2f, selection %.2f, kernels %.2f, weights %.2f)\n",
        seconds, session->open_seconds, phases->passes, phases->selection, phases->kernels, phases->weights);
}

/* Checks the outputs after the model is open, since only then are its includes, shards and side files known,
 * which an output must not replace. */
static bool open_sources(struct session *session)
{
    const struct options *options = session->options;
    session->diag->files = &session->shapes->files;
    bool opened = session_open(session);
    for (size_t i = 0; i < options->inputs.count; i++)
        diag_file_read(session->diag, options->inputs.items[i].value);
    for (size_t i = 0; i < options->calibration.count; i++)
        diag_file_read(session->diag, options->calibration.items[i].value);
    if (options->tuning && access(options->tuning, F_OK) == 0)
        diag_file_read(session->diag, options->tuning);
    session->diag->files = NULL;
    return opened && (!options->output || output_check(session, options->output, OUTPUT_PLAN)) &&
           (!options->depfile || output_check(session, options->depfile, OUTPUT_DEPFILE));
}

/* Writes the depfile first, so that a new plan never lies beside an old depfile. */
static bool write_plan(struct session *session, const struct plan *plan, const struct spool *spool)
{
    const struct options *options = session->options;
    return mappings_check_all(session->diag) &&
           (!options->depfile ||
            depfile_write(options->depfile, options->output, &session->shapes->files, session->diag)) &&
           plan_write(plan, spool, session->diag);
}

static void print_targets(const struct session *session, const struct plan *plan, FILE *stream)
{
    uint64_t bytes = plan->constants.size + plan->state.size;
    fprintf(stream, "%s: one plan for %s", session->options->output, plan_target_name(plan).text);
    for (uint32_t i = 0; i < plan->n_targets; i++) {
        const struct plan *target = plan->targets[i];
        fprintf(stream, ", %s", plan_target_name(target).text);
        bytes += target->state.data == plan->state.data ? 0 : target->state.size;
    }
    fprintf(stream, "; weights %s in all\n", figure_bytes((double)bytes).text);
}

/* The last target writes the plan for all. */
static bool add_target(struct session *session, const struct plan *plan, FILE *stream)
{
    if (!target_set_add(session->shapes->targets, plan, session->diag))
        return false;
    const struct plan *joined = target_set_join(session->shapes->targets);
    if (joined && !write_plan(session, joined, &session->shapes->targets->weights.constants))
        return false;
    if (joined)
        print_targets(session, joined, stream);
    return true;
}

/* With several shapes this runs for each, and the last writes the plan. */
bool command_compile(struct session *session)
{
    const struct options *options = session->options;
    struct shapes *shapes = session->shapes;
    if (!session_choose_target(session, false) || !open_sources(session))
        return false;
    if (options->dumped.source)
        dump_source(session->graph);
    if (!options->output)
        return !options->dumped.passes || session_compile(session, false);
    bool several = session_is_one_of_several(session);
    if (!session_compile(session, false))
        return false;
    if (several && !joint_compilation_is_complete(&shapes->joint))
        return true;
    struct plan *plan = several ? &shapes->joint.merger.plan : &session->compilation->plan;
    struct spool *spool = &shapes->joint.merger.constants;
    if (!plan_gather_constants(plan, spool, session->diag) ||
        (!shapes->targets && !write_plan(session, plan, spool)))
        return false;
    timeline_mark("written");
    bool dumping = options->dumped.source || options->dumped.passes; /* stdout then holds only the dump */
    FILE *stream = dumping ? stderr : stdout;
    if (several)
        compile_print_shapes(shapes, stream);
    else
        print_summary(session, seconds_now() - shapes->start, stream);
    return !shapes->targets || add_target(session, plan, stream);
}
