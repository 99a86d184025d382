/* The results of the wgmma kernels, on the CPU. tests/gpu/tensorcore.c checks them on a GPU. */
#include "compiler/codegen/wgmma/wgmma.h"
#include "tests/support/family_checks.h"

#include <fnmatch.h>

/* A step, and a pattern for the name of the variant that it is here for. */
struct variant_case {
    const char *variant;
    struct tensor_case given;
};

/* batch, inputs, outputs, size, window, stride, pad, groups, dilation; or batch, m, n, k, a transposed, b
 * transposed. With so few multiprocessors, blocks take several tiles and pipelines wrap around. */
static const struct variant_case forward_cases[] = {
    {"* 2x1 groups, patch *x15",
     {WITH_BIAS | WITH_RESIDUAL | WITH_RELU | WITH_NAN,
      {3, 72, 88, 11, 3, 1, 1, .extra_width = 4, .x_gap = 8, .y_gap = 16},
      .multiprocessors = 2}},
    {"wgmma 256c *, gathered, shared weights",
     {WITH_BF16 | WITH_BIAS | WITH_GELU_TANH,
      {3, 136, 136, 15, 3, 2, 1, .extra_after = 1},
      .multiprocessors = 2}},
    {"wgmma *p x 32c, 2x1 groups, patch *",
     {WITH_BIAS | WITH_RELU, {2, 8, 24, 19, 3, 1, 1, .extra_width = 20}, .multiprocessors = 1}},
    {"wgmma 128c *, 1x2 groups, patch *",
     {WITH_RESIDUAL | WITH_CHANGING_WEIGHTS, {2, 32, 72, 13, 3, 1, 2, 1, 2}, .multiprocessors = 2}},
    {"wgmma *p x *c, 1x2 groups",
     {WITH_PROLOGUE | WITH_BIAS | WITH_RELU | WITH_NAN,
      {3, 168, 104, 13, 1, .x_gap = 24},
      .multiprocessors = 2}},
    {"* 2x1 groups, shared input",
     {WITH_BIAS | WITH_RESIDUAL, .matmul = {1, 333, 200, 904, .gap = 8}, .multiprocessors = 2}},
    {"* 1x1 groups, patch *",
     {WITH_BF16 | WITH_CHANGING_WEIGHTS,
      {2, 40, 72, 9, 3, 1, 1, .extra_after = 1},
      .direction = CONV_DATA,
      .multiprocessors = 1}},
    /* FP8: patches, thin ones, gathered pixels and a matrix. */
    {"*, patch *",
     {WITH_FP8 | WITH_BIAS | WITH_RESIDUAL | WITH_RELU | WITH_NAN,
      {2, 144, 72, 9, 3, 1, 1},
      .multiprocessors = 2}},
    {"*, patch *", {WITH_FP8 | WITH_BIAS, {2, 16, 24, 11, 3, 1, 1}, .multiprocessors = 1}},
    {"*, gathered*", {WITH_FP8, {2, 48, 40, 9, 3, 2, 1, .x_gap = 16}, .multiprocessors = 2}},
    {"*",
     {WITH_FP8 | WITH_BIAS | WITH_GELU_TANH, .matmul = {1, 77, 72, 400, false, true}, .multiprocessors = 2}},
    /* Batches of matmuls, with either layout of the second operands. */
    {"*p x 32c, *",
     {WITH_BIAS | WITH_RESIDUAL | WITH_CHANGING_WEIGHTS, .matmul = {3, 301, 24, 32, false, true},
      .multiprocessors = 2}},
    {"wgmma 64c *", {WITH_BF16, .matmul = {3, 77, 72, 136, .gap = 8}, .multiprocessors = 2}},
    /* Groups: several in a tile, ones that lie across tiles, wide ones, and their data gradients. */
    {"wgmma 64c *, patch *", {WITH_BIAS | WITH_RELU, {2, 136, 136, 9, 3, 1, 1, 17}, .multiprocessors = 3}},
    {"*, gathered*", {WITH_RESIDUAL | WITH_BIAS, {2, 120, 200, 9, 3, 2, 1, 5}, .multiprocessors = 2}},
    {"*", {WITH_BF16, {1, 144, 176, 6, 1, 1, 0, 2}, .multiprocessors = 2}},
    {"*, patch *",
     {WITH_CHANGING_WEIGHTS, {2, 120, 200, 7, 3, 1, 1, 5}, .direction = CONV_DATA, .multiprocessors = 2}},
    /* Strided data gradients: with taps that a phase lacks, with padding beyond its reach, and in groups. */
    {"*, patch *",
     {WITH_CHANGING_WEIGHTS,
      {2, 40, 72, 13, 3, 2, 1, .extra_width = 7},
      .direction = CONV_DATA,
      .multiprocessors = 4}},
    {"*, patch *",
     {WITH_BF16, {2, 72, 24, 10, 2, 3, 1, .x_gap = 8}, .direction = CONV_DATA, .multiprocessors = 2}},
    {"*, patch *", {0, {1, 96, 48, 12, 4, 2, 1, 3}, .direction = CONV_DATA, .multiprocessors = 3}},
};

