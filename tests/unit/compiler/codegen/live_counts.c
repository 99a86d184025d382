/* Tensor-core kernels that stop after their live rows, by emulation. The rows past those hold NaN. */
#include "compiler/codegen/attention/attention.h"
#include "compiler/codegen/mma/mma.h"
#include "compiler/codegen/multistage/multistage.h"
#include "compiler/codegen/wgmma/wgmma.h"
#include "tests/support/family_checks.h"

#include <assert.h>
#include <fnmatch.h>

struct live_case {
    const struct kernel_family *family;
    const char *variant;
    struct tensor_case given;
    int64_t runs[3][2]; /* the live rows, images or entries, and any length. The first is under a tile. */
};

static const struct live_case cases[] = {
    {&wgmma_family,
     "*, 2x1 groups",
     {WITH_BIAS | WITH_RESIDUAL, .matmul = {1, 900, 136, 72, false, true}, .multiprocessors = 4},
     {{1}, {517}, {900}}},
    {&wgmma_family,
     "*shared weights",
     {WITH_BIAS, .matmul = {1, 700, 192, 1024, false, true}, .multiprocessors = 4},
     {{3}, {300}}},
    {&wgmma_family,
     "*, patch *",
     {WITH_BIAS | WITH_RELU, {5, 16, 72, 11, 3, 1, 1}, .multiprocessors = 3},
     {{1}, {4}}},
    {&mma_family, "*cluster 2", {WITH_BIAS, .matmul = {1, 150, 16, 1024, false, true}}, {{2}, {77}}},
    {&mma_family,
     "*weights kept",
     {WITH_BIAS | WITH_RESIDUAL, {9, 16, 24, 9, 3, 1, 1}, .multiprocessors = 2},
     {{1}, {6}}},
    {&multistage_family,
     "* 64x64*",
     {WITH_TF32 | WITH_BIAS, .matmul = {1, 300, 72, 512, false, true}},
     {{5}, {130}}},
    {&attention_family,
     "*q x 80k*",
     {WITH_MASK, .attention = {3, 2, 150, 150, 32, {3, 1, 1, 150}}, .multiprocessors = 4},
     {{1, 1}, {3, 81}, {2, 150}}},
    {&attention_family,
     "*",
     {0, .attention = {3, 4, 140, 140, 16, .causal = true, .key_heads = 2}, .multiprocessors = 3},
     {{1, 7}, {2, 129}}},
    {&attention_family, "*", {0, .attention = {3, 2, 20, 40, 16}, .multiprocessors = 4}, {{1}, {2}}},
    {&attention_mma_family,
     "* 64q x 32k",
     {0, .attention = {3, 2, 72, 72, 16, {3, 2, 72, 72}}},
     {{1, 2}, {3, 65}}},
    {&attention_mma_family,
     "*",
     {WITH_TF32, .attention = {2, 2, 70, 70, 16, .causal = true}},
     {{1, 3}, {2, 33}}},
};

static struct plan_step live_step(const struct live_case *each)
{
    struct plan_step step = tensor_case_step(each->given);
    const int64_t *q = step.attention.q.dims;
    if (step.kind == STEP_MATMUL)
        step.matmul.live = (struct live_count){2, step.matmul.m, step.matmul.m / 2};
    else if (step.kind == STEP_CONV)
        step.conv.live = (struct live_count){2, step.conv.y.dims[0], step.conv.y.dims[0] / 2};
    else if (!each->runs[0][1])
        step.attention.live = (struct live_count){2, q[0], 1};
    else {
        step.attention.live = (struct live_count){2, q[0] * q[2], q[2]};
        step.attention.length = (struct live_count){1, q[2], q[2] / 2};
    }
    return step;
}

static void poison_dead_rows(const struct plan_step *step, const struct contraction_values *values,
                             int64_t count)
{
    int axis = step->kind == STEP_MATMUL || (step_is_attention(step) && step->attention.length.word) ? 2 : 0;
    for (int i = 0; i < (step_is_attention(step) ? 3 : 1); i++) {
        const struct tensor *tensor = &values->tensors[i];
        size_t size = contraction_operand_bytes(&values->shapes, i);
        size_t live = MIN((size_t)(count * tensor->strides[axis]) * dtype_size(tensor->type.dtype), size);
        assert(tensor->data);
        memset((char *)tensor->data + live, 0x7F, size - live);
        for (size_t at = live + 3; tensor->type.dtype == DTYPE_F32 && at < size; at += 4)
            ((unsigned char *)tensor->data)[at - 1] = 0xC0;
    }
}

/* Returns whether the result's last element is still untouched. */
static bool check_run(const struct live_case *each, const int64_t run[2], const struct tensor_kernel *kernel,
                      struct arena *arena)
{
    struct plan_step step = live_step(each);
    struct diag diag = {0};
    struct case_values values;
    assert_true(case_values_create(each->given, &values, &diag));
    int result = values.given.shapes.result;
    int64_t count = run[0] * MAX(run[1], 1);
    int32_t sizes[] = {(int32_t)(each->given.attention.queries - run[1]),
                       (int32_t)(step_live(&step).capacity - count)};
    poison_dead_rows(&step, &values.given, count);
    size_t size = contraction_operand_bytes(&values.given.shapes, result);
    void *operands[CONTRACTION_MAX_OPERANDS];
    for (int i = 0; i < result; i++)
        operands[i] = values.given.tensors[i].data;
    operands[result] = memset(values.expected[result], 0xFF, size);
    operands[result + 1] = sizes;
    step.operands = (struct plan_operand[CONTRACTION_MAX_OPERANDS]){0};
    step.n_operands = (uint32_t)result + 2;
    assert_true(host_run_contraction(&step, operands, &diag));
    const unsigned char *found = operands[result] = values.given.tensors[result].data;
    emulate_source(kernel->name, emulated_source(kernel, arena), &kernel->launch, operands, result + 2,
                   arena);
    char message[128];
    if (!results_are_right(&step, &values, message, sizeof message))
        fail_msg("%s, %d live: %s", kernel->name, (int)count, message);
    bool is_untouched = found[size - 1] == 0xFF && found[size - 2] == 0xFF;
    case_values_release(&values);
    return is_untouched;
}

/* Runs the first variant that matches, or every variant if MPC_TEST_ALL is set. */
static void kernels_compute_the_live_rows_and_stop(void **state)
{
    (void)state;
    for (const struct live_case *each = cases; each < cases + COUNT_OF(cases); each++) {
        struct arena arena = {0};
        struct plan_step step = live_step(each);
        int multiprocessors = each->given.multiprocessors ? each->given.multiprocessors : 132;
        struct tensor_kernels kernels =
            offers(each->family, &step, (struct target){90, .multiprocessors = multiprocessors}, &arena);
        bool matched = false;
        for (const struct tensor_kernel *kernel = kernels.list.items;
             kernel < kernels.list.items + kernels.list.count; kernel++) {
            bool is_wanted = !matched && !fnmatch(each->variant, kernel->name, 0);
            matched |= is_wanted;
            for (size_t i = 0;
                 (is_wanted || getenv("MPC_TEST_ALL")) && i < COUNT_OF(each->runs) && each->runs[i][0]; i++)
                if (!check_run(each, each->runs[i], kernel, &arena) && i == 0 && is_wanted)
                    fail_msg("%s does not stop early", kernel->name);
        }
        if (!matched)
            fail_msg("case %d is offered no %s", (int)(each - cases), each->variant);
        arena_release(&arena);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(kernels_compute_the_live_rows_and_stop)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
