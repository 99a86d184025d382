/* Steps of odd and edge shapes that the multistage family takes. */
#ifndef TESTS_SUPPORT_MULTISTAGE_CASES_H
#define TESTS_SUPPORT_MULTISTAGE_CASES_H

#include "tests/support/tensor_cases.h"

static const struct tensor_case multistage_cases[] = {
    /* batch, m, n, k, a transposed, b transposed, b shared, gap */
    {WITH_BIAS | WITH_RESIDUAL | WITH_GELU_TANH, .matmul = {1, 587, 72, 168, false, true}},
    {WITH_BF16 | WITH_BIAS | WITH_F32_RESULT, .matmul = {1, 131, 40, 200, .gap = 8}},
    {WITH_RESIDUAL | WITH_RELU | WITH_NAN, .matmul = {3, 40, 136, 77, true}},
    {WITH_BIAS | WITH_RESIDUAL, .matmul = {2, 24, 16, 264, true, true, true}},
    {WITH_TF32 | WITH_BIAS, .matmul = {1, 36, 68, 45, true}},
    {WITH_TF32 | WITH_RESIDUAL, .matmul = {1, 1, 136, 100, false, true, .gap = 4}},
    {WITH_FP32 | WITH_BIAS, .matmul = {2, 37, 24, 52, false, true}},
    /* batch, inputs, outputs, size, window, stride, pad, groups, dilation */
    {WITH_BIAS | WITH_RESIDUAL | WITH_RELU, {2, 64, 24, 5, 3, 1, 1, .extra_width = 2, .y_gap = 8}},
    {WITH_BF16 | WITH_BIAS, {2, 8, 16, 9, 3, 2, 2, 1, 2, .extra_after = 1, .x_gap = 8}},
    {WITH_BIAS | WITH_RESIDUAL, {2, 48, 72, 5, 3, 1, 1, 3}},
    {0, {3, 40, 16, 4, 1}, .direction = CONV_DATA},
    {WITH_BF16, {2, 16, 24, 7, 3, 1, 2, 1, 2, .extra_width = 1}, .direction = CONV_DATA},
    {0, {2, 24, 64, 9, 3, 2, 1, .extra_width = 3, .x_gap = 8}, .direction = CONV_DATA},
    {WITH_TF32, {1, 16, 24, 11, 2, 3, 1, 2}, .direction = CONV_DATA},
    {0, {2, 8, 16, 8, 1, 2}, .direction = CONV_DATA},
    {WITH_BF16, {3, 24, 40, 9, 3, 2, 1, .y_gap = 8}, .direction = CONV_FILTER},
    {0, {2, 256, 16, 6, 2, 1, 1, 2, 2, .x_gap = 8}, .direction = CONV_FILTER},
    {WITH_TF32, {3, 8, 12, 7, 1}, .direction = CONV_FILTER},
    {WITH_FP32, {2, 4, 12, 7, 3, 1, 1}, .direction = CONV_FILTER},
    {WITH_FP32, {2, 8, 12, 8, 5, 2, 2}, .direction = CONV_DATA},
    {WITH_INT8 | WITH_UNSIGNED, {2, 16, 24, 7, 3, 1, 2, 1, 2}},
    {WITH_INT8, .matmul = {2, 21, 40, 400, false, true}},
    {WITH_FP8 | WITH_BIAS | WITH_RESIDUAL | WITH_RELU, {2, 48, 24, 7, 3, 2, 1, .x_gap = 16}},
};

#endif
