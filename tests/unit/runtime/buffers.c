/* The caller's buffers, shapes, entry points and streams, on a mock GPU. */
#include "runtime/api/api.h"
#include "runtime/cuda/transfer_kernels.h"
#include "runtime/plan/query.h"
#include "tests/unit/runtime/context_test.h"

#include <cuda_runtime_api.h>

static void buffers_and_shapes_change_between_runs(void **state)
{
    (void)state;
    mpc_context *context = open_context(sample_plan(&arena));
    assert_string_equal(mpc_context_notes(context), "");
    assert_memory_equal(gpu.code, "cubin", 5);
    int n_allocations = gpu.n_allocations;
    assert_runs(context, 8, 0);
    float out[4];
    bind(context, 4, ys, xs + 2, out);
    assert_ok(mpc_run(context));
    assert_results(out, ys, xs + 2, 4, 1);
    assert_int_equal(gpu.n_graph_launches, 2);
    assert_int_equal(gpu.n_allocations, n_allocations);
    mpc_context_free(context);
}

/* The sample's check fails on zeros, and so on any padding that is not a copy of the rows. */
static void assert_pads(void)
{
    struct plan *plan = sample_plan(&arena);
    for (struct plan_program *program = plan->programs; program < plan->programs + 2; program++) {
        program->rows = program->inputs[1].dims[0];
        struct plan_tensor *tensors[] = {program->inputs, program->inputs + 1, program->outputs};
        for (size_t i = 0; i < COUNT_OF(tensors); i++)
            *tensors[i] =
                (struct plan_tensor){tensors[i]->name, MPC_F32, 1, {program->rows}, tensors[i]->offset, true};
    }
    mpc_context *context = open_context(plan);
    for (int count = 1; count <= 8; count++) {
        float out[9] = {0};
        size_t program = 0;
        const mpc_tensor *result = NULL;
        bind(context, count, xs, ys, out);
        assert_ok(mpc_run(context));
        for (int i = 0; i < count; i++) /* the smaller program counts only its own four states */
            assert_true(out[i] == sample_result(xs[i], ys[i], count - (i < 4 ? 1 : 5)));
        assert_true(out[count] == 0);
        assert_ok(mpc_context_program(context, &program));
        assert_int_equal(program, count > 4);
        assert_ok(mpc_context_output(context, "out", &result));
        assert_int_equal(mpc_tensor_dims(result)[0], count);
    }
    assert_ok(mpc_set_input_shape(context, "x", (int64_t[]){7}, 1));
    assert_status(mpc_run(context), MPC_ERROR_SHAPE, "found x[7] y[8]; expected x[up to 4] y[up to 4] or");
    mpc_context_free(context);
}

static void put_on_device(const void *memory, size_t size)
{
    gpu.device_buffers = memory;
    gpu.device_buffer_bytes = size;
}

static void a_smaller_batch_is_padded_with_its_own_rows(void **state)
{
    (void)state;
    assert_pads();
    put_on_device(xs, sizeof xs);
    assert_pads();
}

/* Queues runs that each have other buffers, before the first starts. Returns the number of copies called for.
 */
static int queue_runs(mpc_context *context, int first, int count)
{
    static struct {
        float x[8], y[8], out[8];
    } runs[TRANSFER_SLOTS + 5];
    put_on_device(runs, sizeof runs);
    gpu.stalled = true;
    gpu.n_copies = 0;
    for (int run = 0; run < count; run++) {
        for (int i = 0; i < 8; i++) {
            runs[run].x[i] = xs[i] + (float)run;
            runs[run].y[i] = ys[i] - (float)run;
        }
        bind(context, 8, runs[run].x, runs[run].y, runs[run].out);
        assert_ok(mpc_enqueue(context, NULL));
    }
    assert_ok(mpc_wait(context));
    for (int run = 0; run < count; run++)
        assert_results(runs[run].out, runs[run].x, runs[run].y, 8, first + run);
    gpu.stalled = false;
    return gpu.n_copies;
}

static void the_graph_copies_device_buffers(void **state)
{
    (void)state;
    mpc_context *context = open_context(sample_plan(&arena));
    int n_allocations = gpu.n_allocations;
    assert_int_equal(queue_runs(context, 0, 3), 0);
    assert_int_equal(queue_runs(context, 3, TRANSFER_SLOTS + 5), 5 * 3);
    assert_int_equal(queue_runs(context, TRANSFER_SLOTS + 8, 2), 0);
    put_on_device(ys, sizeof ys);
    assert_runs(context, 8, TRANSFER_SLOTS + 10);
    assert_int_equal(gpu.n_copies, 2);
    assert_int_equal(gpu.n_allocations, n_allocations);
    mpc_context_free(context);
}

