#include "passes/precision/saturation.h"

#include "passes/rewrite.h"

#include <stdlib.h>

struct value {
    int growth;            /* 1 if it grows with the inputs, and -1 if it shrinks, as a norm's factor does */
    bool is_deep;          /* behind a contraction */
    bool is_own_gate;      /* the sigmoid of a SiLU, which is a ReLU for large values */
    enum saturation meets; /* what a contraction in its place would do */
};

static bool saturates(const struct node *node, int operand)
{
    return node->op == OP_TANH || node->op == OP_SIGMOID || node->op == OP_SIN || node->op == OP_COS ||
           node->op == OP_RECURRENT || (node->op == OP_ATTENTION && operand < 2);
}

static int growth_of(const struct node *node, const struct value *values)
{
    if (!dtype_is_float(node->type.dtype) || node->op == OP_ERF || node->op == OP_EXP)
        return 0;
    if (!node->n_inputs)
        return node->op == OP_INPUT;
    int first = values[node->inputs[0]->id].growth, most = -1;
    if (node->op == OP_MUL || node->op == OP_DIV) {
        int sum = first + values[node->inputs[1]->id].growth * (node->op == OP_MUL ? 1 : -1);
        return (sum > 0) - (sum < 0);
    }
    for (int i = 0; i < node->n_inputs; i++)
        most = MAX(most, saturates(node, i) ? 0 : values[node->inputs[i]->id].growth);
    return node->op == OP_RSQRT ? -first : most;
}

enum saturation *find_saturating_layers(const struct graph *graph)
{
    struct value *values = allocate(graph->nodes.count, sizeof *values);
    FOR_NODES (node, graph) {
        values[node->id].growth = growth_of(node, values);
        for (int i = 0; i < node->n_inputs; i++) {
            const struct node *operand = node->inputs[i];
            values[node->id].is_deep |= values[operand->id].is_deep || node_multiplies(operand);
            values[operand->id].is_own_gate |=
                node->op == OP_MUL && operand->op == OP_SIGMOID && operand->inputs[0] == node->inputs[!i];
        }
    }
    enum saturation *layers = allocate(graph->nodes.count, sizeof *layers);
    for (size_t id = graph->nodes.count; id-- > 0;) {
        const struct node *node = graph->nodes.items[id];
        enum saturation meets = values[id].growth > 0 ? values[id].meets : SATURATES_NOT;
        if (node_class(node) == CLASS_CONTRACTION && meets) {
            layers[id] = values[id].is_deep ? SATURATES_IN_CHAIN : meets;
            meets = SATURATES_IN_CHAIN;
        }
        for (int i = 0; i < node->n_inputs && !values[id].is_own_gate; i++) {
            struct value *operand = &values[node->inputs[i]->id];
            operand->meets = MAX(operand->meets, saturates(node, i) ? SATURATES_ALONE : meets);
        }
    }
    free(values);
    return layers;
}
