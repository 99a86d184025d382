#include "compiler/autotune/test_operands.h"

#include "base/memory.h"
#include "base/parallel.h"
#include "base/random.h"
#include "ir/tensor/tensor.h"
#include "runtime/plan/float_bits.h"
#include "runtime/plan/step_kind.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    /* Each input repeats this many values. It is prime, so that no two rows or channels are alike. */
    PERIOD = 16381,
    /* What the CPU spends on one step, unless the fewest samples take more. */
    REFERENCE_MULTIPLICATIONS = 1 << 19,
    FEWEST_SAMPLES = 4,
    SIZES_BYTES = MOST_FORMULAS * sizeof(int32_t),
    POISON = 0xFF
};

struct patterns {
    float values[CONTRACTION_MAX_OPERANDS][PERIOD];
    float stored[PERIOD]; /* one input's values in the step's type */
};

static double read_pattern(const void *context, int operand, int64_t offset)
{
    return ((const struct patterns *)context)->values[operand][offset % PERIOD];
}

static enum dtype result_dtype(const struct test_operands *test)
{
    return contraction_operand_dtype(&test->shapes, test->shapes.result);
}

/* Of the result. */
static size_t element_bytes(const struct test_operands *test)
{
    return dtype_size(result_dtype(test));
}

static void convert(void *to, enum dtype to_dtype, const void *from, enum dtype from_dtype, int64_t count)
{
    struct tensor target = tensor_wrap(&(struct type){to_dtype, 1, {count}}, to);
    struct tensor source = tensor_wrap(&(struct type){from_dtype, 1, {count}}, from);
    tensor_copy(&target, &source);
}

static bool place_operands(struct test_operands *test, uint64_t workspace_bytes, bool has_sizes,
                           char *message)
{
    size_t offsets[CONTRACTION_MAX_OPERANDS] = {0}, size = workspace_bytes;
    for (int i = 0; i < test->shapes.count; i++) {
        size_t skew = MAX((size_t)test->shapes.math.alignment,
                          dtype_size(contraction_operand_dtype(&test->shapes, i))) %
                      PLAN_ALIGNMENT;
        offsets[i] = (size_t)round_up((int64_t)size, PLAN_ALIGNMENT) + skew;
        size = offsets[i] + contraction_operand_bytes(&test->shapes, i);
    }
    size_t sizes_at = (size_t)round_up((int64_t)size, PLAN_ALIGNMENT);
    size = sizes_at + (size_t)(1 + LIVE_SAMPLES) * SIZES_BYTES;
    /* A strided copy of the samples may be checked as if its last row were whole. */
    size += (size_t)test->sample_step * element_bytes(test) + PLAN_ALIGNMENT;
    if (size > test->capacity) {
        test_operands_release(test);
        if (!gpu_check(cudaMalloc((void **)&test->memory, size), "hold the operands", message))
            return false;
        test->capacity = size;
    }
    test->workspace = test->memory;
    for (int i = 0; i < test->shapes.count; i++)
        test->operands[i] = test->memory + offsets[i];
    memset((void *)test->sample_sizes, 0, sizeof test->sample_sizes);
    if (has_sizes)
        test->operands[test->shapes.count] = test->memory + sizes_at;
    return true;
}

static void set_sample(int32_t *words, const struct plan_step *step, int sample)
{
    struct live_count live = step_live(step);
    int64_t count = live_sample(&live, live.capacity, sample);
    if (step->kind == STEP_ATTENTION && step->attention.length.word) {
        const struct live_count *length = &step->attention.length;
        struct attention_description part = live_attention_sample(&step->attention, sample);
        words[length->word - 1] = (int32_t)(length->capacity - part.q.dims[2]);
        count = part.q.dims[0] * part.q.dims[2];
    }
    words[live.word - 1] = (int32_t)(live.capacity - count);
}

static bool fill_sizes(struct test_operands *test, const struct plan_step *step, cudaStream_t stream,
                       char *message)
{
    char *device = test->operands[test->shapes.count];
    int32_t *words = allocate(1 + LIVE_SAMPLES, SIZES_BYTES);
    for (size_t i = 0; i < LIVE_SAMPLES; i++) {
        set_sample(words + (1 + i) * MOST_FORMULAS, step, (int)i);
        test->sample_sizes[i] = device + (1 + i) * SIZES_BYTES;
    }
    cudaError_t error = cudaMemcpyAsync(device, words, (size_t)(1 + LIVE_SAMPLES) * SIZES_BYTES,
                                        cudaMemcpyHostToDevice, stream);
    error = error ? error : cudaStreamSynchronize(stream);
    free(words);
    return gpu_check(error, "fill the sizes", message);
}

