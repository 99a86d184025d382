#include "compiler/shapes/outline.h"

#include "compiler/lower/bucket.h"
#include "compiler/shapes/buckets.h"
#include "runtime/plan/sizes.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Whether the text is ranges, or a list of ranges and whole numbers. */
static bool mentions_range(const char *text)
{
    return !text[strspn(text, "0123456789, .:")] && strstr(text, "..") && strspn(text, "0123456789");
}

/* Only whole numbers and ranges make a list. Any other comma belongs to the value, as in `depths=[2,2]`. */
static size_t count_values(const char *text)
{
    size_t count = 1;
    for (const char *comma = text; (comma = strchr(comma, ',')); comma++)
        count++;
    return text[strspn(text, "0123456789, ")] && !mentions_range(text) ? 1 : count;
}

static const char *value_at(const char *text, size_t index, struct arena *arena)
{
    for (; index; index--)
        text = strchr(text, ',') + 1;
    text += strspn(text, " ");
    return arena_copy(arena, text, strcspn(text, ","));
}

/* A number among ranges is a range too, so that all of the programs have one. */
static const char *range_at(const char *text, size_t index, struct arena *arena)
{
    const char *value = value_at(text, index, arena);
    return mentions_range(text) && !strchr(value, '.') ? arena_format(arena, "%s..%s", value, value) : value;
}

static bool check_ranges(const struct setting *setting, struct arena *arena, struct diag *diag)
{
    struct size_range range = {.most = -1};
    for (size_t i = 0; mentions_range(setting->value) && i < count_values(setting->value); i++) {
        int64_t last = range.most;
        if (!setting_to_range(&(struct setting){setting->name, range_at(setting->value, i, arena)}, &range))
            return diag_error(diag, "--set %s=%s: a range is LEAST..MOST or LEAST..MOST:STEP, as in 1..512",
                              setting->name, setting->value);
        if (range.least <= last)
            return diag_error(diag, "--set %s=%s: each range must start after the one before it has ended",
                              setting->name, setting->value);
    }
    return true;
}

static const char *name_of(const struct model_options *lists, const struct setting *settings,
                           struct arena *arena)
{
    const char *name = "";
    for (size_t i = 0; i < lists->n_settings; i++)
        if (count_values(lists->settings[i].value) > 1 || mentions_range(lists->settings[i].value))
            name =
                arena_format(arena, "%s%s%s=%s", name, *name ? " " : "", settings[i].name, settings[i].value);
    return name;
}

/* The last list changes fastest. */
static bool expand(struct outliner *outliner, size_t index, struct shape *shape, struct diag *diag)
{
    const struct setting *lists = outliner->model->settings;
    size_t n_lists = outliner->model->n_settings;
    struct arena *arena = &outliner->outline->arena;
    *shape = (struct shape){arena_copy(arena, lists, n_lists * sizeof *lists), "",
                            .entry = outliner->model->entry, .evaluates = outliner->model->evaluate};
    for (size_t i = n_lists; i-- > 0;) {
        struct setting *setting = &shape->settings[i];
        size_t n_values = count_values(setting->value);
        if (n_values == 1)
            continue;
        setting->value = range_at(setting->value, index % n_values, arena);
        if (!*setting->value)
            return diag_error(diag, "--set %s=%s: the list has an empty entry", setting->name,
                              lists[i].value);

        index /= n_values;
    }
    return true;
}

static struct plan_tensor outline_tensor(const char *name, enum dtype dtype, const struct type *shape,
                                         struct arena *arena)
{
    struct plan_tensor tensor = {arena_format(arena, "%s", name), dtype, shape->rank};
    memcpy(tensor.dims, shape->dims, sizeof tensor.dims);
    return tensor;
}

/* The outputs follow the inputs in one array. */
static struct plan_program outline_program(const struct graph *graph, struct arena *arena)
{
    struct plan_program program = {.entry = graph->mode == GRAPH_EVALUATION ? "evaluate"
                                            : graph->entry ? arena_format(arena, "%s", graph->entry)
                                                           : NULL,
                                   .n_inputs = (uint32_t)graph->inputs.count,
                                   .n_outputs = (uint32_t)graph_count_results(graph)};
    program.inputs = arena_allocate(arena, program.n_inputs + program.n_outputs, sizeof *program.inputs);
    program.outputs = program.inputs + program.n_inputs;
    for (uint32_t i = 0; i < program.n_inputs; i++) {
        const struct node *input = graph->inputs.items[i];
        program.inputs[i] = outline_tensor(input->name, input->type.dtype, &input->type, arena);
    }
    for (uint32_t i = 0; i < program.n_outputs; i++) {
        const struct graph_output *output = &graph->outputs.items[i];
        program.outputs[i] = outline_tensor(output->name, output->dtype, &output->node->type, arena);
    }
    program_take_bucket(&program, graph, arena);
    return program;
}

