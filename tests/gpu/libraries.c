/* Runs every kind of contraction on the GPU, untuned and tuned, and compares it with the reference evaluator.
 * Prints a line for each failure. Exits with 77 where there is no GPU. */
#include "base/parallel.h"
#include "compiler/autotune/choices.h"
#include "compiler/autotune/gpu_timer.h"
#include "compiler/select/select.h"
#include "runtime/dispatch/dispatch.h"
#include "runtime/library/relu.h"
#include "tests/support/contraction_cases.h"
#include "tests/support/contraction_reference.h"

#include <math.h>
#include <unistd.h>

enum { EXIT_SKIPPED = 77, MEMORY_BYTES = 256 << 20, TUNE_EVERY = 7 };

enum twist {
    PLAIN,
    STALE_CHOICE, /* made by another version of its library */
    FIRST_KEYS_MASKED,
    NAN_INPUT,
    ALL_KEYS_MASKED /* this is up to the libraries, so it is only reported */
};

struct check {
    struct plan_step step;
    enum twist twist;
    double mask;
    bool tuned;
    struct dispatcher *dispatcher;
    struct loaded_step *prepared;
    void *operands[CONTRACTION_MAX_OPERANDS], *workspace;
    char message[STEP_MESSAGE_BYTES];
};

static const struct contraction_math *const maths[] = {&MATH_FP16, &MATH_BF16, &MATH_TF32, &MATH_FP32};

static struct target target;
static struct arena arena;
static struct gpu_timer timer;
static char *memory;
static LIST(struct check) checks;
static int n_refused;

static void add(struct plan_step step, size_t shape, enum twist twist, double mask)
{
    struct contraction_math math = contraction_operands(&step).math;
    step.label = arena_format(&arena, "%s shape %zu %s%s alignment %d%s", step.label, shape,
                              dtype_name((enum dtype)math.dtype), math.allow_tf32 ? " (tf32)" : "",
                              (int)math.alignment, math.deterministic ? " deterministic" : "");
    if (select_supports(&target, &step))
        LIST_PUSH(checks, (struct check){step, twist, mask});
    else
        n_refused++;
}

static struct plan_step with_epilogue_named(struct plan_step step, const char *kind,
                                            struct contraction_epilogue epilogue)
{
    static const char *const activations[] = {"", "+relu", "+gelu"};
    step.label = arena_format(&arena, "%s%s%s%s", kind, epilogue.has_bias ? "+bias" : "",
                              epilogue.has_residual ? "+residual" : "", activations[epilogue.activation]);
    return step;
}

/* Now and then the operands are as badly aligned as they can be. */
static struct contraction_math math_for(size_t shape, size_t precision)
{
    struct contraction_math math = *maths[precision];
    size_t turn = (shape + 2 * precision) % 7;
    math.alignment = turn == 6 ? (int64_t)dtype_size((enum dtype)math.dtype) : turn == 3 ? 16 : 256;
    return math;
}

/* Each shape meets each precision, and the epilogues and directions take turns. */
static void add_convs(void)
{
    const struct contraction_epilogue epilogues[] = {BARE,          BIAS_RELU, BIAS,
                                                     RESIDUAL_RELU, BIAS_GELU, BIAS_RESIDUAL};
    for (size_t i = 0; i < COUNT_OF(conv_cases); i++)
        for (size_t j = 0; j < COUNT_OF(maths); j++) {
            struct contraction_math math = math_for(i, j);
            for (size_t turn = i + j; turn < i + j + 2; turn++) {
                struct contraction_epilogue epilogue = epilogues[turn % COUNT_OF(epilogues)];
                add(with_epilogue_named(conv_step(conv_cases[i], CONV_FORWARD, math, epilogue), "conv",
                                        epilogue),
                    i, PLAIN, 0);
            }
            bool data = (i + j) % 2;
            struct plan_step step = conv_step(conv_cases[i], data ? CONV_DATA : CONV_FILTER, math, BARE);
            add(with_epilogue_named(step, data ? "conv_data" : "conv_filter", BARE), i, PLAIN, 0);
        }
}

