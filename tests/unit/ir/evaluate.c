/* Known answers of the reference evaluator, and sample inputs. test_reference.py compares with PyTorch. */
#include "ir/reference/evaluate.h"
#include "ir/build.h"
#include "ir/sample.h"
#include "tests/unit/graph_text.h"

#include <math.h>

/* The last node of `text` must have the value of the constant that `expected` describes. */
static void assert_gives(const char *text, const char *expected)
{
    struct text whole = {0};
    text_format(&whole, "%s\nexpected = constant %s", text, expected);
    struct graph *graph = parse_graph(text_string(&whole));
    struct node **last = graph->nodes.items + graph->nodes.count - 2;
    assert_string_equal(type_name(&last[0]->type).text, type_name(&last[1]->type).text);
    graph_add_output(graph, "y", last[0]);
    struct tensor result, *wanted = &last[1]->attributes.constant.value;
    assert_true(evaluate_graph(graph, NULL, &result, NULL, NULL, &(struct diag){0}));
    bool equal = tensor_relative_error(&result, wanted) <= 1e-14;
    for (int64_t i = 0; result.type.dtype == DTYPE_I64 && i < type_count(&result.type); i++)
        equal &= tensor_integer_at(&result, i) == tensor_integer_at(wanted, i);
    if (!equal)
        fail_msg("%s\nstarts with %.17g, but should be %s", text, tensor_float_at(&result, 0), expected);
    free(result.data);
    graph_destroy(graph);
    text_release(&whole);
}

static void knows_every_elementwise_operation(void **state)
{
    (void)state;
    for (int op = 0; op < OP_COUNT && op_table[op].class == CLASS_ELEMENTWISE; op++) {
        int n_types = 0;
        for (int dtype = 0; dtype < DTYPE_COUNT; dtype++) {
            struct graph *graph = graph_create();
            struct node *one = build_scalar(graph, dtype, 1), *operands[] = {one, one, one};
            if (op == OP_QUANTIZE)
                operands[1] = build_scalar(graph, DTYPE_F32, 1);
            struct node *node = graph_add(graph, op, operands, op_table[op].min_inputs, NULL, &one->type);
            n_types += node != NULL;
            assert_true(evaluate_graph(graph, NULL, NULL, NULL, NULL, &(struct diag){0}));
            graph_destroy(graph);
        }
        assert_true(n_types > 0);
    }
}

static void only_casts_round(void **state)
{
    (void)state;
    assert_gives("x = constant f16[2] value=[0.1, 60000]\ny = add(x, x)", "f16[2] value=[0.2, 120000]");
    assert_gives("x = constant f32[3] value=[2049, 2051, 1e5]\ny = cast(x) f16[3]",
                 "f16[3] value=[2048, 2052, inf]");
    assert_gives("x = constant f32[3] value=[-1.9, nan, 257]\ny = cast(x) u8[3]", "u8[3] value=[255, 0, 1]");
    assert_gives("x = constant f32[3] value=[0.5, 0, nan]\ny = cast(x) bool[3]", "bool[3] value=[1, 0, 1]");
    assert_gives("x = constant bf16[1024] value=1\ny = reduce_sum(x) axes=[0]", "bf16[1] value=1024");
    assert_gives(
        "x = constant f16[300, 300] value=2\ns = reduce_sum(x) axes=[0, 1]\nn = constant f16[] value=90000\n"
        "y = div(s, n)",
        "f16[1, 1] value=2");
    assert_gives("x = constant f16[70000] value=0\ny = softmax(x) axis=0",
                 "f16[70000] value=1.4285714285714286e-5");
}

#define QUANTIZE(values, type)                                                                               \
    "x = constant f32[6] value=" values "\ns = constant f32[] value=0.5\nz = constant i8[] value=0\n"        \
    "y = quantize(x, s, z) " type

static void quantizing_rounds_to_even_and_saturates(void **state)
{
    (void)state;
    assert_gives(QUANTIZE("[0.25, 0.75, -1.25, 3.9, -inf, nan]", "i4[6]"),
                 "i4[6] value=[0, 2, -2, 7, -8, -8]");
    assert_gives(QUANTIZE("[8.5, 9.5, 0.00048828125, 0.00146484375, 240, -inf]", "e4m3[6]"),
                 "e4m3[6] value=[16, 20, 0, 0.00390625, 448, -448]");
    assert_gives("q = constant u4[2] value=[0, 15]\ns = constant f32[] value=0.5\nz = constant u4[] value=8\n"
                 "y = dequantize(q, s, z)",
                 "f32[2] value=[-4, 3.5]");
}

