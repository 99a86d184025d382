/* A member joins a matrix-vector kernel if each of its elements can be computed by one block. The block holds
 * two runs of columns at a distance that the members choose: half a head for a rotary embedding, or half the
 * columns for a gated MLP. Whether that is enough is found by following every element back through the
 * member's expression. */
#include "passes/fusion/matvec.h"

#include <stdlib.h>

enum { RUN = MATVEC_TILE / 2, MOST_VISITS = 256 };
/* Each block repeats the norm. */
enum { LARGEST_INLINE_NORM = 1 << 14, MOST_NORM_NODES = 48 };

int64_t matmul_rows(const struct node *matmul)
{
    return type_count(&matmul->type) / matmul->type.dims[matmul->type.rank - 1];
}

enum dtype matvec_math(const struct node *matvec)
{
    return matvec->math == PRECISION_FP16   ? DTYPE_F16
           : matvec->math == PRECISION_BF16 ? DTYPE_BF16
                                            : DTYPE_F32;
}

int64_t matvec_partner(const struct group *group)
{
    for (size_t i = 0; i < group->members.count; i++)
        if (group->members.items[i].partner)
            return group->members.items[i].partner;
    return RUN;
}

/* The nodes that only x reads, users first. */
struct prologue {
    const struct node *x, *nodes[MOST_NORM_NODES];
    const struct roots *roots;
    int count;
};

static bool reduces_rows(const struct node *node, const struct type *x)
{
    const struct type *operand = &node->inputs[0]->type;
    return node_class(node) == CLASS_REDUCE && node->type.dtype == DTYPE_F32 &&
           node->attributes.reduce.axes == 1 << (operand->rank - 1) && type_count(operand) == type_count(x) &&
           operand->dims[operand->rank - 1] == x->dims[x->rank - 1];
}

static bool is_owned(const struct prologue *prologue, const struct node *node)
{
    int uses = node == prologue->x;
    for (int i = 0; i < prologue->count; i++) {
        if (prologue->nodes[i] == node)
            return false;
        for (int j = 0; j < prologue->nodes[i]->n_inputs; j++)
            uses += prologue->nodes[i]->inputs[j] == node;
    }
    return uses == node->n_users && prologue->roots->roles[node->id] != ROLE_IN_MEMORY &&
           (node_class(node) == CLASS_ELEMENTWISE || node_class(node) == CLASS_VIEW ||
            reduces_rows(node, &prologue->x->type));
}

static void collect(struct prologue *prologue, const struct node *node)
{
    if (prologue->count == MOST_NORM_NODES || !is_owned(prologue, node))
        return;
    prologue->nodes[prologue->count++] = node;
    for (int i = 0; i < node->n_inputs; i++)
        collect(prologue, node->inputs[i]);
}

static void inline_norm(const struct node *x, struct roots *roots)
{
    struct prologue prologue = {x, .roots = roots};
    collect(&prologue, x);
    bool follows[MOST_NORM_NODES] = {0}; /* a reduction, or is one */
    int n_reductions = 0;
    for (int i = prologue.count; i-- > 0;) {
        const struct node *node = prologue.nodes[i];
        n_reductions += follows[i] = is_parallel_reduction(node);
        for (int later = i + 1; later < prologue.count; later++)
            for (int j = 0; j < node->n_inputs; j++)
                follows[i] |= follows[later] && node->inputs[j] == prologue.nodes[later];
    }
    for (int i = 0; i < prologue.count && n_reductions <= MOST_INLINE_REDUCTIONS; i++)
        if (follows[i])
            roots->roles[prologue.nodes[i]->id] = ROLE_INLINE;
}

void inline_matvec_operands(const struct node *matvec, struct roots *roots)
{
    enum role *weights = &roots->roles[node_under_views(matvec->inputs[1])->id];
    if (*weights != ROLE_IN_MEMORY)
        *weights = ROLE_INLINE;
    if (matmul_rows(matvec) <= MOST_BLOCK_ROWS && type_count(&matvec->inputs[0]->type) <= LARGEST_INLINE_NORM)
        inline_norm(matvec->inputs[0], roots);
}

/* The results that one element reads. Elements go by their numbers in row-major order. */
struct reach {
    const struct node *matvec;
    bool *depends; /* by id, from the matvec's on: the kernel computes the node from its results */
    int64_t results[MOST_VISITS];
    int count, visits;
};

static bool depends(const struct reach *reach, const struct node *node)
{
    return node->id >= reach->matvec->id && reach->depends[node->id - reach->matvec->id];
}

/* The element of an operand that the node's is made from, or -1 if it is not. `before` is where the operand
 * starts in a concatenation. */
static int64_t operand_element(const struct node *node, const struct type *operand, int64_t number,
                               int64_t before)
{
    if (node->op == OP_RESHAPE ||
        (node_class(node) == CLASS_ELEMENTWISE && type_same_shape(operand, &node->type)))
        return number;
    int64_t strides[MAX_RANK], element = 0;
    type_strides(operand, strides);
    for (int axis = operand->rank; axis-- > 0; number /= node->type.dims[axis]) {
        int64_t at = number % node->type.dims[axis], own = axis;
        if (node->op == OP_TRANSPOSE)
            own = node->attributes.transpose.axes[axis];
        else if (node->op == OP_SLICE)
            at = node->attributes.slice.start[axis] + at * node->attributes.slice.step[axis];
        else if (node->op == OP_CONCAT)
            at -= axis == node->attributes.axis ? before : 0;
        else if (operand->dims[axis] == 1)
            at = 0;
        if (at < 0 || at >= operand->dims[own])
            return -1;
        element += at * strides[own];
    }
    return element;
}

