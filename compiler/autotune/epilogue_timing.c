/* The two launches are the reference: the contraction's choice was checked when it was tuned. */
#include "compiler/autotune/epilogue_timing.h"

#include "base/parallel.h"
#include "base/random.h"
#include "compiler/autotune/gpu_lock.h"
#include "compiler/autotune/test_operands.h"
#include "ir/tensor/tensor.h"
#include "runtime/dispatch/dispatch.h"
#include "runtime/generated/generated.h"
#include "runtime/plan/step_kind.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    PERIOD = 4093,  /* of an operand's values; prime, so that no two rows are alike */
    SAMPLES = 4096, /* that are compared, at each end of each result */
    MOST_REPEATS = 16,
    ROUNDS = 3
};

/* A replay lasts about this long, so that the gap between two is a small part of it. */
static const double replay_seconds = 400e-6, warm_up_seconds = 0.03;
/* The two ways add in different orders, and a comparison with zero may then go the other way. */
static const double tolerance = 0.05;

struct epilogue_bench {
    struct dispatcher *dispatcher;
    struct gpu_timer timer;
    struct test_operands test;
    bool dependent_launch, warm;
};

struct trial {
    struct epilogue_bench *bench;
    const struct epilogue_pair *pair;
    char *memory;
    void *operands[GENERATED_MAX_OPERANDS],
        **own; /* the contraction's, and from `own` on the loop kernel's */
    struct loaded_step *contraction;
    struct generated_plan loop;
    double *expected, *found; /* 2 SAMPLES for each of the loop kernel's operands */
};

struct runner {
    struct trial *trial;
    struct loaded_step *fused; /* NULL for the two launches */
    bool follows_itself;
    struct gpu_recording recording;
    double seconds;
};

struct epilogue_bench *epilogue_bench_create(const struct target *target, struct diag *diag)
{
    char message[STEP_MESSAGE_BYTES] = "out of memory";
    struct epilogue_bench *bench = allocate(1, sizeof *bench);
    bench->dependent_launch = target_has(target, GPU_DEPENDENT_LAUNCH);
    bench->dispatcher = dispatcher_create(libraries_create());
    if (bench->dispatcher && gpu_timer_start(&bench->timer, message))
        return bench;
    diag_error(diag, "cannot tune: %s", message);
    epilogue_bench_destroy(bench);
    return NULL;
}

void epilogue_bench_destroy(struct epilogue_bench *bench)
{
    if (!bench)
        return;
    test_operands_release(&bench->test);
    dispatcher_destroy(bench->dispatcher);
    gpu_timer_release(&bench->timer);
    free(bench);
}

static void convert(void *to, enum dtype to_dtype, const void *from, enum dtype from_dtype, int64_t count)
{
    struct tensor target = tensor_wrap(&(struct type){to_dtype, 1, {count}}, to);
    struct tensor source = tensor_wrap(&(struct type){from_dtype, 1, {count}}, from);
    tensor_copy(&target, &source);
}

static bool place_operands(struct trial *trial, char *message)
{
    const struct epilogue_pair *pair = trial->pair;
    const struct test_operands *test = &trial->bench->test;
    uint64_t offsets[GENERATED_MAX_OPERANDS], size = 0;
    for (uint32_t i = 0; i < pair->n_operands; i++) {
        offsets[i] =
            (uint64_t)round_up((int64_t)size, PLAN_ALIGNMENT) + pair->operands[i].offset % PLAN_ALIGNMENT;
        size = offsets[i] + (pair->operands[i].kind == EPILOGUE_RESULT ? 0 : pair->operands[i].size);
    }
    if (!gpu_check(cudaMalloc((void **)&trial->memory, size + 1), "hold the operands", message))
        return false;
    size_t n_first = (size_t)step_count_operands(pair->contraction);
    memcpy((void *)trial->operands, (const void *)test->operands, n_first * sizeof(void *));
    trial->own = trial->operands + n_first;
    for (uint32_t i = 0; i < pair->n_operands; i++)
        trial->own[i] = pair->operands[i].kind == EPILOGUE_RESULT ? test->operands[test->shapes.result]
                                                                  : trial->memory + offsets[i];
    return true;
}

