/* Normalisation. mpc's statistics are always at least FP32, so `stash_type` asks for nothing more. */
#include "frontend/onnx/operators/compose.h"
#include "frontend/onnx/training.h"

#include <inttypes.h>
#include <string.h>

static double epsilon_of(struct call *call)
{
    return call_real(call, "epsilon", 1e-5f);
}

static struct node *normalize(struct call *call, struct node *x, int64_t axes, bool centered)
{
    union attributes attributes = {0};
    attributes.normalize.axes = axes;
    attributes.normalize.centered = centered;
    attributes.normalize.epsilon = epsilon_of(call);
    return graph_add(call->graph, OP_NORMALIZE, &x, 1, &attributes, NULL);
}

static struct node *scale_and_shift(struct call *call, struct node *x, struct node *scale, struct node *shift)
{
    x = build_binary(call->graph, OP_MUL, x, scale);
    return build_cast(call->graph, shift ? build_binary(call->graph, OP_ADD, x, shift) : x,
                      call->x->type.dtype);
}

/* An input with `count` values, along the channels of a tensor of this rank. */
static struct node *per_channel(struct call *call, int index, int64_t count, int rank)
{
    struct node *values = call_input(call, index);
    if (values->type.rank != 1 || values->type.dims[0] != count)
        return graph_fail(call->graph, "'%s' is %s, but must hold %" PRId64 " values",
                          call->source->inputs[index], type_name(&values->type).text, count);
    return compose_along(call->graph, values, rank > 1, MAX(rank, 1));
}

static struct node *variance_about(struct graph *graph, struct node *x, struct node *mean, int64_t axes)
{
    struct node *centered = build_binary(graph, OP_SUB, x, mean);
    return build_mean(graph, build_binary(graph, OP_MUL, centered, centered), axes);
}

static struct node *moved_toward(struct call *call, int index, struct node *statistic)
{
    struct graph *graph = call->graph;
    struct node *old = latest_statistic(call, index);
    double momentum = call_real(call, "momentum", 0.9f);
    struct node *step = build_with_scalar(graph, OP_MUL, compose_along(graph, statistic, 0, 1), 1 - momentum);
    struct node *next = build_binary(graph, OP_ADD, build_with_scalar(graph, OP_MUL, old, momentum), step);
    next = build_cast(graph, next, old->type.dtype);
    move_statistic(call, index, next);
    return next;
}

/* Before opset 9, a batch norm may have values for each element of a sample. */
static bool is_per_element(struct call *call)
{
    const struct type *x = &call->x->type;
    bool fits = !call_integer(call, "spatial", 1) && x->rank > 2;
    for (int i = 1; fits && i < 5; i++) {
        const struct type *values = &call_input(call, i)->type;
        fits =
            values->rank == x->rank - 1 && !memcmp(values->dims, x->dims + 1, values->rank * sizeof *x->dims);
    }
    return fits;
}

/* At inference, one multiplication and one addition by constants, which fold into a convolution. */
static struct node *batch_norm(struct call *call)
{
    struct graph *graph = call->graph;
    struct node *x = call->x, *given[5] = {0};
    int rank = x->type.rank;
    bool per_element = is_per_element(call);
    for (int i = 1; i < 5; i++)
        given[i] =
            per_element ? call_input(call, i) : per_channel(call, i, rank > 1 ? x->type.dims[1] : 1, rank);
    call_ignore(call, "momentum");
    if (call->opset < 14 && call->n_outputs > 1)
        return graph_fail(graph, "training mode is not supported before opset 14");
    bool exported = call->opset >= 14 && call_integer(call, "training_mode", 0);
    if (uses_batch_statistics(call, 3, exported)) {
        if (per_element)
            return graph_fail(graph, "with spatial = 0 its statistics cannot be trained; --freeze '%s'",
                              call->source->inputs[3]);
        int64_t axes = axes_from(0, rank) & ~2;
        call_output(call, 1, moved_toward(call, 3, build_reduce(graph, OP_MEAN, x, axes)));
        call_output(call, 2, moved_toward(call, 4, build_reduce(graph, OP_VARIANCE, x, axes)));
        return scale_and_shift(call, normalize(call, x, axes, true), given[1], given[2]);
    }
    for (int i = 1; exported && i < 3; i++)
        call_output(call, i, call_input(call, 2 + i));
    struct node *deviation =
        build_unary(graph, OP_SQRT, build_with_scalar(graph, OP_ADD, given[4], epsilon_of(call)));
    struct node *scale = build_binary(graph, OP_DIV, given[1], deviation);
    return scale_and_shift(
        call, x, scale, build_binary(graph, OP_SUB, given[2], build_binary(graph, OP_MUL, given[3], scale)));
}

static struct node *channel_affine(struct call *call, struct node *x, int64_t channels)
{
    int rank = x ? x->type.rank : 0;
    return scale_and_shift(call, x, per_channel(call, 1, channels, rank),
                           per_channel(call, 2, channels, rank));
}

static struct node *instance_norm(struct call *call)
{
    if (!check_rank(call, 0, 2, MAX_RANK))
        return NULL;
    return channel_affine(call, normalize(call, call->x, axes_from(2, call->x->type.rank), true),
                          call->x->type.dims[1]);
}

