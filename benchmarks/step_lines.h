/* The steps that time_kernels and estimate_kernels read, one to a line:
 *
 *     conv OPTIONS BATCH INPUTS OUTPUTS SIZE WINDOW STRIDE PAD X_GAP Y_GAP DIRECTION
 *     matmul OPTIONS M N K A_TRANSPOSED B_TRANSPOSED
 *     attention OPTIONS BATCH HEADS QUERIES KEYS DEPTH HAS_BIAS CAUSAL KEY_HEADS
 *
 * OPTIONS is a sum of case_option, and DIRECTION a conv_direction. Numbers that are left out are 0. */
#ifndef BENCHMARKS_STEP_LINES_H
#define BENCHMARKS_STEP_LINES_H

#include "tests/support/tensor_cases.h"

static inline struct plan_step read_step(const char *line)
{
    int64_t n[11] = {0};
    char *cursor = strchr(line, ' ');
    for (size_t i = 0; cursor && i < COUNT_OF(n); i++)
        n[i] = strtoll(cursor, &cursor, 10);
    struct tensor_case given = {(unsigned)n[0], .matmul = {1, n[1], n[2], n[3], n[4], n[5]},
                                .direction = (enum conv_direction)n[10]};
    if (*line == 'c')
        given.conv =
            (struct conv_shape){n[1], n[2], n[3], n[4], n[5], n[6], n[7], .x_gap = n[8], .y_gap = n[9]};
    if (*line == 'a')
        given.attention = (struct attention_shape){
            n[1], n[2], n[3], n[4], n[5], {n[6] ? n[1] : 0, 1, 1, n[4]}, n[7], 0, n[8]};
    return tensor_case_step(given);
}

#endif
