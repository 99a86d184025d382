/* Reads dumps. */
#include "base/map.h"
#include "ir/sample.h"
#include "ir/tensor/convert.h"
#include "ir/text/dump.h"
#include "ir/text/field.h"
#include "ir/text/scanner.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

struct parser {
    struct scanner *scanner;
    struct diag *diag;
    struct graph *graph;
    bool has_mode;
    struct map numbers, names;                   /* from labels, with and without a %, to nodes */
    struct map inputs, outputs, states, updated; /* the names that are taken */
    LIST(struct node *) operands;
};

struct label {
    const char *text;
    struct map *scope;
    struct location location;
};

/* A node's line, as far as it has been read. */
struct statement {
    struct node node;
    struct layer layer; /* located at the operation */
    bool has_type;
    int rank;
    LIST(const char *) keys;
};

#define FAIL(parser, location, ...) diag_error_at((parser)->diag, location, __VA_ARGS__)

/* label: '%'? word */
static bool parse_label(struct parser *parser, struct label *label)
{
    label->location = scanner_location(parser->scanner);
    label->scope = scanner_accept(parser->scanner, '%') ? &parser->numbers : &parser->names;
    return scanner_word(parser->scanner, "a label", &label->text);
}

static const char *sigil(const struct parser *parser, const struct label *label)
{
    return label->scope == &parser->numbers ? "%" : "";
}

static struct node *parse_reference(struct parser *parser)
{
    struct label label;
    if (!parse_label(parser, &label))
        return NULL;
    struct node *node = map_get(label.scope, label.text, strlen(label.text));
    if (!node)
        FAIL(parser, label.location, "'%s%s' is not defined above", sigil(parser, &label), label.text);
    return node;
}

/* operands: ('(' label (',' label)* ')')? */
static bool parse_operands(struct parser *parser)
{
    parser->operands.count = 0;
    if (!scanner_accept(parser->scanner, '('))
        return true;
    do {
        struct node *operand = parse_reference(parser);
        if (!operand)
            return false;
        LIST_PUSH(parser->operands, operand);
    } while (scanner_accept(parser->scanner, ','));
    return scanner_expect(parser->scanner, ')');
}

static bool parse_dtype(struct parser *parser, enum dtype *dtype)
{
    struct location location = scanner_location(parser->scanner);
    const char *word;
    return scanner_word(parser->scanner, "an element type", &word) &&
           (dtype_parse(word, dtype) || FAIL(parser, location, "unknown element type '%s'", word));
}

static bool needs_type(enum op op)
{
    return !op_table[op].max_inputs || op_table[op].result == RESULT_GIVEN || op == OP_RESHAPE ||
           op == OP_SLICE || op == OP_BROADCAST || op == OP_CONV_DATA || op == OP_CONV_FILTER ||
           op == OP_RANDOM || op == OP_SCATTER_ADD || op == OP_WINDOW_SPREAD;
}

/* type: word list, which is optional where the operands decide it */
static bool parse_type(struct parser *parser, struct statement *statement)
{
    struct scanner *scanner = parser->scanner;
    struct location location = scanner_location(scanner);
    struct type *type = &statement->node.type;
    const char *after = scanner->next;
    while (is_word_character(*after))
        after++;
    statement->has_type = *after == '[';
    if (!statement->has_type)
        return !needs_type(statement->node.op) || scanner_refuse(scanner, "a type such as f32[2, 3]");
    return parse_dtype(parser, &type->dtype) && scanner_list(scanner, type->dims, MAX_RANK, &type->rank) &&
           (type_is_valid(type) ||
            FAIL(parser, location, "%s has a negative dimension or more than %d elements",
                 type_name(type).text, MAX_ELEMENTS));
}

static bool parse_exactly(struct parser *parser, int64_t *values, int expected)
{
    struct location location = scanner_location(parser->scanner);
    int count;
    return scanner_list(parser->scanner, values, expected, &count) &&
           (count == expected || FAIL(parser, location, "expected %d entries, found %d", expected, count));
}

