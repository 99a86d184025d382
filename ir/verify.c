#include "ir/verify.h"

#include "base/map.h"
#include "ir/infer.h"
#include "ir/text/dump.h"

#include <stdlib.h>
#include <string.h>

struct verifier {
    const struct graph *graph;
    char rule[512]; /* the one that is broken */
};

__attribute__((format(printf, 2, 3))) static bool broken(struct verifier *verifier, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(verifier->rule, sizeof verifier->rule, format, arguments);
    va_end(arguments);
    return false;
}

static bool is_listed(const struct graph *graph, const struct node *node)
{
    return node && node->id >= 0 && (size_t)node->id < graph->nodes.count &&
           graph->nodes.items[node->id] == node;
}

/* What must hold before a node can even be printed. */
static bool check_structure(struct verifier *verifier, const struct node *node, size_t position)
{
    if (!node || (unsigned)node->op >= OP_COUNT)
        return broken(verifier, "it is no operation");
    if (node->id < 0 || (size_t)node->id != position)
        return broken(verifier, "this %s is numbered %d", op_table[node->op].name, node->id);
    if ((unsigned)node->type.dtype >= DTYPE_COUNT || !type_is_valid(&node->type))
        return broken(verifier, "this %s has no valid type", op_table[node->op].name);
    if (!node->layer || (unsigned)node->math >= PRECISION_COUNT)
        return broken(verifier, "this %s lacks a layer or a valid math", op_table[node->op].name);
    for (int i = 0; i < node->n_inputs; i++)
        if (!is_listed(verifier->graph, node->inputs[i]))
            return broken(verifier, "operand %d of this %s is not in the graph", i, op_table[node->op].name);
    if (op_table[node->op].attributes == ATTRIBUTES_CONSTANT && type_count(&node->type) &&
        !node->attributes.constant.value.data)
        return broken(verifier, "this %s has no data", op_table[node->op].name);
    return true;
}

static bool check_type(struct verifier *verifier, const struct node *node)
{
    struct type type;
    if (!infer_type(node, &type, verifier->rule, sizeof verifier->rule))
        return false;
    if (!type_can_store(&node->type, &type))
        return broken(verifier, "its type should be %s", type_name(&type).text);
    for (int axis = node->type.rank; axis < MAX_RANK; axis++)
        if (node->type.dims[axis])
            return broken(verifier, "its dimensions past the rank are not zero");
    return true;
}

static bool check_node(struct verifier *verifier, const struct node *node)
{
    for (int i = 0; i < node->n_inputs; i++)
        if (node->inputs[i]->id >= node->id)
            return broken(verifier, "operand %d does not come before it", i);
    if (!check_type(verifier, node))
        return false;
    if (!node_order_is_valid(node))
        return broken(verifier, "its order is not a permutation of its axes");
    for (int i = node->op == OP_GATHER; !node->live.rows && i < node->n_inputs; i++)
        if (node->inputs[i]->live.rows)
            return broken(verifier, "it reads the rows of operand %d that may not be written", i);
    if (node->in_place && node->op != OP_CONCAT)
        return broken(verifier, "only a concat can be in place");
    return node->name || !node_needs_name(node) || broken(verifier, "it needs a name");
}

static bool claim_name(struct map *names, const char *name)
{
    void **slot = map_slot(names, name, strlen(name));
    bool was_free = !*slot;
    *slot = names;
    return was_free;
}

static bool check_inputs(struct verifier *verifier, struct map *names)
{
    const struct graph *graph = verifier->graph;
    size_t n_nodes = 0;
    FOR_NODES (node, graph)
        n_nodes += node->op == OP_INPUT;
    if (n_nodes != graph->inputs.count)
        return broken(verifier, "%zu nodes are inputs, but %zu are listed as such", n_nodes,
                      graph->inputs.count);
    for (size_t i = 0; i < graph->inputs.count; i++) {
        const struct node *node = graph->inputs.items[i];
        if (!is_listed(graph, node) || node->op != OP_INPUT)
            return broken(verifier, "input %zu is not an input node of the graph", i);
        if (!claim_name(names, node->name))
            return broken(verifier, "two inputs are named '%s'", node->name);
    }
    return true;
}

