#include "compiler/codegen/loops/live.h"

#include "passes/fusion/roots.h"

/* A member that is no reduction, and has one value for each kept position, lacks the reduced axes. */
static unsigned axes_in_space(const struct group *group, const struct member *member)
{
    unsigned own = squeeze_axes(&walked_by(member->node)->type, member->node->live.axes), axes = 0;
    if (!member->kept_only || is_parallel_reduction(member->node))
        return own;
    for (int axis = 0; axis < group->space.rank; axis++)
        if (!(group->reduced >> axis & 1)) {
            axes |= (own & 1) << axis;
            own >>= 1;
        }
    return axes;
}

struct live_axes group_live_axes(const struct group *group)
{
    const struct member *members = group->members.items;
    struct live_axes live = {members->node->live.rows, axes_in_space(group, members)};
    for (size_t i = 1; i < group->members.count; i++)
        if (members[i].node->live.rows != live.rows || axes_in_space(group, &members[i]) != live.axes)
            return (struct live_axes){0};
    return live;
}

/* The live part of `total` things that are spread evenly over the rows. */
static struct value live_part(struct emitter *emitter, const struct live_rows *rows, int64_t total)
{
    struct writer *writer = &emitter->writer;
    const int64_t key[] = {(intptr_t)rows, total};
    struct value **known = (struct value **)map_slot(&emitter->values, key, sizeof key);
    if (!*known) {
        const char *sizes =
            operand_name(emitter, (struct kernel_operand){OPERAND_TENSOR, emitter->context->sizes,
                                                          .bytes = sizeof(int32_t)});
        struct value part =
            define(writer, "int", (struct value){.scope = writer->outermost}, "%lld - %lld * %s[%lld]",
                   (long long)total, (long long)(total / rows->count.capacity), sizes,
                   (long long)rows->count.word - 1);
        *known = arena_copy(&writer->arena, &part, sizeof part);
    }
    return **known;
}

struct value in_live_row(struct emitter *emitter, const struct node *node, const struct position *position,
                         struct value condition)
{
    struct writer *writer = &emitter->writer;
    if (!node->live.rows)
        return condition;
    const struct index *place = index_constant(writer, 0);
    int64_t places = 1;
    for (int axis = 0; axis < node->type.rank; axis++)
        if (node->live.axes >> axis & 1) {
            place = index_add(writer, position->at[axis], place, node->type.dims[axis]);
            places *= node->type.dims[axis];
        }
    struct value own = index_value(writer, place), end = live_part(emitter, node->live.rows, places);
    return define(writer, "int", both(both(own, end), condition), "%s < %s && %s", own.text, end.text,
                  condition.text ? condition.text : "1");
}

/* Whether the side's outermost digits are the live axes, whole and in order. */
static bool rows_are_outermost(const struct group *group, const struct side *side, unsigned axes)
{
    for (int digit = side->n_digits - 1; axes; axes &= axes - 1, digit--) {
        int axis = __builtin_ctz(axes);
        if (digit < 0 || side->digits[digit].axis != axis ||
            side->digits[digit].size != group->space.dims[axis])
            return false;
    }
    return true;
}

void skip_dead_block(struct emitter *emitter, const struct tiling *tiling, const struct index *first)
{
    struct writer *writer = &emitter->writer;
    const struct side *kept = &tiling->kept;
    struct live_axes live = group_live_axes(emitter->group);
    if (!live.rows || !rows_are_outermost(emitter->group, kept, live.axes))
        return;
    struct value end = live_part(emitter, live.rows, kept->vectors * kept->vector_width);
    statement(writer, here(writer, false), "if (%s >= %s) return;",
              index_value(writer, index_affine(writer, first, kept->vector_width, 0)).text, end.text);
}
