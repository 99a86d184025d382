#include "runtime/library/libraries.h"

#include "runtime/library/handles.h"
#include "runtime/library/loader.h"

#include <stdlib.h>
#include <string.h>

struct libraries *libraries_create(void)
{
    struct libraries *libraries = calloc(1, sizeof *libraries);
    if (libraries && pthread_mutex_init(&libraries->opening, NULL)) {
        free(libraries);
        return NULL;
    }
    return libraries;
}

struct libraries *libraries_create_deviceless(uint32_t architecture, const char *device_json,
                                              char message[STEP_MESSAGE_BYTES])
{
    if (!loader_load(LIBRARY_CUDNN, message))
        return NULL;
    struct libraries *libraries = libraries_create();
    if (!libraries) {
        message_set(message, "out of memory");
        return NULL;
    }
    struct dnn_graph *graph = &libraries->described_device;
    dnn_descriptor properties = dnn_create(graph, CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR);
    dnn_set(graph, properties, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR,
            (int64_t)strlen(device_json), device_json);
    dnn_finalize(graph, properties, "take the description of a GPU");
    libraries->dnn = (struct dnn_device){.properties = properties, .architecture = architecture};
    if (!graph->failed)
        return libraries;
    message_set(message, "%s", graph->message);
    libraries_destroy(libraries);
    return NULL;
}

void libraries_destroy(struct libraries *libraries)
{
    if (!libraries)
        return;
    dnn_release(&libraries->described_device);
    handles_return(libraries->borrowed);
    pthread_mutex_destroy(&libraries->opening);
    free(libraries);
}

static bool borrow_handles(struct libraries *libraries, char *message)
{
    if (!libraries->borrowed)
        libraries->borrowed = handles_borrow();
    return libraries->borrowed || message_set(message, "out of memory");
}

static bool open_cudnn(struct libraries *libraries, char *message)
{
    int device = 0;
    uint32_t architecture = 0;
    cudaError_t error = choice_current_gpu(&device, &architecture);
    if (error)
        return message_set(message, "cuDNN has no GPU: %s", cudaGetErrorString(error));
    if (!loader_load(LIBRARY_CUDNN, message) || !borrow_handles(libraries, message))
        return false;
    loader_load_nvrtc();
    cudnnHandle_t handle = libraries->borrowed->dnn;
    if (!handle && !dnn_check(cudnn.Create(&handle), "start", message))
        return false;
    libraries->borrowed->dnn = handle;
    libraries->dnn = (struct dnn_device){.handle = handle, .architecture = architecture};
    return true;
}

static bool open_cublaslt(struct libraries *libraries, char *message)
{
    if (!loader_load(LIBRARY_CUBLASLT, message) || !borrow_handles(libraries, message))
        return false;
    cublasLtHandle_t handle = libraries->borrowed->lt;
    cublasStatus_t status = handle ? CUBLAS_STATUS_SUCCESS : cublaslt.Create(&handle);
    if (status != CUBLAS_STATUS_SUCCESS)
        return message_set(message, "cuBLASLt could not start: %s", cublaslt.GetStatusName(status));
    libraries->lt = libraries->borrowed->lt = handle;
    return true;
}

bool libraries_open(struct libraries *libraries, enum step_library library, char *message)
{
    bool opened;
    pthread_mutex_lock(&libraries->opening);
    if (library == LIBRARY_CUDNN)
        opened = libraries->dnn.handle || libraries->dnn.properties || open_cudnn(libraries, message);
    else if (library == LIBRARY_CUBLASLT)
        opened = libraries->lt || open_cublaslt(libraries, message);
    else
        opened = message_set(message, "the choice names no library");
    pthread_mutex_unlock(&libraries->opening);
    return opened;
}

uint64_t library_version(enum step_library library)
{
    char ignored[STEP_MESSAGE_BYTES];
    if ((library != LIBRARY_CUDNN && library != LIBRARY_CUBLASLT) || !loader_load(library, ignored))
        return 0;
    return library == LIBRARY_CUDNN ? cudnn.GetVersion() : cublaslt.GetVersion();
}

bool libraries_are_installed(char message[STEP_MESSAGE_BYTES])
{
    return loader_load(LIBRARY_CUBLASLT, message) && loader_load(LIBRARY_CUDNN, message);
}

const char *library_name(enum step_library library)
{
    static const char *const names[] = {[LIBRARY_DEFAULT] = "no library",
                                        [LIBRARY_CUDNN] = "cuDNN",
                                        [LIBRARY_CUBLASLT] = "cuBLASLt",
                                        [LIBRARY_GENERATED] = "generated"};
    return names[library];
}

bool library_takes(enum step_library library, const struct plan_step *step, uint32_t architecture)
{
    struct gemm gemm;
    if (library == LIBRARY_CUDNN)
        return dnn_takes(step, architecture);
    if (library != LIBRARY_CUBLASLT || !gemm_of_step(step, &gemm))
        return false;
    /* cuBLASLt has FP8 kernels from sm_89 on, and BF16 ones from sm_80 on. */
    return architecture >= (gemm.factors.dtypes[1] == MPC_E4M3                      ? 89
                            : gemm.factors.dtypes[1] || gemm.math.dtype == MPC_BF16 ? 80
                                                                                    : 0);
}

bool library_list(struct libraries *libraries, const struct plan_step *step, enum step_library library,
                  enum library_search search, struct library_options *options,
                  char message[STEP_MESSAGE_BYTES])
{
    if (!libraries_open(libraries, library, message))
        return false;
    return library == LIBRARY_CUDNN ? dnn_list(&libraries->dnn, step, search, options, message)
                                    : lt_list(libraries->lt, step, search, options, message);
}

struct step_choice library_option_choice(const struct library_option *option)
{
    return (struct step_choice){
        option->library, library_version(option->library), {option->recipe, strlen(option->recipe)}};
}
