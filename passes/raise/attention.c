/* Raises softmax(q kᵀ, then any scales, additions and masks) v, with any dropout, to an attention node. The
 * result and the gradients are the same wherever q kᵀ is finite. Convolutional networks write the last
 * product transposed, as vᵀ pᵀ. */
#include "passes/raise/raise.h"

#include "passes/bias_size.h"
#include "passes/raise/matrices.h"

#include <math.h>

enum { MOST_STEPS = 12 };

/* A score that is added to this vanishes in rounding, so an additive mask and a `where` mean the same. */
static const double absorbing_score = -1e30;

static const double least_scale = 1e-9;
static const double largest_dropout_scale = 1e4; /* it is stored in 16 bits */

/* From the softmax's operand down to the matmul of queries and keys, which is the last. */
struct path {
    struct node *nodes[MOST_STEPS];
    int count;
};

/* The operand of a cast between floats, or of views that only reshape the batch axes; or NULL. */
static struct node *same_values(const struct node *node)
{
    return node->op == OP_CAST && dtype_is_float(node->inputs[0]->type.dtype) ? node->inputs[0]
                                                                              : with_other_batch(node);
}

static struct node *see_through(struct node *node)
{
    for (struct node *below; node->n_users <= 1 && (below = same_values(node));)
        node = below;
    return node;
}

static bool is_scale(double factor)
{
    return factor > least_scale && factor < 1 / least_scale;
}

/* Whether the value is the `root` of the sum or the mean of x's squares, but for floors and epsilons. With
 * OP_COPY it is that sum itself. */
static bool is_root_of_squares(const struct node *node, enum op root, const struct node *x)
{
    double number = 0;
    node = node_under_views(node);
    switch (node->op) {
    case OP_DETACH: return is_root_of_squares(node->inputs[0], root, x);
    case OP_WHERE: /* a clamp, as a graph with gradients spells it */
    case OP_MAXIMUM:
    case OP_ADD: {
        const struct node *a = node->inputs[node->n_inputs - 2], *b = node->inputs[node->n_inputs - 1];
        if (is_uniform(b, &number))
            return number >= 0 && is_root_of_squares(a, root, x);
        return (a->op == OP_DETACH ? a->inputs[0] == b : is_uniform(a, &number) && number >= 0) &&
               is_root_of_squares(b, root, x);
    }
    case OP_MEAN:
    case OP_REDUCE_SUM: {
        const struct node *square = node->inputs[0];
        return root == OP_COPY &&
               (square->op == OP_MUL ? square->inputs[0] == x && square->inputs[1] == x
                                     : beside_scalar(square, OP_POW, &number) == x && number == 2);
    }
    default: return node->op == root && is_root_of_squares(node->inputs[0], OP_COPY, x);
    }
}

static bool is_normalized(const struct node *x)
{
    x = node_under_views(x);
    return x->op == OP_NORMALIZE ||
           (x->op == OP_DIV && is_root_of_squares(x->inputs[1], OP_SQRT, x->inputs[0])) ||
           (x->op == OP_MUL && (is_root_of_squares(x->inputs[1], OP_RSQRT, x->inputs[0]) ||
                                is_root_of_squares(x->inputs[0], OP_RSQRT, x->inputs[1])));
}

static bool only_shrinks(const struct node *factor, enum op op)
{
    factor = node_under_views(factor);
    if (!is_fixed_constant(factor))
        return false;
    struct tensor_range range = tensor_range(&factor->attributes.constant.value);
    return op == OP_MUL ? range.largest <= 1 : range.smallest >= 1;
}

/* Of (q kᵀ) * t or (q kᵀ) / t, the t that has one value for each query, such as a head's learnt temperature.
 * The queries can take it instead, unless they could then overflow where small keys keep the scores finite.
 * NULL for anything else. */
static struct node *row_factor(const struct node *node, const struct node *scores)
{
    if (scores->op != OP_MATMUL || (node->op != OP_MUL && (node->op != OP_DIV || node->inputs[0] != scores)))
        return NULL;
    struct node *factor = node->inputs[node->inputs[0] == scores];
    double value;
    bool is_for_rows = !factor->type.rank || factor->type.dims[factor->type.rank - 1] == 1;
    return is_for_rows && factor != scores && !is_uniform(factor, &value) &&
                   (is_normalized(scores->inputs[0]) || only_shrinks(factor, node->op))
               ? factor
               : NULL;
}

