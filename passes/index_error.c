#include "passes/index_error.h"

#include "ir/recipe.h"

#include <string.h>

/* The input that a tensor of indices comes from, or NULL. */
static const struct node *origin_of(const struct node *node, int depth)
{
    const struct node *origin = node->op == OP_INPUT && strcmp(node->name, SIZES_INPUT) != 0 ? node : NULL;
    int first = node->op == OP_WHERE; /* a condition is no index */
    for (int i = first; !origin && depth && i < MIN(node->n_inputs, 3); i++)
        origin = origin_of(node->inputs[i], depth - 1);
    return origin;
}

const char *index_error_message(const struct node *gather, struct arena *arena)
{
    const struct node *origin = origin_of(gather->inputs[1], 12);
    const struct layer *layer = gather->layer;
    return arena_format(arena, "%s%s%s gives an index outside [0, %lld) to %s%s%s",
                        origin ? "input '" : "the model", origin ? origin->name : "", origin ? "'" : "",
                        (long long)gather->inputs[0]->type.dims[gather->attributes.axis], layer->kind,
                        *layer->name ? " " : "", layer->name);
}

/* minimum(relu(i), last), as look_up_within makes it. */
static bool is_clamped(const struct node *indices, int64_t size)
{
    indices = node_under_views(indices);
    if (indices->op != OP_MINIMUM || indices->type.dtype != DTYPE_I32 ||
        node_under_views(indices->inputs[0])->op != OP_RELU)
        return false;
    const struct node *last = indices->inputs[1];
    return is_fixed_constant(last) && type_count(&last->type) == 1 &&
           (uint64_t)tensor_integer_at(&last->attributes.constant.value, 0) < (uint64_t)size;
}

bool has_valid_indices(const struct node *gather)
{
    const struct node *indices = gather->inputs[1];
    uint64_t size = (uint64_t)gather->inputs[0]->type.dims[gather->attributes.axis];
    if (!is_fixed_constant(indices))
        return is_clamped(indices, (int64_t)size);
    for (int64_t i = 0, count = type_count(&indices->type); i < count; i++)
        if ((uint64_t)tensor_integer_at(&indices->attributes.constant.value, i) >= size)
            return false;
    return true;
}
