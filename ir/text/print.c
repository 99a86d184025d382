/* Writes dumps. */
#include "base/map.h"
#include "ir/tensor/convert.h"
#include "ir/text/dump.h"
#include "ir/text/field.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_INLINE_VALUES = 16 };

static void print_name(struct text *out, const char *name)
{
    const char *end = name;
    while (is_word_character(*end))
        end++;
    if (*name && !*end) {
        text_format(out, "%s", name);
        return;
    }
    text_format(out, "\"");
    for (size_t length; *name; name += length) {
        uint32_t code;
        length = utf8_decode(name, SIZE_MAX, &code);
        if (!length || is_control_character(code) || code == '"' || code == '\\') {
            text_format(out, "\\%02x", (unsigned char)*name);
            length = 1;
        } else {
            text_append(out, name, length);
        }
    }
    text_format(out, "\"");
}

/* The first decimal of `digits` digits or more that rounds to the same value of the type. */
static double shorten(char *text, size_t size, double value, enum dtype dtype, int digits)
{
    for (;; digits++) {
        snprintf(text, size, "%.*g", digits, value);
        double decimal = strtod(text, NULL), stored, rounded;
        convert_elements(dtype, &stored, DTYPE_F64, &decimal, 1);
        convert_elements(DTYPE_F64, &rounded, dtype, &stored, 1);
        if (rounded == value || digits >= 17)
            return decimal;
    }
}

/* The parser keeps doubles, so the text is made from the double that it will read. */
static void print_float(struct text *out, double value, enum dtype dtype)
{
    char text[32] = "nan";
    if (!isnan(value))
        shorten(text, sizeof text, shorten(text, sizeof text, value, dtype, 6), DTYPE_F64, 15);
    text_format(out, "%s", text);
}

static void print_list(struct text *out, const int64_t *values, int count)
{
    text_format(out, "[");
    for (int i = 0; i < count; i++)
        text_format(out, "%s%" PRId64, i ? ", " : "", values[i]);
    text_format(out, "]");
}

static void print_axis_set(struct text *out, int64_t bits)
{
    int64_t axes[64];
    int count = 0;
    for (int axis = 0; axis < 64; axis++)
        if ((uint64_t)bits >> axis & 1)
            axes[count++] = axis;
    print_list(out, axes, count);
}

/* The verifier prints broken nodes too, so the index may be anything. */
static void print_choice(struct text *out, const char *const *choices, int64_t index)
{
    for (int64_t i = 0; choices[i]; i++)
        if (i == index) {
            text_format(out, "%s", choices[i]);
            return;
        }
    text_format(out, "%" PRId64, index);
}

static bool is_usual(const struct field *field, const struct node *node)
{
    const void *value = field_address(field, &node->attributes);
    if (field->form == FIELD_FLOAT)
        return *(const double *)value == (double)field->usual && !signbit(*(const double *)value);
    for (int i = 0; i < field_length(field, node->type.rank); i++)
        if (((const int64_t *)value)[i] != field->usual)
            return false;
    return true;
}

static void print_field(struct text *out, const struct field *field, const struct node *node)
{
    const void *value = field_address(field, &node->attributes);
    const int64_t *integers = value;
    text_format(out, " %s%s", field->name, field->form == FIELD_FLAG ? "" : "=");
    switch (field->form) {
    case FIELD_FLAG: break;
    case FIELD_INTEGER: text_format(out, "%" PRId64, *integers); break;
    case FIELD_FLOAT: print_float(out, *(const double *)value, DTYPE_F64); break;
    case FIELD_CHOICE: print_choice(out, field->choices, *integers); break;
    case FIELD_AXIS_SET: print_axis_set(out, *integers); break;
    case FIELD_PAIR:
    case FIELD_PER_AXIS: print_list(out, integers, field_length(field, node->type.rank)); break;
    }
}

static void print_values(struct text *out, const struct tensor *value)
{
    int64_t count = type_count(&value->type);
    bool is_list = value->type.rank;
    if (count > MOST_INLINE_VALUES &&
        !memcmp(value->strides, (int64_t[MAX_RANK]){0}, sizeof value->strides)) {
        count = 1;
        is_list = false;
    }
    if (!count || count > MOST_INLINE_VALUES)
        return;
    text_format(out, " value=%s", is_list ? "[" : "");
    for (int64_t i = 0; i < count; i++) {
        text_format(out, "%s", i ? ", " : "");
        if (dtype_is_float(value->type.dtype))
            print_float(out, tensor_float_at(value, i), value->type.dtype);
        else
            text_format(out, "%" PRId64, tensor_integer_at(value, i));
    }
    text_format(out, "%s", is_list ? "]" : "");
}