static const struct variant_case filter_cases[] = {
    {"* patches, 192 x 96, *",
     {WITH_CHANGING_WEIGHTS,
      {3, 72, 88, 11, 3, 1, 2, 1, 2, .x_gap = 8, .y_gap = 16},
      .direction = CONV_FILTER}},
    {"* patches, 64 x 24, *",
     {WITH_BF16 | WITH_CHANGING_WEIGHTS, {16, 8, 40, 23, 3, 1, 1}, .direction = CONV_FILTER}},
    {"* runs, 128 x 64, 1 splits",
     {WITH_BF16 | WITH_CHANGING_WEIGHTS, {3, 40, 136, 17, 3, 2, 1}, .direction = CONV_FILTER}},
    {"* runs, 64 x 128, *",
     {WITH_F32_RESULT | WITH_CHANGING_WEIGHTS, .matmul = {1, 24, 72, 4077, true, .gap = 8},
      .multiprocessors = 2}},
    {"* patches, *", {WITH_CHANGING_WEIGHTS, {2, 136, 136, 9, 3, 1, 1, 34}, .direction = CONV_FILTER}},
    {"* runs, 128 x *", {WITH_CHANGING_WEIGHTS, {2, 88, 152, 9, 3, 2, 1, 8}, .direction = CONV_FILTER}},
};

/* Runs the first variant that matches, or every variant if MPC_TEST_ALL is set. */
static void check_cases(const struct kernel_family *family, const struct variant_case *cases, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        struct arena arena = {0};
        const struct tensor_case *given = &cases[i].given;
        struct plan_step step = tensor_case_step(*given);
        struct target target = {90, .multiprocessors = given->multiprocessors ? given->multiprocessors : 132};
        struct tensor_kernels kernels = offers(family, &step, target, &arena);
        bool matched = false;
        for (size_t j = 0; j < kernels.list.count; j++) {
            bool is_wanted = !matched && !fnmatch(cases[i].variant, kernels.list.items[j].name, 0);
            if (is_wanted || getenv("MPC_TEST_ALL"))
                check_kernel(*given, i, &kernels.list.items[j], &arena);
            matched |= is_wanted;
        }
        if (!matched)
            fail_msg("case %zu is offered no %s", i, cases[i].variant);
        arena_release(&arena);
    }
}

static void convolutions_and_gemms_match_the_host_device(void **state)
{
    (void)state;
    check_cases(&wgmma_family, forward_cases, COUNT_OF(forward_cases));
}

static void filter_gradients_match_the_host_device(void **state)
{
    (void)state;
    check_cases(&wgmma_filter_family, filter_cases, COUNT_OF(filter_cases));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(convolutions_and_gemms_match_the_host_device),
        cmocka_unit_test(filter_gradients_match_the_host_device),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
