/* Seeded weights, for a model without a checkpoint.
 *
 * Each standard layer's initialiser keeps the size of its input, so a sum x + f(x) would double the variance,
 * and fifty of them overflow. The layer that ends each of a model's n residual branches is therefore scaled
 * by 1/√(2n), which bounds the growth at any depth. */
#include "base/parallel.h"
#include "base/random.h"
#include "frontend/weights/weights.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

/* A model with more than any GPU holds is a mistake, and would only fill the disk. */
enum { PIECE_ELEMENTS = 1 << 16, MOST_GIB = 512 };

struct draw {
    uint64_t key;
    double mean, deviation;
    float *data;
};

/* The layer that ends the longer side of a sum that the user wrote, or NULL. */
static const struct layer *residual_branch(const struct node *node, const int *depths)
{
    if (node->op != OP_ADD || strcmp(node->layer->kind, "add") != 0 || !node->type.rank)
        return NULL;
    const struct node *a = node->inputs[0], *b = node->inputs[1];
    if (!depths[a->id] || !depths[b->id] || !type_same_shape(&a->type, &b->type))
        return NULL;
    const struct node *end = depths[a->id] > depths[b->id] ? a : b;
    while (node_class(end) == CLASS_VIEW || end->op == OP_RELU ||
           (end->op == OP_MUL && !strcmp(end->layer->kind, "dropout")))
        end = end->inputs[0];
    return end->layer;
}

/* Collects the layers that end a residual branch. */
static void find_branch_ends(const struct graph *graph, struct map *ends)
{
    int *depths = allocate(graph->nodes.count, sizeof *depths); /* 0 for what no input reaches */
    FOR_NODES (node, graph) {
        depths[node->id] = node->op == OP_INPUT;
        for (int i = 0; i < node->n_inputs; i++)
            if (depths[node->inputs[i]->id])
                depths[node->id] = MAX(depths[node->id], depths[node->inputs[i]->id] + 1);
        const struct layer *layer = residual_branch(node, depths);
        if (layer)
            *map_slot(ends, &layer, sizeof layer) = node;
    }
    free(depths);
}

static bool needs_data(const struct weight *weight)
{
    return weight->node && !weight->node->attributes.constant.value.data;
}

static bool check_size(const struct weights *weights, struct diag *diag)
{
    double bytes = 0;
    for (size_t i = 0; i < weights->all.count; i++)
        if (needs_data(weights->all.items[i]))
            bytes += (double)type_count(&weights->all.items[i]->node->type) * sizeof(float);
    return bytes <= MOST_GIB * 0x1p30 ||
           diag_error(diag, "the weights need %.1f GiB, and random ones may take %d GiB", bytes * 0x1p-30,
                      MOST_GIB);
}

/* Integers and booleans all take the mean. */
static void fill_with_mean(const struct weight *weight, const struct tensor *value)
{
    struct tensor mean = {.type = value->type, .data = (void *)&weight->initialiser.mean};
    mean.type.dtype = DTYPE_F64;
    tensor_copy(value, &mean);
}

static void draw_piece(void *context, int64_t begin, int64_t end)
{
    struct draw draw = *(const struct draw *)context;
    for (int64_t i = begin; i < end; i++)
        draw.data[i] = (float)(draw.mean + draw.deviation * random_bell(draw.key, (uint64_t)i));
}

static void draw_weight(const void *context, const struct tensor *value)
{
    struct draw draw = *(const struct draw *)context;
    draw.data = value->data;
    parallel_for(type_count(&value->type), PIECE_ELEMENTS, draw_piece, &draw);
}

static bool initialise(const struct weight *weight, uint64_t seed, double gain, struct arena *arena,
                       struct diag *diag)
{
    struct type type = weight->node->type;
    struct tensor *value = &weight->node->attributes.constant.value;
    if (!dtype_is_float(type.dtype)) {
        if (!tensor_allocate_weight(value, &type, arena, diag))
            return false;
        fill_with_mean(weight, value);
        return true;
    }
    type.dtype = DTYPE_F32;
    *value = tensor_wrap(&type, NULL);
    struct draw draw = {XXH3_64bits_withSeed(weight->node->name, strlen(weight->node->name), seed),
                        gain * weight->initialiser.mean, gain * weight->initialiser.deviation};
    return tensor_derive(value, draw_weight, arena_copy(arena, &draw, sizeof draw), arena, diag);
}

bool weights_initialise(const struct weights *weights, uint64_t seed, struct graph *graph, struct diag *diag)
{
    struct map ends = {0};
    find_branch_ends(graph, &ends);
    bool ok = check_size(weights, diag);
    for (size_t i = 0; ok && i < weights->all.count; i++) {
        const struct weight *weight = weights->all.items[i];
        if (!needs_data(weight))
            continue;
        const struct layer *layer = weight->node->layer;
        bool ends_branch = weight->initialiser.adjustable && map_get(&ends, &layer, sizeof layer);
        ok =
            initialise(weight, seed, ends_branch ? 1 / sqrt(2 * (double)ends.count) : 1, &graph->arena, diag);
    }
    map_release(&ends);
    return ok;
}
