/* A plan in memory: what the compiler writes and a device runs. docs/reference/plan-format.md has the file's
 * bytes. */
#ifndef RUNTIME_PLAN_PLAN_H
#define RUNTIME_PLAN_PLAN_H

#include "runtime/plan/bucket.h"
#include "runtime/plan/contraction.h"

#include <stdbool.h>
#include <stddef.h>

enum { PLAN_MAX_RANK = 8, PLAN_MAX_STREAMS = 4, PLAN_MAX_CLUSTER = 16, PLAN_ALIGNMENT = 256 };

/* The most blocks that every GPU with clusters allows in one. A kernel must ask for more. */
enum { PLAN_PORTABLE_CLUSTER = 8 };

/* Each space is one allocation, aligned to PLAN_ALIGNMENT. */
enum plan_space {
    SPACE_ARENA, /* a context's activations and workspaces; undefined at a run's start, but see `follows` */
    SPACE_CONSTANTS, /* read-only, shared by all contexts */
    SPACE_IO,        /* one context's inputs and outputs; a run never writes an input */
    SPACE_STATUS,    /* the STATUS_WORDS, which the host can read at any time */
    SPACE_STATE,     /* one context's values that last from run to run, starting as plan->state */
    SPACE_COUNT
};

/* 32 bits each. A kernel stores i + 1 in the first when check i fails, and a guard counts in the second. The
 * third is like the first, for the latest weights that `prepare` saw. */
enum { STATUS_FAILED_CHECK, STATUS_FALLBACK_RUNS, STATUS_REFUSED_WEIGHTS, STATUS_WORDS };

struct plan_bytes {
    const void *data;
    size_t size;
};

/* The bytes that a step may touch. */
struct plan_operand {
    enum plan_space space;
    bool written;
    uint64_t offset, size;
};

/* An input or output: row-major, in SPACE_IO. */
struct plan_tensor { /* NOLINT(clang-analyzer-optin.performance.Padding): grouped by meaning */
    const char *name;
    int dtype; /* an mpc_dtype */
    int rank;
    int64_t dims[PLAN_MAX_RANK];
    uint64_t offset;
    bool has_rows; /* its first axis is its program's rows; for an output, equally many entries for each */
    double low,
        high; /* of an input's largest magnitude, outside which a guard falls back; zeros without one */
    /* By axis: 0, or else 1 + the formula that gives a run's dimension, and `dims` has room for the largest.
     * A run's entries have no gaps. */
    uint32_t words[PLAN_MAX_RANK];
    bool holds_sizes; /* it is SIZES_INPUT */
};

/* Loop kernels that were compiled together. */
struct plan_module {
    const char *source;      /* without the dialect header; what the host target compiles */
    struct plan_bytes cubin; /* empty in a host plan */
    struct plan_bytes ptx;   /* the fall-back for another GPU, with its final NUL; may be empty */
};

/* A loop kernel takes one pointer per operand. Grids and blocks have one dimension. */
struct kernel_launch {
    const char *name;
    uint32_t module;
    uint32_t blocks, threads;
    uint32_t shared_bytes; /* dynamic shared memory */
    uint32_t cluster;      /* blocks in a cluster; 0 for none */
    bool cooperates;       /* its threads meet at barriers or shuffles */
    /* It waits for the kernel before it by itself, so it allows programmatic dependent launch (sm_90 on). */
    bool dependent_launch;
    /* It holds the program's FP32 fallback. Its one argument is the address of a table of its operands'
     * addresses, and it does nothing while its first operand is all zeros and the outputs are finite. */
    bool guards;
};

enum step_kind { STEP_KERNEL, STEP_CONV, STEP_MATMUL, STEP_ATTENTION, STEP_ATTENTION_BACKWARD };
enum step_library { LIBRARY_DEFAULT, LIBRARY_CUDNN, LIBRARY_CUBLASLT, LIBRARY_GENERATED };

/* How a library runs a contraction. Without a usable one, the library's heuristics choose. */
struct step_choice {
    enum step_library library;
    uint64_t version;       /* of the library that made it */
    struct plan_bytes data; /* as library/options.h or generated/generated.h says; may be empty */
};

/* For explanations only. STEP_COMPUTES is any other loop kernel; a contraction is a convolution, a matmul or
 * an attention. */
enum step_purpose { STEP_COMPUTES, STEP_MULTIPLIES, STEP_CASTS, STEP_REARRANGES };
/* Of a contraction. Unknown where a library's heuristics choose when the plan loads. */
enum step_cores { CORES_UNKNOWN, CORES_TENSOR, CORES_PLAIN };

