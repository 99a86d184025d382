/* What the passes, the fusion and the fallback share about the states of an inference graph. */
#ifndef PASSES_STATE_STATE_H
#define PASSES_STATE_STATE_H

#include "ir/graph.h"

/* Whether a run changes a state of the model's own, and does not only count itself. */
bool changes_model_state(const struct graph *graph);

/* puts.c */

/* The same value by scatter_reduce and gather, in a buffer of its own. */
struct node *spell_out_put(struct graph *graph, const struct node *put);
/* The elements that the put is about to replace. Those for an index outside the table mean nothing. */
struct node *build_replaced(struct graph *graph, const struct node *put);
/* After the layouts are chosen: whatever reads a table after a put has overwritten it gets a copy. */
void copy_overwritten_tables(struct graph *graph);

/* index_ranges.c */

/* By id, the gathers whose indices are inside their tables whatever the inputs. The caller frees. */
bool *find_safe_gathers(const struct graph *graph);

/* backups.c. The guard's fallback repeats a run that has changed its states already, so the run saves what it
 * overwrites in further states, which the plan does not list. */

/* The `kind` of the layer of the nodes that save and restore. */
extern const char undo_kind[];

void back_up_state(struct graph *graph, struct node *state);
void back_up_put(struct graph *graph, const struct node *put, struct node *replaced);
/* Turns a copy of the graph into one that starts from the states as the run before it found them. */
void repeat_last_run(struct graph *graph);

#endif
