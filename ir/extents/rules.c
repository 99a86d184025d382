/* For each operation, the extents of its result, and what its operands' must have in common. */
#include "ir/extents/shapes.h"
#include "ir/recurrence.h"

struct inference {
    struct graph *graph;
    const struct node *model;
    struct sizes sizes; /* of the result; NULL until something is known of an axis */
};

static bool refuse(const struct inference *inference, const struct node *operand, int axis, const char *verb)
{
    return graph_fail(inference->graph,
                      "%s: axis %d of %s has a range of sizes, so mpc cannot %s; list the sizes in its place",
                      op_table[inference->model->op].name, axis, sized_name(inference->graph, operand), verb);
}

static bool require(const struct inference *inference, const struct extent *a, enum relation relation,
                    const struct extent *b, const char *problem)
{
    struct graph *graph = inference->graph;
    const struct node *model = inference->model;
    if (extent_always(graph, a, relation, b))
        return true;
    const char *operands = "";
    for (int i = 0; i < MIN(model->n_inputs, 4); i++)
        operands = arena_format(&graph->arena, "%s%s%s", operands, i ? " and " : "",
                                sized_name(graph, model->inputs[i]));
    return extent_require(
        graph, a, relation, b,
        arena_format(&graph->arena, "%s: with %s, %s", op_table[model->op].name, operands, problem));
}

static bool agree(const struct inference *inference, const struct extent **size, const struct node *operand,
                  int axis)
{
    const struct extent *own = extent_of(inference->graph, operand, axis);
    *size = *size ? *size : own;
    return require(inference, own, IS_EQUAL, *size, "the sizes of an axis differ");
}

/* An axis of an operand is this axis of the result, unless it is broadcast. */
static bool carry(struct inference *inference, int index, int axis, int to)
{
    const struct node *operand = inference->model->inputs[index];
    return operand->type.dims[axis] == 1 || agree(inference, &inference->sizes.at[to], operand, axis);
}

/* Each axis but those of the set goes to the same axis of the result. */
static bool carry_all_but(struct inference *inference, int index, int64_t axes)
{
    bool fits = true;
    for (int axis = 0; fits && axis < inference->model->inputs[index]->type.rank; axis++)
        fits = axes >> axis & 1 || carry(inference, index, axis, axis);
    return fits;
}

static bool carry_operands(struct inference *inference, int64_t but)
{
    bool fits = true;
    for (int i = 0; fits && i < inference->model->n_inputs; i++)
        fits = carry_all_but(inference, i, but);
    return fits;
}

static bool are_fixed(const struct inference *inference, int index, int64_t axes)
{
    const struct node *operand = inference->model->inputs[index];
    for (int axis = 0; axis < operand->type.rank; axis++)
        if (axes >> axis & 1 && axis_varies(operand, axis))
            return refuse(inference, operand, axis, "compute this along it");
    return true;
}

/* Without elements, axes can be told apart only while they stay as they are. */
static bool infer_empty_reshape(struct inference *inference)
{
    const struct type *own = &inference->model->inputs[0]->type, *type = &inference->model->type;
    for (int from = 0, to = 0; from < own->rank; from++) {
        if (own->dims[from] == 1)
            continue;
        while (to < type->rank && type->dims[to] == 1)
            to++;
        if (to == type->rank || type->dims[to] != own->dims[from])
            return are_fixed(inference, 0, -1);
        if (!carry(inference, 0, from, to++))
            return false;
    }
    return true;
}

/* Dimensions alone do not say how an axis is split, so a varying one may only be kept or joined. */
static bool infer_reshape(struct inference *inference)
{
    const struct node *x = inference->model->inputs[0];
    const struct type *type = &inference->model->type;
    struct sizes own = sizes_of(inference->graph, x);
    if (!type_count(type))
        return infer_empty_reshape(inference);
    for (int from = 0, to = 0; from < own.rank;) {
        int64_t axes = (int64_t)1 << from, taken = x->type.dims[from++], given = 1;
        int n_results = 0;
        while (taken != given)
            if (taken < given) {
                axes |= 1 << from;
                taken *= x->type.dims[from++];
            } else {
                n_results += type->dims[to] > 1;
                given *= type->dims[to++];
            }
        if (n_results == 1)
            inference->sizes.at[to - 1] = sizes_product(inference->graph, &own, axes);
        else if (!are_fixed(inference, 0, axes))
            return false;
    }
    return true;
}

