/* Numbers that follow from a range, as `--set seq=1..512` makes of a param. A model computes with one as with
 * any number. A comparison must have one answer in the whole bucket, or else the range is cut there. */
#ifndef FRONTEND_LANGUAGE_SIZES_H
#define FRONTEND_LANGUAGE_SIZES_H

#include "frontend/language/builtins.h"
#include "ir/extents/shapes.h"

/* A plain number where the extent is fixed. NULL gives the graph's error. */
struct value value_of_extent(struct interpreter *in, const struct extent *extent, bool is_real);
/* Of a number or a size. */
const struct extent *extent_of_value(struct interpreter *in, struct value value);
struct value shape_value(struct interpreter *in, const struct node *x);
/* As value_to_integers, for a shape that may hold sizes. */
bool value_to_sizes(struct interpreter *in, struct value value, struct sizes *sizes);
/* A list of integers. */
struct value capacities_of(struct interpreter *in, const struct sizes *sizes);
/* Whether it is a size, or a list with one at any depth. */
bool holds_size(struct value value);

/* Of which at least one is a size, and the other a number. */
struct value apply_to_sizes(struct interpreter *in, enum operator_kind operation, struct value a,
                            struct value b);
struct value apply_to_size(struct interpreter *in, enum op op, struct value x);

/* sized_builtins.c: runs any builtin in a model with ranges. */
struct value run_sized_builtin(struct interpreter *in, const struct block *block,
                               const struct value *arguments);

#endif
