#include "runtime/library/handles.h"

#include "runtime/library/loader.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdlib.h>

enum { CONTEXT_ID_VERSION = 12000 };

static const unsigned long long unknown_context = ~0ull;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct handles *idle;

/* No number is used twice, so handles from before a cudaDeviceReset are never lent again. */
static unsigned long long current_context(void)
{
    CUresult (*get_id)(CUcontext, unsigned long long *) = NULL;
    unsigned long long id = 0;
    if (cudaGetDriverEntryPointByVersion("cuCtxGetId", (void **)&get_id, CONTEXT_ID_VERSION,
                                         cudaEnableDefault, NULL) != cudaSuccess)
        (void)cudaGetLastError();
    return get_id && get_id(NULL, &id) == CUDA_SUCCESS ? id : unknown_context;
}

struct handles *handles_borrow(void)
{
    unsigned long long context = current_context();
    pthread_mutex_lock(&lock);
    struct handles **link = &idle;
    while (*link && (*link)->context != context)
        link = &(*link)->next;
    struct handles *handles = *link;
    if (handles)
        *link = handles->next;
    pthread_mutex_unlock(&lock);
    if (!handles && (handles = calloc(1, sizeof *handles)))
        handles->context = context;
    return handles;
}

static void destroy(struct handles *handles)
{
    if (handles->dnn)
        cudnn.Destroy(handles->dnn);
    if (handles->lt)
        cublaslt.Destroy(handles->lt);
    free(handles);
}

void handles_return(struct handles *handles)
{
    if (!handles)
        return;
    if (handles->context == unknown_context ||
        (handles->dnn && cudnn.SetStream(handles->dnn, NULL) != CUDNN_STATUS_SUCCESS)) {
        destroy(handles);
        return;
    }
    pthread_mutex_lock(&lock);
    handles->next = idle;
    idle = handles;
    pthread_mutex_unlock(&lock);
}