/* Whether the node scales, shifts or masks this operand of it. */
static bool carries_scores(const struct node *node, int index, bool outermost)
{
    const struct node *operand = node->inputs[index];
    double value = 0;
    if (!type_same_shape(&operand->type, &node->type))
        return false;
    switch (node->op) {
    case OP_ADD: return true;
    case OP_SUB: return index == 0;
    case OP_MAXIMUM: return beside_scalar(node, OP_MAXIMUM, &value) == operand && value <= absorbing_score;
    case OP_WHERE:
        return index && is_uniform(node->inputs[3 - index], &value) &&
               value <= (outermost ? hiding_score : absorbing_score);
    default: return row_factor(node, operand) || (under_factor(node, &value) == operand && is_scale(value));
    }
}

static bool find_scores_matmul(struct node *node, int most_users, struct path *path)
{
    int place = path->count;
    if (node->n_users > most_users || place == MOST_STEPS)
        return false;
    path->nodes[path->count++] = node;
    if (node->op == OP_MATMUL && node->n_inputs == 2)
        return true;
    struct node *same = same_values(node);
    if (same && find_scores_matmul(same, 1, path))
        return true;
    for (int i = 0; i < node->n_inputs; i++)
        if (carries_scores(node, i, place == 0) && find_scores_matmul(node->inputs[i], 1, path))
            return true;
    path->count = place;
    return false;
}

/* The `row_factor` of the step that reads the matmul, or NULL. */
static struct node *path_row_factor(const struct path *path)
{
    return path->count > 1 ? row_factor(path->nodes[path->count - 2], path->nodes[path->count - 1]) : NULL;
}

/* The constant that the path's step puts in place of some scores, or −inf. */
static double filler_at(const struct path *path, int step)
{
    const struct node *node = path->nodes[step];
    double filler = -INFINITY;
    if (node->op == OP_WHERE)
        is_uniform(node->inputs[node->inputs[1] == path->nodes[step + 1] ? 2 : 1], &filler);
    else if (node->op == OP_MAXIMUM)
        beside_scalar(node, OP_MAXIMUM, &filler);
    return filler;
}

static double highest_filler(const struct path *path)
{
    double highest = -INFINITY;
    for (int i = 0; i < path->count - 1; i++)
        highest = MAX(highest, filler_at(path, i));
    return highest;
}

/* A bias cannot stand for a finite filler that the other scores may sink to. Fillers and scores then share a
 * row's weight, and only the scores have a gradient. */
static bool bias_can_stand_for_fillers(const struct graph *graph, const struct path *path)
{
    double filler = highest_filler(path);
    bool has_gradients = graph_has_gradients(graph);
    for (int i = 0; filler > -INFINITY && i < path->count - 1; i++) {
        const struct node *node = path->nodes[i];
        if (node->op == OP_MAXIMUM && has_gradients)
            return false;
        if (node->op != OP_ADD && node->op != OP_SUB)
            continue;
        struct bias_size size = bias_size(node->inputs[node->inputs[0] == path->nodes[i + 1]]);
        if (has_gradients ? size.unbounded || size.largest >= erasing_bias
                          : filler > absorbing_score && size.largest >= erasing_bias)
            return false;
    }
    return true;
}

/* A row of nothing but fillers does not depend on the scores, but gradients would pass through its bias. A
 * query of zeros stops them, and the bias absorbs its scores anyway. It also hides the row's factor, which
 * may be infinite there, as 1 / (the number of keys) is. */
static struct node *without_filled_rows(struct graph *graph, struct node *query, struct node *bias)
{
    struct node *highest = build_reduce(graph, OP_REDUCE_MAX, bias, 1 << 3);
    struct node *filled = build_with_scalar(graph, OP_LESS, highest, absorbing_score * least_scale / 2);
    if (filled && filled->type.dims[0] > 1) { /* the bias may be one period of the batch */
        const int64_t *dims = filled->type.dims, batch = query->type.dims[0];
        filled = build_reshape(graph, filled, 4, (int64_t[]){1, dims[0], dims[1], dims[2]});
        filled = build_broadcast(graph, filled, 4, (int64_t[]){batch / dims[0], dims[0], dims[1], dims[2]});
        filled = build_reshape(graph, filled, 4, (int64_t[]){batch, dims[1], dims[2], 1});
    }
    return build_where(graph, filled, build_scalar(graph, query->type.dtype, 0), query);
}

/* scale · q kᵀ + bias, where the bias may be NULL. */
struct scores {
    double scale;
    struct node *bias;
};

