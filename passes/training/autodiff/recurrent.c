/* The gradient of a recurrence. Its result holds the states of every step, so one GEMM gives all the gates
 * again. From those come each step's derivatives, elementwise, and only their product over the steps is
 * sequential: a backward `recurrent` node (ir/recurrence.h). The matrix's gradient is one more GEMM.
 *
 * Every tensor here is [T, B, D, count, H], or broadcasts to that. */
#include "ir/recurrence.h"
#include "passes/training/autodiff/backward.h"

#define ADD(a, b) BINARY(ADD, a, b)
#define ONE_LESS(x) SUB(NUMBER(unrolled->node, 1), x)

struct unrolled {
    struct backward *backward;
    struct graph *graph;
    struct node *node, *dy;
    const struct recurrent_attributes *cell;
    struct recurrence shape;
    struct node *matrix, *vectors, *is_active; /* the last two may be NULL */
    struct node *before[2];                    /* the states that each step starts from */
    /* A forget gate near 1 needs more than 16 bits, so only the products have the layer's precision. */
    const struct layer *products, *coefficients;
};

/* What a cell's rule gives. */
struct step_gradients {
    struct node *x, *matrix, *vectors;
    struct node *sums;       /* of those that multiply the state h itself */
    struct node *carried[2]; /* what reaches the states before a step, other than through those sums */
    struct node *totals[2];  /* of the states after it */
};

struct activated {
    struct node *value, *slope;
};

static struct node *where_below(struct graph *graph, struct node *x, double limit, struct node *below,
                                struct node *above)
{
    return build_where(graph, BY_SCALAR(LESS_EQUAL, x, limit), below, above);
}

static struct activated hard_sigmoid(struct graph *graph, struct node *x, double alpha, double beta)
{
    struct node *line = BY_SCALAR(ADD, BY_SCALAR(MUL, x, alpha), beta);
    struct node *is_inside = BY_SCALAR(LESS, UNARY(ABS, BY_SCALAR(SUB, line, 0.5)), 0.5);
    return (struct activated){BY_SCALAR(MINIMUM, UNARY(RELU, line), 1),
                              build_where(graph, is_inside, NUMBER(x, alpha), NUMBER(x, 0))};
}

static struct activated activate(struct graph *graph, const struct cell_activation *activation,
                                 struct node *x)
{
    if (!x)
        return (struct activated){0};
    double alpha = activation->alpha, beta = activation->beta;
    struct node *zero = NUMBER(x, 0), *one = NUMBER(x, 1), *y;
    switch (activation->function) {
    case FUNCTION_SIGMOID: y = UNARY(SIGMOID, x); return (struct activated){y, MUL(y, SUB(one, y))};
    case FUNCTION_TANH: y = UNARY(TANH, x); return (struct activated){y, SUB(one, MUL(y, y))};
    case FUNCTION_RELU: return (struct activated){UNARY(RELU, x), where_below(graph, x, 0, zero, one)};
    case FUNCTION_AFFINE:
        return (struct activated){BY_SCALAR(ADD, BY_SCALAR(MUL, x, alpha), beta),
                                  build_broadcast(graph, NUMBER(x, alpha), x->type.rank, x->type.dims)};
    case FUNCTION_LEAKY_RELU:
        y = where_below(graph, x, 0, NUMBER(x, alpha), one);
        return (struct activated){MUL(x, y), y};
    case FUNCTION_THRESHOLDED_RELU:
        return (struct activated){where_below(graph, x, alpha, zero, x),
                                  where_below(graph, x, alpha, zero, one)};
    case FUNCTION_SCALED_TANH:
        y = UNARY(TANH, BY_SCALAR(MUL, x, beta));
        return (struct activated){BY_SCALAR(MUL, y, alpha),
                                  BY_SCALAR(MUL, SUB(one, MUL(y, y)), alpha * beta)};
    case FUNCTION_HARD_SIGMOID: return hard_sigmoid(graph, x, alpha, beta);
    case FUNCTION_ELU:
        y = BY_SCALAR(MUL, UNARY(EXPM1, x), alpha);
        return (struct activated){where_below(graph, x, 0, y, x),
                                  where_below(graph, x, 0, BY_SCALAR(ADD, y, alpha), one)};
    case FUNCTION_SOFTSIGN:
        y = BINARY(DIV, one, ADD(one, UNARY(ABS, x)));
        return (struct activated){MUL(x, y), MUL(y, y)};
    default:
        y = UNARY(LOG1P, UNARY(EXP, UNARY(NEG, UNARY(ABS, x))));
        return (struct activated){ADD(UNARY(RELU, x), y), UNARY(SIGMOID, x)};
    }
}

