/* The graph: single-result nodes in SSA form, listed so that operands come before their users. */
#ifndef IR_GRAPH_H
#define IR_GRAPH_H

#include "base/memory.h"
#include "ir/op.h"
#include "runtime/plan/bucket.h"

enum { MAX_NODES = 1000000 };

/* No layer is pinned to FP8, and INT8 is only ever a contraction's `math`. */
enum precision {
    PRECISION_AUTO,
    PRECISION_FP32,
    PRECISION_TF32,
    PRECISION_FP16,
    PRECISION_BF16,
    PRECISION_FP8,
    PRECISION_INT8
};
enum { PRECISION_COUNT = PRECISION_INT8 + 1 };

/* Of a contraction's first factor, along the axis that it sums. */
struct channel_means {
    int64_t count, rows; /* the channels, and the values behind each mean */
    float *values;
};

const char *precision_name(enum precision precision); /* "auto", "fp32", ... */
bool precision_parse(const char *name, enum precision *precision);

/* What a user wrote: one call of a standard layer, one operator or one ONNX node. Eager mode runs a layer
 * at a time, and messages name it. */
struct layer {
    const char *name;         /* "layer1.0.conv1"; an unlabelled layer has its block's name, perhaps "" */
    const char *kind;         /* "conv2d" */
    struct location location; /* in the user's file, never in the prelude */
    enum precision pinned;    /* PRECISION_AUTO where nothing is pinned */
    const char *pin_reason;   /* for `mpc explain`; NULL for a pin in the model */
    bool falls_back_exactly;  /* the guard's fallback keeps FP32 copies of its weights */
};

struct layer_list {
    const struct layer *layer;
    const struct layer_list *next;
};

/* What an input is to a graph with gradients. */
enum input_role {
    INPUT_DATA,
    INPUT_PARAMETER, /* a weight or a buffer that the caller keeps */
    INPUT_GRADIENT   /* of an output; only the backward pass has it */
};

struct extent;

/* What masking knew of a value's padding. A node that stands for several values has the highest. */
enum padding_use {
    PADDING_UNKNOWN,
    PADDING_FREE,   /* copies of the last live entries would do as well */
    PADDING_NEEDED, /* a reader counts on its values */
    PADDING_MASK    /* the node is the mask of an axis, whose size is the first word */
};

/* By axis: 0 where it is fixed, or else 1 + the formula that gives its size. */
struct port_words {
    uint32_t words[MAX_RANK];
};

/* The entries of two leading axes, such as the tokens of [batch, seq]. Of one axis, the second has size 1. */
struct live_rows {
    int64_t capacities[2];
    uint32_t words[2];
    struct live_count count, length; /* of all rows, and along the second axis if that varies */
};

/* How the unpad pass stores a node. Counted row-major over `axes`, its live rows come first and without gaps.
 * The rest may never be written. A single axis may have several places for each row. */
struct live_axes {
    const struct live_rows *rows; /* NULL for a node that is computed whole */
    unsigned axes;                /* bit i is axis i; none has size 1 */
};

struct node {
    enum op op;
    int id; /* its position in graph->nodes */
    struct type type;
    struct node **inputs;
    int n_inputs;
    union attributes attributes;
    /* Of an input, a weight or a state, or of a model's output in a training step. A check's message. Else
     * NULL. */
    const char *name;
    const struct layer *layer;
    enum input_role role; /* INPUT_DATA for any node but an input */

    struct node **counts; /* by axis, while a frontend builds the graph; usually NULL. See counts.h. */
    const struct extent *const *extents; /* likewise, for axes with a range of sizes. See extents/shapes.h. */
    enum padding_use padding;            /* these two are what is left of them after masking */
    struct port_words sizes;

    /* Decisions of the passes. */
    enum precision math;    /* how a contraction multiplies; PRECISION_AUTO until it is decided */
    int8_t order[MAX_RANK]; /* the axes in memory, outermost first */
    struct live_axes live;  /* see the unpad pass */
    bool in_place;          /* a concat whose operands are written straight into its buffer */
    bool in_loop_kernel;    /* a contraction computed by plain loops, without tensor cores */
    bool fits_fp16;         /* proved to stay in FP16's range, so the guard need not watch it */
    double largest_input;   /* on the sample, of a contraction whose math is FP8 */
    const struct channel_means *input_means; /* the same; may be NULL */
    const char *reasons;                     /* why, in lines of text for `mpc explain`; may be NULL */
    const struct layer_list *absorbed;       /* other layers whose work it has taken over, latest first */

