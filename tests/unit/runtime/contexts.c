/* Making and freeing contexts on mock GPUs: what they share, which code they load, and what can fail. */
#include "runtime/api/api.h"
#include "runtime/plan/query.h"
#include "tests/unit/runtime/context_test.h"

#include <cuda_runtime_api.h>

static void contexts_share_weights_but_not_state(void **state)
{
    (void)state;
    mpc_plan *plan = load(sample_plan(&arena));
    mpc_context *contexts[3];
    assert_status(mpc_context_create(plan, 2, contexts), MPC_ERROR_NO_DEVICE, "no GPU 2: found 2");
    for (int i = 0; i < 3; i++) {
        assert_ok(mpc_context_create(plan, i / 2, &contexts[i]));
        assert_runs(contexts[i], 4, 0);
    }
    assert_int_equal(gpu.n_modules_loaded, 2);
    for (int i = 0; i < 3; i++)
        mpc_context_free(contexts[i]);
    mpc_plan_free(plan);
    assert_int_equal(gpu.device, 0);
}

static void contexts_share_the_callers_arena(void **state)
{
    (void)state;
    static _Alignas(PLAN_ALIGNMENT) char memory[16 * PLAN_ALIGNMENT];
    mpc_plan *plan = load(sample_plan(&arena));
    mpc_context *contexts[2], *own;
    size_t size = mpc_plan_arena_bytes(plan);
    assert_in_range(size, 1, sizeof memory);
    assert_status(mpc_context_create_in(plan, 0, memory, size, contexts), MPC_ERROR_ARGUMENT,
                  "not memory of GPU 0");
    gpu.device_buffers = memory;
    gpu.device_buffer_bytes = sizeof memory;
    assert_status(mpc_context_create_in(plan, 0, memory, size - 1, contexts), MPC_ERROR_ARGUMENT,
                  "must have");
    assert_status(mpc_context_create_in(plan, 0, memory + 16, size, contexts), MPC_ERROR_ARGUMENT, "aligned");
    for (int i = 0; i < 2; i++)
        assert_ok(mpc_context_create_in(plan, 0, memory, size, &contexts[i]));
    for (int i = 0; i < 4; i++)
        assert_runs(contexts[i % 2], 8, i / 2);
    assert_ok(mpc_context_create(plan, 0, &own));
    assert_int_equal(device_bytes(api_context_device(own)) - device_bytes(api_context_device(contexts[0])),
                     plan_aligned(size));
    mpc_context_free(own);
    for (int i = 0; i < 2; i++)
        mpc_context_free(contexts[i]);
    mpc_plan_free(plan);
}

static void assert_dependent_steps(const struct plan *source, unsigned steps, const char *note)
{
    mpc_context *context = open_context(source);
    assert_int_equal(gpu.dependent_nodes, steps);
    assert_has(mpc_context_notes(context), note);
    assert_runs(context, 8, 0);
    mpc_context_free(context);
}

static void a_dependent_launch_follows_exactly_one_kernel(void **state)
{
    (void)state;
    struct plan *source = sample_plan(&arena);
    assert_dependent_steps(source, 1 << 1 | 1 << 4, "");
    struct plan *generated = sample_plan(&arena);
    for (uint32_t i = 0; i < generated->n_programs; i++)
        generated->programs[i].steps[3].choice.library = LIBRARY_GENERATED;
    assert_dependent_steps(generated, 1 << 1 | 1 << 3 | 1 << 4, "");
    gpu.library_ends_in_memset = true;
    assert_dependent_steps(source, 1 << 1, "");
    gpu.refuses_dependent_launch = true;
    assert_dependent_steps(source, 0, "programmatic dependent launch is off: cudaGraphInstantiate failed");
    gpu.refuses_graphs = true;
    assert_dependent_steps(source, 0, "steps are launched one by one");

    mock_gpu_reset();
    source->architecture = 80;
    source->programs[0].steps[4].kernel.cluster = source->programs[1].steps[4].kernel.cluster = 0;
    assert_dependent_steps(source, 0, "compiled from PTX");
}

static void assert_no_context(const struct plan *source, mpc_status status, const char *part)
{
    mpc_plan *plan = load(source);
    mpc_context *context = NULL;
    assert_status(mpc_context_create(plan, 0, &context), status, part);
    mpc_plan_free(plan);
}

static void another_gpu_runs_ptx_or_is_refused(void **state)
{
    (void)state;
    struct plan *source = sample_plan(&arena);
    gpu.architecture = 120;
    gpu.library_falls_back = true;
    mpc_context *context = open_context(source);
    assert_string_equal(gpu.code, "ptx");
    assert_has(mpc_context_notes(context), "for sm_90 and this GPU is sm_120");
    assert_has(mpc_context_notes(context), "in step 3 (scale): another version\n");
    mpc_context_free(context);
    gpu.architecture = 86;
    assert_no_context(source, MPC_ERROR_UNSUPPORTED, "found sm_86, expected sm_90 or later");
    gpu.architecture = 120;
    source->modules[0].ptx.size = 0;
    assert_no_context(source, MPC_ERROR_UNSUPPORTED, "found sm_120, expected sm_90;");
}

