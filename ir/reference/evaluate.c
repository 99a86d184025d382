/* Views, the choice of a node's evaluator, and the walk over a graph. */
#include "ir/reference/evaluation.h"
#include "ir/tensor/tile.h"

#include <stdlib.h>

static bool wide_copy(const struct tensor *tensor, enum dtype kind, struct tensor *copy, struct diag *diag)
{
    struct type type = tensor->type;
    type.dtype = wide_dtype(kind);
    if (!tensor_allocate(copy, &type, diag))
        return false;
    tensor_copy(copy, tensor);
    return true;
}

bool evaluation_widen(const struct tensor *tensor, struct widened *wide, struct diag *diag)
{
    *wide = (struct widened){tensor_wrap(&tensor->type, tensor->data), NULL};
    if (tensor->type.dtype == wide_dtype(tensor->type.dtype) && tensor_is_packed(tensor))
        return true;
    bool ok = wide_copy(tensor, tensor->type.dtype, &wide->tensor, diag);
    wide->owned = wide->tensor.data;
    return ok;
}

/* From the last axis on, each new axis takes its elements from a stretch that the old axes cover in even
 * steps. */
bool evaluation_reshape(const struct tensor *tensor, const struct type *shape, struct tensor *view)
{
    struct tensor result = tensor_wrap(shape, tensor->data);
    result.type.dtype = tensor->type.dtype;
    int64_t left = 1, stride = 1;
    int old = tensor->type.rank;
    for (int axis = type_count(shape) ? shape->rank - 1 : -1; axis >= 0; axis--) {
        while (left % shape->dims[axis]) {
            int64_t extent = tensor->type.dims[--old];
            if (left == 1)
                stride = tensor->strides[old];
            else if (extent != 1 && tensor->strides[old] != stride * left)
                return false;
            left *= extent;
        }
        result.strides[axis] = stride;
        stride *= shape->dims[axis];
        left /= shape->dims[axis];
    }
    *view = result;
    return true;
}

bool evaluate_view(const struct node *node, const struct tensor *operand, struct tensor *result)
{
    if (node->op == OP_RESHAPE)
        return evaluation_reshape(operand, &node->type, result);
    struct tensor view = tensor_broadcast(operand, &node->type);
    int64_t offset = 0;
    for (int axis = 0; axis < view.type.rank && type_count(&view.type); axis++) {
        if (node->op == OP_TRANSPOSE) {
            view.strides[axis] = operand->strides[node->attributes.transpose.axes[axis]];
        } else if (node->op == OP_SLICE) {
            int64_t step = view.type.dims[axis] > 1 ? node->attributes.slice.step[axis] : 1;
            view.strides[axis] = operand->strides[axis] * step;
            offset += operand->strides[axis] * node->attributes.slice.start[axis];
        }
    }
    view.data = offset ? tensor_address(operand, offset) : operand->data;
    *result = view;
    return true;
}

static void copy_view(const struct evaluation *evaluation)
{
    struct tensor to = *evaluation->result, from = evaluation->operands[0];
    if (evaluation->node->op == OP_RESHAPE)
        evaluation_reshape(evaluation->result, &from.type, &to);
    else
        evaluate_view(evaluation->node, evaluation->operands, &from);
    tensor_copy(&to, &from);
}

static bool passes_check(const struct evaluation *evaluation)
{
    const struct node *node = evaluation->node;
    for (int64_t i = 0, count = type_count(&node->type); i < count; i++)
        if (!tensor_integer_at(evaluation->result, i))
            return diag_error_at(evaluation->diag, node->layer->location, "%s",
                                 node->name ? node->name : "a check failed");
    return true;
}

static bool evaluate_product(const struct evaluation *evaluation)
{
    return evaluation->node->op == OP_MATMUL ? evaluate_matmul(evaluation) : evaluate_conv(evaluation);
}

/* Sums of products of 8-bit integers are exact in float64. */
static bool evaluate_integer_product(const struct evaluation *evaluation)
{
    struct tensor floats[3] = {0};
    struct type type = evaluation->result->type;
    type.dtype = DTYPE_F64;
    bool ok = wide_copy(&evaluation->operands[0], DTYPE_F64, &floats[0], evaluation->diag) &&
              wide_copy(&evaluation->operands[1], DTYPE_F64, &floats[1], evaluation->diag) &&
              tensor_allocate(&floats[2], &type, evaluation->diag) &&
              evaluate_product(&(struct evaluation){evaluation->node, floats, &floats[2], evaluation->diag});
    if (ok)
        tensor_copy(evaluation->result, &floats[2]);
    for (int i = 0; i < 3; i++)
        free(floats[i].data);
    return ok;
}

