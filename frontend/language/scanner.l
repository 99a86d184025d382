/* The tokens of .net files. Three things depend on context: whether a line break ends a statement, whether a
 * colon ends a label, and whether a word such as `input` is a keyword. */
%option reentrant prefix="net_scanner_" extra-type="struct parser *"
%option 8bit never-interactive nodefault noinput nounput noyywrap warn

%top{
#include "grammar.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
}

%{
#define YY_DECL static int scan(NET_STYPE *value, struct location *location, yyscan_t yyscanner)
#define YY_USER_ACTION *location = parser->location; advance(parser, yyleng);
#define FAIL(...) (diag_error_at(parser->diag, *location, __VA_ARGS__), TOKEN_NET_error)

static void advance(struct parser *parser, int length)
{
    for (int i = 0; i < length; i++) {
        bool new_line = *parser->rest++ == '\n';
        parser->location.line += new_line;
        parser->location.column = new_line ? 1 : parser->location.column + 1;
    }
}

static enum bracket_kind innermost(const struct parser *parser)
{
    return parser->depth ? parser->brackets[parser->depth - 1].kind : BRACKET_BODY;
}

static int open_bracket(struct parser *parser, const struct location *location, enum bracket_kind kind, int token)
{
    if (parser->depth == MAX_NESTING)
        return FAIL("nesting is deeper than %d, which is the limit", MAX_NESTING);
    parser->brackets[parser->depth++] = (struct bracket){kind, *location};
    return token;
}

static int close_bracket(struct parser *parser, int token)
{
    parser->depth -= parser->depth > 0;
    return token;
}

static bool ends_value(int token)
{
    return token == TOKEN_NAME || token == TOKEN_INTEGER || token == TOKEN_REAL || token == TOKEN_STRING ||
           token == TOKEN_TRUE || token == TOKEN_FALSE || token == TOKEN_NONE || token == ')' || token == ']';
}

static bool starts_name(char character)
{
    return isalpha((unsigned char)character) || character == '_';
}

/* A line may also start with a brace that belongs to a label, as in `{i}.conv:`. */
static bool starts_body(const char *text)
{
    if (text[0] != '{')
        return false;
    const char *end = text + strcspn(text, "}\n");
    return *end != '}' || !end[1] || strchr(" \t\r\n#;}", end[1]);
}

static bool line_break_ends_statement(const struct parser *parser)
{
    const char *next = parser->rest;
    bool is_else = !strncmp(next, "else", 4) && !starts_name(next[4]) && !isdigit((unsigned char)next[4]);
    bool complete = ends_value(parser->previous) || parser->previous == '}' || parser->previous == TOKEN_RETURN;
    return innermost(parser) == BRACKET_BODY && complete && !is_else && !starts_body(next) && strncmp(next, "|>", 2);
}

static int name(struct parser *parser, NET_STYPE *value, int length)
{
    value->TOKEN_NAME = symbol_intern(parser->pool, parser->rest - length, (size_t)length);
    return TOKEN_NAME;
}

/* A keyword only where it opens a declaration, so that `input` and `block` stay free as names. */
static int declaration(struct parser *parser, NET_STYPE *value, int length, int token)
{
    char next = parser->rest[strspn(parser->rest, " \t")];
    bool first = innermost(parser) == BRACKET_BODY && (parser->previous == TOKEN_END || parser->previous == '{');
    bool opens = token == TOKEN_TRAIN ? next == '{' || starts_body(parser->rest + strspn(parser->rest, " \t\r\n"))
                                      : starts_name(next) || (next && strchr("\"'`", next));
    if (!first || !opens)
        return name(parser, value, length);
    parser->in_header = token == TOKEN_BLOCK || token == TOKEN_INPUT;
    return token;
}

static int integer(struct parser *parser, NET_STYPE *value, const struct location *location, const char *text)
{
    int64_t number = 0;
    for (; *text; text++)
        if (*text != '_' && (__builtin_mul_overflow(number, 10, &number) ||
                             __builtin_add_overflow(number, *text - '0', &number)))
            return FAIL("this integer does not fit in 64 bits");
    value->TOKEN_INTEGER = number;
    return TOKEN_INTEGER;
}

/* What is between the quotes, with each \xNN replaced by that byte. */
static char *unquoted(struct parser *parser, const char *text, int length)
{
    char *plain = arena_copy(&parser->pool->arena, text + 1, (size_t)length - 2), *to = plain;
    for (const char *from = plain; *from; to++) {
        bool is_escape = *from == '\\';
        *to = is_escape ? (char)strtol((char[]){from[2], from[3], 0}, NULL, 16) : *from;
        from += is_escape ? 4 : 1;
    }
    *to = 0;
    return plain;
}

/* Its number tells a character from the one that it looks like, such as a dash from a minus. */
static int foreign_character(struct parser *parser, const struct location *location, const char *text)
{
    uint32_t code;
    int length = (int)utf8_decode(text, SIZE_MAX, &code);
    return length ? FAIL("unexpected '%.*s' (U+%04X)", length, text, code)
                  : FAIL("unexpected byte 0x%02X", (unsigned char)text[0]);
}

static int end_of_file(struct parser *parser, struct location *location)
{
    if (!parser->depth) {
        *location = parser->location;
        return TOKEN_YYEOF;
    }
    *location = parser->brackets[parser->depth - 1].location;
    return FAIL("this bracket is never closed");
}
%}

%s PLAIN
%x LABEL

DIGITS     [0-9]+(_[0-9]+)*
EXPONENT   [eE][+-]?[0-9]+
ESCAPE     \\x([1-9A-Fa-f][0-9A-Fa-f]|0[1-9A-Fa-f])
COMMENT    #[^\n]*
LABEL_PART [A-Za-z0-9_]|\{[^{}\n]*\}

