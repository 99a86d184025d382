/* ONNX models. docs/reference/onnx.md says what is read. */
#ifndef FRONTEND_ONNX_ONNX_H
#define FRONTEND_ONNX_ONNX_H

#include "frontend/model.h"
#include "frontend/weights/weights.h"

/* As the only trainable name, this selects the rule of 0.1.0, which its checkpoints need: every float
 * initialiser with an axis is trained, and merged ones stay merged. */
#define ONNX_ALL_INITIALISERS "(all initialisers)"

/* The forward pass, with its weights' values and with nodes that no output needs. For training, the weights
 * are states, and are listed in `states`. The caller destroys the graph. */
struct graph *onnx_import(const char *path, const struct model_options *options, struct weights *states,
                          struct diag *diag);
/* For model_list_entries. Errors are left to the import. */
void onnx_list_entries(const char *path, const struct model_options *options, entry_list *entries);

#endif
