/* For each operation, what its operands' padding must hold, and what its result's then does. */
#include "ir/extents/padding.h"
#include "ir/recurrence.h"

#include <math.h>

struct masking {
    struct graph *graph;
    const struct node *node;
    struct padded *operands;
    int n_operands;
    union attributes attributes;
    struct padded result;
};

/* The operation itself, on the operands as they are now. */
static struct node *emit(struct masking *masking)
{
    struct graph *graph = masking->graph;
    struct node **inputs =
        (struct node **)arena_allocate(&graph->arena, (size_t)masking->n_operands, sizeof(void *));
    for (int i = 0; i < masking->n_operands; i++)
        inputs[i] = masking->operands[i].node;
    struct node *node = graph_add(graph, masking->node->op, inputs, masking->n_operands, &masking->attributes,
                                  &masking->node->type);
    if (node && masking->node->op == OP_COPY)
        node->type.dtype = masking->node->type.dtype;
    return masking->result.node = node;
}

/* Makes this axis of the first `count` operands one axis of the result. A table of positions that meets
 * copies is made to repeat its last entry too, which is cheap and spares every later mask. */
static void join_axis(struct masking *masking, int axis, int count)
{
    struct padded *operands = masking->operands, *first = NULL;
    bool meets_copies = false;
    for (struct padded *x = operands; x < operands + count; x++) {
        first = first || !x->axes[axis].n_parts ? first : x;
        if (first)
            match_parts(masking->graph, first, axis, x, axis);
    }
    for (struct padded *x = operands; first && x < operands + count; x++) {
        match_parts(masking->graph, first, axis, x, axis);
        meets_copies |= x->is_data && x->axes[axis].n_parts && !x->axes[axis].is_loose;
    }
    if (!first)
        return;
    struct padded_axis *result = &masking->result.axes[axis];
    *result = first->axes[axis];
    result->is_loose = result->is_zero = false;
    for (struct padded *x = operands; x < operands + count; x++) {
        if (meets_copies && !x->is_data)
            repeat_last(masking->graph, x, 1 << axis);
        result->is_loose |= x->axes[axis].is_loose;
    }
}

static void join_all_but(struct masking *masking, int64_t axes)
{
    for (int axis = 0; axis < masking->node->type.rank; axis++)
        if (!(axes >> axis & 1))
            join_axis(masking, axis, masking->n_operands);
}

static void set_axis(struct masking *masking, int axis, bool is_loose)
{
    masking->result.axes[axis] = plain_axis(extent_of(masking->graph, masking->node, axis), is_loose);
}

static bool is_scalar(const struct node *node, double *value)
{
    node = node ? node_under_views(node) : NULL;
    if (!node || node->op != OP_CONSTANT || node->name || type_count(&node->type) != 1)
        return false;
    *value = tensor_float_at(&node->attributes.constant.value, 0);
    return true;
}

static bool holds_zeros(const struct padded *x, int axis)
{
    double value = 1;
    return x->axes[axis].is_zero || (is_scalar(x->node, &value) && value == 0);
}

/* The zeros that a softmax leaves are followed to its matmul, so that the two stay an attention. In a row of
 * NaNs they are NaN too, which does no harm while the live ones remain. */
static bool keeps_zeros(const struct masking *masking, int axis)
{
    const struct padded *x = masking->operands;
    switch (masking->node->op) {
    case OP_COPY:
    case OP_CAST: return x->axes[axis].is_zero;
    case OP_WHERE: return holds_zeros(&x[1], axis) && holds_zeros(&x[2], axis);
    default: return false;
    }
}

/* Loose padding stays finite, so that it spoils no gradient and does not alarm the guard. */
static void tame_operands(struct masking *masking)
{
    struct padded *x = masking->operands;
    double exponent = 0;
    if (masking->node->op == OP_CHECK)
        tame(masking->graph, x, 1);
    if (!dtype_is_float(masking->node->type.dtype) ||
        (masking->node->op == OP_POW && is_scalar(x[1].node, &exponent) && (exponent == 2 || exponent == 3)))
        return;
    double safe = op_safe_operand(masking->node->op);
    if (masking->node->op == OP_DIV || masking->node->op == OP_REM)
        tame(masking->graph, &x[1], 1);
    else
        for (int i = 0; safe && i < masking->n_operands; i++)
            tame(masking->graph, &x[i], safe);
}

