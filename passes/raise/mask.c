/* What can be proved about an attention's bias from the nodes that make it. Exporters spell a padding mask
 * out for every query, and a causal one as a tensor; both are much cheaper in their plain form. */
#include "ir/reference/evaluate.h"
#include "passes/raise/raise.h"

#include <math.h>
#include <stdlib.h>

/* Each proof visits at most NODE_BUDGET nodes, and fails beyond that. */
enum { NODE_BUDGET = 200, LARGEST_MASK = 1 << 24, MOST_DEPTH = 6 };

static bool is_ordinary(const struct node *node, bool or_minus_infinity, int *budget)
{
    double value;
    if (!dtype_is_float(node->type.dtype))
        return true;
    if (is_uniform(node, &value))
        return isfinite(value) || (or_minus_infinity && value == -INFINITY);
    if (is_fixed_constant(node)) {
        struct tensor_range range = tensor_range(&node->attributes.constant.value);
        return !range.has_nan && !range.has_infinity;
    }
    bool keeps_sign = node_class(node) == CLASS_VIEW || node->op == OP_WHERE || node->op == OP_ADD ||
                      node->op == OP_MAXIMUM || node->op == OP_MINIMUM || node->op == OP_GATHER ||
                      node->op == OP_CONCAT;
    bool keeps_finite = node->op == OP_SUB || node->op == OP_MUL || node->op == OP_NEG ||
                        (node->op == OP_CAST &&
                         (!dtype_is_half(node->type.dtype) || !dtype_is_float(node->inputs[0]->type.dtype)));
    bool ordinary = (keeps_sign || keeps_finite) && --*budget > 0;
    for (int i = 0; i < node->n_inputs && ordinary; i++)
        ordinary = is_ordinary(node->inputs[i], or_minus_infinity && keeps_sign, budget);
    return ordinary;
}

bool is_finite_throughout(const struct node *node)
{
    return is_ordinary(node, false, &(int){NODE_BUDGET});
}

bool is_finite_or_minus_infinity(const struct node *node)
{
    return is_ordinary(node, true, &(int){NODE_BUDGET});
}

static bool constant_repeats(const struct tensor *value, int axis)
{
    int64_t count = value->type.dims[axis] - 1;
    struct tensor earlier = tensor_slice(value, axis, 0, count), later = tensor_slice(value, axis, 1, count);
    return !value->strides[axis] || tensor_relative_error(&earlier, &later) == 0;
}

static bool repeats_along(const struct node *node, int axis, int *budget);

/* Every operand axis that a step along the result's axis can move must repeat. */
static bool reshape_repeats(const struct node *node, int axis, int *budget)
{
    const struct node *operand = node->inputs[0];
    int64_t to[MAX_RANK], from[MAX_RANK];
    type_strides(&node->type, to);
    type_strides(&operand->type, from);
    for (int i = 0; i < operand->type.rank; i++) {
        bool apart = from[i] % (to[axis] * node->type.dims[axis]) == 0 ||
                     to[axis] % (from[i] * operand->type.dims[i]) == 0;
        if (!apart && !repeats_along(operand, i, budget))
            return false;
    }
    return true;
}

static bool gather_repeats(const struct node *node, int axis, int *budget)
{
    int first = (int)node->attributes.axis, n_indexed = node->inputs[1]->type.rank;
    if (axis >= first && axis < first + n_indexed)
        return repeats_along(node->inputs[1], axis - first, budget);
    return repeats_along(node->inputs[0], axis < first ? axis : axis - n_indexed + 1, budget);
}

static bool repeats_along(const struct node *node, int axis, int *budget)
{
    if (!node->type.rank || node->type.dims[axis] == 1)
        return true;
    if (--*budget <= 0 || !type_count(&node->type))
        return false;
    switch (node->op) {
    case OP_CONSTANT:
        return is_fixed_constant(node) && constant_repeats(&node->attributes.constant.value, axis);
    case OP_IOTA: return axis != node->attributes.axis;
    case OP_RESHAPE: return reshape_repeats(node, axis, budget);
    case OP_GATHER: return gather_repeats(node, axis, budget);
    case OP_TRANSPOSE:
        return repeats_along(node->inputs[0], (int)node->attributes.transpose.axes[axis], budget);
    default: break;
    }
    bool repeats = node_class(node) == CLASS_VIEW || node_class(node) == CLASS_ELEMENTWISE;
    for (int i = 0; i < node->n_inputs && repeats; i++)
        repeats = repeats_along(node->inputs[i], axis, budget);
    return repeats;
}

struct node *without_repeats(struct graph *graph, struct node *bias)
{
    for (int axis = 0; bias && axis + 1 < bias->type.rank; axis++)
        if (repeats_along(bias, axis, &(int){NODE_BUDGET}))
            bias = build_slice(graph, bias, axis, 0, 1, 1);
    return bias;
}

/* How many of an operand's elements go into the first `count` of the node's, which are whole entries of its
 * first axis. */
