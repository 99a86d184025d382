/* The public API with the real CUDA libraries and no GPU. */
#include "ir/tensor/type.h"
#include "tests/unit/runtime/plan_test.h"

#include <pthread.h>

static void lists_inputs_and_outputs(void **state)
{
    (void)state;
    mpc_plan *plan = load(sample_plan(&arena));
    assert_int_equal(mpc_plan_program_count(plan), 2);
    assert_int_equal(mpc_plan_input_count(plan), 2);
    assert_int_equal(mpc_plan_output_count(plan), 1);
    const mpc_tensor *x = mpc_plan_input(plan, 1, 0);
    assert_string_equal(mpc_tensor_name(x), "x");
    assert_int_equal(mpc_tensor_dtype(x), MPC_F32);
    assert_int_equal(mpc_tensor_rank(x), 2);
    assert_int_equal(mpc_tensor_dims(x)[1], 8);
    assert_int_equal(mpc_tensor_bytes(x), 32);
    assert_string_equal(mpc_tensor_name(mpc_plan_output(plan, 0, 0)), "out");
    assert_null(mpc_plan_input(plan, 2, 0));
    assert_null(mpc_plan_output(plan, 0, 1));
    mpc_plan_free(plan);
}

static void lists_entries(void **state)
{
    (void)state;
    mpc_plan *plan = load(sample_plan_with_entries(&arena));
    assert_int_equal(mpc_plan_entry_count(plan), 3);
    assert_int_equal(mpc_plan_program_count(plan), 2);
    assert_string_equal(mpc_entry_name(mpc_plan_entry(plan, 0)), "main");
    const mpc_entry *more = mpc_plan_entry(plan, 1);
    assert_string_equal(mpc_entry_name(more), "more");
    assert_int_equal(mpc_entry_program_count(more), 2);
    assert_int_equal(mpc_entry_input_count(more), 1);
    assert_int_equal(mpc_tensor_bytes(mpc_entry_input(more, 1, 0)), 32);
    assert_string_equal(mpc_tensor_name(mpc_entry_output(more, 0, 0)), "sum");
    assert_true(mpc_plan_has_checks(plan) && !mpc_entry_has_checks(more));
    assert_int_equal(mpc_entry_output_count(mpc_plan_entry(plan, 2)), 0);
    assert_null(mpc_entry_input(more, 2, 0));
    assert_null(mpc_entry_input(mpc_plan_entry(plan, 3), 0, 0));
    mpc_plan_free(plan);
}

static void element_types_equal_the_compilers(void **state)
{
    (void)state;
    for (int dtype = 0; dtype <= DTYPE_E4M3; dtype++) {
        assert_string_equal(mpc_dtype_name(dtype), dtype_name(dtype));
        assert_int_equal(mpc_dtype_size(dtype), dtype_size(dtype));
    }
    assert_int_equal(mpc_dtype_size((mpc_dtype)(DTYPE_E4M3 + 1)), 0);
}

static void loads_from_memory_at_any_alignment(void **state)
{
    (void)state;
    struct plan_bytes file = encode(sample_plan(&arena));
    char *buffer = arena_allocate(&arena, file.size + 16, 1);
    for (size_t shift = 0; shift < 16; shift++) {
        mpc_plan *plan = NULL;
        assert_ok(mpc_plan_load_memory(memcpy(buffer + shift, file.data, file.size), file.size, &plan));
        assert_string_equal(mpc_tensor_name(mpc_plan_input(plan, 0, 1)), "y");
        mpc_plan_free(plan);
    }
}

static void load_errors_name_the_file(void **state)
{
    (void)state;
    mpc_plan *plan = (mpc_plan *)&arena;
    assert_status(mpc_plan_load("absent", &plan), MPC_ERROR_FILE, "absent: No such file");
    assert_null(plan);
    assert_status(mpc_plan_load(".", &plan), MPC_ERROR_FILE, "found a directory");
    assert_int_equal(mkfifo("pipe", 0600), 0);
    assert_status(mpc_plan_load("pipe", &plan), MPC_ERROR_FILE, "found a pipe");
    write_text("empty", "");
    assert_status(mpc_plan_load("empty", &plan), MPC_ERROR_PLAN, "empty: not a plan");
}

static void null_arguments_are_errors(void **state)
{
    (void)state;
    mpc_plan *plan = NULL;
    mpc_context *context = NULL;
    assert_status(mpc_plan_load(NULL, &plan), MPC_ERROR_ARGUMENT, "mpc_plan_load was given NULL");
    assert_status(mpc_plan_load_memory("", 0, NULL), MPC_ERROR_ARGUMENT, "mpc_plan_load_memory");
    assert_status(mpc_context_create(NULL, 0, &context), MPC_ERROR_ARGUMENT, "mpc_context_create");
    assert_status(mpc_set_input(NULL, "x", "", 0), MPC_ERROR_ARGUMENT, "mpc_set_input");
    assert_status(mpc_run(NULL), MPC_ERROR_ARGUMENT, "mpc_run");
    assert_status(mpc_wait(NULL), MPC_ERROR_ARGUMENT, "mpc_wait");
    assert_int_equal(mpc_tensor_bytes(mpc_plan_input(NULL, 0, 0)), 0);
    assert_string_equal(mpc_context_notes(NULL), "");
    assert_string_equal(mpc_status_name(MPC_ERROR_CHECK), "MPC_ERROR_CHECK");
    assert_string_equal(mpc_status_name((mpc_status)99), "unknown");
    mpc_context_free(NULL);
    mpc_plan_free(NULL);
}

static void contexts_need_a_gpu_and_a_plan_for_one(void **state)
{
    (void)state;
    struct plan *source = sample_plan(&arena);
    mpc_plan *plan = load(source);
    mpc_context *context = (mpc_context *)&arena;
    assert_status(mpc_context_create(plan, MPC_CURRENT_DEVICE, &context), MPC_ERROR_NO_DEVICE,
                  "no usable GPU");
    assert_null(context);
    mpc_plan_free(plan);

    source->host = true;
    plan = load(source);
    assert_status(mpc_context_create(plan, 0, &context), MPC_ERROR_UNSUPPORTED, "found target host");
    mpc_plan_free(plan);
}

static void *fail_to_wait(void *unused)
{
    return mpc_wait(NULL) == MPC_OK ? unused : &arena;
}

static void each_thread_has_its_own_error(void **state)
{
    (void)state;
    mpc_status status = mpc_run(NULL);
    pthread_t thread;
    void *failed = NULL;
    assert_int_equal(pthread_create(&thread, NULL, fail_to_wait, NULL), 0);
    assert_int_equal(pthread_join(thread, &failed), 0);
    assert_non_null(failed);
    assert_status(status, MPC_ERROR_ARGUMENT, "mpc_run");
}

int main(void)
{
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(lists_inputs_and_outputs),
        SCRATCH_TEST(lists_entries),
        SCRATCH_TEST(element_types_equal_the_compilers),
        SCRATCH_TEST(loads_from_memory_at_any_alignment),
        SCRATCH_TEST(load_errors_name_the_file),
        SCRATCH_TEST(null_arguments_are_errors),
        SCRATCH_TEST(contexts_need_a_gpu_and_a_plan_for_one),
        SCRATCH_TEST(each_thread_has_its_own_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
