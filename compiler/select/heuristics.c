#include "compiler/select/heuristics.h"

#include "base/map.h"
#include "compiler/cache.h"
#include "compiler/nvrtc_library.h"
#include "compiler/select/operands.h"

#include <cudnn_version.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum {
    /* Enough for the counters and tile descriptors of any kernel without split-K. */
    GEMM_WORKSPACE_BYTES = 1 << 20,
    SPLIT_WORKSPACE_LIMIT = 16 << 20,
    TILE_ELEMENTS = 128 * 128,
    LEAST_K_OF_A_SPLIT = 512
};

/* Raise it when a change here gives other answers, so that cached ones are not used. */
static const char revision[] = "1";

/* Why cuDNN answers nothing; empty while it does. */
static pthread_mutex_t failure_lock = PTHREAD_MUTEX_INITIALIZER;
static char failure[STEP_MESSAGE_BYTES];

static void record_failure(const char message[STEP_MESSAGE_BYTES])
{
    pthread_mutex_lock(&failure_lock);
    snprintf(failure, sizeof failure, "%s", message);
    pthread_mutex_unlock(&failure_lock);
}

static bool has_failed(void)
{
    pthread_mutex_lock(&failure_lock);
    bool failed = *failure;
    pthread_mutex_unlock(&failure_lock);
    return failed;
}

bool heuristics_check(const struct target *target, struct diag *diag)
{
    char missing[STEP_MESSAGE_BYTES];
    if (target->no_libraries)
        return true;
    if (!libraries_are_installed(missing))
        return diag_error(diag, "%s", missing);
    pthread_mutex_lock(&failure_lock);
    bool answered =
        !*failure ||
        diag_error(diag,
                   "cuDNN %" PRIu64 " cannot plan for sm_%" PRIu32
                   " (%s); check its installation, or use the cuDNN that mpc was built with, %d.%d",
                   library_version(LIBRARY_CUDNN), target->architecture, failure, CUDNN_MAJOR, CUDNN_MINOR);
    pthread_mutex_unlock(&failure_lock);
    return answered;
}

/* The fields that ir/gpus.def lacks are an H100's. cuDNN refuses a description that leaves out any. */
struct libraries *heuristics_libraries(const struct target *target, char message[STEP_MESSAGE_BYTES])
{
    nvrtc_load(NULL); /* cuDNN would not search for it where we do */
    const struct gpu *limits = gpu_of(target->architecture);
    struct text json = {0};
    text_format(
        &json,
        "{\"deviceVer\":%u,\"multiProcessorCount\":%d,\"maxSharedMemoryPerBlockOptin\":%d,"
        "\"maxThreadsPerSM\":%d,\"maxCtasPerSM\":%d,\"reservedSharedMemoryPerBlock\":%d,\"driverVer\":%d,"
        "\"maxSharedMemoryPerBlock\":49152,\"maxThreadsPerBlock\":1024,\"warpSize\":32,"
        "\"maxGridSize\":[2147483647,65535,65535],\"maxBlockSize\":[1024,1024,64],"
        "\"regsPerBlock\":65536,\"maxRegistersPerSM\":65536,\"supportCoopLaunch\":1,\"isTccDriver\":0,"
        "\"totalGlobalMem\":85017493504,\"l2CacheSize\":52428800,\"smClockRateKHz\":1980000,"
        "\"memClockRateKHz\":2619000,\"memoryBusWidth\":5120,"
        "\"cudaDeviceId\":0,\"pciDeviceId\":0,\"deviceName\":\"sm_%u\"}",
        10 * target->architecture, target->multiprocessors, limits->shared_kib << 10, limits->threads,
        limits->blocks, target_has(target, GPU_ASYNC_COPY) ? 1024 : 0, CUDART_VERSION, target->architecture);
    struct libraries *libraries =
        libraries_create_deviceless(target->architecture, text_string(&json), message);
    text_release(&json);
    return libraries;
}