static bool parse_axis_set(struct parser *parser, int64_t *bits)
{
    struct location location = scanner_location(parser->scanner);
    int64_t axes[MAX_RANK];
    int count;
    if (!scanner_list(parser->scanner, axes, MAX_RANK, &count))
        return false;
    for (int i = 0; i < count; i++) {
        if (axes[i] < 0 || axes[i] >= MAX_RANK)
            return FAIL(parser, location, "there is no axis %" PRId64, axes[i]);
        *bits |= INT64_C(1) << axes[i];
    }
    return true;
}

static bool parse_choice(struct parser *parser, const struct field *field, int64_t *index)
{
    struct location location = scanner_location(parser->scanner);
    const char *word;
    if (!scanner_word(parser->scanner, "a word", &word))
        return false;
    for (*index = 0; field->choices[*index]; ++*index)
        if (!strcmp(word, field->choices[*index]))
            return true;
    return FAIL(parser, location, "unknown %s '%s'", field->name, word);
}

static bool parse_field(struct parser *parser, struct statement *statement, const struct field *field)
{
    void *value = field_address(field, &statement->node.attributes);
    if (field->form != FIELD_FLAG && !scanner_expect(parser->scanner, '='))
        return false;
    switch (field->form) {
    case FIELD_FLAG: *(int64_t *)value = 1; return true;
    case FIELD_INTEGER: return scanner_integer(parser->scanner, value);
    case FIELD_FLOAT: return scanner_float(parser->scanner, value);
    case FIELD_CHOICE: return parse_choice(parser, field, value);
    case FIELD_AXIS_SET: return parse_axis_set(parser, value);
    default: return parse_exactly(parser, value, field_length(field, statement->rank));
    }
}

static bool parse_element(struct parser *parser, const struct tensor *tensor, int64_t position)
{
    if (dtype_is_float(tensor->type.dtype))
        return scanner_float(parser->scanner, tensor_address(tensor, position));
    struct location location = scanner_location(parser->scanner);
    int64_t integer;
    if (!scanner_integer(parser->scanner, &integer))
        return false;
    convert_elements(tensor->type.dtype, tensor_address(tensor, position), DTYPE_I64, &integer, 1);
    return tensor_integer_at(tensor, position) == integer ||
           FAIL(parser, location, "%" PRId64 " does not fit in %s", integer, dtype_name(tensor->type.dtype));
}

/* values: number | '[' number (',' number)* ']', where a lone number fills the tensor */
static bool parse_values(struct parser *parser, struct node *node)
{
    struct scanner *scanner = parser->scanner;
    struct location location = scanner_location(scanner);
    struct tensor *value = &node->attributes.constant.value;
    struct type type = node->type;
    type.dtype = dtype_is_float(type.dtype) ? DTYPE_F64 : type.dtype;
    if (!scanner_accept(scanner, '[')) {
        struct tensor scalar = {.type = {type.dtype},
                                .data = arena_allocate(scanner->arena, 1, sizeof(double))};
        *value = tensor_broadcast(&scalar, &type);
        return parse_element(parser, &scalar, 0);
    }
    if (!tensor_allocate(value, &type, parser->diag))
        return false;
    arena_adopt(&parser->graph->arena, value->data, free);
    int64_t count = 0, expected = type_count(&type);
    for (; count < expected && (!count || scanner_accept(scanner, ',')); count++)
        if (!parse_element(parser, value, count))
            return false;
    if (count < expected ? scanner_at(scanner, ']') : !scanner_at(scanner, ']') && !scanner_at(scanner, '\n'))
        return FAIL(parser, location, "%s takes %" PRId64 " values", type_name(&node->type).text, expected);
    return scanner_expect(scanner, ']');
}

static bool parse_precision(struct parser *parser, enum precision *precision)
{
    struct location location = scanner_location(parser->scanner);
    const char *word;
    return scanner_word(parser->scanner, "a precision", &word) &&
           (precision_parse(word, precision) || FAIL(parser, location, "unknown precision '%s'", word));
}

static bool parse_order(struct parser *parser, struct node *node)
{
    int64_t order[MAX_RANK];
    int count;
    if (!scanner_list(parser->scanner, order, MAX_RANK, &count))
        return false;
    for (int i = 0; i < count; i++)
        node->order[i] = (int8_t)(order[i] >= 0 && order[i] < count ? order[i] : -1);
    return true;
}

