/* The nodes that lead from the sizes to such a tensor are evaluated on extents. A truth is 0 or 1, so nothing
 * needs deciding until an If. */
#include "frontend/onnx/ranges.h"

#include "frontend/onnx/operators/compose.h"
#include "ir/reference/evaluate.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum { MOST_ELEMENTS = 64, DEEPEST = 200 };

struct operand {
    const struct extent *const *at;
    struct tensor places; /* i64: where in `at` each element is */
};

static const struct extent **new_list(struct importer *importer, int64_t count)
{
    return (const struct extent **)arena_allocate(&importer->scratch, (size_t)MAX(count, 1), sizeof(void *));
}

static const struct extent *negated(struct graph *graph, const struct extent *x)
{
    return extent_with(graph, FORMULA_MULTIPLY, x, -1);
}

static const struct extent *is_positive(struct graph *graph, const struct extent *x)
{
    x = extent_with(graph, FORMULA_MAXIMUM, extent_apply(graph, FORMULA_CEIL, x, NULL), 0);
    return extent_with(graph, FORMULA_MINIMUM, x, 1);
}

static const struct extent *magnitude(struct graph *graph, const struct extent *x)
{
    return extent_apply(graph, FORMULA_MAXIMUM, x, negated(graph, x));
}

static const struct extent *opposite(struct graph *graph, const struct extent *truth)
{
    return extent_with(graph, FORMULA_ADD, negated(graph, truth), 1);
}

static const struct extent *truncated(struct graph *graph, const struct extent *x)
{
    return extent_apply(graph, FORMULA_ADD,
                        extent_apply(graph, FORMULA_FLOOR, extent_with(graph, FORMULA_MAXIMUM, x, 0), NULL),
                        extent_apply(graph, FORMULA_CEIL, extent_with(graph, FORMULA_MINIMUM, x, 0), NULL));
}

static const struct extent *quotient(struct graph *graph, const struct extent *a, const struct extent *b)
{
    if (!a || !b || (b->least <= 0 && b->most >= 0))
        return NULL;
    return a->least >= 0 && b->least > 0 ? extent_floor_divide(graph, a, b)
                                         : truncated(graph, extent_apply(graph, FORMULA_DIVIDE, a, b));
}

static const struct extent *chosen(struct graph *graph, const struct extent *const *x)
{
    if (!x[0] || !x[1] || !x[2])
        return NULL;
    if (!extent_varies(x[0]))
        return x[x[0]->number != 0 ? 1 : 2];
    if (!(fmax(fmax(-x[1]->least, x[1]->most), fmax(-x[2]->least, x[2]->most)) <= 0x1p52))
        return NULL;
    return extent_apply(graph, FORMULA_ADD, extent_apply(graph, FORMULA_MULTIPLY, x[0], x[1]),
                        extent_apply(graph, FORMULA_MULTIPLY, opposite(graph, x[0]), x[2]));
}

static const struct extent *exact_result(struct graph *graph, const struct node *node,
                                         const struct extent *const *x)
{
    bool is_float = dtype_is_float(node->type.dtype), is_bool = node->type.dtype == DTYPE_BOOL;
    switch (node->op) {
    case OP_COPY:
    case OP_DETACH: return x[0];
    case OP_CAST:
        return is_bool    ? is_positive(graph, magnitude(graph, x[0]))
               : is_float ? x[0]
                          : truncated(graph, x[0]);
    case OP_NEG: return negated(graph, x[0]);
    case OP_ABS: return magnitude(graph, x[0]);
    case OP_RELU: return extent_with(graph, FORMULA_MAXIMUM, x[0], 0);
    case OP_FLOOR: return extent_apply(graph, FORMULA_FLOOR, x[0], NULL);
    case OP_CEIL: return extent_apply(graph, FORMULA_CEIL, x[0], NULL);
    case OP_SQRT: return extent_with(graph, FORMULA_POWER, x[0], 0.5);
    case OP_POW: return extent_apply(graph, FORMULA_POWER, x[0], x[1]);
    case OP_ADD: return extent_apply(graph, FORMULA_ADD, x[0], x[1]);
    case OP_SUB: return extent_subtract(graph, x[0], x[1]);
    case OP_MUL: return extent_apply(graph, FORMULA_MULTIPLY, x[0], x[1]);
    case OP_DIV:
        return is_float ? extent_apply(graph, FORMULA_DIVIDE, x[0], x[1]) : quotient(graph, x[0], x[1]);
    case OP_REM:
        return extent_subtract(graph, x[0],
                               extent_apply(graph, FORMULA_MULTIPLY, x[1], quotient(graph, x[0], x[1])));
    case OP_MAXIMUM: return extent_apply(graph, FORMULA_MAXIMUM, x[0], x[1]);
    case OP_MINIMUM: return extent_apply(graph, FORMULA_MINIMUM, x[0], x[1]);
    case OP_LESS: return is_positive(graph, extent_subtract(graph, x[1], x[0]));
    case OP_LESS_EQUAL: return opposite(graph, is_positive(graph, extent_subtract(graph, x[0], x[1])));
    case OP_NOT_EQUAL: return is_positive(graph, magnitude(graph, extent_subtract(graph, x[0], x[1])));
    case OP_EQUAL:
        return opposite(graph, is_positive(graph, magnitude(graph, extent_subtract(graph, x[0], x[1]))));
    case OP_NOT: return opposite(graph, x[0]);
    case OP_AND: return is_bool ? extent_apply(graph, FORMULA_MINIMUM, x[0], x[1]) : NULL;
    case OP_OR: return is_bool ? extent_apply(graph, FORMULA_MAXIMUM, x[0], x[1]) : NULL;
    case OP_XOR: return is_bool ? magnitude(graph, extent_subtract(graph, x[0], x[1])) : NULL;
    case OP_WHERE: return chosen(graph, x);
    default: return NULL;
    }
}