static struct activated activate_clipped(const struct unrolled *unrolled,
                                         const struct cell_activation *activation, struct node *x)
{
    struct graph *graph = unrolled->graph;
    double clip = unrolled->cell->clip;
    if (!clip)
        return activate(graph, activation, x);
    struct activated y = activate(graph, activation, BY_SCALAR(MINIMUM, BY_SCALAR(MAXIMUM, x, -clip), clip));
    y.slope = where_below(graph, UNARY(ABS, x), clip, y.slope, NUMBER(unrolled->node, 0));
    return y;
}

static struct node *part(struct graph *graph, struct node *x, int number)
{
    return build_slice(graph, x, 3, number, 1, 1);
}

#define JOIN(...)                                                                                            \
    build_concat(graph, (struct node *[]){__VA_ARGS__}, COUNT_OF(((struct node *[]){__VA_ARGS__})), 3)

static struct node *shaped(const struct unrolled *unrolled, struct node *x, int64_t steps)
{
    const struct recurrence *shape = &unrolled->shape;
    return build_reshape(unrolled->graph, x, 5,
                         (int64_t[]){steps, shape->rows, shape->directions, -1, shape->units});
}

/* Of the node's result, or of what has its shape. */
static struct node *state_of(const struct unrolled *unrolled, struct node *states, int number)
{
    return shaped(unrolled, build_slice(unrolled->graph, states, 0, number, 1, 1), unrolled->shape.steps);
}

static struct node *state_before(const struct unrolled *unrolled, int number)
{
    struct graph *graph = unrolled->graph;
    const struct recurrence *shape = &unrolled->shape;
    struct node *after = state_of(unrolled, unrolled->node, number), *directions[2];
    struct type one_step = {unrolled->node->type.dtype, 4, {1, shape->rows, shape->directions, shape->units}};
    struct node *start = shape->start_at
                             ? build_slice(graph, unrolled->node->inputs[shape->start_at], 0, number, 1, 1)
                             : build_zeros(graph, &one_step);
    for (int d = 0; d < shape->directions; d++) {
        bool reversed = recurrence_is_reversed(unrolled->node, d);
        struct node *parts[2];
        parts[reversed] = build_slice(graph, shaped(unrolled, start, 1), 2, d, 1, 1);
        parts[!reversed] =
            build_slice(graph, build_slice(graph, after, 2, d, 1, 1), 0, reversed, shape->steps - 1, 1);
        directions[d] = shape->steps > 1 ? build_concat(graph, parts, 2, 0) : parts[reversed];
    }
    return build_concat(graph, directions, (int)shape->directions, 2);
}

static struct node *at_first_step(const struct unrolled *unrolled, struct node *x)
{
    struct graph *graph = unrolled->graph;
    struct node *directions[2];
    for (int d = 0; d < unrolled->shape.directions; d++) {
        int64_t step = recurrence_is_reversed(unrolled->node, d) ? unrolled->shape.steps - 1 : 0;
        directions[d] = build_slice(graph, build_slice(graph, x, 2, d, 1, 1), 0, step, 1, 1);
    }
    return build_concat(graph, directions, (int)unrolled->shape.directions, 2);
}

/* [D, T * B, count * H] */
static struct node *by_direction(struct graph *graph, struct node *x)
{
    if (!x)
        return NULL;
    const int64_t *dims = x->type.dims;
    return build_swap_axes(graph, build_reshape(graph, x, 3, (int64_t[]){dims[0] * dims[1], dims[2], -1}), 0,
                           1);
}

static struct node *product(const struct unrolled *unrolled, struct node *a, struct node *b)
{
    unrolled->graph->layer = unrolled->products;
    struct node *result = build_matmul(unrolled->graph, a, b);
    unrolled->graph->layer = unrolled->coefficients;
    return result;
}

