/* Generated source to machine code, through NVRTC and the cache. */
#ifndef COMPILER_CODEGEN_NVRTC_H
#define COMPILER_CODEGEN_NVRTC_H

#include "base/memory.h"
#include "compiler/target.h"
#include "runtime/plan/plan.h"

/* A source that begins with this line is optimised less, which compiles a large one nearly three times as
 * fast. */
#define RARELY_RUN "/* rarely run */\n"

/* Fills each module's cubin and ptx (in the arena) from its source, on all cores. Needs no GPU. The same
 * source gives the same bytes. An error carries NVRTC's log and the source. */
bool nvrtc_compile(struct plan_module *modules, size_t n_modules, const struct target *target,
                   struct arena *arena, struct diag *diag);
/* The same with the instructions that only the target's architecture has, as sm_90a has wgmma. No other GPU
 * can take such PTX, so the modules get none. */
bool nvrtc_compile_specific(struct plan_module *modules, size_t n_modules, const struct target *target,
                            struct arena *arena, struct diag *diag);
/* For code that only later GPUs run, which take no cubin of the target's. */
bool nvrtc_compile_ptx(struct plan_module *modules, size_t n_modules, const struct target *target,
                       struct arena *arena, struct diag *diag);

#endif
