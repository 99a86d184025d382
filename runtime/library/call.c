/* Neither library promises that its fused ReLU keeps NaN: cuBLASLt defines it as max(x, 0), and no
 * precompiled engine of cuDNN has the note STRICT_NAN_PROP. Some kernels keep it and some do not, so a call
 * with a ReLU tries its kernel at the first launch. One that fails runs without the ReLU from then on, and a
 * launch of relu.h follows it. */
#include "runtime/library/call.h"

#include "runtime/library/libraries.h"
#include "runtime/library/loader.h"
#include "runtime/library/relu.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

struct library_call {
    struct libraries *libraries;
    struct plan_step step; /* its description and workspace size; the choice is `recipe` */
    char recipe[CHOICE_RECIPE_BYTES];
    struct dnn_plan dnn;
    struct lt_plan lt;

    bool relu_is_untried;
    void *test_bias;
    struct library_call *without_relu; /* NULL while the fused one serves */
    struct relu relu;
};

static bool load_into(struct library_call *call, const struct plan_step *step, char *message)
{
    enum step_library library = step->choice.library;
    struct libraries *libraries = call->libraries;
    if (!libraries_open(libraries, library, message))
        return false;
    if (step->choice.version != library_version(library))
        return message_set(message, "the choice is for %s %" PRIu64 ", and this is %" PRIu64,
                           library_name(library), step->choice.version, library_version(library));
    if (!(library == LIBRARY_CUDNN ? dnn_load(&libraries->dnn, step, &call->dnn, message)
                                   : lt_load(libraries->lt, step, &call->lt, message)))
        return false;
    struct plan_bytes compiled;
    choice_split(step->choice.data, call->recipe, &compiled);
    call->step = *step;
    call->step.choice.data = (struct plan_bytes){call->recipe, strlen(call->recipe)};
    call->relu_is_untried = step_epilogue(step).activation == CONTRACTION_RELU;
    return choice_workspace_fits(library_call_workspace_bytes(call), step, message);
}

struct library_call *library_call_load(struct libraries *libraries, const struct plan_step *step,
                                       char message[STEP_MESSAGE_BYTES])
{
    struct library_call *call = calloc(1, sizeof *call);
    if (!call) {
        message_set(message, "out of memory");
        return NULL;
    }
    call->libraries = libraries;
    if (load_into(call, step, message))
        return call;
    library_call_unload(call);
    return NULL;
}

static struct library_call *load_first(struct libraries *libraries, const struct plan_step *step,
                                       const struct library_options *options, bool last_resort, char *message)
{
    struct plan_step attempt = *step;
    struct library_call *call = NULL;
    for (size_t i = 0; !call && i < options->count; i++)
        if (options->items[i].last_resort == last_resort) {
            attempt.choice = library_option_choice(&options->items[i]);
            call = library_call_load(libraries, &attempt, message);
        }
    return call;
}

struct library_call *library_call_find(struct libraries *libraries, const struct plan_step *step,
                                       char message[STEP_MESSAGE_BYTES])
{
    struct library_options *options = calloc(1, sizeof *options);
    if (!options) {
        message_set(message, "out of memory");
        return NULL;
    }
    struct gemm gemm;
    bool is_gemm = gemm_of_step(step, &gemm);
    bool gemm_first = step->kind == STEP_MATMUL || (is_gemm && step->choice.library == LIBRARY_CUBLASLT);
    const struct {
        enum step_library library;
        enum library_search search;
        bool applies;
    } searches[] = {
        {LIBRARY_CUBLASLT, SEARCH_QUICK, gemm_first},
        {LIBRARY_CUDNN, SEARCH_QUICK, step->kind != STEP_MATMUL},
        {LIBRARY_CUBLASLT, SEARCH_QUICK, is_gemm && !gemm_first},
        {LIBRARY_CUDNN, SEARCH_FALLBACK, step->kind != STEP_MATMUL},
    };
    struct library_call *call = NULL;
    for (size_t i = 0; !call && i < sizeof searches / sizeof *searches; i++)
        if (searches[i].applies &&
            library_list(libraries, step, searches[i].library, searches[i].search, options, message))
            call = load_first(libraries, step, options, false, message);
    if (!call)
        call = load_first(libraries, step, options, true, message);
    if (!call && libraries->dnn.handle && step->kind != STEP_MATMUL && !loader_load_nvrtc())
        message_set(message,
                    "cuDNN needs NVRTC 13 (libnvrtc.so.13); install it, or compile with --no-libraries");
    free(options);
    return call;
}

void library_call_unload(struct library_call *call)
{
    while (call) {
        struct library_call *next = call->without_relu;
        dnn_release(&call->dnn.graph);
        lt_release(&call->lt);
        relu_release(&call->relu);
        if (call->test_bias)
            cudaFree(call->test_bias);
        free(call);
        call = next;
    }
}

static uint64_t own_workspace_bytes(const struct library_call *call)
{
    return call->step.choice.library == LIBRARY_CUDNN ? call->dnn.workspace_bytes : call->lt.workspace_bytes;
}

uint64_t library_call_workspace_bytes(const struct library_call *call)
{
    uint64_t own = own_workspace_bytes(call),
             other = call->without_relu ? own_workspace_bytes(call->without_relu) : 0;
    return own > other ? own : other;
}