static void mask_elementwise(struct masking *masking)
{
    join_all_but(masking, 0);
    tame_operands(masking);
    join_all_but(masking, 0);
    int64_t unsure = 0; /* a loose condition may drop a row's live NaNs, and keep those of its padding */
    for (int axis = 0; axis < MAX_RANK; axis++) {
        bool is_kept = masking->result.axes[axis].is_loose && keeps_zeros(masking, axis);
        bool is_unsure = is_kept && masking->node->op == OP_WHERE && masking->operands->axes[axis].is_loose;
        masking->result.axes[axis].is_zero = is_kept && !is_unsure;
        unsure |= is_unsure << axis;
    }
    emit(masking);
    fill_axes(masking->graph, &masking->result, unsure, 0);
}

/* A number belongs to its place among the live entries, as in a plan of just that size. */
static void mask_random(struct masking *masking)
{
    struct graph *graph = masking->graph;
    struct sizes sizes = sizes_of(graph, masking->node);
    struct padded drawn = {build_reshape(graph, emit(masking), 1, (int64_t[]){-1}),
                           {plain_axis(sizes_product(graph, &sizes, -1), true)}};
    if (drawn.node)
        masking->result = reshape_padded(graph, masking->node, &drawn);
}

static void mask_broadcast(struct masking *masking)
{
    for (int axis = 0; axis < masking->node->type.rank; axis++)
        if (masking->operands->axes[axis].n_parts)
            masking->result.axes[axis] = masking->operands->axes[axis];
        else
            set_axis(masking, axis, false);
    emit(masking);
}

static bool is_cut(struct graph *graph, const struct node *slice, int axis)
{
    return slice->attributes.slice.start[axis] || slice->attributes.slice.step[axis] != 1 ||
           !extent_always(graph, extent_of(graph, slice, axis), IS_EQUAL,
                          extent_of(graph, slice->inputs[0], axis));
}

static void look_up_slice(struct masking *masking, int axis)
{
    struct graph *graph = masking->graph;
    struct node *places = live_places(graph, factor_of(graph, extent_of(graph, masking->node, axis)), 0, 1);
    places = build_with_scalar(graph, OP_MUL, places, (double)masking->attributes.slice.step[axis]);
    places = build_binary(graph, OP_ADD, places, masking->operands[1].node);
    masking->result.node = look_up_within(graph, masking->operands->node, places, axis);
    set_axis(masking, axis, false);
}

/* Live entries that a slice drops may hold anything, so they do not stay as its padding. */
static void mask_slice(struct masking *masking)
{
    struct graph *graph = masking->graph;
    const struct node *node = masking->node;
    struct padded *x = masking->operands;
    int64_t dropped = 0;
    for (int axis = 0; axis < node->type.rank; axis++) {
        masking->result.axes[axis] = x->axes[axis];
        if (!is_cut(graph, node, axis))
            continue;
        compact(graph, x, axis);
        int64_t start = node->attributes.slice.start[axis];
        const struct extent *end =
            extent_with(graph, FORMULA_ADD, extent_of(graph, node, axis), (double)start);
        bool is_tail = node->attributes.slice.step[axis] == 1 &&
                       extent_always(graph, end, IS_EQUAL, axis_extent(graph, x, axis));
        if (start < 0) {
            look_up_slice(masking, axis);
        } else {
            set_axis(masking, axis, !is_tail || x->axes[axis].is_loose);
            dropped |= (!is_tail && x->is_data) << axis;
        }
    }
    if (node->n_inputs == 1)
        emit(masking);
    fill_axes(graph, &masking->result, dropped, 0);
}

static void mask_pad(struct masking *masking)
{
    const struct node *node = masking->node;
    for (int axis = 0; axis < node->type.rank; axis++) {
        bool before = node->attributes.pad.before[axis], after = node->attributes.pad.after[axis];
        if (before || after)
            compact(masking->graph, masking->operands, axis);
        if (after) {
            masking->operands->axes[axis].is_zero = false; /* see keeps_zeros: these become live */
            fill_axes(masking->graph, masking->operands, 1 << axis, node->attributes.pad.value);
        }
        join_axis(masking, axis, 1);
        if (before || after)
            set_axis(masking, axis, !after && masking->operands->axes[axis].is_loose);
    }
    emit(masking);
}