/* attribute: word ('=' value)? */
static bool parse_attribute(struct parser *parser, struct statement *statement, const char *key,
                            struct location location)
{
    struct scanner *scanner = parser->scanner;
    struct node *node = &statement->node;
    for (const struct field *field = field_next(node->op, NULL); field; field = field_next(node->op, field))
        if (!strcmp(key, field->name))
            return parse_field(parser, statement, field);
    if (!strcmp(key, "in_place") && node->op == OP_CONCAT) {
        node->in_place = true;
        return true;
    }
    if (!strcmp(key, "fits_fp16")) {
        node->fits_fp16 = true;
        return true;
    }
    if (!strcmp(key, "largest_input"))
        return scanner_expect(parser->scanner, '=') && scanner_float(parser->scanner, &node->largest_input);
    if (!strcmp(key, "generated")) {
        node->in_loop_kernel = true;
        return true;
    }
    if (!strcmp(key, "value") && op_table[node->op].attributes == ATTRIBUTES_CONSTANT)
        return scanner_expect(scanner, '=') && parse_values(parser, node);
    if (!strcmp(key, "order"))
        return scanner_expect(scanner, '=') && parse_order(parser, node);
    if (!strcmp(key, "math"))
        return scanner_expect(scanner, '=') && parse_precision(parser, &node->math);
    if (!strcmp(key, "pinned"))
        return scanner_expect(scanner, '=') && parse_precision(parser, &statement->layer.pinned);
    const char **text = !strcmp(key, "name")    ? &node->name
                        : !strcmp(key, "layer") ? &statement->layer.name
                        : !strcmp(key, "kind")  ? &statement->layer.kind
                                                : NULL;
    if (!text)
        return FAIL(parser, location, "%s has no attribute '%s'", op_table[node->op].name, key);
    return scanner_expect(scanner, '=') && scanner_word(scanner, "a name", text);
}

static bool has_key(const struct statement *statement, const char *key)
{
    for (size_t i = 0; i < statement->keys.count; i++)
        if (!strcmp(statement->keys.items[i], key))
            return true;
    return false;
}

static bool fill_in_defaults(struct parser *parser, struct statement *statement)
{
    enum op op = statement->node.op;
    for (const struct field *field = field_next(op, NULL); field; field = field_next(op, field)) {
        void *value = field_address(field, &statement->node.attributes);
        if (has_key(statement, field->name))
            continue;
        if (field->required)
            return FAIL(parser, statement->layer.location, "%s needs the attribute '%s'", op_table[op].name,
                        field->name);
        if (field->form == FIELD_FLOAT)
            *(double *)value = (double)field->usual;
        for (int i = 0; i < field_length(field, statement->rank); i++)
            ((int64_t *)value)[i] = field->usual;
    }
    return true;
}

static bool parse_attributes(struct parser *parser, struct statement *statement)
{
    statement->rank =
        parser->operands.count ? parser->operands.items[0]->type.rank : statement->node.type.rank;
    while (!scanner_at(parser->scanner, '\n')) {
        struct location location = scanner_location(parser->scanner);
        const char *key;
        if (!scanner_word(parser->scanner, "an attribute", &key))
            return false;
        if (has_key(statement, key))
            return FAIL(parser, location, "'%s' is given twice", key);
        LIST_PUSH(statement->keys, key);
        if (!parse_attribute(parser, statement, key, location))
            return false;
    }
    return fill_in_defaults(parser, statement);
}

/* Seeded by the name where there is one, so that the same weight has the same values in every dump. */
static bool invent_values(struct parser *parser, struct node *node)
{
    struct tensor *value = &node->attributes.constant.value;
    if (!sample_tensor(&node->type, node->name, node->name ? 0 : parser->graph->nodes.count, value,
                       parser->diag))
        return false;
    arena_adopt(&parser->graph->arena, value->data, free);
    return true;
}

/* Consecutive nodes that describe their layer alike share it. A node that describes none gets one of its own,
 * so that messages point at its line. */
static void choose_layer(struct graph *graph, const struct layer *layer)
{
    const struct layer *last = graph->layer;
    if (!(*layer->name || *layer->kind) || strcmp(layer->name, last->name) != 0 ||
        strcmp(layer->kind, last->kind) != 0 || layer->pinned != last->pinned)
        graph->layer = arena_copy(&graph->arena, layer, sizeof *layer);
}

