#include "ir/tensor/tile.h"

#include "base/memory.h"
#include "base/parallel.h"
#include "ir/tensor/convert.h"

#include <stdlib.h>
#include <string.h>

enum { TRANSPOSED_COLUMNS = 64, PIECE_ELEMENTS = 1 << 17 };

struct axis {
    int64_t extent, strides[TILE_MAX_TENSORS];
    int64_t span; /* how much of it one tile covers */
};

/* The last two axes are the tiles' rows and columns. */
struct walk {
    const struct tensor *tensors;
    int n_tensors, rank;
    struct axis axes[MAX_RANK];
    int64_t tiles_per_piece;
    tile_visitor *visit;
    void *context;
};

/* Outermost first, as the first tensor lies in memory, without the axes of size 1. */
static void sort_axes(struct walk *walk)
{
    const struct type *type = &walk->tensors[0].type;
    for (int i = 0; i < type->rank; i++) {
        if (type->dims[i] == 1)
            continue;
        struct axis axis = {.extent = type->dims[i], .span = 1};
        for (int t = 0; t < walk->n_tensors; t++)
            axis.strides[t] = walk->tensors[t].strides[i];
        int place = walk->rank++;
        for (; place && llabs(walk->axes[place - 1].strides[0]) < llabs(axis.strides[0]); place--)
            walk->axes[place] = walk->axes[place - 1];
        walk->axes[place] = axis;
    }
}

static void merge_axes(struct walk *walk)
{
    int kept = 0;
    for (int i = 0; i < walk->rank; i++) {
        struct axis axis = walk->axes[i];
        bool continues = kept > 0;
        for (int t = 0; continues && t < walk->n_tensors; t++)
            continues = walk->axes[kept - 1].strides[t] == axis.strides[t] * axis.extent;
        if (continues)
            axis.extent *= walk->axes[--kept].extent;
        walk->axes[kept++] = axis;
    }
    for (walk->rank = kept; walk->rank < 2; walk->rank++) {
        walk->axes[1] = walk->axes[0];
        walk->axes[0] = (struct axis){.extent = 1, .span = 1};
    }
}

/* An axis along which some tensor is denser than along the columns, or -1. */
static int transposed_axis(const struct walk *walk)
{
    int last = walk->rank - 1;
    for (int t = 1; t < walk->n_tensors; t++) {
        int densest = last;
        for (int i = 0; i < last; i++)
            if (walk->axes[i].strides[t] &&
                llabs(walk->axes[i].strides[t]) < llabs(walk->axes[densest].strides[t]))
                densest = i;
        if (densest != last)
            return densest;
    }
    return -1;
}

/* A transposition gets squarish tiles, which use whole cache lines on both sides. */
static void shape_tiles(struct walk *walk)
{
    struct axis *rows = &walk->axes[walk->rank - 2], *columns = rows + 1;
    int transposed = transposed_axis(walk);
    int64_t widest = TILE_ELEMENTS;
    if (transposed >= 0) {
        struct axis other = *rows;
        *rows = walk->axes[transposed];
        walk->axes[transposed] = other;
        widest = MAX(TRANSPOSED_COLUMNS, TILE_ELEMENTS / rows->extent);
    }
    columns->span = MIN(columns->extent, widest);
    rows->span = MIN(rows->extent, TILE_ELEMENTS / columns->span);
}

static void visit_tile(const struct walk *walk, int64_t index, int piece)
{
    int64_t starts[MAX_RANK] = {0};
    for (int i = walk->rank - 1; i >= 0 && index; i--) {
        int64_t steps = divide_up(walk->axes[i].extent, walk->axes[i].span);
        starts[i] = index % steps * walk->axes[i].span;
        index /= steps;
    }
    const struct axis *rows = &walk->axes[walk->rank - 2], *columns = rows + 1;
    struct tile tiles[TILE_MAX_TENSORS];
    for (int t = 0; t < walk->n_tensors; t++) {
        int64_t offset = 0;
        for (int i = 0; i < walk->rank; i++)
            offset += starts[i] * walk->axes[i].strides[t];
        tiles[t] = (struct tile){.dtype = walk->tensors[t].type.dtype,
                                 .data = tensor_address(&walk->tensors[t], offset),
                                 .rows = MIN(rows->span, rows->extent - starts[walk->rank - 2]),
                                 .columns = MIN(columns->span, columns->extent - starts[walk->rank - 1]),
                                 .row_stride = rows->strides[t],
                                 .column_stride = columns->strides[t]};
    }
    walk->visit(walk->context, tiles, piece);
}

