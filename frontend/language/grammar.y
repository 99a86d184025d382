/* The grammar of .net files. docs/reference/language.md explains it. */
%require "3.6"
%expect 0
%define api.pure full
%define api.prefix {net_}
%define api.token.prefix {TOKEN_}
%define api.value.type union
%define api.location.type {struct location}
%define parse.error detailed
%define parse.lac full
%locations
%param {struct parser *parser}

%code requires {
#include "frontend/language/parsing.h"
}

%code provides {
int net_lex(NET_STYPE *value, struct location *location, struct parser *parser);
}

%code {
#define YYLLOC_DEFAULT(result, parts, n) ((result) = YYRHSLOC(parts, (n) ? 1 : 0))
#define net_error(location, parser, message) parser_report(parser, *(location), message)
#define BINARY(left, kind, at, right) syntax_binary(parser, left, OPERATOR_##kind, at, right)
#define EMPTY ((struct sequence){0})
}

%token END "end of line"
%token <struct symbol *> NAME "name"
%token <int64_t> INTEGER "integer"
%token <double> REAL "number"
%token <const char *> STRING "string" LABEL_TEXT "label text"
%token <enum operator_kind> UPDATE "'+=' or the like"
%token LABEL "label"
%token BLOCK "'block'" PARAM "'param'" INPUT "'input'" OUTPUT "'output'" INCLUDE "'include'" TRAIN "'train'"
%token ENTRY "'entry'"
%token FOR "'for'" IN "'in'" IF "'if'" ELSE "'else'" RETURN "'return'"
%token AND "'and'" OR "'or'" NOT "'not'" TRUE "'true'" FALSE "'false'" NONE "'none'"
%token PIPE "'|>'" FLOOR_DIVIDE "'//'" POWER "'**'" ELLIPSIS "'...'"
%token EQUAL "'=='" NOT_EQUAL "'!='" LESS_EQUAL "'<='" GREATER_EQUAL "'>='"

%type <struct syntax *> statement body choice input setting output parameter annotation default
%type <struct syntax *> expression optional operation atom name call stage argument label subscript filter
%type <struct sequence> statements lines names values inputs settings outputs parameters parameter_list
%type <struct sequence> elements arguments argument_list label_parts subscripts

%precedence PIPE
%left OR
%left AND
%precedence NOT
%nonassoc EQUAL NOT_EQUAL '<' LESS_EQUAL '>' GREATER_EQUAL IN
%left '+' '-'
%left '*' '/' FLOOR_DIVIDE '%' '@'
%precedence NEGATE
%right POWER
%precedence '[' '.'

%%

file: statements { parser->result = MAKE(SYNTAX_BODY, @1, .items = $1); }

statements
    : lines
    | lines statement { $$ = sequence_append($1, $2); }

lines
    : %empty              { $$ = EMPTY; }
    | lines END
    | lines statement END { $$ = sequence_append($1, $2); }

body: '{' statements '}' { if (!($$ = syntax_body(parser, @1, $2))) YYABORT; }

statement
    : expression
    | choice
    | names '=' values             { $$ = MAKE(SYNTAX_ASSIGN, @1, .items = $1, .value = syntax_values(parser, $3)); }
    | name UPDATE expression       { $$ = syntax_update(parser, $1, $2, @2, $3); }
    | RETURN values                { $$ = MAKE(SYNTAX_RETURN, @1, .value = syntax_values(parser, $2)); }
    | FOR names IN expression body { $$ = MAKE(SYNTAX_FOR, @1, .items = $2, .source = $4, .body = $5); }
    | label body                   { $$ = MAKE(SYNTAX_SCOPE, @1, .label = $1, .body = $2); }
    | PARAM settings               { $$ = MAKE(SYNTAX_PARAM, @1, .items = $2); }
    | INPUT inputs                 { $$ = MAKE(SYNTAX_BODY, @1, .items = $2); }
    | OUTPUT outputs               { $$ = MAKE(SYNTAX_OUTPUT, @1, .items = $2); }
    | INCLUDE STRING               { $$ = MAKE(SYNTAX_INCLUDE, @2, .text = $2); }
    | ENTRY NAME body              { $$ = MAKE(SYNTAX_ENTRY, @2, .name = $2, .body = $3); }
    | TRAIN body                   { $$ = MAKE(SYNTAX_TRAIN, @1, .body = $2); }
    | BLOCK NAME '(' parameters ')'      { $$ = MAKE(SYNTAX_BLOCK, @2, .name = $2, .items = $4); }
    | BLOCK NAME '(' parameters ')' body { $$ = MAKE(SYNTAX_BLOCK, @2, .name = $2, .items = $4, .body = $6); }

