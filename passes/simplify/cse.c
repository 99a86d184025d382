/* Common subexpression elimination (CSE): nodes with the same operation, operands, type and decisions become
 * one. Several passes end with it. Requires nothing.
 *
 *     exp(x) + exp(x)   ->   e + e, where e = exp(x)
 */
#include "base/map.h"
#include "passes/pass.h"
#include "passes/rewrite.h"

static void append_key(struct text *key, const struct graph *graph, const struct node *node)
{
    int64_t head[] = {node->op, node->type.dtype, node->type.rank, node->math, node->layer->pinned};
    text_append(key, head, sizeof head);
    text_append(key, node->type.dims, sizeof node->type.dims);
    text_append(key, node->order, sizeof node->order);
    text_append(key, node->inputs, (size_t)node->n_inputs * sizeof(struct node *));
    const struct tensor *value = &node->attributes.constant.value;
    if (node->op != OP_CONSTANT) {
        if (op_table[node->op].attributes != ATTRIBUTES_NONE)
            text_append(key, &node->attributes, sizeof node->attributes);
        return;
    }
    text_append(key, &value->type.dtype, sizeof value->type.dtype);
    int64_t base = recipe_base(graph, node); /* equal weights need not stay equal */
    text_append(key, &base, sizeof base);
    if (type_count(&node->type) <= 4096 && tensor_is_packed(value) && !node->name && !base) {
        text_append(key, tensor_hold(value).data, type_bytes(&value->type));
        tensor_release(value);
    } else {
        text_append(key, &value->data, sizeof value->data);
        text_append(key, value->strides, (size_t)value->type.rank * sizeof value->strides[0]);
    }
}

static struct node *first_equal_node(struct graph *graph, struct node *node, void *seen)
{
    if (node->op == OP_INPUT || node->op == OP_STATE)
        return NULL;
    struct text key = {0};
    append_key(&key, graph, node);
    void **slot = map_slot(seen, key.bytes, key.length);
    text_release(&key);
    if (!*slot)
        *slot = node;
    return *slot;
}

bool eliminate_common_subexpressions(struct graph *graph, const struct pass_context *context)
{
    (void)context;
    struct map seen = {0};
    bool changed = graph_rewrite(graph, first_equal_node, &seen);
    map_release(&seen);
    return changed;
}
