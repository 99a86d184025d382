/* Tries every tile that fits the registers, and keeps the one with the least estimated time. A larger tile
 * loads and converts fewer source pixels for each product, but leaves fewer warps to hide latency. */
#include "compiler/codegen/loops/depthwise_tiling.h"

#include "passes/rewrite.h"

#include <math.h>

enum { WARP = 32, SCHEDULERS = 4, CACHE_LINE = 128, RESIDENT_WARPS = 16 /* of 128 registers */ };
enum { MOST_ACCUMULATORS = 64, LONGEST_TAP_ROW = 9, LONGEST_TILE = 16, TALLEST_TILE = 8 };
/* Pairs of channels have registers for a whole filter of this size, under a tile of so many pixels. */
enum { MOST_WHOLE_TAPS = 25, PIXELS_UNDER_WHOLE = 14 };
/* Later loads reuse the registers of earlier ones. */
enum { MOST_LIVE_LOADS = 72 };

/* In cycles: a round trip to the L2 cache, and the instructions that find a thread's place. */
static const double load_latency = 700, thread_overhead = 50;
/* Instructions for each result, beyond its products, and those that take as long as a load. */
static const double epilogue_instructions = 6, load_instructions = 3;

static struct tile_axis tile_axis(int64_t extent, int64_t size, int64_t spacing)
{
    spacing = size > 1 ? spacing : 1;
    return (struct tile_axis){extent, divide_up(extent, size * spacing) * spacing, (int)size, spacing};
}

static const struct type *filter_of(const struct node *conv)
{
    return conv->op == OP_CONV_FILTER ? &conv->type : &conv->inputs[1]->type;
}

/* Of a data gradient's taps, only every stride-th meets a pixel. */
static int64_t tap_count(const struct node *conv, int axis)
{
    int64_t taps = filter_of(conv)->dims[2 + axis];
    return conv->op == OP_CONV_DATA ? divide_up(taps, conv->attributes.conv.stride[axis]) : taps;
}

static int64_t pixel_spacing(const struct node *conv, int axis)
{
    int64_t stride = conv->attributes.conv.stride[axis], dilation = conv->attributes.conv.dilation[axis];
    return conv->op == OP_CONV_DATA ? stride * dilation : stride == 1 ? dilation : 1;
}

/* The fewest equal parts of at most `most`. */
static int64_t even_part(int64_t count, int64_t most)
{
    return divide_up(count, divide_up(count, most));
}

/* A small filter is one tile. A larger one goes a row at a time, or a column where it has only one. */
static void tile_taps(const struct node *conv, struct depthwise_tiling *tiling)
{
    int64_t rows = tap_count(conv, 0), columns = tap_count(conv, 1);
    bool is_whole = rows * columns <= LONGEST_TAP_ROW;
    tiling->taps[0] = tile_axis(rows,
                                is_whole       ? rows
                                : columns == 1 ? even_part(rows, LONGEST_TAP_ROW)
                                               : 1,
                                1);
    tiling->taps[1] = tile_axis(columns, even_part(columns, LONGEST_TAP_ROW), 1);
}

/* How many source pixels along the axis one tile of pixels and one of taps meet. */
static int64_t source_pixels(const struct node *conv, const struct depthwise_tiling *tiling, int axis)
{
    int64_t pixels = tiling->pixels[axis].size, taps = tiling->taps[axis].size;
    int64_t stride = conv->op == OP_CONV_DATA ? 1 : conv->attributes.conv.stride[axis];
    int64_t tap_step = stride == 1 ? 1 : conv->attributes.conv.dilation[axis];
    int64_t extent = conv->inputs[0]->type.dims[2 + axis];
    return MIN(MIN(pixels * taps, (pixels - 1) * stride + (taps - 1) * tap_step + 1), MAX(extent, taps));
}

static int64_t pixel_tiles(const struct depthwise_tiling *tiling)
{
    return tiling->pixels[0].tiles * tiling->pixels[1].tiles;
}

