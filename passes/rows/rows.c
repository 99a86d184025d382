/* Walks the two graphs side by side. They must be equal but for one axis of some nodes, which grows with the
 * batch, and each operation must carry that axis from its operands to its result without mixing along it:
 *
 *     x [8, 5, 16]  ->  reshape [40, 16]  ->  matmul [40, 4]      rows on axis 0, with 1, 5 and 5 entries
 * each
 */
#include "passes/rows/rows.h"

#include "ir/recurrence.h"
#include "passes/rows/pattern.h"

#include <stdlib.h>
#include <string.h>

/* Entry i of the axis belongs to row i / span % rows. */
struct row_axis {
    int axis;
    int64_t span;
    struct row_pattern pattern;
    bool is_static;   /* it depends on no input, and can be evaluated */
    bool needs_value; /* it is static, and only its value can show what the fields above are */
};

struct proof {
    struct batched_graph model, witness;
    struct row_axis *found;    /* by node id */
    const struct node **twins; /* likewise: the witness's node in the same place, or NULL */
};

static const char *const differs = "changes with the batch size";
static const char *const mixes = "may mix the rows";
static const char *const positional = "depends on a row's position";

/* False unless the types differ in at most one axis, and there as the batch sizes do. */
static bool find_batch_axis(const struct proof *proof, const struct type *type, const struct type *other,
                            int *found)
{
    *found = NO_AXIS;
    for (int axis = 0; axis < type->rank; axis++) {
        int64_t size = type->dims[axis], other_size = other->dims[axis];
        if (size == other_size)
            continue;
        if (*found != NO_AXIS || size % proof->model.rows ||
            size / proof->model.rows * proof->witness.rows != other_size)
            return false;
        *found = axis;
    }
    return type->rank == other->rank && type->dtype == other->dtype;
}

static bool scales_to(const struct proof *proof, const struct node *node, const struct node *twin)
{
    return find_batch_axis(proof, &node->type, &twin->type, &(int){0});
}

/* The builders leave out a reshape or a broadcast that changes nothing, as some do for a single row. */
static bool is_left_out(const struct proof *proof, const struct node *node, const struct node *twin)
{
    return proof->witness.rows == 1 && (node->op == OP_RESHAPE || node->op == OP_BROADCAST) &&
           scales_to(proof, node->inputs[0], twin) &&
           !(twin->op == node->op && scales_to(proof, node->inputs[0], twin->inputs[0]));
}

/* They also take a batch of one matrix, on the right of a matmul, for a plain matrix. */
static const struct node *twin_operand(const struct node *node, const struct node *twin, int index)
{
    const struct node *operand = twin->inputs[index];
    if (node->op != OP_MATMUL || operand->op != OP_RESHAPE || operand->type.rank != 2 ||
        node->inputs[index]->type.rank == 2)
        return operand;
    const struct type *batch = &operand->inputs[0]->type;
    bool is_one = batch->rank > 2 &&
                  !memcmp(batch->dims + batch->rank - 2, operand->type.dims, 2 * sizeof *batch->dims);
    return is_one ? operand->inputs[0] : operand;
}

static void pair(const struct proof *proof, const struct node *node, const struct node *twin)
{
    if (!proof->twins[node->id])
        proof->twins[node->id] = twin;
}

/* From the outputs down, as far as the operations agree. This only proposes: same_operation checks. */
static void find_twins(const struct proof *proof)
{
    const struct graph *graph = proof->model.graph, *witness = proof->witness.graph;
    for (size_t i = 0; i < graph->inputs.count; i++)
        pair(proof, graph->inputs.items[i], witness->inputs.items[i]);
    for (size_t i = 0; i < graph->outputs.count; i++)
        pair(proof, graph->outputs.items[i].node, witness->outputs.items[i].node);
    for (size_t id = graph->nodes.count; id-- > 0;) {
        const struct node *node = graph->nodes.items[id], *twin = proof->twins[id];
        if (twin && is_left_out(proof, node, twin))
            pair(proof, node->inputs[0], twin);
        else if (twin && twin->op == node->op && twin->n_inputs == node->n_inputs)
            for (int i = 0; i < node->n_inputs; i++)
                pair(proof, node->inputs[i], twin_operand(node, twin, i));
    }
}

