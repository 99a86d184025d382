#include "compiler/analysis/calibration/inherited.h"

#include <string.h>

/* Finds what a layer is called in every bucket. Those of a loop differ only in their order. */
struct layer_keys {
    struct map by_layer, counts;
};

static const char *key_of(struct layer_keys *keys, const struct layer *layer)
{
    void **slot = map_slot(&keys->by_layer, (const void *)&layer, sizeof(void *));
    if (*slot)
        return *slot;
    struct arena *arena = &keys->by_layer.keys;
    const char *name = arena_format(arena, "widened %s %s %d:%d", layer->name, layer->kind,
                                    layer->location.line, layer->location.column);
    void **count = map_slot(&keys->counts, name, strlen(name));
    if (!*count)
        *count = arena_allocate(arena, 1, sizeof(int));
    return *slot = arena_format(arena, "%s %d", name, ++*(int *)*count);
}

static void release_keys(struct layer_keys *keys)
{
    map_release(&keys->by_layer);
    map_release(&keys->counts);
}

void inherit_widths(struct graph *graph, const struct map *agreed)
{
    if (!graph->bucket || !agreed)
        return;
    struct layer_keys keys = {0};
    struct map copies = {0};
    FOR_NODES (node, graph) {
        const char *key = key_of(&keys, node->layer);
        const struct layer *wide = map_get(agreed, key, strlen(key));
        if (!wide || node->layer->pinned != PRECISION_AUTO)
            continue;
        void **copy = map_slot(&copies, key, strlen(key));
        struct layer pinned = *node->layer;
        pinned.pinned = wide->pinned;
        pinned.pin_reason = wide->pin_reason;
        node->layer = *copy = *copy ? *copy : arena_copy(&graph->arena, &pinned, sizeof pinned);
    }
    map_release(&copies);
    release_keys(&keys);
}

void bequeath_widths(const struct graph *graph, const struct calibration *calibration, struct map *agreed)
{
    if (!graph->bucket || !agreed)
        return;
    struct layer_keys keys = {0};
    FOR_NODES (node, graph)
        key_of(&keys, node->layer);
    for (size_t i = 0; i < calibration->widened.count; i++) {
        const struct layer *layer = calibration->widened.items[i].layer;
        const char *key = key_of(&keys, layer);
        struct layer kept = {.pinned = layer->pinned,
                             .pin_reason = arena_format(&agreed->keys, "%s", layer->pin_reason)};
        *map_slot(agreed, key, strlen(key)) = arena_copy(&agreed->keys, &kept, sizeof kept);
    }
    release_keys(&keys);
}
