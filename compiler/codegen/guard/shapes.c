/* Contractions as the initialisers of `struct gemm` in fallback_gemm.cuh and `struct attention` in
 * fallback_attention.cuh. */
#include "compiler/codegen/guard/fallback.h"

enum { TILE = 64 }; /* as in fallback_tile.cuh */

struct gemm_shape {
    int64_t result[5], k[3], input[2];
    int64_t stride[2], dilation[2], before[2], divisor[2];
    int64_t x_strides[5], w_strides[5], y_strides[5];
    int64_t joined, joined_stride;
    int64_t block[2], zero_taps[2];
};

static void write_numbers(struct text *table, const int64_t *numbers, size_t count)
{
    for (size_t i = 0; i < count; i++)
        text_format(table, "%lld, ", (long long)numbers[i]);
}

static struct gemm_shape matmul_shape(const struct matmul_description *matmul)
{
    const int64_t *a = matmul->a_strides, *b = matmul->b_strides, *d = matmul->d_strides;
    return (struct gemm_shape){.result = {matmul->batch, matmul->m, 1, 1, matmul->n},
                               .k = {matmul->k, 1, 1},
                               .input = {1, 1},
                               .x_strides = {a[0], a[1], a[2]},
                               .w_strides = {b[0], b[2], b[1]},
                               .y_strides = {d[0], d[1], d[2]},
                               .joined = 1};
}

/* A transposed convolution swaps the two activations, and the weight's two channel axes. Joined groups
 * are computed apart, since their zero weights would spread a NaN. */
static struct gemm_shape conv_shape(const struct conv_description *conv, int64_t joined)
{
    bool transposed = conv->direction == CONV_DATA;
    const struct contraction_tensor *in = transposed ? &conv->y : &conv->x,
                                    *out = transposed ? &conv->x : &conv->y;
    const int64_t *x = in->strides, *w = conv->w.strides, *y = out->strides;
    int64_t groups = conv->groups * joined, channels = in->dims[1] / groups, columns = out->dims[1] / groups;
    struct gemm_shape shape = {.result = {groups, out->dims[0], out->dims[2], out->dims[3], columns},
                               .k = {channels, conv->w.dims[2], conv->w.dims[3]},
                               .input = {in->dims[2], in->dims[3]},
                               .x_strides = {groups > 1 ? channels * x[1] : 0, x[0], x[1], x[2], x[3]},
                               .w_strides = {groups > 1 ? conv->w.dims[0] / groups * w[0] : 0, w[transposed],
                                             w[!transposed], w[2], w[3]},
                               .y_strides = {groups > 1 ? columns * y[1] : 0, y[0], y[1], y[2], y[3]},
                               .joined = joined,
                               .joined_stride = conv->w.dims[1] / joined * w[1]};
    for (int axis = 0; axis < 2; axis++) {
        shape.stride[axis] = transposed ? 1 : conv->stride[axis];
        shape.divisor[axis] = transposed ? conv->stride[axis] : 1;
        shape.dilation[axis] = transposed ? -conv->dilation[axis] : conv->dilation[axis];
        shape.before[axis] = transposed ? -conv->before[axis] : conv->before[axis];
    }
    return shape;
}

/* The zero weights that passes have added would turn an infinity into NaN, and spread a NaN. */
static void skip_padding(struct gemm_shape *shape, const struct node *node)
{
    bool is_matmul = node->op == OP_MATMUL;
    shape->k[0] -= is_matmul ? node->attributes.matmul.zero_channels : node->attributes.conv.zero_channels;
    for (int axis = 0; axis < 2 && !is_matmul; axis++) {
        shape->block[axis] = node->attributes.conv.block[axis];
        shape->zero_taps[axis] = node->attributes.conv.zero_taps[axis];
    }
}

int64_t write_gemm_shape(struct text *table, const struct node *node, const struct plan_step *step)
{
    struct gemm_shape shape = step->kind == STEP_MATMUL
                                  ? matmul_shape(&step->matmul)
                                  : conv_shape(&step->conv, MAX(node->attributes.conv.joined, 1));
    skip_padding(&shape, node);
    struct contraction_epilogue epilogue =
        node_epilogue(node) ? *node_epilogue(node) : (struct contraction_epilogue){0};
    struct fused_operands at = node_epilogue(node) ? node_operands(node) : fused_operands(&epilogue, false);
    int64_t rest[] = {at.bias ? at.bias : -1,
                      at.residual ? at.residual : -1,
                      at.scale ? at.scale : -1,
                      at.shift ? at.shift : -1,
                      at.rescale ? at.rescale : -1,
                      at.n_inputs,
                      node->op == OP_CONV ? shape.result[4] : 0,
                      epilogue.activation};
    text_format(table, "    {");
    write_numbers(table, (const int64_t *)&shape, sizeof shape / sizeof(int64_t));
    write_numbers(table, rest, COUNT_OF(rest));
    for (int i = 0; i < node->n_inputs; i++)
        text_format(table, "%d, ", node->inputs[i]->type.dtype);
    text_format(table, "%d},\n", node->type.dtype);
    return shape.result[0] * divide_up(shape.result[1] * shape.result[2] * shape.result[3], TILE) *
           divide_up(shape.result[4], TILE);
}

int64_t write_attention_shape(struct text *table, const struct node *node, const struct plan_step *step)
{
    const struct attention_description *attention = &step->attention;
    const struct contraction_tensor *tensors[] = {&attention->q,    &attention->k,      &attention->v,
                                                  &attention->bias, &attention->offset, &attention->keep,
                                                  &attention->o};
    int bias = attention_bias_index(node), offset = attention_offset_index(node),
        keep = attention_keep_index(node);
    int64_t operands[] = {0, 1, 2, bias ? bias : -1, offset ? offset : -1, keep ? keep : -1, node->n_inputs};
    const int64_t *out = attention->o.dims;
    text_format(table, "    {");
    write_numbers(table,
                  (int64_t[]){out[1], out[2], attention->k.dims[2], attention->k.dims[3], out[3],
                              attention->causal, out[1] / attention->k.dims[1],
                              MAX(attention->bias.dims[0], 1), attention->length.word},
                  9);
    text_format(table, "(float)%a, ", attention->scale);
    write_numbers(table, operands, COUNT_OF(operands));
    for (size_t i = 0; i < COUNT_OF(operands); i++) {
        bool is_input = operands[i] >= 0 && operands[i] < node->n_inputs;
        text_format(table, "%d, ", (is_input ? node->inputs[operands[i]] : node)->type.dtype);
    }
    for (size_t i = 0; i < COUNT_OF(tensors); i++)
        for (int axis = 0; axis < 4; axis++)
            text_format(table, "%lld, ",
                        (long long)(tensors[i]->dims[axis] > 1 ? tensors[i]->strides[axis] : 0));
    text_format(table, "},\n");
    return out[0] * out[1] * divide_up(out[2], TILE) * divide_up(out[3], TILE);
}
