/* The CUDA device below the API, on a mock GPU. */
#include "runtime/device.h"
#include "runtime/plan/query.h"
#include "tests/unit/runtime/context_test.h"

#include <cuda_runtime_api.h>
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

static char *first_release_plan;
static struct failure failure;
static struct device_plan *shared;

static struct device_context *open_device(const struct plan *plan, struct device_options options)
{
    shared = device_plan_create(plan, 0, &failure);
    assert_non_null(shared);
    struct device_context *context = device_context_create(shared, &options, &failure);
    assert_non_null(context);
    assert_true(device_write(context, SPACE_IO, 0, xs, 16, &failure));
    assert_true(device_write(context, SPACE_IO, 256, ys, 16, &failure));
    return context;
}

static void close_device(struct device_context *context)
{
    device_context_destroy(context);
    device_plan_destroy(shared);
}

static void check_and_close(struct device_context *context, int n_runs)
{
    float out[4];
    assert_true(device_read(context, SPACE_IO, 512, out, sizeof out, &failure));
    assert_results(out, xs, ys, 4, n_runs - 1);
    assert_false(device_read(context, SPACE_IO, 513, out, sizeof out, &failure));
    close_device(context);
}

static void every_way_to_launch_agrees(void **state)
{
    (void)state;
    struct plan *plan = sample_plan(&arena);
    for (int way = 0; way < 12; way++) {
        struct device_options options = {
            .launch = way / 4, .one_stream = way & 2, .no_dependent_launch = way & 2};
        plan->eager = way & 1;
        gpu.n_graph_launches = 0;
        struct device_context *context = open_device(plan, options);
        assert_true(device_run(context, 3, &failure));
        bool graph = options.launch == LAUNCH_AS_PLANNED ? !plan->eager : options.launch == LAUNCH_GRAPH;
        assert_int_equal(gpu.n_graph_launches, graph ? 3 : 0);
        for (uint32_t step = 0; step < SAMPLE_STEPS; step++)
            assert_true(device_run_step(context, step, &failure));
        check_and_close(context, 4);
    }
}

static void timing_leaves_out_the_host_and_keeps_state(void **state)
{
    (void)state;
    struct device_context *context = open_device(sample_plan(&arena), (struct device_options){0});
    double seconds[SAMPLE_STEPS];
    assert_true(device_run(context, 1, &failure));
    assert_true(device_time_steps(context, seconds, &failure));
    for (int step = 0; step < SAMPLE_STEPS; step++)
        assert_float_equal(seconds[step] * 1e6, step == 3 ? 100 : 2, 0.001);
    assert_true(device_run(context, 1, &failure));
    check_and_close(context, 2);
}

static void state_is_read_and_written_by_name(void **state)
{
    (void)state;
    mpc_plan *plan = load(sample_plan(&arena));
    mpc_context *context = NULL;
    mpc_state_kind kind;
    assert_int_equal(mpc_plan_state_count(plan), 3);
    assert_string_equal(mpc_tensor_name(mpc_plan_state(plan, 2, &kind)), "step");
    assert_true(kind == MPC_STATE_INTERNAL && !mpc_plan_state(plan, 3, NULL) && !mpc_plan_is_training(plan));
    assert_ok(mpc_context_create(plan, 0, &context));
    int64_t step = -1;
    assert_ok(mpc_read_state(context, "step", &step, sizeof step));
    assert_int_equal(step, 0);
    const float written[8] = {1, 2, 3, 4, 5, 6, 7, 8};
    float found[8];
    assert_ok(mpc_write_state(context, "totals", written, sizeof written));
    assert_ok(mpc_read_state(context, "totals", found, sizeof found));
    assert_memory_equal(found, written, sizeof found);
    assert_ok(mpc_write_state(context, "step", &(int64_t){7}, sizeof step));
    assert_ok(mpc_reset_state(context, "step"));
    assert_ok(mpc_read_state(context, "step", &step, sizeof step));
    assert_ok(mpc_read_state(context, "totals", found, sizeof found));
    assert_true(step == 0 && found[7] == 8);
    assert_ok(mpc_reset_state(context, NULL));
    assert_ok(mpc_read_state(context, "totals", found, sizeof found));
    assert_memory_not_equal(found, written, sizeof found);
    assert_status(mpc_reset_state(context, "total"), MPC_ERROR_ARGUMENT, "no state 'total'");
    assert_status(mpc_read_state(context, "total", found, sizeof found), MPC_ERROR_ARGUMENT,
                  "no state 'total'");
    assert_status(mpc_write_state(context, "totals", found, 4), MPC_ERROR_ARGUMENT,
                  "found 4 bytes, expected 32 for f32[2, 4]");
    mpc_context_free(context);
    mpc_plan_free(plan);
}

