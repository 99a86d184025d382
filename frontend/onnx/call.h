/* One ONNX node, as the function that imports its operator sees it.
 *
 * As with ir/build.h, a failure fills graph->error and NULL operands give NULL. The accessors here return
 * harmless values after a failure, so an operator needs to look only before it computes with them. An
 * attribute that the operator never asks for is refused afterwards, so that none is silently ignored. */
#ifndef FRONTEND_ONNX_CALL_H
#define FRONTEND_ONNX_CALL_H

#include "frontend/onnx/importer.h"

/* As the most inputs: any number, of which none or some may be left out. */
enum { MANY = INT32_MAX, MANY_OPTIONAL = MANY - 1 };
enum attribute_form {
    FORM_REAL = 1,
    FORM_INTEGER,
    FORM_TEXT,
    FORM_TENSOR,
    FORM_GRAPH,
    FORM_REALS,
    FORM_INTEGERS,
    FORM_TEXTS
};

struct block;

struct argument {
    const char *name;
    const Onnx__Attribute *attribute;
    bool asked;
};

struct call {
    struct importer *importer;
    struct graph *graph;
    const struct scope *scope;
    const Onnx__Node *source;
    int64_t opset;
    int variant;
    struct binding *inputs, *outputs; /* an input that is left out is zero */
    int n_inputs, n_outputs;
    struct argument *arguments;
    size_t n_arguments;
    struct node *x; /* the first input */
};

#define INPUT(index) ((index) < 32 ? 1u << (index) % 32 : 0)

/* A row of a family's table. The table in docs/reference/onnx.md is made from these rows. */
struct onnx_operator { /* NOLINT(clang-analyzer-optin.performance.Padding): the order suits the rows */
    const char *name;
    int since; /* the oldest opset whose form of it is implemented */
    int min_inputs, max_inputs;
    /* Returns the first output, and puts others in call->outputs. NULL without a failure leaves the first
     * there too. */
    struct node *(*import)(struct call *call);
    int variant;               /* for a function that serves several operators */
    unsigned known;            /* the inputs whose values are needed while compiling */
    unsigned sequences;        /* the inputs that may be sequences; all others are tensors */
    unsigned statistics;       /* the inputs that no optimizer changes */
    unsigned weights;          /* the inputs where a layer has its parameters */
    const struct block *block; /* that defines it, if it is not written in C */
    bool is_users;
    unsigned sized; /* those of `known` that may follow from ranges; see ranges.h */
};

/* Each ends with a zeroed row. */
extern const struct onnx_operator onnx_activations[], onnx_arithmetic[], onnx_attention[], onnx_constants[],
    onnx_control[], onnx_indexing[], onnx_loops[], onnx_norms[], onnx_products[], onnx_quantizing[],
    onnx_recurrent[], onnx_reductions[], onnx_resampling[], onnx_sequences[], onnx_shapes[], onnx_windows[];

struct integers {
    const int64_t *at; /* NULL where the attribute or input is absent */
    int64_t count;
};

static inline bool call_failed(const struct call *call)
{
    return call->graph->error[0];
}

/* NULL for one that is left out. */
struct node *call_input(const struct call *call, int index);
/* Does nothing where the node has no such output. */
void call_output(struct call *call, int index, struct node *tensor);
/* Zero-filled memory that lasts as long as the import. */
void *call_scratch(const struct call *call, int64_t count, size_t size);

/* NULL where it is absent. */
const Onnx__Attribute *call_any_attribute(struct call *call, const char *name);
const Onnx__Attribute *call_attribute(struct call *call, const char *name, enum attribute_form form);
/* Fails where it is absent. */
const Onnx__Attribute *call_required(struct call *call, const char *name, enum attribute_form form);
int64_t call_integer(struct call *call, const char *name, int64_t otherwise);
double call_real(struct call *call, const char *name, double otherwise);
struct integers call_integers(struct call *call, const char *name);
/* The position of a string among the choices, which end with NULL. The first is the default. */
int call_choice(struct call *call, const char *name, const char *const *choices);
#define CHOICE(call, name, ...) call_choice(call, name, (const char *const[]){__VA_ARGS__, NULL})
/* For an attribute that cannot change what mpc computes. */
void call_ignore(struct call *call, const char *name);
/* Fails if there is one that has not been asked for. */
bool check_attributes(struct call *call);

/* The values of an input in the row's `known`. Floats are truncated. */
struct integers input_integers(struct call *call, int index);
bool input_values(struct call *call, int index, struct tensor *values);
/* Of one that has a single element. */
int64_t input_integer(struct call *call, int index, int64_t otherwise);
/* What was an attribute before the opset `moved`, and is the second input from then on. */
struct integers attribute_or_input(struct call *call, const char *name, int64_t moved);

/* Counts a negative axis from the end. 0 after a failure. */
int checked_axis(struct call *call, int64_t axis, int rank);
int call_axis(struct call *call, int64_t otherwise); /* the attribute `axis`, for the first input */
/* Bit i is axis i. */
int64_t checked_axes(struct call *call, struct integers axes, int rank);
/* Fails unless the input has from `least` to `most` axes. */
bool check_rank(struct call *call, int index, int least, int most);
/* Against the row: their number, and those that must be known. */
bool check_inputs(struct call *call, const struct onnx_operator *row);
/* Fails with "`what` depends on input 'x', so `consequence`", for the input that `value` depends on. */
struct node *fail_at_run_time(struct call *call, const struct node *value, const char *what,
                              const char *consequence);

/* subgraph.c */

struct subgraph {
    const Onnx__Graph *source;
    struct scope scope; /* its initialisers, which all of its imports share */
};

/* The caller closes it, also after a failure. */
bool subgraph_open(struct call *call, const Onnx__Attribute *attribute, struct subgraph *subgraph);
void subgraph_close(struct subgraph *subgraph);
/* With a binding for each of its inputs, or NULL, and room for each of its outputs. `condition` is NULL, or
 * else a bool without which its nodes have no effect at run time. */
bool subgraph_import(struct call *call, const struct subgraph *subgraph, struct node *condition,
                     const struct binding *inputs, struct binding *outputs);

/* operators/quantizing.c: the three outputs of DynamicQuantizeLinear. */
void import_dynamic_quantization(struct graph *graph, struct node *x, struct node *outputs[3]);

/* operators/forest.c */

struct forest_result {
    struct node *values; /* of the leaves that each row of x reaches, as [rows, trees, targets] */
    int64_t only_target; /* that has values, or -1 */
    bool has_negative;
};

/* From the node's attributes. Those of the leaves start with `prefix`, which is NULL for TreeEnsemble.
 * `neutral` stands in for a target that a leaf lacks. */
struct forest_result import_forest(struct call *call, struct node *x, const char *prefix, int64_t n_targets,
                                   double neutral);

#endif
