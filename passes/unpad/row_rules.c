#include "passes/unpad/row_rules.h"

#include "passes/rewrite.h"

static int first_axis(unsigned axes)
{
    return __builtin_ctz(axes);
}

static int last_axis(unsigned axes)
{
    return 31 - __builtin_clz(axes);
}

bool holds_rows(const struct type *type, struct live_axes live)
{
    if (!live.axes || live.axes >> type->rank || __builtin_popcount(live.axes) > 2)
        return false;
    int64_t first = type->dims[first_axis(live.axes)], last = type->dims[last_axis(live.axes)];
    if (first_axis(live.axes) == last_axis(live.axes))
        return first % live.rows->count.capacity == 0;
    return rows_have_gaps(live.rows) && first == live.rows->capacities[0] && last == live.rows->capacities[1];
}

static int under_broadcast(const struct type *operand, unsigned axes)
{
    bool varies = operand->rank && operand->dims[first_axis(axes)] * operand->dims[last_axis(axes)] > 1;
    return varies ? (int)axes : 0;
}

static int under_transpose(const struct node *node, unsigned axes)
{
    int64_t first = node->attributes.transpose.axes[first_axis(axes)],
            last = node->attributes.transpose.axes[last_axis(axes)];
    return first <= last ? 1 << first | 1 << last : MIXES_ROWS;
}

/* Either the reshape leaves the axes up to the rows' alone, or the rows lead on both sides. */
static int under_reshape(const struct node *node, struct live_axes live)
{
    const struct type *operand = &node->inputs[0]->type;
    int same = 0;
    while (same < MIN(operand->rank, node->type.rank) && operand->dims[same] == node->type.dims[same])
        same++;
    if (same > last_axis(live.axes))
        return (int)live.axes;
    if (!live_axes_lead(&node->type, live.axes))
        return MIXES_ROWS;
    live.axes = 0;
    for (int axis = 0; axis < operand->rank && !holds_rows(operand, live); axis++)
        live.axes |= (unsigned)(operand->dims[axis] > 1) << axis;
    return holds_rows(operand, live) ? (int)live.axes : MIXES_ROWS;
}

static int under_gather(const struct node *node, unsigned axes, int operand)
{
    int at = (int)node->attributes.axis, n_indexed = node->inputs[1]->type.rank;
    unsigned before = (1U << at) - 1, indexed = ((1U << n_indexed) - 1) << at;
    if (!(axes & ~indexed))
        return operand ? (int)(axes >> at) : 0;
    if (axes & indexed)
        return MIXES_ROWS;
    return operand ? 0 : (int)((axes & before) | axes >> (at + n_indexed) << (at + 1));
}

/* The axes along which an operation of one rank moves or joins entries. */
static unsigned crossed_axes(const struct node *node)
{
    const union attributes *attributes = &node->attributes;
    const struct window_attributes *window = &attributes->window;
    if (node_class(node) == CLASS_REDUCE)
        return (unsigned)attributes->reduce.axes;
    if (node->op == OP_CONCAT || node->op == OP_CUMSUM)
        return 1U << attributes->axis;
    unsigned crossed = 0;
    for (int axis = 0; axis < node->type.rank; axis++) {
        bool crosses = node->op == OP_SLICE
                           ? attributes->slice.start[axis] || attributes->slice.step[axis] != 1
                       : node->op == OP_PAD ? attributes->pad.before[axis] || attributes->pad.after[axis]
                                            : window->size[axis] > 1 || window->before[axis];
        crossed |= (unsigned)(crosses || node->type.dims[axis] != node->inputs[0]->type.dims[axis]) << axis;
    }
    return crossed;
}

static int under_matmul(const struct node *node, unsigned axes, int operand)
{
    bool is_batched = node->inputs[1]->type.rank > 2;
    if (node->attributes.matmul.is_matvec || axes >> (node->type.rank - 1 - is_batched))
        return MIXES_ROWS;
    return operand == 0 || (operand == 1 && is_batched) || operand == node_operands(node).residual ? (int)axes
                                                                                                   : 0;
}

static int under_conv(const struct node *node, unsigned axes, int operand)
{
    if (axes != 1)
        return MIXES_ROWS;
    return operand == 0 || (node->op == OP_CONV && operand == node_operands(node).residual);
}

/* The rows are whole entries of the batch, or else all of its tokens. The kernel then takes their length. */
static int under_attention(const struct node *node, struct live_axes live, int operand)
{
    const int64_t *dims = node->type.dims;
    bool are_tokens = live.axes == (1 << 0 | 1 << 2) ||
                      (live.axes == 1 << 2 && dims[0] == 1 && !rows_have_gaps(live.rows) &&
                       dims[2] == live.rows->count.capacity);
    if (!is_library_call(node) || node->attributes.attention.has_keep ||
        !(live.axes == 1 || (are_tokens && node->inputs[1]->type.dims[2] == dims[2])))
        return MIXES_ROWS;
    return operand < 3 ? (int)live.axes : 0;
}

int operand_row_axes(const struct node *node, struct live_axes live, int operand)
{
    switch (node->op) {
    case OP_CHECK: return MIXES_ROWS;
    case OP_TRANSPOSE: return under_transpose(node, live.axes);
    case OP_RESHAPE: return under_reshape(node, live);
    case OP_GATHER: return under_gather(node, live.axes, operand);
    case OP_MATMUL: return under_matmul(node, live.axes, operand);
    case OP_CONV:
    case OP_CONV_DATA: return under_conv(node, live.axes, operand);
    case OP_ATTENTION: return under_attention(node, live, operand);
    case OP_SLICE:
    case OP_PAD:
    case OP_CONCAT:
    case OP_CUMSUM:
    case OP_WINDOW_SUM:
    case OP_WINDOW_MAX: break;
    default:
        if (node->op == OP_BROADCAST || node_class(node) == CLASS_ELEMENTWISE)
            return under_broadcast(&node->inputs[operand]->type, live.axes);
        if (node_class(node) != CLASS_REDUCE)
            return MIXES_ROWS;
    }
    return crossed_axes(node) & live.axes ? MIXES_ROWS : (int)live.axes;
}
