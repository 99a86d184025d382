/* Steps of odd and edge shapes for the generated tensor-core kernels, and a check of whole results. */
#ifndef TESTS_SUPPORT_TENSOR_CASES_H
#define TESTS_SUPPORT_TENSOR_CASES_H

#include "compiler/execute/host/contraction.h"
#include "tests/support/contraction_reference.h"
#include "tests/support/contraction_steps.h"

#include <math.h>
#include <stdio.h>

enum case_option {
    WITH_BF16 = 1,
    WITH_BIAS = 2,
    WITH_RESIDUAL = 4,
    WITH_RELU = 8,
    WITH_GELU_TANH = 16,
    WITH_PROLOGUE = 32,
    WITH_F32_RESULT = 64,
    WITH_CHANGING_WEIGHTS = 128,
    WITH_POOR_ALIGNMENT = 256,
    /* Of attention. A mask makes parts of the bias, and some whole rows of it, minus infinity. */
    WITH_STATISTICS = 1 << 9,
    WITH_KEEP = 1 << 10,
    WITH_MASK = 1 << 11,
    WITH_NAN = 1 << 12,
    WITH_GRADIENTS = 1 << 13,
    WITH_TF32 = 1 << 14,
    WITH_FP32 = 1 << 28,
    WITH_OFFSET = 1 << 20,
    WITH_BIAS_GRADIENT = 1 << 21,
    /* Factors of 8 bits. FP8 is rescaled unless its result is FP32. */
    WITH_FP8 = 1 << 22,
    WITH_INT8 = 1 << 23,
    WITH_UNSIGNED = 1 << 24
};

/* The step is the one whose shape has a batch. */
struct tensor_case {
    unsigned options;
    struct conv_shape conv;
    struct matmul_shape matmul;
    enum conv_direction direction;
    int multiprocessors; /* to plan for, so that a small step takes many turns; 0 for all */
    struct attention_shape attention;
};

static const struct tensor_case tensor_cases[] = {
    /* batch, inputs, outputs, size, window, stride, pad, groups, dilation */
    {WITH_BIAS | WITH_RESIDUAL | WITH_RELU, {1, 64, 64, 5, 3, 1, 1, .extra_width = 2}},
    {WITH_BIAS | WITH_RELU, {2, 16, 24, 9, 4, 1, 0}},
    {WITH_BF16 | WITH_CHANGING_WEIGHTS, {2, 24, 40, 7, 3, 2, 1, .extra_after = 1}},
    {WITH_BIAS | WITH_GELU_TANH, {2, 8, 13, 8, 3, 1, 2, 1, 2}},
    {WITH_BIAS, {3, 32, 48, 7, 1, 2}},
    {WITH_PROLOGUE | WITH_BIAS | WITH_RELU, {3, 96, 128, 7, 1, .x_gap = 40}},
    {WITH_PROLOGUE | WITH_BF16 | WITH_RESIDUAL | WITH_BIAS, {2, 40, 16, 6, 3, 1, 1, .y_gap = 8}},
    {0, {2, 128, 32, 7, 3, 1, 1, .y_gap = 96}},
    {WITH_BIAS | WITH_RELU, {1, 256, 40, 2, 3, 1, 1}},
    {WITH_BIAS, {1, 8, 8, 9, 7, 2, 3}},
    /* batch, m, n, k, a transposed, b transposed, b shared, gap */
    {WITH_BIAS | WITH_F32_RESULT, .matmul = {1, 1, 1000, 512, false, true}},
    {WITH_BF16 | WITH_BIAS | WITH_CHANGING_WEIGHTS, .matmul = {1, 64, 48, 1024, false, true}},
    {WITH_BF16 | WITH_F32_RESULT | WITH_RESIDUAL | WITH_CHANGING_WEIGHTS, .matmul = {1, 40, 72, 52, true}},
    {WITH_BIAS | WITH_GELU_TANH, .matmul = {1, 41, 72, 88}},
    {WITH_RESIDUAL | WITH_RELU, .matmul = {1, 24, 40, 56, true, true}},
    {WITH_BIAS | WITH_F32_RESULT, .matmul = {1, 197, 9, 72, false, true}},
    {WITH_BIAS | WITH_RESIDUAL | WITH_POOR_ALIGNMENT, .matmul = {1, 33, 17, 77, true, false, false, 3}},
    {WITH_RESIDUAL, .matmul = {3, 19, 24, 96, false, true, false, 8}},
    {WITH_BIAS, .matmul = {1, 1, 1, 1}},
    {WITH_TF32 | WITH_BIAS | WITH_RESIDUAL | WITH_RELU, {2, 12, 24, 7, 3, 2, 1, .x_gap = 4}},
    {WITH_TF32 | WITH_BIAS, {1, 32, 20, 5, 3, 1, 1}},
    {WITH_TF32 | WITH_BIAS | WITH_CHANGING_WEIGHTS, .matmul = {1, 21, 40, 260, false, true}},
    {WITH_TF32 | WITH_CHANGING_WEIGHTS, .matmul = {1, 64, 136, 50, true}},
    {WITH_TF32 | WITH_RESIDUAL | WITH_POOR_ALIGNMENT, .matmul = {2, 33, 17, 77, true, false, false, 3}},
    {WITH_FP8 | WITH_BIAS | WITH_RESIDUAL | WITH_RELU | WITH_NAN, {2, 48, 21, 7, 3, 2, 1, .x_gap = 16}},
    {WITH_FP8 | WITH_BIAS | WITH_GELU_TANH, .matmul = {1, 37, 40, 272, false, true}},
    {WITH_FP8 | WITH_F32_RESULT | WITH_CHANGING_WEIGHTS, .matmul = {3, 19, 9, 80, false, true}},
    {WITH_INT8 | WITH_UNSIGNED, {2, 16, 24, 9, 3, 1, 2, 1, 2}},
    {WITH_INT8, .matmul = {1, 21, 35, 1168, false, true}},
    {WITH_INT8 | WITH_CHANGING_WEIGHTS, .matmul = {2, 1, 1, 528, false, true}},
};