static bool same_ports(const struct plan_program *a, const struct plan_program *b)
{
    bool same = a->n_inputs == b->n_inputs && a->n_outputs == b->n_outputs;
    for (uint32_t i = 0; same && i < a->n_inputs + a->n_outputs; i++)
        same = !strcmp(a->inputs[i].name, b->inputs[i].name) && a->inputs[i].dtype == b->inputs[i].dtype;
    return same;
}

static bool same_input_shapes(const struct plan_program *a, const struct plan_program *b)
{
    bool same = true;
    for (uint32_t i = 0; i < MIN(a->bucket.n_ranges, b->bucket.n_ranges); i++) /* which overlap, or not */
        same &= a->bucket.ranges[i].least <= b->bucket.ranges[i].most &&
                b->bucket.ranges[i].least <= a->bucket.ranges[i].most;
    for (uint32_t i = 0; same && i < plan_count_inputs(a); i++)
        same = a->inputs[i].rank == b->inputs[i].rank &&
               !memcmp(a->inputs[i].dims, b->inputs[i].dims, sizeof a->inputs[i].dims);
    return same;
}

static bool check_against_earlier(const struct outliner *outliner, uint32_t index, struct diag *diag)
{
    const struct plan_program *programs = outliner->entry.programs;
    const struct shape *items = outliner->shapes;
    if (!same_ports(programs, &programs[index]))
        return diag_error(diag, "--set: with %s the model has other inputs or outputs than with %s",
                          items[index].name, items->name);
    for (uint32_t i = 0; i < index; i++)
        if (same_input_shapes(&programs[i], &programs[index]))
            return diag_error(diag,
                              "--set: %s and %s give the inputs the same shapes, so a run could not choose",
                              items[i].name, items[index].name);
    return true;
}

static bool add_program(struct outliner *outliner, struct shape added, struct diag *diag)
{
    struct outline *outline = outliner->outline;
    if (outliner->entry.n_programs == MAX_SHAPES)
        return diag_error(diag, "--set: the ranges give more than %d shapes, which is the limit", MAX_SHAPES);
    uint32_t index = outliner->entry.n_programs++;
    struct shape *shape = &outliner->shapes[index];
    *shape = added;
    shape->name = name_of(outliner->model, shape->settings, &outline->arena);
    struct diag quiet = {0};
    struct graph *graph = outliner_load(outliner, shape->settings, &quiet);
    if (!graph) {
        if (shape->evaluates)
            diag_note(diag, "for --evaluate%s%s:", *shape->name ? ", with " : "", shape->name);
        else if (*shape->name)
            diag_note(diag, "with %s:", shape->name);
        return diag_take_error(diag, &quiet);
    }
    outliner->entry.programs[index] = outline_program(graph, &outline->arena);
    outliner_release_graph(outliner, graph);
    return check_against_earlier(outliner, index, diag);
}

/* The `count` combinations of the lists share the buckets. */
static bool outline_shape(struct outliner *outliner, size_t combination, size_t count, struct diag *diag)
{
    const struct model_options *model = outliner->model;
    struct shape shape;
    if (!expand(outliner, combination, &shape, diag))
        return false;
    if (!settings_have_ranges(shape.settings, model->n_settings))
        return add_program(outliner, shape, diag);
    bucket_list buckets = {0};
    choose_buckets(outliner, shape.settings, (model->buckets ? model->buckets : USUAL_BUCKETS) / count,
                   &buckets);
    bool added = true;
    for (size_t i = 0; added && i < buckets.count; i++) {
        shape.settings = buckets.items[i];
        added = add_program(outliner, shape, diag);
    }
    free((void *)buckets.items);
    return added;
}

static size_t count_combinations(const struct model_options *model)
{
    size_t count = 1;
    for (size_t i = 0; i < model->n_settings && count <= MAX_SHAPES; i++)
        count *= count_values(model->settings[i].value);
    return count;
}

/* A number as it is, and of a range its largest size. */
static const char *plain_value(const struct setting *setting, struct arena *arena)
{
    struct size_range range;
    return setting_to_range(setting, &range) ? arena_format(arena, "%" PRId64, range.most) : setting->value;
}

/* An entry gets no further programs from a list or a range whose param it does not use. Errors are left to
 * the loads that follow. */
