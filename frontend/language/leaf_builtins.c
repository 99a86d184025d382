/* The builtins that make a tensor from no other: weights, literals, counting and a loss's target. */
#include "frontend/language/builtins.h"
#include "ir/build.h"

#include <stdlib.h>
#include <string.h>

static struct value reuse_weight(struct interpreter *in, struct weight *weight, const struct type *type)
{
    const struct node *node = weight->owner->node;
    if (weight->declared && !in->context.shared)
        return fail(in,
                    "the weight '%s' was already declared at %s:%d; give each layer a label of its own, "
                    "or pass shared = true to use it again",
                    weight->name, weight->location.file->path, weight->location.line);
    if (node->type.dtype != type->dtype || !type_same_shape(&node->type, type))
        return fail(in, "the weight '%s' is %s here, but is shared with '%s', which is %s", weight->name,
                    type_name(type).text, node->name, type_name(&node->type).text);
    weight->declared = true;
    return built(in, weight->owner->node);
}

/* (name, shape, mean, std, dtype, optional) */
static struct value declare_weight(struct interpreter *in, const struct value *arguments,
                                   enum constant_role role, bool writable)
{
    struct type type;
    const char *name = qualify(in, arguments[0].string);
    if (!name || !value_to_type(in, arguments[4], arguments[1], &type))
        return ABSENT;
    if (!type_count(&type))
        return fail(in, "the weight '%s' would be empty: %s", name, type_name(&type).text);
    struct weight *weight = weights_entry(in->weights, name);
    if (!weight->declared)
        weight->location = in->location;
    if (weight->owner->node)
        return reuse_weight(in, weight, &type);
    union attributes attributes = {0};
    attributes.constant.value = tensor_wrap(&type, NULL);
    attributes.constant.role = role;
    struct node *node =
        graph_add(in->graph, in->options->train || (writable && is_inference(in)) ? OP_STATE : OP_CONSTANT,
                  NULL, 0, &attributes, &type);
    if (node) {
        node->name = name;
        weight->declared = true;
        weight->owner->node = node;
        weight->owner->optional = arguments[5].integer;
        weight->owner->initialiser = (struct initialiser){
            .mean = value_number(arguments[2]),
            .deviation = value_number(arguments[3]),
            .adjustable = role == ROLE_PARAMETER && strcmp(in->layer->kind, "weight") != 0};
    }
    return built(in, node);
}

static struct value builtin_weight(struct interpreter *in, const struct value *arguments)
{
    return declare_weight(in, arguments, ROLE_PARAMETER, false);
}

/* As `weight`, with a distribution that the user chose, and that the model's depth does not change. */
static struct value builtin_chosen_weight(struct interpreter *in, const struct value *arguments)
{
    struct value weight = declare_weight(in, arguments, ROLE_PARAMETER, false);
    if (weight.kind)
        weights_entry(in->weights, weight.node->name)->owner->initialiser.adjustable = false;
    return weight;
}

static struct value builtin_buffer(struct interpreter *in, const struct value *arguments)
{
    /* One that is not persistent is saved with the optimizer's states, and not in the state_dict. */
    return declare_weight(in, arguments,
                          in->options->train && !arguments[6].integer ? ROLE_INTERNAL : ROLE_BUFFER,
                          arguments[7].integer);
}

static struct value builtin_tie(struct interpreter *in, const struct value *arguments)
{
    struct weight *pair[2];
    for (int i = 0; i < 2; i++) {
        const char *name = qualify(in, arguments[i].string);
        if (!name)
            return ABSENT;
        pair[i] = weights_entry(in->weights, name);
        if (!pair[i]->declared)
            pair[i]->location = in->location;
    }
    if (!weights_tie(pair[0], pair[1]))
        return fail(in, "'%s' and '%s' are both in use already; tie them before the second is declared",
                    pair[0]->name, pair[1]->name);
    return spend_steps(in, 100) ? NONE : ABSENT;
}

struct literal {
    struct type type;
    LIST(struct value) elements;
    enum value_kind widest;
};

static bool collect_elements(struct interpreter *in, struct literal *literal, struct value value, int axis)
{
    if (!spend_steps(in, 1))
        return false;
    if (axis == literal->type.rank && (value_is_number(value) || value.kind == VALUE_BOOL)) {
        LIST_PUSH(literal->elements, value);
        literal->widest = MAX(literal->widest, value.kind);
        return true;
    }
    if (axis == literal->type.rank || value.kind != VALUE_LIST || value.count != literal->type.dims[axis])
        return reject(in, "the values must be numbers in lists of equal length, and %s does not fit",
                      value_describe(in, value));
    for (int i = 0; i < value.count; i++)
        if (!collect_elements(in, literal, list_item(value, i), axis + 1))
            return false;
    return true;
}

/* Floats keep all of their digits, as scalars do, until the compiler stores them. */
static struct node *build_literal(struct graph *graph, const struct literal *literal)
{
    struct type wide = literal->type;
    bool is_float = dtype_is_float(wide.dtype);
    wide.dtype = is_float || literal->widest == VALUE_REAL ? DTYPE_F64 : DTYPE_I64;
    void *data = arena_allocate(&graph->arena, literal->elements.count, sizeof(int64_t));
    for (size_t i = 0; i < literal->elements.count; i++)
        if (wide.dtype == DTYPE_F64)
            ((double *)data)[i] = value_number(literal->elements.items[i]);
        else
            ((int64_t *)data)[i] = literal->elements.items[i].integer;
    union attributes attributes = {0};
    struct tensor written = attributes.constant.value = tensor_wrap(&wide, data);
    if (!is_float) {
        data = arena_allocate(&graph->arena, 1, type_bytes(&literal->type));
        attributes.constant.value = tensor_wrap(&literal->type, data);
        tensor_copy(&attributes.constant.value, &written);
    }
    return graph_add(graph, OP_CONSTANT, NULL, 0, &attributes, &literal->type);
}

