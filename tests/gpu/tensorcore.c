/* Runs the generated tensor-core kernels on the GPU, and compares every element with the host device's.
 *
 *     gpu_tensorcore [MOST [FIRST_CASE [CASE_STEP]]]
 *
 * MOST limits a family's kernels for each case, which are then spread over all that it offers. MPC_FAMILIES
 * chooses the families. Each operand has an allocation of its own, so that compute-sanitizer sees an overrun.
 * Prints a line for each failure. Exits with 77 where there is no GPU. */
#include "base/parallel.h"
#include "compiler/autotune/gpu_timer.h"
#include "compiler/select/generated.h"
#include "runtime/dispatch/dispatch.h"
#include "tests/support/attention_cases.h"
#include "tests/support/multistage_cases.h"

enum { EXIT_SKIPPED = 77, CHAINED_LAUNCHES = 3 };

/* These fill a GPU, so that blocks take several tiles, or are gradients. */
static const struct tensor_case large_cases[] = {
    {WITH_FP8 | WITH_BIAS | WITH_RESIDUAL | WITH_RELU, {5, 144, 192, 29, 3, 1, 1}},
    {WITH_FP8 | WITH_BIAS, {3, 32, 72, 23, 3, 2, 1}, .multiprocessors = 4},
    {WITH_FP8 | WITH_BIAS | WITH_GELU_TANH, .matmul = {1, 1577, 776, 336, false, true}},
    {WITH_INT8, .matmul = {1, 577, 200, 784, false, true}},
    {WITH_PROLOGUE | WITH_BIAS | WITH_RELU, {9, 160, 128, 55, 1, .x_gap = 96}},
    {0, {7, 128, 32, 37, 3, 1, 1, .y_gap = 64}},
    {WITH_BIAS | WITH_RESIDUAL | WITH_RELU, {5, 64, 192, 29, 3, 2, 1}},
    {WITH_BF16 | WITH_BIAS | WITH_GELU_TANH, .matmul = {1, 1577, 776, 328, false, true}},
    {WITH_BF16 | WITH_BIAS | WITH_RESIDUAL | WITH_RELU,
     {3, 136, 88, 13, 3, 1, 1, .extra_width = 6, .x_gap = 8, .y_gap = 16},
     .multiprocessors = 4},
    {WITH_BIAS | WITH_RELU, {2, 8, 64, 37, 3, 1, 1, .extra_width = 100}, .multiprocessors = 3},
    {WITH_BIAS | WITH_CHANGING_WEIGHTS, {2, 32, 24, 21, 3, 1, 2, 1, 2}, .multiprocessors = 2},
    {WITH_BIAS | WITH_RESIDUAL | WITH_GELU_TANH, .matmul = {1, 777, 264, 584, .gap = 8},
     .multiprocessors = 6},
    {WITH_BF16 | WITH_CHANGING_WEIGHTS, {3, 72, 88, 13, 3, 1, 1, .extra_after = 1}, .direction = CONV_DATA},
    {WITH_BF16, {3, 40, 64, 14, 3, 1, 1}, .direction = CONV_DATA},
    {WITH_BF16 | WITH_CHANGING_WEIGHTS, {3, 72, 136, 13, 1}, .direction = CONV_DATA, .multiprocessors = 2},
    {WITH_CHANGING_WEIGHTS,
     {5, 72, 88, 19, 3, 1, 2, 1, 2, .x_gap = 8, .y_gap = 16},
     .direction = CONV_FILTER},
    {WITH_BF16 | WITH_CHANGING_WEIGHTS, {4, 16, 40, 43, 4}, .direction = CONV_FILTER},
    {WITH_BF16 | WITH_CHANGING_WEIGHTS, {3, 40, 136, 17, 3, 2, 1}, .direction = CONV_FILTER},
    {WITH_BF16 | WITH_CHANGING_WEIGHTS, {3, 8, 64, 45, 3, 1, 1}, .direction = CONV_FILTER},
    {WITH_F32_RESULT | WITH_CHANGING_WEIGHTS, .matmul = {1, 88, 200, 2077, true, .gap = 8}},
    {WITH_BIAS | WITH_RELU, {3, 136, 136, 15, 3, 1, 1, 17}, .multiprocessors = 3},
    {WITH_BIAS | WITH_RESIDUAL, {3, 120, 200, 15, 3, 2, 1, 5}},
    {WITH_CHANGING_WEIGHTS, {3, 120, 200, 9, 3, 1, 1, 5}, .direction = CONV_DATA},
    {WITH_CHANGING_WEIGHTS, {3, 88, 152, 13, 3, 1, 1, 8}, .direction = CONV_FILTER},
    {WITH_CHANGING_WEIGHTS,
     {3, 40, 72, 29, 3, 2, 1, .extra_width = 7},
     .direction = CONV_DATA,
     .multiprocessors = 8},
    {WITH_BF16, {3, 136, 24, 22, 2, 3, 1, .x_gap = 8}, .direction = CONV_DATA},
};