static inline void give_8_bits(unsigned with, struct contraction_math *math,
                               struct contraction_factors *factors)
{
    if (with & WITH_INT8) {
        math->dtype = DTYPE_I32;
        *factors = (struct contraction_factors){{with & WITH_UNSIGNED ? DTYPE_U8 : DTYPE_I8, DTYPE_I8}};
    } else if (with & WITH_FP8) {
        math->dtype = with & WITH_F32_RESULT ? DTYPE_F32 : math->dtype;
        *factors = (struct contraction_factors){{DTYPE_E4M3, DTYPE_E4M3}, !(with & WITH_F32_RESULT)};
    }
}

static inline struct plan_step tensor_case_step(struct tensor_case given)
{
    unsigned with = given.options;
    struct contraction_math math = with & WITH_FP32   ? MATH_FP32
                                   : with & WITH_TF32 ? MATH_TF32
                                   : with & WITH_BF16 ? MATH_BF16
                                                      : MATH_FP16;
    math.alignment = with & WITH_POOR_ALIGNMENT ? (int64_t)dtype_size((enum dtype)math.dtype) : 16;
    if (given.attention.batch) {
        struct plan_step step =
            training_attention_step(given.attention, math, with & WITH_KEEP, with & WITH_GRADIENTS);
        step.attention.has_stats = (with & WITH_STATISTICS) != 0;
        const struct attention_shape *shape = &given.attention;
        if ((step.attention.has_offset = (with & WITH_OFFSET) != 0))
            step.attention.offset = image_tensor(shape->bias[0], shape->bias[1], shape->bias[2], 1, 0, true);
        if ((step.attention.has_bias_gradient = (with & WITH_BIAS_GRADIENT) != 0))
            step.attention.d_bias = head_view(*shape, shape->queries, shape->keys, 1);
        return step;
    }
    struct contraction_epilogue epilogue = {(with & WITH_BIAS) != 0, (with & WITH_RESIDUAL) != 0,
                                            with & WITH_RELU        ? CONTRACTION_RELU
                                            : with & WITH_GELU_TANH ? CONTRACTION_GELU_TANH
                                                                    : CONTRACTION_NO_ACTIVATION};
    struct plan_step step = given.conv.batch ? conv_step(given.conv, given.direction, math, epilogue)
                                             : matmul_step(given.matmul, math, epilogue);
    if (given.conv.batch) {
        give_8_bits(with, &step.conv.math, &step.conv.factors);
        step.conv.has_prologue = (with & WITH_PROLOGUE) != 0;
        step.conv.constant_weights = !(with & WITH_CHANGING_WEIGHTS);
    } else {
        give_8_bits(with, &step.matmul.math, &step.matmul.factors);
        step.matmul.f32_result = (with & WITH_F32_RESULT) && !(with & WITH_FP8);
        step.matmul.constant_weights = !(with & WITH_CHANGING_WEIGHTS);
    }
    return step;
}

static inline void set_element(const struct tensor *tensor, int64_t position, double value)
{
    tensor_fill(&(struct tensor){{tensor->type.dtype}, .data = tensor_address(tensor, position)}, value);
}

/* Of every four rows, one hides its first keys, one its last, and one all. */
static inline void mask_keys(const struct tensor *bias)
{
    for (int64_t i = 0, keys = MAX(bias->type.dims[3], 1); i < type_count(&bias->type); i++) {
        int64_t form = i / keys % 4, key = i % keys;
        if (form == 0 ? key < 3 * keys / 4 : form == 1 ? key > keys / 3 : form == 2)
            set_element(bias, i, -INFINITY);
    }
}

/* Offsets that round scores or erase them. The queries, the keys and the bias become multiples of a quarter,
 * so that scores are exact and both sides round them the same way. */
