/* A device runs a verified plan. The public API and the compiler's executor reach one through its table,
 * `struct device_functions`. The functions that are declared here are the CUDA device's, and each leaves the
 * calling thread's current CUDA device as it was. */
#ifndef RUNTIME_DEVICE_H
#define RUNTIME_DEVICE_H

#include "runtime/failure.h"
#include "runtime/loans.h"
#include "runtime/plan/state.h"

/* A plan's modules and constants on one GPU. Immutable, so threads may share it. */
struct device_plan;

/* The plan must outlive the result. `ordinal` is a CUDA device, or MPC_CURRENT_DEVICE. */
struct device_plan *device_plan_create(const struct plan *plan, int ordinal, struct failure *failure);
/* Accepts NULL. Its contexts are destroyed first. */
void device_plan_destroy(struct device_plan *shared);
/* Whether it has its own copy of the plan's constants, and so never reads them from the plan again. */
bool device_plan_holds_constants(const struct device_plan *shared);
/* Copies the constants to host memory. */
bool device_plan_read_constants(const struct device_plan *shared, void *to, struct failure *failure);
/* Turns MPC_CURRENT_DEVICE into a number, and checks that there is such a GPU. */
bool device_resolve(int *ordinal, struct failure *failure);
/* 90 for sm_90, and 0 for the host. */
bool device_architecture(int ordinal, uint32_t *architecture, struct failure *failure);

enum device_launch {
    LAUNCH_AS_PLANNED, /* step by step for an eager plan, else as a graph */
    LAUNCH_GRAPH,
    LAUNCH_STEPS
};

/* All zero is the default. */
struct device_options {
    uint32_t program;   /* the one that is selected at first */
    bool every_program; /* prepare the others too, for device_select */
    bool transfers;     /* prepare graphs that also make device_enqueue's copies within the GPU */
    enum device_launch launch;
    bool no_dependent_launch; /* no programmatic dependent launch */
    bool one_stream;          /* run the steps in their order, whatever their streams */
    void *arena;              /* the caller's memory for it, of plan_arena_bytes; NULL to allocate that */
};

/* Arena, inputs, outputs, state and CUDA graphs, for one thread at a time. Inputs start as zeros. */
struct device_context;

struct device_context *device_context_create(const struct device_plan *shared,
                                             const struct device_options *options, struct failure *failure);
/* Waits for its runs. Accepts NULL. */
void device_context_destroy(struct device_context *context);

/* The fall-backs taken, its device plan's too, each a line that ends in a newline; "" for none. */
const char *device_notes(const struct device_context *context);
/* How many of the runs that have ended were answered by a guard's FP32 fallback. It does not wait. */
uint64_t device_fallback_runs(const struct device_context *context);
/* Constants, arena, inputs, outputs and state. */
uint64_t device_bytes(const struct device_context *context);
/* The functions below work on this program, which must have been prepared. */
void device_select(struct device_context *context, uint32_t program);

/* From the next device_enqueue on, every program's steps use this memory for those bytes of SPACE_IO. NULL
 * data ends a loan. */
bool device_lend(struct device_context *context, struct loan loan, struct failure *failure);
const struct loans *device_loans(const struct device_context *context);

/* Copies from or to host or device memory, after the runs so far, and waits. An input or output is at its
 * plan_tensor's offset in SPACE_IO. The constants cannot be written. */
bool device_write(struct device_context *context, enum plan_space space, uint64_t offset, const void *bytes,
                  uint64_t size, struct failure *failure);
bool device_read(struct device_context *context, enum plan_space space, uint64_t offset, void *bytes,
                 uint64_t size, struct failure *failure);
/* For plan_state_read and plan_state_write. */
struct state_memory device_state_memory(struct device_context *context);
/* The device address of a place in a space. */
void *device_address(const struct device_context *context, enum plan_space space, uint64_t offset);

/* Runs `count` times back to back and waits. A failed check is MPC_ERROR_CHECK, with the check's message. */
bool device_run(struct device_context *context, int count, struct failure *failure);
/* Runs one step alone and waits. */
bool device_run_step(struct device_context *context, uint32_t step, struct failure *failure);

/* Each step's time on the GPU in steady state, in seconds a launch and without the host's part: a graph of
 * repeats of the step is replayed between events, so its operands are as warm in the cache as they can be.
 * `seconds` has a place for each step. Set the inputs first. State is restored; outputs are undefined. */
bool device_time_steps(struct device_context *context, double *seconds, struct failure *failure);

/* One copy around a queued run, between the caller's memory (host or device) and the context's. */
struct device_copy {
    void *to;
    const void *from;
    size_t size;
    size_t padding; /* more bytes at `to`, which repeat the others */
};

