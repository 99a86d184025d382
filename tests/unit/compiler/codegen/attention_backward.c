/* The logic of the kernel for attention's gradients, on the CPU. */
#include "compiler/codegen/attention/attention_backward.h"
#include "tests/support/attention_cases.h"
#include "tests/support/family_checks.h"

static struct tensor_kernels offered(struct tensor_case given, struct target target, struct arena *arena)
{
    struct plan_step step = tensor_case_step(given);
    return offers(&attention_backward_family, &step, target, arena);
}

/* The variants take turns, unless MPC_TEST_ALL is set. */
static void check_family(const struct kernel_family *family, size_t n_cases)
{
    for (size_t i = 0; i < n_cases; i++) {
        struct arena arena = {0};
        struct tensor_case given = attention_gradient_cases[i];
        struct target target = {90, .multiprocessors = given.multiprocessors ? given.multiprocessors : 100};
        struct plan_step step = tensor_case_step(given);
        struct tensor_kernels kernels = offers(family, &step, target, &arena);
        size_t count = kernels.list.count;
        assert_true(count > 0);
        for (size_t j = 0; j < count; j++)
            if (getenv("MPC_TEST_ALL") || j == count - 1 - 7 * i % count)
                check_kernel(given, i, &kernels.list.items[j], &arena);
        arena_release(&arena);
    }
}

static void one_pass_matches_the_host_device(void **state)
{
    (void)state;
    check_family(&attention_backward_family, COUNT_OF(attention_gradient_cases) - 1);
}

static void two_passes_match_the_host_device(void **state)
{
    (void)state;
    check_family(&attention_two_pass_family, COUNT_OF(attention_gradient_cases));
}

static void wide_heads_fit_the_least_shared_memory(void **state)
{
    (void)state;
    const struct tensor_case given = {
        WITH_GRADIENTS | WITH_OFFSET | WITH_MASK | WITH_KEEP,
        .attention = {1, 2, 75, 136, 128, {1, 1, 75, 136}, true, .key_heads = 1}};
    struct arena arena = {0};
    struct tensor_kernels kernels = offered(given, (struct target){86, .multiprocessors = 1}, &arena);
    assert_true(kernels.list.count > 0);
    for (size_t i = 0; i < kernels.list.count; i++)
        check_kernel(given, 0, &kernels.list.items[i], &arena);
    arena_release(&arena);
}

static void offered_kernels_compile(void **state)
{
    (void)state;
    static const uint32_t architectures[] = {90, 80, 120};
    for (size_t i = 0; i < COUNT_OF(architectures); i++) {
        struct target target = {architectures[i], .multiprocessors = 100};
        struct arena arena = {0};
        struct plan_module module =
            compile_last_offer(&attention_backward_family, attention_gradient_cases[i], target, &arena);
        assert_int_equal(module.ptx.size == 0, architectures[i] == 90);
        if (architectures[i] == 90)
            compile_last_offer(&attention_two_pass_family, attention_gradient_cases[i], target, &arena);
        arena_release(&arena);
    }
}

static void other_steps_are_declined(void **state)
{
    (void)state;
    const struct tensor_case cases[] = {
        {WITH_STATISTICS, .attention = {1, 1, 32, 32, 64}},
        {WITH_GRADIENTS | WITH_POOR_ALIGNMENT, .attention = {1, 1, 32, 32, 64}},
        {WITH_GRADIENTS, .attention = {1, 1, 32, 32, 36}},
        {WITH_GRADIENTS, .attention = {1, 1, 32, 32, 64, .value_depth = 136}},
        {WITH_GRADIENTS | WITH_KEEP, .attention = {1, 1, 1 << 16, 1 << 16, 64}},
    };
    struct arena arena = {0};
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_int_equal(offered(cases[i], (struct target){90, .multiprocessors = 100}, &arena).list.count,
                         0);
    arena_release(&arena);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(two_passes_match_the_host_device),
        cmocka_unit_test(one_pass_matches_the_host_device),
        cmocka_unit_test(wide_heads_fit_the_least_shared_memory),
        cmocka_unit_test(offered_kernels_compile),
        cmocka_unit_test(other_steps_are_declined),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
