/* The channel-groups pass. In a channels-last tensor, a group's elements lie in short runs, a pixel apart, so
 * a kernel that walks one group wastes most of what it loads. This pass reduces over the pixels first, which
 * reads whole rows of channels, and then over the few channels of each group. Requires a decomposed graph.
 *
 *     sum(reshape(x, [N, G, C / G, H, W]), [2, 3, 4])   ->   sum(reshape(sum(x, [2, 3]), [N, G, C / G]), [2])
 *
 * The pointwise work between the reshapes moves to x's shape too, where it fuses with its neighbours. In a
 * backward pass, the sums for each image and channel then also give the gradients of the gain and the shift.
 */
#include "passes/layout/channel_groups.h"

#include "base/map.h"
#include "passes/layout/orders.h"
#include "passes/pass.h"
#include "passes/rewrite.h"

#include <stdlib.h>
#include <string.h>

/* A block for each group takes a launch less. That wins in a small tensor, and in inference where the group
 * fits the block's registers and its runs fill sectors of memory. */
enum { FEWEST_ELEMENTS = 1 << 15, FEWEST_PIXELS = 9, LONGEST_HELD_GROUP = 32768, SECTOR_BYTES = 32 };

static const char by_channel[] = "each channel is reduced first, since a group's elements lie far apart";

struct grouped_shape {
    struct type grouped, whole;
    int channel_axis; /* of `whole`; the axes after it are the pixels */
};

struct grouped_shapes {
    LIST(struct grouped_shape) list;
};

static int64_t count_before(const struct type *type, int end)
{
    int64_t count = 1;
    for (int axis = 0; axis < end; axis++)
        count *= type->dims[axis];
    return count;
}

/* How many results a reduction has whose axes all follow those that it keeps; else 0. */
static int64_t leading_count(const struct type *type, int64_t axes)
{
    int first = 0;
    while (first < type->rank && !(axes >> first & 1))
        first++;
    for (int axis = first; axis < type->rank; axis++)
        if (!(axes >> axis & 1) && type->dims[axis] > 1)
            return 0;
    return count_before(type, first);
}

/* The reshape that gave the elementwise expression its shape. */
static const struct node *first_reshape(const struct node *node)
{
    while (node && node_class(node) == CLASS_ELEMENTWISE) {
        const struct node *next = NULL;
        for (int i = node->n_inputs - 1; i >= 0; i--)
            if (type_same_shape(&node->inputs[i]->type, &node->type) && node->inputs[i]->op != OP_BROADCAST)
                next = node->inputs[i];
        node = next;
    }
    return node && node->op == OP_RESHAPE ? node : NULL;
}

const struct node *ungrouped_tensor(const struct graph *graph, const struct node *x, int64_t axes)
{
    const struct node *whole = first_reshape(x);
    while (whole && whole->op == OP_RESHAPE)
        whole = whole->inputs[0];
    int64_t elements = type_count(&x->type), groups = leading_count(&x->type, axes);
    if (!whole || !groups || elements < FEWEST_ELEMENTS)
        return NULL;
    int axis = innermost_axis(whole);
    int64_t images = count_before(&whole->type, axis), channels = count_before(&whole->type, axis + 1);
    if (groups % images || channels % groups || groups == images || elements / channels < FEWEST_PIXELS)
        return NULL;
    bool is_held = !graph_has_gradients(graph) && elements / groups <= LONGEST_HELD_GROUP &&
                   channels / groups * (int64_t)dtype_size(whole->type.dtype) >= SECTOR_BYTES &&
                   x->type.rank > whole->type.rank;
    return is_held ? NULL : whole;
}

static const struct grouped_shape *find_shape(const struct grouped_shapes *shapes, const struct node *node)
{
    const struct node *whole = node->op == OP_RESHAPE ? node->inputs[0] : NULL;
    for (size_t i = 0; whole && i < shapes->list.count; i++)
        if (type_same_shape(&shapes->list.items[i].grouped, &node->type) &&
            type_same_shape(&shapes->list.items[i].whole, &whole->type))
            return &shapes->list.items[i];
    return NULL;
}

static void find_shapes(const struct graph *graph, struct grouped_shapes *shapes)
{
    FOR_NODES (node, graph) {
        const struct node *whole =
            node_class(node) == CLASS_REDUCE
                ? ungrouped_tensor(graph, node->inputs[0], node->attributes.reduce.axes)
                : NULL;
        if (whole && !find_shape(shapes, first_reshape(node->inputs[0])))
            LIST_PUSH(shapes->list,
                      (struct grouped_shape){node->inputs[0]->type, whole->type, innermost_axis(whole)});
    }
}

/* The shape of one value for each image and channel. */
static struct type per_channel(const struct grouped_shape *shape)
{
    struct type type = shape->whole;
    for (int axis = shape->channel_axis + 1; axis < type.rank; axis++)
        type.dims[axis] = 1;
    return type;
}

