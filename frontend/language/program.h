/* A .net file, with the prelude and its includes, as a graph. */
#ifndef FRONTEND_LANGUAGE_PROGRAM_H
#define FRONTEND_LANGUAGE_PROGRAM_H

#include "frontend/model.h"
#include "frontend/weights/weights.h"

/* Adds the model to an empty graph. Its weights are declared in `weights` and have no data yet. */
bool program_build(const char *path, const struct model_options *options, struct graph *graph,
                   struct weights *weights, struct diag *diag);
void program_list_entries(const char *path, struct arena *arena, entry_list *entries);
/* Makes a training step of an imported graph whose weights are states, from the options' loss and optimizer.
 */
bool program_add_training(const char *path, const struct model_options *options, struct graph *graph,
                          struct weights *weights, struct diag *diag);

#endif