static double estimate(const struct node *conv, const struct depthwise_tiling *tiling, int multiprocessors)
{
    double width = tiling->vector_width, bytes = (double)dtype_size(conv->inputs[0]->type.dtype);
    double pixels = tiling->pixels[0].size * tiling->pixels[1].size;
    double taps = tiling->taps[0].size * tiling->taps[1].size;
    double tap_tiles = (double)(tiling->taps[0].tiles * tiling->taps[1].tiles);
    bool filter = conv->op == OP_CONV_FILTER;
    double loads =
        (double)(source_pixels(conv, tiling, 0) * source_pixels(conv, tiling, 1)) + (filter ? pixels : taps);
    double words = ceil(width * bytes / 4), conversions = bytes < 4 ? width : 0;
    double instructions = pixels * taps * width + loads * (load_instructions + words + conversions);
    double cache_cycles = SCHEDULERS * loads * fmax(1, WARP * width * bytes / CACHE_LINE);
    double work =
        tap_tiles * fmax(instructions, cache_cycles) +
        (filter ? tap_tiles * thread_overhead : thread_overhead + epilogue_instructions * pixels * width);
    double registers = 24 + (filter ? taps : pixels) * width + fmin(loads, MOST_LIVE_LOADS) * words;
    double threads = (double)(tiling->batch * tiling->vectors * pixel_tiles(tiling));
    double warps = threads / WARP / SCHEDULERS / multiprocessors;
    double resident = fmin(floor(512 / fmin(registers, 255)), 16);
    double rounds =
        filter ? fmax(warps * tap_tiles / fmin(resident, 4), 1) : ceil(warps / resident) * tap_tiles;
    return (registers > 128 ? 4 : 1) * (ceil(warps) * work + rounds * load_latency);
}

struct search {
    const struct node *conv;
    int multiprocessors, most_pixels;
    struct depthwise_tiling best;
    double least;
};

/* Tries the tiles of pixels for a tiling that has its vector width and its taps. */
static void try_pixels(struct search *search, struct depthwise_tiling tiling, int most_pixels)
{
    const struct node *conv = search->conv;
    bool filter = conv->op == OP_CONV_FILTER;
    const int64_t *image = (filter ? conv->inputs[1] : conv)->type.dims + 2;
    /* Without channels innermost, a warp's lanes run along the rows. */
    int64_t longest = MIN(image[1], tiling.channels_last ? LONGEST_TILE : 2);
    for (int64_t rows = 1; rows <= MIN(image[0], TALLEST_TILE); rows++) {
        for (int64_t columns = 1; columns <= MIN(longest, most_pixels / rows); columns++) {
            int64_t sums = filter ? (int64_t)tiling.taps[0].size * tiling.taps[1].size : rows * columns;
            tiling.pixels[0] = tile_axis(image[0], rows, pixel_spacing(conv, 0));
            tiling.pixels[1] = tile_axis(image[1], columns, pixel_spacing(conv, 1));
            double cycles = estimate(conv, &tiling, search->multiprocessors);
            if (sums * tiling.vector_width <= MOST_ACCUMULATORS && cycles < search->least) {
                search->least = cycles;
                search->best = tiling;
            }
        }
    }
}

static void try_tiles(struct search *search, struct depthwise_tiling tiling)
{
    try_pixels(search, tiling, search->most_pixels);
    if (search->conv->op == OP_CONV_FILTER || tiling.vector_width != 2 || tiling.taps[1].tiles > 1 ||
        tiling.taps[0].extent * tiling.taps[1].extent > MOST_WHOLE_TAPS)
        return;
    tiling.taps[0] = tile_axis(tiling.taps[0].extent, tiling.taps[0].extent, 1);
    try_pixels(search, tiling, MIN(search->most_pixels, PIXELS_UNDER_WHOLE));
}

