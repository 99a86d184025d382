/* The schedule that every loop kernel follows. A thread has a position on the kept axes and walks its part of
 * the reduced ones, once for each phase. A softmax has three phases: the maximum, the sum and the result. A
 * pointwise kernel is the case without reduced axes.
 *
 * A thread past the end of either side works on the last position instead and stores nothing, so that all
 * threads reach every shuffle and barrier. */
#include "compiler/codegen/loops/walk.h"

#include "compiler/codegen/loops/combine.h"
#include "compiler/codegen/loops/live.h"
#include "compiler/codegen/loops/members.h"

struct point {
    struct position coordinates;
    struct value live; /* whether it is inside the space; without a text where it always is */
};

static struct value conjunction(struct writer *writer, struct value a, struct value b)
{
    if (!a.text || !b.text)
        return a.text ? a : b;
    return define(writer, "int", both(a, b), "%s && %s", a.text, b.text);
}

/* min(number, count - 1), with `live` saying whether the number was in range. The result is one variable, so
 * that its quotients and remainders still cancel in an address. */
static const struct index *clamp(struct writer *writer, const struct index *number, int64_t count,
                                 struct value *live)
{
    long long last = count - 1;
    if (number->n_terms <= 1 && number->high <= last)
        return number;
    struct value flat = index_value(writer, number);
    flat = define(writer, "int", flat, "%s", flat.text);
    if (number->high > last) {
        *live = define(writer, "int", flat, "(unsigned)%s <= %lldu", flat.text, last);
        flat = define(writer, "int", flat, "%s ? %s : %lld", live->text, flat.text, last);
    }
    return index_variable(writer, flat, MIN(number->high, last) + 1);
}

/* Moves a point along one side, to the vector with this flat number. */
static struct point advance(struct writer *writer, struct point point, const struct side *side,
                            const struct index *vector)
{
    const struct index *element = side->vector_width > 1
                                      ? index_add(writer, index_element(writer), vector, side->vector_width)
                                      : vector;
    int64_t below = 1;
    for (const struct digit *digit = side->digits; digit < side->digits + side->n_digits;
         below *= digit++->size) {
        const struct index **axis = &point.coordinates.at[digit->axis];
        const struct index *value =
            index_remainder(writer, index_divide(writer, element, below), digit->size);
        *axis = index_add(writer, *axis ? *axis : index_constant(writer, 0), value, digit->weight);
    }
    return point;
}

static bool walks_in(const struct member *member, int phase)
{
    return member->phase == phase && (!member->kept_only || is_parallel_reduction(member->node));
}

/* The loads of all points come before the first store, since NVRTC must assume that the two alias. */
static void walk_points(struct emitter *emitter, int phase, const struct point *points,
                        const struct value *counts, int n_points, const struct partial *partials)
{
    struct writer *writer = &emitter->writer;
    const struct group *group = emitter->group;
    for (int at = 0; at < n_points; at++) {
        const struct partial *partial = partials;
        for (const struct member *member = group->members.items;
             member < group->members.items + group->members.count; member++) {
            if (!walks_in(member, phase) ||
                (!member->kept_only && !emitter->context->fusion->stored[member->node->id]))
                continue;
            struct value value = member_value(emitter, member, &points[at].coordinates);
            if (!member->kept_only || !partial)
                continue;
            const char *total = partial->value.text;
            statement(writer, here(writer, partial->value.per_element), "%s%s = %s;",
                      counts[at].text ? FORMAT(writer, "if (%s) ", counts[at].text) : "", total,
                      combination(writer, member->node, total, value.text));
            partial++;
        }
    }
    for (int at = 0; at < n_points; at++)
        for (const struct member *member = group->members.items;
             member < group->members.items + group->members.count; member++)
            if (walks_in(member, phase) && !member->kept_only &&
                emitter->context->fusion->stored[member->node->id])
                store_member(emitter, member, &points[at].coordinates,
                             member_value(emitter, member, &points[at].coordinates), points[at].live);
}

static struct thread_place place_thread(struct writer *writer, const struct tiling *tiling,
                                        int64_t first_block)
{
    int64_t threads = (int64_t)tiling->kept.threads * tiling->reduced.threads;
    const struct index *thread = index_variable(writer, (struct value){"THREAD"}, threads);
    const struct index *block = index_variable(
        writer,
        (struct value){first_block ? FORMAT(writer, "(BLOCK - %lld)", (long long)first_block) : "BLOCK"},
        tiling->tiles * tiling->splits);
    int fastest = tiling->along_rows ? tiling->reduced.threads : tiling->kept.threads;
    const struct index *fast = index_remainder(writer, thread, fastest),
                       *slow = index_divide(writer, thread, fastest);
    int64_t neighbours = tiling->clustered ? tiling->splits : tiling->tiles;
    const struct index *near = index_remainder(writer, block, neighbours),
                       *far = index_divide(writer, block, neighbours);
    return (struct thread_place){tiling->clustered ? far : near, tiling->clustered ? near : far,
                                 tiling->along_rows ? slow : fast, tiling->along_rows ? fast : slow};
}

static const struct index *first_vector(struct writer *writer, const struct tiling *tiling,
                                        const struct index *number)
{
    return index_add(writer, index_remainder(writer, number, tiling->spacing),
                     index_divide(writer, number, tiling->spacing), tiling->spacing * tiling->unroll);
}

