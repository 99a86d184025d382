#include "ir/graph.h"

#include "ir/counts.h"
#include "ir/extents/shapes.h"
#include "ir/infer.h"

#include <stdlib.h>
#include <string.h>

static const char *const precision_names[] = {"auto", "fp32", "tf32", "fp16", "bf16", "fp8", "int8"};

const char *precision_name(enum precision precision)
{
    return precision_names[precision];
}

const char *graph_mode_name(enum graph_mode mode)
{
    static const char *const names[GRAPH_MODE_COUNT] = {"inference", "evaluation", "training", "gradients"};
    return names[mode];
}

bool precision_parse(const char *name, enum precision *precision)
{
    for (size_t i = 0; i < COUNT_OF(precision_names); i++)
        if (!strcmp(name, precision_names[i])) {
            *precision = (enum precision)i;
            return true;
        }
    return false;
}

struct graph *graph_create(void)
{
    static const struct layer nowhere = {.name = "", .kind = ""};
    struct graph *graph = allocate(1, sizeof *graph);
    graph->layer = &nowhere;
    return graph;
}

void graph_destroy(struct graph *graph)
{
    if (!graph)
        return;
    graph_destroy(graph->recipes);
    free(graph->nodes.items);
    free(graph->inputs.items);
    free(graph->outputs.items);
    free(graph->states.items);
    arena_release(&graph->arena);
    free(graph);
}

static struct node *append(struct graph *graph, const struct node *model)
{
    struct node *node = arena_copy(&graph->arena, model, sizeof *model);
    node->inputs = arena_copy(&graph->arena, model->inputs, (size_t)model->n_inputs * sizeof(struct node *));
    node->id = (int)graph->nodes.count;
    LIST_PUSH(graph->nodes, node);
    return node;
}

struct graph *graph_clone(const struct graph *graph)
{
    struct graph *clone = graph_create();
    clone->mode = graph->mode;
    clone->bucket = graph->bucket;
    clone->entry = graph->entry;
    clone->has_random_weights = graph->has_random_weights;
    clone->recipes = graph->recipes ? graph_clone(graph->recipes) : NULL;
    FOR_NODES (original, graph) {
        struct node *node = append(clone, original);
        for (int i = 0; i < node->n_inputs; i++)
            node->inputs[i] = clone->nodes.items[node->inputs[i]->id];
    }
    for (size_t i = 0; i < graph->inputs.count; i++)
        LIST_PUSH(clone->inputs, clone->nodes.items[graph->inputs.items[i]->id]);
    for (size_t i = 0; i < graph->outputs.count; i++) {
        struct graph_output output = graph->outputs.items[i];
        output.node = clone->nodes.items[output.node->id];
        output.state = output.state ? clone->nodes.items[output.state->id] : NULL;
        LIST_PUSH(clone->outputs, output);
    }
    for (size_t i = 0; i < graph->states.count; i++) {
        struct graph_state state = graph->states.items[i];
        state.node = clone->nodes.items[state.node->id];
        LIST_PUSH(clone->states, state);
    }
    return clone;
}

struct node *graph_fail(struct graph *graph, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    if (!graph->error[0]) {
        vsnprintf(graph->error, sizeof graph->error, format, arguments);
        graph->error_location = graph->layer->location;
    }
    va_end(arguments);
    return NULL;
}

struct node *graph_append(struct graph *graph, const struct node *model)
{
    if (graph->nodes.count >= MAX_NODES)
        return graph_fail(graph, "the model has more than %d nodes, which is the limit", MAX_NODES);
    struct node *node = append(graph, model);
    node->layer = graph->layer;
    node->source_id = -1;
    for (int axis = 0; axis < MAX_RANK; axis++)
        node->order[axis] = (int8_t)axis;
    if (node->op == OP_INPUT)
        LIST_PUSH(graph->inputs, node);
    return node;
}

struct node *graph_add(struct graph *graph, enum op op, struct node *const *inputs, int n_inputs,
                       const union attributes *attributes, const struct type *given)
{
    for (int i = 0; i < n_inputs; i++)
        if (!inputs[i])
            return NULL;
    struct node model = {
        .op = op, .inputs = (struct node **)inputs, .n_inputs = n_inputs, .layer = graph->layer};
    if (attributes)
        model.attributes = *attributes;
    if (given)
        model.type = *given;
    struct type type;
    char reason[sizeof graph->error];
    if (!infer_type(&model, &type, reason, sizeof reason))
        return graph_fail(graph, "%s", reason);
    for (int axis = type.rank; axis < MAX_RANK; axis++)
        type.dims[axis] = 0;
    model.type = type;
    if (op == OP_COPY)
        model.live = inputs[0]->live;
    for (int i = 0; i < n_inputs && !graph->is_masking; i++)
        if (inputs[i]->extents)
            return add_with_extents(graph, &model);
    for (int i = 0; i < n_inputs && !graph->is_counting; i++)
        if (inputs[i]->counts)
            return add_with_counts(graph, &model);
    return graph_append(graph, &model);
}

void graph_add_output(struct graph *graph, const char *name, struct node *node)
{
    LIST_PUSH(graph->outputs,
              (struct graph_output){arena_format(&graph->arena, "%s", name), node, node->type.dtype});
}

