/* Runs a plan's program on the GPU or on the host device, behind one interface. */
#ifndef COMPILER_EXECUTE_EXECUTOR_H
#define COMPILER_EXECUTE_EXECUTOR_H

#include "ir/tensor/tensor.h"
#include "runtime/plan/plan.h"

struct executor;

/* The plan must outlive the executor. Any plan can run on the host. Fall-backs are reported as notes. */
struct executor *executor_create(const struct plan *plan, uint32_t program, bool on_host, struct diag *diag);
void executor_destroy(struct executor *executor);

struct type plan_tensor_type(const struct plan_tensor *tensor);

/* The tensor has the declared shape, and is converted from or to the declared element type. With a bucket,
 * only its live entries are copied, and an output's others become zeros; it may also have just those. The
 * sizes are the largest until they are set. */
bool executor_set_input(struct executor *executor, uint32_t index, const struct tensor *value,
                        struct diag *diag);
bool executor_get_output(struct executor *executor, uint32_t index, const struct tensor *value,
                         struct diag *diag);

/* Sets SIZES_INPUT, if there is one, from a size for each range. */
bool executor_set_sizes(struct executor *executor, const int64_t *sizes, struct diag *diag);

/* `state` is one of the plan's, and the tensor is as for an input or output. */
bool executor_set_state(struct executor *executor, const struct plan_state *state, const struct tensor *value,
                        struct diag *diag);
bool executor_get_state(struct executor *executor, const struct plan_state *state, const struct tensor *value,
                        struct diag *diag);
/* Whether it is an inference plan whose model has states. */
bool executor_keeps_state(const struct executor *executor);
bool executor_reset_states(struct executor *executor, struct diag *diag);

/* The context of a plan that runs on a GPU, for runtime/device.h; NULL on the host. */
struct device_context *executor_gpu(const struct executor *executor);

/* Runs the program `count` times back to back and waits. A failed run-time check is an error. */
bool executor_run(struct executor *executor, int count, struct diag *diag);

/* If the error in `diag` is a failed run-time check of a training step, clears it and returns the check's
 * message. Otherwise returns NULL. Such a step has run to its end, and has changed no state. */
const char *executor_take_failed_step(const struct executor *executor, struct diag *diag);

/* Whether executor_run replays a CUDA graph or launches step by step. It starts as the plan says, and means
 * nothing on the host. */
bool executor_use_graph(struct executor *executor, bool use_graph, struct diag *diag);

/* Each step's time in seconds[0 .. n_steps): steady-state device time on the GPU, wall time on the host.
 * Set the inputs first. State is restored; outputs are undefined. */
bool executor_time_steps(struct executor *executor, double *seconds, struct diag *diag);

/* For looking inside a run: one step alone, waited for, and the bytes of an operand. */
bool executor_run_step(struct executor *executor, uint32_t step, struct diag *diag);
bool executor_read(struct executor *executor, const struct plan_operand *operand, void *bytes,
                   struct diag *diag);

/* How many runs the plan's guard has answered in FP32. */
uint64_t executor_fallback_runs(const struct executor *executor);

/* Constants, arena, inputs, outputs and state. */
uint64_t executor_device_bytes(const struct executor *executor);

#endif
