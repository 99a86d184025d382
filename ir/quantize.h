/* Building `quantize` and `dequantize` nodes. Both are elementwise, so scales and zero points broadcast:
 *
 *     for each tensor     dequantize(q [N, K], scale [], zero [])
 *     for each channel    dequantize(q [N, K], scale [N, 1], zero [N, 1])
 *     in groups of G      reshape(dequantize(q [N, K / G, G], scale [N, K / G, 1], zero [N, K / G, 1]))
 *
 * Where G does not divide K, the last group is padded and the result is sliced. Folding leaves the
 * `dequantize` of a narrow weight alone, so the plan holds the weight in its own size. */
#ifndef IR_QUANTIZE_H
#define IR_QUANTIZE_H

#include "ir/build.h"

/* As ONNX gives it. Without a group, the scale has one element or is a vector along the axis. With one, it
 * has the tensor's shape, but one element along the axis for each group. */
struct quantization {
    struct node *scale;
    struct node *zero; /* of the scale's shape; NULL for zeros */
    int64_t axis;      /* may count from the end */
    int64_t group;     /* 0 for none */
};

struct node *build_quantize(struct graph *graph, struct node *x, struct quantization by, enum dtype dtype);
/* The result has the scale's element type. */
struct node *build_dequantize(struct graph *graph, struct node *q, struct quantization by);

/* Whether the node, under its views, dequantises a constant by constants. */
bool is_quantized_weight(const struct node *node);

/* A plan holds a 4-bit constant two elements to a byte, in the order of memory, with the first in the low
 * half. Every other tensor has whole bytes for each element. */
static inline bool node_is_packed(const struct node *node)
{
    return node->op == OP_CONSTANT && dtype_bits(node->type.dtype) == 4;
}

/* What so many elements of the node take in a plan. */
static inline uint64_t node_bytes(const struct node *node, int64_t count)
{
    return node_is_packed(node) ? (uint64_t)divide_up(count, 2)
                                : (uint64_t)count * dtype_size(node->type.dtype);
}

#endif
