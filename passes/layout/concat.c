/* The concat pass: where a concatenation has to be in memory anyway, its parts are written straight into
 * their slices of its buffer, so it needs no launch. Requires layouts.
 *
 *     y = concat(matmul(a, v), x)   ->   y = concat(matmul(a, v), copy(x)) in place
 *
 * A part that must also lie elsewhere (an input, an output, a library's operand, a part of another
 * concatenation) gets a copy, which fusion merges into its producer where it can. A concatenation of a few
 * parts that only one loop kernel reads is left to that kernel. */
#include "passes/pass.h"
#include "passes/rewrite.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_INLINED_PARTS = 4 };

struct concats {
    const struct pass_context *context;
    bool *fixed;             /* by old id: it needs a buffer to itself, or is in a concatenation's already */
    struct placement *homes; /* by old id; set for the parts placed so far */
    const struct node **strided_reader; /* by old id: the one call that may read it inside a concatenation */
    bool **copied;                      /* by old id and part */
    struct arena arena;
};

/* Whether the call can read or write `part` at `home`, with its other tensors where they now are. Its further
 * results are taken to lie like the first, as an attention's three gradients do. */
static bool library_reaches(const struct concats *concats, const struct node *call, const struct node *part,
                            const struct placement *home)
{
    struct placement placements[MAX_CONTRACTION_TENSORS];
    for (int i = 0; i <= call->n_inputs; i++) {
        const struct node *tensor = i < call->n_inputs ? call->inputs[i] : call;
        if (tensor == part || (tensor == call && part->op == OP_RESULT && part->inputs[0] == call))
            placements[i] = *home;
        else if (concats->homes[tensor->id].base)
            placements[i] = concats->homes[tensor->id];
        else
            view_placement(tensor, &placements[i]);
    }
    for (int i = 1; call->op == OP_ATTENTION_BACKWARD && i < 3; i++) {
        placements[call->n_inputs + i] = *home;
        if (!type_same_shape(&call->inputs[i]->type, &call->type))
            return false;
    }
    if (call->op == OP_ATTENTION_BACKWARD && call->attributes.attention.has_bias_gradient)
        placements[call->n_inputs + 3] = gradient_placement(call, 3, call->order);
    int innermost = part->order[part->type.rank - 1];
    int64_t word = 16 / (int64_t)dtype_size(part->type.dtype);
    for (int axis = 0; axis < part->type.rank; axis++)
        if (part->type.dims[axis] > 1 &&
            (axis == innermost ? home->strides[axis] != 1 : home->strides[axis] % word != 0))
            return false;
    return home->offset % word == 0 && concats->context->accepts(concats->context->library, call, placements);
}

/* Turns `home` from the part's into that of the node beneath its views. */
static bool can_write_into(const struct concats *concats, const struct node *part, const struct node *concat,
                           struct placement *home)
{
    const struct node *base = node_under_views(part);
    if (concats->fixed[base->id] || part->type.dtype != concat->type.dtype ||
        node_class(base) == CLASS_LEAF || !placement_under_views(part, home))
        return false;
    const struct node *writer = base->op == OP_RESULT ? base->inputs[0] : base,
                      *reader = concats->strided_reader[base->id];
    return node_class(writer) != CLASS_DEDICATED &&
           (!is_library_call(writer) || library_reaches(concats, writer, base, home)) &&
           (!reader || library_reaches(concats, reader, base, home));
}

static void place_parts(struct concats *concats, struct node *concat)
{
    struct placement home = concats->homes[concat->id];
    bool is_part = home.base != NULL;
    if (!is_part && !concats->fixed[concat->id] && !concats->strided_reader[concat->id] &&
        concat->n_users < 2 && concat->n_inputs <= MOST_INLINED_PARTS)
        return;
    if (!is_part)
        home = packed_placement(concat, concat->order);
    bool *copied = concats->copied[concat->id] =
        arena_allocate(&concats->arena, (size_t)concat->n_inputs, sizeof(bool));
    for (int i = 0; i < concat->n_inputs; i++) {
        struct node *part = concat->inputs[i], *base = node_under_views(part);
        struct placement place = home;
        copied[i] = !can_write_into(concats, part, concat, &place);
        if (!copied[i]) {
            concats->fixed[base->id] = concat->in_place = true;
            concats->homes[base->id] = place;
            order_of_strides(&base->type, place.strides, base->order);
        }
        home.offset += part->type.dims[concat->attributes.axis] * home.strides[concat->attributes.axis];
    }
}

static struct node *copy_parts(struct graph *graph, struct node *node, void *context)
{
    const struct concats *concats = context;
    for (int i = 0; node->in_place && i < node->n_inputs; i++) {
        struct node *copy =
            concats->copied[node->id][i] ? graph_add(graph, OP_COPY, &node->inputs[i], 1, NULL, NULL) : NULL;
        if (copy) {
            copy->type.dtype = node->type.dtype;
            memcpy(copy->order, node->order, MAX_RANK);
            node->inputs[i] = copy;
        }
    }
    return NULL;
}

/* A convolution with a prologue runs on mpc's tensor-core kernel, which can read some of a wider tensor's
 * channels where they are. cuDNN would make a hidden copy. */
static void mark_operand(struct concats *concats, const struct node *call, int index)
{
    const struct node *base = node_under_views(call->inputs[index]);
    if (call->op == OP_CONV && call->attributes.conv.has_prologue && base == call->inputs[0] &&
        !concats->strided_reader[base->id])
        concats->strided_reader[base->id] = call;
    else
        concats->fixed[base->id] = true;
}

bool place_concats(struct graph *graph, const struct pass_context *context)
{
    struct concats concats = {context};
    size_t count = graph->nodes.count;
    concats.fixed = arena_allocate(&concats.arena, count, sizeof(bool));
    concats.homes = arena_allocate(&concats.arena, count, sizeof(struct placement));
    concats.strided_reader = arena_allocate(&concats.arena, count, sizeof(struct node *));
    concats.copied = arena_allocate(&concats.arena, count, sizeof(bool *));
    graph_count_users(graph);
    for (size_t i = 0; i < graph->outputs.count; i++)
        concats.fixed[node_under_views(graph->outputs.items[i].node)->id] = true;
    FOR_NODES (node, graph)
        for (int i = 0; runs_alone(node) && i < node->n_inputs; i++)
            mark_operand(&concats, node, i);
    for (size_t id = count; id-- > 0;)
        if (graph->nodes.items[id]->op == OP_CONCAT)
            place_parts(&concats, graph->nodes.items[id]);
    bool changed = graph_rewrite(graph, copy_parts, &concats);
    arena_release(&concats.arena);
    return changed;
}
