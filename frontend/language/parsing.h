/* What the scanner and the grammar share while one file is read. */
#ifndef FRONTEND_LANGUAGE_PARSING_H
#define FRONTEND_LANGUAGE_PARSING_H

#include "frontend/language/syntax.h"

enum bracket_kind {
    BRACKET_ROUND,
    BRACKET_LIST,
    BRACKET_INDEX,
    BRACKET_BODY,
    BRACKET_LABEL,     /* from a label's first character to its colon */
    BRACKET_LABEL_PART /* {...} inside a label */
};

struct bracket {
    enum bracket_kind kind;
    struct location location;
};

struct parser {
    struct syntax_pool *pool;
    struct diag *diag;
    void *scanner;
    struct syntax *result;

    struct location location; /* of `rest` */
    const char *rest;         /* the text after the current token */
    int previous;             /* the last token given to the grammar */
    bool in_header;           /* of a block or an input, where a colon brings a type and ends no label */
    struct bracket brackets[MAX_NESTING];
    int depth;
};

/* Runs the scanner and the grammar over parser->rest. */
bool parser_run(struct parser *parser);
void parser_report(struct parser *parser, struct location location, const char *message);

/* A node with the given fields: MAKE(SYNTAX_NAME, @1, .name = $1). */
#define MAKE(of_kind, at, ...)                                                                               \
    syntax_make(parser, &(struct syntax){.kind = (of_kind), .location = (at), __VA_ARGS__})
struct syntax *syntax_make(struct parser *parser, const struct syntax *fields);
struct sequence sequence_of(struct syntax *item);
struct sequence sequence_append(struct sequence sequence, struct syntax *item);
struct syntax *syntax_chain(struct parser *parser, struct syntax *left, struct syntax *link);
struct syntax *syntax_binary(struct parser *parser, struct syntax *left, enum operator_kind operation,
                             struct location location, struct syntax *right);
/* `name += value` as `name = name + (value)`. */
struct syntax *syntax_update(struct parser *parser, struct syntax *name, enum operator_kind operation,
                             struct location location, struct syntax *value);
struct syntax *syntax_slice(struct parser *parser, struct location location, struct syntax *start,
                            struct syntax *stop, struct syntax *step);
/* `a, b` is a list, and `a` is itself. */
struct syntax *syntax_values(struct parser *parser, struct sequence values);
/* NULL, with an error, when a statement belongs at the top of a file. */
struct syntax *syntax_body(struct parser *parser, struct location location, struct sequence statements);

#endif
