/* Random operands for a contraction on the GPU, and a check of the result that a candidate leaves there. */
#ifndef COMPILER_AUTOTUNE_TEST_OPERANDS_H
#define COMPILER_AUTOTUNE_TEST_OPERANDS_H

#include "compiler/autotune/gpu_timer.h"
#include "compiler/codegen/live_count.h"
#include "compiler/select/operands.h"

#include <cuda_runtime_api.h>

enum { CHECKED_SAMPLES = 384 };

/* A zeroed one is ready for test_operands_prepare, which reuses its memory from step to step. */
struct test_operands {
    void *operands[CONTRACTION_MAX_OPERANDS], *workspace;
    /* For a step with a live count, else NULL. Its last operand starts as zeros, with which all is live. */
    void *sample_sizes[LIVE_SAMPLES];

    struct contraction_operands shapes;
    char *memory;
    size_t capacity;
    /* The first result is sampled at evenly spaced elements, up to its last. */
    int64_t first_sample, sample_step, n_samples;
    struct {
        enum { SAMPLE_SKIPPED, SAMPLE_VALUE, SAMPLE_UNTOUCHED } kind;
        double value;
    } expected[CHECKED_SAMPLES];
    /* An element of the first operand that the result's last element depends on. */
    struct {
        int64_t offset;  /* -1 for none */
        double infinity; /* with the sign that reaches the result through any ReLU; 0 when neither does */
    } source;
    bool found_wrong; /* the latest check saw a result, and it was not the expected one */
};

/* Operands get the description's alignment and no more. The workspace has step->workspace.size bytes. */
bool test_operands_prepare(struct test_operands *test, const struct plan_step *step, cudaStream_t stream,
                           char *message);
void test_operands_release(struct test_operands *test);

/* Fills the result and the start of the workspace with NaN, so that nothing of an earlier run is left. */
bool test_operands_reset(struct test_operands *test, uint64_t workspace_bytes, cudaStream_t stream,
                         char *message);
/* Waits for the stream. False, with a message, unless the result is right. */
bool test_operands_check(struct test_operands *test, cudaStream_t stream, char *message);
/* Runs the work with NaN in an operand, and then with infinity. False, with a message, unless each reaches
 * the result. */
bool test_operands_check_non_finite(struct test_operands *test, struct gpu_work work, cudaStream_t stream,
                                    char *message);

#endif