/* A lookup skips the padding between the parts. */
static void mask_concat(struct masking *masking)
{
    struct graph *graph = masking->graph;
    int along = (int)masking->attributes.axis, last = masking->n_operands - 1;
    bool has_gaps = false;
    for (int i = 0; i <= last; i++) {
        compact(graph, &masking->operands[i], along);
        has_gaps |= i < last && masking->operands[i].axes[along].n_parts;
    }
    join_all_but(masking, 1 << along);
    set_axis(masking, along, !has_gaps && masking->operands[last].axes[along].is_loose);
    if (!emit(masking) || !has_gaps)
        return;
    struct node *own = live_places(graph, factor_of(graph, extent_of(graph, masking->node, along)), 0, 1),
                *places = own;
    const struct extent *total = extent_number(graph, 0);
    double start = 0;
    for (int i = 0; i < last; i++) {
        total = extent_apply(graph, FORMULA_ADD, total, axis_extent(graph, &masking->operands[i], along));
        start += (double)masking->operands[i].node->type.dims[along];
        struct node *within = build_binary(graph, OP_SUB, own, build_extent(graph, total, DTYPE_I32));
        places = build_where(graph, build_with_scalar(graph, OP_LESS, within, 0), places,
                             build_with_scalar(graph, OP_ADD, within, start));
    }
    masking->result.node = look_up_within(graph, masking->result.node, places, along);
}

/* An index beyond the live entries becomes one that the gather refuses. */
static struct node *checked_places(struct graph *graph, const struct padded *table, int axis,
                                   struct node *indices)
{
    const struct padded_axis *layout = &table->axes[axis];
    struct factor parts[MAX_RANK];
    for (int i = 0; i < layout->n_parts; i++)
        parts[i] = factor_of(graph, layout->parts[i]);
    indices = build_cast(graph, indices, DTYPE_I64);
    struct node *size = build_extent(graph, axis_extent(graph, table, axis), DTYPE_I64);
    return build_where(graph, build_binary(graph, OP_LESS, indices, size),
                       padded_places(graph, indices, parts, layout->n_parts),
                       build_integer(graph, DTYPE_I64, -1));
}

static void mask_gather(struct masking *masking)
{
    struct padded *table = masking->operands, *indices = table + 1;
    int at = (int)masking->attributes.axis, n_indexed = indices->node->type.rank;
    if (table->axes[at].n_parts) {
        indices->node = checked_places(masking->graph, table, at, indices->node);
        for (int axis = 0; axis < n_indexed; axis++)
            indices->axes[axis].is_zero = false;
    }
    tame(masking->graph, indices, 0);
    for (int axis = 0; axis < masking->node->type.rank; axis++) {
        bool is_indexed = axis >= at && axis < at + n_indexed;
        masking->result.axes[axis] =
            is_indexed ? indices->axes[axis - at] : table->axes[axis < at ? axis : axis - n_indexed + 1];
        masking->result.axes[axis].is_zero &= !is_indexed;
    }
    emit(masking);
}

static void mask_reduction(struct masking *masking)
{
    enum op op = masking->node->op;
    fill_axes(masking->graph, masking->operands, masking->attributes.reduce.axes,
              op == OP_REDUCE_MAX   ? -INFINITY
              : op == OP_REDUCE_MIN ? INFINITY
                                    : op == OP_REDUCE_PRODUCT);
    join_all_but(masking, masking->attributes.reduce.axes);
    emit(masking);
}

/* Of `values`, which are padded as x is. */
static struct node *live_mean(struct graph *graph, struct padded x, struct node *values, int64_t axes)
{
    const struct extent *count = extent_number(graph, 1);
    for (int axis = 0; axis < x.node->type.rank; axis++) {
        x.axes[axis].is_zero = false;
        if (axes >> axis & 1)
            count = extent_apply(graph, FORMULA_MULTIPLY, count, axis_extent(graph, &x, axis));
    }
    x.node = values;
    fill_axes(graph, &x, axes, 0);
    return build_binary(graph, OP_DIV, build_reduce(graph, OP_REDUCE_SUM, x.node, axes),
                        build_extent(graph, count, DTYPE_F32));
}

