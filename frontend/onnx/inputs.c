/* A model's inputs, and the --set values of their symbolic dimensions and of those with one element. */
#include "base/suggest.h"
#include "frontend/onnx/cache.h"
#include "ir/extents/shapes.h"
#include "ir/quantize.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

struct symbols {
    struct importer *importer;
    const struct model_options *options;
    const char *cache_switch;
    LIST(const char *) names;
    struct map seen, sizes; /* the second has extents, by name */
    struct text unbound, advice;
};

static const struct setting *find_setting(const struct model_options *options, const char *name)
{
    for (size_t i = options->n_settings; i-- > 0;)
        if (!strcmp(options->settings[i].name, name))
            return &options->settings[i];
    return NULL;
}

static int64_t parse_size(const struct setting *setting, struct diag *diag)
{
    char *end;
    errno = 0;
    long long size = strtoll(setting->value, &end, 10);
    if (end != setting->value && !*end && !errno && size >= 0 && size <= MAX_ELEMENTS)
        return size;
    diag_error(diag, "--set %s=%s: a dimension is a whole number from 0 to %d", setting->name, setting->value,
               MAX_ELEMENTS);
    return 1;
}

/* A number, a range, or the name of another dimension that has one of those. */
static const struct extent *size_from(struct symbols *symbols, const struct setting *setting)
{
    struct graph *graph = symbols->importer->graph;
    const struct setting *other = find_setting(symbols->options, setting->value);
    setting = other ? other : setting;
    void **slot = map_slot(&symbols->sizes, setting->name, strlen(setting->name));
    struct size_range range;
    if (!*slot)
        *slot = (void *)(setting_to_range(setting, &range)
                             ? extent_of_range(graph, &range, symbols->options->cut)
                             : extent_number(graph, (double)parse_size(setting, symbols->importer->diag)));
    return *slot;
}

/* A dimension with neither a size nor a name goes by INPUT.AXIS. */
static const char *dimension_name(const struct symbols *symbols, const char *input, int axis,
                                  const Onnx__Dimension *dimension)
{
    return *dimension->symbol && strcmp(dimension->symbol, "?") != 0
               ? dimension->symbol
               : arena_format(&symbols->importer->scratch, "%s.%d", input, axis);
}

/* An unbound one is 1 until it is reported. */
static const struct extent *dimension_size(struct symbols *symbols, const char *input, int axis,
                                           const Onnx__Dimension *dimension)
{
    if (dimension->has_size && dimension->size >= 0)
        return extent_number(symbols->importer->graph, (double)dimension->size);
    const char *name = dimension_name(symbols, input, axis, dimension);
    const struct setting *setting = find_setting(symbols->options, name);
    void **seen = map_slot(&symbols->seen, name, strlen(name));
    if (!*seen)
        LIST_PUSH(symbols->names, name);
    if (!*seen && !setting) {
        text_format(&symbols->unbound, "%s'%s' (axis %d of input '%s')", symbols->unbound.length ? ", " : "",
                    name, axis, input);
        text_format(&symbols->advice, strpbrk(name, " ()*&|<>;$") ? " --set '%s=N'" : " --set %s=N", name);
    }
    *seen = symbols;
    return setting ? size_from(symbols, setting) : extent_number(symbols->importer->graph, 1);
}

/* Under --kv-cache, the axis of a past or of a mask that has no size; else -1. */
static int find_open_axis(const struct symbols *symbols, const Onnx__Port *port, bool is_past,
                          enum dtype dtype)
{
    const Onnx__TensorType *declared = port->type->tensor;
    bool may_grow = is_past || ((!dtype_is_float(dtype) || strstr(port->name, "mask")) &&
                                symbols->importer->graph->inputs.count);
    for (int axis = (int)declared->shape->n_dims - 1; symbols->options->kv_cache && may_grow && axis > 0;
         axis--) {
        const Onnx__Dimension *dimension = declared->shape->dims[axis];
        if (!(dimension->has_size && dimension->size >= 0) &&
            !find_setting(symbols->options, dimension_name(symbols, port->name, axis, dimension)))
            return axis;
    }
    return -1;
}

static bool names_dimension(const Onnx__Graph *source, const char *name)
{
    for (size_t i = 0; i < source->n_inputs; i++) {
        const Onnx__TensorType *declared = source->inputs[i]->type ? source->inputs[i]->type->tensor : NULL;
        for (size_t axis = 0; declared && declared->shape && axis < declared->shape->n_dims; axis++)
            if (!strcmp(declared->shape->dims[axis]->symbol, name))
                return true;
    }
    return false;
}

/* An input that --set gives its value is a constant. */
static struct node *settle_input(struct symbols *symbols, const struct setting *setting,
                                 const struct type *type)
{
    struct graph *graph = symbols->importer->graph;
    struct tensor value = tensor_wrap(type, arena_allocate(&graph->arena, 1, sizeof(double)));
    *map_slot(&symbols->seen, setting->name, strlen(setting->name)) = symbols;
    if (type_count(type) != 1)
        return graph_fail(graph, "--set takes only an input with one element, and this is %s",
                          type_name(type).text);
    if (!setting_to_element(setting, &value))
        return graph_fail(graph, "--set %s=%s: that is no value of its type, %s", setting->name,
                          setting->value, dtype_name(type->dtype));
    return build_constant(graph, &value);
}

