#include "passes/repeat.h"

/* The axis as two: one of `size`, and one of `count` repeats. */
static struct type split_axis(struct type type, int axis, int64_t size, int64_t count, enum repeat_kind kind)
{
    for (int i = type.rank++; i > axis; i--)
        type.dims[i] = type.dims[i - 1];
    type.dims[axis + (kind == REPEAT_WHOLE)] = size;
    type.dims[axis + (kind == REPEAT_EACH)] = count;
    return type;
}

struct node *build_repeat(struct graph *graph, struct node *x, int axis, int64_t size, enum repeat_kind kind)
{
    if (!x || x->type.dims[axis] == size)
        return x;
    int64_t given = x->type.dims[axis];
    struct type once = split_axis(x->type, axis, given, 1, kind), result = x->type;
    struct type repeated = split_axis(x->type, axis, given, size / given, kind);
    result.dims[axis] = size;
    x = build_broadcast(graph, build_reshape(graph, x, once.rank, once.dims), repeated.rank, repeated.dims);
    return build_reshape(graph, x, result.rank, result.dims);
}

struct node *build_sum_of_repeats(struct graph *graph, struct node *x, int axis, int64_t size,
                                  enum repeat_kind kind)
{
    if (!x || x->type.dims[axis] == size)
        return x;
    struct type repeated = split_axis(x->type, axis, size, x->type.dims[axis] / size, kind), result = x->type;
    result.dims[axis] = size;
    x = build_reduce(graph, OP_REDUCE_SUM, build_reshape(graph, x, repeated.rank, repeated.dims),
                     1 << (axis + (kind == REPEAT_EACH)));
    return build_reshape(graph, x, result.rank, result.dims);
}

struct node *build_for_every_head(struct graph *graph, const struct node *attention, int operand)
{
    return build_repeat(graph, attention->inputs[operand], 1, attention->type.dims[1], REPEAT_EACH);
}

bool has_periodic_bias(const struct node *attention)
{
    const struct type *bias = &attention->inputs[attention_bias_index(attention)]->type;
    return attention_bias_index(attention) && bias->rank == 4 && bias->dims[0] != 1 &&
           bias->dims[0] != attention->inputs[0]->type.dims[0];
}

struct node *build_bias_for_every_entry(struct graph *graph, const struct node *attention)
{
    int index = attention_bias_index(attention);
    struct node *bias = index ? attention->inputs[index] : NULL;
    return has_periodic_bias(attention) ? build_repeat(graph, bias, 0, attention->type.dims[0], REPEAT_WHOLE)
                                        : bias;
}