/* Along a varying axis, a mean, a variance or a norm is spelled out. */
static void mask_statistic(struct masking *masking)
{
    struct graph *graph = masking->graph;
    const struct node *node = masking->node;
    bool is_norm = node->op == OP_NORMALIZE;
    int64_t axes = is_norm ? node->attributes.normalize.axes : node->attributes.reduce.axes;
    struct padded *x = masking->operands;
    if (is_norm && node->attributes.normalize.epsilon == 0) /* a constant row would give NaN */
        repeat_last(graph, x, ~axes);
    join_all_but(masking, is_norm ? 0 : axes);
    if (!(axes & varying_axes(x)) || !x->node) {
        emit(masking);
        return;
    }
    struct node *values = dtype_is_half(node->type.dtype) ? build_cast(graph, x->node, DTYPE_F32) : x->node;
    struct node *result = live_mean(graph, *x, values, axes);
    if (node->op != OP_MEAN) {
        if (!is_norm || node->attributes.normalize.centered)
            values = build_binary(graph, OP_SUB, values, result);
        result = live_mean(graph, *x, build_binary(graph, OP_MUL, values, values), axes);
    }
    if (is_norm) {
        result = build_with_scalar(graph, OP_ADD, result, node->attributes.normalize.epsilon);
        result = build_binary(graph, OP_MUL, values, build_unary(graph, OP_RSQRT, result));
    }
    masking->result.node = build_cast(graph, result, node->type.dtype);
}

/* A loose row may be all -inf, which gives NaN. So is every row where the axis is empty. */
static void mask_softmax(struct masking *masking)
{
    struct padded *x = masking->operands;
    int along = (int)masking->attributes.axis;
    struct padded_axis own = x->axes[along];
    x->axes[along] = (struct padded_axis){0};
    tame(masking->graph, x, 0);
    x->axes[along] = own;
    fill_axes(masking->graph, x, 1 << along, -INFINITY);
    join_all_but(masking, 0);
    emit(masking);
    if (masking->node->op == OP_LOG_SOFTMAX || axis_extent(masking->graph, x, along)->least == 0)
        fill_axes(masking->graph, &masking->result, 1 << along, 0);
    masking->result.axes[along].is_zero = own.n_parts;
}

static void mask_cumsum(struct masking *masking)
{
    int along = (int)masking->attributes.axis;
    compact(masking->graph, masking->operands, along);
    fill_axes(masking->graph, masking->operands, 1 << along, 0);
    join_all_but(masking, 1 << along);
    set_axis(masking, along, false);
    emit(masking);
}

/* The sort is stable, so padding that equals the last entry still comes after it. */
static void mask_argsort(struct masking *masking)
{
    struct padded *x = masking->operands;
    int last = masking->node->type.rank - 1;
    double largest = dtype_is_float(x->node->type.dtype) ? NAN : INFINITY;
    compact(masking->graph, x, last);
    fill_axes(masking->graph, x, 1 << last, masking->attributes.sort.descending ? -INFINITY : largest);
    join_all_but(masking, 1 << last);
    set_axis(masking, last, true);
    emit(masking);
}

/* The windows along these axes have more than their own entry, and those along `overhanging` pass the end. */
static void mask_sweep(struct masking *masking, int64_t swept, int64_t overhanging, double filler)
{
    for (int axis = 0; axis < masking->node->type.rank; axis++)
        if (swept >> axis & 1)
            compact(masking->graph, masking->operands, axis);
    fill_axes(masking->graph, masking->operands, overhanging, filler);
    for (int axis = 0; axis < masking->node->type.rank; axis++)
        if (swept >> axis & 1)
            set_axis(masking, axis, true);
        else
            join_axis(masking, axis, 1);
}

static void mask_window(struct masking *masking)
{
    const struct window_attributes *window = &masking->attributes.window;
    int64_t swept = 0, overhanging = 0;
    for (int axis = 0; axis < masking->node->type.rank; axis++) {
        overhanging |= (window->after[axis] > 0) << axis;
        swept |= (window->size[axis] > 1 || window->stride[axis] > 1 || window->before[axis]) << axis;
    }
    mask_sweep(masking, swept | overhanging, overhanging, masking->node->op == OP_WINDOW_SUM ? 0 : -INFINITY);
    emit(masking);
    if (masking->node->op == OP_WINDOW_MAX)
        fill_axes(masking->graph, &masking->result, overhanging, 0);
}