static void writing_a_state_refreshes_its_copies_and_nothing_else(void **state)
{
    (void)state;
    struct plan *plan = sample_plan(&arena);
    struct device_context *context = open_device(plan, (struct device_options){0});
    struct state_memory memory = device_state_memory(context);
    const float values[8] = {1, -2, 1 + 0x1p-11f, 1 + 0x3p-8f, 65520, 0x1p-24f, 0x1p-25f, 0x1.FFEp-15f};
    const int16_t between[8] = {1, 2, 3, 4, 5, 6, 7, 8};
    assert_true(plan_state_write(memory, &plan->states[1], between, &failure));
    assert_true(plan_state_write(memory, &plan->states[0], values, &failure));
    float own[2];
    uint16_t halves[24];
    const uint16_t expected[24] = {0x3C00, 0xC000, 0x3C00, 0x3C0C, 0x7C00, 1, 0,      0x0400,
                                   0x3F80, 1,      0xC000, 2,      0x3F80, 3, 0x3F82, 4,
                                   0x4780, 5,      0x3380, 6,      0x3300, 7, 0x3880, 8};
    assert_true(device_read(context, SPACE_STATE, 0, own, sizeof own, &failure));
    assert_true(device_read(context, SPACE_STATE, 32, halves, sizeof halves, &failure));
    assert_true(own[0] == values[0] && own[1] == values[4]);
    assert_memory_equal(halves, expected, sizeof expected);
    close_device(context);
}

static void a_feed_keeps_each_run_apart(void **state)
{
    (void)state;
    struct device_context *context = open_device(sample_plan(&arena), (struct device_options){0});
    const struct plan_operand places[] = {{SPACE_IO, true, 512, 4}, {SPACE_IO, false, 0, 4}};
    struct device_feed *feed = device_feed_create(context, places, 2, &failure);
    assert_non_null(feed);
    float outputs[2];
    for (int run = 0; run < 4; run++) {
        if (run < 3) {
            *(float *)device_feed_bytes(feed, 1) = run == 2 ? -1.0f : (float)run + 1;
            assert_true(device_feed_queue(feed, &failure));
        }
        if (run > 0)
            assert_int_equal(device_feed_collect(feed, &failure), run < 3);
        if (run == 1 || run == 2)
            outputs[run - 1] = *(float *)device_feed_bytes(feed, 0);
    }
    assert_has(failure.message, "not positive");
    assert_true(outputs[1] - outputs[0] == 2 + 2); /* twice the step in x, and the state's own step */
    device_feed_destroy(feed);
    close_device(context);
}

/* The file is sample.h's plan as format version 1 wrote it. It must never be written again. */
static void a_plan_from_the_first_release_runs(void **state)
{
    (void)state;
    mpc_plan *plan = NULL;
    mpc_context *context = NULL;
    assert_ok(mpc_plan_load(first_release_plan, &plan));
    assert_ok(mpc_context_create(plan, 0, &context));
    assert_runs(context, 8, 0);
    assert_runs(context, 4, 1);
    mpc_context_free(context);
    mpc_plan_free(plan);
}

static int n_open_ranges;
static char range_names[256];

static int push_range(const char *name)
{
    size_t length = strlen(range_names);
    snprintf(range_names + length, sizeof range_names - length, "<%s>", name);
    return n_open_ranges++;
}

static int pop_range(void)
{
    return --n_open_ranges;
}

static int attach_profiler(NvtxGetExportTableFunc_t find_table)
{
    const NvtxExportTableCallbacks *callbacks = find_table(NVTX_ETID_CALLBACKS);
    NvtxFunctionTable table;
    unsigned size;
    callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size);
    *table[NVTX_CBID_CORE_RangePushA] = (NvtxFunctionPointer)push_range;
    *table[NVTX_CBID_CORE_RangePop] = (NvtxFunctionPointer)pop_range;
    return 1;
}

/* NVTX looks for a profiler under this name. */
NvtxInitializeInjectionNvtxFunc_t InitializeInjectionNvtx2_fnptr = attach_profiler;

static void a_profiler_sees_a_range_for_each_step(void **state)
{
    (void)state;
    const struct plan *plan = sample_plan(&arena);
    range_names[0] = '\0';
    mpc_context_free(open_context(plan));
    for (uint32_t i = 0; i < plan->programs->n_steps; i++)
        assert_non_null(
            strstr(range_names, arena_format(&arena, "<%s>", plan_step_label(&plan->programs->steps[i]))));
    assert_int_equal(n_open_ranges, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        GPU_TEST(a_profiler_sees_a_range_for_each_step),
        GPU_TEST(every_way_to_launch_agrees),
        GPU_TEST(timing_leaves_out_the_host_and_keeps_state),
        GPU_TEST(state_is_read_and_written_by_name),
        GPU_TEST(writing_a_state_refreshes_its_copies_and_nothing_else),
        GPU_TEST(a_feed_keeps_each_run_apart),
        GPU_TEST(a_plan_from_the_first_release_runs),
    };
    first_release_plan = realpath("tests/unit/runtime/version-1.plan", NULL);
    int n_failed = cmocka_run_group_tests(tests, NULL, NULL);
    free(first_release_plan);
    return n_failed;
}
