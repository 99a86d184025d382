/* The ways that cuDNN and cuBLASLt offer for a contraction, on the calling thread's current device. call.h
 * runs one of them. Several threads may list and load at once.
 *
 * A choice's data is text. Its first line is a recipe, which is valid for one version of its library:
 *     sm_90 form 0 engine 41 knobs 2=3 14=4      a cuDNN graph form, engine and knob settings
 *     algorithm 1f00000042 0 ...                 the eight words of a cuBLASLt algorithm
 * A cuDNN engine that compiles its kernel may follow that with its plan as JSON, which holds the machine
 * code. That loads only under the same driver API and multiprocessor count; elsewhere the recipe compiles
 * again. */
#ifndef RUNTIME_LIBRARY_LIBRARY_H
#define RUNTIME_LIBRARY_LIBRARY_H

#include "runtime/choice.h"

enum { LIBRARY_MAX_OPTIONS = 192 };

enum library_search {
    SEARCH_QUICK,    /* the usual ranking */
    SEARCH_THOROUGH, /* a slower one, which may find more */
    SEARCH_FALLBACK  /* whatever works, unranked */
};

struct library_option {
    enum step_library library;
    char recipe[CHOICE_RECIPE_BYTES];
    uint64_t workspace_bytes;
    int rank; /* its place in the ranking that it came from; 0 is the favourite */
    bool tensor_cores;
    bool compiles;       /* loading it compiles a kernel, which takes about a second */
    bool calls_cublaslt; /* a cuDNN engine that hands the work on */
    bool last_resort;    /* not deterministic, or less exact than FP32 accumulation */
};

struct library_options {
    struct library_option items[LIBRARY_MAX_OPTIONS];
    size_t count;
};

/* The libraries' handles, each made when a step first needs it. One thread at a time may launch with them, on
 * any number of streams. */
struct libraries;

/* NULL when memory runs out. Touches neither the GPU nor a library. */
struct libraries *libraries_create(void);
/* Accepts NULL. Unload its calls first. */
void libraries_destroy(struct libraries *libraries);

/* Lists and loads cuDNN's options for a GPU that need not be here, described in cuDNN's JSON. It cannot
 * launch. Without a driver, cuDNN leaves out the options that compile. */
struct libraries *libraries_create_deviceless(uint32_t architecture, const char *device_json,
                                              char message[STEP_MESSAGE_BYTES]);

/* Loads both. The message names one that is missing. */
bool libraries_are_installed(char message[STEP_MESSAGE_BYTES]);
/* 0 for anything but the two libraries, and for one that is missing. */
uint64_t library_version(enum step_library library);
const char *library_name(enum step_library library);

/* Whether the step has a form that this library takes, by rules that need no GPU. For cuBLASLt and for
 * attention that is the whole answer; for a convolution, cuDNN must also list an option. */
bool library_takes(enum step_library library, const struct plan_step *step, uint32_t architecture);

/* Appends the options that are not listed yet, best first. All keep the description's numerical limits and
 * need at most step->workspace.size bytes. False, with the library's reason, when it offers none. */
bool library_list(struct libraries *libraries, const struct plan_step *step, enum step_library library,
                  enum library_search search, struct library_options *options,
                  char message[STEP_MESSAGE_BYTES]);

/* The choice points into the option. */
struct step_choice library_option_choice(const struct library_option *option);

#endif
