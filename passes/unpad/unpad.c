/* The unpad pass: in inference with ranges, stores the live rows of a tensor first and without gaps, so that
 * kernels can stop after them. Requires what masking notes on the nodes, and no composite operations.
 *
 *     y [B, S, C] = layer(x)   ->   padded(layer(unpadded(x))), where token s of entry b is row b * length +
 * s
 *
 * No shape changes, and an operation that works row by row cannot tell. Attention takes the length. Any other
 * reader gets a gather that reads only live rows and repeats the last, so it never meets one that was
 * skipped. That replaces the padding with copies, which is allowed where masking has said so, and for
 * whatever is computed row by row from such values alone. */
#include "ir/gpu.h"
#include "passes/pass.h"
#include "passes/rewrite.h"
#include "passes/unpad/lookups.h"
#include "passes/unpad/row_rules.h"

#include <stdlib.h>
#include <string.h>

struct unpadding {
    struct graph *graph;
    const struct pass_context *context;
    struct live_axes *possible; /* by id, as before the pass */
    bool *is_chosen;
    struct map lookups;
};

static bool is_same(struct live_axes a, struct live_axes b)
{
    return a.rows == b.rows && a.axes == b.axes;
}

/* The rows of a tensor in which only the first two axes vary. */
static struct live_axes leading_rows(const struct graph *graph, const struct type *type,
                                     const struct port_words *sizes)
{
    for (size_t i = 0; i < graph->bucket->n_rows; i++) {
        const struct live_rows *rows = &graph->bucket->rows[i];
        const int64_t *capacities = rows->capacities;
        if (!memcmp(sizes, &(struct port_words){{rows->words[0], rows->words[1]}}, sizeof *sizes) &&
            type->dims[0] == capacities[0] && (!rows->words[1] || type->dims[1] == capacities[1]))
            return (struct live_axes){rows, (capacities[0] > 1) | (capacities[1] > 1) << 1};
    }
    return (struct live_axes){0};
}

static struct live_axes noted_rows(const struct graph *graph, const struct node *node)
{
    return node->padding == PADDING_FREE ? leading_rows(graph, &node->type, &node->sizes)
                                         : (struct live_axes){0};
}

/* The word of the size along one of the live axes; 0 if it is fixed, and -1 if the axis joins several. */
static int64_t word_along(const struct type *type, struct live_axes live, int axis)
{
    const struct live_rows *rows = live.rows;
    int which = rows_have_gaps(rows) ? (live.axes & ((1U << axis) - 1)) != 0 : rows->words[1] != 0;
    return type->dims[axis] == rows->capacities[which] ? (int64_t)rows->words[which] : -1;
}

static bool is_noted_free(const struct node *node, struct live_axes live)
{
    for (int axis = 0; axis < node->type.rank; axis++)
        if (live.axes >> axis & 1 && word_along(&node->type, live, axis) != node->sizes.words[axis])
            return false;
    return node->padding == PADDING_FREE;
}

static bool is_true_in_live_rows(const struct node *condition, const struct type *type, struct live_axes live)
{
    if (condition->op == OP_AND)
        return is_true_in_live_rows(condition->inputs[0], type, live) &&
               is_true_in_live_rows(condition->inputs[1], type, live);
    const struct node *mask = condition;
    while (mask->padding != PADDING_MASK && (mask->op == OP_RESHAPE || mask->op == OP_TRANSPOSE))
        mask = mask->inputs[0];
    for (int axis = 0; mask->padding == PADDING_MASK && axis < condition->type.rank; axis++)
        if (live.axes >> axis & 1 && condition->type.dims[axis] == type_count(&condition->type) &&
            word_along(type, live, axis) == mask->sizes.words[0])
            return true;
    return false;
}

/* What an operand must be to a node with these rows. Attention reads no padding, so it needs none filled. */
static struct node *source_of(const struct node *node, int operand, struct live_axes needed)
{
    struct node *x = node->inputs[operand];
    while (node->op == OP_ATTENTION && needed.axes && x->op == OP_WHERE &&
           type_same_shape(&x->type, &x->inputs[1]->type) && x->type.dtype == x->inputs[1]->type.dtype &&
           is_true_in_live_rows(x->inputs[0], &x->type, needed))
        x = x->inputs[1];
    return x;
}