choice
    : IF expression body             { $$ = MAKE(SYNTAX_IF, @1, .condition = $2, .body = $3); }
    | IF expression body ELSE body   { $$ = MAKE(SYNTAX_IF, @1, .condition = $2, .body = $3, .otherwise = $5); }
    | IF expression body ELSE choice { $$ = MAKE(SYNTAX_IF, @1, .condition = $2, .body = $3, .otherwise = $5); }

name: NAME { $$ = MAKE(SYNTAX_NAME, @1, .name = $1); }

names
    : name           { $$ = sequence_of($1); }
    | names ',' name { $$ = sequence_append($1, $3); }

values
    : expression            { $$ = sequence_of($1); }
    | values ',' expression { $$ = sequence_append($1, $3); }

setting: NAME '=' expression { $$ = MAKE(SYNTAX_ARGUMENT, @1, .name = $1, .value = $3); }

settings
    : setting              { $$ = sequence_of($1); }
    | settings ',' setting { $$ = sequence_append($1, $3); }

input: NAME ':' name '[' elements ']' { $$ = MAKE(SYNTAX_INPUT, @1, .name = $1, .value = $3, .items = $5); }

inputs
    : input            { $$ = sequence_of($1); }
    | inputs ',' input { $$ = sequence_append($1, $3); }

output
    : setting
    | name { $$ = MAKE(SYNTAX_ARGUMENT, @1, .name = $1->name, .value = $1); }

outputs
    : output             { $$ = sequence_of($1); }
    | outputs ',' output { $$ = sequence_append($1, $3); }

parameters
    : %empty { $$ = EMPTY; }
    | parameter_list
    | parameter_list ','

parameter_list
    : parameter                    { $$ = sequence_of($1); }
    | parameter_list ',' parameter { $$ = sequence_append($1, $3); }

parameter
    : NAME annotation default { $$ = MAKE(SYNTAX_PARAMETER, @1, .name = $1, .source = $2, .value = $3); }
    | '*' NAME                { $$ = MAKE(SYNTAX_PARAMETER, @2, .name = $2, .is_rest = true); }

annotation
    : %empty   { $$ = NULL; }
    | ':' name { $$ = $2; }

default
    : %empty         { $$ = NULL; }
    | '=' expression { $$ = $2; }

expression
    : operation
    | operation IF operation ELSE expression
        { $$ = MAKE(SYNTAX_CONDITIONAL, @1, .value = $1, .condition = $3, .otherwise = $5); }

operation
    : atom
    | operation PIPE stage              { $$ = syntax_chain(parser, $1, $3); }
    | operation OR operation            { $$ = BINARY($1, OR, @2, $3); }
    | operation AND operation           { $$ = BINARY($1, AND, @2, $3); }
    | NOT operation                     { $$ = MAKE(SYNTAX_UNARY, @1, .operation = OPERATOR_NOT, .value = $2); }
    | operation EQUAL operation         { $$ = BINARY($1, EQUAL, @2, $3); }
    | operation NOT_EQUAL operation     { $$ = BINARY($1, NOT_EQUAL, @2, $3); }
    | operation '<' operation           { $$ = BINARY($1, LESS, @2, $3); }
    | operation LESS_EQUAL operation    { $$ = BINARY($1, LESS_EQUAL, @2, $3); }
    | operation '>' operation           { $$ = BINARY($1, GREATER, @2, $3); }
    | operation GREATER_EQUAL operation { $$ = BINARY($1, GREATER_EQUAL, @2, $3); }
    | operation IN operation            { $$ = BINARY($1, IN, @2, $3); }
    | operation '+' operation           { $$ = BINARY($1, ADD, @2, $3); }
    | operation '-' operation           { $$ = BINARY($1, SUBTRACT, @2, $3); }
    | operation '*' operation           { $$ = BINARY($1, MULTIPLY, @2, $3); }
    | operation '/' operation           { $$ = BINARY($1, DIVIDE, @2, $3); }
    | operation FLOOR_DIVIDE operation  { $$ = BINARY($1, FLOOR_DIVIDE, @2, $3); }
    | operation '%' operation           { $$ = BINARY($1, REMAINDER, @2, $3); }
    | operation '@' operation           { $$ = BINARY($1, MATMUL, @2, $3); }
    | '-' operation %prec NEGATE        { $$ = MAKE(SYNTAX_UNARY, @1, .operation = OPERATOR_NEGATE, .value = $2); }
    | operation POWER operation         { $$ = BINARY($1, POWER, @2, $3); }
    | operation '[' subscripts ']'      { $$ = syntax_chain(parser, $1, MAKE(SYNTAX_INDEX, @2, .items = $3)); }
    | operation '.' NAME                { $$ = syntax_chain(parser, $1, MAKE(SYNTAX_ATTRIBUTE, @3, .name = $3)); }
    | operation '.' NAME '('
        { diag_error_at(parser->diag, @2, "there are no methods; write '|> %s(...)'", $3->text); $$ = NULL; YYABORT; }