/* The sample's larger program, with a range for y. The output "size" is the word that the run was sent. */
static struct plan *plan_with_a_range(void)
{
    static const struct size_range range = {"n", 1, 8, 1};
    static const struct formula size = {FORMULA_SIZE};
    struct plan *plan = sample_plan(&arena);
    struct plan_program *program = ++plan->programs;
    struct plan_tensor *tensors = arena_allocate(&arena, 4, sizeof *tensors);
    program->inputs = memcpy(tensors, program->inputs, 2 * sizeof *tensors);
    tensors[1].words[0] = 1;
    tensors[2] = (struct plan_tensor){SIZES_INPUT, MPC_I32, 1, {1}, 768, .holds_sizes = true};
    tensors[3] = (struct plan_tensor){"size", MPC_I32, 1, {1}, 768};
    program->n_inputs = 3;
    program->outputs = program->inputs + 3;
    program->io_bytes = 768 + sizeof(int32_t);
    program->bucket = (struct bucket){&range, &size, 1, 1};
    plan->n_programs = 1;
    return plan;
}

static void queued_runs_keep_their_own_sizes(void **state)
{
    (void)state;
    int32_t sizes[400];
    mpc_context *context = open_context(plan_with_a_range());
    int n_allocations = gpu.n_allocations;
    gpu.stalled = true;
    assert_ok(mpc_set_input(context, "x", xs, sizeof xs));
    for (int on_device = 0; on_device < 2; on_device++) {
        memset(sizes, 0, sizeof sizes);
        put_on_device(sizes, on_device ? sizeof sizes : 0);
        for (int run = 0; run < (int)COUNT_OF(sizes); run++) {
            int64_t count = 1 + run / 2 % 7;
            assert_ok(mpc_set_input_shape(context, "y", &count, 1));
            assert_ok(mpc_set_input(context, "y", ys, (size_t)count * sizeof *ys));
            assert_ok(mpc_set_output(context, "size", &sizes[run], sizeof *sizes));
            assert_ok(mpc_enqueue(context, NULL));
            assert_true(run > 100 || sizes[0] == 0); /* it has not waited */
        }
        assert_ok(mpc_wait(context));
        for (int run = 0; run < (int)COUNT_OF(sizes); run++)
            assert_int_equal(sizes[run], 1 + run / 2 % 7);
    }
    assert_int_equal(gpu.n_allocations, n_allocations);
    mpc_context_free(context);
}

static void entries_share_state_and_keep_their_buffers(void **state)
{
    (void)state;
    mpc_context *context = open_context(sample_plan_with_entries(&arena));
    float out[8];
    bind(context, 8, xs, ys, out);
    assert_status(mpc_select_entry(context, "less"), MPC_ERROR_ARGUMENT,
                  "no entry 'less'; it has 'main', 'more', 'count'");
    assert_ok(mpc_select_entry(context, "count"));
    assert_status(mpc_set_input(context, "x", xs, sizeof xs), MPC_ERROR_ARGUMENT,
                  "entry 'count' has no input 'x'");
    assert_ok(mpc_run(context));
    assert_ok(mpc_select_entry(context, "main"));
    assert_ok(mpc_run(context));
    assert_results(out, xs, ys, 8, 1);
    mpc_context_free(context);
}

static void an_entry_goes_on_from_the_latest_run(void **state)
{
    (void)state;
    static const char refusal[] = "entry 'more' must come straight after a run of 'main'";
    mpc_context *context = open_context(sample_plan_with_entries(&arena));
    put_on_device(ys, sizeof ys);
    assert_ok(mpc_select_entry(context, "more"));
    assert_status(mpc_run(context), MPC_ERROR_ARGUMENT, refusal);
    for (int count = 8, n_runs = 0; count >= 4; count -= 4) {
        float sum[8] = {0};
        assert_ok(mpc_select_entry(context, "main"));
        assert_runs(context, count, n_runs);
        assert_ok(mpc_select_entry(context, "more"));
        assert_ok(mpc_set_input(context, "z", ys, (size_t)count * sizeof(float)));
        assert_ok(mpc_set_output(context, "sum", sum, sizeof sum));
        assert_ok(mpc_run(context));
        for (int i = 0; i < 8; i++)
            assert_true(sum[i] == (i < count ? ys[i] + (xs[i] + 2) * 2 + 2 : 0));
        assert_ok(mpc_run(context));
        assert_ok(mpc_select_entry(context, "count"));
        assert_ok(mpc_run(context));
        assert_ok(mpc_select_entry(context, "more"));
        assert_status(mpc_run(context), MPC_ERROR_ARGUMENT, refusal);
        n_runs += 2;
    }
    mpc_context_free(context);
}