static bool infer_slice(struct inference *inference)
{
    const struct node *model = inference->model;
    int64_t cut = 0;
    for (int axis = 0; axis < model->type.rank; axis++)
        cut |= (model->type.dims[axis] != model->inputs[0]->type.dims[axis] ||
                model->attributes.slice.step[axis] != 1)
               << axis;
    return are_fixed(inference, 0, cut) && carry_all_but(inference, 0, cut);
}

static bool infer_pad(struct inference *inference)
{
    const struct node *model = inference->model;
    for (int axis = 0; axis < model->type.rank; axis++)
        inference->sizes.at[axis] =
            extent_with(inference->graph, FORMULA_ADD, extent_of(inference->graph, model->inputs[0], axis),
                        (double)(model->attributes.pad.before[axis] + model->attributes.pad.after[axis]));
    return true;
}

static bool infer_concat(struct inference *inference)
{
    const struct node *model = inference->model;
    const struct extent **total = &inference->sizes.at[model->attributes.axis];
    *total = extent_number(inference->graph, 0);
    for (int i = 0; i < model->n_inputs; i++)
        *total = extent_apply(inference->graph, FORMULA_ADD, *total,
                              extent_of(inference->graph, model->inputs[i], model->attributes.axis));
    return carry_operands(inference, 1 << model->attributes.axis);
}

static bool infer_gather(struct inference *inference)
{
    const struct node *model = inference->model;
    int at = (int)model->attributes.axis, n_indexed = model->inputs[1]->type.rank;
    for (int axis = 0; axis < model->type.rank; axis++) {
        bool is_indexed = axis >= at && axis < at + n_indexed;
        carry(inference, is_indexed, axis < at ? axis : is_indexed ? axis - at : axis - n_indexed + 1, axis);
    }
    return true;
}

static bool infer_reduction(struct inference *inference)
{
    const struct node *model = inference->model;
    struct sizes own = sizes_of(inference->graph, model->inputs[0]);
    int64_t axes = model->attributes.reduce.axes;
    return carry_all_but(inference, 0, axes) &&
           ((model->op != OP_REDUCE_MAX && model->op != OP_REDUCE_MIN) ||
            require(inference, extent_number(inference->graph, 0), IS_BELOW,
                    sizes_product(inference->graph, &own, axes), "an axis is empty"));
}

static const struct extent *count_windows(struct graph *graph, const struct extent *size, int64_t reach,
                                          int64_t stride, int64_t padding)
{
    return extent_floor_divide(graph,
                               extent_with(graph, FORMULA_ADD, size, (double)(padding - reach + stride)),
                               extent_number(graph, (double)stride));
}

static bool sweep(struct inference *inference, int axis, int64_t reach, int64_t stride, int64_t padding)
{
    const struct extent *size = extent_of(inference->graph, inference->model->inputs[0], axis);
    if (!extent_varies(size))
        return true;
    inference->sizes.at[axis] = count_windows(inference->graph, size, reach, stride, padding);
    return reach == 1 || require(inference, extent_number(inference->graph, (double)(reach - padding)),
                                 IS_AT_MOST, size, "the window spans more than an axis and its padding");
}

static bool infer_window(struct inference *inference)
{
    const struct window_attributes *window = &inference->model->attributes.window;
    bool fits = true;
    for (int axis = 0; fits && axis < inference->sizes.rank; axis++)
        fits = sweep(inference, axis, (window->size[axis] - 1) * window->dilation[axis] + 1,
                     window->stride[axis], window->before[axis] + window->after[axis]);
    return fits;
}