static bool compute(const struct evaluation *evaluation)
{
    enum op op = evaluation->node->op;
    switch (op) {
    case OP_GRADIENT: return diag_error(evaluation->diag, "internal error: the graph is not differentiated");
    case OP_SEARCH:
    case OP_SCATTER_REDUCE:
    case OP_SEGMENT_REDUCE: return evaluate_scatter(evaluation);
    case OP_PUT: return evaluate_put(evaluation);
    case OP_SUPPRESS: return evaluate_suppress(evaluation);
    case OP_CHECK: return evaluate_elementwise(evaluation) && passes_check(evaluation);
    case OP_RECURRENT: return evaluate_recurrent(evaluation);
    case OP_ARGSORT: return evaluate_argsort(evaluation);
    case OP_WINDOW_ARGMAX:
    case OP_WINDOW_SPREAD: return evaluate_taps(evaluation);
    case OP_ATTENTION:
    case OP_ATTENTION_BACKWARD:
    case OP_RESULT: return evaluate_attention(evaluation);
    default: break;
    }
    switch (node_class(evaluation->node)) {
    case CLASS_LEAF: return diag_error(evaluation->diag, "internal error: a leaf has nothing to evaluate");
    case CLASS_ELEMENTWISE: return evaluate_elementwise(evaluation);
    case CLASS_VIEW: copy_view(evaluation); return true;
    case CLASS_INDEXING: return evaluate_indexing(evaluation);
    case CLASS_WINDOW: return op == OP_CUMSUM ? evaluate_rows(evaluation) : evaluate_window(evaluation);
    case CLASS_REDUCE:
    case CLASS_COMPOSITE: return evaluate_rows(evaluation);
    case CLASS_DEDICATED:
        return diag_error(evaluation->diag, "internal error: %s has no evaluator", op_table[op].name);
    case CLASS_CONTRACTION: break;
    }
    return (dtype_is_float(evaluation->node->type.dtype) ? evaluate_product
                                                         : evaluate_integer_product)(evaluation);
}

static void wrap_tile(void *context, const struct tile *tiles, int piece)
{
    (void)piece;
    const struct node *node = context;
    union tile_buffer buffer;
    tile_write(tiles, node->type.dtype, tile_read(tiles, node->type.dtype, &buffer));
}

/* The node whose operands this one is computed from. */
static const struct node *reader_for(const struct node *node)
{
    return node->op == OP_RESULT ? node->inputs[0] : node;
}

static bool evaluate_held(const struct node *node, const struct tensor *operands, struct tensor *result,
                          struct diag *diag)
{
    struct type type = node->type;
    type.dtype = wide_dtype(type.dtype);
    struct tensor fresh = {0};
    struct evaluation evaluation = {node, operands, &fresh, diag};
    if (((node->op == OP_GATHER || node->op == OP_SCATTER_ADD) && !evaluation_check_indices(&evaluation)) ||
        !tensor_allocate(&fresh, &type, diag) || (type_count(&type) && !compute(&evaluation))) {
        free(fresh.data);
        *result = (struct tensor){0};
        return false;
    }
    if (dtype_is_integer(node->type.dtype) && node->type.dtype != DTYPE_I64)
        tiles_visit(&fresh, 1, wrap_tile, (void *)node);
    *result = fresh;
    return true;
}

bool evaluate_node(const struct node *node, const struct tensor *operands, struct tensor *result,
                   struct diag *diag)
{
    int count = reader_for(node)->n_inputs;
    struct tensor *held = allocate((size_t)count, sizeof *held);
    for (int i = 0; i < count; i++)
        held[i] = tensor_hold(&operands[i]);
    struct tensor fresh;
    bool ok = evaluate_held(node, held, &fresh, diag);
    for (int i = 0; i < count; i++)
        tensor_release(&operands[i]);
    free(held);
    *result = fresh;
    return ok;
}

struct value {
    struct tensor tensor;
    void *owned;          /* what to free, if anything */
    struct value *viewed; /* the value whose data this one shows */
    int n_holders;        /* users yet to run, outputs and live views */
};

/* Frees a value that nothing holds any more, and then perhaps the one that it was a view of. */
static void collect(struct value *value)
{
    while (value && !value->n_holders) {
        free(value->owned);
        value->owned = NULL;
        value = value->viewed;
        if (value)
            value->n_holders--;
    }
}

static bool bind_inputs(const struct graph *graph, const struct tensor *inputs, struct value *values,
                        struct diag *diag)
{
    for (size_t i = 0; i < graph->inputs.count; i++) {
        const struct node *node = graph->inputs.items[i];
        if (!type_same_shape(&inputs[i].type, &node->type) ||
            dtype_is_float(inputs[i].type.dtype) != dtype_is_float(node->type.dtype))
            return diag_error(diag, "input '%s' must be %s, not %s", node->name, type_name(&node->type).text,
                              type_name(&inputs[i].type).text);
        values[node->id].tensor = inputs[i];
    }
    return true;
}

