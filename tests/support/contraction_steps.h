/* Short ways to write contractions in tests. */
#ifndef TESTS_SUPPORT_CONTRACTION_STEPS_H
#define TESTS_SUPPORT_CONTRACTION_STEPS_H

#include "ir/tensor/type.h"
#include "runtime/plan/plan.h"

static const struct contraction_math MATH_FP32 = {DTYPE_F32, 0, 256}, MATH_TF32 = {DTYPE_F32, 1, 256},
                                     MATH_FP16 = {DTYPE_F16, 0, 256}, MATH_BF16 = {DTYPE_BF16, 0, 256};

static const struct contraction_epilogue BARE = {0}, BIAS = {1}, BIAS_RELU = {1, 0, CONTRACTION_RELU},
                                         RESIDUAL_RELU = {1, 1, CONTRACTION_RELU}, BIAS_RESIDUAL = {1, 1},
                                         BIAS_GELU = {1, 0, CONTRACTION_GELU_TANH};

/* Stride, dilation and groups of 0 mean 1. */
struct conv_shape {
    int64_t batch, inputs, outputs, size, window, stride, pad, groups, dilation;
    int64_t extra_after;  /* more padding after each axis than before it */
    int64_t extra_width;  /* columns beyond `size` */
    int64_t x_gap, y_gap; /* unused channels after each pixel, as in a concatenation */
    bool channels_first;
};

static inline struct contraction_tensor image_tensor(int64_t n, int64_t c, int64_t h, int64_t w, int64_t gap,
                                                     bool channels_first)
{
    int64_t pixel = c + gap;
    if (channels_first)
        return (struct contraction_tensor){{n, c, h, w}, {pixel * h * w, h * w, w, 1}};
    return (struct contraction_tensor){{n, c, h, w}, {h * w * pixel, 1, w * pixel, pixel}};
}

static inline struct plan_step conv_step(struct conv_shape shape, enum conv_direction direction,
                                         struct contraction_math math, struct contraction_epilogue epilogue)
{
    int64_t stride = shape.stride ? shape.stride : 1, dilation = shape.dilation ? shape.dilation : 1;
    int64_t groups = shape.groups ? shape.groups : 1, after = shape.pad + shape.extra_after;
    int64_t room = shape.size + shape.pad + after - (shape.window - 1) * dilation - 1;
    bool first = shape.channels_first;
    return (struct plan_step){
        .kind = STEP_CONV,
        .label = "conv",
        .conv = {.math = math,
                 .direction = direction,
                 .x = image_tensor(shape.batch, shape.inputs, shape.size, shape.size + shape.extra_width,
                                   shape.x_gap, first),
                 .w =
                     image_tensor(shape.outputs, shape.inputs / groups, shape.window, shape.window, 0, first),
                 .y = image_tensor(shape.batch, shape.outputs, room / stride + 1,
                                   (room + shape.extra_width) / stride + 1, shape.y_gap, first),
                 .stride = {stride, stride},
                 .dilation = {dilation, dilation},
                 .before = {shape.pad, shape.pad},
                 .after = {after, after},
                 .groups = groups,
                 .epilogue = epilogue}};
}

struct matmul_shape {
    int64_t batch, m, n, k;
    bool a_transposed, b_transposed, b_shared;
    int64_t gap; /* unused elements after each row */
};

static inline struct plan_step matmul_step(struct matmul_shape shape, struct contraction_math math,
                                           struct contraction_epilogue epilogue)
{
    int64_t a_row = (shape.a_transposed ? shape.m : shape.k) + shape.gap;
    int64_t b_row = (shape.b_transposed ? shape.k : shape.n) + shape.gap, d_row = shape.n + shape.gap;
    int64_t a_size = a_row * (shape.a_transposed ? shape.k : shape.m);
    int64_t b_size = shape.b_shared ? 0 : b_row * (shape.b_transposed ? shape.n : shape.k);
    return (struct plan_step){
        .kind = STEP_MATMUL,
        .label = "matmul",
        .matmul = {.math = math,
                   .batch = shape.batch,
                   .m = shape.m,
                   .n = shape.n,
                   .k = shape.k,
                   .a_strides = {a_size, shape.a_transposed ? 1 : a_row, shape.a_transposed ? a_row : 1},
                   .b_strides = {b_size, shape.b_transposed ? 1 : b_row, shape.b_transposed ? b_row : 1},
                   .d_strides = {shape.m * d_row, d_row, 1},
                   .epilogue = epilogue}};
}

struct attention_shape {
    int64_t batch, heads, queries, keys, depth;
    int64_t bias[4]; /* its dimensions; zero for none */
    bool causal;
    int64_t value_depth; /* 0 means `depth` */
    int64_t key_heads;   /* 0 means `heads` */
};

/* A [B, H, S, D] view of [B, S, parts, H, D]. */
static inline struct contraction_tensor head_view(struct attention_shape shape, int64_t length, int64_t depth,
                                                  int64_t parts)
{
    int64_t token = parts * shape.heads * depth;
    return (struct contraction_tensor){{shape.batch, shape.heads, length, depth},
                                       {length * token, depth, token, 1}};
}

/* q, k and v are strided as views of one merged projection are. */
static inline struct plan_step attention_step(struct attention_shape shape, struct contraction_math math)
{
    int64_t value_depth = shape.value_depth ? shape.value_depth : shape.depth;
    const int64_t *bias = shape.bias;
    struct attention_shape grouped = shape;
    grouped.heads = shape.key_heads ? shape.key_heads : shape.heads;
    return (struct plan_step){
        .kind = STEP_ATTENTION,
        .label = "attention",
        .attention = {.math = math,
                      .q = head_view(shape, shape.queries, shape.depth, 3),
                      .k = head_view(grouped, shape.keys, shape.depth, 3),
                      .v = head_view(grouped, shape.keys, value_depth, 3),
                      .o = head_view(shape, shape.queries, value_depth, 1),
                      .bias = bias[0] ? image_tensor(bias[0], bias[1], bias[2], bias[3], 0, true)
                                      : (struct contraction_tensor){0},
                      .has_bias = bias[0] != 0,
                      .causal = shape.causal,
                      .scale = 0.125}};
}

/* With statistics and perhaps a keep-mask, or else the backward step of that. */
static inline struct plan_step training_attention_step(struct attention_shape shape,
                                                       struct contraction_math math, bool has_keep,
                                                       bool backward)
{
    struct plan_step step = attention_step(shape, math);
    struct attention_description *attention = &step.attention;
    attention->has_keep = has_keep;
    if (has_keep)
        attention->keep = image_tensor(shape.batch, shape.heads, shape.queries, shape.keys, 0, true);
    attention->has_stats = !backward;
    step.label = has_keep ? "attention+stats+keep" : "attention+stats";
    if (!backward)
        return step;
    step.kind = STEP_ATTENTION_BACKWARD;
    step.label = has_keep ? "attention_backward+keep" : "attention_backward";
    attention->d_o = attention->o;
    attention->dq = attention->q;
    attention->dk = attention->k;
    attention->dv = attention->v;
    return step;
}

#endif
