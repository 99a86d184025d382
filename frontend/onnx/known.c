/* Values that are needed while importing, such as a shape that the model computes from other shapes. They are
 * evaluated on demand, so that weights are left to the passes. */
#include "frontend/onnx/importer.h"
#include "ir/extents/shapes.h"
#include "ir/reference/evaluate.h"

#include <stdlib.h>

static struct knowledge *knowledge_of(struct importer *importer, const struct node *node)
{
    while (importer->knowledge.count <= (size_t)node->id) {
        const struct node *next = importer->graph->nodes.items[importer->knowledge.count];
        struct knowledge knowledge = {.input = next->op == OP_INPUT || next->op == OP_STATE ? next : NULL};
        for (int i = 0; i < next->n_inputs &&
                        (!knowledge.input || knowledge.input == graph_range_source(importer->graph));
             i++)
            if (importer->knowledge.items[next->inputs[i]->id].input)
                knowledge.input = importer->knowledge.items[next->inputs[i]->id].input;
        if (next->extents && !knowledge.input)
            knowledge.input = graph_range_source(importer->graph);
        if (next->op == OP_CONSTANT)
            knowledge.value = next->attributes.constant.value;
        LIST_PUSH(importer->knowledge, knowledge);
    }
    return &importer->knowledge.items[node->id];
}

const struct node *runtime_source(struct importer *importer, const struct node *node)
{
    return knowledge_of(importer, node)->input;
}

const char *describe_source(struct importer *importer, const struct node *source)
{
    if (source == graph_range_source(importer->graph))
        return "a range of sizes";
    if (source->op == OP_STATE && source->attributes.constant.role == ROLE_INTERNAL)
        return "random numbers";
    return arena_format(&importer->scratch, "%s '%s'", source->op == OP_INPUT ? "input" : "weight",
                        source->name);
}

const char *settling_advice(struct importer *importer, const struct node *source)
{
    if (source == graph_range_source(importer->graph))
        return "; list the sizes in its place";
    if (source->op != OP_INPUT || type_count(&source->type) != 1)
        return "";
    return arena_format(&importer->scratch, "; fix that input with --set %s=%s", source->name,
                        source->type.dtype == DTYPE_BOOL ? "true or false" : "VALUE");
}

static bool evaluate_rounded(struct importer *importer, const struct node *node,
                             const struct tensor *operands, struct tensor *value)
{
    if (node_class(node) == CLASS_VIEW && evaluate_view(node, operands, value))
        return true;
    struct diag diag = {0};
    struct tensor exact;
    if (!evaluate_node(node, operands, &exact, &diag))
        return fail_from(importer->graph, &diag);
    bool allocated = tensor_allocate(value, &node->type, &diag);
    if (allocated) {
        tensor_copy(value, &exact);
        arena_adopt(&importer->graph->arena, value->data, free);
    }
    free(exact.data);
    return allocated || fail_from(importer->graph, &diag);
}

static bool evaluate(struct importer *importer, const struct node *node)
{
    struct tensor *operands = allocate((size_t)node->n_inputs, sizeof *operands);
    for (int i = 0; i < node->n_inputs; i++)
        operands[i] = knowledge_of(importer, node->inputs[i])->value;
    bool evaluated = evaluate_rounded(importer, node, operands, &knowledge_of(importer, node)->value);
    free(operands);
    return evaluated;
}

bool known_value(struct importer *importer, const struct node *node, struct tensor *value)
{
    LIST(const struct node *) pending = {0};
    LIST_PUSH(pending, node);
    bool evaluated = true;
    while (pending.count && evaluated) {
        size_t before = pending.count;
        const struct node *top = pending.items[before - 1];
        for (int i = 0; i < top->n_inputs; i++)
            if (!knowledge_of(importer, top->inputs[i])->value.data)
                LIST_PUSH(pending, top->inputs[i]);
        if (pending.count == before) {
            pending.count--;
            evaluated = knowledge_of(importer, top)->value.data || evaluate(importer, top);
        }
    }
    free(pending.items);
    *value = knowledge_of(importer, node)->value;
    return evaluated;
}
