/* A thread of the forward pass or the data gradient keeps a tile of pixels in registers and walks the taps.
 * The group's other members, its epilogue, are then evaluated at each of those pixels. A thread of the filter
 * gradient keeps a tile of taps and walks the pixels.
 *
 * Sums over pixels are joined through shared memory, and then over blocks by the one that finishes last, in a
 * fixed order. A block's threads form *columns*: those of one column add to the same sums. */
#include "compiler/codegen/loops/depthwise.h"

#include "compiler/codegen/loops/depthwise_tile.h"
#include "compiler/codegen/loops/members.h"

#define FOR_MEMBERS(member, group)                                                                           \
    for (const struct member *member = (group)->members.items; /* NOLINT */                                  \
         (member) < (group)->members.items + (group)->members.count; (member)++)

static const struct node *conv_of(const struct emitter *emitter)
{
    return emitter->group->members.items[0].node;
}

/* Takes the lowest digit off a mixed-radix number. */
static const struct index *take_digit(struct writer *writer, const struct index **number, int64_t radix)
{
    const struct index *digit = index_remainder(writer, *number, radix);
    *number = index_divide(writer, *number, radix);
    return digit;
}

/* Runs what follows only where the index is below `count`, and returns it as a variable of that range. */
static const struct index *open_below(struct writer *writer, const struct index *index, int64_t count)
{
    if (index->high < count && index->n_terms <= 1)
        return index;
    const char *text = index_value(writer, index).text;
    if (index->high >= count)
        open_block(writer, FORMAT(writer, "if ((unsigned)%s < %lldu)", text, (long long)count));
    return index_variable(writer, define(writer, "int", here(writer, false), "%s", text),
                          MIN(index->high + 1, count));
}

/* Tiles that are neighbours along a column share the most source pixels. */
static void take_pixel_tile(struct writer *writer, const struct depthwise_tiling *tiling,
                            const struct index **number, struct tile_place *place)
{
    int first = tiling->channels_last ? 0 : 1;
    place->pixel_tile[first] = take_digit(writer, number, tiling->pixels[first].tiles);
    place->pixel_tile[!first] = take_digit(writer, number, tiling->pixels[!first].tiles);
}

/* `element` is the channel's number within its vector. */
static const struct index *open_channel(struct writer *writer, const struct depthwise_tiling *tiling,
                                        const struct index **number, const struct index *lane,
                                        const struct index *element)
{
    const struct index *chunk = take_digit(writer, number, divide_up(tiling->vectors, tiling->lanes));
    const struct index *vector =
        open_below(writer, index_add(writer, lane, chunk, tiling->lanes), tiling->vectors);
    return index_add(writer, element, vector, tiling->vector_width);
}

static void define_sums(struct writer *writer, struct value *sums, int count)
{
    for (int i = 0; i < count; i++)
        sums[i] = define_variable(writer, "float", writer->vector_width > 1, "0");
}

/* The point of the group's space, which has no axes of size 1. */
static struct position coordinates_of(const struct node *node, const struct position *position)
{
    struct position coordinates = {0};
    for (int axis = 0, at = 0; axis < node->type.rank; axis++)
        if (node->type.dims[axis] != 1)
            coordinates.at[at++] = position->at[axis];
    return coordinates;
}

/* Evaluates the members at a pixel and adds to the pools, or with `storing` stores them. */
static void finish_pixel(struct emitter *emitter, const struct position *pixel, const struct guard *guard,
                         const struct value *pools, bool storing)
{
    struct writer *writer = &emitter->writer;
    struct position coordinates = coordinates_of(conv_of(emitter), pixel);
    emitter->guard = guard->holds.text ? guard : NULL;
    FOR_MEMBERS(member, emitter->group)
    {
        bool is_pool = is_parallel_reduction(member->node);
        if (is_pool ? storing : member->kept_only || !emitter->context->fusion->stored[member->node->id])
            continue;
        struct value value = member_value(emitter, member, &coordinates);
        if (storing)
            store_member(emitter, member, &coordinates, value, guard->holds);
        if (!is_pool)
            continue;
        statement(writer, here(writer, pools->per_element), "%s%s += %s;",
                  guard->holds.text ? FORMAT(writer, "if (%s) ", guard->holds.text) : "", pools->text,
                  value.text);
        pools++;
    }
    emitter->guard = NULL;
}