static void visit_piece(void *context, int64_t begin, int64_t end)
{
    const struct walk *walk = context;
    for (int64_t index = begin; index < end; index++)
        visit_tile(walk, index, (int)(begin / walk->tiles_per_piece));
}

void tiles_visit(const struct tensor *tensors, int n_tensors, tile_visitor *visit, void *context)
{
    int64_t count = type_count(&tensors[0].type), n_tiles = 1;
    if (!count)
        return;
    struct tensor held[TILE_MAX_TENSORS] = {0};
    for (int t = 0; t < n_tensors; t++)
        held[t] = tensor_hold(&tensors[t]);
    struct walk walk = {.tensors = held, .n_tensors = n_tensors, .visit = visit, .context = context};
    sort_axes(&walk);
    merge_axes(&walk);
    shape_tiles(&walk);
    for (int i = 0; i < walk.rank; i++)
        n_tiles *= divide_up(walk.axes[i].extent, walk.axes[i].span);
    walk.tiles_per_piece = divide_up(n_tiles, MIN(divide_up(count, PIECE_ELEMENTS), TILE_MAX_PIECES));
    parallel_for(n_tiles, walk.tiles_per_piece, visit_piece, &walk);
    for (int t = 0; t < n_tensors; t++)
        tensor_release(&tensors[t]);
}

/* Inlined for each size, so that memcpy is one move. */
static inline __attribute__((always_inline)) void move_sized(const struct tile *to, const struct tile *from,
                                                             int64_t size)
{
    int64_t columns = to->columns, to_step = to->column_stride * size, from_step = from->column_stride * size;
    for (int64_t row = 0; row < to->rows; row++) {
        char *restrict target = (char *)to->data + row * to->row_stride * size;
        const char *restrict source = (const char *)from->data + row * from->row_stride * size;
        if (to_step == size && from_step == size)
            memcpy(target, source, (size_t)(columns * size));
        else if (to_step == size && from_step == 0)
            for (int64_t i = 0; i < columns; i++)
                memcpy(target + i * size, source, (size_t)size);
        else
#pragma GCC unroll 4
            for (int64_t i = 0; i < columns; i++)
                memcpy(target + i * to_step, source + i * from_step, (size_t)size);
    }
}

WIDE_VECTORS static void move(const struct tile *to, const struct tile *from)
{
    switch (dtype_size(to->dtype)) {
    case 1: move_sized(to, from, 1); break;
    case 2: move_sized(to, from, 2); break;
    case 4: move_sized(to, from, 4); break;
    default: move_sized(to, from, 8); break;
    }
}

static struct tile packed_like(const struct tile *tile, const void *data)
{
    return (struct tile){tile->dtype, (void *)data, tile->rows, tile->columns, tile->columns, 1};
}

const void *tile_read(const struct tile *tile, enum dtype dtype, union tile_buffer *buffer)
{
    union tile_buffer gathered;
    const void *values = tile->data;
    if (!tile_is_packed(tile)) {
        struct tile packed = packed_like(tile, tile->dtype == dtype ? buffer : &gathered);
        move(&packed, tile);
        values = packed.data;
    }
    if (tile->dtype == dtype)
        return tile_is_packed(tile) ? tile->data : buffer;
    convert_elements(dtype, buffer, tile->dtype, values, tile_count(tile));
    return buffer;
}

void tile_write(const struct tile *tile, enum dtype dtype, const void *values)
{
    if (tile_is_packed(tile)) {
        convert_elements(tile->dtype, tile->data, dtype, values, tile_count(tile));
        return;
    }
    union tile_buffer converted;
    convert_elements(tile->dtype, &converted, dtype, values, tile_count(tile));
    struct tile packed = packed_like(tile, &converted);
    move(tile, &packed);
}
