/* The sink-views pass: moves pointwise work from behind a convolution's views to the convolution itself,
 * where it can be folded and fused. Convolutions over one or three axes end in such views.
 *
 *     relu(reshape(conv(x, w)) + bias)   ->   reshape(relu(conv(x, w) + reshape(bias)))
 */
#include "passes/pass.h"
#include "passes/rewrite.h"

#include <string.h>

enum { MOST_VIEWS = 4 };

/* Bounds the search for the convolution, whose branches share it. */
enum { SEARCH_BUDGET = 256 };

/* Reshapes and transposes, outermost first, of a convolution or of pointwise work on one. */
struct chain {
    struct node *views[MOST_VIEWS], *base;
    const struct node *conv;
    int count;
};

/* The last convolution that the node follows from by pointwise work, or NULL. */
static const struct node *conv_before(const struct node *node, int budget)
{
    if (node->op == OP_CONV || node->op == OP_CONV_DATA)
        return node;
    const struct node *last = NULL;
    for (int i = 0; budget && node_class(node) == CLASS_ELEMENTWISE && i < node->n_inputs; i++) {
        const struct node *conv = type_same_shape(&node->inputs[i]->type, &node->type)
                                      ? conv_before(node->inputs[i], (budget - 1) / node->n_inputs)
                                      : NULL;
        last = conv && (!last || conv->id > last->id) ? conv : last;
    }
    return last;
}

static bool read_chain(struct node *node, struct chain *chain)
{
    *chain = (struct chain){0};
    for (; (node->op == OP_RESHAPE || node->op == OP_TRANSPOSE) && chain->count < MOST_VIEWS;
         node = node->inputs[0])
        chain->views[chain->count++] = node;
    chain->base = node;
    chain->conv = chain->count ? conv_before(node, SEARCH_BUDGET) : NULL;
    return chain->conv;
}

static int64_t elements_before(const struct type *type, int axis)
{
    int64_t count = 1;
    while (axis--)
        count *= type->dims[axis];
    return count;
}

/* The axis of the view's operand that this axis of the view is, or -1 if none is. */
static int axis_below(const struct node *view, int axis)
{
    if (view->op == OP_TRANSPOSE)
        return (int)view->attributes.transpose.axes[axis];
    const struct type *below = &view->inputs[0]->type;
    for (int other = 0; other < below->rank; other++)
        if (below->dims[other] == view->type.dims[axis] &&
            elements_before(below, other) == elements_before(&view->type, axis))
            return other;
    return -1;
}

/* Whether it broadcasts to the chain's result as a scalar or as a vector along the convolution's channels. */
static bool is_per_channel(const struct node *operand, const struct chain *chain)
{
    int axis = 0;
    while (axis < operand->type.rank - 1 && operand->type.dims[axis] == 1)
        axis++;
    if (type_count(&operand->type) == 1 || !varies_only_along(operand, axis))
        return type_count(&operand->type) == 1;
    for (int i = 0; i < chain->count && axis >= 0; i++)
        axis = axis_below(chain->views[i], axis);
    return axis == 1;
}

/* Work that waits for a later launch could not join the convolution's, and is better left with that one. */
static bool is_ready(const struct node *operand, const struct chain *chain)
{
    const struct node *base = node_under_views(operand);
    return node_class(base) == CLASS_LEAF || base->id < chain->conv->id ||
           conv_before(base, SEARCH_BUDGET) == chain->conv;
}

static struct node *undo_views(struct graph *graph, struct node *x, const struct chain *chain)
{
    for (int i = 0; i < chain->count; i++) {
        const struct node *view = chain->views[i];
        const struct type *below = &view->inputs[0]->type;
        int64_t axes[MAX_RANK] = {0};
        for (int axis = 0; view->op == OP_TRANSPOSE && axis < below->rank; axis++)
            axes[view->attributes.transpose.axes[axis]] = axis;
        bool is_same = x && x->op == view->op && type_same_shape(&x->inputs[0]->type, below) &&
                       (x->op == OP_RESHAPE ||
                        !memcmp(x->attributes.transpose.axes, view->attributes.transpose.axes, sizeof axes));
        x = is_same                    ? x->inputs[0]
            : view->op == OP_TRANSPOSE ? build_transpose(graph, x, axes)
                                       : build_reshape(graph, x, below->rank, below->dims);
    }
    return x;
}

static struct node *move_below(struct graph *graph, struct node *node, const struct chain *chain)
{
    struct node *operands[3];
    for (int i = 0; i < node->n_inputs; i++)
        if (!is_ready(node->inputs[i], chain) || (!type_same_shape(&node->inputs[i]->type, &node->type) &&
                                                  !is_per_channel(node->inputs[i], chain)))
            return NULL;
    for (int i = 0; i < node->n_inputs; i++) {
        struct node *operand = node->inputs[i];
        operands[i] =
            type_same_shape(&operand->type, &node->type)
                ? undo_views(graph, operand, chain)
                : build_reshape(graph, operand, 4, (int64_t[]){1, type_count(&operand->type), 1, 1});
    }
    struct type type = chain->base->type;
    type.dtype = node->type.dtype;
    struct node *result = rebuild(graph, node, operands, node->n_inputs, NULL, &type);
    for (int i = chain->count; i-- > 0;)
        result = graph_add(graph, chain->views[i]->op, &result, 1, &chain->views[i]->attributes,
                           &chain->views[i]->type);
    return result;
}

static struct node *sink_node(struct graph *graph, struct node *node, void *context)
{
    (void)context;
    struct node *result = NULL;
    for (int i = 0; node_class(node) == CLASS_ELEMENTWISE && !result && i < node->n_inputs; i++) {
        struct chain chain;
        if (type_count(&node->type) && type_same_shape(&node->inputs[i]->type, &node->type) &&
            read_chain(node->inputs[i], &chain))
            result = move_below(graph, node, &chain);
    }
    return result;
}

bool sink_views(struct graph *graph, const struct pass_context *context)
{
    (void)context;
    return !graph_has_gradients(graph) && graph_rewrite(graph, sink_node, NULL);
}
