#include "passes/rewrite.h"

#include <stdlib.h>
#include <string.h>

/* Rules check n_users only to avoid computing something twice, so an estimate is enough during a sweep. */
static void hand_over(struct node *node, struct node *replacement)
{
    replacement->n_users += node->n_users;
    for (int i = 0; i < node->n_inputs; i++)
        replacement->n_users -= node->inputs[i] == replacement;
    if (!replacement->name && node_class(replacement) != CLASS_LEAF && node_class(node) != CLASS_LEAF)
        replacement->name = node->name;
    replacement->fits_fp16 |= node->fits_fp16;
    if (node->padding > replacement->padding)
        replacement->padding = node->padding, replacement->sizes = node->sizes;
    replacement->source_id = MAX(replacement->source_id, node->source_id);
}

bool graph_rewrite(struct graph *graph, rewrite_rule *rule, void *context)
{
    graph_count_users(graph);
    struct node **old = graph->nodes.items;
    size_t n_old = graph->nodes.count;
    memset(&graph->nodes, 0, sizeof graph->nodes);
    /* A node's id changes when it is appended, so operands are looked up before any is. */
    LIST(int) operand_ids = {0};
    for (size_t i = 0; i < n_old; i++)
        for (int j = 0; j < old[i]->n_inputs; j++)
            LIST_PUSH(operand_ids, old[i]->inputs[j]->id);
    for (size_t i = 0; i < graph->outputs.count; i++)
        LIST_PUSH(operand_ids, graph->outputs.items[i].node->id);

    const struct layer *layer = graph->layer;
    size_t next = 0;
    bool changed = false;
    for (size_t i = 0; i < n_old; i++) {
        struct node *node = old[i];
        for (int j = 0; j < node->n_inputs && next < operand_ids.count; j++)
            node->inputs[j] = old[operand_ids.items[next++]];
        graph->layer = node->layer;
        size_t before = graph->nodes.count;
        struct node *replacement = rule(graph, node, context);
        if (replacement && replacement != node) {
            hand_over(node, replacement);
            old[i] = replacement;
            changed = true;
            continue;
        }
        changed |= graph->nodes.count != before;
        node->id = (int)graph->nodes.count;
        LIST_PUSH(graph->nodes, node);
    }
    for (size_t i = 0; i < graph->outputs.count && next < operand_ids.count; i++)
        graph->outputs.items[i].node = old[operand_ids.items[next++]];
    graph->layer = layer;
    free(operand_ids.items);
    free(old);
    graph_remove_dead(graph);
    return changed;
}

struct node *rebuild(struct graph *graph, const struct node *node, struct node *const *inputs, int n_inputs,
                     const union attributes *attributes, const struct type *given)
{
    struct node *result = graph_add(graph, node->op, inputs, n_inputs,
                                    attributes ? attributes : &node->attributes, given ? given : &node->type);
    if (!result)
        return NULL;
    if (dtype_is_float(result->type.dtype) && node_class(node) != CLASS_VIEW)
        result->type.dtype = node->type.dtype;
    result->layer = node->layer;
    result->name = node->name;
    result->math = node->math;
    result->largest_input = node->largest_input;
    result->input_means = node->input_means;
    result->in_loop_kernel = node->in_loop_kernel;
    result->reasons = node->reasons;
    result->absorbed = node->absorbed;
    return result;
}

struct node *build_copy(struct graph *graph, struct node *x, enum dtype dtype)
{
    if (!x)
        return NULL;
    struct node *copy = x->op == OP_CONSTANT ? rebuild(graph, x, NULL, 0, NULL, NULL)
                                             : graph_add(graph, OP_COPY, &x, 1, NULL, NULL);
    if (copy)
        copy->type.dtype = dtype;
    return copy;
}

struct node *widen(struct node *node)
{
    if (node && dtype_is_half(node->type.dtype))
        node->type.dtype = DTYPE_F32;
    return node;
}