static struct live_axes needed_of(const struct node *node, struct live_axes live, int operand)
{
    return (struct live_axes){live.rows, (unsigned)operand_row_axes(node, live, operand)};
}

static bool has_kernel(const struct unpadding *unpadding, const struct node *node, struct live_axes live)
{
    struct node trial = *node;
    trial.live = live;
    return node->op != OP_ATTENTION || library_accepts(&trial, unpadding->context);
}

/* The elements of the operands that can come with these rows, or -1 if the node cannot have them. */
static int64_t weigh(const struct unpadding *unpadding, const struct node *node, struct live_axes live)
{
    if (!live.rows || !holds_rows(&node->type, live))
        return -1;
    int64_t elements = 0;
    bool has_all = true;
    for (int i = 0; i < node->n_inputs; i++) {
        if (operand_row_axes(node, live, i) == MIXES_ROWS)
            return -1;
        struct live_axes needed = needed_of(node, live, i);
        const struct node *x = source_of(node, i, needed);
        if (needed.axes && (is_same(unpadding->possible[x->id], needed) || is_noted_free(x, needed)))
            elements += type_count(&x->type);
        else
            has_all &= !needed.axes;
    }
    bool is_allowed = (has_all && elements) || (node->op != OP_ATTENTION && is_noted_free(node, live));
    return is_allowed && has_kernel(unpadding, node, live) ? elements : -1;
}

static void consider(struct unpadding *unpadding, const struct node *node, struct live_axes live,
                     int64_t *best)
{
    int64_t weight = weigh(unpadding, node, live);
    if (weight > *best) {
        *best = weight;
        unpadding->possible[node->id] = live;
    }
}

/* A node takes the rows of its largest operands, wherever they come to lie in it, or else its own. */
static void find_possible(struct unpadding *unpadding, const struct node *node)
{
    int64_t best = -1;
    for (int i = 0; i < node->n_inputs; i++) {
        const struct node *x = node->inputs[i];
        const struct live_rows *rows = unpadding->possible[x->id].rows;
        rows = rows ? rows : noted_rows(unpadding->graph, x).rows;
        bool is_new = rows && rows != unpadding->possible[node->id].rows;
        for (unsigned axes = 1; is_new && !(axes >> node->type.rank); axes++)
            consider(unpadding, node, (struct live_axes){rows, axes}, &best);
    }
    if (node->n_inputs)
        consider(unpadding, node, noted_rows(unpadding->graph, node), &best);
}

/* The operand, if it can be stored as the node needs it. */
static const struct node *linked_operand(const struct unpadding *unpadding, const struct node *node, int i)
{
    struct live_axes live = unpadding->possible[node->id];
    if (!live.rows)
        return NULL;
    const struct node *x = source_of(node, i, needed_of(node, live, i));
    return is_same(unpadding->possible[x->id], needed_of(node, live, i)) ? x : NULL;
}

/* The libraries run strict FP32, and they cannot stop early. */
static bool gains(const struct node *node, struct live_axes live)
{
    return live.rows && is_library_call(node) && node->math != PRECISION_FP32 &&
           (node->op == OP_ATTENTION || live_axes_lead(&node->type, live.axes));
}

/* The contractions that gain, what follows from them, and what only leads to those. */
static bool choose(struct unpadding *unpadding)
{
    const struct graph *graph = unpadding->graph;
    bool *is_chosen = unpadding->is_chosen, any = false;
    FOR_NODES (node, graph) {
        is_chosen[node->id] = gains(node, unpadding->possible[node->id]);
        for (int i = 0; i < node->n_inputs; i++) {
            const struct node *x = linked_operand(unpadding, node, i);
            is_chosen[node->id] |= x && is_chosen[x->id];
        }
        any |= is_chosen[node->id];
    }
    int *linked_uses = allocate(graph->nodes.count, sizeof *linked_uses);
    for (size_t id = graph->nodes.count; id-- > 0;) {
        const struct node *node = graph->nodes.items[id];
        is_chosen[id] |= linked_uses[id] && (linked_uses[id] >= node->n_users || node->op == OP_INPUT);
        for (int i = 0; is_chosen[id] && i < node->n_inputs; i++)
            if (linked_operand(unpadding, node, i))
                linked_uses[linked_operand(unpadding, node, i)->id]++;
    }
    free(linked_uses);
    return any;
}

