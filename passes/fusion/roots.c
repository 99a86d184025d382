#include "passes/fusion/roots.h"

#include "passes/fusion/matvec.h"
#include "passes/rewrite.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { LONGEST_SERIAL_REDUCTION = 8, LARGEST_EXPRESSION = 160, MOST_NESTED_STEPS = 64 };

struct visit {
    int stamp, source;
    unsigned axes;
};

bool is_parallel_reduction(const struct node *node)
{
    return node_class(node) == CLASS_REDUCE &&
           type_count(&node->inputs[0]->type) > LONGEST_SERIAL_REDUCTION * type_count(&node->type);
}

bool is_literal(const struct node *node)
{
    return is_fixed_constant(node) && type_count(&node->type) == 1;
}

static struct type squeeze(const struct type *type)
{
    struct type squeezed = {type->dtype};
    for (int axis = 0; axis < type->rank; axis++)
        if (type->dims[axis] != 1)
            squeezed.dims[squeezed.rank++] = type->dims[axis];
    return squeezed;
}

const struct node *walked_by(const struct node *root)
{
    return is_parallel_reduction(root) ? root->inputs[0] : root->op == OP_PUT ? root->inputs[1] : root;
}

struct type space_of(const struct node *root)
{
    return squeeze(&walked_by(root)->type);
}

unsigned squeeze_axes(const struct type *type, int64_t axes)
{
    unsigned squeezed = 0;
    for (int axis = 0, at = 0; axis < type->rank; axis++)
        if (type->dims[axis] != 1)
            squeezed |= (unsigned)(axes >> axis & 1) << at++;
    return squeezed;
}

/* How many elements of an operand one element of the node fetches. */
static double fetches(const struct node *node)
{
    double count = 1;
    if (node_class(node) == CLASS_CONTRACTION)
        return node_flops(node) / 2 / (double)type_count(&node->type);
    if (node_class(node) == CLASS_REDUCE)
        return (double)type_count(&node->inputs[0]->type) / (double)type_count(&node->type);
    if (node->op == OP_SEARCH)
        return 1 + log2((double)node->inputs[0]->type.dims[1]);
    if (node->op == OP_SEGMENT_REDUCE) /* on average, and a loop in any case */
        return MAX(2, (double)node->inputs[0]->type.dims[0] / (double)node->type.dims[0]);
    if (node->op == OP_CUMSUM)
        return (double)node->type.dims[node->attributes.axis];
    for (int axis = 0; node_class(node) == CLASS_WINDOW && axis < node->type.rank; axis++)
        count *= (double)(node->op == OP_WINDOW_SPREAD ? divide_up(node->attributes.window.size[axis],
                                                                   node->attributes.window.stride[axis])
                                                       : node->attributes.window.size[axis]);
    return count;
}

static bool reads_again(const struct node *node, const struct node *operand)
{
    if (is_cache_attention(node)) /* a block computes its queries once */
        return false;
    if (node->op == OP_RANDOM || node->op == OP_PAD || node->op == OP_CONCAT || node->op == OP_PUT)
        return false;
    return fetches(node) * (double)type_count(&node->type) > 1.2 * (double)type_count(&operand->type);
}

static void raise_role(struct roots *roots, const struct node *node, enum role role)
{
    node = node_under_views(node);
    if (role != ROLE_SHARED || !roots->recomputed[node->id])
        roots->roles[node->id] = MAX(roots->roles[node->id], role);
}

static void mark_uses(const struct node *node, const struct pass_context *context, bool fusing,
                      struct roots *roots)
{
    bool in_memory = runs_alone(node) || node->op == OP_RESULT || node->in_place;
    if (in_memory || node_class(node) == CLASS_LEAF || node->op == OP_CHECK || node->op == OP_PUT ||
        (!fusing && node_class(node) != CLASS_VIEW))
        raise_role(roots, node, ROLE_IN_MEMORY);
    if (is_parallel_reduction(node) || is_tiled_depthwise(node) || has_decoding_kernel(node) ||
        (node->op == OP_CONCAT && node->n_inputs >= CONCAT_PARTS))
        raise_role(roots, node, ROLE_ROOT);
    if (node->n_users > 1 || node->op == OP_WINDOW_ARGMAX)
        raise_role(roots, node, ROLE_SHARED);
    for (int i = 0; i < node->n_inputs; i++) {
        const struct node *operand = node->inputs[i];
        if (in_memory || (context->eager && operand->layer != node->layer))
            raise_role(roots, operand, ROLE_IN_MEMORY);
        else if (is_tiled_depthwise(node)) /* its tiles overlap, and would repeat the operand's work */
            raise_role(roots, operand, ROLE_ROOT);
        else if (reads_again(node, operand))
            raise_role(roots, operand, ROLE_SHARED);
    }
}

/* The size of the node's code, counted in additions. A sine includes its range reduction. */
static int operations_in(const struct node *node)
{
    return node->op == OP_SIN || node->op == OP_COS ? 20
           : node->op == OP_RANDOM                  ? 10
                                                    : node_class(node) != CLASS_VIEW;
}

/* Bounds the code generator's work and recursion, counting a node once for each way to reach it. */
static void cut_large_expressions(const struct graph *graph, struct roots *roots)
{
    int *sizes = allocate(graph->nodes.count, sizeof *sizes);
    FOR_NODES (node, graph) {
        int size = MAX(operations_in(node), 1);
        for (int i = 0; i < node->n_inputs; i++)
            size += sizes[node->inputs[i]->id];
        if (size > LARGEST_EXPRESSION)
            roots->roles[node->id] = MAX(roots->roles[node->id], ROLE_ROOT);
        sizes[node->id] = roots->roles[node->id] == ROLE_INLINE ? size : 0;
    }
    free(sizes);
}

