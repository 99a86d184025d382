/* Operations whose every element is a loop inside one thread. */
#include "compiler/codegen/loops/emitter.h"

struct loop {
    struct emitter *emitter;
    const struct node *node;
    struct guard guard;  /* the steps that count */
    bool is_empty;       /* none does */
    struct scope *outer; /* the block around the loops */
    double outer_repeats;
    const struct index *tap; /* its number in the window */
};

static const struct index *open_loop(struct loop *loop, int64_t count)
{
    struct writer *writer = &loop->emitter->writer;
    if (count == 1)
        return index_constant(writer, 0);
    loop->emitter->repeats *= (double)count;
    const char *name = fresh_name(writer, 'j');
    bool is_short = count <= 7 && writer->scope->depth - loop->outer->depth < 3;
    open_block(writer, FORMAT(writer, "%s for (int %s = 0; %s < %lld; %s++)",
                              is_short ? "UNROLL" : "UNROLL_4", name, name, (long long)count, name));
    return index_variable(writer, (struct value){name, writer->scope}, count);
}

static void close_loops(const struct loop *loop)
{
    while (loop->emitter->writer.scope != loop->outer)
        close_block(&loop->emitter->writer);
    loop->emitter->repeats = loop->outer_repeats;
}

static const struct index *inside(struct loop *loop, const struct index *index, int64_t size)
{
    loop->is_empty |= !narrow_guard(loop->emitter, &loop->guard, index, 0, size);
    return index;
}

/* The operand where the step counts, and the loop's identity elsewhere. */
static struct value step_value(struct loop *loop, int operand, const struct position *position)
{
    struct value identity = {identity_of(&loop->emitter->writer, loop->node)};
    return loop->is_empty ? identity
                          : guarded_value(loop->emitter, loop->guard, loop->node->inputs[operand], position,
                                          loop->node->type.dtype, identity);
}

static struct value product(struct loop *loop, const struct position *a, const struct position *b)
{
    struct value left = step_value(loop, 0, a), right = node_value(loop->emitter, loop->node->inputs[1], b);
    struct value result = both(left, right);
    result.text = FORMAT(&loop->emitter->writer, "(%s * %s)", left.text, right.text);
    return result;
}

static struct value window_step(struct loop *loop, const struct position *position)
{
    struct writer *writer = &loop->emitter->writer;
    const struct window_attributes *window = &loop->node->attributes.window;
    struct position inner = {0};
    for (int axis = 0; axis < loop->node->type.rank; axis++) {
        const struct index *start =
            index_affine(writer, position->at[axis], window->stride[axis], -window->before[axis]);
        const struct index *tap = open_loop(loop, window->size[axis]);
        inner.at[axis] = index_add(writer, start, tap, window->dilation[axis]);
        loop->tap = axis ? index_add(writer, tap, loop->tap, window->size[axis]) : tap;
        if (window->before[axis] || window->after[axis])
            inside(loop, inner.at[axis], loop->node->inputs[0]->type.dims[axis]);
    }
    return step_value(loop, 0, &inner);
}

/* Only the windows that hold the position are visited: every stride-th tap, where the taps are not dilated.
 */
static struct value spread_step(struct loop *loop, const struct position *position)
{
    struct emitter *emitter = loop->emitter;
    struct writer *writer = &emitter->writer;
    const struct node *node = loop->node;
    const struct window_attributes *window = &node->attributes.window;
    const struct index *number = index_constant(writer, 0);
    struct position outer = {0};
    for (int axis = 0; axis < node->type.rank; axis++) {
        int64_t stride = window->stride[axis], size = window->size[axis];
        const struct index *padded = index_affine(writer, position->at[axis], 1, window->before[axis]), *tap;
        if (window->dilation[axis] == 1) {
            const struct index *back = open_loop(loop, divide_up(size, stride));
            tap =
                inside(loop, index_add(writer, index_remainder(writer, padded, stride), back, stride), size);
            outer.at[axis] = index_add(writer, index_divide(writer, padded, stride), back, -1);
        } else {
            tap = open_loop(loop, size);
            const struct index *start = index_add(writer, padded, tap, -window->dilation[axis]);
            inside(loop, index_remainder(writer, start, stride), 1);
            outer.at[axis] = index_divide(writer, start, stride);
        }
        inside(loop, outer.at[axis], node->inputs[0]->type.dims[axis]);
        number = index_add(writer, tap, number, size);
    }
    struct value gradient = step_value(loop, 0, &outer);
    if (node->n_inputs == 1 || loop->is_empty)
        return gradient;
    struct value winner =
        guarded_value(emitter, loop->guard, node->inputs[1], &outer, DTYPE_I32, (struct value){"0"});
    struct value own = index_value(writer, number);
    return define(writer, compute_type(node->type.dtype), both(both(gradient, winner), own),
                  "%s == %s ? %s : 0", winner.text, own.text, gradient.text);
}

