/* What a block in operators/ can call beside the prelude: the operators that are written in C. */
#include "frontend/onnx/inner_operator.h"

#include "frontend/onnx/call.h"
#include "frontend/onnx/counts.h"
#include "frontend/onnx/operators/compose.h"

static bool fill_attribute(struct interpreter *in, struct call *call, struct value value,
                           Onnx__Attribute *attribute)
{
    switch (value.kind) {
    case VALUE_BOOL:
    case VALUE_INTEGER: attribute->form = FORM_INTEGER, attribute->integer = value.integer; return true;
    case VALUE_REAL: attribute->form = FORM_REAL, attribute->real = (float)value.real; return true;
    case VALUE_STRING: attribute->form = FORM_TEXT, attribute->text = (char *)value.string; return true;
    default: break;
    }
    int count;
    attribute->form = FORM_INTEGERS;
    attribute->integers = call_scratch(call, MAX_RANK, sizeof(int64_t));
    bool read = value_to_integers(in, value, attribute->name, attribute->integers, &count);
    attribute->n_integers = (size_t)count;
    return read;
}

/* The given pairs of a name and a value, but for those of none, and then the node's own that are left. */
static bool gather_arguments(struct interpreter *in, struct call *outer, struct value pairs,
                             struct call *inner)
{
    inner->arguments =
        call_scratch(outer, pairs.count + (int64_t)outer->n_arguments, sizeof *inner->arguments);
    for (int i = 0; i + 1 < pairs.count; i += 2) {
        Onnx__Attribute *attribute = call_scratch(outer, 1, sizeof *attribute);
        attribute->name = (char *)list_item(pairs, i).string;
        if (list_item(pairs, i + 1).kind == VALUE_NONE)
            continue;
        if (!fill_attribute(in, outer, list_item(pairs, i + 1), attribute))
            return false;
        inner->arguments[inner->n_arguments++] = (struct argument){attribute->name, attribute};
    }
    for (size_t i = 0; i < outer->n_arguments; i++)
        if (!outer->arguments[i].asked)
            inner->arguments[inner->n_arguments++] = outer->arguments[i];
    return true;
}

/* For messages: an input has its name in the model, if it has one there. */
static char *name_of(const struct call *outer, const struct node *tensor)
{
    for (int i = 0; i < outer->n_inputs; i++)
        if (outer->inputs[i].tensor == tensor)
            return outer->source->inputs[i];
    return outer->source->kind;
}

/* (kind, inputs, *attributes). It has the newest opset's form, and gives a list of its first outputs. */
static struct value call_inner(struct interpreter *in, const struct value *arguments, int n_outputs)
{
    struct call *outer = in->host;
    int n_inputs = arguments[1].count;
    Onnx__Node source = *outer->source;
    source.kind = (char *)arguments[0].string;
    source.domain = "";
    source.inputs = (char **)call_scratch(outer, n_inputs, sizeof(char *));
    struct call inner = {outer->importer,
                         outer->graph,
                         outer->scope,
                         &source,
                         NEWEST_OPSET,
                         .inputs = call_scratch(outer, n_inputs, sizeof *inner.inputs),
                         .outputs = call_scratch(outer, n_outputs, sizeof *inner.outputs),
                         .n_inputs = n_inputs,
                         .n_outputs = n_outputs};
    for (int i = 0; i < n_inputs; i++) {
        struct value input = list_item(arguments[1], i);
        inner.inputs[i].tensor = input.kind == VALUE_TENSOR ? input.node : NULL;
        source.inputs[i] = name_of(outer, inner.inputs[i].tensor);
    }
    inner.x = call_input(&inner, 0);
    const struct onnx_operator *row = find_operator(outer->importer, &source, NEWEST_OPSET);
    if (!row)
        return fail(in, "there is no operator %s", source.kind);
    if (!gather_arguments(in, outer, arguments[2], &inner))
        return ABSENT;
    import_with_counts(&inner, row);
    for (size_t i = 0; i < inner.n_arguments; i++)
        if (inner.arguments[i].asked)
            call_ignore(outer, inner.arguments[i].name);
    struct value list = EMPTY_LIST;
    for (int i = 0; list.kind && i < n_outputs; i++)
        list =
            call_failed(outer) ? built(in, NULL) : list_append(in, list, built(in, inner.outputs[i].tensor));
    return list;
}

