/* A loop's body may have initialisers of its own. Only the model's can be trained or replaced, so the body's
 * move there. */
#include "frontend/onnx/training.h"

#include <stdlib.h>
#include <string.h>

typedef LIST(Onnx__Tensor *) tensor_list;

static void lift_from_nodes(struct importer *importer, const Onnx__Graph *source, int64_t opset, int depth,
                            tensor_list *lifted);

static void lift_from_body(struct importer *importer, Onnx__Attribute *attribute, int64_t opset, int depth,
                           tensor_list *lifted)
{
    const Onnx__Graph *source = read_subgraph(&importer->reader, attribute->graph);
    if (!source)
        return;
    Onnx__Graph body = *source;
    size_t n_before = lifted->count;
    lift_from_nodes(importer, source, opset, depth + 1, lifted);
    struct map needed = find_needed_values(importer, source, opset);
    body.n_initialisers = 0;
    for (size_t i = 0; i < source->n_initialisers; i++) {
        Onnx__Tensor *tensor = source->initialisers[i];
        enum dtype dtype = DTYPE_BOOL;
        if (read_dtype(importer->graph, tensor->element, &dtype) && dtype_is_float(dtype) && tensor->n_dims &&
            !map_get(&needed, tensor->name, strlen(tensor->name)))
            LIST_PUSH(*lifted, tensor);
        else
            body.initialisers[body.n_initialisers++] = tensor;
    }
    map_release(&needed);
    if (lifted->count == n_before)
        return;
    attribute->graph.data = arena_allocate(&importer->graph->arena, onnx__graph__get_packed_size(&body), 1);
    attribute->graph.len = onnx__graph__pack(&body, attribute->graph.data);
}

static void lift_from_nodes(struct importer *importer, const Onnx__Graph *source, int64_t opset, int depth,
                            tensor_list *lifted)
{
    for (size_t i = 0; i < source->n_nodes && depth < MAX_SCOPES; i++) {
        const Onnx__Node *node = source->nodes[i];
        bool is_loop = !strcmp(node->kind, "Loop") || !strcmp(node->kind, "Scan");
        for (size_t k = 0; is_loop && k < node->n_attributes; k++)
            if (node->attributes[k]->form == FORM_GRAPH)
                lift_from_body(importer, node->attributes[k], opset, depth, lifted);
    }
}

bool lift_loop_weights(struct importer *importer, Onnx__Graph *source, int64_t opset)
{
    tensor_list all = {0};
    for (size_t i = 0; i < source->n_initialisers; i++)
        LIST_PUSH(all, source->initialisers[i]);
    lift_from_nodes(importer, source, opset, 0, &all);
    if (all.count > source->n_initialisers) {
        source->initialisers = (Onnx__Tensor **)arena_copy(&importer->graph->arena, (void *)all.items,
                                                           all.count * sizeof(Onnx__Tensor *));
        source->n_initialisers = all.count;
    }
    free((void *)all.items);
    return !importer->graph->error[0] || diag_error_at(importer->diag, (struct location){importer->file},
                                                       "a loop's body: %s", importer->graph->error);
}