/* A weight is known by its name, and a literal only by its value. */
static bool same_operation(const struct proof *proof, const struct node *node, int axis)
{
    const struct node *twin = proof->twins[node->id];
    if (is_left_out(proof, node, twin))
        return proof->twins[node->inputs[0]->id] == twin;
    if (node->op != twin->op || node->n_inputs != twin->n_inputs)
        return false;
    for (int i = 0; i < node->n_inputs; i++)
        if (proof->twins[node->inputs[i]->id] != twin_operand(node, twin, i))
            return false;
    if (node->op == OP_CONSTANT || node->op == OP_STATE)
        return axis == NO_AXIS && node_needs_name(node) && node_needs_name(twin) &&
               !strcmp(node->name, twin->name);
    /* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison,cert-*): equal attributes are equal bytes */
    return !memcmp(&node->attributes, &twin->attributes, sizeof node->attributes);
}

static int64_t elements_after(const struct type *type, int axis)
{
    int64_t count = 1;
    while (++axis < type->rank)
        count *= type->dims[axis];
    return count;
}

static int through_gather(const struct node *node, int index, int axis)
{
    int at = (int)node->attributes.axis;
    if (index == 1)
        return at + axis;
    return axis == at ? NO_AXIS : axis < at ? axis : axis + node->inputs[1]->type.rank - 1;
}

static int through_matmul(const struct node *node, int index, int axis)
{
    int rank = node->inputs[index]->type.rank, summed = index == 0 ? rank - 1 : rank - 2;
    return node->n_inputs > 2 || axis == summed ? NO_AXIS : axis + node->type.rank - rank;
}

static int through_transpose(const struct node *node, int axis)
{
    int result = 0;
    while (node->attributes.transpose.axes[result] != axis)
        result++;
    return result;
}

/* Whether an operation that keeps its operands' axes treats this one's entries apart and alike. */
static bool keeps_apart(const struct node *node, int axis)
{
    const union attributes *attributes = &node->attributes;
    const struct window_attributes *window = &attributes->window;
    switch (node->op) {
    case OP_BROADCAST: return true;
    case OP_SLICE: return !attributes->slice.start[axis] && attributes->slice.step[axis] == 1;
    case OP_PAD: return !attributes->pad.before[axis] && !attributes->pad.after[axis];
    case OP_CONCAT:
    case OP_CUMSUM:
    case OP_SOFTMAX:
    case OP_LOG_SOFTMAX: return axis != attributes->axis;
    case OP_SCATTER_REDUCE: return axis != 1;
    case OP_ARGSORT: return axis != node->type.rank - 1;
    case OP_NORMALIZE: return !(attributes->normalize.axes >> axis & 1);
    case OP_WINDOW_SUM:
    case OP_WINDOW_MAX:
    case OP_WINDOW_ARGMAX:
        return window->size[axis] == 1 && window->stride[axis] == 1 && !window->before[axis] &&
               !window->after[axis];
    default:
        return node_class(node) == CLASS_ELEMENTWISE ||
               (op_table[node->op].attributes == ATTRIBUTES_REDUCE && !(attributes->reduce.axes >> axis & 1));
    }
}

/* The result's axis that an operand's axis becomes, entry by entry, or NO_AXIS. */
static int result_axis(const struct node *node, int index, int axis)
{
    switch (node->op) {
    case OP_TRANSPOSE: return through_transpose(node, axis);
    case OP_RECURRENT: return axis == 1 && recurrence_has_rows(node, index) ? 2 : NO_AXIS;
    case OP_GATHER: return through_gather(node, index, axis);
    case OP_MATMUL: return through_matmul(node, index, axis);
    case OP_CONV:
    case OP_CONV_DATA: return index == 0 && axis == 0 ? 0 : NO_AXIS;
    case OP_ATTENTION:
        axis += node->type.rank - node->inputs[index]->type.rank; /* a bias may lack leading axes */
        return axis < 2 ? axis : NO_AXIS;
    default: return keeps_apart(node, axis) ? axis : NO_AXIS;
    }
}

/* The span that an operand's rows have on `axis` of the result; 0 if they do not arrive there. */
static int64_t carried_span(const struct proof *proof, const struct node *node, int index, int axis)
{
    const struct type *operand = &node->inputs[index]->type;
    struct row_axis from = proof->found[node->inputs[index]->id];
    if (axis == NO_AXIS)
        return 0;
    if (node->op != OP_RESHAPE)
        return result_axis(node, index, from.axis) == axis &&
                       operand->dims[from.axis] == node->type.dims[axis]
                   ? from.span
                   : 0;
    int64_t stride = from.span * elements_after(operand, from.axis),
            after = elements_after(&node->type, axis);
    return after && stride && stride % after == 0 &&
                   node->type.dims[axis] % (stride / after * proof->model.rows) == 0
               ? stride / after
               : 0;
}

