#include "ir/tensor/rounding.h"

#include "base/parallel.h"
#include "ir/tensor/convert.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { ELEMENTS_AT_A_TIME = 1 << 16, VECTOR_WIDTH = 8 };

/* `number` is the group's place among the scales, and `first` that of its first weight among the values. */
typedef void group_visitor(const struct rounding *rounding, float *weights, int64_t count, int64_t number,
                           int64_t first);

struct walk {
    struct rounding rounding;
    group_visitor *visit;
};

static void visit_rows(void *context, int64_t begin, int64_t end)
{
    const struct walk *walk = context;
    const struct rounding *job = &walk->rounding;
    struct tensor source = tensor_slice(&job->source, 0, begin, end - begin);
    int64_t depth = source.type.dims[1], number = begin * job->scales.type.dims[1];
    struct type type = source.type;
    type.dtype = DTYPE_F32;
    float *weights = reallocate(NULL, (size_t)type_count(&type), sizeof *weights);
    struct tensor wide = tensor_wrap(&type, weights);
    tensor_copy(&wide, &source);
    for (int64_t row = begin; row < end; row++)
        for (int64_t k = 0; k < depth; k += job->group)
            walk->visit(job, weights + (row - begin) * depth + k, MIN(job->group, depth - k), number++,
                        row * depth + k);
    free(weights);
}

static void visit_groups(struct walk walk)
{
    struct tensor source = walk.rounding.source;
    walk.rounding.source = tensor_hold(&source);
    parallel_for(source.type.dims[0], divide_up(ELEMENTS_AT_A_TIME, source.type.dims[1]), visit_rows, &walk);
    tensor_release(&source);
}

/* Between the two lie the weights, and zero. */
WIDE_VECTORS static void find_extremes(const float *weights, int64_t count, float *low, float *high)
{
    float lows[VECTOR_WIDTH] = {0}, highs[VECTOR_WIDTH] = {0};
    int64_t i = 0;
    for (; i + VECTOR_WIDTH <= count; i += VECTOR_WIDTH)
#pragma GCC unroll 1
        for (int element = 0; element < VECTOR_WIDTH; element++) {
            lows[element] = MIN(lows[element], weights[i + element]);
            highs[element] = MAX(highs[element], weights[i + element]);
        }
    for (; i < count; i++) {
        lows[0] = MIN(lows[0], weights[i]);
        highs[0] = MAX(highs[0], weights[i]);
    }
    for (int element = 1; element < VECTOR_WIDTH; element++) {
        lows[0] = MIN(lows[0], lows[element]);
        highs[0] = MAX(highs[0], highs[element]);
    }
    *low = lows[0];
    *high = highs[0];
}

/* The scale as it is stored, or 1 for a group of zeros. */
static float divisor_of(const struct rounding *job, int64_t number)
{
    float scale = 0;
    convert_elements(DTYPE_F32, &scale, job->scales.type.dtype, tensor_address(&job->scales, number), 1);
    return scale > 0 ? scale : 1;
}

/* Of weights that are rounded to levels: the sums of weight times level, and of the levels' squares. */
struct fit {
    float products, squares;
};

/* A weight's error counts for `least` plus its square, since a layer depends most on its largest weights. */
WIDE_VECTORS static struct fit fit_levels(const float *weights, int64_t count, float factor, float lowest,
                                          float highest, float least)
{
    float products[VECTOR_WIDTH] = {0}, squares[VECTOR_WIDTH] = {0};
    for (int64_t i = 0; i < count; i += VECTOR_WIDTH) {
        float part[VECTOR_WIDTH] = {0};
        const float *vector = i + VECTOR_WIDTH <= count
                                  ? weights + i
                                  : memcpy(part, weights + i, (size_t)(count - i) * sizeof *part);
#pragma GCC unroll 1
        for (int element = 0; element < VECTOR_WIDTH; element++) {
            float weight = vector[element], level = rintf(weight * factor);
            level = MAX(level, lowest);
            level = MIN(level, highest);
            float counted = (least + weight * weight) * level;
            products[element] += counted * weight;
            squares[element] += counted * level;
        }
    }
    struct fit fit = {0};
    for (int element = 0; element < VECTOR_WIDTH; element++)
        fit.products += products[element], fit.squares += squares[element];
    return fit;
}

/* Tries grids a little narrower and wider than the weights' range, each with the scale of least squares. The
 * weights and `low` are in steps of the grid that spans that range, and so is the scale that is returned. */
static float search_scale(const float *weights, int64_t count, float low, float highest, uint8_t *zero)
{
    static const float widths[] = {1, 0.93f, 0.86f, 1.06f};
    const float middle = low + highest / 2, typical = highest / 4; /* about the root mean square */
    float best = 0, scale = 1;
    for (size_t i = 0; i < COUNT_OF(widths); i++) {
        float point = MIN(MAX(rintf(highest / 2 - middle / widths[i]), 0), highest);
        struct fit fit =
            fit_levels(weights, count, 1 / widths[i], -point, highest - point, typical * typical);
        float explained = fit.products * fit.products / fit.squares;
        if (explained > best)
            best = explained, scale = fit.products / fit.squares, *zero = (uint8_t)point;
    }
    return scale;
}

WIDE_VECTORS static void scale_group(const struct rounding *job, float *weights, int64_t count,
                                     int64_t number, int64_t first)
{
    (void)first;
    double highest = dtype_table[job->values.type.dtype].highest;
    float low, high;
    find_extremes(weights, count, &low, &high);
    double scale = (job->zeros.data ? (double)high - low : MAX(high, -low)) / highest;
    uint8_t zero = 0;
    if (job->zeros.data && scale > 0) {
        for (int64_t i = 0; i < count; i++)
            weights[i] /= (float)scale;
        scale *= search_scale(weights, count, (float)(low / scale), (float)highest, &zero);
    }
    convert_elements(job->scales.type.dtype, tensor_address(&job->scales, number), DTYPE_F64, &scale, 1);
    if (job->zeros.data)
        ((uint8_t *)job->zeros.data)[number] = zero;
}

WIDE_VECTORS static void round_group(const struct rounding *job, float *restrict weights, int64_t count,
                                     int64_t number, int64_t first)
{
    enum dtype dtype = job->values.type.dtype;
    uint8_t *restrict codes = tensor_address(&job->values, first);
    float divisor = divisor_of(job, number);
    if (dtype_is_float(dtype)) {
        for (int64_t i = 0; i < count; i++)
            weights[i] /= divisor;
        convert_elements(dtype, codes, DTYPE_F32, weights, count); /* which saturates */
        return;
    }
    float highest = (float)dtype_table[dtype].highest, lowest = (float)dtype_table[dtype].lowest;
    float zero = job->zeros.data ? (float)((const uint8_t *)job->zeros.data)[number] : 0;
    for (int64_t i = 0; i < count; i++) {
        float level = rintf(weights[i] / divisor) + zero;
        level = MAX(level, lowest);
        codes[i] = (uint8_t)(int32_t)MIN(level, highest);
    }
}

void rounding_find_scales(const struct rounding *rounding)
{
    visit_groups((struct walk){*rounding, scale_group});
}

void rounding_write_values(const void *rounding, const struct tensor *values)
{
    struct walk walk = {*(const struct rounding *)rounding, round_group};
    walk.rounding.values = *values;
    visit_groups(walk);
}
