/* Chains of nodes that select elements where they need not. There is one, the dynamo exporter's `x[mask] = c`
 * for a constant with one element:
 *
 *     ScatterND(x, Transpose(NonZero(mask)), Reshape(Expand(c, count), -1))   ->   where(mask, c, x)
 */
#include "frontend/onnx/call.h"

#include <string.h>

struct name {
    Onnx__Node *producer;
    size_t n_uses;
    bool dropped, is_single;
};

static struct node *fill_masked(struct call *call)
{
    struct node *mask = call_input(call, 1), *filler = call_input(call, 2);
    CHOICE(call, "reduction", "none");
    if (!type_same_shape(&mask->type, &call->x->type) || type_count(&filler->type) != 1)
        return graph_fail(call->graph,
                          "indices from NonZero are supported only to put one value where a mask "
                          "of the data's shape says");
    return build_where(call->graph, build_cast(call->graph, mask, DTYPE_BOOL),
                       build_reshape(call->graph, filler, 0, NULL), call->x);
}

const struct onnx_operator onnx_masked_fill = {
    .name = "ScatterND", .since = 11, .min_inputs = 3, .max_inputs = 3, .import = fill_masked};

static struct name *look_up(struct map *names, const char *name)
{
    void **slot = map_slot(names, name, strlen(name));
    if (!*slot)
        *slot = arena_allocate(&names->keys, 1, sizeof(struct name));
    return *slot;
}

static bool is_kind(const Onnx__Node *node, const char *kind, size_t n_inputs)
{
    return node && !*node->domain && !strcmp(node->kind, kind) && node->n_inputs == n_inputs &&
           node->n_outputs == 1;
}

/* The node that gives `user` an input, if it is of this kind. `user` may be NULL. */
static Onnx__Node *source_of(struct map *names, const Onnx__Node *user, int index, const char *kind,
                             size_t n_inputs)
{
    Onnx__Node *node = user ? look_up(names, user->inputs[index])->producer : NULL;
    return is_kind(node, kind, n_inputs) ? node : NULL;
}

static bool swaps_two_axes(const Onnx__Node *transpose)
{
    return !transpose->n_attributes ||
           (transpose->attributes[0]->n_integers == 2 && transpose->attributes[0]->integers[0] == 1);
}

/* Makes an input read what goes into the two nodes before it, and drops those if nothing else reads them. */
static void bypass(struct map *names, char **input, const Onnx__Node *near, const Onnx__Node *far)
{
    struct name *first = look_up(names, near->outputs[0]), *second = look_up(names, far->outputs[0]);
    *input = far->inputs[0];
    look_up(names, *input)->n_uses++;
    first->dropped = !--first->n_uses;
    second->dropped = first->dropped && !--second->n_uses;
}

static void rewrite_masked_fill(struct map *names, Onnx__Node *scatter)
{
    const Onnx__Node *transpose = source_of(names, scatter, 1, "Transpose", 1);
    const Onnx__Node *search = source_of(names, transpose, 0, "NonZero", 1);
    const Onnx__Node *flatten = source_of(names, scatter, 2, "Reshape", 2);
    const Onnx__Node *expand = source_of(names, flatten, 0, "Expand", 2);
    if (!search || !expand || !swaps_two_axes(transpose) || !look_up(names, expand->inputs[0])->is_single)
        return;
    bypass(names, &scatter->inputs[1], transpose, search);
    bypass(names, &scatter->inputs[2], flatten, expand);
    scatter->kind = (char *)onnx_masked_fill.name;
}

static bool has_one_element(const Onnx__Tensor *tensor)
{
    bool is_single = true;
    for (size_t i = 0; i < tensor->n_dims; i++)
        is_single &= tensor->dims[i] == 1;
    return is_single;
}

static bool gives_one_constant(struct map *names, const Onnx__Node *node)
{
    if (is_kind(node, "Cast", 1) || is_kind(node, "CastLike", 2))
        return look_up(names, node->inputs[0])->is_single;
    if (!is_kind(node, "Constant", 0) || node->n_attributes != 1)
        return false;
    const Onnx__Attribute *value = node->attributes[0];
    return value->tensor ? has_one_element(value->tensor)
                         : value->form == FORM_REAL || value->form == FORM_INTEGER;
}

void rewrite_idioms(Onnx__Graph *graph)
{
    struct map names = {0};
    for (size_t i = 0; i < graph->n_outputs; i++)
        look_up(&names, graph->outputs[i]->name)->n_uses++;
    for (size_t i = 0; i < graph->n_initialisers; i++)
        look_up(&names, graph->initialisers[i]->name)->is_single = has_one_element(graph->initialisers[i]);
    for (size_t i = 0; i < graph->n_nodes; i++) {
        Onnx__Node *node = graph->nodes[i];
        for (size_t j = 0; j < node->n_inputs; j++)
            look_up(&names, node->inputs[j])->n_uses++;
        if (node->n_outputs != 1)
            continue;
        look_up(&names, node->outputs[0])->producer = node;
        look_up(&names, node->outputs[0])->is_single = gives_one_constant(&names, node);
    }
    for (size_t i = 0; i < graph->n_nodes; i++)
        if (is_kind(graph->nodes[i], "ScatterND", 3))
            rewrite_masked_fill(&names, graph->nodes[i]);
    size_t n_kept = 0;
    for (size_t i = 0; i < graph->n_nodes; i++)
        if (graph->nodes[i]->n_outputs != 1 || !look_up(&names, graph->nodes[i]->outputs[0])->dropped)
            graph->nodes[n_kept++] = graph->nodes[i];
    graph->n_nodes = n_kept;
    map_release(&names);
}