/* The loads of all pixels come before the first store, since NVRTC must assume that the two alias. */
static void write_pixel_tile(struct emitter *emitter, const struct depthwise_tiling *tiling,
                             struct tile_place *place, const struct value *pools)
{
    struct writer *writer = &emitter->writer;
    int count = tiling->pixels[0].size * tiling->pixels[1].size;
    struct value sums[MOST_TILE_PIXELS];
    define_sums(writer, sums, count);
    struct scope *outer = writer->scope;
    for (int axis = 0; axis < 2; axis++)
        place->tap_tile[axis] = open_counted_loop(writer, tiling->taps[axis].tiles);
    multiply_tile(emitter, tiling, place, sums);
    close_blocks_in(writer, outer);

    struct guard guards[MOST_TILE_PIXELS];
    bool is_inside[MOST_TILE_PIXELS];
    for (int storing = 0; storing < 2; storing++) {
        for (int i = 0; i < count; i++) {
            struct position pixel = tile_pixel(writer, tiling, place, i);
            if (!storing) {
                is_inside[i] = guard_pixel(emitter, conv_of(emitter), &pixel, &guards[i]);
                set_node_value(emitter, conv_of(emitter), &pixel, sums[i]);
            }
            if (is_inside[i])
                finish_pixel(emitter, &pixel, &guards[i], pools, storing);
        }
    }
}

static void write_without_sums(struct emitter *emitter, const struct depthwise_tiling *tiling)
{
    struct writer *writer = &emitter->writer;
    const struct index *number =
        index_add(writer, index_variable(writer, (struct value){"THREAD"}, tiling->threads),
                  index_variable(writer, (struct value){"BLOCK"}, tiling->blocks), tiling->threads);
    number = open_below(writer, number,
                        tiling->batch * round_up(tiling->vectors, tiling->lanes) * tiling->pixels[0].tiles *
                            tiling->pixels[1].tiles);
    struct tile_place place = {0};
    const struct index *lane = take_digit(writer, &number, tiling->lanes);
    take_pixel_tile(writer, tiling, &number, &place);
    place.channel = open_channel(writer, tiling, &number, lane, index_element(writer));
    place.image = number;
    write_pixel_tile(emitter, tiling, &place, NULL);
    close_blocks_in(writer, writer->outermost);
}

struct summing {
    struct emitter *emitter;
    const struct depthwise_tiling *tiling;
    const struct index *tile, *split; /* of the block */
    int count, slots;                 /* a thread's sums, and a block's elements of each */
    const char *parts;                /* [split][sum][slot] in scratch memory, for this tile */
};

/* What the sums of one column of this block belong to. What follows runs only if that exists. */
static struct tile_place open_column(const struct summing *summing, const struct index *column,
                                     const struct index *element)
{
    struct writer *writer = &summing->emitter->writer;
    const struct depthwise_tiling *tiling = summing->tiling;
    const struct index *number = summing->tile, *lane = take_digit(writer, &column, tiling->lanes);
    struct tile_place place = {.channel = open_channel(writer, tiling, &number, lane, element)};
    if (conv_of(summing->emitter)->op != OP_CONV_FILTER) {
        place.image = number;
        return place;
    }
    number = open_below(writer, index_add(writer, column, number, tiling->tap_columns),
                        tiling->taps[0].tiles * tiling->taps[1].tiles);
    place.tap_tile[1] = take_digit(writer, &number, tiling->taps[1].tiles);
    place.tap_tile[0] = number;
    return place;
}

static void walk_pixel_tiles(const struct summing *summing, const struct value *sums)
{
    struct writer *writer = &summing->emitter->writer;
    const struct depthwise_tiling *tiling = summing->tiling;
    int holders = tiling->threads / tiling->columns;
    const struct index *holder = index_variable(writer, (struct value){"THREAD"}, tiling->threads);
    const struct index *column = take_digit(writer, &holder, tiling->columns);
    struct tile_place place = open_column(summing, column, index_element(writer));
    const struct index *step =
        index_add(writer, open_counted_loop(writer, tiling->iterations), summing->split, tiling->iterations);
    const struct index *number = open_below(writer, index_add(writer, holder, step, holders),
                                            tiling->pixels[0].tiles * tiling->pixels[1].tiles *
                                                (tiling->sums_batch ? tiling->batch : 1));
    take_pixel_tile(writer, tiling, &number, &place);
    place.image = tiling->sums_batch ? number : place.image;
    if (conv_of(summing->emitter)->op == OP_CONV_FILTER)
        multiply_tile(summing->emitter, tiling, &place, sums);
    else
        write_pixel_tile(summing->emitter, tiling, &place, sums);
    close_blocks_in(writer, writer->outermost);
}

