/* Each product has two factors. One is a source pixel, which several pairs of a pixel and a tap meet and
 * which is fetched once for all of them. The other is a weight, or for a filter gradient a pixel of dy. */
#include "compiler/codegen/loops/depthwise_tile.h"

static const struct index *tile_element(struct writer *writer, const struct tile_axis *axis,
                                        const struct index *tile, int number)
{
    const struct index *phase = index_remainder(writer, tile, axis->spacing);
    return index_add(writer, index_affine(writer, phase, 1, number * axis->spacing),
                     index_divide(writer, tile, axis->spacing), axis->size * axis->spacing);
}

static struct position tile_position(struct writer *writer, const struct tile_axis *axes,
                                     const struct index *const *tile, int number)
{
    return (struct position){{[2] = tile_element(writer, &axes[0], tile[0], number / axes[1].size),
                              tile_element(writer, &axes[1], tile[1], number % axes[1].size)}};
}

struct position tile_pixel(struct writer *writer, const struct depthwise_tiling *tiling,
                           const struct tile_place *place, int number)
{
    struct position pixel = tile_position(writer, tiling->pixels, place->pixel_tile, number);
    pixel.at[0] = place->image;
    pixel.at[1] = place->channel;
    return pixel;
}

bool guard_pixel(struct emitter *emitter, const struct node *node, const struct position *position,
                 struct guard *guard)
{
    *guard = (struct guard){.outer = emitter->guard};
    return narrow_guard(emitter, guard, position->at[2], 0, node->type.dims[2]) &&
           narrow_guard(emitter, guard, position->at[3], 0, node->type.dims[3]);
}

/* A load that its guard skips gives zero, but along an axis of size 1 every position counts as inside. */
static bool loads_zero_outside(const struct emitter *emitter, const struct node *node,
                               const struct position *position)
{
    for (int axis = 2; axis < 4; axis++)
        if (node->type.dims[axis] == 1 && position->at[axis]->n_terms)
            return false;
    while (node->op == OP_TRANSPOSE)
        node = node->inputs[0];
    return emitter->context->fusion->stored[node->id] && !is_literal(node);
}

struct factor {
    struct value value; /* zero outside the tensor; without a text where the position is never inside */
    struct value inside;
};

static const struct factor *fetch(struct emitter *emitter, struct map *fetched, int operand,
                                  const struct position *position)
{
    const struct node *conv = emitter->group->members.items[0].node, *node = conv->inputs[operand];
    const struct index *key[] = {position->at[2], position->at[3]};
    void **slot = map_slot(&fetched[operand], key, sizeof key);
    if (*slot)
        return *slot;
    struct factor *factor = *slot = arena_allocate(&emitter->writer.arena, 1, sizeof *factor);
    struct guard guard;
    if (!guard_pixel(emitter, node, position, &guard))
        return factor;
    factor->inside = guard.holds;
    if (guard.holds.text && loads_zero_outside(emitter, node, position)) {
        emitter->guard = &guard;
        factor->value = node_value(emitter, node, position);
        emitter->guard = guard.outer;
    } else {
        factor->value = guarded_value(emitter, guard, node, position, conv->type.dtype, (struct value){"0"});
    }
    return factor;
}

/* The positions of the two factors. `filter` says which of its channel's filters a data gradient is at. */
static void meet(struct writer *writer, const struct node *conv, const struct position *pixel,
                 const struct position *tap, const struct index *filter, struct position factors[2])
{
    const struct conv_attributes *shape = &conv->attributes.conv;
    bool is_data = conv->op == OP_CONV_DATA;
    int64_t filters = (conv->op == OP_CONV_FILTER ? conv : conv->inputs[1])->type.dims[0] / shape->groups;
    const struct index *k = is_data ? index_add(writer, filter, pixel->at[1], filters) : pixel->at[1];
    struct position source = {{pixel->at[0], is_data ? k : index_divide(writer, k, filters)}};
    struct position weight = {{k, index_constant(writer, 0), tap->at[2], tap->at[3]}};
    for (int axis = 2; axis < 4; axis++) {
        int64_t stride = shape->stride[axis - 2], before = shape->before[axis - 2];
        int64_t dilation = shape->dilation[axis - 2];
        if (!is_data) {
            source.at[axis] = index_add(writer, index_affine(writer, pixel->at[axis], stride, -before),
                                        tap->at[axis], dilation);
            continue;
        }
        const struct index *padded = index_affine(writer, pixel->at[axis], 1, before);
        source.at[axis] = index_add(writer, index_divide(writer, padded, stride), tap->at[axis], -dilation);
        weight.at[axis] = index_add(writer, index_remainder(writer, padded, stride), tap->at[axis], stride);
    }
    factors[0] = source;
    factors[1] = conv->op == OP_CONV_FILTER ? *pixel : weight;
}

static void add_products(struct emitter *emitter, const struct depthwise_tiling *tiling,
                         const struct tile_place *place, const struct index *filter, const struct value *sums)
{
    struct writer *writer = &emitter->writer;
    const struct node *conv = emitter->group->members.items[0].node;
    struct map fetched[2] = {0};
    for (int p = 0; p < tiling->pixels[0].size * tiling->pixels[1].size; p++) {
        struct position pixel = tile_pixel(writer, tiling, place, p);
        for (int t = 0; t < tiling->taps[0].size * tiling->taps[1].size; t++) {
            struct position tap = tile_position(writer, tiling->taps, place->tap_tile, t), at[2];
            meet(writer, conv, &pixel, &tap, filter, at);
            const struct factor *source = fetch(emitter, fetched, 0, &at[0]);
            const struct factor *other = source->value.text ? fetch(emitter, fetched, 1, &at[1]) : source;
            if (!other->value.text)
                continue;
            /* A tap or a pixel past the end is left out, since zero times an infinite source is NaN. */
            struct value sum = sums[conv->op == OP_CONV_FILTER ? t : p];
            statement(writer, here(writer, sum.per_element), "%s%s += %s * %s;",
                      other->inside.text ? FORMAT(writer, "if (%s) ", other->inside.text) : "", sum.text,
                      source->value.text, other->value.text);
        }
    }
    map_release(&fetched[0]);
    map_release(&fetched[1]);
}

void multiply_tile(struct emitter *emitter, const struct depthwise_tiling *tiling,
                   const struct tile_place *place, const struct value *sums)
{
    struct writer *writer = &emitter->writer;
    const struct node *conv = emitter->group->members.items[0].node;
    struct scope *outer = writer->scope;
    int64_t filters = conv->op == OP_CONV_DATA ? conv->inputs[0]->type.dims[1] / conv->type.dims[1] : 1;
    add_products(emitter, tiling, place, open_counted_loop(writer, filters), sums);
    close_blocks_in(writer, outer);
}
