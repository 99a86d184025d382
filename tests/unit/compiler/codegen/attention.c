/* The attention kernel's logic, on the CPU. tests/gpu/tensorcore.c checks the same cases on a GPU. */
#include "compiler/codegen/attention/attention.h"
#include "tests/support/attention_cases.h"
#include "tests/support/family_checks.h"

static struct target hopper_for(const struct tensor_case *given)
{
    return (struct target){90, .multiprocessors = given->multiprocessors ? given->multiprocessors : 132};
}

/* The variants take turns, unless MPC_TEST_ALL is set. */
static void check_family(const struct kernel_family *family, size_t n_cases)
{
    for (size_t i = 0; i < n_cases; i++) {
        struct arena arena = {0};
        struct plan_step step = tensor_case_step(attention_cases[i]);
        struct tensor_kernels kernels = offers(family, &step, hopper_for(&attention_cases[i]), &arena);
        assert_true(kernels.list.count > 0);
        for (size_t j = 0; j < kernels.list.count; j++)
            if (getenv("MPC_TEST_ALL") || j == (i + 4) % kernels.list.count)
                check_kernel(attention_cases[i], i, &kernels.list.items[j], &arena);
        arena_release(&arena);
    }
}

static void wgmma_kernels_match_the_host_device(void **state)
{
    (void)state;
    check_family(&attention_family, COUNT_OF(attention_cases) - 1);
}

static void mma_kernels_match_the_host_device(void **state)
{
    (void)state;
    check_family(&attention_mma_family, COUNT_OF(attention_cases));
}

static void offered_kernels_compile(void **state)
{
    (void)state;
    for (size_t i = 2; i < COUNT_OF(attention_cases); i += 5) {
        struct arena arena = {0};
        compile_last_offer(&attention_family, attention_cases[i], hopper_for(&attention_cases[i]), &arena);
        compile_last_offer(&attention_mma_family, attention_cases[i],
                           (struct target){86, .multiprocessors = 84}, &arena);
        arena_release(&arena);
    }
}

static void other_steps_are_declined(void **state)
{
    (void)state;
    const struct attention_shape usual = {2, 2, 64, 64, 64};
    const struct plan_step steps[] = {
        attention_step(usual, MATH_TF32),
        attention_step(usual, (struct contraction_math){DTYPE_F16, 0, 8}),
        attention_step((struct attention_shape){2, 2, 64, 64, 20}, MATH_FP16),
        attention_step((struct attention_shape){2, 2, 64, 64, 64, .value_depth = 264}, MATH_FP16),
        training_attention_step(usual, MATH_FP16, false, true),
    };
    struct arena arena = {0};
    for (size_t i = 0; i < COUNT_OF(steps); i++)
        assert_int_equal(offers(&attention_family, &steps[i], hopper_for(attention_cases), &arena).list.count,
                         0);
    arena_release(&arena);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(mma_kernels_match_the_host_device),
        cmocka_unit_test(wgmma_kernels_match_the_host_device),
        cmocka_unit_test(offered_kernels_compile),
        cmocka_unit_test(other_steps_are_declined),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