static struct value builtin_tensor(struct interpreter *in, const struct value *arguments)
{
    struct literal literal = {0};
    for (struct value row = arguments[0]; row.kind == VALUE_LIST;
         row = row.count ? list_item(row, 0) : NONE) {
        if (literal.type.rank == MAX_RANK)
            return fail(in, "the values have more than %d dimensions, which is the limit on rank", MAX_RANK);
        literal.type.dims[literal.type.rank++] = row.count;
    }
    bool valid = collect_elements(in, &literal, arguments[0], 0);
    literal.type.dtype = literal.widest == VALUE_BOOL      ? DTYPE_BOOL
                         : literal.widest == VALUE_INTEGER ? DTYPE_I64
                                                           : DTYPE_F32;
    if (valid && arguments[1].kind != VALUE_NONE)
        valid = value_to_dtype(in, arguments[1], &literal.type.dtype);
    struct value result = valid ? built(in, build_literal(in->graph, &literal)) : ABSENT;
    free(literal.elements.items);
    return result;
}

static struct value builtin_iota(struct interpreter *in, const struct value *arguments)
{
    struct type type;
    if (!value_to_type(in, value_string("i64"), arguments[0], &type))
        return ABSENT;
    return built(in, build_iota(in->graph, &type, 0));
}

/* 0, 1, 2, ... as a constant in f64, so that the compiler itself computes what follows from it. */
static struct value builtin_places(struct interpreter *in, const struct value *arguments)
{
    struct type type;
    if (!value_to_type(in, value_string("f64"), arguments[0], &type) ||
        !spend_steps(in, type_count(&type) / 2))
        return ABSENT;
    double *places = arena_allocate(&in->graph->arena, (size_t)type_count(&type), sizeof *places);
    for (int64_t i = 0, count = type_count(&type); i < count; i++)
        places[i] = (double)i;
    struct tensor value = tensor_wrap(&type, places);
    return built(in, build_constant(in->graph, &value));
}

/* (count, size, step, shift): floor((i + shift) · step) for each i below `count`, kept below `size`. PyTorch
 * computes it in FP32, where 23 · (14 / 46) falls short of 7, and so does this. None where the places only
 * repeat each element equally often, which needs no look-up. */
static struct value builtin_nearest_places(struct interpreter *in, const struct value *arguments)
{
    struct type type;
    if (!value_to_type(in, value_string("i64"), arguments[0], &type) ||
        !spend_steps(in, type_count(&type) / 2))
        return ABSENT;
    int64_t count = type_count(&type), size = arguments[1].integer;
    float step = (float)value_number(arguments[2]), shift = (float)value_number(arguments[3]);
    int64_t *places = arena_allocate(&in->graph->arena, (size_t)count, sizeof *places);
    bool repeats = size && count % size == 0;
    for (int64_t i = 0; i < count; i++) {
        places[i] = MIN((int64_t)(((float)i + shift) * step), size - 1);
        repeats = repeats && places[i] == i / (count / size);
    }
    struct tensor value = tensor_wrap(&type, places);
    return repeats ? NONE : built(in, build_constant(in->graph, &value));
}

/* (shape, dtype). A model that declares the input itself has the last word on its type. */
static struct value builtin_target_input(struct interpreter *in, const struct value *arguments)
{
    static const char name[] = "target";
    for (size_t i = 0; i < in->graph->inputs.count; i++)
        if (!strcmp(in->graph->inputs.items[i]->name, name))
            return built(in, in->graph->inputs.items[i]);
    struct type type;
    if (!value_to_type(in, arguments[1], arguments[0], &type))
        return ABSENT;
    if (!type_count(&type))
        return fail(in, "the input '%s' would be empty: %s", name, type_name(&type).text);
    meaning_of(in, symbol_intern(&in->pool, name, strlen(name)))->is_input = true;
    return built(in, build_input(in->graph, name, &type));
}

/* (prediction, shape, dtype), for a loss that was given no target. Several losses may judge one prediction,
 * but nothing says that a second prediction has the same target. */
static struct value builtin_target_of(struct interpreter *in, const struct value *arguments)
{
    const struct node *earlier = in->training.prediction;
    if (earlier && earlier != arguments[0].node)
        return fail(in,
                    "the input 'target' is already the target of another tensor; declare an input for this "
                    "one and pass it, as in 'input wanted: f32[...]' and 'l1(z, wanted)', or pass "
                    "'target_input(shape, dtype)' to share it");
    in->training.prediction = arguments[0].node;
    return builtin_target_input(in, arguments + 1);
}

const struct builtin leaf_builtins[] = {
    {"target_input", builtin_target_input},
    {"_chosen_weight", builtin_chosen_weight},
    {"_iota", builtin_iota},
    {"_nearest_places", builtin_nearest_places},
    {"_places", builtin_places},
    {"_target_of", builtin_target_of},
    {"buffer", builtin_buffer},
    {"tensor", builtin_tensor},
    {"tie", builtin_tie},
    {"weight", builtin_weight},
    {0},
};
