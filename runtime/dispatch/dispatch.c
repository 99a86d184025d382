#include "runtime/dispatch/dispatch.h"

#include "runtime/generated/generated.h"
#include "runtime/library/call.h"
#include "runtime/plan/step_kind.h"

#include <stdlib.h>
#include <string.h>

struct loaded_step {
    struct library_call *call; /* NULL for a tensor-core kernel */
    struct generated_plan generated;
    /* What follows either of them, where a kernel with a generated epilogue did not load. */
    struct generated_plan loop;
    uint32_t first_loop_operand;

    /* Of a step that dispatch_prepare shares. Only the request's kind, description, choice and workspace size
     * count, and it owns the choice's data. */
    struct plan_step request;
    char fallback_reason[STEP_MESSAGE_BYTES];
    struct loaded_step *next;
};

struct dispatcher {
    struct libraries *libraries;
    struct loaded_step *prepared;
};

uint64_t dispatch_version(enum step_library library)
{
    return library == LIBRARY_GENERATED ? GENERATED_VERSION : library_version(library);
}

static struct loaded_step *create_step(char *message)
{
    struct loaded_step *loaded = calloc(1, sizeof *loaded);
    if (!loaded)
        message_set(message, "out of memory");
    return loaded;
}

static bool load_choice(struct libraries *libraries, const struct plan_step *step, struct loaded_step *loaded,
                        char *message)
{
    if (step->choice.library != LIBRARY_GENERATED) {
        loaded->call = library_call_load(libraries, step, message);
        return loaded->call;
    }
    if (generated_load(step, &loaded->generated, message) &&
        choice_workspace_fits(dispatch_workspace_bytes(loaded), step, message))
        return true;
    generated_release(&loaded->generated);
    return false;
}

static bool load_epilogue(const struct plan_step *step, struct loaded_step *loaded, char *message)
{
    loaded->first_loop_operand = step->n_operands - step->n_epilogue_operands;
    return !step->n_epilogue_operands || loaded->generated.record.n_operands == step->n_operands ||
           generated_load_loop_kernel(step, &loaded->loop, message);
}

struct loaded_step *dispatch_load(struct libraries *libraries, const struct plan_step *step,
                                  char message[STEP_MESSAGE_BYTES])
{
    struct loaded_step *loaded = create_step(message);
    if (loaded && load_choice(libraries, step, loaded, message) && load_epilogue(step, loaded, message))
        return loaded;
    dispatch_unload(loaded);
    return NULL;
}

void dispatch_unload(struct loaded_step *step)
{
    if (!step)
        return;
    library_call_unload(step->call);
    generated_release(&step->generated);
    generated_release(&step->loop);
    free((void *)step->request.choice.data.data);
    free(step);
}

uint64_t dispatch_workspace_bytes(const struct loaded_step *step)
{
    return step->call ? library_call_workspace_bytes(step->call)
                      : (uint64_t)step->generated.record.launch.workspace_bytes;
}

char *dispatch_compiled_plan(const struct loaded_step *step)
{
    return step->call ? library_call_compiled_plan(step->call) : NULL;
}

bool dispatch_launch(struct loaded_step *step, void *const *operands, void *workspace, cudaStream_t stream,
                     bool dependent, char message[STEP_MESSAGE_BYTES])
{
    bool launched = step->call
                        ? library_call_launch(step->call, operands, workspace, stream, message)
                        : generated_launch(&step->generated, operands, workspace, stream, dependent, message);
    return launched &&
           (!step->loop.module ||
            generated_launch(&step->loop, operands + step->first_loop_operand, NULL, stream, false, message));
}

struct dispatcher *dispatcher_create(struct libraries *libraries)
{
    struct dispatcher *dispatcher = libraries ? calloc(1, sizeof *dispatcher) : NULL;
    if (dispatcher)
        dispatcher->libraries = libraries;
    else
        libraries_destroy(libraries);
    return dispatcher;
}

void dispatcher_destroy(struct dispatcher *dispatcher)
{
    if (!dispatcher)
        return;
    for (struct loaded_step *step = dispatcher->prepared, *next; step; step = next) {
        next = step->next;
        dispatch_unload(step);
    }
    libraries_destroy(dispatcher->libraries);
    free(dispatcher);
}

static bool load_choice_or_other(struct libraries *libraries, const struct plan_step *step,
                                 struct loaded_step *loaded, char *message)
{
    char reason[STEP_MESSAGE_BYTES] = "";
    if (step->choice.data.size && load_choice(libraries, step, loaded, reason))
        return true;
    memcpy(loaded->fallback_reason, reason, sizeof reason);
    loaded->call = library_call_find(libraries, step, message);
    if (!loaded->call && step->choice.library == LIBRARY_GENERATED && *reason)
        message_set(message, "%s, and no library runs the step", reason);
    return loaded->call;
}

static bool same_bytes(struct plan_bytes a, struct plan_bytes b)
{
    return a.size == b.size && (!a.size || !memcmp(a.data, b.data, a.size));
}

static bool same_request(const struct plan_step *a, const struct plan_step *b)
{
    return a->kind == b->kind && a->workspace.size == b->workspace.size &&
           a->choice.library == b->choice.library && a->choice.version == b->choice.version &&
           same_bytes(step_description(a), step_description(b)) && same_bytes(a->choice.data, b->choice.data);
}

static bool remember_request(struct loaded_step *loaded, const struct plan_step *step)
{
    struct plan_bytes data = step->choice.data;
    void *copy = data.size ? malloc(data.size) : NULL;
    if (data.size && !copy)
        return false;
    if (copy)
        memcpy(copy, data.data, data.size);
    loaded->request = *step;
    loaded->request.choice.data.data = copy;
    return true;
}

struct loaded_step *dispatch_prepare(struct dispatcher *dispatcher, const struct plan_step *step,
                                     char message[STEP_MESSAGE_BYTES])
{
    for (struct loaded_step *known = dispatcher->prepared; known; known = known->next)
        if (same_request(&known->request, step))
            return known;

    struct loaded_step *loaded = create_step(message);
    if (!loaded || !load_choice_or_other(dispatcher->libraries, step, loaded, message) ||
        !load_epilogue(step, loaded, message) ||
        !(remember_request(loaded, step) || message_set(message, "out of memory"))) {
        dispatch_unload(loaded);
        return NULL;
    }
    loaded->next = dispatcher->prepared;
    return dispatcher->prepared = loaded;
}

const char *dispatch_fallback_reason(const struct loaded_step *step)
{
    return *step->fallback_reason ? step->fallback_reason : NULL;
}
