#include "passes/precision/masks.h"

#include "ir/counts.h"
#include "passes/bias_size.h"
#include "passes/legalize/attention.h"
#include "passes/rewrite.h"

static bool magnifies_bf16(double bias)
{
    return bias >= bf16_magnifying_bias && bias < erasing_bias;
}

const char *mask_obstacle(const struct graph *graph, const struct pass_context *context)
{
    bool magnifies = false, is_unknown = false, is_learnt = false;
    FOR_NODES (node, graph) {
        if (op_table[node->op].attributes != ATTRIBUTES_ATTENTION || !attention_bias_index(node))
            continue;
        const struct node *bias = node->inputs[attention_bias_index(node)];
        struct bias_size size = attention_bias_size(node);
        double seen = context->ranges && bias->op != OP_CONSTANT ? context->ranges[bias->id].magnitude : 0;
        magnifies |= magnifies_bf16(size.largest) || magnifies_bf16(seen);
        is_unknown |= size.is_given && seen < masking_bias;
        is_learnt |= node->attributes.attention.has_bias_gradient; /* and so no plain mask */
    }
    if (pass_agree(context, "a mask magnifies", 0, 0, magnifies))
        return "an attention's mask of 2e6 to 5e8 would magnify BF16's errors; use a bool mask or -1e9";
    if (pass_agree(context, "a mask may magnify", 0, 0, is_unknown && !is_learnt))
        return "an input may hold an attention's mask of 2e6 to 5e8, which would magnify BF16's errors; use "
               "a bool mask, or give a sample that hides a key";
    return NULL;
}

struct refusal {
    const struct node *verdict; /* what a training step's updates wait for; NULL if there are none */
    struct node *passed;        /* whether the masks so far have */
};

static struct node *require_harmless_rows(struct graph *graph, struct node *node, void *context)
{
    struct refusal *refusal = context;
    if (node == refusal->verdict && refusal->passed) {
        struct node *verdict = rebuild(graph, node, node->inputs, node->n_inputs, NULL, NULL);
        return build_binary(graph, OP_AND, verdict, refusal->passed);
    }
    if (node->op != OP_ATTENTION || !attention_bias_index(node) || !attention_bias_size(node).is_given)
        return NULL;
    struct node *size = build_unary(graph, OP_ABS, build_mask_maxima(graph, node));
    struct node *holds =
        build_binary(graph, OP_EQUAL, build_with_scalar(graph, OP_LESS, size, bf16_magnifying_bias),
                     build_with_scalar(graph, OP_LESS, size, erasing_bias));
    const char *message =
        "an attention's mask of 2e6 to 5e8 covers a whole row, which would magnify BF16's errors; "
        "use a bool mask, -inf or -1e9, or compile with this batch as the sample";
    struct node **kept = refusal->verdict ? &refusal->passed : &node->inputs[attention_bias_index(node)];
    *kept = build_required(graph, *kept ? *kept : build_integer(graph, DTYPE_BOOL, 1), holds, message);
    return NULL;
}

void refuse_magnifying_rows(struct graph *graph)
{
    size_t n_results = graph_count_results(graph);
    const struct node *update = graph->mode == GRAPH_TRAINING && n_results < graph->outputs.count
                                    ? graph->outputs.items[n_results].node
                                    : NULL;
    struct refusal refusal = {update && update->op == OP_WHERE ? update->inputs[0] : NULL};
    graph_rewrite(graph, require_harmless_rows, &refusal);
}
