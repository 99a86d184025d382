#include "frontend/onnx/onnx.h"

#include "frontend/onnx/cache.h"
#include "frontend/onnx/exporter.h"
#include "frontend/onnx/training.h"
#include "frontend/weights/weights.h"

#include <stdlib.h>
#include <string.h>

static const Onnx__Model *open_model(struct importer *importer, struct decoded_file *decoded)
{
    if (decoded && decoded->model) {
        importer->reader.allowance = decoded->allowance;
        return decoded->model;
    }
    struct arena mapping = {0};
    struct bytes file;
    const Onnx__Model *model = NULL;
    if (file_map(importer->file->path, &mapping, &file, importer->diag) &&
        !(model = read_model(&importer->reader, file)))
        diag_error_at(importer->diag, (struct location){importer->file}, "%s", importer->graph->error);
    arena_release(&mapping);
    if (model)
        rewrite_idioms(model->graph);
    if (decoded)
        *decoded = (struct decoded_file){model, importer->reader.allowance};
    return model;
}

/* The graph holds nothing but the model's initialisers so far. */
static void name_initialisers(struct graph *graph, const Onnx__Graph *source)
{
    FOR_NODES (node, graph) {
        node->name = source->initialisers[node->id]->name;
        node->attributes.constant.role = dtype_is_float(node->type.dtype) && dtype_is_public(node->type.dtype)
                                             ? ROLE_PARAMETER
                                             : ROLE_BUFFER;
    }
}

/* A duplicate that the checkpoint lacks follows its original, with which it was trained as one. */
static bool override_initialisers(struct importer *importer, struct duplicates duplicates, const char *path)
{
    struct weights weights = {0};
    for (size_t i = 0; i < duplicates.count; i++)
        duplicates.items[i].node->attributes.constant.value.data = NULL;
    FOR_NODES (node, importer->graph) {
        struct weight *weight = weights_entry(&weights, node->name);
        weight->node = node;
        weight->location = node->layer->location;
        weight->optional = true;
        weight->expected = node->attributes.constant.value.data && dtype_is_float(node->type.dtype) &&
                           type_count(&node->type) > 1;
    }
    bool loaded = weights_load(&weights, path, false, importer->graph, importer->diag);
    weights_release(&weights);
    for (size_t i = 0; i < duplicates.count; i++)
        if (!duplicates.items[i].node->attributes.constant.value.data)
            duplicates.items[i].node->attributes = duplicates.items[i].original->attributes;
    return loaded;
}

static bool add_output(struct importer *importer, const struct scope *scope, const Onnx__Port *port,
                       struct map *added)
{
    struct graph *graph = importer->graph;
    const struct binding *binding = scope_find(importer, scope, port->name);
    if (!binding || !binding->tensor)
        return graph_fail(graph, "only tensors are supported as outputs; export each tensor of a sequence as "
                                 "an output of its own");
    const Onnx__TensorType *declared = port->type ? port->type->tensor : NULL;
    enum dtype dtype = binding->tensor->type.dtype;
    if (declared && declared->element && !read_narrow_dtype(graph, declared->element, &dtype))
        return false;
    if (dtype != binding->tensor->type.dtype)
        return graph_fail(graph, "it is declared as %s, but computed as %s", dtype_name(dtype),
                          type_name(&binding->tensor->type).text);
    void **seen = map_slot(added, port->name, strlen(port->name));
    struct node *output = build_cast(graph, binding->tensor, port_dtype(dtype));
    if (output && !*seen)
        graph_add_output(graph, port->name, output);
    *seen = graph;
    return output;
}

static bool import_outputs(struct importer *importer, const struct scope *scope, const Onnx__Graph *source)
{
    if (!source->n_outputs)
        return diag_error_at(importer->diag, (struct location){importer->file}, "the model has no output");
    struct map added = {0};
    bool imported = true;
    for (size_t i = 0; i < source->n_outputs && imported; i++)
        imported = is_present(importer, source->outputs[i]->name) ||
                   add_output(importer, scope, source->outputs[i], &added) ||
                   import_failed(importer, "output", source->outputs[i]->name);
    map_release(&added);
    return imported;
}

static bool import_model(struct importer *importer, struct scope *scope, const struct model_options *options)
{
    if (options->n_fresh)
        return diag_error_at(
            importer->diag, (struct location){importer->file},
            "--fresh needs a .net model, since ONNX does not say how to initialise a weight");
    if (options->kv_cache && options->train)
        return diag_error(importer->diag, "--kv-cache is for inference");
    const Onnx__Model *model = open_model(importer, options->decoded);
    if (!model || !open_blocks(importer))
        return false;
    const Onnx__Graph *source = model->graph;
    scope->opset = default_opset(model->opsets, model->n_opsets, 0);
    declare_functions(importer, model);
    for (size_t i = 0; i < source->n_nodes; i++)
        importer->is_classical |= !strcmp(source->nodes[i]->domain, "ai.onnx.ml");
    if ((options->weights_path || options->train) && !lift_loop_weights(importer, model->graph, scope->opset))
        return false;
    if (!check_operators(importer, scope->opset, source->nodes, source->n_nodes) ||
        !import_initialisers(importer, scope, source))
        return false;
    name_initialisers(importer->graph, source);
    struct duplicates duplicates = {0};
    if ((options->weights_path || options->train) && !trains_all_initialisers(options))
        duplicates = restore_duplicates(importer, scope, model);
    if (options->weights_path && !override_initialisers(importer, duplicates, options->weights_path))
        return false;
    if (options->train)
        declare_states(importer, scope, source);
    return import_inputs(importer, scope, source, options) &&
           import_nodes(importer, scope, source->nodes, source->n_nodes) &&
           import_outputs(importer, scope, source) && store_presents(importer, scope) &&
           (!options->train || options->evaluate || trains_all_initialisers(options) ||
            check_doubts(importer)) &&
           finish_draws(importer);
}

void onnx_list_entries(const char *path, const struct model_options *options, entry_list *entries)
{
    struct diag quiet = {0};
    struct graph *graph = graph_create();
    struct importer importer = {
        .graph = graph, .diag = &quiet, .file = &(struct source_file){path}, .reader = {graph, path}};
    const Onnx__Model *model = options->kv_cache ? open_model(&importer, NULL) : NULL;
    for (size_t i = 0; model && find_cache_switch(model->graph, options) && i < COUNT_OF(cache_entries); i++)
        LIST_PUSH(*entries, cache_entries[i]);
    graph_destroy(graph);
    diag_clear(&quiet);
}

struct graph *onnx_import(const char *path, const struct model_options *options, struct weights *states,
                          struct diag *diag)
{
    struct graph *graph = graph_create();
    struct source_file file = {arena_format(&graph->arena, "%s", path)};
    struct importer importer = {.graph = graph,
                                .diag = diag,
                                .states = states,
                                .options = options,
                                .file = arena_copy(&graph->arena, &file, sizeof file),
                                .reader = {graph, file.path, .files = diag->files}};
    struct scope scope = {0};
    graph->entry = options->entry ? cache_entries[decodes(options)] : NULL;
    bool imported = import_model(&importer, &scope, options);
    close_blocks(&importer);
    map_release(&scope.names);
    map_release(&importer.functions);
    map_release(&importer.capacities);
    map_release(&importer.extents);
    map_release(&importer.reader.side_files);
    free(importer.knowledge.items);
    free(importer.cache.pairs.items);
    arena_release(&importer.scratch);
    if (!imported) {
        graph_destroy(graph);
        return NULL;
    }
    return graph;
}