/* x times a matrix [D, count * H, any] for each direction. */
static struct node *times(const struct unrolled *unrolled, struct node *x, struct node *matrix)
{
    struct graph *graph = unrolled->graph;
    struct node *result = build_swap_axes(graph, product(unrolled, by_direction(graph, x), matrix), 0, 1);
    return x ? shaped(unrolled, result, x->type.dims[0]) : NULL;
}

static struct node *gate_rows(const struct unrolled *unrolled, int64_t first, int64_t count)
{
    int64_t units = unrolled->shape.units;
    return build_slice(unrolled->graph, unrolled->matrix, 1, first * units, count * units, 1);
}

static struct node *sums_of(const struct unrolled *unrolled, struct node *vector, int first, int count)
{
    return times(unrolled, vector, build_swap_axes(unrolled->graph, gate_rows(unrolled, first, count), 1, 2));
}

static struct node *matrix_gradient(const struct unrolled *unrolled, struct node *sums, struct node *vector)
{
    struct graph *graph = unrolled->graph;
    return product(unrolled, build_swap_axes(graph, by_direction(graph, sums), 1, 2),
                   by_direction(graph, vector));
}

static struct node *where_active(const struct unrolled *unrolled, struct node *x, struct node *otherwise)
{
    return unrolled->is_active ? build_where(unrolled->graph, unrolled->is_active, x, otherwise) : x;
}

/* A gradient of some of a step's sums or inputs. */
static struct node *scaled(const struct unrolled *unrolled, struct node *coefficient, struct node *total)
{
    struct graph *graph = unrolled->graph;
    return where_active(unrolled, MUL(coefficient, total), NUMBER(unrolled->node, 0));
}

static void run_backwards(const struct unrolled *unrolled, struct node *x, struct step_gradients *gradients)
{
    struct graph *graph = unrolled->graph;
    struct recurrent_attributes attributes = usual_recurrent_attributes((enum cell)unrolled->cell->cell);
    attributes.backward = true;
    attributes.reverse = !unrolled->cell->reverse;
    graph->layer = unrolled->products;
    struct node *totals =
        build_recurrent(graph, &attributes, x, build_swap_axes(graph, unrolled->matrix, 1, 2), NULL, NULL,
                        unrolled->shape.mask_at ? unrolled->node->inputs[unrolled->shape.mask_at] : NULL);
    graph->layer = unrolled->coefficients;
    for (int i = 0; totals && i < totals->type.dims[0]; i++)
        gradients->totals[i] = state_of(unrolled, totals, i);
}

static struct step_gradients rnn_gradients(const struct unrolled *unrolled)
{
    struct graph *graph = unrolled->graph;
    struct step_gradients found = {0};
    struct node *argument = ADD(unrolled->node->inputs[0], sums_of(unrolled, unrolled->before[0], 0, 1));
    struct node *slope = activate_clipped(unrolled, &unrolled->cell->candidate, argument).slope;
    struct node *dy = state_of(unrolled, unrolled->dy, 0);
    run_backwards(unrolled, JOIN(dy, slope), &found);
    found.x = found.sums = scaled(unrolled, slope, found.totals[0]);
    return found;
}

/* x plus `factor` times a peephole, if there are any. */
static struct node *peeped(const struct unrolled *unrolled, struct node *x, struct node *factor, int peephole)
{
    struct graph *graph = unrolled->graph;
    return unrolled->vectors ? ADD(x, MUL(factor, part(graph, unrolled->vectors, peephole))) : x;
}