%%
    struct parser *parser = yyextra;
    enum bracket_kind inside = innermost(parser);
    bool no_labels = parser->in_header || inside == BRACKET_INDEX || inside == BRACKET_LABEL_PART;
    BEGIN(inside == BRACKET_LABEL ? LABEL : no_labels ? PLAIN : INITIAL);

<INITIAL>{LABEL_PART}({LABEL_PART}|\.)*[ \t]*: {
    parser->rest -= yyleng;
    parser->location = *location;
    yyless(0);
    return open_bracket(parser, location, BRACKET_LABEL, TOKEN_LABEL);
}
<LABEL>[A-Za-z0-9_.]+ {
    value->TOKEN_LABEL_TEXT = arena_copy(&parser->pool->arena, yytext, (size_t)yyleng);
    return TOKEN_LABEL_TEXT;
}
<LABEL>"{"      return open_bracket(parser, location, BRACKET_LABEL_PART, '{');
<LABEL>[ \t]*:  return close_bracket(parser, ':');

[ \t\r]+ ;
{COMMENT}?\n([ \t\r\n]|{COMMENT})* {
    if (line_break_ends_statement(parser)) {
        parser->in_header = false;
        return TOKEN_END;
    }
}
{COMMENT} ;
";"       parser->in_header = false; return TOKEN_END;

"block"   return declaration(parser, value, yyleng, TOKEN_BLOCK);
"entry"   return declaration(parser, value, yyleng, TOKEN_ENTRY);
"include" return declaration(parser, value, yyleng, TOKEN_INCLUDE);
"input"   return declaration(parser, value, yyleng, TOKEN_INPUT);
"output"  return declaration(parser, value, yyleng, TOKEN_OUTPUT);
"param"   return declaration(parser, value, yyleng, TOKEN_PARAM);
"train"   return declaration(parser, value, yyleng, TOKEN_TRAIN);
"and"     return TOKEN_AND;
"else"    return TOKEN_ELSE;
"false"   return TOKEN_FALSE;
"for"     return TOKEN_FOR;
"if"      return TOKEN_IF;
"in"      return TOKEN_IN;
"none"    return TOKEN_NONE;
"not"     return TOKEN_NOT;
"or"      return TOKEN_OR;
"return"  return TOKEN_RETURN;
"true"    return TOKEN_TRUE;
[A-Za-z_][A-Za-z0-9_]* return name(parser, value, yyleng);

{DIGITS} return integer(parser, value, location, yytext);
([0-9]+\.[0-9]*|\.[0-9]+){EXPONENT}?|[0-9]+{EXPONENT} {
    value->TOKEN_REAL = strtod(yytext, NULL);
    return isinf(value->TOKEN_REAL) ? FAIL("this number is too large; infinity is spelled inf") : TOKEN_REAL;
}
\"([^"\\\n]|{ESCAPE})*\"|'([^'\\\n]|{ESCAPE})*' {
    value->TOKEN_STRING = unquoted(parser, yytext, yyleng);
    return TOKEN_STRING;
}
["'] return FAIL("a string must end on its line, and a backslash must start a byte from \\x01 to \\xff");
`([^`\\\n]|{ESCAPE})+` {
    const char *text = unquoted(parser, yytext, yyleng);
    value->TOKEN_NAME = symbol_intern(parser->pool, text, strlen(text));
    return TOKEN_NAME;
}

"|>"  return TOKEN_PIPE;
"//"  return TOKEN_FLOOR_DIVIDE;
"**"  return TOKEN_POWER;
"..." return TOKEN_ELLIPSIS;
"=="  return TOKEN_EQUAL;
"!="  return TOKEN_NOT_EQUAL;
"<="  return TOKEN_LESS_EQUAL;
">="  return TOKEN_GREATER_EQUAL;
"+="  value->TOKEN_UPDATE = OPERATOR_ADD; return TOKEN_UPDATE;
"-="  value->TOKEN_UPDATE = OPERATOR_SUBTRACT; return TOKEN_UPDATE;
"*="  value->TOKEN_UPDATE = OPERATOR_MULTIPLY; return TOKEN_UPDATE;
"/="  value->TOKEN_UPDATE = OPERATOR_DIVIDE; return TOKEN_UPDATE;
"("   return open_bracket(parser, location, BRACKET_ROUND, '(');
"["   return open_bracket(parser, location, ends_value(parser->previous) ? BRACKET_INDEX : BRACKET_LIST, '[');
"{"   parser->in_header = false; return open_bracket(parser, location, BRACKET_BODY, '{');
[)\]}] return close_bracket(parser, yytext[0]);
[-+*/%@<>=,.:] return yytext[0];

[&|!~]  return FAIL("unexpected '%s'; the logical operators are 'and', 'or' and 'not'", yytext);
[!-~]   return FAIL("unexpected '%s'", yytext);
[\xC2-\xF4][\x80-\xBF]{1,3} return foreign_character(parser, location, yytext);
<*>.|\n return FAIL("unexpected byte 0x%02X", (unsigned char)yytext[0]);
<<EOF>> return end_of_file(parser, location);

%%

int net_lex(NET_STYPE *value, struct location *location, struct parser *parser)
{
    return parser->previous = scan(value, location, parser->scanner);
}

bool parser_run(struct parser *parser)
{
    if (yylex_init_extra(parser, &parser->scanner))
        return diag_error(parser->diag, "cannot start the scanner: %s", strerror(errno));
    yy_scan_string(parser->rest, parser->scanner);
    parser->previous = TOKEN_END;
    bool parsed = !net_parse(parser);
    yylex_destroy(parser->scanner);
    return parsed;
}
