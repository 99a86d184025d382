/* Generated tensor-core kernels as the choices of steps, without a GPU. */
#include "compiler/select/generated.h"
#include "compiler/autotune/choices.h"
#include "compiler/autotune/tuning_file.h"
#include "runtime/generated/generated.h"
#include "tests/support/tensor_cases.h"
#include "tests/unit/scratch.h"

static const struct target hopper = {.architecture = 90, .multiprocessors = 132, .device = "sm_90"};
static const struct target host = {
    .architecture = 90, .host = true, .multiprocessors = 132, .device = "host"};
static const struct tensor_case with_prologue = {WITH_PROLOGUE | WITH_BIAS, {1, 32, 16, 4, 1}};
static const struct tensor_case small = {WITH_BIAS, {1, 64, 64, 4, 3, 1, 1}};

static struct plan_step chosen(struct tensor_case given, const struct target *target, const char *path)
{
    struct plan_step step = tensor_case_step(given);
    assert_succeeds(
        select_choices(&step, 1, &(struct select_options){target, TUNE_OFF, path}, &arena, &diag));
    return step;
}

static bool supports(struct tensor_case given, uint32_t architecture)
{
    struct plan_step step = tensor_case_step(given);
    return select_supports(&(struct target){.architecture = architecture, .multiprocessors = 100}, &step);
}

static struct generated_record first_record(const struct plan_step *step)
{
    struct generated_record record;
    struct plan_bytes source = generated_source(step);
    assert_true(source.size > 0);
    memcpy(&record, (const char *)source.data - sizeof record, sizeof record);
    return record;
}

static void a_prologue_needs_a_family(void **state)
{
    (void)state;
    assert_true(supports(with_prologue, 90));
    assert_true(supports(with_prologue, 80));
    assert_false(supports(with_prologue, 75));
    assert_false(supports((struct tensor_case){WITH_PROLOGUE, {1, 32, 16, 4, 3, .groups = 2}}, 90));
    setenv("MPC_FAMILIES", "mm,mmax", 1);
    assert_false(supports(with_prologue, 90));
    setenv("MPC_FAMILIES", "mma", 1);
}

static void untimed_steps_go_to_a_library_unless_they_are_small(void **state)
{
    (void)state;
    assert_int_equal(chosen(small, &host, NULL).choice.library, LIBRARY_GENERATED);
    struct tensor_case large = {0, .matmul = {1, 8192, 8192, 8192, false, true}};
    assert_int_equal(chosen(large, &host, NULL).choice.library, LIBRARY_CUBLASLT);
}

static void a_choice_holds_its_kernel(void **state)
{
    (void)state;
    struct plan_step step = chosen(with_prologue, &hopper, NULL),
                     on_host = chosen(with_prologue, &host, NULL);
    struct generated_record record = first_record(&step);
    assert_int_equal(record.n_operands, 6);
    assert_true(record.cubin_bytes && record.ptx_bytes && record.dependent_launch);
    assert_int_equal(first_record(&on_host).cubin_bytes, 0);
    assert_int_equal(first_record(&on_host).source_bytes, record.source_bytes);

    for (struct step_choice cut = step.choice; cut.data.size; cut.data.size /= 2)
        assert_true((generated_source(&(struct plan_step){.choice = cut}).size > 0) ==
                    (cut.data.size == step.choice.data.size));
    step.choice.version++;
    assert_int_equal(generated_source(&step).size, 0);
}

static void store(const char *path, struct tensor_case given, const char *name)
{
    struct plan_step step = tensor_case_step(given);
    struct tuning_file *file = tuning_file_open(path, &diag);
    tuning_file_add(file, selection_key(&step, &hopper, &arena),
                    &(struct selection){LIBRARY_GENERATED, name, 512, true, TUNE_FAST, "H200", 1500, 9});
    assert_succeeds(tuning_file_save(file, &diag));
    tuning_file_close(file);
}

static void a_stored_name_is_rebuilt_or_else_dropped(void **state)
{
    (void)state;
    struct plan_step step = tensor_case_step(small);
    struct tensor_kernels kernels = tensor_kernels_for(&step, &hopper, &arena);
    const char *name = kernels.list.items[3].name;
    store("known.json", small, name);
    assert_string_equal(
        chosen(small, &host, "known.json").notes,
        arena_format(&arena, "generated %s, on tensor cores: 1.5 us on H200, the best of 9 timed", name));
    store("unknown.json", small, "mma of another release");
    assert_non_null(strstr(chosen(small, &host, "unknown.json").notes, "not timed"));
    free(kernels.list.items);
}

static void a_kernel_for_one_gpu_is_backed_where_no_library_can(void **state)
{
    (void)state;
    const struct tensor_case cases[] = {{WITH_PROLOGUE, {2, 64, 64, 16, 1}}, {0, {2, 64, 64, 16, 1}}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct plan_step step = tensor_case_step(cases[i]);
        struct tensor_kernel kernel;
        setenv("MPC_FAMILIES", "wgmma", 1);
        assert_true(generated_find(&step, &hopper, NULL, &arena, &kernel));
        setenv("MPC_FAMILIES", "mma,wgmma", 1);
        store("tuning.json", cases[i], kernel.name);
        step = chosen(cases[i], &hopper, "tuning.json");
        struct generated_record record = first_record(&step);
        size_t first_bytes =
            strlen(kernel.name) + 1 + sizeof record + record.source_bytes + record.cubin_bytes;
        assert_int_equal(record.ptx_bytes, 0);
        assert_int_equal(step.choice.data.size > first_bytes, step.conv.has_prologue);
        if (!step.conv.has_prologue)
            continue;
        memcpy(&record, (const char *)step.choice.data.data + first_bytes, sizeof record);
        assert_true(record.ptx_bytes > 0 && record.cubin_bytes == 0);
    }
    setenv("MPC_FAMILIES", "mma", 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(a_prologue_needs_a_family, enter_scratch, leave_scratch),
        cmocka_unit_test_setup_teardown(untimed_steps_go_to_a_library_unless_they_are_small, enter_scratch,
                                        leave_scratch),
        cmocka_unit_test_setup_teardown(a_choice_holds_its_kernel, enter_scratch, leave_scratch),
        cmocka_unit_test_setup_teardown(a_stored_name_is_rebuilt_or_else_dropped, enter_scratch,
                                        leave_scratch),
        cmocka_unit_test_setup_teardown(a_kernel_for_one_gpu_is_backed_where_no_library_can, enter_scratch,
                                        leave_scratch),
    };
    setenv("MPC_FAMILIES", "mma", 1);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
