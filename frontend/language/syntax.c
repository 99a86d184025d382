#include "frontend/language/parsing.h"

#include <stdlib.h>
#include <string.h>

struct symbol *symbol_intern(struct syntax_pool *pool, const char *text, size_t length)
{
    void **slot = map_slot(&pool->by_text, text, length);
    if (!*slot) {
        struct symbol *symbol = arena_allocate(&pool->arena, 1, sizeof *symbol);
        symbol->text = arena_copy(&pool->arena, text, length);
        LIST_PUSH(pool->symbols, symbol);
        *slot = symbol;
    }
    return *slot;
}

void syntax_pool_release(struct syntax_pool *pool)
{
    free((void *)pool->symbols.items);
    map_release(&pool->by_text);
    arena_release(&pool->arena);
}

struct syntax *syntax_make(struct parser *parser, const struct syntax *fields)
{
    struct syntax *syntax = arena_allocate(&parser->pool->arena, 1, sizeof *syntax);
    *syntax = *fields;
    return syntax;
}

struct sequence sequence_of(struct syntax *item)
{
    return (struct sequence){item, item, 1};
}

struct sequence sequence_append(struct sequence sequence, struct syntax *item)
{
    if (!sequence.first)
        return sequence_of(item);
    sequence.last->next = item;
    return (struct sequence){sequence.first, item, sequence.count + 1};
}

struct syntax *syntax_chain(struct parser *parser, struct syntax *left, struct syntax *link)
{
    if (left->kind != SYNTAX_CHAIN)
        left = MAKE(SYNTAX_CHAIN, left->location, .value = left);
    left->items = sequence_append(left->items, link);
    return left;
}

struct syntax *syntax_binary(struct parser *parser, struct syntax *left, enum operator_kind operation,
                             struct location location, struct syntax *right)
{
    return syntax_chain(parser, left, MAKE(SYNTAX_BINARY, location, .operation = operation, .value = right));
}

struct syntax *syntax_update(struct parser *parser, struct syntax *name, enum operator_kind operation,
                             struct location location, struct syntax *value)
{
    struct syntax *result = syntax_binary(parser, syntax_make(parser, name), operation, location, value);
    return MAKE(SYNTAX_ASSIGN, name->location, .items = sequence_of(name), .value = result);
}

struct syntax *syntax_slice(struct parser *parser, struct location location, struct syntax *start,
                            struct syntax *stop, struct syntax *step)
{
    struct syntax *parts[] = {start, stop, step};
    struct sequence items = {0};
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        items = sequence_append(items, parts[i] ? parts[i] : MAKE(SYNTAX_NONE, location, .name = NULL));
    return MAKE(SYNTAX_SLICE, location, .items = items);
}

struct syntax *syntax_values(struct parser *parser, struct sequence values)
{
    return values.count == 1 ? values.first : MAKE(SYNTAX_LIST, values.first->location, .items = values);
}

struct syntax *syntax_body(struct parser *parser, struct location location, struct sequence statements)
{
    FOR_EACH (statement, statements) {
        const char *keyword = statement->kind == SYNTAX_PARAM     ? "param"
                              : statement->kind == SYNTAX_INCLUDE ? "include"
                              : statement->kind == SYNTAX_ENTRY   ? "entry"
                              : statement->kind == SYNTAX_TRAIN   ? "train"
                              : statement->kind == SYNTAX_BLOCK   ? "block"
                                                                  : NULL;
        if (keyword) {
            diag_error_at(parser->diag, statement->location, "'%s' cannot be inside braces", keyword);
            return NULL;
        }
    }
    return MAKE(SYNTAX_BODY, location, .items = statements);
}

void parser_report(struct parser *parser, struct location location, const char *message)
{
    const struct bracket *open = parser->depth ? &parser->brackets[parser->depth - 1] : NULL;
    if (!strcmp(message, "memory exhausted")) /* bison's words for a full stack */
        diag_error_at(parser->diag, location, "nesting is deeper than %d, which is the limit", MAX_NESTING);
    else if (open && open->kind <= BRACKET_INDEX && open->location.line < location.line)
        diag_error_at(parser->diag, location, "%s (the '%c' on line %d is still open)", message,
                      open->kind == BRACKET_ROUND ? '(' : '[', open->location.line);
    else if (parser->previous == ':' && (!open || open->kind == BRACKET_BODY))
        diag_error_at(parser->diag, location, "%s; the body of 'for', 'if' or 'block' goes in braces",
                      message);
    else
        diag_error_at(parser->diag, location, "%s", message);
}

const struct syntax *syntax_parse(const struct source_file *file, struct syntax_pool *pool, struct diag *diag)
{
    struct parser parser = {.pool = pool, .diag = diag, .location = {file, 1, 1}, .rest = file->text};
    return parser_run(&parser) ? parser.result : NULL;
}
