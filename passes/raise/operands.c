/* Gives an attention its operands in their smallest form.
 *
 *     keys and values that are repeated for a group of query heads   ->   one head for each group
 *     a bias that repeats along an axis, or every few batch entries  ->   one repeat of it
 *     a bias that is a causal mask, or all zeros                     ->   the flag, or nothing
 *     a bias that hides later keys and others                        ->   also the flag, which skips tiles
 */
#include "passes/raise/raise.h"

#include <string.h>

enum { QUERY, KEY, VALUE };

/* What a tensor of heads was before each was repeated, in any shape; or else that tensor. */
static struct node *unrepeated_heads(struct node *heads)
{
    struct node *repeated = under_reshapes(heads);
    if (repeated->op != OP_BROADCAST)
        return heads;
    struct node *once = repeated->inputs[0];
    int64_t group = type_count(&heads->type) / type_count(&once->type), inner = 1;
    int axis = repeated->type.rank - 1;
    for (; axis > 0 && once->type.dims[axis] == repeated->type.dims[axis]; axis--)
        inner *= repeated->type.dims[axis];
    bool fits = once->type.rank == repeated->type.rank && repeated->type.dims[axis] == group &&
                inner == heads->type.dims[2] * heads->type.dims[3] && heads->type.dims[1] % group == 0;
    return fits ? once : heads;
}

static void group_heads(struct graph *graph, struct node **operands)
{
    struct node *once[] = {[KEY] = unrepeated_heads(operands[KEY]), unrepeated_heads(operands[VALUE])};
    int64_t group = type_count(&operands[KEY]->type) / type_count(&once[KEY]->type);
    if (group == 1 || group != type_count(&operands[VALUE]->type) / type_count(&once[VALUE]->type))
        return;
    for (int i = KEY; i <= VALUE; i++) {
        const int64_t *dims = operands[i]->type.dims;
        operands[i] =
            build_reshape(graph, once[i], 4, (int64_t[]){dims[0], dims[1] / group, dims[2], dims[3]});
    }
}

struct node *shrink_attention_operands(struct graph *graph, struct node *node)
{
    for (int i = 0; i < node->n_inputs; i++)
        if (!type_count(&node->inputs[i]->type))
            return NULL;
    if (attention_offset_index(node)) /* it is in its final form */
        return NULL;
    struct node *operands[5];
    int count = node->n_inputs, bias = attention_bias_index(node);
    union attributes attributes = node->attributes;
    memcpy(operands, node->inputs, (size_t)count * sizeof(struct node *));
    group_heads(graph, operands);
    if (bias && operands[bias]->type.rank == 4) {
        operands[bias] = without_repeats(graph, first_period(graph, operands[bias]));
        enum mask_kind kind = operands[bias] ? mask_kind(operands[bias]) : MASK_OTHER;
        attributes.attention.causal |=
            kind == MASK_CAUSAL || (operands[bias] && hides_later_keys(operands[bias]));
        if (kind != MASK_OTHER)
            operands[bias] = operands[--count];
    }
    bool same = attributes.attention.causal == node->attributes.attention.causal && count == node->n_inputs &&
                !memcmp(operands, node->inputs, (size_t)count * sizeof(struct node *));
    return same ? NULL : rebuild(graph, node, operands, count, &attributes, NULL);
}
