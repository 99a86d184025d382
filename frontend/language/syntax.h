/* The syntax tree of a .net file. Trees, symbols and source text live in arenas, so nothing is freed alone.
 */
#ifndef FRONTEND_LANGUAGE_SYNTAX_H
#define FRONTEND_LANGUAGE_SYNTAX_H

#include "base/diag.h"
#include "base/map.h"

enum { MAX_NESTING = 256 };

/* A name. Equal names are one symbol, so they compare as pointers. */
struct symbol {
    const char *text;
    struct meaning *meaning; /* the interpreter's */
};

struct syntax_pool {
    struct arena arena;
    struct map by_text;
    LIST(struct symbol *) symbols;
};

enum operator_kind {
    OPERATOR_ADD,
    OPERATOR_SUBTRACT,
    OPERATOR_MULTIPLY,
    OPERATOR_DIVIDE,
    OPERATOR_FLOOR_DIVIDE,
    OPERATOR_REMAINDER,
    OPERATOR_POWER,
    OPERATOR_MATMUL,
    OPERATOR_EQUAL,
    OPERATOR_NOT_EQUAL,
    OPERATOR_LESS,
    OPERATOR_LESS_EQUAL,
    OPERATOR_GREATER,
    OPERATOR_GREATER_EQUAL,
    OPERATOR_IN,
    OPERATOR_AND,
    OPERATOR_OR,
    OPERATOR_NEGATE,
    OPERATOR_NOT
};

/* The comments name the fields in use. Optional ones are in brackets. */
enum syntax_kind {
    SYNTAX_NONE,
    SYNTAX_BOOL,          /* integer */
    SYNTAX_INTEGER,       /* integer */
    SYNTAX_REAL,          /* real */
    SYNTAX_STRING,        /* text */
    SYNTAX_NAME,          /* name */
    SYNTAX_LIST,          /* items */
    SYNTAX_COMPREHENSION, /* [value for items in source if condition] */
    SYNTAX_UNARY,         /* operation value */
    SYNTAX_CONDITIONAL,   /* value if condition else otherwise */
    SYNTAX_CALL,          /* [label] name(items), which are arguments */
    SYNTAX_ARGUMENT,      /* [name] = value */
    SYNTAX_LABEL,         /* items: strings and expressions */

    /* A value, then items that each act on the result so far. A pipeline or a sum of any length is flat. */
    SYNTAX_CHAIN,
    SYNTAX_BINARY,    /* operation value; a call in a chain is a |> stage */
    SYNTAX_ATTRIBUTE, /* .name */
    SYNTAX_INDEX,     /* items: expressions, slices and ellipses */
    SYNTAX_SLICE,     /* items: start, stop and step, with none for those left out */
    SYNTAX_ELLIPSIS,

    SYNTAX_BODY,     /* items */
    SYNTAX_ASSIGN,   /* items = value */
    SYNTAX_RETURN,   /* value */
    SYNTAX_FOR,      /* for items in source body */
    SYNTAX_IF,       /* if condition body [else otherwise] */
    SYNTAX_SCOPE,    /* label body */
    SYNTAX_PARAM,    /* items, each an argument */
    SYNTAX_INPUT,    /* name: value[items] */
    SYNTAX_OUTPUT,   /* items, each an argument */
    SYNTAX_INCLUDE,  /* text */
    SYNTAX_ENTRY,    /* name body */
    SYNTAX_TRAIN,    /* body */
    SYNTAX_BLOCK,    /* name(items) [body]; the prelude declares builtins without a body */
    SYNTAX_PARAMETER /* [is_rest] name [: source] [= value] */
};

struct sequence {
    struct syntax *first, *last;
    int count;
};

struct syntax {
    enum syntax_kind kind;
    struct location location;
    struct syntax *next; /* in the sequence that holds it */
    struct sequence items;
    struct symbol *name;
    struct syntax *value, *source, *condition, *otherwise;
    union {
        int64_t integer;
        double real;
        const char *text;
        enum operator_kind operation;
        bool is_rest;
        struct syntax *body;
    };
    struct syntax *label;
};

#define FOR_EACH(each, sequence) for (const struct syntax *each = (sequence).first; each; each = (each)->next)

struct symbol *symbol_intern(struct syntax_pool *pool, const char *text, size_t length);
void syntax_pool_release(struct syntax_pool *pool);

/* The file's statements as a body. */
const struct syntax *syntax_parse(const struct source_file *file, struct syntax_pool *pool,
                                  struct diag *diag);

#endif