/* cuBLASLt ranks nothing without a GPU. A small result with a long K gets room for split-K. */
static struct selection gemm_selection(const struct target *target, const struct plan_step *step)
{
    struct contraction_operands operands = contraction_operands(step);
    const int64_t *dims = operands.views[operands.result].dims;
    int64_t elements = dims[0] * dims[1] * dims[2] * dims[3];
    int64_t splits =
        MIN(target->multiprocessors / divide_up(elements, TILE_ELEMENTS), operands.k / LEAST_K_OF_A_SPLIT);
    int64_t accumulator_bytes =
        splits > 1 ? MIN(splits * elements * (int64_t)sizeof(float), SPLIT_WORKSPACE_LIMIT) : 0;
    return (struct selection){LIBRARY_CUBLASLT, "",
                              (uint64_t)round_up(GEMM_WORKSPACE_BYTES + accumulator_bytes, PLAN_ALIGNMENT)};
}

/* cuDNN lists the engines that compile or call cuBLASLt only where there is a driver. They are passed over,
 * so that the plan is the same without one. */
static const struct library_option *first_option(const struct library_options *options, uint64_t limit,
                                                 bool last_resort)
{
    for (size_t i = 0; i < options->count; i++) {
        const struct library_option *option = &options->items[i];
        if (!option->compiles && !option->calls_cublaslt && option->last_resort == last_resort &&
            option->workspace_bytes <= limit)
            return option;
    }
    return NULL;
}

/* cuDNN's statuses do not tell a step that it refuses from a fault of its own, so this asks for a convolution
 * that it runs on every GPU. */
static void check_cudnn(struct libraries *libraries, struct library_options *options)
{
    const struct contraction_tensor image = {{1, 8, 8, 8}, {512, 64, 8, 1}},
                                    filter = {{8, 8, 3, 3}, {72, 9, 3, 1}};
    const struct plan_step step = {STEP_CONV,
                                   .conv = {{DTYPE_F32, .alignment = PLAN_ALIGNMENT},
                                            CONV_FORWARD,
                                            image,
                                            filter,
                                            image,
                                            .stride = {1, 1},
                                            .dilation = {1, 1},
                                            .before = {1, 1},
                                            .after = {1, 1},
                                            .groups = 1},
                                   .workspace.size = UINT64_MAX};
    char message[STEP_MESSAGE_BYTES];
    if (!library_list(libraries, &step, LIBRARY_CUDNN, SEARCH_FALLBACK, options, message))
        record_failure(message);
}

static bool find_engine(const struct target *target, const struct plan_step *step,
                        struct library_option *found)
{
    char message[STEP_MESSAGE_BYTES];
    struct libraries *libraries = heuristics_libraries(target, message);
    if (!libraries) {
        record_failure(message);
        return false;
    }
    struct library_options *options = allocate(1, sizeof *options);
    struct plan_step unlimited = *step;
    unlimited.workspace.size = UINT64_MAX;
    uint64_t limit = selection_workspace_limit(step);
    library_list(libraries, &unlimited, LIBRARY_CUDNN, SEARCH_QUICK, options, message);
    if (!first_option(options, limit, false))
        library_list(libraries, &unlimited, LIBRARY_CUDNN, SEARCH_FALLBACK, options, message);
    const struct library_option *option = first_option(options, limit, false);
    option = option ? option : first_option(options, UINT64_MAX, false);
    option = option ? option : first_option(options, limit, true);
    bool exists = option;
    if (exists)
        *found = *option;
    else
        check_cudnn(libraries, options);
    free(options);
    libraries_destroy(libraries);
    return exists;
}