/* One launch. A contraction's operands are its inputs in the order of contraction.h, then its results. */
struct plan_step { /* NOLINT(clang-analyzer-optin.performance.Padding): grouped by meaning */
    enum step_kind kind;
    union {
        struct kernel_launch kernel;
        struct conv_description conv;
        struct matmul_description matmul;
        struct attention_description attention; /* forward or backward */
    };
    struct step_choice choice;
    struct plan_operand *operands;
    uint32_t n_operands;
    /* Of a contraction with a generated epilogue (generated/generated.h): its last operands, which are those
     * of the loop kernel that it stands for. */
    uint32_t n_epilogue_operands;
    struct plan_operand workspace; /* in the arena; its size also caps what the heuristics may choose */
    uint32_t stream;               /* steps of one stream run in order */
    uint32_t *waits;               /* earlier steps, on other streams, that finish before this one starts */
    uint32_t n_waits;
    const char *label;             /* one line, such as "layer1.0.conv1: conv2d + batch_norm + relu" */
    const char *notes;             /* lines of explanation: source lines, decisions and their reasons */
    uint64_t flops, traffic_bytes; /* the least work that it must do */
    enum step_purpose purpose;
    enum step_cores cores;
};

static inline bool step_is_attention(const struct plan_step *step)
{
    return step->kind == STEP_ATTENTION || step->kind == STEP_ATTENTION_BACKWARD;
}

static inline bool step_is_guard(const struct plan_step *step)
{
    return step->kind == STEP_KERNEL && step->kernel.guards;
}

/* The steps of one entry point for one set of input shapes. */
struct plan_program {
    struct plan_tensor *inputs, *outputs;
    uint32_t n_inputs, n_outputs;
    struct plan_step *steps;
    uint32_t n_steps;
    /* If not 0, it goes on from a run of program `follows - 1`, and finds the arena and SPACE_IO as that left
     * them. */
    uint32_t follows;
    uint64_t arena_bytes, io_bytes;
    uint64_t live_bytes; /* the largest set of tensors live at once, which no arena can be smaller than */
    const char **checks; /* the message of each run-time check */
    uint32_t n_checks;
    /* If not 0, the program has this many rows, which are independent: the first ones give a smaller batch's
     * results, if the others are copies of them. */
    int64_t rows;
    const char *entry; /* read it with plan_entry_name. An entry's programs are consecutive. */
    struct bucket bucket;
};

/* Parameters and buffers are the model's state_dict; the rest belongs to the optimizer. */
enum plan_state_kind { PLAN_STATE_PARAMETER, PLAN_STATE_BUFFER, PLAN_STATE_INTERNAL };

/* Where a tensor's elements lie in SPACE_STATE. The offset counts bytes; strides count elements. */
struct plan_place {
    int dtype; /* an mpc_dtype */
    uint64_t offset;
    int64_t strides[PLAN_MAX_RANK];
};

/* A value that lasts from run to run, and is read and written by name in its declared shape. */
struct plan_state {
    struct plan_tensor tensor; /* its offset is in SPACE_STATE */
    enum plan_state_kind kind;
    int64_t strides[PLAN_MAX_RANK];
    struct plan_place *copies; /* f16, bf16 or f32 copies of an f32 state, which writing it refreshes */
    uint32_t n_copies;
};

/* Gets some of a plan's constants, which last for the call. False ends the visit. */
typedef bool plan_visitor(void *context, uint64_t offset, struct plan_bytes bytes);

/* Makes the constants of a plan that is being compiled, in order. No operand crosses from one part to the
 * next. */
struct plan_source {
    bool (*visit)(const struct plan_source *source, plan_visitor *visit, void *context);
};

struct plan {
    uint32_t architecture; /* 90 for sm_90 */
    bool host;             /* compiled for the host target: no machine code */
    bool eager;            /* launch step by step, without a CUDA graph */
    const char *model;     /* the model file's name, without its folder */
    const char *precision; /* as asked for */
    const char *notes;     /* for whoever runs it, such as that its weights are random; each line is ended */
    bool training;         /* the first entry is a training step, whose first output is its loss */
    struct plan_bytes constants, state;
    const struct plan_source *constant_source; /* if there is one, the constants have no `data` */
    uint64_t state_bytes; /* of SPACE_STATE where that is larger than `state`; the rest starts as zeros */
    struct plan_state *states;
    uint32_t n_states;
    struct plan_module *modules;
    uint32_t n_modules;
    struct plan_program *programs;
    uint32_t n_programs;
    /* NULL where the weights are fixed. Otherwise each context has its own constants; see prepare.h. */
    struct plan_program *prepare;
    /* The same model for newer GPUs, oldest first. They have this plan's constants, and no targets. */
    struct plan **targets;
    uint32_t n_targets;
};

#endif