static int64_t operand_period(const struct node *node, const struct node *operand, int64_t count)
{
    int64_t all = type_count(&operand->type),
            entries = count / (type_count(&node->type) / node->type.dims[0]);
    return node->op == OP_RESHAPE                              ? count
           : !operand->type.rank || operand->type.dims[0] == 1 ? all
                                                               : all / operand->type.dims[0] * entries;
}

/* Whether the elements, in row-major order, repeat after the first `count`. */
static bool has_period(const struct node *node, int64_t count, int *budget)
{
    int64_t all = type_count(&node->type);
    if (count == all)
        return true;
    if (--*budget <= 0 || (node->op != OP_RESHAPE && count % (all / node->type.dims[0])))
        return false;
    if (is_fixed_constant(node)) {
        const struct tensor *value = &node->attributes.constant.value;
        int64_t entries = count / (all / node->type.dims[0]), rest = node->type.dims[0] - entries;
        struct tensor earlier = tensor_slice(value, 0, 0, rest),
                      later = tensor_slice(value, 0, entries, rest);
        return tensor_relative_error(&earlier, &later) == 0;
    }
    bool repeats = node->op == OP_RESHAPE || node->op == OP_BROADCAST ||
                   (node_class(node) == CLASS_ELEMENTWISE && node->n_inputs && node->n_inputs <= 3);
    for (int i = 0; i < node->n_inputs && repeats; i++)
        repeats = has_period(node->inputs[i], operand_period(node, node->inputs[i], count), budget);
    return repeats;
}

/* Computes only those first elements, in any shape. */
static struct node *build_period(struct graph *graph, struct node *node, int64_t count)
{
    if (count == type_count(&node->type))
        return node;
    if (node->op == OP_RESHAPE)
        return build_period(graph, node->inputs[0], count);
    struct type type = node->type;
    type.dims[0] = count / (type_count(&type) / type.dims[0]);
    if (node->op == OP_CONSTANT)
        return build_slice(graph, node, 0, 0, type.dims[0], 1);
    struct node *operands[3];
    for (int i = 0; i < node->n_inputs; i++) {
        struct type shape = node->inputs[i]->type;
        shape.dims[0] = MIN(shape.dims[0], type.dims[0]);
        operands[i] = build_period(graph, node->inputs[i], operand_period(node, node->inputs[i], count));
        operands[i] = build_reshape(graph, operands[i], shape.rank, shape.dims);
    }
    return rebuild(graph, node, operands, node->n_inputs, NULL, &type);
}

struct node *first_period(struct graph *graph, struct node *bias)
{
    if (!bias)
        return NULL;
    struct type period = bias->type;
    for (period.dims[0] = 1; 2 * period.dims[0] <= bias->type.dims[0]; period.dims[0]++)
        if (bias->type.dims[0] % period.dims[0] == 0 &&
            has_period(bias, type_count(&period), &(int){NODE_BUDGET}))
            return build_reshape(graph, build_period(graph, bias, type_count(&period)), 4, period.dims);
    return bias;
}

static bool is_computable(const struct node *node, int *budget)
{
    if (node->op == OP_CONSTANT)
        return is_fixed_constant(node);
    bool computable =
        --*budget > 0 && node->n_inputs <= 3 &&
        (node_class(node) == CLASS_VIEW || ((node_class(node) == CLASS_ELEMENTWISE || node->op == OP_IOTA) &&
                                            type_count(&node->type) <= LARGEST_MASK));
    for (int i = 0; i < node->n_inputs && computable; i++)
        computable = is_computable(node->inputs[i], budget);
    return computable;
}

/* The fold pass leaves a large mask to the kernels, so it is computed here only to be looked at. */
static bool compute(const struct node *node, struct arena *arena, struct tensor *value)
{
    if (node->op == OP_CONSTANT) {
        *value = node->attributes.constant.value;
        return true;
    }
    struct tensor operands[3] = {0};
    for (int i = 0; i < node->n_inputs; i++)
        if (!compute(node->inputs[i], arena, &operands[i]))
            return false;
    if (node_class(node) == CLASS_VIEW && evaluate_view(node, operands, value))
        return true;
    struct diag diag = {0};
    bool computed = type_count(&node->type) <= LARGEST_MASK && evaluate_node(node, operands, value, &diag);
    if (computed)
        arena_adopt(arena, value->data, free);
    diag_clear(&diag);
    return computed;
}

/* Where a condition shows a key: nowhere above the diagonal, or on and below it and nowhere else. */
enum triangle { NO_TRIANGLE, WITHIN_TRIANGLE, WHOLE_TRIANGLE };

/* The values of a tensor that has only this one of its last two axes. NULL if they are not known. */
static const double *positions(const struct node *node, int axis, int64_t count, struct arena *arena)
{
    struct tensor value;
    if (type_count(&node->type) != count || node->type.dims[node->type.rank + axis] != count ||
        !is_computable(node, &(int){NODE_BUDGET}) || !compute(node, arena, &value))
        return NULL;
    struct type type = node->type;
    type.dtype = DTYPE_F64;
    struct tensor numbers = tensor_wrap(&type, arena_allocate(arena, (size_t)count, sizeof(double)));
    tensor_copy(&numbers, &value);
    return numbers.data;
}