static bool select_conv(const struct target *target, const struct plan_step *step, struct arena *arena,
                        struct selection *selection)
{
    struct library_option engine;
    bool has_engine =
        library_takes(LIBRARY_CUDNN, step, target->architecture) && find_engine(target, step, &engine);
    /* A large workspace means that cuDNN copies an operand, which cuBLASLt reads where it lies. */
    if (library_takes(LIBRARY_CUBLASLT, step, target->architecture) &&
        (!has_engine || !engine.tensor_cores || engine.workspace_bytes > GEMM_WORKSPACE_BYTES)) {
        *selection = gemm_selection(target, step);
        return true;
    }
    if (!has_engine)
        return false;
    /* Where no tensor core helps, as in a depthwise convolution, the GPU's ranking often starts with an
     * engine that is not listed without a driver, so the choice is left to the time of loading. */
    *selection =
        (struct selection){LIBRARY_CUDNN, engine.tensor_cores ? arena_format(arena, "%s", engine.recipe) : "",
                           selection_workspace(engine.workspace_bytes), engine.tensor_cores};
    return true;
}

/* Only starting cuDNN is slow enough to want the disk. A refusal is not kept, since a broken installation
 * refuses too. */
static bool select_conv_cached(const struct target *target, const struct plan_step *step, const char *key,
                               struct arena *arena, struct selection *selection)
{
    struct bytes pieces[] = {{revision, sizeof revision}, {key, strlen(key)}}, cached;
    json_t *json = cache_get("heuristics", pieces, COUNT_OF(pieces), arena, &cached)
                       ? json_loadb(cached.data, cached.size, 0, NULL)
                       : NULL;
    bool known = selection_from_json(json, arena, selection);
    json_decref(json);
    if (known)
        return true;
    if (!select_conv(target, step, arena, selection) || has_failed())
        return false;
    json = selection_to_json(selection);
    char *text = json_dumps(json, JSON_COMPACT);
    if (text)
        cache_put("heuristics", pieces, COUNT_OF(pieces), (struct bytes){text, strlen(text)});
    free(text);
    json_decref(json);
    return true;
}

static void ask_libraries(const struct target *target, const struct plan_step *step, const char *key,
                          struct arena *arena, struct selection *selection)
{
    if (step->kind == STEP_CONV) {
        if (!select_conv_cached(target, step, key, arena, selection))
            selection->library = LIBRARY_DEFAULT;
    } else if (library_takes(LIBRARY_CUBLASLT, step, target->architecture))
        *selection = gemm_selection(target, step);
    else if (library_takes(LIBRARY_CUDNN, step, target->architecture))
        *selection = (struct selection){LIBRARY_CUDNN, "", selection_attention_workspace(step)};
}

/* With its own lock, since cuDNN takes milliseconds over each, and can answer for several steps at once. */
struct answer {
    pthread_mutex_t lock;
    bool is_known;
    struct selection selection;
};

const struct selection *heuristics_select(const struct target *target, const struct plan_step *step)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct map answers;
    static struct arena answer_arena;

    if (target->no_libraries)
        return NULL;
    struct arena scratch = {0};
    const char *key =
        arena_format(&scratch, "%s on %d", selection_key(step, target, &scratch), target->multiprocessors);
    pthread_mutex_lock(&lock);
    void **slot = map_slot(&answers, key, strlen(key));
    if (!*slot)
        *slot = arena_copy(&answer_arena, &(struct answer){PTHREAD_MUTEX_INITIALIZER}, sizeof(struct answer));
    struct answer *answer = *slot;
    pthread_mutex_unlock(&lock);

    pthread_mutex_lock(&answer->lock);
    if (!answer->is_known) {
        struct selection *selection = &answer->selection;
        ask_libraries(target, step, key, &scratch, selection);
        pthread_mutex_lock(&lock);
        selection->data = arena_format(&answer_arena, "%s", selection->data ? selection->data : "");
        pthread_mutex_unlock(&lock);
        answer->is_known = true;
    }
    pthread_mutex_unlock(&answer->lock);
    arena_release(&scratch);
    return answer->selection.library == LIBRARY_DEFAULT ? NULL : &answer->selection;
}