static struct value scan_step(struct loop *loop, const struct position *position)
{
    int64_t axis = loop->node->attributes.axis, length = loop->node->type.dims[axis];
    struct position inner = *position;
    inner.at[axis] = open_loop(loop, length);
    inside(loop, index_add(&loop->emitter->writer, position->at[axis], inner.at[axis], -1), length);
    return step_value(loop, 0, &inner);
}

static struct value reduce_step(struct loop *loop, const struct position *position)
{
    struct position inner = *position;
    for (int axis = 0; axis < loop->node->type.rank; axis++)
        if (loop->node->attributes.reduce.axes >> axis & 1)
            inner.at[axis] = open_loop(loop, loop->node->inputs[0]->type.dims[axis]);
    return step_value(loop, 0, &inner);
}

static struct value matmul_step(struct loop *loop, const struct position *position)
{
    int rank = loop->node->type.rank, b_rank = loop->node->inputs[1]->type.rank;
    struct position a = *position, b = {0};
    for (int axis = 0; axis < b_rank; axis++)
        b.at[axis] = position->at[axis + rank - b_rank];
    a.at[rank - 1] = b.at[b_rank - 2] = open_loop(loop, loop->node->inputs[0]->type.dims[rank - 1]);
    return product(loop, &a, &b);
}

/* The input pixel that an output pixel and a tap meet. */
static const struct index *input_pixel(struct loop *loop, int axis, const struct index *output,
                                       const struct index *tap)
{
    struct writer *writer = &loop->emitter->writer;
    const struct conv_attributes *conv = &loop->node->attributes.conv;
    const struct index *start = index_affine(writer, output, conv->stride[axis], -conv->before[axis]);
    return inside(loop, index_add(writer, start, tap, conv->dilation[axis]),
                  loop->node->inputs[0]->type.dims[2 + axis]);
}

/* The input channel that filter k reads as its c-th. */
static const struct index *input_channel(struct loop *loop, const struct type *w, const struct index *k,
                                         const struct index *c)
{
    struct writer *writer = &loop->emitter->writer;
    return index_add(writer, c, index_divide(writer, k, w->dims[0] / loop->node->attributes.conv.groups),
                     w->dims[1]);
}

static struct value conv_step(struct loop *loop, const struct position *y)
{
    const struct type *filter = &loop->node->inputs[1]->type;
    struct position x = {y->at[0]}, w = {y->at[1], open_loop(loop, filter->dims[1])};
    x.at[1] = input_channel(loop, filter, w.at[0], w.at[1]);
    for (int axis = 0; axis < 2; axis++) {
        w.at[2 + axis] = open_loop(loop, filter->dims[2 + axis]);
        x.at[2 + axis] = input_pixel(loop, axis, y->at[2 + axis], w.at[2 + axis]);
    }
    return product(loop, &x, &w);
}

static struct value conv_filter_step(struct loop *loop, const struct position *w)
{
    const struct type *gradient = &loop->node->inputs[1]->type;
    struct position y = {open_loop(loop, gradient->dims[0]), w->at[0]};
    struct position x = {y.at[0], input_channel(loop, &loop->node->type, w->at[0], w->at[1])};
    for (int axis = 0; axis < 2; axis++) {
        y.at[2 + axis] = open_loop(loop, gradient->dims[2 + axis]);
        x.at[2 + axis] = input_pixel(loop, axis, y.at[2 + axis], w->at[2 + axis]);
    }
    return product(loop, &x, &y);
}

static struct value conv_data_step(struct loop *loop, const struct position *x)
{
    struct writer *writer = &loop->emitter->writer;
    const struct conv_attributes *conv = &loop->node->attributes.conv;
    const struct type *filter = &loop->node->inputs[1]->type;
    int64_t filters = filter->dims[0] / conv->groups;
    const struct index *k =
        index_add(writer, open_loop(loop, filters), index_divide(writer, x->at[1], filter->dims[1]), filters);
    struct position y = {x->at[0], k}, w = {k, index_remainder(writer, x->at[1], filter->dims[1])};
    for (int axis = 0; axis < 2; axis++) {
        w.at[2 + axis] = open_loop(loop, filter->dims[2 + axis]);
        const struct index *start =
            index_add(writer, index_affine(writer, x->at[2 + axis], 1, conv->before[axis]), w.at[2 + axis],
                      -conv->dilation[axis]);
        inside(loop, index_remainder(writer, start, conv->stride[axis]), 1);
        y.at[2 + axis] = inside(loop, index_divide(writer, start, conv->stride[axis]),
                                loop->node->inputs[0]->type.dims[2 + axis]);
    }
    return product(loop, &y, &w);
}

