#include "frontend/onnx/operators/compose.h"

#include "ir/counts.h"
#include "ir/extents/shapes.h"

struct node *compose_folded(struct call *call, struct node *x)
{
    struct tensor value;
    if (!x || x->op == OP_CONSTANT || runtime_source(call->importer, x))
        return x;
    return known_value(call->importer, x, &value) ? build_constant(call->graph, &value) : NULL;
}

struct node *compose_root(struct call *call, struct node *x, double order)
{
    struct graph *graph = call->graph;
    if (call->importer->options->train)
        x = build_where(graph, build_with_scalar(graph, OP_EQUAL, x, 0), build_unary(graph, OP_DETACH, x), x);
    return order == 2 ? build_unary(graph, OP_SQRT, x) : build_with_scalar(graph, OP_POW, x, 1 / order);
}

struct node *compose_places(struct graph *graph, const struct node *x, int axis)
{
    struct node *places = build_positions_in(graph, x, axis);
    return places && node_count(x, axis) ? build_counted_as_it_is(graph, places, axis, node_count(x, axis))
                                         : places;
}