static void add_matmuls(void)
{
    const struct contraction_epilogue epilogues[] = {BARE,
                                                     BIAS_RELU,
                                                     BIAS_GELU,
                                                     {0, 1},
                                                     RESIDUAL_RELU,
                                                     BIAS,
                                                     {0, 0, CONTRACTION_RELU},
                                                     {1, 1, CONTRACTION_GELU_TANH}};
    for (size_t i = 0; i < COUNT_OF(matmul_cases); i++)
        for (size_t j = 0; j < COUNT_OF(maths); j++)
            for (size_t turn = i + 2 * j; turn < i + 2 * j + 3; turn++) {
                struct contraction_epilogue epilogue = epilogues[turn % COUNT_OF(epilogues)];
                add(with_epilogue_named(matmul_step(matmul_cases[i], math_for(i, j), epilogue), "matmul",
                                        epilogue),
                    i, PLAIN, 0);
            }
}

static void add_attention_and_twists(void)
{
    for (size_t i = 0; i < COUNT_OF(attention_cases); i++)
        add(attention_step(attention_cases[i], *maths[i % 2]), i, PLAIN, 0);
    for (size_t i = 0; i < COUNT_OF(attention_cases); i++)
        add(attention_step(attention_cases[i], MATH_TF32), i, PLAIN, 0);

    struct attention_shape long_rows = {2, 2, 40, 400, 64, {2, 1, 1, 400}};
    const double fp16_masks[] = {-65504, -INFINITY}, bf16_masks[] = {-0x1p41, -0x1.FEp127};
    for (enum twist twist = FIRST_KEYS_MASKED; twist <= ALL_KEYS_MASKED; twist++)
        for (size_t i = 0; i < 2; i++) {
            add(attention_step(long_rows, MATH_FP16), COUNT_OF(attention_cases), twist, fp16_masks[i]);
            add(attention_step(long_rows, MATH_BF16), COUNT_OF(attention_cases), twist, bf16_masks[i]);
        }
    add(conv_step(conv_cases[0], CONV_FORWARD, MATH_FP16, BARE), 0, STALE_CHOICE, 0);
}

static void add_nan_inputs(void)
{
    for (size_t j = 0; j < COUNT_OF(maths); j++) {
        for (size_t i = j % 2; i < COUNT_OF(conv_cases); i += 2)
            add(with_epilogue_named(conv_step(conv_cases[i], CONV_FORWARD, *maths[j], BIAS_RELU), "conv",
                                    BIAS_RELU),
                i, NAN_INPUT, 0);
        for (size_t i = 0; i < COUNT_OF(matmul_cases); i++)
            add(with_epilogue_named(matmul_step(matmul_cases[i], *maths[j], BIAS_RELU), "matmul", BIAS_RELU),
                i, NAN_INPUT, 0);
    }
}

/* Each shape with and without a keep-mask; precisions and the two ways to sum dq take turns. */
static void add_training_attention(void)
{
    for (size_t i = 0; i < 2 * COUNT_OF(training_attention_cases); i++) {
        struct attention_shape shape = training_attention_cases[i / 2];
        struct contraction_math math = i % 3 == 2 ? MATH_FP16 : MATH_BF16;
        add(training_attention_step(shape, math, i % 2, false), i / 2, PLAIN, 0);
        for (; math.deterministic <= (i < 4); math.deterministic++)
            add(training_attention_step(shape, math, i % 2, true), i / 2, PLAIN, 0);
    }
    struct attention_shape padded = {2, 2, 128, 128, 64, {2, 1, 1, 128}};
    for (int backward = 0; backward < 2; backward++) {
        add(training_attention_step(padded, MATH_BF16, true, backward), 1, FIRST_KEYS_MASKED, -0x1p41);
        add(training_attention_step(padded, MATH_BF16, true, backward), 1, ALL_KEYS_MASKED, -0x1p41);
    }
}

static void add_tuned_copies(void)
{
    for (size_t i = 0, count = checks.count; i < count; i++) {
        struct check check = checks.items[i];
        /* Only tuning tries the other forms of attention. */
        check.tuned = step_is_attention(&check.step) || i % TUNE_EVERY == 0;
        if (check.tuned && check.twist == PLAIN)
            LIST_PUSH(checks, check);
    }
}