    /* Bookkeeping of the passes. */
    int source_id; /* the node of the unoptimised graph that has the same value, or -1 */
    int n_users;   /* operand and output uses, as of the last graph_count_users */
};

struct graph_output {
    const char *name;
    struct node *node;
    enum dtype dtype; /* as declared, whatever the passes do to the node */
    /* NULL for an ordinary output. Otherwise the node is this leaf's next value, and the name is the leaf's.
     * These come after the ordinary outputs. */
    struct node *state;
    bool is_counts;   /* the true shape of another output; see counts.h */
    bool is_gradient; /* of an input. These come last, and belong to the backward pass. */
};

/* Parameters and buffers are the state_dict; internal states are the optimizer's and the step's own. Tied
 * weights are several entries with one node. */
struct graph_state {
    const char *name;
    struct node *node; /* an OP_STATE leaf, or a view of one */
    enum constant_role kind;
};

/* What a graph is for. Any of them may have states. */
enum graph_mode {
    GRAPH_INFERENCE,
    GRAPH_EVALUATION, /* inference on weights that a training step changes, so nothing is known of their
                       * values
                       */
    GRAPH_TRAINING,   /* a whole step, whose first output is the loss */
    GRAPH_GRADIENTS,  /* a forward and a backward pass that run apart, around the caller's loss */
    GRAPH_MODE_COUNT
};

const char *graph_mode_name(enum graph_mode mode); /* "inference", ... */

struct graph_bucket {
    struct bucket bucket;
    const struct port_words *inputs, *outputs;
    size_t n_outputs; /* of the model; a check may add others */
    const struct live_rows *rows;
    size_t n_rows;
};

struct graph {
    enum graph_mode mode;
    const char *entry;  /* its name, if the model declares entry points; else NULL */
    struct arena arena; /* owns nodes, names, layers, source files and constant data */
    LIST(struct node *) nodes;
    LIST(struct node *) inputs; /* also in nodes, even when unused */
    LIST(struct graph_output) outputs;
    LIST(struct graph_state) states;
    const struct layer *layer; /* given to new nodes; never NULL */
    /* While a frontend builds a branch that is chosen at run time: the bool[] that says whether it is taken.
     */
    struct node *taken;
    bool is_counting;                  /* counts.c is adding nodes */
    bool is_masking;                   /* extents/finish.c has begun */
    struct extent_table *extents;      /* NULL until a frontend makes an extent */
    const struct graph_bucket *bucket; /* NULL for fixed shapes. Otherwise the last input is SIZES_INPUT. */
    struct graph *recipes;             /* NULL unless weights are replaceable; see recipe.h */
    bool has_random_weights;           /* the model declares weights, and no checkpoint gave them */
    char error[512];                   /* why the first builder call failed; empty otherwise */
    struct location error_location;    /* of the layer that was being built then */
};

