/* A session's sizes, where its program has a bucket. Its tensors have the bucket's capacities, with the live
 * entries at the start of each axis. Without a bucket these do nothing. */
#ifndef COMPILER_CLI_SIZES_H
#define COMPILER_CLI_SIZES_H

#include "compiler/cli/session.h"

bool session_has_ranges(const struct session *session);
/* Gives SIZES_INPUT its value. */
void session_set_sizes(struct session *session);
/* Makes each input's padding repeat its last entries, as the graph expects. */
void session_pad_inputs(const struct session *session);
/* Sets the padding of values for the outputs to zero, as the executor does. */
void session_clear_padding(const struct session *session, const struct tensor *outputs);
/* The shape of a program's input or output in the session's runs, also for a smaller batch. */
struct type session_live_type(const struct session *session, const struct plan_tensor *tensor);
/* For training a PLAN: the inputs get their live shapes, and the sizes are no longer among them. */
void session_cut_inputs(struct session *session);

#endif
