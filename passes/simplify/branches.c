/* Adds a parallel branch into a convolution's weights, as structural reparameterisation does. The branch is a
 * batch norm of the same input, or a convolution of it whose taps are among the other's:
 *
 *     conv(x, 3×3) + conv(x, 1×1) + x * scale   ->   conv(x, 3×3, with both added to its centre)
 */
#include "passes/simplify/batch_norm.h"

#include "passes/rewrite.h"

/* Which operand is an image that the node scales or shifts by a constant for each channel; or -1. */
static int image_operand(const struct node *node)
{
    bool shifts = node->op == OP_ADD || node->op == OP_SUB;
    if (node->n_users > 1 || (!shifts && node->op != OP_MUL && node->op != OP_DIV))
        return -1;
    for (int i = 0; i <= (node->op == OP_ADD || node->op == OP_MUL); i++) {
        struct node *image = node->inputs[i], *constant = node->inputs[1 - i];
        if (type_same_shape(&image->type, &node->type) && image->type.dtype == node->type.dtype &&
            is_channel_constant(constant, 1) && (shifts || is_moderate(constant, node->op)))
            return i;
    }
    return -1;
}

/* `end` scales and shifts `start`. That is `conv` of x, or x itself if there is no `conv`. */
struct branch {
    struct node *x, *conv, *start, *end;
};

static bool match_branch(struct node *end, enum precision pinned, struct branch *branch)
{
    struct node *start = end;
    while (start->layer->pinned == pinned && image_operand(start) >= 0)
        start = start->inputs[image_operand(start)];
    bool convolves = start->op == OP_CONV && has_foldable_weights(start) && start->layer->pinned == pinned;
    *branch = (struct branch){convolves ? start->inputs[0] : start, convolves ? start : NULL, start, end};
    return convolves || start != end; /* a bare residual keeps its own precision, and costs no launch */
}

/* Where along the axis the taps of `inner` begin among those of `outer`, or -1 if they are not all there. */
static int64_t first_shared_tap(const struct branch *outer, const struct branch *inner, int axis)
{
    const struct conv_attributes identity = {.stride = {1, 1}}, *large = &outer->conv->attributes.conv;
    const struct conv_attributes *small = inner->conv ? &inner->conv->attributes.conv : &identity;
    int64_t taps = inner->conv ? inner->conv->inputs[1]->type.dims[2 + axis] : 1;
    int64_t distance = large->before[axis] - small->before[axis], first = distance / large->dilation[axis];
    bool fits = small->stride[axis] == large->stride[axis] && distance % large->dilation[axis] == 0 &&
                (taps == 1 || small->dilation[axis] == large->dilation[axis]) &&
                first + taps <= outer->conv->inputs[1]->type.dims[2 + axis];
    return fits ? first : -1;
}

static bool covers(const struct branch *outer, const struct branch *inner)
{
    return outer->conv && outer->x == inner->x && type_same_shape(&outer->end->type, &inner->end->type) &&
           (!inner->conv || inner->conv->attributes.conv.groups == outer->conv->attributes.conv.groups) &&
           first_shared_tap(outer, inner, 0) >= 0 && first_shared_tap(outer, inner, 1) >= 0;
}

/* The scales from `start` to `end`, and perhaps the shifts, applied to `value` in place of `start`. */
static struct node *apply_chain(struct graph *graph, const struct node *start, const struct node *end,
                                struct node *value, bool shifts)
{
    if (end == start)
        return value;
    int image = image_operand(end) == 1;
    value = apply_chain(graph, start, end->inputs[image], value, shifts);
    return shifts || end->op == OP_MUL || end->op == OP_DIV
               ? build_binary(graph, end->op, value, end->inputs[1 - image])
               : value;
}

/* In the shape of the weights of `outer`, but with the output channels on axis 1, as an image has them. */
static struct node *branch_weights(struct graph *graph, const struct branch *branch,
                                   const struct branch *outer)
{
    const struct type *type = &outer->conv->inputs[1]->type;
    struct node *weights;
    if (branch->conv) {
        weights = build_swap_axes(graph, branch->conv->inputs[1], 0, 1);
    } else {
        struct type groups = {DTYPE_I32, 3, {type->dims[1], type->dims[0] / type->dims[1], type->dims[1]}};
        weights = build_binary(graph, OP_EQUAL, build_iota(graph, &groups, 0), build_iota(graph, &groups, 2));
        weights = build_reshape(graph, build_cast(graph, weights, type->dtype), 4,
                                (int64_t[]){type->dims[1], type->dims[0], 1, 1});
    }
    for (int axis = 2; weights && axis < 4; axis++) {
        int64_t first = first_shared_tap(outer, branch, axis - 2);
        weights =
            build_pad(graph, weights, axis, first, type->dims[axis] - weights->type.dims[axis] - first, 0);
    }
    return apply_chain(graph, branch->start, branch->end, weights, false);
}

struct node *fold_branch(struct graph *graph, const struct node *sum)
{
    struct branch both[2];
    if (sum->type.rank != 4 || !type_count(&sum->type) || sum->inputs[0] == sum->inputs[1] ||
        !match_branch(sum->inputs[0], sum->layer->pinned, &both[0]) ||
        !match_branch(sum->inputs[1], sum->layer->pinned, &both[1]))
        return NULL;
    bool second = !covers(&both[0], &both[1]);
    const struct branch *outer = &both[second], *inner = &both[!second];
    if (!covers(outer, inner) || sum->type.dtype != outer->conv->type.dtype)
        return NULL;
    struct node *weights[2], *shifts[2];
    for (int i = 0; i < 2; i++) {
        weights[i] = branch_weights(graph, &both[i], outer);
        shifts[i] =
            apply_chain(graph, both[i].start, both[i].end, build_scalar(graph, sum->type.dtype, 0), true);
    }
    struct node *joined = build_swap_axes(graph, build_binary(graph, sum->op, weights[0], weights[1]), 0, 1);
    struct node *conv = rebuild(graph, outer->conv, (struct node *[]){outer->x, joined}, 2, NULL, NULL);
    if (!conv)
        return NULL;
    node_absorb_all(graph, conv, inner->conv ? inner->conv : inner->end);
    node_explain(graph, conv, "a parallel branch was added to its weights");
    return build_binary(graph, OP_ADD, conv, build_binary(graph, sum->op, shifts[0], shifts[1]));
}