/* How many axes there are up to the last that is longer than 1. */
static int varying_rank(const struct type *type)
{
    int rank = type->rank;
    while (rank && type->dims[rank - 1] == 1)
        rank--;
    return rank;
}

/* An operand in the grouped shape as one in the whole shape; NULL if it is small and varies with the pixel.
 */
static struct node *ungroup_operand(struct graph *graph, const struct grouped_shape *shape,
                                    struct node *operand)
{
    if (!operand->type.rank)
        return operand;
    if (type_same_shape(&operand->type, &shape->grouped))
        return build_reshape(graph, operand->op == OP_RESHAPE ? operand->inputs[0] : operand,
                             shape->whole.rank, shape->whole.dims);
    struct type wanted = per_channel(shape);
    int rank = varying_rank(&operand->type);
    int64_t count = count_before(&shape->grouped, rank), channels = type_count(&wanted);
    if (!rank)
        return build_reshape(graph, operand, 0, wanted.dims);
    if (channels % count)
        return NULL;
    operand = build_broadcast(graph, build_reshape(graph, operand, rank, operand->type.dims), rank,
                              shape->grouped.dims);
    operand = build_broadcast(graph, build_reshape(graph, operand, 2, (int64_t[]){count, 1}), 2,
                              (int64_t[]){count, channels / count});
    return build_reshape(graph, operand, wanted.rank, wanted.dims);
}

static struct node *ungroup_elementwise(struct graph *graph, const struct grouped_shape *shape,
                                        const struct node *node)
{
    struct node *operands[3];
    for (int i = 0; i < node->n_inputs; i++)
        if (!(operands[i] = ungroup_operand(graph, shape, node->inputs[i])))
            return NULL;
    struct type type = shape->whole;
    type.dtype = node->type.dtype;
    struct node *result = rebuild(graph, node, operands, node->n_inputs, NULL, &type);
    if (result)
        result->fits_fp16 = node->fits_fp16;
    return build_reshape(graph, result, node->type.rank, node->type.dims);
}

/* Takes a factor that is the same for all pixels out of a product of up to three. */
static struct node *without_factor(struct graph *graph, const struct grouped_shape *shape, struct node *x,
                                   int depth, struct node **factor)
{
    for (int side = 0; x->op == OP_MUL && depth && side < 2; side++) {
        struct node *operands[2] = {x->inputs[0], x->inputs[1]};
        if (!type_same_shape(&operands[side]->type, &x->type))
            continue;
        if (varying_rank(&operands[!side]->type) <= shape->channel_axis + 1) {
            *factor = operands[!side];
            return operands[side];
        }
        operands[side] = without_factor(graph, shape, operands[side], depth - 1, factor);
        if (*factor)
            return widen(rebuild(graph, x, operands, 2, NULL, NULL));
    }
    return x;
}

static struct node *reduce_in_two_steps(struct graph *graph, const struct grouped_shape *shape,
                                        const struct node *node)
{
    struct type channels = per_channel(shape);
    int64_t groups = leading_count(&shape->grouped, node->attributes.reduce.axes);
    if (!groups || !node->attributes.reduce.axes || type_count(&channels) % groups)
        return NULL;
    struct node *x = node->inputs[0]->inputs[0], *factor = NULL;
    if (node->op == OP_REDUCE_SUM && graph_has_gradients(graph))
        x = without_factor(graph, shape, x, 2, &factor);
    int64_t pixels = ((int64_t)1 << channels.rank) - ((int64_t)2 << shape->channel_axis);
    x = widen(build_reduce(graph, node->op, x, pixels));
    if (!x)
        return NULL;
    node_explain(graph, x, "%s", by_channel);
    struct type members = node->type; /* keeps the groups' axes, so that what follows can share the launch */
    int last = varying_rank(&members);
    members.dims[last] = -1;
    x = build_reshape(graph, factor ? build_binary(graph, OP_MUL, x, factor) : x, members.rank, members.dims);
    return rebuild(graph, node, &x, 1, &(union attributes){.reduce.axes = (int64_t)1 << last}, NULL);
}

static struct node *ungroup_node(struct graph *graph, struct node *node, void *shapes)
{
    const struct grouped_shape *shape = NULL;
    for (int i = 0; !shape && i < node->n_inputs; i++)
        shape = find_shape(shapes, node->inputs[i]);
    if (!shape)
        return NULL;
    if (node->op == OP_RESHAPE)
        return build_reshape(graph, node->inputs[0]->inputs[0], node->type.rank, node->type.dims);
    if (node_class(node) == CLASS_REDUCE)
        return reduce_in_two_steps(graph, shape, node);
    return node_class(node) == CLASS_ELEMENTWISE && type_same_shape(&node->type, &shape->grouped)
               ? ungroup_elementwise(graph, shape, node)
               : NULL;
}

