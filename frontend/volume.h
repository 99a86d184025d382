/* Convolutions over three axes, spelled with the graph's, which are over two. */
#ifndef FRONTEND_VOLUME_H
#define FRONTEND_VOLUME_H

#include "ir/graph.h"

/* Depth, height and width. */
struct volume_conv {
    int64_t stride[3], dilation[3], before[3], after[3], groups;
};

/* x [N, C, D, H, W] with filters [K, C / groups, T, R, S]. Fails as the builders of ir/build.h do. */
struct node *convolve_volume(struct graph *graph, struct node *x, struct node *filters,
                             const struct volume_conv *conv);

/* The transposed convolution, from [N, K, ...] to [N, C, ...] with these three sizes. */
struct node *spread_volume(struct graph *graph, struct node *x, struct node *filters,
                           const struct volume_conv *conv, const int64_t *sizes);

#endif
