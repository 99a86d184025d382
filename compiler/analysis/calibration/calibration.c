#include "compiler/analysis/calibration/calibration.h"

#include <stdlib.h>

void calibration_pin(struct calibration *calibration, struct graph *graph, struct widened_layer entry,
                     enum precision precision, const char *reason)
{
    struct arena *arena = &calibration->arena;
    const struct layer *old = graph->nodes.items[entry.node]->layer;
    struct layer pinned = {arena_format(arena, "%s", old->name), arena_format(arena, "%s", old->kind),
                           old->location, precision, arena_format(arena, "%s", reason)};
    entry.layer = arena_copy(arena, &pinned, sizeof pinned);
    FOR_NODES (node, graph)
        if (node->layer == old)
            node->layer = entry.layer;
    LIST_PUSH(calibration->widened, entry);
}

void pin_contraction(struct node *contraction, enum precision precision, const char *reason,
                     struct arena *arena)
{
    if (contraction->layer->pinned != PRECISION_AUTO)
        return;
    struct layer *layer = arena_copy(arena, contraction->layer, sizeof *layer);
    layer->pinned = precision;
    layer->pin_reason = reason;
    contraction->layer = layer;
}

void calibration_destroy(void *calibration)
{
    struct calibration *own = calibration;
    if (!own)
        return;
    free(own->widened.items);
    free(own->ranges);
    arena_release(&own->arena);
    free(own);
}
