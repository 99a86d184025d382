/* Runs a syntax tree at compile time. Operations on tensors add nodes to the graph; all else is computed.
 * A function that fails records the error and returns ABSENT or false. */
#ifndef FRONTEND_LANGUAGE_INTERPRETER_H
#define FRONTEND_LANGUAGE_INTERPRETER_H

#include "frontend/language/training.h"
#include "frontend/model.h"
#include "frontend/weights/weights.h"

enum { MAX_LIST_ITEMS = 1000000, MAX_PARAMETERS = 32 };

/* What a symbol stands for. The prelude sees only its own realm, so a model cannot change a standard layer.
 */
struct meaning {
    struct value variables[2]; /* of the top level, by realm */
    const struct block *blocks[2];
    size_t binding; /* the newest local variable, counting from 1; 0 when there is none */
    bool is_param, is_input, is_output, is_entry;
    bool is_read; /* as a variable of the top level */
};

struct local {
    struct meaning *meaning;
    struct value value;
    size_t hidden; /* what meaning->binding was before */
};

/* What a call sets for the calls inside it. It is saved and restored as a whole. */
struct context {
    enum realm realm;
    const struct block *block; /* NULL at the top level */
    size_t first_binding;      /* earlier ones belong to callers */
    int n_calls;
    const char *path; /* the labels so far, joined by dots; lives in the graph */
    enum precision pinned;
    bool shared;
    bool inference; /* layers behave as at inference, even in a training step */
};

struct interpreter {
    struct graph *graph;
    struct diag *diag;
    const struct model_options *options;
    struct weights *weights;
    struct syntax_pool pool; /* its arena also holds the values */
    struct map files;        /* those that have been read, by device and inode */
    size_t source_bytes;
    const char *model_path; /* NULL for the blocks of an imported model */
    void *config;           /* the JSON of config.c; NULL until it is asked for */
    LIST(struct local) bindings;
    struct training training;
    /* For blocks that are part of an imported model: the importer's own builtins, and what they work on. */
    const struct builtin *host_builtins;
    void *host;

    struct context context;
    struct location location; /* of the work in hand; always in the user's code */
    struct layer *layer;      /* the newest one */
    size_t layer_start;       /* the number of nodes when it began */
    struct value returned;    /* ABSENT unless a `return` is leaving its block */
    int depth;                /* of the interpreter's own recursion */
    int64_t steps;
};

/* interpreter.c: errors, limits, layers and labels. */

/* An error at in->location, with the standard layer's kind and the labels, where there are any. */
struct value fail(struct interpreter *in, const char *format, ...) __attribute__((format(printf, 2, 3)));
#define reject(...) (fail(__VA_ARGS__), false)
/* Later errors point at `syntax`, unless it is in the prelude. */
void locate(struct interpreter *in, const struct syntax *syntax);
bool spend_steps(struct interpreter *in, int64_t steps);
/* Enters one level of recursion. The caller decrements in->depth if this succeeds. */
bool descend(struct interpreter *in, const struct syntax *syntax);
/* In the user's code, the nodes that follow form a new layer at in->location. */
void begin_layer(struct interpreter *in, const char *kind);
/* A builder's result as a value, or its error. */
struct value built(struct interpreter *in, struct node *node);
/* `name` under the current labels, kept in the graph. */
const char *qualify(struct interpreter *in, const char *name);
/* Extends the context's path. */
bool enter_label(struct interpreter *in, const struct syntax *label);

/* names.c */

struct meaning *meaning_of(struct interpreter *in, struct symbol *symbol);
struct value find_value(struct interpreter *in, struct symbol *symbol);
/* Skips a variable that holds no block, so a parameter called `pad` does not hide the layer. */
const struct block *find_block(struct interpreter *in, struct symbol *symbol);
void assign(struct interpreter *in, struct symbol *symbol, struct value value);
/* A new local variable, which hides any other until `unbind` drops it. */
void bind_local(struct interpreter *in, struct symbol *symbol, struct value value);
void unbind(struct interpreter *in, size_t n_kept);
/* Gives one name the value, or several names the items of a list. */
bool unpack(struct interpreter *in, struct sequence names, struct value value,
            void (*set)(struct interpreter *in, struct symbol *symbol, struct value value));

/* expressions.c */

struct value evaluate(struct interpreter *in, const struct syntax *expression);
struct value evaluate_list(struct interpreter *in, struct sequence items);
/* A bool. */
struct value evaluate_condition(struct interpreter *in, const struct syntax *expression);
/* The list that a loop runs over. */
struct value evaluate_source(struct interpreter *in, const struct syntax *expression);

/* statements.c, declarations.c and program.c */

bool execute(struct interpreter *in, const struct syntax *statement);
bool declare_params(struct interpreter *in, const struct syntax *statement);
/* After the model has run: every --set must have met its param. */
bool check_settings(struct interpreter *in);
bool declare_input(struct interpreter *in, const struct syntax *input);
bool declare_outputs(struct interpreter *in, const struct syntax *statement);
bool include_file(struct interpreter *in, const struct syntax *statement);
/* Runs the prelude. The caller releases the interpreter, also after a failure. */
bool interpreter_start(struct interpreter *in, const struct model_options *options, struct graph *graph,
                       struct weights *weights, struct diag *diag);
void interpreter_release(struct interpreter *in);
/* In the context's realm. The file must outlive the interpreter. */
bool run_file(struct interpreter *in, const struct source_file *file);
bool run_path(struct interpreter *in, const char *path);

/* entries.c */

bool declare_entry(struct interpreter *in, const struct syntax *statement);
/* After the model has run: fills the options' `is_read`. */
void note_read_settings(struct interpreter *in);

/* blocks.c and calls.c */

bool define_block(struct interpreter *in, const struct syntax *definition);
bool check_argument(struct interpreter *in, const struct block *block, const struct syntax *parameter,
                    struct value value);
/* `piped` is the first argument, or ABSENT. */
struct value evaluate_call(struct interpreter *in, const struct syntax *syntax, struct value piped);
/* With a value for each parameter, or ABSENT for its default. */
struct value call_block(struct interpreter *in, const struct block *block, const struct value *arguments);
struct value call_prelude(struct interpreter *in, const char *name, struct value a, struct value b);

/* operators.c, tensor_operators.c and indexing.c */

struct value apply_unary(struct interpreter *in, enum operator_kind operation, struct value x);
struct value apply_binary(struct interpreter *in, enum operator_kind operation, struct value a,
                          struct value b);
struct value apply_to_tensors(struct interpreter *in, enum operator_kind operation, struct value a,
                              struct value b);
/* A tensor, or a number or bool as a scalar that suits `other`, which may be any value. NULL on failure. */
struct node *operand_beside(struct interpreter *in, struct value value, struct value other);
/* Where the code is not taken, an index cannot fail. */
struct node *gathered(struct interpreter *in, struct node *table, struct node *indices, int64_t axis);
struct value apply_index(struct interpreter *in, struct value target, const struct syntax *index);

#endif