static void two_passes_keep_no_room_for_what_is_lent(void **state)
{
    (void)state;
    static _Alignas(PLAN_ALIGNMENT) float x[PLAN_ALIGNMENT / sizeof(float)];
    struct plan *plan = sample_plan(&arena);
    plan->programs[0] = plan->programs[1];
    plan->programs[0].entry = "forward";
    plan->programs[1].entry = "backward";
    plan->programs[1].follows = 1;
    plan->n_programs = 2;
    mpc_context *context = open_context(plan);
    put_on_device(memcpy(x, xs, sizeof xs), sizeof x);
    int n_objects = gpu.n_objects;
    float out[8];
    assert_ok(mpc_lend_buffer(context, "x", x, sizeof xs));
    assert_ok(mpc_set_input(context, "y", ys, sizeof ys));
    assert_ok(mpc_set_output(context, "out", out, sizeof out));
    assert_ok(mpc_run(context));
    assert_results(out, xs, ys, 8, 0);
    assert_int_equal(gpu.n_objects, n_objects - 1);
    assert_ok(mpc_lend_buffer(context, "x", NULL, 0));
    assert_runs(context, 8, 1);
    assert_int_equal(gpu.n_objects, n_objects);
    mpc_context_free(context);
}

static void the_steps_use_lent_buffers(void **state)
{
    (void)state;
    static _Alignas(PLAN_ALIGNMENT) float memory[4][PLAN_ALIGNMENT / sizeof(float)];
    float *x = memcpy(memory[0], xs, sizeof xs), *y = memcpy(memory[1], ys, sizeof ys);
    struct plan *plan = sample_plan(&arena);
    mpc_context *context = open_context(plan);
    put_on_device(memory, sizeof memory);
    assert_status(mpc_lend_buffer(context, "x", x, 16), MPC_ERROR_ARGUMENT, "several independent programs");
    mpc_context_free(context);
    plan->programs++;
    plan->n_programs = 1;
    context = open_context(plan);
    assert_status(mpc_lend_buffer(context, "x", x + 4, sizeof xs), MPC_ERROR_ARGUMENT, "aligned to 256");
    assert_ok(mpc_lend_buffer(context, "x", x, sizeof xs));
    assert_ok(mpc_set_input(context, "y", y, sizeof ys));
    gpu.n_copies = 0;
    for (int run = 0; run < 4; run++) {
        float *out = memory[2 + run / 2];
        x[0]++;
        assert_ok(mpc_lend_buffer(context, "out", out, sizeof xs));
        assert_ok(mpc_enqueue(context, NULL));
        assert_ok(mpc_wait(context));
        assert_results(out, x, y, 8, run);
    }
    assert_int_equal(gpu.n_copies, 0);
    assert_ok(mpc_lend_buffer(context, "x", NULL, 0));
    assert_ok(mpc_lend_buffer(context, "out", NULL, 0));
    assert_runs(context, 8, 4);
    mpc_context_free(context);
}

static void calls_copy_what_the_graph_cannot(void **state)
{
    (void)state;
    gpu.device = 1; /* the buffers are on another */
    mpc_context *context = open_context(sample_plan(&arena));
    assert_int_equal(queue_runs(context, 0, 2), 2 * 3);
    mpc_context_free(context);
    gpu.device = 0;
    gpu.refuses_transfers = true;
    context = open_context(sample_plan(&arena));
    assert_has(mpc_context_notes(context), "device buffers are copied outside the CUDA graph");
    assert_int_equal(queue_runs(context, 0, 2), 2 * 3);
    mpc_context_free(context);
}