static struct value loop_step(struct loop *loop, const struct position *position)
{
    switch (loop->node->op) {
    case OP_WINDOW_SPREAD: return spread_step(loop, position);
    case OP_CUMSUM: return scan_step(loop, position);
    case OP_MATMUL: return matmul_step(loop, position);
    case OP_CONV: return conv_step(loop, position);
    case OP_CONV_DATA: return conv_data_step(loop, position);
    case OP_CONV_FILTER: return conv_filter_step(loop, position);
    default:
        return node_class(loop->node) == CLASS_REDUCE ? reduce_step(loop, position)
                                                      : window_step(loop, position);
    }
}

/* Where the search for a window's largest tap leaves that tap's value, which is the window's maximum. */
static struct value **found_maximum(struct emitter *emitter, const struct node *node,
                                    const struct position *position)
{
    struct {
        const struct node *operand;
        struct position position;
        struct window_attributes window;
    } key = {node->inputs[0], *position, node->attributes.window};
    return (struct value **)map_slot(&emitter->values, &key, sizeof key);
}

/* The first largest tap, or the first NaN. */
static struct value winning_tap(struct loop *loop, const struct position *position, bool per_element)
{
    struct writer *writer = &loop->emitter->writer;
    struct node maximum = *loop->node;
    maximum.op = OP_WINDOW_MAX;
    maximum.type.dtype = maximum.inputs[0]->type.dtype;
    struct value best =
        define_variable(writer, compute_type(maximum.type.dtype), per_element, identity_of(writer, &maximum));
    struct value winner = define_variable(writer, "int", per_element, "-1");
    struct loop taps = *loop;
    taps.node = &maximum;
    const char *value = window_step(&taps, position).text;
    /* With && and if, NVRTC makes a branch for each element. */
    statement(writer, here(writer, per_element),
              "{ int wins = (%s) & ((%s < 0) | (!(%s <= %s) & (%s == %s))); %s = wins ? %s : %s; %s = wins ? "
              "%s : %s; }",
              taps.is_empty           ? "0"
              : taps.guard.holds.text ? taps.guard.holds.text
                                      : "1",
              winner.text, value, best.text, best.text, best.text, best.text, value, best.text, winner.text,
              taps.tap ? index_value(writer, taps.tap).text : "0", winner.text);
    close_loops(loop);
    if (!loop->emitter->guard)
        *found_maximum(loop->emitter, loop->node, position) = arena_copy(&writer->arena, &best, sizeof best);
    return define(writer, "int", winner, "%s < 0 ? 0 : %s", winner.text, winner.text);
}

struct value loop_value(struct emitter *emitter, const struct node *node, const struct position *position)
{
    struct writer *writer = &emitter->writer;
    struct loop loop = {
        emitter, node, {.outer = emitter->guard}, .outer = writer->scope, .outer_repeats = emitter->repeats};
    bool per_element = emitter->guard && emitter->guard->holds.per_element;
    for (int axis = 0; axis < node->type.rank; axis++)
        per_element |= position->at[axis]->per_element;
    emitter->loops = true;
    if (node->op == OP_SEGMENT_REDUCE || node->op == OP_SEARCH)
        return (node->op == OP_SEARCH ? search_value : segment_value)(emitter, node, position, per_element);
    if (node->op == OP_WINDOW_ARGMAX)
        return winning_tap(&loop, position, per_element);
    const struct value *found = node->op == OP_WINDOW_MAX ? *found_maximum(emitter, node, position) : NULL;
    if (found && !found->scope->closed)
        return wrapped(writer, node, *found);
    struct value total =
        define_variable(writer, compute_type(node->type.dtype), per_element, identity_of(writer, node));
    struct value step = loop_step(&loop, position);
    statement(writer, here(writer, per_element), "%s = %s;", total.text,
              combination(writer, node, total.text, step.text));
    close_loops(&loop);
    return wrapped(writer, node, total);
}