static void norms_keep_their_range(void **state)
{
    (void)state;
    assert_gives("x = constant f16[8] value=[300, -300, 300, -300, 300, -300, 300, -300]\n"
                 "y = normalize(x) axes=[0] centered",
                 "f16[8] value=[1, -1, 1, -1, 1, -1, 1, -1]");
    assert_gives("x = constant f16[77] value=0.1\ny = normalize(x) axes=[0] centered epsilon=1e-12",
                 "f16[77] value=0");
}

#define ATTEND(bias)                                                                                         \
    "q = constant f32[1, 1, 2, 1] value=0\nk = constant f32[1, 1, 4, 1] value=0\n"                           \
    "v = constant f32[1, 1, 4, 1] value=[1, 2, 3, 6]\nb = constant f32[2, 4] value=" bias                    \
    "\ny = attention(q, k, v, b)"

static void masks_hide_keys(void **state)
{
    (void)state;
    assert_gives(ATTEND("[0, 0, -1e4, -1e4, 0, 0, -3.4028235e38, -inf]"), "f32[1, 1, 2, 1] value=1.5");
    assert_gives(ATTEND("[0, 0, -1e9, -1e9, -3.4e38, -3.4e38, -3.4e38, -3.4e38]"),
                 "f32[1, 1, 2, 1] value=[1.5, 3]");
    assert_gives(ATTEND("[-inf, -inf, -inf, -inf, 0, 0, -inf, -inf]"), "f32[1, 1, 2, 1] value=[0, 1.5]");
    assert_gives("x = constant f32[2] value=-inf\ny = softmax(x) axis=0", "f32[2] value=nan");
}

static void padding_takes_no_part_in_windows(void **state)
{
    (void)state;
    assert_gives("x = constant f32[5] value=[1, 2, 3, 4, 5]\ny = window_max(x) size=[2] stride=[2] "
                 "before=[1] after=[1]",
                 "f32[3] value=[1, 3, 5]");
    assert_gives("x = constant f32[6] value=[1, 2, 3, 4, 5, 6]\ny = window_sum(x) size=[3] stride=[2] "
                 "before=[1] after=[2]",
                 "f32[4] value=[3, 9, 15, 6]");
    assert_gives("x = constant f32[4] value=[-1, -2, -3, -4]\np = pad(x) before=[1] after=[1]\n"
                 "y = window_max(p) size=[2] stride=[2]",
                 "f32[3] value=[0, -2, 0]");
    assert_gives("x = constant i8[4] value=[-1, -2, -3, -4]\ny = window_max(x) size=[2] stride=[2] "
                 "before=[1] after=[3]",
                 "i8[4] value=[-1, -2, -4, -128]");
}

static void nan_is_kept(void **state)
{
    (void)state;
    assert_gives("x = constant f32[3] value=[nan, -1, 2]\ny = relu(x)", "f32[3] value=[nan, 0, 2]");
    assert_gives("a = constant f32[2] value=[nan, 1]\nb = constant f32[2] value=[1, nan]\ny = maximum(a, b)",
                 "f32[2] value=nan");
    assert_gives("a = constant f32[2, 1] value=[nan, inf]\nb = constant f32[1, 1] value=0\ny = matmul(a, b) "
                 "activation=relu",
                 "f32[2, 1] value=nan");
}

#define PAIRS                                                                                                \
    "a = constant i64[5] value=[7, -7, 7, -9223372036854775808, 3]\nb = constant i64[5] value=[2, 2, 0, "    \
    "-1, 3]\n"

