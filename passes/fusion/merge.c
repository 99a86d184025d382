/* The merge pass: horizontal fusion. Matmuls of one tensor with several constant weights become one wider
 * matmul, as a transformer's query, key and value do. Requires folded constants and epilogues.
 *
 *     q = matmul(x, a), k = matmul(x, b)   ->   q and k are slices of matmul(x, concat(a, b))
 */
#include "base/map.h"
#include "passes/decoding/narrow_weight.h"
#include "passes/pass.h"
#include "passes/rewrite.h"

#include <stdlib.h>

enum { MOST_MEMBERS = 16 };

struct family {
    struct node members[MOST_MEMBERS];         /* copies, taken before the sweep */
    struct narrow_weight narrow[MOST_MEMBERS]; /* their weights, if those are quantised */
    int n_members, n_done;
    int64_t width, columns_done;
    struct node *merged;
};

/* Whole groups of eight columns keep every slice aligned. */
static bool can_merge(const struct node *node, struct narrow_weight *narrow)
{
    if (node->op != OP_MATMUL || node->in_loop_kernel || node->attributes.matmul.epilogue.has_residual ||
        node->inputs[1]->type.rank != 2 || width_of(node) % 8)
        return false;
    for (int i = 1 + find_narrow_weight(node->inputs[1], narrow); i < node->n_inputs; i++)
        if (node->inputs[i]->op != OP_CONSTANT)
            return false;
    return true;
}

static struct node *join_operand(struct graph *graph, const struct family *family, int index)
{
    if (index == 1 && family->narrow->values)
        return join_narrow_weights(graph, family->narrow, family->n_members,
                                   family->members->inputs[1]->type.dtype);
    struct node *parts[MOST_MEMBERS];
    for (int i = 0; i < family->n_members; i++) /* a later member's constant is not yet in the new list */
        parts[i] = rebuild(graph, family->members[i].inputs[index], NULL, 0, NULL, NULL);
    return build_concat(graph, parts, family->n_members, -1);
}

static struct node *merge_node(struct graph *graph, struct node *node, void *families)
{
    struct family *family = ((struct family **)families)[node->id];
    if (!family || family->n_members < 2)
        return NULL;
    if (!family->n_done++) {
        struct node *operands[3] = {node->inputs[0]};
        for (int i = 1; i < node->n_inputs; i++)
            operands[i] = join_operand(graph, family, i);
        family->merged = rebuild(graph, node, operands, node->n_inputs, NULL, NULL);
        if (family->merged)
            node_explain(graph, family->merged, "%d matmuls of one tensor were merged", family->n_members);
    }
    if (!family->merged)
        return NULL;
    node_absorb(graph, family->merged, node->layer);
    family->columns_done += width_of(node);
    return build_slice(graph, family->merged, -1, family->columns_done - width_of(node), width_of(node), 1);
}

static bool has_room(const struct family *family, const struct node *node)
{
    int64_t rows = MAX(type_count(&node->type) / width_of(node), node->inputs[1]->type.dims[0]);
    return family->n_members < MOST_MEMBERS && rows * (family->width + width_of(node)) <= MAX_ELEMENTS;
}

bool merge_matmuls(struct graph *graph, const struct pass_context *context)
{
    if (!pass_enabled(context, "fold"))
        return false;
    struct family **families = allocate(graph->nodes.count, sizeof(struct family *));
    struct map open = {0};
    FOR_NODES (node, graph) {
        struct narrow_weight narrow;
        if (!can_merge(node, &narrow))
            continue;
        const struct contraction_epilogue *epilogue = &node->attributes.matmul.epilogue;
        int64_t key[] = {node->inputs[0]->id,  node->math,
                         epilogue->has_bias,   epilogue->activation,
                         narrow.group,         narrow.zero,
                         narrow.zeros != NULL, narrow.values ? narrow.values->type.dtype : 0};
        void **slot = map_slot(&open, key, sizeof key);
        if (!*slot || !has_room(*slot, node))
            *slot = arena_allocate(&open.keys, 1, sizeof(struct family));
        struct family *family = families[node->id] = *slot;
        family->narrow[family->n_members] = narrow;
        family->members[family->n_members++] = *node;
        family->width += width_of(node);
    }
    bool changed = graph_rewrite(graph, merge_node, families);
    map_release(&open);
    free(families);
    return changed;
}
