#include "frontend/language/program.h"

#include "frontend/language/interpreter.h"
#include "frontend/source.h"
#include "ir/counts.h"

#include "activations.net.h"
#include "attention.net.h"
#include "core.net.h"
#include "experts.net.h"
#include "indexing.net.h"
#include "layers.net.h"
#include "losses.net.h"
#include "norms.net.h"
#include "optimizers.net.h"
#include "pooling.net.h"
#include "random.net.h"
#include "recurrent.net.h"
#include "resampling.net.h"
#include "sampling.net.h"
#include "scatter.net.h"
#include "selection.net.h"
#include "signals.net.h"
#include "state.net.h"
#include "tensors.net.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

static const struct source_file prelude[] = {
    {"prelude/core.net", core_net},           {"prelude/tensors.net", tensors_net},
    {"prelude/indexing.net", indexing_net},   {"prelude/activations.net", activations_net},
    {"prelude/layers.net", layers_net},       {"prelude/norms.net", norms_net},
    {"prelude/pooling.net", pooling_net},     {"prelude/resampling.net", resampling_net},
    {"prelude/scatter.net", scatter_net},     {"prelude/selection.net", selection_net},
    {"prelude/sampling.net", sampling_net},   {"prelude/signals.net", signals_net},
    {"prelude/experts.net", experts_net},     {"prelude/attention.net", attention_net},
    {"prelude/recurrent.net", recurrent_net}, {"prelude/state.net", state_net},
    {"prelude/losses.net", losses_net},       {"prelude/optimizers.net", optimizers_net},
    {"prelude/random.net", random_net},
};

/* Blocks come first, so that one may be used above its definition. */
bool run_file(struct interpreter *in, const struct source_file *file)
{
    const struct syntax *body = syntax_parse(file, &in->pool, in->diag);
    if (!body)
        return false;
    FOR_EACH (statement, body->items)
        if (statement->kind == SYNTAX_BLOCK && !define_block(in, statement))
            return false;
    return execute(in, body);
}

/* Whether this is the first time that the file is met, under any of its names. */
static bool is_new_file(struct interpreter *in, const struct stat *status)
{
    uint64_t identity[] = {status->st_dev, status->st_ino};
    void **slot = map_slot(&in->files, identity, sizeof identity);
    bool is_new = !*slot;
    *slot = in;
    return is_new;
}

bool run_path(struct interpreter *in, const char *path)
{
    const struct source_file *file = source_read(path, &in->graph->arena, &in->source_bytes, in->diag);
    return file && run_file(in, file);
}

bool include_file(struct interpreter *in, const struct syntax *statement)
{
    const char *from = statement->location.file->path, *slash = strrchr(from, '/');
    int folder_length = slash && statement->text[0] != '/' ? (int)(slash - from) + 1 : 0;
    const char *path = arena_format(&in->pool.arena, "%.*s%s", folder_length, from, statement->text);
    struct stat status;
    if (stat(path, &status))
        return reject(in, "cannot include %s: %s", path, strerror(errno));
    if (!S_ISREG(status.st_mode))
        return reject(in, "cannot include %s: it is not a regular file", path);
    return !is_new_file(in, &status) || run_path(in, path);
}

bool interpreter_start(struct interpreter *in, const struct model_options *options, struct graph *graph,
                       struct weights *weights, struct diag *diag)
{
    *in = (struct interpreter){
        .graph = graph, .diag = diag, .options = options, .weights = weights, .context = {.path = ""}};
    in->context.realm = REALM_PRELUDE;
    for (size_t i = 0; i < COUNT_OF(prelude); i++)
        if (!run_file(in, &prelude[i]))
            return false;
    in->context.realm = REALM_USER;
    for (size_t i = 0; i < in->options->n_frozen; i++)
        LIST_PUSH(in->training.freezings, (struct freezing){in->options->frozen[i], true});
    return true;
}

void interpreter_release(struct interpreter *in)
{
    free(in->bindings.items);
    training_release(&in->training);
    map_release(&in->files);
    syntax_pool_release(&in->pool);
}

static bool run_program(struct interpreter *in, const char *path)
{
    struct stat status;
    if (!stat(path, &status))
        is_new_file(in, &status);
    in->model_path = path;
    if (!run_path(in, path) || !check_settings(in) || !weights_check_ties(in->weights, in->diag))
        return false;
    note_read_settings(in);
    struct source_file file = {path, NULL};
    if (!in->graph->outputs.count && (in->options->train || !in->training.next_values.count))
        return diag_error_at(in->diag, (struct location){&file},
                             "the model has no output; declare one with 'output NAME = ...'");
    return in->options->train ? build_training_step(in, path) : count_runs(in);
}

static bool train_imported(struct interpreter *in, const char *path)
{
    in->location = in->graph->layer->location;
    if (!in->options->loss || !in->options->optimizer)
        return diag_error_at(in->diag, in->location, "an imported model has no train block; pass %s",
                             in->options->loss ? "--optimizer 'sgd(lr=0.1)'"
                                               : "--loss mse or --loss cross_entropy");
    adopt_next_values(in);
    return build_training_step(in, path);
}

static bool interpret(bool (*run)(struct interpreter *in, const char *path), const char *path,
                      const struct model_options *options, struct graph *graph, struct weights *weights,
                      struct diag *diag)
{
    struct interpreter in;
    const struct layer *outside = graph->layer;
    bool done = interpreter_start(&in, options, graph, weights, diag) && run(&in, path) &&
                graph_publish_counts(graph, diag);
    graph->layer = outside;
    interpreter_release(&in);
    return done;
}

bool program_build(const char *path, const struct model_options *options, struct graph *graph,
                   struct weights *weights, struct diag *diag)
{
    return interpret(run_program, path, options, graph, weights, diag);
}

bool program_add_training(const char *path, const struct model_options *options, struct graph *graph,
                          struct weights *weights, struct diag *diag)
{
    return interpret(train_imported, path, options, graph, weights, diag);
}