static void integers_are_exact_and_wrap(void **state)
{
    (void)state;
    assert_gives(PAIRS "y = div(a, b)", "i64[5] value=[3, -3, 0, -9223372036854775808, 1]");
    assert_gives(PAIRS "y = rem(a, b)", "i64[5] value=[1, -1, 0, 0, 0]");
    assert_gives(PAIRS "y = add(a, b)", "i64[5] value=[9, -5, 7, 9223372036854775807, 6]");
    assert_gives(PAIRS "y = sub(a, b)", "i64[5] value=[5, -9, 7, -9223372036854775807, 0]");
    assert_gives(PAIRS "y = xor(a, b)", "i64[5] value=[5, -5, 7, 9223372036854775807, 0]");
    assert_gives(PAIRS "c = less(a, b)\ny = where(c, b, a)", "i64[5] value=[7, 2, 7, -1, 3]");
    assert_gives(PAIRS "y = reduce_min(a) axes=[0]", "i64[1] value=-9223372036854775808");
    assert_gives("x = constant i8[2] value=[100, -128]\ny = add(x, x)", "i8[2] value=[-56, 0]");
    assert_gives("x = constant u8[3] value=200\ny = cumsum(x) axis=0", "u8[3] value=[200, 144, 88]");
    assert_gives("ids = constant i64[6] value=[0, 7, 9, 2, 1, 1]\none = constant i64[] value=1\nn = "
                 "not_equal(ids, one)\n"
                 "m = cast(n) i64[6]\nc = cumsum(m) axis=0\np = mul(c, m)\ny = add(p, one)",
                 "i64[6] value=[2, 3, 4, 5, 1, 1]");
}

#define GRID "x = constant i32[2, 3] value=[0, 1, 2, 3, 4, 5]\n"

static void elements_move(void **state)
{
    (void)state;
    assert_gives("y = iota f32[2, 3] axis=0", "f32[2, 3] value=[0, 0, 0, 1, 1, 1]");
    assert_gives(GRID "t = transpose(x) axes=[1, 0]\ny = reshape(t) i32[6]",
                 "i32[6] value=[0, 3, 1, 4, 2, 5]");
    assert_gives(GRID "y = slice(x) i32[1, 2] start=[1, 2] step=[9223372036854775807, -2]",
                 "i32[1, 2] value=[5, 3]");
    assert_gives(GRID
                 "s = slice(x) i32[2, 1] start=[0, 1]\nb = broadcast(s) i32[2, 2]\ny = reshape(b) i32[4]",
                 "i32[4] value=[1, 1, 4, 4]");
    assert_gives(GRID "y = pad(x) before=[0, 1] value=-9", "i32[2, 4] value=[-9, 0, 1, 2, -9, 3, 4, 5]");
    assert_gives(GRID
                 "t = transpose(x) axes=[1, 0]\ni = constant u8[2] value=[2, 0]\ny = gather(t, i) axis=0",
                 "i32[2, 2] value=[2, 5, 0, 3]");
}

#define EMPTY "e = constant f32[2, 0]\n"

static void empty_tensors_give_identities(void **state)
{
    (void)state;
    assert_gives(EMPTY "y = reduce_sum(e) axes=[1]", "f32[2, 1] value=0");
    assert_gives(EMPTY "y = reduce_product(e) axes=[0, 1]", "f32[1, 1] value=1");
    assert_gives(EMPTY "y = softmax(e) axis=1", "f32[2, 0]");
    assert_gives(EMPTY "y = reshape(e) f32[0, 5]", "f32[0, 5]");
    assert_gives(EMPTY "p = pad(e) after=[0, 1] value=4\ny = concat(e, p, e) axis=1", "f32[2, 1] value=4");
    assert_gives(EMPTY "y = window_max(e) before=[0, 1]", "f32[2, 1] value=-inf");
    assert_gives("q = constant f32[1, 1, 2, 3]\nk = constant f32[1, 1, 0, 3]\ny = attention(q, k, k)",
                 "f32[1, 1, 2, 3] value=0");
}

static void bad_indices_name_their_input(void **state)
{
    (void)state;
    struct graph *graph =
        parse_graph("table = constant f32[5, 2]\nids = input i64[2]\nflat = reshape(ids) i64[1, 2]\n"
                    "n = neg(table)\ny = gather(n, flat) axis=0\noutput y = y");
    int64_t ids[][2] = {{4, 5}, {-1, 0}};
    const char *messages[] = {
        "test.ir:5:5: error: index 5 from input 'ids' is out of range: it must be from 0 to 4",
        "index -1 from input 'ids'", "input 'ids' must be i64[2], not i64[1]"};
    for (int i = 0; i < 3; i++) {
        struct diag diag = {0};
        struct tensor input = tensor_wrap(&(struct type){DTYPE_I64, 1, {i < 2 ? 2 : 1}}, ids[i % 2]), output;
        assert_false(evaluate_graph(graph, &input, &output, NULL, NULL, &diag));
        assert_contains(text_string(&diag.error), messages[i]);
        diag_clear(&diag);
    }
    graph_destroy(graph);
}