static bool claim(struct parser *parser, struct map *taken, const char *what, const char *name,
                  struct location location)
{
    void **slot = map_slot(taken, name, strlen(name));
    if (*slot)
        return FAIL(parser, location, "there is already %s named '%s'", what, name);
    *slot = taken;
    return true;
}

static bool add_node(struct parser *parser, struct statement *statement, const struct label *label)
{
    struct node *given = &statement->node;
    struct location location = statement->layer.location;
    if (!given->name && node_needs_name(given))
        return FAIL(parser, label->location, "an input or a weight needs a name");
    if (given->name && given->op == OP_INPUT &&
        !claim(parser, &parser->inputs, "an input", given->name, label->location))
        return false;
    if (op_table[given->op].attributes == ATTRIBUTES_CONSTANT && !has_key(statement, "value") &&
        !invent_values(parser, given))
        return false;
    choose_layer(parser->graph, &statement->layer);
    struct node *node = graph_add(parser->graph, given->op, parser->operands.items,
                                  (int)parser->operands.count, &given->attributes, &given->type);
    if (!node)
        return FAIL(parser, location, "%s", parser->graph->error);
    if (statement->has_type && !type_can_store(&given->type, &node->type))
        return FAIL(parser, location, "%s gives %s, not %s", op_table[node->op].name,
                    type_name(&node->type).text, type_name(&given->type).text);
    node->type = statement->has_type ? given->type : node->type;
    node->name = given->name;
    node->math = given->math;
    node->in_place = given->in_place;
    node->largest_input = given->largest_input;
    node->fits_fp16 = given->fits_fp16;
    node->in_loop_kernel = given->in_loop_kernel;
    memcpy(node->order, given->order, sizeof node->order);
    *map_slot(label->scope, label->text, strlen(label->text)) = node;
    return node_order_is_valid(node) ||
           FAIL(parser, location, "the order is not a permutation of the axes of %s",
                type_name(&node->type).text);
}

/* node: label '=' word operands type? attribute* */
static bool parse_node(struct parser *parser, const struct label *label)
{
    if (map_get(label->scope, label->text, strlen(label->text)))
        return FAIL(parser, label->location, "'%s%s' is already defined", sigil(parser, label), label->text);
    if (!scanner_expect(parser->scanner, '='))
        return false;
    struct statement statement = {
        .node.order = {0, 1, 2, 3, 4, 5, 6, 7},
        .layer = {.name = "", .kind = "", .location = scanner_location(parser->scanner)}};
    const char *word;
    if (!scanner_word(parser->scanner, "an operation", &word))
        return false;
    if (!op_parse(word, &statement.node.op))
        return FAIL(parser, statement.layer.location, "unknown operation '%s'", word);
    if (node_class(&statement.node) == CLASS_LEAF && label->scope == &parser->names)
        statement.node.name = label->text;
    bool ok = parse_operands(parser) && parse_type(parser, &statement) &&
              parse_attributes(parser, &statement) && add_node(parser, &statement, label);
    free(statement.keys.items);
    return ok;
}

/* output: 'output' word '=' label ('as' word)? */
static bool parse_output(struct parser *parser)
{
    struct scanner *scanner = parser->scanner;
    struct location location = scanner_location(scanner);
    const char *name, *word;
    if (!scanner_word(scanner, "the output's name", &name) || !scanner_expect(scanner, '='))
        return false;
    struct node *node = parse_reference(parser);
    if (!node || !claim(parser, &parser->outputs, "an output", name, location))
        return false;
    if (parser->updated.count)
        return FAIL(parser, location, "outputs come before next values");
    graph_add_output(parser->graph, name, node);
    if (scanner_at(scanner, '\n'))
        return true;
    struct scanner before = *scanner;
    if (!scanner_word(scanner, "'as'", &word) || strcmp(word, "as") != 0)
        return scanner_refuse(&before, "'as'");
    return parse_dtype(parser, &parser->graph->outputs.items[parser->graph->outputs.count - 1].dtype) &&
           (scanner_at(scanner, '\n') || scanner_refuse(scanner, "the end of the line"));
}

