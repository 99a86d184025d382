#include "runtime/library/loader.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct cudnn_functions cudnn;
struct cublaslt_functions cublaslt;

struct library {
    const char *title, *file;
    const char *symbols; /* in the table's order, each ended by a NUL */
    void *table;
    bool is_loaded;
};

#define SYMBOL(prefix, name) #prefix #name "\0"
static struct library dnn = {"cuDNN 9", "libcudnn.so.9", CUDNN_FUNCTIONS(SYMBOL), &cudnn},
                      lt = {"cuBLASLt 13", "libcublasLt.so.13", CUBLASLT_FUNCTIONS(SYMBOL), &cublaslt};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char *search_path;
static void *nvrtc;

static void *open_in(const char *folder, size_t length, const char *file)
{
    char path[PATH_MAX];
    int needed = snprintf(path, sizeof path, "%.*s/%s", (int)length, folder, file);
    return length && needed < PATH_MAX ? dlopen(path, RTLD_LAZY) : NULL;
}

static void *open_beside(void *library, const char *file)
{
    char folder[PATH_MAX];
    return library && !dlinfo(library, RTLD_DI_ORIGIN, folder) ? open_in(folder, strlen(folder), file) : NULL;
}

/* A process has room for one of each library, so one that is loaded already comes first. */
static void *find(const char *file)
{
    void *handle = dlopen(file, RTLD_LAZY | RTLD_NOLOAD);
    for (const char *folder = search_path; !handle && folder && *folder; folder += *folder == ':') {
        size_t length = strcspn(folder, ":");
        handle = open_in(folder, length, file);
        folder += length;
    }
    handle = handle ? handle : dlopen(file, RTLD_LAZY);
    handle = handle ? handle : open_beside(dlopen("libcudart.so.13", RTLD_LAZY | RTLD_NOLOAD), file);
    return handle ? handle : dlopen(file, RTLD_LAZY); /* so that dlerror has the system's reason */
}

static bool load(struct library *library, char *message)
{
    if (library->is_loaded)
        return true;
    void *handle = find(library->file), *function = handle;
    char *slot = library->table;
    for (const char *symbol = library->symbols; function && *symbol; symbol += strlen(symbol) + 1) {
        function = dlsym(handle, symbol);
        memcpy(slot, (const void *)&function, sizeof function);
        slot += sizeof function;
    }
    library->is_loaded = function;
    return function || message_set(message, "%s is needed (%s); install it, or compile with --no-libraries",
                                   library->title, dlerror());
}

bool loader_load(enum step_library library, char message[STEP_MESSAGE_BYTES])
{
    pthread_mutex_lock(&lock);
    /* Some of cuDNN's engines open cuBLASLt, and would not search where we do. */
    bool loaded = load(&lt, message);
    if (library == LIBRARY_CUDNN)
        loaded = load(&dnn, message) && loaded;
    pthread_mutex_unlock(&lock);
    return loaded;
}

bool loader_set_path(const char *folders)
{
    char *copy = strdup(folders);
    if (!copy)
        return false;
    pthread_mutex_lock(&lock);
    free(search_path);
    search_path = copy;
    pthread_mutex_unlock(&lock);
    return true;
}

static void load_nvrtc(void)
{
    pthread_mutex_lock(&lock);
    nvrtc = find("libnvrtc.so.13");
    pthread_mutex_unlock(&lock);
    int (*get_version)(int *, int *) = nvrtc ? (int (*)(int *, int *))dlsym(nvrtc, "nvrtcVersion") : NULL;
    int major = 0, minor = 0;
    if (!get_version || get_version(&major, &minor))
        return;
    char name[NAME_MAX];
    snprintf(name, sizeof name, "libnvrtc-builtins.so.%d.%d", major, minor);
    open_beside(nvrtc, name);
}

void *loader_load_nvrtc(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_nvrtc);
    return nvrtc;
}