char *library_call_compiled_plan(const struct library_call *call)
{
    return call->step.choice.library == LIBRARY_CUDNN ? dnn_plan_json(&call->dnn) : NULL;
}

static bool launch_as_loaded(struct library_call *call, void *const *operands, void *workspace,
                             cudaStream_t stream, char *message)
{
    const struct libraries *libraries = call->libraries;
    if (call->step.choice.library == LIBRARY_CUBLASLT)
        return lt_launch(libraries->lt, &call->lt, 1, operands, workspace, stream, message);
    if (!libraries->dnn.handle)
        return message_set(message, "a step that was planned without a GPU cannot be launched");
    return dnn_launch(libraries->dnn.handle, &call->dnn, operands, workspace, stream, message);
}

static bool check(cudaError_t error, char *message)
{
    return message_check_cuda(error, "try a fused ReLU", message);
}

/* NaN in every channel but the last of several, which has infinity: cuDNN's ReLU also has an upper clip. The
 * memory stays until the call is unloaded, since freeing it would wait for the whole GPU. */
static bool fill_test_bias(struct library_call *call, cudaStream_t stream, char *message)
{
    struct float_bits bits = float_bits_of((int)call->step.conv.math.dtype);
    size_t size = (size_t)call->step.conv.y.dims[1] * bits.bytes;
    return (call->test_bias || check(cudaMalloc(&call->test_bias, size), message)) &&
           check(cudaMemsetAsync(call->test_bias, 0xFF, size, stream), message) &&
           (size == bits.bytes ||
            check(cudaMemcpyAsync((char *)call->test_bias + size - bits.bytes, &bits.infinity, bits.bytes,
                                  cudaMemcpyHostToDevice, stream),
                  message));
}

/* Makes the ReLU's input NaN without writing to an operand, which may be a weight that others are reading.
 * cuBLASLt multiplies by a scalar, and cuDNN has a ReLU only after a bias. */
static bool launch_on_nan(struct library_call *call, const struct contraction_views *views,
                          void *const *operands, void *workspace, cudaStream_t stream, char *message)
{
    if (call->step.choice.library == LIBRARY_CUBLASLT)
        return lt_launch(call->libraries->lt, &call->lt, NAN, operands, workspace, stream, message);
    if (!fill_test_bias(call, stream, message))
        return false;
    void *changed[CONTRACTION_MAX_VIEWS];
    for (int i = 0; i < views->count; i++)
        changed[i] = views->roles[i] == VIEW_BIAS ? call->test_bias : operands[i];
    return launch_as_loaded(call, changed, workspace, stream, message);
}

/* Reads the result's first and last elements, which are in its first and last channels. */
static bool read_verdict(const struct contraction_views *views, const char *result, cudaStream_t stream,
                         bool *keeps_nan, char *message)
{
    const struct contraction_tensor *shape = &views->items[views->n_inputs];
    struct float_bits bits = float_bits_of(views->dtypes[views->n_inputs]);
    const char *end = result;
    for (int i = 0; i < 4; i++)
        end += (shape->dims[i] - 1) * shape->strides[i] * bits.bytes;
    uint32_t first = 0, last = 0;
    bool read = check(cudaMemcpyAsync(&first, result, bits.bytes, cudaMemcpyDeviceToHost, stream), message) &&
                check(cudaMemcpyAsync(&last, end, bits.bytes, cudaMemcpyDeviceToHost, stream), message) &&
                check(cudaStreamSynchronize(stream), message);
    *keeps_nan = float_bits_are_nan(bits, first) && !float_bits_are_finite(bits, last);
    return read;
}

/* The same recipe usually has a kernel without the ReLU. */
static bool separate_relu(struct library_call *call, const struct contraction_views *views, char *message)
{
    struct plan_step step = call->step;
    step_drop_activation(&step);
    relu_release(&call->relu);
    if (!relu_load(&call->relu, &views->items[views->n_inputs], views->dtypes[views->n_inputs], message))
        return false;
    char ignored[STEP_MESSAGE_BYTES];
    call->without_relu = library_call_load(call->libraries, &step, ignored);
    if (!call->without_relu)
        call->without_relu = library_call_find(call->libraries, &step, message);
    return call->without_relu;
}

static bool try_relu(struct library_call *call, void *const *operands, void *workspace, cudaStream_t stream,
                     char *message)
{
    struct contraction_views views = contraction_views(&call->step);
    bool keeps_nan = false;
    bool settled = launch_on_nan(call, &views, operands, workspace, stream, message) &&
                   read_verdict(&views, operands[views.n_inputs], stream, &keeps_nan, message) &&
                   (keeps_nan || separate_relu(call, &views, message));
    call->relu_is_untried = !settled;
    return settled;
}

bool library_call_launch(struct library_call *call, void *const *operands, void *workspace,
                         cudaStream_t stream, char message[STEP_MESSAGE_BYTES])
{
    if (call->relu_is_untried && !try_relu(call, operands, workspace, stream, message))
        return false;
    if (!call->without_relu)
        return launch_as_loaded(call, operands, workspace, stream, message);
    return launch_as_loaded(call->without_relu, operands, workspace, stream, message) &&
           relu_launch(&call->relu, operands[contraction_views(&call->step).n_inputs], stream, message);
}