static struct value builtin_operator(struct interpreter *in, const struct value *arguments)
{
    struct value outputs = call_inner(in, arguments, 1);
    return outputs.kind ? list_item(outputs, 0) : outputs;
}

/* (count, kind, inputs, *attributes) */
static struct value builtin_operator_outputs(struct interpreter *in, const struct value *arguments)
{
    return call_inner(in, arguments + 1, (int)arguments[0].integer);
}

/* (x, prefix or none, n_targets, neutral): the arguments and the results of import_forest. */
static struct value builtin_leaf_values(struct interpreter *in, const struct value *arguments)
{
    const char *prefix = arguments[1].kind == VALUE_STRING ? arguments[1].string : NULL;
    struct forest_result result =
        import_forest(in->host, arguments[0].node, prefix, arguments[2].integer, value_number(arguments[3]));
    struct value list = list_append(in, EMPTY_LIST, built(in, result.values));
    list = list_append(in, list, result.only_target < 0 ? NONE : value_integer(result.only_target));
    return list_append(in, list, value_bool(result.has_negative));
}

static struct value builtin_element_type(struct interpreter *in, const struct value *arguments)
{
    enum dtype dtype;
    return read_dtype(in->graph, arguments[0].integer, &dtype) ? value_string(dtype_name(dtype))
                                                               : built(in, NULL);
}

/* Whether the options are those of a training step, or of its evaluation. */
static struct value builtin_is_trained(struct interpreter *in, const struct value *arguments)
{
    (void)arguments;
    return value_bool(in->options->train);
}

static struct value builtin_dequantize(struct interpreter *in, const struct value *arguments)
{
    struct node *operands[3] = {arguments[0].node};
    for (int i = 1; i < 3; i++) {
        struct node *values = arguments[i].node;
        int missing = MAX(operands[0]->type.rank - values->type.rank, 0);
        operands[i] = type_count(&values->type) == 1
                          ? build_reshape(in->graph, values, 0, NULL)
                          : compose_unsqueeze(in->graph, values, (1 << missing) - 1);
    }
    return built(in, graph_add(in->graph, OP_DEQUANTIZE, operands, 3, NULL, NULL));
}

static struct value builtin_dynamically_quantized(struct interpreter *in, const struct value *arguments)
{
    struct node *outputs[3];
    import_dynamic_quantization(in->graph, arguments[0].node, outputs);
    struct value list = EMPTY_LIST;
    for (int i = 0; list.kind && i < 3; i++)
        list = outputs[0] ? list_append(in, list, built(in, outputs[i])) : built(in, NULL);
    return list;
}

static struct value builtin_unpack(struct interpreter *in, const struct value *arguments)
{
    const struct node *bytes = arguments[0].node;
    int64_t bits = arguments[1].integer;
    if (bits != 2 && bits != 4 && bits != 8)
        return fail(in, "'bits' must be 2, 4 or 8, not %lld", (long long)bits);
    if (bits == 8)
        return arguments[0];
    if (bytes->op != OP_CONSTANT || bytes->type.dtype != DTYPE_U8 || !bytes->type.rank ||
        bytes->attributes.constant.value.type.dtype != DTYPE_U8 ||
        !tensor_is_packed(&bytes->attributes.constant.value))
        return fail(in, "packed weights and zero points must be initialisers of uint8");
    struct type type = bytes->type;
    type.dtype = DTYPE_U4;
    type.dims[type.rank - 1] *= 8 / bits;
    return built(in, read_packed(in->graph, bytes->attributes.constant.value.data, (int)bits, &type));
}

const struct builtin operator_builtins[] = {
    {"_dequantize", builtin_dequantize},
    {"_dynamically_quantized", builtin_dynamically_quantized},
    {"_element_type", builtin_element_type},
    {"_is_trained", builtin_is_trained},
    {"_leaf_values", builtin_leaf_values},
    {"_operator", builtin_operator},
    {"_operator_outputs", builtin_operator_outputs},
    {"_unpack", builtin_unpack},
    {0},
};
