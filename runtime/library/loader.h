/* cuDNN and cuBLASLt are not linked. Each is loaded when a step first needs it, and stays for the life of the
 * process, so a plan that uses neither runs where they are not installed. */
#ifndef RUNTIME_LIBRARY_LOADER_H
#define RUNTIME_LIBRARY_LOADER_H

#include "runtime/choice.h"
#include "runtime/library/functions.def"

#include <cublasLt.h>
#include <cudnn.h>

/* `cudnn.Create` is cudnnCreate, once the library has been loaded. */
#define POINTER(prefix, name) __typeof__(prefix##name) *(name);
extern struct cudnn_functions {
    CUDNN_FUNCTIONS(POINTER)
} cudnn;
extern struct cublaslt_functions {
    CUBLASLT_FUNCTIONS(POINTER)
} cublaslt;
#undef POINTER

/* Fills the library's table unless it is full. The message names a library that is missing. */
bool loader_load(enum step_library library, char message[STEP_MESSAGE_BYTES]);

/* Folders to search before the system's, with colons between them. False when memory runs out. */
bool loader_set_path(const char *folders);

/* NVRTC opens its other half, libnvrtc-builtins, by name alone. That fails wherever its folder is not on the
 * system's path: in NVIDIA's wheels, and in a toolkit that is found through an rpath. So load it before NVRTC
 * compiles, also for cuDNN. Returns its handle for dlsym, or NULL if it is missing. */
void *loader_load_nvrtc(void);

#endif
