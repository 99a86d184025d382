/* Element types and shapes. */
#ifndef IR_TENSOR_TYPE_H
#define IR_TENSOR_TYPE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MAX_RANK = 8, MAX_ELEMENTS = INT32_MAX };

/* Plans store these numbers; those up to DTYPE_E4M3 equal the runtime's mpc_dtype. */
enum dtype {
    DTYPE_F32,
    DTYPE_F16,
    DTYPE_BF16,
    DTYPE_F64,
    DTYPE_I64,
    DTYPE_I32,
    DTYPE_I16,
    DTYPE_I8,
    DTYPE_U8,
    DTYPE_BOOL,
    /* These hold quantised values, and are never those of a model's inputs and outputs. */
    DTYPE_E4M3, /* FP8 without infinities, whose one NaN is all ones: PyTorch's float8_e4m3fn */
    DTYPE_E5M2,
    DTYPE_I4, /* in a tensor, an i8 or a u8 that fits; a plan packs constants (ir/quantize.h) */
    DTYPE_U4,
    DTYPE_U16,
    DTYPE_COUNT
};

enum dtype_class { DTYPE_CLASS_FLOAT, DTYPE_CLASS_SIGNED, DTYPE_CLASS_UNSIGNED, DTYPE_CLASS_BOOL };

struct dtype_info {
    const char *name;
    int bits;
    enum dtype_class class;
    double lowest, highest;  /* of its finite values */
    const char *kernel_type; /* what kernels store it as */
};

extern const struct dtype_info dtype_table[DTYPE_COUNT];

/* Dimensions past the rank are zero. A dimension may be zero too: such a tensor is empty. */
struct type {
    enum dtype dtype;
    int rank;
    int64_t dims[MAX_RANK];
};

/* Returned by value, so that it can be an argument of printf: type_name(&type).text. */
struct type_name {
    char text[16 + 22 * MAX_RANK];
};

const char *dtype_name(enum dtype dtype); /* "f32", "i64", "bool" */
bool dtype_parse(const char *name, enum dtype *dtype);

static inline int dtype_bits(enum dtype dtype)
{
    return dtype_table[dtype].bits;
}

/* The bytes of an element in a tensor. */
static inline size_t dtype_size(enum dtype dtype)
{
    return (size_t)(dtype_bits(dtype) + 7) / 8;
}

static inline bool dtype_is_float(enum dtype dtype)
{
    return dtype_table[dtype].class == DTYPE_CLASS_FLOAT;
}

static inline bool dtype_is_fp8(enum dtype dtype)
{
    return dtype_is_float(dtype) && dtype_bits(dtype) == 8;
}

/* Whether a model can declare it. */
static inline bool dtype_is_public(enum dtype dtype)
{
    return dtype <= DTYPE_BOOL;
}

static inline bool dtype_is_half(enum dtype dtype)
{
    return dtype == DTYPE_F16 || dtype == DTYPE_BF16;
}

static inline bool dtype_is_integer(enum dtype dtype)
{
    return !dtype_is_float(dtype) && dtype != DTYPE_BOOL;
}

/* The narrowest type that holds both: f16 with bf16 gives f32, an integer with a float gives the float. */
enum dtype dtype_promote(enum dtype a, enum dtype b);

/* False for a negative dimension, or when the non-zero ones multiply to more than MAX_ELEMENTS. */
bool type_is_valid(const struct type *type);
int64_t type_count(const struct type *type);
size_t type_bytes(const struct type *type);
bool type_same_shape(const struct type *a, const struct type *b);
/* Whether a value can be kept as `storage`: the same shape, and the same element type or another float. */
bool type_can_store(const struct type *storage, const struct type *value);
struct type_name type_name(const struct type *type); /* "f32[16, 3, 224, 224]" */
/* Row-major strides, in elements. */
void type_strides(const struct type *type, int64_t strides[MAX_RANK]);

#endif