/* Mostly positive, since an operand may be a variance. Integers are 0 or 1. */
static cudaError_t fill_tensor(char *device, const struct epilogue_operand *operand, uint64_t seed,
                               cudaStream_t stream)
{
    double values[PERIOD], stored[PERIOD];
    for (uint64_t i = 0; i < PERIOD; i++) {
        double value = 0.5 + 0.5 * random_bell(random_bits(2, seed), i);
        values[i] = dtype_is_float(operand->dtype) ? value : value > 0.25;
    }
    convert(stored, operand->dtype, values, DTYPE_F64, PERIOD);
    size_t filled = MIN(operand->size, PERIOD * dtype_size(operand->dtype));
    cudaError_t error = cudaMemcpyAsync(device, stored, filled, cudaMemcpyHostToDevice, stream);
    for (; !error && filled < operand->size; filled *= 2)
        error = cudaMemcpyAsync(device + filled, device, MIN(filled, operand->size - filled),
                                cudaMemcpyDeviceToDevice, stream);
    return error ? error : cudaStreamSynchronize(stream);
}

static bool fill_operands(struct trial *trial, bool written, char *message)
{
    cudaStream_t stream = trial->bench->timer.stream;
    cudaError_t error = cudaSuccess;
    for (uint32_t i = 0; !error && i < trial->pair->n_operands; i++) {
        const struct epilogue_operand *operand = &trial->pair->operands[i];
        if (operand->written != written || operand->kind == EPILOGUE_RESULT)
            continue;
        error = operand->kind == EPILOGUE_SCRATCH ? cudaMemsetAsync(trial->own[i], 0, operand->size, stream)
                                                  : fill_tensor(trial->own[i], operand, i, stream);
    }
    return gpu_check(error, "fill an operand", message);
}

/* Repeats are chained as the steps of a plan are. A library's call may end in something other than a kernel,
 * so the loop kernel does not overlap it here. */
static bool launch(void *context, cudaStream_t stream, char *message)
{
    struct runner *runner = context;
    struct trial *trial = runner->trial;
    bool overlaps = trial->bench->dependent_launch, dependent = overlaps && runner->follows_itself;
    runner->follows_itself = true;
    return dispatch_launch(runner->fused ? runner->fused : trial->contraction, trial->operands,
                           trial->bench->test.workspace, stream, dependent, message) &&
           (runner->fused ||
            generated_launch(&trial->loop, trial->own, NULL, stream,
                             overlaps && trial->pair->contraction->choice.library == LIBRARY_GENERATED,
                             message));
}

static bool take_samples(const struct trial *trial, double *samples, char *message)
{
    cudaError_t error = cudaStreamSynchronize(trial->bench->timer.stream);
    for (uint32_t i = 0; !error && i < trial->pair->n_operands; i++) {
        const struct epilogue_operand *operand = &trial->pair->operands[i];
        size_t element = dtype_size(operand->dtype), bytes = MIN(operand->size, SAMPLES * element);
        for (size_t end = 0; !error && end < 2 && operand->written && operand->kind == EPILOGUE_TENSOR;
             end++) {
            double stored[SAMPLES];
            error = cudaMemcpy(stored, (char *)trial->own[i] + end * (operand->size - bytes), bytes,
                               cudaMemcpyDeviceToHost);
            convert(samples + (2 * (size_t)i + end) * SAMPLES, DTYPE_F64, stored, operand->dtype,
                    (int64_t)(bytes / element));
        }
    }
    return gpu_check(error, "finish a run", message);
}

static bool run_once(struct runner *runner, double *samples, char *message)
{
    struct trial *trial = runner->trial;
    cudaStream_t stream = trial->bench->timer.stream;
    return fill_operands(trial, true, message) &&
           test_operands_reset(&trial->bench->test, 0, stream, message) && launch(runner, stream, message) &&
           take_samples(trial, samples, message);
}

static bool agrees(const struct trial *trial, char *message)
{
    for (size_t i = 0; i < trial->pair->n_operands; i++) {
        const double *expected = trial->expected + 2 * i * SAMPLES, *found = trial->found + 2 * i * SAMPLES;
        double difference = 0, norm = 0;
        for (int j = 0; j < 2 * SAMPLES; j++)
            if (isfinite(expected[j]))
                difference += pow(found[j] - expected[j], 2), norm += pow(expected[j], 2);
        if (!(difference <= tolerance * tolerance * norm))
            return message_set(message, "its operand %zu is wrong: a relative error of %.2g", i,
                               sqrt(difference / norm));
    }
    return true;
}

