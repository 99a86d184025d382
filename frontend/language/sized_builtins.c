/* The builtins on sizes, and on tensors whose shapes have them. One that is not listed here takes neither, so
 * that no capacity is ever mistaken for a size. */
#include "frontend/language/sizes.h"

#include <stdlib.h>
#include <string.h>

static int axis_from_start(const struct node *x, struct value dim)
{
    return (int)(dim.integer < 0 ? dim.integer + x->type.rank : dim.integer);
}

static bool check_axis(struct interpreter *in, const struct node *x, struct value dim)
{
    return (dim.kind == VALUE_INTEGER && dim.integer >= -x->type.rank && dim.integer < x->type.rank) ||
           reject(in, "%s has no such dimension as %s", sized_name(in->graph, x), value_describe(in, dim));
}

static struct value refuse(struct interpreter *in, struct value value)
{
    return fail(in, "this needs a fixed size, but gets %s; list the sizes in place of their range",
                value_describe(in, value));
}

static struct value sized_int(struct interpreter *in, const struct value *arguments)
{
    if (!value_is_size(arguments[0]))
        return refuse(in, arguments[0]);
    struct value is_negative = apply_to_sizes(in, OPERATOR_LESS, arguments[0], value_integer(0));
    return is_negative.kind ? apply_to_size(in, is_negative.integer ? OP_CEIL : OP_FLOOR, arguments[0])
                            : ABSENT;
}

static struct value sized_reshape(struct interpreter *in, const struct value *arguments)
{
    struct sizes sizes;
    return value_to_sizes(in, arguments[1], &sizes)
               ? built(in, build_sized_reshape(in->graph, arguments[0].node, &sizes))
               : ABSENT;
}

static struct value sized_expand(struct interpreter *in, const struct value *arguments)
{
    struct node *x = arguments[0].node;
    struct sizes sizes;
    if (!value_to_sizes(in, arguments[1], &sizes))
        return ABSENT;
    for (int back = 1; back <= MIN(sizes.rank, x->type.rank); back++)
        if (sizes.at[sizes.rank - back] == extent_number(in->graph, -1))
            sizes.at[sizes.rank - back] = extent_of(in->graph, x, x->type.rank - back);
    return built(in, build_sized_broadcast(in->graph, x, &sizes));
}

/* (x, dim, start, count, step) */
static struct value sized_slice(struct interpreter *in, const struct value *arguments)
{
    struct node *x = arguments[0].node;
    if (!check_axis(in, x, arguments[1]))
        return ABSENT;
    return built(in, build_sized_slice(in->graph, x, axis_from_start(x, arguments[1]),
                                       extent_of_value(in, arguments[2]), extent_of_value(in, arguments[3]),
                                       arguments[4].integer));
}

/* (x, dim, before, after, value) */
static struct value sized_pad(struct interpreter *in, const struct value *arguments)
{
    struct node *x = arguments[0].node;
    if (value_is_size(arguments[4]))
        return refuse(in, arguments[4]);
    if (!check_axis(in, x, arguments[1]))
        return ABSENT;
    return built(in, build_sized_pad(in->graph, x, axis_from_start(x, arguments[1]),
                                     extent_of_value(in, arguments[2]), extent_of_value(in, arguments[3]),
                                     value_number(arguments[4])));
}

/* (x, dim, count, descending) */
static struct value sized_argsort(struct interpreter *in, const struct value *arguments)
{
    return built(in, build_sized_argsort(in->graph, arguments[0].node,
                                         axis_from_start(arguments[0].node, arguments[1]),
                                         extent_of_value(in, arguments[2]), arguments[3].integer));
}

static struct value sized_count(struct interpreter *in, const struct value *arguments)
{
    return value_of_extent(in, extent_of(in->graph, arguments[0].node, arguments[1].integer), false);
}

static struct node *places_of(struct interpreter *in, struct value count, enum dtype dtype)
{
    return build_cast(in->graph, build_positions(in->graph, extent_of_value(in, count), 0, 1), dtype);
}

static struct value sized_iota(struct interpreter *in, const struct value *arguments)
{
    return built(in, places_of(in, arguments[0], DTYPE_I64));
}

static struct value sized_places(struct interpreter *in, const struct value *arguments)
{
    return built(in, places_of(in, arguments[0], DTYPE_F64));
}

