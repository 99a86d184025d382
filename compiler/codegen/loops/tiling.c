#include "compiler/codegen/loops/tiling.h"

#include "compiler/codegen/loops/live.h"
#include "compiler/codegen/loops/members.h"
#include "runtime/plan/plan.h"

#include <stdlib.h>
#include <string.h>

/* The most accesses for one block of a cluster. */
enum { MOST_ACCESSES_PER_BLOCK = 6144 };

enum { MOST_THREADS = 1024 };

/* An H200 starts 0.8 blocks in a nanosecond, so one that moves fewer bytes than this wastes bandwidth. */
enum { FEWEST_BLOCK_BYTES = 8 << 10 };

/* Vectors of up to so many elements, as an odd length leaves, need more loads in flight. */
enum { NARROW_VECTOR = 2 };

/* Elements up to this far apart still share sectors of memory. */
enum { NEAR_STEP = 4 };

/* How the group accesses its large tensors, found by generating its code once and discarding it. */
struct access_profile {
    size_t narrowest;  /* element size */
    bool flat;         /* each is contiguous in the order of the iteration space */
    int crossing_axis; /* the fastest axis of a large operand in another layout, or -1 */
    bool loops;
    int n_large;         /* accesses to large tensors */
    int n_along_rows;    /* accesses to small ones that vary along the innermost axis, as a bias does */
    int n_reduced_reads; /* the large accesses up to the last reduction */
    unsigned small_axes; /* those along which such a small access varies */
    double crossing;     /* accesses for each element, to that operand */
    double straight;     /* and to all that are contiguous along the innermost axis */
};

/* The axis along which the access is contiguous, or -1. Inside a loop a small stride counts too, as that of a
 * strided window. */
static int fastest_axis(const struct group *group, const struct position *coordinates, struct traffic traffic)
{
    int fastest = -1;
    int64_t least = traffic.repeats > 1 ? NEAR_STEP : 1;
    for (int i = group->space.rank - 1; i >= 0; i--) {
        int64_t factor = index_factor(traffic.address, coordinates->at[group->order[i]]);
        if (factor > 0 && factor <= least) {
            fastest = group->order[i];
            least = factor;
        }
    }
    return fastest;
}

static void profile_access(const struct group *group, const struct position *coordinates,
                           struct traffic traffic, struct access_profile *profile)
{
    profile->narrowest = MIN(profile->narrowest, dtype_size(traffic.node->type.dtype));
    int64_t stride = 1;
    profile->n_large++;
    for (int i = group->space.rank - 1; i >= 0; stride *= group->space.dims[group->order[i--]])
        profile->flat &= index_factor(traffic.address, coordinates->at[group->order[i]]) == stride;
    int64_t step = index_factor(traffic.address, coordinates->at[group->order[group->space.rank - 1]]);
    int fastest = fastest_axis(group, coordinates, traffic);
    if (step <= NEAR_STEP) {
        profile->straight += step ? traffic.repeats : 0;
    } else if (fastest >= 0 && traffic.repeats >= profile->crossing) {
        profile->crossing_axis = fastest;
        profile->crossing = traffic.repeats;
    }
}

/* Whether the address does not depend on `axes`. The first row, which batch statistics subtract from every
 * other, is read so, and stays in the cache. */
static bool is_same_along(const struct index *address, const struct position *coordinates, unsigned axes)
{
    int n_found = 0;
    for (int axis = 0; axis < MAX_RANK && coordinates->at[axis]; axis++)
        n_found += !(axes >> axis & 1) && index_factor(address, coordinates->at[axis]);
    return axes && n_found == address->n_terms;
}

