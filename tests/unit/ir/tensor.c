#include "ir/tensor/tensor.h"
#include "base/memory.h"
#include "base/random.h"
#include "ir/tensor/convert.h"

#include <math.h>
#include <setjmp.h>
#include <stdlib.h>

#include <cmocka.h>

#define VECTOR(dtype, values) tensor_wrap(&(struct type){dtype, 1, {COUNT_OF(values)}}, values)

/* In a run long enough for the vector code, with a rest for the portable code. */
static uint16_t narrowed(enum dtype dtype, double value)
{
    double from[9];
    uint16_t to[9];
    for (size_t i = 0; i < COUNT_OF(from); i++)
        from[i] = value;
    convert_elements(dtype, to, DTYPE_F64, from, COUNT_OF(from));
    assert_int_equal(to[0], to[8]);
    return to[0];
}

static double widened(enum dtype dtype, uint16_t bits)
{
    uint16_t from[9] = {bits, [8] = bits};
    double to[9];
    convert_elements(DTYPE_F64, to, dtype, from, COUNT_OF(from));
    assert_true(to[0] == to[8] || (isnan(to[0]) && isnan(to[8])));
    return to[0];
}

/* A double next to a tie would become the tie itself if it were first rounded to a float. */
static void check_every_value(enum dtype dtype, uint16_t infinity, double past_largest)
{
    for (uint16_t bits = 0; bits < infinity; bits++) {
        double value = widened(dtype, bits);
        double tie = (value + (bits + 1 < infinity ? widened(dtype, bits + 1) : past_largest)) / 2;
        assert_int_equal(narrowed(dtype, value), bits);
        assert_int_equal(narrowed(dtype, -value), bits | 0x8000);
        assert_int_equal(narrowed(dtype, nextafter(tie, 0)), bits);
        assert_int_equal(narrowed(dtype, tie), bits + (bits & 1));
        assert_int_equal(narrowed(dtype, nextafter(tie, INFINITY)), bits + 1);
    }
    assert_int_equal(narrowed(dtype, 1e300), infinity);
    assert_int_equal(narrowed(dtype, 1e-300), 0);
    assert_true(widened(dtype, narrowed(dtype, -INFINITY)) == -INFINITY);
    assert_true(isnan(widened(dtype, narrowed(dtype, NAN))));
}

static void halves_round_to_nearest_even(void **state)
{
    (void)state;
    assert_true(widened(DTYPE_F16, 0x3C00) == 1 && widened(DTYPE_F16, 0x7BFF) == 65504 &&
                widened(DTYPE_F16, 1) == 0x1p-24);
    assert_true(widened(DTYPE_BF16, 0x3F80) == 1 && widened(DTYPE_BF16, 1) == 0x1p-133);
    check_every_value(DTYPE_F16, 0x7C00, 0x1p16);
    check_every_value(DTYPE_BF16, 0x7F80, 0x1p128);
    int64_t above_tie = (INT64_C(257) << 52) + 1;
    uint16_t bits;
    convert_elements(DTYPE_BF16, &bits, DTYPE_I64, &above_tie, 1);
    assert_true(widened(DTYPE_BF16, bits) == 258 * 0x1p52);
}

static void floats_become_integers(void **state)
{
    (void)state;
    double values[] = {2.9, -2.9, 0.5, NAN, INFINITY, -1e300, 300, -0.0};
    int64_t wide[8];
    int8_t narrow[8];
    uint8_t truths[8];
    convert_elements(DTYPE_I64, wide, DTYPE_F64, values, 8);
    convert_elements(DTYPE_I8, narrow, DTYPE_F64, values, 8);
    convert_elements(DTYPE_BOOL, truths, DTYPE_F64, values, 8);
    assert_memory_equal(wide, ((int64_t[]){2, -2, 0, 0, INT64_MAX, INT64_MIN, 300, 0}), sizeof wide);
    assert_memory_equal(narrow, ((int8_t[]){2, -2, 0, 0, -1, 0, 44, 0}), sizeof narrow);
    assert_memory_equal(truths, ((uint8_t[]){1, 1, 1, 1, 1, 1, 1, 0}), sizeof truths);
    convert_elements(DTYPE_BOOL, truths, DTYPE_I64, (int64_t[]){256, 0}, 2);
    assert_memory_equal(truths, ((uint8_t[]){1, 0}), 2);
}

static int64_t draw(int64_t choices)
{
    static uint64_t index;
    return (int64_t)(random_bits(1, index++) % (uint64_t)choices);
}

/* Any axis order, with gaps, reversed axes and perhaps repeats, over zeros in the arena. */
static struct tensor scattered(struct arena *arena, struct type type, enum dtype dtype, bool may_repeat)
{
    struct tensor tensor = {.type = type};
    tensor.type.dtype = dtype;
    int order[MAX_RANK] = {0};
    for (int i = 0; i < type.rank; i++) {
        int64_t place = draw(i + 1);
        order[i] = order[place];
        order[place] = i;
    }
    int64_t size = 1, origin = 0;
    for (int i = 0; i < type.rank; i++) {
        int64_t stride = size * (draw(5) ? 1 : 2), extent = MAX(type.dims[order[i]], 1),
                sign = draw(5) ? 1 : -1;
        if (may_repeat && !draw(5))
            continue;
        tensor.strides[order[i]] = sign * stride;
        origin += sign < 0 ? stride * (extent - 1) : 0;
        size = stride * extent;
    }
    tensor.data = arena_allocate(arena, (size_t)size, dtype_size(dtype));
    tensor.data = tensor_address(&tensor, origin);
    return tensor;
}