/* (count, size, step, shift). The casts round as FP32 arithmetic does. */
static struct value sized_nearest_places(struct interpreter *in, const struct value *arguments)
{
    struct graph *graph = in->graph;
    const struct extent *count = extent_of_value(in, arguments[0]), *size = extent_of_value(in, arguments[1]),
                        *step = extent_apply(graph, FORMULA_TO_F32, extent_of_value(in, arguments[2]), NULL);
    if (extent_always(graph, extent_apply(graph, FORMULA_MULTIPLY, count, step), IS_EQUAL, size) &&
        !extent_varies(step) && extent_apply(graph, FORMULA_DIVIDE, extent_number(graph, 1), step)->is_whole)
        return NONE;
    struct node *places =
        build_with_scalar(graph, OP_ADD, places_of(in, arguments[0], DTYPE_F64), value_number(arguments[3]));
    places = build_cast(graph, build_binary(graph, OP_MUL, places, build_extent(graph, step, DTYPE_F64)),
                        DTYPE_F32);
    return built(in, build_binary(graph, OP_MINIMUM, build_cast(graph, places, DTYPE_I64),
                                  build_extent(graph, extent_with(graph, FORMULA_ADD, size, -1), DTYPE_I64)));
}

static struct node *stacked(struct interpreter *in, struct value values, enum dtype dtype)
{
    if (value_is_size(values) || value_is_number(values))
        return build_extent(in->graph, extent_of_value(in, values), dtype);
    if (values.kind != VALUE_LIST || !spend_steps(in, values.count))
        return graph_fail(in->graph, "the values must be numbers in lists of equal length");
    struct node **rows =
        (struct node **)arena_allocate(&in->pool.arena, (size_t)values.count, sizeof(void *));
    for (int i = 0; i < values.count; i++) {
        struct node *row = stacked(in, list_item(values, i), dtype);
        int64_t dims[MAX_RANK + 1] = {1};
        if (!row)
            return NULL;
        memcpy(dims + 1, row->type.dims, sizeof row->type.dims);
        rows[i] = build_reshape(in->graph, row, row->type.rank + 1, dims);
    }
    return build_concat(in->graph, rows, values.count, 0);
}

static bool holds_real(struct value value)
{
    bool holds = value.kind == VALUE_REAL || value.kind == VALUE_REAL_SIZE;
    for (int i = 0; !holds && i < value.count; i++)
        holds = holds_real(list_item(value, i));
    return holds;
}

static struct value sized_tensor(struct interpreter *in, const struct value *arguments)
{
    enum dtype dtype = DTYPE_I64;
    if (arguments[1].kind != VALUE_NONE && !value_to_dtype(in, arguments[1], &dtype))
        return ABSENT;
    struct node *values = stacked(in, arguments[0], dtype);
    bool is_real = values && arguments[1].kind == VALUE_NONE && holds_real(arguments[0]);
    return built(in, is_real ? stacked(in, arguments[0], DTYPE_F32) : values);
}

static struct value usual(struct interpreter *in, const struct value *arguments)
{
    return in->context.block->builtin(in, arguments);
}

/* The builtin on the capacities of the shape in one argument. It makes a node of that shape, which is then
 * given the extents. */
static struct value with_capacities(struct interpreter *in, const struct value *arguments, int count,
                                    int index)
{
    struct graph *graph = in->graph;
    struct value changed[MAX_PARAMETERS];
    struct sizes sizes;
    if (!value_to_sizes(in, arguments[index], &sizes))
        return ABSENT;
    memcpy(changed, arguments, (size_t)count * sizeof *arguments);
    changed[index] = capacities_of(in, &sizes);
    size_t n_earlier = graph->nodes.count;
    struct value made = usual(in, changed);
    if (made.kind && (size_t)made.node->id >= n_earlier)
        made.node->extents = extents_of_sizes(graph, &sizes);
    return made;
}

static struct value sized_rand(struct interpreter *in, const struct value *arguments)
{
    return with_capacities(in, arguments, 2, 0);
}

static struct value sized_target_input(struct interpreter *in, const struct value *arguments)
{
    return with_capacities(in, arguments, 2, 0);
}

static struct value sized_target_of(struct interpreter *in, const struct value *arguments)
{
    return with_capacities(in, arguments, 3, 1);
}

/* (x, filters, stride, dilation, before, after, groups, the result's shape if it is transposed) */
static struct value sized_conv(struct interpreter *in, const struct value *arguments)
{
    for (int i = 2; i < 7; i++)
        if (holds_size(arguments[i]))
            return refuse(in, arguments[i]);
    if (arguments[2].count == 3 || arguments[1].node->extents)
        return refuse(in, arguments[arguments[1].node->extents != NULL]);
    if (arguments[7].kind == VALUE_NONE)
        return usual(in, arguments);
    union attributes attributes = {0};
    struct conv_attributes *conv = &attributes.conv;
    int64_t *fields[] = {conv->stride, conv->dilation, conv->before, conv->after};
    for (int i = 0; i < 8; i++)
        fields[i / 2][i % 2] = list_item(arguments[2 + i / 2], i % 2).integer;
    conv->groups = arguments[6].integer;
    struct node *x = arguments[0].node, *filters = arguments[1].node;
    struct sizes sizes;
    if (!value_to_sizes(in, arguments[7], &sizes))
        return ABSENT;
    return built(in, build_sized_conv_data(in->graph, x, filters, &attributes,
                                           dtype_promote(x->type.dtype, filters->type.dtype), &sizes));
}