static void print_decisions(struct text *out, const struct node *node)
{
    if (node->math != PRECISION_AUTO)
        text_format(out, " math=%s", precision_name(node->math));
    int64_t order[MAX_RANK];
    bool permuted = false;
    for (int axis = 0; axis < node->type.rank; axis++) {
        order[axis] = (unsigned char)node->order[axis];
        permuted |= order[axis] != axis;
    }
    if (permuted) {
        text_format(out, " order=");
        print_list(out, order, node->type.rank);
    }
    if (node->in_place)
        text_format(out, " in_place");
    if (node->fits_fp16)
        text_format(out, " fits_fp16");
    if (node->largest_input > 0)
        text_format(out, " largest_input=%.9g", node->largest_input);
    if (node->in_loop_kernel)
        text_format(out, " generated");
}

static void print_text_field(struct text *out, const char *key, const char *value)
{
    text_format(out, " %s=", key);
    print_name(out, value);
}

static void print_layer(struct text *out, const struct layer *layer)
{
    if (layer->name && *layer->name)
        print_text_field(out, "layer", layer->name);
    if (layer->kind && *layer->kind)
        print_text_field(out, "kind", layer->kind);
    if (layer->pinned != PRECISION_AUTO)
        text_format(out, " pinned=%s", precision_name(layer->pinned));
}

/* A leaf goes by its name, unless `owners` shows that an earlier one has taken it. */
static bool goes_by_name(const struct node *node, const struct map *owners)
{
    return node->name && node_class(node) == CLASS_LEAF &&
           (!owners || map_get(owners, node->name, strlen(node->name)) == node);
}

static void print_label(struct text *out, const struct node *node, const struct map *owners)
{
    if (goes_by_name(node, owners))
        print_name(out, node->name);
    else
        text_format(out, "%%%d", node->id);
}

static void print_node(struct text *out, const struct node *node, const struct map *owners)
{
    print_label(out, node, owners);
    text_format(out, " = %s", op_table[node->op].name);
    for (int i = 0; i < node->n_inputs; i++) {
        text_format(out, "%s", i ? ", " : "(");
        print_label(out, node->inputs[i], owners);
    }
    text_format(out, "%s %s", node->n_inputs ? ")" : "", type_name(&node->type).text);
    if (node->name && !goes_by_name(node, owners))
        print_text_field(out, "name", node->name);
    for (const struct field *field = field_next(node->op, NULL); field; field = field_next(node->op, field))
        if (field->required || !is_usual(field, node))
            print_field(out, field, node);
    if (op_table[node->op].attributes == ATTRIBUTES_CONSTANT)
        print_values(out, &node->attributes.constant.value);
    print_decisions(out, node);
    print_layer(out, node->layer);
}

void node_print(const struct node *node, struct text *out)
{
    print_node(out, node, NULL);
}

void graph_print(const struct graph *graph, struct text *out)
{
    struct map owners = {0};
    if (graph->mode != dump_default_mode(graph))
        text_format(out, "mode %s\n", graph_mode_name(graph->mode));
    FOR_NODES (node, graph) {
        if (goes_by_name(node, NULL) && !map_get(&owners, node->name, strlen(node->name)))
            *map_slot(&owners, node->name, strlen(node->name)) = node;
        print_node(out, node, &owners);
        text_format(out, "\n");
    }
    for (size_t i = 0; i < graph->states.count; i++) {
        text_format(out, "state ");
        print_name(out, graph->states.items[i].name);
        text_format(out, " = ");
        print_label(out, graph->states.items[i].node, &owners);
        text_format(out, "\n");
    }
    for (size_t i = 0; i < graph->outputs.count; i++) {
        const struct graph_output *output = &graph->outputs.items[i];
        text_format(out, "%s ", output->state ? "next" : "output");
        if (output->state)
            print_label(out, output->state, &owners);
        else
            print_name(out, output->name);
        text_format(out, " = ");
        print_label(out, output->node, &owners);
        if (!output->state && output->dtype != output->node->type.dtype)
            text_format(out, " as %s", dtype_name(output->dtype));
        text_format(out, "\n");
    }
    map_release(&owners);
}
