/* Every gradient rule against central differences in float64, and the choices that those cannot see. */
#include "passes/training/autodiff/autodiff.h"
#include "ir/build.h"
#include "ir/reference/evaluate.h"
#include "ir/sample.h"
#include "tests/unit/graph_text.h"

#include <math.h>

enum { MOST = 8 };

static struct diag diag;
static bool is_covered[OP_COUNT];

static void assert_ok(bool ok)
{
    if (!ok)
        fail_msg("%s", text_string(&diag.error));
}

/* Makes the outputs an objective and its gradients by the float inputs. The objective is the sum of the last
 * node, with seeded weights or plain. */
static struct graph *with_gradients(const char *text, bool weighted)
{
    struct graph *graph = parse_graph(text);
    struct node *y = graph->nodes.items[graph->nodes.count - 1];
    if (weighted) {
        struct tensor weights;
        assert_ok(sample_tensor(&y->type, "weights", 0, &weights, &diag));
        arena_adopt(&graph->arena, weights.data, free);
        y = build_binary(graph, OP_MUL, y, build_constant(graph, &weights));
    }
    struct node *objective = build_reduce(graph, OP_REDUCE_SUM, y, (1 << y->type.rank) - 1);
    graph_add_output(graph, "objective", objective);
    for (size_t i = 0; i < graph->inputs.count; i++) {
        struct node *operands[] = {objective, graph->inputs.items[i]};
        graph_add_output(graph, operands[1]->name, graph_add(graph, OP_GRADIENT, operands, 2, NULL, NULL));
    }
    assert_ok(differentiate(graph, &diag) && graph_verify(graph, "differentiate", &diag));
    return graph;
}

static void free_tensors(struct tensor *tensors, size_t count)
{
    for (size_t i = 0; i < count; i++)
        free(tensors[i].data);
}

static double objective_at(const struct graph *graph, const struct tensor *inputs, double *element,
                           double shift)
{
    struct tensor outputs[MOST];
    double before = *element;
    *element += shift;
    assert_ok(evaluate_graph(graph, inputs, outputs, NULL, NULL, &diag));
    *element = before;
    double value = tensor_float_at(outputs, 0);
    free_tensors(outputs, graph->outputs.count);
    return value;
}

static void check_differences(const char *text)
{
    struct graph *graph = parse_graph(text);
    is_covered[graph->nodes.items[graph->nodes.count - 1]->op] = true;
    graph_destroy(graph);
    graph = with_gradients(text, true);
    struct tensor inputs[MOST], outputs[MOST];
    for (size_t i = 0; i < graph->inputs.count; i++)
        assert_ok(sample_input(graph, graph->inputs.items[i], 1, &inputs[i], &diag));
    assert_ok(evaluate_graph(graph, inputs, outputs, NULL, NULL, &diag));
    const double step = 1e-6;
    for (size_t i = 0; i < graph->inputs.count; i++)
        for (int64_t j = 0; j < type_count(&inputs[i].type); j++) {
            double *element = (double *)inputs[i].data + j, found = tensor_float_at(&outputs[1 + i], j);
            double expected =
                (objective_at(graph, inputs, element, step) - objective_at(graph, inputs, element, -step)) /
                (2 * step);
            if (!(fabs(found - expected) <= 1e-6 * (1 + fabs(expected))))
                fail_msg("%s\nelement %d of input %zu: %.9g, not %.9g", text, (int)j, i, found, expected);
        }
    free_tensors(inputs, graph->inputs.count);
    free_tensors(outputs, graph->outputs.count);
    graph_destroy(graph);
}

static void check_each(const char *start, const char *const *endings, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        struct text text = {0};
        text_format(&text, "%s%s", start, endings[i]);
        check_differences(text_string(&text));
        text_release(&text);
    }
}

#define CHECK_EACH(start, ...)                                                                               \
    check_each(start, (const char *[]){__VA_ARGS__}, COUNT_OF(((const char *[]){__VA_ARGS__})))