/* An index with a step is the start of its own row in a flat table, plus a place within it. */
static bool stays_in_its_row(const struct proof *proof, const struct node *node)
{
    if (node->op != OP_GATHER)
        return false;
    struct row_axis table = proof->found[node->inputs[0]->id];
    struct row_pattern index = proof->found[node->inputs[1]->id].pattern;
    return table.axis == node->attributes.axis && !table.pattern.step &&
           table.span * proof->model.rows == node->inputs[0]->type.dims[table.axis] && index.is_bounded &&
           index.step == table.span && index.most < table.span;
}

static bool settle(const struct proof *proof, const struct node *node)
{
    struct row_axis *own = &proof->found[node->id];
    const struct node *twin = proof->twins[node->id];
    if (!twin || !find_batch_axis(proof, &node->type, &twin->type, &own->axis) ||
        !find_row_pattern(proof->model, node, proof->witness, twin, own->axis, &own->pattern))
        return false;
    own->span = own->axis == NO_AXIS ? 0 : node->type.dims[own->axis] / proof->model.rows;
    own->needs_value = false;
    return true;
}

/* Follows the sums and products that make such an index. */
static bool combine_patterns(const struct proof *proof, const struct node *node, struct row_pattern *result)
{
    if ((node->op != OP_ADD && node->op != OP_MUL) || node->type.dtype != DTYPE_I64)
        return false;
    struct row_pattern a = proof->found[node->inputs[0]->id].pattern,
                       b = proof->found[node->inputs[1]->id].pattern;
    if (!a.is_bounded || !b.is_bounded || (node->op == OP_MUL && (b.step || b.least != b.most)))
        return false;
    *result = node->op == OP_ADD
                  ? (struct row_pattern){a.step + b.step, true, a.least + b.least, a.most + b.most}
                  : (struct row_pattern){a.step * b.most, true, a.least * b.most, a.most * b.most};
    return result->step <= MAX_ELEMENTS && result->most <= MAX_ELEMENTS;
}

static const char *follow_patterns(const struct proof *proof, const struct node *node)
{
    struct row_pattern *own = &proof->found[node->id].pattern;
    bool has_step = false;
    for (int i = 0; i < node->n_inputs; i++)
        has_step |= proof->found[node->inputs[i]->id].pattern.step != 0;
    if (has_step)
        return stays_in_its_row(proof, node) || combine_patterns(proof, node, own) ? NULL : positional;
    if (node->op == OP_ARGSORT)
        *own = (struct row_pattern){0, true, 0, node->inputs[0]->type.dims[node->type.rank - 1] - 1};
    if (node->op == OP_TRANSPOSE || (node->op == OP_CAST && node->type.dtype == DTYPE_I64))
        *own = proof->found[node->inputs[0]->id].pattern;
    if (node->op == OP_GATHER && node->inputs[0]->op == OP_IOTA) { /* the way in which an index is checked */
        const struct node *positions = node->inputs[0];
        *own = (struct row_pattern){0, true, 0, positions->type.dims[positions->attributes.axis] - 1};
    }
    return NULL;
}

static const char *follow_axis(const struct proof *proof, const struct node *node)
{
    struct row_axis *own = &proof->found[node->id];
    for (int i = stays_in_its_row(proof, node) ? 1 : 0; i < node->n_inputs; i++) {
        if (proof->found[node->inputs[i]->id].axis == NO_AXIS)
            continue;
        int64_t span = carried_span(proof, node, i, own->axis);
        if (!span || (own->span && own->span != span))
            return mixes;
        own->span = span;
    }
    if (own->axis == NO_AXIS || own->span)
        return NULL;
    own->span = node->type.dims[own->axis] / proof->model.rows;
    if (node->op == OP_INPUT)
        return own->axis == 0 && own->span == 1 ? NULL : "does not have the batch as its first axis";
    return node->op == OP_BROADCAST ? NULL : positional;
}

/* Static integers wait for their values, which give bounds. Other static nodes do so only when their form is
 * not enough, so that weights are never evaluated, nor a mask that is repeated for every row. A node that is
 * not static and has no twin lies below one that differs, which is the one to blame. */