struct check {
    size_t index; /* of its case */
    struct plan_step step;
    struct tensor_kernel kernel;
    struct arena arena;
    struct diag diag;
};

/* One case's operands. */
struct bench {
    struct case_values values;
    void *allocations[CONTRACTION_MAX_OPERANDS], *operands[CONTRACTION_MAX_OPERANDS];
};

static struct target target;
static struct arena arena;
static struct gpu_timer timer;
static struct libraries *libraries;
static LIST(struct check) checks;

/* NULL past the last one. */
static const struct tensor_case *case_at(size_t index)
{
    static const struct {
        const struct tensor_case *cases;
        size_t count;
    } lists[] = {{tensor_cases, COUNT_OF(tensor_cases)},
                 {large_cases, COUNT_OF(large_cases)},
                 {attention_cases, COUNT_OF(attention_cases)},
                 {attention_gradient_cases, COUNT_OF(attention_gradient_cases)},
                 {multistage_cases, COUNT_OF(multistage_cases)}};
    for (size_t i = 0; i < COUNT_OF(lists); index -= lists[i++].count)
        if (index < lists[i].count)
            return &lists[i].cases[index];
    return NULL;
}

static void add_checks(size_t index, size_t most)
{
    struct tensor_case given = *case_at(index);
    struct plan_step step = tensor_case_step(given);
    struct target planned = target;
    planned.no_libraries = true; /* so that every family offers all that it can */
    if (given.multiprocessors)
        planned.multiprocessors = given.multiprocessors;
    struct tensor_kernels kernels = tensor_kernels_for(&step, &planned, &arena);
    for (size_t i = 0; i < kernels.list.count; i++) {
        size_t rank = 0, count = 0;
        for (size_t j = 0; j < kernels.list.count; j++) {
            bool related = tensor_kernels_are_related(&kernels.list.items[i], &kernels.list.items[j]);
            rank += related && j < i;
            count += related;
        }
        step.workspace.size = (uint64_t)kernels.list.items[i].launch.workspace_bytes;
        if (rank * most % MAX(count, 1) < most)
            LIST_PUSH(checks, (struct check){index, step, kernels.list.items[i]});
    }
    free(kernels.list.items);
}

static void compile_checks(void *context, int64_t begin, int64_t end)
{
    for (struct check *check = checks.items + begin; check < checks.items + end; check++)
        generated_choice(&check->step, &check->kernel, context, &check->arena, &check->step.choice,
                         &check->diag);
}

static bool copy(void *to, const void *from, size_t size, char *message)
{
    return gpu_check(cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, timer.stream), "copy", message) &&
           gpu_check(cudaStreamSynchronize(timer.stream), "finish", message);
}

static bool open_bench(struct bench *bench, struct check *check, char *message)
{
    *bench = (struct bench){0};
    bool ready = case_values_create(*case_at(check->index), &bench->values, &check->diag);
    const struct contraction_operands *shapes = &bench->values.given.shapes;
    for (int i = 0; ready && i < shapes->count; i++) {
        size_t size = contraction_operand_bytes(shapes, i), skew = (size_t)shapes->math.alignment;
        ready = gpu_check(cudaMalloc(&bench->allocations[i], skew + size), "allocate", message) &&
                copy(bench->operands[i] = (char *)bench->allocations[i] + skew,
                     bench->values.given.tensors[i].data, size, message);
    }
    return ready;
}