static bool check_outputs(struct verifier *verifier, struct map *names)
{
    size_t n_results = graph_count_results(verifier->graph);
    for (size_t i = 0; i < verifier->graph->outputs.count; i++) {
        const struct graph_output *output = &verifier->graph->outputs.items[i];
        if (!output->name || (unsigned)output->dtype >= DTYPE_COUNT)
            return broken(verifier, "output %zu lacks a name or an element type", i);
        if (!is_listed(verifier->graph, output->node))
            return broken(verifier, "output '%s' is not in the graph", output->name);
        if (i < n_results && !claim_name(names, output->name))
            return broken(verifier, "two outputs are named '%s'", output->name);
    }
    return true;
}

enum { UNLISTED, LISTED, UPDATED };

static bool check_state_list(struct verifier *verifier, struct map *names, char *marks)
{
    const struct graph *graph = verifier->graph;
    for (size_t i = 0; i < graph->states.count; i++) {
        const struct graph_state *state = &graph->states.items[i];
        if (!state->name || !is_listed(graph, state->node) || state->kind == ROLE_LITERAL)
            return broken(verifier, "state %zu lacks a name, a kind or a node of the graph", i);
        const struct node *leaf = node_under_views(state->node);
        if (leaf->op != OP_STATE)
            return broken(verifier, "state '%s' is neither a state leaf nor a view of one", state->name);
        if (!claim_name(names, state->name))
            return broken(verifier, "two states are named '%s'", state->name);
        marks[leaf->id] = LISTED;
    }
    FOR_NODES (node, graph)
        if (node->op == OP_STATE && marks[node->id] == UNLISTED) {
            /* A 16-bit copy of a state has that state's name. */
            if (!dtype_is_half(node->type.dtype) || claim_name(names, node->name))
                return broken(verifier, "the state leaf '%s' is not listed", node->name);
            marks[node->id] = LISTED;
        }
    return true;
}

static bool check_next_values(struct verifier *verifier, char *marks)
{
    const struct graph *graph = verifier->graph;
    for (size_t i = graph_count_results(graph); i < graph->outputs.count; i++) {
        const struct graph_output *next = &graph->outputs.items[i];
        if (!is_listed(graph, next->state) || next->state->op != OP_STATE)
            return broken(verifier, "output '%s' follows a next value, but has no state leaf", next->name);
        if (!type_can_store(&next->state->type, &next->node->type))
            return broken(verifier, "state '%s' is %s, but its next value is %s", next->name,
                          type_name(&next->state->type).text, type_name(&next->node->type).text);
        if (marks[next->state->id] == UPDATED)
            return broken(verifier, "state '%s' has two next values", next->name);
        marks[next->state->id] = UPDATED;
    }
    return true;
}

#define PREFIX "internal error: the graph is not valid after %s: "

bool graph_verify(const struct graph *graph, const char *pass, struct diag *diag)
{
    struct verifier verifier = {graph};
    for (size_t i = 0; i < graph->nodes.count; i++)
        if (!check_structure(&verifier, graph->nodes.items[i], i))
            return diag_error(diag, PREFIX "node %zu: %s", pass, i, verifier.rule);
    FOR_NODES (node, graph) {
        if (check_node(&verifier, node))
            continue;
        struct text line = {0};
        node_print(node, &line);
        diag_error(diag, PREFIX "node %d: %s\n  %s", pass, node->id, verifier.rule, text_string(&line));
        text_release(&line);
        return false;
    }
    struct map inputs = {0}, outputs = {0}, states = {0};
    char *marks = allocate(graph->nodes.count, 1);
    bool ok = check_inputs(&verifier, &inputs) && check_outputs(&verifier, &outputs) &&
              check_state_list(&verifier, &states, marks) && check_next_values(&verifier, marks);
    free(marks);
    map_release(&states);
    map_release(&inputs);
    map_release(&outputs);
    return ok || diag_error(diag, PREFIX "%s", pass, verifier.rule);
}
