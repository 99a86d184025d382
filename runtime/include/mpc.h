/* The mpc runtime: loads a compiled plan and runs it on an NVIDIA GPU. Link with -lmpcrt.
 *
 * A plan is immutable and may be shared by any number of threads. A context holds what one run needs, and is
 * used by one thread at a time. No function exits, aborts or prints, and each leaves the calling thread's
 * current CUDA device as it was. Later releases only add functions and enumerators. */
#ifndef MPC_H
#define MPC_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define MPC_EXTERN extern "C"
extern "C" {
#else
#define MPC_EXTERN extern
#endif

#if defined(__GNUC__)
#define MPC_API __attribute__((visibility("default")))
#else
#define MPC_API
#endif

/* Tells GCC that a pointer is only kept, so that it does not warn of a buffer which is filled later. */
#if defined(__GNUC__) && __GNUC__ >= 11
#define MPC_NOT_READ(argument) __attribute__((access(none, argument)))
#else
#define MPC_NOT_READ(argument)
#endif

/* Grows by one with each release that adds to this header. */
#define MPC_API_VERSION 2

/* Treat a value that is not listed as an error too. */
typedef enum mpc_status {
    MPC_OK = 0,
    MPC_ERROR_ARGUMENT = 1,      /* a NULL, an unknown name, a wrong size, an input without a buffer */
    MPC_ERROR_FILE = 2,          /* the file cannot be read */
    MPC_ERROR_PLAN = 3,          /* not a plan, or a damaged one */
    MPC_ERROR_UNSUPPORTED = 4,   /* a whole plan, but for another release of mpc or another GPU */
    MPC_ERROR_NO_DEVICE = 5,     /* no driver, or no such GPU */
    MPC_ERROR_HOST_MEMORY = 6,   /* out of host memory */
    MPC_ERROR_DEVICE_MEMORY = 7, /* out of device memory */
    MPC_ERROR_SHAPE = 8,         /* the plan has no program for these input shapes */
    MPC_ERROR_CHECK = 9,         /* bad input data, such as an index out of range; the context stays usable */
    MPC_ERROR_DEVICE = 10,       /* CUDA, cuDNN or cuBLASLt failed */
    MPC_STATUS_FORCE_32_BITS = 0x7FFFFFFF
} mpc_status;

typedef enum mpc_dtype {
    MPC_F32 = 0,
    MPC_F16 = 1,
    MPC_BF16 = 2,
    MPC_F64 = 3,
    MPC_I64 = 4,
    MPC_I32 = 5,
    MPC_I16 = 6,
    MPC_I8 = 7,
    MPC_U8 = 8,
    MPC_BOOL = 9,  /* one byte, 0 or 1 */
    MPC_E4M3 = 10, /* FP8; only inside a plan, never of an input, an output or a state */
    MPC_DTYPE_FORCE_32_BITS = 0x7FFFFFFF
} mpc_dtype;

/* Parameters and buffers are the model's state_dict, under PyTorch's names. */
typedef enum mpc_state_kind {
    MPC_STATE_PARAMETER = 0,
    MPC_STATE_BUFFER = 1,   /* such as a batch norm's running mean, or a cache in inference */
    MPC_STATE_INTERNAL = 2, /* the optimizer's: "step", "lr", "loss_scale", moments */
    MPC_STATE_KIND_FORCE_32_BITS = 0x7FFFFFFF
} mpc_state_kind;

typedef struct mpc_plan mpc_plan;
typedef struct mpc_entry mpc_entry;
typedef struct mpc_tensor mpc_tensor;
typedef struct mpc_context mpc_context;

/* The same type as cudaStream_t and CUstream, so that this header needs none of CUDA's. */
typedef struct CUstream_st *mpc_stream;

/* The library's release, such as "0.1.0". */
MPC_API const char *mpc_version(void);
/* The message of this thread's latest failed call. Never NULL; valid until the thread's next failure. */
MPC_API const char *mpc_last_error(void);
/* cuDNN, cuBLASLt and NVRTC are loaded when a context first needs them. This names folders to search before
 * the system's, with colons between them. A library that the process has loaded already is used as it is. */
MPC_API mpc_status mpc_set_library_path(const char *folders);
/* "MPC_ERROR_PLAN", or "unknown". */
MPC_API const char *mpc_status_name(mpc_status status);
/* "f32", or "unknown". */
MPC_API const char *mpc_dtype_name(mpc_dtype dtype);
/* In bytes; 0 for an unknown type. */
MPC_API size_t mpc_dtype_size(mpc_dtype dtype);

/* ---- Plans. Loading checks every byte and needs no GPU. On failure *plan is NULL. ---- */

/* Reads the whole file, which may then be replaced or deleted. */
MPC_API mpc_status mpc_plan_load(const char *path, mpc_plan **plan);
/* The bytes must stay as they are until the plan and its contexts are freed. They are used in place when
 * aligned to 16, and copied otherwise. */
MPC_API mpc_status mpc_plan_load_memory(const void *data, size_t size, mpc_plan **plan);
/* Links a plan file into the program. Write it once, outside any function; `path` is a string literal, which
 * the assembler looks up from the folder that it runs in. It defines the two names that MPC_DECLARE_PLAN
 * declares:
 *
 *     MPC_EMBED_PLAN(resnet, "resnet.plan");
 *     mpc_plan_load_memory(resnet, resnet_size, &plan);
 */
#define MPC_EMBED_PLAN(name, path)                                                                           \
    __asm__(".pushsection .rodata\n"                                                                         \
            ".globl " #name ", " #name "_size\n"                                                             \
            ".hidden " #name ", " #name "_size\n"                                                            \
            ".balign 8\n" #name "_size: .quad .L" #name "_end - " #name "\n"                                 \
            ".balign 256\n" #name ": .incbin \"" path "\"\n"                                                 \
            ".L" #name "_end:\n"                                                                             \
            ".popsection");                                                                                  \
    MPC_DECLARE_PLAN(name)
#define MPC_DECLARE_PLAN(name)                                                                               \
    MPC_EXTERN const unsigned char name[]; /* NOLINT(bugprone-macro-parentheses) */                          \
    MPC_EXTERN const size_t name##_size
/* Accepts NULL. Contexts keep their plan alive, so plans and contexts may be freed in any order. */
MPC_API void mpc_plan_free(mpc_plan *plan);

/* A plan has one or more named entry points over the same weights and state. An entry is owned by the plan,
 * and NULL when the index is out of range. */
MPC_API size_t mpc_plan_entry_count(const mpc_plan *plan);
MPC_API const mpc_entry *mpc_plan_entry(const mpc_plan *plan, size_t index);
MPC_API const char *mpc_entry_name(const mpc_entry *entry);

/* An entry has one program for each set of input shapes. Its programs have the same inputs and outputs, in
 * the same order and with the same element types. */
MPC_API size_t mpc_entry_program_count(const mpc_entry *entry);
MPC_API size_t mpc_entry_input_count(const mpc_entry *entry);
MPC_API size_t mpc_entry_output_count(const mpc_entry *entry);
/* Owned by the plan; NULL when an index is out of range. */
MPC_API const mpc_tensor *mpc_entry_input(const mpc_entry *entry, size_t program, size_t index);
MPC_API const mpc_tensor *mpc_entry_output(const mpc_entry *entry, size_t program, size_t index);
/* If not 0, the program has this many independent rows, and serves any smaller batch by padding it. */
MPC_API size_t mpc_entry_rows(const mpc_entry *entry, size_t program);
/* Whether a run can end in MPC_ERROR_CHECK. If not, a caller of mpc_enqueue misses none by never waiting. */
MPC_API int mpc_entry_has_checks(const mpc_entry *entry);

/* The same for the plan's first entry, which is the only one of most plans. */
MPC_API size_t mpc_plan_program_count(const mpc_plan *plan);
MPC_API size_t mpc_plan_input_count(const mpc_plan *plan);
MPC_API size_t mpc_plan_output_count(const mpc_plan *plan);
MPC_API const mpc_tensor *mpc_plan_input(const mpc_plan *plan, size_t program, size_t index);
MPC_API const mpc_tensor *mpc_plan_output(const mpc_plan *plan, size_t program, size_t index);
MPC_API size_t mpc_plan_rows(const mpc_plan *plan, size_t program);
MPC_API int mpc_plan_has_checks(const mpc_plan *plan);

/* Whether it was compiled with --target host, so that no GPU can run it. */
MPC_API int mpc_plan_is_host(const mpc_plan *plan);

/* Whether the first entry is a training step, which changes the context's state. Its first output is "loss".
 */
MPC_API int mpc_plan_is_training(const mpc_plan *plan);
/* The values that each context keeps from run to run. `kind` may be NULL. */
MPC_API size_t mpc_plan_state_count(const mpc_plan *plan);
MPC_API const mpc_tensor *mpc_plan_state(const mpc_plan *plan, size_t index, mpc_state_kind *kind);

/* Tensors are dense and row-major. */
MPC_API const char *mpc_tensor_name(const mpc_tensor *tensor);
MPC_API mpc_dtype mpc_tensor_dtype(const mpc_tensor *tensor);
MPC_API size_t mpc_tensor_rank(const mpc_tensor *tensor);
MPC_API const int64_t *mpc_tensor_dims(const mpc_tensor *tensor);
MPC_API size_t mpc_tensor_bytes(const mpc_tensor *tensor);

/* ---- Contexts ---- */

enum { MPC_CURRENT_DEVICE = -1 };

/* Allocates all that runs will need on a CUDA device. The plan's first context on a device uploads the
 * weights, which stay there until the plan and its contexts are freed. On failure *context is NULL. */
MPC_API mpc_status mpc_context_create(mpc_plan *plan, int device, mpc_context **context);
/* The same, with the caller's memory for the arena, which holds the activations during a run and nothing
 * between runs. It is on that device, aligned to 256, at least mpc_plan_arena_bytes long, and outlives the
 * context. Contexts of any plans may share it if their runs never overlap, as on one stream; creating a
 * context counts as a run. A plan whose backward pass needs the arena of its forward pass is refused. */
MPC_API mpc_status mpc_context_create_in(mpc_plan *plan, int device, void *arena, size_t size,
                                         mpc_context **context);
MPC_API size_t mpc_plan_arena_bytes(const mpc_plan *plan);
/* Waits for the context's runs. Accepts NULL. */
MPC_API void mpc_context_free(mpc_context *context);
/* One line if the plan's weights are random, and one for each fall-back taken, such as running from PTX; ""
 * for none. Owned by the context. */
MPC_API const char *mpc_context_notes(const mpc_context *context);
/* How many of the finished runs had values outside the range that an `auto` plan was checked for. Each got
 * its answer from the plan's FP32 fallback, which is right but slow; compiling with such inputs as the sample
 * avoids it. The call does not wait for the GPU. */
MPC_API uint64_t mpc_context_fallback_runs(const mpc_context *context);

/* Chooses the entry that the functions below work on; a new context has the first. Each entry keeps its own
 * buffers and shapes. One that goes on from another, as a backward pass does, runs only straight after it or
 * itself. */
MPC_API mpc_status mpc_select_entry(mpc_context *context, const char *name);

/* Names the buffer that later runs read an input from or write an output to: host or device memory, changed
 * as often as needed. `size` is its size in bytes, which at a run must be exactly the tensor's for an input,
 * and at least that for an output. An output without a buffer is not copied; NULL removes a buffer. */
MPC_API mpc_status mpc_set_input(mpc_context *context, const char *name, const void *data, size_t size)
    MPC_NOT_READ(3);
MPC_API mpc_status mpc_set_output(mpc_context *context, const char *name, void *data, size_t size);

/* Gives an input's shape for later runs, which pick the program that has all the shapes given, or else the
 * one that takes them with the least padding. Buffers hold only the real rows. An entry with one program
 * needs no shapes, but checks them. */
MPC_API mpc_status mpc_set_input_shape(mpc_context *context, const char *name, const int64_t *dims,
                                       size_t rank);
/* The index of that program in its entry. Where there is none, the message lists the entry's shapes. */
MPC_API mpc_status mpc_context_program(mpc_context *context, size_t *program);
/* An output as a run with these shapes gives it. Owned by the context, and valid until a shape changes. */
MPC_API mpc_status mpc_context_output(mpc_context *context, const char *name, const mpc_tensor **tensor);

/* The context's own device memory for a tensor of that program, aligned to at least 16 bytes. Passing it to
 * mpc_set_input or mpc_set_output saves the copy. It is valid as long as the context, but programs share
 * their memory: contents do not survive a run of another one. */
MPC_API mpc_status mpc_input_buffer(mpc_context *context, const char *name, void **data);
MPC_API mpc_status mpc_output_buffer(mpc_context *context, const char *name, void **data);

/* Makes the steps use the caller's memory for an input or output of the selected entry, so that it is not
 * copied and needs no other buffer. Each entry that has the tensor uses it. `data` is on the context's GPU
 * and aligned to 256, `size` is the tensor's, and an output overlaps no other tensor; NULL ends the loan. The
 * next run waits for the earlier ones and records its CUDA graphs again, so lend only what seldom moves. The
 * plan must have one program, apart from those that go on from it. The context may free its own buffer for
 * the tensor, so ask for that again after the loan. */
MPC_API mpc_status mpc_lend_buffer(mpc_context *context, const char *name, void *data, size_t size);

/* Runs on the context's own stream and waits. That stream is ordered with no other: device inputs must be
 * complete before the call. */
MPC_API mpc_status mpc_run(mpc_context *context);
/* Queues a run, with its copies, on the caller's stream; NULL is CUDA's legacy default stream. Buffers must
 * stay valid until the run ends. A context's runs happen in the order queued, whichever streams they use. */
MPC_API mpc_status mpc_enqueue(mpc_context *context, mpc_stream stream);
/* Waits for the queued runs. If a check failed in one of them since the last wait, returns MPC_ERROR_CHECK;
 * that run's outputs are undefined, and it has changed none of the model's state. */
MPC_API mpc_status mpc_wait(mpc_context *context);

/* Copy a state to or from host memory, after the runs so far, and wait. `size` is exactly the tensor's size
 * in bytes. The data is dense and row-major, however the plan stores it. */
MPC_API mpc_status mpc_read_state(mpc_context *context, const char *name, void *data, size_t size);
MPC_API mpc_status mpc_write_state(mpc_context *context, const char *name, const void *data, size_t size);
/* Gives a state the value that it has in a new context, after the runs so far, and waits. NULL is every
 * state. */
MPC_API mpc_status mpc_reset_state(mpc_context *context, const char *name);

/* ---- New weights, for an inference plan that was compiled with --refit or --follow-weights ----
 *
 * Each context of such a plan has weights of its own, which start as the file's. Others never see a change.
 */

/* The model's state_dict, with a tied weight under each of its names. 0 where the weights are fixed. */
MPC_API size_t mpc_plan_weight_count(const mpc_plan *plan);
MPC_API const mpc_tensor *mpc_plan_weight(const mpc_plan *plan, size_t index);

/* A weight as the model declares it: dense, row-major, and of exactly the tensor's size in bytes. */
typedef struct mpc_weight {
    const char *name;
    const void *data;
    size_t size;
} mpc_weight;

/* Prepares weights from host or device memory after the runs so far, and waits. Give every weight that a run
 * reads; of a tied one, the last that is given counts. Weights that the plan was not made for, such as those
 * that FP16 cannot hold, give MPC_ERROR_CHECK. After a failure the context is as it was. */
MPC_API mpc_status mpc_load_weights(mpc_context *context, const mpc_weight *weights, size_t count);
/* With --follow-weights: each later run uses what these buffers hold when it starts. It hashes them on the
 * GPU, and prepares them again if they have changed. They must be on the context's GPU, aligned to 16 bytes,
 * and valid at every run until this function or mpc_load_weights next succeeds. */
MPC_API mpc_status mpc_follow_weights(mpc_context *context, const mpc_weight *weights, size_t count);
/* MPC_ERROR_CHECK if the latest finished run followed weights that the plan was not made for. Such runs get
 * their answers from the FP32 fallback, which is right but slow. The call does not wait for the GPU. */
MPC_API mpc_status mpc_check_weights(mpc_context *context);

#ifdef __cplusplus
}
#endif

#endif