static void record_data(void *context, const struct node *node, const struct tensor *value)
{
    ((uintptr_t *)context)[node->id] = (uintptr_t)value->data;
}

static void views_share_data_and_outputs_do_not(void **state)
{
    (void)state;
    struct graph *graph =
        parse_graph("x = constant f32[4, 6] value=2\nn = neg(x)\nt = transpose(n) axes=[1, 0]\n"
                    "r = reshape(t) f32[3, 2, 1, 4]\ny = mul(r, r)\nflat = reshape(t) f32[24]\n"
                    "output a = y\noutput b = y\noutput c = x\noutput d = r\noutput e = flat");
    uintptr_t data[6] = {0};
    struct tensor outputs[5];
    const double last_values[] = {4, 4, 2, -2, -2};
    assert_true(evaluate_graph(graph, NULL, outputs, record_data, data, &(struct diag){0}));
    assert_true(data[1] && data[2] == data[1] && data[3] == data[1] && data[5] != data[1]);
    for (int i = 0; i < 5; i++) {
        assert_true(tensor_is_packed(&outputs[i]) && outputs[i].type.dtype == DTYPE_F64);
        assert_true(tensor_float_at(&outputs[i], 23) == last_values[i]);
        free(outputs[i].data);
    }
    graph_destroy(graph);
}

static struct tensor sample_of(struct graph *graph, size_t input, uint64_t seed)
{
    struct tensor sample;
    assert_true(sample_input(graph, graph->inputs.items[input], seed, &sample, &(struct diag){0}));
    arena_adopt(&graph->arena, sample.data, free);
    return sample;
}

static void samples_suit_their_use(void **state)
{
    (void)state;
    struct graph *graph = parse_graph(
        "x = input f16[50, 100]\nids = input i32[50, 30]\nshifted = input i64[900]\nmask = input i64[50, "
        "30]\n"
        "big = constant f32[40]\nsmall = constant f32[31]\n"
        "wide = cast(ids) i64[50, 30]\na = gather(big, wide) axis=0\nb = gather(small, ids) axis=0\n"
        "two = constant i64[] value=2\nsum = add(two, shifted)\nc = gather(big, sum) axis=0\n"
        "positions = cumsum(mask) axis=1\nd = gather(small, positions) axis=0");
    struct tensor samples[4], again = sample_of(graph, 0, 7), other = sample_of(graph, 0, 8);
    for (size_t i = 0; i < 4; i++)
        samples[i] = sample_of(graph, i, 7);
    assert_true(evaluate_graph(graph, samples, NULL, NULL, NULL, &(struct diag){0}));
    assert_true(fabs(tensor_range(samples).rms - 1) < 0.05);
    assert_true(tensor_relative_error(&again, samples) == 0 && tensor_relative_error(&other, samples) > 1);
    assert_true(tensor_range(&samples[1]).largest == 30 && tensor_range(&samples[2]).largest == 37);
    const int64_t *mask = samples[3].data;
    int64_t ones = 0;
    for (int i = 0; i < 50 * 30; i++) {
        assert_in_range(mask[i], i % 30 < 20, i % 30 ? mask[i - 1] : 1);
        ones += mask[i];
    }
    assert_in_range(ones, 50 * 22, 50 * 28);
    assert_int_equal(mask[29], 0);
    graph_destroy(graph);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(knows_every_elementwise_operation),
        cmocka_unit_test(only_casts_round),
        cmocka_unit_test(quantizing_rounds_to_even_and_saturates),
        cmocka_unit_test(norms_keep_their_range),
        cmocka_unit_test(masks_hide_keys),
        cmocka_unit_test(padding_takes_no_part_in_windows),
        cmocka_unit_test(nan_is_kept),
        cmocka_unit_test(integers_are_exact_and_wrap),
        cmocka_unit_test(elements_move),
        cmocka_unit_test(empty_tensors_give_identities),
        cmocka_unit_test(bad_indices_name_their_input),
        cmocka_unit_test(views_share_data_and_outputs_do_not),
        cmocka_unit_test(samples_suit_their_use),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
