/* Takes training steps on the GPU, on the host device or in the float64 reference, behind one interface.
 * A function that fails leaves its error in the session's diag. */
#ifndef COMPILER_CLI_TRAIN_TRAINER_H
#define COMPILER_CLI_TRAIN_TRAINER_H

#include "compiler/cli/session.h"

struct trainer_state {
    const char *name;
    struct type type;
    enum plan_state_kind kind;
};

struct trainer {
    struct session *session;
    struct trainer_state *states; /* in the order of the plan's, or else of the graph's */
    size_t n_states;
    int depth;            /* how many steps may be queued and not yet collected */
    double compiled_rate; /* the optimizer's own learning rate */

    size_t rate_state;
    float rate;               /* of the queued step; the CPU runs a step only when it is collected */
    struct tensor *inputs;    /* of the next step */
    struct device_feed *feed; /* on a GPU */
    struct tensor *values;    /* the states, in the reference */
};

/* For the session's executor, or without one for its graph. The session's inputs have room for a batch.
 * Release the trainer either way, and before the session. */
bool trainer_open(struct trainer *trainer, struct session *session);
void trainer_release(struct trainer *trainer);

/* Where the next step's batch goes. Valid until that step is queued. */
const struct tensor *trainer_inputs(struct trainer *trainer);
bool trainer_queue(struct trainer *trainer, double rate);
/* Waits for the oldest step that is queued. A loss that is not finite is no error here, since the caller has
 * the batch and can say more about the cause. */
bool trainer_collect(struct trainer *trainer, double *loss);
/* After a failure: waits for the steps that are still queued, whatever becomes of them. */
void trainer_drain(struct trainer *trainer);

/* Only while no step is queued. The value has the state's shape. */
bool trainer_get(struct trainer *trainer, size_t state, const struct tensor *value);
bool trainer_set(struct trainer *trainer, size_t state, const struct tensor *value);

#endif