/* With a tuning file of its own, so that no earlier result stands in for the tuner. */
static bool choose(enum tune_level level, struct diag *diag)
{
    char path[] = P_tmpdir "/mpc-tuning-XXXXXX";
    int file = mkstemp(path);
    if (file < 0)
        return diag_error(diag, "cannot make %s", path);
    close(file);
    struct plan_step *steps = allocate(checks.count, sizeof *steps);
    for (size_t i = 0; i < checks.count; i++)
        if (checks.items[i].tuned == (level != TUNE_OFF))
            steps[i] = checks.items[i].step;
    diag->stream = level == TUNE_OFF ? NULL : stdout;
    bool chosen =
        select_choices(steps, checks.count, &(struct select_options){&target, level, path}, &arena, diag);
    for (size_t i = 0; i < checks.count; i++)
        if (steps[i].kind != STEP_KERNEL) {
            steps[i].choice.version += checks.items[i].twist == STALE_CHOICE;
            checks.items[i].step = steps[i];
        }
    free(steps);
    unlink(path);
    return chosen;
}

/* Attention compiles, so each has its own handles and a core to itself. */
static void prepare_attention(void *context, int64_t begin, int64_t end)
{
    (void)context;
    for (struct check *check = checks.items + begin; check < checks.items + end; check++)
        if (step_is_attention(&check->step) && gpu_check(cudaSetDevice(0), "start", check->message) &&
            (check->dispatcher = dispatcher_create(libraries_create())))
            dispatch_prepare(check->dispatcher, &check->step, check->message);
}

static void set_first(struct tensor tensor, int64_t n_rows, int64_t count, double value)
{
    const int64_t dims[4] = {n_rows, 1, 1, count};
    memcpy(tensor.type.dims, dims, sizeof dims);
    struct tensor source = {.type = tensor.type, .data = &value};
    source.type.dtype = DTYPE_F64;
    tensor_copy(&tensor, &source);
}

static void apply_twist(const struct check *check, const struct contraction_values *values)
{
    int64_t keys = values->tensors[1].type.dims[2];
    int bias = check->step.kind == STEP_ATTENTION_BACKWARD ? 6 : 3;
    if (check->twist == FIRST_KEYS_MASKED)
        set_first(values->tensors[bias], 2, keys * 3 / 4, check->mask);
    else if (check->twist == ALL_KEYS_MASKED)
        set_first(values->tensors[bias], 1, keys, check->mask);
    else if (check->twist == NAN_INPUT)
        set_first(values->tensors[0], 1, 1, NAN);
}

static bool launch(void *context, cudaStream_t stream, char *message)
{
    struct check *check = context;
    return dispatch_launch(check->prepared, check->operands, check->workspace, stream, false, message);
}

static bool copy(void *to, const void *from, size_t size, char *message)
{
    return gpu_check(cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, timer.stream), "copy", message) &&
           gpu_check(cudaStreamSynchronize(timer.stream), "finish", message);
}

static bool copy_operands(struct check *check, const struct contraction_values *values, int first,
                          bool to_gpu)
{
    for (int i = first; i < values->shapes.count; i++) {
        void *host = values->tensors[i].data, *gpu = check->operands[i];
        if (!copy(to_gpu ? gpu : host, to_gpu ? host : gpu, contraction_operand_bytes(&values->shapes, i),
                  check->message))
            return false;
    }
    return true;
}

/* As the runtime does: once plainly, then from a graph. Only the second run's results are kept. */
static bool run_on_gpu(struct check *check, const struct contraction_values *values)
{
    size_t used = check->step.workspace.size;
    check->workspace = memory;
    for (int i = 0; i < values->shapes.count; i++) {
        used = (size_t)(round_up((int64_t)used, PLAN_ALIGNMENT) +
                        values->shapes.math.alignment % PLAN_ALIGNMENT);
        check->operands[i] = memory + used;
        used += contraction_operand_bytes(&values->shapes, i);
    }
    struct gpu_recording recording = {0};
    double seconds;
    bool ran = copy_operands(check, values, 0, true) && launch(check, timer.stream, check->message) &&
               copy_operands(check, values, values->shapes.result, true) &&
               gpu_check(cudaMemsetAsync(memory, 0xFF, check->step.workspace.size, timer.stream), "fill",
                         check->message) &&
               gpu_record(&timer, (struct gpu_work){launch, check}, 1, &recording, check->message) &&
               gpu_time_recording(&timer, &recording, &seconds, check->message) &&
               copy_operands(check, values, values->shapes.result, false);
    gpu_recording_release(&recording);
    return ran;
}