static void elementwise_rules(void **state)
{
    (void)state;
    CHECK_EACH("x = input f64[3, 4]\np = exp(x)\ny = ", "copy(x)", "cast(x) f64[3, 4]", "neg(x)", "abs(x)",
               "sign(x)", "relu(x)", "floor(x)", "ceil(x)", "round(x)", "sqrt(p)", "rsqrt(p)", "exp(x)",
               "expm1(x)", "log(p)", "log1p(p)", "sin(x)", "cos(x)", "tanh(x)", "erf(x)", "sigmoid(x)",
               "gelu(x)", "gelu_tanh(x)", "mul(x, x)", "sinh(x)", "cosh(x)", "asinh(x)", "erfc(x)");
    CHECK_EACH("x = input f64[3, 4]\ns = sigmoid(x)\np = exp(s)\ny = ", "asin(s)", "acos(s)", "atanh(s)",
               "acosh(p)");
    const char *operands[] = {
        "a = input f64[2, 3, 4]\nb = input f64[2, 3, 4]\np = exp(a)\nc = less(a, b)\ny = ",
        "a = input f64[2, 1, 4]\nb = input f64[1, 3, 1]\np = exp(a)\nc = less(a, b)\ny = ",
        "a = input f64[5]\nb = input f64[]\np = exp(a)\nc = less(a, b)\ny = "};
    for (size_t i = 0; i < COUNT_OF(operands); i++)
        CHECK_EACH(operands[i], "add(a, b)", "sub(a, b)", "mul(a, b)", "div(a, b)", "rem(a, b)", "pow(p, b)",
                   "atan2(a, b)", "copysign(a, b)", "maximum(a, b)", "minimum(a, b)", "where(c, a, b)");
}

static void movement_rules(void **state)
{
    (void)state;
    CHECK_EACH("x = input f64[2, 7, 3]\ni = constant i64[2, 2] value=[1, 6, 1, 0]\n",
               "y = reshape(x) f64[6, 7]", "y = transpose(x) axes=[1, 2, 0]",
               "t = transpose(x) axes=[1, 2, 0]\ny = transpose(t) axes=[0, 2, 1]",
               "y = slice(x) f64[2, 3, 3] start=[0, 2, 0]",
               "y = slice(x) f64[1, 3, 2] start=[1, 1, 0] step=[1, 2, 2]",
               "y = slice(x) f64[2, 2, 3] start=[1, 5, 2] step=[-1, -3, -1]", "y = slice(x) f64[2, 0, 3]",
               "r = reshape(x) f64[14, 1, 3]\ny = broadcast(r) f64[14, 2, 3]",
               "y = pad(x) before=[1, 0, 2] after=[0, 1, 1] value=3",
               "e = exp(x)\ny = concat(x, e, x) axis=1", "y = gather(x, i) axis=1",
               "j = constant i64[7] value=[1, 3, 1, 0, 0, 1, 3]\ny = scatter_add(x, j) f64[2, 4, 3] axis=1",
               "j = constant i64[1, 7, 1] value=[1, 3, 1, -1, 0, 4, 3]\ny = scatter_reduce(x, j) rows=4");
    /* Slices that leave a gap, overlap and cross. */
    check_differences("x = input f64[2, 7, 3]\n"
                      "a = slice(x) f64[2, 2, 3] start=[0, 1, 0]\nb = slice(x) f64[2, 2, 3] start=[0, 4, 0]\n"
                      "c = slice(x) f64[2, 2, 3] start=[0, 5, 0]\nd = slice(x) f64[2, 7, 1]\ne = mul(x, d)\n"
                      "y = concat(a, b, c, e) axis=1");
}

static void reduction_rules(void **state)
{
    (void)state;
    CHECK_EACH("x = input f64[2, 5, 6]\ny = ", "reduce_sum(x) axes=[0, 2]", "reduce_product(x) axes=[1]",
               "reduce_max(x) axes=[1, 2]", "reduce_min(x) axes=[0]", "mean(x) axes=[1]",
               "variance(x) axes=[0, 2]", "cumsum(x) axis=1", "softmax(x) axis=1", "log_softmax(x) axis=2",
               "window_sum(x) size=[1, 3, 2] stride=[1, 2, 3] before=[0, 1, 0] after=[0, 2, 1]",
               "window_max(x) size=[1, 3, 3] stride=[1, 2, 2] before=[0, 1, 1] after=[0, 1, 1]",
               "window_max(x) size=[2, 2, 2] dilation=[1, 2, 3]",
               "window_spread(x) f64[2, 10, 7] size=[1, 2, 2] stride=[1, 2, 1]",
               "normalize(x) axes=[2] centered epsilon=0.01", "normalize(x) axes=[0, 1] epsilon=0.01");
}