static struct node *declare_input(struct symbols *symbols, const Onnx__Graph *source, const Onnx__Port *port)
{
    struct graph *graph = symbols->importer->graph;
    const Onnx__TensorType *declared = port->type ? port->type->tensor : NULL;
    struct type type = {0};
    if (!declared)
        return graph_fail(graph, "only tensors are supported as inputs");
    if (!*port->name)
        return graph_fail(graph, "it has no name");
    enum dtype dtype;
    if (!read_narrow_dtype(graph, declared->element, &dtype))
        return NULL;
    type.dtype = port_dtype(dtype);
    if (!declared->shape)
        return graph_fail(graph, "the model does not say how many axes it has");
    if (declared->shape->n_dims > MAX_RANK)
        return graph_fail(graph, "a tensor has at most %d axes, not %zu", MAX_RANK, declared->shape->n_dims);
    type.rank = (int)declared->shape->n_dims;
    import_layer(symbols->importer, "input", port->name);
    const Onnx__Port *present = find_present(symbols->importer, source, port->name);
    int open_axis = find_open_axis(symbols, port, present, dtype);
    struct sizes sizes = {type.rank};
    for (int axis = 0; axis < type.rank; axis++) {
        sizes.at[axis] = axis == open_axis
                             ? extent_number(graph, (double)symbols->options->kv_cache)
                             : dimension_size(symbols, port->name, axis, declared->shape->dims[axis]);
        if (!sizes.at[axis])
            return NULL;
        type.dims[axis] = extent_capacity(sizes.at[axis]);
    }
    if (symbols->options->kv_cache && sizes_vary(&sizes))
        return graph_fail(graph, "--kv-cache takes no range; list the sizes");
    if (present)
        return declare_past(symbols->importer, port->name, present->name, &type, open_axis);
    if (symbols->cache_switch && !strcmp(port->name, symbols->cache_switch))
        return settle_input(symbols, &(struct setting){port->name, decodes(symbols->options) ? "1" : "0"},
                            &type);
    const struct setting *setting = find_setting(symbols->options, port->name);
    struct node *input = setting && !names_dimension(source, port->name)
                             ? settle_input(symbols, setting, &type)
                             : build_sized_input(graph, port->name, type.dtype, &sizes);
    if (open_axis >= 0)
        input = count_as_present(symbols->importer, input, open_axis);
    return dtype == type.dtype
               ? input
               : build_quantize(graph, input, (struct quantization){build_scalar(graph, DTYPE_F32, 1)},
                                dtype);
}

static bool report_unknown(const struct symbols *symbols, const char *name)
{
    struct suggestion suggestion = {.word = name};
    struct text known = {0};
    for (size_t i = 0; i < symbols->names.count; i++) {
        suggestion_offer(&suggestion, symbols->names.items[i]);
        text_format(&known, "%s'%s'", i ? ", " : "", symbols->names.items[i]);
    }
    diag_error(symbols->importer->diag,
               "--set: the inputs of %s have no symbolic dimension '%s' (they have %s)%s",
               symbols->importer->file->path, name, known.length ? text_string(&known) : "none",
               suggestion_hint(&suggestion).text);
    text_release(&known);
    return false;
}

static bool check_symbols(const struct symbols *symbols)
{
    struct importer *importer = symbols->importer;
    for (size_t i = 0; i < symbols->options->n_settings; i++) {
        const char *name = symbols->options->settings[i].name;
        if (map_get(&symbols->seen, name, strlen(name)))
            continue;
        if (strcmp(name, "capacity") != 0)
            return report_unknown(symbols, name);
        importer->capacity = MAX(parse_size(&symbols->options->settings[i], importer->diag), 2);
    }
    if (symbols->unbound.length)
        diag_error_at(importer->diag, (struct location){importer->file}, "no size is given for %s; add%s",
                      text_string(&symbols->unbound), text_string(&symbols->advice));
    return !diag_failed(importer->diag);
}

bool import_inputs(struct importer *importer, struct scope *scope, const Onnx__Graph *source,
                   const struct model_options *options)
{
    struct symbols symbols = {importer, options, find_cache_switch(source, options)};
    bool declared = true;
    for (size_t i = 0; i < source->n_inputs && declared; i++) {
        const char *name = source->inputs[i]->name;
        const struct binding *given = map_get(&scope->names, name, strlen(name));
        if (given && given->tensor->op != OP_INPUT)
            continue;
        struct node *node = declare_input(&symbols, source, source->inputs[i]);
        declared = (node && scope_define(importer, scope, name, (struct binding){node})) ||
                   import_failed(importer, "input", name);
    }
    declared = declared && check_symbols(&symbols);
    free(symbols.names.items);
    map_release(&symbols.seen);
    map_release(&symbols.sizes);
    text_release(&symbols.unbound);
    text_release(&symbols.advice);
    return declared;
}
