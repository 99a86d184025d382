/* A node's value at a position: loaded if an earlier launch stored it, else computed from its operands'
 * values at the positions that it maps to. Each is computed once. */
#include "compiler/codegen/loops/live.h"
#include "passes/index_error.h"
#include "passes/rewrite.h"

#include <string.h>

static void add_condition(struct emitter *emitter, struct guard *guard, struct value condition)
{
    struct value before = guard->holds.text ? guard->holds
                          : guard->outer    ? guard->outer->holds
                                            : (struct value){0};
    struct writer *writer = &emitter->writer;
    guard->holds =
        before.text ? define(writer, "int", both(before, condition), "%s && %s", before.text, condition.text)
                    : define(writer, "int", condition, "%s", condition.text);
}

/* index >= 0, or its opposite. Where all of a vector's elements agree, as at a multiple of the vector width,
 * it is tested once. */
static void add_sign_test(struct emitter *emitter, struct guard *guard, const struct index *index,
                          const char *comparison)
{
    struct writer *writer = &emitter->writer;
    const struct index *coarse =
        index->per_element ? index_divide(writer, index, writer->vector_width) : index;
    struct value value = index_value(writer, coarse->per_element ? index : coarse);
    value.text = FORMAT(writer, "%s %s 0", value.text, comparison);
    add_condition(emitter, guard, value);
}

bool narrow_guard(struct emitter *emitter, struct guard *guard, const struct index *index, int64_t begin,
                  int64_t end)
{
    if (index->high < begin || index->low >= end)
        return false;
    if (index->low < begin)
        add_sign_test(emitter, guard, index_affine(&emitter->writer, index, 1, -begin), ">=");
    if (index->high >= end)
        add_sign_test(emitter, guard, index_affine(&emitter->writer, index, 1, -end), "<");
    return true;
}

struct value guarded_value(struct emitter *emitter, struct guard guard, const struct node *node,
                           const struct position *position, enum dtype result, struct value otherwise)
{
    if (!guard.holds.text)
        return node_value(emitter, node, position);
    emitter->guard = &guard;
    struct value inside = node_value(emitter, node, position);
    emitter->guard = guard.outer;
    return define(&emitter->writer, compute_type(result), both(both(inside, otherwise), guard.holds),
                  "%s ? %s : %s", guard.holds.text, inside.text, otherwise.text);
}

static struct position broadcast_position(struct writer *writer, const struct node *operand,
                                          const struct position *position)
{
    struct position result = {0};
    for (int axis = 0; axis < operand->type.rank; axis++)
        result.at[axis] = operand->type.dims[axis] == 1 ? index_constant(writer, 0) : position->at[axis];
    return result;
}

/* Runs of axes that hold the same elements on both sides are mapped on their own, which keeps indices simple.
 */
static struct position reshape_position(struct writer *writer, const struct node *node,
                                        const struct position *position)
{
    const struct type *to = &node->inputs[0]->type, *from = &node->type;
    struct position result = {0};
    for (int axis = 0, other = 0; other < to->rank;) {
        const struct index *flat = index_constant(writer, 0);
        int first = other;
        int64_t size = to->dims[other++], covered = 1;
        while (covered != size) {
            if (covered > size) {
                size *= to->dims[other++];
                continue;
            }
            if (from->dims[axis] != 1)
                flat = index_add(writer, position->at[axis], flat, from->dims[axis]);
            covered *= from->dims[axis++];
        }
        for (int i = first; i < other; i++) {
            size /= to->dims[i];
            const struct index *quotient = index_divide(writer, flat, size);
            result.at[i] = i == first ? quotient : index_remainder(writer, quotient, to->dims[i]);
        }
    }
    return result;
}

static struct position view_position(struct writer *writer, const struct node *node,
                                     const struct position *position)
{
    if (node->op == OP_RESHAPE)
        return reshape_position(writer, node, position);
    if (node->op == OP_BROADCAST)
        return broadcast_position(writer, node->inputs[0], position);
    struct position result = {0};
    for (int axis = 0; axis < node->type.rank; axis++) {
        if (node->op == OP_TRANSPOSE)
            result.at[node->attributes.transpose.axes[axis]] = position->at[axis];
        else
            result.at[axis] = index_affine(writer, position->at[axis], node->attributes.slice.step[axis],
                                           node->attributes.slice.start[axis]);
    }
    return result;
}

