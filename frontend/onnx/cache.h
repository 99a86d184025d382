/* --kv-cache: an input `past...` and the output `present...` of the same name become one state.
 *
 * A dimension of such an input that --set leaves open grows from run to run. Its states have room for the
 * option's number of positions, and the state `length` says how many are in use: a counted axis
 * (ir/counts.h). The tokens of a run are axis 1 of the model's first input. */
#ifndef FRONTEND_ONNX_CACHE_H
#define FRONTEND_ONNX_CACHE_H

#include "frontend/onnx/importer.h"

/* The output that goes with this input, or NULL. Always NULL without the option. */
const Onnx__Port *find_present(const struct importer *importer, const Onnx__Graph *source, const char *input);
/* `open_axis` is -1, or one that grows and has the capacity as its size. These give what the model reads. */
struct node *declare_past(struct importer *importer, const char *name, const char *present,
                          const struct type *type, int open_axis);
/* For another input with an open axis, such as a mask over the past tokens and the new ones. */
struct node *count_as_present(struct importer *importer, struct node *input, int open_axis);
/* Exporters look a mask up by flattening it, and flatten and reshape what they find. Returns the result of
 * such a Flatten or Reshape, without padding between its rows, or else NULL. It may change the call's
 * operand. */
struct node *flatten_mask(struct call *call);

bool is_present(const struct importer *importer, const char *output);
/* After the ordinary outputs: makes the presents the next values. */
bool store_presents(struct importer *importer, const struct scope *scope);

/* The bool input that chooses between a merged decoder's branches, if --set leaves it open; else NULL. */
const char *find_cache_switch(const Onnx__Graph *source, const struct model_options *options);
/* The entries of such a model, by that input's value. */
extern const char *const cache_entries[2];
/* Whether the options ask for the entry that has a past. */
bool decodes(const struct model_options *options);

#endif
