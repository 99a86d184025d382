#include "compiler/analysis/calibration/suspects.h"

#include "base/map.h"
#include "ir/reference/evaluate.h"
#include "passes/precision/fp8.h"
#include "passes/rewrite.h"

#include <math.h>
#include <stdlib.h>

enum { NOBODY = -1 };

struct layer_copy {
    struct layer layer;
    int owner;
    bool leads, is_placed;
};

struct ranking {
    suspect_list *suspects;
    int *owner;             /* by node id: the suspect that decides how the value is stored */
    int *readers_left;      /* by node id */
    struct tensor *rounded; /* by node id, while it has readers */
    enum dtype half;
    struct diag *diag;
};

static bool makes_narrow_values(const struct node *node)
{
    bool is_table = node->op == OP_GATHER && is_weight(node->inputs[0]);
    return dtype_is_float(node->type.dtype) &&
           (node_multiplies(node) || node->op == OP_NORMALIZE || is_table);
}

static int latest_owner(const int *owners, const struct node *node)
{
    int owner = NOBODY;
    for (int i = 0; i < node->n_inputs; i++)
        owner = MAX(owner, owners[node->inputs[i]->id]);
    return owner;
}

static struct layer_copy *copy_of(struct map *copies, struct graph *graph, const struct layer *layer)
{
    void **slot = map_slot(copies, (const void *)&layer, sizeof(const struct layer *));
    if (!*slot)
        *slot = arena_copy(&graph->arena, &(struct layer_copy){*layer, NOBODY}, sizeof(struct layer_copy));
    return *slot;
}

suspect_list group_suspects(struct graph *graph)
{
    suspect_list suspects = {0};
    struct map copies = {0};
    int *owners = allocate(graph->nodes.count, sizeof *owners);
    FOR_NODES (node, graph)
        copy_of(&copies, graph, node->layer)->leads |= makes_narrow_values(node);
    FOR_NODES (node, graph) {
        struct layer_copy *copy = copy_of(&copies, graph, node->layer);
        owners[node->id] = NOBODY;
        if (copy->layer.pinned != PRECISION_AUTO || node_class(node) == CLASS_LEAF)
            continue;
        if (copy->owner == NOBODY && copy->leads) {
            copy->owner = (int)suspects.count;
            LIST_PUSH(suspects, (struct suspect){.position = node->id});
        } else if (copy->owner == NOBODY) {
            copy->owner = latest_owner(owners, node);
        }
        if (copy->owner != NOBODY && !copy->is_placed && suspects.items)
            LIST_PUSH(suspects.items[copy->owner].layers, (struct suspect_layer){&copy->layer, node->id});
        copy->is_placed = copy->owner != NOBODY;
        owners[node->id] = copy->owner;
    }
    FOR_NODES (node, graph)
        node->layer = &copy_of(&copies, graph, node->layer)->layer;
    map_release(&copies);
    free(owners);
    return suspects;
}

static void find_owners(const struct graph *graph, const struct ranking *ranking)
{
    struct map by_layer = {0};
    for (struct suspect *suspect = ranking->suspects->items;
         suspect < ranking->suspects->items + ranking->suspects->count; suspect++)
        for (size_t i = 0; i < suspect->layers.count; i++)
            *map_slot(&by_layer, (const void *)&suspect->layers.items[i].layer, sizeof(struct layer *)) =
                suspect;
    FOR_NODES (node, graph) {
        const struct suspect *owner = map_get(&by_layer, (const void *)&node->layer, sizeof(struct layer *));
        ranking->owner[node->id] =
            owner && node_class(node) != CLASS_LEAF ? (int)(owner - ranking->suspects->items) : NOBODY;
    }
    map_release(&by_layer);
}

/* NaN when the node cannot be evaluated so, as with an index that was computed in floats. */
static double local_error(const struct ranking *ranking, const struct node *node, const struct tensor *exact)
{
    struct tensor *operands = allocate((size_t)node->n_inputs, sizeof *operands), result;
    for (int i = 0; i < node->n_inputs; i++) {
        const struct node *operand = node->inputs[i];
        operands[i] = ranking->rounded[operand->id];
        if (!node_multiplies(node) && node_class(operand) == CLASS_LEAF && operand->op != OP_INPUT)
            operands[i] = operand->attributes.constant.value;
    }
    struct diag ignored = {0};
    double error = NAN;
    if (evaluate_node(node, operands, &result, &ignored)) {
        error = tensor_relative_error(&result, exact);
        free(result.data);
    }
    diag_clear(&ignored);
    free(operands);
    return error;
}