static struct access_profile profile_group(const struct group *group, const struct kernel_context *context)
{
    struct emitter emitter;
    struct operands operands = {0};
    emitter_open(&emitter, group, context, &operands, 1);
    struct position coordinates = {0};
    for (int axis = 0; axis < group->space.rank; axis++)
        coordinates.at[axis] = index_variable(
            &emitter.writer, (struct value){fresh_name(&emitter.writer, 'a')}, group->space.dims[axis]);
    size_t before_results = 0;
    for (size_t i = 0; i < group->members.count; i++) {
        const struct member *member = &group->members.items[i];
        struct value value = member_value(&emitter, member, &coordinates);
        if (is_parallel_reduction(member->node)) {
            set_reduction_value(&emitter, member->node, value);
            before_results = emitter.traffic.count;
        }
        store_member(&emitter, member, &coordinates, value, (struct value){0});
    }
    struct access_profile profile = {4, true, -1, emitter.loops};
    for (size_t i = 0; group->space.rank && i < emitter.traffic.count; i++) {
        struct traffic traffic = emitter.traffic.items[i];
        if (type_count(&traffic.node->type) * 8 > type_count(&group->space) &&
            !is_same_along(traffic.address, &coordinates, group->reduced)) {
            profile_access(group, &coordinates, traffic, &profile);
            profile.n_reduced_reads += i < before_results;
        } else if (index_depends_on(traffic.address, coordinates.at[group->order[group->space.rank - 1]])) {
            profile.n_along_rows++;
            for (int axis = 0; axis < group->space.rank; axis++)
                profile.small_axes |= (unsigned)index_depends_on(traffic.address, coordinates.at[axis])
                                      << axis;
        }
    }
    emitter_release(&emitter);
    free(operands.list.items);
    return profile;
}

static void add_digit(struct side *side, int axis, int64_t size, int64_t weight)
{
    side->digits[side->n_digits++] = (struct digit){axis, size, weight};
    side->vectors *= size;
}

static int64_t power_of_two_above(int64_t value)
{
    int64_t power = 1;
    while (power < value)
        power *= 2;
    return power;
}

/* Each vector element of a column reduction has slots of its own in a block's 48 KiB of shared memory. */
static int widest_vector(const struct group *group)
{
    for (size_t i = 0; i < group->members.count; i++) {
        const struct node *node = group->members.items[i].node;
        if (is_parallel_reduction(node) && dtype_size(node->type.dtype) > 4)
            return 4;
    }
    return 8;
}

static int choose_vector_width(const struct side *inner, const struct access_profile *profile,
                               int64_t elements, int64_t gpu_threads)
{
    int vector_width = profile->narrowest <= 2 ? 8 : 4;
    int64_t run = profile->flat ? inner->vectors : inner->n_digits ? inner->digits[0].size : 1;
    /* Long loops in few threads leave the GPU idle. */
    while (run % vector_width ||
           (profile->loops && vector_width > 1 && elements / vector_width < gpu_threads / 8))
        vector_width /= 2;
    return vector_width;
}

/* Tiles a transposition. A warp covers a short run of the axis that stores are contiguous in, and then goes
 * along the one that loads are contiguous in, so both use whole sectors. Where no run of 16 bytes divides the
 * axis, the stores are only broken up for an operand that is read more often than all the others. */
static void cross_axes(struct tiling *tiling, const struct access_profile *profile)
{
    struct side *side = &tiling->kept, crossed = {.vector_width = side->vector_width, .vectors = 1};
    struct digit inner = side->digits[0];
    int64_t run = MIN(inner.size, 64 / (int64_t)profile->narrowest);
    while (run > side->vector_width && (inner.size % run || run % side->vector_width))
        run--;
    bool is_short = run * (int64_t)profile->narrowest < 16 && run != inner.size;
    if (run < 1 || inner.size % run || (is_short && profile->crossing <= profile->straight))
        return;
    add_digit(&crossed, inner.axis, run, 1);
    for (int i = 1; i < side->n_digits; i++)
        if (side->digits[i].axis == profile->crossing_axis)
            add_digit(&crossed, profile->crossing_axis, side->digits[i].size, 1);
    add_digit(&crossed, inner.axis, inner.size / run, run);
    for (int i = 1; i < side->n_digits; i++)
        if (side->digits[i].axis != profile->crossing_axis)
            add_digit(&crossed, side->digits[i].axis, side->digits[i].size, 1);
    *side = crossed;
    tiling->transposes = true;
}

/* The tuner's shape if it is for this kind of schedule, else one that changes nothing. */
static struct launch_shape shape_for(const struct kernel_context *context, enum schedule_kind kind)
{
    return context->shape && context->shape->kind == kind ? *context->shape : (struct launch_shape){0};
}

/* How many vectors a thread's points are spread over: one image, where the small operands differ from image
 * to image as a group norm's statistics do, and else all. */
static int64_t span_of_points(const struct tiling *tiling, const struct access_profile *profile, int unroll)
{
    const struct side *side = &tiling->kept;
    int64_t span = side->vectors;
    if (tiling->transposes || side->n_digits < 3 || side->digits[0].size % side->vector_width)
        return span;
    for (int i = side->n_digits - 1; i > 1 && profile->small_axes >> side->digits[i].axis & 1; i--)
        span /= side->digits[i].size;
    return span / (side->digits[0].size / side->vector_width) % unroll ? side->vectors : span;
}

