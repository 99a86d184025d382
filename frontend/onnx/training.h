/* Which initialisers a training step changes. ONNX does not mark parameters, so the exporter's own notes
 * decide, or else a tensor's name and use. What those leave in doubt the user must settle. */
#ifndef FRONTEND_ONNX_TRAINING_H
#define FRONTEND_ONNX_TRAINING_H

#include "frontend/onnx/call.h"

/* Whether the options select ONNX_ALL_INITIALISERS. */
bool trains_all_initialisers(const struct model_options *options);

/* The names whose values an operator needs while compiling, and those that they are computed from. The caller
 * releases the map. */
struct map find_needed_values(struct importer *importer, const Onnx__Graph *source, int64_t opset);
/* loop_weights.c: changes the model in place. */
bool lift_loop_weights(struct importer *importer, Onnx__Graph *source, int64_t opset);

/* Called while the graph holds nothing but the initialisers. */
void declare_states(struct importer *importer, const struct scope *scope, const Onnx__Graph *source);
/* Notes how a node uses states. Fails where one is both a batch norm's statistic and anything else. */
bool assign_roles(struct call *call, const struct onnx_operator *row);
/* After the import: one error for all the tensors in doubt that the first output depends on. */
bool check_doubts(struct importer *importer);

/* Of a batch norm whose running mean is this input. `exported` is what the node itself says. */
bool uses_batch_statistics(struct call *call, int index, bool exported);
/* A statistic's value after the batch norms that have moved it so far. */
struct node *latest_statistic(const struct call *call, int index);
void move_statistic(struct call *call, int index, struct node *next);

#endif
