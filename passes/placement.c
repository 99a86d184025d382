#include "passes/placement.h"

#include "ir/reference/evaluate.h"

#include <stdlib.h>
#include <string.h>

struct placement packed_placement(const struct node *node, const int8_t *order)
{
    struct placement placement = {.base = node_under_puts(node)};
    int64_t stride = 1;
    for (int i = node->type.rank - 1; i >= 0; i--) {
        placement.strides[order[i]] = stride;
        stride *= MAX(node->type.dims[order[i]], 1);
    }
    return placement;
}

static bool apply_view(const struct node *view, struct placement *placement)
{
    static char origin[8];
    const struct node *x = view->inputs[0];
    if (view->op == OP_SLICE) {
        for (int axis = 0; axis < x->type.rank; axis++) {
            placement->offset += view->attributes.slice.start[axis] * placement->strides[axis];
            placement->strides[axis] *= view->type.dims[axis] > 1 ? view->attributes.slice.step[axis] : 1;
        }
        return true;
    }
    struct tensor operand = {.type = x->type, .data = origin}, result;
    memcpy(operand.strides, placement->strides, sizeof operand.strides);
    if (!evaluate_view(view, &operand, &result))
        return false;
    memcpy(placement->strides, result.strides, sizeof result.strides);
    return true;
}

bool view_placement(const struct node *node, struct placement *placement)
{
    LIST(const struct node *) views = {0};
    for (; node_class(node) == CLASS_VIEW; node = node->inputs[0])
        LIST_PUSH(views, node);
    *placement = packed_placement(node, node->order);
    bool possible = true;
    while (possible && views.count)
        possible = apply_view(views.items[--views.count], placement);
    free(views.items);
    return possible;
}

bool placement_under_views(const struct node *node, struct placement *placement)
{
    for (; node_class(node) == CLASS_VIEW; node = node->inputs[0]) {
        struct node *above = (struct node *)node,
                    inverse = {node->op, .type = node->inputs[0]->type, &above, 1};
        for (int axis = 0; node->op == OP_TRANSPOSE && axis < node->type.rank; axis++)
            inverse.attributes.transpose.axes[node->attributes.transpose.axes[axis]] = axis;
        if ((node->op != OP_TRANSPOSE && node->op != OP_RESHAPE) || !apply_view(&inverse, placement))
            return false;
    }
    return true;
}

struct placement *node_homes(const struct graph *graph)
{
    struct placement *homes = allocate(graph->nodes.count, sizeof *homes);
    for (size_t id = graph->nodes.count; id-- > 0;) {
        const struct node *node = graph->nodes.items[id];
        if (!homes[id].base)
            homes[id] = packed_placement(node, node->order);
        struct placement part = homes[id];
        for (int i = 0; node->in_place && i < node->n_inputs; i++) {
            int64_t axis = node->attributes.axis;
            struct placement *home = &homes[node_under_views(node->inputs[i])->id];
            *home = part;
            placement_under_views(node->inputs[i], home);
            part.offset += node->inputs[i]->type.dims[axis] * part.strides[axis];
        }
    }
    return homes;
}

bool same_strides(const struct type *type, const int64_t *a, const int64_t *b)
{
    for (int axis = 0; axis < type->rank; axis++)
        if (type->dims[axis] > 1 && a[axis] != b[axis])
            return false;
    return true;
}

bool is_row_major(const struct type *type, const int8_t *order)
{
    int last = -1;
    for (int i = 0; i < type->rank; i++) {
        if (type->dims[order[i]] == 1)
            continue;
        if (order[i] < last)
            return false;
        last = order[i];
    }
    return true;
}

void order_of_strides(const struct type *type, const int64_t *strides, int8_t order[MAX_RANK])
{
    int64_t keys[MAX_RANK];
    for (int axis = 0; axis < MAX_RANK; axis++)
        order[axis] = (int8_t)axis;
    for (int axis = 0; axis < type->rank; axis++) {
        bool counts = type->dims[axis] > 1 && strides[axis];
        keys[axis] = counts ? llabs(strides[axis]) : axis ? keys[axis - 1] : INT64_MAX;
        int at = axis;
        for (; at > 0 && keys[order[at - 1]] < keys[axis]; at--)
            order[at] = order[at - 1];
        order[at] = (int8_t)axis;
    }
}

int64_t placement_span(const struct type *type, const struct placement *placement)
{
    int64_t last = 0;
    for (int axis = 0; axis < type->rank; axis++)
        last += (type->dims[axis] - 1) * placement->strides[axis];
    return type_count(type) ? last + 1 : 0;
}

void preferred_order(const struct node *contraction, int index, bool channels_last, int8_t order[MAX_RANK])
{
    const struct node *tensor = index < contraction->n_inputs ? contraction->inputs[index] : contraction;
    int rank = tensor->type.rank;
    for (int axis = 0; axis < MAX_RANK; axis++)
        order[axis] = (int8_t)axis;
    if (op_table[contraction->op].attributes == ATTRIBUTES_ATTENTION) {
        /* Tokens outside heads, so that merging the heads afterwards is free. */
        if (index >= contraction->n_inputs || (contraction->live.axes >> 2 & 1 && index < 3) ||
            (contraction->op == OP_ATTENTION_BACKWARD && (index == 3 || index == 4)))
            memcpy(order, (int8_t[]){0, 2, 1, 3}, 4);
    } else if (contraction->op == OP_MATMUL) {
        /* Tensor cores read both operands along K. */
        if (index == 1 && rank == 2 && tensor->op == OP_CONSTANT)
            memcpy(order, (int8_t[]){1, 0}, 2);
        else if (index == 1 && node_has_8_bits(contraction)) /* and with 8 bits in no other way */
            memcpy(order + rank - 2, (int8_t[]){(int8_t)(rank - 1), (int8_t)(rank - 2)}, 2);
    } else if (rank == 4 && (channels_last || node_has_8_bits(contraction))) {
        memcpy(order, (int8_t[]){0, 2, 3, 1}, 4);
    }
}

struct placement gradient_placement(const struct node *backward, int number, const int8_t *order)
{
    struct placement placement =
        packed_placement(&(struct node){.type = attention_gradient_type(backward, number)}, order);
    placement.base = backward;
    return placement;
}

void preferred_placements(const struct node *contraction, bool channels_last, struct placement *placements)
{
    for (int i = 0; i <= contraction->n_inputs; i++) {
        int8_t order[MAX_RANK];
        preferred_order(contraction, i, channels_last, order);
        placements[i] =
            packed_placement(i < contraction->n_inputs ? contraction->inputs[i] : contraction, order);
    }
    for (int i = 1; contraction->op == OP_ATTENTION_BACKWARD && i < attention_gradient_count(contraction);
         i++) {
        int8_t order[MAX_RANK];
        preferred_order(contraction, contraction->n_inputs, channels_last, order);
        placements[contraction->n_inputs + i] = gradient_placement(contraction, i, order);
    }
}
