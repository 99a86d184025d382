/* The branch of an If or the body of a loop, which is imported in place. */
#include "frontend/onnx/call.h"

static struct scope scope_inside(const struct scope *outer)
{
    struct scope scope = *outer;
    scope.names = (struct map){0};
    scope.outer = outer;
    return scope;
}

bool subgraph_open(struct call *call, const Onnx__Attribute *attribute, struct subgraph *subgraph)
{
    struct importer *importer = call->importer;
    const struct layer *layer = call->graph->layer;
    const Onnx__Graph *source = read_subgraph(&importer->reader, attribute->graph);
    *subgraph = (struct subgraph){source, scope_inside(call->scope)};
    subgraph->scope.depth++;
    bool opened = source && check_operators(importer, call->scope->opset, source->nodes, source->n_nodes) &&
                  import_initialisers(importer, &subgraph->scope, source);
    call->graph->layer = layer;
    return opened;
}

void subgraph_close(struct subgraph *subgraph)
{
    map_release(&subgraph->scope.names);
}

static bool import_once(struct importer *importer, const Onnx__Graph *source, struct scope *scope,
                        const struct binding *inputs, struct binding *outputs)
{
    for (size_t i = 0; inputs && i < source->n_inputs; i++)
        if (!scope_define(importer, scope, source->inputs[i]->name, inputs[i]))
            return false;
    if (!count_visit(importer) || !import_nodes(importer, scope, source->nodes, source->n_nodes))
        return false;
    for (size_t i = 0; i < source->n_outputs; i++) {
        const struct binding *result = scope_find(importer, scope, source->outputs[i]->name);
        if (!result)
            return false;
        outputs[i] = *result;
    }
    return true;
}

bool subgraph_import(struct call *call, const struct subgraph *subgraph, struct node *condition,
                     const struct binding *inputs, struct binding *outputs)
{
    struct importer *importer = call->importer;
    const struct layer *layer = call->graph->layer;
    struct node *outer = call->graph->taken;
    if (condition)
        call->graph->taken = outer ? build_binary(call->graph, OP_AND, outer, condition) : condition;
    struct scope scope = scope_inside(&subgraph->scope);
    bool imported = !call_failed(call) && import_once(importer, subgraph->source, &scope, inputs, outputs);
    map_release(&scope.names);
    call->graph->taken = outer;
    call->graph->layer = layer;
    return imported;
}
