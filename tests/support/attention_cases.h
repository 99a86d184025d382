/* Attention steps of odd and edge shapes for the tensor-core kernels. */
#ifndef TESTS_SUPPORT_ATTENTION_CASES_H
#define TESTS_SUPPORT_ATTENTION_CASES_H

#include "tests/support/tensor_cases.h"

static const struct tensor_case attention_cases[] = {
    /* batch, heads, queries, keys, depth, the bias's dimensions, causal, value depth */
    {0, .attention = {2, 5, 197, 197, 64}, .multiprocessors = 2},
    {WITH_MASK, .attention = {4, 3, 128, 128, 64, {4, 1, 1, 128}}, .multiprocessors = 2},
    {WITH_BF16 | WITH_KEEP | WITH_STATISTICS | WITH_MASK, .attention = {3, 2, 128, 128, 64, {3, 1, 1, 128}},
     .multiprocessors = 1},
    {WITH_BF16 | WITH_STATISTICS, .attention = {3, 5, 1, 197, 64}, .multiprocessors = 2},
    {WITH_STATISTICS | WITH_NAN, .attention = {1, 2, 333, 333, 32, .causal = true}, .multiprocessors = 2},
    {WITH_MASK | WITH_KEEP | WITH_STATISTICS,
     .attention = {2, 2, 33, 301, 40, {1, 2, 33, 301}, .value_depth = 24}, .multiprocessors = 3},
    {WITH_BF16, .attention = {1, 2, 150, 530, 128}, .multiprocessors = 1},
    {WITH_MASK | WITH_NAN, .attention = {2, 1, 90, 50, 72, {2, 1, 90, 50}, true, 104}},
    {WITH_STATISTICS, .attention = {1, 3, 70, 3, 8, {1, 3, 70, 1}, .value_depth = 128}},
    {WITH_STATISTICS, .attention = {2, 4, 300, 300, 16, .causal = true, .key_heads = 2},
     .multiprocessors = 3},
    {WITH_OFFSET | WITH_MASK | WITH_STATISTICS, .attention = {6, 2, 49, 49, 32, {3, 2, 49, 56}}},
    {WITH_OFFSET | WITH_KEEP | WITH_BF16, .attention = {3, 3, 20, 280, 24, {3, 1, 1, 280}, .key_heads = 1}},
    {WITH_STATISTICS, .attention = {1, 2, 140, 110, 256, .causal = true, .value_depth = 200, .key_heads = 1}},
    {WITH_BF16 | WITH_MASK, .attention = {2, 2, 150, 203, 48, {1, 2, 150, 208}, true}},
    {WITH_STATISTICS | WITH_MASK, .attention = {2, 1, 70, 610, 80, {2, 1, 1, 610}}},
    /* Only for mma. */
    {WITH_TF32 | WITH_OFFSET | WITH_MASK, .attention = {4, 2, 70, 77, 40, {2, 1, 70, 77}, true, 72, 1}},
};

static const struct tensor_case attention_gradient_cases[] = {
    {WITH_GRADIENTS | WITH_BF16, .attention = {1, 3, 197, 197, 64}, .multiprocessors = 1},
    {WITH_GRADIENTS | WITH_BF16 | WITH_KEEP | WITH_MASK, .attention = {4, 1, 128, 128, 64, {4, 1, 1, 128}},
     .multiprocessors = 1},
    {WITH_GRADIENTS | WITH_KEEP | WITH_MASK, .attention = {2, 2, 33, 77, 32, {1, 2, 33, 77}},
     .multiprocessors = 1},
    {WITH_GRADIENTS | WITH_KEEP | WITH_MASK, .attention = {2, 2, 70, 88, 40, {2, 1, 70, 88}, true}},
    {WITH_GRADIENTS, .attention = {1, 2, 270, 300, 24, .causal = true}, .multiprocessors = 1},
    {WITH_GRADIENTS | WITH_BF16, .attention = {1, 3, 20, 150, 128, .causal = true}, .multiprocessors = 2},
    {WITH_GRADIENTS, .attention = {2, 1, 100, 50, 80, {1, 1, 100, 1}, .value_depth = 16}},
    {WITH_GRADIENTS | WITH_BF16, .attention = {3, 2, 1, 197, 64}, .multiprocessors = 1},
    {WITH_GRADIENTS | WITH_NAN, .attention = {3, 2, 9, 1, 8, .value_depth = 104}},
    {WITH_GRADIENTS, .attention = {2, 4, 270, 270, 16, .causal = true, .key_heads = 2}, .multiprocessors = 3},
    {WITH_GRADIENTS | WITH_OFFSET | WITH_MASK | WITH_BIAS_GRADIENT,
     .attention = {6, 2, 49, 49, 32, {3, 2, 49, 56}}},
    {WITH_GRADIENTS | WITH_OFFSET | WITH_KEEP | WITH_BIAS_GRADIENT | WITH_BF16,
     .attention = {3, 3, 20, 140, 24, {3, 1, 1, 140}, .key_heads = 1}, .multiprocessors = 2},
    /* Only for two passes. */
    {WITH_GRADIENTS, .attention = {1, 2, 70, 90, 256, .causal = true, .value_depth = 200, .key_heads = 1}},
};

#endif