static bool record(struct runner *runner, int repeats, char *message)
{
    runner->follows_itself = false;
    runner->seconds = INFINITY;
    return gpu_record(&runner->trial->bench->timer, (struct gpu_work){launch, runner}, repeats,
                      &runner->recording, message);
}

static bool open_trial(struct trial *trial, const struct fused_way *ways, size_t n_ways, char *message)
{
    struct plan_step step = *trial->pair->contraction;
    for (size_t i = 0; i < n_ways; i++)
        step.workspace.size = MAX(step.workspace.size, ways[i].step.workspace.size);
    trial->contraction = dispatch_prepare(trial->bench->dispatcher, trial->pair->contraction, message);
    return trial->contraction && generated_load_loop_kernel(&ways[0].step, &trial->loop, message) &&
           test_operands_prepare(&trial->bench->test, &step, trial->bench->timer.stream, message) &&
           place_operands(trial, message) && fill_operands(trial, false, message);
}

/* Takes turns, because the clock drifts with the GPU's heat. Each keeps its best round. */
static bool time_runners(struct epilogue_bench *bench, struct runner *runners, size_t count, char *message)
{
    double seconds;
    for (double end = seconds_now() + warm_up_seconds; !bench->warm; bench->warm = seconds_now() > end)
        if (!gpu_time_recording(&bench->timer, &runners[0].recording, &seconds, message))
            return false;
    for (size_t turn = 0; turn < ROUNDS * count; turn++) {
        struct runner *runner = &runners[turn % count];
        if (!runner->recording.graph)
            continue;
        if (!gpu_time_recording(&bench->timer, &runner->recording, &seconds, message))
            return false;
        runner->seconds = fmin(runner->seconds, seconds);
    }
    return true;
}

/* The first runner is the two launches, and the others are the ways. */
static bool run_trial(struct trial *trial, struct runner *runners, struct fused_way *ways, size_t n_ways,
                      char *message)
{
    double seconds;
    if (!open_trial(trial, ways, n_ways, message) || !run_once(runners, trial->expected, message) ||
        !gpu_time_launch(&trial->bench->timer, (struct gpu_work){launch, runners}, &seconds, message))
        return false;
    int repeats = (int)fmin(ceil(replay_seconds / seconds), MOST_REPEATS);
    for (size_t i = 0; i < n_ways; i++) {
        struct runner *runner = &runners[1 + i];
        char *failure = ways[i].failure;
        runner->fused = dispatch_load(NULL, &ways[i].step, failure);
        if (runner->fused && run_once(runner, trial->found, failure) && agrees(trial, failure))
            record(runner, repeats, failure);
    }
    return record(runners, repeats, message) && time_runners(trial->bench, runners, 1 + n_ways, message);
}

bool time_epilogue(struct epilogue_bench *bench, const struct epilogue_pair *pair, struct fused_way *ways,
                   size_t n_ways, double *separate_seconds, struct diag *diag)
{
    size_t n_samples = 2 * (size_t)SAMPLES * pair->n_operands;
    struct trial trial = {bench, pair, .expected = allocate(2 * n_samples, sizeof(double))};
    struct runner *runners = allocate(1 + n_ways, sizeof *runners);
    char message[STEP_MESSAGE_BYTES] = "";
    trial.found = trial.expected + n_samples;
    for (size_t i = 0; i <= n_ways; i++)
        runners[i].trial = &trial;
    struct gpu_lock lock = gpu_lock_acquire();
    bool timed = run_trial(&trial, runners, ways, n_ways, message);
    cudaError_t error = cudaStreamSynchronize(bench->timer.stream);
    gpu_lock_release(lock);
    *separate_seconds = timed ? runners[0].seconds : 0;
    for (size_t i = 0; i < n_ways; i++) {
        ways[i].seconds = timed && runners[1 + i].recording.graph ? runners[1 + i].seconds : 0;
        if (!timed && !*ways[i].failure)
            memcpy(ways[i].failure, message, sizeof message);
    }
    for (size_t i = 0; i <= n_ways; i++) {
        gpu_recording_release(&runners[i].recording);
        dispatch_unload(runners[i].fused);
    }
    generated_release(&trial.loop);
    cudaFree(trial.memory);
    free(trial.expected);
    free(runners);
    return error == cudaSuccess ||
           diag_error(diag,
                      "the GPU failed while timing %s with a generated epilogue: %s; --disable fuse-epilogue "
                      "compiles without them",
                      pair->contraction->label, cudaGetErrorString(error));
}
