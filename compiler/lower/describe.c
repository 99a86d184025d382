#include "compiler/lower/describe.h"

#include "passes/rewrite.h"

#include <string.h>

static const struct node *tensor_of(const struct node *node, int index)
{
    return index < node->n_inputs ? node->inputs[index] : node;
}

/* Every operand but the first and a residual. A state counts, since it is overwritten after its last reader.
 */
static bool has_constant_weights(const struct node *node)
{
    const struct contraction_epilogue *epilogue = node_epilogue(node);
    int residual = epilogue ? fused_operands(epilogue, false).residual : 0;
    for (int i = 1; i < node->n_inputs; i++)
        if (i != residual &&
            (!is_weight(node->inputs[i]) || node_under_views(node->inputs[i])->op == OP_INPUT))
            return false;
    return node->op != OP_CONV_FILTER;
}

static struct contraction_math describe_math(const struct node *node, const struct placement *placements)
{
    int64_t bits = PLAN_ALIGNMENT;
    for (int i = 0; i <= node->n_inputs; i++)
        bits |= placements[i].offset * (int64_t)dtype_size(tensor_of(node, i)->type.dtype);
    /* No library gains from more than 16 bytes, and steps that differ in nothing else should share a choice.
     */
    int64_t alignment = bits & -bits;
    return (struct contraction_math){(node_has_8_bits(node) ? node : node->inputs[0])->type.dtype,
                                     node->math == PRECISION_TF32,
                                     alignment >= 16 && alignment < PLAN_ALIGNMENT ? 16 : alignment};
}

static struct contraction_factors describe_factors(const struct node *node)
{
    if (!node_has_8_bits(node))
        return (struct contraction_factors){0};
    return (struct contraction_factors){{node->inputs[0]->type.dtype, node->inputs[1]->type.dtype},
                                        node_operands(node).rescale != 0};
}

/* Of an unpadded node whose live rows come first. */
static struct live_count describe_live(const struct node *node)
{
    return node->live.rows && live_axes_lead(&node->type, node->live.axes) ? node->live.rows->count
                                                                           : (struct live_count){0};
}

/* A bias is packed, and a residual has the result's strides. */
static bool describe_epilogue(const struct node *node, const struct placement *placements,
                              struct contraction_epilogue *epilogue)
{
    const struct contraction_epilogue *own = node_epilogue(node);
    if (!own)
        return true;
    *epilogue = *own;
    struct fused_operands at = fused_operands(own, false);
    if (at.bias &&
        !same_strides(&node->inputs[at.bias]->type, placements[at.bias].strides, (int64_t[MAX_RANK]){1}))
        return false;
    return !at.residual ||
           same_strides(&node->type, placements[at.residual].strides, placements[node->n_inputs].strides);
}

/* An axis of size 1 gets the stride that it would have if it were longer, which is what libraries look at. */
static struct contraction_tensor describe_tensor(const struct type *type, const struct placement *placement,
                                                 const int8_t *order)
{
    struct contraction_tensor tensor;
    int64_t next = 1;
    for (int i = 3; i >= 0; i--) {
        int axis = order[i];
        tensor.dims[axis] = type->dims[axis];
        tensor.strides[axis] = type->dims[axis] > 1 ? placement->strides[axis] : next;
        next = tensor.dims[axis] * tensor.strides[axis];
    }
    return tensor;
}

static bool is_channels_first(const struct type *type, const struct placement *placement)
{
    return type->dims[1] > 1 && type->dims[2] * type->dims[3] > 1 && placement->strides[1] != 1;
}

