/* The multistage kernel's logic, on the CPU. */
#include "compiler/codegen/multistage/multistage.h"
#include "tests/support/family_checks.h"
#include "tests/support/multistage_cases.h"

static const struct target ampere = {.architecture = 80, .multiprocessors = 108, .no_libraries = true};

/* rows, columns, warps along each, bytes of K in a stage, stages, splits */
static const struct multistage_tiling tilings[] = {
    {64, 64, 2, 2, 64, 4, 1},   {128, 32, 4, 1, 128, 3, 2},  {32, 128, 1, 4, 64, 4, 1},
    {128, 128, 2, 2, 64, 4, 3}, {128, 64, 2, 2, 128, 3, 1},  {64, 128, 1, 4, 64, 4, 2},
    {128, 256, 2, 4, 64, 4, 1}, {128, 128, 2, 4, 128, 3, 1}, {256, 64, 4, 1, 128, 3, 1},
    {256, 128, 4, 2, 64, 4, 2}, {128, 32, 4, 1, 64, 4, 1},
};

static bool check_tiling(size_t index, struct multistage_tiling tiling)
{
    struct plan_step step = tensor_case_step(multistage_cases[index]);
    struct multistage_problem problem;
    if (!multistage_problem_of(&step, &problem))
        fail_msg("case %zu is declined", index);
    if (!multistage_complete(&problem, &ampere, &tiling))
        return false;
    struct arena arena = {0};
    struct tensor_kernel kernel = multistage_kernel(&problem, &tiling, &arena);
    check_kernel(multistage_cases[index], index, &kernel, &arena);
    arena_release(&arena);
    return true;
}

/* The tilings take turns, unless MPC_TEST_ALL is set. */
static void kernels_match_the_host_device(void **state)
{
    (void)state;
    size_t wanted = getenv("MPC_TEST_ALL") ? COUNT_OF(tilings) : 1;
    for (size_t i = 0; i < COUNT_OF(multistage_cases); i++) {
        size_t n_checked = 0;
        for (size_t j = 0; j < COUNT_OF(tilings) && n_checked < wanted; j++)
            n_checked += check_tiling(i, tilings[(i + j) % COUNT_OF(tilings)]);
        assert_true(n_checked > 0);
    }
}

static void offered_kernels_fit_their_gpu_and_compile(void **state)
{
    (void)state;
    static const uint32_t architectures[] = {80, 86, 120};
    for (size_t i = 0; i < COUNT_OF(architectures); i++) {
        struct target target = {
            .architecture = architectures[i], .multiprocessors = 80, .no_libraries = true};
        struct tensor_case given = multistage_cases[i * (COUNT_OF(multistage_cases) - 1) / 2];
        struct arena arena = {0};
        struct plan_step step = tensor_case_step(given);
        struct tensor_kernels kernels = offers(&multistage_family, &step, target, &arena);
        for (size_t k = 0; k < kernels.list.count; k++)
            assert_true(kernels.list.items[k].launch.shared_bytes <= target_shared_bytes(&target));
        assert_true(compile_last_offer(&multistage_family, given, target, &arena).ptx.size);
        arena_release(&arena);
    }
}

static void other_steps_are_declined(void **state)
{
    (void)state;
    const struct plan_step steps[] = {
        conv_step((struct conv_shape){2, 12, 16, 6, 3, 1, 1}, CONV_FORWARD, MATH_FP16, BARE),
        conv_step((struct conv_shape){2, 16, 12, 6, 3, 1, 1}, CONV_DATA, MATH_FP16, BARE),
        conv_step((struct conv_shape){2, 16, 16, 9, 3, 2, 2, 1, 2}, CONV_DATA, MATH_FP16, BARE),
        conv_step((struct conv_shape){2, 16, 16, 6, 3, 1, 1, 4}, CONV_FILTER, MATH_FP16, BARE),
        conv_step((struct conv_shape){2, 16, 16, 6, 3, .x_gap = 4}, CONV_FILTER, MATH_FP16, BARE),
        conv_step((struct conv_shape){2, 16, 16, 6, 3, .channels_first = true}, CONV_FORWARD, MATH_FP16,
                  BARE),
        matmul_step((struct matmul_shape){1, 12, 8, 8, true}, MATH_FP16, BARE),
        matmul_step((struct matmul_shape){1, 8, 8, 12}, MATH_FP16, BARE),
        matmul_step((struct matmul_shape){1, 8, 8, 8, .gap = 2}, MATH_TF32, BARE),
        matmul_step((struct matmul_shape){1, 1 << 20, 8, 1 << 10}, MATH_FP16, BARE),
    };
    struct multistage_problem problem;
    for (size_t i = 0; i < COUNT_OF(steps); i++)
        assert_false(multistage_problem_of(&steps[i], &problem));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(kernels_match_the_host_device),
        cmocka_unit_test(offered_kernels_fit_their_gpu_and_compile),
        cmocka_unit_test(other_steps_are_declined),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