static void own_buffers_are_not_copied(void **state)
{
    (void)state;
    mpc_context *context = open_context(sample_plan(&arena));
    void *x = NULL, *y = NULL, *out = NULL;
    assert_ok(mpc_set_input_shape(context, "x", (int64_t[]){1, 8}, 2));
    assert_ok(mpc_input_buffer(context, "x", &x));
    assert_ok(mpc_input_buffer(context, "y", &y));
    assert_ok(mpc_output_buffer(context, "out", &out));
    bind(context, 8, memcpy(x, xs, sizeof xs), memcpy(y, ys, sizeof ys), out);
    gpu.n_copies = 0;
    assert_ok(mpc_run(context));
    assert_results(out, xs, ys, 8, 0);
    assert_int_equal(gpu.n_copies, 0);
    mpc_context_free(context);
}

static void misuse_is_explained(void **state)
{
    (void)state;
    mpc_context *context = open_context(sample_plan(&arena));
    float out[8];
    size_t program = 0;
    assert_status(mpc_set_input(context, "z", xs, 4), MPC_ERROR_ARGUMENT, "no input 'z'; it has 'x', 'y'");
    assert_status(mpc_run(context), MPC_ERROR_SHAPE, "2 programs fit");
    assert_ok(mpc_set_input_shape(context, "y", (int64_t[]){5}, 1));
    assert_status(mpc_run(context), MPC_ERROR_SHAPE, "found y[5]; expected x[1, 4] y[4] or x[1, 8] y[8]");
    assert_ok(mpc_set_input_shape(context, "y", (int64_t[]){8}, 1));
    assert_ok(mpc_context_program(context, &program));
    assert_int_equal(program, 1);
    assert_status(mpc_run(context), MPC_ERROR_ARGUMENT, "input 'x' has no buffer");
    bind(context, 8, xs, ys, out);
    assert_ok(mpc_set_output(context, "out", out, 31));
    assert_status(mpc_run(context), MPC_ERROR_ARGUMENT, "found 31 bytes, expected 32 for f32[1, 8]");
    assert_runs(context, 8, 0);
    mpc_context_free(context);
}

static void a_failed_check_leaves_the_context_usable(void **state)
{
    (void)state;
    mpc_context *context = open_context(sample_plan(&arena));
    bind(context, 4, (float[]){1, 1, -1, 1}, ys, NULL);
    assert_ok(mpc_enqueue(context, NULL));
    bind(context, 8, xs, ys, NULL);
    assert_ok(mpc_enqueue(context, NULL));
    assert_status(mpc_wait(context), MPC_ERROR_CHECK, "one of the 4 values of 'x' is not positive");
    assert_runs(context, 4, 2);
    mpc_context_free(context);
}

static void runs_on_the_callers_stream(void **state)
{
    (void)state;
    mpc_context *context = open_context(sample_plan(&arena));
    cudaStream_t stream = NULL;
    cudaGraph_t graph = NULL;
    float out[4];
    bind(context, 4, xs, ys, out);
    cudaStreamCreateWithFlags(&stream, 0);
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
    assert_status(mpc_enqueue(context, stream), MPC_ERROR_ARGUMENT, "under capture");
    cudaStreamEndCapture(stream, &graph);
    cudaGraphDestroy(graph);

    gpu.n_stream_waits = 0;
    assert_ok(mpc_enqueue(context, stream));
    cudaStreamDestroy(stream);
    assert_ok(mpc_wait(context));
    assert_results(out, xs, ys, 4, 0);
    assert_runs(context, 4, 1);
    assert_runs(context, 4, 2);
    assert_int_equal(gpu.n_stream_waits, 2); /* to the caller's stream, and back */
    mpc_context_free(context);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        GPU_TEST(buffers_and_shapes_change_between_runs),
        GPU_TEST(a_smaller_batch_is_padded_with_its_own_rows),
        GPU_TEST(own_buffers_are_not_copied),
        GPU_TEST(the_graph_copies_device_buffers),
        GPU_TEST(calls_copy_what_the_graph_cannot),
        GPU_TEST(queued_runs_keep_their_own_sizes),
        GPU_TEST(entries_share_state_and_keep_their_buffers),
        GPU_TEST(an_entry_goes_on_from_the_latest_run),
        GPU_TEST(the_steps_use_lent_buffers),
        GPU_TEST(two_passes_keep_no_room_for_what_is_lent),
        GPU_TEST(misuse_is_explained),
        GPU_TEST(a_failed_check_leaves_the_context_usable),
        GPU_TEST(runs_on_the_callers_stream),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