static void blame(const struct ranking *ranking, const struct node *node, double error)
{
    int owner = ranking->owner[node->id];
    if (owner != NOBODY)
        ranking->suspects->items[owner].local_error =
            fmax(ranking->suspects->items[owner].local_error, error);
}

static void keep_rounded(struct ranking *ranking, const struct node *node, const struct tensor *value)
{
    struct type type = node->type;
    type.dtype = dtype_is_float(type.dtype) ? ranking->half : type.dtype;
    if (ranking->readers_left[node->id] && tensor_allocate(&ranking->rounded[node->id], &type, ranking->diag))
        tensor_copy(&ranking->rounded[node->id], value);
}

/* What a node magnifies was lost where its operands were stored, so their owners share the blame. */
static void observe(void *context, const struct node *node, const struct tensor *value)
{
    struct ranking *ranking = context;
    if (diag_failed(ranking->diag))
        return;
    int owner = ranking->owner[node->id];
    if (owner != NOBODY && dtype_is_float(node->type.dtype) && node_class(node) != CLASS_VIEW &&
        node->op != OP_RESULT) {
        struct suspect *suspect = &ranking->suspects->items[owner];
        double error = local_error(ranking, node, value);
        suspect->largest = fmax(suspect->largest, tensor_range(value).largest);
        blame(ranking, node,
              ranking->half == DTYPE_F16 && suspect->largest > LARGEST_FP16 ? INFINITY : error);
        for (int i = 0; i < node->n_inputs; i++)
            blame(ranking, node->inputs[i], error);
    }
    keep_rounded(ranking, node, value);
    for (int i = 0; i < node->n_inputs; i++) {
        int id = node->inputs[i]->id;
        if (--ranking->readers_left[id] == 0) {
            free(ranking->rounded[id].data);
            ranking->rounded[id].data = NULL;
        }
    }
}

static int compare_suspects(const void *left, const void *right)
{
    const struct suspect *a = left, *b = right;
    return a->local_error != b->local_error ? (a->local_error < b->local_error ? 1 : -1)
                                            : a->position - b->position;
}

bool rank_suspects(const struct graph *graph, const struct tensor *inputs, enum dtype half,
                   suspect_list *suspects, struct diag *diag)
{
    size_t count = graph->nodes.count;
    if (!suspects->count)
        return true;
    struct ranking ranking = {suspects,
                              allocate(count, sizeof(int)),
                              allocate(count, sizeof(int)),
                              allocate(count, sizeof(struct tensor)),
                              half,
                              diag};
    find_owners(graph, &ranking);
    FOR_NODES (node, graph)
        for (int i = 0; i < node->n_inputs; i++)
            ranking.readers_left[node->inputs[i]->id]++;
    bool ranked = evaluate_graph(graph, inputs, NULL, observe, &ranking, diag) && !diag_failed(diag);
    qsort(suspects->items, suspects->count, sizeof *suspects->items, compare_suspects);
    for (size_t id = 0; id < count; id++)
        free(ranking.rounded[id].data);
    free(ranking.rounded);
    free(ranking.readers_left);
    free(ranking.owner);
    return ranked;
}

void rank_suspects_by_gain(const struct graph *graph, const struct range *ranges, suspect_list *suspects)
{
    struct ranking ranking = {suspects, allocate(graph->nodes.count, sizeof(int))};
    const char **obstacles = find_fp8_obstacles(graph, ranges);
    find_owners(graph, &ranking);
    FOR_NODES (node, graph)
        if (node_flops(node) > 0 && !obstacles[node->id])
            blame(&ranking, node, 1 / node_flops(node));
    if (suspects->count)
        qsort(suspects->items, suspects->count, sizeof *suspects->items, compare_suspects);
    free((void *)obstacles);
    free(ranking.owner);
}

void pin_suspect(const struct suspect *suspect, enum precision precision, const char *reason,
                 struct graph *graph, struct calibration *calibration)
{
    for (size_t i = 0; i < suspect->layers.count; i++) {
        struct widened_layer entry = {suspect->layers.items[i].node,
                                      .n_followers = i ? 0 : suspect->layers.count - 1, i > 0};
        calibration_pin(calibration, graph, entry, precision, reason);
    }
}

void suspects_release(suspect_list *suspects)
{
    for (size_t i = 0; i < suspects->count; i++)
        free(suspects->items[i].layers.items);
    free(suspects->items);
}
