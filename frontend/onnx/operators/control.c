/* Branches and a model's own functions, which are imported in place. */
#include "frontend/onnx/operators/compose.h"
#include "frontend/onnx/ranges.h"
#include "ir/counts.h"

static struct node *identity(struct call *call)
{
    call->outputs[0] = call->inputs[0];
    return NULL;
}

static bool take_result(struct call *call, const struct scope *scope, const char *name,
                        struct binding *result)
{
    const struct binding *binding = scope_find(call->importer, scope, name);
    if (binding)
        *result = *binding;
    return binding;
}

struct node *call_function(struct call *call, const Onnx__Function *function)
{
    if ((size_t)call->n_inputs > function->n_inputs || (size_t)call->n_outputs > function->n_outputs)
        return graph_fail(call->graph, "it has more inputs or outputs than its function");
    struct scope scope = {.caller = call,
                          .function = function,
                          .opset = default_opset(function->opsets, function->n_opsets, call->opset),
                          .depth = call->scope->depth + 1};
    bool imported = true;
    for (size_t i = 0; i < function->n_inputs && imported; i++)
        imported = scope_define(call->importer, &scope, function->inputs[i],
                                i < (size_t)call->n_inputs ? call->inputs[i] : (struct binding){0});
    imported = imported && import_nodes(call->importer, &scope, function->nodes, function->n_nodes);
    for (int i = 0; i < call->n_outputs && imported; i++)
        imported = take_result(call, &scope, function->outputs[i], &call->outputs[i]);
    map_release(&scope.names);
    return NULL;
}

static bool import_branch(struct call *call, struct node *condition, const Onnx__Attribute *attribute,
                          struct binding *results)
{
    struct subgraph branch;
    bool imported =
        subgraph_open(call, attribute, &branch) &&
        (branch.source->n_outputs == (size_t)call->n_outputs ||
         graph_fail(call->graph, "'%s' must have as many outputs as the node", attribute->name)) &&
        subgraph_import(call, &branch, condition, NULL, results);
    subgraph_close(&branch);
    return imported;
}

static bool are_known_and_inside(struct call *call, const struct node *indices, int64_t size)
{
    struct tensor values;
    bool inside = !runtime_source(call->importer, indices) && known_value(call->importer, indices, &values);
    for (int64_t i = 0; inside && i < type_count(&values.type); i++)
        inside = tensor_integer_at(&values, i) >= 0 && tensor_integer_at(&values, i) < size;
    return inside;
}

struct node *guard_indices(struct call *call, struct node *indices, int64_t size)
{
    struct node *taken = call->graph->taken;
    if (!taken || !indices || are_known_and_inside(call, indices, size))
        return indices;
    return build_where(call->graph, taken, indices, build_integer(call->graph, indices->type.dtype, 0));
}

void guard_gradients(struct call *call, const struct onnx_operator *row)
{
    struct importer *importer = call->importer;
    for (int i = 0; importer->options->train && call->graph->taken && i < call->n_inputs; i++) {
        struct node *x = call_input(call, i);
        if (!x || !dtype_is_float(x->type.dtype) || !runtime_source(importer, x) ||
            (i < MAX_RANK && row->statistics & INPUT(i)))
            continue;
        struct node *guarded =
            build_where(call->graph, call->graph->taken, x, build_unary(call->graph, OP_DETACH, x));
        call->inputs[i].tensor = guarded ? guarded : x;
    }
    call->x = call_input(call, 0);
}

/* A condition that is known only at run time chooses between the results of both branches. */
static struct node *choose_results(struct call *call, struct node *condition, const struct binding *otherwise)
{
    for (int i = 0; i < call->n_outputs; i++) {
        struct node *yes = call->outputs[i].tensor, *no = otherwise[i].tensor;
        struct node *chosen = yes && no ? build_choice(call->graph, condition, yes, no) : NULL;
        if (!chosen)
            return fail_at_run_time(call, condition, "the condition",
                                    "both branches must give tensors of the same shapes");
        call_output(call, i, chosen);
    }
    return NULL;
}

static struct node *conditional(struct call *call)
{
    const Onnx__Attribute *yes = call_required(call, "then_branch", FORM_GRAPH);
    const Onnx__Attribute *no = call_required(call, "else_branch", FORM_GRAPH);
    if (!yes || !no || !(call->x = call->inputs[0].tensor = decided_by_ranges(call->importer, call->x)))
        return NULL;
    if (!runtime_source(call->importer, call->x)) {
        bool holds = input_integer(call, 0, 0);
        if (!call_failed(call))
            import_branch(call, NULL, holds ? yes : no, call->outputs);
        return NULL;
    }
    struct binding *otherwise = call_scratch(call, call->n_outputs, sizeof *otherwise);
    struct node *condition = build_reshape(call->graph, call->x, 0, NULL);
    bool imported = import_branch(call, condition, yes, call->outputs) &&
                    import_branch(call, build_unary(call->graph, OP_NOT, condition), no, otherwise);
    const struct node *source = runtime_source(call->importer, call->x);
    if (diag_failed(call->importer->diag) && *settling_advice(call->importer, source))
        text_format(&call->importer->diag->error,
                    "\nboth branches of If node '%s' are needed, since its condition depends on input '%s'%s",
                    node_label(call->source), source->name, settling_advice(call->importer, source));
    return imported ? choose_results(call, condition, otherwise) : NULL;
}

const struct onnx_operator onnx_control[] = {
    {"Identity", 1, 1, 1, identity, .sequences = INPUT(0)},
    {"If", 1, 1, 1, conditional},
    {0},
};
