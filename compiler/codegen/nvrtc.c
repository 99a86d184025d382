#include "compiler/codegen/nvrtc.h"

#include "base/parallel.h"
#include "base/workers.h"
#include "common.cuh.h"
#include "compiler/cache.h"
#include "compiler/nvrtc_library.h"
#include "cuda.cuh.h"

#include <stdlib.h>
#include <string.h>

enum code { CUBIN_AND_PTX, SPECIFIC_CUBIN, PTX_ALONE };

/* One module's compilation. Jobs run side by side, so each has its own arena and diag. */
struct job {
    const char *source;
    uint32_t architecture;
    enum code code;
    struct bytes cubin, ptx;
    struct arena arena;
    struct diag diag;
};

/* NVRTC parses under one lock, for some 30 ms a program, which limits what threads gain. It
 * runs in worker processes instead. A request is its options and then the text, each ended by a zero. A reply
 * is this header and then the outputs that it counts. */
enum { N_OPTIONS = 5 };
enum output { OUTPUT_CUBIN, OUTPUT_PTX, OUTPUT_LOG, N_OUTPUTS };

struct reply_header {
    size_t status, sizes[N_OUTPUTS];
};

static nvrtcResult append_output(nvrtcProgram program, enum output output, size_t *size, struct text *reply)
{
    const struct {
        nvrtcResult (*get_size)(nvrtcProgram, size_t *);
        nvrtcResult (*get)(nvrtcProgram, char *);
    } getters[N_OUTPUTS] = {{nvrtc.GetCUBINSize, nvrtc.GetCUBIN},
                            {nvrtc.GetPTXSize, nvrtc.GetPTX},
                            {nvrtc.GetProgramLogSize, nvrtc.GetProgramLog}};
    nvrtcResult status = getters[output].get_size(program, size);
    if (status != NVRTC_SUCCESS || !*size)
        return status;
    char *data = allocate(*size, 1);
    status = getters[output].get(program, data);
    text_append(reply, data, *size);
    free(data);
    return status;
}

static void answer_request(struct bytes request, struct text *reply)
{
    const char *options[N_OPTIONS], *text = request.data;
    for (int i = 0; i < N_OPTIONS; i++, text += strlen(text) + 1)
        options[i] = text;
    struct reply_header header = {0};
    text_append(reply, &header, sizeof header);
    nvrtcProgram program = NULL;
    nvrtcResult status = nvrtc_load(NULL) ? nvrtc.CreateProgram(&program, text, "dialect.cu", 0, NULL, NULL)
                                          : NVRTC_ERROR_INTERNAL_ERROR;
    if (status == NVRTC_SUCCESS)
        status = nvrtc.CompileProgram(program, N_OPTIONS, options);
    for (enum output output = OUTPUT_CUBIN; status == NVRTC_SUCCESS && output <= OUTPUT_PTX; output++)
        status = append_output(program, output, &header.sizes[output], reply);
    if (program) {
        append_output(program, OUTPUT_LOG, &header.sizes[OUTPUT_LOG], reply);
        nvrtc.DestroyProgram(&program);
    }
    header.status = status;
    memcpy(reply->bytes, &header, sizeof header);
}

static bool run_nvrtc(struct job *job, const char *text, const char *const options[N_OPTIONS])
{
    struct text request = {0}, reply = {0};
    for (int i = 0; i < N_OPTIONS; i++)
        text_append(&request, options[i], strlen(options[i]) + 1);
    text_append(&request, text, strlen(text) + 1);
    workers_call(answer_request, (struct bytes){request.bytes, request.length}, &reply);
    struct reply_header header;
    memcpy(&header, reply.bytes, sizeof header);
    struct bytes outputs[N_OUTPUTS];
    for (size_t i = 0, at = sizeof header; i < N_OUTPUTS; at += header.sizes[i++])
        outputs[i] =
            (struct bytes){arena_copy(&job->arena, reply.bytes + at, header.sizes[i]), header.sizes[i]};
    text_release(&request);
    text_release(&reply);
    if (header.status != NVRTC_SUCCESS)
        return diag_error(&job->diag, "NVRTC failed for sm_%u: %s\n%s\nkernels.cu:\n%s", job->architecture,
                          nvrtc.GetErrorString((nvrtcResult)header.status),
                          (const char *)outputs[OUTPUT_LOG].data, job->source);
    job->cubin = outputs[OUTPUT_CUBIN];
    if (job->code != SPECIFIC_CUBIN)
        job->ptx = outputs[OUTPUT_PTX];
    return true;
}

