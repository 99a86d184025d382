/* What the interpreter knows of a training step while it builds one. */
#ifndef FRONTEND_LANGUAGE_TRAINING_H
#define FRONTEND_LANGUAGE_TRAINING_H

#include "frontend/language/value.h"

struct freezing {
    const char *pattern;
    bool statistics;          /* buffers too */
    struct location location; /* without a file for --freeze */
};

struct training {
    const struct syntax *block; /* the `train` statement */
    bool has_begun;             /* the model has run, and this is its train block */
    LIST(struct freezing) freezings;
    LIST(struct node *) internal; /* the states that are no weights */
    struct map internal_by_name;
    struct map next_values;  /* by state leaf */
    struct node *may_update; /* a bool that later updates depend on, or NULL */
    struct node *random_key; /* NULL until a random number is drawn */
    int64_t n_random_streams;
    const struct node *prediction; /* what a loss without a target has compared with the input `target` */
};

/* train_block.c */

bool declare_train_block(struct interpreter *in, const struct syntax *statement);
/* After the model has run: turns its graph into a training step, or into that step's evaluation. */
bool build_training_step(struct interpreter *in, const char *path);

/* states.c */

/* Neither a training step, its evaluation, nor passes with gradients. */
bool is_inference(const struct interpreter *in);
/* The internal state of that name, declared at the first call. NULL on failure. */
struct node *internal_state(struct interpreter *in, const char *name, const struct type *type, double value);
void set_next_value(struct interpreter *in, const struct node *state, struct node *value);
/* Takes those that an imported model has for its weights, unless they are frozen. */
void adopt_next_values(struct interpreter *in);
/* Marks the weights that are frozen, and fails on a pattern that matches none. */
bool apply_freezings(struct interpreter *in);
/* Gives the state `step` its next value. */
bool count_steps(struct interpreter *in);
/* After a model has run for inference: lists its states. If it draws random numbers, `step` counts its runs.
 */
bool count_runs(struct interpreter *in);
/* Lists every state in the graph, and their next values after its outputs. */
bool list_states(struct interpreter *in);
void training_release(struct training *training);

#endif