/* NULL where the type might not hold it. */
static const struct extent *stored_as(struct graph *graph, const struct extent *x, enum dtype dtype)
{
    if (!x || dtype == DTYPE_F64 || dtype == DTYPE_BOOL)
        return x;
    if (dtype == DTYPE_F32)
        return extent_apply(graph, FORMULA_TO_F32, x, NULL);
    double limit = dtype == DTYPE_I64 ? 0x1p63 : dtype == DTYPE_I32 ? INT32_MAX : -1;
    return fmax(-x->least, x->most) <= limit ? x : NULL;
}

static bool compute(struct graph *graph, const struct node *node, const struct operand *operands,
                    const struct extent **result)
{
    for (int64_t i = 0; i < type_count(&node->type); i++) {
        const struct extent *elements[3] = {0};
        for (int k = 0; k < node->n_inputs; k++) {
            struct tensor places = tensor_broadcast(&operands[k].places, &node->type);
            elements[k] = operands[k].at[tensor_integer_at(&places, i)];
        }
        if (!(result[i] = stored_as(graph, exact_result(graph, node, elements), node->type.dtype)))
            return false;
    }
    return true;
}

/* The evaluator moves the elements' places, counted through all of the operands. */
static bool move(const struct node *node, const struct operand *operands, const struct extent **result)
{
    struct tensor *places = allocate((size_t)node->n_inputs, sizeof *places), moved = {0};
    int64_t *numbers = allocate((size_t)node->n_inputs * MOST_ELEMENTS, sizeof *numbers);
    bool known = true;
    for (int k = 0; k < node->n_inputs; k++) {
        bool is_index = node->op == OP_GATHER && k;
        places[k] = tensor_wrap(&operands[k].places.type, numbers + (ptrdiff_t)k * MOST_ELEMENTS);
        for (int i = 0; i < type_count(&places[k].type); i++) {
            known &= !is_index ||
                     (!extent_varies(operands[k].at[i]) && fabs(operands[k].at[i]->number) < MOST_ELEMENTS);
            numbers[k * MOST_ELEMENTS + i] =
                is_index && known ? (int64_t)operands[k].at[i]->number : k * MOST_ELEMENTS + i;
        }
    }
    struct node on_places = *node;
    struct diag ignored = {0};
    on_places.type.dtype = DTYPE_I64;
    known = known && evaluate_node(&on_places, places, &moved, &ignored);
    for (int64_t i = 0; known && i < type_count(&node->type); i++)
        result[i] = operands[tensor_integer_at(&moved, i) / MOST_ELEMENTS]
                        .at[tensor_integer_at(&moved, i) % MOST_ELEMENTS];
    diag_clear(&ignored);
    free(moved.data);
    free(numbers);
    free(places);
    return known;
}

static bool reduce(struct graph *graph, const struct node *node, const struct operand *x,
                   const struct extent **result)
{
    enum formula_op step = node->op == OP_REDUCE_SUM       ? FORMULA_ADD
                           : node->op == OP_REDUCE_PRODUCT ? FORMULA_MULTIPLY
                           : node->op == OP_REDUCE_MAX     ? FORMULA_MAXIMUM
                                                           : FORMULA_MINIMUM;
    if (type_count(&node->type) != 1 || !type_count(&x->places.type))
        return false;
    *result = x->at[0];
    for (int64_t i = 1; i < type_count(&x->places.type); i++)
        *result = extent_apply(graph, step, *result, x->at[i]);
    return (*result = stored_as(graph, *result, node->type.dtype));
}

static const struct extent *const *known_extents(struct importer *importer, const struct node *node)
{
    struct tensor values;
    const struct extent **list = new_list(importer, type_count(&node->type));
    if (!known_value(importer, node, &values))
        return NULL;
    for (int64_t i = 0; i < type_count(&node->type); i++)
        list[i] = extent_number(importer->graph, tensor_float_at(&values, i));
    return list;
}

