/* A value with extents as a plain tensor, and what is known of its padding. For the masks' own files.
 *
 * Padding starts as copies of an axis's last live entry. What is computed from such copies is a copy again,
 * so it can fail no check and leave no range that the live entries do not. Where that is lost the padding is
 * loose: it is kept finite, and is replaced before anything that it could upset. */
#ifndef IR_EXTENTS_PADDING_H
#define IR_EXTENTS_PADDING_H

#include "ir/extents/regroup.h"
#include "ir/extents/shapes.h"

/* All zeros for a fixed axis. A reshape joins axes without moving entries, so each part has its own padding.
 */
struct padded_axis {
    const struct extent *parts[MAX_RANK];
    int n_parts;
    bool is_loose, is_zero;
};

struct padded {
    struct node *node; /* NULL after a failure */
    struct padded_axis axes[MAX_RANK];
    bool is_data; /* it depends on an input other than the sizes */
};

struct padded_axis plain_axis(const struct extent *extent, bool is_loose);
struct factor factor_of(struct graph *graph, const struct extent *extent);
const struct extent *axis_extent(struct graph *graph, const struct padded *x, int axis);
int64_t varying_axes(const struct padded *x);
/* A bool that broadcasts to the rank, and is false in the padding of this axis. */
struct node *axis_mask(struct graph *graph, const struct padded_axis *layout, int axis, int rank);

/* Replaces the padding of these axes. An integer type takes an infinity as its limit. */
void fill_axes(struct graph *graph, struct padded *x, int64_t axes, double filler);
/* Makes the padding of the loose ones among these axes copies again, by a lookup. */
void repeat_last(struct graph *graph, struct padded *x, int64_t axes);
/* Makes loose padding harmless: a lookup where that is small work, and else the filler. */
void tame(struct graph *graph, struct padded *x, double filler);
/* Puts all of the axis's padding at its end. */
void compact(struct graph *graph, struct padded *x, int axis);
/* Gives axes of equal extents the same parts. */
void match_parts(struct graph *graph, struct padded *a, int a_axis, struct padded *b, int b_axis);

/* infinite.c: false only where that is proved, for finite weights and without an overflow. */
bool may_be_infinite(const struct node *node);

/* reshape.c */
struct padded reshape_padded(struct graph *graph, const struct node *node, const struct padded *x);

/* masks.c: the node on padded operands, which it may change. */
struct padded mask_node(struct graph *graph, const struct node *node, struct padded *operands);

#endif