static const char *follow_rows(const struct proof *proof, const struct node *node,
                               const struct node **culprit)
{
    const struct node *twin = proof->twins[node->id];
    struct row_axis *own = &proof->found[node->id];
    own->is_static =
        node_class(node) != CLASS_LEAF || (node->op == OP_CONSTANT && node->attributes.constant.value.data);
    own->needs_value = node->type.dtype == DTYPE_I64 || !twin;
    for (int i = 0; i < node->n_inputs; i++) {
        own->is_static &= proof->found[node->inputs[i]->id].is_static;
        own->needs_value |= proof->found[node->inputs[i]->id].needs_value && node->op != OP_BROADCAST;
    }
    if ((own->needs_value &= own->is_static) || !twin)
        return NULL;
    for (int i = 0; i < node->n_inputs; i++) {
        *culprit = node->inputs[i];
        if (proof->found[(*culprit)->id].needs_value && !settle(proof, *culprit)) {
            own->needs_value = own->is_static;
            return own->is_static ? NULL : "changes with the batch size or with a row's position";
        }
    }
    *culprit = node;
    bool same = find_batch_axis(proof, &node->type, &twin->type, &own->axis) &&
                same_operation(proof, node, own->axis);
    const char *obstacle = same ? follow_patterns(proof, node) : differs;
    obstacle = obstacle ? obstacle : follow_axis(proof, node);
    own->needs_value = obstacle && own->is_static;
    return own->is_static ? NULL : obstacle;
}

static const char *describe(const struct node *node, const char *obstacle, struct arena *arena)
{
    const struct layer *layer = node->layer;
    struct location where = layer->location;
    if (node->name)
        return arena_format(arena, "'%s' %s", node->name, obstacle);
    const char *kind = layer->kind && *layer->kind ? layer->kind : op_table[node->op].name;
    if (where.file && where.line)
        return arena_format(arena, "%s at %s:%d %s", kind, where.file->path, where.line, obstacle);
    return arena_format(arena, "%s '%s' %s", kind, layer->name ? layer->name : "", obstacle);
}

static const char *check_ports(const struct proof *proof, bool *has_rows, struct arena *arena)
{
    const struct graph *graph = proof->model.graph, *witness = proof->witness.graph;
    for (size_t i = 0; i < graph->inputs.count; i++)
        *has_rows++ = proof->found[graph->inputs.items[i]->id].axis != NO_AXIS;
    for (size_t i = 0; i < graph->outputs.count; i++) {
        const struct graph_output *output = &graph->outputs.items[i];
        const struct row_axis *rows = &proof->found[output->node->id];
        if (proof->twins[output->node->id] != witness->outputs.items[i].node ||
            (rows->needs_value && !settle(proof, output->node)))
            return describe(output->node, differs, arena);
        if (rows->pattern.step)
            return describe(output->node, positional, arena);
        *has_rows++ = rows->axis != NO_AXIS;
        if (rows->axis != NO_AXIS &&
            (rows->axis != 0 || rows->span * proof->model.rows != output->node->type.dims[0]))
            return arena_format(arena, "output '%s' does not have the batch first", output->name);
    }
    return NULL;
}

static bool same_ports(const struct graph *graph, const struct graph *witness)
{
    bool same =
        graph->inputs.count == witness->inputs.count && graph->outputs.count == witness->outputs.count;
    for (size_t i = 0; same && i < graph->inputs.count; i++)
        same = !strcmp(graph->inputs.items[i]->name, witness->inputs.items[i]->name);
    for (size_t i = 0; same && i < graph->outputs.count; i++)
        same = !strcmp(graph->outputs.items[i].name, witness->outputs.items[i].name);
    return same;
}

static const char *prove(const struct proof *proof, bool *has_rows, struct arena *arena)
{
    if (!same_ports(proof->model.graph, proof->witness.graph))
        return "the model's inputs or outputs change with the batch size";
    find_twins(proof);
    FOR_NODES (node, proof->model.graph) {
        const struct node *culprit = node;
        const char *obstacle = follow_rows(proof, node, &culprit);
        if (obstacle)
            return describe(culprit, obstacle, arena);
    }
    return check_ports(proof, has_rows, arena);
}

const char *prove_rows_independent(struct batched_graph model, struct batched_graph witness, bool *has_rows,
                                   struct arena *arena)
{
    struct graph *graph = graph_clone(model.graph);
    graph_remove_dead(graph);
    struct proof proof = {{graph, model.rows},
                          witness,
                          allocate(graph->nodes.count, sizeof *proof.found),
                          allocate(graph->nodes.count, sizeof(struct node *))};
    const char *obstacle = prove(&proof, has_rows, arena);
    free(proof.found);
    free(proof.twins);
    graph_destroy(graph);
    return obstacle;
}
