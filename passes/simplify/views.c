#include "passes/simplify/views.h"

#include "passes/rewrite.h"

static struct node *join_transposes(struct graph *graph, struct node *node, struct node *inner)
{
    int64_t axes[MAX_RANK];
    for (int i = 0; i < node->type.rank; i++)
        axes[i] = inner->attributes.transpose.axes[node->attributes.transpose.axes[i]];
    return build_transpose(graph, inner->inputs[0], axes);
}

static struct node *join_slices(struct graph *graph, struct node *node, struct node *inner)
{
    union attributes joined = {0};
    for (int i = 0; i < node->type.rank; i++) {
        int64_t step = inner->type.dims[i] > 1 ? inner->attributes.slice.step[i] : 1;
        joined.slice.start[i] = inner->attributes.slice.start[i] + node->attributes.slice.start[i] * step;
        joined.slice.step[i] = node->type.dims[i] > 1 ? node->attributes.slice.step[i] * step : 1;
    }
    return rebuild(graph, node, inner->inputs, 1, &joined, NULL);
}

/* A slice that lies inside one part. */
static struct node *slice_of_concat(struct graph *graph, struct node *node, struct node *concat)
{
    int64_t axis = concat->attributes.axis;
    union attributes within = node->attributes;
    int64_t *start = &within.slice.start[axis], reach = (node->type.dims[axis] - 1) * within.slice.step[axis];
    for (int i = 0; i < concat->n_inputs && reach >= 0; *start -= concat->inputs[i++]->type.dims[axis])
        if (*start >= 0 && *start + reach < concat->inputs[i]->type.dims[axis] &&
            concat->inputs[i]->type.dtype == node->type.dtype)
            return rebuild(graph, node, &concat->inputs[i], 1, &within, NULL);
    return NULL;
}

static bool changes_nothing(const struct node *view)
{
    for (int axis = 0; axis < view->type.rank; axis++)
        if (view->op == OP_TRANSPOSE
                ? view->attributes.transpose.axes[axis] != axis
                : view->op == OP_SLICE && view->type.dims[axis] > 1 && view->attributes.slice.step[axis] != 1)
            return false;
    return type_same_shape(&view->type, &view->inputs[0]->type);
}

/* Whether each axis i of `coarse` is the axes from first[i] to before first[i + 1] of `fine`. */
static bool find_splits(const struct type *coarse, const struct type *fine, int first[MAX_RANK + 1])
{
    for (int i = 0, next = 0; i < coarse->rank; i++) {
        int64_t count = 1;
        for (first[i] = next; count < coarse->dims[i] && next < fine->rank; next++)
            count *= fine->dims[next];
        if (count != coarse->dims[i])
            return false;
    }
    first[coarse->rank] = fine->rank;
    return true;
}

/* The order in which `axes` puts the parts of the axes that it permutes. */
static void permute_parts(const int64_t *axes, int rank, const int *first, int64_t *parts)
{
    for (int i = 0; i < rank; i++)
        for (int part = first[axes[i]]; part < first[axes[i] + 1]; part++)
            *parts++ = part;
}

/* reshape(transpose(reshape(x))) needs only one reshape if the inner only joins axes, or the outer only
 * splits them. Strides may describe that where they cannot describe the shape in between. */
static struct node *join_reshapes_across(struct graph *graph, const struct node *outer)
{
    const struct node *transpose = outer->inputs[0], *inner = transpose->inputs[0];
    const int64_t *axes = transpose->attributes.transpose.axes;
    int rank = transpose->type.rank, first[MAX_RANK + 1];
    int64_t parts[MAX_RANK] = {0}, inverse[MAX_RANK] = {0}, places[MAX_RANK] = {0}, dims[MAX_RANK] = {0};
    if (find_splits(&inner->type, &inner->inputs[0]->type, first)) {
        permute_parts(axes, rank, first, parts);
        return build_reshape(graph, build_transpose(graph, inner->inputs[0], parts), outer->type.rank,
                             outer->type.dims);
    }
    if (!find_splits(&transpose->type, &outer->type, first))
        return NULL;
    for (int i = 0; i < rank; i++)
        inverse[axes[i]] = i;
    permute_parts(inverse, rank, first, parts);
    for (int i = 0; i < outer->type.rank; i++) {
        dims[i] = outer->type.dims[parts[i]];
        places[parts[i]] = i;
    }
    return build_transpose(graph, build_reshape(graph, inner->inputs[0], outer->type.rank, dims), places);
}

struct node *simplify_view(struct graph *graph, struct node *node)
{
    struct node *x = node->inputs[0];
    if (node->op == OP_SLICE && x->op == OP_CONCAT)
        return slice_of_concat(graph, node, x);
    if (node->op == OP_RESHAPE && x->op == OP_TRANSPOSE && x->inputs[0]->op == OP_RESHAPE &&
        type_count(&node->type) > 1 && !changes_nothing(node))
        return join_reshapes_across(graph, node);
    if (node->op != x->op || !type_count(&node->type))
        return changes_nothing(node) ? x : NULL;
    switch (node->op) {
    case OP_RESHAPE: return build_reshape(graph, x->inputs[0], node->type.rank, node->type.dims);
    case OP_BROADCAST: return build_broadcast(graph, x->inputs[0], node->type.rank, node->type.dims);
    case OP_TRANSPOSE: return join_transposes(graph, node, x);
    default: return join_slices(graph, node, x);
    }
}