/* Where a kernel stops after the live rows, a thread's points lie as near each other as whole rows allow. */
static int64_t closest_spacing(const struct tiling *tiling, int64_t row_vectors)
{
    for (int64_t spacing = round_up(tiling->kept.threads, row_vectors); spacing < tiling->spacing;
         spacing += row_vectors)
        if (tiling->spacing % spacing == 0)
            return spacing;
    return tiling->spacing;
}

/* Doubles a block along the kept side while there are many blocks that each move little. `elements` are those
 * of one thread on that side. */
static void enlarge_blocks(struct tiling *tiling, const struct access_profile *profile, int64_t positions,
                           int64_t elements, int64_t multiprocessors)
{
    int64_t bytes = elements * (int64_t)profile->narrowest * MAX(profile->n_large, 1);
    while (tiling->kept.threads * tiling->reduced.threads < MOST_THREADS / 2 && !profile->loops &&
           tiling->kept.threads * bytes < FEWEST_BLOCK_BYTES &&
           positions / tiling->kept.threads > 32 * multiprocessors)
        tiling->kept.threads *= 2;
}

/* A thread takes several vectors, to have more loads in flight or to reuse per-channel values. */
static void tile_pointwise(struct tiling *tiling, const struct access_profile *profile, bool several,
                           int64_t gpu_threads, struct launch_shape shape)
{
    const struct side *side = &tiling->kept;
    int64_t row = side->n_digits ? side->digits[0].size : 1;
    int64_t rows = profile->n_along_rows && row % side->vector_width == 0
                       ? side->vectors / (row / side->vector_width)
                       : side->vectors;
    int unroll = profile->loops                                        ? 1
                 : profile->n_along_rows >= 2 && profile->n_large <= 4 ? 4
                 : profile->n_along_rows || profile->n_large <= 3      ? 2
                                                                       : 1;
    if (side->vector_width <= NARROW_VECTOR && !profile->loops && !several && profile->n_large <= 4)
        unroll = LARGEST_UNROLL / side->vector_width;
    if (shape.unroll)
        unroll = profile->loops ? MIN(shape.unroll, 2) : shape.unroll;
    while (unroll > 1 && (rows % unroll || (!shape.unroll && side->vectors / unroll < gpu_threads / 4)))
        unroll /= 2;
    tiling->unroll = unroll;
    tiling->spacing = span_of_points(tiling, profile, unroll) / unroll;
    tiling->kept.threads = side->vectors / unroll < gpu_threads / 2 && !several ? 128 : 256;
    if (!several)
        enlarge_blocks(tiling, profile, side->vectors / unroll, (int64_t)unroll * side->vector_width,
                       gpu_threads / 2048);
    tiling->kept.threads >>= shape.thread_halves;
    tiling->tiles = divide_up(side->vectors / unroll, tiling->kept.threads);
}

/* Only where there are enough elements for every thread of the GPU to take many. */
static bool has_narrow_rows(const struct tiling *tiling, const struct access_profile *profile,
                            int64_t multiprocessors)
{
    return tiling->along_rows && tiling->reduced.vector_width <= NARROW_VECTOR && !profile->loops &&
           tiling->kept.vectors * tiling->reduced.vectors >= 4096 * multiprocessors;
}

/* A row is held in registers where it fits: up to four vectors in each of its threads, or eight narrow ones.
 */
