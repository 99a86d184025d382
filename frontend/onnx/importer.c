#include "frontend/onnx/importer.h"

#include "frontend/onnx/counts.h"
#include "frontend/onnx/ranges.h"
#include "frontend/onnx/training.h"

#include <string.h>

bool import_failed(struct importer *importer, const char *what, const char *name)
{
    return diag_error_at(importer->diag, (struct location){importer->file}, "%s '%s': %s", what, name,
                         importer->graph->error);
}

/* Layer names reach terminals, line-based notes and comments in generated source. */
static const char *printable(struct arena *arena, const char *name)
{
    char *copy = arena_format(arena, "%s", name);
    for (char *next = copy; *next; next++)
        if ((unsigned char)*next < ' ' || strchr("\x7f\\*?", *next))
            *next = '_';
    return copy;
}

void import_layer(struct importer *importer, const char *kind, const char *name)
{
    struct arena *arena = &importer->graph->arena;
    struct layer layer = {printable(arena, name), printable(arena, kind), {importer->file}};
    if (importer->is_classical) {
        layer.pinned = PRECISION_FP32;
        layer.pin_reason = "the model has operators of ai.onnx.ml, whose features need not be scaled";
    }
    importer->graph->layer = arena_copy(arena, &layer, sizeof layer);
}

bool scope_define(struct importer *importer, struct scope *scope, const char *name, struct binding binding)
{
    void **slot = map_slot(&scope->names, name, strlen(name));
    if (*slot)
        return graph_fail(importer->graph, "'%s' is defined twice", name);
    *slot = arena_copy(&importer->scratch, &binding, sizeof binding);
    return true;
}

const struct binding *scope_find(struct importer *importer, const struct scope *scope, const char *name)
{
    const struct binding *binding = NULL;
    for (const struct scope *visible = scope; visible && !binding; visible = visible->outer)
        binding = map_get(&visible->names, name, strlen(name));
    if (!binding)
        graph_fail(importer->graph, "'%s' is no input, initialiser or output of an earlier node", name);
    else if (binding->lacking)
        graph_fail(importer->graph, "'%s' is an output of %s node '%s' that is not supported", name,
                   binding->lacking->kind, binding->lacking->name);
    return binding && !binding->lacking ? binding : NULL;
}

bool import_initialisers(struct importer *importer, struct scope *scope, const Onnx__Graph *source)
{
    if (source->n_sparse_initialisers) {
        graph_fail(importer->graph, "sparse initialisers are not supported");
        return diag_error_at(importer->diag, (struct location){importer->file}, "%s", importer->graph->error);
    }
    for (size_t i = 0; i < source->n_initialisers; i++) {
        const char *name = source->initialisers[i]->name;
        import_layer(importer, "initialiser", name);
        struct node *node = read_tensor(&importer->reader, source->initialisers[i]);
        if (!node || !scope_define(importer, scope, name, (struct binding){node}))
            return import_failed(importer, "initialiser", name);
    }
    return true;
}

/* What a function's caller gave for one of its attributes, or else its default. */
static const Onnx__Attribute *referred_attribute(const struct scope *scope, const char *name)
{
    for (size_t i = 0; scope->caller && i < scope->caller->n_arguments; i++)
        if (!strcmp(scope->caller->arguments[i].name, name))
            return scope->caller->arguments[i].attribute;
    for (size_t i = 0; scope->function && i < scope->function->n_defaults; i++)
        if (!strcmp(scope->function->defaults[i]->name, name))
            return scope->function->defaults[i];
    return NULL;
}

static bool gather_arguments(struct call *call)
{
    call->arguments = call_scratch(call, (int64_t)call->source->n_attributes, sizeof *call->arguments);
    for (size_t i = 0; i < call->source->n_attributes; i++) {
        const Onnx__Attribute *written = call->source->attributes[i];
        if (*written->reference && (written->form == FORM_GRAPH || !call->scope->function))
            return graph_fail(call->graph, "the attribute '%s' cannot be a reference", written->name);
        const Onnx__Attribute *attribute =
            *written->reference ? referred_attribute(call->scope, written->reference) : written;
        if (attribute)
            call->arguments[call->n_arguments++] = (struct argument){written->name, attribute};
    }
    return true;
}

