/* The mma.sync kernel's logic, on the CPU. */
#include "compiler/codegen/mma/mma.h"
#include "tests/support/family_checks.h"

#include <math.h>

/* With so few multiprocessors, blocks take several tiles. */
static const struct target small_gpu = {.architecture = 90, .multiprocessors = 2};

/* groups of x and w, warps along m, n and k, cluster, weights kept */
static const struct mma_tiling tilings[] = {
    {1, 2, 1, 1, 9, 1}, {2, 8, 2, 1, 1, 1, true}, {3, 4, 1, 2, 2, 1, true}, {4, 2, 1, 1, 1, 2},
    {2, 4, 2, 2, 1, 1}, {7, 2, 1, 1, 3, 4},       {8, 4, 1, 1, 2, 1},
};

static bool check_tiling(const struct tensor_case *cases, size_t index, struct mma_tiling tiling)
{
    struct plan_step step = tensor_case_step(cases[index]);
    struct mma_problem problem;
    assert_true(mma_problem_of(&step, &problem));
    if (!mma_complete(&problem, &small_gpu, &tiling))
        return false;
    struct arena arena = {0};
    struct tensor_kernel kernel = mma_kernel(&problem, &tiling, &arena);
    check_kernel(cases[index], index, &kernel, &arena);
    arena_release(&arena);
    return true;
}

/* The tilings take turns, unless MPC_TEST_ALL is set. */
static void kernels_match_the_host_device(void **state)
{
    (void)state;
    size_t wanted = getenv("MPC_TEST_ALL") ? COUNT_OF(tilings) : 1;
    for (size_t i = 0; i < COUNT_OF(tensor_cases); i++) {
        size_t n_checked = 0;
        for (size_t j = 0; j < COUNT_OF(tilings) && n_checked < wanted; j++)
            n_checked += check_tiling(tensor_cases, i, tilings[(i + j) % COUNT_OF(tilings)]);
        assert_true(n_checked > 0);
    }
}

static void relu_passes_nan_on(void **state)
{
    (void)state;
    static const struct tensor_case cases[] = {
        {WITH_NAN | WITH_PROLOGUE | WITH_BIAS | WITH_RELU, {2, 40, 16, 5, 3, 1, 1}},
        {WITH_NAN | WITH_TF32 | WITH_RELU, .matmul = {1, 21, 40, 60, false, true}},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_true(check_tiling(cases, i, tilings[4]));
}

static double read_value(const void *context, int operand, int64_t offset)
{
    const struct tensor *tensor = &((const struct contraction_values *)context)->tensors[operand];
    struct tensor flat = tensor_wrap(&(struct type){tensor->type.dtype, 1, {offset + 1}}, tensor->data);
    return tensor_float_at(&flat, offset);
}

static void the_host_device_and_the_tuner_agree(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(tensor_cases); i++) {
        struct diag diag = {0};
        struct plan_step step = tensor_case_step(tensor_cases[i]);
        struct case_values values;
        assert_true(case_values_create(tensor_cases[i], &values, &diag));
        struct tensor expected = values.given.tensors[values.given.shapes.result];
        expected.data = values.expected[values.given.shapes.result];
        const int64_t *dims = expected.type.dims;
        for (int64_t n = 0; n < type_count(&expected.type); n += 97) {
            int64_t index[4], rest = n;
            for (int axis = 3; axis >= 0; rest /= MAX(dims[axis], 1), axis--)
                index[axis] = rest % MAX(dims[axis], 1);
            double exact = contraction_element(&step, index, read_value, &values.given);
            double found = tensor_float_at(&expected, n);
            assert_true(isnan(exact) ? isnan(found) : fabs(found - exact) <= 1e-2 * (1 + fabs(exact)));
        }
        case_values_release(&values);
    }
}

static void offered_kernels_compile(void **state)
{
    (void)state;
    const struct {
        uint32_t architecture;
        size_t index;
    } samples[] = {{80, 6}, {90, 8}, {90, 12}, {120, 16}, {80, 22}, {89, 24}, {90, 25}, {80, 27}, {90, 28}};
    for (size_t i = 0; i < COUNT_OF(samples); i++) {
        struct target target = {.architecture = samples[i].architecture, .multiprocessors = 100};
        struct arena arena = {0};
        assert_true(compile_last_offer(&mma_family, tensor_cases[samples[i].index], target, &arena).ptx.size);
        arena_release(&arena);
    }
}

static void other_steps_are_declined(void **state)
{
    (void)state;
    const struct plan_step steps[] = {
        conv_step((struct conv_shape){2, 32, 64, 6, 3, 1, 1, 4}, CONV_FORWARD, MATH_FP16, BARE),
        conv_step((struct conv_shape){2, 12, 16, 6, 3, 1, 1}, CONV_FORWARD, MATH_FP16, BARE),
        conv_step((struct conv_shape){2, 16, 16, 6, 3, .channels_first = true}, CONV_FORWARD, MATH_FP16,
                  BARE),
        conv_step((struct conv_shape){2, 16, 16, 6, 3}, CONV_DATA, MATH_FP16, BARE),
        matmul_step((struct matmul_shape){1, 8, 8, 8}, MATH_FP32, BARE),
        matmul_step((struct matmul_shape){1, 1 << 20, 8, 1 << 10}, MATH_FP16, BARE),
    };
    struct mma_problem problem;
    for (size_t i = 0; i < COUNT_OF(steps); i++)
        assert_false(mma_problem_of(&steps[i], &problem));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(kernels_match_the_host_device),
        cmocka_unit_test(relu_passes_nan_on),
        cmocka_unit_test(the_host_device_and_the_tuner_agree),
        cmocka_unit_test(offered_kernels_compile),
        cmocka_unit_test(other_steps_are_declined),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