void graph_add_next(struct graph *graph, struct node *state, struct node *node)
{
    LIST_PUSH(graph->outputs, (struct graph_output){state->name, node, state->type.dtype, state});
}

void graph_rotate_outputs(struct graph *graph, size_t first, size_t middle)
{
    size_t count = graph->outputs.count - first;
    struct graph_output *old = allocate(count, sizeof *old);
    for (size_t i = 0; i < count; i++)
        old[i] = graph->outputs.items[first + i];
    for (size_t i = 0; i < count; i++)
        graph->outputs.items[first + i] = old[(i + middle - first) % count];
    free(old);
}

size_t graph_count_results(const struct graph *graph)
{
    size_t count = 0;
    while (count < graph->outputs.count && !graph->outputs.items[count].state)
        count++;
    return count;
}

void graph_count_users(struct graph *graph)
{
    FOR_NODES (node, graph) {
        node->n_users = 0;
        for (int i = 0; i < node->n_inputs; i++)
            node->inputs[i]->n_users++;
    }
    for (size_t i = 0; i < graph->outputs.count; i++)
        graph->outputs.items[i].node->n_users++;
}

static void hold_states(struct graph *graph, int holds)
{
    for (size_t i = 0; i < graph->states.count; i++)
        graph->states.items[i].node->n_users += holds;
    for (size_t i = graph_count_results(graph); i < graph->outputs.count; i++)
        graph->outputs.items[i].state->n_users += holds;
}

bool graph_remove_dead(struct graph *graph)
{
    graph_count_users(graph);
    hold_states(graph, 1);
    size_t before = graph->nodes.count;
    for (size_t i = before; i-- > 0;) {
        struct node *node = graph->nodes.items[i];
        for (int j = 0; !node->n_users && j < node->n_inputs; j++)
            node->inputs[j]->n_users--;
    }
    graph->nodes.count = 0;
    for (size_t i = 0; i < before; i++) {
        struct node *node = graph->nodes.items[i];
        if (node->n_users || node->op == OP_INPUT) {
            node->id = (int)graph->nodes.count;
            graph->nodes.items[graph->nodes.count++] = node;
        }
    }
    hold_states(graph, -1);
    return graph->nodes.count != before;
}

bool live_axes_lead(const struct type *type, unsigned axes)
{
    for (int axis = 0; axes >> axis; axis++)
        if (!(axes >> axis & 1) && type->dims[axis] != 1)
            return false;
    return true;
}

bool node_order_is_valid(const struct node *node)
{
    unsigned seen = 0;
    for (int i = 0; i < MAX_RANK; i++) {
        unsigned axis = (unsigned char)node->order[i];
        if (axis >= MAX_RANK || (i >= node->type.rank && axis != (unsigned)i))
            return false;
        seen |= 1u << axis;
    }
    return seen == (1u << MAX_RANK) - 1;
}

bool node_passes_gradients(const struct node *node)
{
    switch (node->op) {
    case OP_DETACH:
    case OP_QUANTIZE:
    case OP_SIGN:
    case OP_FLOOR:
    case OP_CEIL:
    case OP_ROUND: return false;
    default: return dtype_is_float(node->type.dtype) && type_count(&node->type);
    }
}

struct fused_operands node_operands(const struct node *node)
{
    bool is_conv = node->op == OP_CONV;
    return with_rescale(fused_operands(node_epilogue(node), is_conv && node->attributes.conv.has_prologue),
                        is_conv ? node->attributes.conv.has_rescale : node->attributes.matmul.has_rescale);
}

struct contraction_epilogue *node_epilogue(const struct node *node)
{
    union attributes *attributes = (union attributes *)&node->attributes;
    return node->op == OP_CONV     ? &attributes->conv.epilogue
           : node->op == OP_MATMUL ? &attributes->matmul.epilogue
                                   : NULL;
}

int attention_bias_index(const struct node *node)
{
    int index = op_table[node->op].min_inputs;
    return node->n_inputs - node->attributes.attention.has_keep > index ? index : 0;
}

int attention_offset_index(const struct node *node)
{
    return node->attributes.attention.has_offset ? attention_bias_index(node) + 1 : 0;
}

int attention_keep_index(const struct node *node)
{
    return node->attributes.attention.has_keep ? node->n_inputs - 1 : 0;
}

int attention_lengths_index(const struct node *node)
{
    return node->attributes.attention.has_lengths ? node->n_inputs - 1 : 0;
}

int attention_gradient_count(const struct node *node)
{
    return 3 + (node->attributes.attention.has_bias_gradient != 0);
}

struct type attention_gradient_type(const struct node *node, int number)
{
    struct type type = node->inputs[number < 3 ? number : 0]->type;
    type.dtype = node->type.dtype;
    if (number == 3)
        type.dims[3] = node->inputs[1]->type.dims[2];
    return type;
}

void node_explain(struct graph *graph, struct node *node, const char *format, ...)
{
    struct text line = {0};
    va_list arguments;
    va_start(arguments, format);
    text_vformat(&line, format, arguments);
    va_end(arguments);
    node->reasons =
        arena_format(&graph->arena, "%s%s\n", node->reasons ? node->reasons : "", text_string(&line));
    text_release(&line);
}