static struct value pad_value(struct emitter *emitter, const struct node *node,
                              const struct position *position)
{
    const struct node *x = node->inputs[0];
    struct value filling = float_literal(&emitter->writer, node->type.dtype, node->attributes.pad.value);
    struct guard guard = {.outer = emitter->guard};
    struct position inner = {0};
    for (int axis = 0; axis < node->type.rank; axis++) {
        inner.at[axis] =
            index_affine(&emitter->writer, position->at[axis], 1, -node->attributes.pad.before[axis]);
        bool padded = node->attributes.pad.before[axis] || node->attributes.pad.after[axis];
        if (padded && !narrow_guard(emitter, &guard, inner.at[axis], 0, x->type.dims[axis]))
            return filling;
    }
    return guarded_value(emitter, guard, x, &inner, node->type.dtype, filling);
}

static struct value concat_value(struct emitter *emitter, const struct node *node,
                                 const struct position *position)
{
    int64_t axis = node->attributes.axis, start = 0;
    struct value result = float_literal(&emitter->writer, node->type.dtype, 0);
    for (int i = 0; i < node->n_inputs; start += node->inputs[i++]->type.dims[axis]) {
        struct guard guard = {.outer = emitter->guard};
        struct position inner = *position;
        inner.at[axis] = index_affine(&emitter->writer, position->at[axis], 1, -start);
        if (narrow_guard(emitter, &guard, inner.at[axis], 0, node->inputs[i]->type.dims[axis]))
            result = guarded_value(emitter, guard, node->inputs[i], &inner, node->type.dtype, result);
    }
    return result;
}

static size_t check_number(struct checks *checks, const char *message)
{
    for (size_t i = 0; i < checks->messages.count; i++)
        if (!strcmp(checks->messages.items[i], message))
            return i;
    LIST_PUSH(checks->messages, message);
    return checks->messages.count - 1;
}

void report_unless(struct emitter *emitter, struct value holds, struct value active, const char *message)
{
    statement(&emitter->writer, both(holds, active), "if (!%s && %s) *%s = %zu;", holds.text,
              active.text ? active.text : "1",
              operand_name(emitter, (struct kernel_operand){OPERAND_STATUS, NULL, true, 4}),
              check_number(emitter->context->checks, message) + 1);
}

/* An index outside [0, size) is reported, and 0 is used in its place. */
static const struct index *checked_index(struct emitter *emitter, const struct node *node, struct value index,
                                         int64_t size, const struct position *in_indices)
{
    struct writer *writer = &emitter->writer;
    struct value valid = define(writer, "int", index, "(u64)(i64)%s < %lldu", index.text, (long long)size);
    struct value active = emitter->guard ? emitter->guard->holds : (struct value){0};
    report_unless(emitter, valid, in_live_row(emitter, node->inputs[1], in_indices, active),
                  index_error_message(node, emitter->context->arena));
    return index_variable(writer, define(writer, "int", valid, "%s ? (int)%s : 0", valid.text, index.text),
                          size);
}

static struct value gather_value(struct emitter *emitter, const struct node *node,
                                 const struct position *position)
{
    const struct node *table = node->inputs[0], *indices = node->inputs[1];
    int axis = (int)node->attributes.axis, n_indexed = indices->type.rank;
    struct position in_indices = {0}, in_table = {0};
    for (int i = 0; i < n_indexed; i++)
        in_indices.at[i] = position->at[axis + i];
    for (int i = 0; i < table->type.rank; i++)
        in_table.at[i] = i < axis ? position->at[i] : i > axis ? position->at[i + n_indexed - 1] : NULL;
    struct value index = node_value(emitter, indices, &in_indices);
    int64_t size = table->type.dims[axis];
    in_table.at[axis] =
        has_valid_indices(node) && !indices->live.rows
            ? index_variable(&emitter->writer, define(&emitter->writer, "int", index, "(int)%s", index.text),
                             size)
            : checked_index(emitter, node, index, size, &in_indices);
    return node_value(emitter, table, &in_table);
}

static struct value random_value(struct emitter *emitter, const struct node *node,
                                 const struct position *position)
{
    struct writer *writer = &emitter->writer;
    const struct index *flat = index_constant(writer, 0);
    for (int axis = 0; axis < node->type.rank; axis++)
        flat = index_add(writer, position->at[axis], flat, node->type.dims[axis]);
    struct value key = node_value(emitter, node->inputs[0], &(struct position){0}),
                 place = index_value(writer, flat);
    key = define(writer, "u64", key, "random_bits(%s, %lld)", key.text, (long long)node->attributes.axis);
    return define(writer, "float", both(key, place), "random_element(%s, %s)", key.text, place.text);
}

