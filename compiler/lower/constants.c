/* The bytes of a plan's constants. Where they do not fit in memory, the plan gets a source that converts one
 * constant at a time for whoever reads them. */
#include "base/bulk.h"
#include "base/deferred.h"
#include "base/parallel.h"
#include "compiler/lower/lowering.h"
#include "ir/quantize.h"
#include "runtime/plan/query.h"

#include <string.h>

enum { BYTES_AT_A_TIME = 1 << 18 };

struct conversion {
    struct tensor value, stored; /* the second has no data */
    uint64_t offset, size;       /* without the padding */
    const void *elements;        /* of a 4-bit constant, a byte for each; deferred */
    const void *bytes;           /* with the padding; deferred */
};

struct conversions {
    struct plan_source source;
    struct conversion *items;
    size_t count;
};

static struct tensor stored_form(const struct node *leaf, void *bytes)
{
    struct tensor stored = {leaf->type, .data = bytes};
    memcpy(stored.strides, packed_placement(leaf, leaf->order).strides, sizeof stored.strides);
    return stored;
}

void write_leaf(const struct node *leaf, void *bytes)
{
    struct tensor stored = stored_form(leaf, bytes);
    tensor_copy(&stored, &leaf->attributes.constant.value);
}

static void write_elements(const void *context, void *bytes)
{
    const struct conversion *conversion = context;
    struct tensor stored = conversion->stored;
    stored.data = bytes;
    tensor_copy(&stored, &conversion->value);
}

struct packing {
    const uint8_t *elements;
    uint8_t *bytes;
};

static void pack_pairs(void *context, int64_t begin, int64_t end)
{
    struct packing job = *(const struct packing *)context;
    for (int64_t i = begin; i < end; i++)
        job.bytes[i] = (uint8_t)((job.elements[2 * i] & 15) | job.elements[2 * i + 1] << 4);
}

static void write_constant(const void *context, void *bytes)
{
    const struct conversion *conversion = context;
    memset((char *)bytes + conversion->size, 0, plan_aligned(conversion->size) - conversion->size);
    if (!conversion->elements) {
        write_elements(conversion, bytes);
        return;
    }
    int64_t count = type_count(&conversion->stored.type);
    struct packing job = {deferred_hold(conversion->elements), bytes};
    parallel_for(count / 2, BYTES_AT_A_TIME, pack_pairs, &job);
    if (count % 2)
        job.bytes[count / 2] = job.elements[count - 1] & 15;
    deferred_release(conversion->elements);
}

static bool visit_conversions(const struct plan_source *source, plan_visitor *visit, void *context)
{
    const struct conversions *all = (const struct conversions *)source;
    bool ok = true;
    for (const struct conversion *each = all->items; ok && each < all->items + all->count; each++) {
        ok = visit(context, each->offset,
                   (struct plan_bytes){deferred_hold(each->bytes), plan_aligned(each->size)});
        deferred_release(each->bytes);
    }
    return ok;
}

static struct conversions *list_conversions(const struct shared_lowering *shared, struct arena *arena)
{
    struct conversions *all = arena_allocate(arena, 1, sizeof *all);
    *all = (struct conversions){{visit_conversions},
                                arena_allocate(arena, shared->constants.count, sizeof *all->items)};
    for (size_t i = 0; i < shared->constants.count; i++) {
        const struct node *node = shared->constants.items[i].node;
        if (!type_count(&node->type))
            continue;
        struct conversion *each = &all->items[all->count++];
        *each =
            (struct conversion){node->attributes.constant.value, stored_form(node, NULL),
                                shared->constants.items[i].offset, node_bytes(node, type_count(&node->type))};
        if (node_is_packed(node))
            each->elements = deferred_create(type_bytes(&node->type), write_elements, each, arena);
        each->bytes = deferred_create(plan_aligned(each->size), write_constant, each, arena);
    }
    return all;
}

bool write_constants(struct lowering *lowering, struct diag *diag)
{
    const struct shared_lowering *shared = lowering->shared;
    struct plan *plan = &lowering->compilation->plan;
    if (!bulk_fits(shared->constant_bytes)) {
        plan->constants.size = shared->constant_bytes;
        plan->constant_source = &list_conversions(shared, &lowering->compilation->arena)->source;
        return true;
    }
    struct arena scratch = {0};
    const struct conversions *all = list_conversions(shared, &scratch);
    char *bytes = zeroed_bytes(lowering, &plan->constants, shared->constant_bytes, diag);
    for (size_t i = 0; bytes && i < all->count; i++)
        write_constant(&all->items[i], bytes + all->items[i].offset);
    arena_release(&scratch);
    return bytes != NULL;
}

static void destroy_graph(void *graph)
{
    graph_destroy(graph);
}

void compilation_take_graph(struct compilation *compilation, struct graph *graph)
{
    if (compilation->plan.constant_source)
        arena_adopt(&compilation->arena, graph, destroy_graph);
    else
        graph_destroy(graph);
}
