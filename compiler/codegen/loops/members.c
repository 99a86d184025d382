#include "compiler/codegen/loops/members.h"

#include "passes/fusion/roots.h"

#include <stdlib.h>

void emitter_open(struct emitter *emitter, const struct group *group, const struct kernel_context *context,
                  struct operands *operands, int vector_width)
{
    *emitter = (struct emitter){.context = context, .group = group, .operands = operands, .repeats = 1};
    writer_open(&emitter->writer, vector_width);
}

void emitter_release(struct emitter *emitter)
{
    map_release(&emitter->values);
    free(emitter->traffic.items);
    free(emitter->watched.inputs.items);
    writer_release(&emitter->writer);
}

/* The node's position at a point of the iteration space. Its axes longer than 1 are the space's axes, in
 * order; with `kept_only` they are only those that are not reduced. */
static struct position position_in(struct emitter *emitter, const struct node *node,
                                   const struct position *coordinates, bool kept_only)
{
    struct position position = {0};
    for (int axis = 0, at = 0; axis < node->type.rank; axis++) {
        while (kept_only && emitter->group->reduced >> at & 1)
            at++;
        position.at[axis] =
            node->type.dims[axis] == 1 ? index_constant(&emitter->writer, 0) : coordinates->at[at++];
    }
    return position;
}

static struct value put_index(struct emitter *emitter, const struct node *put,
                              const struct position *position)
{
    return node_value(emitter, put->inputs[2], position);
}

/* A value whose index is outside the table is not stored. */
static void store_put(struct emitter *emitter, const struct node *put, struct position position,
                      struct value value, struct value condition)
{
    struct writer *writer = &emitter->writer;
    int64_t axis = put->attributes.axis, size = put->type.dims[axis];
    struct value index = put_index(emitter, put, &position);
    struct value inside = define(writer, "int", both(index, condition), "(u64)%s < %lldu && %s", index.text,
                                 (long long)size, condition.text ? condition.text : "1");
    position.at[axis] = index_variable(
        writer, define(writer, "int", inside, "%s ? (int)%s : 0", inside.text, index.text), size);
    value.per_element |= inside.per_element;
    store(emitter, put, &position, value, inside);
}

struct value member_value(struct emitter *emitter, const struct member *member,
                          const struct position *coordinates)
{
    bool reduces = is_parallel_reduction(member->node);
    const struct node *node = walked_by(member->node);
    struct position position = position_in(emitter, node, coordinates, member->kept_only && !reduces);
    if (member->node->op == OP_PUT) /* it is loaded before any member is stored */
        put_index(emitter, member->node, &position);
    return node_value(emitter, node, &position);
}

void store_member(struct emitter *emitter, const struct member *member, const struct position *coordinates,
                  struct value value, struct value condition)
{
    if (!emitter->context->fusion->stored[member->node->id] || emitter->group->only_reads)
        return;
    if (member->node->op == OP_PUT) {
        store_put(emitter, member->node,
                  position_in(emitter, walked_by(member->node), coordinates, member->kept_only), value,
                  condition);
        return;
    }
    struct position position = position_in(emitter, member->node, coordinates, member->kept_only);
    store(emitter, member->node, &position, value, condition);
    /* Only the thread that stores a reduction's result is sure to have all of it. */
    if (member->node->op == OP_CHECK)
        report_unless(emitter, both(value, here(&emitter->writer, false)), condition,
                      arena_format(emitter->context->arena, "%s",
                                   member->node->name ? member->node->name : "a check failed"));
}
