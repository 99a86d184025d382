/* Makes a training step all or nothing. It fails if an index is out of range, or if the batch or the loss
 * holds NaN or infinity, and then every state keeps its value:
 *
 *   next weight = weight - lr * gradient
 *
 * becomes
 *
 *   passed = check(abs(loss) < inf)
 *   next weight = where(passed, weight - lr * gradient, weight)
 *
 * All of that is known once the forward pass is done, so the optimizer still runs beside the backward pass.
 * An update has loaded the old value anyway, so the `where` moves no more bytes. */
#include "passes/pass.h"
#include "passes/rewrite.h"
#include "passes/training/nonfinite.h"
#include "passes/verdict.h"

#include <math.h>
#include <stdlib.h>

static struct node *is_finite(struct graph *graph, struct node *x, bool or_minus_infinity)
{
    return build_with_scalar(graph, OP_LESS, or_minus_infinity ? x : build_unary(graph, OP_ABS, x), INFINITY);
}

static void test_floats(struct tests *tests)
{
    struct graph *graph = tests->graph;
    struct witnesses witnesses = find_witnesses(graph);
    for (size_t i = 0; i < witnesses.list.count; i++) {
        const struct witness *witness = &witnesses.list.items[i];
        const char *message = arena_format(
            &graph->arena, "input '%s'%s holds NaN or infinity", witness->input->name,
            node_under_views(witness->node) == witness->input ? "" : ", or a value made from it,");
        add_test(tests, is_finite(graph, witness->node, witness->is_mask), message);
    }
    free(witnesses.list.items);
}

/* A bool[] that is true if the step passes. The loss has the lowest number, since every other cause spoils it
 * too.
 */
static struct node *build_verdict(struct graph *graph)
{
    struct tests tests = {graph};
    struct node *loss = graph->outputs.items[0].node;
    size_t n_nodes = graph->nodes.count;
    int64_t bad_loss =
        cause_number(&tests, "the loss is NaN or infinite: the batch holds such a value or has "
                             "no label that counts, or training has diverged");
    const struct layer *loss_layer = node_under_views(loss)->layer;
    graph->layer =
        arena_copy(&graph->arena, &(struct layer){"", "check", loss_layer->location}, sizeof(struct layer));
    test_floats(&tests);
    test_indices(&tests, n_nodes, NULL);
    struct node *other = largest_cause(&tests);
    graph->layer = loss_layer;
    struct node *cause = cause_unless(graph, is_finite(graph, loss, false), bad_loss);
    return report_cause(&tests, other ? build_binary(graph, OP_MAXIMUM, other, cause) : cause);
}

static int compare_places(const void *a, const void *b, void *places)
{
    int first = (*(struct node *const *)a)->id, second = (*(struct node *const *)b)->id;
    int difference = ((int *)places)[first] - ((int *)places)[second];
    return difference ? difference : first - second;
}

/* Moves each node from `first` on to just after its last operand. Launches follow the order of the nodes, so
 * a verdict at the end of the list would hold every update back until the backward pass is over. */
static void move_up(struct graph *graph, size_t first)
{
    int *places = allocate(graph->nodes.count, sizeof *places); /* the old node that it is, or follows */
    FOR_NODES (node, graph) {
        places[node->id] = node->id < (int)first ? node->id : -1;
        for (int i = 0; i < node->n_inputs; i++)
            places[node->id] = MAX(places[node->id], places[node->inputs[i]->id]);
    }
    qsort_r(graph->nodes.items, graph->nodes.count, sizeof(struct node *), compare_places, places);
    for (size_t id = 0; id < graph->nodes.count; id++)
        graph->nodes.items[id]->id = (int)id;
    free(places);
}

bool commit_if_sound(struct graph *graph, const struct pass_context *context)
{
    (void)context;
    size_t n_nodes = graph->nodes.count, n_results = graph_count_results(graph);
    if (graph->mode != GRAPH_TRAINING || !n_results || n_results == graph->outputs.count)
        return false;
    const struct layer *layer = graph->layer;
    struct node *passed = build_verdict(graph);
    move_up(graph, n_nodes);
    for (size_t i = n_results; i < graph->outputs.count; i++) {
        struct graph_output *update = &graph->outputs.items[i];
        graph->layer = update->node->layer;
        struct node *next = build_where(graph, passed, update->node, update->state);
        if (!next)
            break;
        next->source_id = update->node->source_id;
        update->node = next;
    }
    graph->layer = layer;
    return true;
}