/* (updates, indices, rows, the reduction's name) */
static struct value sized_scatter_reduce(struct interpreter *in, const struct value *arguments)
{
    const struct extent *rows = extent_of_value(in, arguments[2]);
    struct value table = usual(
        in, (struct value[]){arguments[0], arguments[1], value_integer(extent_capacity(rows)), arguments[3]});
    return table.kind
               ? built(in, build_sized_slice(in->graph, table.node, 1, extent_number(in->graph, 0), rows, 1))
               : ABSENT;
}

static struct value sized_varies(struct interpreter *in, const struct value *arguments)
{
    (void)in;
    return value_bool(holds_size(arguments[0]));
}

/* (a, b, largest) */
static struct value sized_extreme(struct interpreter *in, const struct value *arguments)
{
    for (int i = 0; i < 2; i++)
        if (!value_is_size(arguments[i]) && !value_is_number(arguments[i]))
            return fail(in, "expected a number, not %s", value_describe(in, arguments[i]));
    const struct extent *a = extent_of_value(in, arguments[0]), *b = extent_of_value(in, arguments[1]);
    const struct extent *chosen =
        extent_apply(in->graph, arguments[2].integer ? FORMULA_MAXIMUM : FORMULA_MINIMUM, a, b);
    return chosen == a   ? arguments[0]
           : chosen == b ? arguments[1]
                         : value_of_extent(in, chosen, holds_real(arguments[0]) || holds_real(arguments[1]));
}

static struct value sized_largest(struct interpreter *in, const struct value *arguments)
{
    return value_of_extent(in, extent_number(in->graph, extent_of_value(in, arguments[0])->most), false);
}

const struct builtin size_builtins[] = {
    {"_extreme_size", sized_extreme}, {"_largest", sized_largest}, {"_varies", sized_varies}, {0}};

/* What runs in place of a builtin whose arguments have sizes or extents. */
static const struct builtin replacements[] = {
    {"_argsort", sized_argsort},
    {"_conv", sized_conv},
    {"_count", sized_count},
    {"_extreme_size", usual},
    {"_iota", sized_iota},
    {"_largest", usual},
    {"_nearest_places", sized_nearest_places},
    {"_pad", sized_pad},
    {"_places", sized_places},
    {"_rand", sized_rand},
    {"_scatter_reduce", sized_scatter_reduce},
    {"_slice", sized_slice},
    {"_target_of", sized_target_of},
    {"_varies", usual},
    {"assert", usual},
    {"expand", sized_expand},
    {"int", sized_int},
    {"len", usual},
    {"print", usual},
    {"reshape", sized_reshape},
    {"str", usual},
    {"target_input", sized_target_input},
    {"tensor", sized_tensor},
    {"type", usual},
};

/* These leave a tensor's dimensions to graph_add, so they take extents, though no sizes. */
static const char *const followers[] = {"_along",
                                        "_attention",
                                        "_axis",
                                        "_dequantize",
                                        "_dynamically_quantized",
                                        "_einsum",
                                        "_exact_matmul",
                                        "_is_updated_in_place",
                                        "_leaf_values",
                                        "_normalize",
                                        "_operator",
                                        "_put",
                                        "_recurrent",
                                        "_reduce",
                                        "_scattered_elements",
                                        "_stored_as",
                                        "_unexpanded",
                                        "_window",
                                        "cast",
                                        "concat",
                                        "detach",
                                        "index_select",
                                        "permute",
                                        "require",
                                        "transpose"};

static bool has_extents(struct value value)
{
    bool has = value.kind == VALUE_TENSOR && value.node->extents;
    for (int i = 0; !has && i < value.count; i++)
        has = list_item(value, i).kind == VALUE_TENSOR && list_item(value, i).node->extents;
    return has;
}

struct value run_sized_builtin(struct interpreter *in, const struct block *block,
                               const struct value *arguments)
{
    const struct value *sized = NULL, *tensor = NULL;
    for (int i = block->syntax->items.count; i-- > 0;) {
        sized = holds_size(arguments[i]) ? &arguments[i] : sized;
        tensor = has_extents(arguments[i]) ? &arguments[i] : tensor;
    }
    if ((!sized && !tensor) || block->builtin == builtin_elementwise)
        return usual(in, arguments);
    const char *name = block->syntax->name->text;
    for (size_t i = 0; i < COUNT_OF(replacements); i++)
        if (!strcmp(name, replacements[i].name))
            return replacements[i].function(in, arguments);
    for (size_t i = 0; !sized && i < COUNT_OF(followers); i++)
        if (!strcmp(name, followers[i]))
            return usual(in, arguments);
    return refuse(in, sized ? *sized : *tensor);
}
