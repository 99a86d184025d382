#include "frontend/language/sizes.h"

#include <math.h>

struct value value_of_extent(struct interpreter *in, const struct extent *extent, bool is_real)
{
    if (!extent)
        return built(in, NULL);
    if (!is_real && !(fmax(-extent->least, extent->most) <= 0x1p53))
        return fail(in, "an integer that follows from a range is beyond 2 ** 53, which is the limit");
    if (extent_varies(extent))
        return (struct value){is_real ? VALUE_REAL_SIZE : VALUE_SIZE, .extent = extent};
    return is_real ? value_real(extent->number) : value_integer((int64_t)extent->number);
}

const struct extent *extent_of_value(struct interpreter *in, struct value value)
{
    return value_is_size(value) ? value.extent : extent_number(in->graph, value_number(value));
}

struct value shape_value(struct interpreter *in, const struct node *x)
{
    struct value list = EMPTY_LIST;
    for (int axis = 0; axis < x->type.rank; axis++)
        list = list_append(in, list,
                           axis_varies(x, axis) ? value_of_extent(in, x->extents[axis], false)
                                                : value_integer(x->type.dims[axis]));
    return list;
}

static bool collect_sizes(struct interpreter *in, struct value value, struct sizes *sizes)
{
    if (value.kind == VALUE_LIST) {
        for (int i = 0; i < value.count; i++)
            if (!spend_steps(in, 1) || !collect_sizes(in, list_item(value, i), sizes))
                return false;
        return true;
    }
    int64_t dims[MAX_RANK];
    int count = 0;
    if (value.kind != VALUE_SIZE && !value_to_integers(in, value, "a shape", dims, &count))
        return false;
    if (sizes->rank == MAX_RANK)
        return reject(in, "a shape has more than %d entries, which is the limit on rank", MAX_RANK);
    sizes->at[sizes->rank++] = extent_of_value(in, value);
    return true;
}

bool value_to_sizes(struct interpreter *in, struct value value, struct sizes *sizes)
{
    sizes->rank = 0;
    return collect_sizes(in, value, sizes);
}

struct value capacities_of(struct interpreter *in, const struct sizes *sizes)
{
    struct value list = EMPTY_LIST;
    for (int axis = 0; axis < sizes->rank; axis++)
        list = list_append(in, list, value_integer(extent_capacity(sizes->at[axis])));
    return list;
}

bool holds_size(struct value value)
{
    return value_is_size(value) || (value.kind == VALUE_LIST && value.count && value.list->first_size &&
                                    value.list->first_size <= value.count);
}

static struct value compare(struct interpreter *in, const struct extent *a, enum relation relation,
                            const struct extent *b, bool wanted)
{
    bool holds = false;
    return extent_decide(in->graph, a, relation, b, &holds) ? value_bool(holds == wanted) : built(in, NULL);
}

static bool is_real(struct value value)
{
    return value.kind == VALUE_REAL || value.kind == VALUE_REAL_SIZE;
}

static struct value divide(struct interpreter *in, enum operator_kind operation, const struct extent *a,
                           const struct extent *b, bool gives_real)
{
    struct value by_zero = compare(in, b, IS_EQUAL, extent_number(in->graph, 0), true);
    if (!by_zero.kind || by_zero.integer)
        return by_zero.kind ? fail(in, "division by zero") : ABSENT;
    if (operation == OPERATOR_DIVIDE)
        return value_of_extent(in, extent_apply(in->graph, FORMULA_DIVIDE, a, b), true);
    return value_of_extent(
        in, (operation == OPERATOR_REMAINDER ? extent_remainder : extent_floor_divide)(in->graph, a, b),
        gives_real);
}

static struct value power(struct interpreter *in, const struct extent *a, const struct extent *b,
                          bool gives_real)
{
    struct value is_negative = compare(in, b, IS_BELOW, extent_number(in->graph, 0), true);
    if (!is_negative.kind)
        return ABSENT;
    bool squares = b == extent_number(in->graph, 2);
    return value_of_extent(
        in, extent_apply(in->graph, squares ? FORMULA_MULTIPLY : FORMULA_POWER, a, squares ? a : b),
        gives_real || is_negative.integer);
}

struct value apply_to_sizes(struct interpreter *in, enum operator_kind operation, struct value a,
                            struct value b)
{
    struct graph *graph = in->graph;
    const struct extent *x = extent_of_value(in, a), *y = extent_of_value(in, b);
    bool gives_real = is_real(a) || is_real(b);
    switch (operation) {
    case OPERATOR_ADD: return value_of_extent(in, extent_apply(graph, FORMULA_ADD, x, y), gives_real);
    case OPERATOR_SUBTRACT: return value_of_extent(in, extent_subtract(graph, x, y), gives_real);
    case OPERATOR_MULTIPLY:
        return value_of_extent(in, extent_apply(graph, FORMULA_MULTIPLY, x, y), gives_real);
    case OPERATOR_DIVIDE:
    case OPERATOR_FLOOR_DIVIDE:
    case OPERATOR_REMAINDER: return divide(in, operation, x, y, gives_real);
    case OPERATOR_POWER: return power(in, x, y, gives_real);
    case OPERATOR_EQUAL:
    case OPERATOR_NOT_EQUAL: return compare(in, x, IS_EQUAL, y, operation == OPERATOR_EQUAL);
    case OPERATOR_LESS:
    case OPERATOR_GREATER_EQUAL: return compare(in, x, IS_BELOW, y, operation == OPERATOR_LESS);
    case OPERATOR_LESS_EQUAL:
    case OPERATOR_GREATER: return compare(in, x, IS_AT_MOST, y, operation == OPERATOR_LESS_EQUAL);
    default: return fail(in, "this operator takes no numbers, such as %s", value_describe(in, a));
    }
}

/* What no formula gives becomes a tensor. */
struct value apply_to_size(struct interpreter *in, enum op op, struct value x)
{
    struct graph *graph = in->graph;
    switch (op) {
    case OP_FLOOR: return value_of_extent(in, extent_apply(graph, FORMULA_FLOOR, x.extent, NULL), false);
    case OP_CEIL: return value_of_extent(in, extent_apply(graph, FORMULA_CEIL, x.extent, NULL), false);
    case OP_SQRT: return value_of_extent(in, extent_with(graph, FORMULA_POWER, x.extent, 0.5), true);
    case OP_ABS:
        return value_of_extent(in,
                               extent_apply(graph, FORMULA_MAXIMUM, x.extent,
                                            extent_with(graph, FORMULA_MULTIPLY, x.extent, -1)),
                               is_real(x));
    default:
        if (op == OP_ROUND && x.extent->is_whole)
            return value_of_extent(in, x.extent, false);
        return built(in, build_unary(graph, op, build_extent(graph, x.extent, DTYPE_F32)));
    }
}