static void norms_with_gains(void **state)
{
    (void)state;
    CHECK_EACH(
        "x = input f64[3, 2, 4]\ngain = input f64[1, 2, 1]\nshift = input f64[1, 2, 1]\n",
        "n = normalize(x) axes=[0, 2] centered epsilon=0.01\ns = mul(n, gain)\ny = add(s, shift)",
        "n = normalize(x) axes=[2] centered epsilon=0.01\ns = mul(gain, n)\nt = add(s, shift)\ny = add(t, n)",
        "n = normalize(x) axes=[1] centered epsilon=0.01\ns = mul(n, gain)\ny = add(s, shift)",
        "n = normalize(x) axes=[2] epsilon=0.01\ny = mul(n, gain)",
        "n = normalize(x) axes=[2] centered\nm = normalize(x) axes=[2] centered epsilon=1\ny = mul(n, m)");
    check_differences(
        "x = input f64[3, 2, 4]\ngain = input f64[1, 2, 1]\n"
        "r = reshape(x) f64[3, 8]\nn = normalize(r) axes=[1] centered\nb = reshape(n) f64[3, 2, 4]\n"
        "y = mul(b, gain)");
}

static void contraction_rules(void **state)
{
    (void)state;
#define SWEEP " stride=[2, 1] dilation=[1, 2] before=[1, 0] after=[0, 1] groups=2"
    CHECK_EACH("x = input f64[2, 4, 5, 4]\nw = input f64[2, 2, 3, 2]\nf = input f64[2, 2, 2, 3]\ny = ",
               "conv(x, w)" SWEEP, "conv_data(f, w) f64[2, 4, 5, 4]" SWEEP,
               "conv_filter(x, f) f64[2, 2, 3, 2]" SWEEP);
    CHECK_EACH("a = input f64[2, 3, 4]\n", "b = input f64[4, 5]\ny = matmul(a, b)",
               "w = input f64[5, 4]\nb = transpose(w) axes=[1, 0]\ny = matmul(a, b)",
               "b = input f64[2, 4, 2]\ny = matmul(a, b)",
               "b = transpose(a) axes=[0, 2, 1]\ny = matmul(a, b)");
    CHECK_EACH(
        "q = input f64[2, 2, 3, 2]\nk = input f64[2, 2, 4, 2]\nv = input f64[2, 2, 4, 3]\n"
        "keep = constant f64[2, 2, 3, 4]\nmask = constant f64[2, 1, 1, 4] value=[0, -inf, 1, 0, -inf, -inf, "
        "-inf, -inf]\n",
        "y = attention(q, k, v) scale=0.7", "y = attention(q, k, v, mask) causal",
        "y = attention(q, k, v, keep) keep", "y = attention(q, k, v, mask, keep) keep scale=2",
        "b = input f64[3, 4]\ny = attention(q, k, v, b, keep) keep causal scale=0.7",
        "b = input f64[1, 2, 3, 1]\nc = add(b, mask)\ny = attention(q, k, v, c)",
        "g = input f64[2, 4, 3, 2]\ny = attention(g, k, v) causal",
        "w = input f64[4, 2, 3, 2]\nb = input f64[2, 1, 3, 3]\ny = attention(w, w, w, b)");
}

