#include "compiler/nvrtc_library.h"

#include "runtime/library/loader.h"

#include <dlfcn.h>
#include <pthread.h>

struct nvrtc_functions nvrtc;
static bool is_loaded;

static void find_functions(void)
{
    void *library = loader_load_nvrtc();
    if (!library)
        return;
    is_loaded = true;
#define FIND(name) is_loaded &= (nvrtc.name = (__typeof__(nvrtc.name))dlsym(library, "nvrtc" #name)) != NULL;
    NVRTC_FUNCTIONS(FIND)
}

bool nvrtc_load(struct diag *diag)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_functions);
    if (!is_loaded && diag)
        diag_error(diag,
                   "compiling for a GPU needs NVRTC 13 (libnvrtc.so.13); install it, or add its folder to "
                   "LD_LIBRARY_PATH");
    return is_loaded;
}