static inline void set_offsets(const struct contraction_values *values, int index)
{
    static const double offsets[] = {-1e7, 0, -1e9, 0, 0, -3e38, 3e6};
    const struct tensor *tensors = values->tensors, *coarse[] = {tensors, tensors + 1, tensors + index - 1};
    for (int64_t i = 0; i < type_count(&tensors[index].type); i++)
        set_element(&tensors[index], i, offsets[(size_t)i % COUNT_OF(offsets)]);
    for (size_t which = 0; which < COUNT_OF(coarse); which++)
        for (int64_t i = 0; i < type_count(&coarse[which]->type); i++)
            set_element(coarse[which], i, round(4 * tensor_float_at(coarse[which], i)) / 4);
}

/* A case's operands, and the host device's results, laid out as the step's. */
struct case_values {
    struct contraction_values given;
    void *expected[CONTRACTION_MAX_OPERANDS];
};

/* `values` must be released even after an error. */
static inline bool case_values_create(struct tensor_case given, struct case_values *values, struct diag *diag)
{
    struct plan_step step = tensor_case_step(given);
    *values = (struct case_values){contraction_values_create(&step)};
    const struct contraction_operands *shapes = &values->given.shapes;
    const struct tensor *tensors = values->given.tensors;
    if (given.options & WITH_MASK)
        mask_keys(&tensors[shapes->result - 1 - step.attention.has_offset - step.attention.has_keep]);
    if (given.options & WITH_OFFSET)
        set_offsets(&values->given, shapes->result - 1 - (int)step.attention.has_keep);
    if (given.options & WITH_NAN)
        set_element(&tensors[0], type_count(&tensors[0].type) / 2, NAN);
    if (step_is_attention(&step) && !contraction_values_for_training(&step, &values->given, diag))
        return false;
    struct plan_operand operands[CONTRACTION_MAX_OPERANDS] = {0};
    void *addresses[CONTRACTION_MAX_OPERANDS];
    for (int i = 0; i < shapes->count; i++) {
        size_t size = contraction_operand_bytes(shapes, i);
        addresses[i] = tensors[i].data;
        if (i >= shapes->result)
            addresses[i] = values->expected[i] = memset(allocate(size, 1), 0xFF, size);
    }
    step.operands = operands;
    step.n_operands = (uint32_t)shapes->count;
    return host_run_contraction(&step, addresses, diag);
}

static inline void case_values_release(struct case_values *values)
{
    for (int i = 0; i < values->given.shapes.count; i++)
        free(values->expected[i]);
    contraction_values_release(&values->given);
}

/* Both sides round once, so they may be a unit in the last place apart. `least` is the magnitude whose unit
 * smaller values are allowed. */
static inline bool is_close(double found, double right, enum dtype dtype, double least)
{
    double unit = dtype == DTYPE_BF16 ? 0x1p-7 : dtype == DTYPE_F16 ? 0x1p-10 : dtype == DTYPE_I32 ? 0 : 1e-4;
    return isnan(right) ? isnan(found)
                        : isfinite(right) && fabs(found - right) <= unit * (fabs(right) + least);
}

/* False, with a message, when an element of a result is off, or one between a result's own was written.
 * Attention also rounds the factors of its second products, whose terms are larger than their sums. */
static inline bool results_are_right(const struct plan_step *step, const struct case_values *values,
                                     char *message, size_t size)
{
    const struct contraction_operands *shapes = &values->given.shapes;
    double least = step->kind == STEP_ATTENTION_BACKWARD ? 4 : step->kind == STEP_ATTENTION ? 1.5 : 0.25;
    for (int operand = shapes->result; operand < shapes->count; operand++) {
        enum dtype dtype = contraction_operand_dtype(shapes, operand);
        /* TF32 has the digits of FP16. */
        enum dtype rounds_as = step_is_attention(step) && shapes->math.allow_tf32 ? DTYPE_F16 : dtype;
        if (step_factors(step).dtypes[0] == DTYPE_E4M3) /* tensor cores add its products with about 14 bits */
            rounds_as = DTYPE_BF16;
        size_t element = dtype_size(dtype);
        struct type flat = {dtype, 1, {(int64_t)(contraction_operand_bytes(shapes, operand) / element)}};
        struct tensor found = tensor_wrap(&flat, values->given.tensors[operand].data),
                      right = tensor_wrap(&flat, values->expected[operand]);
        for (int64_t i = 0, index[4]; i < flat.dims[0]; i++) {
            if (!memcmp((char *)found.data + i * element, (char *)right.data + i * element, element))
                continue;
            double value = tensor_float_at(&found, i), expected = tensor_float_at(&right, i);
            if (is_close(value, expected, rounds_as, least) &&
                (!isnan(value) || contraction_index_at(&shapes->views[operand], i, index)))
                continue;
            snprintf(message, size, "result %d has %g at offset %lld, where %g is right",
                     operand - shapes->result, value, (long long)i, expected);
            return false;
        }
    }
    return true;
}

#endif