/* Shares the numbers below `count` out among the block's threads. */
static const struct index *open_slots(const struct summing *summing, int count)
{
    struct writer *writer = &summing->emitter->writer;
    const char *name = fresh_name(writer, 'j');
    open_block(writer, FORMAT(writer, "UNROLL_1 for (int %s = THREAD; %s < %d; %s += %d)", name, name, count,
                              name, summing->tiling->threads));
    return index_variable(writer, (struct value){name, writer->scope}, count);
}

/* array[first] + array[first + distance] + ..., with all loads in flight together. */
static struct value add_up(struct writer *writer, const char *array, const struct index *first, int count,
                           int distance)
{
    struct value total = define_variable(writer, "float", false, "0");
    statement(writer, here(writer, false), "FOR_UNROLLED(part, %d) %s += %s[%s + part * %d];", count,
              total.text, array, index_value(writer, first).text, distance);
    return total;
}

/* Leaves the block's parts of the sums in scratch memory. As many go through shared memory at once as fit. */
static void publish_sums(const struct summing *summing, const struct value *sums)
{
    enum { SHARED_FLOATS = 10 << 10 };
    struct writer *writer = &summing->emitter->writer;
    const struct depthwise_tiling *tiling = summing->tiling;
    int width = tiling->vector_width, each = tiling->threads * width;
    int at_once = MIN(SHARED_FLOATS / each, summing->count);
    define_shared(writer, "float", "held", at_once * each, sizeof(float));
    for (int first = 0; first < summing->count; first += at_once) {
        int count = MIN(at_once, summing->count - first);
        for (int i = 0; i < count; i++)
            statement(writer, here(writer, false), "EACH(%d) held[%d + THREAD * %d + l] = %s;", width,
                      i * each, width, sums[first + i].text);
        statement(writer, here(writer, false), "barrier();");
        const struct index *number = open_slots(summing, count * summing->slots), *sum = number;
        const struct index *slot = take_digit(writer, &sum, summing->slots);
        struct value total =
            add_up(writer, "held", index_add(writer, slot, sum, each), each / summing->slots, summing->slots);
        const struct index *place =
            index_add(writer, index_affine(writer, number, 1, (int64_t)first * summing->slots),
                      summing->split, (int64_t)summing->count * summing->slots);
        statement(writer, here(writer, false), "%s[%s] = %s;", summing->parts,
                  index_value(writer, place).text, total.text);
        close_block(writer);
        statement(writer, here(writer, false), "barrier();");
    }
}

static struct value total_of(const struct summing *summing, const struct index *sum, const struct index *slot)
{
    struct writer *writer = &summing->emitter->writer;
    return add_up(writer, summing->parts, index_add(writer, slot, sum, summing->slots),
                  summing->tiling->splits, summing->count * summing->slots);
}

static struct tile_place open_slot(const struct summing *summing, const struct index *slot)
{
    const struct index *element = take_digit(&summing->emitter->writer, &slot, summing->tiling->vector_width);
    return open_column(summing, slot, element);
}

static void store_members(struct emitter *emitter, const struct position *position, bool kept_only)
{
    const struct group *group = emitter->group;
    struct position coordinates = coordinates_of(conv_of(emitter), position);
    for (int storing = 0; storing < 2; storing++) {
        FOR_MEMBERS(member, group)
        {
            if (member->kept_only != kept_only || !emitter->context->fusion->stored[member->node->id])
                continue;
            struct value value = is_parallel_reduction(member->node)
                                     ? node_value(emitter, member->node, NULL)
                                     : member_value(emitter, member, &coordinates);
            if (storing)
                store_member(emitter, member, &coordinates, value, (struct value){0});
        }
    }
}

