#include "frontend/model.h"

#include "frontend/gradients.h"
#include "frontend/language/program.h"
#include "frontend/onnx/onnx.h"
#include "frontend/source.h"
#include "ir/counts.h"
#include "ir/extents/finish.h"
#include "ir/recipe.h"
#include "ir/text/dump.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

bool setting_to_element(const struct setting *setting, const struct tensor *element)
{
    const char *text = !strcasecmp(setting->value, "true")    ? "1"
                       : !strcasecmp(setting->value, "false") ? "0"
                                                              : setting->value;
    char *end;
    long double exact = strtold(text, &end);
    if (end == text || *end)
        return false;
    if (dtype_is_float(element->type.dtype)) {
        tensor_fill(element, (double)exact);
        return !isfinite(exact) || isfinite(tensor_float_at(element, 0));
    }
    int64_t integer = exact >= INT64_MIN && exact <= INT64_MAX ? (int64_t)exact : 0;
    struct tensor wide = *element;
    wide.type.dtype = DTYPE_I64;
    wide.data = &integer;
    tensor_copy(element, &wide);
    return (long double)tensor_integer_at(element, 0) == exact;
}

static bool read_size(const char **text, const char *prefix, int64_t *size)
{
    const char *digits = *text + strlen(prefix);
    if (strncmp(*text, prefix, strlen(prefix)) != 0 || *digits < '0' || *digits > '9')
        return false;
    char *end;
    *size = strtoll(digits, &end, 10);
    *text = end;
    return *size <= MAX_ELEMENTS;
}

bool setting_to_range(const struct setting *setting, struct size_range *range)
{
    const char *text = setting->value;
    struct size_range read = {.step = 1};
    if (!read_size(&text, "", &read.least) || !read_size(&text, "..", &read.most) ||
        (*text && !read_size(&text, ":", &read.step)) || *text || read.most < read.least || !read.step)
        return false;
    read.most -= (read.most - read.least) % read.step;
    snprintf(read.name, sizeof read.name, "%s", setting->name);
    *range = read;
    return true;
}

static bool has_extension(const char *path, const char *extension)
{
    const char *dot = strrchr(path, '.');
    return dot && !strcmp(dot, extension);
}

static struct graph *read_program(const char *path, const struct model_options *options,
                                  struct weights *weights, struct diag *diag)
{
    struct graph *graph = graph_create();
    if (program_build(path, options, graph, weights, diag) &&
        (!options->n_gradients || add_gradients(graph, options, diag)))
        return graph;
    graph_destroy(graph);
    return NULL;
}

/* A dump brings its own values, which a checkpoint replaces. */
static void declare_named_constants(struct graph *graph, struct weights *weights)
{
    FOR_NODES (node, graph) {
        if (!node_needs_name(node) || node->op == OP_INPUT || node->attributes.constant.role == ROLE_INTERNAL)
            continue;
        struct weight *weight = weights_entry(weights, node->name);
        if (weight->node)
            continue;
        weight->node = node;
        weight->optional = !dtype_is_float(node->type.dtype);
        if (!weight->optional)
            node->attributes.constant.value.data = NULL;
    }
}

static struct graph *read_dump(const char *path, const struct model_options *options, struct weights *weights,
                               struct diag *diag)
{
    if (options->n_settings) {
        diag_error(diag, "--set: %s is an IR dump, which has no param '%s'", path, options->settings[0].name);
        return NULL;
    }
    if (options->loss || options->optimizer || options->n_frozen) {
        diag_error(diag, "%s is an IR dump, so its loss, optimizer and frozen layers cannot be chosen", path);
        return NULL;
    }
    if (options->evaluate || options->n_outputs) {
        diag_error(diag, "%s is an IR dump, so --evaluate and --outputs have no model to take from", path);
        return NULL;
    }
    struct arena arena = {0};
    size_t bytes = 0;
    const struct source_file *file = source_read(path, &arena, &bytes, diag);
    struct graph *graph = file ? graph_parse(path, file->text, diag) : NULL;
    arena_release(&arena);
    if (graph && options->train && graph->mode != GRAPH_TRAINING) {
        diag_error(diag, "%s is the dump of a graph for inference, which cannot be trained", path);
        graph_destroy(graph);
        return NULL;
    }
    if (graph && options->weights_path)
        declare_named_constants(graph, weights);
    return graph;
}

static bool mark_fresh(const struct weights *weights, const struct model_options *options, struct diag *diag)
{
    for (size_t i = 0; i < options->n_fresh; i++) {
        if (!options->evaluate && /* which may lack layers that only training has */
            !weights_check_pattern(weights, options->fresh[i], "--fresh", (struct location){0}, diag))
            return false;
        for (size_t j = 0; j < weights->all.count; j++)
            weights->all.items[j]->owner->fresh |=
                weight_name_matches(weights->all.items[j]->name, options->fresh[i]);
    }
    return true;
}