static void mask_conv(struct masking *masking)
{
    const struct conv_attributes *conv = &masking->attributes.conv;
    const int64_t *taps = masking->operands[1].node->type.dims + 2;
    bool is_transposed = masking->node->op == OP_CONV_DATA;
    int64_t swept = 0, overhanging = 0;
    for (int i = 0; i < 2; i++) {
        overhanging |= (conv->after[i] || is_transposed) << (2 + i);
        swept |= (taps[i] > 1 || conv->stride[i] > 1 || conv->before[i]) << (2 + i);
    }
    mask_sweep(masking, swept | overhanging, overhanging, 0);
    struct node **x = &masking->operands->node;
    for (int i = 0; is_transposed && *x && i < 2;
         i++) { /* to the capacity that the result's has windows for */
        int64_t room = masking->node->type.dims[2 + i] + conv->before[i] + conv->after[i];
        int64_t count = (room - (taps[i] - 1) * conv->dilation[i] - 1) / conv->stride[i] + 1;
        if (axis_varies(masking->node, 2 + i))
            *x = build_pad(masking->graph, *x, 2 + i, 0, count - (*x)->type.dims[2 + i], 0);
    }
    emit(masking);
}

/* Copies times zeros are zeros, or NaN where a live NaN gives that too. An infinity must not become one. */
static void mask_matmul(struct masking *masking)
{
    struct graph *graph = masking->graph;
    struct padded *a = masking->operands, *b = a + 1;
    int last = a->node->type.rank - 1, b_last = b->node->type.rank - 1;
    match_parts(graph, a, last, b, b_last - 1);
    if (!a->axes[last].is_zero || b->axes[b_last - 1].is_loose || may_be_infinite(b->node)) {
        fill_axes(graph, a, 1 << last, 0);
        fill_axes(graph, b, 1 << (b_last - 1), 0);
    }
    for (int axis = 0; axis < last; axis++)
        join_axis(masking, axis, axis < b_last - 1 ? 2 : 1);
    masking->result.axes[last] = b->axes[b_last];
    masking->result.axes[last].is_zero = false;
    emit(masking);
}

enum { QUERY, KEY, VALUE, BIAS, TOKENS = 2, LAST = 3 };

static void hide_padded_keys(struct masking *masking, const struct padded_axis *keys)
{
    struct graph *graph = masking->graph;
    struct padded *x = masking->operands;
    if (!attention_bias_index(masking->node)) {
        x[BIAS + 1] = x[BIAS];
        x[BIAS] = (struct padded){build_scalar(graph, masking->node->type.dtype, 0)};
        masking->n_operands++;
    }
    if (x[BIAS].node)
        x[BIAS].node = build_where(graph, axis_mask(graph, keys, LAST, 4), x[BIAS].node,
                                   build_scalar(graph, x[BIAS].node->type.dtype, -INFINITY));
}

/* A causal mask hides the padded keys from every live query. The other queries then get blends of live
 * values, which are as harmless as copies. */
static void mask_attention(struct masking *masking)
{
    struct graph *graph = masking->graph;
    struct padded *x = masking->operands;
    bool is_causal = masking->attributes.attention.causal, has_loose_keys = false;
    for (int i = 0; i < masking->n_operands; i++) {
        if (is_causal || i == KEY || i == VALUE)
            compact(graph, &x[i], TOKENS);
        compact(graph, &x[i], LAST);
    }
    bool are_hidden = is_causal && !attention_bias_index(masking->node) &&
                      extent_always(graph, axis_extent(graph, &x[QUERY], TOKENS), IS_AT_MOST,
                                    axis_extent(graph, &x[KEY], TOKENS));
    struct padded_axis keys = x[KEY].axes[TOKENS];
    for (int i = QUERY; i <= VALUE; i++) {
        bool is_unsafe = (i != QUERY && x[i].axes[TOKENS].is_loose) ||
                         (i == VALUE && keys.n_parts && may_be_infinite(x[i].node)); /* see mask_matmul */
        fill_axes(graph, &x[i], is_unsafe << TOKENS | (i != VALUE) << LAST, 0);
        has_loose_keys |= is_unsafe;
        if (i != QUERY)
            x[i].axes[TOKENS] = (struct padded_axis){0};
    }
    join_all_but(masking, 1 << LAST);
    set_axis(masking, LAST, x[VALUE].axes[LAST].is_loose);
    if (are_hidden)
        masking->result.axes[TOKENS].is_loose |= has_loose_keys && x[QUERY].axes[TOKENS].n_parts;
    else if (keys.n_parts)
        hide_padded_keys(masking, &keys);
    emit(masking);
}