static void drop_fills(const struct unpadding *unpadding)
{
    FOR_NODES (node, unpadding->graph)
        for (int i = 0; unpadding->is_chosen[node->id] && i < node->n_inputs; i++)
            node->inputs[i] = source_of(node, i, needed_of(node, unpadding->possible[node->id], i));
}

static struct node *convert(struct unpadding *unpadding, const struct node *node, int operand)
{
    struct graph *graph = unpadding->graph;
    struct live_axes needed = node->live.rows ? needed_of(node, node->live, operand) : (struct live_axes){0};
    struct node *x = node->inputs[operand];
    if (needed.axes && is_same(x->live, needed))
        return x;
    x = build_padded(graph, &unpadding->lookups, x);
    if (!x || !needed.axes)
        return x;
    struct type whole = x->type;
    for (int axis = 0; axis < whole.rank; axis++)
        if (needed.axes >> axis & 1 && whole.dims[axis] == 1)
            whole.dims[axis] = node->type.dims[axis];
    return build_unpadded(graph, &unpadding->lookups, build_broadcast(graph, x, whole.rank, whole.dims),
                          needed);
}

static struct node *unpad_node(struct graph *graph, struct node *node, void *context)
{
    struct unpadding *unpadding = context;
    if (unpadding->is_chosen[node->id]) {
        node->live = unpadding->possible[node->id];
        node->source_id = -1;
        if (gains(node, node->live))
            node_explain(graph, node, "unpadded: mpc's own kernels stop after the live rows");
    }
    for (int i = 0; i < node->n_inputs; i++) {
        struct node *converted = convert(unpadding, node, i);
        node->inputs[i] = converted ? converted : node->inputs[i];
    }
    return NULL;
}

/* A caller's buffers have no gaps either. */
static void pad_outputs(struct unpadding *unpadding)
{
    struct graph *graph = unpadding->graph;
    for (size_t i = 0; i < graph->outputs.count; i++) {
        struct node *node = graph->outputs.items[i].node;
        if (i < graph->bucket->n_outputs &&
            is_same(node->live, leading_rows(graph, &node->type, &graph->bucket->outputs[i])))
            continue;
        graph->layer = node->layer;
        struct node *padded = build_padded(graph, &unpadding->lookups, node);
        graph->outputs.items[i].node = padded ? padded : node;
    }
}

/* So that a lookup can stand anywhere. */
static void list_sizes_first(struct graph *graph)
{
    struct node *sizes = graph_sizes_input(graph), **nodes = graph->nodes.items;
    for (int id = sizes->id; id > 0; id--)
        (nodes[id] = nodes[id - 1])->id = id;
    (nodes[0] = sizes)->id = 0;
}

/* The guard and its fallback know FP8 only as the copy that a contraction reads. */
static bool has_fp8(const struct graph *graph)
{
    FOR_NODES (node, graph)
        if (dtype_is_fp8(node->type.dtype) && node_class(node) == CLASS_ELEMENTWISE)
            return true;
    return false;
}

bool unpad_rows(struct graph *graph, const struct pass_context *context)
{
    if (!graph->bucket || !graph->bucket->n_rows || !gpu_has(context->architecture, GPU_ASYNC_COPY) ||
        has_fp8(graph))
        return false;
    list_sizes_first(graph);
    graph_count_users(graph);
    struct unpadding unpadding = {graph, context, allocate(graph->nodes.count, sizeof(struct live_axes)),
                                  allocate(graph->nodes.count, sizeof(bool))};
    for (size_t i = 0; i + 1 < graph->inputs.count; i++) {
        const struct node *input = graph->inputs.items[i];
        if (input->padding == PADDING_FREE)
            unpadding.possible[input->id] = leading_rows(graph, &input->type, &graph->bucket->inputs[i]);
    }
    FOR_NODES (node, graph)
        find_possible(&unpadding, node);
    bool changed = choose(&unpadding);
    if (changed) {
        const struct layer *layer = graph->layer;
        drop_fills(&unpadding);
        graph_rewrite(graph, unpad_node, &unpadding);
        pad_outputs(&unpadding);
        graph->layer = layer;
    }
    free(unpadding.possible);
    free(unpadding.is_chosen);
    map_release(&unpadding.lookups);
    return changed;
}