struct device_copies {
    struct device_copy *items;
    size_t count;
};

/* The context's own stream. */
mpc_stream device_stream(const struct device_context *context);
/* Queues the inputs' copies, one run and the outputs' copies on the stream, after the runs so far. It may
 * overwrite the lists. With the option `transfers`, no copy may depend on another of its list. */
bool device_enqueue(struct device_context *context, mpc_stream stream, struct device_copies inputs,
                    struct device_copies outputs, struct failure *failure);
/* Waits for what was queued, and reports a check that failed since the last wait. */
bool device_wait(struct device_context *context, struct failure *failure);

/* For a plan with `prepare`, these are as in mpc.h. `weights` are by its inputs, and NULL where none of its
 * operands lies. Only device_enqueue follows weights. */
bool device_load_weights(struct device_context *context, const void *const *weights, struct failure *failure);
bool device_follow_weights(struct device_context *context, const void *const *weights,
                           struct failure *failure);
/* STATUS_REFUSED_WEIGHTS. It does not wait. */
uint32_t device_refused_weights(const struct device_context *context);

/* What a device can do. Each member has the contract of the function above that has its name. */
struct device_functions {
    bool (*resolve)(int *ordinal, struct failure *failure);
    bool (*architecture)(int ordinal, uint32_t *architecture, struct failure *failure);
    struct device_plan *(*plan_create)(const struct plan *plan, int ordinal, struct failure *failure);
    void (*plan_destroy)(struct device_plan *shared);
    bool (*plan_holds_constants)(const struct device_plan *shared);
    bool (*plan_read_constants)(const struct device_plan *shared, void *to, struct failure *failure);
    struct device_context *(*context_create)(const struct device_plan *shared,
                                             const struct device_options *options, struct failure *failure);
    void (*context_destroy)(struct device_context *context);
    const char *(*notes)(const struct device_context *context);
    uint64_t (*fallback_runs)(const struct device_context *context);
    uint64_t (*bytes)(const struct device_context *context);
    void (*select)(struct device_context *context, uint32_t program);
    bool (*lend)(struct device_context *context, struct loan loan, struct failure *failure);
    const struct loans *(*loans)(const struct device_context *context);
    bool (*write)(struct device_context *context, enum plan_space space, uint64_t offset, const void *bytes,
                  uint64_t size, struct failure *failure);
    bool (*read)(struct device_context *context, enum plan_space space, uint64_t offset, void *bytes,
                 uint64_t size, struct failure *failure);
    struct state_memory (*state_memory)(struct device_context *context);
    void *(*address)(const struct device_context *context, enum plan_space space, uint64_t offset);
    bool (*run)(struct device_context *context, int count, struct failure *failure);
    bool (*run_step)(struct device_context *context, uint32_t step, struct failure *failure);
    bool (*time_steps)(struct device_context *context, double *seconds, struct failure *failure);
    mpc_stream (*stream)(const struct device_context *context);
    bool (*enqueue)(struct device_context *context, mpc_stream stream, struct device_copies inputs,
                    struct device_copies outputs, struct failure *failure);
    bool (*wait)(struct device_context *context, struct failure *failure);
    bool (*load_weights)(struct device_context *context, const void *const *weights, struct failure *failure);
    bool (*follow_weights)(struct device_context *context, const void *const *weights,
                           struct failure *failure);
    uint32_t (*refused_weights)(const struct device_context *context);
};

extern const struct device_functions cuda_device;
/* The device behind mpc.h, which the link chooses: CUDA in libmpcrt, and the CPU in libmpchost. */
extern const struct device_functions *const api_device;

/* CUDA only. Runs in a row, each with new bytes in the same places, which are uploaded while the run before
 * computes. At most DEVICE_FEED_DEPTH runs are queued and not yet collected. */
struct device_feed;

enum { DEVICE_FEED_DEPTH = 2 };

/* `places` lie in SPACE_IO or SPACE_STATE: the written ones are read back after each run, and the others
 * are filled before it. The context must outlive the result. */
struct device_feed *device_feed_create(struct device_context *context, const struct plan_operand *places,
                                       size_t n_places, struct failure *failure);
/* Waits for its runs. Accepts NULL. */
void device_feed_destroy(struct device_feed *feed);
/* Host memory: where to put a place's bytes for the next run, or for a written place its bytes from the run
 * that was collected last, which stay until another run is queued. */
void *device_feed_bytes(const struct device_feed *feed, size_t place);
bool device_feed_queue(struct device_feed *feed, struct failure *failure);
/* Waits for the oldest run. A check that failed in it, or in one before it, is MPC_ERROR_CHECK. */
bool device_feed_collect(struct device_feed *feed, struct failure *failure);

#endif