/* A launch shape whose width does not fit leaves the choice to the estimate. */
static void choose_tile(const struct node *conv, const struct kernel_context *context,
                        struct depthwise_tiling *tiling)
{
    int64_t channels = conv->type.dims[conv->op == OP_CONV_FILTER ? 0 : 1];
    int widest = tiling->channels_last ? 16 / (int)dtype_size(conv->inputs[0]->type.dtype) : 1;
    struct search estimated = {conv, context->multiprocessors, MOST_TILE_PIXELS, .least = INFINITY};
    struct search asked = estimated;
    for (int width = widest; width; width /= 2) {
        if (channels % width)
            continue;
        tiling->vector_width = width;
        tiling->vectors = channels / width;
        try_tiles(&estimated, *tiling);
        if (context->shape && context->shape->channels == width) {
            asked.most_pixels = context->shape->pixels;
            try_tiles(&asked, *tiling);
        }
    }
    *tiling = asked.least < INFINITY ? asked.best : estimated.best;
}

/* Lanes cover whole cache lines where the channels allow it, and the rest of a block takes neighbouring
 * tiles, whose halos then meet in the L1 cache. */
static int choose_lanes(const struct depthwise_tiling *tiling, size_t element_bytes)
{
    if (!tiling->channels_last)
        return 1;
    int64_t line = MIN(CACHE_LINE / (tiling->vector_width * (int64_t)element_bytes), WARP);
    for (int64_t lanes = line; lanes <= WARP; lanes++)
        if (tiling->vectors % lanes == 0)
            return (int)lanes;
    for (int64_t lanes = line; 2 * lanes >= line; lanes--)
        if (tiling->vectors % lanes == 0)
            return (int)lanes;
    return (int)even_part(tiling->vectors, line);
}

/* A filter gradient's block holds several tap tiles, which read the same pixels. Sharing a sum between blocks
 * costs microseconds, so they are as large as one wave allows, and share only where they would be too few. */
static void share_sums(const struct node *conv, struct depthwise_tiling *tiling, int multiprocessors)
{
    bool filter = conv->op == OP_CONV_FILTER;
    int64_t tap_tiles = filter ? tiling->taps[0].tiles * tiling->taps[1].tiles : 1;
    int64_t terms = pixel_tiles(tiling) * (tiling->sums_batch ? tiling->batch : 1);
    tiling->tap_columns = (int)even_part(tap_tiles, 8);
    tiling->columns = tiling->lanes * tiling->tap_columns;
    int64_t tiles = divide_up(tiling->vectors, tiling->lanes) * divide_up(tap_tiles, tiling->tap_columns) *
                    (tiling->sums_batch ? 1 : tiling->batch);
    int64_t warps = MAX(RESIDENT_WARPS / divide_up(tiles, multiprocessors), SCHEDULERS);
    int64_t holders = even_part(terms, MAX(warps * WARP / tiling->columns, 1));
    int64_t steps = divide_up(terms, holders), wanted = MAX(multiprocessors / tiles, 1);
    tiling->iterations = divide_up(steps, MIN(wanted, steps));
    tiling->splits = (int)divide_up(steps, tiling->iterations);
    tiling->threads = (int)holders * tiling->columns;
    tiling->blocks = tiles * tiling->splits;
}

struct depthwise_tiling choose_depthwise_tiling(const struct group *group,
                                                const struct kernel_context *context)
{
    const struct node *conv = group->members.items[0].node;
    bool filter = conv->op == OP_CONV_FILTER;
    struct depthwise_tiling tiling = {.batch = conv->inputs[0]->type.dims[0],
                                      .channels_last = conv->order[3] == 1,
                                      .sums = filter || group->reduced};
    tiling.sums_batch = filter || (group->reduced & 1 && tiling.batch > 1);
    tile_taps(conv, &tiling);
    choose_tile(conv, context, &tiling);
    tiling.lanes = choose_lanes(&tiling, dtype_size(conv->inputs[0]->type.dtype));
    if (tiling.sums) {
        share_sums(conv, &tiling, context->multiprocessors);
        return tiling;
    }
    tiling.threads = 128;
    tiling.blocks = divide_up(tiling.batch * round_up(tiling.vectors, tiling.lanes) * pixel_tiles(&tiling),
                              tiling.threads);
    return tiling;
}