void node_absorb(struct graph *graph, struct node *node, const struct layer *layer)
{
    if (layer == node->layer || (node->absorbed && node->absorbed->layer == layer))
        return;
    node->absorbed =
        arena_copy(&graph->arena, &(struct layer_list){layer, node->absorbed}, sizeof *node->absorbed);
}

void node_absorb_all(struct graph *graph, struct node *node, const struct node *other)
{
    node_absorb(graph, node, other->layer);
    for (const struct layer_list *each = other->absorbed; each; each = each->next)
        node_absorb(graph, node, each->layer);
}

struct node *under_reshapes(struct node *node)
{
    while (node->op == OP_RESHAPE)
        node = node->inputs[0];
    return node;
}

int64_t width_of(const struct node *node)
{
    return node->type.rank ? node->type.dims[node->type.rank - 1] : 1;
}

bool is_weight(const struct node *node)
{
    node = node_under_views(node);
    return node->op == OP_CONSTANT || node_is_live_weight(node);
}

bool is_uniform(const struct node *node, double *value)
{
    node = node_under_views(node);
    if (!is_fixed_constant(node) || type_count(&node->type) != 1)
        return false;
    *value = tensor_float_at(&node->attributes.constant.value, 0);
    return true;
}

bool varies_only_along(const struct node *node, int axis)
{
    for (int i = 0; i < node->type.rank; i++)
        if (i != axis && node->type.dims[i] != 1)
            return false;
    return true;
}

bool is_in_memory_anyway(const struct node *node)
{
    const struct node *base = node_under_views(node);
    return type_count(&base->type) >= type_count(&node->type) &&
           (node_class(base) == CLASS_CONTRACTION || node_class(base) == CLASS_DEDICATED ||
            node_class(base) == CLASS_LEAF || base->n_users > 1);
}

int channel_axis(const struct node *contraction)
{
    return contraction->op == OP_MATMUL ? contraction->type.rank - 1 : 1;
}

bool is_library_call(const struct node *node)
{
    return node_class(node) == CLASS_CONTRACTION && !node->in_loop_kernel;
}

bool runs_alone(const struct node *node)
{
    return is_library_call(node) || node_class(node) == CLASS_DEDICATED;
}

bool node_multiplies(const struct node *node)
{
    return node_class(node) == CLASS_CONTRACTION || node->op == OP_RECURRENT;
}

static double conv_flops(const struct type *y, const struct type *w)
{
    return 2.0 * (double)type_count(y) * (double)(w->dims[1] * w->dims[2] * w->dims[3]);
}

double node_flops(const struct node *node)
{
    if (!node_multiplies(node))
        return 0;
    const struct type *a = &node->inputs[0]->type, *b = &node->inputs[1]->type;
    switch (node->op) {
    case OP_RECURRENT: return 2.0 * (double)(a->dims[0] * a->dims[1]) * (double)type_count(b);
    case OP_CONV: return conv_flops(&node->type, b);
    case OP_CONV_DATA: return conv_flops(a, b);
    case OP_CONV_FILTER: return conv_flops(b, &node->type);
    case OP_MATMUL: return 2.0 * (double)type_count(&node->type) * (double)a->dims[a->rank - 1];
    case OP_ATTENTION_BACKWARD:
        return 2.0 * (double)(3 * type_count(a) + 2 * type_count(&node->inputs[3]->type)) *
               (double)b->dims[2];
    default: return 2.0 * (double)(type_count(a) + type_count(&node->type)) * (double)b->dims[2];
    }
}

bool *find_contraction_feeders(const struct graph *graph)
{
    bool *feeds = allocate(graph->nodes.count, sizeof *feeds);
    for (size_t id = graph->nodes.count; id-- > 0;) {
        const struct node *node = graph->nodes.items[id];
        for (int i = 0; i < node->n_inputs; i++)
            feeds[node->inputs[i]->id] |= feeds[id] || node_class(node) == CLASS_CONTRACTION;
    }
    return feeds;
}
