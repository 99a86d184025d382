#include "frontend/onnx/call.h"

#include <inttypes.h>
#include <string.h>

/* Lists of shapes, bounds and indices; anything longer is no such list. */
enum { LONGEST_LIST = 1 << 26 };

struct node *call_input(const struct call *call, int index)
{
    return index < call->n_inputs ? call->inputs[index].tensor : NULL;
}

void call_output(struct call *call, int index, struct node *tensor)
{
    if (index < call->n_outputs)
        call->outputs[index].tensor = tensor;
}

void *call_scratch(const struct call *call, int64_t count, size_t size)
{
    return arena_allocate(&call->importer->scratch, (size_t)MAX(count, 1), size);
}

const Onnx__Attribute *call_any_attribute(struct call *call, const char *name)
{
    for (size_t i = 0; i < call->n_arguments; i++)
        if (!strcmp(call->arguments[i].name, name)) {
            call->arguments[i].asked = true;
            return call->arguments[i].attribute;
        }
    return NULL;
}

void call_ignore(struct call *call, const char *name)
{
    call_any_attribute(call, name);
}

bool check_attributes(struct call *call)
{
    for (size_t i = 0; i < call->n_arguments; i++)
        if (!call->arguments[i].asked)
            return graph_fail(call->graph, "the attribute '%s' is not supported in opset %d",
                              call->arguments[i].name, (int)call->opset);
    return true;
}

const Onnx__Attribute *call_attribute(struct call *call, const char *name, enum attribute_form form)
{
    static const char *const forms[] = {
        "",        "a float",          "an integer",         "a string",         "a tensor",
        "a graph", "a list of floats", "a list of integers", "a list of strings"};
    const Onnx__Attribute *attribute = call_any_attribute(call, name);
    if (!attribute || (attribute->form == (int)form && (form != FORM_TENSOR || attribute->tensor)))
        return attribute;
    graph_fail(call->graph, "the attribute '%s' must be %s", name, forms[form]);
    return NULL;
}

const Onnx__Attribute *call_required(struct call *call, const char *name, enum attribute_form form)
{
    const Onnx__Attribute *attribute = call_attribute(call, name, form);
    if (!attribute)
        graph_fail(call->graph, "the attribute '%s' is missing", name);
    return attribute;
}

int64_t call_integer(struct call *call, const char *name, int64_t otherwise)
{
    const Onnx__Attribute *attribute = call_attribute(call, name, FORM_INTEGER);
    return attribute ? attribute->integer : otherwise;
}

double call_real(struct call *call, const char *name, double otherwise)
{
    const Onnx__Attribute *attribute = call_attribute(call, name, FORM_REAL);
    return attribute ? attribute->real : otherwise;
}

struct integers call_integers(struct call *call, const char *name)
{
    static const int64_t none;
    const Onnx__Attribute *attribute = call_attribute(call, name, FORM_INTEGERS);
    if (!attribute)
        return (struct integers){0};
    return (struct integers){attribute->n_integers ? attribute->integers : &none,
                             (int64_t)attribute->n_integers};
}

int call_choice(struct call *call, const char *name, const char *const *choices)
{
    const Onnx__Attribute *attribute = call_attribute(call, name, FORM_TEXT);
    if (!attribute)
        return 0;
    for (int i = 0; choices[i]; i++)
        if (!strcmp(choices[i], attribute->text))
            return i;
    graph_fail(call->graph, "%s = \"%s\" is not supported", name, attribute->text);
    return 0;
}

bool input_values(struct call *call, int index, struct tensor *values)
{
    const struct node *node = call_input(call, index);
    if (!node || call_failed(call))
        return false;
    if (type_count(&node->type) > LONGEST_LIST)
        return graph_fail(call->graph, "'%s' has more than %d elements", call->source->inputs[index],
                          LONGEST_LIST);
    return known_value(call->importer, node, values);
}

struct integers input_integers(struct call *call, int index)
{
    struct tensor values;
    if (!input_values(call, index, &values))
        return (struct integers){0};
    struct type type = values.type;
    type.dtype = DTYPE_I64;
    struct tensor list = tensor_wrap(&type, call_scratch(call, type_count(&type), sizeof(int64_t)));
    tensor_copy(&list, &values);
    return (struct integers){list.data, type_count(&type)};
}

int64_t input_integer(struct call *call, int index, int64_t otherwise)
{
    struct integers values = input_integers(call, index);
    if (values.at && values.count != 1)
        graph_fail(call->graph, "'%s' must hold one value, not %" PRId64, call->source->inputs[index],
                   values.count);
    return values.at && values.count == 1 ? values.at[0] : otherwise;
}

struct integers attribute_or_input(struct call *call, const char *name, int64_t moved)
{
    if (call->opset >= moved)
        return input_integers(call, 1);
    if (call_input(call, 1))
        graph_fail(call->graph, "'%s' is an attribute before opset %" PRId64 ", not an input", name, moved);
    return call_integers(call, name);
}

int checked_axis(struct call *call, int64_t axis, int rank)
{
    if (axis >= -rank && axis < rank)
        return (int)(axis < 0 ? axis + rank : axis);
    graph_fail(call->graph, "a tensor of rank %d has no axis %" PRId64, rank, axis);
    return 0;
}

int call_axis(struct call *call, int64_t otherwise)
{
    return checked_axis(call, call_integer(call, "axis", otherwise), call->x->type.rank);
}

int64_t checked_axes(struct call *call, struct integers axes, int rank)
{
    int64_t set = 0;
    for (int64_t i = 0; i < axes.count; i++) {
        int axis = checked_axis(call, axes.at[i], rank);
        if (set >> axis & 1)
            graph_fail(call->graph, "axis %d is named twice", axis);
        set |= 1 << axis;
    }
    return set;
}

struct node *fail_at_run_time(struct call *call, const struct node *value, const char *what,
                              const char *consequence)
{
    const struct node *source = runtime_source(call->importer, value);
    return graph_fail(call->graph, "%s depends on %s, so %s%s", what, describe_source(call->importer, source),
                      consequence, settling_advice(call->importer, source));
}

bool check_rank(struct call *call, int index, int least, int most)
{
    const struct type *type = &call_input(call, index)->type;
    if (type->rank >= least && type->rank <= most)
        return true;
    return graph_fail(call->graph, "'%s' is %s, but must have at %s %d axes", call->source->inputs[index],
                      type_name(type).text, type->rank < least ? "least" : "most",
                      type->rank < least ? least : most);
}
