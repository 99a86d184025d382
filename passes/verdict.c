#include "passes/verdict.h"

#include "ir/build.h"
#include "passes/index_error.h"

#include <stdlib.h>
#include <string.h>

int64_t cause_number(struct tests *tests, const char *message)
{
    size_t i = 0;
    while (i < tests->messages.count && strcmp(tests->messages.items[i], message) != 0)
        i++;
    if (i == tests->messages.count)
        LIST_PUSH(tests->messages, message);
    return (int64_t)i + 1;
}

struct node *cause_unless(struct graph *graph, struct node *holds, int64_t number)
{
    return build_where(graph, holds, build_integer(graph, DTYPE_I32, 0),
                       build_integer(graph, DTYPE_I32, number));
}

void add_test(struct tests *tests, struct node *holds, const char *message)
{
    struct node *cause = cause_unless(tests->graph, holds, cause_number(tests, message));
    if (!cause)
        return;
    for (size_t i = 0; i < tests->causes.count; i++) {
        struct node **earlier = &tests->causes.items[i];
        if (type_same_shape(&(*earlier)->type, &cause->type)) {
            *earlier = build_binary(tests->graph, OP_MAXIMUM, *earlier, cause);
            return;
        }
    }
    LIST_PUSH(tests->causes, cause);
}

/* Undoes what build_required does to its condition. */
static struct node *before_reduction(struct node *holds)
{
    const struct node *least = holds->op == OP_CAST ? node_under_views(holds->inputs[0]) : holds;
    if (least->op == OP_REDUCE_MIN && type_count(&least->type) == 1)
        least = least->inputs[0];
    else if (type_count(&least->type) != 1)
        return holds;
    return least->op == OP_CAST && least->inputs[0]->type.dtype == DTYPE_BOOL ? least->inputs[0] : holds;
}

/* A gather reports a bad index by itself, as a check does its failure, but to the host, where no later kernel
 * sees it. */
void test_indices(struct tests *tests, size_t n_nodes, const bool *cannot_fail)
{
    struct graph *graph = tests->graph;
    bool *varies = allocate(n_nodes, sizeof *varies);
    for (size_t id = 0; id < n_nodes; id++) {
        const struct node *node = graph->nodes.items[id];
        varies[id] = node->op == OP_INPUT || node->op == OP_STATE;
        for (int i = 0; i < node->n_inputs; i++)
            varies[id] |= varies[node->inputs[i]->id];
        if (cannot_fail && cannot_fail[id])
            continue;
        if (node->op == OP_CHECK && node->name)
            add_test(tests, tests->joins_reductions ? before_reduction(node->inputs[0]) : node->inputs[0],
                     node->name);
        if (node->op != OP_GATHER || !varies[node->inputs[1]->id] || !type_count(&node->inputs[1]->type) ||
            has_valid_indices(node))
            continue;
        struct node *index = build_cast(graph, node->inputs[1], DTYPE_I64);
        struct node *size =
            build_integer(graph, DTYPE_I64, node->inputs[0]->type.dims[node->attributes.axis]);
        struct node *from_zero =
            build_binary(graph, OP_LESS_EQUAL, build_integer(graph, DTYPE_I64, 0), index);
        add_test(tests, build_binary(graph, OP_AND, from_zero, build_binary(graph, OP_LESS, index, size)),
                 index_error_message(node, &graph->arena));
    }
    free(varies);
}

struct node *largest_cause(struct tests *tests)
{
    struct graph *graph = tests->graph;
    struct node *largest = NULL;
    for (size_t i = 0; i < tests->causes.count; i++) {
        struct node *cause = tests->causes.items[i];
        cause = build_reduce(graph, OP_REDUCE_MAX, cause, ((int64_t)1 << cause->type.rank) - 1);
        cause = build_reshape(graph, cause, 0, NULL);
        largest = i ? build_binary(graph, OP_MAXIMUM, largest, cause) : cause;
    }
    return largest;
}

struct node *report_cause(struct tests *tests, struct node *cause)
{
    struct graph *graph = tests->graph;
    struct node *passed = NULL;
    for (size_t i = 0; i < tests->messages.count; i++) {
        struct node *check =
            build_unary(graph, OP_CHECK, build_with_scalar(graph, OP_NOT_EQUAL, cause, (double)i + 1));
        if (check)
            check->name = tests->messages.items[i];
        passed = i ? build_binary(graph, OP_AND, passed, check) : check;
    }
    free(tests->messages.items);
    free(tests->causes.items);
    return passed;
}
