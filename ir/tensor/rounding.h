/* Rounds a matrix of weights to 8 or 4 bits, to nearest, with a scale for each group along its rows. */
#ifndef IR_TENSOR_ROUNDING_H
#define IR_TENSOR_ROUNDING_H

#include "ir/tensor/tensor.h"

/* The source is finite. The other three are row-major, and the last two have a column for each group. */
struct rounding {
    struct tensor source, values, scales, zeros; /* the last has no data where the codes are symmetric */
    int64_t group;
};

/* Fills the scales and the zero points. With zero points, a search picks those of the least error. */
void rounding_find_scales(const struct rounding *rounding);
/* A tensor_writer for the values, whose context is a rounding that has its scales. */
void rounding_write_values(const void *rounding, const struct tensor *values);

#endif