struct spread {
    double mean, deviation;
};

/* Zeros would draw less power and so run at a higher clock than real data does. */
static bool fill_input(struct test_operands *test, int index, struct spread spread, struct patterns *patterns,
                       cudaStream_t stream, char *message)
{
    enum dtype dtype = contraction_operand_dtype(&test->shapes, index);
    size_t size = contraction_operand_bytes(&test->shapes, index),
           filled = MIN(size, PERIOD * dtype_size(dtype));
    int64_t count = (int64_t)(filled / dtype_size(dtype));
    float *values = patterns->values[index];
    for (int64_t i = 0; i < count; i++)
        values[i] = (float)(spread.mean +
                            spread.deviation * random_bell(random_bits(1, (uint64_t)index), (uint64_t)i));
    convert(patterns->stored, dtype, values, DTYPE_F32, count);
    convert(values, DTYPE_F32, patterns->stored, dtype, count);

    char *device = test->operands[index];
    cudaError_t error = cudaMemcpyAsync(device, patterns->stored, filled, cudaMemcpyHostToDevice, stream);
    for (; !error && filled < size; filled *= 2)
        error = cudaMemcpyAsync(device + filled, device, MIN(filled, size - filled), cudaMemcpyDeviceToDevice,
                                stream);
    return gpu_check(error ? error : cudaStreamSynchronize(stream), "fill an operand", message);
}

static bool is_prime(int64_t number)
{
    for (int64_t divisor = 2; divisor * divisor <= number; divisor++)
        if (number % divisor == 0)
            return false;
    return true;
}

/* A prime step visits every channel and column. */
static void space_samples(struct test_operands *test)
{
    int64_t span =
        (int64_t)(contraction_operand_bytes(&test->shapes, test->shapes.result) / element_bytes(test));
    test->n_samples = MIN(span, CHECKED_SAMPLES);
    test->sample_step = span / test->n_samples;
    while (!is_prime(test->sample_step))
        test->sample_step--;
    test->first_sample = span - 1 - (test->n_samples - 1) * test->sample_step;
}

struct sampling {
    struct test_operands *test;
    const struct plan_step *step;
    const struct patterns *patterns;
};

static int64_t last_sample(const struct test_operands *test)
{
    return test->first_sample + (test->n_samples - 1) * test->sample_step;
}

struct spike {
    const struct patterns *patterns;
    double value;
    int64_t *offset;
};

/* The first element that is read of the first operand gets the spike's value. */
static double read_with_spike(const void *context, int operand, int64_t offset)
{
    const struct spike *spike = context;
    if (operand == 0 && *spike->offset < 0)
        *spike->offset = offset;
    return operand == 0 && offset == *spike->offset ? spike->value
                                                    : read_pattern(spike->patterns, operand, offset);
}

static void find_source(const struct sampling *sampling)
{
    struct test_operands *test = sampling->test;
    int64_t index[4];
    contraction_index_at(&test->shapes.views[test->shapes.result], last_sample(test), index);
    test->source.offset = -1;
    test->source.infinity = 0;
    enum dtype dtype = contraction_operand_dtype(&test->shapes, 0);
    for (int sign = 1; dtype_is_float(dtype) && sign >= -1 && test->source.infinity == 0; sign -= 2) {
        struct spike spike = {sampling->patterns, (double)sign * INFINITY, &test->source.offset};
        double result = contraction_element(sampling->step, index, read_with_spike, &spike);
        /* GELU of minus infinity may be NaN or 0. */
        if (step_epilogue(sampling->step).activation ? result == INFINITY : !isfinite(result))
            test->source.infinity = spike.value;
    }
    if (dtype == DTYPE_E4M3) /* which has only NaN */
        test->source.infinity = 0;
}