static void check_copy(struct type type, enum dtype to_dtype, enum dtype from_dtype)
{
    struct arena arena = {0};
    struct tensor to = scattered(&arena, type, to_dtype, false),
                  from = scattered(&arena, type, from_dtype, true);
    for (int64_t i = 0; i < type_count(&type); i++)
        convert_elements(from_dtype, tensor_address(&from, tensor_offset(&from, i)), DTYPE_I64,
                         &(int64_t){draw(dtype_is_public(to_dtype) && dtype_is_public(from_dtype) ? 128 : 8)},
                         1);
    tensor_copy(&to, &from);
    int64_t wrong = 0;
    for (int64_t i = 0; i < type_count(&type); i++) {
        int64_t value = tensor_integer_at(&from, i);
        wrong += tensor_float_at(&to, i) != (double)(to_dtype == DTYPE_BOOL ? value != 0 : value);
    }
    assert_int_equal(wrong, 0);
    arena_release(&arena);
}

static void copies_between_any_strides_and_types(void **state)
{
    (void)state;
    const struct type shapes[] = {{0, 0},           {0, 1, {2500}},        {0, 2, {3, 0}},
                                  {0, 2, {70, 67}}, {0, 4, {5, 66, 3, 3}}, {0, 8, {2, 1, 3, 2, 2, 1, 2, 3}}};
    for (int pair = 0; pair < DTYPE_COUNT * DTYPE_COUNT; pair++)
        for (size_t i = 0; i < COUNT_OF(shapes); i++)
            check_copy(shapes[i], pair / DTYPE_COUNT, pair % DTYPE_COUNT);
    for (int i = 0; i < 3; i++)
        check_copy((struct type){0, 3, {3, 301, 299}}, DTYPE_F16, DTYPE_F32);
}

static void range_skips_what_is_not_finite(void **state)
{
    (void)state;
    float values[16] = {3, -4, 0, NAN, -INFINITY, 0.5f};
    struct tensor tensor = VECTOR(DTYPE_F32, values);
    struct tensor_range range = tensor_range(&tensor);
    assert_true(range.largest == 4 && range.smallest == 0.5 && range.has_nan && range.has_infinity);
    assert_true(fabs(range.rms - sqrt(25.25 / 14)) < 1e-15);
    values[3] = values[4] = 0;
    range = tensor_range(&tensor);
    assert_true(range.largest == 4 && range.smallest == 0.5 && !range.has_nan && !range.has_infinity);
    assert_true(fabs(range.rms - sqrt(25.25 / 16)) < 1e-15);
    tensor = tensor_slice(&tensor, 0, 8, 8);
    range = tensor_range(&tensor);
    assert_true(range.largest == 0 && range.smallest == 0 && range.rms == 0);
}

static void range_holds_at_any_scale_and_size(void **state)
{
    (void)state;
    struct tensor tensor;
    assert_true(tensor_allocate(&tensor, &(struct type){DTYPE_F64, 1, {300001}}, &(struct diag){0}));
    for (int exponent = -900; exponent <= 900; exponent += 900) {
        double size = ldexp(1, exponent);
        tensor_fill(&tensor, -size);
        ((double *)tensor.data)[200000] = 2 * size;
        struct tensor_range range = tensor_range(&tensor);
        assert_true(range.largest == 2 * size && range.smallest == size);
        assert_true(fabs(range.rms / size - sqrt(300004.0 / 300001)) < 1e-12);
    }
    free(tensor.data);
}

static double error_of(double a, double b, double expected_a, double expected_b)
{
    double values[] = {a, b}, expected[] = {expected_a, expected_b};
    struct tensor value = VECTOR(DTYPE_F64, values), reference = VECTOR(DTYPE_F64, expected);
    return tensor_relative_error(&value, &reference);
}

static void relative_error_minds_special_values(void **state)
{
    (void)state;
    assert_true(fabs(error_of(3, 5, 3, 4) - 0.2) < 1e-15);
    assert_true(fabs(error_of(3e200, 5e200, 3e200, 4e200) - 0.2) < 1e-15);
    assert_true(error_of(3, 4, 0, 0) == 5);
    assert_true(error_of(NAN, 3, NAN, 2) == 0.5 && error_of(INFINITY, 3, INFINITY, 2) == 0.5);
    assert_true(error_of(NAN, 2, 1, 2) == INFINITY && error_of(1, 2, NAN, 2) == INFINITY);
    assert_true(error_of(-INFINITY, 2, INFINITY, 2) == INFINITY);
}

static void types_promote_and_have_limits(void **state)
{
    (void)state;
    assert_int_equal(dtype_promote(DTYPE_F16, DTYPE_BF16), DTYPE_F32);
    assert_int_equal(dtype_promote(DTYPE_I64, DTYPE_F16), DTYPE_F16);
    assert_int_equal(dtype_promote(DTYPE_U8, DTYPE_I8), DTYPE_I16);
    assert_int_equal(dtype_promote(DTYPE_BOOL, DTYPE_U8), DTYPE_U8);
    assert_true(type_is_valid(&(struct type){DTYPE_F32, 2, {MAX_ELEMENTS, 1}}));
    assert_false(type_is_valid(&(struct type){DTYPE_F32, 2, {1 << 16, 1 << 15}}));
    assert_false(type_is_valid(&(struct type){DTYPE_F32, 3, {0, 1 << 16, 1 << 16}}));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(halves_round_to_nearest_even),
        cmocka_unit_test(floats_become_integers),
        cmocka_unit_test(copies_between_any_strides_and_types),
        cmocka_unit_test(range_skips_what_is_not_finite),
        cmocka_unit_test(range_holds_at_any_scale_and_size),
        cmocka_unit_test(relative_error_minds_special_values),
        cmocka_unit_test(types_promote_and_have_limits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