static bool list_state(struct parser *parser, const char *name, struct node *node, struct location location)
{
    const struct node *leaf = node_under_views(node);
    if (leaf->op != OP_STATE)
        return FAIL(parser, location, "'%s' must be a state or a view of one", name);
    LIST_PUSH(parser->graph->states,
              (struct graph_state){name, node, (enum constant_role)leaf->attributes.constant.role});
    return claim(parser, &parser->states, "a state", name, location);
}

/* state: 'state' word '=' label */
static bool parse_state(struct parser *parser)
{
    struct scanner *scanner = parser->scanner;
    struct location location = scanner_location(scanner);
    const char *name;
    if (!scanner_word(scanner, "the state's name", &name) || !scanner_expect(scanner, '='))
        return false;
    struct node *node = parse_reference(parser);
    return node && list_state(parser, name, node, location) &&
           (scanner_at(scanner, '\n') || scanner_refuse(scanner, "the end of the line"));
}

/* A dump without `state` lines lists every state leaf under its own name. */
static bool list_leaves(struct parser *parser)
{
    FOR_NODES (node, parser->graph)
        if (node->op == OP_STATE && !list_state(parser, node->name, node, node->layer->location))
            return false;
    return true;
}

/* next: 'next' label '=' label */
static bool parse_next(struct parser *parser)
{
    struct scanner *scanner = parser->scanner;
    struct location location = scanner_location(scanner);
    struct node *state = parse_reference(parser);
    struct node *node = state && scanner_expect(scanner, '=') ? parse_reference(parser) : NULL;
    if (!node)
        return false;
    if (state->op != OP_STATE || !type_can_store(&state->type, &node->type))
        return FAIL(parser, location, "this is not a state that can hold %s", type_name(&node->type).text);
    graph_add_next(parser->graph, state, node);
    return claim(parser, &parser->updated, "a next value for the state", state->name, location) &&
           (scanner_at(scanner, '\n') || scanner_refuse(scanner, "the end of the line"));
}

/* mode: 'mode' word */
static bool parse_mode(struct parser *parser)
{
    static const char expected[] = "a mode, such as 'inference'";
    struct scanner *scanner = parser->scanner, before = *scanner;
    const char *word;
    if (!scanner_word(scanner, expected, &word))
        return false;
    for (enum graph_mode mode = 0; mode < GRAPH_MODE_COUNT; mode++)
        if (!strcmp(word, graph_mode_name(mode))) {
            parser->graph->mode = mode;
            parser->has_mode = true;
            return scanner_at(scanner, '\n') || scanner_refuse(scanner, "the end of the line");
        }
    return scanner_refuse(&before, expected);
}

static bool parse_line(struct parser *parser)
{
    struct label label;
    if (scanner_at(parser->scanner, '\n'))
        return true;
    if (!parse_label(parser, &label))
        return false;
    const char *keyword =
        label.scope == &parser->names && !scanner_at(parser->scanner, '=') ? label.text : "";
    return !strcmp(keyword, "output")  ? parse_output(parser)
           : !strcmp(keyword, "state") ? parse_state(parser)
           : !strcmp(keyword, "mode")  ? parse_mode(parser)
           : !strcmp(keyword, "next")  ? parse_next(parser)
                                       : parse_node(parser, &label);
}

struct graph *graph_parse(const char *path, const char *text, struct diag *diag)
{
    struct graph *graph = graph_create();
    const struct layer *nowhere = graph->layer;
    struct source_file *file = arena_allocate(&graph->arena, 1, sizeof *file);
    *file = (struct source_file){arena_copy(&graph->arena, path, strlen(path)),
                                 arena_copy(&graph->arena, text, strlen(text))};
    struct scanner scanner = {file, file->text, file->text, 1, &graph->arena, diag};
    struct parser parser = {.scanner = &scanner, .diag = diag, .graph = graph};
    bool ok;
    do
        ok = parse_line(&parser);
    while (ok && scanner_next_line(&scanner));
    ok = ok && (graph->states.count || list_leaves(&parser));
    if (!parser.has_mode)
        graph->mode = dump_default_mode(graph);
    graph->layer = nowhere;
    map_release(&parser.states);
    map_release(&parser.updated);
    map_release(&parser.numbers);
    map_release(&parser.names);
    map_release(&parser.inputs);
    map_release(&parser.outputs);
    free(parser.operands.items);
    if (ok)
        return graph;
    graph_destroy(graph);
    return NULL;
}
