/* The simplify pass: algebraic simplification and CSE, repeated until nothing changes. Requires folded
 * constants.
 *
 *     x * 1 + 0                    ->   x
 *     transpose(transpose(x))      ->   one transpose, or x
 *     conv(pad(x, zeros), w)       ->   conv(x, w) with that padding
 *     concat(x[:4], x[4:], c)      ->   concat(x, c)
 *     concat(a, b, c)              ->   concat(ab, c), where ab = concat(a, b) exists already
 */
#include "base/map.h"
#include "passes/pass.h"
#include "passes/rewrite.h"
#include "passes/simplify/views.h"

#include <stdlib.h>
#include <string.h>

static bool is_value(const struct node *node, double wanted)
{
    double value;
    return is_uniform(node, &value) && value == wanted;
}

/* `operand` if it has the node's shape and type, and so can replace it; else NULL. */
static struct node *stand_in(const struct node *node, struct node *operand)
{
    return type_same_shape(&node->type, &operand->type) && node->type.dtype == operand->type.dtype ? operand
                                                                                                   : NULL;
}

static struct node *simplify_power(struct graph *graph, struct node *node)
{
    struct node *x = stand_in(node, node->inputs[0]);
    double exponent;
    if (!x || !is_uniform(node->inputs[1], &exponent))
        return NULL;
    if (exponent == 2 || exponent == 3) {
        struct node *square = build_binary(graph, OP_MUL, x, x);
        return exponent == 2 ? square : build_binary(graph, OP_MUL, square, x);
    }
    return exponent == 1 ? x : NULL;
}

static struct node *simplify_arithmetic(struct graph *graph, struct node *node)
{
    struct node *a = node->inputs[0], *b = node->inputs[node->n_inputs - 1];
    double value;
    switch (node->op) {
    case OP_ADD: return is_value(b, 0) ? stand_in(node, a) : is_value(a, 0) ? stand_in(node, b) : NULL;
    case OP_MUL: return is_value(b, 1) ? stand_in(node, a) : is_value(a, 1) ? stand_in(node, b) : NULL;
    case OP_SUB: return is_value(b, 0) ? stand_in(node, a) : NULL;
    case OP_DIV: return is_value(b, 1) ? stand_in(node, a) : NULL;
    case OP_POW: return simplify_power(graph, node);
    case OP_MAXIMUM: return is_value(b, 0) && stand_in(node, a) ? build_unary(graph, OP_RELU, a) : NULL;
    case OP_RELU: return a->op == OP_RELU ? a : NULL;
    case OP_NEG:
    case OP_NOT: return a->op == node->op ? stand_in(node, a->inputs[0]) : NULL;
    case OP_CAST: return dtype_is_half(node->type.dtype) ? NULL : stand_in(node, a);
    case OP_WHERE: return is_uniform(a, &value) ? stand_in(node, node->inputs[value != 0 ? 1 : 2]) : NULL;
    default: return NULL;
    }
}

/* Merges zero padding into the convolution that reads it. A pool cannot take it: its own padding is ignored,
 * where explicit zeros would count. */
static struct node *absorb_padding(struct graph *graph, struct node *conv)
{
    const struct node *pad = conv->inputs[0];
    if (pad->op != OP_PAD || pad->attributes.pad.value != 0 || conv->n_inputs != 2)
        return NULL;
    union attributes attributes = conv->attributes;
    for (int axis = 0; axis < 4; axis++) {
        int64_t before = pad->attributes.pad.before[axis], after = pad->attributes.pad.after[axis];
        if (before < 0 || after < 0 || (axis < 2 && (before || after)))
            return NULL;
        if (axis >= 2) {
            attributes.conv.before[axis - 2] += before;
            attributes.conv.after[axis - 2] += after;
        }
    }
    return rebuild(graph, conv, (struct node *[]){pad->inputs[0], conv->inputs[1]}, 2, &attributes, NULL);
}

static void **concat_slot(struct map *concats, const struct node *node, int n_parts)
{
    struct text key = {0};
    text_append(&key, &node->attributes.axis, sizeof node->attributes.axis);
    text_append(&key, node->inputs, (size_t)n_parts * sizeof(struct node *));
    void **slot = map_slot(concats, key.bytes, key.length);
    text_release(&key);
    return slot;
}