atom
    : name
    | call
    | label call         { $$ = $2; $$->label = $1; }
    | NONE               { $$ = MAKE(SYNTAX_NONE, @1, .name = NULL); }
    | TRUE               { $$ = MAKE(SYNTAX_BOOL, @1, .integer = 1); }
    | FALSE              { $$ = MAKE(SYNTAX_BOOL, @1, .integer = 0); }
    | INTEGER            { $$ = MAKE(SYNTAX_INTEGER, @1, .integer = $1); }
    | REAL               { $$ = MAKE(SYNTAX_REAL, @1, .real = $1); }
    | STRING             { $$ = MAKE(SYNTAX_STRING, @1, .text = $1); }
    | '(' values ')'     { $$ = syntax_values(parser, $2); }
    | '[' elements ']'   { $$ = MAKE(SYNTAX_LIST, @1, .items = $2); }
    | '[' expression FOR names IN operation filter ']'
        { $$ = MAKE(SYNTAX_COMPREHENSION, @1, .value = $2, .items = $4, .source = $6, .condition = $7); }

filter
    : %empty       { $$ = NULL; }
    | IF operation { $$ = $2; }

elements
    : %empty { $$ = EMPTY; }
    | values
    | values ','

call: NAME '(' arguments ')' { $$ = MAKE(SYNTAX_CALL, @1, .name = $1, .items = $3); }

stage
    : call
    | NAME       { $$ = MAKE(SYNTAX_CALL, @1, .name = $1); }
    | label call { $$ = $2; $$->label = $1; }
    | label NAME { $$ = MAKE(SYNTAX_CALL, @2, .name = $2, .label = $1); }

arguments
    : %empty { $$ = EMPTY; }
    | argument_list
    | argument_list ','

argument_list
    : argument                   { $$ = sequence_of($1); }
    | argument_list ',' argument { $$ = sequence_append($1, $3); }

argument
    : setting
    | expression { $$ = MAKE(SYNTAX_ARGUMENT, @1, .value = $1); }

label: LABEL label_parts ':' { $$ = MAKE(SYNTAX_LABEL, @1, .items = $2); }

label_parts
    : %empty                         { $$ = EMPTY; }
    | label_parts LABEL_TEXT         { $$ = sequence_append($1, MAKE(SYNTAX_STRING, @2, .text = $2)); }
    | label_parts '{' expression '}' { $$ = sequence_append($1, $3); }

subscripts
    : subscript                { $$ = sequence_of($1); }
    | subscripts ',' subscript { $$ = sequence_append($1, $3); }

subscript
    : expression
    | ELLIPSIS                           { $$ = MAKE(SYNTAX_ELLIPSIS, @1, .name = NULL); }
    | optional ':' optional              { $$ = syntax_slice(parser, @2, $1, $3, NULL); }
    | optional ':' optional ':' optional { $$ = syntax_slice(parser, @2, $1, $3, $5); }

optional
    : %empty { $$ = NULL; }
    | expression
