/* The products of one tile of pixels and one tile of taps: what the three directions of a depthwise
 * convolution share. */
#ifndef COMPILER_CODEGEN_LOOPS_DEPTHWISE_TILE_H
#define COMPILER_CODEGEN_LOOPS_DEPTHWISE_TILE_H

#include "compiler/codegen/loops/depthwise_tiling.h"
#include "compiler/codegen/loops/emitter.h"

struct tile_place {
    const struct index *image;
    const struct index *channel; /* of the result, or for a filter gradient of dy */
    const struct index *pixel_tile[2], *tap_tile[2];
};

/* The position of the tile's `number`-th pixel, which may lie past the end of the image. */
struct position tile_pixel(struct writer *writer, const struct depthwise_tiling *tiling,
                           const struct tile_place *place, int number);

/* Narrows the emitter's guard to the node's last two axes. Returns false if the position is never inside. */
bool guard_pixel(struct emitter *emitter, const struct node *node, const struct position *position,
                 struct guard *guard);

/* Adds the products to `sums`, which has a variable for each pixel, or for a filter gradient each tap. */
void multiply_tile(struct emitter *emitter, const struct depthwise_tiling *tiling,
                   const struct tile_place *place, const struct value *sums);

#endif