/* A thread's points are a whole number of rows apart, so what varies only along a row is loaded once. */
static void write_pointwise(struct emitter *emitter, const struct tiling *tiling,
                            const struct thread_place *place)
{
    struct writer *writer = &emitter->writer;
    int64_t spacing = tiling->spacing;
    struct point start = {0}, points[LARGEST_UNROLL];
    const struct index *number =
        clamp(writer, index_add(writer, place->kept, place->tile, tiling->kept.threads),
              tiling->kept.vectors / tiling->unroll, &start.live);
    const struct index *first = first_vector(writer, tiling, number);
    for (int at = 0; at < tiling->unroll; at++)
        points[at] = advance(writer, start, &tiling->kept, index_affine(writer, first, 1, at * spacing));
    walk_points(emitter, 0, points, NULL, tiling->unroll, NULL);
}

/* A thread's points in one iteration of its unrolled loop along the reduced side. `counts` says which of them
 * are inside that side. */
struct step {
    struct point points[LARGEST_UNROLL];
    struct value counts[LARGEST_UNROLL];
};

static struct step step_at(struct writer *writer, const struct tiling *tiling,
                           const struct thread_place *place, struct point kept, const struct index *iteration)
{
    int64_t threads = tiling->reduced.threads, span = threads * tiling->unroll;
    const struct index *first = index_add(writer, index_add(writer, place->reduced, place->split, span),
                                          iteration, span * tiling->splits);
    struct step step;
    for (int at = 0; at < tiling->unroll; at++) {
        struct point point = {kept.coordinates};
        const struct index *vector =
            clamp(writer, index_affine(writer, first, 1, at * threads), tiling->reduced.vectors, &point.live);
        point = advance(writer, point, &tiling->reduced, vector);
        step.counts[at] = point.live;
        point.live = conjunction(writer, point.live, kept.live);
        step.points[at] = point;
    }
    return step;
}

static void write_phase(struct emitter *emitter, const struct tiling *tiling,
                        const struct thread_place *place, struct point kept, const struct step *held,
                        int phase)
{
    struct writer *writer = &emitter->writer;
    const struct group *group = emitter->group;
    struct partial *partials = arena_allocate(&writer->arena, group->members.count, sizeof *partials);
    int n_partials = 0;
    bool walks = false;
    for (const struct member *member = group->members.items;
         member < group->members.items + group->members.count; member++) {
        walks |= walks_in(member, phase);
        if (walks_in(member, phase) && member->kept_only)
            partials[n_partials++] = (struct partial){
                member->node, define_variable(writer, compute_type(member->node->type.dtype),
                                              writer->vector_width > 1, identity_of(writer, member->node))};
    }
    if (walks && held) {
        walk_points(emitter, phase, held->points, held->counts, tiling->unroll, partials);
    } else if (walks) {
        const char *name = fresh_name(writer, 'j');
        emitter->rereads_before = tiling->along_rows ? 0 : phase;
        open_block(writer, FORMAT(writer, "for (int %s = 0; %s < %lld; %s++)", name, name,
                                  (long long)tiling->iterations, name));
        struct step step =
            step_at(writer, tiling, place, kept,
                    index_variable(writer, (struct value){name, writer->scope}, tiling->iterations));
        walk_points(emitter, phase, step.points, step.counts, tiling->unroll, partials);
        close_block(writer);
    }
    if (n_partials)
        combine_partials(emitter, tiling, place, partials, n_partials, phase);
}

static void store_kept(struct emitter *emitter, const struct tiling *tiling, const struct thread_place *place,
                       struct point kept)
{
    struct writer *writer = &emitter->writer;
    const struct group *group = emitter->group;
    struct value *values = arena_allocate(&writer->arena, group->members.count, sizeof *values);
    for (size_t i = 0; i < group->members.count; i++) {
        const struct member *member = &group->members.items[i];
        if (member->kept_only && emitter->context->fusion->stored[member->node->id])
            values[i] = is_parallel_reduction(member->node)
                            ? node_value(emitter, member->node, NULL)
                            : member_value(emitter, member, &kept.coordinates);
    }
    struct value first = index_value(
        writer, tiling->clustered ? index_add(writer, place->reduced, place->split, 1) : place->reduced);
    first.text = FORMAT(writer, "%s == 0%s%s", first.text, kept.live.text ? " && " : "",
                        kept.live.text ? kept.live.text : "");
    for (size_t i = 0; i < group->members.count; i++)
        if (values[i].text)
            store_member(emitter, &group->members.items[i], &kept.coordinates, values[i], first);
}

static void write_reduction(struct emitter *emitter, const struct tiling *tiling,
                            const struct thread_place *place)
{
    struct writer *writer = &emitter->writer;
    struct point kept = {0};
    const struct index *vector =
        clamp(writer, index_add(writer, place->kept, place->tile, tiling->kept.threads), tiling->kept.vectors,
              &kept.live);
    kept = advance(writer, kept, &tiling->kept, vector);
    /* With one iteration, each phase meets the same points, and finds their values still in registers. */
    struct step held;
    if (tiling->iterations == 1)
        held = step_at(writer, tiling, place, kept, index_constant(writer, 0));
    int last_phase = 0;
    for (size_t i = 0; i < emitter->group->members.count; i++)
        last_phase = MAX(last_phase, emitter->group->members.items[i].phase);
    open_combining(writer, tiling, last_phase + 1);
    for (int phase = 0; phase <= last_phase; phase++)
        write_phase(emitter, tiling, place, kept, tiling->iterations == 1 ? &held : NULL, phase);
    store_kept(emitter, tiling, place, kept);
}

void write_group(struct emitter *emitter, const struct tiling *tiling, int64_t first_block)
{
    struct thread_place place = place_thread(&emitter->writer, tiling, first_block);
    if (group_live_axes(emitter->group).rows) {
        const struct index *first = index_affine(&emitter->writer, place.tile, tiling->kept.threads, 0);
        skip_dead_block(emitter, tiling,
                        emitter->group->reduced ? first : first_vector(&emitter->writer, tiling, first));
    }
    (emitter->group->reduced ? write_reduction : write_pointwise)(emitter, tiling, &place);
}
