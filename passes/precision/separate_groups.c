#include "passes/precision/separate_groups.h"

#include "passes/rewrite.h"

#include <stdlib.h>

static bool is_convolution(const struct node *node)
{
    return node->op == OP_CONV || node->op == OP_CONV_DATA;
}

/* A depthwise convolution runs without tensor cores. */
static bool has_wide_groups(const struct node *node)
{
    return is_convolution(node) && node->attributes.conv.groups > 1 && node->inputs[1]->type.dims[1] > 1;
}

static bool mixes_channels(const struct node *node)
{
    return is_convolution(node)       ? node->attributes.conv.groups == 1
           : node->op == OP_MATMUL    ? node->inputs[1]->type.rank == 2
           : node->op == OP_NORMALIZE ? node->attributes.normalize.axes == (int64_t)1 << (node->type.rank - 1)
                                      : false;
}

static bool tells_groups_apart(const struct node *node)
{
    if (node->op == OP_SLICE)
        return node->type.rank > 1 && node->type.dims[1] != node->inputs[0]->type.dims[1];
    return node->op == OP_IS_NAN ||
           ((node->op == OP_EQUAL || node->op == OP_NOT_EQUAL) && node->inputs[0] == node->inputs[1]);
}

bool *find_separate_groups(const struct graph *graph)
{
    enum { FORWARD = 1, SHOWN = 2, SEPARATE_WEIGHT = 4 };
    unsigned char *marks = allocate(graph->nodes.count, 1);
    for (size_t i = 0; graph->mode != GRAPH_INFERENCE && i < graph_count_results(graph); i++) {
        bool is_loss = graph->mode == GRAPH_TRAINING && i == 0; /* any NaN there fails the step */
        if (!graph->outputs.items[i].is_gradient)
            marks[graph->outputs.items[i].node->id] |= is_loss ? FORWARD : FORWARD | SHOWN;
    }
    for (size_t id = graph->nodes.count; id-- > 0;) {
        const struct node *node = graph->nodes.items[id];
        bool shows = tells_groups_apart(node) || (marks[id] & SHOWN && !mixes_channels(node));
        for (int i = 0; marks[id] & FORWARD && i < node->n_inputs; i++)
            marks[node->inputs[i]->id] |= shows ? FORWARD | SHOWN : FORWARD;
        if (marks[id] & SHOWN && has_wide_groups(node))
            marks[node_under_views(node->inputs[1])->id] |= SEPARATE_WEIGHT;
    }
    bool *separate = allocate(graph->nodes.count, sizeof *separate);
    FOR_NODES (node, graph)
        separate[node->id] =
            has_wide_groups(node) && marks[node_under_views(node->inputs[1])->id] & SEPARATE_WEIGHT;
    free(marks);
    return separate;
}