static void close_bench(struct bench *bench)
{
    for (int i = 0; i < bench->values.given.shapes.count; i++)
        cudaFree(bench->allocations[i]);
    case_values_release(&bench->values);
}

static bool run_check(struct bench *bench, const struct check *check, char *message)
{
    const struct contraction_operands *shapes = &bench->values.given.shapes;
    void *workspace = NULL;
    struct loaded_step *loaded =
        diag_failed(&check->diag) ? NULL : dispatch_load(libraries, &check->step, message);
    bool ran = loaded && gpu_check(cudaMalloc(&workspace, check->step.workspace.size), "allocate", message);
    for (int i = shapes->result; ran && i < shapes->count; i++)
        ran = gpu_check(
            cudaMemsetAsync(bench->operands[i], 0xFF, contraction_operand_bytes(shapes, i), timer.stream),
            "clear", message);
    for (int i = 0; ran && i < CHAINED_LAUNCHES; i++)
        ran = dispatch_launch(loaded, bench->operands, workspace, timer.stream,
                              i && target_has(&target, GPU_DEPENDENT_LAUNCH), message);
    for (int i = shapes->result; ran && i < shapes->count; i++)
        ran = copy(bench->values.given.tensors[i].data, bench->operands[i],
                   contraction_operand_bytes(shapes, i), message);
    dispatch_unload(loaded);
    cudaFree(workspace);
    return ran && results_are_right(&check->step, &bench->values, message, STEP_MESSAGE_BYTES);
}

static int run_checks(void)
{
    struct bench bench = {0};
    int n_failed = 0;
    bool ready = false;
    for (size_t i = 0; i < checks.count; i++) {
        struct check *check = &checks.items[i];
        char message[STEP_MESSAGE_BYTES] = "";
        if (!i || check->index != check[-1].index) {
            close_bench(&bench);
            ready = open_bench(&bench, check, message);
        }
        if (ready && run_check(&bench, check, message))
            continue;
        printf("FAIL case %zu, %s: %s%.600s\n", check->index, check->kernel.name, message,
               text_string(&check->diag.error));
        n_failed++;
        if (cudaStreamSynchronize(timer.stream) != cudaSuccess) {
            printf("the GPU is lost; %zu checks did not run\n", checks.count - i - 1);
            break;
        }
    }
    close_bench(&bench);
    return n_failed;
}

static size_t argument(int argc, char **argv, int index, size_t least, size_t usual)
{
    return index < argc ? MAX(strtoul(argv[index], NULL, 10), least) : usual;
}

int main(int argc, char **argv)
{
    if (!target_gpu_available())
        return EXIT_SKIPPED;
    setvbuf(stdout, NULL, _IOLBF, 0);
    struct diag diag = {0};
    char message[STEP_MESSAGE_BYTES] = "";
    if (!target_resolve(NULL, &target, &diag) || !gpu_timer_start(&timer, message) ||
        !(libraries = libraries_create())) {
        printf("FAIL: %s%s\n", text_string(&diag.error), message);
        return EXIT_FAILURE;
    }
    double start = seconds_now();
    for (size_t i = argument(argc, argv, 2, 0, 0); case_at(i); i += argument(argc, argv, 3, 1, 1))
        add_checks(i, argument(argc, argv, 1, 1, INT32_MAX));
    parallel_for((int64_t)checks.count, 1, compile_checks, &(struct select_options){&target});
    double compiled = seconds_now();
    int n_failed = run_checks();
    printf("%s: %d of %zu kernels failed; compiling %.1f s, runs %.1f s\n", target.device, n_failed,
           checks.count, compiled - start, seconds_now() - compiled);
    for (size_t i = 0; i < checks.count; i++) {
        arena_release(&checks.items[i].arena);
        diag_clear(&checks.items[i].diag);
    }
    free(checks.items);
    libraries_destroy(libraries);
    gpu_timer_release(&timer);
    arena_release(&arena);
    return n_failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
