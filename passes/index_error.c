#include "passes/index_error.h"

#include "ir/recipe.h"

/* The input that a tensor of indices comes from, or NULL. */
static const struct node *origin_of(const struct node *node, int depth)
{
    const struct node *origin = node->op == OP_INPUT ? node : NULL;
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

bool has_valid_indices(const struct node *gather)
{
    const struct node *indices = gather->inputs[1];
    if (!is_fixed_constant(indices))
        return false;
    uint64_t size = (uint64_t)gather->inputs[0]->type.dims[gather->attributes.axis];
    for (int64_t i = 0, count = type_count(&indices->type); i < count; i++)
        if ((uint64_t)tensor_integer_at(&indices->attributes.constant.value, i) >= size)
            return false;
    return true;
}