static void mask_scatter(struct masking *masking)
{
    struct padded *updates = masking->operands, *indices = updates + 1;
    match_parts(masking->graph, updates, 1, indices, 1);
    if (indices->axes[1].n_parts)
        indices->node = build_cast(masking->graph, indices->node, DTYPE_I64);
    fill_axes(masking->graph, indices, 1 << 1, -1);
    join_all_but(masking, 1 << 1);
    emit(masking);
}

static void mask_put(struct masking *masking)
{
    struct padded *values = masking->operands + 1, *indices = values + 1;
    int along = (int)masking->attributes.axis;
    match_parts(masking->graph, values, along, indices, along);
    fill_axes(masking->graph, indices, 1 << along, -1);
    emit(masking);
}

/* A row keeps its states through the steps that the mask leaves out. */
static void mask_recurrent(struct masking *masking)
{
    struct graph *graph = masking->graph;
    struct padded *x = masking->operands;
    int mask_at = recurrence_of(masking->node).mask_at;
    bool has_loose_rows = false;
    for (int i = 0; i < masking->n_operands; i++) {
        compact(graph, &x[i], 0);
        compact(graph, &x[i], 1);
        has_loose_rows |= x[i].axes[1].is_loose;
    }
    if (x->axes[0].n_parts && !mask_at && x->node) {
        mask_at = masking->n_operands++;
        masking->attributes.recurrent.has_mask = true;
        x[mask_at] = (struct padded){
            build_broadcast(graph, build_scalar(graph, x->node->type.dtype, 1), 2, x->node->type.dims),
            {x->axes[0]}};
        x[mask_at].axes[0].is_zero = false;
    }
    if (mask_at)
        fill_axes(graph, &x[mask_at], 1, 0);
    set_axis(masking, 1, true);
    set_axis(masking, 2, has_loose_rows);
    emit(masking);
}

static void mask_other(struct masking *masking)
{
    if (node_class(masking->node) == CLASS_ELEMENTWISE) {
        mask_elementwise(masking);
    } else if (node_class(masking->node) == CLASS_REDUCE) {
        mask_reduction(masking);
    } else { /* it has no padded operand to go by */
        for (int axis = 0; axis < masking->node->type.rank; axis++)
            set_axis(masking, axis, true);
        emit(masking);
    }
}

static void mask(struct masking *masking)
{
    const struct node *node = masking->node;
    switch (node->op) {
    case OP_TRANSPOSE:
        for (int axis = 0; axis < node->type.rank; axis++)
            masking->result.axes[axis] = masking->operands->axes[node->attributes.transpose.axes[axis]];
        emit(masking);
        break;
    case OP_RESHAPE: masking->result = reshape_padded(masking->graph, node, masking->operands); break;
    case OP_RANDOM: mask_random(masking); break;
    case OP_BROADCAST: mask_broadcast(masking); break;
    case OP_SLICE: mask_slice(masking); break;
    case OP_PAD: mask_pad(masking); break;
    case OP_CONCAT: mask_concat(masking); break;
    case OP_GATHER: mask_gather(masking); break;
    case OP_MEAN:
    case OP_VARIANCE:
    case OP_NORMALIZE: mask_statistic(masking); break;
    case OP_SOFTMAX:
    case OP_LOG_SOFTMAX: mask_softmax(masking); break;
    case OP_CUMSUM: mask_cumsum(masking); break;
    case OP_ARGSORT: mask_argsort(masking); break;
    case OP_WINDOW_SUM:
    case OP_WINDOW_MAX:
    case OP_WINDOW_ARGMAX: mask_window(masking); break;
    case OP_CONV:
    case OP_CONV_DATA: mask_conv(masking); break;
    case OP_MATMUL: mask_matmul(masking); break;
    case OP_ATTENTION: mask_attention(masking); break;
    case OP_SCATTER_REDUCE: mask_scatter(masking); break;
    case OP_PUT: mask_put(masking); break;
    case OP_RECURRENT: mask_recurrent(masking); break;
    default: mask_other(masking); break;
    }
}

struct padded mask_node(struct graph *graph, const struct node *node, struct padded *operands)
{
    struct masking masking = {graph, node, operands, node->n_inputs, node->attributes};
    mask(&masking);
    return masking.result;
}