static int64_t long_axes(const struct node *sum)
{
    int64_t axes = 0;
    for (int axis = 0; axis < sum->type.rank; axis++)
        axes |= (int64_t)(sum->type.dims[axis] != sum->inputs[0]->type.dims[axis]) << axis;
    return axes;
}

/* A sum over the images and pixels of a tensor that is also summed over its pixels alone continues that sum.
 */
static struct node *continue_sum(struct graph *graph, struct node *node, void *pixel_axes)
{
    const int64_t *pixels =
        node->op == OP_REDUCE_SUM ? map_get(pixel_axes, node->inputs, sizeof(struct node *)) : NULL;
    if (!pixels || (long_axes(node) & *pixels) != *pixels)
        return NULL;
    struct node *sum = widen(build_reduce(graph, OP_REDUCE_SUM, node->inputs[0], *pixels));
    if (!sum)
        return NULL;
    sum->reasons = node->reasons;
    return long_axes(node) == *pixels && sum->type.dtype == node->type.dtype
               ? sum
               : rebuild(graph, node, &sum, 1, NULL, NULL);
}

/* Whether the sum is over all pixels of a channels-last tensor, and over nothing else. */
static bool sums_pixels(const struct node *sum)
{
    int axis = innermost_axis(sum->inputs[0]);
    int64_t channels = count_before(&sum->inputs[0]->type, axis + 1),
            elements = type_count(&sum->inputs[0]->type);
    return elements >= FEWEST_ELEMENTS && elements / channels >= FEWEST_PIXELS &&
           leading_count(&sum->inputs[0]->type, long_axes(sum)) == channels;
}

static bool continue_sums(struct graph *graph, const struct pass_context *context)
{
    struct map pixel_axes = {0};
    foresee_layout(graph, context);
    FOR_NODES (node, graph)
        if (node->op == OP_REDUCE_SUM && sums_pixels(node))
            *map_slot(&pixel_axes, node->inputs, sizeof(struct node *)) =
                arena_copy(&pixel_axes.keys, &(int64_t){long_axes(node)}, sizeof(int64_t));
    forget_layout(graph);
    bool changed = pixel_axes.count && graph_rewrite(graph, continue_sum, &pixel_axes);
    map_release(&pixel_axes);
    return changed;
}

/* The innermost axes in memory, if they are reduced, are short, and have kept and then long reduced axes
 * outside them, as where a model groups the channels of a channels-last tensor itself. Else 0. */
static int64_t short_inner_axes(const struct node *reduction)
{
    const struct node *x = reduction->inputs[0];
    int64_t axes = long_axes(reduction), inner = 0, run = 1;
    int8_t order[MAX_RANK];
    memory_order(x, order);
    for (int i = x->type.rank - 1; i >= 0 && (axes >> order[i] & 1 || x->type.dims[order[i]] == 1); i--) {
        inner |= axes & (int64_t)1 << order[i];
        run *= x->type.dims[order[i]];
    }
    int64_t elements = type_count(&x->type), length = elements ? elements / type_count(&reduction->type) : 0;
    bool is_short = run < 8 || (run < 16 && length > LONGEST_HELD_GROUP);
    return is_short && elements >= FEWEST_ELEMENTS && length >= FEWEST_PIXELS * run ? inner : 0;
}

static struct node *reduce_outer_axes_first(struct graph *graph, struct node *node, void *inner_axes)
{
    int64_t inner = ((const int64_t *)inner_axes)[node->id];
    if (!inner)
        return NULL;
    struct node *outer = widen(build_reduce(graph, node->op, node->inputs[0], long_axes(node) & ~inner));
    if (outer)
        node_explain(graph, outer, "%s", by_channel);
    return rebuild(graph, node, &outer, 1, &(union attributes){.reduce.axes = inner}, NULL);
}

static bool split_interleaved(struct graph *graph, const struct pass_context *context)
{
    int64_t *inner_axes = allocate(graph->nodes.count, sizeof *inner_axes);
    foresee_layout(graph, context);
    FOR_NODES (node, graph)
        inner_axes[node->id] = node_class(node) == CLASS_REDUCE ? short_inner_axes(node) : 0;
    forget_layout(graph);
    bool changed = graph_rewrite(graph, reduce_outer_axes_first, inner_axes);
    free(inner_axes);
    return changed;
}

bool reduce_channels_first(struct graph *graph, const struct pass_context *context)
{
    struct grouped_shapes shapes = {0};
    foresee_layout(graph, context);
    find_shapes(graph, &shapes);
    forget_layout(graph);
    bool changed = shapes.list.count && graph_rewrite(graph, ungroup_node, &shapes);
    free(shapes.list.items);
    changed |= split_interleaved(graph, context);
    if (changed)
        eliminate_common_subexpressions(graph, context);
    if (graph_has_gradients(graph) && continue_sums(graph, context))
        changed |= eliminate_common_subexpressions(graph, context);
    return changed;
}
