/* Spells out norms, means and variances, all in FP32 or wider. */
#include "passes/legalize/statistics.h"

#include "base/map.h"
#include "passes/layout/channel_groups.h"
#include "passes/layout/orders.h"
#include "passes/rewrite.h"

/* Up to this length a row is walked twice, for its mean and then for the squares around it. The second is for
 * one that is a column in memory, as an instance norm's is in a channels-last tensor. */
enum { LONGEST_TWO_PASS_ROW = 32768, LONGEST_TWO_PASS_COLUMN = 1024 };

static struct node *statistic(struct graph *graph, enum op op, struct node *x, int64_t axes)
{
    return widen(build_reduce(graph, op, x, axes));
}

static struct node *plain_mean(struct graph *graph, struct node *x, int64_t axes)
{
    struct node *sum = statistic(graph, OP_REDUCE_SUM, x, axes);
    return sum ? build_with_scalar(graph, OP_MUL, sum,
                                   (double)type_count(&sum->type) / (double)type_count(&x->type))
               : NULL;
}

static struct node *spell_normalize(struct graph *graph, struct node *node, void *context)
{
    (void)context;
    if (node->op != OP_NORMALIZE)
        return NULL;
    struct node *x = node->inputs[0], *spread;
    int64_t axes = node->attributes.normalize.axes;
    if (node->attributes.normalize.centered) {
        struct node *mean = statistic(graph, OP_MEAN, x, axes);
        spread = statistic(graph, OP_VARIANCE, x, axes);
        x = build_binary(graph, OP_SUB, x, mean);
    } else {
        /* Squares do not cancel, so one sum is exact enough. A backward pass shares the mean. */
        struct node *squares = widen(build_binary(graph, OP_MUL, x, x));
        spread = graph_has_gradients(graph) ? statistic(graph, OP_MEAN, squares, axes)
                                            : plain_mean(graph, squares, axes);
    }
    struct node *scale = build_unary(
        graph, OP_RSQRT, build_with_scalar(graph, OP_ADD, spread, node->attributes.normalize.epsilon));
    struct node *result = build_binary(graph, OP_MUL, x, scale);
    if (result)
        result->type.dtype = node->type.dtype;
    return result;
}

static bool is_short_row(const struct graph *graph, const struct node *x, int64_t axes)
{
    const struct type *type = &x->type;
    int64_t length = 1;
    for (int axis = 0; axis < type->rank; axis++) {
        if (axes >> axis & 1)
            length *= type->dims[axis];
        else if (length > 1 && type->dims[axis] > 1)
            return false;
    }
    int innermost = innermost_axis(x);
    return length <=
               (innermost < 0 || axes >> innermost & 1 ? LONGEST_TWO_PASS_ROW : LONGEST_TWO_PASS_COLUMN) &&
           !ungrouped_tensor(graph, x, axes);
}

struct moments {
    struct node *mean, *variance;
};

/* The element that lies this far along each of the axes. */
static struct node *sample_at(struct graph *graph, struct node *x, int64_t axes, double fraction)
{
    for (int axis = 0; x && axis < x->type.rank; axis++)
        if (axes >> axis & 1)
            x = build_slice(graph, x, axis, (int64_t)(fraction * (double)x->type.dims[axis]), 1, 1);
    return x;
}

/* The median of three elements, which no single outlier can be. They differ on every axis and avoid its ends,
 * since outliers gather in one image, or in the same corner of all. */
static struct node *typical_element(struct graph *graph, struct node *x, int64_t axes)
{
    struct node *a = sample_at(graph, x, axes, 0.19), *b = sample_at(graph, x, axes, 0.47),
                *c = sample_at(graph, x, axes, 0.79);
    struct node *low = build_binary(graph, OP_MINIMUM, a, b), *high = build_binary(graph, OP_MAXIMUM, a, b);
    return build_binary(graph, OP_MAXIMUM, low, build_binary(graph, OP_MINIMUM, high, c));
}

/* One pass gives both. The sums are of distances from a typical element, so they do not cancel however far
 * the mean is from zero. */
static struct moments shifted_moments(struct graph *graph, struct node *x, int64_t axes)
{
    struct node *origin = typical_element(graph, x, axes);
    struct node *distance = widen(build_binary(graph, OP_SUB, x, origin)),
                *offset = plain_mean(graph, distance, axes);
    struct node *squares = plain_mean(graph, build_binary(graph, OP_MUL, distance, distance), axes);
    struct node *variance = build_binary(graph, OP_SUB, squares, build_binary(graph, OP_MUL, offset, offset));
    return (struct moments){build_binary(graph, OP_ADD, origin, offset),
                            build_with_scalar(graph, OP_MAXIMUM, variance, 0)};
}

static struct moments moments_of(struct graph *graph, struct map *known, struct node *x, int64_t axes);

/* Each part of a concatenation has its own statistics, which every longer concatenation reuses. */
static struct moments joined_moments(struct graph *graph, struct map *known, const struct node *concat,
                                     int64_t axes)
{
    struct node **means = arena_allocate(&graph->arena, 2 * (size_t)concat->n_inputs, sizeof(struct node *));
    struct node **variances = means + concat->n_inputs;
    for (int i = 0; i < concat->n_inputs; i++) {
        struct moments part = moments_of(graph, known, concat->inputs[i], axes);
        means[i] = part.mean;
        variances[i] = part.variance;
    }
    return (struct moments){build_concat(graph, means, concat->n_inputs, concat->attributes.axis),
                            build_concat(graph, variances, concat->n_inputs, concat->attributes.axis)};
}

static struct moments moments_of(struct graph *graph, struct map *known, struct node *x, int64_t axes)
{
    int64_t key[] = {(int64_t)(intptr_t)x, axes};
    const struct moments *found = map_get(known, key, sizeof key);
    if (found)
        return *found;
    struct moments moments;
    if (is_short_row(graph, x, axes)) {
        moments.mean = plain_mean(graph, x, axes);
        struct node *distance = build_binary(graph, OP_SUB, x, moments.mean);
        moments.variance = plain_mean(graph, build_binary(graph, OP_MUL, distance, distance), axes);
        /* The mean of the distances is the first sum's rounding error. Left in, it would be magnified by a
         * tiny epsilon in a constant row. */
        moments.mean = build_binary(graph, OP_ADD, moments.mean, plain_mean(graph, distance, axes));
    } else if (x->op == OP_CONCAT && !(axes >> x->attributes.axis & 1)) {
        moments = joined_moments(graph, known, x, axes);
    } else {
        moments = shifted_moments(graph, x, axes);
    }
    *map_slot(known, key, sizeof key) = arena_copy(&graph->arena, &moments, sizeof moments);
    return moments;
}

static struct node *spell_statistic(struct graph *graph, struct node *node, void *known)
{
    if (node->op != OP_MEAN && node->op != OP_VARIANCE)
        return NULL;
    struct moments moments = moments_of(graph, known, node->inputs[0], node->attributes.reduce.axes);
    return node->op == OP_MEAN ? moments.mean : moments.variance;
}

bool spell_statistics(struct graph *graph, const struct pass_context *context)
{
    struct map known = {0};
    bool changed = graph_rewrite(graph, spell_normalize, NULL);
    foresee_layout(graph, context);
    changed |= graph_rewrite(graph, spell_statistic, &known);
    forget_layout(graph);
    map_release(&known);
    return changed;
}
