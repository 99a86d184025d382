/* Interval arithmetic on integers, enough to see that a sort's order or a clamped index cannot fail. */
#include "ir/recipe.h"
#include "passes/state/state.h"

#include <math.h>
#include <stdlib.h>

struct interval {
    double low, high;
};

static const struct interval anything = {-INFINITY, INFINITY};

static struct interval hull(struct interval a, struct interval b)
{
    return (struct interval){fmin(a.low, b.low), fmax(a.high, b.high)};
}

static struct interval constant_interval(const struct node *node)
{
    struct interval interval = {INFINITY, -INFINITY};
    for (int64_t i = 0, count = type_count(&node->type); i < count; i++) {
        double value = (double)tensor_integer_at(&node->attributes.constant.value, i);
        interval = hull(interval, (struct interval){value, value});
    }
    return interval;
}

static struct interval find_interval(const struct node *node, const struct interval *all)
{
    if (node->op == OP_IOTA)
        return (struct interval){0, (double)node->type.dims[node->attributes.axis] - 1};
    if (!node->n_inputs)
        return is_fixed_constant(node) && dtype_size(node->type.dtype) >= 4 ? constant_interval(node)
                                                                            : anything;
    const struct type *first = &node->inputs[0]->type;
    struct interval a = all[node->inputs[0]->id], b = all[node->inputs[node->n_inputs > 1]->id];
    switch (node->op) {
    case OP_ARGSORT: return (struct interval){0, (double)first->dims[first->rank - 1] - 1};
    case OP_ADD: return (struct interval){a.low + b.low, a.high + b.high};
    case OP_SUB: return (struct interval){a.low - b.high, a.high - b.low};
    case OP_MUL:
        return a.low >= 0 && b.low >= 0 ? (struct interval){a.low * b.low, a.high * b.high} : anything;
    case OP_RELU: return (struct interval){fmax(a.low, 0), fmax(a.high, 0)};
    case OP_MAXIMUM: return (struct interval){fmax(a.low, b.low), fmax(a.high, b.high)};
    case OP_MINIMUM: return (struct interval){fmin(a.low, b.low), fmin(a.high, b.high)};
    case OP_WHERE: return hull(b, all[node->inputs[2]->id]);
    case OP_COPY:
    case OP_CAST:
    case OP_GATHER:
    case OP_REDUCE_MAX:
    case OP_REDUCE_MIN: return a;
    default: return node_class(node) == CLASS_VIEW ? a : anything;
    }
}

/* A value that may have wrapped around may be any of its type. Smaller types are not followed. */
static struct interval within_type(struct interval interval, enum dtype dtype)
{
    double limit = dtype == DTYPE_I64 ? 0x1p63 : 0x1p31;
    if (dtype != DTYPE_I64 && dtype != DTYPE_I32)
        return anything;
    bool fits = interval.low >= -limit && interval.high <= (dtype == DTYPE_I64 ? limit : limit - 1);
    return fits ? interval : (struct interval){-limit, limit};
}

/* Doubles cannot tell whether a sum near the end of the type wraps. */
static bool may_wrap(const struct node *node, struct interval interval)
{
    return (node->op == OP_ADD || node->op == OP_SUB || node->op == OP_MUL) &&
           !(interval.low > -0x1p52 && interval.high < 0x1p52);
}

bool *find_safe_gathers(const struct graph *graph)
{
    struct interval *all = allocate(graph->nodes.count, sizeof *all);
    bool *safe = allocate(graph->nodes.count, sizeof *safe);
    FOR_NODES (node, graph) {
        struct interval interval = dtype_is_integer(node->type.dtype) ? find_interval(node, all) : anything;
        all[node->id] = within_type(may_wrap(node, interval) ? anything : interval, node->type.dtype);
        safe[node->id] =
            node->op == OP_GATHER && all[node->inputs[1]->id].low >= 0 &&
            all[node->inputs[1]->id].high < (double)node->inputs[0]->type.dims[node->attributes.axis];
    }
    free(all);
    return safe;
}
