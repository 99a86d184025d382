/* Extents: numbers that follow from the sizes of a bucket, such as `seq`, `batch * seq` or `(size + 1) // 2`.
 *
 * A frontend computes with them where it would with a dimension. What it asks about one is answered for every
 * size of the bucket, or else refused. They belong to the graph, and like ir/build.h, NULL in gives NULL out.
 * docs/internals/extents.md has the whole design. */
#ifndef IR_EXTENTS_EXTENT_H
#define IR_EXTENTS_EXTENT_H

#include "ir/graph.h"

struct extent {
    enum formula_op op;
    const struct extent *a, *b;
    double number;
    double least, most; /* it never leaves these; equal only for a FORMULA_NUMBER */
    unsigned ranges;    /* bit i: it depends on range i */
    bool is_whole;
    bool is_atom;      /* a sum or a product that is not multiplied out */
    bool rises, falls; /* it never falls, or never rises, as a size grows */
    int id;
};

/* Where a range must be cut in two for a comparison to have one answer in each part. */
struct range_cut {
    char name[RANGE_NAME_BYTES]; /* empty if no cut would help */
    int64_t last;                /* the largest size of the lower part */
};

/* Adds a range to the graph's bucket, and returns its size. `cut` may be NULL; extent_decide fills it. */
const struct extent *extent_of_range(struct graph *graph, const struct size_range *range,
                                     struct range_cut *cut);
const struct extent *extent_number(struct graph *graph, double number);

static inline bool extent_varies(const struct extent *extent)
{
    return extent->op != FORMULA_NUMBER;
}

/* Any formula of other formulas. `b` is ignored where there is one operand. */
const struct extent *extent_apply(struct graph *graph, enum formula_op op, const struct extent *a,
                                  const struct extent *b);
/* With a plain number as `b`. */
const struct extent *extent_with(struct graph *graph, enum formula_op op, const struct extent *a, double b);
const struct extent *extent_subtract(struct graph *graph, const struct extent *a, const struct extent *b);
/* These two round as Python does. */
const struct extent *extent_floor_divide(struct graph *graph, const struct extent *a, const struct extent *b);
const struct extent *extent_remainder(struct graph *graph, const struct extent *a, const struct extent *b);

/* decide.c */

enum relation { IS_EQUAL, IS_AT_MOST, IS_BELOW };

/* Whether it is proved at every size. */
bool extent_always(struct graph *graph, const struct extent *a, enum relation relation,
                   const struct extent *b);
/* Fails the graph, and may ask for a cut, unless the answer is the same at every size. */
bool extent_decide(struct graph *graph, const struct extent *a, enum relation relation,
                   const struct extent *b, bool *holds);
/* Fails the graph with "`problem` at seq=3", unless it holds at every size. */
bool extent_require(struct graph *graph, const struct extent *a, enum relation relation,
                    const struct extent *b, const char *problem);
/* "5", or "1..64". It lives as long as the graph. */
const char *extent_name(struct graph *graph, const struct extent *extent);

#endif
