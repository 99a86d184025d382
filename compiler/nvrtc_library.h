/* NVRTC is not linked: starting it takes longer than a small command does, and many need none of it. */
#ifndef COMPILER_NVRTC_LIBRARY_H
#define COMPILER_NVRTC_LIBRARY_H

#include "base/diag.h"

#include <nvrtc.h>

/* clang-format off */
#define NVRTC_FUNCTIONS(X) \
    X(CompileProgram) X(CreateProgram) X(DestroyProgram) X(GetCUBIN) X(GetCUBINSize) X(GetErrorString) \
    X(GetNumSupportedArchs) X(GetProgramLog) X(GetProgramLogSize) X(GetPTX) X(GetPTXSize) \
    X(GetSupportedArchs) X(Version)
/* clang-format on */

/* `nvrtc.Version` is nvrtcVersion, once nvrtc_load has succeeded. */
#define NVRTC_POINTER(name) __typeof__(nvrtc##name) *(name);
extern struct nvrtc_functions {
    NVRTC_FUNCTIONS(NVRTC_POINTER)
} nvrtc;

/* Threads may call this at once. `diag` may be NULL. */
bool nvrtc_load(struct diag *diag);

#endif