static void recurrence_rules(void **state)
{
    (void)state;
#define MASK "m = constant f64[3, 2] value=[1, 1, 1, 0, 0, 1]\n"
    CHECK_EACH(MASK "x = input f64[3, 2, 2, 1, 2]\nw = input f64[2, 2, 2]\ns = input f64[1, 2, 2, 2]\ny = ",
               "recurrent(x, w) cell=rnn", "recurrent(x, w, s, m) cell=rnn start mask candidate=relu",
               "recurrent(x, w) cell=rnn candidate=leaky_relu candidate_alpha=0.3",
               "recurrent(x, w) cell=rnn candidate=thresholded_relu candidate_alpha=0.2",
               "recurrent(x, w) cell=rnn candidate=affine candidate_alpha=0.5 candidate_beta=1");
    CHECK_EACH(MASK "x = input f64[3, 2, 1, 4, 2]\nw = input f64[1, 8, 2]\ns = input f64[2, 2, 1, 2]\n"
                    "p = input f64[1, 3, 2]\ny = ",
               "recurrent(x, w, s, p, m) cell=lstm start vectors mask reverse",
               "recurrent(x, w, s, p) cell=lstm start vectors coupled clip=0.7",
               "recurrent(x, w) cell=lstm gate=hard_sigmoid gate_alpha=0.4 gate_beta=0.5 candidate=elu "
               "candidate_alpha=0.8 output=scaled_tanh output_alpha=2 output_beta=0.6");
    CHECK_EACH(MASK "x = input f64[3, 2, 2, 3, 2]\nw = input f64[2, 6, 2]\ns = input f64[1, 2, 2, 2]\n"
                    "b = input f64[2, 1, 2]\ny = ",
               "recurrent(x, w, s, b, m) cell=gru start vectors mask",
               "recurrent(x, w) cell=gru candidate=softsign",
               "recurrent(x, w, s, m) cell=gru_reset_first start mask candidate=softplus");
}

static void every_operation_is_checked(void **state)
{
    (void)state;
    const enum op without[] = {OP_DETACH,
                               OP_GELU_SLOPE,
                               OP_GELU_TANH_SLOPE,
                               OP_RANDOM,
                               OP_IOTA,
                               OP_WINDOW_ARGMAX,
                               OP_GRADIENT,
                               OP_ATTENTION_BACKWARD,
                               OP_RESULT,
                               OP_ARGSORT,
                               OP_SUPPRESS,
                               OP_SEGMENT_REDUCE,
                               OP_PUT,
                               OP_SEARCH,
                               OP_QUANTIZE,
                               OP_DEQUANTIZE,
                               OP_STAND_IN,
                               OP_SIFT,
                               OP_SPOIL};
    for (size_t i = 0; i < COUNT_OF(without); i++)
        is_covered[without[i]] = true;
    for (int op = 0; op < OP_COUNT; op++) {
        const struct op_info *info = &op_table[op];
        bool gives_floats = info->result != RESULT_BOOL && info->operands < OPERANDS_BITS;
        if (gives_floats && info->class != CLASS_LEAF && !is_covered[op])
            fail_msg("%s has no finite-difference test", info->name);
    }
}

/* Of the plain sum, by the graph's one input. */
static void assert_gradient(const char *text, const double *values, const double *expected)
{
    struct graph *graph = with_gradients(text, false);
    struct tensor input = tensor_wrap(&graph->inputs.items[0]->type, values), outputs[2];
    assert_ok(evaluate_graph(graph, &input, outputs, NULL, NULL, &diag));
    for (int64_t i = 0; i < type_count(&input.type); i++)
        if (tensor_float_at(&outputs[1], i) != expected[i])
            fail_msg("%s\nelement %d: %g, not %g", text, (int)i, tensor_float_at(&outputs[1], i),
                     expected[i]);
    free_tensors(outputs, 2);
    graph_destroy(graph);
}

#define X "x = input f64[4]\nzero = constant f64[] value=0\ntwo = constant f64[] value=2\n"
#define VALUES(...) ((double[]){__VA_ARGS__})

static void ties_and_kinks_follow_pytorch(void **state)
{
    (void)state;
    const double x[] = {-1, 0, 2, 2};
    assert_gradient(X "y = relu(x)", x, VALUES(0, 0, 1, 1));
    assert_gradient(X "y = abs(x)", x, VALUES(-1, 0, 1, 1));
    assert_gradient(X "y = maximum(x, zero)", x, VALUES(0, 0.5, 1, 1));
    assert_gradient(X "y = minimum(two, x)", x, VALUES(1, 1, 0.5, 0.5));
    assert_gradient(X "y = reduce_max(x) axes=[0]", x, VALUES(0, 0, 0.5, 0.5));
    assert_gradient(X "y = window_max(x) size=[2] stride=[2]", x, VALUES(0, 1, 1, 0));
    assert_gradient(X "y = window_max(x) size=[4]", VALUES(1, NAN, 5, 2), VALUES(0, 1, 0, 0));
    assert_gradient(X "y = window_max(x) size=[3] stride=[9] before=[1]", VALUES(-INFINITY, -INFINITY, 0, 0),
                    VALUES(1, 0, 0, 0));
    assert_gradient(X "y = reduce_product(x) axes=[0]", x, VALUES(0, -4, 0, 0));
    assert_gradient(X "y = reduce_product(x) axes=[0]", VALUES(0, 0, 2, 3), VALUES(0, 0, 0, 0));
    assert_gradient(X "y = pow(x, zero)", x, VALUES(0, 0, 0, 0));
    assert_gradient(X "y = pow(zero, x)", VALUES(0, 1, 2, 3), VALUES(0, 0, 0, 0));
    assert_gradient(X "d = detach(x)\ny = mul(d, x)", x, x);
    assert_gradient(X "y = copy(two)", x, VALUES(0, 0, 0, 0));
}