static bool describe_conv(const struct node *node, const struct placement *placements,
                          struct conv_description *conv)
{
    int last = node->n_inputs;
    bool data = node->op == OP_CONV_DATA, filter = node->op == OP_CONV_FILTER;
    int roles[3] = {data ? last : 0, filter ? last : 1, data ? 0 : filter ? 1 : last}; /* x, w, y */
    bool channels_first = false;
    for (int i = 0; i < 3; i++)
        channels_first |= is_channels_first(&tensor_of(node, roles[i])->type, &placements[roles[i]]);
    struct contraction_tensor *tensors[3] = {&conv->x, &conv->w, &conv->y};
    for (int i = 0; i < 3; i++)
        *tensors[i] = describe_tensor(&tensor_of(node, roles[i])->type, &placements[roles[i]],
                                      channels_first ? (int8_t[]){0, 1, 2, 3} : (int8_t[]){0, 2, 3, 1});
    const struct conv_attributes *shape = &node->attributes.conv;
    conv->math = describe_math(node, placements);
    conv->direction = data ? CONV_DATA : filter ? CONV_FILTER : CONV_FORWARD;
    conv->factors = describe_factors(node);
    conv->groups = shape->groups;
    conv->has_prologue = shape->has_prologue;
    conv->constant_weights = has_constant_weights(node);
    if (node->op == OP_CONV)
        conv->live = describe_live(node);
    memcpy(conv->stride, shape->stride, sizeof conv->stride);
    memcpy(conv->dilation, shape->dilation, sizeof conv->dilation);
    memcpy(conv->before, shape->before, sizeof conv->before);
    memcpy(conv->after, shape->after, sizeof conv->after);
    return describe_epilogue(node, placements, &conv->epilogue);
}

/* The one stride that walks the first `count` axes; 0 if they hold one element. False if there is none. */
static bool join_axes(const struct type *type, const struct placement *placement, int count, int64_t *stride)
{
    int64_t extent = 1;
    *stride = 0;
    for (int axis = count - 1; axis >= 0; extent *= type->dims[axis--]) {
        if (type->dims[axis] == 1)
            continue;
        if (extent == 1)
            *stride = placement->strides[axis];
        else if (placement->strides[axis] != *stride * extent)
            return false;
    }
    return true;
}

/* The axes before `n_batch` are the batch, the last is the columns, and those between are the rows. */
static bool describe_matrix(const struct type *type, const struct placement *placement, int n_batch,
                            int64_t rows, int64_t strides[3])
{
    int64_t columns = type->dims[type->rank - 1];
    strides[1] = placement->strides[type->rank - 2];
    strides[2] = columns > 1 ? placement->strides[type->rank - 1] : 1;
    if (!join_axes(type, placement, n_batch, &strides[0]) ||
        (!n_batch && !join_axes(type, placement, type->rank - 1, &strides[1])))
        return false;
    if (rows == 1)
        strides[1] = strides[2] == 1 ? columns : 1;
    return strides[0] >= 0 &&
           ((strides[2] == 1 && strides[1] >= columns) || (strides[1] == 1 && strides[2] >= rows));
}

static bool describe_matmul_as(const struct node *node, const struct placement *placements, int n_batch,
                               struct matmul_description *matmul)
{
    const struct type *a = &node->inputs[0]->type, *b = &node->inputs[1]->type, *d = &node->type;
    matmul->n = d->dims[d->rank - 1];
    matmul->k = a->dims[a->rank - 1];
    matmul->m = n_batch ? d->dims[d->rank - 2] : type_count(d) / matmul->n;
    matmul->batch = type_count(d) / matmul->n / matmul->m;
    return describe_matrix(a, &placements[0], n_batch, matmul->m, matmul->a_strides) &&
           describe_matrix(b, &placements[1], b->rank - 2, matmul->k, matmul->b_strides) &&
           describe_matrix(d, &placements[node->n_inputs], n_batch, matmul->m, matmul->d_strides) &&
           matmul->d_strides[2] == 1;
}

/* When the whole batch has one right operand, its rows become one tall matrix, if their strides allow it. */
static bool describe_matmul(const struct node *node, const struct placement *placements,
                            struct matmul_description *matmul)
{
    matmul->math = describe_math(node, placements);
    matmul->factors = describe_factors(node);
    matmul->f32_result = node->type.dtype != matmul->math.dtype;
    matmul->constant_weights = has_constant_weights(node);
    bool is_tall = node->inputs[1]->type.rank == 2 && describe_matmul_as(node, placements, 0, matmul);
    if (is_tall)
        matmul->live = describe_live(node);
    return describe_epilogue(node, placements, &matmul->epilogue) &&
           (is_tall || describe_matmul_as(node, placements, node->type.rank - 2, matmul));
}