/* Whether keys <= queries, for a row and a column of positions, holds just on and below the diagonal. That
 * takes no look at the square. */
static bool compares_positions(const struct node *keys, const struct node *queries, int64_t count)
{
    struct arena arena = {0};
    const double *key = positions(keys, -1, count, &arena), *query = positions(queries, -2, count, &arena);
    bool fits = key && query;
    for (int64_t i = 0; fits && i < count; i++)
        fits = key[i] <= query[i] && (i + 1 == count || query[i] < key[i + 1]);
    arena_release(&arena);
    return fits;
}

static bool is_stored_triangle(const struct tensor *value, bool shown_if, int64_t count)
{
    bool fits = true;
    for (int64_t i = 0; fits && i < type_count(&value->type); i++)
        fits = (tensor_float_at(value, i) == shown_if) == (i % count <= i / count % count);
    return fits;
}

/* Models that pack sequences compare the numbers of the key's and the query's, which are often all 0. */
static bool is_always(const struct node *condition, bool truth)
{
    double a, b;
    condition = node_under_views(condition);
    if (condition->op != OP_EQUAL)
        return is_uniform(condition, &a) && (a != 0) == truth;
    return is_uniform(condition->inputs[0], &a) && is_uniform(condition->inputs[1], &b) &&
           fabs(a) < LARGEST_MASK && (a == b) == truth;
}

static enum triangle triangle_of(const struct node *node, bool shown_if, int64_t count, int depth)
{
    int rank = node->type.rank;
    if (!depth || rank < 2 || node->type.dims[rank - 1] != count || node->type.dims[rank - 2] != count)
        return NO_TRIANGLE;
    bool is_whole = false;
    if (node->op == OP_RESHAPE || node->op == OP_BROADCAST)
        return triangle_of(node->inputs[0], shown_if, count, depth - 1);
    for (int i = 0; node->op == (shown_if ? OP_AND : OP_OR) && i < 2; i++) {
        enum triangle triangle = triangle_of(node->inputs[i], shown_if, count, depth - 1);
        if (triangle != NO_TRIANGLE)
            return is_always(node->inputs[1 - i], shown_if) ? triangle : WITHIN_TRIANGLE;
    }
    if (node->op == (shown_if ? OP_LESS_EQUAL : OP_LESS))
        is_whole = compares_positions(node->inputs[!shown_if], node->inputs[shown_if], count);
    else if (is_fixed_constant(node))
        is_whole = is_stored_triangle(&node->attributes.constant.value, shown_if, count);
    return is_whole ? WHOLE_TRIANGLE : NO_TRIANGLE;
}

/* Of a bias where(condition, a, b), in which one of the two is `hidden` or less. `shown` gets the other. */
static enum triangle chosen_triangle(const struct node *bias, double hidden, const struct node **shown)
{
    for (int i = 1; bias->op == OP_WHERE && bias->type.dims[2] > 1 && i <= 2; i++) {
        double value;
        *shown = bias->inputs[i];
        if (is_uniform(bias->inputs[3 - i], &value) && value <= hidden)
            return bias->type.dims[2] == bias->type.dims[3]
                       ? triangle_of(bias->inputs[0], i == 1, bias->type.dims[3], MOST_DEPTH)
                       : NO_TRIANGLE;
    }
    return NO_TRIANGLE;
}

bool hides_later_keys(const struct node *bias)
{
    const struct node *shown;
    return chosen_triangle(bias, -INFINITY, &shown) != NO_TRIANGLE;
}

enum mask_kind mask_kind(const struct node *bias)
{
    const int64_t *dims = bias->type.dims;
    const struct node *shown;
    double value;
    if (chosen_triangle(bias, hiding_score, &shown) == WHOLE_TRIANGLE && is_uniform(shown, &value) &&
        value == 0)
        return MASK_CAUSAL;
    bool square = dims[2] == dims[3];
    if (dims[0] != 1 || dims[1] != 1 || (dims[2] != 1 && !square) ||
        !is_computable(bias, &(int){NODE_BUDGET}))
        return MASK_OTHER;
    struct arena arena = {0};
    struct tensor mask;
    bool fits = compute(bias, &arena, &mask);
    struct tensor row = tensor_wrap(&(struct type){DTYPE_F64, 4, {1, 1, 1, dims[3]}},
                                    arena_allocate(&arena, (size_t)dims[3], sizeof(double)));
    const double *values = row.data;
    for (int64_t query = 0; query < dims[2] && fits; query++) {
        struct tensor stored = tensor_slice(&mask, 2, query, 1);
        tensor_copy(&row, &stored);
        for (int64_t key = 0; key < dims[3]; key++)
            fits &= key <= query || !square ? values[key] == 0 : values[key] <= hiding_score;
    }
    arena_release(&arena);
    return !fits ? MASK_OTHER : dims[2] == 1 ? MASK_EMPTY : MASK_CAUSAL;
}