/* A transposed convolution is given its sizes, so here only its batch may vary. */
static bool infer_conv(struct inference *inference)
{
    const struct node *model = inference->model;
    const struct conv_attributes *conv = &model->attributes.conv;
    bool fits = are_fixed(inference, 0, model->op == OP_CONV ? 1 << 1 : ~1) && are_fixed(inference, 1, -1) &&
                carry(inference, 0, 0, 0);
    for (int i = 0; fits && i < 2; i++)
        fits = sweep(inference, 2 + i, (model->inputs[1]->type.dims[2 + i] - 1) * conv->dilation[i] + 1,
                     conv->stride[i], conv->before[i] + conv->after[i]);
    return fits;
}

static bool infer_matmul(struct inference *inference)
{
    const struct node *a = inference->model->inputs[0], *b = inference->model->inputs[1];
    int last = a->type.rank - 1, b_last = b->type.rank - 1;
    const struct extent *inner = extent_of(inference->graph, a, last);
    return carry_all_but(inference, 0, 1 << last) && carry_all_but(inference, 1, 3 << (b_last - 1)) &&
           carry(inference, 1, b_last, last) && agree(inference, &inner, b, b_last - 1);
}

static bool infer_attention(struct inference *inference)
{
    const struct node *model = inference->model;
    const struct extent *keys = NULL;
    const struct extent *width = extent_of(inference->graph, model->inputs[0], 3);
    bool fits = carry_all_but(inference, 0, 1 << 3) && agree(inference, &width, model->inputs[1], 3) &&
                carry(inference, 2, 3, 3);
    for (int i = 1; fits && i < 3; i++) {
        bool is_grouped = model->inputs[i]->type.dims[1] != model->type.dims[1];
        fits = are_fixed(inference, i, is_grouped << 1) && carry(inference, i, 0, 0) &&
               (is_grouped || carry(inference, i, 1, 1)) && agree(inference, &keys, model->inputs[i], 2);
    }
    for (int i = 3; fits && i < model->n_inputs; i++) {
        const struct node *scores = model->inputs[i];
        fits = scores->type.rank != 4 ? are_fixed(inference, i, -1)
                                      : carry_all_but(inference, i, 1 << 3) &&
                                            (scores->type.dims[3] == 1 || agree(inference, &keys, scores, 3));
    }
    return fits;
}

/* A count of the whole capacity stands for a whole sort. */
static bool infer_argsort(struct inference *inference)
{
    const struct node *model = inference->model, *x = model->inputs[0];
    int last = x->type.rank - 1;
    bool is_whole = model->attributes.sort.count == x->type.dims[last];
    return carry_all_but(inference, 0, !is_whole << last) &&
           (is_whole ||
            require(inference, extent_number(inference->graph, (double)model->attributes.sort.count),
                    IS_AT_MOST, extent_of(inference->graph, x, last), "there are too few elements"));
}

static bool infer_scatter(struct inference *inference)
{
    const struct extent *count = extent_of(inference->graph, inference->model->inputs[0], 1);
    return carry_operands(inference, 1 << 1) && agree(inference, &count, inference->model->inputs[1], 1);
}

static bool infer_put(struct inference *inference)
{
    const struct node *model = inference->model;
    int along = (int)model->attributes.axis;
    const struct extent *count = extent_of(inference->graph, model->inputs[1], along);
    return are_fixed(inference, 0, -1) && are_fixed(inference, 1, ~(1 << along)) &&
           are_fixed(inference, 2, ~(1 << along)) && agree(inference, &count, model->inputs[2], along);
}

/* The result's axes 1 and 2 are the steps and the rows. */
static bool infer_recurrent(struct inference *inference)
{
    const struct node *model = inference->model;
    bool fits = true;
    for (int i = 0; fits && i < model->n_inputs; i++) {
        bool has_rows = recurrence_has_rows(model, i), has_steps = !i || i == recurrence_of(model).mask_at;
        fits = are_fixed(inference, i, ~(has_rows << 1 | has_steps)) &&
               (!has_rows || carry(inference, i, 1, 2)) && (!has_steps || carry(inference, i, 0, 1));
    }
    return fits;
}