static bool fail(struct check *check, const char *what, const char *detail)
{
    snprintf(check->message, sizeof check->message, "%s%s", what, detail);
    return false;
}

static bool gaps_untouched(const struct contraction_values *values, int result)
{
    const unsigned char *bytes = values->tensors[result].data;
    size_t element = dtype_size(values->tensors[result].type.dtype),
           size = contraction_operand_bytes(&values->shapes, result);
    int64_t index[4];
    if (size == type_bytes(&values->tensors[result].type))
        return true;
    for (size_t i = 0; bytes && i < size; i++)
        if (bytes[i] != 0xFF &&
            !contraction_index_at(&values->shapes.views[result], (int64_t)(i / element), index))
            return false;
    return true;
}

static bool compare(struct check *check, const struct contraction_values *values, int index)
{
    const struct contraction_math *math = &values->shapes.math;
    double tolerance = math->dtype == DTYPE_BF16                      ? 1e-2
                       : math->dtype == DTYPE_F16 || math->allow_tf32 ? 2e-3
                                                                      : 2e-5;
    const struct tensor *result = &values->tensors[index];
    int number = index - values->shapes.result;
    struct tensor reference = {0};
    struct diag diag = {0};
    if (!contraction_reference_result(&check->step, values, number, &reference, &diag)) {
        fail(check, "no reference: ", text_string(&diag.error));
        diag_clear(&diag);
        return false;
    }
    double error = tensor_relative_error(result, &reference);
    bool same_nan = isnan(tensor_float_at(result, 0)) == isnan(tensor_float_at(&reference, 0));
    snprintf(check->message, sizeof check->message,
             "result %d: relative error %.3g; first value %g, expected %g", number, error,
             tensor_float_at(result, 0), tensor_float_at(&reference, 0));
    free(reference.data);
    if (check->twist == NAN_INPUT)
        return same_nan;
    if (check->twist < ALL_KEYS_MASKED)
        return error <= tolerance &&
               (gaps_untouched(values, index) || fail(check, "it wrote between the elements", ""));
    printf("note: %s, all keys masked with %g: %s\n", check->step.label, check->mask, check->message);
    return true;
}

static bool run_check(struct check *check)
{
    check->prepared = dispatch_prepare(check->dispatcher, &check->step, check->message);
    if (!check->prepared)
        return false;
    const char *reason = dispatch_fallback_reason(check->prepared);
    if ((reason != NULL) != (check->twist == STALE_CHOICE))
        return fail(check, reason ? "its choice did not load: " : "a stale choice loaded",
                    reason ? reason : "");
    if (check->tuned && !strstr(check->step.notes, "the best of"))
        return fail(check, "it was not tuned", "");
    struct contraction_values values = contraction_values_create(&check->step);
    apply_twist(check, &values);
    struct diag diag = {0};
    bool right =
        (!step_is_attention(&check->step) || contraction_values_for_training(&check->step, &values, &diag) ||
         fail(check, "no forward results: ", text_string(&diag.error))) &&
        run_on_gpu(check, &values);
    for (int i = values.shapes.result; right && i < values.shapes.count; i++)
        right = compare(check, &values, i);
    diag_clear(&diag);
    contraction_values_release(&values);
    return right;
}

static int run_checks(void)
{
    struct dispatcher *shared = dispatcher_create(libraries_create());
    int n_failed = !shared;
    parallel_for((int64_t)checks.count, 1, prepare_attention, NULL);
    for (size_t i = 0; shared && i < checks.count; i++) {
        struct check *check = &checks.items[i];
        struct dispatcher *own = check->dispatcher;
        check->dispatcher = own ? own : shared;
        if (!run_check(check)) {
            printf("FAIL %s%s%s: %s [%s]\n", check->tuned ? "tuned " : "", check->step.label,
                   check->mask != 0 ? arena_format(&arena, " mask %g", check->mask) : "", check->message,
                   check->step.notes);
            n_failed++;
        }
        dispatcher_destroy(own);
        if (cudaStreamSynchronize(timer.stream) != cudaSuccess) {
            printf("the GPU is lost; %zu checks did not run\n", checks.count - i - 1);
            n_failed++;
            break;
        }
    }
    dispatcher_destroy(shared);
    return n_failed;
}

