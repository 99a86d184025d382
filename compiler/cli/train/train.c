/* mpc train PLAN|MODEL */
#include "base/mapping.h"
#include "base/parallel.h"
#include "compiler/cli/commands.h"
#include "compiler/cli/outputs.h"
#include "compiler/cli/train/checkpoint.h"
#include "compiler/cli/train/log.h"
#include "frontend/onnx/onnx.h"

#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

struct training {
    struct session *session;
    const struct training_options *options;
    const char *save; /* NULL if the user wants no checkpoint */
    struct batches batches;
    struct trainer trainer;
    struct training_schedule schedule; /* as of the steps that were collected */
    struct training_log log;
    struct diag changed_data; /* reported once the steps so far are saved */
    int64_t n_queued;
    bool step_failed;
    int64_t saved_steps; /* in the checkpoint that this run wrote last, or -1 */
    double loss;         /* of the latest step; NaN before this run's first */
};

static volatile sig_atomic_t stop_signal;

/* A second SIGINT or SIGTERM ends the process at once, which cannot damage a checkpoint. Within a second it
 * is the same request: `timeout` signals its child and then its whole group. The others come twice unasked,
 * as when `mpc train | tee` loses its reader to a Ctrl-C. */
static void ask_to_stop(int number)
{
    static _Atomic double asked_seconds;
    if (!stop_signal) {
        asked_seconds = seconds_now();
        stop_signal = number;
    } else if ((number == SIGINT || number == SIGTERM) && seconds_now() - asked_seconds > 1) {
        signal(number, SIG_DFL);
        raise(number);
    }
}

/* A closed terminal sends SIGHUP, and batch schedulers warn of the end with the last three. One of these that
 * is ignored, as under nohup, stays so. */
static void catch_signals(void)
{
    static const int numbers[] = {SIGINT, SIGTERM, SIGPIPE, SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU};
    struct sigaction action = {.sa_handler = ask_to_stop, .sa_flags = SA_RESTART}, before;
    sigfillset(&action.sa_mask);
    for (const int *number = numbers; number < numbers + COUNT_OF(numbers); number++) {
        bool always = *number == SIGINT || *number == SIGTERM || *number == SIGPIPE;
        if (always || (sigaction(*number, NULL, &before) == 0 && before.sa_handler != SIG_IGN))
            sigaction(*number, &action, NULL);
    }
}

/* Puts the step's number before the error that was just reported. */
static bool fail_in_step(struct training *training, int64_t step)
{
    static const char label[] = "error: ";
    struct diag *diag = training->session->diag;
    struct text cause = diag->error;
    diag->error = (struct text){0};
    const char *text = text_string(&cause), *after = strstr(text, label);
    diag_error(diag, "step %" PRId64 ": %s", step, after ? after + strlen(label) : text);
    text_release(&cause);
    return false;
}

/* Adds to the error where in the files the batch's suspicious values are. */
static void describe_batch(struct training *training)
{
    struct text *error = &training->session->diag->error, blame = {0};
    if (batches_blame(&training->batches, training->schedule.position, &blame))
        text_format(error, "\n  %s", text_string(&blame));
    batches_describe_integers(&training->batches, training->schedule.position, error);
    text_release(&blame);
}

static bool refuse_loss(struct training *training, double loss)
{
    const struct plan *plan = training->session->plan;
    struct text cause = {0};
    if (!batches_blame(&training->batches, training->schedule.position, &cause)) {
        if (isnan(training->loss))
            text_format(&cause, "the batch is finite, so the weights that this run starts from give it");
        else
            text_format(&cause,
                        "the batch is finite and the loss before it was %g, so training has diverged; a "
                        "lower learning rate, --warmup or clipping the gradients may help",
                        training->loss);
        if (plan && !strcmp(plan->precision, "fp16"))
            text_format(&cause, ". If activations passed FP16's range, use --precision bf16");
    }
    diag_error(training->session->diag, "step %" PRId64 ": the loss is %s: %s", training->schedule.steps + 1,
               isnan(loss) ? "NaN" : "infinite", text_string(&cause));
    text_release(&cause);
    return false;
}

