/* Cross-entropy picks each row's label by comparing it with the class numbers, so that its gradient is
 * pointwise. Over a long row, a sum of that kind would be one more walk for the sake of one term, so the term
 * is computed alone:
 *
 *     sum(where(label == arange(V), x - m, 0))   ->   x[label] - m
 *
 * What comparisons remain are with a 32-bit counter, and load nothing. */
#include "passes/legalize/one_hot.h"

#include "passes/rewrite.h"

/* A shorter row is held in registers, where a further sum costs less than a lookup. */
enum { FEWEST_CLASSES = 4097, DEEPEST_EXPRESSION = 8 };

/* Whether the node is 0, 1, 2 and so on along its last axis, and has no other. */
static bool counts_classes(const struct node *node)
{
    int64_t classes = node->type.rank ? node->type.dims[node->type.rank - 1] : 0;
    if (classes < FEWEST_CLASSES || type_count(&node->type) != classes || dtype_is_float(node->type.dtype))
        return false;
    if (node->op == OP_IOTA)
        return node->attributes.axis == node->type.rank - 1;
    if (!is_fixed_constant(node))
        return false;
    for (int64_t i = 0; i < classes; i++)
        if (tensor_integer_at(&node->attributes.constant.value, i) != i)
            return false;
    return true;
}

/* The labels that a one-hot comparison has for its rows, or NULL. */
static struct node *labels_of(const struct node *node)
{
    for (int side = 0; node->op == OP_EQUAL && side < 2; side++) {
        struct node *labels = node->inputs[side];
        if (labels->type.rank && labels->type.dims[labels->type.rank - 1] == 1 &&
            dtype_size(labels->type.dtype) >= 4 && counts_classes(node->inputs[!side]))
            return labels;
    }
    return NULL;
}

static struct node *is_class(struct graph *graph, struct node *labels, int64_t classes)
{
    struct node *zero = build_integer(graph, labels->type.dtype, 0);
    return build_binary(graph, OP_AND, build_binary(graph, OP_LESS_EQUAL, zero, labels),
                        build_with_scalar(graph, OP_LESS, labels, (double)classes));
}

/* As i32, with `otherwise` for a label that is no class. */
static struct node *narrow_labels(struct graph *graph, struct node *labels, int64_t classes, int otherwise)
{
    return build_where(graph, is_class(graph, labels, classes), build_cast(graph, labels, DTYPE_I32),
                       build_integer(graph, DTYPE_I32, otherwise));
}

static struct node *look_up(struct graph *graph, struct node *x, struct node *labels)
{
    struct type rows = x->type;
    int64_t classes = rows.dims[rows.rank - 1];
    rows.dims[rows.rank - 1] = 1;
    struct node *numbers = build_iota(graph, &(struct type){DTYPE_I32, 1, {type_count(&rows)}}, 0);
    struct node *starts = build_with_scalar(
        graph, OP_MUL, build_reshape(graph, numbers, rows.rank, rows.dims), (double)classes);
    return build_gather(graph, build_reshape(graph, x, 1, (int64_t[]){-1}),
                        build_binary(graph, OP_ADD, starts, labels), 0);
}

/* The element of each row that its label names. The pointwise work is repeated for it, so that no more of it
 * needs to be stored than was. */
static struct node *pick(struct graph *graph, struct node *x, struct node *labels, int depth)
{
    if (!x->type.rank || x->type.dims[x->type.rank - 1] == 1)
        return x;
    if (x->op == OP_BROADCAST)
        return pick(graph, x->inputs[0], labels, depth);
    if (node_class(x) != CLASS_ELEMENTWISE || x->op == OP_CHECK || !depth)
        return look_up(graph, x, labels);
    struct node *operands[3] = {x};
    for (int i = 0; i < x->n_inputs; i++)
        if (!(operands[i] = pick(graph, x->inputs[i], labels, depth - 1)))
            return NULL;
    struct type type = operands[0]->type;
    type.dtype = x->type.dtype;
    struct node *result = rebuild(graph, x, operands, x->n_inputs, NULL, &type);
    if (result)
        result->name = NULL;
    return x->op == OP_CAST ? result : widen(result);
}

static struct node *sum_one_term(struct graph *graph, struct node *node, void *context)
{
    (void)context;
    const struct node *terms = node->op == OP_REDUCE_SUM ? node->inputs[0] : NULL;
    double otherwise = 1;
    if (!terms || terms->op != OP_WHERE || !dtype_is_float(node->type.dtype) || !type_count(&terms->type) ||
        !is_uniform(terms->inputs[2], &otherwise) || otherwise != 0 ||
        node->attributes.reduce.axes * 2 != (int64_t)1 << node->type.rank)
        return NULL;
    struct node *labels = labels_of(terms->inputs[0]);
    if (!labels || !type_same_shape(&labels->type, &node->type))
        return NULL;
    int64_t classes = terms->type.dims[terms->type.rank - 1];
    struct node *term =
        pick(graph, terms->inputs[1], narrow_labels(graph, labels, classes, 0), DEEPEST_EXPRESSION);
    struct node *sum =
        build_where(graph, is_class(graph, labels, classes), term, build_scalar(graph, node->type.dtype, 0));
    if (sum)
        sum->type.dtype = node->type.dtype;
    return sum;
}

static struct node *compare_with_counter(struct graph *graph, struct node *node, void *context)
{
    (void)context;
    struct node *labels = labels_of(node);
    if (!labels)
        return NULL;
    struct type all = node->type; /* one row alone would be folded into a constant again */
    all.dtype = DTYPE_I32;
    return build_binary(graph, OP_EQUAL, narrow_labels(graph, labels, all.dims[all.rank - 1], -1),
                        build_iota(graph, &all, all.rank - 1));
}

bool look_up_labels(struct graph *graph)
{
    bool changed = graph_rewrite(graph, sum_one_term, NULL);
    return graph_rewrite(graph, compare_with_counter, NULL) || changed;
}