/* As in a softmax of 16-bit scores. Their rounding far exceeds a quick exponential's error, and with the
 * exact one a long row is bound by arithmetic instead of by memory. */
static bool is_exp_of_narrow_difference(const struct node *node)
{
    if (node->op != OP_EXP || node->type.dtype != DTYPE_F32 || node->inputs[0]->op != OP_SUB)
        return false;
    for (node = node->inputs[0]; node->op == OP_SUB;)
        node = node->inputs[0];
    return dtype_is_half(node->type.dtype);
}

static struct value compute(struct emitter *emitter, const struct node *node, const struct position *position)
{
    struct writer *writer = &emitter->writer;
    struct value held = emitter->held ? emitter->held(emitter, node, position) : (struct value){0};
    if (held.text)
        return held;
    if (node_class(node) == CLASS_VIEW) {
        struct position inner = view_position(writer, node, position);
        return node_value(emitter, node->inputs[0], &inner);
    }
    if (node_class(node) == CLASS_ELEMENTWISE) {
        struct value operands[3] = {0};
        for (int i = 0; i < node->n_inputs; i++) {
            struct position inner = broadcast_position(writer, node->inputs[i], position);
            operands[i] = node_value(emitter, node->inputs[i], &inner);
        }
        if (writer->only_loads)
            return operands[0];
        return is_exp_of_narrow_difference(node)
                   ? define(writer, "float", operands[0], "flushed_exp(%s)", operands[0].text)
                   : elementwise_value(writer, node, operands);
    }
    switch (node->op) {
    case OP_IOTA: {
        struct value index = index_value(writer, position->at[node->attributes.axis]);
        return wrapped(writer, node, define(writer, compute_type(node->type.dtype), index, "%s", index.text));
    }
    case OP_RANDOM: return random_value(emitter, node, position);
    case OP_PAD: return pad_value(emitter, node, position);
    case OP_CONCAT: return concat_value(emitter, node, position);
    case OP_GATHER: return gather_value(emitter, node, position);
    default: return loop_value(emitter, node, position);
    }
}

struct key {
    const struct node *node;
    struct position position;
    const char *guard;
};

static void remember(struct emitter *emitter, const struct key *key, struct value value)
{
    *map_slot(&emitter->values, key, sizeof *key) = arena_copy(&emitter->writer.arena, &value, sizeof value);
}

void set_reduction_value(struct emitter *emitter, const struct node *node, struct value value)
{
    remember(emitter, &(struct key){node}, value);
}

void set_node_value(struct emitter *emitter, const struct node *node, const struct position *position,
                    struct value value)
{
    remember(emitter, &(struct key){node, broadcast_position(&emitter->writer, node, position)}, value);
}

static bool is_reread(const struct emitter *emitter, const struct node *node)
{
    const struct member *member = emitter->group->members.items;
    while (member->node != node)
        member++;
    return !member->kept_only && member->phase < emitter->rereads_before;
}

struct value node_value(struct emitter *emitter, const struct node *node, const struct position *position)
{
    const struct fusion *fusion = emitter->context->fusion;
    if (is_literal(node))
        return constant_literal(&emitter->writer, node);
    bool own = fusion->group_of[node->id] >= 0 &&
               &fusion->groups.items[fusion->group_of[node->id]] == emitter->group;
    struct key key = {node};
    if (!own || !is_parallel_reduction(node))
        key.position = broadcast_position(&emitter->writer, node, position);
    /* What was computed under a wider guard serves here too. */
    for (const struct guard *guard = emitter->guard;; guard = guard->outer) {
        key.guard = guard ? guard->holds.text : NULL;
        const struct value *known = map_get(&emitter->values, &key, sizeof key);
        if (known && !(known->scope && known->scope->closed))
            return *known;
        if (!guard)
            break;
    }
    struct value value = fusion->stored[node->id] && (!own || is_reread(emitter, node))
                             ? load(emitter, node, &key.position)
                             : compute(emitter, node, &key.position);
    key.guard = emitter->guard ? emitter->guard->holds.text : NULL;
    remember(emitter, &key, value);
    return value;
}
