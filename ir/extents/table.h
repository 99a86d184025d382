/* What the files of this folder share: a graph's extents, while a frontend builds it. */
#ifndef IR_EXTENTS_TABLE_H
#define IR_EXTENTS_TABLE_H

#include "base/map.h"
#include "ir/extents/extent.h"

struct known_extent {
    struct extent extent;
    double value; /* at the point that `stamp` stands for */
    int64_t stamp;
    uint32_t word; /* 1 + its place among the bucket's formulas, or 0 */
};

struct extent_table {
    struct size_range ranges[MOST_RANGES];
    uint32_t n_ranges;
    struct range_cut *cut;
    struct map known; /* struct known_extent, by its operation and operands */
    int64_t stamp;
    LIST(const struct extent *) words;
    struct node *sizes; /* SIZES_INPUT, which joins graph->inputs last */
};

/* A size for each range. */
struct point {
    int64_t sizes[MOST_RANGES];
};

struct point corner_point(const struct extent_table *table, bool largest);
double count_points(const struct extent_table *table, unsigned ranges);
/* Steps through every combination of these ranges. False when it is back at the smallest. */
bool next_point(const struct extent_table *table, unsigned ranges, struct point *point);
double extent_at(struct extent_table *table, const struct extent *extent, const struct point *point);

/* The extent with just this operation and these operands, or the number that it always equals. */
const struct extent *intern_extent(struct graph *graph, struct extent model);
/* Its place among the bucket's formulas, which it and its operands join if they are new. */
uint32_t extent_word(struct graph *graph, const struct extent *extent);

#endif
