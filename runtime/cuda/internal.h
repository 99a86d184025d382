/* What the files of the CUDA device share. Its functions expect the context's device to be current. */
#ifndef RUNTIME_CUDA_INTERNAL_H
#define RUNTIME_CUDA_INTERNAL_H

#include "runtime/cuda/call.h"
#include "runtime/device.h"
#include "runtime/dispatch/dispatch.h"

struct device_plan {
    const struct plan *plan;
    int ordinal;
    uint32_t architecture;  /* of the GPU */
    cudaLibrary_t *modules; /* one for each of the plan's */
    cudaKernel_t **kernels; /* by program and step; NULL for a contraction */
    void *constants;        /* NULL where each context has its own */
    bool from_ptx;
};

/* A step with its addresses worked out. */
struct ready_step {
    cudaKernel_t kernel;
    struct loaded_step *contraction;
    void **addresses; /* of its operands */
    void **arguments; /* a pointer to each address, which is how CUDA takes them */
    void *workspace;
    void *table;          /* a guard's addresses on the device */
    cudaEvent_t finished; /* only when a step on another stream waits for it */
};

struct ready_program {
    const struct plan_program *program;
    struct ready_step *steps; /* NULL when the program was not prepared */
    void **pointers;          /* owns the steps' addresses and arguments */
    bool uses_stream[PLAN_MAX_STREAMS];
    cudaGraphExec_t graph;              /* NULL to launch step by step */
    cudaGraphExec_t transferring_graph; /* the same between the transfers' kernels, or NULL */
    struct transfers *transfers;        /* shared by an entry's programs; may be NULL */
    bool owns_transfers;
    struct plan_program copied; /* only its inputs and outputs, without those that are lent */
    /* Each program has its own status word, because it numbers its own checks. */
    volatile uint32_t *status;
    char *device_status;
};

struct device_context {
    const struct device_plan *shared;
    struct device_options options;
    struct dispatcher *dispatcher;
    struct ready_program *programs, *selected;
    struct weight_tables *followed; /* NULL unless it follows its weights */
    char *notes;
    struct loans loans;
    bool loans_changed;       /* since the steps were bound */
    struct loans own_buffers; /* in place of SPACE_IO, if `has_own_buffers` */
    bool has_own_buffers;

    void *memory;        /* the arena, inputs, outputs and state */
    void *own_constants; /* only where the plan has `prepare` */
    uint64_t memory_bytes, io_bytes;
    char *spaces[SPACE_COUNT]; /* except the status word */
    void *status_memory;       /* on the host, and mapped */

    cudaStream_t streams[PLAN_MAX_STREAMS]; /* the first is the context's own; the others are branches */
    cudaEvent_t junction;                   /* forks and joins branches */
    cudaEvent_t done;                       /* carries the order of runs from one stream to another */
    bool ran_elsewhere;                     /* the latest work is on a caller's stream, and ends at `done` */
};

/* ---- context.c ---- */

/* Waits for the runs so far, gives the steps the addresses of the loans, and records the graphs again. */
bool context_adopt_loans(struct device_context *context, struct failure *failure);

/* ---- launch.c ---- */

/* Whether kernels that wait for their producers by themselves get programmatic dependent launch. */
bool dependent_launch_allowed(const struct device_context *context);
/* `dependent` asks for programmatic dependent launch. */
bool launch_step(const struct ready_program *ready, uint32_t index, cudaStream_t stream, bool dependent,
                 struct failure *failure);
/* Queues every step. Branches fork from `origin` and join it again. */
bool launch_steps(struct device_context *context, const struct ready_program *ready, cudaStream_t origin,
                  bool dependent_launch, struct failure *failure);
/* Records the whole program, or with `repeats` that many launches of one step. The caller destroys it. */
struct capture {
    const struct ready_program *ready;
    bool dependent_launch;
    uint32_t step;
    int repeats;
    const struct transfers *transfers; /* whose kernels surround the program; may be NULL */
};
bool launch_capture(struct device_context *context, const struct capture *capture, cudaGraphExec_t *graph,
                    struct failure *failure);

/* ---- own_buffers.c ---- */

bool own_buffers_wanted(const struct device_context *context);
bool own_buffers_create(struct device_context *context, struct failure *failure);
/* Gives the tensor at this offset a buffer, unless it has one. */
bool own_buffers_need(struct device_context *context, uint64_t offset, uint64_t size,
                      struct failure *failure);
/* Queues zeros for all of them on the context's own stream. */
bool own_buffers_clear(const struct device_context *context, struct failure *failure);
/* For these two the runs have ended, and the caller has locked captures. */
void own_buffers_free_lent(struct device_context *context);
void own_buffers_destroy(struct loans *buffers);

/* ---- transfer.c ---- */

bool is_on_gpu(const void *address, int ordinal);

/* For the programs of this one's entry. */
struct transfers *transfers_create(const struct device_context *context, const struct plan_program *program,
                                   struct failure *failure);
/* Accepts NULL. Its runs have ended, and the caller has locked captures. */
void transfers_destroy(struct transfers *transfers);
/* The kernels before and after a program's steps. */
bool transfers_launch_inputs(const struct transfers *transfers, const struct plan_program *program,
                             cudaStream_t stream, struct failure *failure);
bool transfers_launch_outputs(const struct transfers *transfers, const struct plan_program *program,
                              cudaStream_t stream, struct failure *failure);
/* Takes the copies within this GPU for the next transfers_queue, and empties them in the lists. False when it
 * took none, as it does while too many runs are waiting. */
bool transfers_take(struct transfers *transfers, struct device_copies inputs, struct device_copies outputs);
/* Launches a transferring graph. The launches must run in the order queued. */
bool transfers_queue(struct transfers *transfers, cudaGraphExec_t graph, cudaStream_t stream,
                     struct failure *failure);

/* ---- shared.c ---- */

/* Into new memory of the current GPU, which the caller frees even after a failure. */
bool cuda_upload_constants(const struct plan *plan, void **constants, struct failure *failure);

/* ---- weights.c ---- */

/* Where the context follows its weights, brings its constants up to date. */
bool weights_queue_refresh(const struct device_context *context, cudaStream_t stream,
                           struct failure *failure);
/* Accepts NULL. The caller has locked captures. */
void weight_tables_destroy(struct weight_tables *tables);

/* ---- run.c ---- */

/* Puts the context's own stream after all its runs so far. */
bool run_take_back(struct device_context *context, struct failure *failure);
/* Reports a status word that is not zero, and returns false. */
bool run_check_failed(const struct plan_program *program, uint32_t status, struct failure *failure);
/* Copies on the context's own stream, and waits. */
bool run_copy(struct device_context *context, void *to, const void *from, uint64_t size,
              struct failure *failure);

#endif