static struct step_gradients lstm_gradients(const struct unrolled *unrolled)
{
    struct graph *graph = unrolled->graph;
    const struct recurrent_attributes *cell = unrolled->cell;
    struct node *old = unrolled->before[1], *c = state_of(unrolled, unrolled->node, 1);
    struct node *sums = sums_of(unrolled, unrolled->before[0], 0, 4), *a[4];
    for (int i = 0; i < 4; i++)
        a[i] = ADD(part(graph, unrolled->node->inputs[0], i), part(graph, sums, i));
    struct activated write = activate_clipped(unrolled, &cell->gate, peeped(unrolled, a[0], old, 0));
    struct activated keep = cell->coupled
                                ? (struct activated){ONE_LESS(write.value), NUMBER(unrolled->node, 0)}
                                : activate_clipped(unrolled, &cell->gate, peeped(unrolled, a[1], old, 1));
    struct activated news = activate_clipped(unrolled, &cell->candidate, a[2]);
    struct activated read = activate_clipped(unrolled, &cell->gate, peeped(unrolled, a[3], c, 2));
    struct activated shown = activate(graph, &cell->output, c);
    struct node *by[] = {MUL(cell->coupled ? SUB(news.value, old) : news.value, write.slope),
                         MUL(old, keep.slope), MUL(write.value, news.slope), MUL(shown.value, read.slope)};
    struct node *h_by_c = peeped(unrolled, MUL(read.value, shown.slope), by[3], 2);
    struct node *c_by_old = peeped(unrolled, peeped(unrolled, keep.value, by[0], 0), by[1], 1);
    struct node *dy[] = {state_of(unrolled, unrolled->dy, 0), state_of(unrolled, unrolled->dy, 1)};
    struct step_gradients found = {0};
    run_backwards(unrolled, JOIN(dy[0], dy[1], h_by_c, c_by_old, by[0], by[1], by[2], by[3]), &found);
    for (int i = 0; i < 4; i++)
        a[i] = scaled(unrolled, by[i], found.totals[i < 3]);
    found.x = found.sums = build_concat(graph, a, 4, 3);
    found.carried[1] = MUL(c_by_old, found.totals[1]);
    found.vectors = JOIN(MUL(a[0], old), MUL(a[1], old), MUL(a[3], c));
    return found;
}

static struct step_gradients gru_gradients(const struct unrolled *unrolled)
{
    struct graph *graph = unrolled->graph;
    const struct recurrent_attributes *cell = unrolled->cell;
    struct node *x = unrolled->node->inputs[0], *old = unrolled->before[0],
                *sums = sums_of(unrolled, old, 0, 3);
    struct activated reset =
        activate_clipped(unrolled, &cell->gate, ADD(part(graph, x, 0), part(graph, sums, 0)));
    struct activated keep =
        activate_clipped(unrolled, &cell->gate, ADD(part(graph, x, 1), part(graph, sums, 1)));
    struct node *past =
        unrolled->vectors ? ADD(part(graph, sums, 2), unrolled->vectors) : part(graph, sums, 2);
    struct activated news =
        activate_clipped(unrolled, &cell->candidate, ADD(part(graph, x, 2), MUL(reset.value, past)));
    struct node *by_input = MUL(ONE_LESS(keep.value), news.slope);
    struct node *by[] = {MUL(MUL(by_input, past), reset.slope), MUL(SUB(old, news.value), keep.slope),
                         MUL(by_input, reset.value)};
    struct node *dy = state_of(unrolled, unrolled->dy, 0);
    struct step_gradients found = {0};
    run_backwards(unrolled, JOIN(dy, keep.value, by[0], by[1], by[2]), &found);
    for (int i = 0; i < 3; i++)
        by[i] = scaled(unrolled, by[i], found.totals[0]);
    found.sums = build_concat(graph, by, 3, 3);
    found.x = JOIN(by[0], by[1], scaled(unrolled, by_input, found.totals[0]));
    found.vectors = by[2];
    found.carried[0] = MUL(keep.value, found.totals[0]);
    return found;
}

static struct step_gradients reset_first_gradients(const struct unrolled *unrolled)
{
    struct graph *graph = unrolled->graph;
    const struct recurrent_attributes *cell = unrolled->cell;
    struct node *x = unrolled->node->inputs[0], *old = unrolled->before[0],
                *sums = sums_of(unrolled, old, 0, 2);
    struct activated reset =
        activate_clipped(unrolled, &cell->gate, ADD(part(graph, x, 0), part(graph, sums, 0)));
    struct activated keep =
        activate_clipped(unrolled, &cell->gate, ADD(part(graph, x, 1), part(graph, sums, 1)));
    struct node *past = MUL(reset.value, old);
    struct activated news =
        activate_clipped(unrolled, &cell->candidate, ADD(part(graph, x, 2), sums_of(unrolled, past, 2, 1)));
    struct node *by[] = {MUL(old, reset.slope), MUL(SUB(old, news.value), keep.slope),
                         MUL(ONE_LESS(keep.value), news.slope)};
    struct node *dy = state_of(unrolled, unrolled->dy, 0);
    struct step_gradients found = {0};
    run_backwards(unrolled, JOIN(dy, keep.value, by[0], by[1], by[2], reset.value), &found);
    for (int i = 0; i < 3; i++)
        by[i] = scaled(unrolled, by[i], found.totals[i == 0]);
    found.x = build_concat(graph, by, 3, 3);
    found.sums = build_slice(graph, found.x, 3, 0, 2, 1);
    found.matrix = matrix_gradient(unrolled, by[2], past);
    found.carried[0] = ADD(MUL(keep.value, found.totals[0]), MUL(reset.value, found.totals[1]));
    return found;
}