/* The source counts as one more sample, since it costs as much. */
static void compute_samples(void *context, int64_t begin, int64_t end)
{
    const struct sampling *sampling = context;
    struct test_operands *test = sampling->test;
    for (int64_t i = begin, index[4]; i < end; i++)
        if (i == test->n_samples)
            find_source(sampling);
        else if (test->expected[i].kind == SAMPLE_VALUE &&
                 contraction_index_at(&test->shapes.views[test->shapes.result],
                                      test->first_sample + i * test->sample_step, index))
            test->expected[i].value =
                contraction_element(sampling->step, index, read_pattern, sampling->patterns);
}

static void choose_samples(struct test_operands *test)
{
    const struct contraction_tensor *result = &test->shapes.views[test->shapes.result];
    int64_t affordable = MAX(REFERENCE_MULTIPLICATIONS / test->shapes.k, FEWEST_SAMPLES);
    int64_t every = divide_up(test->n_samples, affordable), seen = 0, index[4];
    for (int64_t i = test->n_samples - 1; i >= 0; i--) {
        if (!contraction_index_at(result, test->first_sample + i * test->sample_step, index))
            test->expected[i].kind = SAMPLE_UNTOUCHED;
        else
            test->expected[i].kind = seen++ % every ? SAMPLE_SKIPPED : SAMPLE_VALUE;
    }
}

/* Keeps accumulators, and attention's scores, near 1: then a lost bias or residual shows, and nothing
 * overflows. */
static struct spread spread_of(const struct test_operands *test, const struct plan_step *step, int input)
{
    enum { SECOND_FACTOR = 1 };
    const struct attention_description *attention = &step->attention;
    if (contraction_views(step).roles[input] == VIEW_LOG_SUM)
        return (struct spread){log((double)attention->k.dims[2]), 0.25};
    if (contraction_views(step).roles[input] == VIEW_OFFSET)
        return (struct spread){0, 0}; /* as in all but a few rows */
    if (contraction_views(step).roles[input] == VIEW_RESCALE)
        return (struct spread){1 / sqrt((double)test->shapes.k), 0};
    enum dtype dtype = contraction_operand_dtype(&test->shapes, input);
    if (dtype_is_integer(dtype)) /* all over its range */
        return (struct spread){dtype == DTYPE_U8 ? 128 : 0, 50};
    if (input != SECOND_FACTOR || step_factors(step).has_rescale)
        return (struct spread){0, 1};
    if (step_is_attention(step))
        return (struct spread){0, fmin(1, 1 / (attention->scale * sqrt((double)attention->k.dims[3])))};
    return (struct spread){0, 1 / sqrt((double)test->shapes.k)};
}

bool test_operands_prepare(struct test_operands *test, const struct plan_step *step, cudaStream_t stream,
                           char *message)
{
    test->shapes = contraction_operands(step);
    space_samples(test);
    bool has_sizes = step_live(step).word;
    struct patterns *patterns = allocate(1, sizeof *patterns);
    bool ready = place_operands(test, step->workspace.size, has_sizes, message) &&
                 (!has_sizes || fill_sizes(test, step, stream, message));
    for (int i = 0; ready && i < test->shapes.result; i++)
        ready = fill_input(test, i, spread_of(test, step, i), patterns, stream, message);
    choose_samples(test);
    if (ready)
        parallel_for(test->n_samples + 1, CHECKED_SAMPLES / 8, compute_samples,
                     &(struct sampling){test, step, patterns});
    free(patterns);
    return ready;
}

void test_operands_release(struct test_operands *test)
{
    if (test->memory)
        cudaFree(test->memory);
    test->memory = NULL;
    test->capacity = 0;
}

bool test_operands_reset(struct test_operands *test, uint64_t workspace_bytes, cudaStream_t stream,
                         char *message)
{
    int result = test->shapes.result;
    cudaError_t error = cudaMemsetAsync(test->operands[result], POISON,
                                        contraction_operand_bytes(&test->shapes, result), stream);
    if (!error && workspace_bytes)
        error = cudaMemsetAsync(test->workspace, POISON, workspace_bytes, stream);
    return gpu_check(error, "clear a result", message);
}

/* A few times the rounding of one result. That of strict FP32 is below what TF32 gives. Integers are exact,
 * while tensor cores keep only about 14 bits as they add products of FP8. */