static struct node *masked(struct graph *graph, const struct node *where, bool kept_if_true,
                           struct node *bias)
{
    double filler = 0;
    is_uniform(where->inputs[kept_if_true ? 2 : 1], &filler);
    struct node *hidden = build_scalar(graph, where->type.dtype == DTYPE_F64 ? DTYPE_F64 : DTYPE_F32,
                                       MIN(filler, absorbing_score));
    struct node *kept = bias ? bias : build_scalar(graph, DTYPE_F32, 0);
    return build_where(graph, where->inputs[0], kept_if_true ? kept : hidden, kept_if_true ? hidden : kept);
}

/* The model adds the earlier bias to the scores first. So a later one that may round that sum must not round
 * the earlier bias alone, and the two are joined in FP64. */
static struct node *joined_biases(struct graph *graph, enum op op, struct node *earlier, struct node *later)
{
    struct bias_size size = bias_size(later);
    if (size.reads_input && size.largest < erasing_bias && (size.unbounded || size.largest >= rounding_bias))
        return build_binary(graph, op, build_cast(graph, earlier, DTYPE_F64),
                            build_cast(graph, later, DTYPE_F64));
    return build_binary(graph, op, earlier, later);
}

static struct scores take_step(struct graph *graph, const struct node *node, const struct node *below,
                               struct scores scores)
{
    struct node *bias = scores.bias, *other = node->inputs[node->n_inputs > 1 && node->inputs[0] == below];
    double factor = 1;
    switch (node->op) {
    case OP_CAST: break;
    case OP_RESHAPE:
    case OP_TRANSPOSE:
        bias = build_broadcast(graph, bias, below->type.rank, below->type.dims);
        bias = build_reshape(graph, bias, node->type.rank, node->type.dims);
        break;
    case OP_ADD: bias = bias ? joined_biases(graph, OP_ADD, bias, other) : other; break;
    case OP_SUB:
        bias = bias ? joined_biases(graph, OP_SUB, bias, other) : build_unary(graph, OP_NEG, other);
        break;
    case OP_MAXIMUM: bias = build_binary(graph, OP_MAXIMUM, bias, other); break;
    case OP_WHERE: bias = masked(graph, node, node->inputs[1] == below, bias); break;
    default: under_factor(node, &factor); bias = build_with_scalar(graph, OP_MUL, bias, factor);
    }
    return (struct scores){scores.scale * factor, bias};
}

/* The value without a constant factor, which joins `scale`. */
static struct node *without_scale(struct graph *graph, struct node *x, double *scale)
{
    double factor = 0;
    struct node *inner = under_factor(in_same_order(x), &factor);
    if (!inner || !is_scale(factor))
        return x;
    *scale *= factor;
    return build_reshape(graph, inner, x->type.rank, x->type.dims);
}

/* The keys, in the order of their elements, from their transpose. Exporters scale them on either side. */
static struct node *untransposed(struct graph *graph, struct node *transposed, double *scale)
{
    int64_t axes[MAX_RANK];
    transposed = without_scale(graph, transposed, scale);
    struct node *keys = before_transposing(transposed, axes);
    return keys ? build_transpose(graph, without_scale(graph, keys, scale), axes)
                : build_swap_axes(graph, transposed, -1, -2);
}

/* The size of an axis that the query's views have joined with the batch, or 0. */
static int64_t heads_of_joined_axis(const struct node *query)
{
    int64_t heads = 0;
    for (const struct node *below = query; keeps_order(below);) {
        below = below->inputs[0];
        if (below->type.rank == 4 && same_matrices(&below->type, &query->type))
            heads = below->type.dims[1];
    }
    return heads;
}

/* For a query [batch · heads, tokens, width] that is cut from tokens' rows: how many heads a row has. Or 0.
 */
static int64_t heads_of_row(struct node *query)
{
    const struct node *transpose = in_same_order(query);
    if (query->type.rank != 3 || transpose->op != OP_TRANSPOSE)
        return 0;
    const struct type *rows = &in_same_order(transpose->inputs[0])->type;
    int64_t heads = rows->dims[rows->rank - 1] / query->type.dims[2];
    return heads && query->type.dims[0] % heads == 0 ? heads : 0;
}

/* [batch, heads, queries, keys]. Where the model has joined the first two, the query may show what they were.
 */
static struct type scores_shape(struct node *query, const struct node *softmax)
{
    const struct type *type = &softmax->type;
    int64_t heads = type->rank == 4 ? type->dims[1] : heads_of_joined_axis(query);
    heads = heads ? heads : heads_of_row(query);
    heads = heads ? heads : type->rank > 2 ? type->dims[type->rank - 3] : 1;
    int64_t queries = type->dims[type->rank - 2], keys = type->dims[type->rank - 1];
    return (struct type){type->dtype, 4, {type_count(type) / (heads * queries * keys), heads, queries, keys}};
}