static bool follow(struct reach *reach, const struct node *node, int64_t number)
{
    if (!depends(reach, node))
        return true;
    if (++reach->visits > MOST_VISITS)
        return false;
    if (node == reach->matvec) {
        reach->results[reach->count++] = number;
        return true;
    }
    if (node_class(node) != CLASS_ELEMENTWISE && node_class(node) != CLASS_VIEW && node->op != OP_CONCAT)
        return false;
    int64_t before = 0;
    for (int i = 0; i < node->n_inputs; i++) {
        const struct type *operand = &node->inputs[i]->type;
        int64_t element =
            depends(reach, node->inputs[i]) ? operand_element(node, operand, number, before) : -1;
        if (element >= 0 && !follow(reach, node->inputs[i], element))
            return false;
        before += node->op == OP_CONCAT ? operand->dims[node->attributes.axis] : 0;
    }
    return true;
}

static bool follow_element(struct reach *reach, const struct node *root, int64_t number)
{
    reach->count = reach->visits = 0;
    return follow(reach, root, number);
}

static int64_t pair_of(int64_t column, int64_t partner)
{
    return column / partner / 2 * partner + column % partner;
}

/* Clears member->partner if any would do. */
static bool stays_in_tiles(struct reach *reach, const struct node *root, struct member *member)
{
    int64_t rows = matmul_rows(reach->matvec), columns = type_count(&reach->matvec->type) / rows;
    int64_t width = type_count(&root->type) / rows, partner = member->partner;
    bool needs_partner = member->takes_pairs;
    if (partner % RUN || ((partner != RUN || member->takes_pairs) && columns % (2 * partner)) ||
        (member->takes_pairs ? 2 * width : member->first_column + width) > columns)
        return false;
    for (int64_t number = 0; number < rows * width; number++) {
        int64_t row = number / width, own = member->first_column + number % width;
        int64_t tile = (member->takes_pairs ? number % width : pair_of(own, partner)) / RUN;
        if (!follow_element(reach, root, number))
            return false;
        for (int i = 0; i < reach->count; i++) {
            int64_t column = reach->results[i] - row * columns;
            if (column < 0 || column >= columns || pair_of(column, partner) / RUN != tile)
                return false;
            needs_partner |= column != own;
        }
    }
    member->partner = needs_partner ? partner : 0;
    return true;
}

/* The first element shows where the member starts, and how far apart its columns are. */
static bool place_member(struct reach *reach, const struct node *root, int64_t settled, struct member *member)
{
    if (type_count(&root->type) % matmul_rows(reach->matvec) || !follow_element(reach, root, 0) ||
        !reach->count)
        return false;
    int64_t lowest = reach->results[0], highest = lowest;
    for (int i = 1; i < reach->count; i++) {
        lowest = MIN(lowest, reach->results[i]);
        highest = MAX(highest, reach->results[i]);
    }
    for (int takes_pairs = 0; takes_pairs < 2; takes_pairs++) {
        *member = (struct member){member->node, .first_column = lowest, .takes_pairs = takes_pairs,
                                  .partner = settled ? settled : MAX(highest - lowest, RUN)};
        if (stays_in_tiles(reach, root, member))
            return true;
    }
    return false;
}

static void mark_dependents(struct reach *reach, const struct grouping *grouping, int group,
                            const struct node *root)
{
    reach->depends[0] = true;
    for (int id = reach->matvec->id + 1; id <= root->id; id++) {
        const struct node *node = grouping->graph->nodes.items[id];
        bool is_computed = node == root || grouping->roots.roles[id] == ROLE_INLINE ||
                           grouping->fusion->group_of[id] == group;
        for (int i = 0; is_computed && i < node->n_inputs; i++)
            reach->depends[id - reach->matvec->id] |= depends(reach, node->inputs[i]);
    }
}

bool matvec_takes(const struct grouping *grouping, int group, struct member *member)
{
    const struct group *own = &grouping->fusion->groups.items[group];
    struct reach reach = {own->members.items[0].node};
    const struct node *root = member->node;
    if (root->id < reach.matvec->id || grouping->expressions[root->id].loops || grouping->replaces[root->id])
        return false;
    int64_t settled = 0;
    for (size_t i = 0; i < own->members.count; i++)
        settled = MAX(settled, own->members.items[i].partner);
    reach.depends = allocate((size_t)(root->id - reach.matvec->id) + 1, sizeof(bool));
    mark_dependents(&reach, grouping, group, root);
    bool fits = root->op != OP_PUT || !(depends(&reach, root->inputs[0]) || depends(&reach, root->inputs[2]));
    fits = fits && place_member(&reach, walked_by(root), settled, member);
    free(reach.depends);
    return fits;
}
