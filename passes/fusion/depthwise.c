#include "passes/fusion/depthwise.h"

/* The epilogue's code is repeated for each pixel of a tile. */
enum { MOST_EPILOGUE_OPERATIONS = 48 };

bool is_tiled_depthwise(const struct node *node)
{
    if (op_table[node->op].attributes != ATTRIBUTES_CONV || !node->in_loop_kernel ||
        node->type.dtype == DTYPE_F64)
        return false;
    const struct conv_attributes *conv = &node->attributes.conv;
    /* With both a stride and a dilation, the taps that meet a pixel of dx follow no simple pattern. */
    for (int axis = 0; node->op == OP_CONV_DATA && axis < 2; axis++)
        if (conv->stride[axis] > 1 && conv->dilation[axis] > 1)
            return false;
    return conv->groups > 1 && (node->op == OP_CONV_FILTER ? node : node->inputs[1])->type.dims[1] == 1;
}

/* A sum over each channel's whole image, or over the batch too. */
static bool is_pool(const struct node *conv, const struct node *node, unsigned reduced)
{
    return conv->op != OP_CONV_FILTER && node->op == OP_REDUCE_SUM && dtype_is_float(node->type.dtype) &&
           node->type.dtype != DTYPE_F64 &&
           (reduced == squeeze_axes(&conv->type, 0xC) || reduced == squeeze_axes(&conv->type, 0xD));
}

bool depthwise_takes(const struct group *group, const struct member *member, unsigned reduced,
                     const struct expression *expressions)
{
    const struct expression *expression = &expressions[member->node->id];
    int n_operations = expression->n_operations;
    for (size_t i = 1; i < group->members.count; i++)
        n_operations += expressions[group->members.items[i].node->id].n_operations;
    if (expression->loops || n_operations > MOST_EPILOGUE_OPERATIONS)
        return false;
    if (reduced)
        return !member->phase && is_pool(group->members.items[0].node, member->node, reduced);
    /* A result in another layout is better stored by a tiled transpose. */
    const struct node *node = member->node, *conv = group->members.items[0].node;
    bool crosses = conv->op != OP_CONV_FILTER && type_same_shape(&node->type, &conv->type) &&
                   conv->type.dims[2] * conv->type.dims[3] > 1 && conv->order[3] == 1 && node->order[1] == 1;
    return member->kept_only || (!member->phase && !crosses);
}
