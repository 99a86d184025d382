/* Whether a value can be infinite. A norm turns an infinity into NaN, so most of a network's values cannot.
 */
#include "ir/extents/padding.h"

#include <math.h>

enum { NODE_BUDGET = 200, NORM_DEPTH = 12 };

/* Whether the node is made from a sum of something that x gives, and then a root of that. */
static bool measures(const struct node *node, const struct node *x, bool has_root, bool has_sum, int depth)
{
    if (node == x)
        return has_sum;
    has_root |= node->op == OP_SQRT || node->op == OP_RSQRT;
    has_sum |= has_root && (node->op == OP_MEAN || node->op == OP_REDUCE_SUM);
    for (int i = 0; depth && node_class(node) != CLASS_CONTRACTION && i < node->n_inputs; i++)
        if (measures(node->inputs[i], x, has_root, has_sum, depth - 1))
            return true;
    return false;
}

static bool is_spelled_norm(const struct node *node)
{
    for (int i = 0; i < (node->op == OP_MUL ? 2 : node->op == OP_DIV); i++)
        if (measures(node->inputs[!i], node->inputs[i], false, false, NORM_DEPTH))
            return true;
    return false;
}

static bool reaches_infinity(const struct node *node, int *budget)
{
    if (!dtype_is_float(node->type.dtype) || is_spelled_norm(node))
        return false;
    switch (node->op) {
    case OP_CONSTANT:
        return (!node->name || type_count(&node->type) == 1) && node->attributes.constant.value.data &&
               tensor_range(&node->attributes.constant.value).has_infinity;
    case OP_STATE:
    case OP_INPUT: return !node_is_live_weight(node);
    case OP_NORMALIZE:
    case OP_SOFTMAX:
    case OP_SIGMOID:
    case OP_TANH:
    case OP_ERF:
    case OP_SIN:
    case OP_COS:
    case OP_RANDOM: return false;
    case OP_DIV:
        if (node_under_views(node->inputs[1])->op != OP_CONSTANT)
            return true;
        break;
    case OP_PAD:
        if (isinf(node->attributes.pad.value))
            return true;
        break;
    case OP_COPY:
    case OP_CAST:
    case OP_DETACH:
    case OP_DEQUANTIZE:
    case OP_NEG:
    case OP_ADD:
    case OP_SUB:
    case OP_MUL:
    case OP_RELU:
    case OP_GELU:
    case OP_GELU_TANH:
    case OP_WHERE:
    case OP_CONCAT:
    case OP_GATHER:
    case OP_MATMUL:
    case OP_CONV: break;
    default:
        if (node_class(node) != CLASS_VIEW)
            return true;
    }
    bool reaches = --*budget <= 0;
    for (int i = 0; !reaches && i < node->n_inputs; i++)
        reaches = reaches_infinity(node->inputs[i], budget);
    return reaches;
}

bool may_be_infinite(const struct node *node)
{
    return node && reaches_infinity(node, &(int){NODE_BUDGET});
}