/* Loops inside loops multiply, as in a pyramid of pools: few threads would be left with all of the work, and
 * the unrolled code would take minutes to compile. */
static void cut_nested_loops(const struct graph *graph, struct roots *roots)
{
    double *steps = allocate(graph->nodes.count, sizeof *steps); /* for one element, by node */
    FOR_NODES (node, graph) {
        double own = is_parallel_reduction(node) || !type_count(&node->type) ? 1 : fetches(node), inner = 1;
        for (int i = 0; i < node->n_inputs; i++) {
            const struct node *operand = node_under_views(node->inputs[i]);
            if (roots->roles[operand->id] != ROLE_INLINE || steps[operand->id] <= 1)
                continue;
            if (own > 1 && own * steps[operand->id] > MOST_NESTED_STEPS)
                raise_role(roots, operand, ROLE_ROOT);
            else
                inner = MAX(inner, steps[operand->id]);
        }
        steps[node->id] = own * inner;
    }
    free(steps);
}

bool *find_table_readers(const struct graph *graph)
{
    bool *is_table = allocate(graph->nodes.count, sizeof *is_table),
         *reads = allocate(graph->nodes.count, sizeof *reads);
    FOR_NODES (node, graph)
        if (node->op == OP_PUT)
            is_table[node->inputs[0]->id] = true;
    FOR_NODES (node, graph)
        for (int i = 0; node_class(node) != CLASS_VIEW && i < node->n_inputs; i++)
            reads[node->id] |= is_table[node_under_views(node->inputs[i])->id];
    free(is_table);
    return reads;
}

void choose_roots(const struct graph *graph, const struct pass_context *context, struct roots *roots)
{
    bool fusing = pass_enabled(context, "fuse");
    memset(roots->roles, 0, graph->nodes.count * sizeof *roots->roles);
    bool *reads_table = find_table_readers(graph);
    FOR_NODES (node, graph) {
        mark_uses(node, context, fusing, roots);
        if (reads_table[node->id]) /* computed later, it would see the put's values */
            raise_role(roots, node, ROLE_IN_MEMORY);
    }
    free(reads_table);
    for (size_t i = 0; i < graph->outputs.count; i++)
        raise_role(roots, graph->outputs.items[i].node, ROLE_IN_MEMORY);
    cut_nested_loops(graph, roots);
    cut_large_expressions(graph, roots);
    FOR_NODES (node, graph)
        if (is_matvec(node))
            inline_matvec_operands(node, roots);
}

/* The axes of the reader's space that the operand runs along, given those of the node. */
static unsigned operand_axes(const struct node *node, const struct node *operand, unsigned axes)
{
    if (axes == UNALIGNED)
        return UNALIGNED;
    if (node->op == OP_RESHAPE) {
        struct type a = squeeze(&node->type), b = squeeze(&operand->type);
        return type_same_shape(&a, &b) ? axes : UNALIGNED;
    }
    if (node->op == OP_PUT && operand != node->inputs[0])
        node = node->inputs[1];
    else if (node_class(node) != CLASS_ELEMENTWISE && node->op != OP_BROADCAST)
        return UNALIGNED;
    unsigned result = 0;
    for (int axis = 0; axis < operand->type.rank; axis++)
        if (node->type.dims[axis] != 1) {
            result |= operand->type.dims[axis] != 1 ? axes & -axes : 0;
            axes &= axes - 1;
        }
    return result;
}

static void read_operands(struct roots *roots, const struct node *node, unsigned axes, double evaluations,
                          struct expression *expression);

static void read_node(struct roots *roots, const struct node *node, unsigned axes, double evaluations,
                      struct expression *expression)
{
    struct visit *visit = &roots->visits[node->id];
    bool seen = visit->stamp == roots->stamp;
    axes = node->op == OP_PUT ? UNALIGNED : axes; /* its threads write other places than their own */
    if (is_literal(node) || (seen && (visit->axes == axes || visit->axes == UNALIGNED)))
        return;
    visit->stamp = roots->stamp;
    visit->axes = seen ? UNALIGNED : axes;
    if (roots->roles[node->id] == ROLE_INLINE) {
        read_operands(roots, node, visit->axes, evaluations, expression);
    } else if (seen) {
        expression->sources.items[visit->source].axes = UNALIGNED;
        expression->sources.items[visit->source].evaluations += evaluations;
    } else {
        visit->source = (int)expression->sources.count;
        LIST_PUSH(expression->sources, (struct source){node, axes, evaluations});
    }
}

static void read_operands(struct roots *roots, const struct node *node, unsigned axes, double evaluations,
                          struct expression *expression)
{
    expression->n_operations += operations_in(node);
    expression->loops |= fetches(node) > 1;
    expression->looks_up |= node->op == OP_GATHER;
    for (int i = 0; i < node->n_inputs; i++)
        read_node(roots, node->inputs[i], operand_axes(node, node->inputs[i], axes),
                  evaluations * fetches(node), expression);
}

struct expression read_expression(struct roots *roots, const struct node *root)
{
    struct expression expression = {0};
    struct type space = space_of(root);
    unsigned all = (1u << space.rank) - 1;
    roots->stamp++;
    if (is_parallel_reduction(root))
        read_node(roots, root->inputs[0], all, (double)type_count(&space), &expression);
    else
        read_operands(roots, root, all, (double)type_count(&space), &expression);
    return expression;
}

void roots_create(size_t count, struct roots *roots)
{
    *roots = (struct roots){allocate(count, sizeof(enum role)), allocate(count, sizeof(bool)),
                            allocate(count, sizeof(struct visit))};
}

void roots_release(struct roots *roots)
{
    free(roots->roles);
    free(roots->recomputed);
    free(roots->visits);
}
