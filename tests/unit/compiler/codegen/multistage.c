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

static bool check_tiling(struct tensor_case given, size_t index, struct multistage_tiling tiling)
{
    struct plan_step step = tensor_case_step(given);
    struct multistage_problem problem;
    if (!multistage_problem_of(&step, &problem))
        fail_msg("case %zu is declined", index);
    if (!multistage_complete(&problem, &ampere, &tiling))
        return false;
    struct arena arena = {0};
    struct tensor_kernel kernel = multistage_kernel(&problem, &tiling, &arena);
    check_kernel(given, index, &kernel, &arena);
    arena_release(&arena);
    return true;
}

/* The tilings take turns. */
static void check_case(struct tensor_case given, size_t index, size_t wanted)
{
    size_t n_checked = 0;
    for (size_t j = 0; j < COUNT_OF(tilings) && n_checked < wanted; j++)
        n_checked += check_tiling(given, index, tilings[(index + j) % COUNT_OF(tilings)]);
    assert_true(n_checked > 0);
}

static void kernels_match_the_host_device(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(multistage_cases); i++)
        check_case(multistage_cases[i], i, getenv("MPC_TEST_ALL") ? COUNT_OF(tilings) : 1);
}

static int64_t draw(unsigned short seed[3], int64_t least, int64_t most)
{
    return least + nrand48(seed) % (most - least + 1);
}

static struct tensor_case random_convolution(size_t index)
{
    static const unsigned types[] = {0, WITH_BF16, WITH_TF32, WITH_FP32};
    unsigned short seed[3] = {1, 2, (unsigned short)index};
    struct tensor_case given = {types[index % 4], .direction = (enum conv_direction)(index % 3)};
    struct conv_shape *shape = &given.conv;
    shape->batch = draw(seed, 1, 3);
    shape->groups = draw(seed, 1, 2);
    shape->inputs = 8 * draw(seed, 1, 8) * shape->groups;
    shape->outputs = 8 * draw(seed, 1, 8) * shape->groups;
    shape->window = draw(seed, 1, 4);
    shape->stride = draw(seed, 1, 3);
    shape->dilation = shape->stride > 1 && given.direction == CONV_DATA ? 1 : draw(seed, 1, 2);
    shape->pad = draw(seed, 0, shape->window);
    shape->size = (shape->window - 1) * shape->dilation + draw(seed, 1, 6);
    shape->extra_after = draw(seed, 0, 1);
    shape->extra_width = draw(seed, 0, 3);
    shape->x_gap = 8 * draw(seed, 0, 1);
    shape->y_gap = 8 * draw(seed, 0, 1);
    return given;
}

static void random_convolutions_match_the_host_device(void **state)
{
    (void)state;
    for (size_t i = 0; i < (getenv("MPC_TEST_ALL") ? 132 : 3); i++)
        check_case(random_convolution(i), i, 1);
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
        cmocka_unit_test(random_convolutions_match_the_host_device),
        cmocka_unit_test(offered_kernels_fit_their_gpu_and_compile),
        cmocka_unit_test(other_steps_are_declined),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