static void tied_weights_add_up(void **state)
{
    (void)state;
    assert_gradient(
        "E = input f64[3, 2]\nids = constant i64[3] value=[0, 0, 2]\nrows = gather(E, ids) axis=0\n"
        "T = transpose(E) axes=[1, 0]\ny = matmul(rows, T)",
        VALUES(1, 0, 0, 1, 1, 1), VALUES(7, 5, 3, 1, 5, 3));
}

static int count_op(const struct graph *graph, enum op op)
{
    int count = 0;
    FOR_NODES (node, graph)
        count += node->op == op;
    return count;
}

static void builds_only_what_is_needed(void **state)
{
    (void)state;
    struct graph *graph = with_gradients(
        "x = constant f32[2, 3, 8, 8]\nw = input f32[4, 3, 3, 3]\ngain = input f32[1, 4, 1, 1]\n"
        "shift = input f32[1, 4, 1, 1]\nc = conv(x, w) layer=stem kind=conv2d\nn = normalize(c) axes=[0, 2, "
        "3] centered\n"
        "s = mul(n, gain)\ny = add(s, shift)",
        true);
    assert_int_equal(count_op(graph, OP_CONV_DATA), 0);
    assert_int_equal(count_op(graph, OP_REDUCE_SUM), 3); /* the objective, and two for the whole norm */
    graph_count_users(graph);
    FOR_NODES (node, graph)
        assert_true(node->op != OP_NORMALIZE || node->n_users == 1);
    assert_string_equal(graph->outputs.items[1].node->layer->kind, "conv2d backward");
    assert_string_equal(graph->outputs.items[1].node->layer->name, "stem");
    graph_destroy(graph);

    graph = with_gradients("x = constant f32[5, 4]\nw = input f32[6, 4]\nt = transpose(w) axes=[1, 0]\n"
                           "p = matmul(x, t)\na = slice(p) f32[5, 3]\nb = slice(p) f32[5, 3] start=[0, 3]\n"
                           "y = mul(a, b)",
                           true);
    assert_int_equal(graph->outputs.items[1].node->op, OP_MATMUL);
    assert_int_equal(count_op(graph, OP_CONCAT), 1);
    assert_int_equal(count_op(graph, OP_PAD) + count_op(graph, OP_ADD), 0);
    graph_destroy(graph);
}

static void an_operation_without_a_rule_is_reported(void **state)
{
    (void)state;
    struct graph *graph = parse_graph("x = input f32[]\ny = gelu_slope(x)\ng = gradient(y, x)\noutput g = g");
    assert_false(differentiate(graph, &diag));
    assert_contains(text_string(&diag.error), "test.ir:2:5: error: this gelu_slope has no gradient");
    diag_clear(&diag);
    graph_destroy(graph);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(elementwise_rules),
        cmocka_unit_test(movement_rules),
        cmocka_unit_test(reduction_rules),
        cmocka_unit_test(norms_with_gains),
        cmocka_unit_test(contraction_rules),
        cmocka_unit_test(recurrence_rules),
        cmocka_unit_test(every_operation_is_checked),
        cmocka_unit_test(ties_and_kinks_follow_pytorch),
        cmocka_unit_test(tied_weights_add_up),
        cmocka_unit_test(builds_only_what_is_needed),
        cmocka_unit_test(an_operation_without_a_rule_is_reported),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