/* Before opset 21, the scale and the shift have one value for each group. */
static struct node *group_norm(struct call *call)
{
    const struct type *type = &call->x->type;
    int64_t groups = call_integer(call, "num_groups", 0);
    call_ignore(call, "stash_type");
    if (!check_rank(call, 0, 2, MAX_RANK - 1))
        return NULL;
    if (groups < 1 || type->dims[1] % groups)
        return graph_fail(call->graph, "%" PRId64 " groups do not divide the channels of %s", groups,
                          type_name(type).text);
    struct type grouped = {.rank = type->rank + 1, .dims = {type->dims[0], groups, type->dims[1] / groups}};
    for (int axis = 2; axis < type->rank; axis++)
        grouped.dims[axis + 1] = type->dims[axis];
    struct node *x = normalize(call, compose_reshape_like(call->graph, call->x, &grouped),
                               axes_from(2, grouped.rank), true);
    if (call->opset < 21)
        return compose_reshape_like(call->graph, channel_affine(call, x, groups), type);
    return channel_affine(call, compose_reshape_like(call->graph, x, type), type->dims[1]);
}

static struct node *layer_norm(struct call *call)
{
    struct graph *graph = call->graph;
    int64_t axes = axes_from(call_axis(call, -1), call->x->type.rank);
    enum dtype stash = DTYPE_F32;
    if (!read_dtype(graph, call_integer(call, "stash_type", 1), &stash))
        return NULL;
    if (call->n_outputs > 1) {
        struct node *x = build_cast(graph, call->x, stash), *mean = build_mean(graph, x, axes);
        struct node *variance =
            build_with_scalar(graph, OP_ADD, variance_about(graph, x, mean, axes), epsilon_of(call));
        call_output(call, 1, mean);
        call_output(call, 2, build_unary(graph, OP_RSQRT, variance));
    }
    return scale_and_shift(call, normalize(call, call->x, axes, true), call_input(call, 1),
                           call_input(call, 2));
}

static struct node *rms_norm(struct call *call)
{
    call_ignore(call, "stash_type");
    struct node *scale = call_input(call, 1);
    struct node *x = normalize(call, call->x, axes_from(call_axis(call, -1), call->x->type.rank), false);
    return build_cast(call->graph, build_binary(call->graph, OP_MUL, x, scale), scale->type.dtype);
}

static struct node *mean_variance_norm(struct call *call)
{
    struct graph *graph = call->graph;
    struct integers listed = call_integers(call, "axes");
    int rank = call->x->type.rank;
    int64_t axes = checked_axes(call, listed.at ? listed : (struct integers){(int64_t[]){0, 2, 3}, 3}, rank);
    axes = axes ? axes : axes_from(0, rank);
    struct node *mean = build_mean(graph, call->x, axes);
    struct node *deviation = compose_root(call, variance_about(graph, call->x, mean, axes), 2);
    return build_binary(graph, OP_DIV, build_binary(graph, OP_SUB, call->x, mean),
                        build_with_scalar(graph, OP_ADD, deviation, call_real(call, "epsilon", 1e-9)));
}

/* A vector of zeros stays as it is. */
static struct node *unit_length(struct call *call)
{
    struct graph *graph = call->graph;
    struct node *x = call->x;
    int64_t order = call_integer(call, "p", 2), axes = 1 << call_axis(call, -1);
    if (order != 1 && order != 2)
        return graph_fail(graph, "'p' must be 1 or 2, not %" PRId64, order);
    struct node *terms = order == 1 ? build_unary(graph, OP_ABS, x) : build_binary(graph, OP_MUL, x, x);
    struct node *length = build_reduce(graph, OP_REDUCE_SUM, terms, axes);
    length = build_where(graph, build_with_scalar(graph, OP_EQUAL, length, 0),
                         build_scalar(graph, x->type.dtype, 1), length);
    return build_binary(graph, OP_DIV, x, order == 1 ? length : build_unary(graph, OP_SQRT, length));
}

static struct node *local_response_norm(struct call *call)
{
    struct graph *graph = call->graph;
    int64_t size = call_integer(call, "size", 0);
    if (!check_rank(call, 0, 2, MAX_RANK) || size < 1)
        return graph_fail(graph, "'size' must be given and positive");
    union attributes attributes = {0};
    for (int axis = 0; axis < call->x->type.rank; axis++)
        attributes.window.size[axis] = attributes.window.stride[axis] = attributes.window.dilation[axis] = 1;
    attributes.window.size[1] = size;
    attributes.window.before[1] = (size - 1) / 2;
    attributes.window.after[1] = size / 2;
    struct node *squares = build_binary(graph, OP_MUL, call->x, call->x);
    struct node *energy = graph_add(graph, OP_WINDOW_SUM, &squares, 1, &attributes, NULL);
    energy = build_with_scalar(graph, OP_MUL, energy, call_real(call, "alpha", 1e-4f) / (double)size);
    energy = build_with_scalar(graph, OP_ADD, energy, call_real(call, "bias", 1));
    return build_binary(graph, OP_DIV, call->x,
                        build_with_scalar(graph, OP_POW, energy, call_real(call, "beta", 0.75)));
}

const struct onnx_operator onnx_norms[] = {
    {"BatchNormalization", 7, 5, 5, batch_norm, .statistics = INPUT(3) | INPUT(4),
     .weights = INPUT(1) | INPUT(2)},
    {"GroupNormalization", 18, 3, 3, group_norm, .weights = INPUT(1) | INPUT(2)},
    {"InstanceNormalization", 6, 3, 3, instance_norm, .weights = INPUT(1) | INPUT(2)},
    {"LRN", 1, 1, 1, local_response_norm},
    {"LayerNormalization", 1, 2, 3, layer_norm, .weights = INPUT(1) | INPUT(2)},
    {"LpNormalization", 1, 1, 1, unit_length},
    {"MeanVarianceNormalization", 9, 1, 1, mean_variance_norm},
    {"RMSNormalization", 23, 2, 2, rms_norm, .weights = INPUT(1)},
    {0},
};