static double tolerance(const struct test_operands *test)
{
    const struct contraction_math *math = &test->shapes.math;
    enum dtype factors = contraction_operand_dtype(&test->shapes, 0);
    if (dtype_bits(factors) == 8)
        return dtype_is_float(factors) ? 1e-2 : 0;
    return math->dtype == DTYPE_BF16 ? 2e-2 : math->dtype == DTYPE_F16 || math->allow_tf32 ? 4e-3 : 1e-4;
}

static double sample_error(const struct test_operands *test, const unsigned char *stored)
{
    double values[CHECKED_SAMPLES] = {0}, difference = 0, norm = 0;
    convert(values, DTYPE_F64, stored, result_dtype(test), test->n_samples);
    for (int64_t i = 0; i < test->n_samples; i++) {
        bool untouched = !memcmp(stored + i * element_bytes(test), &(int32_t){-1}, element_bytes(test));
        bool could_be_result = result_dtype(test) == DTYPE_I32; /* the poison is −1 there */
        if (test->expected[i].kind == SAMPLE_UNTOUCHED ? !untouched : untouched && !could_be_result)
            return INFINITY;
        if (test->expected[i].kind == SAMPLE_VALUE) {
            double expected = test->expected[i].value;
            difference += (values[i] - expected) * (values[i] - expected);
            /* The few samples of a small result may all be near zero. */
            norm += fmax(expected * expected, 0.1);
        }
    }
    return sqrt(difference / norm);
}

bool test_operands_check(struct test_operands *test, cudaStream_t stream, char *message)
{
    float stored[CHECKED_SAMPLES];
    test->found_wrong = false;
    size_t element = element_bytes(test);
    const char *first = (const char *)test->operands[test->shapes.result] + test->first_sample * element;
    cudaError_t error = cudaMemcpy2DAsync(stored, element, first, test->sample_step * element, element,
                                          test->n_samples, cudaMemcpyDeviceToHost, stream);
    if (!gpu_check(error ? error : cudaStreamSynchronize(stream), "finish a run", message))
        return false;
    double relative = sample_error(test, (const unsigned char *)stored);
    if (relative <= tolerance(test))
        return true;
    test->found_wrong = true;
    snprintf(message, STEP_MESSAGE_BYTES, "its result is wrong: a relative error of %.2g", relative);
    return false;
}

static bool copy_element(void *to, const void *from, size_t size, cudaStream_t stream, char *message)
{
    cudaError_t error = cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
    return gpu_check(error ? error : cudaStreamSynchronize(stream), "copy an element", message);
}

/* Gives the bits of the result's last element after a run with these bits in its source. */
static bool run_with_source(struct test_operands *test, struct gpu_work work, uint32_t bits, uint32_t *result,
                            cudaStream_t stream, char *message)
{
    size_t size = dtype_size(contraction_operand_dtype(&test->shapes, 0));
    char *source = (char *)test->operands[0] + test->source.offset * size;
    char *last = (char *)test->operands[test->shapes.result] + last_sample(test) * element_bytes(test);
    uint32_t original = *result = 0;
    return copy_element(&original, source, size, stream, message) &&
           copy_element(source, &bits, size, stream, message) &&
           copy_element(last, result, element_bytes(test), stream, message) &&
           work.launch(work.context, stream, message) &&
           copy_element(result, last, element_bytes(test), stream, message) &&
           copy_element(source, &original, size, stream, message);
}

bool test_operands_check_non_finite(struct test_operands *test, struct gpu_work work, cudaStream_t stream,
                                    char *message)
{
    struct float_bits from = float_bits_of(contraction_operand_dtype(&test->shapes, 0)),
                      to = float_bits_of(result_dtype(test));
    uint32_t of_nan = to.nan, of_infinity = to.infinity;
    if (test->source.offset >= 0 && !run_with_source(test, work, from.nan, &of_nan, stream, message))
        return false;
    uint32_t infinity = from.infinity | (test->source.infinity < 0 ? from.sign : 0);
    if (test->source.infinity != 0 && !run_with_source(test, work, infinity, &of_infinity, stream, message))
        return false;
    if (float_bits_are_nan(to, of_nan) && !float_bits_are_finite(to, of_infinity))
        return true;
    snprintf(message, STEP_MESSAGE_BYTES, "%s in an operand does not reach its result",
             float_bits_are_nan(to, of_nan) ? "infinity" : "NaN");
    return false;
}