/* What follows the softmax: nothing, zeros in place of NaN, or zeros for a row whose scores are all −inf. */
enum guard { GUARD_NONE, GUARD_NAN, GUARD_DEAD_ROWS };

/* For a row whose scores are all −inf, softmax gives NaN and an attention node gives zeros. Returns a bias
 * with which the node gives what the model did. */
static struct node *with_same_dead_rows(struct graph *graph, struct node *bias, enum guard guard)
{
    bool guarded = guard == GUARD_NAN;
    if (guard == GUARD_DEAD_ROWS ||
        (guarded ? is_finite_or_minus_infinity(bias) : is_finite_throughout(bias)))
        return bias;
    struct node *highest = build_reduce(graph, OP_REDUCE_MAX, bias, 1 << 3);
    struct node *alive = guarded ? build_with_scalar(graph, OP_LESS, highest, INFINITY)
                                 : build_with_scalar(graph, OP_NOT_EQUAL, highest, -INFINITY);
    return build_where(graph, alive, bias, build_scalar(graph, bias->type.dtype, guarded ? -INFINITY : NAN));
}

/* Along the softmax's axis, and for one reader. */
static bool is_row_maximum(const struct node *node, const struct node *scores, const struct node *softmax)
{
    return node->op == OP_REDUCE_MAX && node->n_users <= 1 && node->inputs[0] == scores &&
           node->attributes.reduce.axes == 1 << softmax->attributes.axis;
}

/* max(scores) == −inf. */
static bool finds_dead_rows(const struct node *test, const struct node *softmax)
{
    double value = 0;
    const struct node *highest = beside_scalar(test, OP_EQUAL, &value);
    return highest && value == -INFINITY && is_row_maximum(highest, softmax->inputs[0], softmax);
}

/* Of where(test, 0, softmax). */
static enum guard guard_of(const struct node *node)
{
    double value = 1;
    if (node->op != OP_WHERE || node->n_users > 1 || !is_uniform(node->inputs[1], &value) || value != 0)
        return GUARD_NONE;
    const struct node *test = node->inputs[0], *softmax = node->inputs[2];
    if (softmax->op != OP_SOFTMAX || test->n_users > 1 || !type_same_shape(&softmax->type, &node->type))
        return GUARD_NONE;
    if (test->op == OP_IS_NAN && test->inputs[0] == softmax)
        return GUARD_NAN;
    return finds_dead_rows(test, softmax) ? GUARD_DEAD_ROWS : GUARD_NONE;
}

/* False where the second operand is a constant, or is shared by a whole batch: that is a linear layer, and no
 * part of an attention. */
static bool has_own_matrices(const struct node *matmul)
{
    const struct type *a = &matmul->inputs[0]->type, *b = &matmul->inputs[1]->type;
    return type_count(a) && node_under_views(matmul->inputs[1])->op != OP_CONSTANT &&
           (b->rank > 2 || type_count(a) == a->dims[a->rank - 2] * a->dims[a->rank - 1]);
}

/* Of weights * where(random >= p, 1 / (1 - p), 0). NULL for anything else. */
static struct node *dropout_mask_of(const struct node *node)
{
    struct node *mask = node->op == OP_MUL && node->n_users <= 1 ? node->inputs[1] : NULL;
    double kept = 0, dropped = 1;
    if (!mask || mask->op != OP_WHERE || mask->inputs[0]->op != OP_LESS_EQUAL ||
        mask->inputs[0]->inputs[1]->op != OP_RANDOM)
        return NULL;
    bool fits = is_uniform(mask->inputs[1], &kept) && is_uniform(mask->inputs[2], &dropped) && dropped == 0 &&
                fabs(kept) < largest_dropout_scale && type_same_shape(&mask->type, &node->type) &&
                type_same_shape(&node->inputs[0]->type, &node->type);
    return fits ? mask : NULL;
}

