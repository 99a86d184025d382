/* The search for the narrowest assignment, on errors whose best answer is known. */
#include "compiler/analysis/calibration/widening.h"
#include "tests/unit/scratch.h"

#include <math.h>

enum { COUNT = 128, BUDGET = 24 };

struct problem {
    double harm[COUNT][WIDTH_FP32 + 1]; /* what each candidate adds to the error at each width */
    enum width widths[COUNT];
    double errors[COUNT];
    size_t company[COUNT];
    int n_tests, breaks_at;
    bool has_fp8;
};

static double error_of(const struct problem *problem)
{
    double error = 0;
    for (size_t i = 0; i < COUNT; i++)
        error += problem->harm[i][problem->widths[i]];
    return error;
}

static double test(void *context)
{
    struct problem *problem = context;
    return ++problem->n_tests == problem->breaks_at ? NAN : error_of(problem);
}

static bool solve(struct problem *problem, int budget)
{
    struct widening search = {COUNT, problem->widths, problem->errors, problem->company, 1, budget,
                              test,  problem,         problem->has_fp8};
    return widening_search(&search, error_of(problem));
}

static size_t count_wide(const struct problem *problem)
{
    size_t count = 0;
    for (size_t i = 0; i < COUNT; i++)
        count += problem->widths[i] != WIDTH_AUTO;
    return count;
}

static void one_culprit_is_found_in_few_tests_wherever_it_ranks(void **state)
{
    (void)state;
    for (size_t culprit = 0; culprit < COUNT; culprit++) {
        struct problem problem = {0};
        problem.harm[culprit][WIDTH_AUTO] = INFINITY;
        assert_true(solve(&problem, BUDGET));
        assert_int_equal(count_wide(&problem), 1);
        assert_int_equal(problem.widths[culprit], WIDTH_TF32);
        assert_true(isinf(problem.errors[culprit]) && problem.company[culprit] == 0);
        assert_in_range(problem.n_tests, 1, culprit ? 15 : 8);
    }
}

static void each_culprit_gets_the_width_that_it_needs(void **state)
{
    (void)state;
    struct problem problem = {.harm = {[1] = {5}, [40] = {3, [WIDTH_TF32] = 3}}};
    assert_true(solve(&problem, BUDGET));
    assert_int_equal(count_wide(&problem), 2);
    assert_int_equal(problem.widths[1], WIDTH_TF32);
    assert_int_equal(problem.widths[40], WIDTH_FP32);
}

static void fp16_lies_between_fp8_and_tf32(void **state)
{
    (void)state;
    struct problem problem = {.harm = {[1] = {5}, [9] = {3, 3}, [40] = {3, 3, 3}}, .has_fp8 = true};
    assert_true(solve(&problem, BUDGET));
    assert_int_equal(count_wide(&problem), 3);
    assert_int_equal(problem.widths[1], WIDTH_FP16);
    assert_int_equal(problem.widths[9], WIDTH_TF32);
    assert_int_equal(problem.widths[40], WIDTH_FP32);
}

static void a_spread_error_keeps_only_the_worst_wide(void **state)
{
    (void)state;
    struct problem problem = {0};
    for (size_t i = 0; i < COUNT; i++)
        problem.harm[i][WIDTH_AUTO] = problem.harm[i][WIDTH_TF32] = i < 10 ? 0.3 : 0.008;
    assert_true(solve(&problem, BUDGET));
    assert_int_equal(count_wide(&problem), 10);
    assert_true(error_of(&problem) <= 1);
}

static void the_result_passes_however_small_the_budget(void **state)
{
    (void)state;
    for (int budget = 0; budget < 6; budget++) {
        struct problem problem = {.harm = {[7] = {2, [WIDTH_TF32] = 2}, [100] = {2}}};
        assert_true(solve(&problem, budget));
        assert_true(error_of(&problem) <= 1);
        assert_in_range(problem.n_tests, 2, 2 + 2 * budget);
    }
}

static void an_impossible_tolerance_or_a_broken_test_fails(void **state)
{
    (void)state;
    assert_false(solve(&(struct problem){.harm = {{2, [WIDTH_TF32] = 2, 2}}}, BUDGET));
    for (int breaks_at = 1; breaks_at < 6; breaks_at++) {
        struct problem problem = {.harm = {{2, [WIDTH_TF32] = 2}}, .breaks_at = breaks_at};
        assert_false(solve(&problem, BUDGET));
        assert_int_equal(problem.n_tests, breaks_at);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(one_culprit_is_found_in_few_tests_wherever_it_ranks),
        SCRATCH_TEST(each_culprit_gets_the_width_that_it_needs),
        SCRATCH_TEST(fp16_lies_between_fp8_and_tf32),
        SCRATCH_TEST(a_spread_error_keeps_only_the_worst_wide),
        SCRATCH_TEST(the_result_passes_however_small_the_budget),
        SCRATCH_TEST(an_impossible_tolerance_or_a_broken_test_fails),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