/* The launch that follows a library kernel which loses NaN, on a tensor with gaps along every axis. */
static bool check_separate_relu(int dtype, char *message)
{
    enum { SPAN = 600 };
    const struct contraction_tensor tensor = {{3, 5, 4, 5}, {200, 1, 40, 7}};
    struct float_bits bits = float_bits_of(dtype);
    const uint32_t values[] = {bits.nan, bits.nan | bits.sign,      bits.infinity,
                               1,        bits.infinity | bits.sign, bits.sign | 1};
    enum { N_KEPT = 4 };
    unsigned char given[4 * SPAN], expected[4 * SPAN], found[4 * SPAN];
    size_t size = (size_t)SPAN * bits.bytes;
    for (int64_t i = 0, index[4]; i < SPAN; i++) {
        size_t which = (size_t)i % COUNT_OF(values);
        uint32_t after = which >= N_KEPT && contraction_index_at(&tensor, i, index) ? 0 : values[which];
        memcpy(given + i * bits.bytes, &values[which], bits.bytes);
        memcpy(expected + i * bits.bytes, &after, bits.bytes);
    }
    struct relu relu = {0};
    bool ran = relu_load(&relu, &tensor, dtype, message) && copy(memory, given, size, message) &&
               relu_launch(&relu, memory, timer.stream, message) && copy(found, memory, size, message);
    relu_release(&relu);
    return ran && (!memcmp(found, expected, size) || message_set(message, "wrong elements"));
}

static int check_separate_relus(void)
{
    int n_failed = 0;
    char message[STEP_MESSAGE_BYTES];
    for (int dtype = MPC_F32; dtype <= MPC_BF16; dtype++)
        if (!check_separate_relu(dtype, message)) {
            printf("FAIL a separate ReLU in %s: %s\n", dtype_name((enum dtype)dtype), message);
            n_failed++;
        }
    return n_failed;
}

/* With the argument "training", only the attention of training steps; with "nan", only NaN through ReLUs. */
int main(int argc, char **argv)
{
    if (!target_gpu_available())
        return EXIT_SKIPPED;
    setvbuf(stdout, NULL, _IOLBF, 0);
    struct diag diag = {0};
    char message[STEP_MESSAGE_BYTES] = "";
    double start = seconds_now();
    if (!target_resolve(NULL, &target, &diag) || !gpu_timer_start(&timer, message) ||
        !gpu_check(cudaMalloc((void **)&memory, MEMORY_BYTES), "allocate", message)) {
        printf("FAIL: %s%s\n", text_string(&diag.error), message);
        return EXIT_FAILURE;
    }
    const char *only = argc > 1 ? argv[1] : "";
    if (!*only) {
        add_convs();
        add_matmuls();
        add_attention_and_twists();
    }
    if (strcmp(only, "training") != 0)
        add_nan_inputs();
    if (strcmp(only, "nan") != 0)
        add_training_attention();
    add_tuned_copies();
    double listed = seconds_now();
    bool chosen = choose(TUNE_OFF, &diag) && choose(TUNE_FAST, &diag);
    double tuned = seconds_now();
    if (!chosen)
        printf("FAIL: %s\n", text_string(&diag.error));
    int n_failed = chosen ? check_separate_relus() + run_checks() : 1;
    printf("%s: %d of %zu checks failed, %d steps refused; heuristics %.1f s, tuning %.1f s, runs %.1f s\n",
           target.device, n_failed, checks.count, n_refused, listed - start, tuned - listed,
           seconds_now() - tuned);
    cudaFree(memory);
    gpu_timer_release(&timer);
    free(checks.items);
    arena_release(&arena);
    diag_clear(&diag);
    return n_failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