static struct node *build_attention(struct graph *graph, struct node *values, const struct node *softmax,
                                    const struct path *path, enum guard guard, struct node *keep)
{
    const struct node *matmul = path->nodes[path->count - 1];
    struct node *factor = path_row_factor(path);
    struct scores scores = {1};
    for (int i = path->count - 1 - (factor != NULL); i-- > 0;)
        scores = take_step(graph, path->nodes[i], path->nodes[i + 1], scores);
    struct node *operands[5] = {without_scale(graph, matmul->inputs[0], &scores.scale),
                                untransposed(graph, matmul->inputs[1], &scores.scale), values};
    struct type shape = scores_shape(operands[0], softmax);
    if (factor)
        operands[0] = build_binary(graph, path->nodes[path->count - 2]->op, operands[0], factor);
    for (int i = 0; i < 3; i++)
        operands[i] = build_reshape(graph, operands[i], 4,
                                    (int64_t[]){shape.dims[0], shape.dims[1], shape.dims[i ? 3 : 2], -1});
    struct node *bias = build_broadcast(graph, scores.bias, softmax->type.rank, softmax->type.dims);
    bias = without_repeats(graph, first_period(graph, build_reshape(graph, bias, 4, shape.dims)));
    union attributes attributes = {0};
    attributes.attention.scale = scores.scale;
    enum mask_kind kind = bias ? mask_kind(bias) : MASK_EMPTY;
    attributes.attention.causal = kind == MASK_CAUSAL;
    attributes.attention.has_keep = keep != NULL;
    int count = 3;
    if (kind == MASK_OTHER && (factor || graph_has_gradients(graph)) && highest_filler(path) > -INFINITY)
        operands[0] = without_filled_rows(graph, operands[0], bias);
    if (kind == MASK_OTHER)
        operands[count++] = with_same_dead_rows(graph, bias, guard);
    if (keep)
        operands[count++] = build_reshape(graph, keep, 4, shape.dims);
    struct node *attention = graph_add(graph, OP_ATTENTION, operands, count, &attributes, NULL);
    struct node *smaller = attention ? shrink_attention_operands(graph, attention) : NULL;
    return smaller ? smaller : attention;
}

/* Of softmax(x - max(x)), x: models subtract that themselves, for fear of overflow. */
static struct node *unshifted_scores(const struct node *softmax)
{
    struct node *shifted = softmax->inputs[0];
    if (shifted->op != OP_SUB || shifted->n_users > 1)
        return shifted;
    const struct node *highest = shifted->inputs[1];
    highest = highest->op == OP_DETACH && highest->n_users <= 1 ? highest->inputs[0] : highest;
    return is_row_maximum(highest, shifted->inputs[0], softmax) ? shifted->inputs[0] : shifted;
}

/* `weights` multiply `node`'s other operand, from the left unless the product is `transposed`. */
static struct node *raise_product(struct graph *graph, struct node *node, struct node *weights,
                                  bool transposed)
{
    struct node *keep = dropout_mask_of(weights);
    weights = keep ? see_through(weights->inputs[0]) : weights;
    enum guard guard = guard_of(weights);
    struct node *softmax = guard == GUARD_NONE ? weights : weights->inputs[2];
    if (softmax->op != OP_SOFTMAX || softmax->n_users > (guard == GUARD_NAN ? 2 : 1) || node->n_inputs != 2 ||
        softmax->attributes.axis != softmax->type.rank - 1)
        return NULL;
    struct path path = {0};
    struct node *scores = guard == GUARD_DEAD_ROWS ? softmax->inputs[0] : unshifted_scores(softmax);
    if (!find_scores_matmul(scores, guard == GUARD_DEAD_ROWS || scores != softmax->inputs[0] ? 2 : 1, &path))
        return NULL;
    if (guard != GUARD_NONE && path_row_factor(&path)) /* the guard may be there for an infinite factor */
        return NULL;
    const struct node *matmul = path.nodes[path.count - 1];
    if (!has_own_matrices(node) || !has_own_matrices(matmul) || !bias_can_stand_for_fillers(graph, &path) ||
        matmul->layer->pinned != node->layer->pinned || softmax->layer->pinned != node->layer->pinned)
        return NULL;
    struct node *values = transposed ? build_swap_axes(graph, node->inputs[0], -1, -2) : node->inputs[1];
    struct node *attention = build_attention(graph, values, softmax, &path, guard, keep);
    if (!attention)
        return NULL;
    attention->type.dtype = node->type.dtype;
    node_absorb(graph, attention, matmul->layer);
    node_absorb(graph, attention, softmax->layer);
    node_explain(graph, attention, "raised: a spelled-out attention");
    struct type type = transposed ? with_last_axes_swapped(node->type) : node->type;
    struct node *result = build_reshape(graph, attention, type.rank, type.dims);
    return transposed ? build_swap_axes(graph, result, -1, -2) : result;
}

struct node *raise_attention(struct graph *graph, struct node *node)
{
    struct node *attention = raise_product(graph, node, see_through(node->inputs[0]), false);
    struct node *weights = attention ? NULL : only_transposed(node->inputs[1]);
    return weights ? raise_product(graph, node, see_through(weights), true) : attention;
}
