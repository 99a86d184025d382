#include "compiler/cli/shapes.h"

#include "base/file.h"
#include "base/mapping.h"
#include "base/parallel.h"
#include "compiler/analysis/report/print.h"
#include "compiler/cli/commands.h"
#include "compiler/cli/targets.h"
#include "compiler/plan_writer.h"
#include "frontend/files/npy.h"
#include "runtime/plan/entries.h"
#include "runtime/plan/query.h"
#include "runtime/plan/reader.h"
#include "runtime/plan/sizes.h"

#include <inttypes.h>
#include <string.h>

static void release_plan(void *plan)
{
    plan_free(plan);
}

static void warn_of_notes(const struct plan *plan, const char *path, struct diag *diag)
{
    for (const char *line = plan->notes, *end; (end = strchr(line, '\n')); line = end + 1)
        diag_warning(diag, "%s: %.*s", path, (int)(end - line), line);
}

/* The command sees the entry as if it were the whole plan. */
static bool choose_entry(struct shapes *shapes, const struct plan *plan)
{
    const struct options *options = shapes->options;
    struct plan entry = plan_entry_at(plan, 0);
    struct failure failure;
    if (options->entry && !plan_find_entry(plan, options->entry, &entry, &failure))
        return diag_error(shapes->diag, "%s: %s", options->path, failure.message);
    if (entry.programs->follows)
        return diag_error(shapes->diag, "%s: entry '%s' goes on from a run of '%s', so it cannot run alone",
                          options->path, options->entry,
                          plan_entry_name(plan, &plan->programs[entry.programs->follows - 1]));
    shapes->plan = arena_copy(&shapes->arena, &entry, sizeof entry);
    shapes->count = entry.n_programs;
    shapes->evaluates = plan->training && !entry.training;
    return true;
}

static bool read_plan(struct shapes *shapes)
{
    const char *path = shapes->options->path;
    struct bytes file;
    if (!file_read(path, &shapes->arena, &file, shapes->diag))
        return false;
    char message[PLAN_MESSAGE_BYTES];
    struct plan *plan = plan_read((struct plan_bytes){file.data, file.size}, message);
    if (!plan)
        return diag_error(shapes->diag, "%s: %s", path, message);
    arena_adopt(&shapes->arena, plan, release_plan);
    if (!shapes->options->training.resume) /* which replaces the weights */
        warn_of_notes(plan, path, shapes->diag);
    shapes->open_seconds = seconds_now() - shapes->start;
    return choose_entry(shapes, targets_choose(plan, shapes->options->target));
}

static bool read_outline(struct shapes *shapes)
{
    const struct options *options = shapes->options;
    struct model_options model = session_model_options(options);
    if (!outline_model(options->path, &model, options->command == COMMAND_COMPILE, &shapes->outline,
                       shapes->diag))
        return false;
    if (shapes->outline.plan.n_programs > 1 && options->gradients.count)
        return diag_error(shapes->diag, "--gradients takes one shape, or one bucket");
    shapes->plan = shapes->outline.shapes ? &shapes->outline.plan : NULL;
    shapes->count = shapes->plan ? shapes->plan->n_programs : 1;
    shapes->joint.outline = &shapes->outline;
    return true;
}

static bool read_inputs(struct shapes *shapes)
{
    const setting_list *files = &shapes->options->inputs;
    shapes->inputs = arena_allocate(&shapes->arena, files->count, sizeof *shapes->inputs);
    for (size_t i = 0; i < files->count; i++)
        if (!(shapes->options->command == COMMAND_TRAIN ? npy_read_rows : npy_read)(
                files->items[i].value, &shapes->arena, &shapes->inputs[i], shapes->diag))
            return false;
    return true;
}

/* The inputs' shapes, which choose the programs. Names that the model does not have are left for the session
 * to report. */
static struct plan_shape *given_shapes(struct shapes *shapes)
{
    const struct options *options = shapes->options;
    const struct plan_program *program = shapes->plan->programs;
    struct plan_shape *given = arena_allocate(&shapes->arena, program->n_inputs, sizeof *given);
    for (size_t i = 0; i < options->inputs.count; i++)
        for (uint32_t k = 0; k < plan_count_inputs(program); k++)
            if (!strcmp(program->inputs[k].name, options->inputs.items[i].name)) {
                given[k] = (struct plan_shape){true, shapes->inputs[i].type.rank};
                memcpy(given[k].dims, shapes->inputs[i].type.dims, sizeof given[k].dims);
            }
    return given;
}

