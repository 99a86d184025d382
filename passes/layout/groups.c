/* The groups pass: tensor cores want each group's channels in whole 16-byte words, so this joins neighbouring
 * groups of other widths, under block-diagonal weights. Requires precisions and epilogues.
 *
 *     conv(x [N, 128, H, W], w [128, 4, R, S]) in 32 groups   ->   conv(x, [128, 8, R, S]) in 16 groups
 *
 * Where the groups do not come out even, groups of zeros are added and sliced off again. A filter gradient
 * needs only that, since its kernel takes any width. */
#include "passes/layout/groups.h"

#include "passes/pass.h"
#include "passes/rewrite.h"

enum { MOST_JOINED = 8 };

struct regrouping {
    int64_t groups, joined, padded; /* `padded` groups are joined in sets of `joined` */
};

static struct node *add_groups(struct graph *graph, struct node *x, int axis, struct regrouping plan)
{
    int64_t width = x->type.dims[axis] / plan.groups;
    return build_pad(graph, x, axis, 0, (plan.padded - plan.groups) * width, 0);
}

static struct node *block_diagonal(struct graph *graph, struct node *w, struct regrouping plan)
{
    const int64_t *dims = w->type.dims;
    int64_t filters = dims[0] / plan.groups;
    struct node *sets = build_reshape(
        graph, add_groups(graph, w, 0, plan), 6,
        (int64_t[]){plan.padded / plan.joined, plan.joined, filters, dims[1], dims[2], dims[3]});
    struct node *blocks[MOST_JOINED];
    for (int64_t i = 0; i < plan.joined; i++)
        blocks[i] = build_pad(graph, build_slice(graph, sets, 1, i, 1, 1), 3, i * dims[1],
                              (plan.joined - 1 - i) * dims[1], 0);
    return build_reshape(graph, build_concat(graph, blocks, (int)plan.joined, 1), 4,
                         (int64_t[]){plan.padded * filters, plan.joined * dims[1], dims[2], dims[3]});
}

static struct regrouping plan_regrouping(const struct node *node)
{
    bool is_filter = node->op == OP_CONV_FILTER;
    const struct type *w = is_filter ? &node->type : &node->inputs[1]->type;
    int64_t groups = node->attributes.conv.groups, word = 16 / (int64_t)dtype_size(node->type.dtype),
            joined = 1;
    while (w->dims[0] / groups * joined % word || w->dims[1] * joined % word)
        joined *= 2;
    return (struct regrouping){groups, is_filter ? 1 : joined, round_up(groups, joined)};
}

static bool can_grow(const struct node *node)
{
    bool fits = type_count(&node->type) <= MAX_ELEMENTS / (2 * MOST_JOINED);
    for (int i = 0; i < node->n_inputs; i++)
        fits &= type_count(&node->inputs[i]->type) <= MAX_ELEMENTS / (2 * MOST_JOINED);
    return fits;
}

struct node *regroup(struct graph *graph, struct node *node, const struct pass_context *context)
{
    bool is_filter = node->op == OP_CONV_FILTER;
    if (op_table[node->op].attributes != ATTRIBUTES_CONV || node->attributes.conv.groups == 1 ||
        node->in_loop_kernel || !wants_whole_words(node, context) || !can_grow(node) ||
        (is_filter ? node : node->inputs[1])->type.dims[1] == 1)
        return NULL;
    struct regrouping plan = plan_regrouping(node);
    if (plan.joined == 1 && plan.padded == plan.groups)
        return NULL;
    struct node *operands[MOST_FUSED_INPUTS];
    for (int i = 0; i < node->n_inputs; i++)
        operands[i] = i == 1 && !is_filter
                          ? block_diagonal(graph, node->inputs[i], plan)
                          : add_groups(graph, node->inputs[i], node->inputs[i]->type.rank > 1, plan);
    union attributes attributes = node->attributes;
    attributes.conv.groups = plan.padded / plan.joined;
    attributes.conv.joined = plan.joined > 1 ? plan.joined : 0;
    struct type type = node->type;
    type.dims[!is_filter] = type.dims[!is_filter] / plan.groups * plan.padded;
    struct node *whole = rebuild(graph, node, operands, node->n_inputs, &attributes, &type);
    if (!library_accepts(whole, context))
        return NULL;
    node_explain(graph, whole, "%lld groups became %lld, whose widths suit the tensor cores",
                 (long long)plan.groups, (long long)attributes.conv.groups);
    return build_slice(graph, whole, !is_filter, 0, node->type.dims[!is_filter], 1);
}

static struct node *regroup_node(struct graph *graph, struct node *node, void *context)
{
    return regroup(graph, node, context);
}

bool join_groups(struct graph *graph, const struct pass_context *context)
{
    return graph_rewrite(graph, regroup_node, (void *)context);
}