/* A batch from a file that has changed is not queued, and the run ends as after a signal. */
static bool queue_step(struct training *training, int64_t step)
{
    const struct training_schedule *schedule = &training->schedule;
    int64_t position = schedule->position + (step - 1 - schedule->steps) * training->batches.size;
    struct diag *diag = training->session->diag;
    bool filled = batches_fill(&training->batches, position, trainer_inputs(&training->trainer), diag);
    if (!batches_check_files(&training->batches, &training->changed_data)) {
        diag_clear(diag);
        return true;
    }
    training->n_queued++;
    return (filled && trainer_queue(&training->trainer, schedule_rate(schedule, step))) ||
           fail_in_step(training, step);
}

static bool collect_step(struct training *training)
{
    struct training_schedule *schedule = &training->schedule;
    double loss;
    if (!trainer_collect(&training->trainer, &loss)) {
        fail_in_step(training, schedule->steps + 1);
        describe_batch(training);
        return false;
    }
    if (!isfinite(loss))
        return refuse_loss(training, loss);
    schedule->steps++;
    schedule->position += training->batches.size;
    training->loss = loss;
    log_add(&training->log, schedule, loss);
    return true;
}

static bool must_stop(const struct training *training)
{
    return stop_signal || diag_failed(&training->changed_data);
}

/* Keeps the device busy up to step `last`, or until a signal, and leaves nothing queued. */
static bool run_until(struct training *training, int64_t last)
{
    for (training->n_queued = training->schedule.steps;;) {
        int64_t queued = training->n_queued, waiting = queued - training->schedule.steps;
        bool wants_more = queued < last && !must_stop(training);
        if (!wants_more && !waiting)
            return true;
        if (!(wants_more && waiting < training->trainer.depth ? queue_step(training, queued + 1)
                                                              : collect_step(training)))
            return false;
    }
}

/* The checkpoint comes first, so that a full disk under the CSV file does not cost it. */
static bool save(struct training *training)
{
    struct diag later = {0};
    log_flush(&training->log, &later);
    const char *path = training->save;
    if (path && checkpoint_save(path, &training->trainer, &training->schedule))
        training->saved_steps = training->schedule.steps;
    return diag_take_error(training->session->diag, &later) && !diag_failed(training->session->diag);
}

static bool run_schedule(struct training *training)
{
    const struct training_schedule *schedule = &training->schedule;
    uint64_t every = training->options->save_every.value;
    do {
        uint64_t stretch = (uint64_t)(schedule->last_step - schedule->steps);
        if (every)
            stretch = MIN(stretch, every - (uint64_t)schedule->steps % every);
        training->step_failed = !run_until(training, schedule->steps + (int64_t)stretch);
        if (training->step_failed || !save(training))
            return false;
    } while (schedule->steps < schedule->last_step && !must_stop(training));
    if (!diag_take_error(training->session->diag, &training->changed_data))
        return false;
    return schedule->steps == schedule->last_step ||
           diag_error(training->session->diag, "stopped by SIG%s after step %" PRId64 " of %" PRId64,
                      sigabbrev_np(stop_signal), schedule->steps, schedule->last_step);
}

/* A failed step has changed nothing, so the steps before it are worth keeping. They get a file of their own,
 * since after divergence the last checkpoint is the better one. The step's error stays the only one. */
static void rescue(struct training *training)
{
    struct session *session = training->session;
    struct text cause = session->diag->error;
    session->diag->error = (struct text){0};
    const char *path = arena_format(&session->arena, "%s.rescued", training->save);
    struct kept_file files[CHECKPOINT_FILES];
    checkpoint_list_files(path, files);
    trainer_drain(&training->trainer);
    if (outputs_keep(session, files, CHECKPOINT_FILES) &&
        checkpoint_save(path, &training->trainer, &training->schedule))
        text_format(&cause, "\n  %s keeps what was learnt up to step %" PRId64 "; --resume takes it", path,
                    training->schedule.steps);
    diag_clear(session->diag);
    session->diag->error = cause;
}