static const struct extent *const *elements_of(struct importer *importer, const struct node *node, int depth);

static const struct extent *const *evaluate(struct importer *importer, const struct node *node, int depth)
{
    const struct extent **result = new_list(importer, type_count(&node->type));
    if ((*result = node_as_extent(importer->graph, node)))
        return result;
    if (!runtime_source(importer, node))
        return known_extents(importer, node);
    int64_t in_order[MOST_ELEMENTS];
    for (int i = 0; i < MOST_ELEMENTS; i++)
        in_order[i] = i;
    struct operand *operands =
        arena_allocate(&importer->scratch, (size_t)node->n_inputs + 1, sizeof *operands);
    for (int k = 0; k < node->n_inputs; k++) {
        operands[k] = (struct operand){elements_of(importer, node->inputs[k], depth + 1),
                                       tensor_wrap(&node->inputs[k]->type, in_order)};
        operands[k].places.type.dtype = DTYPE_I64;
        if (!operands[k].at)
            return NULL;
    }
    enum op_class class = node_class(node);
    bool moves =
        (class == CLASS_VIEW && node->n_inputs == 1) || node->op == OP_CONCAT || node->op == OP_GATHER;
    bool known = moves ? move(node, operands, result)
                 : class == CLASS_ELEMENTWISE
                     ? compute(importer->graph, node, operands, result)
                     : class == CLASS_REDUCE && reduce(importer->graph, node, operands, result);
    return known ? result : NULL;
}

static const struct extent *const *elements_of(struct importer *importer, const struct node *node, int depth)
{
    if (node->extents || node->counts || type_count(&node->type) > MOST_ELEMENTS || depth > DEEPEST)
        return NULL;
    struct extent_list *list = map_get(&importer->extents, (const void *)&node, sizeof(void *));
    if (!list) {
        list = arena_copy(&importer->scratch, &(struct extent_list){evaluate(importer, node, depth)},
                          sizeof *list);
        *map_slot(&importer->extents, (const void *)&node, sizeof(void *)) = list;
    }
    return list->at;
}

struct extent_list extents_in(struct importer *importer, const struct node *node)
{
    if (!node || !graph_has_ranges(importer->graph) || !runtime_source(importer, node))
        return (struct extent_list){0};
    return (struct extent_list){elements_of(importer, node, 0), type_count(&node->type)};
}

bool input_varies(struct call *call, int index)
{
    return extents_in(call->importer, call_input(call, index)).at;
}

struct extent_list input_extents(struct call *call, int index)
{
    struct tensor values;
    if (input_varies(call, index))
        return extents_in(call->importer, call_input(call, index));
    if (!input_values(call, index, &values))
        return (struct extent_list){0};
    return (struct extent_list){known_extents(call->importer, call_input(call, index)),
                                type_count(&values.type)};
}

bool input_sizes(struct call *call, int index, struct sizes *sizes)
{
    int64_t count = type_count(&call_input(call, index)->type);
    if (count > MAX_RANK)
        return graph_fail(call->graph, "a tensor has at most %d axes, not %" PRId64, MAX_RANK, count);
    struct extent_list list = input_extents(call, index);
    sizes->rank = (int)list.count;
    for (int axis = 0; list.at && axis < sizes->rank; axis++)
        sizes->at[axis] = truncated(call->graph, list.at[axis]);
    return !call_failed(call);
}

/* One whole number becomes a word of the sizes, so that no kernel computes it. */
struct node *settled_by_ranges(struct importer *importer, struct node *node)
{
    struct graph *graph = importer->graph;
    struct extent_list list = extents_in(importer, node);
    double values[MOST_ELEMENTS];
    if (!list.at)
        return node;
    if (list.count == 1 && extent_varies(*list.at) && (*list.at)->is_whole &&
        (*list.at)->least >= -MAX_ELEMENTS && (*list.at)->most <= MAX_ELEMENTS)
        return compose_reshape_like(graph, build_extent(graph, *list.at, node->type.dtype), &node->type);
    for (int64_t i = 0; i < list.count; i++) {
        if (extent_varies(list.at[i]))
            return node;
        values[i] = list.at[i]->number;
    }
    struct type wide = node->type;
    wide.dtype = DTYPE_F64;
    struct tensor exact = tensor_wrap(&wide, values);
    struct tensor value =
        tensor_wrap(&node->type, arena_allocate(&graph->arena, MOST_ELEMENTS, sizeof(double)));
    tensor_copy(&value, &exact);
    return build_constant(graph, &value);
}

struct node *decided_by_ranges(struct importer *importer, struct node *condition)
{
    struct extent_list list = extents_in(importer, condition);
    bool is_false = false;
    if (!list.at || list.count != 1)
        return condition;
    return extent_decide(importer->graph, *list.at, IS_EQUAL, extent_number(importer->graph, 0), &is_false)
               ? build_integer(importer->graph, DTYPE_BOOL, !is_false)
               : NULL;
}