static void print_heading(const struct shapes *shapes, const struct plan_fit *fit, bool is_first)
{
    const struct plan_program *program = &shapes->plan->programs[fit->program];
    int32_t words[MOST_FORMULAS];
    bucket_evaluate(&program->bucket, fit->sizes, program->bucket.n_formulas, words);
    printf("%sshape %u of %u:", is_first ? "" : "\n", fit->program + 1, shapes->count);
    for (uint32_t i = 0; i < plan_count_inputs(program); i++) {
        struct plan_tensor live = plan_live_tensor(&program->inputs[i], words);
        struct type type = plan_tensor_type(&live);
        printf("%s %s %s", i ? "," : "", live.name, type_name(&type).text);
    }
    for (uint32_t i = 0; i < program->bucket.n_ranges; i++)
        printf("%s %s=%" PRId64 "..%" PRId64, i ? "" : ", in the bucket", program->bucket.ranges[i].name,
               program->bucket.ranges[i].least, program->bucket.ranges[i].most);
    putchar('\n');
}

static bool run_session(struct shapes *shapes, struct plan_fit fit)
{
    struct options options = *shapes->options;
    if (shapes->outline.shapes) {
        options.settings.items = shapes->outline.shapes[fit.program].settings;
        options.entry = shapes->outline.shapes[fit.program].entry;
        options.evaluate = shapes->outline.shapes[fit.program].evaluates;
    }
    struct session session = {.options = &options,
                              .diag = shapes->diag,
                              .shapes = shapes,
                              .fit = fit,
                              .plan = options.is_model ? NULL : shapes->plan,
                              .open_seconds = shapes->open_seconds};
    if (fit.rows)
        diag_note(shapes->diag, "the batch of %" PRId64 " is padded to %" PRId64, fit.rows,
                  shapes->plan->programs[fit.program].rows);
    bool done = command_table[options.command].run(&session);
    if (done && options.command != COMMAND_TRAIN) /* training no longer needs the weights' file */
        done = mappings_check_all(shapes->diag);
    session_release(&session);
    return done;
}

/* The first shape's object, which is all that a reader of one shape needs, with every shape's in "shapes". */
static void print_results(json_t *results)
{
    json_t *first = json_copy(json_array_get(results, 0));
    json_object_set(first, "shapes", results);
    print_json(first);
}

/* A bucket's largest sizes have no padding, so a check of those would not test its masks. */
static void move_inside(const struct bucket *bucket, int64_t *sizes)
{
    for (uint32_t i = 0; i < bucket->n_ranges; i++) {
        const struct size_range *range = &bucket->ranges[i];
        sizes[i] = range->least + (range->most - range->least) / range->step * 2 / 3 * range->step;
    }
}

static bool run_fitting(struct shapes *shapes)
{
    const struct options *options = shapes->options;
    struct plan_fit *fits = arena_allocate(&shapes->arena, shapes->count, sizeof *fits);
    const struct plan_shape *given = given_shapes(shapes);
    uint32_t n_fits = plan_find_fits(shapes->plan, given, fits, shapes->count);
    if (!n_fits) {
        struct failure failure;
        plan_refuse_shapes(shapes->plan, given, 0, &failure);
        return diag_error(shapes->diag, "%s: %s", options->path, failure.message);
    }
    bool headed = !options->json && !options->csv && !options->dot && options->command != COMMAND_RUN;
    shapes->results = json_array();
    bool done = true;
    for (uint32_t i = 0; done && i < n_fits; i++) {
        if (options->command == COMMAND_CHECK && !options->inputs.count)
            move_inside(&shapes->plan->programs[fits[i].program].bucket, fits[i].sizes);
        if (headed)
            print_heading(shapes, &fits[i], i == 0);
        done = run_session(shapes, fits[i]);
    }
    if (done && json_array_size(shapes->results))
        print_results(shapes->results);
    json_decref(shapes->results);
    return done;
}

/* The inputs are only samples here, and choose nothing. */
static bool compile_each(struct shapes *shapes)
{
    bool done = true;
    for (uint32_t i = 0; done && i < shapes->count; i++)
        done = run_session(shapes, plan_whole_fit(shapes->plan, driver_shape_order(&shapes->outline, i)));
    return done;
}