static bool gather_inputs(struct call *call)
{
    call->inputs = call_scratch(call, call->n_inputs, sizeof *call->inputs);
    for (int i = 0; i < call->n_inputs; i++) {
        const char *name = call->source->inputs[i];
        const struct binding *binding = *name ? scope_find(call->importer, call->scope, name) : NULL;
        if (binding)
            call->inputs[i] = *binding;
    }
    call->x = call_input(call, 0);
    return !call_failed(call);
}

static bool check_input(struct call *call, const struct onnx_operator *row, int index)
{
    const struct binding *input = &call->inputs[index];
    const char *name = call->source->inputs[index];
    unsigned bit = INPUT(MIN(index, 31));
    if (!input->tensor && !input->items && (index < row->min_inputs || row->max_inputs == MANY))
        return graph_fail(call->graph, "its input %d is missing", index);
    if (input->items && !(row->sequences & bit))
        return graph_fail(call->graph, "'%s' is a sequence, where a tensor is needed", name);
    bool must_be_known = row->known & bit && !(row->sized & bit && input_varies(call, index));
    const struct node *source =
        input->tensor && must_be_known ? runtime_source(call->importer, input->tensor) : NULL;
    if (!source)
        return true;
    const char *advice = settling_advice(call->importer, source);
    return graph_fail(call->graph, "'%s' must be known at compile time, but depends on the values of %s%s",
                      name, describe_source(call->importer, source),
                      *advice ? advice : "; export the model with a constant in its place");
}

bool check_inputs(struct call *call, const struct onnx_operator *row)
{
    if (call->n_inputs < row->min_inputs || call->n_inputs > row->max_inputs)
        return graph_fail(call->graph, "it cannot have %d inputs", call->n_inputs);
    for (int i = 0; i < call->n_inputs; i++)
        if (!check_input(call, row, i))
            return false;
    return true;
}

/* Roles and guards go by the inputs, so those that do not fit the row are refused first. */
static struct node *call_operator(struct call *call, const struct onnx_operator *row)
{
    struct onnx_operator at_run_time = *row;
    at_run_time.known = 0;
    if (!check_inputs(call, &at_run_time) || !assign_roles(call, row))
        return NULL;
    guard_gradients(call, row);
    import_with_counts(call, row);
    if (!call_failed(call))
        check_attributes(call);
    return NULL;
}

static bool define_outputs(struct call *call, struct scope *scope)
{
    for (int i = 0; i < call->n_outputs && !call_failed(call); i++) {
        const char *name = call->source->outputs[i];
        call->outputs[i].tensor = settled_by_ranges(call->importer, call->outputs[i].tensor);
        if (!call->outputs[i].tensor && !call->outputs[i].items)
            call->outputs[i].lacking = call->graph->layer;
        if (*name)
            scope_define(call->importer, scope, name, call->outputs[i]);
    }
    return !call_failed(call);
}

bool count_visit(struct importer *importer)
{
    return ++importer->n_visited <= MAX_NODES ||
           graph_fail(importer->graph, "the model has more than %d nodes, which is the limit", MAX_NODES);
}

static bool import_node(struct importer *importer, struct scope *scope, const Onnx__Node *source)
{
    if (!count_visit(importer))
        return false;
    struct call call = {.importer = importer,
                        .graph = importer->graph,
                        .scope = scope,
                        .source = source,
                        .opset = scope->opset,
                        .n_inputs = (int)source->n_inputs,
                        .n_outputs = (int)source->n_outputs};
    call.outputs = call_scratch(&call, call.n_outputs, sizeof *call.outputs);
    if (!gather_inputs(&call) || !gather_arguments(&call))
        return false;
    import_layer(importer, source->kind, node_label(source));
    const Onnx__Function *function = find_function(importer, source);
    struct node *first = function ? call_function(&call, function)
                                  : call_operator(&call, find_operator(importer, source, scope->opset));
    if (first)
        call_output(&call, 0, first);
    return define_outputs(&call, scope);
}

bool import_nodes(struct importer *importer, struct scope *scope, Onnx__Node *const *nodes, size_t n_nodes)
{
    if (scope->depth > MAX_SCOPES)
        return graph_fail(importer->graph,
                          "subgraphs and functions nest more than %d deep, which is the limit", MAX_SCOPES);
    for (size_t i = 0; i < n_nodes; i++)
        if (!import_node(importer, scope, nodes[i]))
            return import_failed(importer, arena_format(&importer->scratch, "%s node", nodes[i]->kind),
                                 node_label(nodes[i]));
    return true;
}
