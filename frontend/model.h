/* A model file and its weights, as a graph. */
#ifndef FRONTEND_MODEL_H
#define FRONTEND_MODEL_H

#include "ir/graph.h"

struct setting {
    const char *name, *value;
};

/* Fills a tensor of one element. False unless the text is true, false or a number that its type can hold. */
bool setting_to_element(const struct setting *setting, const struct tensor *element);

/* False unless the text is a range of sizes, as in `1..512` or `32..512:32`. */
bool setting_to_range(const struct setting *setting, struct size_range *range);

struct range_cut;

/* An ONNX file as it was decoded, which is slow for one that holds its weights. It starts zeroed, and belongs
 * to the graph of the load that fills it. */
struct decoded_file {
    const void *model;
    size_t allowance; /* of memory, for decoding its subgraphs */
};

/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): grouped by meaning */
struct model_options {
    const struct setting *settings; /* one that the model does not have is an error */
    size_t n_settings;
    struct range_cut *cut;      /* may be NULL; see ir/extents/extent.h */
    size_t buckets;             /* how many programs the ranges are cut into; 0 leaves that to mpc */
    bool may_stop_early;        /* the precision has kernels that skip padding, so fewer will do */
    bool *is_read;              /* may be NULL; by setting, a .net model marks those that it makes use of */
    const char *entry;          /* one of model_list_entries; NULL for a model without any */
    const char *weights_path;   /* NULL: a warning, and seeded initialisers */
    int64_t kv_cache;           /* positions for an ONNX model's past, which is then state; or 0 */
    const char *operators_path; /* a .net file whose blocks define ONNX operators, or NULL */
    uint64_t seed;              /* also the first value of the state `seed`, which dropout draws from */
    /* Layers ("fc" takes in "fc.weight") that are initialised even with a checkpoint: a new head. */
    const char *const *fresh;
    size_t n_fresh;
    bool outline;                 /* only the graph's form is wanted: weights may be left without values */
    struct decoded_file *decoded; /* may be NULL; shared by loads of one file's outline */
    /* Gives the weights recipes (ir/recipe.h), except those of the `fixed` layers. */
    bool replaceable;
    const char *const *fixed;
    size_t n_fixed;

    /* A training step in place of inference. It holds OP_GRADIENT nodes until it is differentiated. */
    bool train;
    const char *loss, *optimizer; /* such as "sgd(lr=0.1)"; NULL leaves the train block's */
    const char *const *frozen;    /* layers whose parameters stay as they are, beside the train block's */
    size_t n_frozen;
    const char *const *trainable; /* tensors of an ONNX file that are trained, though it does not say so */
    size_t n_trainable;
    bool loss_scaling;
    const char *const *outputs; /* of the model, which the step gives after its loss */
    size_t n_outputs;
    /* With `train`: not the step, but the model in inference mode over the step's states, which it leaves
     * alone. */
    bool evaluate;

    /* A forward and a backward pass in place of inference, for the gradients of these inputs. */
    const char *const *gradients;
    size_t n_gradients;
    const char *const *parameters; /* the inputs that are to be treated as weights */
    size_t n_parameters;
};

typedef LIST(const char *) entry_list;

/* Adds the names of the entry points that the model declares, if any. The arena holds them. */
void model_list_entries(const char *path, const struct model_options *options, struct arena *arena,
                        entry_list *entries);

/* Reads a .net or .onnx file, or an IR dump (.ir). The caller destroys the graph. */
struct graph *model_load(const char *path, const struct model_options *options, struct diag *diag);

#endif
