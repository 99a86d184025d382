/* The tuner's check that NaN and infinity reach a result, with the reference evaluator as the candidate. */
#include "compiler/autotune/test_operands.h"
#include "tests/support/contraction_reference.h"
#include "tests/support/contraction_steps.h"
#include "tests/support/host_memory.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

enum loss { LOSES_NOTHING, LOSES_NAN, SATURATES };

struct candidate {
    const struct plan_step *step;
    struct test_operands *test;
    enum loss loss;
};

/* NOLINTNEXTLINE(readability-non-const-parameter): the type is that of gpu_work */
static bool launch(void *context, cudaStream_t stream, char *message)
{
    (void)stream, (void)message;
    const struct candidate *candidate = context;
    struct contraction_values values = contraction_values_create(candidate->step);
    int last = values.shapes.result;
    for (int i = 0; i < last;
         i++) /* NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): each has its data */
        memcpy(values.tensors[i].data, candidate->test->operands[i],
               contraction_operand_bytes(&values.shapes, i));
    struct tensor exact = {0}, result = values.tensors[last];
    struct diag diag = {0};
    assert_true(contraction_reference_result(candidate->step, &values, 0, &exact, &diag));
    assert_int_equal(exact.type.dtype, DTYPE_F64);
    for (double *value = exact.data; value < (double *)exact.data + type_count(&exact.type); value++)
        if (candidate->loss == LOSES_NAN ? isnan(*value) : candidate->loss == SATURATES && isinf(*value))
            *value = 0;
    result.data = candidate->test->operands[last];
    tensor_copy(&result, &exact);
    free(exact.data);
    contraction_values_release(&values);
    return true;
}

static void assert_verdict(struct plan_step step, enum loss loss, const char *complaint)
{
    struct test_operands test = {0};
    char message[STEP_MESSAGE_BYTES] = "";
    assert_true(test_operands_prepare(&test, &step, NULL, message));
    struct gpu_work work = {launch, &(struct candidate){&step, &test, loss}};
    assert_int_equal(test_operands_check_non_finite(&test, work, NULL, message), !*complaint);
    assert_non_null(strstr(message, complaint));
    test_operands_release(&test);
}

/* The sizes vary so that the weight which meets the infinity has either sign. */
static void only_a_candidate_that_loses_one_fails(void **state)
{
    (void)state;
    for (int64_t size = 3; size < 9; size++) {
        struct conv_shape conv = {2, size, 4, 5, 3, 1, 1, .y_gap = 2};
        const struct plan_step steps[] = {
            conv_step(conv, CONV_FORWARD, MATH_FP16, RESIDUAL_RELU),
            conv_step(conv, CONV_DATA, MATH_BF16, BARE), conv_step(conv, CONV_FILTER, MATH_FP32, BARE),
            matmul_step((struct matmul_shape){2, 3, size, 7}, MATH_FP16, BIAS_GELU),
            matmul_step((struct matmul_shape){1, 3, size, 7}, MATH_TF32, BIAS_RELU)};
        for (size_t i = 0; i < COUNT_OF(steps); i++) {
            assert_verdict(steps[i], LOSES_NOTHING, "");
            assert_verdict(steps[i], LOSES_NAN, "NaN in an operand");
            assert_verdict(steps[i], SATURATES, "infinity in an operand");
        }
        struct plan_step attention = attention_step((struct attention_shape){1, 2, size, size, 8}, MATH_FP16);
        assert_verdict(attention, LOSES_NOTHING, "");
        assert_verdict(attention, LOSES_NAN, "NaN in an operand");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(only_a_candidate_that_loses_one_fails)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