static void compile_module(struct job *job)
{
    bool specific = job->code == SPECIFIC_CUBIN, has_cubin = job->code != PTX_ALONE;
    const char *options[N_OPTIONS] = {
        arena_format(&job->arena, "--gpu-architecture=%s_%u%s", has_cubin ? "sm" : "compute",
                     job->architecture, specific ? "a" : ""),
        strncmp(job->source, RARELY_RUN, strlen(RARELY_RUN)) ? "--Ofast-compile=0" : "--Ofast-compile=mid",
        "--std=c++17",
        "--disable-warnings",
        "--no-cache", /* NVRTC's own would start the driver, and hide the time of a cold compile */
    };
    const char *text =
        arena_format(&job->arena, "%s%s#line 1 \"kernels.cu\"\n%s", cuda_cuh, common_cuh, job->source);
    int version[2] = {0};
    nvrtc.Version(&version[0], &version[1]);

    struct bytes key[2 + COUNT_OF(options)] = {{text, strlen(text)}, {version, sizeof version}};
    for (size_t i = 0; i < COUNT_OF(options); i++)
        key[2 + i] = (struct bytes){options[i], strlen(options[i])};
    if ((!has_cubin || cache_get("cubin", key, COUNT_OF(key), &job->arena, &job->cubin)) &&
        (specific || cache_get("ptx", key, COUNT_OF(key), &job->arena, &job->ptx)))
        return;
    if (!run_nvrtc(job, text, options))
        return;
    if (has_cubin)
        cache_put("cubin", key, COUNT_OF(key), job->cubin);
    if (!specific)
        cache_put("ptx", key, COUNT_OF(key), job->ptx);
}

static void compile_modules(void *jobs, int64_t begin, int64_t end)
{
    for (int64_t i = begin; i < end; i++)
        compile_module((struct job *)jobs + i);
}

static struct plan_bytes keep(struct bytes bytes, struct arena *arena)
{
    return (struct plan_bytes){bytes.size ? arena_copy(arena, bytes.data, bytes.size) : NULL, bytes.size};
}

static bool compile_all(struct plan_module *modules, size_t n_modules, const struct target *target,
                        enum code code, struct arena *arena, struct diag *diag)
{
    if (n_modules && !nvrtc_load(diag))
        return false;
    struct job *jobs = allocate(n_modules, sizeof *jobs);
    for (size_t i = 0; i < n_modules; i++)
        jobs[i] =
            (struct job){.source = modules[i].source, .architecture = target->architecture, .code = code};
    parallel_for((int64_t)n_modules, 1, compile_modules, jobs);
    bool compiled = true;
    for (size_t i = 0; i < n_modules; i++) {
        compiled = diag_take_error(diag, &jobs[i].diag) && compiled;
        if (compiled) {
            modules[i].cubin = keep(jobs[i].cubin, arena);
            modules[i].ptx = keep(jobs[i].ptx, arena);
        }
        arena_release(&jobs[i].arena);
    }
    free(jobs);
    return compiled;
}

bool nvrtc_compile(struct plan_module *modules, size_t n_modules, const struct target *target,
                   struct arena *arena, struct diag *diag)
{
    return compile_all(modules, n_modules, target, CUBIN_AND_PTX, arena, diag);
}

bool nvrtc_compile_specific(struct plan_module *modules, size_t n_modules, const struct target *target,
                            struct arena *arena, struct diag *diag)
{
    return compile_all(modules, n_modules, target, SPECIFIC_CUBIN, arena, diag);
}

bool nvrtc_compile_ptx(struct plan_module *modules, size_t n_modules, const struct target *target,
                       struct arena *arena, struct diag *diag)
{
    return compile_all(modules, n_modules, target, PTX_ALONE, arena, diag);
}