static void tile_rows(struct tiling *tiling, const struct group *group, const struct access_profile *profile,
                      int64_t multiprocessors, struct launch_shape shape)
{
    int64_t rows = tiling->kept.vectors, length = tiling->reduced.vectors;
    bool is_narrow = has_narrow_rows(tiling, profile, multiprocessors);
    int64_t threads = power_of_two_above(divide_up(length, is_narrow ? LARGEST_UNROLL : 4));
    while (threads < length && (threads < (is_narrow ? 4 : 8) || rows * threads < 128 * multiprocessors))
        threads *= 2;
    /* A row that no block holds is read again from the cache. Two blocks then share an SM, so that one loads
     * while the other computes. */
    bool is_reread = threads > MOST_THREADS && rows >= 2 * multiprocessors && !is_narrow;
    threads = MIN(threads, !group->revisits ? 256 : is_reread ? MOST_THREADS / 2 : MOST_THREADS);
    if (shape.thread_halves)
        threads = shape.thread_halves > 0 ? MAX(threads / 2, 1) : MIN(2 * threads, MOST_THREADS);
    tiling->reduced.threads = (int)threads;
    tiling->kept.threads = MAX(128 / tiling->reduced.threads, 1);
    enlarge_blocks(tiling, profile, rows, length * tiling->reduced.vector_width, multiprocessors);
    int64_t tiles = divide_up(rows, tiling->kept.threads), steps = divide_up(length, tiling->reduced.threads);
    if (!group->revisits && steps >= 16 && tiles < 2 * multiprocessors)
        tiling->splits = (int)MIN(steps / 4, 4 * multiprocessors / tiles);
}

static bool can_cluster(const struct group *group, const struct kernel_context *context)
{
    for (size_t i = 0; i < group->members.count; i++) {
        const struct node *node = group->members.items[i].node;
        if (is_parallel_reduction(node) && strcmp(compute_type(node->type.dtype), "float") != 0)
            return false;
    }
    return context->has_clusters && !context->is_stage;
}

static void shape_columns(struct tiling *tiling, int64_t width, int64_t threads, int64_t splits)
{
    width = MIN(width, power_of_two_above(tiling->kept.vectors));
    tiling->reduced.threads = (int)MIN(threads / width, power_of_two_above(tiling->reduced.vectors));
    tiling->kept.threads = (int)MAX(width, 32 / tiling->reduced.threads);
    tiling->splits =
        (int)MAX(MIN(splits, tiling->reduced.vectors / (2 * (int64_t)tiling->reduced.threads)), 1);
}

/* Where the columns alone nearly fill the GPU, as the pixels do in a softmax over a few classes, sharing each
 * among many threads would cost more than its loads. A long one that is walked again is better kept narrow,
 * and so in the cache. */
static bool tile_many_columns(struct tiling *tiling, const struct group *group,
                              const struct kernel_context *context)
{
    int64_t threads =
        power_of_two_above(divide_up(512 * (int64_t)context->multiprocessors, tiling->kept.vectors));
    if (threads > 4 || context->is_stage || (group->revisits && tiling->reduced.vectors > 128))
        return false;
    tiling->reduced.threads = (int)threads;
    tiling->kept.threads = 128 / (int)threads;
    return true;
}

/* Each column is reduced in one block or one cluster, with the widest tiles that still give each SM a block.
 * Where that would be too few blocks for the bytes, the rows are split over more, whose partial results meet
 * in global memory. */
static void tile_columns(struct tiling *tiling, const struct group *group,
                         const struct access_profile *profile, const struct kernel_context *context)
{
    int64_t columns = tiling->kept.vectors, vectors = columns * tiling->reduced.vectors;
    int64_t multiprocessors = context->multiprocessors;
    int64_t most = can_cluster(group, context) ? PLAN_PORTABLE_CLUSTER : 1;
    int64_t width = most > 1 && columns <= 4 * multiprocessors ? 4 : 8;
    while (width > 2 && 10 * divide_up(columns, width) * most < 9 * multiprocessors)
        width /= 2;
    int64_t tiles = divide_up(columns, width), cluster = MAX(MIN(multiprocessors / tiles, most), 1);
    int64_t per_block = vectors / (tiles * cluster);
    if (group->revisits || per_block * profile->n_large <= MOST_ACCESSES_PER_BLOCK ||
        tiles >= 2 * multiprocessors) {
        shape_columns(tiling, width,
                      per_block > 512 && tiles * cluster <= multiprocessors && !context->is_stage ? 512 : 256,
                      cluster);
        tiling->clustered = tiling->splits > 1;
        return;
    }
    width = columns >= 32 ? 8 : 4;
    int64_t blocks = tiling->kept.vector_width <= NARROW_VECTOR ? 4 : 2; /* for each SM */
    shape_columns(tiling, width, 256, blocks * multiprocessors / divide_up(columns, width));
}

/* The unrolling, from `least` on, that leaves the fewest idle steps in a loop's last iteration. */
static int fitting_unroll(int64_t steps, int least)
{
    int best = least;
    for (int unroll = least + 1; unroll < LARGEST_UNROLL; unroll++)
        if (divide_up(steps, unroll) * unroll < divide_up(steps, best) * best)
            best = unroll;
    return best;
}

