/* The state of an import, and the walk over ONNX nodes. A failure fills graph->error, and the innermost node
 * or initialiser that was being read moves it to the diag, under its own name. */
#ifndef FRONTEND_ONNX_IMPORTER_H
#define FRONTEND_ONNX_IMPORTER_H

#include "frontend/model.h"
#include "frontend/onnx/reader.h"
#include "frontend/weights/weights.h"

enum { OLDEST_OPSET = 7, NEWEST_OPSET = 29, MAX_SCOPES = 256 };

struct call;
struct onnx_operator;
struct operator_blocks;

/* What an ONNX name stands for. Nothing is set for an input that is left out. */
struct binding {
    struct node *tensor;
    struct node **items; /* a sequence */
    size_t n_items;
    const struct layer *lacking; /* whose optional output this is, where that is not implemented */
};

/* The model's graph, a branch, or the body of a function. */
struct scope {
    struct map names;          /* struct binding */
    const struct scope *outer; /* whose names are visible too */
    const struct call *caller; /* of the enclosing function, for attributes that refer to its own */
    const Onnx__Function *function;
    int64_t opset;
    int depth;
};

/* What is known of a node's value while compiling. */
struct knowledge {
    const struct node *input; /* one that it depends on, or NULL */
    struct tensor value;      /* without data until it is needed */
};

/* See cache.h. */
struct cached_pair {
    struct node *state, *past;
    const char *present;
    int open_axis;
};

struct kv_cache {
    LIST(struct cached_pair) pairs;
    struct node *length, *checked_length; /* NULL until an axis is open */
    int64_t n_tokens;
    struct node *flattened, *unflattened; /* by the latest flatten_mask */
};

struct importer {
    struct graph *graph;
    struct diag *diag;
    const struct source_file *file;
    struct reader reader;
    struct weights *states; /* of a training step */
    const struct model_options *options;
    struct evidence *evidence; /* of a training step: about each initialiser, by node id */
    struct operator_blocks *blocks;
    struct kv_cache cache;
    struct map capacities;            /* int64_t, by the node that import_size made */
    struct map extents;               /* struct extent_list, by node */
    int64_t capacity;                 /* of every selection, from --set; 0 leaves the default */
    struct map functions;             /* Onnx__Function, by function_key */
    LIST(struct knowledge) knowledge; /* by node id */
    struct arena scratch;             /* lasts as long as the import */
    size_t n_visited;
    bool is_classical; /* it has operators of ai.onnx.ml */
};

/* Reports graph->error as that of `what` 'name', unless an error has been reported. Returns false. */
bool import_failed(struct importer *importer, const char *what, const char *name);
/* Of a node or a subgraph. Fails past the limit on their number. */
bool count_visit(struct importer *importer);
/* Makes the layer that new nodes get. */
void import_layer(struct importer *importer, const char *kind, const char *name);

bool scope_define(struct importer *importer, struct scope *scope, const char *name, struct binding binding);
/* NULL after a failure. */
const struct binding *scope_find(struct importer *importer, const struct scope *scope, const char *name);
bool import_initialisers(struct importer *importer, struct scope *scope, const Onnx__Graph *source);
bool import_nodes(struct importer *importer, struct scope *scope, Onnx__Node *const *nodes, size_t n_nodes);

/* inputs.c: declares those that no initialiser gives a value, with their symbolic dimensions bound. */
bool import_inputs(struct importer *importer, struct scope *scope, const Onnx__Graph *source,
                   const struct model_options *options);

/* idioms.c: changes the nodes in place. One that it makes has the very pointer of this row's name as its
 * kind. */
void rewrite_idioms(Onnx__Graph *graph);
extern const struct onnx_operator onnx_masked_fill;

/* blocks.c. The caller closes them, also after a failure. */
bool open_blocks(struct importer *importer);
/* After the import: if a block drew random numbers, each run or step is to draw others. */
bool finish_draws(struct importer *importer);
void close_blocks(struct importer *importer);
/* By the name of the block, which may be any text. */
const struct onnx_operator *find_block_operator(struct importer *importer, const char *name);

/* lookup.c */
/* Its kind, after its domain if that is not ONNX's own. The caller releases it. */
struct text operator_name(const Onnx__Node *node);
const struct onnx_operator *find_operator(struct importer *importer, const Onnx__Node *node, int64_t opset);
void declare_functions(struct importer *importer, const Onnx__Model *model);
const Onnx__Function *find_function(struct importer *importer, const Onnx__Node *node);
/* The version of ONNX's own operators, or `otherwise`. */
int64_t default_opset(Onnx__Opset *const *opsets, size_t n_opsets, int64_t otherwise);
const char *node_label(const Onnx__Node *node);
/* One error for all unsupported operators among the nodes and the functions that they call. */
bool check_operators(struct importer *importer, int64_t opset, Onnx__Node *const *nodes, size_t n_nodes);

/* known.c: an input or a state that the node's value depends on, or NULL. */
const struct node *runtime_source(struct importer *importer, const struct node *node);
/* For messages: "input 'x'". */
const char *describe_source(struct importer *importer, const struct node *source);
/* How the user can make that input known, to end a message with; "" if there is no way. */
const char *settling_advice(struct importer *importer, const struct node *source);
/* Of a node without such an input. Each step rounds to its own type, as it would when the model runs. */
bool known_value(struct importer *importer, const struct node *node, struct tensor *value);

/* operators/control.c */
struct node *call_function(struct call *call, const Onnx__Function *function);
/* Both branches of an If run, so in the one that is not taken these must have no effect. The first makes
 * indices 0 there, which no check refuses. The second stops the gradients of a node's inputs, which are NaN
 * where the If guards a logarithm or a division. */
struct node *guard_indices(struct call *call, struct node *indices, int64_t size);
void guard_gradients(struct call *call, const struct onnx_operator *row);

#endif