static bool infer_other(struct inference *inference)
{
    if (node_class(inference->model) == CLASS_ELEMENTWISE)
        return carry_operands(inference, 0);
    if (op_table[inference->model->op].attributes == ATTRIBUTES_REDUCE)
        return infer_reduction(inference);
    bool fits = true;
    for (int i = 0; fits && i < inference->model->n_inputs; i++)
        fits = are_fixed(inference, i, -1);
    return fits;
}

static bool infer(struct inference *inference)
{
    const struct node *model = inference->model;
    switch (model->op) {
    case OP_TRANSPOSE:
        for (int axis = 0; axis < model->type.rank; axis++)
            carry(inference, 0, (int)model->attributes.transpose.axes[axis], axis);
        return true;
    case OP_BROADCAST:
    case OP_CUMSUM:
    case OP_NORMALIZE:
    case OP_SOFTMAX:
    case OP_LOG_SOFTMAX: return carry_operands(inference, 0);
    case OP_RESHAPE: return infer_reshape(inference);
    case OP_SLICE: return infer_slice(inference);
    case OP_PAD: return infer_pad(inference);
    case OP_CONCAT: return infer_concat(inference);
    case OP_GATHER: return infer_gather(inference);
    case OP_WINDOW_SUM:
    case OP_WINDOW_MAX:
    case OP_WINDOW_ARGMAX: return infer_window(inference);
    case OP_CONV:
    case OP_CONV_DATA: return infer_conv(inference);
    case OP_MATMUL: return infer_matmul(inference);
    case OP_ATTENTION: return infer_attention(inference);
    case OP_ARGSORT: return infer_argsort(inference);
    case OP_SCATTER_REDUCE: return infer_scatter(inference);
    case OP_PUT: return infer_put(inference);
    case OP_RECURRENT: return infer_recurrent(inference);
    case OP_GRADIENT: return carry_all_but(inference, 1, 0);
    default: return infer_other(inference);
    }
}

struct node *append_sized(struct graph *graph, struct node model, const struct sizes *sizes)
{
    model.type = (struct type){model.type.dtype, sizes->rank};
    for (int i = 0; i < model.n_inputs; i++)
        if (model.inputs[i]->counts)
            return graph_fail(graph, "a size that depends on the data cannot meet a range of sizes; list the "
                                     "sizes in its place");
    for (int axis = 0; axis < sizes->rank; axis++) {
        if (!extent_require(graph, extent_number(graph, 0), IS_AT_MOST, sizes->at[axis],
                            "a dimension is negative"))
            return NULL;
        model.type.dims[axis] = extent_capacity(sizes->at[axis]);
    }
    if (!type_is_valid(&model.type))
        return graph_fail(graph, "%s has more than %d elements, which is the limit",
                          type_name(&model.type).text, MAX_ELEMENTS);
    model.extents = extents_of_sizes(graph, sizes);
    return graph_append(graph, &model);
}

struct node *build_sized_conv_data(struct graph *graph, struct node *x, struct node *filters,
                                   const union attributes *attributes, enum dtype dtype,
                                   const struct sizes *sizes)
{
    struct node *operands[] = {x, filters}, model = {OP_CONV_DATA, .inputs = operands, .n_inputs = 2};
    struct inference inference = {graph, &model};
    return x && filters && are_fixed(&inference, 0, 1 << 1) && are_fixed(&inference, 1, -1)
               ? graph_add_sized(graph, OP_CONV_DATA, operands, 2, attributes, dtype, sizes)
               : NULL;
}

struct node *add_with_extents(struct graph *graph, const struct node *model)
{
    struct inference inference = {graph, model, {model->type.rank}};
    if (!infer(&inference))
        return NULL;
    for (int axis = 0; axis < model->type.rank; axis++)
        if (!inference.sizes.at[axis])
            inference.sizes.at[axis] = extent_number(graph, (double)model->type.dims[axis]);
    return append_sized(graph, *model, &inference.sizes);
}