static void drop_unused_lists(struct outliner *outliner, struct model_options *model)
{
    struct arena *arena = &outliner->outline->arena;
    struct diag quiet = {0};
    struct shape shape = {0};
    model->is_read = arena_allocate(arena, model->n_settings, sizeof(bool));
    for (size_t i = count_combinations(model); i-- > 0 && expand(outliner, i, &shape, &quiet);) {
        for (size_t k = 0; k < model->n_settings; k++)
            shape.settings[k].value = plain_value(&shape.settings[k], arena);
        graph_destroy(outliner_load(outliner, shape.settings, &quiet));
    }
    for (size_t i = 0; shape.settings && !diag_failed(&quiet) && i < model->n_settings; i++)
        if (model->is_read[i])
            shape.settings[i] = model->settings[i];
    model->settings = diag_failed(&quiet) ? model->settings : shape.settings;
    model->is_read = NULL;
    diag_clear(&quiet);
}

/* Padding would change a training step's loss and statistics, so a step takes only the shapes that are
 * listed. */
static bool outline_entry(const char *path, struct model_options model, struct outline *outline,
                          struct diag *diag)
{
    uint32_t first = outline->plan.n_programs;
    struct outliner outliner = {
        path, &model, outline, {.programs = outline->plan.programs + first}, outline->shapes + first};
    bool varies = count_combinations(&model) > 1 || settings_have_ranges(model.settings, model.n_settings);
    if (model.entry && varies && !model.kv_cache)
        drop_unused_lists(&outliner, &model);
    size_t count = count_combinations(&model);
    bool outlined = true;
    for (size_t i = 0; i < count && outlined; i++)
        outlined = outline_shape(&outliner, i, count, diag);
    outline->plan.n_programs += outliner.entry.n_programs;
    if (outlined && count > 1 && !outliner.entry.programs->bucket.n_ranges &&
        (!model.train || model.evaluate))
        find_smaller_batches(&outliner);
    graph_destroy(outliner.first);
    return outlined;
}

static bool choose_entries(const char *path, const char *wanted, bool every_entry, entry_list *entries,
                           struct diag *diag)
{
    struct text names = {0};
    size_t at = 0;
    for (; wanted && at < entries->count && strcmp(entries->items[at], wanted) != 0; at++)
        text_format(&names, "%s '%s'", at ? "," : "", entries->items[at]);
    bool found = !wanted || at < entries->count ||
                 diag_error(diag, "--entry: %s has no entry '%s'; it declares%s", path, wanted,
                            at ? text_string(&names) : " none");
    text_release(&names);
    if (found && entries->count && (wanted || !every_entry)) {
        entries->items[0] = entries->items[at];
        entries->count = 1;
    }
    return found;
}

static bool outline_entries(const char *path, const struct model_options *model, const entry_list *entries,
                            struct outline *outline, struct diag *diag)
{
    size_t count = count_combinations(model),
           n_entries = entries->count ? entries->count : 1 + (size_t)model->evaluate;
    if (count > MAX_SHAPES)
        return diag_error(diag, "--set: the lists give more than %d shapes, which is the limit", MAX_SHAPES);
    bool has_ranges = false;
    for (size_t i = 0; i < model->n_settings; i++) {
        has_ranges |= mentions_range(model->settings[i].value);
        if (!check_ranges(&model->settings[i], &outline->arena, diag))
            return false;
    }
    size_t n_programs = n_entries * (has_ranges ? MAX_SHAPES : count);
    if (n_programs == 1 && !entries->count)
        return true;
    outline->plan.programs = arena_allocate(&outline->arena, n_programs, sizeof *outline->plan.programs);
    outline->shapes = arena_allocate(&outline->arena, n_programs, sizeof *outline->shapes);
    bool outlined = true;
    for (size_t i = 0; outlined && i < n_entries; i++) {
        struct model_options each = *model;
        each.entry = entries->count ? entries->items[i] : NULL;
        each.evaluate = !entries->count && i;
        outlined = outline_entry(path, each, outline, diag);
    }
    return outlined;
}

bool outline_model(const char *path, const struct model_options *model, bool every_entry,
                   struct outline *outline, struct diag *diag)
{
    entry_list entries = {0};
    model_list_entries(path, model, &outline->arena, &entries);
    bool outlined = choose_entries(path, model->entry, every_entry, &entries, diag) &&
                    outline_entries(path, model, &entries, outline, diag);
    free((void *)entries.items);
    return outlined;
}

void outline_release(struct outline *outline)
{
    arena_release(&outline->arena);
}