static bool bind_states(const struct graph *graph, const struct tensor *states, struct value *values,
                        struct diag *diag)
{
    for (size_t i = states ? graph->states.count : 0; i-- > 0;) {
        const struct graph_state *state = &graph->states.items[i];
        if (!states[i].data)
            continue;
        if (state->node->op != OP_STATE || !type_same_shape(&states[i].type, &state->node->type) ||
            dtype_is_float(states[i].type.dtype) != dtype_is_float(state->node->type.dtype))
            return diag_error(diag, "state '%s' must be a leaf of %s, and cannot be set to %s", state->name,
                              type_name(&state->node->type).text, type_name(&states[i].type).text);
        values[state->node->id].tensor = states[i];
    }
    return true;
}

static bool produce(const struct node *node, struct value *values, struct diag *diag)
{
    struct value *value = &values[node->id];
    if (node->op == OP_CONSTANT || (node->op == OP_STATE && !value->tensor.data))
        value->tensor = node->attributes.constant.value;
    if (node_class(node) == CLASS_LEAF)
        return true;
    if (node_class(node) == CLASS_VIEW &&
        evaluate_view(node, &values[node->inputs[0]->id].tensor, &value->tensor)) {
        value->viewed = &values[node->inputs[0]->id];
        value->viewed->n_holders++;
        return true;
    }
    const struct node *reader = reader_for(node);
    struct tensor *operands = allocate((size_t)reader->n_inputs, sizeof *operands);
    for (int i = 0; i < reader->n_inputs; i++)
        operands[i] = values[reader->inputs[i]->id].tensor;
    bool ok = evaluate_node(node, operands, &value->tensor, diag);
    value->owned = value->tensor.data;
    free(operands);
    return ok;
}

static bool run_nodes(const struct graph *graph, struct value *values, evaluate_observer *observer,
                      void *context, struct diag *diag)
{
    FOR_NODES (node, graph) {
        if (!produce(node, values, diag))
            return false;
        if (observer)
            observer(context, node, &values[node->id].tensor);
        const struct node *reader = reader_for(node);
        for (int i = 0; i < reader->n_inputs; i++) {
            values[reader->inputs[i]->id].n_holders--;
            collect(&values[reader->inputs[i]->id]);
        }
        collect(&values[node->id]);
    }
    return true;
}

static bool deliver_outputs(const struct graph *graph, struct value *values, struct tensor *outputs,
                            struct diag *diag)
{
    for (size_t i = 0; i < graph->outputs.count; i++) {
        const struct node *node = graph->outputs.items[i].node;
        struct value *value = &values[node->id];
        if (value->owned && value->n_holders == 1) {
            outputs[i] = value->tensor;
            value->owned = NULL;
        } else if (!wide_copy(&value->tensor, node->type.dtype, &outputs[i], diag)) {
            while (i--) {
                free(outputs[i].data);
                outputs[i].data = NULL;
            }
            return false;
        }
    }
    return true;
}

bool evaluate_step(const struct graph *graph, const struct tensor *inputs, const struct tensor *states,
                   struct tensor *outputs, evaluate_observer *observer, void *context, struct diag *diag)
{
    struct value *values = allocate(graph->nodes.count, sizeof *values);
    FOR_NODES (node, graph)
        for (int i = 0; i < reader_for(node)->n_inputs; i++)
            values[reader_for(node)->inputs[i]->id].n_holders++;
    for (size_t i = 0; outputs && i < graph->outputs.count; i++) {
        values[graph->outputs.items[i].node->id].n_holders++;
        outputs[i] = (struct tensor){0};
    }
    bool ok = bind_inputs(graph, inputs, values, diag) && bind_states(graph, states, values, diag) &&
              run_nodes(graph, values, observer, context, diag) &&
              (!outputs || deliver_outputs(graph, values, outputs, diag));
    for (size_t i = 0; i < graph->nodes.count; i++)
        free(values[i].owned);
    free(values);
    return ok;
}

bool evaluate_graph(const struct graph *graph, const struct tensor *inputs, struct tensor *outputs,
                    evaluate_observer *observer, void *context, struct diag *diag)
{
    return evaluate_step(graph, inputs, NULL, outputs, observer, context, diag);
}

void evaluate_advance(const struct graph *graph, struct tensor *outputs, struct tensor *states)
{
    struct tensor **by_node = allocate(graph->nodes.count, sizeof(struct tensor *));
    for (size_t i = graph->states.count; i-- > 0;)
        by_node[graph->states.items[i].node->id] = &states[i];
    for (size_t i = graph_count_results(graph); i < graph->outputs.count; i++) {
        struct tensor *state = by_node[graph->outputs.items[i].state->id];
        if (!state)
            continue;
        free(state->data);
        *state = outputs[i];
        outputs[i].data = NULL;
    }
    free(by_node);
}