static void tile_reduction(struct tiling *tiling, const struct group *group,
                           const struct access_profile *profile, const struct kernel_context *context)
{
    struct launch_shape shape = shape_for(context, tiling->along_rows ? SCHEDULE_ROWS : SCHEDULE_COLUMNS);
    int64_t columns = tiling->kept.vectors;
    bool is_split = shape.blocks && !group->revisits;
    if (tiling->along_rows)
        tile_rows(tiling, group, profile, context->multiprocessors, shape);
    else if (is_split)
        shape_columns(tiling, shape.width, 256,
                      (int64_t)shape.blocks * context->multiprocessors / divide_up(columns, shape.width));
    else if (!tile_many_columns(tiling, group, context))
        tile_columns(tiling, group, profile, context);
    if (context->is_stage) {
        tiling->reduced.threads = MIN(tiling->reduced.threads, STAGE_THREADS);
        tiling->kept.threads = STAGE_THREADS / tiling->reduced.threads;
    }
    tiling->tiles = divide_up(tiling->kept.vectors, tiling->kept.threads);
    int64_t steps = divide_up(tiling->reduced.vectors, (int64_t)tiling->reduced.threads * tiling->splits);
    /* Columns have few blocks, so each thread hides latency with as many loads as 128 registers hold. */
    int n_live = profile->n_reduced_reads + group->n_reductions;
    int unroll = tiling->along_rows ? 4 : n_live <= 3 ? LARGEST_UNROLL : n_live <= 6 ? 4 : 2;
    if (has_narrow_rows(tiling, profile, context->multiprocessors))
        unroll = LARGEST_UNROLL;
    if (!tiling->along_rows && tiling->kept.vector_width > NARROW_VECTOR &&
        tiling->tiles <= 2 * (int64_t)context->multiprocessors)
        tiling->resident = MIN(512 / (tiling->kept.threads * tiling->reduced.threads), 4);
    if (tiling->along_rows && steps > LARGEST_UNROLL && profile->n_reduced_reads <= 1)
        unroll = fitting_unroll(steps, unroll);
    if (tiling->along_rows && steps > LARGEST_UNROLL && tiling->reduced.threads == MOST_THREADS / 2)
        tiling->resident = 2;
    if (is_split)
        tiling->resident = shape.blocks;
    if (shape.unroll)
        unroll = shape.unroll;
    tiling->splits = (int)divide_up(tiling->reduced.vectors, steps * tiling->reduced.threads);
    tiling->clustered &= tiling->splits > 1;
    tiling->iterations = divide_up(steps, profile->loops && steps > 4 ? 1 : unroll);
    tiling->unroll = (int)divide_up(steps, tiling->iterations);
}

struct tiling choose_tiling(const struct group *group, bool several, const struct kernel_context *context)
{
    struct side empty = {.vector_width = 1, .vectors = 1, .threads = 1};
    struct tiling tiling = {empty, empty, .splits = 1, .iterations = 1};
    for (int i = group->space.rank - 1; i >= 0; i--) {
        int axis = group->order[i];
        bool reduced = group->reduced >> axis & 1;
        tiling.along_rows |= reduced && i == group->space.rank - 1;
        add_digit(reduced ? &tiling.reduced : &tiling.kept, axis, group->space.dims[axis], 1);
    }
    struct access_profile profile = profile_group(group, context);
    int64_t gpu_threads = (int64_t)context->multiprocessors * 2048;
    struct side *inner = tiling.along_rows ? &tiling.reduced : &tiling.kept;
    inner->vector_width = choose_vector_width(inner, &profile, type_count(&group->space), gpu_threads);
    inner->vector_width = MIN(inner->vector_width, widest_vector(group));
    if (!group->reduced && profile.crossing_axis >= 0)
        cross_axes(&tiling, &profile);
    inner->vectors /= inner->vector_width;
    if (group->reduced)
        tile_reduction(&tiling, group, &profile, context);
    else
        tile_pointwise(&tiling, &profile, several || context->is_stage, gpu_threads,
                       shape_for(context, SCHEDULE_POINTWISE));
    if (!group->reduced && tiling.unroll > 1 && group_live_axes(group).rows)
        tiling.spacing = closest_spacing(&tiling, MAX(inner->digits[0].size / inner->vector_width, 1));
    return tiling;
}
