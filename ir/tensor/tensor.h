/* Values on the CPU: a strided view of elements that something else owns. */
#ifndef IR_TENSOR_TENSOR_H
#define IR_TENSOR_TENSOR_H

#include "base/diag.h"
#include "base/memory.h"
#include "ir/tensor/type.h"

struct tensor {
    struct type type;
    int64_t strides[MAX_RANK]; /* in elements; may be zero or negative */
    void *data;                /* element [0, 0, ...], aligned to its type */
};

/* A row-major view of `data`. */
struct tensor tensor_wrap(const struct type *type, const void *data);
/* A row-major tensor with undefined content. The caller frees tensor->data. */
bool tensor_allocate(struct tensor *tensor, const struct type *type, struct diag *diag);
/* The same for a weight, or what is made of one. The arena owns it, and it may lie in a file (base/bulk.h).
 */
bool tensor_allocate_weight(struct tensor *tensor, const struct type *type, struct arena *arena,
                            struct diag *diag);

/* The axis whose elements lie closest together. */
int tensor_densest_axis(const struct tensor *tensor);
/* Without data, and row-major but that this axis is the innermost. */
struct tensor tensor_with_innermost(const struct type *type, int innermost);

/* Writes every element of the tensor, the same each time. */
typedef void tensor_writer(const void *context, const struct tensor *tensor);
/* Gives data to a weight that has its type, and strides without gaps. If it fits in memory it is written at
 * once. Otherwise it is deferred (base/deferred.h), and written whenever it is read, so the context and all
 * that the writer reads must last as long as the arena.
 *
 * The functions here, tiles_visit and the evaluator read a deferred tensor like any other. Code that follows
 * `data` itself, or reads the tensor part by part, first holds it. */
bool tensor_derive(struct tensor *tensor, tensor_writer *write, const void *context, struct arena *arena,
                   struct diag *diag);
/* The same view of real memory, until tensor_release gets the same argument. */
struct tensor tensor_hold(const struct tensor *tensor);
void tensor_release(const struct tensor *tensor);

bool tensor_is_packed(const struct tensor *tensor); /* row-major without gaps */

/* Views of the same data. The first aligns the last axes, as NumPy does, and takes only the shape of `shape`.
 */
struct tensor tensor_broadcast(const struct tensor *tensor, const struct type *shape);
struct tensor tensor_slice(const struct tensor *tensor, int axis, int64_t start, int64_t count);

/* How many elements past `data` the element at a row-major position lies. */
int64_t tensor_offset(const struct tensor *tensor, int64_t position);

static inline void *tensor_address(const struct tensor *tensor, int64_t offset)
{
    return (char *)tensor->data + offset * (int64_t)dtype_size(tensor->type.dtype);
}

/* Copies between tensors of one shape and any strides and element types, on all cores when it is large.
 * Floats round to nearest even, and FP8 saturates. A float becomes an integer by truncation, saturating at
 * the i64 range with NaN as 0; narrower integers wrap; anything non-zero is true. */
void tensor_copy(const struct tensor *to, const struct tensor *from);
/* The same between two shapes of one rank: along each axis `from`, which is not empty, is repeated or cut. */
void tensor_copy_tiled(const struct tensor *to, const struct tensor *from);
void tensor_fill(const struct tensor *tensor, double value);

/* The element at a row-major position. For a few values; use tensor_copy for many. */
double tensor_float_at(const struct tensor *tensor, int64_t position);
int64_t tensor_integer_at(const struct tensor *tensor, int64_t position);

struct tensor_range {
    double largest;  /* of the finite magnitudes; 0 when there are none */
    double smallest; /* of the finite non-zero magnitudes; 0 when there are none */
    double rms;      /* of the finite values */
    bool has_infinity, has_nan;
};

struct tensor_range tensor_range(const struct tensor *tensor);

/* ‖value − reference‖ / ‖reference‖, or the plain norm of the difference when the reference is zero.
 * Equal infinities and two NaNs agree; any other non-finite element, or another shape, gives infinity. */
double tensor_relative_error(const struct tensor *value, const struct tensor *reference);

#endif
