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
#include <unistd.h>
#include <xxhash.h>

enum { PIECE_ELEMENTS = 1 << 16 };

struct piece {
    float *data;
    uint64_t key;
    int64_t begin, end;
    double mean, deviation;
};

typedef LIST(struct piece) piece_list;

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

static bool check_memory(const struct weights *weights, struct diag *diag)
{
    double bytes = 0, memory = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    for (size_t i = 0; i < weights->all.count; i++)
        if (needs_data(weights->all.items[i]))
            bytes += (double)type_count(&weights->all.items[i]->node->type) * sizeof(float);
    return bytes < memory ||
           diag_error(diag, "the weights need %.1f GiB, but this machine has %.1f GiB of memory",
                      bytes * 0x1p-30, memory * 0x1p-30);
}

/* Integers and booleans all take the mean. */
static void fill_with_mean(const struct weight *weight, const struct tensor *value)
{
    struct tensor mean = {.type = value->type, .data = (void *)&weight->initialiser.mean};
    mean.type.dtype = DTYPE_F64;
    tensor_copy(value, &mean);
}

static bool plan_weight(const struct weight *weight, uint64_t seed, double gain, piece_list *pieces,
                        struct graph *graph, struct diag *diag)
{
    struct type type = weight->node->type;
    type.dtype = dtype_is_float(type.dtype) ? DTYPE_F32 : type.dtype;
    struct tensor *value = &weight->node->attributes.constant.value;
    if (!tensor_allocate_weight(value, &type, &graph->arena, diag))
        return false;
    if (type.dtype != DTYPE_F32) {
        fill_with_mean(weight, value);
        return true;
    }
    uint64_t key = XXH3_64bits_withSeed(weight->node->name, strlen(weight->node->name), seed);
    for (int64_t begin = 0, count = type_count(&type); begin < count; begin += PIECE_ELEMENTS)
        LIST_PUSH(*pieces,
                  (struct piece){value->data, key, begin, MIN(begin + PIECE_ELEMENTS, count),
                                 gain * weight->initialiser.mean, gain * weight->initialiser.deviation});
    return true;
}

static void fill_pieces(void *context, int64_t begin, int64_t end)
{
    for (int64_t i = begin; i < end; i++) {
        struct piece piece = ((const struct piece *)context)[i];
        for (int64_t j = piece.begin; j < piece.end; j++)
            piece.data[j] = (float)(piece.mean + piece.deviation * random_bell(piece.key, (uint64_t)j));
    }
}

bool weights_initialise(const struct weights *weights, uint64_t seed, struct graph *graph, struct diag *diag)
{
    struct map ends = {0};
    piece_list pieces = {0};
    find_branch_ends(graph, &ends);
    bool planned = check_memory(weights, diag);
    for (size_t i = 0; planned && i < weights->all.count; i++) {
        const struct weight *weight = weights->all.items[i];
        if (!needs_data(weight))
            continue;
        const struct layer *layer = weight->node->layer;
        bool ends_branch = weight->initialiser.adjustable && map_get(&ends, &layer, sizeof layer);
        planned = plan_weight(weight, seed, ends_branch ? 1 / sqrt(2 * (double)ends.count) : 1, &pieces,
                              graph, diag);
    }
    if (planned)
        parallel_for((int64_t)pieces.count, 4, fill_pieces, pieces.items);
    free(pieces.items);
    map_release(&ends);
    return planned;
}