static struct node *start_gradient(const struct unrolled *unrolled, const struct step_gradients *found)
{
    struct graph *graph = unrolled->graph;
    struct node *states[2] = {0};
    for (int i = 0; i < unrolled->shape.states; i++) {
        struct node *carried =
            found->carried[i] ? found->carried[i] : build_zeros(graph, &found->totals[i]->type);
        states[i] = at_first_step(unrolled, where_active(unrolled, carried, found->totals[i]));
    }
    struct node *rows = gate_rows(unrolled, 0, found->sums->type.dims[3]);
    states[0] = ADD(states[0], times(unrolled, at_first_step(unrolled, found->sums), rows));
    const struct type *type = &unrolled->node->inputs[unrolled->shape.start_at]->type;
    return build_reshape(graph, build_concat(graph, states, unrolled->shape.states, 0), type->rank,
                         type->dims);
}

/* Dead code removal drops those that are not wanted. */
static void add_gradients(const struct unrolled *unrolled, const struct step_gradients *found)
{
    struct graph *graph = unrolled->graph;
    struct node *const *operands = unrolled->node->inputs;
    struct node *matrix[] = {matrix_gradient(unrolled, found->sums, unrolled->before[0]), found->matrix};
    add_gradient(unrolled->backward, operands[0], found->x);
    add_gradient(unrolled->backward, operands[1], build_concat(graph, matrix, found->matrix ? 2 : 1, 1));
    if (unrolled->shape.start_at)
        add_gradient(unrolled->backward, operands[unrolled->shape.start_at], start_gradient(unrolled, found));
    if (unrolled->vectors)
        add_gradient(unrolled->backward, operands[unrolled->shape.vectors_at], found->vectors);
}

bool recurrent_backward(struct backward *backward, struct node *node, struct node *dy)
{
    static struct step_gradients (*const rules[])(const struct unrolled *) = {[CELL_RNN] = rnn_gradients,
                                                                              [CELL_LSTM] = lstm_gradients,
                                                                              [CELL_GRU] = gru_gradients,
                                                                              [CELL_GRU_RESET_FIRST] =
                                                                                  reset_first_gradients};
    if (node->attributes.recurrent.backward)
        return false;
    struct graph *graph = backward->graph;
    struct layer *exact = arena_copy(&graph->arena, graph->layer, sizeof *exact);
    exact->pinned = PRECISION_FP32;
    exact->pin_reason = "a recurrence multiplies these over all of its steps";
    struct recurrence shape = recurrence_of(node);
    struct unrolled unrolled = {backward,
                                graph,
                                node,
                                dy,
                                &node->attributes.recurrent,
                                shape,
                                node->inputs[1],
                                .products = graph->layer,
                                .coefficients = exact};
    graph->layer = exact;
    if (shape.vectors_at)
        unrolled.vectors = build_reshape(graph, node->inputs[shape.vectors_at], 5,
                                         (int64_t[]){1, 1, shape.directions, shape.vectors, shape.units});
    if (shape.mask_at)
        unrolled.is_active = build_reshape(graph, BY_SCALAR(NOT_EQUAL, node->inputs[shape.mask_at], 0), 5,
                                           (int64_t[]){shape.steps, shape.rows, 1, 1, 1});
    for (int i = 0; i < shape.states; i++)
        unrolled.before[i] = state_before(&unrolled, i);
    struct step_gradients found = rules[unrolled.cell->cell](&unrolled);
    graph->layer = unrolled.products;
    if (!graph->error[0])
        add_gradients(&unrolled, &found);
    graph->layer = unrolled.products;
    return true;
}