static bool describe_heads(const struct type *type, const struct placement *placement,
                           struct contraction_tensor *heads)
{
    *heads = describe_tensor(type, placement, (int8_t[]){0, 1, 2, 3});
    return heads->strides[3] == 1 && heads->strides[2] > 0 && heads->strides[1] > 0 && heads->strides[0] > 0;
}

/* Unpadded tokens must be evenly spaced from one entry to the next. */
static bool describe_tokens(const struct node *node, struct attention_description *attention)
{
    const struct live_rows *rows = node->live.rows;
    const struct contraction_tensor *tensors[] = {&attention->q, &attention->k, &attention->v, &attention->o};
    attention->live = rows->count;
    if (!(node->live.axes >> 2 & 1))
        return true;
    attention->length = rows->length.word ? rows->length : rows->count;
    for (size_t i = 0; i < COUNT_OF(tensors); i++)
        if (tensors[i]->dims[0] > 1 && tensors[i]->strides[0] != tensors[i]->dims[2] * tensors[i]->strides[2])
            return false;
    return true;
}

static bool describe_attention(const struct node *node, const struct placement *placements,
                               struct attention_description *attention)
{
    int bias = attention_bias_index(node), keep = attention_keep_index(node), last = node->n_inputs;
    int offset = attention_offset_index(node);
    attention->math = describe_math(node, placements);
    attention->has_bias = bias != 0;
    attention->has_offset = offset != 0;
    attention->has_keep = keep != 0;
    attention->has_bias_gradient = node->attributes.attention.has_bias_gradient;
    attention->causal = node->attributes.attention.causal;
    attention->scale = node->attributes.attention.scale;
    struct contraction_tensor *inputs[] = {&attention->q, &attention->k, &attention->v, &attention->o,
                                           &attention->d_o};
    struct contraction_tensor *gradients[] = {&attention->dq, &attention->dk, &attention->dv,
                                              &attention->d_bias};
    bool backward = node->op == OP_ATTENTION_BACKWARD, ok = true;
    for (int i = 0; i < (backward ? 5 : 3); i++)
        ok = ok && describe_heads(&node->inputs[i]->type, &placements[i], inputs[i]);
    for (int i = 0; backward && i < attention_gradient_count(node); i++) {
        struct type type = attention_gradient_type(node, i);
        ok = ok && describe_heads(&type, &placements[last + i], gradients[i]);
    }
    if (backward)
        ok = ok && same_strides(&node->inputs[3]->type, placements[3].strides, placements[4].strides) &&
             same_strides(&node->inputs[5]->type, placements[5].strides,
                          packed_placement(node->inputs[5], (int8_t[]){0, 1, 2, 3}).strides);
    else
        ok = ok && describe_heads(&node->type, &placements[last], &attention->o) &&
             (!node->live.rows || describe_tokens(node, attention));
    return ok && (!bias || describe_heads(&node->inputs[bias]->type, &placements[bias], &attention->bias)) &&
           (!offset ||
            describe_heads(&node->inputs[offset]->type, &placements[offset], &attention->offset)) &&
           (!keep || describe_heads(&node->inputs[keep]->type, &placements[keep], &attention->keep));
}

bool describe_contraction(const struct node *node, const struct placement *placements,
                          struct contraction_context context, struct plan_step *step)
{
    bool ok;
    struct contraction_math *math;
    if (node->op == OP_MATMUL) {
        step->kind = STEP_MATMUL;
        ok = describe_matmul(node, placements, &step->matmul);
        math = &step->matmul.math;
    } else if (op_table[node->op].attributes == ATTRIBUTES_ATTENTION) {
        step->kind = node->op == OP_ATTENTION ? STEP_ATTENTION : STEP_ATTENTION_BACKWARD;
        ok = describe_attention(node, placements, &step->attention);
        step->attention.has_stats = context.training && node->op == OP_ATTENTION;
        math = &step->attention.math;
    } else {
        step->kind = STEP_CONV;
        ok = describe_conv(node, placements, &step->conv);
        math = &step->conv.math;
    }
    math->deterministic = context.deterministic;
    return ok;
}
