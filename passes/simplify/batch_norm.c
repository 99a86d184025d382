/* The fold-batch-norm pass: moves constant per-channel scales and shifts into the conv or matmul before them.
 * Requires folded constants. An inference batch norm is the usual case:
 *
 *     (conv(x, w) + b) * scale + shift   ->   conv(x, w * scale) + (b * scale + shift)
 *
 * A parallel branch goes into the weights too, as in structural reparameterisation. It is a batch norm of the
 * same input, or a convolution of it whose taps are among the other's:
 *
 *     conv(x, 3×3) + conv(x, 1×1) + x * scale   ->   conv(x, 3×3, with both added to its centre)
 */
#include "passes/pass.h"
#include "passes/rewrite.h"

/* A contraction with constant weights, and the constant that is added to it, if any. */
struct affine {
    struct node *contraction, *shift;
};

static bool is_channel_constant(const struct node *node, int axis)
{
    if (node->op != OP_CONSTANT || !varies_only_along(node, axis))
        return false;
    struct tensor_range range = tensor_range(&node->attributes.constant.value);
    return !range.has_nan && !range.has_infinity;
}

static bool has_foldable_weights(const struct node *node)
{
    bool weighted = node->op == OP_CONV || node->op == OP_MATMUL ||
                    (node->op == OP_CONV_DATA && node->attributes.conv.groups == 1);
    return weighted && node->n_inputs == 2 && node->inputs[1]->op == OP_CONSTANT && node->n_users <= 1;
}

static bool match_affine(struct node *node, struct affine *affine)
{
    *affine = (struct affine){node, NULL};
    for (int i = 0; node->op == OP_ADD && node->n_users <= 1 && i < 2; i++)
        if (has_foldable_weights(node->inputs[i]) &&
            is_channel_constant(node->inputs[1 - i], channel_axis(node->inputs[i])))
            *affine = (struct affine){node->inputs[i], node->inputs[1 - i]};
    return has_foldable_weights(affine->contraction) &&
           type_same_shape(&affine->contraction->type, &node->type);
}

static struct node *scale_weights(struct graph *graph, struct node *contraction, enum op op,
                                  struct node *scale)
{
    struct node *weights = contraction->inputs[1];
    int64_t dims[MAX_RANK] = {1, 1, 1, 1, 1, 1, 1, 1};
    dims[contraction->op == OP_CONV        ? 0
         : contraction->op == OP_CONV_DATA ? 1
                                           : weights->type.rank - 1] = type_count(&scale->type);
    weights = build_binary(graph, op, weights, build_reshape(graph, scale, weights->type.rank, dims));
    struct node *scaled =
        rebuild(graph, contraction, (struct node *[]){contraction->inputs[0], weights}, 2, NULL, NULL);
    if (scaled)
        node_absorb(graph, scaled, graph->layer);
    return scaled;
}

/* Whether the scaled weights stay far inside FP32's range. */
static bool is_moderate(const struct node *scale, enum op op)
{
    struct tensor_range range = tensor_range(&scale->attributes.constant.value);
    if (op == OP_MUL)
        return range.largest < 1e12 && range.largest > 1e-12;
    return type_count(&scale->type) == 1 && range.largest < 1e12 && range.largest > 1e-12;
}

static struct node *fold_into(struct graph *graph, struct node *node, struct affine affine,
                              struct node *constant)
{
    if (node->op == OP_ADD || node->op == OP_SUB) {
        if (!affine.shift)
            return node->op == OP_ADD ? NULL
                                      : build_binary(graph, OP_ADD, affine.contraction,
                                                     build_unary(graph, OP_NEG, constant));
        return build_binary(graph, OP_ADD, affine.contraction,
                            build_binary(graph, node->op, affine.shift, constant));
    }
    if (!is_moderate(constant, node->op))
        return NULL;
    struct node *scaled = scale_weights(graph, affine.contraction, node->op, constant);
    return affine.shift
               ? build_binary(graph, OP_ADD, scaled, build_binary(graph, node->op, affine.shift, constant))
               : scaled;
}

/* ---- Parallel branches ---- */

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

/* The branch's scales, and perhaps its shifts, applied to `value` in place of its start. */
static struct node *apply_branch(struct graph *graph, struct branch branch, struct node *value, bool shifts)
{
    struct node *node = branch.end;
    if (node == branch.start)
        return value;
    int image = image_operand(node) == 1;
    branch.end = node->inputs[image];
    value = apply_branch(graph, branch, value, shifts);
    return shifts || node->op == OP_MUL || node->op == OP_DIV
               ? build_binary(graph, node->op, value, node->inputs[1 - image])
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
    return apply_branch(graph, *branch, weights, false);
}

static struct node *fold_branch(struct graph *graph, const struct node *sum)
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
        shifts[i] = apply_branch(graph, both[i], build_scalar(graph, sum->type.dtype, 0), true);
    }
    struct node *joined = build_swap_axes(graph, build_binary(graph, sum->op, weights[0], weights[1]), 0, 1);
    struct node *conv = rebuild(graph, outer->conv, (struct node *[]){outer->x, joined}, 2, NULL, NULL);
    if (!conv)
        return NULL;
    node_absorb(graph, conv, (inner->conv ? inner->conv : inner->end)->layer);
    for (const struct layer_list *each = inner->conv ? inner->conv->absorbed : NULL; each; each = each->next)
        node_absorb(graph, conv, each->layer);
    node_explain(graph, conv, "a parallel branch was added to its weights");
    return build_binary(graph, OP_ADD, conv, build_binary(graph, sum->op, shifts[0], shifts[1]));
}

static struct node *fold_node(struct graph *graph, struct node *node, void *context)
{
    (void)context;
    bool commutes = node->op == OP_ADD || node->op == OP_MUL;
    if (!commutes && node->op != OP_SUB && node->op != OP_DIV)
        return NULL;
    for (int i = 0; i <= commutes; i++) {
        struct affine affine;
        struct node *constant = node->inputs[1 - i];
        if (match_affine(node->inputs[i], &affine) &&
            is_channel_constant(constant, channel_axis(affine.contraction)) &&
            type_same_shape(&node->type, &affine.contraction->type) &&
            node->type.dtype == affine.contraction->type.dtype &&
            node->layer->pinned == affine.contraction->layer->pinned)
            return fold_into(graph, node, affine, constant);
    }
    return node->op == OP_ADD || node->op == OP_SUB ? fold_branch(graph, node) : NULL;
}

bool fold_batch_norm(struct graph *graph, const struct pass_context *context)
{
    bool changed = false;
    while (pass_enabled(context, "fold") && !graph->error[0] && graph_rewrite(graph, fold_node, NULL)) {
        fold_constants(graph, context);
        changed = true;
    }
    return changed;
}