#define FOR_NODES(each, graph)                                                                               \
    for (struct node * each,                                                                                 \
         **each##_next = (graph)->nodes.items,                                                               \
         **each##_end = each##_next ? each##_next + (graph)->nodes.count : NULL; /* NOLINT */                \
         each##_next != each##_end && (each = *each##_next, 1); each##_next++)

struct graph *graph_create(void);
void graph_destroy(struct graph *graph);
/* A graph that can be changed on its own. It borrows the original's names and data, so destroy it first. */
struct graph *graph_clone(const struct graph *graph);

/* Appends a node and infers its type. `given` is the result type of the operations that need one (leaves,
 * iota, random, cast, reshape, slice, broadcast, scatter_add, window_spread, conv_data, conv_filter), else
 * NULL; `attributes` may be NULL. Returns NULL and fills graph->error when the operands do not fit. A NULL
 * operand gives NULL too, so a chain of calls needs one check. ir/build.h has the convenient forms. */
struct node *graph_add(struct graph *graph, enum op op, struct node *const *inputs, int n_inputs,
                       const union attributes *attributes, const struct type *given);
/* Appends a node of the current layer, with the model's operation, operands, attributes, type and extents. */
struct node *graph_append(struct graph *graph, const struct node *model);
/* Records a builder's error unless there is one already. Returns NULL. */
struct node *graph_fail(struct graph *graph, const char *format, ...) __attribute__((format(printf, 2, 3)));
void graph_add_output(struct graph *graph, const char *name, struct node *node);
/* Makes `node` the next value of a state leaf. */
void graph_add_next(struct graph *graph, struct node *state, struct node *node);
/* Moves the outputs from `middle` on to `first`, and those that were there behind them. */
void graph_rotate_outputs(struct graph *graph, size_t first, size_t middle);
/* How many outputs are ordinary ones. */
size_t graph_count_results(const struct graph *graph);

void graph_count_users(struct graph *graph);
/* Drops the nodes that no output needs, except inputs and listed or updated states, and renumbers. Returns
 * whether there were any. */
bool graph_remove_dead(struct graph *graph);

/* NULL without a bucket. */
static inline struct node *graph_sizes_input(const struct graph *graph)
{
    return graph->bucket ? graph->inputs.items[graph->inputs.count - 1] : NULL;
}

/* Whether it holds a backward pass. */
static inline bool graph_has_gradients(const struct graph *graph)
{
    return graph->mode == GRAPH_TRAINING || graph->mode == GRAPH_GRADIENTS;
}

static inline enum op_class node_class(const struct node *node)
{
    return op_table[node->op].class;
}

/* The first node below a chain of views. */
static inline struct node *node_under_views(const struct node *node)
{
    while (node_class(node) == CLASS_VIEW)
        node = node->inputs[0];
    return (struct node *)node;
}

/* The table below a chain of puts. */
static inline struct node *node_under_puts(const struct node *node)
{
    while (node->op == OP_PUT)
        node = node->inputs[0];
    return (struct node *)node;
}

static inline bool is_put_into(const struct node *node, const struct node *table)
{
    return node->op == OP_PUT && node_under_puts(node) == table;
}

/* Whether only axes of size 1 come before the node's live axes, or between them. */
bool live_axes_lead(const struct type *type, unsigned axes);

/* A weight whose value is known only at run time. */
static inline bool node_is_live_weight(const struct node *node)
{
    return node->op == OP_STATE || node->role == INPUT_PARAMETER;
}

/* A conv or matmul of 8-bit codes. */
static inline bool node_has_8_bits(const struct node *node)
{
    if (node->op != OP_MATMUL && (node->op != OP_CONV || node->attributes.conv.groups != 1))
        return false;
    enum dtype x = node->inputs[0]->type.dtype, w = node->inputs[1]->type.dtype;
    return w == DTYPE_I8 ? x == DTYPE_I8 || x == DTYPE_U8 : w == DTYPE_E4M3 && x == w;
}

/* True of every leaf but a literal constant. */
static inline bool node_needs_name(const struct node *node)
{
    return node_class(node) == CLASS_LEAF &&
           (node->op != OP_CONSTANT || node->attributes.constant.role != ROLE_LITERAL);
}

/* Whether node->order permutes the first `rank` axes and leaves the rest where they are. */
bool node_order_is_valid(const struct node *node);
/* Whether a small change in a float operand can change the node's value. */
bool node_passes_gradients(const struct node *node);
/* NULL unless the node is a conv or a matmul. */
struct contraction_epilogue *node_epilogue(const struct node *node);
/* Where the operands of such a node stand. */
struct fused_operands node_operands(const struct node *node);
/* The positions of the optional operands of an attention or attention_backward; 0 for one that is absent. */
int attention_bias_index(const struct node *node);
int attention_offset_index(const struct node *node);
int attention_keep_index(const struct node *node);
int attention_lengths_index(const struct node *node);
/* Of an attention_backward: the gradients of q, k, v and perhaps the bias. */
int attention_gradient_count(const struct node *node);
/* The type of one of them. The bias's has the scores' shape. */
struct type attention_gradient_type(const struct node *node, int number);
/* Adds a line to node->reasons. */
void node_explain(struct graph *graph, struct node *node, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

#endif