/* Without --save, what is learnt is still kept. The process's id keeps runs in one folder apart. */
static const char *choose_checkpoint(struct session *session)
{
    const char *asked = session->options->training.save;
    if (asked)
        return strcmp(asked, "/dev/null") ? asked : NULL;
    const char *path = arena_format(&session->arena, "trained-%d.safetensors", (int)getpid());
    diag_note(session->diag, "this run saves to %s; --save FILE chooses the file, and --save /dev/null none",
              path);
    return path;
}

static bool check_paths(struct training *training)
{
    struct session *session = training->session;
    const struct training_options *options = training->options;
    training->save = choose_checkpoint(session);
    return (!training->save || checkpoint_check_path(session, training->save)) &&
           (!options->loss_csv || output_check(session, options->loss_csv, OUTPUT_LOG));
}

/* Only a run that resumes from the file that it saves to is the same run as the one before. */
static bool keep_earlier_run(const struct training *training)
{
    const struct training_options *options = training->options;
    if (paths_name_one_file(options->resume, training->save))
        return true;
    struct kept_file files[CHECKPOINT_FILES + 1];
    size_t count = training->save ? CHECKPOINT_FILES : 0;
    if (training->save)
        checkpoint_list_files(training->save, files);
    if (options->loss_csv && loss_csv_goes_past(options->loss_csv, training->schedule.steps))
        files[count++] = (struct kept_file){options->loss_csv, ""};
    return outputs_keep(training->session, files, count);
}

/* A run that 0.1.0 began goes on with the tensors that its checkpoint has values and moments for. */
static void keep_trained_tensors(struct session *session)
{
    static const char *all = ONNX_ALL_INITIALISERS;
    session->trains_all_initialisers = true;
    if (!path_ends_with(session->options->path, ".onnx"))
        return;
    struct options *options = arena_copy(&session->arena, session->options, sizeof *options);
    options->trainable = (name_list){&all, 1};
    session->options = options;
}

/* A MODEL is compiled with the files' first rows as its sample, resumed or not, so it always gives the same
 * plan. */
static bool prepare(struct training *training)
{
    struct session *session = training->session;
    const struct options *options = session->options;
    const char *resume = training->options->resume;
    if (resume && checkpoint_trains_all_initialisers(resume))
        keep_trained_tensors(session);
    if (!session_open_noting_files(session) || !check_paths(training) ||
        !batches_open(&training->batches, session) ||
        !ports_allocate(&session->inputs, &session->arena, session->diag) ||
        !batches_fill(&training->batches, 0, session->inputs.values, session->diag))
        return false;
    if (!options->reference && !(session_choose_target(session, true) &&
                                 session_compile(session, options->eager) && session_start(session)))
        return false;
    if (!trainer_open(&training->trainer, session) ||
        (resume && !checkpoint_load(resume, &training->trainer, &training->schedule)))
        return false;
    if (resume)
        diag_note(session->diag, "resuming from %s, after step %" PRId64, resume, training->schedule.steps);
    if (session->trains_all_initialisers && path_ends_with(options->path, ".onnx"))
        diag_warning(session->diag,
                     "mpc 0.1.0 began this run, so it goes on training every float initialiser, buffers too; "
                     "to train only the parameters, start a new run with --weights %s",
                     resume);
    return schedule_plan(&training->schedule, resume != NULL, training->trainer.compiled_rate,
                         &training->batches, options, session->diag) &&
           mappings_check_all(session->diag) && keep_earlier_run(training) &&
           log_open(&training->log, &training->schedule, training->options, session->diag);
}

bool command_train(struct session *session)
{
    struct training training = {
        .session = session, .options = &session->options->training, .saved_steps = -1, .loss = NAN};
    bool done = prepare(&training);
    int64_t first_step = training.schedule.steps;
    if (done) {
        catch_signals();
        done = run_schedule(&training);
    }
    if (training.step_failed && training.save &&
        training.schedule.steps > MAX(training.saved_steps, first_step))
        rescue(&training);
    done = log_close(&training.log, session->diag) && done;
    trainer_release(&training.trainer);
    diag_clear(&training.changed_data);
    if (!done && training.saved_steps >= 0)
        text_format(&session->diag->error, "\n  %s holds step %" PRId64 "; --resume continues from it",
                    training.save, training.saved_steps);
    return done;
}
