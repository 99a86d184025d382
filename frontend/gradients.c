/* The objective is the sum of each output times its gradient, whose own gradient is the vector-Jacobian
 * product. Nothing reads its value, so autodiff leaves none of it behind. */
#include "frontend/gradients.h"

#include "frontend/gradient_gates.h"
#include "ir/build.h"
#include "ir/extents/shapes.h"

#include <stdlib.h>
#include <string.h>

static struct node *find_input(const struct graph *graph, const char *name, const char *flag,
                               struct diag *diag)
{
    for (size_t i = 0; i < graph->inputs.count; i++)
        if (!strcmp(graph->inputs.items[i]->name, name))
            return graph->inputs.items[i];
    diag_error(diag, "%s: the model has no input '%s'", flag, name);
    return NULL;
}

static bool mark_parameters(const struct graph *graph, const struct model_options *options, struct diag *diag)
{
    for (size_t i = 0; i < options->n_parameters; i++) {
        struct node *input = find_input(graph, options->parameters[i], "--parameters", diag);
        if (!input)
            return false;
        input->role = INPUT_PARAMETER;
    }
    return true;
}

/* Marks the wanted inputs by id, and then whatever they pass a change on to. */
static bool find_active(const struct graph *graph, const struct model_options *options, bool *active,
                        struct diag *diag)
{
    for (size_t i = 0; i < options->n_gradients; i++) {
        const struct node *input = find_input(graph, options->gradients[i], "--gradients", diag);
        if (!input)
            return false;
        if (!dtype_is_float(input->type.dtype))
            return diag_error(diag, "--gradients: '%s' is %s, which has no gradient", input->name,
                              type_name(&input->type).text);
        active[input->id] = true;
    }
    FOR_NODES (node, graph)
        for (int i = 0; node_passes_gradients(node) && i < node->n_inputs; i++)
            active[node->id] |= active[node->inputs[i]->id];
    return true;
}

static const char *gradient_name(struct graph *graph, const char *name)
{
    return arena_format(&graph->arena, "%s.grad", name);
}

static struct node *build_term(struct graph *graph, const struct graph_output *output)
{
    struct node *value = output->node;
    graph->layer = value->layer;
    struct sizes sizes = sizes_of(graph, value);
    struct node *gradient =
        build_sized_input(graph, gradient_name(graph, output->name), value->type.dtype, &sizes);
    if (!gradient)
        return NULL;
    gradient->role = INPUT_GRADIENT;
    struct node *sum = build_reduce(graph, OP_REDUCE_SUM, build_binary(graph, OP_MUL, value, gradient),
                                    ((int64_t)1 << value->type.rank) - 1);
    return build_cast(graph, build_reshape(graph, sum, 0, NULL), DTYPE_F32);
}

/* NULL if no output is active. Afterwards `active` holds only what the objective's gradient reaches. */
static struct node *build_objective(struct graph *graph, bool *active)
{
    size_t n_nodes = graph->nodes.count;
    bool *reached = allocate(n_nodes, sizeof *reached);
    struct node *objective = NULL;
    for (size_t i = 0; i < graph->outputs.count; i++) {
        const struct graph_output *output = &graph->outputs.items[i];
        if (!active[output->node->id])
            continue;
        reached[output->node->id] = true;
        struct node *term = build_term(graph, output);
        objective = objective ? build_binary(graph, OP_ADD, objective, term) : term;
    }
    for (size_t id = n_nodes; id-- > 0;) {
        const struct node *node = graph->nodes.items[id];
        active[id] &= reached[id];
        for (int i = 0; active[id] && i < node->n_inputs; i++)
            reached[node->inputs[i]->id] = true;
    }
    free(reached);
    return objective;
}

static bool add_outputs(struct graph *graph, bool *active, struct diag *diag)
{
    size_t n_inputs = graph->inputs.count;
    struct node *objective = build_objective(graph, active);
    for (size_t i = 0; objective && i < n_inputs; i++) {
        struct node *operands[] = {objective, graph->inputs.items[i]};
        struct node *gradient =
            active[operands[1]->id] ? graph_add(graph, OP_GRADIENT, operands, 2, NULL, NULL) : NULL;
        if (!gradient)
            continue;
        graph_add_output(graph, gradient_name(graph, operands[1]->name), gradient);
        graph->outputs.items[graph->outputs.count - 1].is_gradient = true;
    }
    return !graph->error[0] || diag_error(diag, "--gradients: %s", graph->error);
}

static bool add_gates(struct graph *graph, const struct model_options *options, struct diag *diag)
{
    bool *active = allocate(graph->nodes.count, sizeof *active);
    bool found = find_active(graph, options, active, diag);
    if (found)
        add_gradient_gates(graph, active);
    free(active);
    return found;
}

bool add_gradients(struct graph *graph, const struct model_options *options, struct diag *diag)
{
    const struct layer *outside = graph->layer;
    bool added = mark_parameters(graph, options, diag) && add_gates(graph, options, diag);
    bool *active = allocate(graph->nodes.count, sizeof *active);
    added = added && find_active(graph, options, active, diag) && add_outputs(graph, active, diag);
    free(active);
    graph->layer = outside;
    graph->mode = GRAPH_GRADIENTS;
    return added;
}
