/* What the tests of contexts on the mock GPU share. */
#ifndef TESTS_UNIT_RUNTIME_CONTEXT_TEST_H
#define TESTS_UNIT_RUNTIME_CONTEXT_TEST_H

#include "tests/unit/runtime/mock_gpu.h"
#include "tests/unit/runtime/plan_test.h"

static const float xs[8] = {1, 2, 3, 4, 5, 6, 7, 8}, ys[8] = {100, 200, 300, 400, 500, 600, 700, 800};

static inline int set_up(void **state)
{
    mock_gpu_reset();
    return enter_scratch(state);
}

static inline int tear_down(void **state)
{
    return leave_scratch(state) || gpu.n_objects != 0;
}

static inline void assert_results(const float *out, const float *x, const float *y, int count, int n_runs)
{
    for (int i = 0; i < count; i++)
        assert_true(out[i] == sample_result(x[i], y[i], n_runs));
}

/* The context outlives the caller's hold on the plan. */
static inline mpc_context *open_context(const struct plan *source)
{
    mpc_plan *plan = load(source);
    mpc_context *context = NULL;
    assert_ok(mpc_context_create(plan, MPC_CURRENT_DEVICE, &context));
    mpc_plan_free(plan);
    return context;
}

static inline void bind(mpc_context *context, int64_t count, const float *x, const float *y, float *out)
{
    size_t size = (size_t)count * sizeof(float);
    assert_ok(mpc_set_input_shape(context, "y", &count, 1));
    assert_ok(mpc_set_input(context, "x", x, size));
    assert_ok(mpc_set_input(context, "y", y, size));
    assert_ok(mpc_set_output(context, "out", out, size));
}

static inline void assert_runs(mpc_context *context, int count, int n_runs)
{
    float out[8] = {0};
    bind(context, count, xs, ys, out);
    assert_ok(mpc_run(context));
    assert_results(out, xs, ys, count, n_runs);
}

#define GPU_TEST(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

#endif