static void machine_code_is_preferred_wherever_it_runs(void **state)
{
    (void)state;
    const struct {
        int plan, gpu;
        const char *code;
    } cases[] = {{80, 86, "cubin"}, {86, 89, "cubin"}, {100, 103, "cubin"}, {120, 121, "cubin"},
                 {80, 87, "ptx"},   {87, 89, "ptx"},   {75, 80, "ptx"},     {89, 90, "ptx"}};
    struct plan *source = sample_plan(&arena);
    source->programs[0].steps[4].kernel.cluster = source->programs[1].steps[4].kernel.cluster = 0;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        source->architecture = (uint32_t)cases[i].plan;
        gpu.architecture = cases[i].gpu;
        mpc_context *context = open_context(source);
        assert_memory_equal(gpu.code, cases[i].code, strlen(cases[i].code));
        assert_int_equal(strstr(mpc_context_notes(context), "from PTX") != NULL, *cases[i].code == 'p');
        mpc_context_free(context);
    }
}

static void load_run_and_free(int device)
{
    mpc_plan *plan = load(sample_plan(&arena));
    mpc_context *context = NULL;
    assert_ok(mpc_context_create(plan, device, &context));
    assert_runs(context, 8, 0);
    float out[8];
    bind(context, 8, xs, ys, out);
    assert_ok(mpc_enqueue(context, NULL));
    assert_ok(mpc_wait(context));
    assert_results(out, xs, ys, 8, 1);
    mpc_context_free(context);
    mpc_plan_free(plan);
}

static void the_applications_capture_goes_on(void **state)
{
    (void)state;
    gpu.application_captures = true;
    gpu.capture_mode = cudaStreamCaptureModeThreadLocal;
    load_run_and_free(0);
    assert_true(gpu.application_captures);
    assert_int_equal(gpu.capture_mode, cudaStreamCaptureModeThreadLocal);
}

static void the_caller_keeps_its_context_and_device(void **state)
{
    (void)state;
    for (int device = 0; device < 2; device++) {
        gpu.context = CONTEXT_APPLICATION;
        load_run_and_free(device);
        assert_int_equal(gpu.context, CONTEXT_APPLICATION);
        assert_int_equal(gpu.device, 0);
        gpu.context = CONTEXT_NONE;
        load_run_and_free(device);
        assert_int_equal(gpu.device, 0);
    }
}

static void out_of_memory_gives_needed_and_free(void **state)
{
    (void)state;
    struct plan *source = sample_plan(&arena);
    source->programs[1].arena_bytes = 3 << 20;
    gpu.free_bytes = 1 << 20;
    assert_no_context(source, MPC_ERROR_DEVICE_MEMORY,
                      "needed 3.0 MiB for activations, inputs, outputs and state, with 1.0 MiB free");
}

static void each_failing_call_unwinds(void **state)
{
    (void)state;
    encode(sample_plan(&arena));
    long n_failures = 0;
    for (long call = 1; call == 1 || gpu.n_calls >= call - 1; call++) {
        mock_gpu_reset();
        gpu.failing_call = call;
        gpu.library_falls_back = true;
        mpc_plan *plan = NULL;
        mpc_context *context = NULL;
        if (mpc_plan_load("test.plan", &plan) == MPC_OK && mpc_context_create(plan, 1, &context) == MPC_OK) {
            gpu.failing_call = 0;
            long n_calls = gpu.n_calls;
            assert_runs(context, 8, 0);
            mpc_context_free(context);
            mpc_plan_free(plan);
            gpu.n_calls = n_calls;
        } else {
            n_failures++;
            assert_null(context);
            mpc_plan_free(plan);
        }
        assert_int_equal(gpu.n_objects, 0);
        assert_int_equal(gpu.device, 0);
    }
    mock_gpu_reset();
    assert_true(n_failures > 50);
}

/* The weights fill several pages, which the host gives back after the first upload. */
static void a_loaded_plan_outlives_its_file_on_every_gpu(void **state)
{
    (void)state;
    enum { PAGE = 65536, BYTES = 3 * PAGE };
    struct plan *source = sample_plan(&arena);
    float *twos = arena_allocate(&arena, 1, BYTES);
    for (size_t i = 0; i < BYTES / sizeof *twos; i++)
        twos[i] = 2;
    source->constants = (struct plan_bytes){twos, BYTES};
    for (struct plan_program *program = source->programs; program < source->programs + source->n_programs;
         program++)
        for (struct plan_step *step = program->steps; step < program->steps + program->n_steps; step++)
            for (uint32_t i = 0; i < step->n_operands; i++)
                if (step->operands[i].space == SPACE_CONSTANTS)
                    step->operands[i].offset = PAGE;
    mpc_plan *plan = load(source);
    assert_int_equal(truncate("test.plan", 0), 0);
    for (int i = 0; i < 3; i++) {
        mpc_context *context = NULL;
        assert_ok(mpc_context_create(plan, i % 2, &context));
        assert_true(((const float *)plan->plan->constants.data)[PAGE / sizeof *twos] == 0);
        assert_runs(context, 8, 0);
        mpc_context_free(context);
    }
    mpc_plan_free(plan);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        GPU_TEST(contexts_share_weights_but_not_state),
        GPU_TEST(contexts_share_the_callers_arena),
        GPU_TEST(a_dependent_launch_follows_exactly_one_kernel),
        GPU_TEST(another_gpu_runs_ptx_or_is_refused),
        GPU_TEST(machine_code_is_preferred_wherever_it_runs),
        GPU_TEST(the_applications_capture_goes_on),
        GPU_TEST(the_caller_keeps_its_context_and_device),
        GPU_TEST(out_of_memory_gives_needed_and_free),
        GPU_TEST(each_failing_call_unwinds),
        GPU_TEST(a_loaded_plan_outlives_its_file_on_every_gpu),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
