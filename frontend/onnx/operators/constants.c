/* Operators whose results do not depend on the values of a tensor that is computed at run time. */
#include "frontend/onnx/counts.h"
#include "frontend/onnx/operators/compose.h"
#include "frontend/onnx/ranges.h"
#include "ir/counts.h"

#include <math.h>

static struct node *constant(struct call *call)
{
    struct graph *graph = call->graph;
    const Onnx__Attribute *value;
    if ((value = call_attribute(call, "value", FORM_TENSOR)))
        return read_tensor(&call->importer->reader, value->tensor);
    if ((value = call_attribute(call, "value_float", FORM_REAL)))
        return build_scalar(graph, DTYPE_F32, value->real);
    if ((value = call_attribute(call, "value_int", FORM_INTEGER)))
        return build_integer(graph, DTYPE_I64, value->integer);
    if ((value = call_attribute(call, "value_floats", FORM_REALS)))
        return compose_list(graph, &(struct type){DTYPE_F32, 1, {(int64_t)value->n_reals}}, value->reals);
    if ((value = call_attribute(call, "value_ints", FORM_INTEGERS)))
        return compose_list(graph, &(struct type){DTYPE_I64, 1, {(int64_t)value->n_integers}},
                            value->integers);
    return call->n_arguments ? NULL : graph_fail(graph, "it has no value");
}

static struct node *constant_of_shape(struct call *call)
{
    struct graph *graph = call->graph;
    const Onnx__Attribute *given = call_attribute(call, "value", FORM_TENSOR);
    struct node *value =
        given ? read_tensor(&call->importer->reader, given->tensor) : build_scalar(graph, DTYPE_F32, 0);
    struct sizes shape;
    return input_sizes(call, 0, &shape)
               ? build_sized_broadcast(graph, build_reshape(graph, value, 0, NULL), &shape)
               : NULL;
}

static int64_t clamp_bound(int64_t bound, int rank)
{
    return bound < 0 ? MAX(bound + rank, 0) : MIN(bound, rank);
}

static struct node *shape(struct call *call)
{
    const struct type *type = &call->x->type;
    int64_t start = clamp_bound(call_integer(call, "start", 0), type->rank);
    int64_t end = clamp_bound(call_integer(call, "end", type->rank), type->rank);
    struct node *sizes[MAX_RANK];
    bool is_fixed = true;
    for (int axis = (int)start; axis < end; axis++)
        is_fixed &= !node_count(call->x, axis) && !axis_varies(call->x, axis);
    if (is_fixed)
        return compose_list(call->graph, &(struct type){DTYPE_I64, 1, {MAX(end - start, 0)}},
                            type->dims + start);
    for (int axis = (int)start; axis < end; axis++)
        sizes[axis - start] = compose_along(call->graph, import_size(call, axis), 0, 1);
    return build_concat(call->graph, sizes, (int)(end - start), 0);
}

static struct node *size(struct call *call)
{
    if (!call->x->counts && !call->x->extents)
        return build_integer(call->graph, DTYPE_I64, type_count(&call->x->type));
    struct node *product = import_size(call, 0);
    for (int axis = 1; axis < call->x->type.rank; axis++)
        product = build_binary(call->graph, OP_MUL, product, import_size(call, axis));
    return product;
}

/* NaN where there is no such count. */
static double range_length(struct call *call)
{
    struct tensor bounds[3];
    for (int i = 0; i < 3; i++)
        if (!input_values(call, i, &bounds[i]) || type_count(&bounds[i].type) != 1)
            return NAN;
    if (dtype_is_float(call->x->type.dtype)) {
        double start = tensor_float_at(&bounds[0], 0), limit = tensor_float_at(&bounds[1], 0);
        double step = tensor_float_at(&bounds[2], 0);
        return ceil(call->x->type.dtype == DTYPE_F64 ? (limit - start) / step
                                                     : (float)(limit - start) / (float)step);
    }
    long double distance = (long double)tensor_integer_at(&bounds[1], 0) - tensor_integer_at(&bounds[0], 0);
    return (double)ceill(distance / tensor_integer_at(&bounds[2], 0));
}

static const struct extent *varying_length(struct call *call)
{
    struct graph *graph = call->graph;
    const struct extent *bounds[3];
    for (int i = 0; i < 3; i++) {
        struct extent_list list = input_extents(call, i);
        if (!list.at || list.count != 1)
            return extent_number(graph, NAN);
        bounds[i] = *list.at;
    }
    const struct extent *steps =
        extent_apply(graph, FORMULA_DIVIDE, extent_subtract(graph, bounds[1], bounds[0]), bounds[2]);
    if (call->x->type.dtype == DTYPE_F32)
        steps = extent_apply(graph, FORMULA_TO_F32, steps, NULL);
    return extent_apply(graph, FORMULA_CEIL, steps, NULL);
}

static struct node *range(struct call *call)
{
    struct graph *graph = call->graph;
    call_ignore(call, "stash_type"); /* nothing accumulates */
    bool varies = input_varies(call, 0) || input_varies(call, 1) || input_varies(call, 2);
    const struct extent *length = varies ? varying_length(call) : extent_number(graph, range_length(call));
    if (!isfinite(length->least) || length->most > MAX_ELEMENTS)
        return graph_fail(graph, "it needs three scalars that give at most %d elements", MAX_ELEMENTS);
    enum dtype dtype = call->x->type.dtype;
    struct node *places = build_positions(graph, extent_with(graph, FORMULA_MAXIMUM, length, 0), 0, 1);
    places = build_cast(graph, places, dtype_is_half(dtype) ? DTYPE_F32 : dtype);
    struct node *steps =
        build_binary(graph, OP_MUL, places, build_reshape(graph, call_input(call, 2), 0, NULL));
    return build_cast(graph, build_binary(graph, OP_ADD, steps, build_reshape(graph, call->x, 0, NULL)),
                      dtype);
}

static struct node *eye_like(struct call *call)
{
    struct graph *graph = call->graph;
    const Onnx__Attribute *element = call_attribute(call, "dtype", FORM_INTEGER);
    enum dtype dtype = call->x->type.dtype;
    if (!check_rank(call, 0, 2, 2) || (element && !read_dtype(graph, element->integer, &dtype)))
        return NULL;
    struct node *offsets =
        build_binary(graph, OP_SUB, compose_places(graph, call->x, 1), compose_places(graph, call->x, 0));
    struct node *diagonal = build_integer(graph, DTYPE_I64, call_integer(call, "k", 0));
    return build_cast(graph, build_binary(graph, OP_EQUAL, offsets, diagonal), dtype);
}

const struct onnx_operator onnx_constants[] = {
    {"Constant", 1, 0, 0, constant},
    {"ConstantOfShape", 9, 1, 1, constant_of_shape, .known = INPUT(0), .sized = INPUT(0)},
    {"EyeLike", 9, 1, 1, eye_like},
    {"Range", 11, 3, 3, range, .known = INPUT(0) | INPUT(1) | INPUT(2),
     .sized = INPUT(0) | INPUT(1) | INPUT(2)},
    {"Shape", 1, 1, 1, shape},
    {"Size", 1, 1, 1, size},
    {0},
};