static bool fill_weights(struct graph *graph, const struct weights *weights,
                         const struct model_options *options, struct diag *diag)
{
    if (!mark_fresh(weights, options, diag))
        return false;
    bool keeps_fp8 = graph->mode == GRAPH_INFERENCE && !options->replaceable;
    if (options->weights_path && !weights_load(weights, options->weights_path, keeps_fp8, graph, diag))
        return false;
    graph->has_random_weights = !options->weights_path && weights->all.count;
    if (graph->has_random_weights)
        diag_warning(diag, "no --weights given; the weights are random, from seed %" PRIu64, options->seed);
    return weights_initialise(weights, options->seed, graph, diag);
}

static bool is_fixed(const struct weights *weights, const struct weight *owner,
                     const struct model_options *options)
{
    for (size_t i = 0; i < options->n_fixed; i++)
        for (size_t j = 0; j < weights->all.count; j++)
            if (weights->all.items[j]->owner == owner &&
                weight_name_matches(weights->all.items[j]->name, options->fixed[i]))
                return true;
    return false;
}

static bool make_replaceable(struct graph *graph, const struct weights *weights,
                             const struct model_options *options, struct diag *diag)
{
    for (size_t i = 0; i < options->n_fixed; i++)
        if (!weights_check_pattern(weights, options->fixed[i], "--fixed", (struct location){0}, diag))
            return false;
    for (size_t i = 0; options->replaceable && i < weights->all.count; i++) {
        const struct weight *weight = weights->all.items[i];
        if (weight->owner->node->op == OP_CONSTANT && !is_fixed(weights, weight->owner, options))
            recipe_add_weight(graph, weight->name, weight->owner->node);
    }
    return true;
}

/* A merged decoder lists the inputs of both of its branches. */
static void drop_unused_inputs(struct graph *graph)
{
    size_t n_kept = 0;
    for (size_t i = 0; i < graph->inputs.count; i++) {
        struct node *input = graph->inputs.items[i];
        if (input->n_users)
            graph->inputs.items[n_kept++] = input;
        else
            input->op = OP_CONSTANT; /* which may be dead */
    }
    graph->inputs.count = n_kept;
    graph_remove_dead(graph);
}

static struct graph *read_onnx(const char *path, const struct model_options *options, struct diag *diag)
{
    struct weights states = {0};
    struct graph *graph = onnx_import(path, options, &states, diag);
    if (graph && !(options->train ? program_add_training(path, options, graph, &states, diag)
                                  : graph_publish_counts(graph, diag))) {
        graph_destroy(graph);
        graph = NULL;
    }
    if (graph && !options->train)
        graph_remove_dead(graph);
    if (graph && graph->entry)
        drop_unused_inputs(graph);
    weights_release(&states);
    return graph;
}

static struct graph *read_text(const char *path, const struct model_options *options, struct diag *diag)
{
    struct weights weights = {0};
    struct graph *graph = has_extension(path, ".ir") ? read_dump(path, options, &weights, diag)
                                                     : read_program(path, options, &weights, diag);
    if (graph && !options->outline &&
        !(fill_weights(graph, &weights, options, diag) && make_replaceable(graph, &weights, options, diag))) {
        graph_destroy(graph);
        graph = NULL;
    }
    weights_release(&weights);
    return graph;
}

void model_list_entries(const char *path, const struct model_options *options, struct arena *arena,
                        entry_list *entries)
{
    if (has_extension(path, ".onnx"))
        onnx_list_entries(path, options, entries);
    else if (!has_extension(path, ".ir"))
        program_list_entries(path, arena, entries);
}

struct graph *model_load(const char *path, const struct model_options *options, struct diag *diag)
{
    bool is_onnx = has_extension(path, ".onnx");
    if (options->n_trainable && !is_onnx) {
        diag_error(diag, "--trainable is for ONNX files; %s says itself which weights are parameters", path);
        return NULL;
    }
    if (options->kv_cache && !is_onnx) {
        diag_error(diag, "--kv-cache is for ONNX files; %s declares its state itself", path);
        return NULL;
    }
    if (options->operators_path && !is_onnx) {
        diag_error(diag, "--operators is for ONNX files; a .net model takes blocks with 'include'");
        return NULL;
    }
    if (options->n_gradients && !has_extension(path, ".net")) {
        diag_error(diag, "--gradients is for .net files, and %s is none", path);
        return NULL;
    }
    if (options->replaceable && !has_extension(path, ".net")) { /* an import reads values, such as shapes */
        diag_error(diag, "%s: only the weights of a .net file or a PyTorch module can be replaced", path);
        return NULL;
    }
    struct model_options own = *options;
    if (options->outline && !has_extension(path, ".net")) /* only `config` needs the checkpoint then */
        own.weights_path = NULL;
    struct graph *graph = (is_onnx ? read_onnx : read_text)(path, &own, diag);
    if (graph && !graph_mask_padding(graph, diag)) {
        graph_destroy(graph);
        return NULL;
    }
    if (graph && diag->stream && !options->outline && !graph->has_random_weights)
        weights_warn_of_non_finite(graph, diag);
    return graph;
}