static bool takes_rows(const struct plan_program *program, const struct plan_shape *given)
{
    for (uint32_t i = 0; i < program->n_inputs; i++) {
        const struct plan_tensor *input = &program->inputs[i];
        for (int axis = 1; given[i].given && axis < input->rank; axis++)
            if (given[i].dims[axis] != input->dims[axis])
                return false;
    }
    return true;
}

/* The batches run on across the end of an epoch, so all have one shape: the largest that takes the files'
 * rows. Where none does, the first says what is wrong with them. */
static bool train_largest(struct shapes *shapes)
{
    const struct plan_shape *given = given_shapes(shapes);
    const struct plan_program *programs = shapes->plan->programs, *best = NULL;
    for (const struct plan_program *program = programs; program < programs + shapes->count; program++)
        if (takes_rows(program, given) && (!best || plan_input_bytes(program) > plan_input_bytes(best)))
            best = program;
    return run_session(shapes, (struct plan_fit){best ? (uint32_t)(best - programs) : 0});
}

/* A MODEL is trained at one shape, so it is compiled for just that. */
static void fix_sizes(struct shapes *shapes, const struct plan_fit *fit)
{
    const struct bucket *bucket = &shapes->plan->programs[fit->program].bucket;
    struct setting *settings = shapes->outline.shapes[fit->program].settings;
    struct size_range range;
    for (size_t i = 0; i < shapes->options->settings.count; i++)
        for (uint32_t k = 0; k < bucket->n_ranges; k++)
            if (setting_to_range(&settings[i], &range) && !strcmp(range.name, bucket->ranges[k].name))
                settings[i].value = arena_format(&shapes->arena, "%" PRId64, fit->sizes[k]);
    shapes->outline.plan.programs[fit->program].bucket = (struct bucket){0};
}

/* With ranges, the files show all of the sizes but the batch, which is the largest. */
static bool train_within_ranges(struct shapes *shapes)
{
    struct plan_shape *given = given_shapes(shapes);
    const struct plan_program *programs = shapes->plan->programs, *best = NULL;
    struct plan_fit fit = {0}, chosen = {0};
    for (; fit.program < shapes->count; fit.program++) {
        const struct plan_program *program = &programs[fit.program];
        for (uint32_t i = 0; i < program->n_inputs; i++)
            given[i].dims[0] = program->inputs[i].dims[0];
        if (plan_find_sizes(program, given, fit.sizes) &&
            (!best || plan_input_bytes(program) > plan_input_bytes(best))) {
            best = program;
            chosen = fit;
        }
    }
    struct failure failure;
    if (!best && !plan_refuse_shapes(shapes->plan, given_shapes(shapes), 0, &failure))
        return diag_error(shapes->diag, "%s: %s", shapes->options->path, failure.message);
    if (shapes->outline.shapes)
        fix_sizes(shapes, &chosen);
    return run_session(shapes, chosen);
}

static bool has_ranges(const struct shapes *shapes)
{
    return shapes->plan && shapes->plan->programs->bucket.n_ranges;
}

static bool run_several(struct shapes *shapes)
{
    enum command_id command = shapes->options->command;
    return read_inputs(shapes) &&
           (command == COMMAND_COMPILE ? compile_each(shapes)
            : command == COMMAND_TRAIN ? (has_ranges(shapes) ? train_within_ranges : train_largest)(shapes)
                                       : run_fitting(shapes));
}

bool shapes_run_command(const struct options *options, struct target_set *targets, struct diag *diag)
{
    struct shapes shapes = {.options = options,
                            .diag = diag,
                            .start = seconds_now(),
                            .joint.merger.constants =
                                plan_spool(options->command == COMMAND_COMPILE ? options->output : NULL),
                            .targets = targets,
                            .n_opened = targets && targets->plans.count};
    bool done = (options->is_model ? read_outline(&shapes) : read_plan(&shapes)) &&
                (shapes.count == 1 && !has_ranges(&shapes) ? run_session(&shapes, (struct plan_fit){0})
                                                           : run_several(&shapes));
    joint_compilation_release(&shapes.joint);
    outline_release(&shapes.outline);
    text_release(&shapes.files);
    arena_release(&shapes.arena);
    return done;
}
