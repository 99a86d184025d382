/* Reductions and running sums. */
#include "frontend/onnx/operators/compose.h"
#include "frontend/onnx/ranges.h"
#include "ir/counts.h"

#include <math.h>

enum reduction { SUM, PRODUCT, LARGEST, SMALLEST, MEAN, L1, L2, SUM_SQUARE, LOG_SUM, LOG_SUM_EXP };

/* That of no values is the type's own limit. */
static struct node *extreme(struct graph *graph, enum op op, struct node *x, int64_t axes)
{
    if (type_count(&x->type))
        return build_reduce(graph, op, x, axes);
    static const int64_t largest[DTYPE_COUNT] = {
        [DTYPE_I64] = INT64_MAX, [DTYPE_I32] = INT32_MAX, [DTYPE_I16] = INT16_MAX,
        [DTYPE_I8] = INT8_MAX,   [DTYPE_U8] = UINT8_MAX,  [DTYPE_BOOL] = 1};
    enum dtype dtype = x->type.dtype;
    struct sizes sizes = sizes_of(graph, x);
    for (int axis = 0; axis < sizes.rank; axis++)
        sizes.at[axis] = axes >> axis & 1 ? extent_number(graph, 1) : sizes.at[axis];
    int64_t smallest = dtype == DTYPE_U8 || dtype == DTYPE_BOOL ? 0 : -largest[dtype] - 1;
    struct node *limit = dtype_is_float(dtype)
                             ? build_scalar(graph, dtype, op == OP_REDUCE_MAX ? -INFINITY : INFINITY)
                             : build_integer(graph, dtype, op == OP_REDUCE_MAX ? smallest : largest[dtype]);
    return build_sized_broadcast(graph, limit, &sizes);
}

static struct node *sum(struct graph *graph, struct node *x, int64_t axes)
{
    return build_reduce(graph, OP_REDUCE_SUM, x, axes);
}

/* The largest value is taken off first, unless it is infinite. */
static struct node *log_sum_exp(struct graph *graph, struct node *x, int64_t axes)
{
    struct node *top = extreme(graph, OP_REDUCE_MAX, x, axes);
    struct node *finite = build_with_scalar(graph, OP_LESS, build_unary(graph, OP_ABS, top), INFINITY);
    top = build_where(graph, finite, top, build_scalar(graph, x->type.dtype, 0));
    struct node *total = sum(graph, build_unary(graph, OP_EXP, build_binary(graph, OP_SUB, x, top)), axes);
    return build_binary(graph, OP_ADD, build_unary(graph, OP_LOG, total), top);
}

static struct node *integer_mean(struct graph *graph, struct node *x, int64_t axes)
{
    struct node *total = sum(graph, build_cast(graph, x, DTYPE_I64), axes);
    for (int axis = 0; axis < x->type.rank; axis++)
        if (axes >> axis & 1)
            total = build_binary(graph, OP_DIV, total, build_count(graph, x, axis));
    return total;
}

static struct node *reduced(struct call *call, enum reduction kind, struct node *x, int64_t axes)
{
    struct graph *graph = call->graph;
    if (!x)
        return NULL;
    switch (kind) {
    case SUM: return sum(graph, x, axes);
    case PRODUCT: return build_reduce(graph, OP_REDUCE_PRODUCT, x, axes);
    case LARGEST: return extreme(graph, OP_REDUCE_MAX, x, axes);
    case SMALLEST: return extreme(graph, OP_REDUCE_MIN, x, axes);
    case MEAN:
        return dtype_is_float(x->type.dtype) ? build_mean(graph, x, axes) : integer_mean(graph, x, axes);
    case L1: return sum(graph, build_unary(graph, OP_ABS, x), axes);
    case L2: return compose_root(call, reduced(call, SUM_SQUARE, x, axes), 2);
    case SUM_SQUARE: return sum(graph, build_binary(graph, OP_MUL, x, x), axes);
    case LOG_SUM: return build_unary(graph, OP_LOG, sum(graph, x, axes));
    default: return log_sum_exp(graph, x, axes);
    }
}

static struct node *keep_or_drop(struct call *call, struct node *result, int64_t axes)
{
    return compose_squeeze(call->graph, result, call_integer(call, "keepdims", 1) ? 0 : axes);
}

static struct node *reduce(struct call *call)
{
    struct node *x = call->x;
    enum reduction kind = call->variant;
    int64_t moved = kind == SUM ? 13 : 18;
    int64_t axes = checked_axes(call, attribute_or_input(call, "axes", moved), x->type.rank);
    bool none_is_all = call->opset < moved || !call_integer(call, "noop_with_empty_axes", 0);
    if (!axes && none_is_all)
        axes = axes_from(0, x->type.rank);
    if (!dtype_is_float(x->type.dtype) && (kind == L2 || kind == LOG_SUM || kind == LOG_SUM_EXP))
        x = build_cast(call->graph, x, DTYPE_F64);
    struct node *result = build_cast(call->graph, reduced(call, kind, x, axes), call->x->type.dtype);
    return keep_or_drop(call, result, axes);
}

static struct node *arg_extreme(struct call *call)
{
    int axis = call_axis(call, 0);
    bool last = call_integer(call, "select_last_index", 0);
    return keep_or_drop(call, compose_arg_extreme(call->graph, call->variant, call->x, axis, last),
                        1 << axis);
}

static struct node *running_sum(struct call *call)
{
    struct graph *graph = call->graph;
    int axis = checked_axis(call, input_integer(call, 1, 0), call->x->type.rank);
    bool exclusive = call_integer(call, "exclusive", 0), backwards = call_integer(call, "reverse", 0);
    const struct extent *size = extent_of(graph, call->x, axis),
                        *start =
                            backwards ? extent_with(graph, FORMULA_ADD, size, -1) : extent_number(graph, 0);
    int64_t step = backwards ? -1 : 1;
    struct node *x = build_sized_slice(graph, call->x, axis, start, size, step);
    if (exclusive && size->most > 0)
        x = build_sized_pad(graph, x, axis, extent_number(graph, 1), extent_number(graph, -1), 0);
    return build_sized_slice(graph, build_along_axis(graph, OP_CUMSUM, x, axis), axis, start, size, step);
}

const struct onnx_operator onnx_reductions[] = {
    {"ArgMax", 1, 1, 1, arg_extreme, OP_REDUCE_MAX},
    {"ArgMin", 1, 1, 1, arg_extreme, OP_REDUCE_MIN},
    {"CumSum", 11, 2, 2, running_sum, .known = INPUT(1)},
    {"ReduceL1", 1, 1, 2, reduce, L1, .known = INPUT(1)},
    {"ReduceL2", 1, 1, 2, reduce, L2, .known = INPUT(1)},
    {"ReduceLogSum", 1, 1, 2, reduce, LOG_SUM, .known = INPUT(1)},
    {"ReduceLogSumExp", 1, 1, 2, reduce, LOG_SUM_EXP, .known = INPUT(1)},
    {"ReduceMax", 1, 1, 2, reduce, LARGEST, .known = INPUT(1)},
    {"ReduceMean", 1, 1, 2, reduce, MEAN, .known = INPUT(1)},
    {"ReduceMin", 1, 1, 2, reduce, SMALLEST, .known = INPUT(1)},
    {"ReduceProd", 1, 1, 2, reduce, PRODUCT, .known = INPUT(1)},
    {"ReduceSum", 1, 1, 2, reduce, SUM, .known = INPUT(1)},
    {"ReduceSumSquare", 1, 1, 2, reduce, SUM_SQUARE, .known = INPUT(1)},
    {0},
};