/* How many of the parts, from the first on, are slices that put one tensor together again along the axis. */
static int count_pieces(struct node *const *parts, int n_parts, int64_t axis)
{
    const struct node *whole = parts[0]->op == OP_SLICE ? parts[0]->inputs[0] : NULL;
    int64_t covered = 0;
    for (int i = 0; i < n_parts && parts[i]->op == OP_SLICE && parts[i]->inputs[0] == whole; i++) {
        for (int other = 0; other < whole->type.rank; other++)
            if (parts[i]->attributes.slice.step[other] != 1 ||
                (other == axis ? parts[i]->attributes.slice.start[axis] != covered
                               : parts[i]->type.dims[other] != whole->type.dims[other]))
                return 0;
        covered += parts[i]->type.dims[axis];
        if (covered == whole->type.dims[axis])
            return i + 1;
    }
    return 0;
}

/* The tensor can then be written straight into the concatenation. */
static struct node *join_pieces(struct graph *graph, const struct node *concat)
{
    LIST(struct node *) parts = {0};
    for (int i = 0; i < concat->n_inputs;) {
        int count = count_pieces(concat->inputs + i, concat->n_inputs - i, concat->attributes.axis);
        LIST_PUSH(parts, count ? concat->inputs[i]->inputs[0] : concat->inputs[i]);
        i += MAX(count, 1);
    }
    struct node *joined = (int)parts.count < concat->n_inputs
                              ? rebuild(graph, concat, parts.items, (int)parts.count, NULL, NULL)
                              : NULL;
    free(parts.items);
    return joined;
}

static struct node *simplify_concat(struct graph *graph, struct node *node, struct map *concats)
{
    if (node->n_inputs == 1)
        return stand_in(node, node->inputs[0]);
    struct node *joined = join_pieces(graph, node);
    if (joined)
        return joined;
    struct node *result = node, *start = *concat_slot(concats, node, node->n_inputs - 1);
    if (start)
        result =
            rebuild(graph, node, (struct node *[]){start, node->inputs[node->n_inputs - 1]}, 2, NULL, NULL);
    *concat_slot(concats, node, node->n_inputs) = result;
    return result;
}

/* A window over whole axes, as in global pooling, is a reduction, which has more parallel schedules. */
static struct node *simplify_window(struct graph *graph, struct node *node)
{
    const struct window_attributes *window = &node->attributes.window;
    struct node *x = node->inputs[0];
    int64_t axes = 0;
    for (int axis = 0; axis < x->type.rank; axis++) {
        if (window->before[axis] || window->after[axis] || window->dilation[axis] != 1)
            return NULL;
        if (window->size[axis] == x->type.dims[axis])
            axes |= 1 << axis;
        else if (window->size[axis] != 1 || window->stride[axis] != 1)
            return NULL;
    }
    return build_reduce(graph, node->op == OP_WINDOW_SUM ? OP_REDUCE_SUM : OP_REDUCE_MAX, x, axes);
}

static struct node *simplify_node(struct graph *graph, struct node *node, void *concats)
{
    switch (node_class(node)) {
    case CLASS_ELEMENTWISE: return simplify_arithmetic(graph, node);
    case CLASS_VIEW: return simplify_view(graph, node);
    case CLASS_REDUCE: return stand_in(node, node->inputs[0]);
    case CLASS_WINDOW:
        return node->op == OP_WINDOW_SUM || node->op == OP_WINDOW_MAX ? simplify_window(graph, node) : NULL;
    default:
        return node->op == OP_CONCAT ? simplify_concat(graph, node, concats)
               : node->op == OP_CONV ? absorb_padding(graph, node)
                                     : NULL;
    }
}

bool simplify(struct graph *graph, const struct pass_context *context)
{
    bool changed = false;
    for (bool again = true; again && !graph->error[0]; changed |= again) {
        struct map concats = {0};
        again = eliminate_common_subexpressions(graph, context);
        again |= graph_rewrite(graph, simplify_node, &concats);
        map_release(&concats);
    }
    return changed;
}