static void finish_filter(const struct summing *summing)
{
    struct emitter *emitter = summing->emitter;
    struct writer *writer = &emitter->writer;
    const struct tile_axis *taps = summing->tiling->taps;
    const struct index *tap = open_slots(summing, summing->count * summing->slots);
    const struct index *slot = take_digit(writer, &tap, summing->slots);
    struct value total = total_of(summing, tap, slot);
    struct tile_place place = open_slot(summing, slot);
    struct position position = {{place.channel, index_constant(writer, 0)}};
    for (int axis = 1; axis >= 0; axis--)
        position.at[2 + axis] = open_below(writer,
                                           index_add(writer, take_digit(writer, &tap, taps[axis].size),
                                                     place.tap_tile[axis], taps[axis].size),
                                           taps[axis].extent);
    set_node_value(emitter, conv_of(emitter), &position, total);
    store_members(emitter, &position, false);
}

static void finish_pools(const struct summing *summing)
{
    struct emitter *emitter = summing->emitter;
    struct writer *writer = &emitter->writer;
    const struct index *slot = open_slots(summing, summing->slots), *zero = index_constant(writer, 0);
    int64_t number = 0;
    FOR_MEMBERS(member, emitter->group)
    if (is_parallel_reduction(member->node))
        set_reduction_value(emitter, member->node, total_of(summing, index_constant(writer, number++), slot));
    struct tile_place place = open_slot(summing, slot);
    store_members(emitter, &(struct position){{place.image, place.channel, zero, zero}}, true);
}

static void write_with_sums(struct emitter *emitter, const struct depthwise_tiling *tiling)
{
    struct writer *writer = &emitter->writer;
    bool filter = conv_of(emitter)->op == OP_CONV_FILTER;
    int64_t tiles = tiling->blocks / tiling->splits;
    struct summing summing = {
        emitter, tiling, .split = index_variable(writer, (struct value){"BLOCK"}, tiling->blocks),
        .count = filter ? tiling->taps[0].size * tiling->taps[1].size : emitter->group->n_reductions,
        .slots = tiling->columns * tiling->vector_width};
    summing.tile = take_digit(writer, &summing.split, tiles);
    struct value sums[MOST_TILE_TAPS];
    define_sums(writer, sums, summing.count);
    walk_pixel_tiles(&summing, sums);

    int64_t length = (int64_t)tiling->splits * summing.count * summing.slots;
    const char *tile = index_value(writer, summing.tile).text;
    struct kernel_operand scratch = {OPERAND_PARTIALS, conv_of(emitter), true,
                                     (uint64_t)(tiles * length) * sizeof(float)};
    summing.parts =
        FORMAT(writer, "(%s + (i64)%s * %lld)", operand_name(emitter, scratch), tile, (long long)length);
    publish_sums(&summing, sums);
    if (tiling->splits > 1) {
        struct kernel_operand counters = {OPERAND_COUNTERS, NULL, true, 4 * (uint64_t)tiles};
        statement(writer, here(writer, false), "SHARED int is_last;");
        open_block(writer, FORMAT(writer, "if (finishes_last(%s + %s, %d, &is_last))",
                                  operand_name(emitter, counters), tile, tiling->splits));
    }
    (filter ? finish_filter : finish_pools)(&summing);
    close_blocks_in(writer, writer->outermost);
}

void write_depthwise(const struct group *group, const struct kernel_context *context,
                     struct operands *operands, struct kernel *kernel, struct text *body)
{
    struct depthwise_tiling tiling = choose_depthwise_tiling(group, context);
    struct emitter emitter;
    emitter_open(&emitter, group, context, operands, tiling.vector_width);
    emitter.predicates_loads = true;
    (tiling.sums ? write_with_sums : write_without_sums)(&emitter, &tiling);
    report_watches(&emitter);
    text_format(body, "%s", text_string(&emitter.writer.outermost->text));
    emitter_release(&emitter);
    kernel->blocks = (uint32_t)tiling.blocks;
    kernel->threads = (uint32_t)tiling.threads;
    /* Left to itself, NVRTC may save registers for more blocks, and then waits for each load in turn. */
    kernel->resident = 512 / (int)round_up(tiling.threads, 32);
    kernel->cooperates = tiling.sums;
    kernel->schedule =
        arena_format(context->arena,
                     "loop kernel: depthwise, tiles of %dx%d pixels by %dx%d taps, %d channels at a time%s",
                     tiling.pixels[0].size, tiling.pixels[1].size, tiling.taps[0].size, tiling.taps[1].size,
                     tiling.vector_width, tiling.splits > 1 ? ", split over blocks" : "");
}
