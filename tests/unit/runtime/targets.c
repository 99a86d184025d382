/* A plan for several GPUs, on the mock GPU. */
#include "compiler/shapes/targets.h"

#include "runtime/plan/reader.h"
#include "tests/unit/runtime/context_test.h"

/* Its machine code and its PTX are texts that name them. */
static struct plan *sample_for(uint32_t architecture)
{
    struct plan *plan = sample_plan(&arena);
    const char *cubin = arena_format(&arena, "cubin %u", architecture),
               *ptx = arena_format(&arena, "ptx %u", architecture);
    plan->architecture = architecture;
    plan->modules->cubin = (struct plan_bytes){cubin, strlen(cubin) + 1};
    plan->modules->ptx = (struct plan_bytes){ptx, strlen(ptx) + 1};
    for (struct plan_program *program = plan->programs; program < plan->programs + plan->n_programs;
         program++) {
        program->arena_bytes += (uint64_t)architecture * PLAN_ALIGNMENT;
        for (uint32_t i = 0; i < program->n_steps; i++)
            if (program->steps[i].kind == STEP_KERNEL)
                program->steps[i].kernel.cluster = 0;
    }
    return plan;
}

/* Writes "test.plan". */
static struct plan_bytes join(struct plan *const *plans, size_t count)
{
    struct target_set set = {.count = count};
    for (size_t i = 0; i < count; i++) {
        assert_null(target_set_join(&set));
        assert_succeeds(target_set_add(&set, plans[i], &diag));
    }
    struct plan_bytes file = encode(target_set_join(&set));
    target_set_release(&set);
    return file;
}

static struct plan_bytes join_four(void)
{
    return join((struct plan *[]){sample_for(90), sample_for(120), sample_for(80), sample_for(87)}, 4);
}

static void each_gpu_runs_its_own_target(void **state)
{
    (void)state;
    static const struct {
        int architecture;
        const char *code;
    } cases[] = {{80, "cubin 80"}, {86, "cubin 80"},   {87, "cubin 87"},   {89, "cubin 80"}, {90, "cubin 90"},
                 {100, "ptx 90"},  {120, "cubin 120"}, {121, "cubin 120"}, {130, "ptx 120"}};
    join_four();
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        gpu.architecture = cases[i].architecture;
        gpu.n_modules_loaded = 0;
        mpc_plan *plan = NULL;
        mpc_context *context = NULL;
        assert_ok(mpc_plan_load("test.plan", &plan));
        assert_ok(mpc_context_create(plan, MPC_CURRENT_DEVICE, &context));
        mpc_plan_free(plan);
        assert_string_equal(gpu.code, cases[i].code);
        assert_int_equal(gpu.n_modules_loaded, 1);
        assert_runs(context, 8, 0);
        assert_runs(context, 4, 1);
        mpc_context_free(context);
    }
}

static void two_kinds_of_gpu_share_a_loaded_plan(void **state)
{
    (void)state;
    struct plan_bytes file = join_four();
    mpc_plan *plan = NULL;
    mpc_context *contexts[2] = {0};
    assert_ok(mpc_plan_load_memory(file.data, file.size, &plan));
    gpu.architecture = 75;
    assert_status(mpc_context_create(plan, 0, &contexts[0]), MPC_ERROR_UNSUPPORTED,
                  "found sm_75, expected sm_80 or later");
    for (int device = 0; device < 2; device++) {
        gpu.architecture = device ? 80 : 120;
        assert_ok(mpc_context_create(plan, device, &contexts[device]));
        assert_string_equal(gpu.code, device ? "cubin 80" : "cubin 120");
    }
    assert_int_equal(mpc_plan_arena_bytes(plan), sample_for(120)->programs[1].arena_bytes);
    mpc_plan_free(plan);
    for (int device = 0; device < 2; device++) {
        assert_runs(contexts[device], 8, 0);
        mpc_context_free(contexts[device]);
    }
}

static void a_target_keeps_weights_and_state_that_differ(void **state)
{
    (void)state;
    struct plan *older = sample_for(80), *newer = sample_for(90);
    float *weights = arena_copy(&arena, older->constants.data, older->constants.size),
          *first = arena_copy(&arena, older->state.data, older->state.size);
    weights[0] = first[0] = -1;
    older->constants.data = weights;
    older->state.data = first;
    struct plan_bytes file = join((struct plan *[]){older, newer}, 2);
    mpc_plan *plan = NULL;
    assert_ok(mpc_plan_load_memory(file.data, file.size, &plan));
    mpc_context *context = NULL;
    assert_ok(mpc_context_create(plan, 0, &context));
    assert_runs(context, 8, 0);
    mpc_context_free(context);
    mpc_plan_free(plan);
}

static void targets_must_be_one_models_and_in_order(void **state)
{
    (void)state;
    struct plan *plan = sample_for(80), *other = sample_for(90);
    other->n_programs = 1;
    struct target_set set = {.count = 2};
    assert_succeeds(target_set_add(&set, plan, &diag));
    assert_false(target_set_add(&set, other, &diag));
    assert_has(text_string(&diag.error), "sm_80 and sm_90 differ");
    diag_clear(&diag);
    target_set_release(&set);

    plan->targets = &other;
    plan->n_targets = 1;
    char message[PLAN_MESSAGE_BYTES];
    assert_null(plan_read(encode(plan), message));
    assert_has(message, "not one model's");
    other = sample_for(75);
    assert_null(plan_read(encode(plan), message));
    assert_has(message, "out of order");
}

static void each_failing_call_unwinds(void **state)
{
    (void)state;
    join_four();
    long n_failures = 0;
    for (long call = 1; call == n_failures + 1; call++) {
        mock_gpu_reset();
        gpu.failing_call = call;
        mpc_plan *plan = NULL;
        mpc_context *context = NULL;
        bool created =
            mpc_plan_load("test.plan", &plan) == MPC_OK && mpc_context_create(plan, 1, &context) == MPC_OK;
        n_failures += gpu.n_calls >= call;
        gpu.failing_call = 0;
        if (created)
            assert_runs(context, 8, 0);
        mpc_context_free(context);
        mpc_plan_free(plan);
        assert_int_equal(gpu.n_objects, 0);
    }
    assert_true(n_failures > 50);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        GPU_TEST(each_gpu_runs_its_own_target),
        GPU_TEST(two_kinds_of_gpu_share_a_loaded_plan),
        GPU_TEST(a_target_keeps_weights_and_state_that_differ),
        GPU_TEST(targets_must_be_one_models_and_in_order),
        GPU_TEST(each_failing_call_unwinds),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
