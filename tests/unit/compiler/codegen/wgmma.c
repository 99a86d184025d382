/* The wgmma families' launches, and that their kernels compile. wgmma_results.c checks what they compute. */
#include "compiler/codegen/wgmma/wgmma.h"

#include "base/random.h"
#include "compiler/select/operands.h"
#include "tests/support/contraction_steps.h"
#include "tests/unit/scratch.h"

enum { MOST_SHARED_BYTES = 227 * 1024 };

static const struct target hopper = {90, .multiprocessors = 132};

static struct tensor_kernels offers(const struct plan_step *step, const struct target *target)
{
    struct tensor_kernels kernels = {0};
    wgmma_family.offer(step, target, &fitted_costs, &arena, &kernels);
    wgmma_filter_family.offer(step, target, &fitted_costs, &arena, &kernels);
    arena_adopt(&arena, kernels.list.items, free);
    return kernels;
}

/* The driver's rules, and that TMA can reach nothing outside the operand. */
static void assert_sound_map(const struct tensor_map *map, const struct contraction_operands *operands)
{
    assert_in_range(map->operand, 0, operands->count - 1);
    int64_t end = map->offset_bytes + map->dims[0] * map->element_bytes;
    for (int i = 1; i < map->rank; i++) {
        assert_true(map->dims[i] > 0 && map->stride_bytes[i] > 0 && map->stride_bytes[i] % 16 == 0);
        end += (map->dims[i] - 1) * map->stride_bytes[i];
    }
    assert_int_equal(end, contraction_operand_bytes(operands, (int)map->operand));
    for (int i = 0; i < (map->im2col ? 2 : map->rank); i++)
        assert_in_range(map->box[i], 1, 256);
    assert_int_equal(map->box[0] * map->element_bytes, MAX(map->swizzle_bytes, 16));
}

static size_t assert_sound_offers(const struct plan_step *step, const struct target *target)
{
    struct contraction_operands operands = contraction_operands(step);
    struct tensor_kernels kernels = offers(step, target);
    for (size_t i = 0; i < kernels.list.count; i++) {
        const struct generated_launch *launch = &kernels.list.items[i].launch;
        assert_true(launch->blocks > 0 && launch->blocks % MAX(launch->cluster, 1) == 0);
        assert_in_range(launch->shared_bytes, 1, MOST_SHARED_BYTES);
        assert_int_equal(launch->finish_blocks > 0, launch->workspace_bytes > 0);
        for (int k = 0; k < launch->n_maps; k++)
            assert_sound_map(&launch->maps[k], &operands);
        for (size_t other = 0; other < i; other++)
            assert_string_not_equal(kernels.list.items[i].name, kernels.list.items[other].name);
    }
    return kernels.list.count;
}

static int64_t draw(int64_t least, int64_t most)
{
    static uint64_t count;
    return least + (int64_t)(random_bits(7, count++) % (uint64_t)(most - least + 1));
}

static void every_aligned_convolution_gets_sound_launches(void **state)
{
    (void)state;
    for (int i = 0; i < 300; i++) {
        enum conv_direction direction = (enum conv_direction)(i % 3);
        int64_t window = draw(1, 5), dilation = draw(1, 2);
        struct conv_shape shape = {draw(1, 9),
                                   8 * draw(1, i % 2 ? 4 : 70),
                                   8 * draw(1, 70),
                                   draw(9, 70),
                                   window,
                                   direction == CONV_DATA && dilation > 1 ? 1 : draw(1, 3),
                                   draw(0, window / 2),
                                   .dilation = dilation,
                                   .extra_width = draw(0, 200),
                                   .x_gap = 8 * draw(0, 1),
                                   .y_gap = 8 * draw(0, 1)};
        struct plan_step step = conv_step(shape, direction, MATH_FP16, i % 6 ? BARE : RESIDUAL_RELU);
        assert_true(assert_sound_offers(&step, &(struct target){90, .multiprocessors = (int)draw(1, 132)}));
    }
}

static void refuses_what_it_cannot_run(void **state)
{
    (void)state;
    struct plan_step steps[] = {
        conv_step((struct conv_shape){2, 64, 64, 9, 3, 1, 1}, CONV_FORWARD, MATH_TF32, BARE),
        conv_step((struct conv_shape){2, 60, 64, 9, 3, 1, 1}, CONV_FORWARD, MATH_FP16, BARE),
        conv_step((struct conv_shape){2, 64, 64, 9, 3, 1, 1, .y_gap = 4}, CONV_FORWARD, MATH_FP16, BARE),
        conv_step((struct conv_shape){2, 64, 64, 9, 3, 1, 1, 16}, CONV_FORWARD, MATH_FP16, BARE),
        conv_step((struct conv_shape){2, 64, 64, 8, 3, 1, 1, .channels_first = true}, CONV_FORWARD, MATH_FP16,
                  BARE),
        conv_step((struct conv_shape){2, 64, 64, 9, 3, 2, 1, 1, 2}, CONV_DATA, MATH_FP16, BARE),
        matmul_step((struct matmul_shape){3, 64, 64, 64, true}, MATH_FP16, BARE),
        matmul_step((struct matmul_shape){1, 64, 64, 64, true, true}, MATH_FP16, BARE),
        matmul_step((struct matmul_shape){1, 64, 64, 64, true}, MATH_FP16, BIAS),
    };
    for (size_t i = 0; i < COUNT_OF(steps); i++)
        assert_int_equal(offers(&steps[i], &hopper).list.count, 0);

    struct plan_step padded =
        conv_step((struct conv_shape){2, 64, 64, 9, 3, 1, 1}, CONV_FORWARD, MATH_FP16, BARE);
    assert_true(offers(&padded, &hopper).list.count);
    assert_int_equal(offers(&padded, &(struct target){100, .multiprocessors = 148}).list.count, 0);
    padded.conv.has_prologue = true;
    assert_int_equal(offers(&padded, &hopper).list.count, 0);
}

/* The sources assert that their pipelines fit the launch's shared memory. */
static void each_form_compiles(void **state)
{
    (void)state;
    struct plan_step steps[] = {
        conv_step((struct conv_shape){16, 256, 256, 14, 3, 1, 1}, CONV_FORWARD, MATH_FP16, RESIDUAL_RELU),
        conv_step((struct conv_shape){16, 104, 128, 28, 1, .x_gap = 8}, CONV_FORWARD, MATH_BF16, BIAS_RELU),
        conv_step((struct conv_shape){4, 8, 64, 33, 3, 1, 1}, CONV_FORWARD, MATH_FP16, BIAS_GELU),
        conv_step((struct conv_shape){4, 72, 40, 33, 3, 2, 1}, CONV_FILTER, MATH_BF16, BARE),
        matmul_step((struct matmul_shape){1, 999, 520, 264}, MATH_BF16, BARE),
    };
    steps[1].conv.has_prologue = true;
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        assert_true(assert_sound_offers(&steps[i], &hopper));
        const struct tensor_kernel *kernel = offers(&steps[i], &hopper).list.items;
        struct plan_module module;
        assert_succeeds(tensor_kernel_compile(kernel, &hopper, &arena, &module, &diag));
        assert_true(module.cubin.size > 0 && module.ptx.size == 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(every_aligned_convolution_gets_sound_launches),
        SCRATCH_TEST(refuses_what_it_cannot_run),
        SCRATCH_TEST(each_form_compiles),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
